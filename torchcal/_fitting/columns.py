"""Any task as yes-or-no questions, a column each, and the way back to the outputs' shape."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._data.layout import Layout
from torchcal._data.source import Source
from torchcal._errors import first_few
from torchcal._kernels.block import Block
from torchcal._kernels.precision import upcast, wide, work_dtype

FARTHEST = 1e30
"""Stands for infinity where a difference or a gradient would otherwise be NaN."""


class Columns(NamedTuple):
    """Each is (n, C). Where a mask settles the answer, the weight is 0."""

    scores: Tensor
    targets: Tensor
    weights: Tensor


def has_rivals(layout: Layout) -> bool:
    """Whether each class is set against the rest. Two classes are one question."""
    return not layout.independent and layout.n_classes > 2


def n_columns(layout: Layout) -> int:
    return layout.n_classes if layout.independent or has_rivals(layout) else 1


def log_sigmoid(odds: Tensor) -> Tensor:
    # Spelt out, since torch's is exported to ONNX as log(sigmoid), which underflows.
    size = odds.abs()
    return (odds - size) / 2 - (-size).exp().log1p()


def column_scores(outputs: Tensor, independent: bool, probs: bool) -> Tensor:
    """(..., C) stated probabilities, or finite log-odds, of outputs with their classes last."""
    two_classes = not independent and outputs.shape[-1] == 2
    if probs:
        return (outputs[..., 1:] if two_classes else outputs).to(work_dtype(outputs.dtype))
    logits = upcast(outputs).clamp(-FARTHEST, FARTHEST)
    if independent:
        return logits
    return logits[..., 1:] - logits[..., :1] if two_classes else _against_rest(logits)


def _against_rest(logits: Tensor) -> Tensor:
    gaps = logits - logits.detach().amax(-1, keepdim=True)
    is_top = torch.arange(logits.shape[-1], device=logits.device) == gaps.argmax(-1, keepdim=True)
    # The total less the top class would cancel to 0 in a confident row, so its rivals are summed apart.
    rivals = gaps.masked_fill(is_top, -math.inf)
    second = rivals.detach().amax(-1, keepdim=True)
    terms = (rivals - second).exp()
    rest = terms.sum(-1, keepdim=True)
    top = gaps.masked_fill(~is_top, 0).sum(-1, keepdim=True).exp()
    return gaps - torch.where(is_top, second + rest.log(), (top + (rest - terms) * second.exp()).log())


def as_outputs(odds: Tensor, mask: Tensor, independent: bool) -> Tensor:
    """Logits in the shape of the mask, from (..., C) log-odds. A softmax renormalises them."""
    if not independent:
        odds = log_sigmoid(torch.cat([-odds, odds], -1) if mask.shape[-1] == 2 else odds)
        odds = odds.masked_fill((~mask).to(odds.dtype).sum(-1, keepdim=True) == 1, 0)
    return odds.masked_fill(mask, -math.inf)


def columns_of(block: Block) -> Columns:
    """Scores as the map will see them, with float64 targets and weights."""
    scores = column_scores(block.scores, block.independent, block.probs)
    targets, weights = wide(block.targets()[:, -scores.shape[1] :]), wide(block.all_weights())
    weights = weights.reshape(len(block), -1).expand(scores.shape)
    if block.masked:
        settled = scores.abs() >= FARTHEST / 2
        scores, weights = scores.masked_fill(settled, 0), weights.masked_fill(settled.to(weights.device), 0)
    return Columns(scores, targets, weights)


def bytes_to_keep(source: Source) -> int:
    """About what `each_column` holds, with the arrays that sorting one column takes."""
    rows = source.n_scores // source.layout.n_classes
    return rows * (20 * n_columns(source.layout) + 48)


def each_column(source: Source) -> Iterator[Columns]:
    """All of this rank's rows, a column at a time: each is (n,), on the host, with only the rows that count."""
    source.passes += 1
    parts = []
    for block in source.progress.over(source.blocks(), "sorting"):
        for tile in block.small_tiles():
            scores, targets, weights = columns_of(tile)
            parts.append((scores.cpu(), targets.cpu().to(scores.dtype), weights.cpu()))
    for k in range(n_columns(source.layout)):
        column = Columns(*(torch.cat([values[:, k] for values in field]) for field in zip(*parts, strict=True)))
        counted = column.weights > 0
        yield column if counted.all() else Columns(*(values[counted] for values in column))


def learnt_columns(layout: Layout, positives: Tensor, negatives: Tensor) -> Tensor:
    """The columns that get a map. A class never seen would be ruled out by one, so it keeps its own odds."""
    return (positives > 0) & (negatives > 0) if has_rivals(layout) else positives + negatives > 0


def in_columns(layout: Layout, affected: Tensor) -> str:
    """Where something happened, as " in 2 of 10 classes (3, 7)"; nothing for a single column."""
    if len(affected) == 1:
        return ""
    found = affected.nonzero()[:, 0].tolist()
    return f" in {len(found)} of {len(affected)} {'labels' if layout.independent else 'classes'} ({first_few(found)})"
