"""What a command hands back, and where it may write."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torchcal._storage.arrays import ARRAY_SUFFIXES
from torchcal._storage.atomic import check_writable

Outcome = tuple[dict[str, Any], str]
"""The fields of --json, and the text for people."""


def check_output(path: Path, inputs: Iterable[Path | str | None], may_be_folder: bool = False) -> None:
    """Refuse, before any work is done, an output that cannot be written or would replace an input."""
    target = check_writable(path)
    for source in (Path(source) for source in inputs if source is not None and Path(source).exists()):
        # samefile sees through links, and through letter case where the file system ignores it.
        members = [source, *(source.iterdir() if source.is_dir() else ())]
        if target.exists() and any(member.exists() and target.samefile(member) for member in members):
            raise ValueError(f"The output {path} is an input, and inputs are never overwritten. Name another file.")
        if source.is_dir() and target.parent.samefile(source) and target.suffix.lower() in ARRAY_SUFFIXES:
            raise ValueError(f"The output {path} would be taken for a shard of {source}. Write it elsewhere.")
    if target.is_dir() and not may_be_folder:
        raise ValueError(f"The output {path} is a folder. Name a file.")


def aligned(rows: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.6f}" if value == 0 or 1e-4 <= abs(value) < 1e9 else f"{value:.6e}"
        return f"{value:,}" if type(value) is int else str(value)

    return "\n".join(f"{name:<16}{shown(value):>12}" for name, value in rows.items() if value is not None)
