"""Turns `by=` into named segments: one for each value of a column, or for a quantity one for each tenth of its values.

A value is known by its `key`, a text that does not depend on its type: 7, 7.0 and "7" are one segment, and "007" is
another. None, NaN and "" are the missing value, which is a segment too. "NA" is a name like any other.
"""

import datetime
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from torchcal._core.errors import first_few
from torchcal._core.issues import Issue, argument, warn
from torchcal._core.ranks import Ranks
from torchcal._data.grouping import id_array

MOST_LEVELS = 20
"""A column of fractions with more values than this is a quantity."""
MOST_CELLS = 2**22
"""Segments times classes: 32 MB for each table of sums."""
UNNAMED = "by"
_N_QUANTILES = 10
_MANY_CODES = 50
_FLOAT32_DIGITS = 7
_MISSING = ""


@dataclass(frozen=True)
class Segmentation:
    """The segments of one column, as a calibrator saves them."""

    column: str
    keys: list[str]
    edges: list[float] | None = None
    """Of a quantity. Each closes a bin from above, and the keys name the bins and then the missing value."""

    def codes_of(self, values: Any) -> Any:
        """Each value's index into the keys, or -1 for one that was never seen."""
        distinct, codes = _distinct(id_array(values))
        if self.edges is not None:
            if (numbers := _as_numbers(distinct)) is None:
                raise TypeError(f"Column {self.column!r} of by must hold numbers, as it did in the fit.")
            return _bins(numbers, self.edges)[codes]
        keys = list(map(_key, distinct))
        places = [self._places.get(key, self._places.get(_plainly(key), -1)) for key in keys]
        if len(unseen := [key for key, place in zip(keys, places, strict=True) if place < 0]) > 1:
            self._check_spelling(unseen)
        return np.array(places, dtype=np.int64)[codes]

    def _check_spelling(self, unseen: list[str]) -> None:
        known = self._loose_keys
        alike = [
            f"{key!r} for {known[loose]!r}" for key in unseen if (loose := _loosely(key).lstrip("0") or key) in known
        ]
        are_codes = all(key.lstrip("-").isdigit() for key in unseen) and not any(
            key.lstrip("-")[:1].isdigit() for key in known
        )
        if len(alike) > 1 or are_codes:
            warn(
                "spelt_alike",
                f"{len(unseen):,} values of column {self.column!r} were not seen in the fit, and so change nothing. "
                f"They seem to be spelt in another way: {first_few(alike, 3) or 'as numbers, not names'}.",
            )

    @cached_property
    def _loose_keys(self) -> dict[str, str]:
        return {_loosely(key).lstrip("0") or key: key for key in self.keys}

    @cached_property
    def _places(self) -> dict[str, int]:
        exact = {key: place for place, key in enumerate(self.keys)}
        return {_plainly(key): place for key, place in exact.items()} | exact


class Segments(NamedTuple):
    """One column of `by`, for the rows at hand."""

    rule: Segmentation
    names: list[Any]
    """For people: numbers stay numbers."""
    codes: Any
    """Each sample's index into the names, in the shape of the column."""
    issues: list[Issue]


def is_one_vector(by: Any) -> bool:
    return not (isinstance(by, Mapping) or hasattr(type(by), "columns"))


def named_columns(by: Any) -> dict[str, Any]:
    """The columns of a vector, a mapping of names to vectors, or a DataFrame."""
    if by is None:
        return {}
    if is_one_vector(by):
        return {name if isinstance(name := getattr(by, "name", None), str) else UNNAMED: by}
    names = list(by if isinstance(by, Mapping) else getattr(by, "column_names", by.columns))
    if not names or len(set(map(str, names))) < len(names):
        raise ValueError(f"by must have at least one column, each with a name of its own, but has {names}.")
    return {str(name): by[name] for name in names}


def segments_of(by: Any, ranks: Ranks) -> list[Segments]:
    """The names are those of all ranks, and the codes this rank's."""
    own = {name: id_array(values, "by") for name, values in named_columns(by).items()}
    by_rank, found = ranks.gather(own), []
    if any(columns.keys() != own.keys() for columns in by_rank):
        raise ValueError("by must have the same columns on all ranks.")
    for name in by_rank[0]:
        parts = [columns[name].ravel() for columns in by_rank]
        filled = [part for part in parts if len(part)] or parts
        is_alike = len({part.dtype.kind for part in filled}) == 1
        segments = _segments(name, np.concatenate(filled, dtype=None if is_alike else object))
        start = sum(map(len, parts[: ranks.rank]))
        found.append(segments._replace(codes=segments.codes[start : start + own[name].size].reshape(own[name].shape)))
    return found


def _segments(column: str, values: Any) -> Segments:
    distinct, codes = _distinct(values)
    numbers = _as_numbers(distinct)
    if numbers is not None and is_a_quantity(numbers):
        return _cut(column, numbers, codes)
    keys = list(map(_key, distinct))
    if values.dtype.kind in "biuf":
        names = [name if name == name else "nan" for name in distinct.tolist()]
        issues = looks_like_a_quantity(distinct)
        return Segments(Segmentation(column, keys), names, codes, issues)
    name_of = dict(zip(keys, map(str, distinct), strict=True))
    if name_of.get(_MISSING) in name_of.keys() - {_MISSING}:  # None beside the text "None".
        name_of[_MISSING] = _MISSING
    places = {key: place for place, key in enumerate(sorted(name_of, key=name_of.__getitem__))}
    names, codes = [name_of[key] for key in places], np.array([places[key] for key in keys], dtype=np.int64)[codes]
    issues = _spelt_alike(names) + _nearly_all_different(len(names), codes.size)
    return Segments(Segmentation(column, list(places)), names, codes, issues)


def _distinct(values: Any) -> tuple[Any, Any]:
    """The different values, and each one's index into them."""
    if values.dtype.kind not in "OT":
        distinct, codes = np.unique(
            np.char.decode(values, errors="backslashreplace") if values.dtype.kind == "S" else values,
            return_inverse=True,
        )
        return distinct, codes.reshape(values.shape)
    places: dict[Any, int] = {}
    codes = np.fromiter((places.setdefault(value, len(places)) for value in values.flat), np.int64, values.size)
    return np.fromiter(places, object, len(places)), codes.reshape(values.shape)


def _key(value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    if value is None or str(value == value) != "True":  # pandas' NA is not even unequal to itself.
        return _MISSING
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, np.datetime64 | datetime.date):
        return str(np.datetime_as_string(np.array(value, dtype="datetime64[us]"), unit="auto"))
    if isinstance(value, np.timedelta64 | datetime.timedelta):
        return f"{np.array(value, dtype='timedelta64[us]') / np.timedelta64(1, 's')} s"
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _plainly(key: str) -> str:
    """Without what a table or a dtype changes: spaces, the form of accents, TRUE for 1, and 7,0 or 7.0000001 for 7."""
    key = unicodedata.normalize("NFC", key).strip()
    if number := re.fullmatch(r"(-?\d+)[.,](\d+)", key):
        whole, fraction = number.groups()
        if len(fraction) >= _FLOAT32_DIGITS:
            return f"{float(f'{whole}.{fraction}'):.{_FLOAT32_DIGITS - 1}g}"
        return whole if fraction == "0" else f"{whole}.{fraction}"
    return {"true": "1", "false": "0"}.get(key.lower(), key)


def _loosely(key: str) -> str:
    """Whatever its letter case, spaces and stored accents."""
    return " ".join(unicodedata.normalize("NFC", key).casefold().split())


def _as_numbers(distinct: Any) -> Any:
    """In float64, with NaN for the missing; None if any is no number."""
    if distinct.dtype.kind in "biuf":
        return distinct.astype(float)
    if not all(isinstance(value, Real) or _key(value) == _MISSING for value in distinct):
        return None
    return np.array([value if isinstance(value, Real) else np.nan for value in distinct], dtype=float)


def _bins(numbers: Any, edges: list[float]) -> Any:
    return np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers))


def _cut(column: str, numbers: Any, codes: Any) -> Segments:
    """A value that fills a tenth by itself is a segment, and the others are cut into tenths."""
    values = numbers[codes]
    known, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    is_heavy = counts * _N_QUANTILES >= counts.sum()
    ranks = np.cumsum(counts * ~is_heavy)
    tenths = np.searchsorted(ranks, (ranks[-1] - 1) * np.arange(1, _N_QUANTILES) // _N_QUANTILES + 1)
    tops = np.unique([*tenths, *np.flatnonzero(is_heavy), *np.flatnonzero(is_heavy) - 1])
    tops = tops[(tops >= 0) & (tops < len(known) - 1)]
    digits = next(digits for digits in range(3, 18) if len({f"{top:.{digits}g}" for top in known[tops]}) == len(tops))
    shown = [f"{float(f'{top:.{digits}g}'):.{max(digits, 9)}g}" for top in known[tops]]  # 41800, and not 4.18e+04.
    names = [f"up to {shown[0]}", *(f"{low} to {high}" for low, high in pairwise(shown)), f"over {shown[-1]}"]
    # Midway to the next value, so that rounding to another dtype moves no row over an edge.
    edges = np.minimum(known[tops] / 2 + known[tops + 1] / 2, np.nextafter(known[tops + 1], -np.inf)).tolist()
    return Segments(Segmentation(column, [*names, _MISSING], edges), [*names, "nan"], _bins(values, edges), [])


def is_a_quantity(distinct: Any) -> bool:
    known = distinct[np.isfinite(distinct)]
    return len(known) > MOST_LEVELS and bool((known % 1 > 0).any())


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
        spellings[_loosely(name)].append(repr(name[:40]))
    if not (alike := [" and ".join(found) for found in spellings.values() if len(found) > 1]):
        return []
    text = (
        f"Some values of {argument('by')} differ only in letter case, spaces or how an accent is stored "
        f"({first_few(alike, 3)}), and were taken as different segments. If they are the same, spell them in one way."
    )
    return [Issue("spelt_alike", text)]
