"""Gives each row its number, its group and its segment, and so says which rows are independent.

Rows that share a group are dependent, so a variance must come from each group's total. Groups are dealt into a fixed
number of buckets (the method of random groups). A bucket's total is a sum over rows, so it streams and adds across
ranks like any other, and the buckets are as independent as the groups.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from torchcal._core.block import Column
from torchcal._core.errors import RefusalError
from torchcal._core.precision import HOST
from torchcal._core.ranks import Ranks
from torchcal._data.id_arrays import id_array
from torchcal._data.segments import Segments
from torchcal._data.spec import Layout

_LEAST_BUCKETS, _MOST_BUCKETS = 32, 1024
_BUCKET_CELLS = 2**22
"""32 MB of float64 sums."""


def segment_column(index: int) -> str:
    """The name in `Block.columns` of one column of `by`."""
    return f"segment {index}"


def _factorised(array: Any) -> tuple[list[Any], Any]:
    """The sorted, distinct values, as numbers or else as text; and each value's index into them."""
    if array.dtype.kind not in "OT":
        distinct, codes = np.unique(array if array.dtype.kind in "biuf" else array.astype(str), return_inverse=True)
        return [name if name == name else "nan" for name in distinct.tolist()], codes.reshape(array.shape)
    texts = list(map(str, array.flat))
    places = {name: place for place, name in enumerate(sorted(set(texts)))}
    return list(places), np.fromiter(map(places.get, texts), np.int64).reshape(array.shape)


class Ids:
    """A user's id for each sample, or for each row, as codes that index the `names`."""

    def __init__(self, argument: str, names: list[Any], array: Any, data: Any) -> None:
        if isinstance(data, DataLoader) and not keeps_order(data):
            raise RefusalError(
                "shuffled_loader",
                "groups and by are matched to samples in order, but this loader has a sampler of its own, or "
                "shuffles. Use one with shuffle=False.",
            )
        self.names = names
        n_samples = data.shape[0] if getattr(data, "shape", ()) else len(array)
        self._per_row = array.size > min(n_samples, len(array))
        self._argument, self._shape, self._codes = argument, array.shape, torch.from_numpy(array.ravel())

    def share(self, ranks: Ranks) -> None:
        """Give an id the same code on every rank."""
        known = {name for names in ranks.gather(self.names) for name in names}
        codes = sorted(known, key=lambda name: (isinstance(name, str), name))
        places = {name: place for place, name in enumerate(codes)}
        recoded = torch.tensor([places[name] for name in self.names], dtype=torch.int64, device=HOST)
        self.names, self._codes = list(codes), recoded[self._codes]

    def column(self, rows: Column, samples: Column, n_samples: int) -> Column:
        """The codes of a batch's rows. `n_samples` counts those read so far."""
        places = rows if self._per_row else samples
        if int(places[-1:].values()) >= len(self._codes):
            raise self._mismatch(f"at least {n_samples:,}")
        return Column(places.places, places.run, self._codes)

    def check(self, n_rows: int, n_samples: int) -> None:
        """Raise unless all ids were used."""
        fits = len(self._codes) == (n_rows if self._per_row else n_samples)
        if not fits or (len(self._shape) > 1 and self._shape[0] != n_samples):
            raise self._mismatch(f"{n_samples:,}")

    def _mismatch(self, count: str) -> RefusalError:
        return RefusalError(
            "shape",
            f"{self._argument} must have an id for each of the {count} samples, or for each of their pixels or "
            f"tokens, but has shape {self._shape}.",
        )


class Grouping:
    """Numbers rows as they are read. A sample is one entry of axis 0: a row, or an image or a text of many rows.

    Each sample is a group unless `groups` has ids, or is False, which makes every row independent.
    """

    def __init__(
        self, groups: Any = None, by: Sequence[Segments] = (), data: Any = None, is_paired: bool = False
    ) -> None:
        self.groups, self.segments = None, by
        self.ids = {segment_column(k): Ids("by", column.names, column.codes, data) for k, column in enumerate(by)}
        """By the names of their columns in a block."""
        if groups is not None and groups is not False:
            self.groups = self.ids["group"] = Ids("groups", *_factorised(id_array(groups, "groups")), data)
        self._all_independent = groups is False
        self.is_grouped = self.groups is not None
        """Some rows may depend on each other."""
        self.n_rows = self.n_samples = 0
        self.n_elsewhere = 0
        """The samples of other ranks."""
        self.is_paired = is_paired
        """Its samples will be paired with those of another reading, by their numbers."""
        self.turn, self.n_turns = 0, 1
        """Where a sampler deals the samples out in turn, this rank's turn. They keep the numbers of the whole set."""

    @property
    def n_groups(self) -> int:
        return self.n_samples + self.n_elsewhere if self.groups is None else len(self.groups.names)

    def n_buckets(self, layout: Layout, n_cells: int) -> int:
        """As many as memory allows, when each holds `n_cells` sums; 0 if no two labels may depend on each other."""
        has_several_labels = layout.sigmoid and layout.n_classes > 1 and not self._all_independent
        if not (self.is_grouped or has_several_labels):
            return 0
        return min(max(_BUCKET_CELLS // n_cells, _LEAST_BUCKETS), _MOST_BUCKETS)

    def next_columns(self, n_rows: int, lengths: int | list[int], continues: bool) -> dict[str, Column]:
        """The columns of the next batch. `lengths` are the rows of each sample, of which the first may be continued."""
        first_sample = self.n_samples - continues
        rows = Column(range(self.n_rows, self.n_rows + n_rows))
        if isinstance(lengths, int):
            self.n_samples, longest = first_sample + n_rows // lengths, lengths
            samples = Column(range(first_sample * lengths, self.n_samples * lengths), lengths)
        else:
            self.n_samples, longest = first_sample + len(lengths), max(lengths)
            numbers = torch.arange(first_sample, self.n_samples, device=HOST)
            samples = Column(numbers.repeat_interleave(torch.tensor(lengths, device=HOST)))
        self.n_rows += n_rows
        self.is_grouped |= longest > 1 and not self._all_independent
        columns = {"row": rows, "group": samples}
        if self.n_turns > 1:
            columns["group"] = replace(samples, factor=self.n_turns, offset=self.turn)
        for name, ids in self.ids.items() if n_rows else ():
            columns[name] = ids.column(rows, samples, self.n_samples)
        return columns

    def share(self, ranks: Ranks) -> None:
        if len(set(ranks.gather(self.groups is None))) > 1:
            raise ValueError("groups must be given on all ranks or on none.")
        if self.groups is not None:
            self.groups.share(ranks)


def keeps_order(loader: "DataLoader[Any]") -> bool:
    order = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(order) is BatchSampler:
        order = order.sampler
    return isinstance(loader.dataset, IterableDataset) or isinstance(order, SequentialSampler)
