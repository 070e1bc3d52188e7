"""Writes arrays that arrive in parts to one file."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchcal._storage.arrays import write_safetensors
from torchcal._storage.atomic import atomic_path

Parts = Iterable[Mapping[str, Tensor]]


def write_arrays(path: Path, parts: Parts, main: str) -> None:
    """Join the parts along their rows. A .npy file is streamed, and holds only the `main` array."""
    suffix = path.suffix.lower()
    with atomic_path(path) as temporary:
        if suffix == ".safetensors":
            write_safetensors(temporary, _joined(parts))
            return
        with temporary.open("wb") as stream:
            if suffix == ".npy":
                _stream_npy(stream, (part[main] for part in parts))
            elif suffix == ".npz":
                np.savez(stream, **{name: _as_numpy(values) for name, values in _joined(parts).items()})  # type: ignore[arg-type]
            else:
                # Through memory, since torch's own writer reports a full disk as an internal error.
                content = io.BytesIO()
                torch.save(_joined(parts), content)
                stream.write(content.getbuffer())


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
    stream.seek(0)
    np.lib.format.write_array_header_1_0(stream, header)
