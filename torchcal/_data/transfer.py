"""Brings batches, as plain tensors, to the device that does the work."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch

from torchcal._core.linear_logits import LinearLogits, LinearRows
from torchcal._core.precision import moved
from torchcal._core.sharded import gathered, is_replica, is_sharded, ranks_with_same_rows, rows_like, splits_rows
from torchcal._data.batch import Batch


def unsharded(batch: Batch, group: Any) -> tuple[Batch, bool]:
    """The batch with no DTensor, and whether a lower rank of the group has the same rows, and so counts them.

    Where other ranks read rows too, this one keeps only its own of a DTensor's.
    """
    if not (is_sharded(batch.outputs) or is_sharded(batch.labels)):
        return batch, False
    keep_rows = splits_rows(batch.outputs, group)
    labels = rows_like(batch.labels, batch.outputs, keep_rows)
    weights = rows_like(batch.weights, batch.outputs, keep_rows)
    plain = replace(batch, outputs=gathered(batch.outputs, keep_rows), labels=labels, weights=weights)
    return plain, is_replica(ranks_with_same_rows(batch.outputs, keep_rows), group)


def on_device(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """From the host to a GPU, each batch travels while the one before it is worked on."""
    stream = _copy_stream(device) if device.type == "cuda" else None
    in_flight: list[tuple[Batch, torch.cuda.Event]] = []
    heads: dict[object, tuple[LinearLogits, LinearLogits]] = {}
    for batch in batches:
        if isinstance(logits := batch.outputs, LinearLogits):
            # The head travels once. Its original is kept, so that no other takes its address.
            if (key := LinearRows(logits[:0]).head()) not in heads:
                heads = {key: (logits[:0], logits[:0].to(device))}
            batch = replace(batch, outputs=cast(Any, heads[key][1]._with(hidden=moved(logits.hidden, device))))
        elif stream is not None and batch.outputs.device.type == "cpu":
            in_flight.append(_send(batch, stream))
            if len(in_flight) > 1:
                yield _receive(*in_flight.pop(0))
            continue
        if in_flight:
            yield _receive(*in_flight.pop())
        if batch.outputs.device != device:
            batch = _owning(batch, batch.outputs.to(device))
        yield batch
    if in_flight:
        yield _receive(*in_flight.pop())


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device: the allocator keeps freed memory for the stream that it was used on."""
    return torch.cuda.Stream(device)


def _send(batch: Batch, stream: torch.cuda.Stream) -> tuple[Batch, torch.cuda.Event]:
    with torch.cuda.stream(stream):
        outputs = moved(batch.outputs, stream.device)
    return _owning(batch, outputs), stream.record_event()


def _owning(batch: Batch, copied_outputs: torch.Tensor) -> Batch:
    # The producer may reuse its tensors while we still hold this batch.
    labels, weights = (None if part is None else part.clone() for part in (batch.labels, batch.weights))
    return replace(batch, outputs=copied_outputs, labels=labels, weights=weights, memory="ours", from_file=False)


def _receive(batch: Batch, copied: torch.cuda.Event) -> Batch:
    stream = torch.cuda.current_stream(batch.outputs.device)
    stream.wait_event(copied)
    batch.outputs.record_stream(stream)
    return batch
