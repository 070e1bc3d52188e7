"""A job's folder, from the first rank's claim to the commit.

    1. The first rank takes the lease, marks the folder as unfinished, and clears away half-written files.
    2. Each rank keeps the shards that an earlier run finished, and writes the rest. A shard says what it was made from.
    3. Once all ranks are done, the first writes the manifest, and takes the mark and the lease away.

A run may be killed at any of these steps. The next one needs nothing but the folder.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from torchcal._core.errors import OccupiedError, RefusalError
from torchcal._core.ranks import Ranks
from torchcal._core.threads import Background
from torchcal._data.progress import Progress
from torchcal._jobs.lease import BusyError, Writer, check_lease, leased
from torchcal._jobs.team import RivalError, Siblings, Team
from torchcal._storage.atomic import PARTIAL_SUFFIX, check_writable, sync_to_disk
from torchcal._storage.listing import find_members
from torchcal._storage.locations import Entry, Location, entry_of, files_in, is_hidden, new_file, write_file
from torchcal._storage.manifest import ARRAY_MANIFEST, PARQUET_MANIFEST, UNFINISHED, Manifest, read_manifest

HEAD_NAME = re.compile(r"head-[0-9a-f]+\.safetensors")

Place = tuple[int, ...]
"""Shards are in the order of these."""

_MOST_UNSYNCED = 4


class Plan(NamedTuple):
    """What kind of set a job writes."""

    is_own: Callable[[str], bool]
    """Whether some rank may write a shard of this name."""
    manifest_name: str = ARRAY_MANIFEST


class _Earlier(NamedTuple):
    """What the first rank found, as it tells the others."""

    writer: Writer
    sizes: Mapping[str, int]
    manifest: Manifest | None


class Job:
    """One rank's part in one run."""

    def __init__(self, folder: Location, ranks: Ranks, earlier: _Earlier, team: Team, siblings: Siblings) -> None:
        self.folder = folder
        self.ranks = ranks
        self.team = team
        self.is_finished = earlier.manifest is not None
        """An earlier run has committed the set. This one can only confirm that it is the same job."""
        self._earlier = earlier
        self._siblings = siblings
        self._shards: dict[str, tuple[Place, int]] = {}
        self._heads: dict[str, int] = {}
        self._written: list[Location] = []
        self._syncs = Background(_MOST_UNSYNCED)

    def earlier(self, name: str) -> Entry | None:
        """The file that an earlier run left under this name."""
        size = self._earlier.sizes.get(name)
        return None if size is None else Entry(self.folder / name, size, "")

    def keep(self, name: str, place: Place, head: str | None = None) -> None:
        """Make an earlier shard a part of the set."""
        self._shards[name] = (place, self._earlier.sizes[name])
        if head is not None:
            self._heads[head] = self._earlier.sizes[head]

    def discard(self, name: str) -> None:
        """Delete an earlier shard that is not whole, or is out of date."""
        self.require_unfinished()
        (self.folder / name).unlink(missing_ok=True)

    def require_unfinished(self) -> None:
        if self.is_finished:
            raise self.other_job("other data")

    def other_job(self, what: str) -> OccupiedError:
        return _occupied(self.folder, self.is_finished, what)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Shards are written inside this. When it ends, those of all ranks are on disk."""
        with self.team.working(), self._syncs:
            yield

    @contextlib.contextmanager
    def new_shard(self, name: str, place: Place) -> Iterator[IO[bytes]]:
        with self._new_file(name) as stream:
            yield stream
            size = stream.tell()
        self._shards[name] = (place, size)

    def need_head(self, name: str, size: int, write: Callable[[IO[bytes]], None]) -> None:
        """Write a head unless some rank has. Its name says what it holds, so it does no harm if two do at once."""
        file = self.folder / name
        if name not in self._heads and not (file.exists() and entry_of(file).size == size):
            with self._new_file(name) as stream:
                write(stream)
        self._heads[name] = size

    @contextlib.contextmanager
    def _new_file(self, name: str) -> Iterator[IO[bytes]]:
        self.require_unfinished()
        self._siblings.check()
        check_lease(self.folder, self._earlier.writer)
        file = self.folder / name
        with new_file(file) as stream:
            yield stream
        self._written.append(file)
        if isinstance(file, Path):  # It is safe from a kill already, so only the manifest waits for the disk.
            self._syncs.submit(_sync_or_delete, file)

    def commit(self, plan: Plan) -> None:
        of_ranks = self.ranks.gather((self._shards, self._heads))
        placed = sorted((place, name, size) for own, _ in of_ranks for name, (place, size) in own.items())
        shards = {name: size for _, name, size in placed}
        heads = {name: size for _, own in of_ranks for name, size in own.items()}
        if self._earlier.manifest is not None:
            if shards != self._earlier.manifest.shards:
                raise self.other_job("other data")
            return
        if not shards:
            raise RefusalError("no_rows", f"data has no rows, so there is nothing to write to {self.folder}.")
        with self.ranks.failing_together():
            if self.ranks.rank == 0:
                self._write_manifest(Manifest(shards, heads, self._earlier.writer.token), plan)

    def _write_manifest(self, manifest: Manifest, plan: Plan) -> None:
        listing = files_in(self.folder)
        for name, entry in listing.items():
            is_ours = plan.is_own(name) or HEAD_NAME.fullmatch(name)
            if is_ours and name not in manifest.shards and name not in manifest.heads:
                entry.file.unlink(missing_ok=True)  # Of an earlier run, and this one had no use for it.
        manifest.check(self.folder, listing, ())
        check_lease(self.folder, self._earlier.writer)
        write_file(self.folder / plan.manifest_name, manifest.as_bytes())
        self._siblings.check()
        (self.folder / UNFINISHED).unlink(missing_ok=True)

    def undo(self) -> None:
        """Delete what this run wrote."""
        _withdraw_manifest(self.folder)
        for file in self._written:
            file.unlink(missing_ok=True)


@contextlib.contextmanager
def running(folder: Location, plan: Plan, ranks: Ranks, progress: Progress) -> Iterator[Job]:
    """The set is committed if the block ends well on every rank."""
    writer = Writer.new()
    siblings = Siblings(ranks, writer.token)
    with contextlib.ExitStack() as stack:
        stack.callback(progress.close)
        found = None
        with ranks.failing_together():
            if ranks.rank == 0:
                found = stack.enter_context(_claimed(folder, plan, writer, siblings))
        earlier = ranks.from_first(found)
        assert earlier is not None
        with ranks.failing_together():
            if not (folder / earlier.writer.name).exists():
                raise ValueError(f"All ranks must write to one folder that they share, but {folder} is another one.")

        job = Job(folder, ranks, earlier, Team(ranks, progress, earlier.writer.token), siblings)
        try:
            yield job
            job.commit(plan)
        except RivalError:
            job.undo()
            raise


@contextlib.contextmanager
def _claimed(folder: Location, plan: Plan, writer: Writer, siblings: Siblings) -> Iterator[_Earlier]:
    """A run that ends with no shard leaves nothing behind."""
    if isinstance(folder, Path):
        check_writable(folder)
    was_there = folder.exists()
    if was_there:
        _require_ours(folder)
    folder.mkdir(parents=False, exist_ok=True)
    try:
        with leased(folder, writer):
            try:
                yield _tidied(folder, plan, writer)
            except BaseException:
                _unmark_if_empty(folder)
                raise
    except OccupiedError as error:
        _warn_sibling(folder, error, siblings)
        raise
    finally:
        if isinstance(folder, Path) and not was_there:
            with contextlib.suppress(OSError):  # It is not empty.
                os.rmdir(folder)


def _require_ours(folder: Location) -> None:
    """Before anything is written there."""
    if folder.is_dir():
        listing = files_in(folder)
        if UNFINISHED in listing or all(map(is_hidden, listing)) or read_manifest(listing) is not None:
            return
    raise _occupied(folder, True, "something else")


def _tidied(folder: Location, plan: Plan, writer: Writer) -> _Earlier:
    listing = files_in(folder)
    try:
        manifest = read_manifest(listing)
    except RefusalError:
        if UNFINISHED not in listing:
            raise
        manifest = None  # The run was killed as it wrote the manifest, on a store that shows half a file.
    if manifest is None:
        (folder / UNFINISHED).write_bytes(b"")
    else:
        find_members([folder])  # It refuses a set that is damaged.
        (folder / UNFINISHED).unlink(missing_ok=True)

    for name, entry in listing.items():
        if entry.file.name.startswith(".") and name.endswith(PARTIAL_SUFFIX):
            entry.file.unlink(missing_ok=True)
        elif manifest is None and _is_shard(name) and not plan.is_own(name):
            raise _occupied(folder, False, "other data, or another number of ranks")
    return _Earlier(writer, {name: entry.size for name, entry in listing.items()}, manifest)


def _is_shard(name: str) -> bool:
    return not is_hidden(name) and (name.startswith("torchcal-") or name.lower().endswith(".parquet"))


def _unmark_if_empty(folder: Location) -> None:
    if all(map(is_hidden, files_in(folder))):
        (folder / UNFINISHED).unlink(missing_ok=True)


def _warn_sibling(folder: Location, error: OccupiedError, siblings: Siblings) -> None:
    """If another rank of this launch has the folder, its set must not be valid, even if it is committed already."""
    if isinstance(error, BusyError) and error.holder is not None and not siblings.warn(error.holder.token):
        return
    with contextlib.suppress(RefusalError, FileNotFoundError):
        manifest = read_manifest(files_in(folder, deep=False))
        if manifest is not None and siblings.warn(manifest.writer):
            _withdraw_manifest(folder)
            error.add_note(str(RivalError()))


def _withdraw_manifest(folder: Location) -> None:
    (folder / UNFINISHED).write_bytes(b"")
    for name in (ARRAY_MANIFEST, PARQUET_MANIFEST):
        (folder / name).unlink(missing_ok=True)


def _sync_or_delete(file: Path) -> None:
    """A network disk may say only now that it is full."""
    try:
        sync_to_disk(file)
    except OSError:
        file.unlink(missing_ok=True)
        raise


def _occupied(folder: Location, is_finished: bool, what: str) -> OccupiedError:
    if is_finished:
        text = f"{folder} already exists, and was made from {what}. Shards are never overwritten: name a new folder."
        return OccupiedError("would_overwrite", text)
    return OccupiedError(
        "other_job",
        f"{folder} holds an unfinished job with {what}, and the two must not be mixed. Run that job again as it was, "
        "delete the folder, or name a new one.",
    )
