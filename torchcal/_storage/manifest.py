"""The list of a set's files. It is written last, and only then is the set valid: no store need be able to rename."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchcal._core.errors import RefusalError
from torchcal._storage.array_files import naming_damage
from torchcal._storage.locations import Entry, Location

ARRAY_MANIFEST = "manifest.json"
PARQUET_MANIFEST = "_manifest.json"
"""Other readers of Parquet pass over a name that starts with an underscore."""
UNFINISHED = "_torchcal-unfinished"
"""An empty file that marks a folder from the start of its job until the manifest is there."""

_FORMAT = "torchcal-shards"
_VERSION = 2


class Manifest(NamedTuple):
    shards: Mapping[str, int]
    heads: Mapping[str, int]
    """These two give the size of each file by its name. The shards are in the order of their rows."""
    writer: str | None = None
    """Names the run that committed the set."""

    def as_bytes(self) -> bytes:
        def listed(sizes: Mapping[str, int]) -> list[dict[str, object]]:
            return [{"file": name, "bytes": size} for name, size in sizes.items()]

        fields = {"shards": listed(self.shards), "heads": listed(self.heads), "writer": self.writer}
        return json.dumps({"format": _FORMAT, "version": _VERSION} | fields, indent=1).encode()

    def check(self, folder: Location, listing: Mapping[str, Entry], data_files: Sequence[str]) -> None:
        """Refuse a set that has lost a file, or has gained one of `data_files`."""
        sizes = {**self.shards, **self.heads}
        for name in data_files:
            if name not in sizes:
                text = f"The shard {folder / name} is not listed in the manifest. Move it away, or write the set again."
                raise RefusalError("damaged", text)
        for name, size in sizes.items():
            if name not in listing:
                raise RefusalError("damaged", f"The shard {folder / name} is missing. Write the set again.")
            if listing[name].size != size:
                text = (
                    f"The shard {folder / name} is truncated or altered: it has {listing[name].size} bytes, not {size}."
                )
                raise RefusalError("damaged", text)


def read_manifest(listing: Mapping[str, Entry]) -> Manifest | None:
    """None if the folder has none, or only another program's."""
    for name in (ARRAY_MANIFEST, PARQUET_MANIFEST):
        if name in listing and (manifest := _parsed(listing[name].file)) is not None:
            return manifest
    return None


def _parsed(file: Location) -> Manifest | None:
    content = file.read_bytes()
    with naming_damage(file):
        fields = json.loads(content)
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
            return None
        if fields["version"] > _VERSION:
            raise ValueError(f"its version {fields['version']} is newer than {_VERSION}; upgrade torchcal")
        shards, heads = (
            {entry["file"]: int(entry["bytes"]) for entry in entries}
            for entries in (fields["shards"], fields.get("heads", ()))
        )
        return Manifest(shards, heads, fields.get("writer"))


def unfinished(folder: Location) -> RefusalError:
    text = f"{folder} is an unfinished set of shards: it has no manifest. Run its job again, which then goes on."
    return RefusalError("damaged", text)
