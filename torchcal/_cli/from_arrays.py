"""Picks scores, labels and weights out of array files and shard folders. The scores are not read yet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcal._cli.options import Options
from torchcal._cli.predictions import Predictions
from torchcal._cli.tables.columns import score_patterns
from torchcal._cli.tables.formats import format_of, is_table, parquet_files
from torchcal._cli.tables.ids import Side
from torchcal._cli.tables.label_file import labels_from_names, numbers_are_names, read_label_file
from torchcal._cli.tables.labels import ScoreShape
from torchcal._cli.tables.names import listed
from torchcal._core.issues import warn
from torchcal._storage.array_files import UNNAMED, naming_damage, open_arrays
from torchcal._storage.array_shards import open_column
from torchcal._storage.arrays import Array, as_array
from torchcal._storage.parquet import ParquetPart
from torchcal._storage.shard import LABEL_KEYS, SCORE_KEYS, WEIGHT_KEYS
from torchcal._storage.shards import Shards

_SCORES_AT_ONCE = 2**22


def is_read_as_table(options: Options) -> bool:
    """Parquet with the usual columns, of which no flag names any, is streamed as shards are. It then has no limit."""
    path = options.file
    if not is_table(path):
        return False
    flags = (options.scores, options.label, options.labels_file, options.predicted, options.weights, options.scale)
    is_parquet = path.is_dir() or format_of(path) == ".parquet"
    if not is_parquet or any(flags) or score_patterns(options) or options.names_a_positive or options.classes:
        return True
    return {name.lower() for name in ParquetPart(parquet_files(path)[0]).names}.isdisjoint(SCORE_KEYS)


def stored_scores(options: Options) -> Predictions:
    """With the segments of --by, and with the labels and weights that lie beside them under the usual names."""
    path = options.file
    if options.scores is None:
        return Predictions(path, Shards(path), segments=_read_segments(options))

    arrays = _named_arrays(path, "--scores")
    scores = _choose(path, arrays, "--scores", options.scores)
    labels = [arrays[key] for key in LABEL_KEYS if key in arrays]
    weights = [arrays[key] for key in WEIGHT_KEYS if key in arrays]
    return Predictions(
        path,
        replace(scores, holds_probs=options.scores[0] == "probs"),
        labels=labels[0] if len(labels) == 1 else None,  # Of several, --label must choose.
        weights=next(iter(weights), None),
        segments=_read_segments(options),
    )


def labelled_arrays(options: Options) -> Predictions:
    if options.predicted is not None:
        raise ValueError(f"--predicted applies to tables, but {options.file} is not one.")
    predictions = stored_scores(options)
    if options.weights is not None:
        predictions = replace(predictions, weights=_open_weights(options.file, options.weights))
    if options.groups is not None:
        predictions = replace(predictions, groups=_read_ids(options.file, "--groups", options.groups))

    if options.labels_file is not None and is_table(options.labels_file):
        return _with_table_of_labels(predictions, options.labels_file, options)
    predictions = _with_array_of_labels(predictions, options)
    if options.classes or options.fitted_classes or options.names_a_positive:
        return _with_named_labels(predictions, options)
    return predictions


def segment_name(by: str) -> str:
    """A file of segments is named by its stem, so that a fit's column is found again in another folder."""
    if Path(by).is_file():
        return Path(by).stem
    return by


def _read_segments(options: Options) -> dict[str, Any] | None:
    segments = {segment_name(by): _read_ids(options.file, "--by", by) for by in options.by}
    if len(segments) < len(options.by):
        raise ValueError(f"The files of --by must differ in more than their folder and suffix: {listed(options.by)}.")
    return segments or None


def _open_weights(path: Path, name: str) -> Array:
    if Path(name).is_file():
        return open_column(Path(name), "weights")
    return _open_named(path, "--weights", [name])


def _read_ids(path: Path, flag: str, name: str) -> Any:
    """An array of the file at `path`, or a file of its own. Ids may be text, which only NumPy's files can hold."""
    own_file = Path(name)
    if own_file.is_file() and own_file != path:
        if own_file.suffix.lower() == ".npy":
            with naming_damage(own_file):
                return np.load(own_file, allow_pickle=False)
        return open_column(own_file, "labels").read(())

    if path.is_dir() or format_of(path) == ".parquet":
        return Shards(path)._column(name)
    if path.suffix.lower() == ".npz":
        with naming_damage(path), path.open("rb") as stream:
            archive = np.load(stream, allow_pickle=False)
            if name in archive:
                return archive[name]
    return _open_named(path, flag, [name]).read(())


def _with_array_of_labels(predictions: Predictions, options: Options) -> Predictions:
    if options.label is not None:
        return replace(predictions, labels=_open_named(options.labels_file or options.file, "--label", options.label))
    if options.labels_file is not None:
        return replace(predictions, labels=open_column(options.labels_file, "labels"))
    if predictions.first_labels() is None:
        raise ValueError(
            f"{options.file} holds no labels: no array of numbers named {' or '.join(LABEL_KEYS)}. "
            "Name a file of labels after it, or their array with --label."
        )
    return predictions


def _with_named_labels(predictions: Predictions, options: Options) -> Predictions:
    """With class indices in place of numbers that name classes, such as those of --classes 1,2,3."""
    if predictions.labels is None:
        parts = [as_array("labels", shard.labels) for shard in Shards(options.file)]
    else:
        parts = [as_array("labels", predictions.labels)]
    shape = predictions.first_scores().shape
    if not numbers_are_names(options, one_for_each_score=parts[0].shape == shape):
        return predictions

    numbers = np.concatenate([part.read(()).double().numpy() for part in parts])
    labels = labels_from_names(numbers, _scores_in_a_row(shape, options.class_dim or 1), options)
    return replace(
        predictions, labels=torch.from_numpy(labels.values), classes=labels.classes, negatives=labels.negatives
    )


def _scores_in_a_row(shape: tuple[int, ...], class_dim: int) -> int:
    if len(shape) == 1 or class_dim >= len(shape):
        return 1
    return shape[class_dim]


def _with_table_of_labels(predictions: Predictions, path: Path, options: Options) -> Predictions:
    arrays = [predictions.first_scores()]
    if isinstance(predictions.scores, Shards):
        arrays = [shard.scores for shard in predictions.scores]
    for array in arrays:
        if len(array.shape) not in (1, 2):
            raise ValueError(f"Scores of shape {tuple(array.shape)} need their labels in an array file, not a table.")

    side = Side(options.file, n_rows=sum(array.shape[0] for array in arrays))
    width = _scores_in_a_row(arrays[0].shape, 1)
    labels = read_label_file(path, side, ScoreShape(width), partial(_sample_rows, arrays, width), options)
    values, n_skipped = _with_blanks_ignored(labels.values, path, options)
    return replace(
        predictions,
        labels=torch.from_numpy(values),
        classes=labels.classes,
        negatives=labels.negatives,
        rows_skipped=n_skipped,
    )


def _with_blanks_ignored(labels: Any, path: Path, options: Options) -> tuple[Any, int]:
    """Also how many rows are left with no label. They cannot be dropped, since their scores stay on disk."""
    is_blank: Any = np.isnan(labels).reshape(len(labels), -1)
    has_blanks = is_blank.any(1)
    if not has_blanks.any():
        return labels, 0

    text = f"{has_blanks.sum()} of {len(labels)} rows of {path} have a missing label"
    if options.task == "multilabel":
        warn("missing_labels", f"{text}, which was left out.")
        is_ignored = is_blank
    else:
        warn("missing_labels", f"{text}, and were left out.")
        is_ignored = np.broadcast_to(has_blanks[:, None], is_blank.shape)
    return np.where(is_ignored.reshape(labels.shape), options.ignore_index, labels), int(is_ignored.all(1).sum())


def _sample_rows(arrays: Sequence[Array], width: int, step: int) -> Any:
    """Each `step`-th row of all the arrays, which are read a part at a time."""
    n_at_once = max(1, _SCORES_AT_ONCE // width)
    kept = []
    n_before = 0
    for array in arrays:
        for start in range(0, array.shape[0], n_at_once):
            stop = min(start + n_at_once, array.shape[0])
            rows_to_next_sample = -(n_before + start) % step
            first = start + rows_to_next_sample
            if first < stop:
                # A copy, so that the rows between them can be freed.
                kept.append(array.read((slice(first, stop),))[::step].to(torch.float64, copy=True))
        n_before += array.shape[0]
    return torch.cat(kept).reshape(-1, width).numpy()


def _open_named(path: Path, flag: str, names: Sequence[str]) -> Array:
    return _choose(path, _named_arrays(path, flag), flag, names)


def _named_arrays(path: Path, flag: str) -> dict[str, Array]:
    arrays = {} if path.is_dir() else open_arrays(path)
    if not arrays or UNNAMED in arrays:
        raise ValueError(f"{flag} names a column or an array, but {path} has no such names to choose from.")
    return arrays


def _choose(path: Path, arrays: Mapping[str, Array], flag: str, names: Sequence[str]) -> Array:
    if len(names) != 1 or names[0] not in arrays:
        raise ValueError(f"{flag} must name one array of {path} ({listed(sorted(arrays))}), but is {listed(names)}.")
    return arrays[names[0]]
