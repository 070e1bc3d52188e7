"""Whole fits and metrics on a GPU, with no peers, also with deterministic algorithms as `Trainer` can ask for them."""

from functools import partial

import torch

from benchmarks import cases
from benchmarks.harness import duration, median_seconds, print_header, print_row, seconds_of

CASES = {name: case for name, case in cases.CASES.items() if "layer" not in name} | {
    "temperature, 2,048 x 50,257 bfloat16": partial(cases.temperature, 2048, 50_257, dtype=torch.bfloat16),
    "temperature, 200 batches from the host": partial(cases.stream, 50_000, 1000, 250, None, home="cpu"),
}


def main(device="cuda"):
    print_header("case", "first call", "time", "deterministic")
    for name, case in CASES.items():
        call = case(device)
        times = [seconds_of(call, device), median_seconds(call, device, budget=0.3)]
        torch.use_deterministic_algorithms(True)
        times.append(median_seconds(call, device, budget=0.3))
        torch.use_deterministic_algorithms(False)
        print_row(name, *map(duration, times))
