"""What a stated probability of exactly 0 is taken to mean.

A forest of ten trees that says 0 means "less than 0.1", not 1e-12, which would be an outlier that decides the fit. So
the floor f is half the least positive probability among the fitted rows, and at most 0.05. Each probability becomes

    max(p, f + p / 2)

which leaves the other fitted rows as they are, and keeps the order of all. For sigmoid outputs 1 - p has its own floor.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import PROBABILITY_FLOOR, Block, log_probabilities, true_scores_of
from torchcal._core.precision import work_dtype

_HIGHEST = 0.05


class Floor(NamedTuple):
    """0 where none was learnt, which leaves the fixed `PROBABILITY_FLOOR`."""

    low: float = 0.0
    high: float = 0.0

    def logits(self, probs: Tensor, sigmoid: bool) -> Tensor:
        """Of probabilities with their classes last."""
        probs = probs.to(work_dtype(probs.dtype))
        if not sigmoid:
            return log_probabilities(_lifted(probs, self.low), -1)
        yes, no = (_lifted(*side).clamp(min=PROBABILITY_FLOOR) for side in ((probs, self.low), (1 - probs, self.high)))
        return yes.log() - no.log()

    def block_of_logits(self, block: Block) -> Block:
        return _with_logits(block, self.logits(block.scores, block.sigmoid))

    def raised(self, block: Block) -> Block:
        """The same for fitted rows that were turned into logits at the fixed floor."""
        least = math.log(self.low) if self.low else None
        most = -math.log(self.high) if self.high else None
        return _with_logits(block, block.scores.clamp(least, most))


def least_probabilities(block: Block, so_far: Tensor | None) -> Tensor | None:
    """(2, sides) the least probability of the rows that count, and the least above 0. It does not wait for a GPU."""
    for tile in block.tiles():
        probs = tile.scores.to(work_dtype(tile.scores.dtype))
        sides = torch.stack([probs, 1 - probs]) if tile.sigmoid else probs[None]
        if tile.weights is not None:
            sides = sides.masked_fill((tile.weights == 0).reshape(len(tile), -1), 1)
        least = torch.stack([sides.amin((1, 2)), sides.masked_fill(sides <= 0, 1).amin((1, 2))])
        so_far = least if so_far is None else so_far.minimum(least.to(so_far.device))
    return so_far


def floor_from(found: list[Tensor]) -> Floor:
    """From each rank's `least_probabilities`. Rows with no exact 0 teach none."""
    least, positive = torch.stack(found).amin(0).cpu().double()
    if least.min() > 0:
        return Floor()
    floors = (torch.where(least > 0, positive.min(), positive) / 2).clamp(max=_HIGHEST)
    return Floor(*floors.masked_fill(floors <= PROBABILITY_FLOOR, 0).tolist())


def _lifted(probs: Tensor, floor: float) -> Tensor:
    return torch.maximum(probs, probs / 2 + floor) if floor else probs


def _with_logits(block: Block, logits: Tensor) -> Block:
    true_scores = true_scores_of(logits, block.labels) if block.soft and not block.sigmoid else None
    return replace(block, scores=logits, true_scores=true_scores, probs=False)
