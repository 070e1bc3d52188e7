"""Keeps a second writer out of a folder, on any store, and lets one in once the first has died.

Each writer puts a file there whose name says which process it is, and then looks for those of others. On its own
machine it can ask whether that process lives. Elsewhere it watches the file, which a live writer changes every second.
"""

import contextlib
import hashlib
import itertools
import os
import random
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from torchcal._core.errors import OccupiedError
from torchcal._core.threads import repeating
from torchcal._storage.locations import Location, files_in

PREFIX = "_torchcal-writer."

_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 20.0
"""A writer on another machine is taken for dead after so long, which outlasts a slow request and its retries."""
_ATTEMPTS = 5


class Writer(NamedTuple):
    machine: str
    process: int
    started: int
    """When the process did, in seconds. Its number alone may have gone to another since."""
    token: str

    @staticmethod
    def new() -> "Writer":
        return Writer(_this_machine(), os.getpid(), round(psutil.Process().create_time()), uuid.uuid4().hex)

    @staticmethod
    def named(name: str) -> "Writer":
        machine, process, started, token = name.removeprefix(PREFIX).split(".")
        return Writer(machine, int(process), int(started), token)

    @property
    def name(self) -> str:
        return PREFIX + ".".join(map(str, self))


class BusyError(OccupiedError):
    holder: Writer | None = None


@contextlib.contextmanager
def leased(folder: Location, writer: Writer) -> Iterator[None]:
    file = folder / writer.name
    beats = itertools.count()

    def beat() -> None:
        if file.exists():  # Otherwise another writer has taken over, which `check_lease` must be able to see.
            file.write_bytes(str(next(beats)).encode())

    try:
        _acquire(folder, writer)
        with repeating(beat, _BEAT_SECONDS):
            yield
    finally:
        file.unlink(missing_ok=True)


def check_lease(folder: Location, writer: Writer) -> None:
    if not (folder / writer.name).exists():
        raise BusyError("second_writer", f"Another job has taken over {folder}, or the folder was deleted.")


def _acquire(folder: Location, writer: Writer) -> None:
    holder = None
    for _ in range(_ATTEMPTS):
        holder = _live_writer(folder, writer)
        if holder is not None:
            break
        (folder / writer.name).write_bytes(b"")
        holder = next(iter(_other_writers(folder, writer)), None)
        if holder is None:
            return
        # Two came at the same moment. Both step back, and the quicker to return gets the folder.
        (folder / writer.name).unlink(missing_ok=True)
        time.sleep(random.SystemRandom().uniform(0, 0.3))
    error = BusyError(
        "second_writer",
        f"Another job is writing to {folder}. Wait for it, or name another folder. Ranks that write one set together "
        "must all pass process_group.",
    )
    error.holder = holder
    raise error


def _other_writers(folder: Location, writer: Writer) -> list[Writer]:
    names = files_in(folder, deep=False)
    return [Writer.named(name) for name in names if name.startswith(PREFIX) and name != writer.name]


def _live_writer(folder: Location, writer: Writer) -> Writer | None:
    """The files of dead ones are deleted."""
    for other in _other_writers(folder, writer):
        if _still_runs(other) if other.machine == writer.machine else _still_beats(folder / other.name):
            return other
        (folder / other.name).unlink(missing_ok=True)
    return None


def _still_runs(writer: Writer) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(writer.process)
        return bool(process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - writer.started) < 2)
    return False


def _still_beats(file: Location) -> bool:
    """It compares no clocks, since those of two machines may differ."""
    with contextlib.suppress(FileNotFoundError):
        first = file.read_bytes()
        deadline = time.monotonic() + _SILENT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 2)
            if file.read_bytes() != first:
                return True
    return False


def _this_machine() -> str:
    """Equal only for processes that can see each other, which those of two containers cannot."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Only Linux has these, and containers.
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]
