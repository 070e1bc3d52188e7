"""Fits each column's logistic regression on features of its log-odds: Platt scaling and beta calibration.

With features x (the last is 1), coefficients c, p = sigmoid(c . x) and targets t:

    L = -sum w (t log p + (1 - t) log(1 - p)),    gradient = sum w (p - t) x,    Hessian = sum w p (1 - p) x x^T

Platt's targets are t = (P + 1) / (P + 2) for the P positives, and 1 / (N + 2) for the N negatives.
`newton` minimises L.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.issues import Issue
from torchcal._core.precision import moved, to_float64
from torchcal._data.rows import Rows
from torchcal._fitting.columns import columns_of, in_columns, learnt_columns
from torchcal._fitting.newton import Quadratic, minimise

Features = Callable[[Tensor], list[Tensor]]
"""Rising functions of the log-odds that add up to them, so that slopes of 1 are the identity."""


class LogisticFit(NamedTuple):
    coefficients: Tensor
    """(C, F + 1): the slopes, then the intercept."""
    problem: Issue | None
    unranked: Tensor
    """(C,) whether the map fails to rise with scores that do differ."""


class _Survey(NamedTuple):
    positives: Tensor
    negatives: Tensor
    means: Tensor
    """(C, F)"""
    lowest: Tensor
    """(2, C) the least score of a positive, and of a negative."""
    highest: Tensor


def fit_logistic(rows: Rows, features: Features, *, smooth: bool, nonnegative: bool) -> LogisticFit:
    """`smooth` asks for Platt's targets, which also stand in where the labels themselves have no optimum."""
    layout = rows.layout
    positives, negatives, means, lowest, highest = _survey(rows, features)
    learnt = learnt_columns(layout, positives, negatives)
    extremes = torch.stack([lowest.amin(0), highest.amax(0)], 1).masked_fill(~learnt[:, None], 0)
    ends = torch.stack([*features(extremes), torch.ones_like(extremes)], 2)
    varies = extremes[:, 1] > extremes[:, 0]
    has_both = (positives > 0) & (negatives > 0)
    apart = (lowest[0] >= highest[1]) | ((lowest[1] >= highest[0]) & (not nonnegative))
    separable = has_both & varies & apart

    smoothed = separable | ~has_both | smooth
    sampling = rows.counts.weighting == "sampling"
    each_yes, each_no = rows.counts.outcome_weights[:, -len(positives) :] if sampling else (1, 1)
    no, yes = smoothed / (negatives / each_no + 2), 1 - smoothed / (positives / each_yes + 2)
    weight = positives + negatives
    rate = ((yes * positives + no * negatives) / weight).nan_to_num(0.5)

    def objective(coefficients: Tensor, centre: Tensor) -> Quadratic:
        return _quadratic(rows, features, coefficients, centre, no, yes)

    # A feature that hardly moves would get a slope that explodes on new scores.
    spans = ends[:, 1, :-1] - ends[:, 0, :-1]
    live = (spans > 1e-9 * spans.sum(1, keepdim=True).clamp(max=1)) & has_both[:, None]
    identity = torch.cat([torch.ones_like(means), torch.zeros_like(rate)[:, None]], 1)
    constant = torch.cat([torch.zeros_like(means), rate.logit()[:, None]], 1)
    start = torch.where(live.all(1, keepdim=True) | ~learnt[:, None], identity, constant)
    at_start = objective(start, means)
    constant_loss = weight * (torch.special.entr(rate) + torch.special.entr(1 - rate))
    worse = learnt & live.all(1) & ~(at_start.loss < constant_loss)
    if worse.any():
        start = torch.where(worse[:, None], constant, start)
        at_start = objective(start, means)
    free = torch.cat([live, live.any(1, keepdim=True)], 1)
    coefficients, reached = minimise(objective, start, at_start, free, ends, nonnegative)

    problem = None
    if not reached.all():
        problem = Issue(
            "unfinished",
            f"Newton's method stopped before it converged{in_columns(layout, ~reached)}. The scores may be "
            "extreme, or separate the outcomes on one side of 0. Use IsotonicCalibrator, which needs only their order.",
        )
    elif separable.any():
        problem = Issue(
            "separable",
            f"The scores separate the outcomes perfectly{in_columns(layout, separable)}, so the NLL has no finite "
            "optimum. The map was fitted to Platt's smoothed targets, which claim about (n + 1) / (n + 2). "
            "Calibrate on more data that the model was not trained on.",
        )
    return LogisticFit(coefficients, problem, has_both & varies & (coefficients[:, :-1].sum(1) <= 0))


def _survey(rows: Rows, features: Features) -> _Survey:
    def tile_sums(tile: Block) -> Tensor:
        scores, targets, weights = columns_of(tile)
        scores, yes = to_float64(scores), weights * targets
        no = weights - yes
        # Extremes are not sums, so they are kept aside: (least, minus greatest) of positives and negatives.
        signed = (scores, -scores)
        found = torch.stack([torch.where(side > 0, x, math.inf).amin(0) for x in signed for side in (yes, no)])
        totals = torch.stack([yes.sum(0), no.sum(0), *((weights * x).sum(0) for x in features(scores))])
        extremes[:] = [torch.minimum(found, *extremes) if extremes else found]
        return totals

    extremes: list[Tensor] = []
    positives, negatives, *totals = rows.sum(tile_sums, tiled=True)
    least = torch.stack(rows.ranks.add(extremes)).amin(0)
    means = (torch.stack(totals, 1) / (positives + negatives)[:, None]).nan_to_num(0)
    return _Survey(positives, negatives, means, least[:2], -least[2:])


def _quadratic(
    rows: Rows, features: Features, coefficients: Tensor, centre: Tensor, no: Tensor, yes: Tensor
) -> Quadratic:
    """The summed loss and its derivatives, with labels of 0 and 1 moved to `no` and `yes`."""
    width, size = coefficients.shape
    level = coefficients[:, -1] + (coefficients[:, :-1] * centre).sum(1)
    packed = torch.cat([torch.stack([no, yes - no, level]), coefficients[:, :-1].T, centre.T])

    def tile_sums(tile: Block) -> Tensor:
        scores, targets, weights = columns_of(tile)
        floor, span, odds, *rest = moved(packed, weights.device)
        centred = [x - mean for x, mean in zip(features(to_float64(scores)), rest[size - 1 :], strict=True)]
        for x, slope in zip(centred, rest, strict=False):
            odds = torch.addcmul(odds, x, slope)
        # All is written from the unlikelier side, whose probability keeps its digits however small.
        side = torch.ones_like(odds).copysign_(odds)
        tail = (side * odds).neg_().exp_()
        shortfall = side.clamp(min=0).sub_(torch.addcmul(floor, targets, span))
        loss = tail.log1p().addcmul_(shortfall, odds)
        unlikely = tail.div_(tail + 1)
        residual, curvature = shortfall.addcmul_(side, unlikely, value=-1), (1 - unlikely).mul_(unlikely)
        if tile.weights is not None or tile.masked:
            loss, residual, curvature = loss.mul_(weights), residual.mul_(weights), curvature.mul_(weights)

        def moments(terms: Tensor) -> list[Tensor]:
            return [*((terms * x).sum(0) for x in centred), terms.sum(0)]

        factors = [residual, *(curvature * x for x in centred), curvature]
        return torch.stack([loss.sum(0), *(total for terms in factors for total in moments(terms))], 1)

    sums = rows.sum(tile_sums, tiled=True)
    return Quadratic(sums[:, 0], sums[:, 1 : 1 + size], sums[:, 1 + size :].reshape(width, size, size), centre)
