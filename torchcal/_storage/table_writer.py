"""Writes a table again with more columns, leaving every byte of the old ones as it was."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchcal._storage.atomic import atomic_path
from torchcal._storage.table import Row, Table


def write_with_columns(
    path: Path, table: Table, names: Sequence[str], values: Iterable[Sequence[float]], decimal: str
) -> None:
    """`values` has an entry for each row. NaN is written as an empty cell."""
    separator = _separator_for(path, table)
    rows = [] if table.header is None else [(table.header, list(names))]
    rows += [(row, _as_text(numbers, decimal)) for row, numbers in zip(table.rows, values, strict=True)]
    lines = list(table.lines)
    width = max(len(row.cells) for row, _ in rows)
    for row, added in rows:
        old = "".join(lines[row.start : row.stop])
        body = old.rstrip("\r\n")
        new = _extended(body, row, added, width, table.separator, separator)
        lines[row.start : row.stop] = [new + old[len(body) :], *[""] * (row.stop - row.start - 1)]
    if separator != table.separator:
        # What stood round the table, such as a line that declares the separator, would now mislead.
        lines = [lines[row.start] for row, _ in rows]
    with atomic_path(path) as temporary:
        temporary.write_bytes(table.encoding.encode("".join(lines)))


def write_numbers(path: Path, names: Sequence[str], values: Iterable[Sequence[float]]) -> None:
    separator = "\t" if _names_tabs(path) else ","
    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
        writer.writerow(names)
        writer.writerows(_as_text(numbers, ".") for numbers in values)


def _names_tabs(path: Path) -> bool:
    return path.suffix.lower() in (".tsv", ".tab")


def _separator_for(path: Path, table: Table) -> str:
    """The table's own, unless the two file names ask for a conversion."""
    if _names_tabs(path):
        return "\t"
    return "," if path.suffix.lower() == ".csv" and _names_tabs(table.path) else table.separator


def _extended(body: str, row: Row, added: list[str], width: int, old_separator: str, separator: str) -> str:
    padding = [""] * (width - len(row.cells))
    if separator != old_separator:
        return _joined([*row.cells, *padding, *added], separator)
    if separator == " ":  # Runs of spaces count as one, so an empty cell would vanish.
        return f"{body} {_joined([cell or 'nan' for cell in added], separator)}"
    return body + _joined(["", *padding, *added], separator)


def _joined(cells: Sequence[str], separator: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerow(cells)
    return text.getvalue().removesuffix("\r\n")


def _as_text(numbers: Sequence[float], decimal: str) -> list[str]:
    return ["" if math.isnan(number) else repr(number).replace(".", decimal) for number in numbers]
