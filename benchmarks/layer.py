"""Each scaler's forward, without gradients, beside its bare arithmetic on ready float32 values."""

from functools import partial

import torch
from torch.nn.functional import linear

from benchmarks.cases import data, fitted_layer
from benchmarks.harness import duration, in_turns, print_header, print_row

CASES = (
    ("TemperatureScaler", 256, 1000),
    ("TemperatureScaler", 1, 1000),
    ("TemperatureScaler", 512, 50_257),
    ("VectorScaler", 256, 1000),
    ("VectorScaler", 1, 1000),
    ("MatrixScaler", 256, 1000),
    ("MatrixScaler", 1, 1000),
)


def bare(name, layer, logits):
    if name == "TemperatureScaler":
        return "`z / T`", partial(torch.div, logits, 2.1)
    weight, bias = layer.weight.float(), layer.bias.float()
    if name == "VectorScaler":
        return "`addcmul`", partial(torch.addcmul, bias, logits, weight)
    return "`linear`", partial(linear, logits, weight, bias)


def repeated(call, count):
    for _ in range(count):
        call()


def compare_on(name, n, k, device):
    layer, logits = fitted_layer(name, k, device), data(n, k, device)[0]
    operation, call = bare(name, layer, logits)
    n_calls = max(1, min(100, 2**22 // (n * k)))  # Reading the clock would be a part of one row's time.
    with torch.no_grad():
        calls = [partial(repeated, work, n_calls) for work in (partial(layer, logits), call)]
        ours, theirs = (seconds / n_calls for seconds in in_turns(calls, device))
    print_row(f"{name}, {n:,} x {k:,}", duration(ours), operation, duration(theirs), f"{ours / theirs:.2f}")


def main(device="cpu"):
    print_header("forward", "time", "bare", "its time", "ours over bare")
    for case in CASES:
        compare_on(*case, device)
