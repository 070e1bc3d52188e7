"""Collects a model's outputs on the host until they make a shard, without waiting for a GPU in between."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.errors import RefusalError
from torchcal._core.linear_logits import LinearLogits
from torchcal._core.precision import HOST, is_masked
from torchcal._data.batch import Batch, check_floating
from torchcal._data.spec import mismatch
from torchcal._jobs.digests import Digest, Heads, HeldValues, joined_text
from torchcal._jobs.folder import Job
from torchcal._jobs.inputs import Ids
from torchcal._jobs.shard_files import Record, store_head, write_shard
from torchcal._storage.array_shards import HIDDEN, Contents
from torchcal._storage.safetensors_format import Streamed
from torchcal._storage.text_arrays import of_one_width

_LONGEST_SECONDS = 300.0
"""A slow model with few classes would take days to fill a shard, and a kill would lose them all."""


class _Part(NamedTuple):
    """One batch, on its way to the host."""

    tensors: dict[str, Tensor]
    contents: Contents
    overflows: Tensor | None
    """Whether `dtype` was too narrow for it."""

    def form(self) -> object:
        """What the parts of one shard must share."""
        shapes = {name: part.shape[1:] for name, part in self.tensors.items() if name not in self.contents.text}
        return shapes, [part.dtype for part in self.tensors.values()], self.contents


class ShardBuffer:
    """`name_of` gives a shard's name from its number, and `record` is what each will say of the job."""

    def __init__(
        self,
        job: Job,
        name_of: Callable[[int], str],
        first_number: int,
        record: Record,
        held: HeldValues,
        shard_bytes: int,
        dtype: torch.dtype | None,
    ) -> None:
        self.heads = Heads()
        self._job = job
        self._name_of = name_of
        self._numbers = itertools.count(first_number)
        self._record = record
        self._held = held
        self._shard_bytes = shard_bytes
        self._dtype = dtype

        self._parts: list[_Part] = []
        self._digests: list[Digest] = []
        self._n_bytes = 0
        self._began = time.monotonic()
        self._devices: set[torch.device] = set()

    def skip(self, digest: Digest) -> None:
        """For a batch that gave no rows."""
        self._digests.append(digest)

    def add(self, batch: Batch, ids: Ids | None, digest: Digest) -> None:
        self._job.require_unfinished()
        part = self._part_of(batch, ids)
        if self._parts and part.form() != self._parts[0].form():
            self.flush()
        self._parts.append(part)
        self._digests.append(digest)
        n_bytes = sum(values.nbytes for values in part.tensors.values())
        self._n_bytes += n_bytes
        # The next batch is taken to be as large. Waiting to see it would put more than one shard at risk.
        if self._n_bytes + n_bytes > self._shard_bytes or time.monotonic() - self._began > _LONGEST_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write what has come as a shard, however little it is."""
        if not self._parts:
            return
        parts, digests = self._parts, self._digests
        self._parts, self._digests, self._n_bytes = [], [], 0
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()
        if any(part.overflows for part in parts):
            text = f"dtype {self._dtype} cannot hold outputs this large, or probabilities this small. Leave it out."
            raise RefusalError("overflow", text)

        contents = parts[0].contents
        tensors = {}
        for name in parts[0].tensors:
            pieces = [part.tensors[name] for part in parts]
            tensors[name] = Streamed.of(*(of_one_width(pieces) if name in contents.text else pieces))
        n_rows = next(iter(tensors.values())).shape[0]
        record = self._record | {"data": joined_text(digests), "batches": len(digests), "rows": n_rows}
        record["held"] = self._held.unchanged
        number = next(self._numbers)
        write_shard(self._job, self._name_of(number), (self._job.ranks.rank, number), tensors, contents, record)
        self._record.pop("random", None)  # Only the first shard needs it.
        self._began = time.monotonic()

    def _part_of(self, batch: Batch, ids: Ids | None) -> _Part:
        outputs, contents = batch.outputs, Contents()
        key = "probs" if batch.holds_probs else "logits"
        if isinstance(outputs, LinearLogits):
            contents = store_head(self._job, self.heads.name_of(outputs), outputs)
            key, outputs = HIDDEN, outputs.hidden
        check_floating(outputs)
        outputs, overflows = self._narrowed(outputs, has_masks=key != HIDDEN)

        beside = {"labels": batch.labels, "weights": batch.weights}
        if ids is not None:
            beside["ids"] = _for_each_row(ids.values, batch)
            contents = contents._replace(text=("ids",) if ids.is_text else ())
        tensors = {key: outputs} | {name: values for name, values in beside.items() if values is not None}
        _require_same_rows(tensors, batch)
        on_host = {name: self._copied(values) for name, values in tensors.items()}
        return _Part(on_host, contents, None if overflows is None else self._copied(overflows))

    def _narrowed(self, outputs: Tensor, has_masks: bool) -> tuple[Tensor, Tensor | None]:
        if self._dtype is None or self._dtype == outputs.dtype:
            return outputs, None
        narrow = outputs.to(self._dtype)
        if not has_masks:
            return narrow, (narrow.isinf() & outputs.isfinite()).any()
        overflows = (narrow.isposinf() & outputs.isfinite()).any()
        may_be_probabilities = ((outputs >= 0) & (outputs <= 1)).all()
        underflows = may_be_probabilities & ((narrow == 0) & (outputs > 0)).any()
        return narrow.masked_fill(is_masked(outputs), -torch.inf), overflows | underflows

    def _copied(self, values: Tensor) -> Tensor:
        """The loader or the model may reuse its memory. A copy from a GPU is whole only once its stream is."""
        if not values.is_cuda:
            return values.to(HOST, copy=True, memory_format=torch.contiguous_format)
        self._devices.add(values.device)
        return torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values, non_blocking=True)


def _for_each_row(ids: Tensor, batch: Batch) -> Tensor:
    """Where the tokens of several texts come flat, each gets the id of its text."""
    if not isinstance(batch.lengths, list) or ids.shape[:1] != (len(batch.lengths),):
        return ids
    places = torch.arange(len(ids), device=HOST).repeat_interleave(torch.tensor(batch.lengths, device=HOST))
    return ids.cpu()[places]


def _require_same_rows(tensors: dict[str, Tensor], batch: Batch) -> None:
    """Batches are joined along their rows, so a surplus in one would shift all that follow."""
    shape = tuple(batch.outputs.shape)
    if not shape:
        raise RefusalError("shape", f"The outputs must have a row for each sample, but {batch.name} has one number.")
    for name, values in tensors.items():
        if values.shape[:1] == shape[:1]:
            continue
        if name == "labels":
            raise mismatch(shape, tuple(values.shape))
        raise RefusalError(
            "shape",
            f"{name} must have a value for each row of the outputs, {shape}, but {batch.name} has "
            f"{tuple(values.shape)}." + " To store none, pass ids=False." * (name == "ids"),
        )
