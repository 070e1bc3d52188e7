"""Turns batches into checked blocks. Small ones are joined first, and an error still names its batch and row."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block, Column, joined_columns
from torchcal._core.buffer import BatchBuffer
from torchcal._core.errors import RefusalError
from torchcal._core.issues import Issue, argument
from torchcal._core.linear_logits import LinearLogits, LinearRows
from torchcal._core.precision import without_autocast
from torchcal._core.resizing import mask_size
from torchcal._core.sums import Sums, on_host
from torchcal._data.batch import Batch, FlatRows, Memory, as_linear_rows, block_size, check_floating, flat_pieces
from torchcal._data.checks import Checks, RowError, Rule, first_faults
from torchcal._data.grouping import Grouping
from torchcal._data.rules import checked_block, checked_on_device, row_rules
from torchcal._data.signs import ProbabilitySigns
from torchcal._data.spec import Layout, Shape, Spec, find_layout
from torchcal._kernels.backends import N_ROW_RULES

POLLS = (1, 16, 256)
"""After so many batches of a stream, all rows so far are checked."""
_MOST_PENDING = 4096
"""The findings of so many blocks may wait on a GPU before the host reads them."""


class Checked(NamedTuple):
    """A block, and whose memory its scores lie in."""

    block: Block
    memory: Memory
    from_file: bool = False


class _Place(NamedTuple):
    """Where some rows lie in the input."""

    batch: int
    name: str
    rows_before: int


class _Unchecked(NamedTuple):
    """Flat rows with their values as they came, of one batch or of several."""

    scores: Tensor
    labels: Tensor
    weights: Tensor | None
    columns: dict[str, Column]
    places: list[_Place]
    lengths: list[int]
    """How many rows each place has."""
    ignore_index: int | None
    memory: Memory
    from_file: bool

    def form(self) -> tuple[object, ...]:
        """What rows must share to be joined."""
        return (
            self.scores.device,
            self.scores.dtype,
            self.scores.shape[1],
            self.labels.dtype,
            self.labels.ndim,
            None if self.weights is None else self.weights.dtype,
            self.ignore_index,
        )

    def copied(self) -> "_Unchecked":
        weights = None if self.weights is None else self.weights.clone()
        return self._replace(scores=self.scores.clone(), labels=self.labels.clone(), weights=weights, memory="ours")

    def split(self) -> Iterator["_Unchecked"]:
        """The batches that were joined into these rows, to be checked one by one. They have no columns."""
        start = 0
        for place, length in zip(self.places, self.lengths, strict=True):
            own = slice(start, start + length)
            yield self._replace(
                scores=self.scores[own],
                labels=self.labels[own],
                weights=None if self.weights is None else self.weights[own],
                columns={},
                places=[place],
                lengths=[length],
            )
            start += length


class Reader:
    """Settles the layout on the first batch, and holds later ones to it.

    `read` checks one batch, and raises at a bad row. `take` may hold rows back until `flush`. It keeps the error in
    `fault`, and on CUDA finds it only at the next `wait`.

    Args:
        any_width: Multiclass batches may differ in their number of classes. The layout has the most.
        grouping: It gives the blocks their columns.
        defers_checks: Logits with class labels are not read: see `Block.checked`.
        is_stored: The rows are no stream, so an error counts the bad rows of later batches too.
        max_memory: It bounds the rows that are held back.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        needs_labels: bool = True,
        any_width: bool = False,
        grouping: Grouping | None = None,
        defers_checks: bool = False,
        is_stored: bool = False,
        max_memory: int | None = None,
    ) -> None:
        self.spec = spec
        self.grouping = grouping or Grouping(groups=False)
        self.defers_checks = defers_checks
        self.signs = ProbabilitySigns()
        self.dtype: torch.dtype | None = None
        self.n_batches = 0
        self.fault: RowError | None = None
        self.upsamples = False
        """Its rows are many times the outputs that they are made of."""

        self._needs_labels = needs_labels
        self._any_width = any_width
        self._max_memory = max_memory
        self._is_stored = is_stored
        self._is_numbered = grouping is not None
        self._has_read_logits = spec.layout is not None

        # Where in the input we are, for errors.
        self._name = ""
        self._rows_before = 0
        self._faulty_batch = 0

        self._waiting: BatchBuffer[_Unchecked] | None = None
        """Small batches that are held back, to be joined and checked together."""
        self._pending: list[tuple[list[_Place], list[Rule], Tensor]] = []
        """What a GPU has found, and the host has not read. Each place counts from the start of its block."""

    def __copy__(self) -> "Reader":
        """What the copy reads leaves this reader as it is."""
        copied = object.__new__(Reader)
        vars(copied).update(vars(self), signs=replace(self.signs), _pending=list(self._pending))
        return copied

    @property
    def layout(self) -> Layout:
        """Once a batch has been read."""
        assert self.spec.layout is not None
        return self.spec.layout

    def issues(self) -> list[Issue]:
        """Say if the "logits" look like probabilities, or if the labels do."""
        return self.signs.issues(self.spec)

    def begin(self, name: str, first_row: int = 0) -> None:
        """Count rows anew, as those of this batch or file."""
        self._name = name
        self._rows_before = first_row

    def settle(self, shape: Shape, label_shape: Shape | None) -> Layout:
        """The layout of a batch of these shapes."""
        if label_shape is None and self._needs_labels:
            raise ValueError("labels are missing. Pass them after the outputs, or store them in each shard.")
        layout = self.spec.layout
        if layout is None:
            layout = find_layout(self.spec, shape, label_shape)
            self.spec = replace(self.spec, layout=layout)
        elif self._any_width and layout.task == "multiclass":
            width = shape[layout.axis_in(shape, any_width=True) or 0]
            if width > layout.n_classes:
                self.spec = replace(self.spec, layout=replace(layout, n_classes=width))
            elif width < layout.n_classes:  # The spec keeps the widest, so this layout is for this batch alone.
                return replace(layout, n_classes=width)
        return self.layout

    def settle_for_masks(self, shape: Shape, label_shape: Shape) -> Shape | None:
        """If these logits have a lower resolution than their masks, the size of those. Their classes are on axis 1."""
        size = mask_size(shape, label_shape)
        if size is None or (self.spec.layout or self.spec).class_dim not in (None, 1):
            return None
        self.upsamples = True
        if self.spec.layout is None:
            self.spec = replace(self.spec, class_dim=1)
        self.settle((*shape[:2], *size), label_shape)
        return size

    def read(self, batch: Batch) -> list[Block]:
        """The batch's blocks, in order. An error counts the bad rows of the whole batch."""
        found = self.take(replace(batch, memory="whole"))
        self.wait()
        fault = self.fault
        self.fault = None  # The caller may go on to another batch after the error.
        if fault is not None:
            raise fault
        return [checked.block for checked in found]

    def take(self, batch: Batch, poll: bool = False) -> list[Checked]:
        """The blocks that are now due, in order; none once there is a `fault`. With `poll`, a long job fails early."""
        due = []
        for rows in self._flattened(batch):
            due += self._due_with(rows)
        is_polled = poll and self.n_batches in POLLS
        if is_polled:
            due += self._drained()
        found = self._checked(due)
        if is_polled or len(self._pending) >= _MOST_PENDING:
            self.wait()
        return found if self.fault is None else []

    def flush(self) -> list[Checked]:
        """The blocks of the rows that were held back."""
        found = self._checked(self._drained())
        return found if self.fault is None else []

    def wait(self, alongside: Sums | None = None) -> Sums:
        """Read the GPU's findings. The sums `alongside` come to the host in the same copy, and are returned."""
        pending = self._pending
        self._pending = []
        if not (pending or alongside or self.signs.unread):
            return {}
        tables = [findings for _, _, findings in pending]
        found = on_host(dict[str, Any](findings=tables, signs=self.signs.unread, sums=alongside or {}))
        for (places, rules, _), findings in zip(pending, found["findings"], strict=True):
            for index, fault in first_faults(rules, findings):
                self._note(fault, places[index])
        self.signs.read(found["signs"])
        sums: Sums = found["sums"]
        return sums

    def findings_for(self, scores: Tensor) -> Tensor:
        """For a batch that a summing kernel checks: the tensor that it fills, and the next `wait` reads."""
        if len(self._pending) >= _MOST_PENDING:
            self.wait()
        self.n_batches += 1
        findings = scores.new_zeros((1, N_ROW_RULES, 2), dtype=torch.int64)
        rules = row_rules(scores.shape[1], self.spec.ignore_index)
        self._pending.append(([_Place(self.n_batches, self._name, 0)], rules, findings))
        return findings

    def unread_faults(self, after_batch: int) -> list[Tensor]:
        """For each later block that the GPU checked, whether it breaks a rule. They are still on the device."""
        faults = []
        for places, _, findings in reversed(self._pending):
            if places[-1].batch <= after_batch:
                break
            faults.append(findings[..., 0].any())
        return faults

    def _flattened(self, batch: Batch) -> list[_Unchecked]:
        """The batch as flat rows, each with its place in the input. No value is read."""
        if isinstance(batch.outputs, LinearLogits):
            batch = self._with_linear_rows(batch, batch.outputs)
        check_floating(batch.outputs)
        if _is_empty(batch):
            return []

        label_shape = None if batch.labels is None else tuple(batch.labels.shape)
        layout = self.settle(tuple(batch.outputs.shape), label_shape)
        pieces = flat_pieces(batch, layout)
        if batch.holds_probs:
            self._take_as_probabilities()

        # Only a batch whose shapes were accepted is counted.
        self.n_batches += 1
        self.dtype = batch.outputs.dtype
        if batch.parts is not None:
            return [self._numbered_run(batch, batch.parts, pieces[0])]
        if batch.name and batch.name != self._name:
            self.begin(batch.name)
        return self._numbered(batch, pieces)

    def _with_linear_rows(self, batch: Batch, logits: LinearLogits) -> Batch:
        batch = as_linear_rows(batch, logits, self.spec)
        # Logits that had to be computed are not flat, and no longer show by their type that the classes are last.
        if batch.outputs.ndim > 2 and self.spec.layout is None:
            self.spec = replace(self.spec, class_dim=-1)
        return batch

    def _numbered(self, batch: Batch, pieces: list[FlatRows]) -> list[_Unchecked]:
        """Give each piece of a batch its place in the input, and its share of the columns."""
        ignore_index = self._ignore_index_of(batch)
        batch_columns = self._next_columns(batch, pieces)
        found = []
        start = 0
        for scores, labels, weights in pieces:
            length = scores.shape[0]
            columns = batch_columns
            if len(pieces) > 1:
                columns = {name: column[start : start + length] for name, column in batch_columns.items()}
            places = [_Place(self.n_batches, self._name, self._rows_before + start)]
            memory = _memory_of(scores, batch)
            found.append(
                _Unchecked(scores, labels, weights, columns, places, [length], ignore_index, memory, batch.from_file)
            )
            start += length
        self._rows_before += start
        return found

    def _numbered_run(self, batch: Batch, parts: list[tuple[str, int]], rows: FlatRows) -> _Unchecked:
        """Each batch that was joined keeps its own place."""
        rows_per_sample = len(rows[0]) // len(batch.outputs)
        places = [_Place(self.n_batches + index, name, 0) for index, (name, _) in enumerate(parts)]
        lengths = [count * rows_per_sample for _, count in parts]
        self.n_batches = places[-1].batch
        columns = self._next_columns(batch, [rows])
        return _Unchecked(*rows, columns, places, lengths, self._ignore_index_of(batch), batch.memory, batch.from_file)

    def _ignore_index_of(self, batch: Batch) -> int | None:
        if batch.labels is None:  # Their placeholders must not be taken for a request to ignore a row.
            return None
        return self.spec.ignore_index if batch.ignore_index is None else batch.ignore_index

    def _take_as_probabilities(self) -> None:
        """A key says what the outputs are, unless `inputs` was given."""
        if not self.spec.inputs_assumed or self.spec.inputs == "probs":
            return
        if self._has_read_logits or self.n_batches:
            raise RefusalError(
                "probabilities",
                "These outputs are stored as probs, but earlier ones, as in the fit, were read as logits. Give the "
                f"same kind throughout, and say which with {argument('inputs')}.",
            )
        self.spec = replace(self.spec, inputs="probs")

    def _next_columns(self, batch: Batch, pieces: list[FlatRows]) -> dict[str, Column]:
        if not self._is_numbered:
            return {}
        n_rows = sum(scores.shape[0] for scores, _, _ in pieces)
        rows_per_sample = batch.lengths or n_rows // len(batch.outputs)
        return self.grouping.next_columns(n_rows, rows_per_sample, batch.continues)

    def _due_with(self, rows: _Unchecked) -> list[_Unchecked]:
        """Hold small rows back, since the checks and each later pass cost some dispatches for each block."""
        size = rows.scores.numel()
        limit = block_size(rows.scores.device, self._max_memory)
        if rows.memory == "whole" or isinstance(rows.scores, LinearRows) or 2 * size > limit:
            return [*self._drained(), rows]
        if self._waiting is None:
            self._waiting = BatchBuffer(_joined, limit)
        if rows.memory == "volatile":  # The producer may overwrite them while they wait.
            rows = rows.copied()
        return self._waiting.push(rows, rows.form(), size)

    def _drained(self) -> list[_Unchecked]:
        waiting = self._waiting
        self._waiting = None
        return [] if waiting is None else waiting.drain()

    def _checked(self, due: list[_Unchecked]) -> list[Checked]:
        found = []
        for rows in due:
            spec = self.spec
            if rows.ignore_index != spec.ignore_index:
                spec = replace(spec, ignore_index=rows.ignore_index)
            block = self._check_on_gpu(rows, spec) if self._avoids_waiting(rows) else self._check_now(rows, spec)
            if block is None:
                continue
            self.signs.look_at(block)
            if rows.columns:
                block = replace(block, columns=rows.columns)
            if block.is_linear:  # No product is spent on a row that is ignored.
                block = block.without_ignored_rows()
            if len(block):
                found.append(Checked(block, rows.memory, rows.from_file))
        return found

    def _avoids_waiting(self, rows: _Unchecked) -> bool:
        """Stored probabilities are worth a wait: unseen, all must pass the costly tests for rounding and for zeros."""
        return rows.scores.is_cuda and not (self._is_stored and self.spec.inputs == "probs")

    def _check_on_gpu(self, rows: _Unchecked, spec: Spec) -> Block:
        """The findings stay on the device until the next `wait`."""
        ends = tuple(itertools.accumulate(rows.lengths))
        block, rules, findings = checked_on_device(
            rows.scores, rows.labels, rows.weights, self.layout.sigmoid, spec, ends, self.defers_checks
        )
        # The findings number rows from the start of the block, and not from that of each batch in it.
        starts = (0, *ends[:-1])
        places = [
            place._replace(rows_before=place.rows_before - start)
            for place, start in zip(rows.places, starts, strict=True)
        ]
        self._pending.append((places, rules, findings))
        return block

    def _check_now(self, rows: _Unchecked, spec: Spec) -> Block | None:
        """None if a row is bad. Joined batches are then checked one by one, to name the first."""
        try:
            return checked_block(
                rows.scores, rows.labels, rows.weights, self.layout.sigmoid, spec, Checks(), self.defers_checks
            )
        except RowError as fault:
            if len(rows.places) == 1:
                self._note(fault, rows.places[0])
                return None
        for batch in rows.split():
            self._check_now(batch, spec)
        return None

    def _note(self, fault: RowError, place: _Place) -> None:
        """The first fault is kept. Later breaches of the same rule only add to its count."""
        if self.fault is None:
            fault.first += place.rows_before
            fault.place = f" of {place.name}" if place.name else ""
            self.fault = fault
            self._faulty_batch = place.batch
        elif fault.rule == self.fault.rule and (self._is_stored or place.batch == self._faulty_batch):
            self.fault.count += fault.count


def _is_empty(batch: Batch) -> bool:
    """Empty outputs beside some labels are not, so that their shapes are refused."""
    if batch.outputs.ndim == 0 or batch.outputs.numel() > 0:
        return False
    return batch.labels is None or batch.labels.numel() == 0


def _memory_of(scores: Tensor, batch: Batch) -> Memory:
    """Flattening may have copied the caller's outputs, and the copy is ours."""
    if batch.memory != "borrowed" or scores is batch.outputs:
        return batch.memory
    is_view = scores.untyped_storage().data_ptr() == batch.outputs.untyped_storage().data_ptr()
    return "borrowed" if is_view else "ours"


def _joined(parts: list[_Unchecked]) -> _Unchecked:
    weights = [part.weights for part in parts if part.weights is not None]
    with without_autocast(parts[0].scores.device):  # A CPU's refuses to join the other half precision.
        return parts[0]._replace(
            scores=torch.cat([part.scores for part in parts]),
            labels=torch.cat([part.labels for part in parts]),
            weights=torch.cat(weights) if weights else None,
            columns=joined_columns([part.columns for part in parts]),
            places=[place for part in parts for place in part.places],
            lengths=[length for part in parts for length in part.lengths],
            memory="ours",
        )
