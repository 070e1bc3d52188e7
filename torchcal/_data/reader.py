"""Cuts batches of any shape into validated blocks of rows, copying only where strides force it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import warn
from torchcal._core.precision import moved
from torchcal._data.checks import RowError, checked_block, resembles_probabilities
from torchcal._data.layout import Contract, Layout, Shape, find_layout, index_shapes, mismatch

BINARY_EVIDENCE = 32
"""So many binary "logits" must all lie in [0, 1] before anything but a fit suspects them."""

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WORTH_A_BLOCK = 2**18


@dataclass(frozen=True)
class Batch:
    outputs: Tensor
    labels: Tensor | None
    weights: Tensor | None = None
    name: str = ""
    """The batch or file, for messages. Rows are counted from the first batch of the same name."""
    memory: Literal["lent", "ours", "volatile"] = "volatile"
    """Whose the outputs are: the caller's for the whole fit, a copy of our own, or liable to be reused."""
    from_file: bool = False


class Reader:
    """Settles the layout on the first batch, and holds later ones to it."""

    def __init__(self, contract: Contract, needs_labels: bool = True, layout: Layout | None = None) -> None:
        self.contract = contract
        self.needs_labels = needs_labels
        self.layout = layout
        self._name, self._rows_before = "", 0
        self._could_be_probs, self._fractions_seen = True, 0

    def settle(self, shape: Shape, label_shape: Shape | None) -> Layout:
        if label_shape is None and self.needs_labels:
            raise ValueError("labels are missing. Pass them after the outputs, or store them in each shard.")
        if self.layout is None:
            self.layout = find_layout(self.contract, shape, label_shape)
        return self.layout

    def read(self, batch: Batch) -> list[Block]:
        """The batch's blocks, in order. An error counts the bad rows of the whole batch."""
        outputs = batch.outputs
        check_floating(outputs)
        if outputs.ndim > 0 and outputs.numel() == 0 and (batch.labels is None or batch.labels.numel() == 0):
            return []
        layout = self.settle(tuple(outputs.shape), None if batch.labels is None else tuple(batch.labels.shape))
        if batch.name != self._name:
            self._name, self._rows_before = batch.name, 0
        blocks, error = [], None
        # Stand-ins for missing labels must not be taken for a request to ignore a row.
        contract = replace(self.contract, ignore_index=None) if batch.labels is None else self.contract
        for scores, labels, weights in _as_rows(*_classes_last(batch, layout)):
            try:
                blocks.append(checked_block(scores, labels, weights, layout.independent, contract))
            except RowError as fault:
                fault.first += self._rows_before
                fault.place = f" of {batch.name}" if batch.name else ""
                error = add_fault(error, fault)
            self._rows_before += len(scores)
        if error is not None:
            raise error
        for block in blocks:
            self._could_be_probs = self._could_be_probs and resembles_probabilities(block)
            if self._could_be_probs:
                self._fractions_seen += int(((block.scores > 0) & (block.scores < 1)).sum())
        return blocks

    def resembles_probabilities(self, binary_evidence: int = 1) -> bool:
        """Whether all "logits" so far look like probabilities. A few binary logits can do so by chance."""
        needed = binary_evidence if self.layout is not None and self.layout.independent else 1
        return self._could_be_probs and self._fractions_seen >= needed

    def warn_if_probabilities(self, binary_evidence: int = 1) -> None:
        if self.resembles_probabilities(binary_evidence):
            warn(
                "These outputs were declared as logits, but all look like probabilities. If they are, pass "
                'inputs="probs": read as logits they give a plausible but wrong result.'
            )


def add_fault(first: RowError | None, later: RowError) -> RowError:
    """The first fault, counting the rows of later ones that break the same rule."""
    if first is None:
        return later
    if later.rule == first.rule:
        first.count += later.count
    return first


def check_floating(outputs: Tensor) -> None:
    if outputs.dtype not in _FLOATS:
        raise TypeError(
            f"The outputs must be float16, bfloat16, float32 or float64, but are {outputs.dtype}. "
            "Convert them with .float(), and check that outputs and labels are not swapped."
        )


def _classes_last(batch: Batch, layout: Layout) -> tuple[Tensor, Tensor, Tensor | None]:
    """Views with the class axis last. Labels and weights have the outputs' shape, or lack that axis."""
    outputs, shape = batch.outputs, tuple(batch.outputs.shape)
    axis = layout.axis_in(shape)
    scores = outputs[..., None] if axis is None else outputs.movedim(axis, -1)
    if batch.labels is not None:
        labels = _aligned(moved(batch.labels, outputs.device), shape, axis, layout.task == "multilabel")
        if labels is None:
            raise mismatch(shape, tuple(batch.labels.shape))
    else:  # A stand-in that breaks no rule.
        labels = torch.zeros_like(scores) if layout.independent else scores.argmax(-1)
    if batch.weights is None:
        return scores, labels, None

    row_shape = scores.shape if layout.independent else scores.shape[:-1]
    given = moved(batch.weights, outputs.device)
    weights = given if given.shape == shape[:1] else _aligned(given, shape, axis, same_shape_only=False)
    if weights is None or weights.ndim > len(row_shape):
        raise ValueError(
            f"weights must have one value for each sample or for each label, but have shape "
            f"{tuple(given.shape)} for outputs of shape {shape}."
        )
    return scores, labels, weights[(..., *[None] * (len(row_shape) - weights.ndim))].expand(row_shape)


def _aligned(values: Tensor, shape: Shape, axis: int | None, same_shape_only: bool) -> Tensor | None:
    if axis is None:
        same = [size for size in values.shape if size != 1] == [size for size in shape if size != 1]
        return values.reshape(*shape, 1) if same else None
    if values.shape == shape:
        return values.movedim(axis, -1)
    without_axis, with_axis = index_shapes(shape, axis)
    fits = values.shape in (without_axis, with_axis) and not same_shape_only
    return values.reshape(without_axis) if fits else None


def _as_rows(scores: Tensor, labels: Tensor, weights: Tensor | None) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    width = scores.shape[-1]
    rows = None
    with contextlib.suppress(RuntimeError):
        rows = scores.view(-1, width)
    if rows is None and scores[0].numel() >= _WORTH_A_BLOCK:
        # One image of (N, K, H, W) is a class-major matrix as it lies.
        for sample in range(len(scores)):
            yield from _as_rows(scores[sample], labels[sample], None if weights is None else weights[sample])
        return

    def flat(values: Tensor) -> Tensor:
        return values.reshape(-1, width) if values.ndim == scores.ndim else values.reshape(-1)

    yield flat(scores) if rows is None else rows, flat(labels), None if weights is None else flat(weights)
