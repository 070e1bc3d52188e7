"""The temperature that minimises the NLL, or the reason why there is none.

With b = 1/T, logits z, the true class c and q = softmax(b z), as means over weighted rows:

    L(b)   = logsumexp(b z) - b z_c
    L'(b)  = E_q[z] - z_c
    L''(b) = Var_q[z] >= 0, so L is convex

The third and fourth derivatives are the next cumulants of z under q, and one pass gives all four. The search takes
Newton steps in log b, with a line search. It stops once the root of the Taylor polynomial of L' has an estimated
relative error under 3e-6 (1e-9 on small inputs), and returns that root with no pass to confirm it.

There is no optimum if every row is right (L falls as b grows), or if L'(0) >= 0 (no better than chance).
"""

import contextlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import NLLOverflowError
from torchcal._core.precision import HOST
from torchcal._data.source import Source
from torchcal._fitting.lbfgs import bisect, line_search
from torchcal._fitting.solution import Solution
from torchcal._kernels.backends import N_TEMPERATURE_SUMS, TemperatureSums, backend_for

SEPARABLE = (
    "Every calibration row is predicted correctly, so the NLL has no finite optimum. T was set to claim a mean "
    "confidence of at most (n + 1) / (n + 2). Calibrate on more data that the model was not trained on."
)
WORSE_THAN_CHANCE = (
    "The outputs are no better than chance, so the NLL falls without end as T grows; T was set to a large "
    "value. The labels may be misaligned with the outputs (shuffled, shifted or in another class order)."
)
_CONSTANT = "The logits do not differ between classes, so every temperature is as good as 1. Check the model."
_STALLED = "The search for T stalled before it converged. Check the logits for extreme values."
_NEAR_CHANCE = (
    "The outputs are barely better than chance, so T is large and poorly determined. The labels may be "
    "misaligned with the outputs (shuffled, shifted or in another class order)."
)

_TOLERANCE = 3e-6
_CHEAP_TOLERANCE = 1e-9
_SAMPLE_TOLERANCE = 3e-3
_CHEAP_SCORES = 2**18
_MOST_ITERATIONS = 60
_LONGEST_STEP = 2.0
_FIRST_TRIES = tuple(2.0**power for power in range(-4, 4))
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-36, 1e36


@dataclass(frozen=True)
class TemperatureFit:
    scale: float
    nll_before: float
    nll_after: float
    problem: str | None = None
    caveats: tuple[str, ...] = ()
    mean_gap: float = math.inf
    """How far the true class lies below the top logit, on average."""
    curvature: float = 0.0
    """Of the mean NLL in log T."""

    @property
    def temperature(self) -> float:
        return 1 / self.scale

    def solution(self) -> Solution:
        parameters = {"divisor": torch.tensor(self.temperature, dtype=torch.float64, device=HOST)}
        return Solution(parameters, self.nll_before, self.nll_after, self.problem, self.caveats, 0)


def converged(
    scale: float, nll_before: float, nll_after: float, near: TemperatureSums, near_scale: float, n_rows: float
) -> TemperatureFit:
    """The record of an optimum, given the mean sums at a scale close to it."""
    # Twice the log-likelihood ratio against uniform outputs is about n_rows * curvature.
    near_chance = n_rows >= 100 and n_rows * near.curvature < 9 and near.nll > 0.5
    # The NLL is convex, so any excess over the unscaled one is rounding.
    nll_after, caveats = min(nll_after, nll_before), (_NEAR_CHANCE,) * near_chance
    return TemperatureFit(scale, nll_before, nll_after, None, caveats, near.shortfall / near_scale, near.curvature)


def most_confidence(n_rows: float) -> float:
    """Laplace's rule of succession: what n right answers out of n can justify."""
    return 1 - 1 / (max(n_rows, 1) + 2)


class _Objective:
    """The mean `TemperatureSums` of a source at any scale. The first pass can also give the unscaled NLL."""

    def __init__(self, source: Source, baseline: bool) -> None:
        self.source = source
        self.nll_before = math.inf
        self._wants_baseline = baseline
        self._known: dict[float, TemperatureSums] = {}

    def __call__(self, scale: float) -> TemperatureSums:
        if scale not in self._known:
            with_baseline = self._wants_baseline and scale != 1
            self._measure((scale, 1.0) if with_baseline else (scale,), n_derived=1)
        return self._known[scale]

    def starting_point(self, guess: float) -> float:
        """A GPU tries several scales in the time that it would take to wait for one."""
        if self.source.solver_device != HOST:
            with contextlib.suppress(NLLOverflowError):  # Perhaps only at the largest.
                return min(zip(self._measure(_FIRST_TRIES, len(_FIRST_TRIES)), _FIRST_TRIES, strict=True))[1]
        return guess

    def _measure(self, scales: tuple[float, ...], n_derived: int) -> list[float]:
        """The NLL at each scale. All the sums of the derived ones become known."""

        def kernel(block: Block) -> Tensor:
            return backend_for(block).softmax_sums(block.as_softmax(), scales, n_derived, 0)

        total, weight = self.source.total(kernel, N_TEMPERATURE_SUMS * len(scales)).tolist(), self.source.counts.weight
        means = [value / weight for value in total]
        losses = means[::N_TEMPERATURE_SUMS]
        if not all(map(math.isfinite, means[: n_derived * N_TEMPERATURE_SUMS] + losses)):
            raise NLLOverflowError
        for index, scale in enumerate(scales[:n_derived]):
            self._known[scale] = TemperatureSums(*means[index * N_TEMPERATURE_SUMS : (index + 1) * N_TEMPERATURE_SUMS])
        if self._wants_baseline:
            self.nll_before, self._wants_baseline = losses[scales.index(1.0)], False
        return losses

    def unfinished(self, scale: float, problem: str) -> TemperatureFit:
        nll = self(scale).nll
        return TemperatureFit(scale, self.nll_before, nll, problem)


def fit_temperature(
    source: Source, start: float = 1.0, *, baseline: bool = True, is_near: bool = False
) -> TemperatureFit:
    """Without `baseline`, `nll_before` is left infinite.

    `start` is a guess at T, and affects only the number of passes. If it `is_near`, a small sample would not better it.
    """
    scale, profile = _bounded(1 / start), _Objective(source, baseline)
    if (sample := source.sample(only_if_enough=is_near)) is None:
        scale = profile.starting_point(scale)
    else:
        # A sample can mislead, so it only chooses where the search on all rows begins.
        on_sample = _Objective(sample, baseline=False)
        if on_sample(near := on_sample.starting_point(scale)).shortfall > 0:
            guess = _search(on_sample, near, _SAMPLE_TOLERANCE)
            scale = guess.scale if guess.problem is None else scale
    if profile(scale).shortfall == 0:
        return _most_confident(profile)
    return _search(profile, scale, _CHEAP_TOLERANCE if source.n_scores <= _CHEAP_SCORES else _TOLERANCE)


def _bounded(scale: float) -> float:
    return min(max(scale, _SMALLEST_SCALE), _LARGEST_SCALE)


def _search(profile: _Objective, scale: float, tolerance: float) -> TemperatureFit:
    mean_gap = profile(scale).shortfall / scale
    if not 1e-4 < scale * mean_gap < 20:  # Far from any likely optimum: start from the logits' own scale.
        scale = _bounded(0.5 / mean_gap)
    origin = scale

    for iteration in range(_MOST_ITERATIONS):
        sums = profile(scale)
        step, error = _taylor_step(sums)
        if error < tolerance:
            change = step * (
                sums.slope + step * (sums.curvature / 2 + step * (sums.third + step * sums.fourth / 4) / 6)
            )
            n_rows = profile.source.counts.n_effective
            return converged(scale * (1 + step), profile.nll_before, sums.nll + change, sums, scale, n_rows)
        heads_for_zero = iteration > 0 and sums.slope > sums.curvature / 2
        if heads_for_zero and _rises_from_zero(profile, min(origin, 1 / mean_gap)):
            return profile.unfinished(_bounded(1e-3 / mean_gap), WORSE_THAN_CHANCE)
        if (better := _descend(profile, scale)) is None:
            break
        scale = better
    return profile.unfinished(scale, _STALLED)


def _descend(profile: _Objective, scale: float) -> float | None:
    """One step of L-BFGS in log b. With one parameter the exact curvature beats any history, so it keeps none."""
    here = profile(scale)
    direction = -_inverse_curvature(here) * here.slope

    def scale_at(step: float) -> float:
        return _bounded(scale * math.exp(min(step * direction, 200)))

    def along(step: float) -> tuple[float, float]:
        there = profile(scale_at(step))
        return there.nll, there.slope * direction

    if not here.slope * direction < 0:
        return None
    step = line_search(along, here.nll, here.slope * direction, min(1.0, _LONGEST_STEP / abs(direction)))
    return None if step is None else scale_at(step)


def _inverse_curvature(sums: TemperatureSums) -> float:
    """In log b. Exact at the optimum, and elsewhere adjusted so that a unit step lands close to it."""
    step, error = _taylor_step(sums)
    if error < 0.01 and step != 0:
        return -math.log1p(step) / sums.slope
    # At the optimum the expected shortfall equals the true one, and its logarithm is nearly linear in log b.
    expected = sums.shortfall - sums.slope
    if min(expected, sums.curvature) > 1e-20 * sums.shortfall > 0 and expected != sums.shortfall:
        return math.log(sums.shortfall / expected) * expected / (sums.curvature * sums.slope)
    return 2 / max(abs(sums.slope), 1e-300)


def _taylor_step(sums: TemperatureSums) -> tuple[float, float]:
    """The relative change in b that minimises the Taylor polynomial, and an estimate of its error."""
    if not abs(sums.slope) < 0.4 * sums.curvature:
        return 0.0, math.inf
    slope, third, fourth = (value / sums.curvature for value in (sums.slope, sums.third, sums.fourth))
    # Successive derivatives grow by about this factor, which sizes the first term left out.
    growth = max(2.0, abs(third), math.sqrt(abs(fourth)))
    if abs(slope) * growth > 0.8:
        return 0.0, math.inf
    step = -slope
    for _ in range(8):
        residual = slope + step * (1 + step * (third / 2 + step * fourth / 6))
        step -= residual / max(1 + step * (third + step * fourth / 2), 0.2)
    if abs(step) > 0.5:
        return 0.0, math.inf
    return step, growth**3 * step**4 / 12 + abs(residual)


def _rises_from_zero(profile: _Objective, scale: float) -> bool:
    """By convexity there is no optimum at any b > 0 if the NLL does not fall as b leaves 0."""
    sums = profile(_bounded(scale * 1e-9))
    return sums.slope >= -1e-6 * sums.shortfall


def _most_confident(profile: _Objective) -> TemperatureFit:
    target = most_confidence(profile.source.counts.n_effective)
    low, high = math.log(1e-20), math.log(1e20)
    floor, ceiling = profile(math.exp(low)).confidence, profile(math.exp(high)).confidence
    if ceiling - floor < 1e-7:
        return profile.unfinished(1.0, _CONSTANT)
    if not floor < target < ceiling:  # Ties for the top class put the target out of reach.
        return profile.unfinished(1.0, SEPARABLE)
    # The margin covers float32's rounding of each confidence.
    log_scale = bisect(lambda x: profile(math.exp(x)).confidence <= target - 2e-7, low, high, steps=28)
    return profile.unfinished(math.exp(log_scale), SEPARABLE)
