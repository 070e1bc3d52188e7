"""Buffers that the torch kernels reuse from tile to tile."""

import math

import torch
from torch import Tensor

from torchcal._kernels.block import Block
from torchcal._kernels.precision import is_masked, work_dtype

LOG2_E = 1 / math.log(2)
LOWEST_EXPONENT = -100.0
"""Base-2 exponents are clamped here: denormals are slow, and 0 * -inf is NaN."""

_FEW_CLASSES = 48


class Workspace:
    """Tile-sized buffers, laid out so that a reduction over classes runs on whole SIMD lanes."""

    def __init__(self, block: Block, count: int) -> None:
        scores = block.scores
        self.dtype = work_dtype(scores.dtype)
        self._width = block.width
        self._class_major = block.width <= _FEW_CLASSES or scores.stride(0) == 1
        self._storage = [
            torch.empty(block.tile_rows() * block.width, dtype=self.dtype, device=scores.device) for _ in range(count)
        ]

    def buffers(self, tile: Block) -> list[Tensor]:
        """Each buffer, as a (rows, classes) view."""
        flat = [storage[: len(tile) * self._width] for storage in self._storage]
        if self._class_major:
            return [buffer.view(self._width, -1).T for buffer in flat]
        return [buffer.view(-1, self._width) for buffer in flat]

    def readable(self, tile: Block, spare: Tensor) -> Tensor:
        """The tile's logits in the buffers' dtype and layout: themselves if they are, else in `spare`."""
        scores = tile.scores
        if scores.dtype == self.dtype and scores.stride(0 if self._class_major else 1) == 1:
            return scores
        return spare.copy_(scores)

    def below_top(self, tile: Block, out: Tensor) -> Tensor:
        """Write z - max z to `out`, with masks as -inf, and return max z."""
        logits = self.readable(tile, out)
        top = logits.amax(1, keepdim=True)
        torch.sub(logits, top, out=out)
        if tile.masked:
            out.masked_fill_(is_masked(tile.scores), -math.inf)
        return top[:, 0]


def exponents(tile: Block, gaps: Tensor, scale: float, out: Tensor) -> Tensor:
    """`scale * gaps` in base 2, where the exponential costs half as much."""
    torch.mul(gaps, scale * LOG2_E, out=out)
    if tile.masked or tile.spread * scale * LOG2_E > -LOWEST_EXPONENT:
        out.clamp_(min=LOWEST_EXPONENT)
    return out
