"""One call into the C: hands it the addresses of a block's tensors, as job.h lays them out."""

import math
from enum import IntEnum

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import HOST, is_free_to_read, work_dtype
from torchcal._kernels.native import _compiled
from torchcal._kernels.native.processor import fastest_set

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}


class Kernel(IntEnum):
    SOFTMAX_SUMS = 0
    VECTOR_SUMS = 1
    DIVIDE = 2
    VECTOR_MAP = 3
    PROBABILITY_DOUBTS = 4
    SPLINE_SUMS = 5
    SIGMOID_SUMS = 6
    RESIDUAL_SUMS = 7
    CLASSWISE_SUMS = 8
    KNOT_SUMS = 9
    AGAINST_REST = 10
    INTERPOLATED_ODDS = 11
    FORECAST_SUMS = 12


def can_read(scores: Tensor) -> bool:
    """A lazily negated view does not hold its values at its address, and a tracer would not see the call."""
    return scores.dtype in _DTYPES and is_free_to_read(scores) and not scores.is_neg()


def call(
    kernel: Kernel,
    shape: tuple[int, ...],
    scores: Tensor,
    block: Block | None = None,
    *,
    scales: tuple[float, ...] = (),
    n_derived: int = 0,
    n_bins: int = 0,
    out: Tensor | None = None,
    parameters: Tensor | None = None,
    center: bool = False,
    true_scores: Tensor | None = None,
) -> Tensor:
    labels = weights = None
    real, are_probs = work_dtype(scores.dtype), block is not None and block.probs
    if block is not None and block.sigmoid:
        true_scores = _packed(block.labels.T.flatten(), real, scores.numel())
        weights = None if block.weights is None else _packed(block.weights.T.flatten(), torch.float64, scores.numel())
    elif block is not None:
        labels = None if block.soft else _packed(block.labels, torch.int64, len(block))
        true_scores = _packed(block.true_scores, real, len(block))
        weights = _packed(block.weights, torch.float64, len(block))
    squares, size = None, math.prod(shape)
    if out is not None and out.ndim == 2 and n_derived:
        squares, out = out, None
    sums = torch.empty(shape if squares is None else size + 2 * n_derived, dtype=torch.float64, device=HOST)
    _compiled.call(
        *(kernel, fastest_set(), torch.get_num_threads(), sums.data_ptr(), sums.numel()),
        *(scores.data_ptr(), _DTYPES[scores.dtype], are_probs, *scores.shape, *scores.stride()),
        *(_address(labels), _address(true_scores), _address(weights)),
        *(scales, n_derived, n_bins, _address(out), _address(parameters), center, squares is not None),
    )
    if squares is None:
        return sums
    squares.view(-1, 2, 2).copy_(sums[size:].view(-1, 1, 2))  # With no weights, the two pairs are the same.
    return sums[:size].view(shape)


def _packed(values: Tensor | None, dtype: torch.dtype, count: int) -> Tensor | None:
    """One value for each row, as C reads them."""
    if values is None:
        return None
    assert values.is_cpu
    assert values.shape == (count,)
    return (values if values.dtype == dtype else values.to(dtype)).contiguous()


def _address(values: Tensor | None) -> int:
    return 0 if values is None else values.data_ptr()
