"""Which paths are tables, of which format, and how large they may be."""

import re
from pathlib import Path

from torchcal._core.errors import RefusalError
from torchcal._storage import locations
from torchcal._storage.array_files import ARRAY_SUFFIXES
from torchcal._storage.listing import Member, listed_members, parquet_members
from torchcal._storage.locations import entry_of, files_in

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *JSON_SUFFIXES, ".parquet")
_COMPRESSIONS = (".gz", ".bz2", ".zst")

MOST_BYTES = 2 * 10**9
"""Arrow finds the strings of an array by 32-bit offsets."""
LONGEST_LINE = 32 * 10**6
MOST_COLUMNS = 300_000
"""Room for a score for each token of the largest vocabularies."""


def format_of(path: Path) -> str:
    """The suffix, in lower case. That of scores.csv.gz is .csv."""
    inner_suffix = Path(path.stem).suffix.lower()
    if path.suffix in _COMPRESSIONS and inner_suffix in (*DELIMITED_SUFFIXES, *JSON_SUFFIXES, ""):
        return inner_suffix
    return path.suffix.lower()


def is_table(path: Path) -> bool:
    """False for an array file or a folder of shards. A path that is none of the three is refused."""
    if not path.exists():
        remedy = " URLs and globs are read only from Python." if re.search(r":/|\*", path.as_posix()) else ""
        raise FileNotFoundError(f"{path} does not exist.{remedy}")
    if path.is_dir():
        visible = (file for file in path.iterdir() if not is_hidden(file, path))
        has_arrays = any(file.suffix.lower() in ARRAY_SUFFIXES for file in visible)
        return not has_arrays and bool(parquet_files(path))

    suffix = format_of(path) or ".txt"
    if suffix == ".json":
        raise RefusalError(
            "bad_table",
            f"{path} must be JSON Lines, named .jsonl, with one object on each line. If it holds a JSON array, "
            "convert it with jq -c '.[]'.",
        )
    if suffix not in (*TABLE_SUFFIXES, *ARRAY_SUFFIXES):
        raise ValueError(
            f"{path} must be a table ({', '.join(TABLE_SUFFIXES)}), an array file ({', '.join(ARRAY_SUFFIXES)}) or "
            "a folder of shards. Save it as one of those."
        )
    return suffix in TABLE_SUFFIXES


def is_hidden(path: Path, folder: Path) -> bool:
    """Whether readers of a Parquet folder pass over it, as they do `_temporary/` and `.ipynb_checkpoints/`."""
    return path != folder and locations.is_hidden(path.relative_to(folder).as_posix())


def parquet_files(path: Path) -> list[Member]:
    """Those of a folder, or the file itself."""
    if not path.is_dir():
        return [Member(entry_of(path), path.name)]
    listing = files_in(path)
    return listed_members(path, listing) or parquet_members(path, listing)


def check_limit(path: Path, count: int, most: int, what: str) -> None:
    if count > most:
        raise RefusalError(
            "too_large", f"{path} has over {most:,} {what}, which is the limit for a table. Use arrays or shards."
        )
