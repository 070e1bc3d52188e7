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

    def logits(self, probs: Tensor, independent: bool) -> Tensor:
        """Of probabilities with their classes last."""
        probs = probs.to(work_dtype(probs.dtype))
        if not independent:
            return log_probabilities(_lifted(probs, self.low), -1)
        yes, no = (_lifted(*side).clamp(min=PROBABILITY_FLOOR) for side in ((probs, self.low), (1 - probs, self.high)))
        return yes.log() - no.log()

    def block_of_logits(self, block: Block) -> Block:
        return _with_logits(block, self.logits(block.scores, block.independent))

    def raised(self, block: Block) -> Block:
        """The same for fitted rows that were turned into logits at the fixed floor."""
        least = math.log(self.low) if self.low else None
        most = -math.log(self.high) if self.high else None
        return _with_logits(block, block.scores.clamp(least, most))


class FloorSurvey:
    """Finds the least probabilities of the rows that count, with no wait for a GPU."""

    def __init__(self) -> None:
        self._least: Tensor | None = None

    def add(self, block: Block) -> None:
        for tile in block.tiles():
            probs = tile.scores.to(work_dtype(tile.scores.dtype))
            sides = torch.stack([probs, 1 - probs]) if tile.independent else probs[None]
            if tile.weights is not None:
                sides = sides.masked_fill((tile.weights == 0).reshape(len(tile), -1), 1)
            least = torch.stack([sides.amin((1, 2)), sides.masked_fill(sides <= 0, 1).amin((1, 2))])
            self._least = least if self._least is None else self._least.minimum(least.to(self._least.device))

    def least(self) -> Tensor | None:
        """(2, sides) the least value, and the least above 0."""
        return None if self._least is None else self._least.cpu().double()


def floor_from(surveys: list[Tensor | None]) -> Floor:
    """From each rank's `least`. Rows with no exact 0 teach none."""
    if not (found := [least for least in surveys if least is not None]):
        return Floor()
    least, positive = torch.stack(found).amin(0)
    if least.min() > 0:
        return Floor()
    floors = (torch.where(least > 0, positive.min(), positive) / 2).clamp(max=_HIGHEST)
    return Floor(*floors.masked_fill(floors <= PROBABILITY_FLOOR, 0).tolist())


def _lifted(probs: Tensor, floor: float) -> Tensor:
    return torch.maximum(probs, probs / 2 + floor) if floor else probs


def _with_logits(block: Block, logits: Tensor) -> Block:
    true_scores = true_scores_of(logits, block.labels) if block.soft and not block.independent else None
    return replace(block, scores=logits, true_scores=true_scores, probs=False)
