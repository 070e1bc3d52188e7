"""Keeps as many blocks as the memory budget allows, and makes a Source of them."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from torchcal._core.block import BatchBuffer, Block, every_nth_row, join
from torchcal._core.memory import default_budget, format_bytes
from torchcal._core.precision import work_dtype
from torchcal._core.ranks import Ranks
from torchcal._core.zero_floor import Floor, floor_from, least_probabilities
from torchcal._data.accumulator import Accumulator
from torchcal._data.evidence import Evidence
from torchcal._data.feed import Feed
from torchcal._data.label_counts import LabelCounter
from torchcal._data.layout import Layout
from torchcal._data.progress import Progress
from torchcal._data.reader import Batch, Reader
from torchcal._data.source import Source

_ALWAYS_FREE = 2**22
"""Asking how much is free takes as long as a small fit."""
_FILE_CACHE = 2**27
_HOST_BLOCK = 2**18
_DEVICE_BLOCK = 2**25
_LEAST_SAMPLE, _MOST_SAMPLE, _MOST_SAMPLE_ROWS = 2**18, 2**21, 2**15


class NoRowsError(ValueError):
    """Nothing is left to fit or to measure."""

    def __init__(self, *_: object) -> None:
        super().__init__("There are no rows that count: the data is empty, or every row is ignored or weighs 0.")


class _Summary(NamedTuple):
    layout: Layout | None
    overflowed: bool
    spilled: bool
    ragged: bool
    least: torch.Tensor | None


class RowSample:
    """Copies of evenly spaced rows of a stream of any length."""

    def __init__(self, most_scores: int) -> None:
        self._most_scores, self._stride, self._n_seen, self._n_held = most_scores, 1, 0, 0
        self._pieces: list[Block] = []

    def add(self, block: Block) -> None:
        most = max(1, min(_MOST_SAMPLE_ROWS, self._most_scores // block.width))
        while self._n_held + len(block) // self._stride > most:
            # Odd, so that it does not fall in step with batches or the rows of an image.
            self._stride *= 3
            self._pieces = [join([piece]) for piece in every_nth_row(self.blocks(), 3)]
            self._n_held = sum(map(len, self._pieces))
        for piece in every_nth_row([block], self._stride, self._n_seen):
            self._pieces.append(join([piece]))
            self._n_held += len(piece)
        self._n_seen += len(block)

    def blocks(self) -> list[Block]:
        return [join(list(pieces)) for _, pieces in itertools.groupby(self._pieces, _form)]


class Collector:
    """Takes the blocks of each batch in turn.

    Past the budget, every block goes to `spill` if there is one. Otherwise later blocks are only counted.
    With `samples` a few evenly spaced rows stay either way, for the checks of a fit.
    """

    def __init__(
        self, max_memory: int | None, spill: Accumulator | None = None, as_logits: bool = False, samples: bool = False
    ) -> None:
        self.budget = max_memory
        self.batches_kept = 0
        self.overflowed = False
        self._spill, self._as_logits, self._samples = spill, as_logits, samples
        self.held = 0
        self._kept: list[Block] = []
        self._small: BatchBuffer[Block] | None = None
        self._counter = LabelCounter()
        self._sample: RowSample | None = None
        self.device: torch.device | None = None
        self._short_of_room = self._counts_late = False
        self._n_counted = 0
        self._least: torch.Tensor | None = None
        self._floor = Floor()

    def add(self, batch: Batch, blocks: list[Block]) -> None:
        for block in blocks if self._as_logits and not (self.overflowed and self._spill is not None) else ():
            if block.probs:
                self._least = least_probabilities(block, self._least)
        if blocks:
            # Kept rows are counted once they have been joined, unless that loses their stated probabilities.
            self.device, self._counts_late = blocks[0].scores.device, not blocks[0].probs
        is_kept = not self.overflowed and self._keep(batch, blocks)
        for block in () if is_kept and self._counts_late else blocks:
            self._counter.add(block)
        if is_kept:
            self.batches_kept += 1
            return
        if not self.overflowed and self.budget and self._samples:
            self._count_kept()
            self._sample = RowSample(min(max(self.budget // 16, _LEAST_SAMPLE), _MOST_SAMPLE))
        if self._spill is not None and self._as_logits:
            # Rows that come once must do with the floor that the first ones show.
            if not self.overflowed and self._least is not None:
                self._floor = floor_from([self._least])
                self._raise_kept(self._floor)
            blocks = [self._floor.block_of_logits(block) if block.probs else block for block in blocks]
        if self._sample is not None:
            for block in blocks if self.overflowed else [*self._kept, *blocks]:
                self._sample.add(block.as_logits() if self._as_logits else block)
        self.overflowed = True
        if self._spill is not None:
            for block in [*self.release(), *blocks]:
                self._spill.add(block)

    def release(self) -> list[Block]:
        """Hand over the kept blocks."""
        self._count_kept()
        kept, self._kept, self._n_counted = self._kept, [], 0
        return kept

    def wait(self, reader: Reader) -> None:
        """Bring the reader's findings and the counts from the GPU in one copy."""
        self._count_kept()
        if (sums := reader.wait(self._counter.result())) is not None:
            self._counter.bring(sums)

    def finish(self, layout: Layout | None, ranks: Ranks, evidence: Evidence, error: Exception | None = None) -> Source:
        """Agree with the other ranks on what was read. If one of them spilled, all do."""
        ranks.raise_together(error)
        self._count_kept()
        spilled = self.overflowed and self._spill is not None
        least = None if self._least is None else self._least.cpu()
        summaries = ranks.gather(_Summary(layout, self.overflowed, spilled, len(self._counter.widths) > 1, least))
        layouts = [summary.layout for summary in summaries if summary.layout is not None]
        if not layouts:
            raise NoRowsError
        ragged = any(summary.ragged for summary in summaries)
        if len({(found.task, ragged or found.n_classes) for found in layouts}) > 1:
            raise ValueError(f"All ranks must have the same task and classes, but have {layouts}.")
        widest = max(layouts, key=lambda found: found.n_classes)
        counts = self._counter.finish(ranks, widest.n_classes, evidence.weighting)
        if counts.n_samples == 0:
            raise NoRowsError
        mode = "streamed" if any(summary.overflowed for summary in summaries) else "resident"
        if any(summary.spilled for summary in summaries):
            mode = "one_pass"
        floor = Floor()
        if found := [summary.least for summary in summaries if summary.least is not None]:
            self._raise_kept(floor := floor_from(found))
        kept = self.release()
        spread_out = kept if self._sample is None else self._sample.blocks()
        spread_out = list(map(floor.raised, spread_out)) if any(floor) and self._sample is not None else spread_out
        return Source(
            widest, counts, self.device, kept, spread_out, evidence, mode=mode, ranks=ranks, ragged=ragged, floor=floor
        )

    def _raise_kept(self, floor: Floor) -> None:
        self._count_kept()
        for index, block in enumerate(self._kept if any(floor) else ()):
            self._kept[index] = floor.raised(block)

    def _keep(self, batch: Batch, blocks: list[Block]) -> bool:
        if not blocks:
            return True
        device = blocks[0].scores.device
        large = _HOST_BLOCK if device.type == "cpu" else _DEVICE_BLOCK
        large = large if self.budget is None else min(large, self.budget // 32)
        # Small blocks are joined, since each block costs some dispatches on every pass.
        self._small = self._small or BatchBuffer(join, large)
        if self._as_logits:
            blocks = [block.as_logits() for block in blocks]
        lent = batch.outputs.untyped_storage().data_ptr() if batch.memory == "lent" else None

        def size(block: Block) -> int:
            is_view = block.scores.numel() >= large and block.scores.untyped_storage().data_ptr() == lent
            per_row = work_dtype(block.scores.dtype).itemsize * (not block.soft)  # For what a pass finds of each.
            return block.nbytes - is_view * block.scores.nbytes + per_row * len(block)

        needed = self.held + sum(map(size, blocks))
        if self.budget is None and needed > _ALWAYS_FREE:
            self.budget = default_budget(device)
            if batch.from_file and device.type == "cpu" and self._spill is None:
                self.budget = min(self.budget, _FILE_CACHE)  # The system caches files already.
        budget = _ALWAYS_FREE if self.budget is None else self.budget
        owned = [batch.memory != "volatile"] * len(blocks)
        if batch.memory != "lent" and not batch.from_file and budget:
            # Leaving ignored rows out makes a GPU wait, so there it starts only when room runs short.
            if device.type == "cuda" and needed > budget:
                self._drop_ignored_rows()
            if (device.type != "cuda" or self._short_of_room) and any(block.weights is not None for block in blocks):
                counted = [block.without_ignored_rows() for block in blocks]
                owned = [ours or len(new) < len(old) for ours, new, old in zip(owned, counted, blocks, strict=True)]
                blocks, needed = counted, self.held + sum(map(size, counted))
        self.held = needed
        if self.held > budget:
            return False
        for block, ours in zip(blocks, owned, strict=True):
            if len(block):
                self._kept += self._small.push(block if ours else join([block]), _form(block), block.scores.numel())
        return True

    def _count_kept(self) -> None:
        self._kept += [] if self._small is None else self._small.drain()
        for block in self._kept[self._n_counted :] if self._counts_late else ():
            self._counter.add(block)
        self._n_counted = len(self._kept)

    def _drop_ignored_rows(self) -> None:
        if not self._short_of_room:
            self._short_of_room, self._kept = True, self.release()
            for index, block in enumerate(self._kept):
                self._kept[index] = block.without_ignored_rows()
            self._kept = list(filter(len, self._kept))
            self.held, self._n_counted = sum(block.nbytes for block in self._kept), len(self._kept)


def _form(block: Block) -> tuple[object, ...]:
    return block.scores.dtype, block.scores.device, block.soft, block.width, block.probs


def collect(
    feed: Feed,
    ranks: Ranks,
    progress: Progress,
    *,
    as_logits: bool = False,
    spill: Accumulator | None = None,
    admit: Callable[[Layout], None] = lambda layout: None,
) -> Source:
    """Read and check all of a feed. `admit` may refuse its layout, and sees it after the first batch."""

    feed.evidence = evidence = feed.evidence or Evidence()
    evidence.share(ranks)
    collector = Collector(feed.max_memory, None if feed.can_restart else spill, as_logits, samples=True)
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
        collector.wait(feed.reader)
        feed.finish()
    except Exception as caught:
        error = caught
    source = collector.finish(feed.reader.layout, ranks, evidence, error)
    source.progress = progress

    if collector.overflowed and feed.can_restart:
        start = collector.batches_kept if feed.can_resume else 0
        source.kept = source.kept if feed.can_resume else []

        def read_rest() -> Iterator[Block]:
            return (source.floor.block_of_logits(b) if as_logits and b.probs else b for b in feed.blocks(start))

        source.read_rest = read_rest
    return source
