"""The only place that talks to other processes. Without a group, nothing here is a collective."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchcal._core.precision import HOST

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    group: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def add(self, sums: Tensor) -> Tensor:
        """The total over ranks, on the host."""
        if self.group is not None:
            if "cpu:" in dist.get_backend_config(self.group):
                sums = sums.to(HOST)
            elif not sums.is_cuda:
                sums = sums.cuda()
            dist.all_reduce(sums, group=self.group)
        return sums.to(HOST)

    def gather(self, value: T) -> list[T]:
        """Each rank's small, picklable value."""
        if self.group is None:
            return [value]
        values = [value] * dist.get_world_size(self.group)
        with torch.inference_mode(False):
            dist.all_gather_object(values, value, group=self.group)
        return values

    def from_first(self, value: T) -> T:
        values = [value]
        if self.group is not None:
            with torch.inference_mode(False):
                dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def raise_together(self, error: Exception | None) -> None:
        """If any rank has an error, raise on all, so that none is left waiting in a collective."""
        reports = self.gather(None if error is None else (_plain_type(error), str(error)))
        if error is not None:
            raise error
        for rank, report in enumerate(reports):
            if report is not None:
                raise report[0](f"Rank {rank} failed: {report[1]}")


def _plain_type(error: Exception) -> type[Exception]:
    """A type that every rank can unpickle and build from a message."""
    return next((kind for kind in (ValueError, TypeError, OSError) if isinstance(error, kind)), RuntimeError)
