"""Default vector and matrix scaling beside probmetrics' structured ones, and beside one matrix product."""

import warnings

import torch
from torch.nn.functional import cross_entropy

from benchmarks.harness import duration, installed, measure, overconfident, print_header, print_row
from torchcal import CalibrationWarning, MatrixScaler, VectorScaler


def structured(name, logits, labels):
    from probmetrics import calibrators
    from probmetrics.distributions import CategoricalLogits

    calibrator = getattr(calibrators, f"{name}Calibrator")()
    calibrator.fit_torch(CategoricalLogits(logits), labels)
    return lambda held_out: calibrator.predict_proba_torch(CategoricalLogits(held_out)).get_logits()


def compare_on(cls, n, k, fault, peer, device):
    logits, labels = overconfident(2 * n, k, device, class_bias=0.5)
    if fault == "confusions":
        logits += 0.6 * logits.roll(1, 1)
    fit_on, held_out = (logits[:n], labels[:n]), (logits[n:], labels[n:])

    def held_out_nll(apply):
        return f"{float(cross_entropy(apply(held_out[0]).to(device), held_out[1])):.4f}"

    ours = measure(lambda: cls().fit(*fit_on), device)
    title = f"{cls.__name__}, {n:,} x {k:,}, {fault}"
    print_row(
        title, f"torchcal, {ours.value.result.passes:.0f} passes", duration(ours.seconds), 1, held_out_nll(ours.value)
    )
    if peer == "product":
        matrix = torch.randn(k, k, device=device)
        seconds = measure(lambda: fit_on[0] @ matrix, device).seconds
        print_row("", "one product", duration(seconds), f"1 / {ours.seconds / seconds:.0f}", "")
    elif installed("probmetrics"):
        structured(peer, *overconfident(200, 3))  # Pays for imports.
        seconds, _, apply = measure(lambda: structured(peer, *(part.cpu() for part in fit_on)))
        nll = held_out_nll(lambda z: apply(z.cpu()))
        print_row("", f"probmetrics {peer}", duration(seconds), f"{seconds / ours.seconds:.3g}", nll)


def main(device="cpu"):
    warnings.filterwarnings("ignore", ".*are missing", CalibrationWarning)
    print_header("fit", "method", "time", "over ours", "held-out NLL")
    compare_on(VectorScaler, 25_000, 1000, "class bias", "SVS", device)
    for fault in ("class bias", "confusions"):
        compare_on(MatrixScaler, 5000, 100, fault, "SMS", device)
        compare_on(MatrixScaler, 25_000, 1000, fault, "product", device)
