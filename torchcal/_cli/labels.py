"""Turns a table's label cells, numbers or class names, into the labels that the library takes."""

import itertools
import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from torchcal._core.issues import warn
from torchcal._storage.cells import as_text, decimal_mark, is_missing, not_a_number, number_in, spellings
from torchcal._storage.table import Table, listed, name_key, tidied

Values = NDArray[np.float64]
"""A label for each row of the table; NaN where it is missing."""
Label = float | str

_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


@dataclass(frozen=True)
class LabelColumn:
    table: Table
    column: int
    cells: list[str]
    """Each spelling once."""
    codes: NDArray[np.int32]
    meanings: dict[str, Label]
    """Each spelling that occurs, as a number where it is one. Missing values are left out."""

    @staticmethod
    def read(table: Table, column: int, decimal: str | None, known: Iterable[str] = ()) -> "LabelColumn":
        """A spelling in `known` is a class, even if it is "NA"."""
        cells, codes = spellings(as_text(table, column))
        mark, names = decimal or decimal_mark(table, [column]), set(known)
        found = {cell: _meaning(cell, mark) for cell in cells}
        named = any(
            isinstance(m, str) and not is_missing(c) and c.strip().casefold() not in _TRUTH for c, m in found.items()
        )
        meanings = {
            cell: meaning for cell, meaning in found.items() if cell.strip() in names or not is_missing(cell, named)
        }
        return LabelColumn(table, column, cells, codes, meanings)

    @property
    def is_numeric(self) -> bool:
        return not any(isinstance(meaning, str) for meaning in self.meanings.values())

    @property
    def has_words(self) -> bool:
        """Its numbers are then codes, and 012 is not 12."""
        return any(isinstance(_folded(meaning), str) for meaning in self.meanings.values())

    def mapped(self, value_of: Callable[[str, Label], float]) -> Values:
        values = {cell: value_of(cell, meaning) for cell, meaning in self.meanings.items()}
        return np.array([values.get(cell, math.nan) for cell in self.cells], float)[self.codes]

    def row_of(self, cell: str) -> int:
        return int((self.codes == self.cells.index(cell)).argmax())

    def place(self, cell: str) -> str:
        return f"{self.table.place(self.row_of(cell), self.column)}: {cell.strip()[:40]!r}"


def _meaning(cell: str, decimal: str = ".") -> Label:
    number = number_in(cell, decimal)
    # Beyond 2^53, as with long identifiers, different numbers would become one float.
    return number if number is not None and abs(number) < 2**53 else cell.strip()


def _folded(label: Label) -> Label:
    return _TRUTH.get(label.casefold(), name_key(label) or label) if isinstance(label, str) else label


def binary_labels(labels: LabelColumn, args: Namespace) -> Values:
    """The outcomes that a single score forecasts: 0, 1, or a share between them."""
    positive, ignore_index = args.positive, args.ignore_index
    counted = {cell: _folded(meaning) for cell, meaning in labels.meanings.items() if meaning != ignore_index}
    if positive is None:
        for cell, value in counted.items():
            if not (isinstance(value, float) and 0 <= value <= 1):
                raise ValueError(
                    f"{labels.place(cell)} is not 0 or 1, as the label of a single score must be. The labels are "
                    f"{listed(sorted(counted))}: name the one that the score forecasts with --positive."
                )
        return labels.mapped(lambda cell, _: float(counted.get(cell, ignore_index)))
    wanted = _folded(_meaning(positive))
    if isinstance(wanted, float) and labels.has_words:
        counted, wanted = {cell: cell.strip() for cell in counted}, positive
    elif len(counted) > 1 and len(set(counted.values())) == 1 and wanted in counted.values():
        counted, wanted = {cell: cell for cell in counted}, positive  # Only their spelling tells the classes apart.
    if wanted not in counted.values():
        if args.command != "monitor":
            raise ValueError(f"--positive must be one of the labels {listed(sorted(counted))}, but is {positive!r}.")
        if not args.state.exists() or len(counted) > 1:  # Otherwise it is a quiet day.
            warn("table", f"No label is {positive!r}, so all count as negative: {listed(sorted(counted))}.")
    if len(set(counted.values())) > 2:
        others = sorted(cell for cell, value in counted.items() if value != wanted)
        warn("table", f"There are more than two labels. All but {positive!r} count as negative: {listed(others)}.")
    return labels.mapped(lambda cell, _: float(counted[cell] == wanted) if cell in counted else ignore_index)


def class_labels(
    labels: LabelColumn, columns: Sequence[str] | None, width: int, classes: Sequence[str] | None, ignore_index: int
) -> tuple[Values, list[str] | None]:
    """Class indices, and the class of each score column unless the labels are indices already."""
    counted = {cell: meaning for cell, meaning in labels.meanings.items() if meaning != ignore_index}
    if classes is not None:
        if len(classes) != width or len(set(classes)) != width:
            raise ValueError(f"--classes must name {width} different classes, one for each score: {listed(classes)}.")
        names: list[str] | None = list(classes)
    else:
        names = _infer_classes(labels, counted, columns or [], width)
    if names is None:
        return labels.mapped(lambda _, meaning: float(meaning)), None
    positions = _positions(counted, names)
    for cell in (cell for cell in counted if cell not in positions):
        raise ValueError(f"{labels.place(cell)} is not one of the classes {listed(names)}.")
    return labels.mapped(lambda cell, _: positions.get(cell, ignore_index)), names


def _positions(labels: dict[str, Label], names: Sequence[str]) -> dict[str, int]:
    """Where each label stands among the names. Spelling counts only where it tells two names apart."""
    found: dict[str, int] = {}
    keys: list[Callable[[str, Label], Label]] = [lambda _, m: _folded(m), lambda _, m: m, lambda text, _: text]
    for key in keys:
        places: dict[Label, int | None] = {}
        for k, own in enumerate(key(name, _meaning(name)) for name in names):
            places[own] = None if own in places else k
        found |= {
            cell: place for cell, meaning in labels.items() if (place := places.get(key(cell, meaning))) is not None
        }
    return found


def in_order_of(scores: Sequence[str], labels: Sequence[str]) -> list[int]:
    """The place among the label columns of each score's own: by name where the names match, else as they come."""
    pairs = itertools.product(class_names_in(scores), class_names_in(labels))
    matches = [(own, _positions({name: _meaning(name) for name in own}, theirs)) for own, theirs in pairs]
    own, found = max(matches, key=lambda match: len(set(match[1].values())), default=([], {}))
    if len(set(found.values())) == len(scores):
        return [found[name] for name in own]
    if any(found.get(name, k) != k and not name.isdigit() for k, name in enumerate(own)):
        raise ValueError(
            f"The labels {listed(labels)} match only some of the scores {listed(scores)} by name. Rename them."
        )
    return list(range(len(scores)))


def class_names_in(columns: Sequence[str]) -> list[list[str]]:
    """The class names that columns may stand for: their own, and those left without a common start and end."""
    folded = [column.lower() for column in columns]
    start = commonprefix(folded)  # noqa: RUF071
    end = commonprefix([column[len(start) :][::-1] for column in folded])[::-1]  # noqa: RUF071
    # Cut where a word ends, or p_cat and p_cow would be the classes "at" and "ow".
    starts = [0, *(k for k in range(1, len(start) + 1) if not start[k - 1].isalnum())]
    starts += [len(start.rstrip("0123456789")), len(start)]
    ends = [0, *(k for k in range(1, len(end) + 1) if not end[-k].isalnum()), len(end.lstrip("0123456789"))]
    cuts = [(first, last) for first in sorted(set(starts), reverse=True) for last in sorted(set(ends), reverse=True)]
    readings = [tidied([column[first : len(column) - last] for column in columns]) for first, last in cuts]
    # In p-1, p-2 the hyphen is no minus sign, which the longest cut, tried first, takes care of.
    return [names for names in readings if all(names) and len(set(names)) == len(names)]


def _infer_classes(
    labels: LabelColumn, counted: dict[str, Label], columns: Sequence[str], width: int
) -> list[str] | None:
    readings = [(names, _positions(counted, names)) for names in class_names_in(columns)] if columns else []
    names, positions = max(readings, key=lambda reading: len(reading[1]), default=([], {}))
    by_name = bool(counted) and len(positions) == len(counted)
    indices = [float(k) for k in range(width)]
    if labels.is_numeric:
        if not by_name or all(counted[cell] == k for cell, k in positions.items()):
            _warn_if_out_of_order(columns)
            return None
        numbers = set(map(_meaning, names))
        if set(counted.values()) <= set(indices) and numbers != set(indices) and len(numbers) == len(names):
            raise ValueError(
                f"The labels {listed(sorted(counted))} may count the score columns {listed(columns)} from 0, or "
                "match the numbers in their names. Give the class of each column, in order, with --classes."
            )
    if by_name:
        return names
    words = [cell for cell, meaning in counted.items() if isinstance(meaning, str)]
    if len(words) == 1 and set(counted.values()) - set(words) <= set(indices) and len(counted) > 1:
        raise not_a_number(labels.table, labels.row_of(words[0]), labels.column, words[0])
    if any(isinstance(counted[cell], str) and cell.casefold() not in _TRUTH for cell in positions):
        cell = next(cell for cell in counted if cell not in positions)
        raise ValueError(
            f"{labels.place(cell)} matches none of the score columns {listed(columns)}, though other labels do. "
            "Correct it, or give the class of each column, in order, with --classes."
        )
    ordered = sorted(counted)
    if len(set(map(_folded, counted.values()))) != width or len(ordered) != width:
        raise ValueError(
            f"The {len(ordered)} labels {listed(ordered)} cannot be matched to the {width} scores by name. "
            "Give the class of each score, in order, with --classes."
        )
    warn(
        "table",
        f"The class names do not match the names of the scores, so they were taken in sorted order: "
        f"{listed(ordered)}. If the scores have another order, give it with --classes.",
    )
    return ordered


def _warn_if_out_of_order(columns: Sequence[str]) -> None:
    if len({re.sub(r"\d+", "0", column) for column in columns}) == 1:
        numbers = [[int(digits[:18]) for digits in re.findall(r"\d+", column)] for column in columns]
        if numbers != sorted(numbers):
            warn(
                "table",
                f"The labels count the score columns from 0 in the order given, {listed(columns)}, not by number.",
            )


def correctness(true: LabelColumn, predicted: LabelColumn, ignore_index: int) -> Values:
    """Whether each prediction was right."""
    for column, other in ((true, predicted), (predicted, true)):
        words = [cell for cell, meaning in column.meanings.items() if isinstance(_folded(meaning), str)]
        if words and other.is_numeric:
            raise ValueError(
                f"{column.place(words[0])} is not a number, as the classes of column "
                f"{other.table.names[other.column]!r} are. Spell the classes in one way in both."
            )
    are_codes = true.has_words and predicted.has_words
    # A column that has both "a" and "A", or 250.1 and 250.10, spells two classes so.
    twice = [
        {
            cell
            for cell, meaning in column.meanings.items()
            if counts[_folded(meaning)] > 1 and not (are_codes and isinstance(meaning, float))
        }
        for column in (true, predicted)
        if (counts := Counter(map(_folded, column.meanings.values()))) is not None
    ]
    if any(twice) and not all(twice):
        shown = listed(sorted(twice[0] | twice[1]))
        warn(
            "table",
            f"Some class names differ only in letter case or spelling ({shown}). They were taken as different classes.",
        )
    codes: dict[Label, int] = {}
    shared = {
        _folded(column.meanings[cell]) for column, cells in zip((true, predicted), twice, strict=True) for cell in cells
    }
    # After ", " every cell of a column starts with a space that is not its own.
    margin = any(all(cell.startswith(" ") for cell in column.meanings) for column in (true, predicted))

    def spelt(cell: str, meaning: Label) -> Label:
        if are_codes and isinstance(meaning, float):
            return f"={cell.strip()}"
        return f"={cell.strip() if margin else cell}" if _folded(meaning) in shared else _folded(meaning)

    first, second = (
        column.mapped(lambda cell, meaning: codes.setdefault(spelt(cell, meaning), len(codes)))
        for column in (true, predicted)
    )
    if not np.isin(first, second).any():
        warn("table", "No predicted class occurs among the true ones. Check that both columns spell the classes alike.")
    right = np.where(np.isnan(first + second), math.nan, first == second)
    return np.where(true.mapped(lambda _, meaning: meaning == ignore_index) == 1, ignore_index, right)
