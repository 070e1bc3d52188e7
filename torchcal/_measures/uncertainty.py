"""How sure a binned L1 calibration error is. It needs only the sums by bin, so it serves any size."""

from typing import NamedTuple

import numpy as np

from torchcal._core.errors import check_integer, check_number
from torchcal._core.isotonic import Floats
from torchcal._fitting.lbfgs import bisect
from torchcal._measures.binned import BinSums, error_of, warn_of_light_weights

_DRAWS, _LEAST_DRAWS = 2000, 200
_MOST_VALUES = 2 * 10**7
_NORMAL_ENOUGH = 10.0
_CLEAR_GAP = 3.0


class ErrorInterval(NamedTuple):
    estimate: float
    """The ECE as measured, which noise biases upwards."""
    low: float
    high: float
    noise_floor: float
    """The mean ECE of a perfectly calibrated model with these confidences and this many rows."""
    p_value: float
    """How often such a model shows an ECE at least as large as the estimate."""


def check_level(level: float, seed: int) -> None:
    check_integer("seed", seed, 0)
    if not check_number("level", level) < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, but is {level}.")


def interval_of(table: BinSums, level: float = 0.95, seed: int = 0) -> ErrorInterval:
    warn_of_light_weights(table)
    occupied = (table.weight > 0).cpu().numpy()
    count, stated, happened, stated_squared, _, error_squared = (part.cpu().numpy()[occupied] for part in table)
    generator = np.random.default_rng(seed)
    total, estimate = count.sum(), float(error_of(table))
    gaps = (happened - stated) / total

    null_variance = np.maximum(stated - stated_squared, 0)
    null_errors = np.abs(_calibrated_gaps(count, stated, null_variance, generator)).sum(1) / total
    p_value = (1 + np.sum(null_errors >= estimate * (1 - 1e-9))) / (1 + len(null_errors))

    # A bin with no mistakes shows no variance, and a miscalibrated one hides some: take the larger.
    observed_variance = error_squared - (happened - stated) ** 2 / count
    deviations = np.sqrt(np.maximum(null_variance, observed_variance)) / total
    noise = _normal_draws(len(count), generator)
    tail = (1 - level) / 2
    low = estimate - _largest_excess(gaps, deviations, noise, tail)
    if p_value > tail:
        low = 0.0
    high = _highest_error(estimate, deviations, noise, tail)
    return ErrorInterval(estimate, max(low, 0.0), min(high, 1.0), float(null_errors.mean()), float(p_value))


def _normal_draws(n_bins: int, generator: np.random.Generator) -> Floats:
    return generator.standard_normal((min(_DRAWS, max(_LEAST_DRAWS, _MOST_VALUES // n_bins)), n_bins))


def _calibrated_gaps(count: Floats, stated: Floats, variance: Floats, generator: np.random.Generator) -> Floats:
    """Draws of each bin's outcomes less its probabilities, were outcomes drawn from those probabilities."""
    gaps = _normal_draws(len(count), generator) * np.sqrt(variance)
    few = (variance < _NORMAL_ENOUGH) & (count == np.round(count)) & (count < 2**53)
    rates = np.clip(stated[few] / count[few], 0, 1)
    gaps[:, few] = generator.binomial(count[few].astype(np.int64), rates, (len(gaps), len(rates))) - stated[few]
    return gaps


def _largest_excess(gaps: Floats, deviations: Floats, noise: Floats, tail: float) -> float:
    """How far noise may have raised the estimate: either way in a clear gap, only upwards in the others."""
    clear = np.abs(gaps) > _CLEAR_GAP * deviations
    return float(np.quantile(np.where(clear, noise, np.abs(noise)) @ deviations, 1 - tail))


def _highest_error(estimate: float, deviations: Floats, noise: Floats, tail: float) -> float:
    """The largest true error that can give so low an estimate.

    Bias is least where every gap is the same multiple of its bin's deviation, so that family is searched.
    """
    spread = deviations.sum()
    if spread == 0:
        return estimate

    def could_give_estimate(error: float) -> bool:
        return bool(np.quantile(np.abs(error / spread + noise) @ deviations, tail) <= estimate)

    return bisect(could_give_estimate, estimate, estimate + 6 * spread, steps=12)
