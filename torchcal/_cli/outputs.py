"""Refuses, before any work is done, an output that cannot be written or would destroy something.

An output replaces only an earlier one of its kind, and never an input.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from torchcal._cli.tables.formats import JSON_SUFFIXES, LONGEST_LINE, TABLE_SUFFIXES, format_of, is_hidden, is_table
from torchcal._core.errors import RefusalError
from torchcal._review.replacing import is_a_review
from torchcal._storage.array_files import ARRAY_SUFFIXES
from torchcal._storage.array_writer import is_marked
from torchcal._storage.atomic import check_writable
from torchcal._storage.calibrator_file import check_replaceable

PREFIX = "calibrated_"
"""Of the columns that `apply` writes. It also keeps a name such as "=a" from being a formula to a spreadsheet."""
_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_HEADER_LINES = 200
"""Titles and blank lines may come before a header."""
_PLACEHOLDER_BYTES = 8
"""A file no longer than this, as one that mktemp made, holds nothing to lose."""


def check_saved_output(path: Path, inputs: Iterable[Path], what: str) -> None:
    """`what` is "calibrator" or "monitor"."""
    _check_place_of_file(path, inputs)
    check_replaceable(path, what)


def check_review_output(path: Path, inputs: Iterable[Path]) -> None:
    _check_place_of_file(path, inputs)
    _check_replaces_its_kind(path, "review", is_a_review)


def check_image_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise ValueError(f"--plot must end in one of {', '.join(_IMAGE_SUFFIXES)}, but is {path}.")
    _check_place_of_file(path, inputs)
    _check_replaces_its_kind(path, "image", _is_our_image)


def check_apply_output(path: Path, inputs: Iterable[Path]) -> None:
    """It is an array file, a table or a folder of shards."""
    suffixes = (*ARRAY_SUFFIXES, *TABLE_SUFFIXES)
    if format_of(path) not in (*suffixes, "") and not path.is_dir():
        raise ValueError(
            f"The output {path} must end in one of {', '.join(suffixes)}, or have no suffix to be a folder of shards. "
            "Only text can be compressed."
        )
    target = check_writable(path)
    _check_apart(path, inputs, holds_scores=_is_array_file(target) or target.is_dir() or not target.suffix)
    _check_replaces_its_kind(path, "result of apply", _is_result_of_apply)


def _check_place_of_file(path: Path, inputs: Iterable[Path]) -> None:
    target = check_writable(path)
    _check_apart(path, inputs, holds_scores=_is_array_file(target))
    if target.is_dir():
        raise ValueError(f"The output {path} is a folder. Name a file.")


def _is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def _check_apart(path: Path, inputs: Iterable[Path], holds_scores: bool) -> None:
    """`holds_scores` says whether, by its name, the output could be taken for a shard or a folder of them."""
    target = check_writable(path)
    for source in filter(Path.exists, inputs):
        if _is_one_of(target, source):
            text = f"The output {path} is an input, and inputs are never overwritten. Name another file."
            raise RefusalError("would_overwrite", text)

        folder = next((parent for parent in target.parents if parent.samefile(source)), None)
        if folder is None or is_hidden(target.parent, folder):
            continue
        # To other readers, every file in a Parquet folder is a part of the table.
        if holds_scores or (is_table(source) and not is_hidden(target, folder)):
            text = f"The output {path} would be taken for a shard or a part of {source}. Write it outside that folder."
            raise RefusalError("would_overwrite", text)


def _is_one_of(target: Path, source: Path) -> bool:
    """Whether it is the source, or a member of that folder."""
    members = [source]
    if source.is_dir():
        members += source.iterdir()
    # samefile sees through links, and through letter case where the file system ignores it.
    return target.exists() and any(member.exists() and target.samefile(member) for member in members)


def _check_replaces_its_kind(path: Path, what: str, is_of_that_kind: Callable[[Path], bool]) -> None:
    target = check_writable(path)
    if target.is_file() and target.stat().st_size > _PLACEHOLDER_BYTES and not is_of_that_kind(target):
        raise RefusalError(
            "would_overwrite",
            f"{path} exists and is not an earlier {what}, so it is not replaced. Name another file, or delete it.",
        )


def _is_our_image(file: Path) -> bool:
    """Matplotlib signs what it draws, unlike a camera or a word processor. The name may be a link to something else."""
    return file.suffix.lower() in _IMAGE_SUFFIXES and b"matplotlib.org" in file.read_bytes()


def _is_result_of_apply(file: Path) -> bool:
    if format_of(file) not in TABLE_SUFFIXES:
        return is_marked(file)
    try:
        return any(map(_ends_as_apply_writes, _possible_headers(file)))
    except (ValueError, TypeError, OSError, RecursionError, pa.ArrowException):
        return False  # What cannot be read is not ours.


def _possible_headers(file: Path) -> Iterable[str]:
    """Only the start of the file is read, in whatever encoding and with whatever separator."""
    if format_of(file) == ".parquet":
        return [",".join(pa.parquet.read_schema(file).names)]
    with pa.input_stream(str(file)) as stream:
        start = stream.read(LONGEST_LINE)
    # The prefix is ASCII, which every encoding keeps, but UTF-16 and UTF-32 pad each letter with NULs.
    text = start.replace(b"\0", b"").decode(errors="ignore").lstrip("\ufeff")
    lines = re.split(r"[\r\n]+", text, maxsplit=_HEADER_LINES)[:_HEADER_LINES]
    if format_of(file) in JSON_SUFFIXES:
        return (",".join(json.loads(line, strict=False)) for line in lines if PREFIX in line)
    return lines


def _ends_as_apply_writes(header: str) -> bool:
    """With calibrated_NAME after a column NAME, or with only the columns that are written for arrays."""
    if re.fullmatch(rf"\W*(?:{PREFIX}(?:\d+|score)\b\W*)+", header):
        return True
    found = re.fullmatch(rf"(?P<before>.*\W){PREFIX}(?P<name>.+)", header, re.DOTALL)
    if found is None:
        return False
    name = found["name"].rstrip('",;|\t ')
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", found["before"]) is not None
