"""Timing, peak memory, inputs and tables."""

import contextlib
import ctypes
import gc
import importlib.metadata
import importlib.util
import os
import platform
import re
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

import torchcal

SHRINK = int(os.environ.get("BENCH_SHRINK", "1"))
"""Divides the rows and the time spent, and caps class counts, to try the benchmarks out. Figures then mean nothing."""


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    value: Any


def installed(package):
    return importlib.util.find_spec(package) is not None


def describe_machine(device):
    hardware = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        hardware = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    hardware += f", {torch.get_num_threads()} threads"
    if torch.device(device).type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}; host {hardware}"
    versions = []
    for package in ("torch", "triton", "scikit-learn", "probmetrics", "torchmetrics", "lightning"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return (
        f"{hardware}. Back end: {torchcal.backend(device)}. Python {platform.python_version()}, {', '.join(versions)}."
    )


def seconds_of(call, device="cpu"):
    synchronize = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda _: None
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def measure(call, device="cpu", budget=3.0):
    """The median time of up to 25 calls within `budget` seconds, after one that gives the peak memory.

    A call that alone exceeds the budget is timed only that once.
    """
    values, budget = [], budget / SHRINK
    with peak_memory(device) as peak:
        first = seconds_of(lambda: values.append(call()), device)
    times = []
    while first < budget and sum(times) < budget and len(times) < 25:
        times.append(seconds_of(call, device))
    return Measurement(statistics.median(times or [first]), peak[0], values[0])


def in_turns(calls, device="cpu", budget=5.0, rounds=21):
    """Each call's median time. They take turns, so that a drift in the machine's speed falls on all alike."""
    times = [[] for _ in calls]
    for call in calls:
        call()
    for _ in range(rounds if SHRINK == 1 else 1):
        for call, found in zip(calls, times, strict=True):
            found.append(median_seconds(call, device, budget / rounds / len(calls)))
    return [statistics.median(found) for found in times]


def median_seconds(call, device, budget):
    times = [seconds_of(call, device)]
    while sum(times) < budget / SHRINK:
        times.append(seconds_of(call, device))
    return statistics.median(times)


@contextlib.contextmanager
def peak_memory(device="cpu"):
    """Gives a list that ends up holding the peak, in MB above the start. NaN on a CPU outside Linux."""
    peak = [float("nan")]
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak[0] = (torch.cuda.max_memory_allocated(device) - before) / 1e6
        return
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Freed pages that malloc kept would hide new use.
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
    except (OSError, AttributeError, TypeError):
        yield peak
        return
    before = _status_megabytes("VmRSS")
    yield peak
    peak[0] = _status_megabytes("VmHWM") - before


def _status_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def overconfident(n, k, device="cpu", temperature=2.0, seed=0, class_bias=0.0):
    """Logits that report softmax(3 N(0, 1)) at a temperature, and labels drawn from that softmax."""
    torch.manual_seed(seed)
    logits = torch.randn(n, k, device=device).mul_(3)
    labels = []
    for part in logits.split(max(1, 2**22 // k)):
        draws = torch.rand(len(part), 1, device=device)
        labels.append(torch.searchsorted(part.softmax(1).cumsum(1), draws)[:, 0].clamp_(max=k - 1))
    if class_bias:
        logits += class_bias * torch.arange(k, device=device).sin()
    return logits.mul_(temperature), torch.cat(labels)


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def rows(n):
    return max(n // SHRINK, min(n, 64))


def print_header(*names):
    print_row(*names)
    print("|" + "---|" * len(names))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
