"""The torch back end: vectorised operations on cache-sized tiles, for every device and dtype."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.bins import bin_indices, bin_terms, width_edges
from torchcal._core.block import Block
from torchcal._core.precision import constant, to_float64, upcast
from torchcal._core.sums import added, summed
from torchcal._kernels.backends import N_TEMPERATURE_SUMS, MapForm, RawSums, RowScores, correctness
from torchcal._kernels.torch_ops.bins import class_weights as class_weights
from torchcal._kernels.torch_ops.bins import sum_by_bin as sum_by_bin
from torchcal._kernels.torch_ops.checks import check_rows as check_rows
from torchcal._kernels.torch_ops.classes import classwise_sums as classwise_sums
from torchcal._kernels.torch_ops.classes import knot_masses as knot_masses
from torchcal._kernels.torch_ops.classes import residual_sums as residual_sums
from torchcal._kernels.torch_ops.classes import true_probabilities as true_probabilities
from torchcal._kernels.torch_ops.linear import curvature_sums as curvature_sums
from torchcal._kernels.torch_ops.linear import matrix_sums as matrix_sums
from torchcal._kernels.torch_ops.linear import vector_sums as vector_sums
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
    sums, squares, start = None, None, 0
    for found in _softmaxes(block.as_logits(), scales):
        tile = found.tile
        bins = [_bin_sums(found, n_bins)] if n_bins else []
        per_row = _per_row(found, n_derived)
        if slopes is not None and slopes.ndim == 2:
            squares = added(squares, _squares(tile, per_row[1, :n_derived], per_row[2, :n_derived] * _UNITS[2]))
        elif slopes is not None:
            own = slopes[..., start : start + len(tile)]
            own[:, 0] = per_row[1, :n_derived]
            own[:, 1] = per_row[2, :n_derived] * _UNITS[2]
        start += len(tile)
        moments = tile.weighted_sum(per_row).T
        sums = added(sums, torch.cat([moments * constant(_UNITS, moments.dtype, moments.device), *bins], 1))
    if slopes is not None and squares is not None:
        slopes.copy_(squares)
    assert sums is not None
    return sums


def takes_squares(block: Block) -> bool:
    return not block.sigmoid


def raw_sums(
    block: Block,
    ignore_index: int | None,
    scales: tuple[float, ...],
    n_derived: int,
    n_bins: int,
    findings: Tensor | None,
) -> RawSums:
    checked = check_rows(block.scores, block.labels, ignore_index, (len(block),), True)
    if findings is not None:
        findings.copy_(checked.findings)
    block = replace(block, labels=checked.labels, weights=checked.weights, padded=True)
    weight = block.total_weight().masked_fill(checked.findings.any(), math.nan)
    true = block.scores.gather(1, block.labels[:, None])[:, 0]
    n_unlike = block.weighted_sum((block.scores.amax(1) > 2) | (true < -1))
    brier = summed(
        lambda tile: tile.weighted_sum(tile.subtract_targets(tile.probabilities()).square_().sum(1)), block.tiles()
    )
    return RawSums(softmax_sums(block, scales, n_derived, n_bins), torch.stack([weight, n_unlike, brier]))


def reads_probabilities(block: Block) -> bool:
    return False


def probability_doubts(probs: Tensor, slack: float) -> None:
    return None


def spline_sums(block: Block, parameters: Tensor) -> None:
    return None


def spline_mapped(logits: Tensor, parameters: Tensor) -> None:
    return None


def forecast_sums(probability: Tensor, outcome: Tensor, weight: Tensor, edges: Tensor) -> None:
    return None


def against_rest(logits: Tensor, scale: Tensor | None) -> None:
    return None


def interpolated_odds(scores: Tensor, tables: Tensor, certain: float) -> None:
    return None


def ready_map(form: MapForm) -> None:
    return None


def divided(logits: Tensor, divisor: Tensor, keeps_winner: bool) -> None:
    return None


def vector_mapped(logits: Tensor, weight: Tensor, bias: Tensor, center: bool, depth: float) -> None:
    return None


def matrix_mapped(logits: Tensor, weight: Tensor, bias: Tensor, center: bool, depth: float) -> None:
    return None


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


def _bin_sums(found: _Softmax, n_bins: int) -> Tensor:
    """(S, N_BIN_SUMS x n_bins)."""
    confidence = found.total.reciprocal().T
    indices = bin_indices(confidence, width_edges(n_bins, confidence.device))
    terms = bin_terms(confidence, _correct(found)[:, None], found.tile.all_weights()[:, None])
    return sum_by_bin(indices, terms, n_bins).transpose(0, 1).flatten(1)


def _squares(tile: Block, slopes: Tensor, curvatures: Tensor) -> Tensor:
    """(S, N_SQUARES), from (S, n) values."""
    products = to_float64(torch.stack([slopes, curvatures], 1)) * to_float64(slopes)[:, None]
    repeats = tile.weighted_sum(products)
    squares = repeats if tile.weights is None else tile.weighted_sum(products * to_float64(tile.weights))
    return torch.cat([squares, repeats], 1)


def _correct(found: _Softmax) -> Tensor:
    tile = found.tile
    if tile.soft or not tile.scores.is_cpu:
        return correctness(tile, tile.scores.argmax(1))
    # On the CPU argmax is not vectorised, so it is left to the rows that may tie for the top.
    on_top = found.shortfall[-1] == 0
    unsure = (on_top & (found.total[-1] >= 2)).nonzero()[:, 0]
    on_top[unsure] = tile.scores[unsure].argmax(1) == tile.labels[unsure]
    return on_top.float()
