"""Rows to sum over: the one loop that serves resident tensors, files and ranks alike."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import HOST, added
from torchcal._core.ranks import Ranks
from torchcal._data.census import Census
from torchcal._data.layout import Layout
from torchcal._data.progress import Progress

Kernel = Callable[[Block], Tensor]

_LEAST_STRIDE, _USUAL_STRIDE = 7, 17
_ENOUGH_ROWS = 1500
"""So many rows usually put T within the 3% from which one pass can finish."""
_MOST_SAMPLE_ROWS = 2**15
_LEAST_SAMPLE_ROWS = 16
_WORTH_SAMPLING = 2**18


@dataclass
class Source:
    layout: Layout
    census: Census
    """Of all ranks together."""
    spread: float
    """The largest `Block.spread` of all ranks."""
    device: torch.device | None
    """Where this rank's rows are worked on; None if it has none."""
    kept: list[Block]
    read_rest: Callable[[], Iterator[Block]] | None = None
    mode: str = "resident"
    """Or "streamed" if some rows are read again on each pass, or "one_pass" if none were kept."""
    ranks: Ranks = field(default_factory=Ranks)
    progress: Progress = field(default_factory=Progress)
    passes: float = 0.0
    _whole: "Source | None" = None

    @property
    def n_scores(self) -> int:
        return self.census.n_samples * (1 if self.layout.independent else self.layout.n_classes)

    def blocks(self) -> Iterator[Block]:
        """This rank's rows."""
        yield from self.kept
        if self.read_rest is not None:
            yield from self.read_rest()

    def total(self, kernel: Kernel, size: int) -> Tensor:
        """Add a kernel's `size` float64 sums over all blocks and ranks, with one read from the device."""
        whole = self._whole or self
        whole.passes += self.census.n_samples / whole.census.n_samples
        sums, error = None, None
        try:
            for block in self.progress.over(self.blocks(), f"pass {math.ceil(whole.passes)}"):
                sums = added(sums, kernel(block).flatten())
        except Exception as caught:
            if self.ranks.group is None:
                raise
            error = caught
        return add_over_ranks(self.ranks, sums, size, error)

    def sample(self) -> "Source | None":
        """Evenly spaced views of the kept rows, to start a fit from; None where it would not pay."""
        rows = self.n_scores // self.layout.n_classes
        if self.n_scores < _WORTH_SAMPLING or rows < _USUAL_STRIDE * _LEAST_SAMPLE_ROWS:
            return None
        # Odd, so that it does not fall in step with batches or the rows of an image.
        stride = max(_LEAST_STRIDE, min(_USUAL_STRIDE, rows // _ENOUGH_ROWS), rows // _MOST_SAMPLE_ROWS) | 1
        kept = [block[::stride] for block in self.kept]
        entries = sum(block.scores.numel() if block.independent else len(block) for block in kept)
        count = sum(self.ranks.gather(entries))
        if count < _LEAST_SAMPLE_ROWS:
            return None
        share = min(1.0, count / self.census.n_samples)
        census = replace(self.census, n_samples=count, weight=self.census.weight * share)
        return replace(self, census=census, kept=kept, read_rest=None, _whole=self)


def add_over_ranks(ranks: Ranks, sums: Tensor | None, size: int, error: Exception | None = None) -> Tensor:
    """The host total of sums that an empty or failed rank does not have. A failure raises on all ranks."""
    if sums is None or error is not None:
        sums = torch.zeros(size, dtype=torch.float64, device=HOST)
    if ranks.group is None:
        return sums.to(HOST)
    total = ranks.add(torch.cat([sums, sums.new_tensor([error is not None])]))
    if total[-1] > 0:
        ranks.raise_together(error)
    return total[:-1]
