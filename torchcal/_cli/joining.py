"""Pairs the rows of a table of scores with those of a table of labels."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow.compute as pc

from torchcal._core.issues import warn
from torchcal._storage.cells import as_text, is_list
from torchcal._storage.table import Table, listed

_ID = re.compile(r"(?i:(.*[\W_])?(u?u?id|idx|index|key|file|filename|path|name))|.*[a-z](Id|ID)")
_UNNAMED = ("", "Unnamed: 0", "__index_level_0__")


def matching_rows(scores: Table, labels: Table, name: str | None, used: Collection[str]) -> Any:
    """For each row of scores, its row of labels or -1. None means that they pair in order.

    The key is the column `name`. Otherwise it is the first that can join them of: a shared column named as ids are,
    all such together, and any other that holds the same values. Scores and labels are `used`, and no keys.
    """
    shared = {name: (scores.select([name])[0], labels.select([name])[0])} if name else _shared(scores, labels, used)
    keys = {own: (_keys(scores, ours), _keys(labels, theirs)) for own, (ours, theirs) in shared.items()}
    ids = sorted((own for own in keys if name or _ID.fullmatch(own)), key=lambda own: not own.lower().endswith("id"))
    for key in filter(None, [*([own] for own in ids), ids, *([own] for own in keys if own not in ids)]):
        ours, theirs = (pc.binary_join_element_wise(*(keys[own][side] for own in key), "\0") for side in (0, 1))
        places = np.asarray(pc.index_in(ours, theirs.combine_chunks()).fill_null(-1), int)
        n_absent = int((places < 0).sum())
        if len(pc.unique(theirs)) < len(theirs) or n_absent == len(places) or (n_absent and key[0] not in ids):
            continue
        in_order = len(scores) == len(labels) and ((places == np.arange(len(places))) | (places < 0)).all()
        if key == [""]:  # A pandas index may have been reset in one file alone.
            if not in_order:
                warn(
                    "table",
                    f"{scores.path} and {labels.path} have the same index in different orders, but were paired in "
                    "order. To join them, give the index a name in both.",
                )
            return None
        if n_absent:
            fate = "The others agree, so all were paired in order." if in_order else "They have no label."
            warn("table", f"The {listed(key)} of {n_absent:,} rows of {scores.path} is not in {labels.path}. {fate}")
        if not in_order:
            return places
        if key[0] in ids:
            return None
    for own in ids:
        if not keys[own][0].equals(keys[own][1]) and max(len(pc.unique(side)) for side in keys[own]) > 1:
            raise ValueError(
                f"{scores.path} and {labels.path} differ in their {own!r}, and cannot be joined: the ids repeat, or "
                "none are shared. Name a column of unique ids with --id, or delete it to pair the rows in order."
            )
    return None


def _shared(scores: Table, labels: Table, used: Collection[str]) -> dict[str, tuple[int, int]]:
    """The place in each table of the columns that both have. Last comes an unnamed index, as ""."""
    shared = {
        own: (ours, theirs)
        for ours, own in enumerate(scores.names)
        if own not in used and own not in _UNNAMED and (theirs := labels.find(own)) is not None
    }
    first, second = ([k for k, own in enumerate(table.names) if own in _UNNAMED] for table in (scores, labels))
    shared |= {"": (first[0], second[0])} if first and second else {}
    return {own: at for own, at in shared.items() if not (is_list(scores, at[0]) or is_list(labels, at[1]))}


def _keys(table: Table, column: int) -> Any:
    """007 and 7.0 are the id 7, unless that would merge two ids."""
    texts = pc.utf8_trim_whitespace(as_text(table, column))
    numbers = pc.replace_substring_regex(texts, r"^0*(\d+?)(?:\.0*)?$", r"\1")
    return numbers if len(pc.unique(numbers)) == len(pc.unique(texts)) else texts
