"""Many yes-or-no rows as a few: for each narrow bin of scores, its positives at their mean score, and its negatives.

A spline's loss is smooth in the log-odds s, and linear far from 0. With bins of width d, it moves by about d^2 / 24
times its curvature, which is under 1e-6 a row. So one pass over the rows serves a whole fit.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import HOST, moved
from torchcal._core.ranks import Ranks
from torchcal._data.rows import Rows
from torchcal._fitting.columns import columns_of, is_one_vs_rest, n_columns
from torchcal._kernels.bins import sum_by_bin

_BINS_PER_UNIT, _REACH = 256, 10
"""Of log(1 + |s|), on each side of 0."""
_N_BINS = 2 * _REACH * _BINS_PER_UNIT
_MANY_ROWS, _MOST_COLUMNS = 2**14, 16


def binned_if_many(rows: Rows, scale: float, offset: Tensor) -> Rows:
    """The log-odds are the scores times `scale`, plus `offset`. Every rank gets the bins of all."""
    layout = rows.layout
    if is_one_vs_rest(layout) or n_columns(layout) > _MOST_COLUMNS or rows.n_scores < _MANY_ROWS * layout.n_classes:
        return rows

    def tile_sums(tile: Block) -> Tensor:
        scores, targets, weights = columns_of(tile)
        odds = torch.add(moved(offset.to(scores.dtype), scores.device), scores, alpha=scale)
        places = odds.abs().log1p_().copysign_(odds).add_(_REACH).mul_(_BINS_PER_UNIT).clamp_(0, _N_BINS - 1).long()
        by_outcome = torch.stack([targets, 1 - targets]).mul_(weights)
        return sum_by_bin(places, torch.cat([by_outcome, by_outcome * scores.to(targets.device)]), _N_BINS)

    weights, totals = rows.sum(tile_sums, tiled=True).mT.reshape(2, 2 * _N_BINS, -1)
    labels = (torch.arange(2 * _N_BINS, device=HOST) < _N_BINS).double()[:, None].expand_as(weights)
    block = Block((totals / weights).nan_to_num(0), labels, weights, sigmoid=True, probs=False, masked=False)
    block = block.without_ignored_rows()

    share = rows.share * len(block) * layout.n_classes / rows.n_scores
    few = replace(rows, held=[block], mode="resident", reread=None, changes=(), is_linear=False)
    few.ranks, few.device, few.share, few.held_share = Ranks(), HOST, share, share
    few.counts = replace(rows.counts, n_samples=block.scores.numel(), n_ignored=0)
    return few
