"""Reads tensors, memory maps and shards a page at a time."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from torchcal._core.errors import RefusalError
from torchcal._core.precision import HOST
from torchcal._data.batch import Batch, Memory
from torchcal._data.reader import Reader
from torchcal._data.spec import Shape, mismatch
from torchcal._data.stored import as_stored
from torchcal._storage.array_shards import open_column
from torchcal._storage.arrays import Array, Index, as_array
from torchcal._storage.locations import located
from torchcal._storage.shard import Shard
from torchcal._storage.shards import Shards, pieces_of
from torchcal._storage.text_arrays import decoded

HOST_PAGE = 2**23
_DEVICE_PAGE = 2**27
"""Scores in a page."""
_SMALLEST_PAGE = 2**12
_MAPPED_PAGE = 2**25
"""For logits that a kernel reads where they lie, so that nothing is copied of a page."""


def stored_shards(data: Any, labels: Any, weights: Any, with_ids: bool = False) -> Callable[[], Iterator[Shard]]:
    """One array or many files as shards, with labels and weights that were passed apart shared out."""
    data = as_stored(data)
    columns = {"labels": column_array("labels", labels), "weights": column_array("weights", weights)}
    if not isinstance(data, Shards):
        if isinstance(data, list | tuple):  # Python's 4 and 4.0 are the same logit.
            data = as_array("data", data).read(()).double()
        shard = Shard("", as_array("data", data), columns["labels"], columns["weights"])
        return lambda: iter([shard])
    if weights is None:
        data._require_no_stray_weights()
    given = {role: array for role, array in columns.items() if array is not None}
    return partial(_with_columns, data, given, with_ids)


def column_array(role: str, values: Any) -> Array | None:
    if isinstance(values, str | os.PathLike):
        return open_column(located(values), role)
    return None if values is None else as_array(role, values)


def _with_columns(shards: Shards, columns: dict[str, Array], with_ids: bool) -> Iterator[Shard]:
    """Give each shard its own rows of the labels and weights that were passed apart."""
    if len(shards.files) == 1 and not shards._is_slow_to_read():
        # Nothing to share out, so an error can give the shapes as they are.
        yield from (shard._replace(**columns) for shard in shards._opened(with_ids))  # type: ignore[arg-type]
        return
    start = 0
    for shard in shards._opened(with_ids):
        count = shard.scores.n_samples
        own: dict[str, Any] = {role: array.rows(start, count) for role, array in columns.items()}
        yield shard._replace(**own)
        start += count
    for role, array in columns.items():
        if array.shape[:1] != (start,):
            raise ValueError(
                f"{role} must have the {start} rows of {shards._shown_path()}, but have shape {array.shape}."
            )


def pages_of(shard: Shard, reader: Reader, max_memory: int | None, whole_samples: bool) -> Iterator[Batch]:
    page_size = _page_size(shard.scores.device == HOST, max_memory)
    # Hidden states, and logits below the resolution of their masks, are later made into rows a tile at a time.
    is_below_masks = shard.labels is not None and reader.settle_for_masks(shard.scores.shape, shard.labels.shape)
    if shard.scores.linear is not None or is_below_masks:
        for piece in pieces_of(shard, 4 * page_size):
            yield _read_page(piece, None, (slice(None),))
        return
    axis = _checked_class_axis(shard, reader)
    is_read_in_place = shard.scores.is_mapped and reader.defers_checks and not reader.layout.sigmoid
    if is_read_in_place and max_memory is None and reader.spec.inputs == "logits" and not shard.scores.holds_probs:
        page_size = _MAPPED_PAGE
    for index in _page_indices(shard.scores.shape, axis, page_size, whole_samples):
        yield _read_page(shard, axis, index)


def _checked_class_axis(shard: Shard, reader: Reader) -> int | None:
    """Check the shapes of the whole shard, so that an error gives those and not a page's, and names the file."""
    shape = shard.scores.shape
    label_shape = None if shard.labels is None else shard.labels.shape
    try:
        axis = reader.settle(shape, label_shape).axis_in(shape)
        if label_shape is not None and label_shape[:1] != shape[:1]:
            raise mismatch(shape, label_shape)
        if shard.weights is not None and shard.weights.shape[:1] != shape[:1]:
            raise ValueError(f"weights must have {shape[0]} rows, but have shape {shard.weights.shape}.")
    except ValueError as error:
        code = getattr(error, "code", "shape")
        message = f"{shard.name}: {error}" if shard.name else str(error)
        raise RefusalError(code, message) from None
    return axis


def _page_size(on_host: bool, max_memory: int | None) -> int:
    elements = HOST_PAGE if on_host else _DEVICE_PAGE
    if max_memory is None:
        return elements
    return max(_SMALLEST_PAGE, min(elements, max_memory // 16))


def _page_indices(shape: Shape, axis: int | None, elements: int, whole_samples: bool) -> Iterator[Index]:
    """Each page is some whole samples, or a part of one that is cut along its first long axis but the classes'."""
    per_sample = math.prod(shape[1:])
    cut_axis = next((other for other in range(1, len(shape)) if other != axis and shape[other] > 1), None)
    if per_sample <= elements or cut_axis is None or whole_samples:
        step = max(1, elements // per_sample)
        for start in range(0, shape[0], step):
            yield (slice(start, min(start + step, shape[0])),)
        return

    # One sequence or volume can be gigabytes, so it is split as well.
    length = shape[cut_axis]
    step = max(1, elements * length // per_sample)
    for sample in range(shape[0]):
        for start in range(0, length, step):
            yield _part_of_sample(slice(sample, sample + 1), cut_axis, slice(start, min(start + step, length)))


def _part_of_sample(sample: slice, cut_axis: int, cut: slice) -> Index:
    axes_between = [slice(None)] * (cut_axis - 1)
    return (sample, *axes_between, cut)


def _read_page(shard: Shard, axis: int | None, index: Index) -> Batch:
    scores = shard.scores
    outputs: Any = scores.read(index) if scores.linear is None else scores.linear(index)
    labels: Any = _read_beside(shard.labels, scores.shape, axis, index)
    if shard.labels is not None and shard.labels.is_text:  # They are names of classes, which the caller looks up.
        labels = np.array(decoded(labels))
    return Batch(
        outputs=outputs,
        labels=labels,
        weights=_read_beside(shard.weights, scores.shape, axis, index),
        name=shard.name,
        memory=_memory_of(scores),
        from_file=scores.on_disk,
        continues=len(index) > 1 and index[-1].start > 0,
        holds_probs=scores.holds_probs,
    )


def _memory_of(scores: Array) -> Memory:
    if scores.is_mapped:
        return "volatile"
    return "ours" if scores.on_disk else "borrowed"


def _read_beside(array: Array | None, shape: Shape, axis: int | None, index: Index) -> Tensor | None:
    """The labels or weights that belong to the page `index` of scores of this shape and class axis."""
    if array is None:
        return None
    has_whole_samples = len(index) == 1
    if has_whole_samples or math.prod(array.shape[1:]) == 1:
        return array.read(index[:1])

    # Labels and weights may lack the class axis, or have it with a size of 1, so their cut may be on another axis.
    first = 2 if axis == 1 and len(array.shape) == len(shape) else 1
    cut_axis = next((other for other in range(first, len(array.shape)) if array.shape[other] > 1), None)
    if cut_axis is None or array.shape[cut_axis] != shape[len(index) - 1]:
        raise mismatch(shape, array.shape)
    return array.read(_part_of_sample(index[0], cut_axis, index[-1]))
