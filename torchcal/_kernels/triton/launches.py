"""Chooses the shape of each Triton launch, makes it, and adds up the programs' partial sums.

Each function is the `Backend` operation of its name. `benchmarks/bandwidth.py` measures the shapes chosen here.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS
from torchcal._core.block import Block
from torchcal._core.precision import constant, full_precision_product, moved
from torchcal._kernels.backends import (
    N_RESIDUAL_SUMS,
    N_ROW_RULES,
    N_SQUARES,
    CheckedRows,
    RawSums,
    RowScores,
    sums_per_scale,
)
from torchcal._kernels.torch_ops.workspace import LOG2_E
from torchcal._kernels.triton import maps
from torchcal._kernels.triton.bin_kernel import bin_kernel
from torchcal._kernels.triton.check_kernel import check_kernel
from torchcal._kernels.triton.class_kernels import (
    CURVATURE,
    GRADIENT,
    RESIDUALS,
    STATE_SIZE,
    class_kernel,
    classwise_kernel,
    row_kernel,
)
from torchcal._kernels.triton.device import (
    THREADS,
    alignment,
    ceil_div,
    launch,
    partial_sums,
    power_of_two,
    tile_shape,
    unread,
)
from torchcal._kernels.triton.sigmoid_kernel import sigmoid_kernel
from torchcal._kernels.triton.softmax_kernel import softmax_kernel

_NO_LABEL = -(2**63)
"""Stands for an ignore_index of None."""

_ELEMENTS_AT_ONCE = 32
"""For each thread: enough loads in flight, and enough work to repay moving the moments to a new maximum."""
_ELEMENTS_PER_LANE = 256
"""Of a row: enough to repay adding up the lanes."""
_MOST_PROGRAMS = 8192
_MOST_PARTIAL_SUMS = 2**22
_CLASS_PROGRAMS = 528
"""Four for each multiprocessor of an H100. Each writes a line of partial sums, so more would add traffic."""
_WIDEST_WHOLE_ROW = 4096
"""A longer row does not fit in a program's registers, and is read twice."""
_COLUMNS_PER_THREAD = 8
_WIDE_TILE = 4096
_NARROW_TILE = 1024
"""Logits in a tile: the most that compile without spills."""
_STAGES = 3
"""Tiles whose loads are in flight at once."""
_MOST_TILES_IN_A_STRIP = 64
"""So many terms are added in float32."""
_BINS_AT_ONCE = 16
_SIGMOID_BLOCK = 8 * THREADS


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
    PROBS: bool


def variant_of(block: Block, scales: tuple[float, ...], n_derived: int, predicts: bool) -> Variant:
    scores = block.scores
    unscaled = n_derived == 1 and scales[1:] == (1.0,) and not predicts
    n_scales = 1 if unscaled else power_of_two(len(scales))
    width = power_of_two(scores.shape[1])
    flags = (n_derived > 0, unscaled, predicts, block.probs)
    if scores.stride(1) != 1 or width <= _ELEMENTS_AT_ONCE:  # Neighbouring threads take neighbouring rows.
        return Variant(THREADS, n_scales, 1, min(width, _ELEMENTS_AT_ONCE // 2), 1, *flags)
    vector = 16 // scores.element_size()
    lanes = min(max(width // _ELEMENTS_PER_LANE, 2), THREADS // n_scales)
    return Variant(THREADS, n_scales, lanes, _ELEMENTS_AT_ONCE // vector, vector, *flags)


def softmax_sums(
    block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, slopes: Tensor | None = None
) -> Tensor:
    wants_squares = slopes is not None and slopes.ndim == 2
    variant = variant_of(block, scales, n_derived, n_bins > 0)
    line = _softmax(block, variant, scales, n_bins, None if wants_squares else slopes)
    end = len(scales) * sums_per_scale(n_bins)
    if slopes is not None and wants_squares:
        slopes.copy_(line[end : end + n_derived * N_SQUARES].view(n_derived, N_SQUARES))
    return line[:end].view(len(scales), -1)


def raw_sums(
    block: Block,
    ignore_index: int | None,
    scales: tuple[float, ...],
    n_derived: int,
    n_bins: int,
    findings: Tensor | None,
) -> RawSums:
    variant = variant_of(block, scales, n_derived, n_bins > 0)
    line = _softmax(block, variant, scales, n_bins, None, ignore_index, findings)
    return RawSums(line[: len(scales) * sums_per_scale(n_bins)].view(len(scales), -1), line[-3:])


def row_scores(block: Block, scale: float) -> RowScores:
    rows = block.scores.new_empty((3, len(block)), dtype=torch.float32)
    _softmax(block, variant_of(block, (scale,), 0, True), (scale,), 0, rows)
    return RowScores(*rows)


def _softmax(
    block: Block,
    variant: Variant,
    scales: tuple[float, ...],
    n_bins: int,
    by_row: Tensor | None,
    ignore_index: int | None = None,
    findings: Tensor | None = None,
) -> Tensor:
    """The total of the kernel's lines."""
    scores, device = block.scores, block.scores.device
    group_rows = variant.THREADS // (variant.SCALES * variant.LANES)
    n_lines = group_rows if n_bins else 1
    line_size = len(scales) * (sums_per_scale(n_bins) + N_SQUARES) + 3
    most_programs = min(_MOST_PROGRAMS, max(1, _MOST_PARTIAL_SUMS // (n_lines * line_size)))
    n_groups = ceil_div(len(block), group_rows)
    n_programs = ceil_div(n_groups, ceil_div(n_groups, most_programs))  # All get as many groups, give or take one.
    partials = partial_sums(n_programs * n_lines, line_size, device)

    floats, integers = unread(torch.float32, device), unread(torch.int64, device)
    labels = integers if block.soft else block.labels
    true_scores = floats if block.true_scores is None else block.true_scores.float().contiguous()
    factors = tuple(scale * LOG2_E for scale in scales)
    all_factors = constant(factors, torch.float32, device) if variant.SCALES > 2 else floats
    n_kept = 0
    if by_row is not None:
        n_kept = len(by_row) if variant.DERIVED else 1
    launch(
        softmax_kernel,
        n_programs,
        *(scores, *scores.shape, *scores.stride(), scores.data_ptr() % 16 // scores.element_size()),
        *(labels, labels.stride(0), _label_to_skip(ignore_index), true_scores, int(block.soft), *_weights(block)),
        *(factors[0], factors[-1], all_factors, len(scales), n_bins, partials, n_lines),
        *(floats if by_row is None else by_row, n_kept),
        *(integers if findings is None else findings, int(findings is not None)),
        **variant._asdict(),
    )
    return partials.sum(0)


def check_rows(
    scores: Tensor, labels: Tensor, ignore_index: int | None, ends: tuple[int, ...], reads_scores: bool
) -> CheckedRows:
    n_rows, width = scores.shape
    checked = CheckedRows(
        labels.new_empty(n_rows),
        labels.new_empty(n_rows, dtype=torch.float64),
        labels.new_zeros(len(ends), N_ROW_RULES, 2),
    )
    all_ends = constant(ends, torch.int64, scores.device) if ends[1:] else unread(torch.int64, scores.device)
    if reads_scores:
        align = alignment(scores)
        tile = tile_shape(scores, 4096, widest=1024)
    else:  # One binary then serves every shape.
        scores, align, tile = unread(torch.float32, scores.device)[None], 1, {"BLOCK_N": 512, "BLOCK_K": 1}
    launch(
        check_kernel,
        ceil_div(n_rows, tile["BLOCK_N"]),
        *(scores, n_rows, width // align, scores.stride(0) // align, scores.stride(1)),
        *(labels, labels.stride(0), _label_to_skip(ignore_index), all_ends, len(ends), *checked),
        ALIGN=align,
        READS_SCORES=reads_scores,
        **tile,
    )
    return checked


def sum_by_bin(indices: Tensor, terms: Tensor, n_bins: int) -> Tensor:
    return _bin_sums(moved(indices, terms.device), terms, n_bins, of_weights=False)


def class_weights(block: Block) -> Tensor:
    weights, stride = _weights(block)
    terms = weights.as_strided((4, len(block), 1), (0, stride, 0))
    return _bin_sums(block.labels[:, None], terms, block.width, of_weights=True)[:, 0]


def _bin_sums(indices: Tensor, terms: Tensor, n_bins: int, of_weights: bool) -> Tensor:
    n_terms, n_rows, n_columns = terms.shape
    strip_programs = n_terms * n_columns * ceil_div(n_bins, _BINS_AT_ONCE)
    strip_rows = max(16 * THREADS, ceil_div(n_rows, max(1, _MOST_PROGRAMS // 2 // strip_programs)))
    n_strips = ceil_div(n_rows, strip_rows)
    partials = partial_sums(n_strips, n_terms * n_columns * n_bins, terms.device)
    launch(
        bin_kernel,
        n_strips * strip_programs,
        *(indices, *indices.stride(), terms, *terms.stride(), *terms.shape, n_bins, strip_rows, partials),
        OF_WEIGHTS=of_weights,
        BLOCK_N=THREADS,
        BLOCK_B=_BINS_AT_ONCE,
    )
    return partials.sum(0).view(n_terms, n_columns, n_bins)


def vector_sums(block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
    parameters = _packed(weight, bias, block.scores.device)
    return _class_sums(block, GRADIENT, 1 + 2 * block.width, center, parameters=parameters)


def matrix_sums(block: Block, weight: Tensor, bias: Tensor, mixing: Tensor, center: bool) -> Tensor:
    """Of one tile with no padding, since the products hold two float32 copies of its logits."""
    features = maps.features(block.scores, center, math.inf)
    cross = full_precision_product(features, moved(mixing, features.device).float().T)
    parameters = _packed(weight, bias, features.device)
    sums = _class_sums(block, GRADIENT, 1 + 2 * block.width, center, parameters=parameters, cross=cross)
    return torch.cat([sums, full_precision_product(cross.T, features).flatten()])


def curvature_sums(block: Block, scale: float, center: bool) -> Tensor:
    return _class_sums(block, CURVATURE, 6 * block.width, center, scale)


def residual_sums(block: Block, scale: float) -> Tensor:
    return _class_sums(block, RESIDUALS, N_RESIDUAL_SUMS * (block.width + 1), False, scale).view(N_RESIDUAL_SUMS, -1)


def _class_sums(
    block: Block,
    kind: Any,
    line_size: int,
    center: bool,
    scale: float = 1.0,
    parameters: Tensor | None = None,
    cross: Tensor | None = None,
) -> Tensor:
    scores = block.scores
    arguments, constants = _class_arguments(block, kind, center, scale, parameters, cross)
    is_whole = block.width <= _WIDEST_WHOLE_ROW
    states = unread(torch.float32, scores.device) if is_whole else _row_states(block, arguments, constants)

    columns = power_of_two(block.width) if is_whole else 1024
    if columns >= 512:  # Each thread holds a few whole columns of the tile, and so one total for each.
        tile_rows = min(_WIDE_TILE // columns, 4)
        total_rows = 1
        n_warps = columns // (32 * _COLUMNS_PER_THREAD)
    else:
        tile_rows = total_rows = _NARROW_TILE // columns
        n_warps = 4
    n_parts = ceil_div(block.width, columns)
    n_tiles = ceil_div(len(block), tile_rows)
    strip_tiles = min(ceil_div(n_tiles * n_parts, _CLASS_PROGRAMS), _MOST_TILES_IN_A_STRIP, n_tiles)
    n_strips = ceil_div(n_tiles, strip_tiles)
    partials = partial_sums(n_strips, line_size, scores.device)
    launch(
        class_kernel,
        n_strips * n_parts,
        *(*arguments, states, partials, strip_tiles),
        **constants,
        BLOCK_N=tile_rows,
        BLOCK_K=columns,
        WHOLE=is_whole,
        TOTAL_ROWS=total_rows,
        STAGES=_STAGES if cross is None and not block.soft else 1,
        num_warps=n_warps,
    )
    return partials.sum(0)


def _class_arguments(
    block: Block, kind: Any, center: bool, scale: float, parameters: Tensor | None, cross: Tensor | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What `row_kernel` and `class_kernel` both take."""
    scores, align = block.scores, alignment(block.scores)
    floats = unread(torch.float32, scores.device)
    labels = block.labels.contiguous() if block.soft else block.labels
    arguments = (
        *(scores, len(block), block.width // align, scores.stride(0) // align, scores.stride(1)),
        *(labels, labels.stride(0), *_weights(block)),
        *(floats if parameters is None else parameters, scale, int(center), floats if cross is None else cross),
    )
    return arguments, {"KIND": kind.value, "ALIGN": align, "SOFT": block.soft, "CROSS": cross is not None}


def _row_states(block: Block, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Tensor:
    states = block.scores.new_empty((len(block), STATE_SIZE.value), dtype=torch.float32)
    tile = tile_shape(block.scores, 4096, widest=4096)
    launch(row_kernel, ceil_div(len(block), tile["BLOCK_N"]), *arguments, states, **constants, **tile, num_warps=8)
    return states


def classwise_sums(block: Block, n_bins: int) -> Tensor:
    scores = block.scores
    states = _row_states(block, *_class_arguments(block, RESIDUALS, False, 1.0, None, None))
    columns = min(power_of_two(block.width), THREADS)
    n_slots, n_parts = THREADS // columns, ceil_div(block.width, columns)
    line_size = block.width * N_BIN_SUMS * n_bins
    most_strips = max(1, 2 * _MOST_PARTIAL_SUMS // (n_slots * line_size))
    strip_rows = max(64 * n_slots, ceil_div(len(block), most_strips))
    n_strips = ceil_div(len(block), strip_rows)
    partials = partial_sums(n_strips * n_slots, line_size, scores.device)
    launch(
        classwise_kernel,
        n_strips * n_parts,
        *(scores, *scores.shape, *scores.stride(), block.labels, block.labels.stride(0), *_weights(block)),
        *(states, n_bins, strip_rows, partials),
        THREADS=THREADS,
        BLOCK_K=columns,
        AT_ONCE=8,
    )
    return partials.sum(0).view(block.width, N_BIN_SUMS, n_bins).transpose(0, 1).contiguous()


def sigmoid_sums(block: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
    scores, device = block.scores, block.scores.device
    n_strips = ceil_div(len(block), _SIGMOID_BLOCK)
    weights = unread(torch.float64, device) if block.weights is None else block.weights.T.double().contiguous()
    partials = partial_sums(n_strips, len(parameters) * 11, device)
    launch(
        sigmoid_kernel,
        n_strips * len(parameters),
        *(scores, block.labels.T.float().contiguous(), weights, int(block.weights is not None)),
        *(*scores.shape, len(parameters), parameters.float().contiguous(), partials),
        *(unread(torch.float32, device) if slopes is None else slopes, int(slopes is not None)),
        BLOCK=_SIGMOID_BLOCK,
        BETA=beta,
    )
    return partials.sum(0).view(len(parameters), 11)


def _weights(block: Block) -> tuple[Tensor, int]:
    """A pointer and its stride. Unweighted rows all read one 1."""
    if block.weights is None:
        return constant((1,), torch.float64, block.scores.device), 0
    weights = block.weights.double()
    return weights, weights.stride(0)


def _packed(weight: Tensor, bias: Tensor, device: torch.device) -> Tensor:
    return moved(torch.cat([weight, bias]).float(), device)


def _label_to_skip(ignore_index: int | None) -> int:
    return _NO_LABEL if ignore_index is None else ignore_index
