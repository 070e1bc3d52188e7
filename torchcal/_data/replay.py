"""Reads a DataLoader more than once: makes it give the same rows on each pass, and checks that it did."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from torchcal._core.block import Block
from torchcal._core.errors import RefusalError
from torchcal._core.linear_logits import LinearRows
from torchcal._core.precision import to_float64
from torchcal._data.grouping import keeps_order
from torchcal._data.model import save_random_state

_SAME_WITHIN = 1e-6
"""For checksums of the same rows, added in another order."""


def replayed(loader: "DataLoader[Any]") -> Callable[[], Iterable[Any]]:
    """A function that gives the loader with the same rows each time, though it shuffles, samples or augments."""
    is_plain = type(loader).__iter__ is DataLoader.__iter__
    if is_plain and not keeps_order(loader):
        loader = in_order(loader, order_of(loader))
    rewind = save_random_state()
    own_state = None if loader.generator is None else loader.generator.get_state()

    def replay() -> Iterable[Any]:
        rewind()
        if own_state is not None:  # It seeds the workers.
            loader.generator.set_state(own_state)
        return loader

    return replay


def order_of(loader: "DataLoader[Any]") -> list[Any]:
    """What its sampler draws: a list of indices for each batch, or with `batch_size=None` one index."""
    return list(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


def in_order(loader: "DataLoader[Any]", order: list[Any]) -> "DataLoader[Any]":
    """A copy that gives these batches."""
    loader = copy.copy(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    # A loader refuses a new sampler once it is made, and would hand its workers on to the copy.
    vars(loader).update({name: order, "_iterator": None})
    return loader


def checksums_of(block: Block) -> Tensor:
    """Sums that no order of the rows changes: their number, their weight, and one of their labels and scores."""
    scores = _one_score_per_row(block)
    labels = _first_column(block.labels)
    weights = _first_column(block.all_weights())
    # The sine ties each score to its label, and is bounded, so that no large score hides the others.
    mixed = weights * (2 + (to_float64(scores).nan_to_num(0, 0, 0) + labels).sin())
    return torch.stack([torch.ones_like(mixed), weights, mixed]).sum(1)


def _one_score_per_row(block: Block) -> Tensor:
    if isinstance(block.scores, LinearRows):
        return block.scores.hidden()[:, 0]
    if block.soft:
        return block.scores[:, 0]
    return block.scores.gather(1, block.labels[:, None])[:, 0]


def _first_column(values: Tensor) -> Tensor:
    return to_float64(values.reshape(len(values), -1)[:, 0])


def require_same_checksums(first_pass: Tensor, this_pass: Tensor | None) -> None:
    """A pass that gave no rows has no checksums."""
    first = first_pass.tolist()
    now = [0.0] * len(first) if this_pass is None else this_pass.tolist()
    if all(math.isclose(a, b, rel_tol=_SAME_WITHIN) for a, b in zip(first, now, strict=True)):
        return
    what = "other values"
    if first[0] != now[0]:
        what = f"{now[0]:,.0f} rows, not {first[0]:,.0f}"
    raise RefusalError(
        "max_memory",
        "The outputs exceed max_memory, so the loader is read on every pass, but on a later one it gave "
        f"{what}. Store them once with torchcal.write_shards and pass the folder, or raise max_memory.",
    )
