"""Turns a DTensor, as FSDP2 and tensor parallelism make, into a plain tensor. Every rank of its mesh must call."""

from typing import Any

import torch.distributed as dist

from torchcal._core.linear_logits import LinearLogits


def is_sharded(values: Any) -> bool:
    parts = values._tensors().values() if isinstance(values, LinearLogits) else [values]
    return any(hasattr(part, "placements") for part in parts)


def is_under_fsdp(module: Any) -> bool:
    """Its parameters are then this rank's pieces."""
    return getattr(module, "_is_fsdp_managed_module", False)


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
    rows = _rows_of(outputs)
    values = gathered(values, keep_rows)
    if values is None or not (keep_rows and is_sharded(rows)) or values.shape[:1] != rows.shape[:1]:
        return values
    for axis, placement in enumerate(rows.placements):
        if placement.is_shard(0):
            chunks, place = values.chunk(rows.device_mesh.size(axis)), rows.device_mesh.get_local_rank(axis)
            values = chunks[place] if place < len(chunks) else values[:0]
    return values


def splits_rows(outputs: Any, group: Any) -> bool:
    """The `keep_rows` for a sum over this group: a rank may keep to its own rows if the others' are added too."""
    if group is None:
        return False
    rows = _rows_of(outputs)
    if not is_sharded(rows):
        return True
    members = set(dist.get_process_group_ranks(group))
    row_axes = [axis for axis, placement in enumerate(rows.placements) if placement.is_shard(0)]
    return members.issuperset(_ranks_along(rows.device_mesh, row_axes))


def ranks_with_same_rows(outputs: Any, keep_rows: bool = False) -> list[int]:
    """The global ranks that `gathered` leaves with this rank's rows. Empty for a plain tensor, which does not say."""
    rows = _rows_of(outputs)
    if not is_sharded(rows):
        return []
    gathered_axes = [axis for axis, own in enumerate(rows.placements) if not (keep_rows and own.is_shard(0))]
    return _ranks_along(rows.device_mesh, gathered_axes)


def is_replica(ranks_with_rows: list[int], group: Any) -> bool:
    """Whether a lower rank of the group has this rank's rows too, and so is the one that counts them."""
    if group is None or not ranks_with_rows:
        return False
    members = set(dist.get_process_group_ranks(group))
    return min(members.intersection(ranks_with_rows)) < dist.get_rank()


def _rows_of(outputs: Any) -> Any:
    """A sharded head says nothing of the rows: under FSDP2 each rank has hidden states of its own."""
    return outputs.hidden if isinstance(outputs, LinearLogits) else outputs


def _ranks_along(mesh: Any, axes: list[int]) -> list[int]:
    """The global ranks whose place in the mesh differs from this rank's on these axes alone."""
    index = tuple(slice(None) if axis in axes else place for axis, place in enumerate(mesh.get_coordinate()))
    ranks: list[int] = mesh.mesh[index].flatten().tolist()
    return ranks
