"""What only stored outputs allow: sharing their files out among ranks, and taking `by` and `groups` from columns."""

from typing import Any

from torchcal._core.errors import RefusalError
from torchcal._core.ranks import Ranks
from torchcal._storage.shards import Shards, is_path


def as_stored(data: Any) -> Any:
    """Paths as `Shards`, and anything else as it is."""
    return Shards(data) if is_path(data) else data


def own_part(data: Any, ranks: Ranks, given_apart: bool = False) -> Any:
    """Ranks that name the same files each take a share of them. A collective, whatever the data is.

    `given_apart` says that the caller has arrays that pair with the rows by their position.
    """
    if ranks.group is None:
        return as_stored(data)
    with ranks.failing_together():
        data = as_stored(data)
    identity = data._identity() if isinstance(data, Shards) and data.files else None
    alike = [rank for rank, theirs in enumerate(ranks.gather(identity)) if theirs == identity]
    is_shared = identity is not None and len(alike) > 1
    with ranks.failing_together():
        if is_shared and given_apart:
            raise RefusalError(
                "same_rows",
                f"Several ranks name {data._shown_path()}, so its files are shared out, and an array that is passed "
                "apart cannot follow them. Store it with the outputs, or leave process_group out.",
            )
    return data.split(alike.index(ranks.rank), len(alike)) if is_shared else data


def column_names(by: Any) -> list[str] | None:
    """`by="city"` or `by=["city", "day"]`. None if it is no text; a list of text may still be values."""
    if isinstance(by, str):
        return [by]
    is_list_of_text = isinstance(by, list | tuple) and len(by) > 0 and all(isinstance(name, str) for name in by)
    return list(by) if is_list_of_text and len(set(by)) == len(by) else None


def with_segments(data: Any, by: Any, ranks: Ranks) -> tuple[Any, Any]:
    """This rank's stored data, and `by` with values in place of any names of columns. A collective."""
    if all(ranks.gather(by is None)):
        return data, by
    names = column_names(by)
    data = own_part(data, ranks, given_apart=names is None)
    with ranks.failing_together():
        if names is not None and isinstance(data, Shards):
            by = {name: data._column(name) for name in names}
    return data, by


def groups_in(data: Any, groups: Any) -> Any:
    return data._column(groups) if isinstance(groups, str) and isinstance(data, Shards) else groups
