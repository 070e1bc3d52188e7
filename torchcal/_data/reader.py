"""Cuts batches of any shape into validated blocks of rows, copying only where strides force it."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.issues import Issue, argument, warn
from torchcal._core.linear_logits import LinearLogits, LinearRows
from torchcal._core.precision import moved
from torchcal._core.released import with_spec
from torchcal._core.sharded import gathered, is_sharded, rows_like
from torchcal._core.sums import Sums, added, on_host
from torchcal._data.checks import (
    RANGE_SLACK,
    Checks,
    DeferredChecks,
    RowError,
    Rule,
    checked_block,
    probability_signs,
)
from torchcal._data.class_names import IGNORED
from torchcal._data.grouping import Grouping
from torchcal._data.spec import Layout, Shape, Spec, find_layout, index_shapes, mismatch

_BEYOND_CHANCE = 32
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WORTH_A_BLOCK = 2**18
_TELLING_ROWS = 16
_POLLS, _MOST_PENDING = (1, 16, 256), 4096


@dataclass(frozen=True)
class Batch:
    outputs: Tensor
    labels: Tensor | None
    weights: Tensor | None = None
    name: str = ""
    """The batch or file, for messages. Rows are counted from the first batch of the same name."""
    memory: Literal["whole", "lent", "ours", "volatile"] = "volatile"
    """The outputs are the caller's whole input, a part that is lent for the fit, our own copy, or may be reused."""
    from_file: bool = False
    continues: bool = False
    """Its one sample began in the batch before."""
    lengths: list[int] | int | None = None
    """Where the rows of several samples come flat, how many each has."""


class _Place(NamedTuple):
    """Where a block lies in the input."""

    batch: int
    name: str
    rows_before: int


class Reader:
    """Settles the layout on the first batch, and holds later ones to it.

    `read` raises at a bad row. `take` keeps the error in `fault`, and on CUDA finds it only at the next `wait`.
    """

    grouping: Grouping = None  # type: ignore[assignment]
    """If one is set, it gives the blocks their columns."""
    recheck: Callable[[], None] | None = None
    """Set while logits are taken on trust: see `Block.checked`. It reads them all again, and raises at a bad row."""
    n_unlabelled: Tensor | int | None = None
    """Set this to 0 to have NaN labels counted here and left out, and not refused."""

    has_ranks = False
    """Other processes read rows too, such as the rest of a DTensor's."""

    def __init__(
        self, spec: Spec, *, needs_labels: bool = True, any_width: bool = False, learns_floor: bool = True
    ) -> None:
        self.spec, self.needs_labels, self.learns_floor = spec, needs_labels, learns_floor
        self.any_width = any_width
        """Multiclass batches may differ in their number of classes. The layout has the most."""
        self.dtype: torch.dtype | None = None
        self.counts_all_batches = False
        """An error counts the bad rows of later batches too."""
        self.n_batches = 0
        self.fault: RowError | None = None
        self._name, self._rows_before, self._faulty_batch = "", 0, 0
        self._could_be_probs, self._fractions_seen, self._fractional_labels = True, 0, 0
        self._pending: list[tuple[_Place, list[Rule], Tensor]] = []
        self._pending_evidence: Tensor | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copies and older pickles get fields of their own."""
        state = with_spec(state, prefix="")
        vars(self).update(vars(Reader(state["spec"])), **state)
        self._pending = list(self._pending)

    @property
    def layout(self) -> Layout:
        """Once a batch has been read."""
        assert self.spec.layout is not None
        return self.spec.layout

    def begin(self, name: str) -> None:
        """Count rows from 0 again, as those of this batch or file."""
        self._name, self._rows_before = name, 0

    def settle(self, shape: Shape, label_shape: Shape | None) -> Layout:
        if label_shape is None and self.needs_labels:
            raise ValueError("labels are missing. Pass them after the outputs, or store them in each shard.")
        layout = self.spec.layout
        if layout is None:
            layout = find_layout(self.spec, shape, label_shape)
            self.spec = replace(self.spec, layout=layout)
        elif self.any_width and layout.task == "multiclass":
            width = shape[layout.axis_in(shape, any_width=True) or 0]
            if width > layout.n_classes:
                self.spec = replace(self.spec, layout=replace(layout, n_classes=width))
            return replace(layout, n_classes=width)
        return layout

    def unsharded(self, batch: Batch) -> Batch:
        """With plain tensors, which `take` needs."""
        if not (is_sharded(batch.outputs) or is_sharded(batch.labels)):
            return batch
        labels, weights = (rows_like(part, batch.outputs, self.has_ranks) for part in (batch.labels, batch.weights))
        return replace(batch, outputs=gathered(batch.outputs, self.has_ranks), labels=labels, weights=weights)

    def read(self, batch: Batch) -> list[Block]:
        """The batch's blocks, in order. An error counts the bad rows of the whole batch."""
        blocks = self.take(batch)
        self.wait()
        fault, self.fault = self.fault, None
        if fault is not None:
            raise fault
        return blocks

    def take(self, batch: Batch, poll: bool = False) -> list[Block]:
        """The batch's blocks, or none once there is a `fault`. `poll` waits now and then, so a long job fails early."""
        if isinstance(batch.outputs, LinearLogits):
            batch = _as_linear_rows(batch, batch.outputs, self.spec)
            if batch.outputs.ndim > 2 and self.spec.layout is None:  # They had to be computed.
                self.spec = replace(self.spec, class_dim=-1)
        outputs = batch.outputs
        check_floating(outputs)
        if outputs.ndim > 0 and outputs.numel() == 0 and (batch.labels is None or batch.labels.numel() == 0):
            return []
        layout = self.settle(tuple(outputs.shape), None if batch.labels is None else tuple(batch.labels.shape))
        if batch.name and batch.name != self._name:
            self.begin(batch.name)
        self.n_batches, self.dtype = self.n_batches + 1, outputs.dtype
        spec, trusts = self.spec, self.recheck is not None
        if batch.labels is None:  # Their stand-ins must not be taken for a request to ignore a row.
            spec = replace(spec, ignore_index=None)
        elif self.n_unlabelled is not None and batch.labels.is_floating_point():
            missing = batch.labels.isnan()
            self.n_unlabelled = self.n_unlabelled + missing.count_nonzero()
            spec = replace(spec, ignore_index=IGNORED) if spec.ignore_index is None else spec
            batch = replace(batch, labels=batch.labels.masked_fill(missing, spec.ignore_index or 0))
        blocks = []
        for scores, labels, weights in _pieces(batch, layout):
            place = _Place(self.n_batches, self._name, self._rows_before)
            self._rows_before += scores.shape[0]
            checks = DeferredChecks() if scores.is_cuda else Checks()
            try:
                blocks.append(checked_block(scores, labels, weights, layout.sigmoid, spec, checks, trusts))
            except RowError as fault:
                self._note(fault, place)
                continue
            if isinstance(checks, DeferredChecks):
                self._pending.append((place, checks.rules, checks.findings()))
            if self._could_be_probs:
                self._look_for_probabilities(blocks[-1])
        if len(self._pending) >= _MOST_PENDING or (poll and self.n_batches in _POLLS):
            self.wait()
        if self.fault is not None:
            return []
        if self.grouping is not None:
            n_rows, start = sum(map(len, blocks)), 0
            columns = self.grouping.next_columns(n_rows, batch.lengths or n_rows // len(outputs), batch.continues)
            for index, block in enumerate(blocks):
                own = slice(start, start := start + len(block))
                blocks[index] = replace(block, columns={name: column[own] for name, column in columns.items()})
        if isinstance(outputs, LinearRows):  # No product is spent on a row that is ignored.
            return [counted for block in blocks if len(counted := block.without_ignored_rows())]
        return blocks

    def wait(self, alongside: Sums | None = None) -> Sums:
        """Read the GPU's findings. The sums `alongside` come to the host in the same copy, and are returned."""
        pending, signs = self._pending, self._pending_evidence
        if not pending:
            return alongside or {}
        self._pending, self._pending_evidence = [], None
        findings = [findings for _, _, findings in pending]
        found = on_host(dict[str, Any](findings=findings, signs=signs, sums=alongside or {}))
        for (place, rules, _), table in zip(pending, found["findings"], strict=True):
            for rule, (count, first, value) in zip(rules, table.tolist(), strict=True):
                if count:
                    self._note(rule.broken(int(count), int(first), value), place)
                    break
        if signs is not None:
            self._add_signs(found["signs"])
        sums: Sums = found["sums"]
        return sums

    def unread_faults(self, after_batch: int) -> list[Tensor]:
        """For each later block that the GPU checked, whether it breaks a rule. They are still on the device."""
        recent = itertools.takewhile(lambda entry: entry[0].batch > after_batch, reversed(self._pending))
        return [found[:, 0].any() for _, _, found in recent]

    def _note(self, fault: RowError, place: _Place) -> None:
        if self.fault is None:
            fault.first += place.rows_before
            fault.place = f" of {place.name}" if place.name else ""
            self.fault, self._faulty_batch = fault, place.batch
        elif fault.rule == self.fault.rule and (self.counts_all_batches or place.batch == self._faulty_batch):
            self.fault.count += fault.count

    def _look_for_probabilities(self, block: Block) -> None:
        # One value settles most cases. Declared probabilities are suspect only as labels in the wrong place.
        if block.is_linear or (block.probs and not block.soft):
            self._could_be_probs = False
        elif not block.scores.is_cuda:
            first = block.scores.as_strided((), ()).item()
            self._could_be_probs = first in (0, 1) if block.probs else -RANGE_SLACK <= first <= 1 + RANGE_SLACK
        if not self._could_be_probs:
            return
        # Rows that sum to 1 are no accident, so a few of them tell.
        signs = probability_signs(block if block.sigmoid else block[:: max(1, len(block) // _TELLING_ROWS)])
        if signs.is_cuda:
            self._pending_evidence = added(self._pending_evidence, signs)
        else:
            self._add_signs(signs)

    def _add_signs(self, signs: Tensor) -> None:
        against, fractions, fractional_labels = signs.tolist()
        self._could_be_probs = self._could_be_probs and not against
        self._fractions_seen += int(fractions)
        self._fractional_labels += int(fractional_labels)

    @property
    def may_be_probabilities(self) -> bool:
        """No "logit" so far lies outside [0, 1], and every softmax row that was looked at sums to 1."""
        return self._could_be_probs and self._pending_evidence is None and self.spec.inputs == "logits"

    def looks_like_probabilities(self, fitting: bool = False) -> bool:
        """The one rule for suspecting "logits": they may be probabilities, and some lie strictly inside (0, 1).

        A few sigmoid logits can do so by chance, so it takes 32, unless they are all that a map is `fitting` on.
        """
        is_sigmoid = self.spec.layout is not None and self.spec.layout.sigmoid
        return self.may_be_probabilities and self._fractions_seen >= (
            _BEYOND_CHANCE if is_sigmoid and not fitting else 1
        )

    def issues(self, fitting: bool = False) -> list[Issue]:
        """Say if the "logits" look like probabilities, or if the labels do."""
        if not self._could_be_probs:
            return []
        if self._fractional_labels and not self._fractions_seen:
            text = (
                "Every output is 0 or 1, while the labels lie in between, so the two may be swapped. The outputs "
                "come first and the labels second, which is the reverse of scikit-learn's order."
            )
            return [Issue("swapped", text)]
        text = (
            "These outputs were declared as logits, but all look like probabilities. If they are, pass "
            f"{argument('inputs', 'probs')}: read as logits they give a plausible but wrong result."
        )
        return [Issue("probabilities", text)] if self.looks_like_probabilities(fitting) else []


def screened(reader: Reader, outputs: Tensor, method: str = "forward") -> Reader | None:
    """Warn if the outputs are probabilities. Gives the reader back while they are too few to tell."""
    with contextlib.suppress(ValueError, RuntimeError):  # forward refuses no value, and may have none to read.
        reader.read(Batch(outputs.detach(), None))
    if not reader.looks_like_probabilities():
        return reader if reader.may_be_probabilities else None
    warn(
        "serves_probabilities",
        f"The model's {method} seems to return probabilities, but the map was fitted on logits, so this result is "
        f"wrong. Make {method} return the logits, or pass them to .calibrate(logits).",
    )
    return None


def check_floating(outputs: Tensor) -> None:
    if outputs.dtype not in _FLOATS:
        raise TypeError(
            f"The outputs must be float16, bfloat16, float32 or float64, but are {outputs.dtype}. "
            "Convert them with .float(), and check that outputs and labels are not swapped."
        )


def _as_linear_rows(batch: Batch, logits: LinearLogits, spec: Spec) -> Batch:
    """Flat, and still not computed. Labels with a value for each class are as large as the logits, so those are."""
    shape, labels, weights = tuple(logits.shape), batch.labels, batch.weights
    if spec.inputs == "probs" or (spec.class_dim or -1) not in (-1, len(shape) - 1):
        raise ValueError("LinearLogits are logits with their classes last. Leave inputs and class_dim out.")
    if len(shape) == 1 or shape[-1] == 1 or spec.task == "multilabel" or (labels is not None and labels.shape == shape):
        return replace(batch, outputs=logits.materialize())
    if labels is not None and labels.shape not in index_shapes(shape, len(shape) - 1):
        raise mismatch(shape, tuple(labels.shape))
    if weights is not None and weights.shape not in (shape[:1], *index_shapes(shape, len(shape) - 1)):
        raise ValueError(f"weights must have the shape {shape[:1]} or {shape[:-1]}, but have {tuple(weights.shape)}.")
    rows, length = LinearRows(logits), math.prod(shape[1:-1])
    if weights is not None:
        weights = weights.repeat_interleave(length) if weights.ndim == 1 else weights.flatten()
    labels = None if labels is None else labels.flatten()
    return replace(batch, outputs=cast(Tensor, rows), labels=labels, weights=weights, lengths=batch.lengths or length)


def _pieces(batch: Batch, layout: Layout) -> Iterable[tuple[Tensor, Tensor, Tensor | None]]:
    """The batch as (n, K) scores with their labels and weights. Most are in that form already."""
    outputs, labels = batch.outputs, batch.labels
    is_flat = outputs.shape[1:] == (layout.n_classes,) and labels is not None and labels.shape == outputs.shape[:1]
    if is_flat and labels is not None and batch.weights is None and not layout.sigmoid:
        return [(outputs, moved(labels, outputs.device), None)]
    return _as_rows(*_classes_last(batch, layout))


def _classes_last(batch: Batch, layout: Layout) -> tuple[Tensor, Tensor, Tensor | None]:
    """Views with the class axis last. Labels and weights have the outputs' shape, or lack that axis."""
    outputs, shape = batch.outputs, tuple(batch.outputs.shape)
    axis = layout.axis_in(shape)
    scores = outputs[..., None] if axis is None else outputs if axis == outputs.ndim - 1 else outputs.movedim(axis, -1)
    if batch.labels is not None:
        labels = _aligned(moved(batch.labels, outputs.device), shape, axis, layout.task == "multilabel")
        if labels is None:
            raise mismatch(shape, tuple(batch.labels.shape))
    elif isinstance(scores, LinearRows):
        labels = torch.zeros_like(scores.places)
    else:  # A stand-in that breaks no rule.
        labels = torch.zeros_like(scores) if layout.sigmoid else scores.argmax(-1)
    if batch.weights is None:
        return scores, labels, None

    row_shape = scores.shape if layout.sigmoid else scores.shape[:-1]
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
    return None if not fits else values if values.shape == without_axis else values.reshape(without_axis)


def _as_rows(scores: Tensor, labels: Tensor, weights: Tensor | None) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    if scores.ndim == 2:
        yield scores, labels, weights
        return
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
