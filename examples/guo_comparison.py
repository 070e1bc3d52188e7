"""The comparison of Guo et al., "On calibration of modern neural networks", 2017, on your own logits.

Each method is fitted on one half of the rows and scored on the other. "plain" is the paper's form: no centring,
penalty or smoothing. The file is an .npz with the arrays `logits` (N, K) and `labels` (N,).

    python examples/guo_comparison.py FILE [--splits 5] [--out DIR]
    python examples/guo_comparison.py --quick
"""

import argparse
import csv
import warnings
from pathlib import Path

import numpy as np
import torch

import torchcal
from torchcal import functional as F

METHODS = {
    "uncalibrated": None,
    "histogram, plain": torchcal.HistogramCalibrator(smooth=False),
    "histogram": torchcal.HistogramCalibrator(),
    "isotonic, plain": torchcal.IsotonicCalibrator(smooth=False),
    "isotonic": torchcal.IsotonicCalibrator(),
    "temperature": torchcal.TemperatureScaler(),
    "vector, plain": torchcal.VectorScaler(center=False, penalty=0),
    "vector": torchcal.VectorScaler(),
    "matrix, plain": torchcal.MatrixScaler(center=False, penalty=0),
    "matrix": torchcal.MatrixScaler(),
}


def simulated():
    """An overconfident model of ten classes."""
    generator = torch.Generator().manual_seed(0)
    truth = 2 * torch.randn(1000, 10, generator=generator)
    return 1.5 * truth, torch.multinomial(truth.softmax(1), 1, generator=generator)[:, 0]


def score(method, logits, labels, seed):
    """Held-out ECE, NLL and accuracy, and whether the fit converged."""
    fit, test = np.array_split(np.random.default_rng(seed).permutation(len(labels)), 2)
    calibrated = logits[test] if method is None else method.fit(logits[fit], labels[fit])(logits[test])
    truth = labels[test]
    # The plain tables can give a true class a probability of exactly 0.
    ruled_out = method is not None and not getattr(method, "smooth", True)
    ruled_out = ruled_out and bool((calibrated.double().softmax(1).gather(1, truth[:, None]) == 0).any())
    return [
        float(F.calibration_error(calibrated, truth)),
        np.inf if ruled_out else float(F.nll(calibrated, truth)),
        float((calibrated.argmax(1) == truth).double().mean()),
        method is None or method.result.converged,
    ]


def read(parser, path):
    try:
        with np.load(path) as file:
            return torch.tensor(file["logits"]), torch.tensor(file["labels"]).long()
    except (OSError, KeyError, TypeError, ValueError) as error:
        parser.error(f"{path} must be an .npz file with the arrays `logits` and `labels`: {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="an .npz file with logits and labels")
    parser.add_argument("--splits", type=int, default=5, help="how many random halvings to average")
    parser.add_argument("--quick", action="store_true", help="one split, of simulated logits if no file is named")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the table")
    args = parser.parse_args()
    if args.file is None and not args.quick:
        parser.error("name a file of logits, or pass --quick for simulated ones")
    if args.splits < 1:
        parser.error(f"--splits must be at least 1, but is {args.splits}")
    logits, labels = simulated() if args.file is None else read(parser, args.file)
    splits = 1 if args.quick else args.splits
    # The table itself shows what they warn of: lost accuracy, and fits with no optimum.
    warnings.simplefilter("ignore", torchcal.CalibrationWarning)

    print(f"{args.file or 'Simulated logits'}: {tuple(logits.shape)}, held-out means of {splits} splits, 15 bins\n")
    print(f"{'method':<18}{'ECE':>8}{'NLL':>10}{'accuracy':>10}")
    rows = []
    for name, method in METHODS.items():
        ece, nll, accuracy, converged = np.mean([score(method, logits, labels, seed) for seed in range(splits)], 0)
        print(f"{name:<18}{ece:8.2%}{nll:10.4f}{accuracy:10.2%}{'' if converged == 1 else '  not converged'}")
        rows.append([name, ece, nll, accuracy, converged == 1])
    args.out.mkdir(parents=True, exist_ok=True)
    with open(args.out / "guo_comparison.csv", "w", newline="") as file:
        csv.writer(file).writerows([["method", "ece", "nll", "accuracy", "converged"], *rows])
    print(f"\nWrote {args.out / 'guo_comparison.csv'}")


if __name__ == "__main__":
    main()
