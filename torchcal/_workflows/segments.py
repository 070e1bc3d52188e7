"""Turns `by=` into named segments: one for each value, or for a quantity one for each tenth of its values."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchcal._core.errors import first_few
from torchcal._core.issues import Issue, argument
from torchcal._core.ranks import Ranks
from torchcal._data.grouping import factorised

MOST_LEVELS = 20
"""A column of fractions with more values than this is a quantity."""
_N_QUANTILES = 10
_MANY_CODES = 50


class Segments(NamedTuple):
    names: list[Any]
    codes: Any
    """Each sample's index into the names, in the shape of `by`."""
    conditions: list[str]
    """For each, Python that is true of a `value` of `by`."""
    issues: list[Issue]

    @staticmethod
    def of(by: Any, ranks: Ranks) -> "Segments":
        """The names are those of all ranks, and the codes this rank's."""
        names, codes = ([], None) if by is None else factorised("by", by)
        parts: list[Any] = ranks.gather((names, codes))
        if any(own is None for _, own in parts):
            return Segments([], codes, [], [])
        if ranks.group is None:
            return Segments._of(names, codes)
        joined = [own_names[code] for own_names, own in parts for code in own.flat]
        found, start = Segments._of(*factorised("by", joined)), sum(own.size for _, own in parts[: ranks.rank])
        assert codes is not None
        return found._replace(codes=found.codes[start : start + codes.size].reshape(codes.shape))

    @staticmethod
    def _of(names: list[Any], codes: Any) -> "Segments":
        if not any(isinstance(name, str) for name in names):
            numbers = np.array(names)
            if len(names) > MOST_LEVELS and numbers.dtype.kind == "f" and (numbers % 1 > 0).any():
                return _cut(numbers, codes)
            conditions = [
                f"value == {name!r}" if np.isfinite(name) else f"str(float(value)) == '{name}'" for name in names
            ]
            issues = looks_like_a_quantity(numbers)
        else:
            conditions = [f"str(value) == {name!r}" for name in names]
            issues = _spelt_alike(names) + _nearly_all_different(len(names), codes.size)
        return Segments([name if name == name else "nan" for name in names], codes, conditions, issues)

    def can_select(self, by: Any) -> bool:
        """Whether the conditions work on the values that a loop over `by` gives, which are not always NumPy's."""
        if not self.conditions or self.codes is None or self.codes.ndim != 1:
            return False
        if self.conditions[0].startswith("str(value)"):
            return set(map(str, by)) <= set(self.names)
        return isinstance(by, Tensor) or all(issubclass(kind, Real | np.bool_ | Tensor) for kind in set(map(type, by)))


def _cut(numbers: Any, codes: Any) -> Segments:
    """Each edge is a value that occurs, and closes its bin from above. NaN is a segment of its own."""
    values = numbers[codes]
    edges = np.unique(
        np.quantile(values[np.isfinite(values)], np.arange(1, _N_QUANTILES) / _N_QUANTILES, method="lower")
    )
    digits = next(digits for digits in range(3, 18) if len({f"{edge:.{digits}g}" for edge in edges}) == len(edges))
    shown, exact = ([word.format(edge) for edge in edges.tolist()] for word in (f"{{:.{digits}g}}", "{!r}"))
    names = [f"up to {shown[0]}", *(f"{low} to {high}" for low, high in pairwise(shown))]
    conditions = [
        f"value <= {exact[0]}",
        *(f"{low} < value <= {high}" for low, high in pairwise(exact)),
    ]
    names += [f"over {shown[-1]}", "nan"]
    conditions += [f"value > {exact[-1]}", "value != value"]
    used, bins = np.unique(
        np.where(np.isnan(numbers), len(names) - 1, np.searchsorted(edges, numbers)), return_inverse=True
    )
    return Segments([names[k] for k in used], bins[codes], [conditions[k] for k in used], [])


def looks_like_a_quantity(numbers: Any) -> list[Issue]:
    """Whole numbers stay segments, since they may be codes. But codes are mostly numbered without gaps."""
    finite = numbers[np.isfinite(numbers)].astype(float)
    if len(finite) <= _MANY_CODES or np.ptp(finite) < 2 * len(finite):
        return []
    text = (
        f"Each of the {len(finite):,} numbers in {argument('by')} is a segment of its own, so a fault over a range of "
        "them is likely to be missed. If they are a quantity, cut them into a few bins first; if codes, make them text."
    )
    return [Issue("many_segments", text)]


def _nearly_all_different(n_names: int, n_values: int) -> list[Issue]:
    if n_names <= _MANY_CODES or n_values >= 3 * n_names:
        return []
    text = (
        f"The {n_values:,} values of {argument('by')} are {n_names:,} different texts, each a segment of its own, so a "
        "fault is likely to be missed. Give a quantity as numbers, with NaN for a missing one, and times as periods."
    )
    return [Issue("many_segments", text)]


def _spelt_alike(names: Sequence[Any]) -> list[Issue]:
    spellings = defaultdict(list)
    for name in names:
        spellings[" ".join(unicodedata.normalize("NFC", name).casefold().split())].append(repr(name[:40]))
    if not (alike := [" and ".join(found) for found in spellings.values() if len(found) > 1]):
        return []
    text = (
        f"Some values of {argument('by')} differ only in letter case, spaces or how an accent is stored "
        f"({first_few(alike, 3)}), and were taken as different segments. If they are the same, spell them in one way."
    )
    return [Issue("spelt_alike", text)]
