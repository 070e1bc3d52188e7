"""Opens a file of arrays as a `Shard`, and says how the shards that a job writes are laid out."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from torchcal._core.linear_logits import LinearLogits
from torchcal._core.precision import HOST
from torchcal._storage.array_files import (
    UNNAMED,
    arrays_in,
    arrays_of_header,
    naming_damage,
    numbers_among,
    open_arrays,
)
from torchcal._storage.arrays import Array, Index, linear_array
from torchcal._storage.listing import SIBLING_NAMES, Member
from torchcal._storage.locations import Location
from torchcal._storage.safetensors_format import Header, read_header
from torchcal._storage.shard import ID_KEYS, LABEL_KEYS, WEIGHT_KEYS, Names, Shard, chosen

HIDDEN = "hidden"
"""The key of hidden states, which a shard holds in place of logits if its `Contents` name a head."""
_CONTENTS = "torchcal_contents"

HeadReader = Callable[[Location], Mapping[str, Tensor]]


class Contents(NamedTuple):
    """What a shard's metadata says of its tensors."""

    text: tuple[str, ...] = ()
    """The tensors that hold text."""
    head: str | None = None
    """The file, in the same folder, with the `weight` and any `bias` that turn the hidden states into logits."""
    scale: float = 1.0
    softcap: float | None = None

    def as_metadata(self) -> dict[str, str]:
        return {_CONTENTS: json.dumps(self._asdict())}

    @staticmethod
    def of(header: Header) -> "Contents":
        fields: dict[str, Any] = json.loads(header.metadata.get(_CONTENTS, "{}"))
        return Contents(**{name: fields[name] for name in Contents._fields if name in fields})


def head_reader() -> HeadReader:
    """It keeps the last head, so that the shards of a set share one tensor, and their rows can be joined."""
    return functools.lru_cache(1)(lambda file: {name: part.read(()) for name, part in open_arrays(file).items()})


def open_shard(member: Member, names: Names, read_head: HeadReader) -> Shard:
    file = member.entry.file
    arrays = _named_arrays(member, read_head)
    numbers = numbers_among(arrays)
    is_alone = len(numbers) == 1 and names.scores is None
    score_name = next(iter(numbers)) if is_alone else names.scores_among(numbers, file)
    holds_probs = score_name.lower() == "probs" or (score_name == UNNAMED and _says_probs(file))
    scores = replace(arrays.pop(score_name), holds_probs=holds_probs)

    for role, entry in member.beside.items():
        if arrays.keys().isdisjoint(SIBLING_NAMES[role]):
            arrays[role] = _column_among(arrays_in(entry), entry.file, role)
    label_name = names.labels_among(arrays, file)
    weight_name = names.weights_among(numbers_among(arrays), file)
    labels = None if label_name is None else arrays.pop(label_name)
    weights = None if weight_name is None else arrays.pop(weight_name)
    others = {name: array for name, array in arrays.items() if name in ID_KEYS or array.shape == scores.shape[:1]}
    return Shard(str(file), scores, labels, weights, others)


def _named_arrays(member: Member, read_head: HeadReader) -> dict[str, Array]:
    file = member.entry.file
    if file.suffix != ".safetensors":
        return arrays_in(member.entry)
    with naming_damage(file):
        header = read_header(member.entry)
        contents = Contents.of(header)
        arrays = arrays_of_header(file, header)
        for name in contents.text:
            arrays[name] = replace(arrays[name], shape=arrays[name].shape[:1], is_text=True)
        if contents.head is not None:
            if "/" in contents.head:
                raise ValueError("its head must lie in the same folder")
            arrays["logits"] = _logits_of(arrays.pop(HIDDEN), read_head(file.parent / contents.head), contents)
    return arrays


def _logits_of(hidden: Array, head: Mapping[str, Tensor], contents: Contents) -> Array:
    weight = head["weight"]

    def linear(index: Index) -> LinearLogits:
        return LinearLogits(
            hidden.read(index), weight, head.get("bias"), scale=contents.scale, softcap=contents.softcap
        )

    return replace(linear_array((*hidden.shape[:-1], len(weight)), linear, HOST), is_mapped=hidden.is_mapped)


def _says_probs(file: Location) -> bool:
    """Only as its first word, since log_probs.npy holds logits."""
    return re.match("probs(?![a-z])", file.name.lower()) is not None


def open_column(file: Location, role: str) -> Array:
    """The "labels" or the "weights" that a file of their own holds."""
    return _column_among(open_arrays(file), file, role)


def _column_among(arrays: Mapping[str, Array], file: Location, role: str) -> Array:
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    usual = {"labels": LABEL_KEYS, "weights": WEIGHT_KEYS, "ids": ID_KEYS}[role]
    name = chosen(role, None, usual, arrays, file)
    if name is None:
        raise ValueError(f"{file} has no array named {role}; it has {sorted(arrays)}.")
    return arrays[name]
