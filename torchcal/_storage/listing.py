"""Finds the files that hold the rows of a path, a glob or a list of those, from one listing of each folder."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from torchcal._core.errors import RefusalError
from torchcal._storage.array_files import ARRAY_SUFFIXES, arrays_in
from torchcal._storage.atomic import PARTIAL_SUFFIX
from torchcal._storage.calibrator_file import what_is_saved_in
from torchcal._storage.locations import Entry, Location, entry_of, files_in, full_path, is_hidden, matches_of
from torchcal._storage.manifest import ARRAY_MANIFEST, PARQUET_MANIFEST, UNFINISHED, read_manifest, unfinished
from torchcal._storage.shard import ID_KEYS, LABEL_KEYS, SCORE_KEYS, WEIGHT_KEYS

SIBLING_NAMES = {"labels": LABEL_KEYS, "weights": (*WEIGHT_KEYS, "weight"), "ids": ID_KEYS}
"""What stands in the name of a file of labels, weights or ids, where its shard's name has one of `SCORE_KEYS`."""

Listing = Mapping[str, Entry]


class Member(NamedTuple):
    """One file of rows."""

    entry: Entry
    name: str
    """Its path from the folder that holds all members. Parts such as day=3 are columns of a Parquet table."""
    beside: Mapping[str, Entry] = MappingProxyType({})
    """For logits_3.npy, whichever of labels_3.npy, weights_3.npy and ids_3.npy exist."""

    @property
    def is_parquet(self) -> bool:
        return not _is_array_file(self.name)


class Found(NamedTuple):
    members: list[Member]
    stray_weights: Sequence[Entry] = ()
    """Files whose name says weights, but is like no shard's."""


def find_members(paths: Sequence[Location]) -> Found:
    if len(paths) == 1 and paths[0].is_dir():
        return _in_folder(paths[0])
    if len(paths) == 1 and paths[0].is_file():
        return Found([_single_file(paths[0])])

    beside = functools.cache(_members_beside)
    found: dict[Location, Found] = {}
    for path in paths:
        for place, is_folder in _places_of(path).items():
            if place in found:
                raise _named_twice(place)
            if is_folder:
                found[place] = _in_folder(place)
            elif place.name in beside(place.parent):  # A glob also matches labels, manifests and notes.
                found[place] = Found([beside(place.parent)[place.name]])
            elif place == path:
                found[place] = Found([_single_file(place)])
    if not found:
        raise _no_shards(", ".join(map(str, paths)))
    return _joined(found)


def _places_of(path: Location) -> dict[Location, bool]:
    """The path itself or what it matches, each with whether it is a folder."""
    if path.exists():
        return {path: path.is_dir()}
    matches = matches_of(path) if re.search(r"[*?\[]", str(path)) else {}
    if not matches:
        raise FileNotFoundError(f"{path} does not exist or is not a file.")
    spelt_out = set(Path(path).parts)

    def is_shown(place: Location) -> bool:
        return not any(is_hidden(part) for part in Path(place).parts if part not in spelt_out)

    return {place: is_folder for place, is_folder in matches.items() if is_shown(place)}


def _single_file(file: Location) -> Member:
    entry = entry_of(file)
    if not (_is_array_file(file.name) or _is_parquet(entry)):
        raise ValueError(f"{file} must be one of {', '.join(ARRAY_SUFFIXES)} or .parquet, or a folder of such files.")
    return Member(entry, file.name)


def _members_beside(folder: Location) -> dict[str, Member]:
    """Those that lie in the folder itself, by name. They are of either kind, since the user has chosen among them."""
    listing = files_in(folder, deep=False)
    members = listed_members(folder, listing)
    if members is None:
        members = _array_members(listing).members + parquet_members(folder, listing)
    return {member.name: member for member in members}


def _joined(found: Mapping[Location, Found]) -> Found:
    """With each member named from the folder that all lie in."""
    by_path: dict[str, Member] = {}
    for place, part in found.items():
        for member in part.members:
            is_the_file = member.entry.file == place
            path = f"{full_path(place.parent if is_the_file else place)}/{member.name}"
            if by_path.setdefault(path, member) is not member:
                raise _named_twice(member.entry.file)
    if len({member.is_parquet for member in by_path.values()}) > 1:
        raise RefusalError("stray_file", "These paths hold both Parquet and files of arrays. Name those of one kind.")
    root = posixpath.commonprefix(list(by_path)).rpartition("/")[0]
    members = [member._replace(name=path[len(root) :].lstrip("/")) for path, member in by_path.items()]
    return Found(members, [stray for part in found.values() for stray in part.stray_weights])


def _in_folder(folder: Location) -> Found:
    listing = files_in(folder)
    members = listed_members(folder, listing)
    if members is not None:
        return Found(members)
    found = _array_members(listing)
    if found.members:
        _require_none_deeper(folder, listing)
        _require_weights_for_all_or_none(found.members)
        return found
    members = parquet_members(folder, listing)
    if not members:
        raise _no_shards(folder)
    return Found(members)


def listed_members(folder: Location, listing: Listing) -> list[Member] | None:
    """Those of a set that a job of ours wrote. None for any other folder."""
    manifest = read_manifest(listing)
    if manifest is None:
        _refuse_unfinished(folder, listing)
        return None
    members = [Member(listing[name], name) for name in manifest.shards if name in listing]
    unlisted = {name: entry for name, entry in listing.items() if name not in manifest.shards}
    if any(member.is_parquet for member in members):
        others = [member.name for member in parquet_members(folder, unlisted)]
    else:
        others = _array_names(unlisted)
    manifest.check(folder, listing, others)
    return members


def _refuse_unfinished(folder: Location, listing: Listing) -> None:
    if folder.name.endswith(PARTIAL_SUFFIX):
        raise unfinished(folder)
    for name, entry in listing.items():
        inside, _, base = name.rpartition("/")
        if base == UNFINISHED or re.fullmatch(r"torchcal-[\dof-]+\.safetensors", name):
            manifests = (posixpath.join(inside, manifest) for manifest in (ARRAY_MANIFEST, PARQUET_MANIFEST))
            if not inside or listing.keys().isdisjoint(manifests):
                raise unfinished(entry.file.parent)


def parquet_members(folder: Location, listing: Listing) -> list[Member]:
    """In natural order, which is that of the rows.

    pyarrow would list them too, but it either stops at a README or passes over a damaged file in silence.
    """
    _refuse_unfinished(folder, {name: entry for name, entry in listing.items() if "/" in name})
    members = [Member(entry, name) for name, entry in listing.items() if not is_hidden(name) and _is_parquet(entry)]
    if members and (folder / "_delta_log").is_dir():
        text = f"{folder} is a Delta table, whose files also hold rows that were deleted. Export it as plain Parquet."
        raise RefusalError("stray_file", text)
    return members


def _is_parquet(entry: Entry) -> bool:
    suffix = entry.file.suffix.lower()
    if suffix == ".parquet" or suffix in ARRAY_SUFFIXES or entry.size == 0:
        return suffix == ".parquet"
    # Hive and Athena give their files no suffix.
    with entry.file.open("rb") as stream:
        return bool(stream.read(4) == b"PAR1")


def _is_array_file(name: str) -> bool:
    return name.lower().endswith(ARRAY_SUFFIXES)


def _array_names(listing: Listing) -> list[str]:
    """In the folder itself. A calibrator is often saved beside the outputs that it was fitted on, and is left out."""
    names = [name for name in listing if _is_array_file(name) and "/" not in name and not name.startswith(".")]
    return [name for name in names if not (name.endswith(".safetensors") and what_is_saved_in(listing[name]))]


def _array_members(listing: Listing) -> Found:
    siblings = {name: _siblings(name, listing) for name in _array_names(listing)}
    taken = {sibling for of_one in siblings.values() for sibling in of_one.values()}
    members = []
    stray_weights = []
    for name, of_one in siblings.items():
        if name in taken:
            continue
        if _role_of(name) is None or _has_named_scores(listing[name]):
            members.append(Member(listing[name], name, {role: listing[other] for role, other in of_one.items()}))
        elif _role_of(name) == "weights":
            stray_weights.append(listing[name])
    return Found(members, stray_weights)


def _siblings(name: str, listing: Listing) -> dict[str, str]:
    found = {}
    for role, words in SIBLING_NAMES.items():
        for word in reversed(words):  # So that the first has the last say.
            sibling = re.sub("|".join(SCORE_KEYS), word, name)
            if sibling != name and sibling in listing:
                found[role] = sibling
    return found


def _role_of(name: str) -> str | None:
    """ "labels" or "weights", if a word of the file's name says so and none says logits."""
    words = {word.lower().removesuffix("s") for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}
    return next((f"{role}s" for role in ("label", "weight") if role in words and "logit" not in words), None)


def _has_named_scores(entry: Entry) -> bool:
    with contextlib.suppress(ValueError):  # A model's own weights may be a pickle.
        return not arrays_in(entry).keys().isdisjoint(SCORE_KEYS)
    return False


def _require_none_deeper(folder: Location, listing: Listing) -> None:
    """A subfolder may hold more of the same rows, or another split."""
    names = [name for name in listing if _is_array_file(name) and not posixpath.basename(name).startswith(".")]
    without_numbers = {re.sub(r"\d+", "", name) for name in names if "/" not in name}
    for name in names:
        inside, _, base = name.rpartition("/")
        is_named_alike = re.search("|".join(SCORE_KEYS), base) or re.sub(r"\d+", "", base) in without_numbers
        if inside and (is_named_alike or _has_named_scores(listing[name])):
            raise RefusalError(
                "stray_file",
                f"{listing[name].file} looks like a shard, but lies in a subfolder of {folder}, so whether it belongs "
                "is unclear. Pass the folders as a list or a glob, or move that one away.",
            )


def _require_weights_for_all_or_none(members: list[Member]) -> None:
    lacking = [member.entry for member in members if "weights" not in member.beside]
    if 0 < len(lacking) < len(members) and arrays_in(lacking[0]).keys().isdisjoint(WEIGHT_KEYS):
        text = f"{lacking[0].file} has no file of weights, though other shards do. Give every shard one, or none."
        raise RefusalError("stray_file", text)


def _no_shards(place: object) -> ValueError:
    return ValueError(f"{place} holds no shards: no {', '.join(ARRAY_SUFFIXES)} or .parquet file of model outputs.")


def _named_twice(place: Location) -> RefusalError:
    return RefusalError("same_rows", f"{place} is named twice, so its rows would count twice. Name it once.")
