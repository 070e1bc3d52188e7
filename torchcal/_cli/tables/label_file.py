"""Labels that lie apart from the scores: in a second file, or in an array of their own."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from torchcal._cli.options import Options
from torchcal._cli.tables.cells import Values, as_text, number_in, spellings
from torchcal._cli.tables.formats import is_table
from torchcal._cli.tables.ids import Side
from torchcal._cli.tables.joining import SampleScores, paired_labels
from torchcal._cli.tables.label_columns import LABEL_NAMES, find_label_columns, is_by_positive, read_labels
from torchcal._cli.tables.labels import Labels, ScoreShape, canonical_name, meaning_of
from torchcal._cli.tables.names import tidied
from torchcal._cli.tables.reader import read_table
from torchcal._cli.tables.table import Table
from torchcal._core.errors import RefusalError
from torchcal._storage.array_shards import open_column


def read_label_file(path: Path, scores: Side, shape: ScoreShape, sample: SampleScores, options: Options) -> Labels:
    """The label of each row of scores, in the order of those."""
    if is_table(path):
        labels, side = _from_table(path, scores, shape, options)
    else:
        labels, side = _from_array(path, shape, options)
    return labels._replace(values=paired_labels(scores, side, labels.values, sample, options))


def _from_table(path: Path, scores: Side, shape: ScoreShape, options: Options) -> tuple[Labels, Side]:
    table = read_table(path, options.label or LABEL_NAMES, encoding=options.encoding, has_header=options.has_header)
    columns = [0]
    if len(table.names) > 1 or options.label is not None:
        columns = find_label_columns(table, options.label)
    elif _starts_with_a_label(table):
        _refuse_possible_header(table, scores)
        table = read_table(path, (), encoding=options.encoding, has_header=False)
    return read_labels(table, columns, shape, options), Side(path, len(table), table, used=table.names_of(columns))


def _starts_with_a_label(table: Table) -> bool:
    """Whether what was taken for the header of a single column is a number, or a class that comes again."""
    if table.separator is None or not table.has_header:
        return False
    labels, _ = spellings(as_text(table, 0))
    return number_in(table.names[0]) is not None or table.names[0] in tidied(labels)


def _refuse_possible_header(table: Table, scores: Side) -> None:
    if len(table) == scores.n_rows:
        first = table.names[0]
        raise RefusalError(
            "pairing",
            f"{table.path} has one line more than {scores.path} has rows. If its first line, {first!r}, is a header, "
            f"confirm it with --label {first}.",
        )


def _from_array(path: Path, shape: ScoreShape, options: Options) -> tuple[Labels, Side]:
    if options.label:
        raise ValueError(f"--label applies to a table of labels, not to {path}.")
    numbers = np.atleast_1d(open_column(path, "labels").read(()).double().numpy())
    side = Side(path, len(numbers))
    if numbers_are_names(options, one_for_each_score=numbers.shape[1:] == (shape.width,)):
        return labels_from_names(numbers, shape.width, options), side
    return Labels(numbers), side


def numbers_are_names(options: Options, one_for_each_score: bool) -> bool:
    """Whether the numbers in an array of labels name classes, by a flag or as they did for the calibrator's fit."""
    if options.classes or options.positive:
        return True
    if options.fitted_positive is not None:
        positive = canonical_name(options.fitted_positive)
        return isinstance(positive, float) and positive != 1

    fitted = [meaning_of(name) for name in options.fitted_classes or ()]
    are_numbers = all(isinstance(meaning, float) for meaning in fitted)
    are_indices = fitted == list(range(len(fitted)))
    return are_numbers and not are_indices and not one_for_each_score


def labels_from_names(numbers: Values, width: int, options: Options) -> Labels:
    """An array of numbers that name classes is read as a table's column of them is."""
    cells = pa.chunked_array([numbers.ravel()])
    table = Table(options.labels_file or options.file, ["labels"], lambda _: cells, len(cells))
    if is_by_positive(options):
        width = 1
    labels = read_labels(table, [0], ScoreShape(width), options)
    return labels._replace(values=labels.values.reshape(numbers.shape))
