"""`Rows`: all blocks of all ranks, whether they are held, read again on each pass, or were seen only once."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from torchcal._core.block import Block, join
from torchcal._core.buffer import BatchBuffer
from torchcal._core.issues import Issue, rows_named
from torchcal._core.linear_logits import CPU_PRODUCT
from torchcal._core.precision import HOST, upcast
from torchcal._core.ranks import Ranks
from torchcal._core.sums import S, Sums, added, on_host
from torchcal._data.grouping import Grouping
from torchcal._data.label_counts import LabelCounts, Weighting, label_sums
from torchcal._data.progress import Progress
from torchcal._data.sampling import spaced_rows
from torchcal._data.signs import ProbabilitySigns
from torchcal._data.spec import Layout, Spec

Mode = Literal["resident", "streamed", "one_pass"]

_TINY_BLOCKS = 2**16
"""On fewer scores, a kernel's calls cost more than a copy."""


class Known(Protocol):
    """What is known of some rows: by `Rows`, or so far by the reader of a stream."""

    @property
    def layout(self) -> Layout: ...

    @property
    def grouping(self) -> Grouping: ...


Summary = Callable[[Block, Known], Sums]
"""A kernel for rows that are seen once."""


@dataclass(eq=False)
class Rows:
    """Checked rows to sum over. `read_rows` makes them. With ranks, every method that reads is a collective."""

    spec: Spec
    """With the layout that all rows showed."""
    grouping: Grouping
    dtype: torch.dtype | None
    """Of the outputs as they came; None if this rank has none."""
    signs: ProbabilitySigns
    held: list[Block]
    """This rank's rows if they are resident, and otherwise an evenly spaced sample of them."""
    mode: Mode = "resident"
    reread: Callable[[], Iterator[Block]] | None = None
    """Gives all of this rank's rows again, if `held` are not all."""
    recheck: Callable[[], None] | None = None
    """Set if logits were left unchecked: see `Block.checked`. It reads them all again, and raises at a bad row."""
    summary: Sums = field(default_factory=dict)
    """In one pass: the sums over all ranks of the kernel that `read_rows` was given."""
    head_start: Sums = field(default_factory=dict)
    """If streamed: the sums of the kernel that `read_rows` was given for that, over the rows with no `changes`."""
    device: torch.device | None = None
    """Where this rank's rows are worked on; None if it has none."""
    ranks: Ranks = field(default_factory=Ranks)
    progress: Progress = field(default_factory=Progress)
    weighting: Weighting | None = None
    """How the weights are to be read, if that is known before they are counted."""
    share: float = 1.0
    """How much of the input these rows are."""
    held_share: float = 1.0
    """How much of the input `held` is."""
    changes: tuple[Callable[[Block], Block], ...] = ()
    """They are applied to each block, in order, on every pass."""
    is_linear: bool = False
    """Some rank computes its logits anew on each pass, which costs far more than any kernel."""

    @property
    def layout(self) -> Layout:
        assert self.spec.layout is not None
        return self.spec.layout

    @cached_property
    def counts(self) -> LabelCounts:
        """Of all ranks together. Those of the input are found as it is read, and those of other rows on demand."""
        return LabelCounts.from_sums(self.sum(label_sums, is_pass=False), self.weighting)

    @property
    def n_scores(self) -> int:
        return self.counts.n_samples * (1 if self.layout.sigmoid else self.layout.n_classes)

    @property
    def solver_device(self) -> torch.device:
        """Where large vectors of parameters are best kept. Ranks use the host, so that all take the same steps."""
        if self.device is not None and self.device.type == "cuda" and self.ranks.group is None:
            return self.device
        return HOST

    def input_issues(self) -> list[Issue]:
        """Say if the "logits" of a fit look like probabilities, or if the labels do."""
        return self.signs.issues(self.spec, fitting=True)

    def blocks(self, is_pass: bool = True) -> Iterator[Block]:
        """This rank's rows. Only a read that `is_pass` counts towards `FitResult.passes`."""
        if is_pass:
            self.progress.passes += self.share
        blocks: Iterable[Block] = self.held if self.reread is None else self.reread()
        if self.is_linear:
            blocks = itertools.chain.from_iterable(map(Block.computed, blocks))
        for block in blocks:
            for change in self.changes:
                block = change(block)
            yield block
            if self.progress.is_shown:
                self.progress.advance(len(block))

    def sum(
        self,
        kernel: Callable[[Block], S],
        *,
        tiled: bool = False,
        device: torch.device = HOST,
        is_pass: bool = True,
        rest: Callable[[], S] | None = None,
    ) -> S:
        """Add up a kernel over all blocks and ranks. An error on one rank is raised on all.

        Args:
            tiled: Give the kernel tiles, as it holds several copies of every score and makes many calls.
            device: Where the result is wanted. Only a tensor of one process can stay on its device.
            rest: Gives what the kernel has held back, after this rank's last block.
        """
        blocks: Iterable[Block] = self.blocks(is_pass)
        if tiled:
            blocks = _as_tiles(blocks, 0 if self.is_linear else _TINY_BLOCKS)  # A computed block cannot wait.
        total: Any = None
        try:
            for block in blocks:
                total = added(total, kernel(block))
            if rest is not None:
                total = added(total, rest())
        except Exception as error:
            self.ranks.raise_together(error)
        if self.ranks.group is not None or self.device != device:
            total = self.ranks.add(total)
        result: S = total
        return result

    def gather(self, kernel: Callable[[Block], Tensor]) -> Tensor:
        """Join a kernel's results on all blocks and ranks along axis 0, on the host."""
        if self.ranks.group is None:
            return torch.cat(self.sum(lambda block: [kernel(block)], is_pass=False))
        with self.ranks.failing_together():
            own = on_host([kernel(block) for block in self.blocks(is_pass=False)])
        return torch.cat(self.ranks.add([torch.cat(own)] if own else []))  # A tensor's pickle takes 600 bytes.

    def sample(self, n_rows: int) -> "Rows":
        """Evenly spaced rows, of which at least about so many count; or of all that are held."""
        n_held = self.n_scores // self.layout.n_classes * self.held_share / self.share
        stride = max(1, int(n_held / max(n_rows, 1)))
        if stride % 2 == 0:  # An odd one does not fall in step with batches or the rows of an image.
            stride += 1
        counted_share = self.counts.n_samples / max(self.counts.n_samples + self.counts.n_ignored, 1)
        held = spaced_rows(self.held, stride, counted_share)
        share = self.held_share / stride
        sample = replace(self, held=held, mode="resident", reread=None, share=share, held_share=share)
        if self.is_linear and n_held / stride * self.layout.n_classes <= CPU_PRODUCT:
            sample.compute()
        return sample

    def compute(self) -> None:
        """Hold the logits in place of the hidden states, for good."""
        # Each piece is copied, since the next may be computed into the same memory.
        self.held = [join([part]) for block in self.held for part in block.computed()]
        self.is_linear = False

    def as_block(self) -> Block:
        """One block of all ranks' rows that count."""
        blocks = [join([block]) if self.is_linear else block for block in self.blocks(is_pass=False)]
        if self.ranks.group is not None:
            ours = [join([block]).on_host() for block in blocks]
            blocks = list(itertools.chain.from_iterable(self.ranks.gather(ours)))
        if len({(block.scores.dtype, block.soft) for block in blocks}) > 1:  # They must be alike to be joined.
            blocks = [replace(block, scores=upcast(block.scores), labels=block.targets()) for block in blocks]
        whole = join(blocks) if len(blocks) > 1 else blocks[0]
        return whole.without_ignored_rows()

    def map(self, change: Callable[[Block], Block], *, same_counts: bool = False) -> "Rows":
        """The same rows, changed afresh on every pass, so that no copy is kept."""
        rows = replace(self, changes=(*self.changes, change))
        if same_counts:
            rows.counts = self.counts
        return rows

    def convert(self, change: Callable[[Block], Block]) -> None:
        """Change these rows for good. Each held block is replaced at once, which frees the old one."""
        if self.reread is not None or self.changes or self.is_linear:
            self.changes = (*self.changes, change)
            return
        for index, block in enumerate(self.held):
            self.held[index] = change(block)

    def normalise_weights(self) -> None:
        """Scale the weights to a mean of 1, for good, since fits work in float32 and have absolute tolerances."""
        factor = self.counts.n_samples / self.counts.weight
        self.convert(lambda block: replace(block, weights=block.all_weights() * factor))
        self.counts = self.counts.scaled(factor)

    def named(self, is_chosen: Callable[[Block], Tensor]) -> str | None:
        """Name the rows that have a flag set, for a message; None if there are none."""

        def chosen_numbers(block: Block) -> Tensor:
            has_flag = is_chosen(block).reshape(len(block), -1).any(1)
            return block.column("row")[has_flag.cpu()]

        numbers = self.gather(chosen_numbers)
        if len(numbers) == 0:
            return None
        text = rows_named(numbers.tolist())
        if self.ranks.group is not None:
            text += ", counted within each rank"
        return text


def _as_tiles(blocks: Iterable[Block], least: int) -> Iterator[Block]:
    """Large blocks are cut, and tiny ones joined, as the pieces of a sample are."""
    tiny = BatchBuffer(join, least)
    for block in blocks:
        for due in tiny.push(block, block.form(), block.scores.numel()):
            yield from due.small_tiles()
    for due in tiny.drain():
        yield from due.small_tiles()
