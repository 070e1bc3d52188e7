"""Each public call through each interface, on a small and a large input, beside what `peers.py` does. Worst first.

To time only the rows whose names match a pattern, run: python -m benchmarks.breadth PATTERN
"""

import contextlib
import io
import itertools
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader

import torchcal
from benchmarks import peers
from benchmarks.harness import duration, median_seconds, overconfident, print_header, print_row, rows
from torchcal import decisions, functional
from torchcal._cli.main import main as command_line
from torchcal.sklearn import CalibratedClassifier

BINARY = ((1000,), (1_000_000,))
MULTICLASS = ((1000, 10), (20_000, 100))
EITHER = (*BINARY, *MULTICLASS)

CALIBRATORS = (
    ("TemperatureScaler", peers.temperature, EITHER),
    ("VectorScaler", peers.vector, MULTICLASS),
    ("MatrixScaler", peers.matrix, MULTICLASS),
    ("SplineScaler", peers.spline, EITHER),
    ("PlattScaler", peers.platt, EITHER),
    ("BetaCalibrator", peers.beta, BINARY),
    ("IsotonicCalibrator", peers.isotonic, EITHER),
    ("HistogramCalibrator", peers.histogram, EITHER),
)
MEASURES = (
    (functional.calibration_error, peers.calibration_error, EITHER),
    (functional.nll, peers.nll, EITHER),
    (functional.brier_score, peers.brier_score, EITHER),
    (functional.reliability_curve, peers.reliability_curve, EITHER),
    (functional.roc_auc, peers.roc_auc, BINARY),
    (decisions.risk_coverage, peers.risk_coverage, MULTICLASS),
    (torchcal.report, peers.report, EITHER),
)


class Race(NamedTuple):
    call: str
    shape: tuple[int, ...]
    interface: str
    calls: Callable
    """Gives our call and the peer's, so that nothing is prepared for a row that is not asked for."""

    @property
    def name(self):
        return f"{self.call}, {' x '.join(f'{size:,}' for size in self.shape)}, {self.interface}"


@cache
def tensors(shape):
    logits, labels = overconfident(rows(shape[0]), shape[-1] if shape[1:] else 2, class_bias=0.5)
    return (logits if shape[1:] else logits.diff()[:, 0]), labels


def given_as(interface, shape):
    """The arguments of a call."""
    scores, labels = tensors(shape)
    if interface == "float32 tensors":
        return scores, labels
    if interface == "a loader":
        return (DataLoader(list(zip(scores.split(256), labels.split(256), strict=True)), batch_size=None),)
    scores, labels = scores.double().numpy(), labels.numpy()
    if interface == "NumPy float64":
        return scores, labels
    return (pd.DataFrame if shape[1:] else pd.Series)(scores), pd.Series(labels)


def as_arrays(*arguments):
    """What a peer takes. It must drain a loader too."""
    if isinstance(arguments[0], DataLoader):
        arguments = [torch.cat(parts) for parts in zip(*arguments[0], strict=True)]
    return [np.array(part, copy=None) for part in arguments]


def on_rows(ours, peer, interface, shape):
    arguments = given_as(interface, shape)
    return lambda: ours(*arguments), lambda: peer(*as_arrays(*arguments))


def predictions(fit, peer, interface, shape):
    scores, labels = given_as(interface, shape)
    ours, theirs = fit(scores, labels), peer(*as_arrays(scores, labels))
    return lambda: ours(scores), lambda: theirs(*as_arrays(scores))


def estimators(use, shape):
    """Around a frozen model, whose own time is in both."""
    x, y = given_as("NumPy float64", shape)
    x = x.reshape(len(x), -1)
    model = FrozenEstimator(LogisticRegression(max_iter=20).fit(x[:5000], y[:5000]))
    pair = CalibratedClassifier(model), CalibratedClassifierCV(model, method="temperature" if shape[1:] else "sigmoid")
    if use == "fit":
        return [partial(estimator.fit, x, y) for estimator in pair]
    return [partial(estimator.fit(x, y).predict_proba, x) for estimator in pair]


def commands(command, folder, shape):
    """On a CSV file, in this process and so with no imports. The peer reads and writes with pandas."""
    scores, labels = given_as("NumPy float64", shape)
    table, saved, out = (str(folder / name) for name in ("rows.csv", "map.safetensors", "out.csv"))
    pd.DataFrame(scores.round(6)).add_prefix("z").assign(label=labels).to_csv(table, index=False)
    fitted = peers.temperature(scores, labels)

    def run(*words):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            assert command_line([*words, "--scores", "z*"]) == 0, errors.getvalue()

    def read():
        frame = pd.read_csv(table)
        return frame.filter(like="z").to_numpy(copy=True).reshape(scores.shape), frame["label"].to_numpy(copy=True)

    def apply():
        run("apply", saved, table, "-o", out)
        Path(out).unlink()

    Path(saved).unlink(missing_ok=True)
    run("fit", table, "-o", saved)
    return {
        "fit": (partial(run, "fit", table, "-o", saved), lambda: peers.temperature(*read())),
        "report": (partial(run, "report", table), lambda: peers.report(*read())),
        "apply": (apply, lambda: pd.DataFrame(fitted(read()[0])).to_csv(folder / "theirs.csv")),
    }[command]


def fit(name, *arguments):
    return getattr(torchcal, name)().fit(*arguments).predict_proba


def fit_sets(*arguments):
    return decisions.PredictionSets().fit(*arguments)


def fit_prior(scores, labels):
    return torchcal.PriorShift(source_prior=[1 / scores.shape[1]] * scores.shape[1]).fit(scores).predict_proba


def decide(scores, labels):
    return decisions.decide(scores, 1 - np.eye(scores.shape[1]))


def races(folder):
    arrays = ("float32 tensors", "NumPy float64", "pandas")
    fits = [(name, partial(fit, name), peer, shapes) for name, peer, shapes in CALIBRATORS]
    fits += [("PredictionSets", fit_sets, peers.prediction_sets, MULTICLASS)]
    for name, ours, peer, shapes in fits:
        for shape, interface in itertools.product(shapes, (*arrays, "a loader")):
            yield Race(f"{name} fit", shape, interface, partial(on_rows, ours, peer, interface, shape))
        for shape, interface in itertools.product(shapes, arrays):
            yield Race(f"{name} predict", shape, interface, partial(predictions, ours, peer, interface, shape))
    for ours, peer, shapes in MEASURES:
        for shape, interface in itertools.product(shapes, (*arrays, "a loader")):
            yield Race(ours.__name__, shape, interface, partial(on_rows, ours, peer, interface, shape))
    for shape, interface in itertools.product(MULTICLASS, arrays):
        yield Race("PriorShift fit", shape, interface, partial(on_rows, fit_prior, peers.prior_shift, interface, shape))
        yield Race("decide", shape, interface, partial(on_rows, decide, peers.decide, interface, shape))
    for shape, interface in itertools.product(EITHER, arrays[:2]):  # Reading is a tiny part of it.
        yield Race("compare", shape, interface, partial(on_rows, torchcal.compare, peers.compare, interface, shape))
    for use, shape in itertools.product(("fit", "predict"), EITHER):
        yield Race(f"CalibratedClassifier {use}", shape, "the estimator", partial(estimators, use, shape))
    for command, shape in itertools.product(("fit", "report", "apply"), EITHER):
        yield Race(f"torchcal {command}", shape, "the command line", partial(commands, command, folder, shape))


def seconds(call):
    """The median of the calls that fill 0.1 s, after a first one. A slow call is made only once."""
    first = median_seconds(call, "cpu", budget=0)
    return first if first > 0.5 else median_seconds(call, "cpu", budget=0.1)


def main(device="cpu", pattern=""):
    warnings.simplefilter("ignore")
    peers.keep_to_one_blas_thread()
    torchcal.compare(*tensors(MULTICLASS[0]))  # Pays for imports.
    with tempfile.TemporaryDirectory() as folder:
        chosen = [race for race in races(Path(folder)) if re.search(pattern, race.name)]
        times = {race.name: [seconds(call) for call in race.calls()] for race in chosen}
    print_header("call", "torchcal", "peer", "ours over theirs")
    for name, (ours, theirs) in sorted(times.items(), key=lambda row: row[1][1] / row[1][0]):
        print_row(name, duration(ours), duration(theirs), f"{ours / theirs:.2f}")


if __name__ == "__main__":
    main(pattern=sys.argv[1])
