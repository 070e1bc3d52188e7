"""The native back end: hands a block's addresses to the C kernels. What they do not take goes to torch.

The C has no torch headers, and is built for AVX-512, AVX2 and any processor, chosen at run time. It reads all four
floating dtypes with any strides, and releases the GIL. Its result does not depend on the number of threads. Those
are torch's own OpenMP team if there is one, since that would otherwise spin beside ours.
"""

import math

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS
from torchcal._core.block import Block
from torchcal._core.precision import HOST, constant, is_free_to_read, records_gradient, work_dtype
from torchcal._kernels.backends import N_RESIDUAL_SUMS, N_SQUARES, ProbabilityDoubts, RowScores, sums_per_scale
from torchcal._kernels.native import _compiled
from torchcal._kernels.native.maps import divided as divided
from torchcal._kernels.native.maps import ready_map as ready_map
from torchcal._kernels.native.maps import vector_mapped as vector_mapped
from torchcal._kernels.native.processor import fastest_set
from torchcal._kernels.torch_ops import backend as torch_backend
from torchcal._kernels.torch_ops.backend import check_rows as check_rows
from torchcal._kernels.torch_ops.backend import class_weights as class_weights
from torchcal._kernels.torch_ops.backend import curvature_sums as curvature_sums
from torchcal._kernels.torch_ops.backend import matrix_mapped as matrix_mapped
from torchcal._kernels.torch_ops.backend import matrix_sums as matrix_sums
from torchcal._kernels.torch_ops.backend import raw_sums as raw_sums
from torchcal._kernels.torch_ops.backend import sum_by_bin as sum_by_bin

# As in job.h.
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}
_SOFTMAX_SUMS, _VECTOR_SUMS = range(2)
_PROBABILITY_DOUBTS, _SPLINE_SUMS, _SIGMOID_SUMS, _RESIDUAL_SUMS, _CLASSWISE_SUMS, _KNOT_SUMS = range(4, 10)
_AGAINST_REST, _INTERPOLATED_ODDS, _FORECAST_SUMS = range(10, 13)


def can_read(scores: Tensor) -> bool:
    """A lazily negated view does not hold its values at its address, and a tracer would not see the call."""
    return scores.dtype in _DTYPES and is_free_to_read(scores) and not scores.is_neg()


def reads_probabilities(block: Block) -> bool:
    return can_read(block.scores) and not block.soft


def probability_doubts(probs: Tensor, slack: float) -> ProbabilityDoubts | None:
    if not can_read(probs):
        return None
    sums = _call(_PROBABILITY_DOUBTS, (2,), probs, parameters=constant((slack,), torch.float64, HOST))
    return ProbabilityDoubts(*map(bool, sums.tolist()))


def softmax_sums(
    block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, slopes: Tensor | None = None
) -> Tensor:
    if not can_read(block.scores) or (block.soft and n_bins):
        return torch_backend.softmax_sums(block, scales, n_derived, n_bins, slopes)
    shape = (len(scales), sums_per_scale(n_bins))
    _check_slopes(slopes, n_derived, block)
    return _call(
        _SOFTMAX_SUMS, shape, block.scores, block, scales=scales, n_derived=n_derived, n_bins=n_bins, out=slopes
    )


def vector_sums(block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
    if can_read(block.scores) and block.sigmoid and not (block.masked or center) and block.scores.T.is_contiguous():
        parameters = torch.zeros(block.width, 8, dtype=torch.float64, device=HOST)
        parameters[:, 0], parameters[:, 1], parameters[:, 2] = 1, bias, weight
        losses, *gradients = sigmoid_sums(block, parameters, beta=False).T[:3]
        return torch.cat([losses.sum(0, keepdim=True), *gradients])
    if not can_read(block.scores) or block.soft or block.sigmoid:
        return torch_backend.vector_sums(block, weight, bias, center)
    parameters = torch.stack([weight, bias]).to(HOST, torch.float64).view(2 * block.width)
    return _call(_VECTOR_SUMS, (1 + 2 * block.width,), block.scores, block, parameters=parameters, center=center)


def spline_sums(block: Block, parameters: Tensor) -> Tensor | None:
    """As spline.h says; None for a block that it does not take."""
    if not can_read(block.scores) or block.soft:
        return None
    parameters = parameters.to(HOST, torch.float64).contiguous().view(13 + 3 * block.width)
    return _call(_SPLINE_SUMS, (13 + 2 * block.width,), block.scores, block, parameters=parameters)


def sigmoid_sums(block: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
    if not can_read(block.scores):
        return torch_backend.sigmoid_sums(block, parameters, beta, slopes)
    count, parameters = len(parameters), parameters.to(torch.float64).contiguous()
    assert parameters.shape == (count, 8)
    assert block.scores.T.is_contiguous()
    _check_slopes(slopes, count, block)
    scores = block.scores.as_strided(block.scores.shape, (1, len(block)))  # An axis of length 1 has any stride.
    return _call(
        _SIGMOID_SUMS, (count, 11), scores, block, n_derived=count, parameters=parameters, center=beta, out=slopes
    )


def residual_sums(block: Block, scale: float) -> Tensor:
    if not _takes_classes(block):
        return torch_backend.residual_sums(block, scale)
    parameters = torch.tensor([scale], dtype=torch.float64, device=HOST)
    return _call(_RESIDUAL_SUMS, (N_RESIDUAL_SUMS, block.width + 1), block.scores, block, parameters=parameters)


def classwise_sums(block: Block, n_bins: int) -> Tensor:
    if not _takes_classes(block) or block.width < 2 * n_bins:
        return torch_backend.classwise_sums(block, n_bins)
    sums = _call(_CLASSWISE_SUMS, (block.width, n_bins, N_BIN_SUMS), block.scores, block, n_bins=n_bins)
    return sums.permute(2, 0, 1).contiguous()


def true_probabilities(block: Block) -> tuple[Tensor, Tensor]:
    if not _takes_knots(block):
        return torch_backend.true_probabilities(block)
    out = torch.zeros(len(block), dtype=torch.float32, device=HOST)
    return out, _call(_KNOT_SUMS, (1,), block.scores, block, out=out)[0]


def knot_masses(block: Block, starts: Tensor, knots: Tensor) -> Tensor:
    if not _takes_knots(block):
        return torch_backend.knot_masses(block, starts, knots)
    assert starts.shape == (block.width + 1,)
    assert starts[-1] == len(knots)
    return _call(
        _KNOT_SUMS, (len(knots),), block.scores, block, parameters=torch.cat([starts.double(), knots.double()])
    )


def forecast_sums(probability: Tensor, outcome: Tensor, weight: Tensor, edges: Tensor) -> Tensor | None:
    dtype, shape = probability.dtype, probability.shape
    if not can_read(probability) or dtype != work_dtype(dtype) or outcome.itemsize > dtype.itemsize or len(edges) > 1:
        return None
    if records_gradient(probability, outcome, weight) or 0 in shape:
        return None
    weight = weight.expand(shape)
    is_shared = not any(stride for stride, size in zip(weight.stride(), shape, strict=True) if size > 1)
    by_column = probability.T.contiguous().T
    block = Block(by_column, outcome.expand(shape), None if is_shared else weight, True, False, False)
    n_bins, rounded = edges.shape[1] - 1, edges.to(HOST, dtype).double().contiguous()
    sums = _call(_FORECAST_SUMS, (shape[1], n_bins, N_BIN_SUMS), by_column, block, n_bins=n_bins, parameters=rounded)
    return (sums * weight[0, 0] if is_shared else sums).permute(2, 0, 1).contiguous()


def against_rest(logits: Tensor, scale: Tensor | None) -> Tensor | None:
    scale = constant(1.0, torch.float64, HOST) if scale is None else scale
    if not (can_read(logits) and can_read(scale)) or records_gradient(logits, scale):
        return None
    return _by_column(_AGAINST_REST, logits.reshape(-1, logits.shape[-1]), scale.double()).view(logits.shape)


def interpolated_odds(scores: Tensor, tables: Tensor, certain: float) -> Tensor | None:
    if not (can_read(scores) and can_read(tables)) or records_gradient(scores, tables):
        return None
    assert tables.shape[:2] == (scores.shape[1], 3)
    assert tables.shape[2] >= 2
    tables = tables.to(work_dtype(scores.dtype)).contiguous()
    return _by_column(_INTERPOLATED_ODDS, scores, constant(certain, torch.float64, HOST), tables)


def _by_column(kernel: int, scores: Tensor, parameter: Tensor, tables: Tensor | None = None) -> Tensor:
    out = torch.empty(scores.shape[::-1], dtype=work_dtype(scores.dtype), device=HOST)
    n_knots = 0 if tables is None else tables.shape[2]
    _call(kernel, (1,), scores, n_bins=n_knots, out=out, parameters=parameter, true_scores=tables)
    return out.T


def _takes_classes(block: Block) -> bool:
    """Whether the kernels of classes.h do. They square weights in float32, and read a row at a time."""
    if not can_read(block.scores) or block.soft or block.probs or block.scores.stride(1) != 1:
        return False
    return block.weights is None or 1e-9 < float(block.weights.max()) < 1e15


def _takes_knots(block: Block) -> bool:
    """Knots are float32, and so must be the probabilities that are compared with them."""
    return _takes_classes(block) and block.scores.dtype != torch.float64


def takes_squares(block: Block) -> bool:
    is_plain = block.width == 1 and block.scores.is_contiguous() if block.sigmoid else not block.soft
    return is_plain and block.weights is None and can_read(block.scores)


def row_scores(block: Block, scale: float) -> RowScores:
    if not can_read(block.scores) or block.soft:
        return torch_backend.row_scores(block, scale)
    rows = torch.empty(3, len(block), dtype=work_dtype(block.scores.dtype), device=HOST)
    _call(_SOFTMAX_SUMS, (sums_per_scale(0),), block.scores, block, scales=(scale,), out=rows)
    return RowScores(*rows)


def _call(
    kernel: int,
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


def _check_slopes(slopes: Tensor | None, count: int, block: Block) -> None:
    if slopes is not None and slopes.ndim == 2:
        assert slopes.shape == (count, N_SQUARES)
    elif slopes is not None:
        assert (slopes.shape, slopes.dtype) == ((max(count, 1), 2, len(block)), work_dtype(block.scores.dtype))
        assert slopes.is_contiguous()
        assert block.width == 1 or not block.sigmoid


def _packed(values: Tensor | None, dtype: torch.dtype, count: int) -> Tensor | None:
    """One value for each row, as C reads them."""
    if values is None:
        return None
    assert values.is_cpu
    assert values.shape == (count,)
    return (values if values.dtype == dtype else values.to(dtype)).contiguous()


def _address(values: Tensor | None) -> int:
    return 0 if values is None else values.data_ptr()
