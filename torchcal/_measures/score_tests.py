"""Score tests of each class's bias and each label's slope, overall or in each segment.

With a summed residual S, its stated variance v and a design effect d, a deviance is about chi-squared on one degree
of freedom if the model is calibrated.

    bias:   2 v h(|S| / v) / d, with h(x) = (1 + x) log(1 + x) - x
    slope:  S^2 / (d max(v, the variance that was seen))

The first is the exponent of Bennett's inequality. It equals S^2 / (d v) on many rows, and unlike that is not fooled by
one positive of a rare class.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.design_effect import group_effect, weight_effect
from torchcal._data.label_counts import LabelCounts
from torchcal._fitting.residuals import Residuals


class ScoreTests(NamedTuple):
    """Each is (segments, columns), with the columns of `Residuals`."""

    score: Tensor
    variance: Tensor
    effect: Tensor
    deviance: Tensor

    def p_values(self) -> Tensor:
        return (self.deviance / 2).sqrt().erfc()

    def gains(self) -> Tensor:
        """The summed NLL that a parameter for each would gain, less what it would by chance."""
        return (self.deviance - 1) * self.effect / 2


def score_tests(
    sums: Residuals, counts: LabelCounts, is_grouped: bool, step: float = 0.0, apart_from_all: bool = False
) -> ScoreTests:
    """`step` moves the scores to where log b is so much higher. `apart_from_all` tests what sets segments apart."""
    width = len(counts.positives)
    score, variance = sums.score - step * sums.drift, sums.variance.clamp(min=1e-12)
    if apart_from_all:
        shares = variance / variance.sum(0)
        score = (score - shares * score.sum(0)) / (1 - shares).clamp(min=1e-6).sqrt()
    effect = torch.ones_like(score)
    if is_grouped or counts.weighting == "sampling":
        unseen = torch.full_like(score, counts.row_weight)
        unseen[:, :width] = torch.where(score[:, :width] < 0, counts.outcome_weights[0], counts.outcome_weights[1])
        effect = weight_effect(sums.variance, sums.seen, sums.scatter, unseen)
        # A segment that happens to lack the heavy rows has both a large score and too small a scatter.
        effect = effect.maximum(sums.scatter.sum(0) / sums.seen.sum(0).clamp(min=1e-300))
    if is_grouped:
        effect = effect * group_effect(sums.totals, sums.scatter)
    # The step is linear, so its second order is allowed for.
    size = (score.abs() - step**2 * (variance + sums.drift.square() / variance)).clamp(min=0)
    deviance = size.square() / torch.maximum(variance, sums.seen)
    ratio = (size / variance)[:, :width]
    deviance[:, :width] = 2 * variance[:, :width] * ((1 + ratio) * ratio.log1p() - ratio).clamp(min=0)
    return ScoreTests(score, variance, effect, deviance / effect)


def temperature_effect(sums: Residuals, counts: LabelCounts, is_grouped: bool) -> float:
    """The design effect of the one slope that all classes or labels share."""
    slopes, pooled = slice(len(counts.positives), None), sums.pooled()
    variance, seen, scatter = (part[:, slopes].sum() for part in (pooled.variance, pooled.seen, pooled.scatter))
    effect = 1.0
    if is_grouped or counts.weighting == "sampling":
        effect = float(weight_effect(variance, seen, scatter, counts.row_weight))
    if is_grouped:
        return effect * float(group_effect(pooled.totals[:, 0, slopes].sum(1), scatter))
    return effect * pooled.dependence(slopes, added=True) if len(pooled.totals) else effect


def p_value_of(deviance: float) -> float:
    return math.erfc(math.sqrt(max(deviance, 0) / 2))
