"""The ECE from logits beside torchmetrics', and the memory of a long stream."""

import torch

from benchmarks.harness import duration, installed, measure, overconfident, peak_memory, print_header, print_row


def main(device="cpu"):
    if not installed("torchmetrics"):
        print("torchmetrics is not installed, so this is skipped.")
        return
    from torchmetrics.classification import BinaryCalibrationError
    from torchmetrics.functional.classification import multiclass_calibration_error

    from torchcal import functional, metrics

    print_header("ECE from logits", "torchcal", "torchmetrics", "over ours", "the two values")
    for n, k in ((50_000, 1000), (1_000_000, 10)):
        rows = overconfident(n, k, device)
        ours = measure(lambda rows=rows: functional.calibration_error(*rows), device)
        theirs = measure(lambda rows=rows, k=k: multiclass_calibration_error(*rows, k), device)
        times = duration(ours.seconds), duration(theirs.seconds), f"{theirs.seconds / ours.seconds:.3g}"
        print_row(f"{n:,} x {k:,}", *times, f"{ours.value:.6f}, {theirs.value:.6f}")

    print()
    print_header("binary rows streamed", "torchcal, peak MB", "torchmetrics, peak MB")
    for batches in (10, 100):
        peaks = []
        for metric in (metrics.CalibrationError(inputs="probs"), BinaryCalibrationError(validate_args=False)):
            with peak_memory(device) as peak:
                metric.to(device)
                for _ in range(batches):
                    probs = torch.rand(10**6, device=device)
                    metric.update(probs, (torch.rand_like(probs) < probs).long())
                metric.compute()
            peaks.append(f"{peak[0]:.0f}")
        print_row(f"{batches * 10**6:,}", *peaks)
