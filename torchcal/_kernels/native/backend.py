"""The native back end: gives each block to the C kernel that takes it. What none takes goes to torch.

The C has no torch headers, and is built for AVX-512, AVX2 and any processor, chosen at run time. It reads all four
floating dtypes with any strides, and releases the GIL. Its result does not depend on the number of threads. Those
are torch's own OpenMP team if there is one, since that would otherwise spin beside ours.
"""

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS
from torchcal._core.block import Block
from torchcal._core.precision import HOST, constant, records_gradient, work_dtype
from torchcal._kernels.backends import N_RESIDUAL_SUMS, N_SQUARES, ProbabilityDoubts, RowScores, sums_per_scale
from torchcal._kernels.native.call import Kernel, call, can_read
from torchcal._kernels.native.columns import against_rest as against_rest
from torchcal._kernels.native.columns import forecast_sums as forecast_sums
from torchcal._kernels.native.columns import interpolated_odds as interpolated_odds
from torchcal._kernels.native.maps import divided as divided
from torchcal._kernels.native.maps import ready_map as ready_map
from torchcal._kernels.native.maps import vector_mapped as vector_mapped
from torchcal._kernels.torch_ops import backend as torch_backend
from torchcal._kernels.torch_ops.backend import check_rows as check_rows
from torchcal._kernels.torch_ops.backend import class_weights as class_weights
from torchcal._kernels.torch_ops.backend import curvature_sums as curvature_sums
from torchcal._kernels.torch_ops.backend import matrix_mapped as matrix_mapped
from torchcal._kernels.torch_ops.backend import matrix_sums as matrix_sums
from torchcal._kernels.torch_ops.backend import raw_sums as raw_sums
from torchcal._kernels.torch_ops.backend import sum_by_bin as sum_by_bin

_ORDINARY = 1e15
"""Below this size a logit is no mask, and cannot overflow when it is scaled."""
_LEAST_SMOOTHING = 1e-15
"""Above it, the probabilities that underflow in C make no difference."""


def reads_probabilities(block: Block) -> bool:
    return can_read(block.scores) and not block.soft


def probability_doubts(probs: Tensor, slack: float) -> ProbabilityDoubts | None:
    if not can_read(probs):
        return None
    sums = call(Kernel.PROBABILITY_DOUBTS, (2,), probs, parameters=constant((slack,), torch.float64, HOST))
    return ProbabilityDoubts(*map(bool, sums.tolist()))


def softmax_sums(
    block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, slopes: Tensor | None = None
) -> Tensor:
    if not can_read(block.scores) or (block.soft and n_bins):
        return torch_backend.softmax_sums(block, scales, n_derived, n_bins, slopes)
    shape = (len(scales), sums_per_scale(n_bins))
    _check_slopes(slopes, n_derived, block)
    return call(
        Kernel.SOFTMAX_SUMS, shape, block.scores, block, scales=scales, n_derived=n_derived, n_bins=n_bins, out=slopes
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
    return call(Kernel.VECTOR_SUMS, (1 + 2 * block.width,), block.scores, block, parameters=parameters, center=center)


def spline_sums(block: Block, parameters: Tensor) -> Tensor | None:
    """As spline.h says; None for a block that it does not take."""
    if not can_read(block.scores) or block.soft:
        return None
    parameters = parameters.to(HOST, torch.float64).contiguous().view(13 + 3 * block.width)
    return call(Kernel.SPLINE_SUMS, (13 + 2 * block.width,), block.scores, block, parameters=parameters)


def spline_mapped(logits: Tensor, parameters: Tensor) -> Tensor | None:
    if not (can_read(logits) and can_read(parameters)) or records_gradient(logits, parameters):
        return None
    lowest, highest = map(float, logits.aminmax())
    if not (lowest > -_ORDINARY and highest < _ORDINARY and parameters[1] > _LEAST_SMOOTHING):  # Nor is a NaN ordinary.
        return None
    rows = logits.reshape(-1, logits.shape[-1])
    out = torch.empty(logits.shape, dtype=work_dtype(logits.dtype), device=HOST)
    parameters = parameters.double().contiguous().view(13 + 3 * rows.shape[1])
    call(Kernel.SPLINE_SUMS, (13 + 2 * rows.shape[1],), rows, parameters=parameters, out=out)
    return out


def sigmoid_sums(block: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
    if not can_read(block.scores):
        return torch_backend.sigmoid_sums(block, parameters, beta, slopes)
    count, parameters = len(parameters), parameters.to(torch.float64).contiguous()
    assert parameters.shape == (count, 8)
    assert block.scores.T.is_contiguous()
    _check_slopes(slopes, count, block)
    scores = block.scores.as_strided(block.scores.shape, (1, len(block)))  # An axis of length 1 has any stride.
    return call(
        Kernel.SIGMOID_SUMS, (count, 11), scores, block, n_derived=count, parameters=parameters, center=beta, out=slopes
    )


def residual_sums(block: Block, scale: float) -> Tensor:
    if not _takes_classes(block):
        return torch_backend.residual_sums(block, scale)
    parameters = torch.tensor([scale], dtype=torch.float64, device=HOST)
    return call(Kernel.RESIDUAL_SUMS, (N_RESIDUAL_SUMS, block.width + 1), block.scores, block, parameters=parameters)


def classwise_sums(block: Block, n_bins: int) -> Tensor:
    if not _takes_classes(block) or block.width < 2 * n_bins:
        return torch_backend.classwise_sums(block, n_bins)
    sums = call(Kernel.CLASSWISE_SUMS, (block.width, n_bins, N_BIN_SUMS), block.scores, block, n_bins=n_bins)
    return sums.permute(2, 0, 1).contiguous()


def true_probabilities(block: Block) -> tuple[Tensor, Tensor]:
    if not _takes_knots(block):
        return torch_backend.true_probabilities(block)
    out = torch.zeros(len(block), dtype=torch.float32, device=HOST)
    return out, call(Kernel.KNOT_SUMS, (1,), block.scores, block, out=out)[0]


def knot_masses(block: Block, starts: Tensor, knots: Tensor) -> Tensor:
    if not _takes_knots(block):
        return torch_backend.knot_masses(block, starts, knots)
    assert starts.shape == (block.width + 1,)
    assert starts[-1] == len(knots)
    return call(
        Kernel.KNOT_SUMS, (len(knots),), block.scores, block, parameters=torch.cat([starts.double(), knots.double()])
    )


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
    call(Kernel.SOFTMAX_SUMS, (sums_per_scale(0),), block.scores, block, scales=(scale,), out=rows)
    return RowScores(*rows)


def _check_slopes(slopes: Tensor | None, count: int, block: Block) -> None:
    if slopes is not None and slopes.ndim == 2:
        assert slopes.shape == (count, N_SQUARES)
    elif slopes is not None:
        assert (slopes.shape, slopes.dtype) == ((max(count, 1), 2, len(block)), work_dtype(block.scores.dtype))
        assert slopes.is_contiguous()
        assert block.width == 1 or not block.sigmoid
