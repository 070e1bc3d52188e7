"""Turns a DTensor, as FSDP2 and tensor parallelism make, into a plain tensor. Every rank of its mesh must call."""

from typing import Any

from torchcal._core.linear_logits import LinearLogits


def is_sharded(values: Any) -> bool:
    parts = values._tensors().values() if isinstance(values, LinearLogits) else [values]
    return any(hasattr(part, "placements") for part in parts)


def gathered(values: Any, keep_rows: bool = False) -> Any:
    """With all its classes and features. With `keep_rows`, a rank keeps only its own part of the first axis."""
    if isinstance(values, LinearLogits):
        parts = values._tensors().items()
        return values._with(**{name: gathered(part, keep_rows and name == "hidden") for name, part in parts})
    if not is_sharded(values):
        return values
    from torch.distributed.tensor import Replicate

    wanted = [own if keep_rows and own.is_shard(0) else Replicate() for own in values.placements]
    local = values.detach().redistribute(placements=wanted).to_local()
    return local.wait() if hasattr(local, "wait") else local


def rows_like(values: Any, outputs: Any, keep_rows: bool) -> Any:
    """Labels or weights for the rows that `gathered` leaves of the outputs, whether they came whole or split."""
    rows: Any = outputs.hidden if isinstance(outputs, LinearLogits) else outputs
    values = gathered(values, keep_rows)
    if values is None or not (keep_rows and is_sharded(rows)) or values.shape[:1] != rows.shape[:1]:
        return values
    for axis, placement in enumerate(rows.placements):
        if placement.is_shard(0):
            chunks, place = values.chunk(rows.device_mesh.size(axis)), rows.device_mesh.get_local_rank(axis)
            values = chunks[place] if place < len(chunks) else values[:0]
    return values
