"""Proper scores, as float64 sums over a block."""

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import upcast, wide
from torchcal._data.layout import Layout
from torchcal._kernels.backends import backend_for
from torchcal._kernels.torch_ops.linear import binary_nll
from torchcal._measures.forecasts import Kind, forecasts, probabilities, uses_row_kernel


def weight_sum(block: Block) -> Tensor:
    return wide(block.all_weights()).sum()


def nll_sum(block: Block, scale: float = 1.0) -> Tensor:
    """Infinite if a stated probability of 0 falls on a true outcome."""
    if uses_row_kernel(block, scale):
        return block.weighted_sum(backend_for(block).row_scores(block.as_logits(), scale).nll)
    return torch.stack([_tile_nll(tile, scale) for tile in block.small_tiles()]).sum()


def _tile_nll(tile: Block, scale: float) -> Tensor:
    if not tile.probs or scale != 1:
        losses = binary_nll(upcast(tile.as_logits().scores) * scale, tile.labels)
    elif tile.independent:
        stated = probabilities(tile)
        losses = -torch.xlogy(tile.labels, stated) - torch.special.xlog1py(1 - tile.labels, -stated)
    elif tile.soft:
        losses = -torch.xlogy(tile.labels, probabilities(tile)).sum(1)
    else:
        losses = -probabilities(tile).gather(1, tile.labels[:, None])[:, 0].log()
    weights = wide(tile.all_weights())
    return torch.where(weights > 0, wide(losses) * weights, 0).sum()


def brier_kind(layout: Layout) -> Kind:
    """The forecasts whose squared errors make up the Brier score."""
    return "positive" if layout.task == "binary" else "classwise"


def brier_sum(block: Block, layout: Layout) -> Tensor:
    parts = [wide((p - y).square()).mul(wide(w)).sum() for p, y, w in forecasts(block, brier_kind(layout))]
    return torch.stack(parts).sum()
