"""How sure a binned L1 calibration error is. It needs only the sums by bin, so it serves any size."""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchcal._core.bins import mass_edges
from torchcal._core.block import Block
from torchcal._core.issues import warn_of
from torchcal._core.pickles import public
from torchcal._core.precision import Floats, to_float64
from torchcal._core.sums import Sums, added, on_host, summed
from torchcal._data.label_counts import LabelCounts, Weighting, label_sums
from torchcal._data.rows import Known
from torchcal._fitting.lbfgs import bisect
from torchcal._measures.bin_noise import (
    BinNoise,
    bin_noise,
    forecast_sums,
    forecasts_in_cells,
    units_of,
    warn_of_few_units,
)
from torchcal._measures.binned import BinSums, error_of
from torchcal._measures.forecasts import Forecasts, Kind, kind_for
from torchcal._measures.one_outcome import check_verdict, present_classes
from torchcal._measures.tallies import measure

_DRAWS, _LEAST_DRAWS = 2000, 200
_MOST_VALUES = 2 * 10**7
_NORMAL_ENOUGH = 10.0
_CLEAR_GAP = 3.0
_ALPHA = 0.05
"""A lower p-value is a verdict of miscalibration."""
_ROUNDING = 1e-6


class _Interval(NamedTuple):
    estimate: float
    """The ECE as measured, which noise biases upwards."""
    low: float
    high: float
    noise_floor: float
    """The mean ECE of a perfectly calibrated model with these confidences and this many independent rows."""
    p_value: float
    """How often such a model shows an ECE at least as large as the estimate."""


@public("torchcal.functional")
class ErrorInterval(_Interval):
    """A tuple of `estimate`, `low`, `high`, `noise_floor` and `p_value`, with two more attributes."""

    n_units: float | None = None
    """The independent rows or groups that were counted."""
    weighting: Weighting | None = None
    """How the weights were read; None if there were none."""

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, n_units={self.n_units}, weighting={self.weighting!r})"


def measured_interval(
    preds: Any, target: Any, kind: Kind | None, n_bins: int, by_mass: bool, level: float, seed: int, **options: Any
) -> ErrorInterval:
    """Read rows once, for their sums by bin, the noise in those, and the independent units."""

    def kernel(block: Block, known: Known) -> Sums:
        sums: Sums = {"counts": label_sums(block)}
        n_buckets = known.grouping.n_buckets(known.layout, 2 * n_bins)
        for tile in block.small_tiles():
            part, buckets = forecasts_in_cells(tile, kind_for(known.layout, kind), "group", n_buckets)
            if by_mass:  # The edges are known only at the end.
                counted = part.weight[:, 0] > 0
                found: Sums = {
                    "kept": [torch.stack(list(map(to_float64, part)), -1)[counted]],
                    "cells": [buckets[counted.cpu()]],
                }
            else:
                found = forecast_sums(part, buckets, n_buckets, tile.edges(n_bins))
            sums = added(sums, found)
        return sums

    rows = measure(kernel, preds, target, numbered=True, **options)
    sums = on_host(rows.summary)
    rows.counts = LabelCounts.from_sums(sums["counts"], options["weighting"])
    if not rows.grouping.is_grouped:  # Within a group, a weight adds no rows under either reading.
        warn_of(*rows.counts.unclear_weighting())
    if by_mass:
        kept, n_buckets = torch.cat(sums["kept"]), rows.grouping.n_buckets(rows.layout, 2 * n_bins)
        edges = mass_edges(kept[..., 0], kept[..., 2], n_bins)
        pieces = zip(map(Forecasts.unpacked, sums["kept"]), sums["cells"], strict=True)
        sums = summed(lambda piece: forecast_sums(*piece, n_buckets, edges), pieces)
    table, buckets = BinSums(*sums["table"]), sums.get("buckets", torch.empty(2, 0, n_bins))
    found = interval_of(table, bin_noise(table, BinSums(*sums["squared"]), buckets, rows), level, seed)
    # Which side comes first does not change the top label's error, so that is right as it is.
    if found.p_value < _ALPHA and kind_for(rows.layout, kind) == "positive":
        check_verdict(present_classes(rows), lambda: _shows_mistakes(table))
    units = units_of(rows, buckets[0].sum(1))
    warn_of_few_units(table, units)
    found.n_units, found.weighting = units.number, units.weighting
    return found


def _shows_mistakes(table: BinSums) -> bool:
    """Of rows with one outcome: whether the bins prove that the model predicted the other for some."""
    # Only an error above a half has a square that is more than half of it.
    errors = (table.outcome - table.probability).abs()
    return bool((table.error_squared > errors / 2 + _ROUNDING * table.weight).any())


def interval_of(table: BinSums, noise: BinNoise, level: float = 0.95, seed: int = 0) -> ErrorInterval:
    occupied = (table.weight[0] > 0).cpu().numpy()
    count, stated, happened, stated_squared = (part[0].cpu().numpy()[occupied] for part in table[:4])
    effect, variance = noise.effect.numpy()[occupied], noise.variance.numpy()[occupied]
    totals, centred = (None if part is None else part.numpy()[:, occupied] for part in noise[2:4])
    if len(count) == 0:  # A report tests only what is stated, and hard predictions state nothing.
        return ErrorInterval(0.0, 0.0, 1.0, 0.0, 1.0)
    generator = np.random.default_rng(seed)
    total, estimate = count.sum(), float(error_of(table))
    gaps = (happened - stated) / total

    null_gaps = _calibrated_gaps(count, stated, np.maximum(stated - stated_squared, 0), effect, totals, generator)
    null_errors = np.abs(null_gaps).sum(1) / total
    p_value = (1 + np.sum(null_errors >= estimate * (1 - 1e-9))) / (1 + len(null_errors))

    deviations, tail = np.sqrt(variance) / total, (1 - level) / 2
    draws = _normal_draws(len(count), centred, generator)
    if centred is not None:
        from scipy.special import ndtri, stdtrit

        deviations *= stdtrit(max(noise.n_groups - 1, 1), tail) / ndtri(tail)
    low = 0.0 if p_value > tail else max(estimate - _largest_excess(gaps, deviations, draws, tail), 0.0)
    high = 1.0 if centred is not None and noise.n_groups < 1.5 else _highest_error(estimate, deviations, draws, tail)
    # Rows that were all right show no variance, yet rule out only so much (Clopper and Pearson).
    high = max(high, 1 - tail ** (1 / float((count / effect).sum())))
    return ErrorInterval(estimate, low, float(min(high, 1.0)), float(null_errors.mean()), float(p_value))


def _normal_draws(n_bins: int, totals: Floats | None, generator: np.random.Generator) -> Floats:
    """(draws, n_bins) standard normals, correlated as the columns of `totals` are."""
    draws = generator.standard_normal((min(_DRAWS, max(_LEAST_DRAWS, _MOST_VALUES // n_bins)), n_bins))
    if totals is None:
        return draws
    sizes = np.linalg.norm(totals, axis=0)
    # The symmetric root of the correlations, which no order of the groups changes.
    _, values, vectors = np.linalg.svd(totals / np.where(sizes > 0, sizes, 1), full_matrices=False)
    return np.where(sizes > 0, (draws @ vectors.T * values) @ vectors, draws)


def _calibrated_gaps(
    count: Floats,
    stated: Floats,
    variance: Floats,
    effect: Floats,
    totals: Floats | None,
    generator: np.random.Generator,
) -> Floats:
    """Draws of each bin's outcomes less its probabilities, were outcomes drawn from those probabilities."""
    normals = _normal_draws(len(count), totals, generator)
    gaps, trials = normals * np.sqrt(variance * effect), np.maximum(np.round(count / effect), 1)
    few = (variance < _NORMAL_ENOUGH * effect) & (trials < 2**53)
    rates = np.clip(stated[few] / count[few], 0, 1)
    outcomes = generator.binomial(trials[few].astype(np.int64), rates, (len(gaps), len(rates)))
    if totals is not None:  # In the order of the normals, so that they too move together.
        outcomes = np.take_along_axis(np.sort(outcomes, 0), normals[:, few].argsort(0).argsort(0), 0)
    gaps[:, few] = outcomes * (count / trials)[few] - stated[few]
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

    # An estimate can be lower than even a calibrated model makes likely. That luck must not close the interval.
    least = float(np.quantile(noise @ deviations, 1 - tail))
    return max(bisect(could_give_estimate, estimate, estimate + 6 * spread, steps=12), least)
