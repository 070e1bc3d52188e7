"""Opens the arrays of a file, local or remote, to be read a part at a time. Nothing is unpickled."""

import contextlib
import functools
import io
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from torchcal._core.errors import RefusalError
from torchcal._core.memory import format_bytes, free_memory
from torchcal._core.precision import HOST
from torchcal._storage.arrays import Array, Index, to_tensor
from torchcal._storage.locations import Entry, Location, Url, entry_of
from torchcal._storage.safetensors_format import Header, Placed, read_header
from torchcal._storage.text_arrays import encoded

ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
UNNAMED = ""
"""The name of the only array of a file that has no names."""

_WORTH_MAPPING = 2**20
"""Fewer bytes are copied, which costs less than a map and holds no file open."""
_PICKLE = "is a pickle, which is never loaded, since it can run code. Save plain numbers with np.save."


def open_arrays(file: Location) -> dict[str, Array]:
    """The arrays of numbers in a file, by name."""
    if not file.is_file():
        raise FileNotFoundError(f"{file} does not exist or is not a file.")
    return numbers_among(arrays_in(entry_of(file)))


def numbers_among(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """An unnamed array of text stays, and is refused when it is read."""
    return {name: array for name, array in arrays.items() if not array.is_text or name == UNNAMED}


def arrays_in(entry: Entry) -> dict[str, Array]:
    """Also those of text. Headers are checked against the file's size, and data is read on demand."""
    suffix = entry.file.suffix.lower()
    if suffix not in ARRAY_SUFFIXES:
        raise ValueError(f"{entry.file} must be one of {', '.join(ARRAY_SUFFIXES)}, or a folder of such files.")
    if suffix in (".npy", ".npz"):
        _refuse_pickle(entry)
    opener = {".npy": _open_npy, ".npz": _open_npz, ".safetensors": _open_safetensors}.get(suffix, _open_pt)
    with naming_damage(entry.file):
        return opener(entry)


@contextlib.contextmanager
def naming_damage(path: Location) -> Iterator[None]:
    """Turn whatever a reader raises on a bad file into one error that names the file."""
    try:
        yield
    except (FileNotFoundError, PermissionError, ConnectionError, TimeoutError):
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        if "weights_only" in str(error):
            cause = "it holds more than tensors, and is never unpickled; save a plain dict of tensors"
        text = f"Cannot read {path}: it is truncated, damaged or unsupported ({cause})."
        raise RefusalError("damaged", text) from error


def _bytes_at(file: Location, start: int, count: int) -> Any:
    """As a uint8 array. A large range of a local file is mapped, so it takes memory only as long as it is used."""
    if count == 0:
        return np.empty(0, np.uint8)
    if isinstance(file, Url):
        return np.frombuffer(file.read_bytes(start, start + count), np.uint8)
    if count < _WORTH_MAPPING:
        return np.fromfile(file, np.uint8, count, offset=start)
    return np.memmap(file, np.uint8, "r", start, (count,))


def _stored_by_row(
    file: Location, start: int, shape: tuple[int, ...], itemsize: int, as_values: Callable[[Any], Tensor]
) -> Array:
    """An array whose rows lie end to end from `start`. `as_values` gives a flat tensor of some of their bytes."""
    row_bytes = math.prod(shape[1:]) * itemsize

    def read(index: Index) -> Tensor:
        rows = range(shape[0] if shape else 1)[index[0] if index else slice(None)]
        with naming_damage(file):
            values = as_values(_bytes_at(file, start + rows.start * row_bytes, len(rows) * row_bytes))
            if not shape:
                return values.view(())
            return values.view(len(rows), *shape[1:])[(slice(None), *index[1:])]

    return Array(shape, read, on_disk=True, is_mapped=not isinstance(file, Url))


def _read_once(file: Location, shape: tuple[int, ...], read_whole: Callable[[], Tensor]) -> Array:
    @functools.cache
    def whole() -> Tensor:
        with naming_damage(file):
            return read_whole()

    return Array(shape, lambda index: whole()[index])


def _require_room(what: str, size: int) -> None:
    if size > free_memory(HOST):
        raise ValueError(f"{what} claims {format_bytes(size)}, more than memory holds")


def _open_safetensors(entry: Entry) -> dict[str, Array]:
    return arrays_of_header(entry.file, read_header(entry))


def arrays_of_header(file: Location, header: Header) -> dict[str, Array]:
    def array(placed: Placed) -> Array:
        def as_values(content: Any) -> Tensor:
            if len(content) == 0:
                return torch.empty(0, dtype=placed.dtype, device=HOST)
            is_aligned = content.ctypes.data % placed.dtype.itemsize == 0
            return to_tensor("it", content if is_aligned else content.copy()).view(placed.dtype)

        return _stored_by_row(file, placed.start, placed.shape, placed.dtype.itemsize, as_values)

    return {name: array(placed) for name, placed in header.tensors.items()}


def _refuse_pickle(entry: Entry) -> None:
    head = _bytes_at(entry.file, 0, min(entry.size, 128)).tobytes()
    if head.startswith(b"\x80") or b"'descr': '|O'" in head:
        raise ValueError(f"{entry.file} {_PICKLE}")


def _npy_header(stream: IO[bytes], name: str, size: int) -> tuple[tuple[int, ...], bool, Any]:
    """The shape, whether it is in Fortran's order, and the dtype."""
    is_old = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
    shape, is_transposed, dtype = read(stream)
    if not dtype.hasobject and not (min(shape, default=0) >= 0 and math.prod(shape) * dtype.itemsize <= size):
        raise ValueError(f"{name} claims the shape {shape}, which it does not hold")
    return shape, is_transposed, dtype


def _is_text(shape: tuple[int, ...], dtype: Any) -> bool:
    return dtype.kind in "US" and len(shape) == 1


def _open_npy(entry: Entry) -> dict[str, Array]:
    file = entry.file
    with file.open("rb") as stream:
        shape, is_transposed, dtype = _npy_header(stream, "it", entry.size)
        start = stream.tell()
    n_bytes = math.prod(shape) * dtype.itemsize
    if start + n_bytes > entry.size:
        raise ValueError(f"it claims the shape {shape}, which it does not hold")

    def whole() -> Any:
        return _bytes_at(file, start, n_bytes).view(dtype).reshape(shape, order="F" if is_transposed else "C")

    if _is_text(shape, dtype):
        array = replace(_read_once(file, shape, lambda: encoded(whole().tolist())), is_text=True)
    elif not is_transposed:
        array = _stored_by_row(file, start, shape, dtype.itemsize, lambda part: to_tensor("it", part.view(dtype)))
    elif isinstance(file, Url):
        _require_room("it", n_bytes)
        array = _read_once(file, shape, lambda: to_tensor("it", whole()))
    else:
        array = Array(shape, lambda index: to_tensor("it", np.array(whole()[index])), on_disk=True)
    return {UNNAMED: array}


def _open_npz(entry: Entry) -> dict[str, Array]:
    """Its members may be compressed, so each is read whole."""

    def read(member: zipfile.ZipInfo) -> Tensor:
        _require_room(member.filename.removesuffix(".npy"), member.file_size)
        with entry.file.open("rb") as stream, zipfile.ZipFile(stream) as archive, archive.open(member) as content:
            values = np.lib.format.read_array(content, allow_pickle=False)
        return encoded(values.tolist()) if values.dtype.kind in "US" else to_tensor("it", values)

    arrays = {}
    with entry.file.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            with archive.open(member) as content:
                shape, _, dtype = _npy_header(content, member.filename, member.file_size)
            if dtype.kind in "biuf" or _is_text(shape, dtype):
                array = _read_once(entry.file, shape, functools.partial(read, member))
                arrays[member.filename.removesuffix(".npy")] = replace(array, is_text=_is_text(shape, dtype))
    return arrays


def _open_pt(entry: Entry) -> dict[str, Array]:
    def array(name: str, values: Tensor | list[str]) -> Array:
        if isinstance(values, list):
            return replace(_read_once(entry.file, (len(values),), lambda: encoded(values)), is_text=True)
        if isinstance(entry.file, Url):
            return _read_once(entry.file, tuple(values.shape), lambda: to_tensor(name, values))

        def read(index: Index) -> Tensor:
            with naming_damage(entry.file):  # Mapped anew for each part, so that its pages do not pile up.
                return to_tensor(name, _load_pt(entry)[name])[index].clone()

        return Array(tuple(values.shape), read, on_disk=True)

    return {name: array(name, values) for name, values in _load_pt(entry).items()}


def _load_pt(entry: Entry) -> dict[str, Tensor | list[str]]:
    file = entry.file
    if isinstance(file, Url):
        _require_room("it", 2 * entry.size)
        content = torch.load(io.BytesIO(file.read_bytes()), map_location=HOST, weights_only=True)
    else:
        content = torch.load(file, map_location=HOST, weights_only=True, mmap=zipfile.is_zipfile(file))
    if isinstance(content, Tensor | list):
        content = {UNNAMED: content}
    if not isinstance(content, Mapping):
        raise ValueError(f"it holds a {type(content).__name__}, not a tensor or a dict with named tensors")

    tensors = {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    if any(tensor.numel() > entry.size + 2**24 for tensor in tensors.values()):
        raise ValueError("it claims far more elements than it has bytes")
    lengths = {tensor.shape[:1] for tensor in tensors.values()}
    found: dict[str, Tensor | list[str]] = dict(tensors)
    for name, value in content.items():  # A list with a value for each row, as of labels or ids, is an array too.
        if not isinstance(value, list | tuple) or (lengths and (len(value),) not in lengths):
            continue
        if value and all(isinstance(item, str) for item in value):
            found[str(name)] = list(value)
            continue
        with contextlib.suppress(TypeError):
            found[str(name)] = to_tensor("it", value)
    return found
