"""`SplineScaler` beside probmetrics' structured matrix scaling, and beside vector scaling."""

import warnings

from torch.nn.functional import cross_entropy

from benchmarks.affine import structured
from benchmarks.harness import duration, in_turns, installed, measure, overconfident, print_header, print_row, rows
from torchcal import CalibrationWarning, SplineScaler, VectorScaler


def compare_on(n, k, device):
    logits, labels = overconfident(2 * n, k, device, class_bias=0.5)
    fit_on, held_out = (logits[:n], labels[:n]), (logits[n:], labels[n:])
    fits = {"SplineScaler": lambda: SplineScaler().fit(*fit_on)}
    if k > 100:
        fits["VectorScaler"] = lambda: VectorScaler().fit(*fit_on)
    elif installed("probmetrics") and device == "cpu":
        fits["probmetrics SMS"] = lambda: structured("SMS", *fit_on)
    times = in_turns(list(fits.values()), device, rounds=5 if k > 100 else 21)
    for index, (name, fit) in enumerate(fits.items()):
        _, megabytes, apply = measure(fit, device, budget=0)
        nll, title = float(cross_entropy(apply(held_out[0]), held_out[1])), f"{n:,} x {k:,}" * (index == 0)
        print_row(
            title, name, duration(times[index]), f"{times[index] / times[0]:.3g}", f"{megabytes:.0f}", f"{nll:.4f}"
        )


def main(device="cpu"):
    warnings.filterwarnings("ignore", ".*are missing", CalibrationWarning)
    print_header("logits", "method", "time", "over ours", "peak MB", "held-out NLL")
    for n, k in ((5000, 10), (5000, 26), (5000, 100), (25_000, 1000)):
        compare_on(rows(n), k, device)
