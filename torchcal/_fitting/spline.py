"""Fits a spline: where it starts, which rows it sees, and how far it may leave the temperature."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.issues import Issue
from torchcal._core.precision import HOST, is_masked, moved, to_float64, upcast
from torchcal._data.rows import Rows
from torchcal._fitting.affine import can_show_more, caveats_beyond, less_offsets
from torchcal._fitting.affine_objective import unexplained_absences
from torchcal._fitting.columns import is_one_vs_rest
from torchcal._fitting.solution import Solution
from torchcal._fitting.spline_bins import binned_if_many
from torchcal._fitting.spline_coefficients import Coefficients
from torchcal._fitting.spline_objective import SplineForm, SplineObjective
from torchcal._fitting.spline_posterior import Posterior, posterior_of
from torchcal._fitting.spline_solver import Likelihood, solve
from torchcal._fitting.temperature import CONSTANT, WORSE_THAN_CHANCE, TemperatureFit, fit_temperature

_DOUBTFUL_DEVIANCE, _ENOUGH_INFORMATION = 5, 20
"""With no information on T, a spline that gains so much counts half. Chosen as the constants of `shrinkage` were."""
_SMOOTHING = 0.5
"""The uniform distribution is mixed in as if it were so many rows."""
_FLAT = 0.01
"""A curvature in log T below which the outputs tell a temperature almost nothing."""
_LARGE_BIAS, _MOST_STARTS = 4.0, 3


class _Start(NamedTuple):
    """The map at which all coefficients are 0: the logits times `scale`, plus `offset`."""

    scale: float
    offset: Tensor


class _Fitted(NamedTuple):
    start: _Start
    x: Tensor
    nll: float
    """The mean, after mixing with the uniform distribution at a weight of `smoothing`."""
    smoothing: float
    problem: Issue | None
    posterior: Posterior | None = None
    """Where there is one column."""


def fit_spline(rows: Rows, keep_order: bool) -> Solution:
    form = SplineForm.of(rows.layout, keep_order)
    coefficients = Coefficients(form)
    plain = fit_temperature(rows)
    no_offset = torch.zeros(form.n_columns, dtype=torch.float64, device=HOST)
    as_temperature = _Fitted(_Start(plain.scale, no_offset), coefficients.zeros, plain.nll_after, 0.0, plain.problem)

    base, start = _starting_point(rows, plain, form)
    # Where a temperature can do nothing, the biases still can.
    can_go_on = base.problem is None or (base.problem in (WORSE_THAN_CHANCE, CONSTANT) and not keep_order)
    fitted = _fit_from(start, rows, coefficients, base) if can_go_on else as_temperature
    # On a few rows, the smoothing can cost more than the map gains.
    if fitted.problem is None and (fitted.nll > plain.nll_before or not can_show_more(rows, plain)):
        has_same_features = fitted.start.scale == plain.scale and not fitted.start.offset.any()
        fitted = as_temperature._replace(problem=None, posterior=fitted.posterior if has_same_features else None)

    curve, weight, _ = coefficients.unpack(fitted.x)
    parameters = {
        "scale": curve.new_tensor(fitted.start.scale),
        "offset": fitted.start.offset,
        "smoothing": curve.new_tensor(fitted.smoothing),
        "curve": curve,
        "weight": weight.contiguous() if weight.numel() else weight.new_zeros(1),
    }
    return Solution(
        parameters,
        plain.nll_before,
        fitted.nll,
        fitted.problem,
        caveats_beyond(base, fitted.nll, fitted.problem),
        changed_predictions=0 if keep_order else None,
        shrunk=base.is_shrunk,
        covariance=None if fitted.posterior is None else torch.vstack(fitted.posterior),
    )


def _starting_point(rows: Rows, plain: TemperatureFit, form: SplineForm) -> tuple[TemperatureFit, _Start]:
    """The temperature to start from. An offset that dwarfs the signal hides it from one, and is taken out first."""
    base, offset = plain, torch.zeros(form.n_columns, dtype=torch.float64, device=HOST)
    if form.keep_order:
        return base, _Start(base.scale, offset)
    is_flat = plain.problem is None and plain.mean_gap > 0 and plain.curvature < _FLAT * min(plain.nll_after, 1)
    if is_flat or plain.problem == WORSE_THAN_CHANCE:
        means = _mean_logits(rows)
        base = fit_temperature(less_offsets(rows, means))
        offset = -means if len(means) == form.n_columns else -means.diff()
    # Outputs at chance get a T that all but erases them, which would leave the curve nothing to work on.
    scale = base.scale * 1e3 if base.problem == WORSE_THAN_CHANCE else base.scale
    return base, _Start(scale, offset * scale)


def _fit_from(start: _Start, rows: Rows, coefficients: Coefficients, base: TemperatureFit) -> _Fitted:
    form, first = coefficients.form, start
    seen = _without_absent_classes(rows, start)
    for _ in range(_MOST_STARTS):
        fitted = _fit_once(start, seen, coefficients)
        if form.keep_order:
            break
        # The curve has its knots near the model's own decision boundaries, so a large bias is taken out first.
        curve, weight, _ = coefficients.unpack(fitted.x)
        biases, slope = weight[:, 0], float(curve[0] + weight[:, 1].mean())
        if biases.abs().max() < _LARGE_BIAS or slope <= 0:
            break
        start = _Start(start.scale * slope, start.offset * slope + biases)
    trust = _trust_in(fitted, base, rows) if fitted.start is first else 1.0
    if trust == 1 and seen is rows:
        return fitted
    fitted = fitted._replace(x=fitted.x * trust, smoothing=fitted.smoothing * trust)
    curve, weight, _ = coefficients.unpack(fitted.x)
    smoothed_nll = SplineObjective(rows, form, *fitted.start).gradient(curve, weight, fitted.smoothing)[1]
    return fitted._replace(nll=smoothed_nll / rows.counts.weight)


def _fit_once(start: _Start, rows: Rows, coefficients: Coefficients) -> _Fitted:
    form, n_rows = coefficients.form, _n_independent(rows)
    smoothing = 0.0 if form.keep_order else _SMOOTHING / (n_rows + 1)
    objective = SplineObjective(binned_if_many(rows, *start), form, *start)
    optimum = solve(Likelihood(objective, coefficients, smoothing))
    posterior = posterior_of(optimum, coefficients) if form.n_columns == 1 else None
    return _Fitted(start, optimum.at.x, optimum.at.smoothed_nll / n_rows, smoothing, optimum.problem, posterior)


def _n_independent(rows: Rows) -> float:
    return rows.counts.weight / (rows.counts.row_weight * rows.counts.dependence)


def _trust_in(fitted: _Fitted, base: TemperatureFit, rows: Rows) -> float:
    """How much of the way from the temperature to go. Ridges that are set by a handful of mistakes are too loose."""
    n_rows = _n_independent(rows)
    doubt = _DOUBTFUL_DEVIANCE * (1 - n_rows * base.curvature / _ENOUGH_INFORMATION)
    if not base.is_shrunk or doubt <= 0:
        return 1.0
    deviance = max(2 * n_rows * (base.nll_after - fitted.nll), 0)
    return deviance**2 / (deviance**2 + doubt**2)


def _without_absent_classes(rows: Rows, start: _Start) -> Rows:
    """Mask the classes that have no rows though the model expected several, or the fit would rule them out."""
    if not is_one_vs_rest(rows.layout) or not rows.counts.absent(sigmoid=False).any():
        return rows

    def expected_rows(tile: Block) -> Tensor:
        logits = upcast(tile.scores) * start.scale
        logits += moved(start.offset.to(logits.dtype), logits.device)
        return tile.weighted_sum(logits.softmax(1).T)

    absent = unexplained_absences(rows, rows.sum(expected_rows, tiled=True))
    if not absent.any():
        return rows

    def masked(block: Block) -> Block:
        logits = block.scores.masked_fill(moved(absent, block.scores.device), -math.inf)
        return replace(block.with_logits(logits), masked=True)

    return rows.map(masked, same_counts=True)


def _mean_logits(rows: Rows) -> Tensor:
    def tile_sums(tile: Block) -> Tensor:
        counted = (tile.all_weights() > 0).reshape(len(tile), -1) & ~is_masked(tile.scores)
        return torch.stack([to_float64(tile.scores.masked_fill(~counted, 0)), to_float64(counted)]).sum(1)

    total, count = rows.sum(tile_sums, tiled=True)
    return torch.div(total, count.clamp(min=1))
