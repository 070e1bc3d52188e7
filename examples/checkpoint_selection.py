"""Which checkpoint is better once calibrated: the one with the least raw NLL, or the least `cal_nll_after`?

Each seed splits the data anew and trains the demo's net once, keeping both. Both get their own temperature.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from demo import Classifier, load_mnist, scores, split, train
from lightning.pytorch.callbacks import ModelCheckpoint

import torchcal

MONITORS = ("cal_nll_before", "cal_nll_after")
COLUMNS = ("epoch", "accuracy %", "NLL", "ECE %")


def run(data, seed: int, width: int, epochs: int, folder: str) -> dict[str, tuple[float, ...]]:
    """Each monitor's chosen epoch, and that checkpoint's held-out scores after temperature scaling."""
    torch.manual_seed(seed)
    train_set, val_set, test_set = split(data, seed)
    savers = {key: ModelCheckpoint(Path(folder, key), monitor=key) for key in MONITORS}
    train(Classifier(width), train_set, val_set, epochs, [torchcal.CalibrationCallback(), *savers.values()])
    images, labels = test_set.tensors
    results = {}
    for key, saver in savers.items():
        net = torchcal.load_calibrated(Classifier(width), saver.best_model_path)
        with torch.no_grad():
            accuracy, nll, ece = scores(net(images), labels)
        results[key] = (torch.load(saver.best_model_path, "cpu")["epoch"], 100 * accuracy, nll, 100 * ece)
    return results


def row(title: str, values, form: str = ".4g") -> None:
    print(f"{title:<30}", *(f"{format(value, form):>11}" for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smaller net, 2 seeds of 2 epochs")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where checkpoints are kept while it runs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    n_seeds, width, epochs = (2, 64, 2) if arguments.quick else (8, 256, 30)

    data, runs = load_mnist(), []
    for seed in range(n_seeds):
        with tempfile.TemporaryDirectory(dir=arguments.out) as folder:
            runs.append(run(data, seed, width, epochs, folder))

    row("Held out, after scaling", COLUMNS, "")
    for seed, results in enumerate(runs):
        for key in MONITORS:
            row(f"seed {seed}, by {key}", results[key])
    for key in MONITORS:
        row(f"mean, by {key}", map(statistics.mean, zip(*(results[key] for results in runs), strict=True)))
    raw, calibrated = (torch.tensor([results[key] for results in runs]) for key in MONITORS)
    gains = calibrated - raw
    row("mean difference", gains.mean(0), "+.4f")
    row("its standard error", gains.std(0) / n_seeds**0.5, ".4f")
    print(
        f"Selecting on cal_nll_after gave the lower held-out NLL in {int((gains[:, 2] < 0).sum())} of {n_seeds} seeds."
    )


if __name__ == "__main__":
    main()
