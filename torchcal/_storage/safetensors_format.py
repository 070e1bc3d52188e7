"""The layout of a safetensors file: 8 bytes of length, a JSON header, and the tensors' bytes end to end.

The library reads only local files, and writes only tensors that are in memory whole. A shard is read from any store a
range of bytes at a time, and is written as its rows are computed.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchcal._storage.locations import Entry, Url

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LONGEST_HEADER = 10**8
"""The format's own limit."""
_USUAL_HEADER = 4096
"""One request for so many bytes nearly always holds the whole header."""


class Placed(NamedTuple):
    """Where a tensor lies in its file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int


class Header(NamedTuple):
    tensors: dict[str, Placed]
    metadata: dict[str, str]


class Streamed(NamedTuple):
    """A tensor to be written, whose parts follow each other along axis 0 and need not exist yet."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Iterable[Tensor]

    @staticmethod
    def of(*parts: Tensor) -> "Streamed":
        return Streamed(parts[0].dtype, (sum(map(len, parts)), *parts[0].shape[1:]), parts)

    @staticmethod
    def lazily(n_rows: int, parts: Iterator[Tensor]) -> "Streamed":
        """Only the first part is made now."""
        first = next(parts)
        return Streamed(first.dtype, (n_rows, *first.shape[1:]), itertools.chain([first], parts))

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(entry: Entry) -> Header:
    """It raises a ValueError unless the header accounts for every byte of the file."""
    start = _first_bytes(entry, _USUAL_HEADER)
    data_start = 8 + int.from_bytes(start[:8], "little")
    if data_start > min(entry.size, _LONGEST_HEADER):
        raise ValueError("it has no whole safetensors header")
    if data_start > len(start):
        start = _first_bytes(entry, data_start)
    try:
        return _parsed(json.loads(start[8:data_start]), data_start, entry.size)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its header is not valid: {error!r}") from error


def _first_bytes(entry: Entry, count: int) -> bytes:
    if isinstance(entry.file, Url):
        return entry.file.read_bytes(0, min(count, entry.size))
    with entry.file.open("rb") as stream:
        return stream.read(count)


def _parsed(fields: dict[str, Any], data_start: int, file_size: int) -> Header:
    metadata = dict(fields.pop("__metadata__", None) or {})
    tensors = {}
    n_bytes = 0
    for name, field in sorted(fields.items(), key=lambda item: item[1]["data_offsets"]):
        placed = Placed(DTYPES[field["dtype"]], tuple(field["shape"]), data_start + n_bytes)
        end = n_bytes + math.prod(placed.shape) * placed.dtype.itemsize
        if field["data_offsets"] != [n_bytes, end] or not all(type(size) is int and size >= 0 for size in placed.shape):
            raise ValueError(f"{name} claims the shape {placed.shape}, which it does not hold")
        tensors[name] = placed
        n_bytes = end
    if data_start + n_bytes != file_size:
        raise ValueError(f"it has {file_size} bytes, where its header accounts for {data_start + n_bytes}")
    return Header(tensors, metadata)


def write_streamed(
    write: Callable[[Any], object], tensors: Mapping[str, Streamed], metadata: Mapping[str, str]
) -> None:
    write(_header_for(tensors, metadata))
    for _, tensor in _in_order(tensors):
        n_bytes = 0
        for part in tensor.parts:
            write(bytes_of(part).numpy().data)
            n_bytes += part.nbytes
        assert n_bytes == tensor.n_bytes, "The parts do not add up to the shape in the header."


def size_of(tensors: Mapping[str, Streamed], metadata: Mapping[str, str]) -> int:
    return len(_header_for(tensors, metadata)) + sum(tensor.n_bytes for tensor in tensors.values())


def _in_order(tensors: Mapping[str, Streamed]) -> list[tuple[str, Streamed]]:
    """With the widest dtypes first, each tensor starts at a multiple of its own size."""
    return sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)


def _header_for(tensors: Mapping[str, Streamed], metadata: Mapping[str, str]) -> bytes:
    fields: dict[str, Any] = {"__metadata__": dict(metadata)}
    start = 0
    for name, tensor in _in_order(tensors):
        offsets = [start, start + tensor.n_bytes]
        fields[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        start += tensor.n_bytes
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def bytes_of(values: Tensor) -> Tensor:
    """Flat uint8, and a view where the strides allow."""
    dense = values.resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
