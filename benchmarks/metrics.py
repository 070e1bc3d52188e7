"""Metrics beside torchmetrics' and beside a softmax, and the memory of a long stream."""

import torch

from benchmarks import cases
from benchmarks.harness import (
    duration,
    in_turns,
    measure,
    overconfident,
    peak_memory,
    print_header,
    print_row,
)


def main(device="cpu"):
    from torchmetrics.classification import BinaryCalibrationError, MulticlassCalibrationError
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
    print_header("100 updates of 64 x 10, and the value", "torchcal", "torchmetrics", "ours over theirs")
    for validate in (True, False):
        pair = metrics.CalibrationError(validate_args=validate), MulticlassCalibrationError(10, validate_args=validate)
        ours, theirs = in_turns([cases.metric_epoch(metric, device) for metric in pair], device)
        print_row(f"`validate_args={validate}`", duration(ours), duration(theirs), f"{ours / theirs:.2f}")

    print()
    print_header("10,000 x 1,000", "time", "over one softmax")
    logits, _ = overconfident(10_000, 1000, device)
    calls = {
        "softmax, in blocks that stay in cache": lambda: [block.softmax(1).shape for block in logits.split(512)],
        "Brier score": cases.measure("brier_score", 10_000, 1000, device),
        "classwise ECE": cases.measure("calibration_error", 10_000, 1000, device, kind="classwise"),
        "`report`": cases.report(10_000, 1000, device),
    }
    times = in_turns(list(calls.values()), device)
    for name, seconds in zip(calls, times, strict=True):
        print_row(name, duration(seconds), f"{seconds / times[0]:.3g}")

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
