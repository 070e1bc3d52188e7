"""What a `SegmentScaler` costs beside a spline, and what columns of pure noise cost in held-out NLL."""

import statistics

import torch

from benchmarks.harness import duration, measure, overconfident, print_header, print_row, rows
from torchcal import SegmentScaler, SplineScaler
from torchcal import functional as F

NOISE_LEVELS = (2, 10, 50, 500)


def segmented(n_rows, n_segments, device):
    """Binary rows whose log-odds are off by a normal amount in each segment."""
    torch.manual_seed(0)
    truth, by = 2 * torch.randn(n_rows), torch.randint(n_segments, (n_rows,))
    return (truth + 0.5 * torch.randn(n_segments)[by]).to(device), torch.bernoulli(truth.sigmoid()).to(device), by


def loss_to_noise(n_rows, n_classes, seed):
    """Held-out NLL with four columns of noise, over that of the base."""
    logits, labels = overconfident(n_rows + 20_000, n_classes, seed=seed, class_bias=0.5)
    by = {str(size): torch.randint(size, (len(labels),)) for size in NOISE_LEVELS}
    fitted, tested = slice(n_rows), slice(n_rows, None)
    scaler = SegmentScaler().fit(logits[fitted], labels[fitted], by={name: by[name][fitted] for name in by})
    ours = F.nll(scaler(logits[tested], by={name: by[name][tested] for name in by}), labels[tested])
    return float(ours / F.nll(scaler.base(logits[tested]), labels[tested]))


def main(device):
    print_header("binary rows", "segments", "SegmentScaler", "peak MB", "SplineScaler", "ours over it")
    for n_rows in (rows(1_000_000), rows(4_000_000)):
        logits, labels, by = segmented(n_rows, rows(10_000), device)
        ours = measure(lambda: SegmentScaler().fit(logits, labels, by=by), device)  # noqa: B023
        spline = measure(lambda: SplineScaler().fit(logits, labels), device)  # noqa: B023
        times = (duration(ours.seconds), f"{ours.megabytes:.0f}", duration(spline.seconds))
        print_row(f"{n_rows:,}", f"{rows(10_000):,}", *times, f"{ours.seconds / spline.seconds:.2g}")
    print()
    print_header("with noise columns", "held-out NLL over the base's: mean of 20", "worst")
    for n_rows, n_classes in ((1000, 2), (1000, 5), (10_000, 2), (10_000, 5)):
        ratios = [loss_to_noise(n_rows, n_classes, seed) for seed in range(20)]
        print_row(f"{n_rows:,} x {n_classes}", f"{statistics.mean(ratios):.4f}", f"{max(ratios):.4f}")
