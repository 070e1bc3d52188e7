"""The torch back end: vectorised operations on cache-sized tiles, for every device and dtype."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.bins import binned_sums, width_edges
from torchcal._core.block import Block
from torchcal._core.precision import constant, upcast
from torchcal._core.sums import added
from torchcal._kernels.backends import N_TEMPERATURE_SUMS, RowScores, correctness
from torchcal._kernels.torch_ops.linear import linear_sums
from torchcal._kernels.torch_ops.sigmoid import sigmoid_sums as sigmoid_sums
from torchcal._kernels.torch_ops.workspace import LOG2_E, LOWEST_EXPONENT, Workspace

_LN_2 = math.log(2)
_UNITS = (1, 1, _LN_2**2, _LN_2**3, _LN_2**4, 1, 1)
"""The cumulants are found in base 2, where the exponential costs half as much. This turns them into nats."""


class _Softmax(NamedTuple):
    """One tile at S scales."""

    tile: Block
    powers: Tensor
    """(S, n, K) y, in base 2."""
    terms: Tensor
    """(S, n, K) 2^y."""
    total: Tensor
    """(S, n)"""
    shortfall: Tensor
    """(S, n) -y of the true class, in nats."""


def softmax_sums(
    block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, slopes: Tensor | None = None
) -> Tensor:
    sums, start = None, 0
    for found in _softmaxes(block, scales):
        tile, bins = found.tile, []
        if n_bins:
            forecasts = (found.total.reciprocal().T, _correct(found)[:, None], tile.all_weights()[:, None])
            bins.append(binned_sums(*forecasts, width_edges(n_bins, tile.scores.device)).transpose(0, 1).flatten(1))
        per_row = _per_row(found, n_derived)
        if slopes is not None:
            own = slopes[..., start : (start := start + len(tile))]
            own[:, 0], own[:, 1] = per_row[1, :n_derived], per_row[2, :n_derived] * _UNITS[2]
        moments = tile.weighted_sum(per_row).T
        sums = added(sums, torch.cat([moments * constant(_UNITS, moments.dtype, moments.device), *bins], 1))
    assert sums is not None
    return sums


def vector_sums(block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
    return linear_sums(block, weight, bias, None, center)


def row_scores(block: Block, scale: float) -> RowScores:
    parts = [
        (1 / found.total[0], _correct(found), found.total[0].log() + found.shortfall[0])
        for found in _softmaxes(block, (scale,))
    ]
    return RowScores(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _softmaxes(block: Block, scales: tuple[float, ...]) -> Iterator[_Softmax]:
    count = len(scales)
    workspace = Workspace(block, 2, block.tile_rows(count) * count)
    factors = constant(tuple(scale * LOG2_E for scale in scales), workspace.dtype, block.scores.device)[:, None]
    for tile in block.tiles(count):
        powers, terms = (buffer.unflatten(0, (count, -1)) for buffer in workspace.buffers(count * len(tile)))
        top, true = workspace.below_top(tile, terms[0]), tile.true_scores
        if true is None:
            true = upcast(tile.scores.gather(1, tile.labels[:, None])[:, 0])
        torch.mul(terms[0], factors[..., None], out=powers).clamp_(min=LOWEST_EXPONENT)
        torch.exp2(powers, out=terms)
        yield _Softmax(tile, powers, terms, terms.sum(2), (top - true).clamp_(min=0) * (factors * _LN_2))


def _per_row(found: _Softmax, n_derived: int) -> Tensor:
    """(N_TEMPERATURE_SUMS, S, n), before `_UNITS`. The terms are spent."""
    rows = found.total.new_zeros(N_TEMPERATURE_SUMS, *found.total.shape)
    torch.add(found.total.log(), found.shortfall, out=rows[0])
    if n_derived == 0:
        return rows
    powers, terms, total, true_powers = (part[:n_derived] for part in found[1:])
    first, second, third, fourth, confidence, shortfall = rows[1:, :n_derived]
    for moment in (first, second, third, fourth):
        torch.sum(terms.mul_(powers), 2, out=moment)
    rows[1:5, :n_derived].mul_(torch.reciprocal(total, out=confidence))

    # Raw moments to cumulants, in place and highest first.
    first_squared = first * first
    second -= first_squared
    fourth.addcmul_(first, third, value=-4).addcmul_(second, second, value=-3)
    fourth.addcmul_(first_squared, torch.add(first_squared, second, alpha=2), value=3)
    third.addcmul_(first, first_squared.add_(second, alpha=3), value=-1)
    first.mul_(_LN_2).add_(shortfall.copy_(true_powers))
    return rows


def _correct(found: _Softmax) -> Tensor:
    tile = found.tile
    if tile.soft or not tile.scores.is_cpu:
        return correctness(tile, tile.scores.argmax(1))
    # On the CPU argmax is not vectorised, so it is left to the rows that may tie for the top.
    on_top = found.shortfall[-1] == 0
    unsure = (on_top & (found.total[-1] >= 2)).nonzero()[:, 0]
    on_top[unsure] = tile.scores[unsure].argmax(1) == tile.labels[unsure]
    return on_top.float()
