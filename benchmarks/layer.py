"""Each scaler's forward, without gradients, beside its bare arithmetic on ready float32 values."""

import torch
from torch.nn.functional import linear

from benchmarks.cases import data, fitted_layer
from benchmarks.harness import duration, in_turns, print_header, print_row

CASES = (
    ("TemperatureScaler", 256, 1000),
    ("TemperatureScaler", 512, 50_257),
    ("VectorScaler", 256, 1000),
    ("MatrixScaler", 256, 1000),
    ("MatrixScaler", 1, 1000),
)


def bare(name, layer, logits):
    if name == "TemperatureScaler":
        return "`z / T`", lambda: logits / 2.1
    weight, bias = layer.weight.float(), layer.bias.float()
    if name == "VectorScaler":
        return "`addcmul`", lambda: torch.addcmul(bias, logits, weight)
    return "`linear`", lambda: linear(logits, weight, bias)


def compare_on(name, n, k, device):
    layer, logits = fitted_layer(name, k, device), data(n, k, device)[0]
    operation, call = bare(name, layer, logits)
    with torch.no_grad():
        ours, theirs = in_turns([lambda: layer(logits), call], device)
    print_row(f"{name}, {n:,} x {k:,}", duration(ours), operation, duration(theirs), f"{ours / theirs:.2f}")


def main(device="cpu"):
    print_header("forward", "time", "bare", "its time", "ours over bare")
    for case in CASES:
        compare_on(*case, device)
