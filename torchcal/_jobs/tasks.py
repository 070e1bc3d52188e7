"""The units of `apply_to_shards`. They follow from a listing alone, so every rank of every run finds the same ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torchcal._data.batch import Batch
from torchcal._data.transfer import on_device
from torchcal._jobs.calibrated import Applier, computed, with_places
from torchcal._jobs.folder import Job
from torchcal._jobs.shard_files import Earlier, Record
from torchcal._storage.listing import Member
from torchcal._storage.shards import Shards


class Task(NamedTuple):
    """One file to write, from one source file or a piece of it."""

    number: int
    name: str
    member: Member
    piece: int = 0
    n_pieces: int = 1

    @property
    def stamp(self) -> str:
        """It changes when the source does."""
        entries = [self.member.entry, *self.member.beside.values()]
        versions = [(entry.size, entry.version) for entry in entries]
        return f"{self.member.name} {versions} {self.piece}/{self.n_pieces}"


class Files:
    """How one format is read, calibrated and written. `columns` are the source's names for the fit's segments."""

    manifest_name: ClassVar[str]

    def __init__(
        self, shards: Shards, applier: Applier, columns: Mapping[str, str], device: torch.device | None
    ) -> None:
        self._shards = shards
        self._applier = applier
        self._columns = columns
        self._device = device

    def tasks(self, members: Sequence[Member], shard_bytes: int) -> list[Task]:
        raise NotImplementedError

    def earlier(self, job: Job, name: str) -> Earlier | None:
        raise NotImplementedError

    def write(self, job: Job, task: Task, record: Record) -> None:
        """A task with no rows writes no file."""
        raise NotImplementedError

    def _calibrated(self, job: Job, pages: Iterator[Batch], places: list[Tensor]) -> Iterator[Tensor]:
        """The outputs of each page, still on the device."""
        if self._device is not None:
            pages = on_device(pages, self._device)
        if not self._applier.keeps_hidden_states:
            pages = (piece for page in pages for piece in computed(page))
        for page, own_places in with_places(pages, places):
            yield self._applier.calibrated(page, own_places).outputs
            job.team.advance(len(page.outputs))
