"""Writes one shard of arrays with a record of what it was made from, and reads that record back."""

import json
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

from torch import Tensor

from torchcal._core.linear_logits import LinearLogits
from torchcal._core.threads import Background
from torchcal._jobs.folder import Job, Place
from torchcal._storage.array_shards import Contents
from torchcal._storage.safetensors_format import Streamed, read_header, size_of, write_streamed

RECORD_KEY = "torchcal_job"

Record = dict[str, Any]

_WRITES_AHEAD = 2


class Earlier(NamedTuple):
    """A shard that an earlier run finished."""

    name: str
    record: Record
    head: str | None = None


def earlier_shard(job: Job, name: str) -> Earlier | None:
    """None if there is none, or it is not whole. That can happen on a store with no rename, or in a power cut."""
    entry = job.earlier(name)
    if entry is None:
        return None
    try:
        header = read_header(entry)
        head = Contents.of(header).head
        if head is not None:
            read_header(job.earlier(head) or entry._replace(size=0))
    except ValueError:
        job.discard(name)
        return None
    return Earlier(name, json.loads(header.metadata.get(RECORD_KEY, "{}")), head)


def write_shard(
    job: Job, name: str, place: Place, tensors: Mapping[str, Streamed], contents: Contents, record: Record
) -> None:
    """Each part is written while the next is computed."""
    metadata = contents.as_metadata() | {RECORD_KEY: json.dumps(record)}
    with job.new_shard(name, place) as stream, Background(_WRITES_AHEAD) as writes:
        write_streamed(lambda content: writes.submit(stream.write, content), tensors, metadata)


def store_head(job: Job, name: str, logits: LinearLogits) -> Contents:
    """Gives what a shard must say of these logits. The head comes first, so that no shard is ever without it."""
    parts = {"weight": logits.weight, "bias": logits.bias}
    tensors = {
        key: Streamed(part.dtype, tuple(part.shape), map(Tensor.cpu, [part]))
        for key, part in parts.items()
        if part is not None
    }

    def write(stream: IO[bytes]) -> None:
        write_streamed(stream.write, tensors, {})

    job.need_head(name, size_of(tensors, {}), write)
    return Contents(head=name, scale=logits.scale, softcap=logits.softcap)
