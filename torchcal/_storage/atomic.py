"""Writes that either finish or leave what was there before."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_writable(path: PathLike) -> Path:
    """The file that `path` leads to, which need not exist yet."""
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise ValueError(f"Cannot write {path}: it is a device or a pipe. Name a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    return target


@contextlib.contextmanager
def atomic_path(path: PathLike, syncs: bool = True) -> Iterator[Path]:
    """Give a temporary name beside `path`, and rename it when the block ends."""
    target = check_writable(path)
    # A name has at most 255 bytes, and a character up to four.
    temporary = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield temporary
        if syncs:
            sync_to_disk(temporary)
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        # The temporary name means nothing to the caller, and a failed write() names no file at all.
        if error.errno in _NO_ROOM or str(error.filename).startswith(str(temporary)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def sync_to_disk(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
