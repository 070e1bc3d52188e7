"""How many rows there are, of which classes, and how much evidence their weights amount to."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcal._core.block import PROBABILITY_FLOOR, Block
from torchcal._core.precision import constant, to_float64
from torchcal._core.ranks import Ranks
from torchcal._data.accumulator import Accumulator
from torchcal._data.evidence import Weighting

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
        return (self.positives == 0) | ((self.negatives == 0) & sigmoid)

    @staticmethod
    def from_sums(sums: Tensor, weighting: Weighting | None) -> "LabelCounts":
        n_samples, weight, squared, fractional, impossible = sums[:_TOTALS].tolist()
        if weight == squared == n_samples:
            weighting = None
        elif weighting is None:
            weighting = "sampling" if fractional else "frequency"
        return LabelCounts(
            int(n_samples), weight, squared, int(impossible), sums[_TOTALS:].view(-1, _BY_CLASS).T, weighting
        )


class LabelCounter(Accumulator):
    """Adds up `label_sums`, also of blocks with different numbers of classes."""

    def __init__(self) -> None:
        super().__init__(label_sums)
        self.widths: set[int] = set()

    def add(self, block: Block) -> None:
        self.widths.add(block.width)
        super().add(block)

    def merge(self, part: Tensor) -> None:
        super().merge(self._lengthened(part) if len(self.widths) > 1 else part)

    def bring(self, sums: Tensor) -> None:
        """Replace the sums by their copy on the host."""
        self._parts = [sums]

    def finish(self, ranks: Ranks, n_classes: int, weighting: Weighting | None) -> LabelCounts:
        size = _TOTALS + _BY_CLASS * n_classes
        self._parts = [part if len(part) == size else pad(part, (0, size - len(part))) for part in self._parts]
        return LabelCounts.from_sums(self.total(ranks, size), weighting)

    def _lengthened(self, part: Tensor) -> Tensor:
        size = max(map(len, [part, *self._parts]))
        *self._parts, part = (pad(sums, (0, size - len(sums))) for sums in (*self._parts, part))
        return part


def label_sums(block: Block) -> Tensor:
    """The totals of a `LabelCounts`, and then its four sums of each class in turn."""
    if block.weights is None and not (
        block.soft or block.probs or block.labels.is_mps
    ):  # The usual case, in few steps.
        positives, rows = _class_weights(block.labels, None, block.width), len(block)
        by_class = torch.stack([positives, rows - positives] * 2, 1).flatten()
        return torch.cat([constant((rows, rows, rows, 0, 0), torch.float64, positives.device), by_class])
    if block.weights is None:
        outcomes = _outcomes(block, None) * 2
        count = outcomes[0].new_full((), block.scores.numel() if block.sigmoid else len(block))
        totals = [count, count, count, 0 * count]
    else:
        weights = to_float64(block.weights)
        outcomes = _outcomes(block, weights) + _outcomes(block, squares := weights.square())
        totals = [
            to_float64(weights.count_nonzero()),
            weights.sum(),
            squares.sum(),
            to_float64(weights.frac().count_nonzero()),
        ]
    impossible = _impossible_outcomes(block) if block.probs else 0 * totals[0]
    return torch.cat([torch.stack([*totals, impossible]), torch.stack(outcomes, 1).flatten()])


def _outcomes(block: Block, weights: Tensor | None) -> list[Tensor]:
    """The weight of each class's positives, and of its negatives."""
    if block.sigmoid:
        parts = (to_float64(block.labels), to_float64(1 - block.labels))
        return [(part if weights is None else part * weights).sum(0) for part in parts]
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
        hit = ((probs < PROBABILITY_FLOOR) & (labels > 0)) | ((1 - probs < PROBABILITY_FLOOR) & (labels < 1))
    else:
        hit = ((probs == 0) & (labels > 0)).any(1) if block.soft else probs.gather(1, labels[:, None])[:, 0] == 0
    return to_float64((hit & (block.all_weights() > 0)).sum())
