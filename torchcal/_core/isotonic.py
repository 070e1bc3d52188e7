"""Weighted isotonic regression with ties, on SciPy's pooling of adjacent violators.

It minimises sum w (y - f(x))^2 over all non-decreasing f, exactly. The same f has the lowest NLL.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.floating[Any]]


class Pools(NamedTuple):
    """Runs of neighbouring scores that share one fitted value, in rising order. Float64, on the host."""

    lowest: Tensor
    highest: Tensor
    value: Tensor
    weight: Tensor


def pool_adjacent_violators(x: Floats, y: Floats, w: Floats, doubt: float = 0.0) -> Pools:
    """The non-decreasing fit of outcomes y on scores x, under weights w that are not all 0.

    `doubt` is the weight of a made-up positive at the lowest score and of a made-up negative at the
    highest. Any doubt keeps the fit off 0 and 1.
    """
    from scipy.optimize import isotonic_regression

    lightest, heaviest = w.min(), w.max()
    if lightest == 0:
        x, y, w = x[w > 0], y[w > 0], w[w > 0]
    order = np.argsort(x)
    x = x[order]
    w = (w if lightest == heaviest else w[order]).astype(np.float64)
    positives = w * y[order]
    differs = x[1:] != x[:-1]
    if not differs.all():
        starts = np.flatnonzero(np.r_[True, differs])
        x, positives, w = x[starts], np.add.reduceat(positives, starts), np.add.reduceat(w, starts)
    positives[0] += doubt
    w[0] += doubt
    w[-1] += doubt
    fit = isotonic_regression(positives / w, weights=w)
    first, last = fit.blocks[:-1], fit.blocks[1:] - 1
    fields = (x[first], x[last], fit.x[first].clip(0, 1), fit.weights)
    return Pools(*(torch.from_numpy(field.astype(np.float64)) for field in fields))
