"""What each call asks of a GPU, counted on the stand-in: `python -m benchmarks.launches [-v] [WORD ...]`.

These are counts and no timings, so they need no GPU. `-v` lists the launches, and words choose the cases.
"""

import logging
import sys
import warnings
from collections import Counter
from functools import partial
from typing import NamedTuple

import torch

import torchcal
from benchmarks.harness import overconfident, print_header, print_row
from tests import stand_in_gpu


class Sizes(NamedTuple):
    n_rows: int = 50_000
    n_classes: int = 1000
    batch: int = 256
    n_batches: int = 196


class Count(NamedTuple):
    launches: float
    n_triton: float
    waits: float
    traffic: float
    """In multiples of the logits."""
    names: Counter


def on_gpu(n_rows, n_classes, **faults):
    return [part.cuda() for part in overconfident(n_rows, n_classes, **faults)]


def counted(call, logits):
    with stand_in_gpu.metered() as meter:
        call()
    traffic = meter.traffic / logits.nbytes
    return Count(len(meter.launches), meter.n_triton, meter.waits, traffic, Counter(meter.launches))


def after_a_first_call(call, logits):
    """The first call also uploads constants."""
    call()
    return counted(call, logits)


def for_each_batch(sizes, run):
    """What each batch of the second half adds. That holds a share of the work on the joined blocks."""
    logits, labels = on_gpu(sizes.n_batches * sizes.batch, sizes.n_classes)
    batches = list(zip(logits.split(sizes.batch), labels.split(sizes.batch), strict=True))
    half = len(batches) // 2
    few, many = (after_a_first_call(partial(run, batches[:count]), batches[0][0]) for count in (half, 2 * half))
    figures = [(more - fewer) / half for more, fewer in zip(many[:4], few[:4], strict=True)]
    return Count(*figures, many.names - few.names)


def fit(name, n_rows, n_classes, confusion=0.0, **faults):
    logits, labels = on_gpu(n_rows, n_classes, **faults)
    logits = logits + confusion * logits.roll(1, 1)
    return after_a_first_call(lambda: getattr(torchcal, name)().fit(logits, labels), logits)


def fit_on_probabilities(n_rows, n_classes):
    logits, labels = on_gpu(n_rows, n_classes)
    probs = logits.softmax(1)
    return after_a_first_call(lambda: torchcal.TemperatureScaler(inputs="probs").fit(probs, labels), probs)


def fit_on_images():
    logits, labels = on_gpu(8 * 256 * 256, 19)
    logits, labels = logits.view(8, -1, 16, 19).movedim(3, 1).contiguous(), labels.view(8, -1, 16)
    return after_a_first_call(lambda: torchcal.TemperatureScaler().fit(logits, labels), logits)


def fit_on_batches(batches):
    torchcal.TemperatureScaler().fit(iter(batches))


def callback_batches(sizes, stage):
    """Less what Lightning and the step's own loss launch."""
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Hardtanh(-100, 100)

        def validation_step(self, batch, batch_idx):
            torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        test_step = validation_step

    def run(with_callback, batches):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        callbacks = [torchcal.CalibrationCallback()] if with_callback else []
        trainer = pl.Trainer(accelerator="cuda", devices=1, callbacks=callbacks, **quiet)
        getattr(trainer, stage)(Module(), torch.utils.data.DataLoader(batches, batch_size=None), verbose=False)

    ours, bare = (for_each_batch(sizes, partial(run, with_callback)) for with_callback in (True, False))
    return Count(*(more - fewer for more, fewer in zip(ours, bare, strict=True)))


def update(sizes, name, **options):
    logits, labels = on_gpu(sizes.batch, sizes.n_classes)
    metric = getattr(torchcal.metrics, name)(**options).to("cuda")
    metric.update(logits, labels)
    return after_a_first_call(lambda: metric.update(logits, labels), logits)


def report(sizes):
    logits, labels = on_gpu(sizes.n_rows, sizes.n_classes)
    return after_a_first_call(lambda: torchcal.report(logits, labels), logits)


def forward(sizes, name):
    logits, labels = overconfident(5000, sizes.n_classes, class_bias=0.5)
    layer, batch = getattr(torchcal, name)().fit(logits, labels).to("cuda"), logits[: sizes.batch].cuda()
    with torch.no_grad():
        return after_a_first_call(lambda: layer(batch), batch)


def cases(sizes):
    """Each gives a `Count`, and has its targets."""
    n, k = sizes.n_rows, sizes.n_classes
    of_a_batch = {"launches": 3, "waits": 0}
    return {
        "a temperature fit": (partial(fit, "TemperatureScaler", n, k), {"launches": 35, "traffic": 1.4}),
        "the same on probabilities": (partial(fit_on_probabilities, n, k), {"launches": 50, "traffic": 4}),
        "the same on 8 x 19 x 256 x 256": (fit_on_images, {}),
        "each batch of a loader": (partial(for_each_batch, sizes, fit_on_batches), of_a_batch),
        "each batch of the callback in validation": (partial(callback_batches, sizes, "validate"), of_a_batch),
        "each batch of the callback in a test": (partial(callback_batches, sizes, "test"), of_a_batch),
        "an update of the ECE": (partial(update, sizes, "CalibrationError"), {"launches": 4}),
        "the same with `validate_args=False`": (
            partial(update, sizes, "CalibrationError", validate_args=False),
            {"launches": 4, "waits": 0},
        ),
        "an update of the NLL": (partial(update, sizes, "NLL"), {"launches": 4}),
        "an update of the Brier score": (partial(update, sizes, "BrierScore"), {"launches": 4}),
        "an update of the optimal temperature": (partial(update, sizes, "OptimalTemperature"), {"launches": 4}),
        "a vector fit": (partial(fit, "VectorScaler", n, k, class_bias=0.5), {"launches": 180, "traffic": 40}),
        "a matrix fit on a fifth of the rows": (
            partial(fit, "MatrixScaler", n // 5, k, class_bias=0.5),
            {"launches": 700, "waits": 35},
        ),
        "a matrix fit on half of them, with confusions": (
            partial(fit, "MatrixScaler", n // 2, k, confusion=0.6, class_bias=0.5),
            {},
        ),
        "`report`": (partial(report, sizes), {"launches": 180, "traffic": 10}),
        "`forward` of a temperature": (partial(forward, sizes, "TemperatureScaler"), {"launches": 2, "waits": 0}),
        "`forward` of a vector": (partial(forward, sizes, "VectorScaler"), {"launches": 3, "waits": 0}),
        "`forward` of a matrix": (partial(forward, sizes, "MatrixScaler"), {"launches": 5, "waits": 0}),
    }


def main(words):
    stand_in_gpu.install()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    chosen = [word for word in words if word != "-v"]
    print_header("work", "launches", "of them Triton", "waits", "traffic", "targets")
    for name, (case, targets) in cases(Sizes()).items():
        if chosen and not any(word in name for word in chosen):
            continue
        count = case()
        shown = [f"{key} {most}" + " (missed)" * (getattr(count, key) > most) for key, most in targets.items()]
        print_row(name, *(f"{round(figure, 2):g}" for figure in count[:4]), ", ".join(shown))
        if "-v" in words:
            print(dict(count.names.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:])
