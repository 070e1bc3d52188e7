"""Chooses the shape of each Triton launch, makes it, and adds up the programs' partial sums."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS
from torchcal._core.block import Block
from torchcal._core.precision import constant, moved
from torchcal._kernels.backends import N_TEMPERATURE_SUMS, RowScores
from torchcal._kernels.torch_ops.workspace import LOG2_E
from torchcal._kernels.triton.sigmoid_kernel import sigmoid_kernel
from torchcal._kernels.triton.softmax_kernel import softmax_kernel
from torchcal._kernels.triton.vector_kernels import vector_columns_kernel, vector_rows_kernel

_THREADS = 128
_OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}
_ELEMENTS_AT_ONCE = 32
"""For each thread: enough loads in flight, and enough work to repay moving the moments to a new maximum."""
_ELEMENTS_PER_LANE = 256
"""Of a row: enough to repay adding up the lanes."""
_MOST_PROGRAMS = 8192
_MOST_BIN_SUMS = 2**23
_TILES_PER_STRIP = 32
_SIGMOID_BLOCK = 8 * _THREADS


class Variant(NamedTuple):
    """The softmax kernel's compile-time constants. With the dtype, they decide which binary runs."""

    THREADS: int
    SCALES: int
    LANES: int
    VECTORS: int
    VECTOR: int
    DERIVED: bool
    UNSCALED: bool
    PREDICTS: bool


def variant_of(scores: Tensor, scales: tuple[float, ...], n_derived: int, predicts: bool) -> Variant:
    unscaled = n_derived == 1 and scales[1:] == (1.0,) and not predicts
    n_scales, width = 1 if unscaled else triton.next_power_of_2(len(scales)), triton.next_power_of_2(scores.shape[1])
    flags = (n_derived > 0, unscaled, predicts)
    if scores.stride(1) != 1 or width <= _ELEMENTS_AT_ONCE:  # Neighbouring threads take neighbouring rows.
        return Variant(_THREADS, n_scales, 1, min(width, _ELEMENTS_AT_ONCE // 2), 1, *flags)
    vector, lanes = 16 // scores.element_size(), min(max(width // _ELEMENTS_PER_LANE, 2), _THREADS // n_scales)
    return Variant(_THREADS, n_scales, lanes, _ELEMENTS_AT_ONCE // vector, vector, *flags)


def softmax_sums(
    block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, slopes: Tensor | None = None
) -> Tensor:
    variant = variant_of(block.scores, scales, n_derived, n_bins > 0)
    sums, bins = _softmax(block, variant, scales[: variant.SCALES], n_bins, None if slopes is None else slopes.zero_())
    if variant.UNSCALED:
        return torch.stack([sums[0, :N_TEMPERATURE_SUMS], sums[0, -1].expand(N_TEMPERATURE_SUMS)])
    return torch.cat([sums[:, :N_TEMPERATURE_SUMS], bins], 1)[: len(scales)]


def row_scores(block: Block, scale: float) -> RowScores:
    rows = block.scores.new_zeros((len(block), 3), dtype=torch.float32)
    _softmax(block, variant_of(block.scores, (scale,), 0, True), (scale,), 0, rows)
    return RowScores(*rows.T)


def _softmax(
    block: Block, variant: Variant, scales: tuple[float, ...], n_bins: int, rows: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`rows` takes the slopes if the variant is DERIVED, and otherwise the `RowScores`."""
    n_slopes = len(rows) if rows is not None and variant.DERIVED else 0
    scores, slots = block.scores, variant.THREADS // variant.LANES
    most = min(_MOST_PROGRAMS, _MOST_BIN_SUMS // max(1, slots * N_BIN_SUMS * n_bins))
    groups = triton.cdiv(len(block), slots // variant.SCALES)
    programs = triton.cdiv(groups, triton.cdiv(groups, most))  # All get as many groups, give or take one.
    sums = scores.new_zeros((programs, variant.SCALES, 8), dtype=torch.float64)
    bins = sums.new_zeros(programs * slots // variant.SCALES, variant.SCALES, N_BIN_SUMS * n_bins)
    with _on(scores):
        softmax_kernel[programs,](
            *(scores, *scores.shape, *scores.stride(), scores.data_ptr() % 16 // scores.element_size()),
            _or_unread(None if block.soft else block.labels, torch.int64, scores),
            *(_or_unread(block.true_scores, torch.float32, scores), int(block.soft)),
            *(_or_unread(block.weights, torch.float64, scores), int(block.weights is not None)),
            *(constant(tuple(scale * LOG2_E for scale in scales), torch.float32, scores.device), len(scales), n_bins),
            *(sums, bins if n_bins else sums, _or_unread(rows, torch.float32, scores), n_slopes),
            **variant._asdict(),
            **_OPTIONS,
        )
    return sums.sum(0), bins.sum(0)


def vector_sums(block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
    scores, n_rows, width = block.scores, len(block), block.width
    parameters = moved(torch.cat([weight, bias]).float(), scores.device)
    row_state = scores.new_zeros((n_rows, 4), dtype=torch.float32)
    align = math.gcd(scores.stride(0), 8)
    arguments = (
        *(scores, n_rows, scores.stride(0) // align, scores.stride(1), block.labels.contiguous()),
        *(_or_unread(block.weights, torch.float64, scores), int(block.weights is not None), parameters, row_state),
    )
    shared = {
        "K": width,
        "ALIGN": align,
        "MASK": torch.finfo(scores.dtype).min,
        "SOFT": block.soft,
        **_OPTIONS,
    }
    by_rows, by_columns = _tile(scores, widest=1024), _tile(scores, widest=256)
    n_tiles = min(_TILES_PER_STRIP, triton.cdiv(n_rows, by_columns["BLOCK_N"]))
    n_strips = triton.cdiv(n_rows, by_columns["BLOCK_N"] * n_tiles)
    grid = (n_strips * triton.cdiv(width, by_columns["BLOCK_K"]),)  # CUDA's second axis ends at 65,535.
    partials = scores.new_empty((n_strips, 2 * width), dtype=torch.float64)
    with _on(scores):
        vector_rows_kernel[triton.cdiv(n_rows, by_rows["BLOCK_N"]),](*arguments, **shared, **by_rows, CENTER=center)
        vector_columns_kernel[grid](*arguments, partials, n_tiles, **shared, **by_columns)
    return torch.cat([block.weighted_sum(row_state[:, 3])[None], partials.sum(0)])


def sigmoid_sums(block: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
    scores, n_strips = block.scores, triton.cdiv(len(block), _SIGMOID_BLOCK)
    weights = None if block.weights is None else block.weights.T
    sums = scores.new_empty((n_strips, len(parameters), 11), dtype=torch.float64)
    with _on(scores):
        sigmoid_kernel[n_strips * len(parameters),](
            *(scores, block.labels.T.float().contiguous(), _or_unread(weights, torch.float64, scores)),
            *(int(weights is not None), *scores.shape, len(parameters), parameters.float().contiguous(), sums),
            *(_or_unread(slopes, torch.float32, scores), int(slopes is not None)),
            BLOCK=_SIGMOID_BLOCK,
            BETA=beta,
            **_OPTIONS,
        )
    return sums.sum(0)


def _tile(scores: Tensor, widest: int) -> dict[str, int]:
    """Many rows to a program where classes are few, or where rows are neighbours in memory."""
    columns = min(triton.next_power_of_2(scores.shape[1]), 8 if scores.stride(0) == 1 else widest)
    return {"BLOCK_N": min(8 * _THREADS // columns, _THREADS), "BLOCK_K": columns}


def _or_unread(values: Tensor | None, dtype: torch.dtype, scores: Tensor) -> Tensor:
    """A kernel needs a pointer of the right type even where it reads nothing."""
    return constant((0,), dtype, scores.device) if values is None else values.to(dtype).contiguous()


def _on(scores: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(scores.device) if scores.is_cuda else contextlib.nullcontext()
