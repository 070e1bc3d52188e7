"""`torchcal apply`: from any kind of file to any other."""

import contextlib
import itertools
import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.segment import SegmentScaler
from torchcal._cli.from_arrays import is_read_as_table, segment_name, stored_scores
from torchcal._cli.options import Options
from torchcal._cli.outputs import PREFIX, check_apply_output
from torchcal._cli.predictions import Predictions
from torchcal._cli.printing import Outcome, aligned
from torchcal._cli.saved import open_calibrator
from torchcal._cli.scales import declared_inputs, rescaled
from torchcal._cli.tables import blanks
from torchcal._cli.tables.appending import write_with_columns
from torchcal._cli.tables.cells import Values, decimal_mark
from torchcal._cli.tables.columns import find_score_columns, score_patterns
from torchcal._cli.tables.formats import TABLE_SUFFIXES, format_of
from torchcal._cli.tables.from_table import open_table, read_scores
from torchcal._cli.tables.names import listed, name_key
from torchcal._cli.tables.segments import read_segments
from torchcal._cli.tables.table import Table
from torchcal._cli.tables.writer import as_arrow, usual_style, write_tables
from torchcal._core.errors import RefusalError
from torchcal._data.progress import Progress
from torchcal._jobs.apply import apply_to_shards
from torchcal._jobs.calibrated import calibrated_batches
from torchcal._jobs.write import write_shards
from torchcal._storage.array_files import ARRAY_SUFFIXES
from torchcal._storage.array_writer import write_arrays
from torchcal._storage.shards import Shards

Part = dict[str, Tensor]
"""Some calibrated rows, with any labels and weights that were stored beside them."""


@dataclass(frozen=True)
class _Job:
    calibrator: Calibrator
    options: Options
    output: Path
    written: str
    """That of --write, "probs" or "logits", which is also the key of the result in a `Part`."""


class _Counts(NamedTuple):
    n_rows: int
    n_skipped: int
    n_unseen: int
    """In segments that the fit did not see."""


def run(args: Namespace) -> Outcome:
    flags = Options.from_flags(args)
    check_apply_output(args.output, flags.input_files)
    calibrator, options = open_calibrator(args.calibrator, flags)
    _check_segments(calibrator, flags)

    job = _Job(calibrator, options, args.output, args.write)
    counts = _apply_to_table(job) if is_read_as_table(options) else _apply_to_arrays(job)

    fields = {
        "method": calibrator._kind,
        "n_rows": counts.n_rows,
        "rows_skipped": counts.n_skipped,
        "written": args.write,
        "output": str(args.output),
    }
    shown = {"method": calibrator._kind, "rows": counts.n_rows, "left empty": counts.n_skipped or None}
    if calibrator._takes_by:
        fields["rows_unseen"] = counts.n_unseen
        shown["in new segments"] = counts.n_unseen
    return Outcome(fields, f"{aligned(shown)}\nwrote {args.write} to {args.output}")


def _check_segments(calibrator: Calibrator, flags: Options) -> None:
    """A report may test other segments than the fit had, but here they would do nothing."""
    if flags.by and not calibrator._takes_by:
        raise ValueError(f"--by changes nothing, since {flags.calibrator} was not fitted with it.")
    if not isinstance(calibrator, SegmentScaler):
        return
    fitted = [rule.column for rule in calibrator._columns]
    others = [name for name in map(segment_name, flags.by) if name not in fitted]
    if others:
        text = f"--by names {listed(others)}, but {flags.calibrator} was fitted on {listed(fitted)}."
        raise RefusalError("contradiction", text)


def _calibrated_parts(job: _Job, predictions: Predictions) -> Iterator[Part]:
    declared_inputs(predictions, job.options)  # For its refusal of scores that are not what the fit had.
    predictions = rescaled(predictions, job.options)
    batches = calibrated_batches(
        job.calibrator,
        predictions.scores,
        predictions.labels,
        probabilities=job.written == "probs",
        weights=predictions.weights,
        by=predictions.segments,
        whole_samples=True,
        device=job.options.device,
    )
    with predictions.naming_lines(), contextlib.closing(Progress(job.options.progress)) as progress:
        for batch in batches:
            progress.advance(len(batch.outputs), "writing")
            part = {job.written: batch.outputs, "labels": batch.labels, "weights": batch.weights}
            yield {name: values.cpu() for name, values in part.items() if values is not None}


def _count_unseen(calibrator: Calibrator, predictions: Predictions) -> int:
    if not isinstance(calibrator, SegmentScaler):
        return 0
    # For each column, which rows have a value, or a pixel with one, that has no place among the fitted segments.
    unseen = [(places < 0).reshape(len(places), -1).any(1) for places in calibrator._places(predictions.segments)]
    return int(pad_sequence(unseen).any(1).sum())


def _apply_to_arrays(job: _Job) -> _Counts:
    predictions = stored_scores(job.options)
    n_unseen = _count_unseen(job.calibrator, predictions)
    is_as_stored = isinstance(predictions.scores, Shards) and job.options.scale is None
    is_as_stored &= not any(Path(name).is_file() for name in job.options.by)
    if is_as_stored and _is_a_folder(job.output):
        return _Counts(_apply_to_shards(job, predictions), 0, n_unseen)
    n_rows = 0

    def counted_parts() -> Iterator[Part]:
        nonlocal n_rows
        for part in _calibrated_parts(job, predictions):
            n_rows += len(part[job.written])
            yield part
        if n_rows == 0:  # Raised while the output is being written, so that none is left.
            raise RefusalError("no_rows", f"{predictions.path} has no rows.")

    _write_parts(job, counted_parts())
    return _Counts(n_rows, 0, n_unseen)


def _is_a_folder(path: Path) -> bool:
    return path.is_dir() or not path.suffix


def _apply_to_shards(job: _Job, predictions: Predictions) -> int:
    """Gives the number of rows. This way the ids are kept, and a run that was stopped need not calibrate anew."""
    declared_inputs(predictions, job.options)
    options: dict[str, Any] = {"device": job.options.device, "progress": job.options.progress}
    source = cast(Shards, predictions.scores)
    written = apply_to_shards(job.calibrator, source, job.output, probabilities=job.written == "probs", **options)
    return written._n_samples()


def _write_parts(job: _Job, parts: Iterator[Part]) -> None:
    path = job.output
    if _is_a_folder(path):
        write_shards(None, parts, path, progress=False)
    elif path.suffix.lower() in ARRAY_SUFFIXES:
        write_arrays(path, parts, job.written)
    else:
        write_tables(path, _as_tables(part[job.written] for part in parts), usual_style(path))


def _as_tables(parts: Iterator[Tensor]) -> Iterator[Any]:
    first = next(parts)
    if first.ndim > 2:
        raise ValueError(f"Scores of shape {tuple(first.shape)} do not fit in a table. Write a .npy file.")
    width = math.prod(first.shape[1:])
    names = [f"{PREFIX}score"]
    if width > 1:
        names = [f"{PREFIX}{k}" for k in range(width)]
    for scores in itertools.chain([first], parts):
        columns = scores.reshape(-1, width).T.double().numpy()
        yield as_arrow(dict(zip(names, columns, strict=True)))


def _apply_to_table(job: _Job) -> _Counts:
    options = job.options
    table = open_table(options, [*score_patterns(options), *options.by])
    columns = find_score_columns(table, options)
    decimal = options.decimal or decimal_mark(table, columns)
    scores = read_scores(table, columns, decimal, options)

    kept = _rows_with_a_result(job.calibrator, table, scores)
    predictions = Predictions(
        table.path,
        torch.from_numpy(blanks.with_blanks_filled(scores[kept])),
        segments=read_segments(table, options, decimal, kept),
        lines=table.lines_of(kept),
    )
    n_unseen = _count_unseen(job.calibrator, predictions)
    calibrated = np.full_like(scores, math.nan)
    calibrated[kept] = torch.cat([part[job.written] for part in _calibrated_parts(job, predictions)]).numpy()
    calibrated[np.isnan(scores)] = math.nan

    if format_of(job.output) in TABLE_SUFFIXES and not job.output.is_dir():
        write_with_columns(job.output, table, _new_columns(table, columns, calibrated), decimal, columns)
    else:
        _write_parts(job, iter([{job.written: torch.from_numpy(calibrated)}]))
    return _Counts(len(table), int((~kept).sum()), n_unseen)


def _rows_with_a_result(calibrator: Calibrator, table: Table, scores: Values) -> blanks.Mask:
    """Independent labels each get a result of their own, unless a matrix mixes their scores."""
    is_multilabel = (calibrator._spec.layout or calibrator._spec).task == "multilabel"
    mixes_scores = any(getattr(link, "base", link)._kind == "matrix" for link in calibrator._chain())
    if is_multilabel and not mixes_scores:
        return blanks.rows_with_any_score(table, scores, [], "given no result")
    return blanks.rows_with_every_score(table, scores, [], "given no result")


def _new_columns(table: Table, columns: list[int], calibrated: Values) -> dict[str, Values]:
    names = [PREFIX + name for name in table.names_of(columns)]
    present = set(map(name_key, table.names))
    if taken := [name for name in names if name_key(name) in present]:
        text = f"{table.path} already has the column {listed(taken)}. Rename it, or use the original file."
        raise RefusalError("would_overwrite", text)
    if len(names) == 1:  # One score, or a list of them all.
        return {names[0]: calibrated}
    return dict(zip(names, calibrated.T, strict=True))
