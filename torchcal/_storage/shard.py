"""`Shard`: some stored rows, with the names by which their scores, labels, weights and ids are known."""

from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from torchcal._core.errors import RefusalError, first_few
from torchcal._storage.arrays import Array

SCORE_KEYS = ("logits", "scores", "probs")
LABEL_KEYS = ("labels", "label", "targets", "target", "y")
WEIGHT_KEYS = ("weights", "sample_weights", "sample_weight")
ID_KEYS = ("ids", "id")


class Names(NamedTuple):
    """The columns or arrays that a user has named. None means one of the usual names."""

    scores: str | None = None
    labels: str | None = None
    weights: str | None = None

    def scores_among(self, present: Collection[str], file: object) -> str:
        name = chosen("scores", self.scores, SCORE_KEYS, present, file)
        if name is None:
            raise ValueError(
                f"{file} has no array named {' or '.join(SCORE_KEYS)}; it has {first_few(sorted(present), 20)}. "
                "Name the outputs with torchcal.Shards(path, scores=...)."
            )
        return name

    def labels_among(self, present: Collection[str], file: object) -> str | None:
        return chosen("labels", self.labels, LABEL_KEYS, present, file)

    def weights_among(self, present: Collection[str], file: object) -> str | None:
        return chosen("weights", self.weights, WEIGHT_KEYS, present, file)


def chosen(role: str, given: str | None, usual: tuple[str, ...], present: Collection[str], file: object) -> str | None:
    if given is not None:
        return column_named(given, present, file)
    found = [name for name in present if name.lower() in usual]
    if len(found) > 1:
        raise RefusalError(
            "unclear_key",
            f"{file} has both {found[0]!r} and {found[1]!r}. Keep one of them, or name the one that is meant with "
            f"torchcal.Shards(path, {role}=...).",
        )
    return found[0] if found else None


def column_named(name: str, present: Collection[str], file: object) -> str:
    """Warehouses change the case of a name, so one that differs only in that will do."""
    if name in present:
        return name
    alike = [other for other in present if other.lower() == name.lower()]
    if len(alike) != 1:
        raise ValueError(f"{file} has no column or array named {name!r}; it has {first_few(sorted(present), 20)}.")
    return alike[0]


class Shard(NamedTuple):
    name: str
    """Of its file, which may come as several of these."""
    scores: Array
    labels: Array | None
    weights: Array | None
    others: Mapping[str, Array] = MappingProxyType({})
    """Ids, and whatever else has one value for each sample."""

    def rows(self, start: int, count: int) -> "Shard":
        """None is read yet."""
        return self.changed(lambda array: array.rows(start, count))

    def changed(self, change: Callable[[Array], Array]) -> "Shard":
        labels, weights = (None if array is None else change(array) for array in (self.labels, self.weights))
        others = {name: change(array) for name, array in self.others.items()}
        return Shard(self.name, change(self.scores), labels, weights, others)

    def require_equal_lengths(self) -> None:
        """Before it is cut, which would hide a surplus."""
        for role, array in {"labels": self.labels, "weights": self.weights, **self.others}.items():
            if array is not None and array.shape[:1] != self.scores.shape[:1]:
                raise RefusalError(
                    "shape",
                    f"{self.name}: {role} must have a row for each sample of the outputs, {self.scores.shape}, but "
                    f"have shape {array.shape}.",
                )
