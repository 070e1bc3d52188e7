"""Buffers that the torch kernels reuse from tile to tile."""

import math
import threading

import torch
from torch import Tensor

from torchcal._core.block import FEW_CLASSES, Block
from torchcal._core.precision import is_masked, work_dtype

LOG2_E = 1 / math.log(2)
LOWEST_EXPONENT = -100.0
"""Base-2 exponents are clamped here: denormals are slow, and 0 * -inf is NaN."""

_MOST_KEPT_BYTES = 2**25

_per_thread = threading.local()


def _scratch(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for one kernel call. A CPU's is kept for the next, since fresh pages can cost more than the kernel."""
    needed = size * dtype.itemsize
    if device.type != "cpu" or needed > _MOST_KEPT_BYTES:
        return torch.empty(size, dtype=dtype, device=device)
    if len(getattr(_per_thread, "memory", ())) < needed:
        with torch.inference_mode(False):
            _per_thread.memory = torch.empty(needed, dtype=torch.uint8, device=device)
    memory: Tensor = _per_thread.memory
    return memory[:needed].view(dtype)


class Workspace:
    """Tile-sized buffers, laid out so that a reduction over classes runs on whole SIMD lanes."""

    def __init__(self, block: Block, count: int, rows: int) -> None:
        scores = block.scores
        self.dtype = work_dtype(scores.dtype)
        self._width = block.width
        self._class_major = block.width <= FEW_CLASSES or scores.stride(0) == 1
        size = rows * block.width
        self._storage = _scratch(count * size, self.dtype, scores.device).split(size)

    def buffers(self, rows: int) -> list[Tensor]:
        """Each buffer, as a (rows, classes) view."""
        flat = [storage[: rows * self._width] for storage in self._storage]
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
        """Write z - max z to `out`, with masks far below any score, and return max z."""
        logits = self.readable(tile, out)
        top = logits.amax(1, keepdim=True)
        torch.sub(logits, top, out=out)
        if tile.masked and tile.scores.dtype == torch.float16:  # The others' minimum is low enough as it is.
            out.masked_fill_(is_masked(tile.scores), -math.inf)
        return top[:, 0]
