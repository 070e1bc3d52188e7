"""The C kernels that take each class as a yes-or-no question of its own. None leaves the work to torch."""

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS
from torchcal._core.block import Block
from torchcal._core.precision import HOST, constant, records_gradient, work_dtype
from torchcal._kernels.native.call import Kernel, call, can_read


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
    sums = call(
        Kernel.FORECAST_SUMS, (shape[1], n_bins, N_BIN_SUMS), by_column, block, n_bins=n_bins, parameters=rounded
    )
    return (sums * weight[0, 0] if is_shared else sums).permute(2, 0, 1).contiguous()


def against_rest(logits: Tensor, scale: Tensor | None) -> Tensor | None:
    scale = constant(1.0, torch.float64, HOST) if scale is None else scale
    if not (can_read(logits) and can_read(scale)) or records_gradient(logits, scale):
        return None
    return _by_column(Kernel.AGAINST_REST, logits.reshape(-1, logits.shape[-1]), scale.double()).view(logits.shape)


def interpolated_odds(scores: Tensor, tables: Tensor, certain: float) -> Tensor | None:
    if not (can_read(scores) and can_read(tables)) or records_gradient(scores, tables):
        return None
    assert tables.shape[:2] == (scores.shape[1], 3)
    assert tables.shape[2] >= 2
    tables = tables.to(work_dtype(scores.dtype)).contiguous()
    return _by_column(Kernel.INTERPOLATED_ODDS, scores, constant(certain, torch.float64, HOST), tables)


def _by_column(kernel: Kernel, scores: Tensor, parameter: Tensor, tables: Tensor | None = None) -> Tensor:
    out = torch.empty(scores.shape[::-1], dtype=work_dtype(scores.dtype), device=HOST)
    n_knots = 0 if tables is None else tables.shape[2]
    call(kernel, (1,), scores, n_bins=n_knots, out=out, parameters=parameter, true_scores=tables)
    return out.T
