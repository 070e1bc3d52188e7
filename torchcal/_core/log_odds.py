"""The way back from the log-odds of yes-or-no questions to any task's outputs."""

import math

import torch
from torch import Tensor

from torchcal._core.precision import is_free_to_read, is_plain

FARTHEST = 1e30
"""Stands for infinity where a difference or a gradient would otherwise be NaN."""


def log_sigmoid(odds: Tensor) -> Tensor:
    if is_plain(odds):
        return torch.nn.functional.logsigmoid(odds)
    # Spelt out, since torch's is exported to ONNX as log(sigmoid), which underflows.
    size = odds.abs()
    return (odds - size) / 2 - (-size).exp().log1p()


def as_outputs(odds: Tensor, mask: Tensor, sigmoid: bool) -> Tensor:
    """Logits in the shape of the mask, from (..., C) log-odds. A softmax renormalises them."""
    if not sigmoid:
        odds = log_sigmoid(torch.cat([-odds, odds], -1) if mask.shape[-1] == 2 else odds)
    if is_free_to_read(mask) and not mask.numpy().any():
        return odds
    if not sigmoid:
        odds = odds.masked_fill((~mask).to(odds.dtype).sum(-1, keepdim=True) == 1, 0)
    return odds.masked_fill(mask, -math.inf)
