"""Keeps checked blocks while they fit in memory, and makes `Rows` of them together with the other ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from torchcal._core.block import Block, join
from torchcal._core.buffer import BatchBuffer
from torchcal._core.errors import NoRowsError
from torchcal._core.linear_logits import CPU_PRODUCT, LinearRows
from torchcal._core.memory import ALWAYS_FREE, default_budget
from torchcal._core.precision import work_dtype
from torchcal._core.ranks import Ranks
from torchcal._core.sums import Sums, added, on_host
from torchcal._data.batch import block_size
from torchcal._data.label_counts import LabelCounts, Weighting, label_sums
from torchcal._data.outline import Outline, agreed_outline
from torchcal._data.reader import Checked, Reader
from torchcal._data.rows import Mode, Rows, Summary
from torchcal._data.sampling import Reservoir

_UPSAMPLED_MEMORY = 2**26
_LEAST_SAMPLE = 2**18
_MOST_SAMPLE = 2**21
"""Of rows that are not kept, 1 to 8 MB stay as a sample. These count its scores."""
_MOST_SAMPLE_ROWS = 2**15

HeadStart = Callable[[Sequence[Block], Reader], Summary | None]
"""Is shown the rows that came before the memory ran out, and gives a kernel to add up over those and all the rest."""


class Collector:
    """Keeps blocks while they fit in `max_memory`.

    Past that it keeps only their counts, a sample, and the sums of `summary`. A budget of 0 keeps no sample either.
    `as_logits` is that of `Reading`. With no `max_memory`, a `file_budget` bounds what a CPU keeps of files. If the
    work can do without the rows, it `may_drop_rows`, and then keeps few of those that were upsampled.
    """

    def __init__(
        self,
        reader: Reader,
        max_memory: int | None,
        summary: Summary | None = None,
        as_logits: bool = False,
        head_start: HeadStart | None = None,
        file_budget: int | None = None,
        may_drop_rows: bool = False,
    ) -> None:
        self.budget = max_memory
        """With no `max_memory`, it is None until the rows are large enough to ask how much is free."""
        self.summary = summary
        self.overflowed = False
        self.n_bytes = 0
        self.device: torch.device | None = None
        self._reader = reader
        self._as_logits = as_logits
        self._head_start = head_start
        self._file_budget = file_budget
        self._may_drop_rows = may_drop_rows
        self._kernel = summary
        """What is added up of the rows that are not kept."""
        self._kept: list[Block] = []
        self._small: BatchBuffer[Block] | None = None
        """Kept blocks that wait to be joined. They come after those of `_kept`."""
        self._reservoir: Reservoir | None = None
        self._drops_ignored_rows = False
        self._counts: Sums = {}
        self._summed: Sums = {}
        self._head: object = None
        """Identifies the linear layer of the last block of hidden states."""

    def add(self, checked: Checked) -> None:
        block = checked.block
        self.device = block.scores.device
        if isinstance(block.scores, LinearRows):
            self._count_head(block.scores)
        if checked.memory == "whole":  # It is a view, and no other batch comes.
            self._kept.append(block)
        elif self.overflowed:
            self._pass_on([block])
        elif not self._keep(checked):
            self._overflow(block)

    def close(self) -> None:
        """Count the kept rows, and bring the counts and the reader's findings from the GPU in one copy."""
        self._kept = self._release()
        self._count(self._kept)
        self._counts = self._reader.wait({"counts": self._counts})["counts"]

    def rows(self, ranks: Ranks, weighting: Weighting | None = None) -> Rows:
        """After `close`, agree with the other ranks on what was read. If one of them kept only sums, all do."""
        outlines = ranks.gather(self._outline())
        agreed = agreed_outline(outlines)
        counts = self._counts_of_all(ranks, weighting)

        rows = Rows(
            spec=agreed.adopted_by(self._reader),
            grouping=self._reader.grouping,
            dtype=self._reader.dtype,
            signs=agreed.signs,
            held=self._held_blocks(counts),
            mode=agreed.mode,
            device=self.device,
            ranks=ranks,
            weighting=counts.weighting,
            held_share=1 / agreed.stride,
            changes=self._group_renumbering(outlines[: ranks.rank]),
            is_linear=agreed.is_linear,
        )
        rows.counts = counts  # They are known, so no pass need find them.

        # Logits that fit in one product are computed once, and not on every pass.
        if rows.is_linear and rows.mode == "resident" and rows.n_scores <= CPU_PRODUCT:
            rows.compute()
        if rows.mode == "one_pass":
            self._summarise(self._kept)  # This rank may have had room, where another had none.
            rows.summary = ranks.add(self._summed)
        else:
            rows.head_start = on_host(self._summed)
        self._kept = []
        return rows

    def _counts_of_all(self, ranks: Ranks, weighting: Weighting | None) -> LabelCounts:
        sums = ranks.add(self._counts)
        if not sums:
            raise NoRowsError
        counts = LabelCounts.from_sums(sums, weighting)
        if counts.n_samples == 0:
            raise NoRowsError
        return counts

    def _held_blocks(self, counts: LabelCounts) -> list[Block]:
        held = self._kept if self._reservoir is None else self._reservoir.blocks()
        if counts.weighting is None and counts.n_ignored == 0:
            # A GPU could not know that no row is ignored, and gave each a weight. Kernels are faster without.
            return [_without_weights(block) for block in held]
        return held

    def _group_renumbering(self, lower_ranks: list[Outline]) -> tuple[Callable[[Block], Block], ...]:
        """Where each sample is a group, every rank numbered its own from 0. Ours must follow the lower ranks'."""
        grouping = self._reader.grouping
        n_before = sum(outline.n_samples for outline in lower_ranks)
        if n_before and grouping.is_grouped and grouping.groups is None and grouping.n_turns == 1:
            return (partial(_numbered_after, n_before),)
        return ()

    def _outline(self) -> Outline:
        mode: Mode = "resident"
        if self.overflowed:
            mode = "streamed" if self.summary is None else "one_pass"
        return Outline.of_sums(self._reader)._replace(
            mode=mode,
            stride=1 if self._reservoir is None else self._reservoir.stride,
            is_linear=self._head is not None,
            is_ragged=len({key.width for key in self._counts}) > 1,
        )

    def _count_head(self, scores: LinearRows) -> None:
        head = scores.head()
        if self._head not in (None, head):  # Keeping the rows keeps one more head alive.
            self.n_bytes += scores.logits.weight.nbytes
        self._head = head

    def _overflow(self, block: Block) -> None:
        """There is no room for this block, so let go of all that was kept."""
        self.overflowed = True
        if self.budget:
            most_scores = _MOST_SAMPLE
            if self.budget != self._file_budget:  # That one is small by choice, and not for a lack of memory.
                most_scores = min(max(self.budget // 16, _LEAST_SAMPLE), _MOST_SAMPLE)
            most_rows = min(_MOST_SAMPLE_ROWS, most_scores // block.width)
            self._reservoir = Reservoir(max(1, most_rows))
        first = [*self._release(), block]
        if self._head_start is not None:
            self._kernel = self._head_start(first, self._reader)
        self._pass_on(first)

    def _pass_on(self, blocks: list[Block]) -> None:
        """Take what is needed of blocks that are not kept."""
        self._count(blocks)
        if self._reservoir is not None:
            for block in blocks:
                self._reservoir.add(block)
        self._summarise(blocks)

    def _count(self, blocks: list[Block]) -> None:
        for block in blocks:
            self._counts = added(self._counts, label_sums(block))

    def _summarise(self, blocks: list[Block]) -> None:
        if self._kernel is None:
            return
        for block in blocks:
            for part in block.computed():
                self._summed = added(self._summed, self._kernel(part, self._reader))

    def _keep(self, checked: Checked) -> bool:
        """Keep a block if there is room, and say whether there was."""
        if self.budget == 0:
            return False
        if checked.memory != "borrowed" and not checked.from_file:
            checked = self._thinned(checked)
        has_room = self._has_room(checked)
        self.n_bytes += self._size(checked)
        if not has_room:
            return False
        block = checked.block
        if block.is_linear or checked.memory == "volatile":
            block = join([block])  # A copy that we own.
        if len(block):
            self._hold(block)
        return True

    def _thinned(self, checked: Checked) -> Checked:
        """Without its ignored rows. Finding them makes a GPU wait, so there it starts only when room runs short."""
        if not self._drops_ignored_rows:
            if checked.block.scores.is_cuda and self._has_room(checked):
                return checked
            self._drop_ignored_rows()
        block = checked.block.without_ignored_rows()
        was_copied = len(block) != len(checked.block)
        return Checked(block, "ours" if was_copied else checked.memory)

    def _has_room(self, checked: Checked) -> bool:
        needed = self.n_bytes + self._size(checked)
        if self.budget is None and needed > ALWAYS_FREE:
            device = checked.block.scores.device
            self.budget = default_budget(device)
            if checked.from_file and device.type == "cpu" and self.summary is None and self._file_budget is not None:
                self.budget = min(self.budget, self._file_budget)
            if self._reader.upsamples and self._may_drop_rows:
                self.budget = min(self.budget, _UPSAMPLED_MEMORY)
        return self.budget is None or needed <= self.budget

    def _size(self, checked: Checked) -> int:
        """The bytes that keeping a block takes. A view of the caller's own tensor takes none."""
        block = checked.block
        itemsize = work_dtype(block.scores.dtype).itemsize
        size = block.nbytes
        if not block.soft:  # A pass finds a value for each row.
            size += itemsize * len(block)
        if block.probs and self._as_logits:  # Logits in the working dtype will take the place of the scores.
            return size - block.scores.nbytes + block.scores.numel() * itemsize
        if checked.memory == "borrowed" and not block.is_linear:
            return size - block.scores.nbytes
        return size

    def _hold(self, block: Block) -> None:
        """Hidden states are joined, since each product reads the whole head. So is the little that ignoring leaves."""
        limit = block_size(block.scores.device, self.budget)
        if not block.is_linear and (block.weights is None or 16 * block.scores.numel() > limit):
            self._kept = self._release()
            self._kept.append(block)
            return
        self._small = self._small or BatchBuffer(join, limit)
        size = block.scores.nbytes // 64 if block.is_linear else block.scores.numel()
        self._kept += self._small.push(block, block.form(), size)

    def _release(self) -> list[Block]:
        """Hand over all kept blocks, in order, with those that waited to be joined."""
        kept = self._kept
        self._kept = []
        if self._small is not None:
            kept += self._small.drain()
        return kept

    def _drop_ignored_rows(self) -> None:
        self._drops_ignored_rows = True
        self._kept = self._release()
        for index, block in enumerate(self._kept):  # One at a time, which frees each as it goes.
            self._kept[index] = block.without_ignored_rows()
        self._kept = list(filter(len, self._kept))
        self.n_bytes = sum(block.nbytes for block in self._kept)


def _without_weights(block: Block) -> Block:
    return block if block.weights is None else replace(block, weights=None, padded=False)


def _numbered_after(n_samples: int, block: Block) -> Block:
    groups = replace(block.columns["group"], offset=n_samples)
    return replace(block, columns={**block.columns, "group": groups})
