"""Each kernel's rate of reading 2 GB of float32 logits, beside the rate of a device copy. CUDA only."""

import torch

from benchmarks.harness import duration, measure, overconfident, print_header, print_row
from torchcal._data.layout import Contract
from torchcal._data.reader import Batch, Reader
from torchcal._fitting.grid import SCALES
from torchcal._kernels.backends import backend_for

_REPEATS = 10


def kernels_on(logits, labels):
    (block,) = Reader(Contract()).read(Batch(logits, labels))
    backend, ones = backend_for(block), torch.ones(block.width, device=logits.device)
    return {
        "temperature": lambda: backend.temperature_sums(block, [0.5], False),
        "temperature and unscaled NLL": lambda: backend.temperature_sums(block, [0.5], True),
        "one-pass grid": lambda: backend.temperature_sums(block, SCALES, False),
        "vector": lambda: backend.vector_sums(block, ones, ones, True),
        "row scores": lambda: backend.row_scores(block, 0.5),
    }


def main(device="cpu"):
    if torch.device(device).type != "cuda":
        print("This needs --device cuda, and is skipped.")
        return

    def seconds(call):
        call()  # Compiles.
        # Several launches to each wait, so that the host's latency does not count.
        return measure(lambda: [call() for _ in range(_REPEATS)], device, budget=0.5).seconds / _REPEATS

    print_header("classes", "kernel", "time", "GB/s", "share of a copy's bandwidth")
    for k in (10, 1000, 50_257, 256_000):
        logits, labels = overconfident(5 * 10**8 // k, k, device)
        bandwidth = 2 * logits.nbytes / seconds(lambda logits=logits: logits.clone().shape)
        for name, call in kernels_on(logits, labels).items():
            rate = logits.nbytes / (took := seconds(call))
            print_row(f"{k:,}", name, duration(took), f"{rate / 1e9:.0f}", f"{rate / bandwidth:.0%}")
