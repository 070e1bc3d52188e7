"""Any task's outputs as log-odds, a column for each yes-or-no question, and the way back."""

import math

import torch
from torch import Tensor

from torchcal._core.precision import upcast, work_dtype

FARTHEST = 1e30
"""Stands for infinity where a difference or a gradient would otherwise be NaN."""


def log_sigmoid(odds: Tensor) -> Tensor:
    # Spelt out, since torch's is exported to ONNX as log(sigmoid), which underflows.
    size = odds.abs()
    return (odds - size) / 2 - (-size).exp().log1p()


def column_scores(outputs: Tensor, sigmoid: bool, probs: bool) -> Tensor:
    """(..., C) stated probabilities, or finite log-odds, of outputs with their classes last."""
    two_classes = not sigmoid and outputs.shape[-1] == 2
    if probs:
        return (outputs[..., 1:] if two_classes else outputs).to(work_dtype(outputs.dtype))
    logits = upcast(outputs).clamp(-FARTHEST, FARTHEST)
    if sigmoid:
        return logits
    return logits[..., 1:] - logits[..., :1] if two_classes else _against_rest(logits)


def _against_rest(logits: Tensor) -> Tensor:
    gaps = logits - logits.detach().amax(-1, keepdim=True)
    is_top = torch.arange(logits.shape[-1], device=logits.device) == gaps.argmax(-1, keepdim=True)
    # The total less the top class would cancel to 0 in a confident row, so its rivals are summed apart.
    rivals = gaps.masked_fill(is_top, -math.inf)
    second = rivals.detach().amax(-1, keepdim=True)
    terms = (rivals - second).exp()
    rest = terms.sum(-1, keepdim=True)
    top = gaps.masked_fill(~is_top, 0).sum(-1, keepdim=True).exp()
    return gaps - torch.where(is_top, second + rest.log(), (top + (rest - terms) * second.exp()).log())


def as_outputs(odds: Tensor, mask: Tensor, sigmoid: bool) -> Tensor:
    """Logits in the shape of the mask, from (..., C) log-odds. A softmax renormalises them."""
    if not sigmoid:
        odds = log_sigmoid(torch.cat([-odds, odds], -1) if mask.shape[-1] == 2 else odds)
        odds = odds.masked_fill((~mask).to(odds.dtype).sum(-1, keepdim=True) == 1, 0)
    return odds.masked_fill(mask, -math.inf)
