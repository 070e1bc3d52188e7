"""`apply_to_shards` on files of arrays. A shard is written as it is computed, so only a few pages are ever held."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from torchcal._core.linear_logits import LinearLogits
from torchcal._core.threads import read_ahead
from torchcal._data.batch import Batch
from torchcal._data.pages import pages_of
from torchcal._jobs.digests import Heads
from torchcal._jobs.folder import Job
from torchcal._jobs.shard_files import Earlier, Record, earlier_shard, store_head, write_shard
from torchcal._jobs.tasks import Files, Task
from torchcal._storage.array_shards import HIDDEN, Contents, open_shard
from torchcal._storage.arrays import Array
from torchcal._storage.listing import Member
from torchcal._storage.locations import Url
from torchcal._storage.manifest import ARRAY_MANIFEST
from torchcal._storage.safetensors_format import Streamed
from torchcal._storage.shard import Shard
from torchcal._storage.shards import column_of, pieces_of

_CPU_MEMORY = 2**26
"""As `max_memory`, it gives pages of 16 MB. Smaller ones cost more in calls, and larger ones in fresh memory."""
_VALUES_AT_ONCE = 2**21


class ArrayFiles(Files):
    manifest_name = ARRAY_MANIFEST

    @cached_property
    def _heads(self) -> Heads:
        return Heads()

    def tasks(self, members: Sequence[Member], shard_bytes: int) -> list[Task]:
        pieces = []
        for member in members:
            can_be_cut = member.name.lower().endswith((".safetensors", ".npy"))  # The others are read whole.
            n_pieces = max(1, round(member.entry.size / shard_bytes)) if can_be_cut else 1
            pieces += [(member, piece, n_pieces) for piece in range(n_pieces)]
        return [Task(number, f"torchcal-{number:05d}.safetensors", *piece) for number, piece in enumerate(pieces)]

    def earlier(self, job: Job, name: str) -> Earlier | None:
        return earlier_shard(job, name)

    def write(self, job: Job, task: Task, record: Record) -> None:
        whole = open_shard(task.member, self._shards._names, self._shards._read_head)
        whole.require_equal_lengths()
        start, stop = (whole.scores.n_samples * piece // task.n_pieces for piece in (task.piece, task.piece + 1))
        if start == stop:
            return
        shard = whole.rows(start, stop - start)
        self._applier.reader.begin(shard.name, start)

        places = self._applier.places({fitted: column_of(shard, own) for fitted, own in self._columns.items()})
        results: Iterator[Any] = self._calibrated(job, self._pages(shard, task), places)
        first = next(results)
        results = itertools.chain([first], results)
        key, contents = "probs" if self._applier.gives_probabilities else "logits", Contents()
        if isinstance(first, LinearLogits):
            key, contents = HIDDEN, store_head(job, self._heads.name_of(first), first)
            results = (logits.hidden for logits in results)

        beside = {"labels": shard.labels, "weights": shard.weights, **shard.others}
        kept = {"ids" if name == "id" else name: array for name, array in beside.items() if array is not None}
        kept.pop(key, None)  # An uncalibrated array of this name would clash.
        tensors = {name: Streamed.lazily(stop - start, _parts_of(array)) for name, array in kept.items()}
        tensors[key] = Streamed.lazily(stop - start, map(Tensor.cpu, results))
        contents = contents._replace(text=tuple(name for name, array in kept.items() if array.is_text))
        write_shard(job, task.name, (task.number,), tensors, contents, record | {"rows": stop - start})

    def _pages(self, shard: Shard, task: Task) -> Iterator[Batch]:
        labels = None if shard.labels is None or shard.labels.is_text else shard.labels
        shard = shard._replace(labels=labels, others={})
        pieces = (piece.changed(Array.loaded) for piece in pieces_of(shard))
        if isinstance(task.member.entry.file, Url):
            pieces = read_ahead(pieces)
        max_memory = _CPU_MEMORY if self._device is None or self._device.type == "cpu" else None
        for piece in pieces:
            yield from pages_of(piece, self._applier.reader, max_memory, whole_samples=True)


def _parts_of(array: Array) -> Iterator[Tensor]:
    step = max(1, _VALUES_AT_ONCE // max(1, math.prod(array.shape[1:])))
    for start in range(0, array.n_samples, step):
        yield array.read((slice(start, start + step),))
