"""The only place that talks to other processes. Without a group, nothing here is a collective."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchcal._core.errors import OccupiedError, RefusalError
from torchcal._core.precision import HOST
from torchcal._core.sums import S, on_host

T = TypeVar("T")


class Failure(NamedTuple):
    """One rank's error, in a form that every other can unpickle."""

    kind: Callable[[str], Exception]
    text: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        # By its global rank, which is the one that logs and launchers show.
        return Failure(_maker_of(error), f"Rank {dist.get_rank()} failed: {str(error) or type(error).__name__}")

    def error(self) -> Exception:
        return self.kind(self.text)


@dataclass(frozen=True)
class Ranks:
    group: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    def store(self, prefix: str) -> Any:
        """A part of the group's store of keys, through which ranks can talk without waiting for each other."""
        whole = dist.distributed_c10d._get_process_group_store(self.group)  # It has no public name in torch 2.6.
        return dist.PrefixStore(prefix, whole)  # type: ignore[attr-defined]

    def add(self, sums: S | None) -> S:
        """The sums of all ranks, on the host. A rank may have none, or lack some. It may also `raise_together`."""
        own: dict[Any, Any] = sums if isinstance(sums, dict) else {} if sums is None else {None: sums}
        if self.group is None:
            total = on_host(own)
        else:
            outline = {key: _outline_of(part) for key, part in own.items()}
            total = {}
            for of_rank in self.gather(outline):
                for key, part in of_rank.items():
                    if isinstance(part, list):
                        total.setdefault(key, []).extend(part)
                    elif key not in total and part is None:
                        total[key] = self.add(own.get(key, {}))
                    elif key not in total:
                        zeros = torch.zeros((), dtype=torch.float64, device=HOST).expand(part)
                        total[key] = self._reduced(own.get(key, zeros))
        result: S = total.get(None, total)
        return result

    def gather(self, value: T, error: Exception | None = None) -> list[T]:
        """Each rank's small, picklable value. If any has an error, raise on all, so that none is left waiting."""
        if self.group is None and error is None:
            return [value]
        own: Any = (value, None) if error is None else (None, None if self.group is None else Failure.of(error))
        found = [own] if self.group is None else self._exchanged(own)
        if error is not None:
            raise error
        for _, failure in found:
            if failure is not None:
                raise failure.error()
        return [value for value, _ in found]

    def from_first(self, value: T) -> T:
        """The value of the group's first rank. The others get its tensors on the host."""
        if self.group is None:
            return value
        with torch.inference_mode(False):
            message = [_pickled(value) if self.rank == 0 else b""]
            dist.broadcast_object_list(message, group=self.group, group_src=0)
            first: T = value if self.rank == 0 else pickle.loads(message[0])
        return first

    def raise_together(self, error: Exception | None) -> None:
        self.gather(None, error)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank is raised on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.raise_together(error)
        else:
            self.raise_together(None)

    def _exchanged(self, own: object) -> list[Any]:
        messages = [b""] * dist.get_world_size(self.group)
        with torch.inference_mode(False):
            dist.all_gather_object(messages, _pickled(own), group=self.group)
            return [pickle.loads(message) for message in messages]

    def _reduced(self, sums: Tensor) -> Tensor:
        device = HOST if "cpu:" in dist.get_backend_config(self.group) else sums.device if sums.is_cuda else "cuda"
        total = sums.to(device, torch.float64, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total.to(HOST)


def _outline_of(part: Any) -> Any:
    """A list travels whole. Of a tensor the shape goes first, for the ranks that have no rows; of a dict, nothing."""
    if isinstance(part, dict):
        return None
    return on_host(part) if isinstance(part, list) else part.shape


class _CompactPickler(pickle.Pickler):
    """Sends each tensor from the host, with only its own values.

    torch would pickle the whole buffer behind a view, and open a GPU's tensor on the sender's device.
    """

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if value.is_cpu and value.untyped_storage().nbytes() <= value.nbytes:
            return NotImplemented
        return value.detach().to(HOST, copy=True).__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _pickled(value: object) -> bytes:
    buffer = io.BytesIO()
    _CompactPickler(buffer).dump(value)
    return buffer.getvalue()


def _maker_of(error: BaseException) -> Callable[[str], Exception]:
    """What every rank can unpickle, and call with a message to get an error of the same kind."""
    if isinstance(error, OccupiedError):
        return partial(OccupiedError, error.code)
    if isinstance(error, RefusalError):
        return partial(RefusalError, error.code)
    return next((kind for kind in (ValueError, TypeError, OSError) if isinstance(error, kind)), RuntimeError)
