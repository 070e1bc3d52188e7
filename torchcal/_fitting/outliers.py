"""Finds a few rows that decide a fit.

A row's gap is how far its true class lies below the top logit. The NLL grows with the gap without bound, so one
gap of 9999 outweighs thousands of ordinary rows.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import first_few
from torchcal._core.precision import HOST, to_float64, upcast
from torchcal._data.source import Source
from torchcal._fitting.temperature import fit_temperature

_FAR = 10
"""An outlying gap is so many times the median margin."""
_LEAST_SHARE, _LEAST_CHANGE = 0.1, 1.2
_A_HANDFUL, _MOST_SHARE = 5, 0.05
_MARGIN_ROWS, _MARGIN_SCORES, _LEAST_ROWS = 1024, 2**18, 10


class Outliers(NamedTuple):
    others: Source
    """The same source, with a weight of 0 for the outlying rows."""
    description: str


def gaps_of(block: Block) -> Tensor:
    """In the shape of the weights, and 0 for labels that do not count."""
    if block.sigmoid:
        logits = upcast(block.scores)
        gaps = torch.where(logits > 0, logits * (1 - block.labels), -logits * block.labels).nan_to_num_(0, math.inf)
    else:
        true = block.true_scores
        true = block.scores.gather(1, block.labels[:, None])[:, 0] if true is None else true
        gaps = block.scores.amax(1).float() - true.float()
    return gaps if block.weights is None else gaps.masked_fill_(block.weights == 0, 0)


def find_outliers(source: Source) -> Outliers | None:
    """Rows with far larger gaps than the rest, if the temperature is another without them."""
    if (source.counts.impossible_outcomes and not any(source.floor)) or source.counts.n_samples < _LEAST_ROWS:
        return None  # Stated probabilities of 0 have a warning of their own.
    n_rows = max(_LEAST_ROWS, min(_MARGIN_ROWS, _MARGIN_SCORES // source.layout.n_classes))
    margins = source.gathered(_margins, source.thinned(n_rows))
    margins = margins[(margins > 0) & (margins < math.inf)]
    if len(margins) == 0:
        return None
    limit = _FAR * float(margins.median())

    def gap_sums(block: Block) -> Tensor:
        gaps = to_float64(gaps_of(block.as_logits()))
        weighted = gaps if block.weights is None else gaps * to_float64(block.weights)
        return torch.stack([weighted.sum(), weighted.masked_fill(gaps <= limit, 0).sum()])[None]

    total, outlying = source.gathered(gap_sums).sum(0).tolist()
    if not outlying > _LEAST_SHARE * total:
        return None

    def is_far(block: Block) -> Tensor:
        return gaps_of(block.as_logits()) > limit

    others = source.changed(lambda block: replace(block, weights=block.all_weights().masked_fill(is_far(block), 0)))
    # Many such rows, or most of one class, are a bias of the model.
    n_far, left = (
        source.counts.n_samples - others.counts.n_samples,
        others.counts.by_class[:2] / source.counts.by_class[:2],
    )
    if n_far > _A_HANDFUL and (n_far > _MOST_SHARE * source.counts.n_samples or bool((left < 0.5).any())):
        return None
    with_them, without = (fit_temperature(rows, baseline=False).temperature for rows in (source, others))
    if with_them < _LEAST_CHANGE * without:
        return None
    rows = source.gathered(lambda block: block.row_numbers()[is_far(block).reshape(len(block), -1).any(1).to(HOST)])
    return Outliers(
        others,
        f"A few outlying rows decide the fit: T is {with_them:.4g}, but {without:.4g} without "
        f"{rows_named(rows, source)}. There the true class lies more than {limit:.3g} below the top logit, {_FAR} "
        "times the usual margin. Check those labels, and whether a stand-in for a mask fell on them.",
    )


def rows_named(rows: Tensor, source: Source) -> str:
    where = "" if source.ranks.group is None else ", counted within each rank"
    listed = first_few(rows[:9].tolist()) + where
    return f"row {listed}" if len(rows) == 1 else f"{len(rows):,} rows ({listed})"


def _margins(block: Block) -> Tensor:
    """How far each true class lies from the best of the others, on either side."""
    block = block.as_logits()
    logits = upcast(block.scores)
    if block.sigmoid:
        margins = logits.abs_()
    else:
        margins = torch.maximum(logits.topk(2).values.diff()[:, 0].abs(), gaps_of(block))
    return margins.masked_fill(block.all_weights() == 0, 0).flatten().float()
