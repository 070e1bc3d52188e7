"""The entry points: fit T on rows, or on their sums alone."""

from dataclasses import replace
from functools import partial

from torchcal._core.issues import refusal
from torchcal._core.precision import HOST
from torchcal._core.sums import Sums
from torchcal._data.rows import Rows
from torchcal._fitting.grid import (
    grid_summary,
    grid_sums,
    grid_with_slopes,
    scales_of,
)
from torchcal._fitting.shrinkage import Penalty
from torchcal._fitting.standard_error import error_at
from torchcal._fitting.temperature.on_grid import fit_grid, nodes_of
from torchcal._fitting.temperature.outcome import CLEARLY, WORSE_THAN_CHANCE, TemperatureFit
from torchcal._fitting.temperature.prior import shrunk_by_one_more_pass, shrunk_on_grid
from torchcal._fitting.temperature.search import Objective, bounded, search
from torchcal._fitting.temperature.taylor import taylor_slope

_TOLERANCE = 3e-6
"""The relative error of T on many rows, which is about float32's."""
_CHEAP_TOLERANCE = 1e-9
_CHEAP_SCORES = 2**18
"""On so few scores a pass costs next to nothing, and the lower tolerance holds."""
_SAMPLE_TOLERANCE = 3e-3
_LEAST_STRIDE, _USUAL_STRIDE = 7, 17
"""Three or four passes over a sample must cost well under one over all rows."""
_LEAST_SAMPLE, ENOUGH_SAMPLE, _MOST_SAMPLE = 16, 1500, 2**15
"""In rows. 1,500 usually put T within the 3% from which one pass can finish."""


def fit_temperature(
    rows: Rows,
    start: float = 1.0,
    *,
    penalty: Penalty = "auto",
    baseline: bool = True,
    is_near: bool = False,
    with_error: bool = False,
) -> TemperatureFit:
    """Find T by passes over the rows, or from their `grid_summary` if they were seen only once.

    Args:
        start: A guess at T, which affects only the number of passes.
        penalty: As for `TemperatureScaler`.
        baseline: False may leave `nll_before` infinite, which spares an exponential for each score.
        is_near: The guess is so good that a small sample would not better it.
        with_error: Also find the standard error, in the same passes.
    """
    counts = rows.counts
    if rows.mode == "one_pass" or rows.is_linear:  # One product then serves all the temperatures of the grid.
        summary = rows.summary or rows.sum(partial(grid_with_slopes, known=rows) if with_error else grid_summary)
        means = summary["grid"] / counts.weight
        fit = fit_grid(means, counts.n_effective)
        if fit.problem is None or rows.mode == "one_pass":  # Otherwise the search may still find it.
            if with_error:
                fit = _with_error(fit, summary, scales_of(summary), rows)
            return shrunk_on_grid(fit, means, counts.n_effective, penalty)

    objective = Objective(rows, counts.weight, counts.n_effective, baseline, with_error)
    tolerance = _CHEAP_TOLERANCE if rows.n_scores <= _CHEAP_SCORES else _TOLERANCE
    if rows.head_start and rows.mode == "streamed" and not rows.changes:
        ((first_scale, sums),) = rows.head_start.items()
        objective.adopt(first_scale, sums)
    else:
        first_scale = _starting_scale(rows, bounded(1 / start), is_near)
    fit = search(objective, first_scale, tolerance)
    if with_error:
        nearest = min(objective.slope_sums, key=lambda tried: abs(tried - fit.scale))
        fit = _with_error(fit, objective.slope_sums[nearest], (nearest,), rows)
    return shrunk_by_one_more_pass(fit, rows, penalty)


def fit_summary(summary: Sums, weight: float, n_rows: float) -> TemperatureFit:
    """Find T from the total of `grid_summary`. `n_rows` is how many independent rows the weight is worth."""
    means = summary["grid"] / weight
    fit = shrunk_on_grid(fit_grid(means, n_rows), means, n_rows, "auto")
    if fit.problem != WORSE_THAN_CHANCE:
        return fit
    # There are no rows whose ranks could tell bad labels from a class bias, so the slope of the NLL must do.
    hottest = nodes_of(means)[0]
    slope_at_zero = taylor_slope(hottest, -1.0)
    if n_rows * slope_at_zero**2 <= CLEARLY**2 * hottest.curvature:
        return fit
    text = (
        "At every temperature the outputs are clearly worse than chance, so none is best. Check that the labels are "
        "not flipped or shifted. If the model heavily favours some class, use VectorScaler."
    )
    return replace(fit, problem=refusal("worse_than_chance", text))


def variance_of_log(fit: TemperatureFit, rows: Rows) -> float | None:
    """Of log T. None if the groups are too few to tell, or the outputs are at chance."""
    sandwich = None if fit.error is None else (fit.error * fit.scale) ** 2
    if not fit.is_shrunk or (sandwich is None and rows.grouping.is_grouped):
        return sandwich
    # The sandwich is made of the mistakes that were seen, so a few of them leave it too small.
    return max(sandwich or 0.0, fit.posterior_variance)


def _starting_scale(rows: Rows, guess: float, is_near: bool) -> float:
    """A sample can mislead, so it only chooses where the search on all rows begins."""
    n_rows = rows.n_scores // rows.layout.n_classes
    fewest = _LEAST_STRIDE * ENOUGH_SAMPLE if is_near else _USUAL_STRIDE * _LEAST_SAMPLE
    is_small = rows.n_scores < _CHEAP_SCORES or n_rows < fewest
    is_on_gpu = rows.solver_device != HOST
    if is_small and not is_on_gpu:
        return guess
    size = min(max(n_rows // _USUAL_STRIDE, ENOUGH_SAMPLE), n_rows // _LEAST_STRIDE, _MOST_SAMPLE)
    if is_small:
        size = min(n_rows, ENOUGH_SAMPLE)
    sample = rows.sample(size)
    weight = rows.counts.weight * sample.share / rows.share

    if is_on_gpu:  # It tries the whole grid in the time that it would take to wait for one scale.
        means = sample.sum(grid_sums) / weight
        if not means.isfinite().all():  # Perhaps only at the largest scale.
            return guess
        fit = fit_grid(means, size)
    else:
        fit = search(Objective(sample, weight, size, baseline=False), guess, _SAMPLE_TOLERANCE)
    return fit.scale if fit.problem is None else guess


def _with_error(fit: TemperatureFit, sums: Sums, scales: tuple[float, ...], rows: Rows) -> TemperatureFit:
    if fit.problem is not None:
        return fit
    error, influence = error_at(sums, scales, fit.scale, rows.counts.weighting)
    return replace(fit, error=error, influence=influence)
