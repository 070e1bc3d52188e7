"""Reads data by its names: labels that are class names become indices, and a frame's columns get their order."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal._core.errors import RefusalError, first_few
from torchcal._data.alignment import in_order_of, plain_name, plain_names, with_columns, with_columns_like
from torchcal._data.spec import Layout, Spec

IGNORED = -100


class Paired(NamedTuple):
    scores: Any
    labels: Any
    weights: Any


class Naming:
    """The names of one reading. The first frame settles the order of the columns, unless `spec` has one."""

    def __init__(self, spec: Spec, classes: Sequence[Any] | None, positive: Any) -> None:
        self._spec, self._columns = spec, spec.columns
        self.ignore_index = spec.ignore_index
        self._names = None
        if classes is not None or positive is not None:
            self._names = ClassNames(classes, positive, spec.ignore_index)
        self.saw_names = False
        """Some labels were names, so those that are ignored are now `IGNORED`."""

    @property
    def has_names(self) -> bool:
        return self._names is not None

    def paired(self, scores: Any, labels: Any, weights: Any) -> Paired:
        """With the rows and the columns of all three in one order."""
        labels = in_order_of(scores, labels, "labels")
        weights = in_order_of(labels, in_order_of(scores, weights, "weights"), "weights")
        scores, self._columns = with_columns(scores, self._columns, self._classes())
        order = self._columns or self._classes()
        if self._names is None and self._columns is not None and _are_among(labels, self._columns):
            self._names = ClassNames(self._columns, None, self._spec.ignore_index)
        return Paired(scores, with_columns_like(labels, order), with_columns_like(weights, order))

    def indices(self, labels: Any) -> Any:
        if self._names is None or labels is None or self._names.are_indices(labels):
            return labels
        self.saw_names = True
        return self._names.indices(labels)

    def finished(self, spec: Spec) -> Spec:
        """Once all rows have been read: check the names against them, and add the names to their spec."""
        if self._names is None:
            return spec if self._columns is None else replace(spec, columns=self._columns)
        if spec.layout is not None:
            self._names.check(spec.layout)
        positive = None if self._names.positive is None else plain_name(self._names.positive)
        return replace(spec, columns=self._columns, classes=self._classes(), positive=positive)

    def _classes(self) -> tuple[Any, ...] | None:
        return self._spec.classes if self._names is None else plain_names(self._names.names)


def _are_among(labels: Any, columns: Sequence[Any]) -> bool:
    """Whether the labels are text, and one of them is the name of a column."""
    if labels is None or isinstance(labels, Tensor | str):
        return False
    array = np.asarray(labels)
    return array.dtype.kind in "OUT" and any(isinstance(label, str) and label in columns for label in array.flat)


class ClassNames:
    """`classes` names each column of scores, and `positive` the class that a single score forecasts."""

    def __init__(self, classes: Sequence[Any] | None, positive: Any, ignore_index: int | None) -> None:
        if classes is not None and positive is not None:
            raise ValueError("Give classes or positive, not both: of two classes, the second is the positive one.")
        self.names = None if classes is None else np.asarray(classes, dtype=object).tolist()
        if classes is not None and (
            np.ndim(np.asarray(classes, dtype=object)) != 1 or len(set(self.names or ())) != len(classes)
        ):
            raise ValueError(f"classes must be a list of different names, one for each score, but is {classes!r}.")
        self.positive = positive.item() if hasattr(positive, "item") else positive
        self._ignore_index = ignore_index
        self._seen: dict[Any, None] = {}

    def are_indices(self, labels: Any) -> bool:
        """Numbers beside names that are all text are indices already, and the names only label the results."""
        if self.names is None or not all(isinstance(name, str) for name in self.names):
            return False
        if isinstance(labels, Tensor):
            return True
        values = np.asarray(np.asarray(labels).tolist())
        return values.size > 0 and values.dtype.kind in "biuf"

    def indices(self, labels: Any) -> Tensor:
        """With `IGNORED` for ignore_index."""
        array = np.asanyarray(labels.detach().cpu() if isinstance(labels, Tensor) else labels)
        flat = array.compressed().tolist() if isinstance(array, np.ma.MaskedArray) else array.ravel().tolist()
        known = {name: index for index, name in enumerate(self.names or ())}
        codes = {label: self._index(label, known) for label in dict.fromkeys(flat)}
        self._seen |= dict.fromkeys(codes)
        indices = np.full(array.shape, IGNORED, np.int64)
        indices[~np.ma.getmaskarray(array)] = np.fromiter(map(codes.__getitem__, flat), np.int64)
        return torch.from_numpy(indices)

    def check(self, layout: Layout) -> None:
        """Once all rows have been read."""
        width = max(layout.n_classes, 2)
        if self.names is not None and len(self.names) != width:
            raise RefusalError(
                "class_names", f"classes must name the {width} classes of the scores, but has {len(self.names)} names."
            )
        if self.names is None and width > 2 and not layout.sigmoid:
            raise RefusalError(
                "class_names", f"positive is for two classes, but there are {width}. Name each with classes."
            )
        if self.names is None and self.positive not in self._seen:
            found = first_few([repr(label) for label in self._seen])
            raise RefusalError(
                "class_names", f"positive must be one of the labels ({found}), but is {self.positive!r}."
            )
        if self.names is None:
            self._require_one_negative()

    def _require_one_negative(self) -> None:
        """A third label may be another class, or mean that the outcome is not known yet."""
        others = [label for label in self._seen if label not in (self.positive, self._ignore_index)]
        if len(set(map(_spelling, others))) > 1:
            raise RefusalError(
                "class_names",
                f"Beside positive, the labels are {first_few([repr(label) for label in others])}, and whether all of "
                f"them mean no is unclear. If they do, pass labels == {self.positive!r}. If not, drop those rows.",
            )

    def _index(self, label: Any, known: dict[Any, int]) -> int:
        if label is None or (label == label) is not True:
            raise RefusalError("bad_rows", f"labels must have no missing values, but have {label}. Drop those rows.")
        if label == self._ignore_index:
            return IGNORED
        if self.names is None:
            if label != self.positive and _spelling(label) == _spelling(self.positive):
                raise RefusalError(
                    "class_names",
                    f"One label is {label!r}, and positive is {self.positive!r}. Spell the class one way; or if they "
                    f"are two classes, pass labels == {self.positive!r} in place of the names.",
                )
            return int(label == self.positive)
        if label not in known:
            found = first_few([repr(name) for name in self.names])
            raise RefusalError("class_names", f"Each label must be one of classes ({found}), but one is {label!r}.")
        return known[label]


def _spelling(label: Any) -> str:
    """Without what typing and saving change: letter case, spaces and the form of accents."""
    return " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
