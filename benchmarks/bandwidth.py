"""Each kernel's rate of reading 2^29 logits, beside the bandwidth that a plain copy on the device reaches."""

import itertools
from functools import partial

import torch

from benchmarks.harness import SHRINK, duration, median_seconds, overconfident, print_header, print_row
from torchcal._core.block import Block
from torchcal._fitting.grid import BIN_SCALES
from torchcal._kernels.backends import backend_for

_REPEATS = 10 if SHRINK == 1 else 1


def kernels_on(logits, labels):
    """Each kernel's call, and the bytes that it reads."""
    block = Block(logits, labels, None, sigmoid=False, probs=False, masked=False)
    backend, ones = backend_for(block), torch.ones(block.width, device=logits.device)
    scores = logits.view(-1)[: logits.numel() // 8, None]
    binary = Block(scores, (scores > 0).float(), None, sigmoid=True, probs=False, masked=False)
    problem = torch.tensor([[1, 0.1, 0.5, 0.5, 0, 0, 0, 0]], dtype=torch.float64, device=logits.device)
    of_logits = {
        "temperature": lambda: backend.softmax_sums(block, (0.5,), 1, 0),
        "temperature and unscaled NLL": lambda: backend.softmax_sums(block, (0.5, 1.0), 1, 0),
        "ECE": lambda: backend.softmax_sums(block, (1.0,), 0, 15),
        "one pass, with bins": lambda: backend.softmax_sums(block, BIN_SCALES, len(BIN_SCALES), 15),
        "vector": lambda: backend.vector_sums(block, ones, ones, True),
    }
    return {name: (call, logits.nbytes) for name, call in of_logits.items()} | {
        name: (partial(backend.sigmoid_sums, binary, problem, name == "beta"), scores.nbytes + binary.labels.nbytes)
        for name in ("sigmoid", "beta")
    }


def main(device="cuda"):
    def seconds(call):
        call()  # Compiles.
        # Several launches to each wait, so that the host's latency does not count.
        return median_seconds(lambda: [call() for _ in range(_REPEATS)], device, budget=0.2) / _REPEATS

    print_header("logits", "kernel", "time", "GB/s", "share of a copy's bandwidth")
    for k, dtype in list(itertools.product((1000, 50_257, 10), (torch.float32, torch.bfloat16)))[
        : 6 if SHRINK == 1 else 1
    ]:
        logits, labels = overconfident(max(1, 2**29 // SHRINK**2 // k), k, device)
        logits = logits.to(dtype)
        bandwidth = 2 * logits.nbytes / seconds(lambda logits=logits: logits.clone().shape)
        for name, (call, n_bytes) in kernels_on(logits, labels).items():
            rate = n_bytes / (took := seconds(call))
            print_row(f"{k:,} classes, {dtype}", name, duration(took), f"{rate / 1e9:.0f}", f"{rate / bandwidth:.0%}")
