"""The one kernel of yes-or-no outputs, which serves a temperature, Platt scaling and beta calibration.

Each problem has a row of parameters (gain, level, slope, slope2, centre, centre2, no, miss). With s = gain * score:

    x = s - centre,  or for beta  x = log sigmoid(s) - centre  and  x2 = -log sigmoid(-s) - centre2
    p = sigmoid(level + slope x + slope2 x2),  t = y (1 - miss) + (1 - y) no,  r = p - t,  h = p (1 - p)

Its weighted sums are the loss, r x, r, h x^2, h x and h; then the number of predictions that differ from those of s;
and then for beta r x2, h x2^2, h x x2 and h x2, or else the last four of `TemperatureSums`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import HOST, constant, moved
from torchcal._core.sums import summed
from torchcal._kernels.backends import backend_for


def sigmoid_sums(
    block: Block, parameters: Tensor, beta: bool = False, shared: bool = False, slopes: Tensor | None = None
) -> Tensor:
    """(problems, 11) in float64. Each column has a problem of its own, unless all are `shared` by all columns."""
    is_laid_out = block.scores.T.is_contiguous() and (block.width == 1 or not shared)
    if is_laid_out and block.scores.is_cpu and block.weights is None:  # So no tile need bound a copy.
        return backend_for(block).sigmoid_sums(block, parameters, beta, slopes)

    def tile_sums(tile: Block) -> Tensor:
        is_flipped = not shared or (tile.scores.stride(0) == 1 and slopes is None)

        def by_column(values: Tensor) -> Tensor:
            packed = (values.T if is_flipped else values).contiguous()
            return packed.view(-1, 1) if shared else packed.T

        weights = None if tile.weights is None else by_column(tile.weights)
        rows = replace(tile, scores=by_column(tile.scores), labels=by_column(tile.labels), weights=weights)
        return backend_for(rows).sigmoid_sums(rows, moved(parameters, rows.scores.device), beta, slopes)

    return summed(tile_sums, block.tiles(shrink=0.25) if slopes is None else [block.without_padding()])


def summed_losses(block: Block) -> Tensor:
    """(K,) the NLL of each column of log-odds."""
    unchanged = constant((1, 0, 1, 0, 0, 0, 0, 0), torch.float64, HOST)
    return sigmoid_sums(block, unchanged.repeat(block.width, 1))[:, 0]


def temperature_sums(block: Block, scales: tuple[float, ...], n_derived: int, slopes: Tensor | None = None) -> Tensor:
    """As `Backend.softmax_sums` with no bins, for any block. Sigmoid `slopes` have each label of each row in turn."""
    if block.probs and not backend_for(block).reads_probabilities(block):
        block = block.as_logits()
    if not block.sigmoid:
        return backend_for(block).softmax_sums(block, scales, n_derived, 0, slopes)
    parameters = constant(tuple(x for scale in scales for x in (scale, 0, 1, 0, 0, 0, 0, 0)), torch.float64, HOST)
    parameters = parameters.view(len(scales), -1)
    if slopes is None or len(slopes) == len(scales):
        sums = sigmoid_sums(block, parameters, shared=True, slopes=slopes)
    else:
        derived = sigmoid_sums(block, parameters[:n_derived], shared=True, slopes=slopes)
        sums = torch.cat([derived, sigmoid_sums(block, parameters[n_derived:], shared=True)])
    return torch.cat([sums[:, :2], sums[:, 3:4], sums[:, 7:]], 1)
