"""Rows to sum over: the one loop that serves resident tensors, files and ranks alike."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchcal._core.block import Block, every_nth_row
from torchcal._core.precision import HOST, is_masked
from torchcal._core.ranks import Ranks
from torchcal._core.zero_floor import Floor
from torchcal._data.accumulator import Accumulator, Kernel
from torchcal._data.evidence import Evidence
from torchcal._data.label_counts import LabelCounter, LabelCounts
from torchcal._data.layout import Layout
from torchcal._data.progress import Progress

_LEAST_STRIDE, _USUAL_STRIDE = 7, 17
_ENOUGH_ROWS = 1500
"""So many rows usually put T within the 3% from which one pass can finish."""
_MOST_SAMPLE_ROWS = 2**15
_LEAST_SAMPLE_ROWS = 16
_WORTH_SAMPLING = 2**18
_SPREAD_OUT = 2**20


@dataclass
class Source:
    layout: Layout
    counts: LabelCounts
    """Of all ranks together."""
    device: torch.device | None
    """Where this rank's rows are worked on; None if it has none."""
    kept: list[Block]
    spread_out: list[Block]
    """Rows from all of this rank's input: the kept ones, or a sample if not all could be kept."""
    evidence: Evidence
    read_rest: Callable[[], Iterator[Block]] | None = None
    mode: str = "resident"
    """Or "streamed" if some rows are read again on each pass, or "one_pass" if none were kept."""
    ranks: Ranks = field(default_factory=Ranks)
    progress: Progress = field(default_factory=Progress)
    ragged: bool = False
    """Blocks differ in their number of classes."""
    floor: Floor = field(default_factory=Floor)
    """What exact zeros were raised to, where probabilities were turned into logits."""
    passes: float = 0.0
    _whole: "Source | None" = None

    @property
    def n_scores(self) -> int:
        return self.counts.n_samples * (1 if self.layout.sigmoid else self.layout.n_classes)

    def blocks(self) -> Iterator[Block]:
        """This rank's rows."""
        yield from self.kept
        if self.read_rest is not None:
            yield from self.read_rest()

    @property
    def solver_device(self) -> torch.device:
        """Where large vectors of parameters are best kept. Ranks use the host, so that all take the same steps."""
        return self.device if self.device and self.device.type == "cuda" and self.ranks.group is None else HOST

    def counted_pass(self) -> Iterator[Block]:
        """`blocks`, as one of `passes` and under the progress bar."""
        whole = self._whole or self
        whole.passes += self.counts.n_samples / whole.counts.n_samples
        return self.progress.over(self.blocks(), f"pass {math.ceil(whole.passes)}")

    def total(self, kernel: Kernel | Accumulator, size: int, device: torch.device = HOST) -> Tensor:
        """A kernel's `size` sums over all blocks and ranks, flat. An accumulator may hold rows that were not kept."""
        sums, error = kernel if isinstance(kernel, Accumulator) else Accumulator(kernel), None
        try:
            for block in self.counted_pass():
                sums.add(block)
        except Exception as caught:
            if self.ranks.group is None:
                raise
            error = caught
        return sums.total(self.ranks, size, error, device)

    def inspect(self, look: Callable[[Block], object], blocks: Iterable[Block] | None = None) -> None:
        """Show each block to a function. This read only checks, and is no pass. An error is raised on all ranks."""
        error = None
        try:
            for block in self.blocks() if blocks is None else blocks:
                look(block)
        except Exception as caught:
            error = caught
        self.ranks.raise_together(error)

    def gathered(self, kernel: Kernel, blocks: Iterable[Block] | None = None) -> Tensor:
        """A kernel's results on all ranks, joined along axis 0, on the host. Not a pass either."""
        results = Accumulator(kernel, keeps_rows=True)
        self.inspect(results.add, blocks)
        own = results.result()
        parts = [part for part in self.ranks.gather(None if own is None else own.cpu()) if part is not None]
        return torch.cat(parts) if parts else torch.empty(0, device=HOST)

    def changed(self, change: Callable[[Block], Block]) -> "Source":
        """The same rows, changed afresh on every pass, so that no copy is kept."""
        return self._recounted(
            kept=[],
            read_rest=lambda: map(change, self.blocks()),
            spread_out=[change(block) for block in self.thinned(max(1, _SPREAD_OUT // self.layout.n_classes))],
        )

    def thinned(self, n_rows: int) -> list[Block]:
        """Views of about so many evenly spaced rows of this rank."""
        stride = sum(map(len, self.spread_out)) // n_rows
        return list(every_nth_row(self.spread_out, stride | 1 if stride > 1 else 1))

    def subset(self, n_scores: int) -> "Source":
        """A source on the host of about so many logits, or of all if there are no more."""
        blocks = [block.as_logits().on_host() for block in self.thinned(max(1, n_scores // self.layout.n_classes))]
        return self._recounted(kept=blocks, read_rest=None, spread_out=blocks, mode="resident", device=HOST)

    def thinned_to(self, n_scores: int) -> "Source":
        """A source of views of about so many logits on each rank."""
        blocks = self.thinned(max(1, n_scores // self.layout.n_classes))
        return self._recounted(kept=blocks, read_rest=None, spread_out=blocks, mode="resident")

    def _recounted(self, **changes: Any) -> "Source":
        source, counter = replace(self, _whole=self._whole or self, **changes), LabelCounter()
        source.inspect(counter.add)
        source.counts = counter.finish(self.ranks, self.layout.n_classes, self.counts.weighting)
        return source

    def widest_spread(self) -> float:
        """The most by which two unmasked logits of a softmax row differ, or by which a sigmoid's differs from 0.

        A GPU's blocks are assumed to have masks and weights. Those found here to have none are made cheaper to read.
        """
        surveys = Accumulator(_survey, keeps_rows=True)
        self.inspect(surveys.add)
        found = [] if (rows := surveys.result()) is None else rows.tolist()
        for index, (block, (_, masked, weighted)) in enumerate(zip(self.kept, found, strict=False)):
            self.kept[index] = replace(block, masked=bool(masked), weights=block.weights if weighted else None)
        return max(self.ranks.gather(max((spread for spread, _, _ in found), default=0.0)))

    def sample(self, only_if_enough: bool = False) -> "Source | None":
        """Evenly spaced views of the kept rows, to start a fit from; None where it would not pay."""
        rows = self.n_scores // self.layout.n_classes
        least = _LEAST_STRIDE * _ENOUGH_ROWS if only_if_enough else _USUAL_STRIDE * _LEAST_SAMPLE_ROWS
        if self.n_scores < _WORTH_SAMPLING or rows < least:
            return None
        # Odd, so that it does not fall in step with batches or the rows of an image.
        stride = max(_LEAST_STRIDE, min(_USUAL_STRIDE, rows // _ENOUGH_ROWS), rows // _MOST_SAMPLE_ROWS) | 1
        kept = [block[::stride] for block in self.kept]
        entries = sum(block.scores.numel() if block.sigmoid else len(block) for block in kept)
        count = sum(self.ranks.gather(entries))
        if count < _LEAST_SAMPLE_ROWS:
            return None
        share = min(1.0, count / self.counts.n_samples)
        counts = replace(
            self.counts,
            n_samples=count,
            weight=self.counts.weight * share,
            squared_weight=self.counts.squared_weight * share,
        )
        return replace(self, counts=counts, kept=kept, read_rest=None, _whole=self)


def _survey(block: Block) -> Tensor:
    """(1, 3) the widest spread of a row, whether any logit is masked, and whether any weight is not 1."""
    spreads, masks = [], []
    for tile in block.tiles():
        if tile.sigmoid:
            masks.append((masked := is_masked(tile.scores)).any())
            spreads.append(tile.scores.abs().masked_fill_(masked | (tile.all_weights() == 0), 0).max().float())
            continue
        top, low = tile.scores.amax(1).float(), tile.scores.amin(1)
        masks.append(is_masked(low).any())
        if tile.masked:
            low = tile.scores.masked_fill(is_masked(tile.scores), math.inf).amin(1)
        spreads.append((top - low.float()).masked_fill(tile.all_weights() == 0, 0).max())
    return torch.stack([torch.stack(spreads).max(), torch.stack(masks).any(), (block.all_weights() != 1).any()])[None]
