"""Newton's method on many small logistic regressions at once, a row of coefficients each.

The step is -H^-1 g, quartered until the loss falls. A problem is done once the expected gain g . H^-1 g / 2 is under
1e-9 of its loss, and the step moves the log-odds of neither extreme score by more than 0.1%.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcal._core.precision import Flags, Floats

_TOLERANCE = 1e-9
_SETTLED_ODDS = 1e-3
_COLLINEAR = 1e-6
"""Of a curvature: a little above the rounding of sums in float32."""
_MOST_PASSES = {torch.float32: 16, torch.float64: 200}
_ROUNDING = {torch.float32: 3e-7, torch.float64: 1e-13}
"""Of a loss whose terms were computed in each dtype."""
_IDENTITY = {size: np.eye(size) for size in (2, 3)}


class Quadratic(NamedTuple):
    """The loss of C problems near a point. Coefficients are F slopes, then an intercept."""

    loss: Floats
    """(C,)"""
    gradient: Floats
    """(C, F + 1), in the coefficients of the features less `centre`."""
    hessian: Floats
    """(C, F + 1, F + 1), likewise."""
    centre: Floats
    """(C, F)"""

    def next_centre(self) -> Floats:
        """The features' mean under the curvature. Measured from it, no outlier or offset costs digits."""
        shift = self.hessian[:, -1, :-1] / self.hessian[:, -1, -1:]
        return self.centre + np.where(np.isfinite(shift), shift, 0)

    def covariance(self, scatter: Floats | None = None) -> Floats:
        """Of the features' own coefficients. `scatter` is the gradient's, where that is not the Hessian."""
        identity = _IDENTITY[self.gradient.shape[1]]
        # A direction in which the scores never varied gets a vast variance, and not an error.
        ridge = identity * (_COLLINEAR * self.hessian + _COLLINEAR**2)
        centred = np.linalg.inv(self.hessian + ridge)
        if scatter is not None:
            centred = centred @ (scatter + ridge) @ centred
        uncentring = identity + np.zeros_like(ridge)
        uncentring[:, -1, :-1] = -self.centre
        covariance: Floats = uncentring @ centred @ uncentring.transpose(0, 2, 1)
        return covariance


QuadraticObjective = Callable[[Floats, Floats], Quadratic]
"""(coefficients, centre) -> Quadratic, in one pass over the data."""


def minimise(
    objective: QuadraticObjective,
    start: Floats,
    at_start: Quadratic,
    free: Flags,
    ends: Floats,
    nonnegative: bool,
    dtype: torch.dtype,
) -> tuple[Floats, Flags]:
    """The best coefficients, and for each problem whether they were reached.

    Only the (C, F + 1) `free` coefficients move. `ends` are the (C, 2, F + 1) features of the extreme scores.
    """
    point, here = start, at_start
    length = np.ones(len(point))
    for _ in range(_MOST_PASSES[dtype]):
        step, gain = _best_step(here, point, free, nonnegative)
        is_near = gain <= _TOLERANCE * here.loss
        if is_near.any():
            # One far score can hold the curvature, and hide a large gain behind many small ones.
            moved, odds = (np.abs(ends @ values[..., None]) for values in (step, point))
            arrived = is_near & (moved <= _SETTLED_ODDS * (1 + odds)).all((1, 2))
            point, step = _where(arrived, point + step, point), _where(arrived, 0 * step, step)
            free = free & ~arrived[:, None]
        if not free.any():
            break

        trial = point + length[:, None] * step
        there = objective(trial, here.next_centre())
        is_better = there.loss <= here.loss * (1 + _ROUNDING[dtype]) - 1e-4 * length * gain
        if is_better.all():
            point, here = trial, there
        else:
            point = _where(is_better, trial, point)
            here = Quadratic(*(_where(is_better, new, old) for new, old in zip(there, here, strict=True)))
        length = np.where(is_better, np.minimum(4 * length, 1), length / 4)
    return point, free.sum(1) == 0


def _where(chosen: Flags, new: Floats, old: Floats) -> Floats:
    return np.where(chosen.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def _best_step(here: Quadratic, point: Floats, free: Flags, nonnegative: bool) -> tuple[Floats, Floats]:
    """The step to the quadratic's least value, and the decrease."""
    step = _solve(here.hessian, here.gradient, free)
    change = (step * here.gradient).sum(1) / 2
    # Sums that overflowed give no step.
    if not np.isfinite(change).all() or (nonnegative and (point + step)[:, :-1].min() < 0):
        step, change = _best_within_bounds(here, point, free, nonnegative)
    step[:, -1] -= (step[:, :-1] * here.centre).sum(1)
    return step, np.abs(change)


def _best_within_bounds(here: Quadratic, point: Floats, free: Flags, nonnegative: bool) -> tuple[Floats, Floats]:
    """Tries every set of slopes that could be held at 0."""

    def times_hessian(step: Floats) -> Any:
        return (here.hessian @ step[..., None])[..., 0]

    best, least = np.zeros_like(point), np.full(len(point), np.inf)
    for zeroed in itertools.product((False, True) if nonnegative else (False,), repeat=point.shape[1] - 1):
        held = free & np.array([*zeroed, False])
        forced = np.where(held, -point, 0)
        step = forced + _solve(here.hessian, here.gradient + times_hessian(forced), free & ~held)
        change = (step * (here.gradient + times_hessian(step) / 2)).sum(1)
        wins = change < least
        if nonnegative:
            wins &= ((point + step)[:, :-1] >= 0).all(1)
        best, least = _where(wins, step, best), np.where(wins, change, least)
    return best, least


def _solve(hessian: Floats, gradient: Floats, free: Flags) -> Floats:
    """Newton's step in the free coefficients."""
    scale = free / np.sqrt(np.maximum(hessian.diagonal(0, 1, 2), 1e-200))
    # The ridge picks one solution where features are collinear, as on two distinct scores.
    standardised = hessian * scale[:, :, None] * scale[:, None, :] + 1e-11 * _IDENTITY[gradient.shape[1]]
    step: Floats = -scale * np.linalg.solve(standardised, (scale * gradient)[..., None])[..., 0]
    return step
