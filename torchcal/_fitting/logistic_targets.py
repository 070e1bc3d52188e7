"""What a logistic regression must know before it starts: each column's counts and range, and the targets to fit.

Platt's targets are t = (P + 1) / (P + 2) for the P positives, and 1 / (N + 2) for the N negatives. Such a target
charges a row for its log-odds without bound, so one score of 1e5 would flatten the map of all others. A far score
therefore keeps its label as its target.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.log_odds import FARTHEST
from torchcal._core.precision import Flags, Floats, to_float64, work_dtype
from torchcal._core.sums import Sums, column_sums, summed
from torchcal._data.rows import Rows
from torchcal._fitting.columns import as_questions, columns_of

_FAR, _SPREAD_SCORES = 10, 2**15
"""A far score lies so many times the width of the usual ones beyond them. A sample of so many scores shows those."""


class Survey(NamedTuple):
    """Of each of C columns."""

    positives: Floats
    negatives: Floats
    mean: Floats
    lowest: Floats
    """(2, C) the least score of a positive, and of a negative."""
    highest: Floats

    @property
    def has_both_outcomes(self) -> Flags:
        return (self.positives > 0) & (self.negatives > 0)

    @property
    def can_rank(self) -> Flags:
        """Both the outcomes and the scores differ."""
        differ: Flags = self.highest.max(0) > self.lowest.min(0)
        return self.has_both_outcomes & differ

    @property
    def middle(self) -> Floats:
        """The mean, held to the stretch in which the outcomes meet. One far score would drag it off all others."""
        low, high = np.sort([self.lowest.max(0), self.highest.min(0)], 0)
        return np.where(self.has_both_outcomes, np.minimum(np.maximum(self.mean, low), high), self.mean)

    def is_separable(self, may_fall: bool) -> Flags:
        """Whether a threshold tells the outcomes apart, so that a map gains for ever by growing steeper."""
        apart: Flags = self.lowest[0] >= self.highest[1]
        if may_fall:
            apart |= self.lowest[1] >= self.highest[0]
        return self.can_rank & apart


class Targets(NamedTuple):
    moved_by: Floats
    """(2, C) how far a label of 0, and one of 1, is moved towards the other."""
    within: Floats | None
    """(2, C) the least and the greatest score whose label is moved. None if all are."""

    def applied(self, tile: Block) -> Block:
        """The same sigmoid rows with these targets as their labels."""
        assert self.within is not None
        labels, scores = to_float64(tile.labels), to_float64(tile.scores)
        no, miss, least, greatest = torch.from_numpy(np.vstack([self.moved_by, self.within])).to(labels.device)
        smoothed = labels * (1 - miss) + (1 - labels) * no
        return replace(tile, labels=torch.where((scores < least) | (scores > greatest), labels, smoothed))


def targets_of(rows: Rows, survey: Survey, smoothed: Flags) -> Targets:
    """Platt's targets in the columns that are `smoothed`, and the labels in the others."""
    n_rows = np.array([survey.positives, survey.negatives])
    if rows.counts.weighting == "sampling":
        # In units of the lighter outcome. Counting the kept rows would put a floor under a down-sampled rare event.
        n_rows = n_rows / rows.counts.outcome_weights.numpy()[:, -len(smoothed) :].min(0)
    moved_by = smoothed / (n_rows[::-1] + 2)
    return Targets(moved_by, _usual_range(rows, survey) if smoothed.any() else None)


def survey_of(rows: Rows) -> Survey:
    sums = rows.sum(lambda block: summed(_survey_sums, block.tiles(2)))
    positives, negatives, total = sums["totals"].numpy()
    extremes = torch.stack(sums["extremes"]).double().numpy()
    lowest, highest = extremes[:, :2].min(0), extremes[:, 2:].max(0)
    lowest[lowest > 2 * FARTHEST] = np.inf
    highest[highest < -2 * FARTHEST] = -np.inf
    weight = positives + negatives
    return Survey(positives, negatives, np.where(weight > 0, total / weight, 0), lowest, highest)


def _survey_sums(tile: Block) -> Sums:
    tile = as_questions(tile)
    scores = tile.scores.to(work_dtype(tile.scores.dtype)).clamp(-FARTHEST, FARTHEST)
    yes, no, weighted = tile.labels, 1 - tile.labels, scores
    if tile.weights is not None:
        yes, no, weighted = yes * tile.weights, no * tile.weights, scores * tile.weights
    totals = to_float64(torch.stack([column_sums(part) for part in (yes, no, weighted)]))
    # A score of the other outcome is pushed past all real ones. Arithmetic does that faster than a mask.
    is_absent = [side.sign().to(scores.dtype).sub_(1) for side in (yes, no)]
    lowest = [scores.add(absent, alpha=-4 * FARTHEST).amin(0) for absent in is_absent]
    highest = [scores.add(absent, alpha=4 * FARTHEST).amax(0) for absent in is_absent]
    return {"totals": totals, "extremes": [torch.stack(lowest + highest)]}


def _usual_range(rows: Rows, survey: Survey) -> Floats | None:
    """(2, C) the scores beyond which one is far; None if there is no such score.

    The usual scores are the middle half, and the stretch in which the two outcomes meet.
    """
    least, greatest = survey.lowest.min(0), survey.highest.max(0)

    def widened(usual: Floats) -> Floats | None:
        low, high = usual.min(0), usual.max(0)
        reach = _FAR * (high - low)
        has_far = (least < low - reach) | (greatest > high + reach)
        return np.array([low - reach, high + reach]) if has_far.any() else None

    # The survey alone rules far scores out on most data. A column that lacks an outcome gives NaN, and has none.
    meeting = np.array([survey.lowest[0], survey.highest[1]])
    if widened(meeting) is None:
        return None
    sample = rows.sample(max(1, _SPREAD_SCORES // rows.layout.n_classes))
    columns = sample.sum(lambda tile: [_counted_scores(tile)], tiled=True, is_pass=False)
    scores = torch.cat(columns).double()
    middle = scores.nanmedian(0).values
    spread = (scores - middle).abs().nanmedian(0).values
    usual = np.vstack([meeting, (middle - spread).numpy(), (middle + spread).numpy()])
    # Where most scores are one value, nothing gives a scale by which the others would be far.
    return widened(np.where(usual.min(0) == usual.max(0), np.nan, usual))


def _counted_scores(tile: Block) -> Tensor:
    scores, _, weights = columns_of(tile)
    return scores.masked_fill(weights.to(scores.device) == 0, np.nan)
