"""Writes arrays that arrive in parts to one file, with a mark that readers do not see."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchcal._storage.atomic import atomic_path
from torchcal._storage.locations import entry_of
from torchcal._storage.safetensors_format import read_header

Parts = Iterable[Mapping[str, Tensor]]

_MARK = "torchcal apply"
_ZIP_COMMENT = len(_MARK).to_bytes(2, "little") + _MARK.encode()
_NPY_END, _MARKED_NPY_END = b"), }   ", b"),    }"
"""A .npy header has no field to spare, so three spaces of its padding go before the closing brace."""
_HEADER_BYTES = 1024


def write_arrays(path: Path, parts: Parts, main: str) -> None:
    """Join the parts along their rows. A .npy file is streamed, and holds only the `main` array."""
    suffix = path.suffix.lower()
    with atomic_path(path) as temporary:
        if suffix == ".safetensors":
            temporary.write_bytes(safetensors.torch.save(_joined(parts), {"written_by": _MARK}))
            return
        with temporary.open("wb") as stream:
            if suffix == ".npy":
                _stream_npy(stream, (part[main] for part in parts))
                return
            if suffix == ".npz":
                np.savez(stream, **{name: _as_numpy(values) for name, values in _joined(parts).items()})  # type: ignore[arg-type]
            else:
                # Through memory, since torch's own writer reports a full disk as an internal error.
                content = io.BytesIO()
                torch.save(_joined(parts), content)
                stream.write(content.getbuffer())
            # Both are zip archives, which end with the length of an empty comment.
            stream.seek(-2, os.SEEK_END)
            stream.write(_ZIP_COMMENT)


def is_marked(path: Path) -> bool:
    """Whether `write_arrays` wrote this file. One that was loaded and saved again has lost the mark."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        try:
            return read_header(entry_of(path)).metadata.get("written_by") == _MARK
        except ValueError:
            return False
    with path.open("rb") as stream:
        if suffix == ".npy":
            header = stream.read(_HEADER_BYTES)
            return header.startswith(np.lib.format.MAGIC_PREFIX) and _MARKED_NPY_END in header
        stream.seek(max(0, path.stat().st_size - len(_ZIP_COMMENT)))
        return stream.read() == _ZIP_COMMENT


def _uneven(name: str) -> ValueError:
    return ValueError(f"The shards' {name} differ in shape or precision, and fit no one array. Write a folder.")


def _joined(parts: Parts) -> dict[str, Tensor]:
    kept = list(parts)
    for name in {name for part in kept for name in part}:
        if any(name not in part or part[name].shape[1:] != kept[0][name].shape[1:] for part in kept):
            raise _uneven(name)
    return {name: torch.cat([part[name] for part in kept]) for name in kept[0]}


def _as_numpy(values: Tensor) -> NDArray[Any]:
    return np.ascontiguousarray((values.float() if values.dtype == torch.bfloat16 else values).numpy())


def _stream_npy(stream: IO[bytes], parts: Iterable[Tensor]) -> None:
    header: dict[str, Any] = {}
    for part in map(_as_numpy, parts):
        if not header:
            header = {"descr": part.dtype.str, "fortran_order": False, "shape": (0, *part.shape[1:])}
            np.lib.format.write_array_header_1_0(stream, header)
        if (part.dtype.str, part.shape[1:]) != (header["descr"], header["shape"][1:]):
            raise _uneven("scores")
        stream.write(part.data)
        header["shape"] = (header["shape"][0] + len(part), *part.shape[1:])
    # NumPy pads its header so that the number of rows can grow in place.
    final = io.BytesIO()
    np.lib.format.write_array_header_1_0(final, header)
    stream.seek(0)
    stream.write(final.getvalue().replace(_NPY_END, _MARKED_NPY_END))
