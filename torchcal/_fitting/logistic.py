"""Fits each column's logistic regression on features of its log-odds: Platt scaling and beta calibration.

With features x (the last is 1), coefficients c, p = sigmoid(c . x) and targets t:

    L = -sum w (t log p + (1 - t) log(1 - p)),    gradient = sum w (p - t) x,    Hessian = sum w p (1 - p) x x^T

`logistic_targets` gives t, and `newton` minimises L.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcal._core.block import Block
from torchcal._core.issues import Issue, refusal
from torchcal._core.log_odds import log_sigmoid
from torchcal._core.precision import Flags, Floats, to_float64, work_dtype
from torchcal._core.sums import summed
from torchcal._data.rows import Rows
from torchcal._data.spec import Layout
from torchcal._fitting.columns import (
    as_questions,
    columns_of,
    in_columns,
    is_one_vs_rest,
    learnt_columns,
    with_questions_kept,
)
from torchcal._fitting.fit_statistics import FitStatistics
from torchcal._fitting.logistic_targets import Survey, Targets, survey_of, targets_of
from torchcal._fitting.newton import Quadratic, minimise
from torchcal._kernels.sigmoid import sigmoid_sums

_MANY_SCORES = 2**15
"""From here on passes are in float32, which the fast kernels take. Where that does not converge, float64 goes on."""
_SAMPLE_ROWS = 2**14
"""From the optimum of so many, two or three passes over all rows finish."""
_GRADIENT, _HESSIAN, _CHANGED = np.array([1, 7, 2]), np.array([[3, 9, 4], [9, 8, 10], [4, 10, 5]]), 6
"""Places among the `sigmoid_sums`, for beta's two slopes and the intercept."""


def features(odds: Tensor, beta: bool) -> list[Tensor]:
    """Rising functions of the log-odds that add up to them, so that slopes of 1 are the identity."""
    return [log_sigmoid(odds), -log_sigmoid(-odds)] if beta else [odds]


class LogisticFit(NamedTuple):
    coefficients: Tensor
    """(C, F + 1): the slopes, then the intercept."""
    problem: Issue | None
    unranked: Flags
    """(C,) whether the map fails to rise with scores that do differ."""
    statistics: FitStatistics | None
    """None where each class is set against the rest, since a softmax then follows."""
    covariance: Tensor | None
    """(C, F + 1, F + 1) of the coefficients. None where `statistics` is."""


class _Problem(NamedTuple):
    """What stays the same while C columns' coefficients are sought."""

    targets: Targets
    beta: bool
    centre: Floats
    """(C, F) the features of a usual score."""
    ends: Floats
    """(C, 2, F + 1) those of the extreme scores."""
    free: Flags
    """(C, F + 1) the coefficients that may move."""
    start: Floats
    constant: Floats
    """The map that gives every row the rate of the targets."""
    constant_loss: Floats


def fit_logistic(rows: Rows, *, beta: bool, smooth: bool, scale: float = 1.0) -> LogisticFit:
    """`smooth` asks for Platt's targets, which also stand in where the labels themselves have no optimum.

    `scale` is a guess at the slopes, which affects only the number of passes.
    """
    with np.errstate(all="ignore"):  # A column that lacks an outcome, or is far from its optimum, may give any number.
        return _fit(with_questions_kept(rows), beta, smooth, scale)


def _fit(rows: Rows, beta: bool, smooth: bool, scale: float) -> LogisticFit:
    survey = survey_of(rows)
    separable = survey.is_separable(may_fall=not beta)
    targets = targets_of(rows, survey, smoothed=separable | ~survey.has_both_outcomes | smooth)
    problem = _problem_of(rows.layout, survey, targets, beta, scale)

    # Among many classes a few are often separable, which must not slow the passes of all.
    is_large = rows.n_scores >= _MANY_SCORES and not separable.all()
    coefficients = _start_from_sample(rows, problem) if is_large and not separable.any() else problem.start
    first_dtype = torch.float32 if is_large and rows.dtype != torch.float64 else torch.float64
    for dtype in dict.fromkeys([first_dtype, torch.float64]):
        coefficients, reached = _optimum(rows, problem, coefficients, dtype)
        if reached.all():
            break

    issue = _issue_of(rows.layout, reached, separable)
    unranked = survey.can_rank & (coefficients[:, :-1].sum(1) <= 0)
    if is_one_vs_rest(rows.layout):
        return LogisticFit(torch.from_numpy(coefficients), issue, unranked, None, None)
    statistics, covariance = _effect_of(coefficients, rows, problem, dtype)
    return LogisticFit(torch.from_numpy(coefficients), issue, unranked, statistics, torch.from_numpy(covariance))


def _problem_of(layout: Layout, survey: Survey, targets: Targets, beta: bool, scale: float) -> _Problem:
    learnt = learnt_columns(layout, survey.positives, survey.negatives)[:, None]
    extremes = np.where(learnt, np.array([survey.lowest.min(0), survey.highest.max(0)]).T, 0)
    scores = torch.from_numpy(np.column_stack([extremes, survey.middle]))
    table = torch.stack([*features(scores, beta), torch.ones_like(scores)], 2).numpy()
    ends, centre = table[:, :2], table[:, 2, :-1]

    # A feature that hardly moves would get a slope that explodes on new scores.
    spans = ends[:, 1, :-1] - ends[:, 0, :-1]
    has_slope = (spans > 1e-9 * np.minimum(spans.sum(1, keepdims=True), 1)) & survey.has_both_outcomes[:, None]
    free = np.column_stack([has_slope, has_slope.any(1)])

    weight = survey.positives + survey.negatives
    from_no, from_yes = targets.moved_by
    rate = np.where(weight > 0, ((1 - from_yes) * survey.positives + from_no * survey.negatives) / weight, 0.5)
    log_yes, log_no = np.log(rate), np.log1p(-rate)
    constant = np.column_stack([np.zeros_like(centre), log_yes - log_no])
    constant_loss = -weight * (rate * log_yes + (1 - rate) * log_no)
    start = np.where(has_slope.all(1, keepdims=True), scale * _identity(centre), constant)
    start = np.where(learnt, start, _identity(centre))
    return _Problem(targets, beta, centre, ends, free, start, constant, constant_loss)


def _identity(centre: Floats) -> Floats:
    """Slopes of 1, and an intercept of 0."""
    return np.column_stack([np.ones_like(centre), np.zeros(len(centre))])


def _start_from_sample(rows: Rows, problem: _Problem) -> Floats:
    if rows.n_scores // rows.layout.n_classes < 8 * _SAMPLE_ROWS:
        return problem.start
    objective = partial(_quadratic, with_questions_kept(rows.sample(_SAMPLE_ROWS)), problem.targets, torch.float32)
    at_start = objective(problem.start, problem.centre)
    near, reached = minimise(
        objective, problem.start, at_start, problem.free, problem.ends, problem.beta, torch.float32
    )
    return np.where(reached[:, None], near, problem.start)


def _optimum(rows: Rows, problem: _Problem, start: Floats, dtype: torch.dtype) -> tuple[Floats, Flags]:
    """The coefficients, and for each column whether they were reached."""
    objective = partial(_quadratic, rows, problem.targets, dtype)
    at_start = objective(start, problem.centre)
    # Scores on another scale than log-odds leave the identity with no curvature to go by.
    is_poor = problem.free.all(1) & ~(at_start.loss < 2 * problem.constant_loss)
    if is_poor.any():
        start = np.where(is_poor[:, None], problem.constant, start)
        at_start = objective(start, problem.centre)
    return minimise(objective, start, at_start, problem.free, problem.ends, problem.beta, dtype)


def _effect_of(coefficients: Floats, rows: Rows, problem: _Problem, dtype: torch.dtype) -> tuple[FitStatistics, Floats]:
    """What the map does to the real labels, and the covariance of its coefficients."""
    counts, labels = rows.counts, Targets(np.zeros_like(problem.targets.moved_by), None)
    before, _ = _sums(rows, labels, dtype, _identity(problem.centre), problem.centre)
    after, centre = _sums(rows, labels, dtype, coefficients, problem.centre)
    nll_before, nll_after = (float(sums[:, 0].sum()) / counts.weight for sums in (before, after))
    statistics = FitStatistics(nll_before, nll_after, math.nan, math.nan, int(after[:, _CHANGED].sum()))
    curvature = _as_quadratic(after, centre)
    if counts.weighting != "sampling":
        return statistics, curvature.covariance() * counts.dependence
    scatter = _scatter(rows, torch.from_numpy(coefficients), torch.from_numpy(centre))
    return statistics, curvature.covariance(scatter.numpy()) * counts.dependence


def _scatter(rows: Rows, coefficients: Tensor, centre: Tensor) -> Tensor:
    """The variance of the gradient, sum (w (p - t))^2 x x^T, with the features measured from `centre`.

    It is made of the outcomes that were seen, and not of p (1 - p), since down-sampling weights a row by its outcome.
    """

    def tile_sums(tile: Block) -> Tensor:
        scores, targets, weights = columns_of(tile)
        values = torch.stack(features(to_float64(scores), beta=centre.shape[1] == 2), -1)
        fitted = coefficients.to(targets)
        residuals = weights * (((values * fitted[:, :-1]).sum(-1) + fitted[:, -1]).sigmoid() - targets)
        gradients = residuals[..., None] * pad(values - centre.to(targets), (0, 1), value=1.0)
        return torch.einsum("nci,ncj->cij", gradients, gradients)

    return rows.sum(lambda block: summed(tile_sums, block.small_tiles()))


def _issue_of(layout: Layout, reached: Flags, separable: Flags) -> Issue | None:
    if not reached.all():
        return refusal(
            "unfinished",
            f"Newton's method stopped before it converged{in_columns(layout, ~reached)}. The scores may be "
            "extreme, or separate the outcomes on one side of 0. Use IsotonicCalibrator, which needs only their order.",
        )
    if separable.any():
        return Issue(
            "separable",
            f"The scores separate the outcomes perfectly{in_columns(layout, separable)}, so the NLL has no finite "
            "optimum. The map was fitted to Platt's smoothed targets, which claim about (n + 1) / (n + 2). "
            "Calibrate on more data that the model was not trained on.",
        )
    return None


def _sums(
    rows: Rows, targets: Targets, dtype: torch.dtype, coefficients: Floats, centre: Floats
) -> tuple[Floats, Floats]:
    """The `sigmoid_sums` for these targets, and the centre as it was rounded."""
    if dtype == torch.float32:
        centre = centre.astype(np.float32).astype(np.float64)
    slopes = coefficients[:, :-1]
    table = np.zeros((len(centre), 8))
    table[:, 0] = 1
    table[:, 1] = coefficients[:, -1] + (slopes * centre).sum(1)
    table[:, 2:4] = slopes
    table[:, 4:6] = centre
    if targets.within is None:  # The kernel can move all labels, but not some.
        table[:, 6:] = targets.moved_by.T
    parameters, beta = torch.from_numpy(table), slopes.shape[1] == 2

    def tile_sums(tile: Block) -> Tensor:
        tile = as_questions(tile)
        if tile.scores.is_mps and (dtype == torch.float64 or targets.within is not None):
            tile = tile.on_host()
        if targets.within is not None:
            tile = targets.applied(tile)
        if work_dtype(tile.scores.dtype) != dtype:
            tile = replace(tile, scores=tile.scores.to(dtype))
        return sigmoid_sums(tile, parameters, beta)

    is_copied = not rows.layout.sigmoid or (dtype == torch.float64 and rows.dtype != dtype)
    return rows.sum(lambda block: summed(tile_sums, block.tiles(1 if is_copied else 1 / 8))).numpy(), centre


def _quadratic(rows: Rows, targets: Targets, dtype: torch.dtype, coefficients: Floats, centre: Floats) -> Quadratic:
    return _as_quadratic(*_sums(rows, targets, dtype, coefficients, centre))


def _as_quadratic(sums: Floats, centre: Floats) -> Quadratic:
    step = 1 if centre.shape[1] == 2 else 2  # Platt has no second slope.
    return Quadratic(sums[:, 0], sums.take(_GRADIENT[::step], 1), sums.take(_HESSIAN[::step, ::step], 1), centre)
