"""How many rows there are, of which classes, and how many independent rows their weights amount to."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcal._core.block import Block
from torchcal._core.errors import first_few
from torchcal._core.issues import Issue
from torchcal._core.precision import constant, to_float64
from torchcal._core.sums import column_sums, summed
from torchcal._core.zero_floor import LOWEST_FLOOR, Floor

Weighting = Literal["frequency", "sampling"]

_LARGEST_COUNT = 2.0**53
"""Every float beyond this is whole, so such a weight is no sign of a count."""
_HARMLESS_FLOOR = 1e-5
"""A true outcome on a higher floor costs no more than an ordinary confident mistake."""
_FEW_ROWS = 10
_TOTALS, _BY_CLASS = 5, 4


@dataclass(frozen=True)
class LabelCounts:
    """Frequency weights count as that many rows. Sampling weights count as (sum w)^2 / sum w^2 rows (Kish, 1965)."""

    n_samples: int
    """Labels that count: rows, or for multilabel their entries."""
    weight: float
    squared_weight: float
    impossible_outcomes: int
    """Labels to which the model gave a probability of 0."""
    by_class: Tensor
    """(4, K) the weight of each class and of the other rows, and then the same with squared weights."""
    weighting: Weighting | None
    """None if every row that counts weighs 1."""
    is_ragged: bool = False
    """Batches differ in their number of classes."""
    dependence: float = 1.0
    """How many rows of a group are worth one independent row. Only the fits that need it measure it."""

    @property
    def positives(self) -> Tensor:
        return self.by_class[0]

    @property
    def negatives(self) -> Tensor:
        return self.by_class[1]

    @property
    def n_effective(self) -> float:
        return self.weight**2 / self.squared_weight if self.weighting == "sampling" else self.weight

    @cached_property
    def outcome_weights(self) -> Tensor:
        """(2, K) sum w^2 / sum w of each class's positives and negatives: what one of them typically weighs."""
        return torch.where(
            self.by_class[:2] > 0, self.by_class[2:] / self.by_class[:2], self.squared_weight / self.weight
        )

    @cached_property
    def effective(self) -> Tensor:
        """(2, K) how many independent rows each class's positives and negatives are worth."""
        return self.by_class[:2] / (self.outcome_weights if self.weighting == "sampling" else 1)

    @cached_property
    def row_weight(self) -> float:
        """What a pseudo-row should weigh: sum w^2 r^2 / sum w r^2, with r the residual from the class's base rate."""
        if self.weighting != "sampling":
            return 1.0
        squares = self.by_class[:2] * (self.by_class[:2].flip(0) / self.by_class[:2].sum(0)).nan_to_num().square()
        return float(
            ((squares * self.outcome_weights).sum() / squares.sum()).nan_to_num(self.squared_weight / self.weight)
        )

    def absent(self, sigmoid: bool) -> Tensor:
        """(K,) the classes with no rows; of independent labels, those with only one outcome."""
        return (self.by_class[: 2 if sigmoid else 1] == 0).any(0)

    def missing_classes(self, sigmoid: bool, ignore_index: int | None) -> list[Issue]:
        absent = [k for k in self.absent(sigmoid).nonzero()[:, 0].tolist() if sigmoid or k != ignore_index]
        if not absent:
            return []
        text = (
            f"{len(absent)} of {len(self.positives)} classes {'have only one outcome' if sigmoid else 'are missing'} "
            f"in the calibration data ({first_few(absent)}). They keep a usable probability, but nothing was learnt "
            "about them. Use data with every class."
        )
        return [Issue("missing_classes", text)]

    def scaled(self, factor: float) -> "LabelCounts":
        """The counts of the same rows, with every weight multiplied."""
        by_class = torch.cat([self.by_class[:2] * factor, self.by_class[2:] * factor**2])
        squared_weight = self.squared_weight * factor**2
        return replace(self, weight=self.weight * factor, squared_weight=squared_weight, by_class=by_class)

    def issues(self, floor: Floor) -> list[Issue]:
        """Find the few rows that would decide a fit by their weight, or by a probability of 0."""
        found = []
        if self.impossible_outcomes:
            least = float(min(filter(None, floor), default=LOWEST_FLOOR))
            text = (
                f"{self.impossible_outcomes} of the true outcomes were given a probability of 0. It was raised to "
                f"{least:.2g} (a loss of {-math.log(least):.0f} each), which can dominate the NLL. Pass the model's "
                "logits if it has them."
            )
            if least <= _HARMLESS_FLOOR:
                found.append(Issue("impossible_outcomes", text))
        if self.weighting == "sampling" and self.n_effective < min(_FEW_ROWS, self.n_samples / 10):
            text = (
                f"A few heavy rows decide the fit: the weights are so uneven that the {self.n_samples:,} rows count as "
                f"{self.n_effective:.2g}. Check the largest weights, or cap them."
            )
            found.append(Issue("heavy_rows", text))
        return found

    @staticmethod
    def from_sums(by_width: dict[int, Tensor], weighting: Weighting | None) -> "LabelCounts":
        """From the total of `label_sums`, and how the caller said that weights are to be read."""
        sums = by_width[max(by_width)]
        for width in sorted(by_width)[:-1]:
            sums = sums + pad(by_width[width], (0, len(sums) - len(by_width[width])))
        n_samples, weight, squared, not_counts, impossible = sums[:_TOTALS].tolist()
        if n_samples and not 0 < squared * n_samples < math.inf:
            raise ValueError(f"The weights are too far from 1 to be squared: they add up to {weight:g}. Rescale them.")
        if weight == squared == n_samples:
            weighting = None
        elif weighting is None:
            weighting = "sampling" if not_counts else "frequency"
        by_class = sums[_TOTALS:].view(-1, _BY_CLASS).T
        return LabelCounts(int(n_samples), weight, squared, int(impossible), by_class, weighting, len(by_width) > 1)


def label_sums(block: Block) -> dict[int, Tensor]:
    """Under the block's number of classes: the totals of a `LabelCounts`, and then its four sums of each class."""
    if block.weights is None and not (block.soft or block.probs or block.labels.is_mps):  # The usual case, at once.
        positives, rows = _class_weights(block.labels, None, block.width), len(block)
        by_class = torch.stack([positives, rows - positives] * 2, 1).flatten()
        return {block.width: torch.cat([constant((rows, rows, rows, 0, 0), torch.float64, positives.device), by_class])}
    if block.weights is None:
        outcomes = _outcomes(block, None) * 2
        count = outcomes[0].new_full((), block.scores.numel() if block.sigmoid else len(block))
        totals = [count, count, count, 0 * count]
    else:
        weights = to_float64(block.weights)
        outcomes = _outcomes(block, weights) + _outcomes(block, squares := weights.square())
        not_counts = (weights.frac() != 0) | (weights >= _LARGEST_COUNT)
        totals = [weights.count_nonzero().double(), weights.sum(), squares.sum(), not_counts.count_nonzero().double()]
    impossible = _impossible_outcomes(block) if block.probs else 0 * totals[0]
    return {block.width: torch.cat([torch.stack([*totals, impossible]), torch.stack(outcomes, 1).flatten()])}


def _outcomes(block: Block, weights: Tensor | None) -> list[Tensor]:
    """The weight of each class's positives, and of its negatives."""
    if block.sigmoid and weights is None:  # A tile's count is exact in float32.
        positives = summed(lambda tile: to_float64(column_sums(tile.labels)), block.tiles())
        return [positives, len(block) - positives]
    if block.sigmoid and weights is not None:
        return [column_sums(to_float64(part) * weights) for part in (block.labels, 1 - block.labels)]
    if block.soft:
        positives = to_float64(block.labels).sum(0) if weights is None else weights @ to_float64(block.labels)
    else:
        positives = _class_weights(block.labels.cpu() if block.labels.is_mps else block.labels, weights, block.width)
    return [positives, positives.sum() - positives]


def _class_weights(labels: Tensor, weights: Tensor | None, n_classes: int) -> Tensor:
    if labels.is_cpu:  # On a GPU, bincount reads the largest label back.
        return labels.bincount(weights, n_classes).double()
    amounts = labels.new_ones((), dtype=torch.float64).expand(len(labels)) if weights is None else weights
    return amounts.new_zeros(n_classes).scatter_add_(0, labels, amounts)


def _impossible_outcomes(block: Block) -> Tensor:
    probs, labels = block.scores, block.labels
    if block.sigmoid:
        probs = probs.to(labels.dtype)
        hit = ((probs < LOWEST_FLOOR) & (labels > 0)) | ((1 - probs < LOWEST_FLOOR) & (labels < 1))
    else:
        hit = ((probs == 0) & (labels > 0)).any(1) if block.soft else probs.gather(1, labels[:, None])[:, 0] == 0
    return to_float64((hit & (block.all_weights() > 0)).sum())
