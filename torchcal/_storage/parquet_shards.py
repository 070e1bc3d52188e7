"""Turns the columns of a Parquet file into `Shard`s, and tensors into columns again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from torchcal._core.errors import RefusalError
from torchcal._storage.arrays import Array, as_array
from torchcal._storage.parquet import ParquetPart
from torchcal._storage.shard import ID_KEYS, Names, Shard
from torchcal._storage.text_arrays import encoded


def shards_of(part: ParquetPart, names: Names, with_ids: bool) -> Iterator[Shard]:
    """One for each batch of rows."""
    if len(part) == 0:
        return
    score_name = names.scores_among(part.schema.names, part.file)
    label_name = names.labels_among(part.names, part.file)
    weight_name = names.weights_among(part.schema.names, part.file)
    id_names = [name for name in part.names if with_ids and name.lower() in ID_KEYS]
    wanted = [name for name in (score_name, label_name, weight_name, *id_names) if name is not None]

    n_before = 0
    for columns in part.batches(wanted):
        if label_name in part.partition and columns[label_name][0].is_valid:
            columns[label_name] = _as_numbers_if_digits(columns[label_name])
        arrays = {name: _ids_of(columns[name]) for name in id_names}
        for name in (score_name, label_name, weight_name):
            if name is not None:
                arrays[name] = array_of(columns[name], f"Column {name!r} of {part.file}", n_before)
        scores = replace(arrays[score_name], holds_probs=score_name.lower() == "probs")
        others = {name.lower(): arrays[name] for name in id_names}
        yield Shard(str(part.file), scores, arrays.get(label_name or ""), arrays.get(weight_name or ""), others)
        n_before += scores.n_samples


def _as_numbers_if_digits(column: Any) -> Any:
    return column.cast(pa.int64()) if column[0].as_py().removeprefix("-").isdecimal() else column


def _ids_of(column: Any) -> Array:
    if pa.types.is_integer(column.type) and not column.null_count:
        return as_array("ids", column.to_numpy())
    return _text_array(["" if value is None else str(value) for value in column.to_pylist()])


def _text_array(texts: Sequence[str]) -> Array:
    return Array((len(texts),), encoded(texts).__getitem__, is_text=True)


def array_of(column: Any, what: str, n_before: int) -> Array:
    """A column of numbers, of text, or of lists of one length. `what` and `n_before` place a bad row, for its error."""
    shape = [len(column)]
    tensor_shape = getattr(column.type, "shape", None)  # Arrow's tensors are stored flat.
    while True:
        column = _plain(column)
        if column.null_count:
            raise _bad_row(what, "has no value", n_before, _first_of(column.is_null()), shape, "Drop such rows.")
        if not _is_list(column.type):
            break
        lengths = pc.list_value_length(column)
        is_other = pc.not_equal(lengths, lengths[0])
        if pc.any(is_other).as_py():
            remedy = "If the number of options varies, pad logits with -inf, and probabilities with 0."
            raise _bad_row(what, "has a list of another length", n_before, _first_of(is_other), shape, remedy)
        shape.append(lengths[0].as_py())
        column = column.flatten()

    if tensor_shape is not None:
        shape[1:] = tensor_shape

    if _is_text(column.type) and len(shape) == 1:
        return _text_array(column.to_pylist())
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        raise RefusalError(
            "bad_table",
            f"{what} must hold numbers or lists of them, but holds {column.type}. In Spark, vector_to_array turns a "
            "vector into a list.",
        )
    return replace(as_array(what, column.to_numpy(zero_copy_only=False).reshape(shape)), on_disk=True)


def _plain(column: Any) -> Any:
    if isinstance(column, pa.ExtensionArray):  # As Ray and Hugging Face wrap their tensors.
        column = column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def _first_of(flags: Any) -> int:
    return int(pc.index(flags, True).as_py())


def _bad_row(what: str, fault: str, n_before: int, place: int, shape: list[int], remedy: str) -> RefusalError:
    row = n_before + int(np.unravel_index(place, shape)[0])
    return RefusalError("bad_rows", f"{what} {fault} in row {row}. {remedy}")


def column_like(values: Tensor, kind: Any) -> Any:
    """A column of these values, in the kind of list that they came in."""
    column = pa.array(values.contiguous().view(-1).numpy())
    kind = getattr(kind, "storage_type", kind)
    for length in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
        if not pa.types.is_fixed_size_list(kind):
            column = column.cast(pa.list_(column.type.value_type))
    return column


def values_of(column: Any) -> Any:
    """As NumPy holds them, for `by` and `groups`. Equal texts are one object, so each row takes only 8 bytes."""
    column = _plain(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)
    if pa.types.is_integer(column.type) and column.null_count:  # NumPy would round them to floats.
        return np.array(column.to_pylist(), dtype=object)
    if not _is_text(column.type):
        return column.to_numpy(zero_copy_only=False)
    coded = column.dictionary_encode(null_encoding="encode")
    return np.array(coded.dictionary.to_pylist(), dtype=object)[coded.indices.to_numpy()]
