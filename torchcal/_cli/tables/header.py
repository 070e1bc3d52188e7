"""Finds the line on which the table in a CSV starts, its separator, and whether that line names the columns."""

import csv
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchcal._cli.tables.cells import is_missing, number_in
from torchcal._cli.tables.formats import MOST_COLUMNS, check_limit, format_of
from torchcal._cli.tables.names import listed, matching, name_key, tidied
from torchcal._cli.tables.text import Text
from torchcal._core.errors import RefusalError

_LINES_SEARCHED = 100
_CHARACTERS_SEARCHED = 10**6
"""Bounds the search in a very wide table, which then covers only its first three lines."""
_LINES_IN_A_HEADER = 8
"""A quoted name may hold line breaks."""
_SEPARATORS = "\t;,|"
"""From the least likely to occur inside a cell to the most."""
_BLANK_LINE = re.compile(r"[\s\x1a]*|```\w*\s*")
"""Also the end-of-file mark of DOS, and the fence around a table that was copied from Markdown."""
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?\s*', re.IGNORECASE | re.ASCII)
"""Excel's way to declare it."""
_WHOLE_NUMBER = re.compile(r"[-+]?\d+")


class Start(NamedTuple):
    line: int
    """From 0."""
    separator: str


@dataclass(frozen=True)
class Head:
    """The first lines of a file, among which the table starts."""

    lines: list[str]
    filled: list[int]
    """The numbers of those that are not blank."""

    @staticmethod
    def of(text: Text) -> "Head":
        lines: list[str] = []
        filled: list[int] = []
        for number, line in enumerate(text.lines()):
            lines.append(line)
            if not _BLANK_LINE.fullmatch(line):
                filled.append(number)
            if len(filled) == _LINES_SEARCHED + _LINES_IN_A_HEADER:
                break
        return Head(lines, filled[:_LINES_SEARCHED])

    def cells(self, number: int, separator: str) -> list[str]:
        """Of the record that starts on this line. Empty if its quotes do not pair, as those of a title need not."""
        lines = self.lines[number : number + _LINES_IN_A_HEADER]
        is_padded = separator == " " or f'{separator} "' in lines[0]
        try:
            return next(csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=True))
        except csv.Error:
            return []


def find_start(text: Text, head: Head, wanted: Sequence[str]) -> Start:
    """The first line and separator that give the most of the `wanted` columns. What lies above is a title."""
    _require_delimited(text.path, head)
    candidates = head.filled
    # The first lines may be titles, which say nothing about the table.
    later_text = "".join(head.lines[number] for number in candidates[len(candidates) // 2 :])
    separators = _SEPARATORS
    if declared := _SEPARATOR_LINE.fullmatch(head.lines[candidates[0]]):
        separators = declared[1]
        candidates = candidates[1:]
    elif not any(separator in later_text for separator in _SEPARATORS):
        separators += " "
    if not candidates:
        raise RefusalError("bad_table", f"{text.path} has no rows of data.")

    n_searched = 1
    if wanted:
        n_searched = 3 + _CHARACTERS_SEARCHED // len(later_text)
    starts = itertools.starmap(Start, itertools.product(candidates[:n_searched], separators))
    merit = _merit_for(wanted)
    # Of equals, max takes the first: the earliest line, and the safest separator.
    start = max(starts, key=lambda start: merit(head.cells(*start)))
    if len(head.cells(*start)) == 1:
        return Start(start.line, _separator_of_one_column(text, start.line))
    return start


def _require_delimited(path: Path, head: Head) -> None:
    if not head.filled:
        raise RefusalError("bad_table", f"{path} is empty.")
    first_line = head.lines[head.filled[0]]
    if first_line.lstrip().startswith(("{", "[{", "[[")):
        raise RefusalError(
            "bad_table",
            f"{path} looks like JSON or a printed array. Save it as CSV, as .npy, or as .jsonl with one object on "
            "each line.",
        )
    check_limit(path, max(map(first_line.count, _SEPARATORS + " ")), MOST_COLUMNS, "columns")


def _merit_for(wanted: Sequence[str]) -> Callable[[list[str]], tuple[int, bool]]:
    """Rates cells by how many of the wanted columns they would name, and then by whether they are several."""
    patterns = [name for name in wanted if "*" in name]
    keys = set(map(name_key, wanted))

    def merit(cells: list[str]) -> tuple[int, bool]:
        names = [cell.strip().removeprefix("# ") for cell in cells]
        n_found = sum(any(matching(pattern, names)) for pattern in patterns)
        found = keys.intersection(map(name_key, names))
        # A row whose label is 1 is not a header that has the column 1.
        if found and (_are_named_by_flags(names, wanted) or not _is_row_of_numbers(names)):
            n_found += len(found)
        return n_found, sum(map(bool, names)) > 1

    return merit


def _separator_of_one_column(text: Text, first_line: int) -> str:
    """It must not split decimal commas, and `apply` puts it before the column that it adds."""
    if format_of(text.path) == ".tsv":
        return "\t"
    if any("," in line for line in itertools.islice(text.lines(), first_line + 1, None)):
        return ";"
    return ","


def column_names(cells: list[str]) -> list[str]:
    """NumPy's savetxt writes a header as a comment."""
    return tidied([cells[0].removeprefix("# "), *cells[1:]])


def is_header(cells: list[str], wanted: Sequence[str], place: str) -> bool:
    """Whether the first line of a table names its columns. One of numbers may be a row, which must not be lost."""
    names = [cell.strip() for cell in cells]
    if _are_named_by_flags(names, wanted):
        return True

    # A flag such as --scores 1 may mean the first column, or the one named 1.
    numbered = {name for name in wanted if _is_column_number(name, len(names))}
    has_numbered = bool(numbered) and numbered.issubset(names)
    has_measurements = any(map(_is_measurement, names))
    if has_measurements and has_numbered:
        raise _unclear_header(names, place)
    if not _are_numbers(names):
        return True
    if has_measurements or (numbered and not has_numbered):
        return False

    # Whole numbers are left, which may be classes or scores.
    if _count_the_columns(names):
        return True
    if not numbered and not any(matching(pattern, names) for pattern in wanted):
        return True  # The flags select nothing either way, and the refusal of that mentions --no-header.
    if len(set(names)) < len(names):
        return False
    raise _unclear_header(names, place)


def _are_numbers(names: list[str]) -> bool:
    """Some may be missing, as in any row."""
    stated = [name for name in names if not is_missing(name)]
    return bool(stated) and all(map(_is_number, stated))


def _is_number(name: str) -> bool:
    return number_in(name, ".") is not None or number_in(name, ",") is not None


def _is_measurement(name: str) -> bool:
    """Whole numbers often name classes, but a fraction or an infinity seldom does."""
    return _is_number(name) and not _WHOLE_NUMBER.fullmatch(name)


def _is_row_of_numbers(names: list[str]) -> bool:
    return _are_numbers(names) and any(map(_is_measurement, names))


def _are_named_by_flags(names: list[str], wanted: Sequence[str]) -> bool:
    """Whether a flag names one of them in a way that cannot mean the number of a column, as in --scores 0.1,0.9."""
    keys = set(map(name_key, names))
    # name_key drops the points, and would take 0.5 for 05.
    found = [name for name in wanted if name in names or (not _is_number(name) and name_key(name) in keys)]
    return any(not _is_column_number(name, len(names)) for name in found)


def _is_column_number(name: str, n_columns: int) -> bool:
    return re.fullmatch(r"[1-9]\d{0,8}", name) is not None and int(name) <= n_columns


def _count_the_columns(names: list[str]) -> bool:
    """From 0 or 1, as pandas names those of an array. The column of its index has no name."""
    if not names[0]:
        names = names[1:]
    return any(names == [str(first + k) for k in range(len(names))] for first in (0, 1))


def _unclear_header(names: list[str], place: str) -> RefusalError:
    return RefusalError(
        "bad_table",
        f"{place} may be a header or a row, since it holds numbers ({listed(names, 4)}). If it is a row, pass "
        "--no-header. If it is a header, give the columns names in words.",
    )
