"""Finds the plain optimum by Newton steps in log b, each of which is a pass over the rows.

It stops once the root of the Taylor polynomial of L' has a small enough estimated error, and returns that root with no
pass to confirm it.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import NLLOverflowError
from torchcal._core.issues import Issue, refusal
from torchcal._core.sums import Sums
from torchcal._data.rows import Rows
from torchcal._fitting.standard_error import SlopeSums
from torchcal._fitting.temperature.outcome import (
    SEPARABLE,
    WORSE_THAN_CHANCE,
    TemperatureFit,
    converged,
)
from torchcal._fitting.temperature.taylor import taylor_nll, taylor_step
from torchcal._kernels.backends import TemperatureSums
from torchcal._kernels.sigmoid import temperature_sums

_STALLED = refusal("unfinished", "The search for T stalled before it converged. Check the logits for extreme values.")
_MOST_ITERATIONS = 60
_LONGEST_STEP = 2.0
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-36, 1e36


class Objective:
    """The mean `TemperatureSums` of some rows at any scale. With `baseline`, the first pass also finds `nll_before`."""

    def __init__(self, rows: Rows, weight: float, n_rows: float, baseline: bool, with_error: bool = False) -> None:
        self.n_rows = n_rows
        self.nll_before = math.inf
        self._rows = rows
        self._weight = weight
        self._wants_baseline = baseline
        self._known: dict[float, TemperatureSums] = {}
        self._with_error = with_error
        self.slope_sums: dict[float, Sums] = {}
        """With `with_error`, the total of `sums_with_slopes` at each scale that is known."""

    def at(self, scale: float) -> TemperatureSums:
        if scale not in self._known:
            self._measure(scale)
        return self._known[scale]

    def adopt(self, scale: float, sums: Sums) -> None:
        """Take a first pass that was made as the rows were read."""
        self._rows.progress.passes += 1
        self.slope_sums[scale] = sums
        self._take(scale, sums["cards"])

    def unfinished(self, scale: float, problem: Issue) -> TemperatureFit:
        nll = self.at(scale).nll
        return TemperatureFit(scale, self.nll_before, nll, problem)

    def _measure(self, scale: float) -> None:
        scales = with_baseline(scale) if self._wants_baseline else (scale,)

        def kernel(block: Block, slopes: Tensor | None = None) -> Tensor:
            return temperature_sums(block, scales, 1, slopes)

        if self._with_error:
            summing = SlopeSums(kernel, 1, self._rows.grouping)
            self.slope_sums[scale] = self._rows.sum(summing, rest=summing.rest)
            cards = self.slope_sums[scale]["cards"]
        else:
            cards = self._rows.sum(kernel)
        self._take(scale, cards)

    def _take(self, scale: float, cards: Tensor) -> None:
        means = (cards / self._weight).tolist()
        unscaled_nll = means[-1][0]
        if not math.isfinite(sum(means[0]) + unscaled_nll):
            if self._rows.recheck is not None:  # The logits were left unchecked, and this names any bad one.
                self._rows.recheck()
            raise NLLOverflowError
        self._known[scale] = TemperatureSums(*means[0])
        if self._wants_baseline:
            self.nll_before = unscaled_nll
            self._wants_baseline = False


def with_baseline(scale: float) -> tuple[float, ...]:
    """The scales of a pass that also finds the NLL of the raw outputs."""
    return (scale,) if scale == 1 else (scale, 1.0)


def bounded(scale: float) -> float:
    return min(max(scale, _SMALLEST_SCALE), _LARGEST_SCALE)


def search(objective: Objective, scale: float, tolerance: float) -> TemperatureFit:
    """From a first `scale`, to within a relative `tolerance`."""
    mean_gap = objective.at(scale).shortfall / scale
    if mean_gap == 0:
        return objective.unfinished(scale, SEPARABLE)
    if not 1e-4 < scale * mean_gap < 20:  # Far from any likely optimum: start from the logits' own scale.
        scale = bounded(0.5 / mean_gap)

    first_scale = scale
    bracket = _Bracket()
    for iteration in range(_MOST_ITERATIONS):
        sums = objective.at(scale)
        step, error = taylor_step(sums)
        if error < tolerance:
            nll = taylor_nll(sums, step)
            return converged(scale * (1 + step), objective.nll_before, nll, sums, scale, objective.n_rows)

        heads_for_zero = iteration > 0 and bracket.below == 0 and sums.slope > sums.curvature / 2
        if heads_for_zero and _rises_from_zero(objective, min(first_scale, 1 / mean_gap)):
            return objective.unfinished(bounded(1e-3 / mean_gap), WORSE_THAN_CHANCE)

        proposed = bracket.next_scale(scale, sums)
        if proposed is None:
            break
        scale = proposed
    return objective.unfinished(scale, _STALLED)


@dataclass
class _Bracket:
    """The scales between which the optimum is known to lie."""

    below: float = 0.0
    above: float = math.inf
    reach: float = _LONGEST_STEP
    """The longest step in log b. It doubles each time that it holds one back."""

    def next_scale(self, scale: float, sums: TemperatureSums) -> float | None:
        """Newton's, or the middle if that lies outside. None if no number is left inside."""
        # The NLL is convex, so the sign of its slope says on which side the optimum lies.
        if sums.slope < 0:
            self.below = scale
        else:
            self.above = scale

        direction = -_inverse_curvature(sums) * sums.slope
        proposed = bounded(scale * math.exp(min(max(direction, -self.reach), self.reach)))
        if abs(direction) > self.reach:
            self.reach = min(2 * self.reach, 100)
        if not self.below < proposed < self.above:
            proposed = math.sqrt(self.below * self.above)
        return proposed if self.below < proposed < self.above else None


def _inverse_curvature(sums: TemperatureSums) -> float:
    """In log b. Exact at the optimum, and elsewhere adjusted so that a unit step lands close to it."""
    step, error = taylor_step(sums)
    if error < 0.01 and step != 0:
        return -math.log1p(step) / sums.slope
    # At the optimum the expected shortfall equals the true one, and its logarithm is nearly linear in log b.
    expected = sums.shortfall - sums.slope
    if min(expected, sums.curvature) > 1e-20 * sums.shortfall > 0 and expected != sums.shortfall:
        return math.log(sums.shortfall / expected) * expected / (sums.curvature * sums.slope)
    return 2 / max(abs(sums.slope), 1e-300)


def _rises_from_zero(objective: Objective, scale: float) -> bool:
    """By convexity there is no optimum at any b > 0 if the NLL does not fall as b leaves 0."""
    sums = objective.at(bounded(scale * 1e-9))
    return sums.slope >= -1e-6 * sums.shortfall
