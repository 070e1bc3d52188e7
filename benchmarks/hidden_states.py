"""Work on `LinearLogits` beside the bare product of the same hidden states and head, at GPT-2's sizes."""

import warnings

import torch

import torchcal
from benchmarks.harness import SHRINK, duration, peak_memory, print_header, print_row, rows, seconds_of
from torchcal import functional as F

TOKENS, FEATURES, CLASSES = rows(8192), 768 if SHRINK == 1 else 32, 50_257 if SHRINK == 1 else 500


def language_model(device):
    """Overconfident at T = 1.25. The labels are drawn a few rows at a time."""
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, FEATURES, device=device)
    weight = torch.randn(CLASSES, FEATURES, device=device).mul_(3.75 / FEATURES**0.5)
    parts = ((part @ weight.T / 1.25).softmax(1).cumsum(1) for part in hidden.split(256))
    labels = torch.cat([torch.searchsorted(part, torch.rand(len(part), 1, device=device))[:, 0] for part in parts])
    return hidden, weight, labels.clamp(max=CLASSES - 1)


def main(device="cpu"):
    warnings.simplefilter("error", torchcal.CalibrationWarning)
    hidden, weight, labels = language_model(device)
    logits, sparse = (
        torchcal.LinearLogits(hidden, weight),
        labels.where(torch.arange(TOKENS, device=device) % 10 == 0, -100),
    )
    tenfold = torchcal.LinearLogits(hidden.repeat(10, 1), weight), labels.repeat(10)

    def temperature(*data):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*are missing")  # Repeated tokens are fewer than they seem.
            return f"T = {torchcal.TemperatureScaler().fit(*data).temperature:.5f}"

    calls = {
        "the product, then a fit": lambda: temperature(hidden @ weight.T, labels),
        "a temperature fit": lambda: temperature(logits, labels),
        "the same, 90% ignored": lambda: temperature(logits, sparse),
        "the same, ten times the tokens": lambda: temperature(*tenfold),
        "ECE": lambda: f"{float(F.calibration_error(logits, labels)):.5f}",
        "`report`": lambda: f"T = {torchcal.report(logits, labels).temperature:.5f}",
    }
    torchcal.report(logits[:400], labels[:400])  # Imports, and the libraries' own buffers.
    products = [seconds_of(lambda: hidden @ weight.T, device) for _ in range(2)]
    print_header(f"{TOKENS:,} x {FEATURES} to {CLASSES:,} classes", "time", "products", "peak MB", "result")
    print_row("the bare product", duration(products[-1]), 1, f"{TOKENS * CLASSES * 4 / 1e6:.0f}", "")
    for name, call in calls.items():
        results = []
        with peak_memory(device) as peak:
            seconds = seconds_of(lambda: results.append(call()), device)  # noqa: B023
        products.append(seconds_of(lambda: hidden @ weight.T, device))
        product = sum(products[-2:]) / 2  # Just before and after, since a shared machine's speed drifts.
        print_row(name, duration(seconds), f"{seconds / product:.2f}", f"{peak[0]:.0f}", *results)
