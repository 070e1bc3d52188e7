"""`BatchSource`: makes passes over whatever a user passes as `data`. The forms that it can have are in `forms.py`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import check_integer
from torchcal._core.memory import parse_bytes
from torchcal._core.precision import PLAIN_TYPES
from torchcal._core.sums import added
from torchcal._data.alignment import has_index, in_order_of
from torchcal._data.arguments import runs_user_code
from torchcal._data.batch import Batch
from torchcal._data.class_names import IGNORED, Naming
from torchcal._data.forms import DataForm, RepeatableLoader, SmallTensors, find_form
from torchcal._data.grouping import Grouping
from torchcal._data.model import spec_for
from torchcal._data.pages import HOST_PAGE
from torchcal._data.progress import Progress
from torchcal._data.reader import Checked, Reader
from torchcal._data.reading import Reading
from torchcal._data.replay import checksums_of, require_same_checksums
from torchcal._data.runs import in_runs
from torchcal._data.spec import Spec
from torchcal._data.stored import as_stored, groups_in
from torchcal._data.transfer import on_device, unsharded
from torchcal._data.upsampling import at_mask_size

_WORTH_DEFERRING = 2**15
"""On fewer scores, the read that checks them costs less than asking afterwards whether the sums are finite."""


class BatchSource:
    """Reads `data` through readers. With a model, `data` holds its inputs, and is read only once."""

    def __init__(self, data: Any, labels: Any, spec: Spec, reading: Reading) -> None:
        self.spec = spec_for(reading.model, spec)
        if not runs_user_code(reading):
            data = as_stored(data)
        self.reading = reading
        self.max_memory = None if reading.max_memory is None else parse_bytes("max_memory", reading.max_memory)
        self.grouping = _grouping_of(data, labels, reading) if reading.numbered else None
        self._device = None if reading.device is None else usable_device(reading.device)
        batch_size = check_integer("batch_size", reading.batch_size, 1)
        self._naming = Naming(spec, reading.classes, reading.positive)

        self._form: DataForm
        if not _has_options(reading) and _is_small_pair(data, labels):
            self._form = SmallTensors(data, labels)
        else:
            self._form = find_form(
                data, labels, self.spec, reading, self._naming, max_memory=self.max_memory, batch_size=batch_size
            )
        self.is_stored = self._form.is_stored
        self.can_restart = self._form.can_restart
        self.may_not_restart = self._form.may_not_restart
        self.n_file_bytes = self._form.n_file_bytes
        self.is_slow_to_read = self._form.is_slow_to_read

        # Only reading can show these two.
        self.is_replica = False
        """The outputs are DTensors whose rows a lower rank holds too, and counts."""
        self._first_checksums: Tensor | None = None
        """Of a loader's first pass, which the later ones must match."""

    def first_reader(self) -> Reader:
        # To name a bad row, deferred checks read the data again, which only stored data allows.
        defers_checks = self.reading.defers_checks and self.is_stored
        if defers_checks and isinstance(self._form, SmallTensors):
            defers_checks = self._form.outputs.numel() >= _WORTH_DEFERRING
        return self.reader(self.spec, defers_checks)

    def reader(self, spec: Spec, defers_checks: bool = False) -> Reader:
        """A new one, for one pass over the data."""
        return Reader(
            spec,
            needs_labels=self.reading.needs_labels,
            any_width=self.reading.any_width,
            grouping=self.grouping,
            defers_checks=defers_checks,
            is_stored=self.is_stored,
            max_memory=self.max_memory,
        )

    def batches(self, reader: Reader) -> Iterator[Batch]:
        """One pass, as plain tensors on the device that does the work. Their values are not checked yet."""
        return self._plain(self._form.batches(reader))

    def _plain(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        batches = map(self._unsharded, batches)
        batches = map(self._with_ignored_labels, batches)
        if self._device is not None:
            batches = on_device(batches, self._device)
        return batches

    def read(self, reader: Reader, progress: Progress | None = None, keeps_rows: bool = False) -> Iterator[Checked]:
        """The blocks up to the first that is known to be bad. Call `finish` afterwards."""
        checksums = None
        is_loader = isinstance(self._form, RepeatableLoader)
        for checked in self._checked_blocks(reader, keeps_rows):
            if is_loader:
                checksums = added(checksums, checksums_of(checked.block))
            yield checked
            if progress is not None and progress.is_shown:
                progress.advance(len(checked.block), "reading")
        if is_loader and reader.fault is None:
            self._require_same_rows(reader, checksums)

    def finish(self, reader: Reader) -> None:
        """Raise if a row broke a rule. For stored data, the error counts the bad rows of all of it."""
        reader.wait()
        if reader.fault is not None:
            if reader.defers_checks:  # A logit that was left unchecked may come first.
                self.recheck()
            raise reader.fault
        if not self.is_replica:  # A replica has counted no rows to compare with the ids.
            for ids in reader.grouping.ids.values():
                ids.check(reader.grouping.n_rows, reader.grouping.n_samples)
        reader.spec = self._naming.finished(reader.spec)

    def blocks(self, spec: Spec, defers_checks: bool = False) -> Iterator[Block]:
        """One more pass."""
        reader = self.reader(spec, defers_checks)
        for checked in self.read(reader):
            yield checked.block
        self.finish(reader)

    def recheck(self) -> None:
        """Read logits that were left unchecked with every check, which raises if a row is bad."""
        for _ in self.blocks(self.spec):
            pass

    def _checked_blocks(self, reader: Reader, keeps_rows: bool) -> Iterator[Checked]:
        # All passes share one grouping, and each numbers the rows from 0.
        reader.grouping.n_rows = reader.grouping.n_samples = 0
        batches = self._form.batches(reader)
        if self._form.has_own_batches:
            batches = in_runs(batches, self.max_memory, keeps_rows)
        for batch in self._plain(batches):
            if self.is_replica:  # It still goes through the batches, since gathering a DTensor takes all ranks.
                continue
            for tile in at_mask_size(batch, reader):
                yield from reader.take(tile, poll=not self.is_stored)
            # A stream stops at its first bad row. Stored data is read on, so that the error counts all of them.
            if reader.fault is not None and not self.is_stored:
                return
        yield from reader.flush()

    def _unsharded(self, batch: Batch) -> Batch:
        batch, self.is_replica = unsharded(batch, self.reading.ranks.group)
        return batch

    def _with_ignored_labels(self, batch: Batch) -> Batch:
        """Say which label marks the rows to skip, where we chose it, and give it to NaN labels if that was asked."""
        if self._naming.saw_names:  # The caller's ignore_index may now be the index of a class.
            batch = replace(batch, ignore_index=IGNORED)
        if self.reading.on_unlabelled is None or batch.labels is None or not batch.labels.is_floating_point():
            return batch

        missing = batch.labels.isnan()
        self.reading.on_unlabelled(missing.count_nonzero())
        ignore_index = self.spec.ignore_index
        if ignore_index is None or self._naming.saw_names:
            ignore_index = IGNORED
        return replace(batch, labels=batch.labels.masked_fill(missing, ignore_index), ignore_index=ignore_index)

    def _require_same_rows(self, reader: Reader, checksums: Tensor | None) -> None:
        if self._first_checksums is None:
            self._first_checksums = checksums
            return
        self.finish(reader)  # A bad row changes the checksums too, and its own error says more.
        require_same_checksums(self._first_checksums, checksums)


def _grouping_of(data: Any, labels: Any, reading: Reading) -> Grouping:
    indexed = data if has_index(data) else labels
    return Grouping(in_order_of(indexed, groups_in(data, reading.groups), "groups"), reading.by, data)


def _has_options(reading: Reading) -> bool:
    """Whether even two plain tensors need more than to be handed on."""
    return (
        runs_user_code(reading)
        or reading.weights is not None
        or reading.max_memory is not None
        or reading.classes is not None
        or reading.positive is not None
        or reading.output is not None
    )


def _is_small_pair(data: Any, labels: Any) -> bool:
    """Whether these are two plain tensors, for which paging would cost more than the work."""
    for part in (data, labels):
        if type(part) not in PLAIN_TYPES or part.layout != torch.strided:
            return False
        if part.is_nested or part.is_quantized or part.is_complex():
            return False
    return bool(data.ndim > 0 and 0 < data.numel() <= HOST_PAGE and labels.shape[:1] == data.shape[:1])


def usable_device(device: torch.device | str | int) -> torch.device:
    """The device with its index filled in."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"device must be one that torch can use here, but is {device!r}: {cause}") from error
