"""Writes a table with more columns. Where the kind of file stays the same, so does every byte of the old ones."""

import bz2
import codecs
import gzip
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from torchcal._core.issues import warn
from torchcal._storage.atomic import atomic_path
from torchcal._storage.cells import read_numbers
from torchcal._storage.table import JSON_SUFFIXES, TEXT_SUFFIXES, Table, kind_of

_CELLS = 2**18
_FORMULA = r"^(?:[=@]|[-+].*(?:[(*/^&|!]|[\d )][-+]))"
_NOT_JSON = {"NaN": "null", "Infinity": repr(sys.float_info.max)}
"""Python writes these, but JSON has neither. The lowest float is a mask, as -inf is."""
_COMPRESSORS: dict[str, Any] = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".zst": lambda data: pa.compress(data, "zstd"),
}


def write_with_columns(path: Path, table: Table, added: dict[str, Any], decimal: str, scores: Iterable[int]) -> None:
    """`added` holds arrays with a number, or a list of them, for each row. NaN is written as empty.

    Of a CSV that goes into a typed format, the columns `scores` become numbers and the others stay text.
    """
    kind, text, new, counts = kind_of(path), table.text, as_arrow(added), Counter(table.names)
    was_csv, had_tabs = bool(text and text.separator), kind_of(table.path) in (".tsv", ".tab")
    separator = (
        "\t" if kind in (".tsv", ".tab") else text.separator if was_csv and not (had_tabs and kind == ".csv") else ","
    )
    if text and (separator == text.separator and kind in TEXT_SUFFIXES if was_csv else kind in JSON_SUFFIXES):
        pieces = _extended(text, new, decimal)
        _write_text(path, pieces if was_csv else map(_as_json, pieces), text.encoding)
    else:
        names, columns, metadata = list(table.names), list(map(table.column, range(len(table.names)))), None
        if was_csv and kind not in TEXT_SUFFIXES:
            names = [f"{name}.{k + 1}" if counts[name] > 1 or not name else name for k, name in enumerate(names)]
            for k in scores:
                columns[k] = as_arrow({"": read_numbers(table, k, decimal)})[0]
        elif kind == ".parquet" and table.schema is not None:  # Less a range of ids, which its metadata holds.
            names, columns, metadata = table.schema.names, columns[-len(table.schema) :], table.schema.metadata
        whole = pa.table([*columns, *new.columns], [*names, *new.column_names], metadata=metadata)
        try:
            write_tables(path, [whole], separator, decimal, text if was_csv else None)
        except pa.ArrowException as error:
            raise ValueError(
                f"{path} cannot hold every column of {table.path}, such as bytes or empty objects ({error}). "
                "Give the output the input's suffix."
            ) from None
    for place, name in enumerate(table.names if was_csv and kind in TEXT_SUFFIXES else ()):
        cells = pa.chunked_array([[name], *table.column(place).chunks])
        if (row := pc.index(pc.match_substring_regex(cells, _FORMULA), True).as_py()) >= 0:
            shown = f"{table.place(row - 1, place) if row else f'{table.path}, header'}: {cells[row].as_py()[:40]!r}"
            text = f"{shown} is a formula to a spreadsheet. Such cells were copied as they are; import them as text."
            warn("table", text)
            break


def as_arrow(columns: dict[str, Any]) -> Any:
    def column(values: Any) -> Any:
        flat = pa.array(values.ravel(), from_pandas=True)
        return (
            flat if values.ndim == 1 else pa.ListArray.from_arrays(np.arange(0, values.size + 1, values.shape[1]), flat)
        )

    return pa.table({name: column(values) for name, values in columns.items()})


def write_tables(path: Path, parts: Iterable[Any], separator: str = "", decimal: str = ".", source: Any = None) -> None:
    """Arrow tables of one schema, in the format that the suffix names. `source` is the CSV that they came from."""
    kind, first = kind_of(path), next(parts := iter(parts))
    separator, parts = separator or ("\t" if kind in (".tsv", ".tab") else ","), itertools.chain([first], parts)
    if kind == ".parquet":
        with atomic_path(path) as temporary, pa.parquet.ParquetWriter(temporary, first.schema) as writer:
            for part in parts:
                writer.write_table(part)
        return
    pieces = (piece for part in parts for piece in part.to_batches(max(256, _CELLS // first.num_columns)))
    if kind in JSON_SUFFIXES:
        records = ("".join(json.dumps(row, default=str) + "\n" for row in piece.to_pylist()) for piece in pieces)
        _write_text(path, map(_as_json, records), "utf_8")
        return
    names = _as_cells(pa.array(first.column_names), separator, decimal, source is None)
    header = separator.join(names.to_pylist()) + "\n" if source is None or source.header is not None else ""
    rows = (_joined(piece, separator, decimal, source is None) for piece in pieces)
    lines = ("\n".join(part.to_pylist()) + "\n" for part in rows if len(part))
    _write_text(path, itertools.chain([header], lines), "utf_8" if source is None else source.encoding)


def _as_json(text: str) -> str:
    if "NaN" not in text and "Infinity" not in text:
        return text
    return re.sub(r'"(?:[^"\\]|\\.)*"|NaN|Infinity', lambda found: _NOT_JSON.get(found[0], found[0]), text)


def _write_text(path: Path, pieces: Iterable[str], encoding: str) -> None:
    """A compressed file is a row of whole frames, since Arrow's stream cannot be closed on a full disk."""
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        for data in codecs.iterencode(pieces, encoding):
            file.write(_COMPRESSORS.get(path.suffix, bytes)(data))


def _extended(text: Any, new: Any, decimal: str) -> Iterator[str]:
    step, separator = max(256, _CELLS // new.num_columns), text.separator
    places = np.full(len(text.records), -1)
    places[text.rows] = np.arange(len(text.rows))
    widest = separator and max(text.widths[text.rows].max(), 0 if text.header is None else text.widths[text.header])
    for start in range(0, len(places), step):
        records, part = text.records[start : start + step], places[start : start + step]
        values, is_changed = new.take(np.maximum(part, 0)), part >= 0
        if separator:
            cells = _joined(values, separator, decimal, False)
            if text.header is not None and (is_header := np.arange(start, start + len(part)) == text.header).any():
                names = _as_cells(pa.array(new.column_names), separator, decimal, False).to_pylist()
                cells, is_changed = pc.if_else(is_header, separator.join(names), cells), is_changed | is_header
            gaps = 1 + (separator != " ") * np.maximum(widest - text.widths[start : start + step], 0)
            added, body = [pc.binary_repeat(separator, gaps), cells], pc.utf8_rtrim(records, "\r\n")
        else:
            added = [pa.array([", " + json.dumps(row)[1:] for row in values.to_pylist()])]
            body = pc.replace_substring_regex(records, r"\}\s*$", "")
        ending = pc.struct_field(pc.extract_regex(pc.utf8_slice_codeunits(records, -2), "(?P<end>[\r\n]*)$"), 0)
        yield "".join(
            pc.if_else(is_changed, pc.binary_join_element_wise(body, *added, ending, ""), records).to_pylist()
        )


def _joined(table: Any, separator: str, decimal: str, guard: bool) -> Any:
    return pc.binary_join_element_wise(*(_as_cells(c, separator, decimal, guard) for c in table.columns), separator)


def _as_cells(column: Any, separator: str, decimal: str, guard: bool) -> Any:
    """`guard` puts an apostrophe before text that a spreadsheet would take for a formula."""
    if isinstance(column.type, pa.FixedShapeTensorType):
        column = column.cast(column.type.storage_type)
    if isinstance(column.type, pa.BaseExtensionType):  # Such as a UUID.
        column = pa.array([value if value is None else str(value) for value in column.to_pylist()], pa.string())
    elif pa.types.is_nested(column.type):
        column = pa.array([json.dumps(value, default=str) for value in column.to_pylist()])
    # Runs of spaces count as one, so an empty cell would vanish.
    cells = column.cast(pa.string()).fill_null("nan" if separator == " " else "")
    if pa.types.is_floating(column.type):
        if decimal == ".":
            return cells
        cells = pc.replace_substring(cells, ".", decimal)
    elif guard:
        guarded = pc.replace_substring_regex(cells, r"^([-+=@\t\r])", r"'\1")
        cells = pc.if_else(pc.match_substring_regex(cells, r"^-[\d.]+$"), cells, guarded)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, f'["\r\n{re.escape(separator)}]'), quoted, cells)
