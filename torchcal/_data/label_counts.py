"""How many rows there are, of which classes, and how many independent rows their weights amount to."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.issues import Issue, argument, refusal
from torchcal._core.precision import constant, to_float64
from torchcal._core.sums import column_sums, summed
from torchcal._core.zero_floor import LOWEST_FLOOR
from torchcal._kernels.backends import backend_for
from torchcal._kernels.torch_ops.bins import weight_terms

Weighting = Literal["frequency", "sampling"]

_FEW_ROWS = 10
_SAME_COUNT_WITHIN = 1.1
"""Counts of rows this close give standard errors within 5% of each other."""


class SumsKey(NamedTuple):
    """Says what a tensor of `label_sums` holds, for blocks of one width."""

    width: int
    name: Literal["labels", "class weights", "outcomes", "zeros"]


@dataclass(frozen=True)
class LabelCounts:
    """Frequency weights count as that many rows. Sampling weights count as (sum w)^2 / sum w^2 rows (Kish, 1965)."""

    n_samples: int
    """Labels that count: rows, or for multilabel their entries."""
    n_ignored: int
    weight: float
    squared_weight: float
    impossible_outcomes: int
    """Labels to which the model gave a probability of 0."""
    n_zeros: int
    """Rows that count and hold a probability of exactly 0, or for a sigmoid of 0 or 1."""
    by_class: Tensor
    """(4, K) the weight of each class and of the other rows, and then the same with squared weights."""
    weighting: Weighting | None
    """None if every row that counts weighs 1."""
    weighting_assumed: bool = False
    """The weights are whole numbers and are read as frequencies, though nobody said that they are."""
    is_ragged: bool = False
    """Batches differ in their number of classes."""
    dependence: float = 1.0
    """How many rows of a group are worth one independent row. Only the fits that need it measure it."""
    has_few_groups: bool = False
    """That measurement had too few groups to go by."""

    @property
    def positives(self) -> Tensor:
        return self.by_class[0]

    @property
    def negatives(self) -> Tensor:
        return self.by_class[1]

    @property
    def n_effective(self) -> float:
        return self.n_if_sampled if self.weighting == "sampling" else self.weight

    @property
    def n_if_sampled(self) -> float:
        return self.weight**2 / self.squared_weight

    def unclear_weighting(self) -> list[Issue]:
        """For results that depend on how many rows there are, such as tests and intervals."""
        if not self.weighting_assumed or self.weight <= _SAME_COUNT_WITHIN * self.n_if_sampled:
            return []
        text = (
            f"The weights are whole numbers, which can mean two things. If each counts repeated rows, there are "
            f"{self.weight:,.0f} rows: pass {argument('weighting', 'frequency')}. If each says how many rows a sampled "
            f"one stands for, as after down-sampling, they are worth {self.n_if_sampled:,.0f}: pass "
            f"{argument('weighting', 'sampling')}."
        )
        return [refusal("unclear_weighting", text)]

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
        return torch.from_numpy((self.by_class.numpy()[: 2 if sigmoid else 1] == 0).any(0))

    def scaled(self, factor: float) -> "LabelCounts":
        """The counts of the same rows, with every weight multiplied."""
        by_class = torch.cat([self.by_class[:2] * factor, self.by_class[2:] * factor**2])
        squared_weight = self.squared_weight * factor**2
        return replace(self, weight=self.weight * factor, squared_weight=squared_weight, by_class=by_class)

    def issues(self) -> list[Issue]:
        """Find the few rows that would decide a fit by their weight."""
        found = []
        may_be_sampled = self.weighting == "sampling" or self.weighting_assumed
        if may_be_sampled and self.n_if_sampled < min(_FEW_ROWS, self.n_samples / 10):
            text = (
                f"A few heavy rows would decide the result: the weights are so uneven that the {self.n_samples:,} rows "
                f"count as {self.n_if_sampled:.2g}. Check the largest weights, or cap them. If they count repeated "
                f"rows, pass {argument('weighting', 'frequency')}."
            )
            found.append(refusal("heavy_rows", text))
        return found

    @staticmethod
    def from_sums(sums: dict[SumsKey, Tensor], weighting: Weighting | None) -> "LabelCounts":
        """From the total of `label_sums` on the host, and how the caller said that weights are to be read."""
        widths = {key.width for key in sums}
        by_class, totals = np.zeros((4, max(widths))), np.zeros(4)
        n_labels = n_impossible = n_zeros = 0
        for (width, name), tensor in sums.items():
            values = tensor.numpy()
            if not np.isfinite(values).all():
                raise ValueError("The weights are too far from 1 to be squared. Rescale them.")
            if name == "labels":
                n_labels += int(values)
            elif name == "zeros":
                n_impossible += int(values[0])
                n_zeros += int(values[1])
            elif name == "outcomes":
                totals += values[:4]
                by_class[:, :width] += values[4:].reshape(4, width)
            else:  # A class's negatives are the rows of all the others.
                own_totals = values.sum(1)
                totals += own_totals
                by_class[::2, :width] += values[:2]
                by_class[1::2, :width] += own_totals[:2, None] - values[:2]

        weight, squared, n_samples, not_counts = totals.tolist()
        if n_samples and not 0 < squared * n_samples < math.inf:
            raise ValueError(f"The weights are too far from 1 to be squared: they add up to {weight:g}. Rescale them.")
        is_assumed = False
        if weight == squared == n_samples:
            weighting = None
        elif weighting is None:
            is_assumed = not not_counts
            weighting = "frequency" if is_assumed else "sampling"
        sizes = int(n_samples), n_labels - int(n_samples), weight, squared, n_impossible, n_zeros
        return LabelCounts(*sizes, torch.from_numpy(by_class), weighting, is_assumed, is_ragged=len(widths) > 1)


def label_sums(block: Block) -> dict[SumsKey, Tensor]:
    """What `LabelCounts.from_sums` takes."""
    n_labels = block.scores.numel() if block.sigmoid else len(block)
    sums = {SumsKey(block.width, "labels"): torch.from_numpy(np.array(float(n_labels)))}
    if block.probs and block.has_zeros:
        sums[SumsKey(block.width, "zeros")] = _zero_counts(block)
    if not block.soft:
        return sums | {SumsKey(block.width, "class weights"): backend_for(block).class_weights(block)}

    # The totals of `Backend.class_weights`, and then the rows of `LabelCounts.by_class`.
    if block.weights is None:
        outcomes = _outcomes(block, None) * 2
        totals = constant((n_labels, n_labels, n_labels, 0), torch.float64, outcomes[0].device)
    else:
        terms = weight_terms(to_float64(block.weights))
        outcomes = _outcomes(block, terms[0]) + _outcomes(block, terms[1])
        totals = torch.stack([term.sum() for term in terms])
    return sums | {SumsKey(block.width, "outcomes"): torch.cat([totals, *outcomes])}


def _outcomes(block: Block, weights: Tensor | None) -> list[Tensor]:
    """The weight of each class's positives, and of its negatives, from labels in the shape of the scores."""
    if block.sigmoid and weights is None:  # A tile's count is exact in float32.
        positives = summed(lambda tile: to_float64(column_sums(tile.labels)), block.tiles())
        return [positives, len(block) - positives]
    if block.sigmoid and weights is not None:
        return [column_sums(to_float64(part) * weights) for part in (block.labels, 1 - block.labels)]
    positives = to_float64(block.labels).sum(0) if weights is None else weights @ to_float64(block.labels)
    return [positives, positives.sum() - positives]


def _zero_counts(block: Block) -> Tensor:
    """`LabelCounts.impossible_outcomes` and `n_zeros`."""
    probs, labels = block.scores, block.labels
    if block.sigmoid:
        probs = probs.to(labels.dtype)
        hit = ((probs < LOWEST_FLOOR) & (labels > 0)) | ((1 - probs < LOWEST_FLOOR) & (labels < 1))
        has_zero = (probs == 0) | (probs == 1)
    else:
        hit = ((probs == 0) & (labels > 0)).any(1) if block.soft else probs.gather(1, labels[:, None])[:, 0] == 0
        has_zero = probs.amin(1) == 0
    return to_float64((torch.stack([hit, has_zero]) & (block.all_weights() > 0)).flatten(1).sum(1))
