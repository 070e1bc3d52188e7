"""Tries a summing kernel on a few made-up rows before its first use, since cards and versions of Triton differ.

Each function takes a back end and the arguments of the operation of its name. It runs that operation on rows of the
same form, so that no other variant is compiled, and gives the results on which all back ends must agree.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchcal._core.block import Block, true_scores_of
from torchcal._kernels.backends import N_ROW_RULES, N_SQUARES, N_TEMPERATURE_SUMS

_N_ROWS = 8


def softmax_sums(
    backend: Any, block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, _: Tensor | None
) -> list[Tensor]:
    rows, scales, n_bins = _rows_like(block), _tame(scales), min(n_bins, 3)
    slopes = rows.scores.new_zeros((n_derived, 2, _N_ROWS), dtype=torch.float32)
    squares = rows.scores.new_zeros((n_derived, N_SQUARES), dtype=torch.float64)
    cards = backend.softmax_sums(rows, scales, n_derived, n_bins, slopes if n_derived else None)
    backend.softmax_sums(rows, scales, n_derived, n_bins, squares if n_derived else None)
    rows.scores[1, 0] = math.nan
    shows_nan = backend.softmax_sums(rows, scales, n_derived, n_bins, None)[:, 0].isnan()
    return [*_defined(cards, n_derived), rows.weighted_sum(slopes), squares, shows_nan]


def raw_sums(
    backend: Any, block: Block, _: int | None, scales: tuple[float, ...], n_derived: int, n_bins: int, __: Tensor | None
) -> list[Tensor]:
    rows, request = replace(_rows_like(block), weights=None), (_tame(scales), n_derived, min(n_bins, 3))
    rows.labels[2] = -100
    cards, totals = backend.raw_sums(rows, -100, *request, None)
    rows.labels[3:5] = -7
    findings = rows.labels.new_zeros(1, N_ROW_RULES, 2)
    shows_nan = backend.raw_sums(rows, -100, *request, findings).totals[0].isnan()
    totals = totals[:2] if n_derived or n_bins else totals
    return [*_defined(cards, n_derived), totals, shows_nan, findings.view(torch.int32)]


def row_scores(backend: Any, block: Block, _: float) -> list[Tensor]:
    rows = _rows_like(block)
    return [rows.weighted_sum(torch.stack(backend.row_scores(rows, 0.7)))]


def sigmoid_sums(backend: Any, block: Block, parameters: Tensor, beta: bool, _: Tensor | None) -> list[Tensor]:
    scores = _waves(_N_ROWS, block.scores).to(block.scores.dtype)[:, None]
    rows = Block(scores, (scores.cos() > 0).float(), scores.double().abs(), sigmoid=True, probs=False, masked=False)
    tame = parameters.new_tensor([[0.9, 0.2, 0.7, 0.4, -0.3, 0.5, 0.02, 0.05]])
    slopes = scores.new_zeros((1, 2, _N_ROWS), dtype=torch.float32)
    return [backend.sigmoid_sums(rows, tame, beta, None if beta else slopes), slopes]


def check_rows(backend: Any, scores: Tensor, labels: Tensor, _: int | None, __: object, reads: bool) -> list[Tensor]:
    rows = _rows_like(Block(scores, labels, None, sigmoid=False, probs=False, masked=True))
    rows.labels[1], rows.labels[2], rows.labels[3] = -100, -7, scores.shape[1] - 1
    rows.scores[5, 0] = math.inf
    checked = backend.check_rows(rows.scores, rows.labels, -100, (4, _N_ROWS), reads)
    return [checked.labels, checked.weights, checked.findings.view(torch.int32)]


def class_weights(backend: Any, block: Block) -> list[Tensor]:
    scores = block.labels.new_empty((0, block.width), dtype=torch.float32)
    return [backend.class_weights(_rows_like(replace(block, scores=scores)))]


def sum_by_bin(backend: Any, _: Tensor, terms: Tensor, __: int) -> list[Tensor]:
    values = _waves(2 * 300 * 2, terms).double().view(2, 300, 2)
    return [backend.sum_by_bin((5 * values[0].abs()).long(), values, 21)]


def vector_sums(backend: Any, block: Block, _: Tensor, __: Tensor, center: bool) -> list[Tensor]:
    waves = _waves(block.width, block.scores).double() / 16
    return [backend.vector_sums(_rows_like(block), 1 + waves, waves, center)]


def matrix_sums(backend: Any, block: Block, _: Tensor, __: Tensor, ___: Tensor, center: bool) -> list[Tensor]:
    waves = _waves(block.width, block.scores).double() / 16
    return [backend.matrix_sums(_rows_like(block), 1 + waves, waves, waves.diag().roll(1, 0), center)]


def curvature_sums(backend: Any, block: Block, _: float, center: bool) -> list[Tensor]:
    return [backend.curvature_sums(_rows_like(block), 0.7, center)]


def residual_sums(backend: Any, block: Block, _: float) -> list[Tensor]:
    return [backend.residual_sums(_rows_like(block), 0.7)]


def classwise_sums(backend: Any, block: Block, _: int) -> list[Tensor]:
    return [backend.classwise_sums(_rows_like(block), 3)]


def _waves(count: int, beside: Tensor) -> Tensor:
    return 4 * torch.arange(count, device=beside.device).float().sin()


def _rows_like(block: Block) -> Block:
    """With masks and weights, and the block's dtype, width, order of axes and form of labels."""
    scores = _waves(_N_ROWS * block.width, block.scores).to(block.scores.dtype).view(_N_ROWS, -1)
    scores[::3, -1] = -math.inf
    numbers = torch.arange(_N_ROWS, device=scores.device)
    labels = torch.where(numbers % 2 == 0, scores.argmax(1), 0)
    if block.scores.stride(1) != 1:
        scores = scores.T.contiguous().T
    rows = Block(scores, labels, ((numbers + 1) % 3).double(), sigmoid=False, probs=False, masked=True, padded=True)
    if block.probs:  # They need not sum to 1, and the masks become the least of them.
        return replace(rows, scores=scores.clamp(min=-5).sigmoid(), probs=True, masked=False, padded=False)
    if block.soft:
        return replace(rows, labels=rows.targets(), true_scores=true_scores_of(scores, rows.targets()))
    return rows


def _tame(scales: tuple[float, ...]) -> tuple[float, ...]:
    """As many, since an extreme one would hide any fault. A last scale of 1 may have a variant of its own."""
    tame = tuple(0.5 + index / 64 for index in range(len(scales)))
    return (*tame[:-1], 1.0) if scales[-1] == 1 else tame


def _defined(cards: Tensor, n_derived: int) -> list[Tensor]:
    return [cards[:, 0], cards[:n_derived, :N_TEMPERATURE_SUMS], cards[:, N_TEMPERATURE_SUMS:]]
