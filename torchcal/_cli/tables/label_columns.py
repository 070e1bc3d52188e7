"""Finds the columns of labels in a table, and reads them as classes or outcomes, as the flags and the fit say."""

from collections.abc import Sequence
from dataclasses import replace

from torchcal._cli.options import Options
from torchcal._cli.tables.cells import is_list, read_numbers, side_by_side
from torchcal._cli.tables.class_labels import class_labels
from torchcal._cli.tables.class_names import class_names_in, labels_of_scores, places_by_name, positions_among
from torchcal._cli.tables.labels import LabelColumn, Labels, ScoreShape
from torchcal._cli.tables.names import listed
from torchcal._cli.tables.outcomes import binary_labels, refuse_blank_negatives
from torchcal._cli.tables.table import Table
from torchcal._core.errors import RefusalError
from torchcal._storage.shard import LABEL_KEYS

LABEL_NAMES = ("true_label", "y_true", *LABEL_KEYS)
"""A column with such a name needs no --label."""


def find_label_columns(table: Table, patterns: Sequence[str] | None) -> list[int]:
    if patterns:
        return table.select(patterns)
    found = table.find_all(LABEL_NAMES)
    if len(found) != 1:
        raise ValueError(f"Name the label column of {table.path} with --label. {table.listing()}")
    return found


def is_by_positive(options: Options) -> bool:
    """Whether the labels are told apart by a positive class, and not by a list of all classes."""
    return options.names_a_positive and not options.classes


def read_labels(table: Table, columns: list[int], scores: ScoreShape, options: Options) -> Labels:
    if len(columns) > 1 or scores.width == 1:
        return _read_outcomes(table, columns, scores, options)

    (column,) = columns
    known_classes = _known_classes(scores, options)
    # A class may be called "[0, 10]", and so look like a list.
    if is_list(table, column) and str(table.column(column)[0]) not in known_classes:
        return Labels(read_numbers(table, column, ".").astype(float))
    if options.positive is not None:
        raise ValueError(
            f"--positive is for a single score, but there are {scores.width}. Give the class of each with --classes. "
            "Of two classes, the second is the positive one."
        )
    if scores.width == 2 and is_by_positive(options) and not options.fitted_classes:
        return _read_outcomes(table, columns, ScoreShape(1), options)

    labels = LabelColumn.read(table, column, options.decimal, known_classes)
    return class_labels(labels, scores, _stated_classes(labels, scores, options), options.ignore_index)


def _known_classes(scores: ScoreShape, options: Options) -> list[str]:
    """Every name that a flag, a score column or the fit may give to a class."""
    known = options.classes or [name for names in class_names_in(scores.names or []) for name in names]
    return [*known, *(options.fitted_classes or ())]


def _stated_classes(labels: LabelColumn, scores: ScoreShape, options: Options) -> Sequence[str] | None:
    """Those of --classes, or else those of the calibrator's fit."""
    given = options.classes
    fitted = options.fitted_classes
    if not fitted:
        return given
    if given:
        if places_by_name(fitted, given) not in (None, list(range(scores.width))):
            text = f"--classes is {listed(given)}, but the scores must be in the order of the fit: {listed(fitted)}."
            raise RefusalError("contradiction", text)
        return given

    # Numbers that are not among the fit's names are indices already.
    counted = labels.counted(options.ignore_index)
    if labels.is_numeric and len(positions_among(counted, fitted)) < len(counted):
        return None
    return fitted


def _read_outcomes(table: Table, columns: list[int], scores: ScoreShape, options: Options) -> Labels:
    """A column of labels for each score."""
    if len(columns) != scores.width:
        raise ValueError(
            f"--label must name one column, or one for each of the {scores.width} scores, but names {len(columns)}."
        )
    if options.classes is not None:
        raise ValueError("--classes needs one label column and a score for each class. Use --positive.")
    if scores.names is not None and scores.width > 1:
        columns = [columns[k] for k in labels_of_scores(scores.names, table.names_of(columns))]

    known_classes = [name for name in (options.positive, options.fitted_positive, *(options.negative or ())) if name]
    outcomes = []
    for column in columns:
        found = binary_labels(LabelColumn.read(table, column, options.decimal, known_classes), options)
        outcomes.append(found.values)
        options = replace(options, known_negatives=found.negatives)  # A monitor holds the next column to them too.
    values = side_by_side(outcomes)
    refuse_blank_negatives(values, options.ignore_index, table.path)
    return Labels(values, negatives=options.known_negatives)
