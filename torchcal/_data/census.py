"""How many rows there are, and of which classes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchcal._core.block import PROBABILITY_FLOOR, Block
from torchcal._core.precision import constant, wide


@dataclass(frozen=True)
class Census:
    n_samples: int
    """Labels that count: rows, or for multilabel their entries."""
    weight: float
    impossible_outcomes: int
    """Labels to which the model gave a probability of 0."""
    positives: Tensor
    """(K,) weight of each class."""
    negatives: Tensor
    """(K,) weight of the rows that are not of that class."""

    def absent(self, independent: bool) -> Tensor:
        """(K,) the classes with no rows; of independent labels, those with only one outcome."""
        return (self.positives == 0) | ((self.negatives == 0) & independent)

    @staticmethod
    def size(n_classes: int) -> int:
        return 3 + 2 * n_classes

    @staticmethod
    def from_sums(sums: Tensor) -> "Census":
        n_samples, weight, impossible = sums[:3].tolist()
        positives, negatives = sums[3:].view(2, -1)
        return Census(int(n_samples), weight, int(impossible), positives, negatives)


def census_sums(block: Block) -> Tensor:
    weights = None if block.weights is None else wide(block.weights)
    if (
        weights is None and not block.soft and not block.probs and not block.labels.is_mps
    ):  # The usual case, in few steps.
        positives, rows = _class_weights(block.labels, None, block.width), len(block)
        return torch.cat([constant((rows, rows, 0), torch.float64, positives.device), positives, rows - positives])
    if block.independent:
        positives, negatives = (
            (wide(part) if weights is None else wide(part) * weights).sum(0)
            for part in (block.labels, 1 - block.labels)
        )
    else:
        if block.soft:
            positives = block.weighted_sum(block.labels.T)
        else:
            labels = block.labels.cpu() if block.labels.device.type == "mps" else block.labels
            positives = _class_weights(labels, weights, block.width)
        negatives = positives.sum() - positives
    if weights is None:
        count = weight = positives.new_full((), block.scores.numel() if block.independent else len(block))
    else:
        count, weight = wide((weights > 0).sum()), weights.sum()
    impossible = _impossible_outcomes(block) if block.probs else torch.zeros_like(count)
    return torch.cat([torch.stack([count, weight, impossible]), positives, negatives])


def _class_weights(labels: Tensor, weights: Tensor | None, n_classes: int) -> Tensor:
    if labels.is_cpu:  # On a GPU, bincount reads the largest label back.
        return labels.bincount(weights, n_classes).double()
    amounts = labels.new_ones((), dtype=torch.float64).expand(len(labels)) if weights is None else weights
    return amounts.new_zeros(n_classes).scatter_add_(0, labels, amounts)


def _impossible_outcomes(block: Block) -> Tensor:
    probs, labels = block.scores, block.labels
    if block.independent:
        probs = probs.to(labels.dtype)
        hit = ((probs < PROBABILITY_FLOOR) & (labels > 0)) | ((1 - probs < PROBABILITY_FLOOR) & (labels < 1))
    else:
        hit = ((probs == 0) & (labels > 0)).any(1) if block.soft else probs.gather(1, labels[:, None])[:, 0] == 0
    return wide((hit & (block.all_weights() > 0)).sum())
