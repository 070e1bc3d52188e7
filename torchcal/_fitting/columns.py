"""Any task as yes-or-no questions, a column each."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import first_few
from torchcal._core.log_odds import FARTHEST
from torchcal._core.precision import Flags, Floats, to_float64, work_dtype
from torchcal._data.rows import Rows
from torchcal._data.spec import Layout
from torchcal._kernels.columns import column_scores

_MOST_KEPT = 2**22
"""Scores."""


class Columns(NamedTuple):
    """Each is (n, C). Where a mask settles the answer, the weight is 0."""

    scores: Tensor
    targets: Tensor
    weights: Tensor


def is_one_vs_rest(layout: Layout) -> bool:
    """Whether each class is set against the rest. Two classes are one question."""
    return not layout.sigmoid and layout.n_classes > 2


def n_columns(layout: Layout) -> int:
    return layout.n_classes if layout.sigmoid or is_one_vs_rest(layout) else 1


def as_questions(block: Block) -> Block:
    """The same rows as sigmoid ones, with scores as the map will see them. Where a mask settles it, the weight is 0."""
    if block.sigmoid and not block.masked:
        return block
    scores = column_scores(block.scores, block.sigmoid, block.probs)
    weights = None
    if block.weights is not None:
        weights = block.weights.reshape(len(block), -1).expand(scores.shape)
    if block.masked:
        is_settled = scores.abs() >= FARTHEST / 2
        scores = scores.masked_fill(is_settled, 0)
        weights = block.all_weights().reshape(len(block), -1) * ~is_settled
    return Block(scores, _targets_like(scores, block), weights, sigmoid=True, probs=block.probs, masked=False)


def _targets_like(scores: Tensor, block: Block) -> Tensor:
    if block.soft:
        return block.labels[:, -scores.shape[1] :]
    if scores.shape[1] == 1:
        return block.labels[:, None].to(scores.dtype)
    return torch.zeros_like(scores).scatter_(1, block.labels[:, None], 1)


def with_questions_kept(rows: Rows) -> Rows:
    """For many passes: rows that are held `as_questions`, if they are so few that the copy does not matter."""
    if rows.mode != "resident" or rows.is_linear or rows.n_scores > _MOST_KEPT:
        return rows
    tiles = (as_questions(tile) for block in rows.blocks(is_pass=False) for tile in block.tiles(1 / 8))
    held = [replace(tile, scores=tile.scores.T.contiguous().T, labels=tile.labels.T.contiguous().T) for tile in tiles]
    kept = replace(rows, held=held, changes=())
    kept.counts = rows.counts
    return kept


def columns_of(block: Block) -> Columns:
    """`as_questions`, with float64 targets and weights."""
    questions = as_questions(block)
    scores = questions.scores.to(work_dtype(questions.scores.dtype))
    return Columns(scores, to_float64(questions.labels), to_float64(questions.all_weights()))


def bytes_to_keep(layout: Layout, n_rows: int) -> int:
    """About what `each_column` holds, with the arrays that sorting one column takes."""
    return n_rows * (20 * n_columns(layout) + 48)


def each_column(rows: Rows) -> Iterator[tuple[Floats, Floats, Floats | None]]:
    """The (n,) scores, targets and any weights of all of this rank's rows that count, a column at a time."""
    tiles = [as_questions(tile).on_host() for block in rows.blocks() for tile in block.tiles()]
    is_weighted = any(tile.weights is not None for tile in tiles)
    scores = [tile.scores.to(work_dtype(tile.scores.dtype)).numpy() for tile in tiles]
    targets = [tile.labels.numpy() for tile in tiles]
    weights = [tile.all_weights().numpy() for tile in tiles if is_weighted]

    def column(parts: list[Floats], k: int) -> Floats:
        return np.concatenate([part[:, k] for part in parts])

    for k in range(n_columns(rows.layout)):
        if not is_weighted:
            yield column(scores, k), column(targets, k), None
            continue
        own = column(weights, k)
        yield column(scores, k)[own > 0], column(targets, k)[own > 0], own[own > 0]


def learnt_columns(layout: Layout, positives: Floats, negatives: Floats) -> Flags:
    """The columns that get a map. A class never seen would be ruled out by one, so it keeps its own odds."""
    return (positives > 0) & (negatives > 0) if is_one_vs_rest(layout) else positives + negatives > 0


def in_columns(layout: Layout, affected: Flags) -> str:
    """Where something happened, as " in 2 of 10 classes (3, 7)"; nothing for a single column."""
    if len(affected) == 1:
        return ""
    found = np.flatnonzero(affected).tolist()
    return f" in {len(found)} of {len(affected)} {'labels' if layout.sigmoid else 'classes'} ({first_few(found)})"
