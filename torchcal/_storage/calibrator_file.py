"""A saved calibrator, monitor or set predictor: a safetensors file with a JSON description and a checksum."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

from torchcal._core.errors import RefusalError
from torchcal._released import calibrators as released
from torchcal._storage.array_files import naming_damage
from torchcal._storage.atomic import PathLike
from torchcal._storage.locations import Entry, entry_of, located, write_file
from torchcal._storage.safetensors_format import read_header

FORMAT_VERSION = 4
_OTHERS = {"monitor": "Monitor.load", "set predictor": "PredictionSets.load"}


def write_calibrator(path: PathLike, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    check_replaceable(path, _what_is(description))
    text = json.dumps(description)
    on_host = {name: values.cpu().contiguous() for name, values in tensors.items()}
    write_file(located(path), safetensors.torch.save(on_host, {"torchcal": text, "sha256": _checksum(text, on_host)}))


def check_replaceable(path: PathLike, what: str) -> None:
    """Refuse to write a "calibrator", "monitor" or "set predictor" over a file that holds anything else."""
    file = located(path)
    if not file.is_file():
        return
    entry = entry_of(file)
    if entry.size == 0 or what_is_saved_in(entry) == what:
        return
    text = f"{path} exists and is not a saved {what}, so it is not replaced. Name another file, or delete that one."
    raise RefusalError("would_overwrite", text)


def what_is_saved_in(entry: Entry) -> str | None:
    """None if the file is not one that `write_calibrator` wrote."""
    with contextlib.suppress(KeyError, ValueError):
        return _what_is(json.loads(read_header(entry).metadata["torchcal"]))
    return None


def read_calibrator(path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    stored = read_record(path, "calibrator", FORMAT_VERSION)
    with naming_damage(located(path)):
        return released.upgraded(*stored)


def read_record(path: PathLike, what: str, newest: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`what` is "calibrator", or a kind of `_OTHERS`, and `newest` the version of its format."""
    file = located(path)
    if not file.is_file():
        raise FileNotFoundError(f"{path} does not exist or is not a file.")
    with file.open("rb") as stream:
        if stream.read(4) == b"PK\x03\x04":
            raise ValueError(
                f"{path} is not a saved {what}, but an archive such as a .npz file or a state dict. "
                "Name a file that its save() or the command line wrote."
            )
    with naming_damage(file):
        metadata = read_header(entry_of(file)).metadata
        if "torchcal" not in metadata:
            raise ValueError(f"it is not a saved {what}")
        description: dict[str, Any] = json.loads(metadata["torchcal"])
        version = description["version"]
        found = _what_is(description)
        if version <= newest and found == what:
            tensors = safetensors.torch.load(file.read_bytes())
            if metadata.get("sha256") != _checksum(metadata["torchcal"], tensors):
                raise ValueError("its checksum does not match")
            return description, tensors
    if found != what:
        raise ValueError(f"{path} holds a {found}, not a {what}. Open it with {_OTHERS.get(found, 'torchcal.load')}.")
    raise ValueError(f"Cannot read {path}: its format version {version} is newer than {newest}; upgrade torchcal.")


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"format version {version} is newer than {FORMAT_VERSION}; upgrade torchcal")


def _what_is(description: Mapping[str, Any]) -> str:
    return str(description["kind"]) if description.get("kind") in _OTHERS else "calibrator"


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        values = tensors[name].cpu().numpy()
        digest.update(f"{name}{list(values.shape)}".encode() + values.astype("<f8").tobytes())
    return digest.hexdigest()
