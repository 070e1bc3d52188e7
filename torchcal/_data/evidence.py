"""Which sample, group and segment each row belongs to, and so which rows are independent evidence.

Rows that share a group are dependent, so a variance must come from each group's total. Groups are dealt into a fixed
number of buckets (the method of random groups). A bucket's total is a sum over rows, so it streams and adds across
ranks like any other, and the buckets are as independent as the groups.
"""

import bisect
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from torchcal._core.block import Block
from torchcal._core.errors import check_choice
from torchcal._core.precision import HOST
from torchcal._core.ranks import Ranks
from torchcal._data.layout import Layout
from torchcal._data.reader import Batch

Weighting = Literal["frequency", "sampling"]

_LEAST_BUCKETS, _MOST_BUCKETS = 32, 1024
_BUCKET_CELLS = 2**22


class RowIndex:
    """A sample is one entry of axis 0: a row, or an image or a text with a row for each position."""

    def __init__(self) -> None:
        self.n_rows = self.n_samples = 0
        self.has_long_samples = False
        self._batch_starts: list[int] = []
        self._runs: list[tuple[int, int, int]] = []
        """Where samples of one length begin: the first row, the first sample, and the rows in each."""

    def numbered(self, batch: Batch, blocks: list[Block], position: int | None = None) -> list[Block]:
        """The blocks with their `rows`. A batch that is read again at the same `position` gets the same numbers."""
        is_new = position is None or position >= len(self._batch_starts)
        start = self.n_rows if position is None or is_new else self._batch_starts[position]
        if is_new:
            self._batch_starts.append(start)
            self.n_samples -= batch.continues
            for length in batch.lengths or ():
                self._extend(1, length)
            if batch.lengths is None and blocks:
                self._extend(len(batch.outputs), sum(map(len, blocks)) // len(batch.outputs))
        return [replace(block, rows=range(start, start := start + len(block))) for block in blocks]

    def samples_of(self, rows: Tensor) -> Tensor:
        """Of rising row numbers."""
        first, last = (bisect.bisect(self._runs, int(row), key=lambda run: run[0]) for row in (rows[0], rows[-1]))
        starts, samples, lengths = torch.tensor(self._runs[first - 1 : last], device=HOST).T.contiguous()
        run = 0 if first == last else torch.searchsorted(starts, rows, right=True) - 1
        return torch.add(samples[run], (rows - starts[run]) // lengths[run])

    def _extend(self, n_samples: int, length: int) -> None:
        row, sample, before = self._runs[-1] if self._runs else (0, 0, 0)
        if length and (length != before or self.n_rows - row != (self.n_samples - sample) * length):
            self._runs.append((self.n_rows, self.n_samples, length))
        self.n_rows, self.n_samples = self.n_rows + n_samples * length, self.n_samples + n_samples
        self.has_long_samples |= length > 1


class Ids:
    """A user's id for each sample, or for each row, as codes that index the sorted `names`."""

    def __init__(self, argument: str, values: Any) -> None:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
        if array.ndim == 0:
            raise TypeError(f"{argument} must be an array with an id for each sample, but is {values!r}.")
        names, codes = np.unique(array if array.dtype.kind in "biuf" else array.astype(str), return_inverse=True)
        self.names = [name if name == name else "nan" for name in names.tolist()]
        self.per_row = array.size > len(array)
        self._argument, self._shape, self._codes = argument, array.shape, torch.from_numpy(codes.ravel())

    def __len__(self) -> int:
        return len(self._codes)

    def share(self, ranks: Ranks) -> None:
        """Give an id the same code on every rank."""
        codes = {name: None for names in ranks.gather(self.names) for name in names}
        places = {name: place for place, name in enumerate(codes)}
        recoded = torch.tensor([places[name] for name in self.names], dtype=torch.int64, device=HOST)
        self.names, self._codes = list(codes), recoded[self._codes]

    def of(self, rows: Tensor, index: RowIndex) -> Tensor:
        places = rows if self.per_row else index.samples_of(rows)
        if places[-1] >= len(self):
            raise self._mismatch(f"at least {index.n_samples:,}")
        return self._codes[places]

    def check(self, index: RowIndex) -> None:
        """Once all rows have been read."""
        fits = len(self) == (index.n_rows if self.per_row else index.n_samples)
        if not fits or (len(self._shape) > 1 and self._shape[0] != index.n_samples):
            raise self._mismatch(f"{index.n_samples:,}")

    def _mismatch(self, count: str) -> ValueError:
        return ValueError(
            f"{self._argument} must have an id for each of the {count} samples, or for each of their pixels or "
            f"tokens, but has shape {self._shape}."
        )


class Evidence:
    """What the caller said of its weights, groups and segments. `groups=False` makes every row independent."""

    def __init__(self, weighting: Weighting | None = None, groups: Any = None, by: Any = None) -> None:
        check_choice("weighting", weighting, ("frequency", "sampling", None))
        self.weighting, self.rows = weighting, RowIndex()
        self.groups = None if groups is None or groups is False else Ids("groups", groups)
        self.segments = None if by is None else Ids("by", by)
        self._all_independent = groups is False
        self._given = [ids for ids in (self.groups, self.segments) if ids is not None]

    @property
    def is_grouped(self) -> bool:
        return self.groups is not None or (self.rows.has_long_samples and not self._all_independent)

    @property
    def n_groups(self) -> int:
        return self.rows.n_samples if self.groups is None else len(self.groups.names)

    def needs_buckets(self, layout: Layout) -> bool:
        """Also where only the labels of a row may depend on each other."""
        return self.is_grouped or (layout.sigmoid and layout.n_classes > 1 and not self._all_independent)

    def match(self, data: Any) -> None:
        """Ids are paired with samples by their order."""
        if not self._given:
            return
        if isinstance(data, DataLoader) and not _keeps_order(data):
            raise ValueError(
                "groups and by are matched to samples in order, but this loader has a sampler of its own, or "
                "shuffles. Use one with shuffle=False."
            )
        for ids in self._given if getattr(data, "shape", ()) else ():
            ids.per_row |= len(ids) > data.shape[0]

    def share(self, ranks: Ranks) -> None:
        if ranks.group is not None and len(set(ranks.gather(self.groups is None))) > 1:
            raise ValueError("groups must be given on all ranks or on none.")
        if ranks.group is not None and self.groups is not None:
            self.groups.share(ranks)

    def check(self) -> None:
        for ids in self._given:
            ids.check(self.rows)

    def groups_of(self, block: Block) -> Tensor:
        """(n,) on the host."""
        rows = block.row_numbers()
        return self.rows.samples_of(rows) if self.groups is None else self.groups.of(rows, self.rows)

    def segments_of(self, block: Block) -> Tensor | None:
        return None if self.segments is None else self.segments.of(block.row_numbers(), self.rows)


def n_buckets_for(n_cells: int) -> int:
    """As many as memory allows, when each holds this many sums."""
    return min(max(_BUCKET_CELLS // n_cells, _LEAST_BUCKETS), _MOST_BUCKETS)


def _keeps_order(loader: "DataLoader[Any]") -> bool:
    batches = loader.batch_sampler
    order = loader.sampler if batches is None else batches.sampler if type(batches) is BatchSampler else None
    return isinstance(loader.dataset, IterableDataset) or isinstance(order, SequentialSampler)
