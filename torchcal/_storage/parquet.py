"""Reads one file of a Parquet table, whole or a few MB at a time. Python and the command line both read through this.

The scanner of `pyarrow.dataset` decodes ahead with no bound, and takes gigabytes on long lists. This takes one batch.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from torchcal._storage.array_files import naming_damage
from torchcal._storage.listing import Member
from torchcal._storage.locations import Url

_BATCH_BYTES = 2**22
"""Decoding a list takes about ten times its bytes."""
_BUFFER_BYTES = 2**20
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class ParquetPart:
    """Its columns are those of the file, and one of text for each folder such as day=3 that it lies in."""

    def __init__(self, member: Member) -> None:
        self.file = member.entry.file
        self.metadata: Any = None
        with self._opened() as reader:
            self.metadata = reader.metadata
            self.schema = reader.schema_arrow
            if len(set(self.schema.names)) < len(self.schema.names):
                raise ValueError("two of its columns have one name")
        # As text, since the folder zip=02134 does not mean the number 2134.
        folders = (folder.partition("=") for folder in member.name.split("/")[:-1])
        values = {unquote(key): None if value == _NO_VALUE else unquote(value) for key, sign, value in folders if sign}
        self.partition = {key: value for key, value in values.items() if key not in self.schema.names}
        self.names: list[str] = [*self.partition, *self.schema.names]

    def __len__(self) -> int:
        return int(self.metadata.num_rows)

    def read(self, names: Sequence[str]) -> dict[str, Any]:
        with self._opened() as reader:
            return self._columns_of(reader.read(self._stored(names)), names)

    def batches(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        stored = self._stored(names)
        with self._opened() as reader:
            for batch in reader.iter_batches(self._rows_at_once(stored), columns=stored):
                yield self._columns_of(batch, names)

    def _stored(self, names: Sequence[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if name not in self.partition]

    def _columns_of(self, rows: Any, names: Sequence[str]) -> dict[str, Any]:
        def column(name: str) -> Any:
            if name in self.partition:
                return pa.repeat(pa.scalar(self.partition[name], pa.string()), rows.num_rows)
            return rows.column(name)

        return {name: column(name) for name in names}

    def _rows_at_once(self, names: Sequence[str]) -> int:
        groups = (self.metadata.row_group(number) for number in range(self.metadata.num_row_groups))
        first = next((group for group in groups if group.num_rows), None)
        if first is None:
            return 1
        wanted = {name.partition(".")[0] for name in names}
        leaves = (first.column(number) for number in range(first.num_columns))
        leaves = (leaf for leaf in leaves if leaf.path_in_schema.partition(".")[0] in wanted)
        # A dictionary makes the stored bytes far fewer than those that are read.
        n_bytes = sum(max(leaf.total_uncompressed_size, 4 * leaf.num_values) for leaf in leaves)
        return int(max(1, _BATCH_BYTES * first.num_rows // max(n_bytes, first.num_rows)))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with (
            self.file.open("rb") if isinstance(self.file, Url) else pa.OSFile(str(self.file)) as stream,
            naming_damage(self.file),
        ):
            yield pq.ParquetFile(
                stream,
                metadata=self.metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # As Spark has them. In nanoseconds, the year 9999 would overflow.
            )
