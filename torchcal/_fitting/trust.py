"""How far each column's own map is trusted over the temperature, which needs far fewer labels.

The log-odds that are served are trust * own + (1 - trust) * those of the temperature. Noise alone gives a map with d
degrees of freedom a deviance of about d over the temperature, so only the share of its deviance D beyond that is real:

    trust = 1 - c d / D,  and at least 0

With c = 1 that is the shrinkage factor of van Houwelingen and le Cessie (1990). The trust then rises to 1 as the
mistakes become enough for the map, so that with many labels it is the textbook's. The constants were chosen on half of
the data sets of `benchmarks/few_labels.py`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import Floats, to_float64
from torchcal._core.sums import column_sums, summed
from torchcal._data.rows import Rows
from torchcal._fitting.chance import may_be_pairs
from torchcal._fitting.columns import as_questions, learnt_columns, n_columns
from torchcal._kernels.sigmoid import summed_losses

LogOdds = Callable[[Block], Tensor]
"""Gives a tile's (n, C) log-odds."""

_CAUTION = 1.5
"""c."""
_FEW_MISTAKES = 3
"""So many halve the trust."""
_FIRST_LOOK = 2**12
"""Rows. They usually hold enough mistakes, which spares a pass over all."""


def count_mistakes(rows: Rows, enough: float) -> Floats:
    """(C,) the independent rows on the wrong side of even odds, in each column. Past `enough` it may be too few."""

    def tile_sums(tile: Block) -> Tensor:
        tile = as_questions(tile)
        # Arithmetic is several times quicker than a comparison and its conversion.
        says_yes = (tile.scores - 0.5 if tile.probs else tile.scores).sign().clamp_(min=0)
        is_wrong = (says_yes - tile.labels).abs_()
        return to_float64(column_sums(is_wrong if tile.weights is None else is_wrong * tile.weights))

    def count(part: Rows) -> Floats:
        return (part.sum(tile_sums, tiled=True, is_pass=False) / _one_row(rows)).numpy()

    if rows.n_scores > 4 * _FIRST_LOOK * rows.layout.n_classes and _rarer(rows).min() >= enough:
        seen = count(rows.sample(_FIRST_LOOK))
        if seen.min() >= enough:
            return seen
    return count(rows)


def trust_by_count(rows: Rows, mistakes: Floats, enough: float) -> Floats:
    """(C,) 0 up to half of `enough` mistakes and rows of the rarer outcome, and 1 from all of it."""
    trust: Floats = 2 * np.minimum(mistakes, _rarer(rows)) / enough - 1
    return trust.clip(0, 1)


def trust_by_gain(rows: Rows, mistakes: Floats, own: LogOdds, fallback: LogOdds, freedom: Floats | float) -> Floats:
    """(C,) from how much better than the `fallback` a map with so many degrees of `freedom` fits these rows."""
    if may_be_pairs(rows):
        return np.zeros_like(mistakes)

    def tile_sums(tile: Block) -> Tensor:
        questions = as_questions(tile)
        of_fallback, of_own = (summed_losses(replace(questions, scores=odds(tile))) for odds in (fallback, own))
        return of_fallback - of_own

    deviance = 2 * rows.sum(lambda block: summed(tile_sums, block.tiles(2))).numpy() / _one_row(rows)
    trust: Floats = np.maximum(1 - _CAUTION * freedom / np.maximum(deviance, 1e-9), 0)
    trust *= mistakes / (mistakes + _FEW_MISTAKES)  # With hardly a mistake, a map gains only by claiming certainty.
    positives, negatives = rows.counts.by_class.numpy()[:2, -len(trust) :]
    return trust * learnt_columns(rows.layout, positives, negatives)


def _one_row(rows: Rows) -> float:
    """The weight of one independent row."""
    return rows.counts.row_weight * rows.counts.dependence


def _rarer(rows: Rows) -> Floats:
    least: Floats = rows.counts.effective.numpy()[:, -n_columns(rows.layout) :].min(0)
    return least / rows.counts.dependence
