"""What a spline's logits are linear in.

For a softmax, l = log softmax(z), p = exp(l), u = l less its row mean, and s = log(p / (1 - p)). For a sigmoid, and for
two classes, l = s = u is the log-odds. With t = asinh(s / 2), ten bumps cover probabilities from 1e-11 to 1 - 1e-11:

    bump_j = 0.753 exp(-(t - c_j)^2),    c_j evenly spaced on [-3.2, 3.2]

A curve that keeps the order is instead a sum of ramps: each rises with l over one stretch, and is flat elsewhere.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchcal._core.log_odds import FARTHEST

N_BUMPS = 10
_REACH, _HEIGHT = 3.2, 0.753
_SPACING = 2 * _REACH / (N_BUMPS - 1)
_KNOTS = (0.0, 0.7, 1.5, 2.5, 4.0, 6.0, 9.0, 14.0, math.inf)
"""Of |l|."""
N_RAMPS = len(_KNOTS) - 1
_LEAST_LOG = -40.0


class Features:
    """Of logits whose masks are -inf, with their classes along `axis`. Masked entries are finite, and mean nothing."""

    def __init__(self, logits: Tensor, sigmoid: bool, axis: int, masked: bool = True) -> None:
        self.sigmoid, self._axis = sigmoid, axis
        self.mask = logits <= -FARTHEST / 2 if masked else None
        self.base = self._zeroed(logits if sigmoid else logits.log_softmax(axis))

    def probabilities(self) -> Tensor:
        return self._zeroed(self.base.clamp(min=_LEAST_LOG).exp())

    def centred(self) -> Tensor:
        if self.mask is None:
            return self.base - self.base.mean(self._axis, keepdim=True)
        possible = (~self.mask).to(self.base.dtype).sum(self._axis, keepdim=True).clamp(min=1)
        return self._zeroed(self.base - self.base.sum(self._axis, keepdim=True) / possible)

    def curve(self, keep_order: bool, probabilities: Tensor | None, out: Tensor | None = None) -> Iterator[Tensor]:
        """The ramps; or l, and then the bumps. One at a time, so that none need be held, or into the rows of `out`."""
        places = itertools.repeat(None) if out is None else iter(out)
        for values in self._ramps() if keep_order else [self.base]:
            yield values if (place := next(places)) is None else place.copy_(values)
        if keep_order:
            return
        odds = (self.base if probabilities is None else self._log_odds(probabilities)).clamp(-24.5, 24.5)
        t = (odds + (odds * odds).add_(4).sqrt_()).log() + (_REACH - math.log(2))  # From the first centre.
        # Each bump is the one before it times exp(2 t spacing), up to a constant.
        ratio, zero = (2 * _SPACING * t).exp_(), t.new_zeros(())
        yield (bump := torch.exp(torch.addcmul(zero + math.log(_HEIGHT), t, t, value=-1), out=next(places)))
        for index in range(N_BUMPS - 1):
            factor = math.exp(-(2 * index + 1) * _SPACING**2)
            yield (bump := torch.addcmul(zero, bump, ratio, value=factor, out=next(places)))

    def _log_odds(self, probabilities: Tensor) -> Tensor:
        # 1 - p has no digits left in a confident row, so there the other classes are summed.
        is_top = probabilities > 0.75
        others = probabilities.masked_fill(is_top, 0).sum(self._axis, keepdim=True)
        return self.base - torch.where(is_top, others.clamp(min=1e-12), 1 - probabilities).log()

    def _ramps(self) -> Iterator[Tensor]:
        for near, far in itertools.pairwise(_KNOTS):
            falling = (self.base + near).clamp(max(near - far, -FARTHEST), 0)
            yield falling + (self.base - near).clamp(0, min(far - near, FARTHEST)) if self.sigmoid else falling

    def _zeroed(self, values: Tensor) -> Tensor:
        return values if self.mask is None else values.masked_fill(self.mask, 0)
