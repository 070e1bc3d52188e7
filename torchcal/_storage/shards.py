"""`Shards`: stored model outputs, wherever they lie and in whichever format."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from torchcal._core.errors import RefusalError, check_integer
from torchcal._core.issues import argument
from torchcal._core.pickles import public
from torchcal._core.threads import read_ahead
from torchcal._storage.array_shards import head_reader, open_column, open_shard
from torchcal._storage.arrays import Array
from torchcal._storage.atomic import PathLike
from torchcal._storage.listing import Found, Member, find_members
from torchcal._storage.locations import Entry, Location, Url, located
from torchcal._storage.shard import Names, Shard, column_named
from torchcal._storage.text_arrays import decoded

Paths = PathLike | Sequence[PathLike]

_PIECE_BYTES = 2**25
"""About so much of a file is read at once. From an object store, that makes a request's delay a small share."""


@public("torchcal")
class Shards:
    """Stored model outputs: a file, a folder, a glob or a list of those, each local or an fsspec URL.

    A path can be passed wherever these can. The class is for naming columns, and for reading the rows yourself.

    Args:
        scores: The column or array that holds the outputs, if it is not the only one named `logits`, `scores` or
            `probs`.
        labels: Likewise for `labels`, `label`, `targets`, `target` or `y`.
        weights: Likewise for `weights`, `sample_weights` or `sample_weight`.

    Folders of your own:
        They need no manifest, and their files are read in natural order (2 before 10).

        - Parquet has a list of scores in each row, or one score. Folders such as `day=3` are columns too.
        - A `.safetensors`, `.pt` or `.npz` file has named arrays, and optionally `ids`. An `.npz` is read whole, and so
          is a remote `.pt`.
        - A `.npy` file, or a `.pt` with one tensor, such as `logits_3.npy`, has `labels_3.npy` beside it, and
          optionally `weights_3.npy` and `ids_3.npy`. Weights that match no shard are refused, as are shards in a
          subfolder.
        - For outputs alone, pass the labels of all shards, as an array or a file: `fit("folder", labels)`.

    Examples:
        >>> import numpy as np, torchcal
        >>> np.savez("val.npz", margins=[[4.0, 0.0]] * 400, labels=[0, 0, 0, 1] * 100)
        >>> round(torchcal.TemperatureScaler().fit(Shards("val.npz", scores="margins")).temperature, 3)
        3.641
    """

    _names = Names()

    def __init__(
        self, path: Paths, *, scores: str | None = None, labels: str | None = None, weights: str | None = None
    ) -> None:
        if not is_path(path):
            raise TypeError(f"path must be a path, a URL or a list of those, but is {path!r}.")
        self.path = located(path) if isinstance(path, str | os.PathLike) else list(map(located, path))
        self._names = Names(scores, labels, weights)
        self.files = [member.entry.file for member in self._found.members]

    def split(self, rank: int, world_size: int) -> Self:
        """Every `world_size`-th file, starting at `rank`. It may be empty. A `process_group` does this for you."""
        if not 0 <= check_integer("rank", rank) < check_integer("world_size", world_size, 1):
            raise ValueError(f"rank must lie in 0..{world_size - 1}, but is {rank}.")
        part = object.__new__(type(self))
        vars(part).update(vars(self), files=self.files[rank::world_size])
        return part

    def batches(self) -> Iterator[dict[str, Any]]:
        """The rows in order, some MB at a time.

        Returns:
            Dicts with "logits" or "probs", and any "labels", "weights" and "ids". Text comes as a list, and hidden
            states as `LinearLogits`.
        """
        for shard in self._opened(with_ids=True):
            for piece in pieces_of(shard):
                yield as_dict(piece)

    def __iter__(self) -> Iterator[Shard]:
        return self._opened(with_ids=False)

    def __repr__(self) -> str:
        return f"Shards({self._shown_path()!r}, {len(self.files)} files)"

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "files": self.files, "names": tuple(self._names)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        path = state["path"]
        self.path = list(map(located, path)) if isinstance(path, list) else located(path)
        self.files = list(map(located, state["files"]))
        self._names = Names(*state.get("names", ()))

    def _shown_path(self) -> str:
        return ", ".join(map(str, self._paths()))

    def _paths(self) -> list[Location]:
        return self.path if isinstance(self.path, list) else [self.path]

    @cached_property
    def _found(self) -> Found:
        return find_members(self._paths())

    def _members(self) -> list[Member]:
        by_file = {member.entry.file: member for member in self._found.members}
        return [by_file[file] for file in self.files]

    def _is_parquet(self) -> bool:
        return self._found.members[0].is_parquet

    def _is_slow_to_read(self) -> bool:
        """The system's cache does not make a second pass cheap."""
        return self._is_parquet() or any(isinstance(file, Url) for file in self.files)

    def _identity(self) -> str:
        """Equal for ranks that see the very same files, and not for those whose own disks have one of that name."""
        seen = [(member.name, member.entry.size, member.entry.version) for member in self._members()]
        return hashlib.sha256(repr(seen).encode()).hexdigest()

    def _opened(self, with_ids: bool) -> Iterator[Shard]:
        """Each local file of arrays, still unread; or else pieces that are read while the last one is worked on."""
        if self._is_parquet():
            from torchcal._storage.parquet import ParquetPart  # pyarrow is slow to import.
            from torchcal._storage.parquet_shards import shards_of

            parts = map(ParquetPart, self._members())
            return read_ahead(shard for part in parts for shard in shards_of(part, self._names, with_ids))
        shards = self._array_shards()
        if not self._is_slow_to_read():
            return shards
        if not with_ids:
            shards = (shard._replace(others={}) for shard in shards)
        return read_ahead(piece.changed(Array.loaded) for shard in shards for piece in pieces_of(shard))

    def _array_shards(self) -> Iterator[Shard]:
        return (open_shard(member, self._names, self._read_head) for member in self._members())

    @cached_property
    def _read_head(self) -> Any:
        return head_reader()

    def _n_samples(self) -> int:
        if not self._is_parquet():
            return sum(shard.scores.n_samples for shard in self._array_shards())
        from torchcal._storage.parquet import ParquetPart

        return sum(map(len, map(ParquetPart, self._members())))

    def _column(self, name: str) -> Any:
        """One value for each sample, as NumPy holds them."""
        if self._is_parquet():
            from torchcal._storage.parquet import ParquetPart
            from torchcal._storage.parquet_shards import values_of

            parts = [part for part in map(ParquetPart, self._members()) if len(part)]
            stored = [part.read([column_named(name, part.names, part.file)]).popitem()[1] for part in parts]
            columns = list(map(values_of, stored))
        else:
            columns = [column_of(shard, name) for shard in self._array_shards()]
        is_alike = len({column.dtype for column in columns}) == 1
        return np.concatenate(columns or [np.empty(0)], dtype=None if is_alike else object)

    def _require_no_stray_weights(self) -> None:
        """Refuse a file of weights that belongs to no shard, though it has a value for each row of one, or of all."""
        if not self._found.stray_weights:
            return
        lengths = [open_shard(member, self._names, self._read_head).scores.n_samples for member in self._found.members]
        for entry in self._found.stray_weights:
            if _length_of_weights(entry) in (*lengths, sum(lengths)):
                raise RefusalError(
                    "stray_file",
                    f"{entry.file} seems to hold weights, but its name matches no shard's. Pass it as "
                    f"{argument('weights')}, name it as weights_0 is for logits_0, or move it out of the folder.",
                )


def is_path(data: Any) -> bool:
    """Whether it is a path, or a list of them."""
    if isinstance(data, list | tuple):
        return len(data) > 0 and all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, str | os.PathLike)


def pieces_of(shard: Shard, n_bytes: int = _PIECE_BYTES) -> Iterator[Shard]:
    """Whole samples of about so many bytes, if each score takes four."""
    shard.require_equal_lengths()
    step = max(1, n_bytes // 4 // max(1, math.prod(shard.scores.stored_shape()[1:])))
    for start in range(0, shard.scores.n_samples, step):
        yield shard.rows(start, step)


def as_dict(shard: Shard) -> dict[str, Any]:
    """Its rows, under the names that a batch would have."""

    def read(array: Array) -> Any:
        if array.linear is not None:
            return array.linear(())
        # A copy, since the file is mapped for reading only.
        return decoded(array.read(())) if array.is_text else array.read(()).clone()

    arrays = {"probs" if shard.scores.holds_probs else "logits": shard.scores}
    arrays |= {role: array for role, array in (("labels", shard.labels), ("weights", shard.weights)) if array}
    arrays |= {"ids" if name == "id" else name: array for name, array in shard.others.items()}
    return {name: read(array) for name, array in arrays.items()}


def column_of(shard: Shard, name: str) -> Any:
    array = shard.others[column_named(name, shard.others, shard.name)]
    values = array.read(())
    return np.array(decoded(values), dtype=object) if array.is_text else values.clone().numpy()


def _length_of_weights(entry: Entry) -> int | None:
    with contextlib.suppress(ValueError, IndexError):  # A model's own weights have other keys, or are a pickle.
        return open_column(entry.file, "weights").shape[0]
    return None
