"""What the callback adds to the time of a validation: `python -m benchmarks.callback`.

Validations with and without it take turns, so that a drift in the machine's speed falls on all alike.
"""

import argparse
import logging
import statistics
import time
import warnings

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from torchcal import CalibrationCallback

ROUNDS = 15


def small_convnet() -> nn.Module:
    """The net of PyTorch's MNIST example, without its dropout."""
    layers = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10))


CASES = {
    # The net, one input's shape, samples, batch size.
    "small convolutional net": (small_convnet, (1, 28, 28), 2048, 128),
    "1,000-class head alone": (lambda: nn.Linear(2048, 1000), (2048,), 10240, 256),
}


class Classifier(pl.LightningModule):
    def __init__(self, net: nn.Module, returns_logits: bool):
        super().__init__()
        self.net, self.returns_logits = net, returns_logits

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        return {"logits": logits} if self.returns_logits else None


class Stopwatch(pl.Callback):
    """Times the validation loop, without the Trainer's set-up."""

    def on_validation_start(self, trainer, pl_module):
        self.start = _now(pl_module.device)

    def on_validation_end(self, trainer, pl_module):
        self.seconds = _now(pl_module.device) - self.start


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def labelled(net: nn.Module, inputs: torch.Tensor) -> TensorDataset:
    """Scale the last layer to give confident logits, and draw labels for which they have a T of 1.5."""
    last = [module for module in net.modules() if isinstance(module, nn.Linear)][-1]
    with torch.no_grad():
        last.weight *= 5 / net(inputs[:256]).std()
        logits = torch.cat([net(part) for part in inputs.split(256)])
    return TensorDataset(inputs, torch.multinomial((logits / 1.5).softmax(1), 1)[:, 0])


def time_case(net: nn.Module, loader: DataLoader, device: torch.device) -> dict[str, list[float]]:
    """Each validation is a `trainer.validate` of its own, so each also pays for the check of its first batch."""
    variants = {"none": (False, []), "loss watched": (False, [CalibrationCallback()])}
    variants["logits returned"] = (True, [CalibrationCallback()])
    stopwatch, times = Stopwatch(), {name: [] for name in variants}
    for _ in range(1 + ROUNDS):
        for name, (returns_logits, callbacks) in variants.items():
            trainer = pl.Trainer(
                accelerator=device.type,
                devices=1 if device.index is None else [device.index],
                callbacks=[*callbacks, stopwatch],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
            )
            trainer.validate(Classifier(net, returns_logits), loader, verbose=False)
            times[name].append(stopwatch.seconds)
    return {name: seconds[1:] for name, seconds in times.items()}


def main(device: str = "cpu") -> None:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.accelerators.cuda").setLevel(logging.WARNING)
    torch.manual_seed(0)
    print(f"Validation time on {device}, {torch.get_num_threads()} threads; medians of {ROUNDS} rounds\n")
    print("| net | samples | callback | time | added |\n|---|---|---|---|---|")
    for title, (build, shape, n_samples, batch_size) in CASES.items():
        net = build()
        loader = DataLoader(labelled(net, torch.randn(n_samples, *shape)), batch_size=batch_size)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|GPU available but)")
            times = time_case(net, loader, torch.device(device))
        for name, seconds in times.items():
            added = statistics.median(ours / plain - 1 for ours, plain in zip(seconds, times["none"], strict=True))
            shown = "" if name == "none" else f"{added:+.1%}"
            print(f"| {title} | {n_samples:,} | {name} | {statistics.median(seconds) * 1e3:.0f} ms | {shown} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
