"""Keeps as many blocks as the memory budget allows, and makes a Source of them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block, join
from torchcal._core.memory import default_budget, format_bytes
from torchcal._core.precision import added
from torchcal._core.ranks import Ranks
from torchcal._data.census import Census, census_sums
from torchcal._data.feed import Feed
from torchcal._data.layout import Layout
from torchcal._data.progress import Progress
from torchcal._data.reader import Batch
from torchcal._data.source import Source, add_over_ranks

Spill = Callable[[Block], None]

_FILE_CACHE = 2**27
_HOST_BLOCK = 2**21
_DEVICE_BLOCK = 2**25


class NoRowsError(ValueError):
    """Nothing is left to fit or to measure."""

    def __init__(self, *_: object) -> None:
        super().__init__("There are no rows that count: the data is empty, or every row is ignored or weighs 0.")


class _Summary(NamedTuple):
    layout: Layout | None
    spread: float
    overflowed: bool
    spilled: bool


class Collector:
    """Takes the blocks of each batch in turn.

    Past the budget, every block goes to `spill` if there is one. Otherwise later blocks are only counted.
    """

    def __init__(self, max_memory: int | None, spill: Spill | None = None, as_logits: bool = False) -> None:
        self.budget = max_memory
        self.batches_kept = 0
        self.overflowed = False
        self._spill, self._as_logits = spill, as_logits
        self._held = 0
        self._kept: list[Block] = []
        self._small: list[Block] = []
        self._census: Tensor | None = None
        self._spread = 0.0
        self._device: torch.device | None = None

    def add(self, batch: Batch, blocks: list[Block]) -> None:
        for block in blocks:
            self._census = added(self._census, census_sums(block))
            self._spread, self._device = max(self._spread, block.spread), block.scores.device
        if not self.overflowed and self._keep(batch, blocks):
            self.batches_kept += 1
            return
        self.overflowed = True
        if self._spill is not None:
            for block in [*self.release(), *blocks]:
                self._spill(block)

    def release(self) -> list[Block]:
        """Hand over the kept blocks."""
        self._join_small()
        kept, self._kept = self._kept, []
        return kept

    def finish(self, layout: Layout | None, ranks: Ranks, error: Exception | None = None) -> Source:
        """Agree with the other ranks on what was read. If one of them spilled, all do."""
        ranks.raise_together(error)
        spilled = self.overflowed and self._spill is not None
        summaries = ranks.gather(_Summary(layout, self._spread, self.overflowed, spilled))
        layouts = [summary.layout for summary in summaries if summary.layout is not None]
        if not layouts:
            raise NoRowsError
        if len({(found.task, found.n_classes) for found in layouts}) > 1:
            raise ValueError(f"All ranks must have the same task and classes, but have {layouts}.")
        census = Census.from_sums(add_over_ranks(ranks, self._census, Census.size(layouts[0].n_classes)))
        if census.n_samples == 0:
            raise NoRowsError
        mode = "streamed" if any(summary.overflowed for summary in summaries) else "resident"
        spread = max(summary.spread for summary in summaries)
        if any(summary.spilled for summary in summaries):
            mode = "one_pass"
        return Source(layouts[0], census, spread, self._device, self.release(), mode=mode, ranks=ranks)

    def _keep(self, batch: Batch, blocks: list[Block]) -> bool:
        if not blocks:
            return True
        device = blocks[0].scores.device
        if self.budget is None:
            self.budget = default_budget(device)
            if batch.from_file and device.type == "cpu" and self._spill is None:
                self.budget = min(self.budget, _FILE_CACHE)  # The system caches files already.
        if self._as_logits:
            blocks = [block.as_logits() for block in blocks]
        if batch.memory == "volatile":
            blocks = [block.without_ignored_rows() for block in blocks]
        large = min(_HOST_BLOCK if device.type == "cpu" else _DEVICE_BLOCK, self.budget // 32)
        lent = batch.outputs.untyped_storage().data_ptr() if batch.memory == "lent" else None
        for block in blocks:
            is_view = block.scores.numel() >= large and block.scores.untyped_storage().data_ptr() == lent
            self._held += block.nbytes - is_view * block.scores.numel() * block.scores.element_size()
        if self._held > self.budget:
            return False
        for block in filter(len, blocks):
            own = join([block]) if batch.memory == "volatile" else block
            # Small blocks are joined, since each block costs some dispatches on every pass.
            if self._small and (_form(own) != _form(self._small[0]) or own.scores.numel() >= large):
                self._join_small()
            self._small.append(own)
            if sum(map(len, self._small)) * own.width >= large:
                self._join_small()
        return True

    def _join_small(self) -> None:
        if self._small:
            self._kept.append(join(self._small) if self._small[1:] else self._small[0])
            self._small = []


def _form(block: Block) -> tuple[object, ...]:
    return block.scores.dtype, block.scores.device, block.soft


def collect(
    feed: Feed,
    ranks: Ranks,
    progress: Progress,
    *,
    as_logits: bool = False,
    spill: Spill | None = None,
    admit: Callable[[Layout], None] = lambda layout: None,
) -> Source:
    """Read and check all of a feed. `admit` may refuse its layout, and sees it after the first batch."""

    collector = Collector(feed.max_memory, None if feed.can_restart else spill, as_logits)
    error, admitted = None, False
    try:
        for batch, blocks in feed.read():
            if not admitted and feed.reader.layout is not None:
                admit(feed.reader.layout)
                admitted = True
            collector.add(batch, blocks)
            progress.advance(sum(map(len, blocks)), "reading")
            if collector.overflowed and not feed.can_restart and spill is None:
                raise ValueError(
                    f"The outputs exceed max_memory ({format_bytes(collector.budget or 0)}), and this data can be "
                    "read only once. Store them with torchcal.write_shards and pass the folder, or raise "
                    "max_memory. Only TemperatureScaler fits in one pass."
                )
    except Exception as caught:
        error = caught
    source = replace(collector.finish(feed.reader.layout, ranks, error), progress=progress)

    if collector.overflowed and feed.can_restart:
        start = collector.batches_kept if feed.can_resume else 0
        source.kept = source.kept if feed.can_resume else []

        def read_rest() -> Iterator[Block]:
            return (block.as_logits() if as_logits else block for block in feed.blocks(start))

        source.read_rest = read_rest
    return source
