"""`apply_to_shards` on Parquet. Each file gives one of the same name, with its other columns as they were."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from torchcal._core.errors import RefusalError
from torchcal._core.threads import Background, read_ahead
from torchcal._data.pages import pages_of
from torchcal._jobs.folder import Job
from torchcal._jobs.shard_files import RECORD_KEY, Earlier, Record
from torchcal._jobs.tasks import Files, Task
from torchcal._storage.listing import Member
from torchcal._storage.manifest import PARQUET_MANIFEST
from torchcal._storage.parquet import ParquetPart
from torchcal._storage.parquet_shards import array_of, column_like, values_of
from torchcal._storage.shard import SCORE_KEYS, Shard, column_named

_CODECS = ("SNAPPY", "GZIP", "BROTLI", "LZ4", "ZSTD")
"""Those that pyarrow writes."""
_WRITES_AHEAD = 2


class ParquetFiles(Files):
    manifest_name = PARQUET_MANIFEST

    def tasks(self, members: Sequence[Member], shard_bytes: int) -> list[Task]:
        def name_of(member: Member) -> str:
            return member.name if member.name.lower().endswith(".parquet") else f"{member.name}.parquet"

        return [Task(number, name_of(member), member) for number, member in enumerate(members)]

    def earlier(self, job: Job, name: str) -> Earlier | None:
        entry = job.earlier(name)
        if entry is None:
            return None
        try:
            part = ParquetPart(Member(entry, name))
        except RefusalError:
            job.discard(name)
            return None
        record = json.loads((part.schema.metadata or {}).get(RECORD_KEY.encode(), "{}"))
        if record.get("rows", len(part)) != len(part):  # A writer that fails still closes its file.
            job.discard(name)
            return None
        return Earlier(name, record)

    def write(self, job: Job, task: Task, record: Record) -> None:
        part = ParquetPart(task.member)
        if len(part) == 0:
            return
        self._applier.reader.begin(str(part.file))
        key = "probs" if self._applier.gives_probabilities else "logits"
        batches = self._batches(job, part, key)
        first = next(batches)
        # What Spark and others note there describes the old columns. That of pandas holds the index.
        kept = {name: value for name, value in (part.schema.metadata or {}).items() if name == b"pandas"}
        schema = first.schema.with_metadata(kept | {RECORD_KEY: json.dumps(record | {"rows": len(part)})})

        with (
            job.new_shard(task.name, (task.number,)) as stream,
            _writer_like(part, stream, schema, key) as writer,
            Background(_WRITES_AHEAD) as writes,
        ):
            for batch in itertools.chain([first], batches):
                writes.submit(writer.write_batch, batch)

    def _batches(self, job: Job, part: ParquetPart, key: str) -> Iterator[Any]:
        """The file's rows, with the calibrated outputs under `key`."""
        score_name = self._shards._names.scores_among(part.schema.names, part.file)
        segment_names = {fitted: column_named(own, part.names, part.file) for fitted, own in self._columns.items()}
        fields = _kept_fields(part, score_name, key)

        n_before = 0
        for columns in read_ahead(part.batches([*part.schema.names, *segment_names.values()])):
            scores = array_of(columns[score_name], f"Column {score_name!r} of {part.file}", n_before)
            shard = Shard(str(part.file), replace(scores, holds_probs=score_name.lower() == "probs"), None, None)
            places = self._applier.places({fitted: values_of(columns[own]) for fitted, own in segment_names.items()})
            pages = pages_of(shard, self._applier.reader, None, whole_samples=True)
            results = torch.cat([result.cpu() for result in self._calibrated(job, pages, places)])
            calibrated = column_like(results, columns[score_name].type)
            yield pa.record_batch(
                [calibrated if field is None else columns[field.name] for field in fields],
                schema=pa.schema([pa.field(key, calibrated.type) if field is None else field for field in fields]),
            )
            n_before += len(results)


def _kept_fields(part: ParquetPart, score_name: str, key: str) -> list[Any]:
    """With None for the calibrated column. It takes the place of one with a usual name, and otherwise comes last."""
    fields = list(part.schema)
    if score_name.lower() in SCORE_KEYS:
        fields[part.schema.names.index(score_name)] = None
    else:
        fields.append(None)
    if any(field is not None and field.name.lower() == key for field in fields):
        text = f"{part.file} already has a column {key!r}, which the results would replace. Rename or drop it."
        raise RefusalError("would_overwrite", text)
    return fields


def _writer_like(part: ParquetPart, stream: IO[bytes], schema: Any, key: str) -> Any:
    """With the compression and the kind of timestamps that the source's writer chose, and so can read."""
    group = part.metadata.row_group(0)
    leaves = [group.column(number) for number in range(group.num_columns)]
    return pq.ParquetWriter(
        stream,
        schema,
        compression=leaves[0].compression if leaves[0].compression in _CODECS else "NONE",
        use_dictionary=[name for name in schema.names if name != key],  # Scores hardly ever repeat.
        write_statistics=[name for name in schema.names if name != key],
        use_deprecated_int96_timestamps=any(leaf.physical_type == "INT96" for leaf in leaves),
    )
