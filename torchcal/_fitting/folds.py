"""Seeded, stratified folds, and the standard error of a mean over their rows."""

import math

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import HOST


def assign_folds(block: Block, n_folds: int, seed: int) -> Tensor:
    """(n,) the fold of each row, on the host. Each class is dealt out in turn, in a shuffled order."""
    shuffled = torch.randperm(len(block), generator=torch.Generator().manual_seed(seed), device=HOST)
    order = shuffled[_strata(block).cpu()[shuffled].argsort(stable=True)]
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(block), device=HOST) % n_folds)


def _strata(block: Block) -> Tensor:
    if not block.independent:
        return block.labels.argmax(1) if block.soft else block.labels
    # A row goes with the rarest of its labels, which is the one that a fold could lack.
    positive = block.labels > 0.5
    rarity = positive / positive.sum(0).clamp(min=1)
    return rarity.argmax(1).masked_fill(~positive.any(1), -1)


def mean_and_error(totals: Tensor, weights: Tensor) -> tuple[float, float]:
    """The weighted mean and its standard error, from each row's weighted total and weight.

    Rows are the independent draws, so neither the labels of one row nor a large weight pass for more data.
    """
    mean, n = totals.sum() / weights.sum(), len(weights)
    return float(mean), float((totals - mean * weights).norm() / weights.sum()) * math.sqrt(n / (n - 1))
