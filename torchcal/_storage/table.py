"""CSV and TSV files as people save them: finding the header, the separator and the rows."""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchcal._core.errors import first_few
from torchcal._storage.text_file import Encoding, read_lines

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")

_SEPARATORS = "\t;,|"
_LINES_SEARCHED = 100
_LONGEST_CELL = 2**31 - 1
_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|mean|average|avg|median):?", re.IGNORECASE)


class Row(NamedTuple):
    start: int
    """Its first line, counted from 0."""
    stop: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    lines: list[str]
    encoding: Encoding
    separator: str
    header: Row | None
    names: list[str]
    rows: list[Row]
    """Without blank ones. Each has at least a cell for each name."""

    def find(self, name: str) -> int | None:
        """The column of this name. An exact match wins over one that differs in case or spacing."""
        found = [k for k, own in enumerate(self.names) if own == name.strip()]
        found = found or [k for k, own in enumerate(self.names) if own and name_key(own) == name_key(name)]
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        return found[0] if found else None

    def select(self, patterns: Sequence[str], other_than: Sequence[int] = ()) -> list[int]:
        """The named columns, in the order given. A * stands for any text."""
        chosen = []
        for pattern in patterns:
            if (column := self.find(pattern)) is not None:
                chosen.append(column)
                continue
            found = [k for k, name in enumerate(self.names) if k not in other_than and _matches(pattern, name)]
            if not found:
                raise ValueError(f"{self.path} has no column {pattern!r}. {self.listing()}")
            chosen += self._by_number(found)
        return chosen

    def listing(self) -> str:
        hint = ""
        if all(re.fullmatch(r"[-+.,\deE]*", name) for name in self.names) and self.header is not None:
            hint = " If that line is data, pass --no-header and name the columns by number, from 1."
        return f"Its columns are {listed([name for name in self.names if name], 24)}.{hint}"

    def cells(self, column: int) -> list[str]:
        return [row.cells[column].strip() for row in self.rows]

    def line_numbers(self, rows: Iterable[int]) -> list[int]:
        """Counted from 1, as an editor shows them."""
        return [self.rows[row].start + 1 for row in rows]

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, line {self.rows[row].start + 1}, column {self.names[column]!r}"

    def _by_number(self, columns: list[int]) -> list[int]:
        """Columns that differ only in a number go by that number, since p10 is often saved before p2."""
        if len({re.sub(r"\d+", "0", self.names[k]) for k in columns}) > 1:
            return columns
        return sorted(columns, key=lambda k: re.sub(r"\d+", lambda digits: digits[0].zfill(20), self.names[k]))


def name_key(name: str) -> str:
    """What is left of a name when letter case and the spelling of word breaks are set aside."""
    return re.sub(r"[\s_.\ufeff\u200b]|(?<=\w)-(?=[^\W\d])", "", unicodedata.normalize("NFKC", name).casefold())


def listed(names: Sequence[str], most: int = 8) -> str:
    return first_few([repr(name[:40]) for name in names], most)


def read_table(path: Path, sought: Sequence[str], *, encoding: str | None = None, has_header: bool = True) -> Table:
    """Read a table whose header is the line with the most of the `sought` column names."""
    lines, found_encoding = read_lines(path, encoding)
    with _long_cells():
        start, separator = _find_start(path, lines, sought if has_header else ())
        try:
            rows = list(_rows(path, lines, start, separator))
        except ValueError:
            if separator != "\t" or '"' in lines[start]:
                raise
            # Many writers of TSV never quote, so that a quotation mark is just a character.
            rows = list(_rows(path, lines, start, separator, quoted=False))
    header = rows.pop(0) if has_header and rows else None
    if not rows:
        raise ValueError(f"{path} has no rows of data.")
    if header is None:
        width = min(len(rows[0].cells), max(_filled_width(row.cells) for row in rows))
        names = [str(k + 1) for k in range(width)]
    else:
        names = _names(header.cells)
        # Separators at the end of the header alone do not make columns.
        names = names if all(len(row.cells) == len(names) for row in rows) else names[: _filled_width(names)]
    table = Table(path, lines, found_encoding, separator, header, names, rows)
    _check_rows(table)
    _check_nothing_above(table)
    return table


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    # A column of documents beside the scores can exceed csv's limit of 128 KiB a cell.
    before = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _matches(pattern: str, name: str) -> bool:
    if "*" not in pattern or not name:
        return False
    first, *middle, last = pattern.strip().casefold().split("*")
    rest = name.casefold()
    if not rest.startswith(first):
        return False
    rest = rest[len(first) :]
    for part in middle:
        _, found, rest = rest.partition(part) if part else ("", "*", rest)
        if not found:
            return False
    return rest.endswith(last)


def _names(cells: list[str]) -> list[str]:
    # NumPy writes its header as a comment.
    return [cell.strip().removeprefix("# ") if k == 0 else cell.strip() for k, cell in enumerate(cells)]


def _filled_width(cells: Sequence[str]) -> int:
    return next((k + 1 for k in reversed(range(len(cells))) if cells[k].strip()), 0)


def _is_decoration(line: str) -> bool:
    return not line.strip(" \t\r\n\x1a\xa0") or re.fullmatch(r"```\w*\s*", line) is not None


def _find_start(path: Path, lines: list[str], sought: Sequence[str]) -> tuple[int, str]:
    """The first line of the table, and its separator."""
    filled = list(itertools.islice((k for k, line in enumerate(lines) if not _is_decoration(line)), _LINES_SEARCHED))
    if not filled:
        raise ValueError(f"{path} is empty.")
    if lines[filled[0]].lstrip().startswith(("{", "[{", "[[")):
        raise ValueError(f"{path} looks like JSON or a printed array, not a table. Save it as CSV or .npy.")
    if declared := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', lines[filled[0]], re.IGNORECASE):
        separators, filled = declared[1], filled[1:]
    else:
        later = "".join(lines[k] for k in filled[len(filled) // 2 :])
        separators = _SEPARATORS if any(mark in later for mark in _SEPARATORS) else _SEPARATORS + " "

    def merit(number: int, separator: str) -> tuple[int, bool]:
        names = _names(_one_row(lines, number, separator))
        keys = {name_key(name) for name in names if name}
        found = sum(name_key(p) in keys or ("*" in p and any(_matches(p, n) for n in names)) for p in sought)
        return found, sum(map(bool, names)) > 1

    # Of equals, max takes the first: the earliest line, and the separator least likely to occur inside a cell.
    searched = filled if sought else filled[:1]
    number, separator = max(itertools.product(searched, separators), key=lambda at: merit(*at), default=(0, ","))
    if len(_one_row(lines, number, separator)) == 1:
        # A table of one column may hold decimal commas, which must not split it.
        commas = any("," in line for line in lines[number + 1 :])
        separator = "\t" if path.suffix.lower() == ".tsv" else ";" if commas else ","
    return number, separator


def _one_row(lines: list[str], number: int, separator: str) -> list[str]:
    try:
        return next(csv.reader(lines[number : number + 8], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return []


def _rows(path: Path, lines: list[str], start: int, separator: str, quoted: bool = True) -> Iterator[Row]:
    reader = csv.reader(
        itertools.islice(lines, start, None),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    first = start
    try:
        for cells in reader:
            stop = start + reader.line_num
            if stop > first + 1 and _swallows_rows(lines[first:stop], cells, separator):
                raise csv.Error("it joins lines that look like rows of their own")
            if any(map(str.strip, cells)) and not (len(cells) == 1 and _is_decoration(lines[first])):
                yield Row(first, stop, cells)
            first = stop
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {first + 1}: a quotation mark is misplaced or never closed ({error}). "
            'Put the whole cell in quotes, and write a quotation mark inside it as "".'
        ) from None


def _swallows_rows(lines: list[str], cells: list[str], separator: str) -> bool:
    """Two stray quotation marks, such as ditto marks, make one valid cell of all the rows between them."""
    numbers = _number_pattern(cells)
    return any(numbers) and all(_number_pattern(line.split(separator)) == numbers for line in (lines[0], lines[-1]))


def _number_pattern(cells: list[str]) -> list[bool]:
    return [re.fullmatch(r"[-+]?[.,]?\d[-+.,\deE]*", cell.strip()) is not None for cell in cells]


def _check_rows(table: Table) -> None:
    width = len(table.names)
    for row in table.rows:
        if len(row.cells) < width or (len(row.cells) > width and _filled_width(row.cells) > width):
            causes = (
                "a separator or decimal comma in a cell that is not quoted, or an index column with no name"
                if len(row.cells) > width
                else "a line that was cut short, or a note that is not part of the table"
            )
            raise ValueError(
                f"{table.path}, line {row.start + 1} has {len(row.cells)} cells, but the table has {width} columns "
                f"({listed(table.names, 4)}). Look for {causes}."
            )
    for number, row in enumerate(table.rows[-3:], max(len(table.rows) - 3, 0)):
        column = next(k for k, cell in enumerate(row.cells) if cell.strip())
        word = row.cells[column].strip()
        # A word that also occurs further up is a class or a group.
        if _SUMMARY.fullmatch(word) and table.cells(column).count(word) == 1:
            raise ValueError(f"{table.place(number, column)}: {word!r} marks a summary row, not a sample. Delete it.")


def _check_nothing_above(table: Table) -> None:
    """Titles are skipped, but samples that sorting or shuffling put above the header must not be."""
    if table.header is None or table.header.start == 0:
        return
    patterns = [_number_pattern(row.cells) for row in table.rows[:_LINES_SEARCHED]]
    for number in range(table.header.start):
        if any(found := _number_pattern(_one_row(table.lines, number, table.separator))) and found in patterns:
            raise ValueError(
                f"{table.path}, line {number + 1} looks like a sample, but lies above the header on line "
                f"{table.header.start + 1}. Move the header to the top, or delete the line."
            )
