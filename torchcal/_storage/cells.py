"""What the text of a table's cells means: a number, a missing value, or neither."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchcal._storage.table import Table

_MISSING = {"", "na", "n/a", "n.a.", "nan", "-nan", "<na>", "null", "\\n", "#n/a", "#nv", "#div/0!", "#value!", "#num!"}
_MISSING |= {"#ref!", "#name?", "#null!"}
_MISSING_NUMBER = {"none", "-", "--", "\u2013", "\u2014", ".", "?"}
"""These may also be the names of classes."""

_NUMBER = re.compile(r"([-+]?(?:\d+(?:\.\d*)?|\.\d+))(e[-+]?\d+| ?%)?|[-+]?inf(?:inity)?", re.ASCII | re.IGNORECASE)
_NOT_PLAIN = re.compile(r"[^-+.0-9eE]")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def is_missing(cell: str, among_names: bool = False) -> bool:
    folded = cell.casefold()
    return folded in _MISSING or (not among_names and folded in _MISSING_NUMBER)


def number_in(cell: str, decimal: str = ".") -> float | None:
    """The number that a cell holds; None if it holds anything else."""
    text = cell if cell.isascii() else _in_ascii(cell)
    grouping = "," if decimal == "." else "."
    if grouping in text:
        if not re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(\{grouping}\d{{3}})+(\{decimal}\d*)?", text):
            return None
        text = text.replace(grouping, "")
    text = text.replace(",", ".")
    if (match := _NUMBER.fullmatch(text)) is None:
        return None
    # Shifted as text, so that 20% is the very float 0.2 and lies on the same side of a bin's edge.
    return float(f"{match[1]}e-2" if text.endswith("%") else text)


def _in_ascii(cell: str) -> str:
    # Superscripts and fractions would be normalised to other numbers.
    if any(unicodedata.category(character) == "No" for character in cell):
        return cell
    return unicodedata.normalize("NFKC", cell).replace("\u2212", "-")


def decimal_mark(table: Table, columns: Sequence[int]) -> str:
    """The decimal mark that these columns use. Raises where their cells disagree, or leave it open."""
    proofs: dict[str, tuple[int, int]] = {}
    open_cases: dict[str, tuple[int, int]] = {}
    for column in columns:
        cells = table.cells(column)
        text = "".join(cells)
        for mark in (mark for mark in ".," if mark not in proofs and mark in text):
            for row in (row for row, cell in enumerate(cells) if mark in cell and number_in(cell, mark) is not None):
                if not _THOUSANDS.fullmatch(cells[row]):
                    proofs[mark] = row, column
                    break
                open_cases.setdefault(mark, (row, column))

    def shown(row: int, column: int) -> str:
        return f"{table.place(row, column)} holds {table.rows[row].cells[column].strip()!r}"

    seen = open_cases | proofs
    if len(seen) > 1:
        raise ValueError(
            f"Points and commas are mixed in the numbers: {shown(*seen['.'])}, and {shown(*seen[','])}. "
            "Use one decimal mark. If the other marks thousands, name the decimal one with --decimal."
        )
    usual = "," if table.separator == ";" else "."
    mark = next(iter(seen), usual)
    if not proofs and mark != usual:
        raise ValueError(f"{shown(*seen[mark])}, where {mark!r} may mark decimals or thousands. Pass --decimal.")
    return mark


def read_numbers(table: Table, column: int, decimal: str) -> NDArray[np.float64]:
    """A column's numbers, with NaN where one is missing."""
    cells = table.cells(column)
    if decimal == "." and not _NOT_PLAIN.search("".join(cells)):
        try:
            return np.fromiter(map(float, cells), np.float64, len(cells))
        except ValueError:
            pass  # The careful path below finds the cell.
    values = np.full(len(cells), math.nan)
    for row, cell in enumerate(cells):
        if (number := number_in(cell, decimal)) is not None:
            values[row] = number
        elif not is_missing(cell):
            raise not_a_number(table, row, column)
    return values


def not_a_number(table: Table, row: int, column: int) -> ValueError:
    cell = table.rows[row].cells[column].strip()
    remedy = "Correct it, or leave the cell empty to skip the row."
    if cell == table.names[column]:
        remedy = "The line repeats the header, as when files are joined: delete it."
    elif row == 0:
        remedy = "Check that this is the right column, and delete any row of units or notes below the header."
    return ValueError(f"{table.place(row, column)}: {cell[:40]!r} is not a number. {remedy}")
