"""What a map does to rows: their NLL, and their predictions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.log_odds import FARTHEST
from torchcal._core.precision import is_free_to_read, to_float64, upcast
from torchcal._data.rows import Rows
from torchcal._kernels.backends import correctness
from torchcal._kernels.sigmoid import summed_losses


class RowResults(NamedTuple):
    """Each has the shape of a block's weights."""

    nll: Tensor
    correct: Tensor
    prediction: Tensor


class FitStatistics(NamedTuple):
    nll_before: float
    nll_after: float
    accuracy_before: float
    accuracy_after: float
    """The accuracies are NaN for yes-or-no outputs, where they are not asked for."""
    changed: int


def score_rows(block: Block, logits: Tensor) -> RowResults:
    """Score logits against a block's labels."""
    logits = upcast(logits).clamp_(min=-FARTHEST)
    if block.sigmoid:
        yes, prediction = block.labels, logits > 0
        nll = logits.clamp(min=0) - yes * logits + logits.abs().neg_().exp_().log1p_()
        return RowResults(nll, torch.where(prediction, yes, 1 - yes), prediction)
    log_probs, prediction = logits.log_softmax(1), _top_classes(logits)
    true = (log_probs * block.labels).sum(1) if block.soft else log_probs.gather(1, block.labels[:, None])[:, 0]
    return RowResults(-true, correctness(block, prediction), prediction)


def _top_classes(logits: Tensor) -> Tensor:
    """On a CPU, NumPy finds them ten times as fast."""
    return torch.from_numpy(logits.detach().numpy().argmax(1)) if is_free_to_read(logits) else logits.argmax(1)


def fit_statistics(rows: Rows, calibrate: Callable[[Block], Tensor]) -> FitStatistics:
    """One pass that sets the calibrated logits of each block beside its own."""

    def tile_sums(tile: Block) -> Tensor:
        logits = rows.spec.logits(tile.scores, tile.sigmoid) if tile.probs else tile.scores
        compared = _compared_log_odds if tile.sigmoid else _compared_logits
        return compared(tile, logits, calibrate(tile))

    *sums, changed = rows.sum(tile_sums, tiled=True).tolist()
    nll_before, nll_after, accuracy_before, accuracy_after = (value / rows.counts.weight for value in sums)
    return FitStatistics(nll_before, nll_after, accuracy_before, accuracy_after, int(changed))


def _compared_logits(tile: Block, logits: Tensor, calibrated: Tensor) -> Tensor:
    """The sums behind `FitStatistics`."""
    before, after = score_rows(tile, logits), score_rows(tile, calibrated)
    terms = to_float64(torch.stack([before.nll, after.nll, before.correct, after.correct]))
    if tile.weights is not None:
        terms = terms * to_float64(tile.weights)
    return torch.cat([terms.sum(1), count_changed(tile, before.prediction != after.prediction)[None]])


def _compared_log_odds(tile: Block, odds: Tensor, calibrated: Tensor) -> Tensor:
    """The same from a kernel, and with no accuracies."""
    before, after = (summed_losses(tile.with_logits(scores)).sum() for scores in (odds, calibrated))
    unknown = torch.full_like(before, math.nan)
    return torch.stack([before, after, unknown, unknown, count_changed(tile, (odds > 0) != (calibrated > 0))])


def count_changed(tile: Block, is_changed: Tensor) -> Tensor:
    """Among the predictions that have some weight."""
    if tile.weights is not None:
        is_changed = is_changed & (tile.weights > 0)
    return to_float64(is_changed.count_nonzero())
