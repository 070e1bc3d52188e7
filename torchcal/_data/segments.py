"""Turns `by=` into named segments: one for each value of a column, or for a quantity one for each tenth of its values.

Many whole numbers or dates can be either: incomes, or postcodes. Such a column gets the likelier reading, and keeps
the other as its `second`, which a fit uses too where the labels clearly call for it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from torchcal._core.errors import RefusalError, first_few
from torchcal._core.issues import Issue, argument
from torchcal._core.ranks import Ranks
from torchcal._data.alignment import has_index, in_order_of
from torchcal._data.id_arrays import id_array
from torchcal._data.segment_keys import (
    MISSING,
    are_one_word,
    in_any_case,
    in_any_form,
    key_of,
    kind_of,
    moment_in,
    number_in,
    spelling,
)
from torchcal._data.tenths import bins_of, tenths_of

MOST_LEVELS = 20
"""A column of fractions with more values than this is a quantity."""
MOST_CELLS = 2**22
"""Segments times classes: 32 MB for each table of sums."""
FEW_ROWS = 10
"""A segment with fewer shows little by itself, and much about each of its rows."""
UNNAMED = "by"
_MANY_CODES = 50
"""More whole numbers or dates than this may be a quantity."""


@dataclass(frozen=True)
class Segmentation:
    """The segments of one column, as a calibrator saves them."""

    column: str
    keys: list[str]
    edges: list[float] | None = None
    """Of a quantity. Each closes a bin from above, and the keys name the bins and then the missing value."""
    kinds: list[str] | None = None
    """Which of "numbers", "dates" and "names" the fit saw, where the keys do not show it."""
    second: "Segmentation | None" = None
    """The same column in its other reading."""

    @staticmethod
    def described(description: Mapping[str, Any]) -> "Segmentation":
        """From its `asdict`."""
        second = description.get("second") and Segmentation.described(description["second"])
        return Segmentation(**{**description, "second": second})

    def codes_of(self, values: Any) -> Any:
        """Each value's index into the keys, or -1 for one that is not among them."""
        distinct, codes = _distinct(id_array(values))
        if self.edges is not None:
            quantity = _as_quantity(distinct)
            if quantity is None or quantity.kind not in (None, *self.value_kinds):
                raise TypeError(f"Column {self.column!r} of by must hold {self.value_kinds[0]}, as it did in the fit.")
            return bins_of(quantity.numbers, self.edges)[codes]
        keys = list(map(key_of, distinct))
        places = list(map(self._place_of, keys))
        unseen = [key for key, place in zip(keys, places, strict=True) if place < 0 and key != MISSING]
        # One odd text may be a new value, such as "unknown". Several, with no known one beside them, are a mistake.
        is_telling = len(unseen) > 1 or distinct.dtype.kind in "iuf"
        if unseen and is_telling and len(unseen) == len(keys) - keys.count(MISSING):
            self._check_kind(unseen)
        return np.array(places, dtype=np.int64)[codes]

    def keeping(self, is_wanted: Sequence[bool]) -> tuple["Segmentation", list[int]]:
        """With the wanted keys, and any that would otherwise be taken for one of those; and their places."""
        if all(is_wanted) or self.edges is not None:
            return self, list(range(len(self.keys)))
        forms = list(map(in_any_form, self.keys))
        wanted = {form for form, keep in zip(forms, is_wanted, strict=True) if keep}
        places = [place for place, form in enumerate(forms) if form in wanted]
        return replace(self, keys=[self.keys[place] for place in places], kinds=self.value_kinds), places

    def _place_of(self, key: str) -> int:
        if key in self._exact_places:
            return self._exact_places[key]
        near = self._keys_by_form.get(in_any_form(key), [])
        near = [known for known in near if spelling(known) == spelling(key)][:1] or near
        if not near:
            return -1
        if len(near) > 1 or (in_any_case(key) == in_any_case(near[0]) and not are_one_word([key, near[0]])):
            raise RefusalError(
                "spelt_alike",
                f"Column {self.column!r} of {argument('by')} has {key!r}, which may be a new value, or the fit's "
                f"{' or '.join(map(repr, near[:3]))}. Spell it as in the fit, or give a new value a name of its own.",
            )
        return self._exact_places[near[0]]

    def _check_kind(self, unseen: list[str]) -> None:
        kinds = _kinds_of(unseen)
        if self.value_kinds and set(kinds).isdisjoint(self.value_kinds):
            raise RefusalError(
                "unclear_segments",
                f"Column {self.column!r} of {argument('by')} holds {kinds[0]} ({first_few(unseen, 3)}), but in the "
                f"fit it held {self.value_kinds[0]}, so no segment would be found. Pass the values as they were in the "
                "fit.",
            )

    @cached_property
    def value_kinds(self) -> list[str]:
        if self.kinds is not None:
            return self.kinds
        return _kinds_of(self.keys) if self.edges is None else ["numbers"]

    @cached_property
    def _exact_places(self) -> dict[str, int]:
        return {key: place for place, key in enumerate(self.keys)}

    @cached_property
    def _keys_by_form(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for key in self.keys:
            found[in_any_form(key)].append(key)
        return dict(found)


class Segments(NamedTuple):
    """One column of `by`, for the rows at hand."""

    rule: Segmentation
    names: list[Any]
    """For people: numbers stay numbers."""
    codes: Any
    """Each sample's index into the names, in the shape of the column."""
    issues: list[Issue]
    second: "Segments | None" = None
    """The same column in its other reading."""

    def part(self, start: int, shape: tuple[int, ...]) -> "Segments":
        """For one rank's rows."""
        codes = self.codes[start : start + math.prod(shape)].reshape(shape)
        return self._replace(codes=codes, second=self.second and self.second.part(start, shape))


class _Quantity(NamedTuple):
    numbers: Any
    """In float64, with NaN for the missing. Dates are in seconds since 1970."""
    kind: str | None
    """"numbers" or "dates"; None if all are missing."""
    is_text: bool = False


def is_one_vector(by: Any) -> bool:
    return not (isinstance(by, Mapping) or hasattr(type(by), "columns"))


def named_columns(by: Any) -> dict[str, Any]:
    """The columns of a vector, a mapping of names to vectors, or a DataFrame."""
    if by is None:
        return {}
    if is_one_vector(by):
        return {name if isinstance(name := getattr(by, "name", None), str) else UNNAMED: by}
    if isinstance(by, Mapping):  # Its columns pair with each other, whatever they are then paired with.
        by = in_order_of(next(filter(has_index, by.values()), None), by, "by")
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
        found.append(segments.part(start, own[name].shape))
    return found


def _segments(column: str, values: Any) -> Segments:
    distinct, codes = _distinct(values)
    quantity = _as_quantity(distinct) if len(distinct) > MOST_LEVELS else None
    if (
        quantity is not None
        and quantity.kind == "numbers"
        and not quantity.is_text
        and _has_fractions(quantity.numbers)
    ):
        return _by_tenth(column, quantity, codes)
    by_value = _by_value(column, distinct, codes)
    if quantity is not None and len(_known(quantity.numbers)) > _MANY_CODES:
        by_tenth = _by_tenth(column, quantity, codes)
        if _is_likelier_a_quantity(quantity, codes):
            return by_tenth._replace(second=by_value)
        by_value = by_value._replace(second=by_tenth)
    if values.dtype.kind in "biuf" or not _are_nearly_all_different(len(by_value.names), codes.size):
        return by_value
    _refuse_numbers_among_words(column, distinct)
    text = (
        f"The {codes.size:,} values of column {column!r} of {argument('by')} are {len(by_value.names):,} different "
        "texts, so most are too rare to show anything. Merge them into larger segments, or leave the column out."
    )
    return by_value._replace(issues=[Issue("many_segments", text)])


def _by_tenth(column: str, quantity: _Quantity, codes: Any) -> Segments:
    values = quantity.numbers[codes]
    names, edges = tenths_of(values, are_times=quantity.kind == "dates")
    rule = Segmentation(column, [*names, MISSING], edges, [str(quantity.kind)])
    return Segments(rule, [*names, "nan"], bins_of(values, edges), [])


def _by_value(column: str, distinct: Any, codes: Any) -> Segments:
    keys = list(map(key_of, distinct))
    if distinct.dtype.kind in "biuf":
        names = [name if name == name else "nan" for name in distinct.tolist()]
        return Segments(Segmentation(column, keys), names, codes, [])

    spellings = defaultdict(list)
    for index in np.argsort(-np.bincount(codes, minlength=len(keys)), kind="stable").tolist():
        spellings[in_any_case(keys[index])].append(index)
    _refuse_codes_spelt_alike(column, ([keys[index] for index in alike] for alike in spellings.values() if alike[1:]))

    # Each segment is named by its commonest spelling.
    name_of = {word: str(distinct[alike[0]]) for word, alike in spellings.items()}
    if list(name_of.values()).count(name_of.get(MISSING, MISSING)) > 1:  # None beside the text "None".
        name_of[MISSING] = MISSING
    words = sorted(name_of, key=name_of.__getitem__)
    places = np.empty(len(keys), dtype=np.int64)
    for place, word in enumerate(words):
        places[spellings[word]] = place
    rule = Segmentation(column, [spelling(keys[spellings[word][0]]) for word in words])
    return Segments(rule, [name_of[word] for word in words], places[codes], [])


def _refuse_codes_spelt_alike(column: str, spellings: Iterable[list[str]]) -> None:
    unclear = [" and ".join(repr(key[:40]) for key in keys) for keys in spellings if not are_one_word(keys)]
    if unclear:
        raise RefusalError(
            "spelt_alike",
            f"Some codes in column {column!r} of {argument('by')} differ only in letter case "
            f"({first_few(unclear, 3)}). If they are the same, spell them in one way. If not, number them, or give "
            "them names that differ in more.",
        )


def _refuse_numbers_among_words(column: str, distinct: Any) -> None:
    """Whole numbers that are written as text may be ids, and are let through."""
    keys = [spelling(key_of(value)) for value in distinct]
    words = [key for key in keys if key != MISSING and kind_of(key) == "names"]
    n_ids = sum(isinstance(value, str) and key.isdecimal() for value, key in zip(distinct, keys, strict=True))
    if words and len(words) + n_ids < len(keys) / 2:
        raise RefusalError(
            "unclear_segments",
            f"Column {column!r} of {argument('by')} holds a quantity, and also words "
            f"({first_few([repr(word[:40]) for word in words], 3)}), so it cannot be cut into tenths. Give a missing "
            "value as None or NaN, or leave it blank.",
        )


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


def _kinds_of(keys: Iterable[str]) -> list[str]:
    return sorted({kind_of(key) for key in keys if key != MISSING})


def _as_quantity(distinct: Any) -> _Quantity | None:
    """None unless all values are numbers, or all are dates."""
    if distinct.dtype.kind in "biuf":
        numbers = distinct.astype(float)
        return _Quantity(numbers, None if np.isnan(numbers).all() else "numbers")
    numbers, kinds, is_text = np.full(len(distinct), np.nan), set(), False
    for index, value in enumerate(distinct):
        key = key_of(value).strip()
        if key == MISSING:
            continue
        if (number := float(value) if isinstance(value, Real) else number_in(key)) is not None:
            numbers[index] = number
            kinds.add("numbers")
        elif (moment := moment_in(key)) is not None:
            numbers[index] = moment.timestamp()
            kinds.add("dates")
        else:
            return None
        is_text |= isinstance(value, str | bytes)
    return None if len(kinds) > 1 else _Quantity(numbers, min(kinds, default=None), is_text)


def _known(numbers: Any) -> Any:
    return np.unique(numbers[np.isfinite(numbers)])


def _has_fractions(numbers: Any) -> bool:
    known = _known(numbers)
    return len(known) > MOST_LEVELS and bool((known % 1 > 0).any())


def _are_scattered(numbers: Any) -> bool:
    """Codes are mostly numbered without gaps, and only ids are too long for float64."""
    known = _known(numbers)
    return len(known) > _MANY_CODES and bool(2 * len(known) <= np.ptp(known) and abs(known).max() < 2**53)


def _are_nearly_all_different(n_names: int, n_values: int) -> bool:
    return n_names > _MANY_CODES and n_values < 3 * n_names


def _is_likelier_a_quantity(quantity: _Quantity, codes: Any) -> bool:
    """Of many whole numbers, dates or numbers in text. To write whole numbers as text says that they are codes."""
    known = _known(quantity.numbers)
    if quantity.kind == "dates" or (quantity.is_text and _has_fractions(known)):
        return _are_nearly_all_different(len(known), codes.size)
    if quantity.is_text or not _are_scattered(known):
        return False
    are_rare = np.median(np.bincount(codes)) < FEW_ROWS
    are_rounded = (known % 10 == 0).all()
    return bool(are_rare or are_rounded)


def is_a_quantity(numbers: Any) -> bool:
    """Whether a table's column may be one, and so is to be passed as numbers rather than as text."""
    return _has_fractions(numbers) or _are_scattered(numbers)
