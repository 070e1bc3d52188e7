"""Weighted isotonic regression with ties, on SciPy's pooling of adjacent violators.

It minimises sum w (y - f(x))^2 over all non-decreasing f, exactly. The same f has the lowest NLL.
"""

from typing import Any, NamedTuple

import numpy as np

from torchcal._core.precision import Floats


class Pools(NamedTuple):
    """Runs of neighbouring scores that share one fitted value, in rising order. Float64."""

    lowest: Floats
    highest: Floats
    value: Floats
    weight: Floats


class _Runs(NamedTuple):
    """Neighbouring scores that are known to end in one pool."""

    ordered: Floats
    """All scores."""
    borders: Any
    """Where in those each run starts, and where the last ends."""
    positives: Floats
    weight: Floats


def pool_adjacent_violators(x: Floats, y: Floats, w: Floats | None, doubt: float = 0.0) -> Pools:
    """The non-decreasing fit of outcomes y on scores x, under weights w that are not all 0.

    `doubt` is the weight of a made-up positive at the lowest score and of a made-up negative at the
    highest. Any doubt keeps the fit off 0 and 1.
    """
    from scipy.optimize import isotonic_regression

    is_positive = y == 1
    if w is None and np.count_nonzero(is_positive) + np.count_nonzero(y == 0) == len(y):
        runs = _runs_from_each_positive(x, is_positive)
    else:
        runs = _runs_of_ties(x, y, np.ones(len(x)) if w is None else w)
    runs.positives[0] += doubt
    runs.weight[0] += doubt
    runs.weight[-1] += doubt
    fit = isotonic_regression(runs.positives / runs.weight, weights=runs.weight)
    borders = runs.borders[fit.blocks]
    lowest, highest = (runs.ordered[places].astype(np.float64) for places in (borders[:-1], borders[1:] - 1))
    return Pools(lowest, highest, np.minimum(fit.x[fit.blocks[:-1]], 1), fit.weights)


def _runs_from_each_positive(x: Floats, is_positive: Any) -> _Runs:
    """Negatives always pool with the positive below them. So plain sorts will do, which are quicker than an order."""
    ordered = np.sort(x)
    positives = np.sort(x.compress(is_positive))
    starts = np.concatenate([[0], ordered.searchsorted(positives), [len(x)]])
    # Tied positives have one start, and so has the first run if it begins with a positive.
    places = np.concatenate([[0], np.flatnonzero(starts[1:] != starts[:-1]) + 1])
    counts = (places[1:] - places[:-1]).astype(np.float64)
    counts[0] -= 1
    borders = starts[places]
    return _Runs(ordered, borders, counts, (borders[1:] - borders[:-1]).astype(np.float64))


def _runs_of_ties(x: Floats, y: Floats, w: Floats) -> _Runs:
    if w.min() == 0:
        x, y, w = x[w > 0], y[w > 0], w[w > 0]
    order = np.argsort(x)
    x, w = x[order], w[order].astype(np.float64)
    positives = w * y[order]
    borders = np.flatnonzero(np.concatenate([[True], x[1:] != x[:-1], [True]]))
    if len(borders) > len(x):
        return _Runs(x, borders, positives, w)
    return _Runs(x, borders, np.add.reduceat(positives, borders[:-1]), np.add.reduceat(w, borders[:-1]))
