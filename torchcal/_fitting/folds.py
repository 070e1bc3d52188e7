"""Seeded, stratified folds, and the standard error of a mean over their rows."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import HOST


def assign_folds(block: Block, n_folds: int, seed: int, groups: Tensor | None = None) -> Tensor:
    """(n,) the fold of each row, on the host. Each class is dealt out in turn, in a shuffled order.

    `groups` are codes from 0 with none left out. A group stays whole, and goes with the rarest of its classes.
    """
    strata = _strata(block).cpu()
    if groups is not None:
        _, codes, counts = strata.unique(return_inverse=True, return_counts=True)
        rarity = counts.argsort(stable=True).argsort()[codes]
        strata = rarity.new_zeros(int(groups.max()) + 1).scatter_reduce_(0, groups, rarity, "amin", include_self=False)
    shuffled = torch.randperm(len(strata), generator=torch.Generator().manual_seed(seed), device=HOST)
    # NumPy sorts the narrowest integers by counting.
    keys = (strata[shuffled] + 1).numpy().astype(np.min_scalar_type(int(strata.max()) + 1))
    order = shuffled[torch.from_numpy(keys.argsort(kind="stable"))]
    folds = torch.empty_like(order).scatter_(0, order, torch.arange(len(strata), device=HOST) % n_folds)
    return folds if groups is None else folds[groups]


def split_repeats(block: Block, folds: Tensor, n_folds: int) -> tuple[Block, Tensor]:
    """A row of weight w is w rows: deal them out from its own fold on, with a copy of it in each."""
    weights = block.all_weights()
    turns = torch.arange(n_folds, device=weights.device).view(-1, *[1] * weights.ndim)
    each = (weights / n_folds).floor()
    shares = (each + (weights - each * n_folds - turns).clamp(0, 1)).flatten(0, 1)
    reached = (shares > 0).reshape(len(shares), -1).any(1).nonzero()[:, 0]
    rows, turn = reached % len(block), reached.cpu() // len(block)
    return replace(block[rows], weights=shares[reached]), (folds[rows.cpu()] + turn) % n_folds


def _strata(block: Block) -> Tensor:
    if not block.sigmoid:
        return block.labels.argmax(1) if block.soft else block.labels
    # A row goes with the rarest of its labels, which is the one that a fold could lack.
    positive = block.labels > 0.5
    rarity = positive / positive.sum(0).clamp(min=1)
    return rarity.argmax(1).masked_fill(~positive.any(1), -1)


def mean_and_error(totals: Tensor, weights: Tensor, repeats: Tensor | None = None) -> tuple[float, float]:
    """The weighted mean and its standard error, from each independent unit's weighted total and weight.

    Neither the labels of one row nor a large weight pass for more data, unless a unit stands for several `repeats`.
    """
    mean, residuals = totals.sum() / weights.sum(), totals - totals.sum() / weights.sum() * weights
    n = len(weights) if repeats is None else max(float(repeats.sum()), 2)
    spread = (residuals if repeats is None else residuals / repeats.sqrt()).norm()
    return float(mean), float(spread / weights.sum()) * math.sqrt(n / (n - 1))
