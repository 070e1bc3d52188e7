"""The Triton back end: chooses tile shapes, launches the kernels and adds their partial sums."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import work_dtype
from torchcal._kernels.interface import N_TEMPERATURE_SUMS, RowScores, correctness
from torchcal._kernels.triton import kernels

_WARPS = 4
_TILES_PER_STRIP = 32


class _Tiling(NamedTuple):
    rows: int
    columns: int


def temperature_sums(block: Block, scales: Sequence[float], baseline: bool) -> Tensor:
    every_scale = _scalars(block, [*scales, 1.0] if baseline else scales)
    tiling = _tiling(block, elements=2048, widest=2048)
    n_tiles, n_scales = triton.cdiv(len(block), tiling.rows), len(every_scale)
    partials = block.scores.new_empty((n_tiles, n_scales * N_TEMPERATURE_SUMS), dtype=torch.float64)
    arguments = (block.true_scores, _weights(block), every_scale, n_scales, partials)
    weighted = block.weights is not None
    _launch(kernels.temperature_kernel, (n_tiles * n_scales,), block, tiling, arguments, WEIGHTED=weighted)
    return partials.sum(0)[: len(scales) * N_TEMPERATURE_SUMS + baseline]


def vector_sums(block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
    dtype = work_dtype(block.scores.dtype)
    parameters = torch.cat([weight, bias]).to(block.scores.device, dtype)
    row_state = block.scores.new_empty((len(block), 4), dtype=dtype)
    shared = (block.labels, parameters, row_state)

    tiling = _tiling(block, elements=1024, widest=1024)
    grid: tuple[int, ...] = (triton.cdiv(len(block), tiling.rows),)
    _launch(kernels.vector_rows_kernel, grid, block, tiling, shared, SOFT=block.soft, CENTER=center)

    tiling = _tiling(block, elements=1024, widest=256)
    tiles = _TILES_PER_STRIP if len(block) > 2 * tiling.rows else 1
    grid = (triton.cdiv(len(block), tiling.rows * tiles), triton.cdiv(block.width, tiling.columns))
    partials = block.scores.new_empty((grid[0], 2 * block.width), dtype=torch.float64)
    constants = {"SOFT": block.soft, "WEIGHTED": block.weights is not None, "TILES": tiles}
    arguments = (*shared, _weights(block), partials)
    _launch(kernels.vector_columns_kernel, grid, block, tiling, arguments, **constants)
    return torch.cat([block.weighted_sum(row_state[:, 3])[None], partials.sum(0)])


def row_scores(block: Block, scale: float) -> RowScores:
    confidence, nll = block.scores.new_empty((2, len(block)), dtype=work_dtype(block.scores.dtype))
    predictions = block.scores.new_empty(len(block), dtype=torch.int64)
    tiling = _tiling(block, elements=2048, widest=2048)
    arguments = (block.true_scores, _scalars(block, [scale]), confidence, predictions, nll)
    _launch(kernels.row_scores_kernel, (triton.cdiv(len(block), tiling.rows),), block, tiling, arguments)
    return RowScores(confidence, correctness(block, predictions), nll)


def _scalars(block: Block, values: Sequence[float]) -> Tensor:
    # As a kernel argument, a Python float would be rounded to float32.
    return torch.tensor(values, dtype=work_dtype(block.scores.dtype), device=block.scores.device)


def _weights(block: Block) -> Tensor:
    """An unweighted kernel still needs some pointer, which it never reads."""
    return block.scores if block.weights is None else block.weights


def _tiling(block: Block, elements: int, widest: int) -> _Tiling:
    """Many rows to a program where classes are few, and a loop over columns where they are many."""
    if block.scores.dtype == torch.float64:
        elements //= 2
    if block.scores.stride(0) == 1:
        widest = 16  # Class-major: neighbours in memory are rows.
    columns = min(triton.next_power_of_2(block.width), widest, elements)
    return _Tiling(min(elements // columns, 128), columns)


def _launch(
    kernel: Any, grid: tuple[int, ...], block: Block, tiling: _Tiling, arguments: Sequence[Any], **flags: int
) -> None:
    scores = block.scores
    align = math.gcd(scores.stride(0), 8)
    # Outputs are made contiguous, so only inputs are ever copied here.
    packed = [a.contiguous() if isinstance(a, Tensor) and a is not scores else a for a in arguments]
    with torch.cuda.device(scores.device) if scores.is_cuda else contextlib.nullcontext():
        kernel[grid](
            scores,
            len(block),
            scores.stride(0) // align,
            scores.stride(1),
            *packed,
            K=block.width,
            ALIGN=align,
            MASK=torch.finfo(scores.dtype).min,
            WORK=tl.float64 if scores.dtype == torch.float64 else tl.float32,
            BLOCK_N=tiling.rows,
            BLOCK_K=tiling.columns,
            num_warps=_WARPS,
            enable_fp_fusion=True,
            **flags,
        )
