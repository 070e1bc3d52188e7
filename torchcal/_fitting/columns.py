"""Any task as yes-or-no questions, a column each."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import first_few
from torchcal._core.log_odds import FARTHEST, column_scores
from torchcal._core.precision import to_float64
from torchcal._data.rows import Rows
from torchcal._data.spec import Layout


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


def columns_of(block: Block) -> Columns:
    """Scores as the map will see them, with float64 targets and weights."""
    scores = column_scores(block.scores, block.sigmoid, block.probs)
    targets, weights = to_float64(block.targets()[:, -scores.shape[1] :]), to_float64(block.all_weights())
    weights = weights.reshape(len(block), -1).expand(scores.shape)
    if block.masked:
        settled = scores.abs() >= FARTHEST / 2
        scores, weights = scores.masked_fill(settled, 0), weights.masked_fill(settled.to(weights.device), 0)
    return Columns(scores, targets, weights)


def bytes_to_keep(layout: Layout, n_rows: int) -> int:
    """About what `each_column` holds, with the arrays that sorting one column takes."""
    return n_rows * (20 * n_columns(layout) + 48)


def each_column(rows: Rows) -> Iterator[Columns]:
    """All of this rank's rows, a column at a time: each is (n,), on the host, with only the rows that count."""
    parts = []
    for block in rows.blocks():
        for tile in block.small_tiles():
            scores, targets, weights = columns_of(tile)
            parts.append((scores.cpu(), targets.cpu().to(scores.dtype), weights.cpu()))
    for k in range(n_columns(rows.layout)):
        column = Columns(*(torch.cat([values[:, k] for values in field]) for field in zip(*parts, strict=True)))
        counted = column.weights > 0
        yield column if counted.all() else Columns(*(values[counted] for values in column))


def learnt_columns(layout: Layout, positives: Tensor, negatives: Tensor) -> Tensor:
    """The columns that get a map. A class never seen would be ruled out by one, so it keeps its own odds."""
    return (positives > 0) & (negatives > 0) if is_one_vs_rest(layout) else positives + negatives > 0


def in_columns(layout: Layout, affected: Tensor) -> str:
    """Where something happened, as " in 2 of 10 classes (3, 7)"; nothing for a single column."""
    if len(affected) == 1:
        return ""
    found = affected.nonzero()[:, 0].tolist()
    return f" in {len(found)} of {len(affected)} {'labels' if layout.sigmoid else 'classes'} ({first_few(found)})"
