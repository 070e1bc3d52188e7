"""Copies runs of small, flat batches on the host into one, before a reader spends any time on each."""

import ctypes
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchcal._core.precision import HOST, is_free_to_read
from torchcal._data.batch import Batch, block_size
from torchcal._data.reader import POLLS

_MOST_SCORES, _MOST_BATCHES = 2**22, 1024


class _Run:
    """It has room for so many samples. Each batch is copied as it comes, since its memory may then be reused."""

    def __init__(self, first: Batch, room: int) -> None:
        self.room = room
        self._holds_probs = first.holds_probs
        self._arrays = [_empty((room, *part.shape[1:]), part.dtype) for part in _tensors_of(first)]
        self._parts: list[tuple[str, int]] = []
        self._end = 0

    def add(self, batch: Batch, count: int) -> None:
        for array, values in zip(self._arrays, _tensors_of(batch), strict=True):
            _copy(values, array, self._end)
        self._parts.append((batch.name, count))
        self._end += count
        self.room -= count

    def as_batch(self) -> Batch:
        arrays = [array[: self._end] for array in self._arrays]
        if self.room > self._end / 8:  # The rows may be kept, and the spare room must not.
            arrays = [array.clone() for array in arrays]
        weights = arrays[2] if len(arrays) > 2 else None
        return Batch(arrays[0], arrays[1], weights, memory="ours", holds_probs=self._holds_probs, parts=self._parts)


def in_runs(batches: Iterator[Batch], max_memory: int | None, are_kept: bool) -> Iterator[Batch]:
    """The first batch of each form comes by itself, so that its shapes are those that settle the layout or are refused.

    A run ends where a stream is polled, so that a long job still fails early. Batches that `are_kept` and may be
    reused must be copied anyway, so larger ones of those are joined too.
    """
    most_scores = min(_MOST_SCORES, max_memory // 32) if max_memory else _MOST_SCORES
    largest = block_size(HOST, max_memory) // 2
    run, last_form = None, None
    for n_before, batch in enumerate(batches):
        must_be_copied = are_kept and batch.memory == "volatile" and max_memory is None
        form = _form_of(batch, most_scores // 4 if must_be_copied else largest)
        is_like_last = form is not None and form == last_form
        last_form = form
        count = batch.outputs.shape[0] if is_like_last else 0
        if run is not None and (not is_like_last or count > run.room):
            yield run.as_batch()
            run = None
        if not is_like_last:
            yield batch
            continue

        if run is None:
            until_poll = min([poll - n_before for poll in POLLS if poll > n_before], default=_MOST_BATCHES)
            run = _Run(batch, count * min(until_poll, most_scores // batch.outputs.numel()))
        run.add(batch, count)
        if run.room == 0 or n_before + 1 in POLLS:
            yield run.as_batch()
            run = None
    if run is not None:
        yield run.as_batch()


def _form_of(batch: Batch, largest: int) -> list[object] | None:
    """What batches must share to be joined; None if this one cannot be."""
    outputs = batch.outputs
    if not is_free_to_read(outputs) or batch.labels is None or batch.lengths is not None:
        return None
    if not (0 < outputs.ndim <= 2 and 0 < outputs.numel() <= largest):
        return None
    form: list[object] = [batch.holds_probs]
    for values in _tensors_of(batch):
        shape = values.shape
        if type(values) is not Tensor or not values.is_cpu or not shape or shape[0] != outputs.shape[0]:
            return None
        form += [values.dtype, *shape[1:]]
    return form


def _tensors_of(batch: Batch) -> tuple[Tensor, ...]:
    assert batch.labels is not None
    return (batch.outputs, batch.labels) if batch.weights is None else (batch.outputs, batch.labels, batch.weights)


def _copy(values: Tensor, array: Tensor, start: int) -> None:
    if values.is_contiguous() and not values.is_neg():  # torch would take longer to wake its threads than to copy.
        ctypes.memmove(array.data_ptr() + start * array.stride(0) * array.itemsize, values.data_ptr(), values.nbytes)
    else:
        array[start : start + len(values)] = values


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks the system for huge pages. Fresh small ones would cost several times the copy."""
    memory = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)
