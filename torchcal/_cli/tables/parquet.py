"""Reads a Parquet file, or a folder of them, as a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from torchcal._cli.tables.formats import MOST_BYTES, check_limit, parquet_files
from torchcal._cli.tables.names import among_wanted
from torchcal._cli.tables.table import ParquetSource, Table
from torchcal._storage.array_files import naming_damage
from torchcal._storage.parquet import ParquetPart

_BYTES_IN_A_CELL = 8
"""Of a float64. It lets a huge column be refused before it is read."""
_READ_SINGLY = 8
"""So many columns beyond the wanted ones, such as ids, are read without their neighbours, which may be huge."""


def read_parquet(path: Path, wanted: Sequence[str]) -> Table:
    """Subfolders such as day=3 give columns too. They come first, as does an index that pandas stored as a range."""
    parts = list(map(ParquetPart, parquet_files(path)))
    schemas = [part.schema for part in parts]
    with naming_damage(path):
        if any(part.names != parts[0].names for part in parts):
            raise ValueError("its files differ in their columns")
    n_rows = sum(map(len, parts))
    columns = _range_index(schemas[0], n_rows)
    names = [*columns, *parts[0].names]

    def read(some: list[str]) -> None:
        n_bytes = sum(cells.nbytes for cells in columns.values()) + _BYTES_IN_A_CELL * n_rows * len(some)
        check_limit(path, n_bytes, MOST_BYTES, "bytes in the columns in use")
        with naming_damage(path):
            _require_one_type(schemas, some)
        tables = [pa.table(part.read(some)) for part in parts]
        columns.update(zip(some, pa.concat_tables(tables).columns, strict=True))

    def column(position: int) -> Any:
        if names[position] not in columns:
            # Whoever has asked for many unforeseen columns will want the next too, and a scan for each would be slow.
            n_ahead = (len(columns) - n_foreseen) // _READ_SINGLY
            read([name for name in names[position : position + 1 + n_ahead] if name not in columns])
        return columns[names[position]]

    read(among_wanted(parts[0].names, wanted))
    n_foreseen = len(columns)
    if path.is_dir():
        return Table(path, names, column, n_rows)
    return Table(path, names, column, n_rows, source=ParquetSource(schemas[0]))


def _require_one_type(schemas: Sequence[Any], names: list[str]) -> None:
    """Casting every file to the types of the first might round its numbers."""
    for name in set(names) & set(schemas[0].names):
        if any(schema.field(name).type != schemas[0].field(name).type for schema in schemas):
            raise ValueError(f"its files differ in the type of column {name!r}")


def _range_index(schema: Any, n_rows: int) -> dict[str, Any]:
    """pandas stores consecutive ids as a range in the metadata, and not as a column."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if not isinstance(index, dict):
            continue
        ids = range(index["start"], index["stop"], index["step"])
        name = str(index["name"] or "")
        only_counts_rows = not name and ids == range(n_rows)
        if len(ids) == n_rows and not only_counts_rows and name not in schema.names:
            return {name: pa.chunked_array([pa.array(ids)])}
    return {}
