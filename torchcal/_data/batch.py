"""`Batch`: outputs and labels as they came, and how they become flat rows, with a copy only where strides force it."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, cast

import torch
from torch import Tensor

from torchcal._core.errors import NotFloatingError
from torchcal._core.linear_logits import LinearLogits, LinearRows
from torchcal._core.precision import is_free_to_read, is_masked, moved
from torchcal._data.spec import Layout, Shape, Spec, index_shapes, mismatch

Memory = Literal["whole", "borrowed", "ours", "volatile"]
"""Outputs are the caller's whole input, a part that is lent for the fit, our own copy, or may be reused."""

FlatRows = tuple[Tensor, Tensor, Tensor | None]
"""(n, K) scores with their labels and weights."""

HOST_BLOCK = 2**18
DEVICE_BLOCK = 2**25
"""Scores in a block that is worth its dispatches."""
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Batch:
    outputs: Tensor
    labels: Tensor | None
    weights: Tensor | None = None
    name: str = ""
    """The batch or file, for messages. Rows are counted from the first batch of the same name."""
    memory: Memory = "volatile"
    from_file: bool = False
    continues: bool = False
    """Its one sample began in the batch before."""
    lengths: list[int] | int | None = None
    """Where the rows of several samples come flat, how many each has."""
    ignore_index: int | None = None
    """In place of the spec's, where we made the labels out of names or NaNs."""
    holds_probs: bool = False
    """The outputs came under the key "probs"."""
    parts: list[tuple[str, int]] | None = None
    """If it was joined from several: the name of each, and its number of samples."""


def block_size(device: torch.device, max_memory: int | None = None) -> int:
    """How many scores small batches are joined into. Joining holds them twice, so a tight budget allows fewer."""
    size = HOST_BLOCK if device.type == "cpu" else DEVICE_BLOCK
    return min(size, max_memory // 32) if max_memory else size


def check_floating(outputs: Tensor) -> None:
    if outputs.dtype not in _FLOATS:
        raise NotFloatingError(
            f"The outputs must be float16, bfloat16, float32 or float64, but are {outputs.dtype}. "
            "Convert them with .float(), and check that outputs and labels are not swapped."
        )


def as_linear_rows(batch: Batch, logits: LinearLogits, spec: Spec) -> Batch:
    """The batch as flat rows whose logits are still not computed, or with computed logits where that saves nothing."""
    shape = tuple(logits.shape)
    has_classes_last = (spec.class_dim or -1) in (-1, len(shape) - 1)
    if spec.inputs == "probs" or not has_classes_last:
        raise ValueError("LinearLogits are logits with their classes last. Leave inputs and class_dim out.")
    if _must_be_computed(shape, batch.labels, spec):
        return replace(batch, outputs=logits.materialize())
    _check_linear_shapes(batch, shape)

    rows = cast(Tensor, LinearRows(logits))
    rows_per_sample = math.prod(shape[1:-1])
    weights = _flat_weights(batch.weights, rows_per_sample)
    labels = None if batch.labels is None else batch.labels.flatten()
    return replace(batch, outputs=rows, labels=labels, weights=weights, lengths=batch.lengths or rows_per_sample)


def _must_be_computed(shape: Shape, labels: Tensor | None, spec: Spec) -> bool:
    """Whether the labels have a value for each logit, and so take as much memory as the logits would."""
    has_one_score = len(shape) == 1 or shape[-1] == 1
    has_soft_labels = labels is not None and labels.shape == shape
    return has_one_score or has_soft_labels or spec.task == "multilabel"


def _check_linear_shapes(batch: Batch, shape: Shape) -> None:
    row_shapes = index_shapes(shape, len(shape) - 1)
    if batch.labels is not None and batch.labels.shape not in row_shapes:
        raise mismatch(shape, tuple(batch.labels.shape))
    if batch.weights is not None and batch.weights.shape not in (shape[:1], *row_shapes):
        given = tuple(batch.weights.shape)
        raise ValueError(f"weights must have the shape {shape[:1]} or {shape[:-1]}, but have {given}.")


def _flat_weights(weights: Tensor | None, rows_per_sample: int) -> Tensor | None:
    if weights is None:
        return None
    if weights.ndim == 1:  # There is one for each sample.
        return weights.repeat_interleave(rows_per_sample)
    return weights.flatten()


def flat_pieces(batch: Batch, layout: Layout) -> list[FlatRows]:
    """The batch as (n, K) scores with their labels and weights. Most are in that form already."""
    outputs = batch.outputs
    if batch.labels is not None and batch.weights is None and not layout.sigmoid:
        is_flat = outputs.shape[1:] == (layout.n_classes,) and batch.labels.shape == outputs.shape[:1]
        if is_flat:
            return [(outputs, moved(batch.labels, outputs.device), None)]

    shape = tuple(outputs.shape)
    axis = layout.axis_in(shape)
    scores = _scores_with_classes_last(outputs, axis)
    if batch.labels is None:
        labels = _placeholder_labels(scores, layout)
    else:
        labels = _labels_with_classes_last(moved(batch.labels, outputs.device), shape, axis, layout)
    weights = None
    if batch.weights is not None:
        weights_shape = scores.shape if layout.sigmoid else scores.shape[:-1]
        weights = _expanded_weights(moved(batch.weights, outputs.device), shape, axis, weights_shape)
    return list(_as_rows(scores, labels, weights))


def _scores_with_classes_last(outputs: Tensor, axis: int | None) -> Tensor:
    """A view. Binary outputs with no class axis get one of size 1."""
    if axis is None:
        return outputs[..., None]
    if axis == outputs.ndim - 1:
        return outputs
    return outputs.movedim(axis, -1)


def _placeholder_labels(scores: Tensor, layout: Layout) -> Tensor:
    """For outputs that came without labels: some that break no rule. The top class is the last to be masked."""
    if isinstance(scores, LinearRows):
        return torch.zeros_like(scores.places)
    if layout.sigmoid:
        return torch.zeros_like(scores)
    if is_free_to_read(scores) and not is_masked(scores[..., 0]).any():  # argmax costs more than all the checks.
        return scores.new_zeros(scores.shape[:-1], dtype=torch.int64)
    return scores.argmax(-1)


def _labels_with_classes_last(labels: Tensor, shape: Shape, axis: int | None, layout: Layout) -> Tensor:
    aligned = _like_scores(labels, shape, axis)
    if aligned is None and layout.task != "multilabel":
        aligned = _without_class_axis(labels, shape, axis)
    if aligned is None:
        raise mismatch(shape, tuple(labels.shape))
    return aligned


def _expanded_weights(given: Tensor, shape: Shape, axis: int | None, wanted: Shape) -> Tensor:
    """A view of the `wanted` shape, from weights for each sample, for each row or for each label."""
    weights = given if given.shape == shape[:1] else _like_scores(given, shape, axis)
    if weights is None:
        weights = _without_class_axis(given, shape, axis)
    if weights is None or weights.ndim > len(wanted):
        raise ValueError(
            f"weights must have one value for each sample or for each label, but have shape "
            f"{tuple(given.shape)} for outputs of shape {shape}."
        )
    new_axes = [None] * (len(wanted) - weights.ndim)
    return weights[(..., *new_axes)].expand(wanted)


def _like_scores(values: Tensor, shape: Shape, axis: int | None) -> Tensor | None:
    """Values with one entry for each score, with the class axis last. None if they have another shape."""
    if axis is None:  # With no class axis, axes of size 1 mean nothing: (n, 1) labels suit (n,) outputs.
        is_same = [size for size in values.shape if size != 1] == [size for size in shape if size != 1]
        return values.reshape(*shape, 1) if is_same else None
    return values.movedim(axis, -1) if values.shape == shape else None


def _without_class_axis(values: Tensor, shape: Shape, axis: int | None) -> Tensor | None:
    """Values with one entry for each row, which may have a class axis of size 1. None if they have another shape."""
    if axis is None:
        return None
    without_axis, with_axis = index_shapes(shape, axis)
    if values.shape == without_axis:
        return values
    if values.shape == with_axis:
        return values.reshape(without_axis)
    return None


def _as_rows(scores: Tensor, labels: Tensor, weights: Tensor | None) -> Iterator[FlatRows]:
    """Merge all axes before the classes into one: as a view, or as a view of each large sample, or as a copy."""
    if scores.ndim == 2:
        yield scores, labels, weights
        return

    width = scores.shape[-1]
    rows = None
    with contextlib.suppress(RuntimeError):  # The strides may not allow a view.
        rows = scores.view(-1, width)
    if rows is None and scores[0].numel() >= block_size(scores.device):
        # One image of (N, K, H, W) is a class-major matrix as it lies.
        for sample in range(len(scores)):
            own_weights = None if weights is None else weights[sample]
            yield from _as_rows(scores[sample], labels[sample], own_weights)
        return

    def flat(values: Tensor) -> Tensor:
        return values.reshape(-1, width) if values.ndim == scores.ndim else values.reshape(-1)

    if rows is None:
        rows = flat(scores)
    yield rows, flat(labels), None if weights is None else flat(weights)
