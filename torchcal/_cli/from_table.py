"""Picks scores, labels and weights out of a table."""

import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from torchcal._cli.joining import matching_rows
from torchcal._cli.labels import (
    LabelColumn,
    Values,
    binary_labels,
    class_labels,
    class_names_in,
    correctness,
    in_order_of,
)
from torchcal._cli.predictions import Predictions, is_table
from torchcal._core.errors import first_few
from torchcal._core.issues import warn, warn_of
from torchcal._data.segments import MOST_LEVELS, is_a_quantity, looks_like_a_quantity
from torchcal._storage.cells import as_text, decimal_mark, is_list, is_missing, number_in, read_numbers, spellings
from torchcal._storage.shards import LABEL_KEYS, open_column
from torchcal._storage.table import Table, listed, name_key, tidied
from torchcal._storage.table_reader import read_table

_TRUE_NAMES = ("true_label", "y_true", *LABEL_KEYS)
_PREDICTED_NAMES = ("pred_label", "predicted_label")
_MAYBE_PREDICTED_NAMES = ("pred", "predicted", "prediction", "y_pred")
_CONFIDENCE = "confidence"
_SUMMARY = re.compile(r"\s*((grand|sub) ?)?(totals?|sum|summe|gesamt|mean|average|avg|median):?\s*", re.IGNORECASE)


def open_table(path: Path, args: Namespace, sought: Sequence[str]) -> Table:
    return read_table(path, sought, encoding=args.encoding, has_header=args.header)


def score_columns(table: Table, args: Namespace, other_than: Collection[int] = ()) -> list[int]:
    """The columns of an earlier fit are put in its order, and --classes with them."""
    columns, fitted = table.select(args.scores or [_CONFIDENCE], other_than), args.notes_of_fit.get("columns") or []
    if sorted(name_key(table.names[k]) for k in columns) != sorted(map(name_key, fitted)):
        return columns
    if set(ordered := table.select(fitted)) != set(columns):
        return columns
    if set(args.classes or ()) == set(args.notes_of_fit.get("classes") or ()):
        args.classes = args.notes_of_fit.get("classes")
    elif len(args.classes or ()) == len(columns):
        args.classes = [args.classes[columns.index(k)] for k in ordered]
    return ordered


def read_scores(table: Table, columns: Sequence[int], decimal: str) -> Values:
    """(rows, columns), or (rows,) for one column."""
    if len(set(columns)) < len(columns):
        raise ValueError(f"--scores names a column twice: {listed([table.names[k] for k in columns])}.")
    return _stacked([read_numbers(table, column, decimal) for column in columns])


def _stacked(columns: list[Values]) -> Values:
    return columns[0] if len(columns) == 1 else np.column_stack(columns)


def complete_rows(table: Table, scores: Values, others: Sequence[Values], fate: str, by_entry: bool = False) -> Any:
    """Which rows have all their values, or `by_entry` any. What is missing is reported."""
    blank: Any = np.isnan(scores.reshape(len(table), -1))
    missing, hint = blank.all(1) if by_entry else blank.any(1), ""
    if (missing & ~blank.all(1)).any():
        hint = " If a blank score is an option that does not exist, write -inf there, or 0 among probabilities."
    for part in others:
        missing |= np.isnan(part.reshape(len(table), -1)).any(1)
    if missing.all():
        raise ValueError(f"Every row of {table.path} has a missing value in the chosen columns.{hint}")
    if count := int(missing.sum()):
        where = first_few((missing.nonzero()[0] + 1 if table.lines is None else table.lines[missing])[:6].tolist(), 5)
        warn(
            "table",
            f"{count} of {len(missing)} rows of {table.path} {'has' if count == 1 else 'have'} a missing value in a "
            f"chosen column, and {'was' if count == 1 else 'were'} {fate} "
            f"({'row' if table.lines is None else 'line'}{'s' * (count > 1)} {where}).{hint}",
        )
    return ~missing


def _refuse_summary(table: Table, scores: Values) -> None:
    """Spreadsheets add such rows. A word alone proves nothing, so the row must also hold what it says."""
    first = scores.reshape(len(table), -1)[:, 0]
    for row in range(max(len(table) - 3, 2), len(table)) if table.text and table.text.separator else ():
        cells = (table.column(k)[row].as_py().strip() for k in range(len(table.names)))
        word = next(filter(None, cells), "")
        if _SUMMARY.fullmatch(word) and np.isfinite(first[row]) and len(above := first[:row][np.isfinite(first[:row])]):
            digits = len(f"{first[row]:.12g}".partition(".")[2])
            if any(abs(f(above) - first[row]) <= 0.51 * 10.0 ** -max(digits, 2) for f in (np.mean, np.sum, np.median)):
                raise ValueError(f"{table.place(row, 0)}: {word!r} marks a summary row, not a sample. Delete it.")


def labelled_table(args: Namespace) -> Predictions:
    own_labels = args.labels is None
    sought = [*(args.scores or [_CONFIDENCE]), *filter(None, [args.predicted, args.weights, args.groups]), *args.by]
    table = open_table(args.file, args, [*sought, *(args.label or _TRUE_NAMES if own_labels else ())])
    label_columns = _label_columns(table, args.label) if own_labels else []
    weight_columns = table.select([args.weights]) if args.weights else []
    predicted = _predicted_column(table, args, label_columns)
    if args.scores is None and not own_labels and table.text and table.text.separator and table.text.header is None:
        args.scores = ["*"]
    if args.scores is None and (predicted is None or table.find(_CONFIDENCE) is None):
        raise ValueError(f"Name the score columns of {args.file} with --scores. {table.listing()}")
    others = [*label_columns, *weight_columns, *([] if predicted is None else [predicted])]
    ids = [_one_column(table, "groups", args.groups)] if args.groups else []
    ids += [_one_column(table, "by", name) for name in args.by]
    columns = score_columns(table, args, other_than={*others, *ids})
    for column, count in Counter([*others, *set(columns)]).items():
        if count > 1:
            raise ValueError(f"Column {table.names[column]!r} is named for two roles. Choose one.")
    names = [table.names[column] for column in columns]

    decimal = args.decimal or decimal_mark(table, [*columns, *weight_columns])
    scores = as_read = read_scores(table, columns, decimal)
    weights = read_scores(table, weight_columns, decimal) if weight_columns else None
    _refuse_summary(table, scores)
    classes, width = None, scores.size // len(table)
    own_names = names if len(names) == width else None
    if predicted is not None:
        labels = _correctness(table, args, label_columns, predicted, scores)
    elif own_labels:
        labels, classes = _labels(table, label_columns, args, own_names, width)
    else:
        labels, classes = separate_labels(args, len(table), own_names, width, table)
    by_entry, others_needed = args.task == "multilabel" and labels.shape == scores.shape, [labels]
    if by_entry:
        scores, others_needed = np.where(np.isnan(labels), np.nan, scores), []
    kept = complete_rows(table, scores, [*others_needed, *([] if weights is None else [weights])], "left out", by_entry)
    if by_entry and (blank := np.isnan(scores))[kept].any():
        warn(
            "table",
            f"{blank[kept].sum():,} of {blank[kept].size:,} labels or scores are blank. Each was left out alone.",
        )
        scores, labels = (
            np.where(blank, np.nan_to_num(as_read, nan=0.5), scores),
            np.where(blank, args.ignore_index, labels),
        )
    rows = slice(None) if kept.all() else kept
    return Predictions(
        args.file,
        torch.from_numpy(scores[rows]),
        torch.from_numpy(labels[rows]),
        None if weights is None else torch.from_numpy(weights[rows]),
        top_label=predicted is not None,
        columns=names,
        classes=classes,
        lines=None if table.lines is None else table.lines[rows],
        rows_skipped=int((~kept).sum()),
        groups=_groups(table, ids[0])[kept] if args.groups else None,
        segments=read_segments(table, args, decimal, kept),
    )


def read_segments(table: Table, args: Namespace, decimal: str, kept: Any) -> dict[str, Any] | None:
    """The columns of --by. A quantity is given as numbers, for the library to cut, and all else as it was written."""
    found = {}
    for name in args.by:
        column = _one_column(table, "by", name)
        texts, codes = spellings(as_text(table, column))
        mark = "." if table.text is None or not table.text.separator else decimal
        is_quantity = args.quantities[name] if name in args.quantities else _holds_a_quantity(texts, mark)
        values = read_numbers(table, column, mark) if is_quantity else np.array(tidied(texts), dtype=object)[codes]
        found[name] = values[kept]
    return found or None


def _holds_a_quantity(texts: list[str], decimal: str) -> bool:
    """It warns of whole numbers that may be one."""
    numbers = [math.nan if is_missing(text) else number_in(text, decimal) for text in texts]
    if len(texts) <= MOST_LEVELS or None in numbers:
        return False
    if is_a_quantity(np.unique(np.array(numbers))):
        return True
    warn_of(*looks_like_a_quantity(np.array(numbers)))
    return False


def _groups(table: Table, column: int) -> Any:
    texts, codes = spellings(as_text(table, column))
    # A row with no id shares it with no other.
    return np.where(np.array([is_missing(text, True) for text in texts])[codes], -1 - np.arange(len(codes)), codes)


def _one_column(table: Table, flag: str, name: str) -> int:
    found = table.select([name])
    if len(found) != 1:
        raise ValueError(f"--{flag} must name one column, but {name!r} matches {len(found)}.")
    return found[0]


def separate_labels(
    args: Namespace, n_rows: int, columns: Sequence[str] | None, width: int, scores: Table | None = None
) -> tuple[Values, list[str] | None]:
    """The labels of the LABELS file for each row of scores: by id if both files have ids, else in order."""
    if is_table(args.labels):
        table = _label_table(args, n_rows)
        found = [0] if len(table.names) == 1 and args.label is None else _label_columns(table, args.label)
        labels, classes = _labels(table, found, args, columns, width)
        used = {*(columns or ()), *(table.names[column] for column in found)}
        if scores is not None and (places := matching_rows(scores, table, args.id, used)) is not None:
            labels = np.concatenate([labels, np.full_like(labels[:1], np.nan)])[places]
    else:
        if args.label:
            raise ValueError(f"--label applies to a table of labels, not to {args.labels}.")
        labels, classes = np.atleast_1d(open_column(args.labels, "labels").read(()).double().numpy()), None
        if args.classes or args.positive:
            labels, classes = labels_of_array(labels, args, width)
    if len(labels) != n_rows:
        raise ValueError(f"{args.labels} has {len(labels)} rows of labels, but {args.file} has {n_rows} of scores.")
    return labels, classes


def labels_of_array(numbers: Values, args: Namespace, width: int) -> tuple[Values, list[str] | None]:
    """Numbers that --classes or --positive name, read as a table's column of them is."""
    cells = pa.chunked_array([numbers.ravel()])
    table = Table(args.labels or args.file, ["labels"], lambda _: cells, len(cells))
    labels, classes = _labels(table, [0], args, None, width if args.classes else 1)
    return labels.reshape(numbers.shape), classes


def _label_table(args: Namespace, n_rows: int) -> Table:
    table = open_table(args.labels, args, args.label or _TRUE_NAMES)
    if not table.text or table.text.header is None or len(table.names) > 1 or args.label is not None:
        return table
    # A bare list of labels has no header: its first line is a number, or a class that comes again.
    first = table.names[0]
    if number_in(first) is None and first not in tidied(spellings(as_text(table, 0))[0]):
        return table
    if len(table) == n_rows:
        raise ValueError(
            f"{args.labels} has one line more than {args.file} has rows. If its first line, {first!r}, is a "
            f"header, confirm it with --label {first}."
        )
    return read_table(args.labels, (), encoding=args.encoding, has_header=False)


def _label_columns(table: Table, names: Sequence[str] | None) -> list[int]:
    found = table.select(names) if names else _present(table, _TRUE_NAMES)
    if not names and len(found) != 1:
        raise ValueError(f"Name the label column of {table.path} with --label. {table.listing()}")
    return found


def _present(table: Table, names: Sequence[str]) -> list[int]:
    return [column for name in names if (column := table.find(name)) is not None]


def _predicted_column(table: Table, args: Namespace, label_columns: list[int]) -> int | None:
    """The column of predicted classes, if this is a table of predictions with their confidence."""
    if args.predicted is not None:
        return table.select([args.predicted])[0]
    confidence = table.find(_CONFIDENCE)
    chosen = [confidence] if args.scores is None else table.select(args.scores, other_than=label_columns)
    if confidence is None or confidence not in chosen or args.positive is not None:
        return None
    found = _present(table, _PREDICTED_NAMES)
    if len(found) == 1 and len(label_columns) == 1 and label_columns[0] in _present(table, _TRUE_NAMES):
        return found[0]
    if args.scores is not None and (found := found + _present(table, _MAYBE_PREDICTED_NAMES)):
        name = table.names[found[0]]
        warn(
            "table",
            f"{table.names[confidence]!r} was read as the probability that the label is 1. If the label is the true "
            f"class, and that is the confidence in {name!r}, pass --predicted {name}.",
        )
    return None


def _correctness(table: Table, args: Namespace, label_columns: list[int], predicted: int, scores: Values) -> Values:
    if scores.ndim > 1 or len(label_columns) != 1 or args.classes or args.positive or args.task == "multilabel":
        raise ValueError(
            "With a predicted class, the table must hold one column of labels and one of confidences, and "
            "--classes, --positive and --task multilabel do not apply."
        )
    true, guessed = (LabelColumn.read(table, column, args.decimal) for column in (label_columns[0], predicted))
    n_classes = len({*true.meanings.values(), *guessed.meanings.values()})
    if n_classes == 2 and args.inputs != "logits" and (scores < 0.5).any():
        warn(
            "table",
            "There are two classes, but some confidences are below 0.5. If the scores are the probability of one "
            "class, and not of the predicted one, name that class with --positive.",
        )
    return correctness(true, guessed, args.ignore_index)


def _labels(
    table: Table, found: list[int], args: Namespace, columns: Sequence[str] | None, width: int
) -> tuple[Values, list[str] | None]:
    known = args.classes or [name for names in class_names_in(columns or []) for name in names]
    if len(found) == 1 and width > 1 and is_list(table, found[0]) and str(table.column(found[0])[0]) not in known:
        return read_numbers(table, found[0], ".").astype(float), None
    if len(found) > 1 or width == 1:
        if len(found) != width:
            raise ValueError(f"--label must name one column, or one for each of the {width} scores, not {len(found)}.")
        if args.classes is not None:
            raise ValueError("--classes needs one label column and a score for each class. Use --positive.")
        known = [] if args.positive is None else [args.positive]
        if columns is not None and width > 1:
            found = [found[k] for k in in_order_of(columns, [table.names[column] for column in found])]
        read = [LabelColumn.read(table, column, args.decimal, known) for column in found]
        return _stacked([binary_labels(labels, args) for labels in read]), None
    if args.positive is not None:
        raise ValueError(
            f"--positive is for a single score, but there are {width}. Give the class of each with --classes; "
            "of two, the second is the positive one."
        )
    labels = LabelColumn.read(table, found[0], args.decimal, known)
    return class_labels(labels, columns, width, args.classes, args.ignore_index)
