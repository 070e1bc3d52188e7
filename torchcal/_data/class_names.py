"""Turns labels that are class names into class indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcal._core.errors import first_few
from torchcal._data.spec import Layout

IGNORED = -100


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
        self._positive = positive.item() if hasattr(positive, "item") else positive
        self._ignore_index = ignore_index
        self._seen: dict[Any, None] = {}

    def are_indices(self, labels: Any) -> bool:
        """Numbers beside names that are all text are indices already, and the names only label the results."""
        if self.names is None or not all(isinstance(name, str) for name in self.names):
            return False
        return isinstance(labels, Tensor) or np.asarray(np.asarray(labels).tolist()).dtype.kind in "biuf"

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
            raise ValueError(f"classes must name the {width} classes of the scores, but has {len(self.names)} names.")
        if self.names is None and width > 2 and not layout.sigmoid:
            raise ValueError(f"positive is for two classes, but there are {width}. Name each with classes.")
        if self.names is None and self._positive not in self._seen:
            found = first_few([repr(label) for label in self._seen])
            raise ValueError(f"positive must be one of the labels ({found}), but is {self._positive!r}.")

    def _index(self, label: Any, known: dict[Any, int]) -> int:
        if label is None or (label == label) is not True:
            raise ValueError(f"labels must have no missing values, but have {label}. Drop those rows.")
        if label == self._ignore_index:
            return IGNORED
        if self.names is None:
            return int(label == self._positive)
        if label not in known:
            found = first_few([repr(name) for name in self.names])
            raise ValueError(f"Each label must be one of classes ({found}), but one is {label!r}.")
        return known[label]
