"""Where a file lies: at a local `Path`, or at a `Url` that fsspec opens. Both answer to the same few methods."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from torchcal._storage.atomic import PathLike, atomic_path
from torchcal._storage.sorting import natural

_VERSION_FIELDS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "updated", "created")
"""What the stores call the field that changes when a file is written again."""


class Url(str):
    """It is the text of the URL, so users can hand it to fsspec, and a pickle holds no credentials."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __truediv__(self, name: str) -> "Url":
        return self.at(f"{self.resolved()[1].rstrip('/')}/{name}")

    def resolved(self) -> tuple[Any, str]:
        """Its file system, and its path there."""
        import fsspec

        system, path = fsspec.url_to_fs(str(self))
        system.invalidate_cache()  # Other processes write too, and a cached listing would hide that.
        return system, path

    def at(self, path: str) -> "Url":
        """Another path of the same file system. The rest of the URL may name a host, an archive or a cache."""
        own = self.resolved()[1].strip("/").split("/")
        other = path.strip("/").split("/")
        n_shared = len(os.path.commonprefix([own, other]))  # noqa: RUF071 (these are lists)
        scheme, _, rest = self.partition("://")
        rest, link, beneath = rest.partition("::")
        shared = rest.rstrip("/").removesuffix("/".join(own[n_shared:])).rstrip("/")
        moved = "/".join(filter(None, [shared, *other[n_shared:]]))
        return Url(f"{scheme}://{moved}{link}{beneath}")

    @property
    def parent(self) -> "Url":
        return self.at(self.resolved()[1].rstrip("/").rpartition("/")[0])

    @property
    def name(self) -> str:
        return PurePosixPath(self.partition("://")[2].partition("::")[0]).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def exists(self) -> bool:
        return bool(self._call("exists"))

    def is_dir(self) -> bool:
        return bool(self._call("isdir"))

    def is_file(self) -> bool:
        return bool(self._call("isfile"))

    def open(self, mode: str, **options: Any) -> Any:
        return self._call("open", mode, **options)

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return bytes(self._call("cat_file", start=start, end=stop))

    def write_bytes(self, content: bytes) -> None:
        self._call("pipe_file", content)

    def mkdir(self, parents: bool, exist_ok: bool) -> None:
        """Object stores have no folders, and would take this for a request to make a bucket."""
        if self.resolved()[0].root_marker:
            self._call("makedirs", exist_ok=exist_ok)

    def unlink(self, missing_ok: bool) -> None:
        with contextlib.suppress(FileNotFoundError) if missing_ok else contextlib.nullcontext():
            self._call("rm_file")

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        system, path = self.resolved()
        return getattr(system, method)(path, *args, **kwargs)


Location = Path | Url


class Entry(NamedTuple):
    """A file, as a listing shows it."""

    file: Location
    size: int
    version: str
    """It changes when the file is written again."""


def located(path: PathLike) -> Location:
    if isinstance(path, Url):
        return path
    if not (isinstance(path, str) and re.match(r"(\w[\w+.-]+::)*\w[\w+.-]+://", path)):
        return Path(path)
    if path.startswith(("file://", "local://")):
        return Path(Url(path).resolved()[1])
    return Url(path)


def entry_of(file: Location) -> Entry:
    if isinstance(file, Url):
        return _remote_entry(file, file._call("info"))
    status = file.stat()
    return Entry(file, status.st_size, str(status.st_mtime_ns))


def _remote_entry(file: Url, info: dict[str, Any]) -> Entry:
    version = next((info[field] for field in _VERSION_FIELDS if field in info), "")
    return Entry(file, info["size"], str(version))


def is_hidden(name: str) -> bool:
    """Whether readers pass over this relative path, as they do `_temporary/` and `.ipynb_checkpoints/`."""
    return any(part.startswith((".", "_")) and not re.match("_[^.]*=", part) for part in name.split("/"))


def files_in(folder: Location, deep: bool = True) -> dict[str, Entry]:
    """By their relative paths, in natural order. Hidden subfolders are left out, and a missing folder is empty."""
    found = _remote_files(folder, deep) if isinstance(folder, Url) else _local_files(folder, deep)
    return dict(sorted(found, key=lambda item: natural(item[0])))


def _local_files(folder: Path, deep: bool) -> Iterator[tuple[str, Entry]]:
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        # Real folders come first, so that their rows keep their own names.
        shown = [name for name in subfolders if deep and not is_hidden(name)]
        subfolders[:] = sorted(shown, key=lambda name: os.path.islink(os.path.join(parent, name)))
        if os.path.realpath(parent) in visited:  # As through a link named latest, or one that leads in a circle.
            subfolders.clear()
            continue
        visited.add(os.path.realpath(parent))
        for file in (Path(parent, name) for name in names):
            try:
                entry = entry_of(file)
            except FileNotFoundError:
                if not file.is_symlink():  # Its writer has just renamed it.
                    continue
                entry = Entry(file, 0, "")  # A broken link is an error, if it turns out to be a shard.
            yield file.relative_to(folder).as_posix(), entry


def _remote_files(folder: Url, deep: bool) -> Iterator[tuple[str, Entry]]:
    system, root = folder.resolved()
    root = root.rstrip("/")
    for path, info in system.find(root, maxdepth=None if deep else 1, detail=True).items():
        name = path[len(root) + 1 :]
        # Consoles and Hadoop mark a folder with an empty object whose name ends in a slash.
        if name and not name.endswith("/") and not is_hidden(name.rpartition("/")[0]):
            yield name, _remote_entry(folder.at(path), info)


def matches_of(pattern: Location) -> dict[Location, bool]:
    """Each path that a glob matches, in natural order, and whether it is a folder."""
    found: dict[Location, bool]
    if isinstance(pattern, Url):
        matches = pattern._call("glob", detail=True)
        found = {pattern.at(path): info["type"] == "directory" for path, info in matches.items()}
    else:
        found = {Path(path): os.path.isdir(path) for path in glob.glob(str(pattern), recursive=True)}
    return dict(sorted(found.items(), key=lambda item: natural(str(item[0]))))


def full_path(location: Location) -> str:
    """The same text for every way of naming a place, so that one can be seen to lie in another."""
    if isinstance(location, Url):
        system, path = location.resolved()
        return str(system.unstrip_protocol(path)).rstrip("/")
    return location.resolve().as_posix()


def write_file(file: Location, content: bytes) -> None:
    """The file appears whole or not at all: by a rename, or on an object store by one request."""
    if isinstance(file, Url):
        file.write_bytes(content)
        return
    with atomic_path(file) as temporary:
        temporary.write_bytes(content)


@contextlib.contextmanager
def new_file(file: Location) -> Iterator[IO[bytes]]:
    """For a large file that replaces none. Nothing is left of it if the block fails, and it is not synced to disk."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(file, Path):
        with atomic_path(file, syncs=False) as temporary, temporary.open("wb") as stream:
            yield stream
        return
    try:
        with file.open("wb") as stream:
            yield stream
    except BaseException:
        file.unlink(missing_ok=True)  # Closing a stream stores whatever it was given.
        raise
