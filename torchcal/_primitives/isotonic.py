"""Weighted isotonic regression with ties, on SciPy's pooling of adjacent violators."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Pools(NamedTuple):
    """Runs of neighbouring scores that share one fitted value, in rising order. Float64, on the host."""

    lowest: Tensor
    highest: Tensor
    value: Tensor
    weight: Tensor


def pool_adjacent_violators(scores: Tensor, outcomes: Tensor, weights: Tensor, doubt: float = 0.0) -> Pools:
    """The non-decreasing fit of outcomes on scores, which need some positive weight.

    `doubt` is the weight of a made-up positive at the lowest score and of a made-up negative at the
    highest. Any doubt keeps the fit off 0 and 1.
    """
    from scipy.optimize import isotonic_regression

    x, y, w = (values.cpu().numpy() for values in (scores, outcomes, weights))
    counted = np.flatnonzero(w > 0)
    order = counted[np.argsort(x[counted])]
    x, y, w = x[order].astype(np.float64), y[order], w[order].astype(np.float64)
    starts = np.flatnonzero(np.r_[True, x[1:] != x[:-1]])
    x, positives, w = x[starts], np.add.reduceat(w * y, starts), np.add.reduceat(w, starts)
    positives[0] += doubt
    w[0] += doubt
    w[-1] += doubt
    fit = isotonic_regression(positives / w, weights=w)
    first, last = fit.blocks[:-1], fit.blocks[1:] - 1
    return Pools(*map(torch.from_numpy, (x[first], x[last], fit.x[first].clip(0, 1), fit.weights.copy())))
