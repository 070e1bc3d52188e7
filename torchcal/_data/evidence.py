"""Which rows are independent evidence.

Rows that share a group are dependent, so a variance must come from each group's total. Groups are dealt into a fixed
number of buckets (the method of random groups). A bucket's total is a sum over rows, so it streams and adds across
ranks like any other, and the buckets are as independent as the groups.
"""

from typing import Any, Literal

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from torchcal._core.block import Block
from torchcal._core.errors import check_choice
from torchcal._core.ranks import Ranks
from torchcal._data.layout import Layout
from torchcal._data.rows import Ids, RowIndex

Weighting = Literal["frequency", "sampling"]

_LEAST_BUCKETS, _MOST_BUCKETS = 32, 1024
_BUCKET_CELLS = 2**22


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
        return self.is_grouped or (layout.independent and layout.n_classes > 1 and not self._all_independent)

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
