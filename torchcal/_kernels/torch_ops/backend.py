"""The torch back end: vectorised operations on cache-sized tiles, for every device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._kernels.interface import N_TEMPERATURE_SUMS, RowScores, correctness
from torchcal._kernels.torch_ops.linear import linear_sums
from torchcal._kernels.torch_ops.workspace import LOG2_E, Workspace, exponents

_LN_2 = math.log(2)


def temperature_sums(block: Block, scales: Sequence[float], baseline: bool) -> Tensor:
    workspace = Workspace(block, 2 if len(scales) == 1 else 3)
    per_tile = []
    for tile in block.tiles():
        assert tile.true_scores is not None
        gaps, terms, *spare = workspace.buffers(tile)
        true_gaps = (tile.true_scores - workspace.below_top(tile, gaps)).clamp_(max=0)
        unscaled = []
        if baseline:
            log_total = exponents(tile, gaps, 1.0, terms).exp2_().sum(1).log_()
            unscaled.append(tile.weighted_sum((log_total - true_gaps)[None]))
        sums = []
        for scale in scales:
            powers = exponents(tile, gaps, scale, spare[0] if spare else gaps)
            sums.append(_sums_at_scale(tile, powers, true_gaps * (scale * LOG2_E), terms))
        per_tile.append(torch.cat(sums + unscaled))
    return torch.stack(per_tile).sum(0)


def _sums_at_scale(tile: Block, powers: Tensor, true_powers: Tensor, terms: Tensor) -> Tensor:
    rows = powers.new_empty(N_TEMPERATURE_SUMS, len(tile))
    total, first, second, third, fourth, confidence, shortfall = rows
    torch.sum(torch.exp2(powers, out=terms), 1, out=total)
    for moment in (first, second, third, fourth):
        torch.sum(terms.mul_(powers), 1, out=moment)
    rows[1:5] *= torch.reciprocal(total, out=confidence)

    # Raw moments to cumulants, in place and highest first.
    first_squared = first * first
    second -= first_squared
    fourth.addcmul_(first, third, value=-4).addcmul_(second, second, value=-3)
    fourth.addcmul_(first_squared, torch.add(first_squared, second, alpha=2), value=3)
    third.addcmul_(first, first_squared.add_(second, alpha=3), value=-1)
    first -= true_powers
    total.log2_().sub_(true_powers)
    torch.neg(true_powers, out=shortfall)

    sums = tile.weighted_sum(rows)
    return sums * sums.new_tensor([_LN_2, _LN_2, _LN_2**2, _LN_2**3, _LN_2**4, 1, _LN_2])


def vector_sums(block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
    return linear_sums(block, weight, bias, None, center)


def row_scores(block: Block, scale: float) -> RowScores:
    workspace = Workspace(block, 1)
    parts = []
    for tile in block.tiles():
        assert tile.true_scores is not None
        (gaps,) = workspace.buffers(tile)
        true_gaps = tile.true_scores - workspace.below_top(tile, gaps)
        total = exponents(tile, gaps, scale, gaps).exp2_().sum(1)
        correct = _correct(tile, true_gaps, total, terms=gaps)
        parts.append((1 / total, correct, total.log() - scale * true_gaps))
    return RowScores(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _correct(tile: Block, true_gaps: Tensor, total: Tensor, terms: Tensor) -> Tensor:
    if tile.soft or tile.scores.device.type != "cpu":
        return correctness(tile, tile.scores.argmax(1))
    # On the CPU argmax is not vectorised, so it is left to the rows that may tie for the top.
    # Such a row has two terms of exactly 1; `terms` is spent on finding them.
    on_top = true_gaps == 0
    if (on_top & (total >= 2)).any():
        tied = (on_top & (terms.floor_().sum(1) >= 2)).nonzero()[:, 0]
        on_top[tied] = tile.scores[tied].argmax(1) == tile.labels[tied]
    return on_top.float()
