"""The two ways from anything that a user brings: `read_rows` keeps the rows, and `sum_rows` only adds them up."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from torchcal._core.errors import NoRowsError, RefusalError, check_choice
from torchcal._core.issues import argument
from torchcal._core.memory import format_bytes
from torchcal._core.ranks import Ranks
from torchcal._core.sums import Sums, added
from torchcal._data.arguments import runs_user_code
from torchcal._data.collector import Collector, HeadStart
from torchcal._data.model import preserving_state
from torchcal._data.outline import Outline, agreed_outline
from torchcal._data.progress import Progress
from torchcal._data.reader import Reader
from torchcal._data.reading import Reading
from torchcal._data.rows import Rows, Summary
from torchcal._data.source import BatchSource
from torchcal._data.spec import Layout, Spec
from torchcal._data.stored import own_part

Admit = Callable[[Layout | None, int | None, Ranks, int], None]
"""Raises if work cannot be done on this layout, in this memory, on these ranks, with this many rows."""

_FILE_CACHE = 2**27
"""The system caches files already, so no more of them is kept."""


def _admit_all(layout: Layout | None, max_memory: int | None, ranks: Ranks, n_rows: int) -> None:
    """For work that any rows suit."""


@contextlib.contextmanager
def read_rows(
    data: Any,
    labels: Any,
    spec: Spec,
    reading: Reading,
    summary: Summary | None = None,
    admit: Admit = _admit_all,
    head_start: HeadStart | None = None,
) -> Iterator[Rows]:
    """Read and check all of `data`. The model's mode, the random state and the progress bar last until the exit.

    Args:
        summary: What to add up of rows that come once and cannot be kept. Without one, they are refused.
        admit: It is asked before any row is read, after the first block, and after the last.
        head_start: What to add up of rows that cannot be kept but can be read again. That may spare a pass.
    """
    ranks = reading.ranks
    data = _own_part(data, labels, reading)
    with ranks.failing_together():
        source, progress = _opened(data, labels, spec, reading)
        admit(None, source.max_memory, ranks, 0)
    reader = source.first_reader()
    if ranks.group is not None:
        reader.grouping.share(ranks)
    collector = _collector_for(source, reader, summary, head_start)

    # Arrays and files run none of the user's code.
    user_state = contextlib.nullcontext() if source.is_stored else preserving_state(reading.model)
    with contextlib.closing(progress), user_state:
        with ranks.failing_together():
            _collect(source, reader, collector, progress, admit)
        rows = collector.rows(ranks, reading.weighting)
        admit(rows.layout, source.max_memory, ranks, rows.n_scores // rows.layout.n_classes)
        # Reading counts as a pass only where it is all that the fit gets.
        progress.passes = 1.0 if rows.mode == "one_pass" else 0.0
        rows.progress = progress
        # A replica holds no rows, but must take part each time that the others gather a DTensor.
        if rows.mode == "streamed" and source.can_restart and (collector.overflowed or source.is_replica):
            rows.reread = partial(source.blocks, rows.spec, reader.defers_checks)
        if reader.defers_checks:
            rows.recheck = source.recheck
        yield rows


def sum_rows(kernel: Summary, data: Any, labels: Any, spec: Spec, reading: Reading) -> Rows:
    """Add up a kernel and the "weight" in one read, with one wait for a GPU. The rows have only their `summary`.

    If checks are deferred, the kernel's "state" must not be finite if a logit is bad.
    """
    if reading.ranks.group is not None:
        return _sum_across_ranks(kernel, _own_part(data, labels, reading), labels, spec, reading)
    source, progress = _opened(data, labels, spec, reading)
    reader = source.first_reader()
    with contextlib.closing(progress):
        sums = sum_unchecked(kernel, source, reader, progress)
    watched = {"weight": sums.get("weight", 0.0)}
    if reader.defers_checks and sums:
        watched["state"] = sums["state"].sum()
    watched = reader.wait(watched)
    source.finish(reader)
    if not math.isfinite(watched.get("state", 0.0)):  # The checks name the bad row, or find that the sums overflow.
        return sum_rows(kernel, data, labels, spec, reading._replace(defers_checks=False))
    if not watched["weight"] > 0:
        raise NoRowsError
    return Rows(reader.spec, reader.grouping, reader.dtype, reader.signs, [], "one_pass", summary=sums)


def _sum_across_ranks(kernel: Summary, data: Any, labels: Any, spec: Spec, reading: Reading) -> Rows:
    """Every rank gets the sums of all, on the host."""
    ranks = reading.ranks
    with ranks.failing_together():
        source, progress = _opened(data, labels, spec, reading._replace(defers_checks=False))
    reader = source.first_reader()
    grouping = reader.grouping
    grouping.share(ranks)
    grouping.turn, grouping.n_turns = ranks.rank, ranks.size  # So that no two samples have one number.
    with ranks.failing_together(), contextlib.closing(progress):
        own = sum_unchecked(kernel, source, reader, progress)
        source.finish(reader)

    agreed = agreed_outline(ranks.gather(Outline.of_sums(reader)))
    sums = ranks.add(own)
    if not sums.get("weight", 0) > 0:
        raise NoRowsError
    spec = agreed.adopted_by(reader)
    return Rows(spec, grouping, reader.dtype, agreed.signs, [], "one_pass", summary=sums)


def sum_unchecked(kernel: Summary, source: BatchSource, reader: Reader, progress: Progress | None = None) -> Sums:
    """The sums of `sum_rows`, with no wait. Any error is left in the reader."""
    total: Sums = {}
    with contextlib.nullcontext() if source.is_stored else torch.no_grad():
        for checked in source.read(reader, progress):
            for block in checked.block.computed():
                total = added(total, kernel(block, reader) | {"weight": block.total_weight()})
    return total


def _own_part(data: Any, labels: Any, reading: Reading) -> Any:
    if reading.ranks.group is None:
        return data
    groups = None if isinstance(reading.groups, str | bool) else reading.groups
    given_apart = any(array is not None for array in (labels, reading.weights, groups))
    # A model's batches may be texts, which are no paths. Such a rank still takes part.
    part = own_part(None if runs_user_code(reading) else data, reading.ranks, given_apart)
    return data if part is None else part


def _opened(data: Any, labels: Any, spec: Spec, reading: Reading) -> tuple[BatchSource, Progress]:
    """This checks the arguments, and reads no row."""
    if reading.weighting is not None:
        check_choice("weighting", reading.weighting, ("frequency", "sampling", None))
    return BatchSource(data, labels, spec, reading), Progress(reading.progress, reading.ranks)


def _collector_for(
    source: BatchSource, reader: Reader, summary: Summary | None, head_start: HeadStart | None
) -> Collector:
    if source.can_restart and not source.may_not_restart:  # Rows are then read again, so no sums need stand for them.
        summary = None
    if summary is not None or source.reading.ranks.group is not None:  # Ranks would each start from a T of their own.
        head_start = None
    # With a head start, even files that are slow to read are read about once.
    file_budget: int | None = _FILE_CACHE
    if source.is_slow_to_read and head_start is None:
        file_budget = None
    elif source.n_file_bytes > 2 * _FILE_CACHE:  # To copy the first of them would be in vain.
        file_budget = _FILE_CACHE // 32  # A budget of 0 would keep no sample either.
    may_drop_rows = summary is not None or source.can_restart
    as_logits = source.reading.as_logits
    return Collector(reader, source.max_memory, summary, as_logits, head_start, file_budget, may_drop_rows)


def _collect(source: BatchSource, reader: Reader, collector: Collector, progress: Progress, admit: Admit) -> None:
    for checked in source.read(reader, progress, keeps_rows=True):
        if collector.device is None:
            admit(reader.spec.layout, source.max_memory, source.reading.ranks, 0)
        collector.add(checked)
        if collector.overflowed and not source.can_restart and collector.summary is None:
            raise RefusalError(
                "max_memory",
                f"The outputs exceed {argument('max_memory')} ({format_bytes(collector.budget or 0)}), and this "
                "data can be read only once. Store them with torchcal.write_shards and pass the folder, or raise "
                f"{argument('max_memory')}. Only TemperatureScaler fits in one pass.",
            )
    collector.close()
    source.finish(reader)
