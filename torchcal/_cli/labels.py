"""Turns a table's label cells, numbers or class names, into the labels that the library takes."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchcal._core.errors import warn
from torchcal._storage.cells import decimal_mark, is_missing, not_a_number, number_in
from torchcal._storage.table import Table, listed, name_key

Values = NDArray[np.float64]
"""A label for each row of the table; NaN where it is missing."""
Label = float | str

_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


@dataclass(frozen=True)
class LabelColumn:
    table: Table
    column: int
    cells: list[str]
    meanings: dict[str, Label]
    """Each spelling that occurs, as a number where it is one. Missing values are left out."""

    @staticmethod
    def read(table: Table, column: int, decimal: str | None, known: Iterable[str] = ()) -> "LabelColumn":
        """A spelling in `known` is a class, even if it is "NA"."""
        cells, mark, names = table.cells(column), decimal or decimal_mark(table, [column]), set(known)
        found = {cell: _meaning(cell, mark) for cell in dict.fromkeys(cells)}
        named = any(isinstance(m, str) and not is_missing(c) and c.casefold() not in _TRUTH for c, m in found.items())
        meanings = {cell: meaning for cell, meaning in found.items() if cell in names or not is_missing(cell, named)}
        return LabelColumn(table, column, cells, meanings)

    @property
    def is_numeric(self) -> bool:
        return not any(isinstance(meaning, str) for meaning in self.meanings.values())

    def mapped(self, value_of: Callable[[str, Label], float]) -> Values:
        values = {cell: value_of(cell, meaning) for cell, meaning in self.meanings.items()}
        return np.array([values.get(cell, math.nan) for cell in self.cells])

    def place(self, cell: str) -> str:
        return f"{self.table.place(self.cells.index(cell), self.column)}: {cell[:40]!r}"


def _meaning(cell: str, decimal: str = ".") -> Label:
    number = number_in(cell, decimal)
    # Beyond 2^53, as with long identifiers, different numbers would become one float.
    return number if number is not None and abs(number) < 2**53 else cell


def _folded(label: Label) -> Label:
    return _TRUTH.get(label.casefold(), name_key(label) or label) if isinstance(label, str) else label


def binary_labels(labels: LabelColumn, positive: str | None, ignore_index: int) -> Values:
    """The outcomes that a single score forecasts: 0, 1, or a share between them."""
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
    if wanted not in counted.values():
        raise ValueError(f"--positive must be one of the labels {listed(sorted(counted))}, but is {positive!r}.")
    if len(set(counted.values())) > 2:
        others = sorted(cell for cell, value in counted.items() if value != wanted)
        warn(f"There are more than two labels. All but {positive!r} count as negative: {listed(others)}.")
    return labels.mapped(lambda cell, _: float(counted[cell] == wanted) if cell in counted else ignore_index)


def class_labels(
    labels: LabelColumn, columns: Sequence[str] | None, width: int, classes: Sequence[str] | None, ignore_index: int
) -> tuple[Values, list[str] | None]:
    """Class indices, and the class of each score column unless the labels are indices already."""
    counted = {cell: meaning for cell, meaning in labels.meanings.items() if meaning != ignore_index}
    if classes is not None:
        if len(classes) != width or len(set(map(_meaning, classes))) != width:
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
    """Where each label stands among the names. Letter case counts only where it tells two names apart."""
    exact = {_meaning(name): k for k, name in enumerate(names)}
    folded: dict[Label, int | None] = {}
    for meaning, k in exact.items():
        folded[_folded(meaning)] = None if _folded(meaning) in folded else k
    found = {cell: exact.get(meaning, folded.get(_folded(meaning))) for cell, meaning in labels.items()}
    return {cell: k for cell, k in found.items() if k is not None}


def class_names_in(columns: Sequence[str]) -> list[list[str]]:
    """The class names that columns may stand for: their own, and those left without a common start and end."""
    folded = [column.lower() for column in columns]
    start = _common_start(folded)
    end = _common_start([column[len(start) :][::-1] for column in folded])[::-1]
    # Cut where a word ends, or p_cat and p_cow would be the classes "at" and "ow".
    starts = [0, *(k for k in range(1, len(start) + 1) if not start[k - 1].isalnum())]
    starts += [len(start.rstrip("0123456789")), len(start)]
    ends = [0, *(k for k in range(1, len(end) + 1) if not end[-k].isalnum()), len(end.lstrip("0123456789"))]
    cuts = [(first, last) for first in sorted(set(starts), reverse=True) for last in sorted(set(ends), reverse=True)]
    readings = [[column[first : len(column) - last].strip() for column in columns] for first, last in cuts]
    # In p-1, p-2 the hyphen is no minus sign, which the longest cut, tried first, takes care of.
    return [names for names in readings if all(names) and len(set(map(_meaning, names))) == len(names)]


def _common_start(texts: Sequence[str]) -> str:
    agreeing = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in agreeing)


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
        if set(counted.values()) <= set(indices) and set(map(_meaning, names)) != set(indices):
            raise ValueError(
                f"The labels {listed(sorted(counted))} may count the score columns {listed(columns)} from 0, or "
                "match the numbers in their names. Give the class of each column, in order, with --classes."
            )
    if by_name:
        return names
    words = [cell for cell, meaning in counted.items() if isinstance(meaning, str)]
    if len(words) == 1 and set(counted.values()) - set(words) <= set(indices) and len(counted) > 1:
        raise not_a_number(labels.table, labels.cells.index(words[0]), labels.column)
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
        f"The class names do not match the names of the scores, so they were taken in sorted order: "
        f"{listed(ordered)}. If the scores have another order, give it with --classes."
    )
    return ordered


def _warn_if_out_of_order(columns: Sequence[str]) -> None:
    if len({re.sub(r"\d+", "0", column) for column in columns}) == 1:
        numbers = [[int(digits[:18]) for digits in re.findall(r"\d+", column)] for column in columns]
        if numbers != sorted(numbers):
            warn(f"The labels count the score columns from 0 in the order given, {listed(columns)}, not by number.")


def correctness(true: LabelColumn, predicted: LabelColumn, ignore_index: int) -> Values:
    """Whether each prediction was right."""
    for column, other in ((true, predicted), (predicted, true)):
        words = [cell for cell, meaning in column.meanings.items() if isinstance(_folded(meaning), str)]
        if words and other.is_numeric:
            raise ValueError(
                f"{column.place(words[0])} is not a number, as the classes of column "
                f"{other.table.names[other.column]!r} are. Spell the classes in one way in both."
            )
    # Where a column has both "a" and "A", they may be two classes.
    exact = any(
        len({_folded(m) for m in c.meanings.values()}) < len(set(c.meanings.values())) for c in (true, predicted)
    )
    if exact:
        warn("Some class names differ only in letter case or spacing. They were taken as different classes.")
    codes: dict[Label, int] = {}
    first, second = (
        column.mapped(lambda _, meaning: codes.setdefault(meaning if exact else _folded(meaning), len(codes)))
        for column in (true, predicted)
    )
    if not np.isin(first, second).any():
        warn("No predicted class occurs among the true ones. Check that both columns spell the classes alike.")
    right = np.where(np.isnan(first + second), math.nan, first == second)
    return np.where(true.mapped(lambda _, meaning: meaning == ignore_index) == 1, ignore_index, right)
