"""The torch form of the kernel that `_kernels/sigmoid.py` describes."""

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.log_odds import FARTHEST, log_sigmoid
from torchcal._core.precision import to_float64, upcast
from torchcal._core.sums import summed

_LARGEST_ODDS = {torch.float32: 40.0, torch.float64: 700.0}
"""Beyond these, the unlikelier side is taken to have a probability of 0, since denormals are slow."""


def sigmoid_sums(block: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
    if slopes is not None:  # The caller has cut a tile already.
        return _tile_sums(block, parameters, beta, slopes)
    shrink = 4 * len(parameters) // block.width
    return summed(lambda tile: _tile_sums(tile, parameters, beta), block.tiles(shrink))


def _tile_sums(tile: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
    scores = upcast(tile.scores).T
    gain, level, slope, slope2, centre, centre2, no, miss = parameters.to(scores.dtype).T[..., None]
    s, y = (scores * gain).clamp_(-FARTHEST, FARTHEST), tile.labels.T.to(scores.dtype)
    x = (log_sigmoid(s) if beta else s) - centre
    odds = torch.addcmul(level, x, slope)
    if beta:
        other = -log_sigmoid(-s) - centre2
        odds.addcmul_(other, slope2)
    # All is written from the unlikelier side, whose probability keeps its digits however small.
    says_yes, size, most = odds > 0, odds.abs(), _LARGEST_ODDS[scores.dtype]
    wrong = torch.where(says_yes, torch.lerp(1 - no, miss, y), torch.lerp(no, 1 - miss, y))
    side, tail = (
        says_yes.to(odds.dtype).mul_(2).sub_(1),
        size.clamp(max=most).neg_().exp_().masked_fill_(size > most, 0),
    )
    likely = (tail + 1).reciprocal_()
    unlikely, shortfall = tail * likely, wrong * size
    residual, curvature = (wrong - unlikely).mul_(side), likely * unlikely
    first = curvature * x
    second = first * x
    terms = [tail.log1p_().add_(shortfall), residual * x, residual, second, first, curvature]
    if slopes is not None:
        slopes[:, 0], slopes[:, 1] = terms[1], terms[3]
    if beta:
        terms += [residual * other, curvature * other * other, first * other, curvature * other]
    else:
        terms += [second * x * side * (unlikely - likely), second * x * x * (1 - 6 * curvature), likely, shortfall]
    changed = says_yes != (s > 0)
    if tile.weights is not None:
        weights, changed = to_float64(tile.weights.T), changed & (tile.weights.T > 0)
        terms = [to_float64(term) * weights for term in terms]
    return torch.stack([to_float64(term.sum(1)) for term in (*terms[:6], changed, *terms[6:])], 1)
