"""Estimates a class prior from unlabelled outputs by EM (Saerens, Latinne and Decaestecker, 2002).

For outputs p that are calibrated under the prior `old`, it maximises L = sum_i w_i log sum_k p_ik new_k / old_k:

    posterior_ik = p_ik (new_k / old_k) / (its sum over k),    new_k <- the weighted mean of posterior_ik

If instead `new` is known and `old` is not, `old` is the model's own bias. It is found by iterative scaling, which
makes the mean posterior equal to `new`:

    old_k <- old_k (the weighted mean of posterior_ik) / new_k

Either stops once no log-prior moves by 1e-8.

Priors are (G, K): one row of K classes, or (no, yes) for each sigmoid.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.log_odds import FARTHEST
from torchcal._core.precision import to_float64, upcast
from torchcal._core.sums import Sums
from torchcal._data.rows import Rows

_TOLERANCE = 1e-8
_MOST_ROUNDS = 500
_PSEUDO_ROWS = 1e-3
"""Rows' worth of the old prior: too little to move an estimate, enough to keep it off 0."""
_LEAST_RATIO, _LEAST_LOG_PRIOR = 1e-30, -600.0
"""They keep the bias finite where the outputs rule a class out."""


class Expectation(NamedTuple):
    """What the outputs say under one candidate prior."""

    gain: Tensor
    """(G,) summed log-likelihood, less that under the old prior."""
    counts: Tensor
    """(G, K) expected weight of each class."""
    squares: Tensor
    """(G, K) weighted sum of the squared posteriors."""

    def errors(self, prior: Tensor, n_rows: float) -> Tensor:
        """Half the rise of each class's share, at the cost of the rest, that lowers the log-likelihood by 2.

        That is its standard error, and unlike the usual formula it also holds for an estimate of 0. With a row's
        ratio r = posterior / prior, a rise of t (1 - prior) changes its log-likelihood by log(1 + t (r - 1)).
        """
        weight = self.counts.sum(1, keepdim=True)
        mean_ratio = self.counts / (weight * prior)
        slope = n_rows * (1 - mean_ratio).clamp(min=0)
        curvature = n_rows * (self.squares / (weight * prior**2) - 2 * mean_ratio + 1).clamp(min=0)
        rise = 4 / (slope + (slope**2 + 4 * curvature).sqrt())
        return (1 - prior) * rise.clamp(max=1) / 2


class _Posteriors(NamedTuple):
    """Of a tile's rows. Each is its share over the row's total, and that division is left to the sums."""

    shares: Tensor
    """(G, K, n) the exponentials of the shifted logits, less the top one."""
    totals: Tensor
    top: Tensor
    weights: Tensor
    """These three are (G, 1, n)."""

    def likelihood(self) -> Tensor:
        return (self.weights * (self.top + self.totals.log())).sum((1, 2))

    def counts(self) -> Tensor:
        return ((self.weights / self.totals) @ self.shares.mT)[:, 0]


def expectation(rows: Rows, old: Tensor, new: Tensor) -> Expectation:
    shift = _shift(old, new)

    def tile_sums(tile: Block) -> Sums:
        found = _posteriors(tile, shift)
        unshifted = _posteriors(tile, torch.zeros_like(shift))
        squares = (found.weights / found.totals**2) @ found.shares.square().mT
        return {"gain": found.likelihood() - unshifted.likelihood(), "counts": found.counts(), "squares": squares[:, 0]}

    return Expectation(**rows.sum(tile_sums, tiled=True))


def _likelihood_and_counts(rows: Rows, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """All that a step needs of the `expectation`, at half of its cost. The likelihood is its gain plus a constant."""
    shift = _shift(old, new)

    def tile_sums(tile: Block) -> Sums:
        found = _posteriors(tile, shift)
        return {"likelihood": found.likelihood(), "counts": found.counts()}

    sums = rows.sum(tile_sums, tiled=True)
    return sums["likelihood"], sums["counts"]


def _shift(old: Tensor, new: Tensor) -> Tensor:
    return (new / old).log().clamp(min=-FARTHEST)


def _posteriors(tile: Block, shift: Tensor) -> _Posteriors:
    scores = to_float64(upcast(tile.scores)).T
    logits = torch.stack([torch.zeros_like(scores), scores], 1) if tile.sigmoid else scores[None]
    weights = to_float64(tile.all_weights()).reshape(len(tile), len(shift)).T[:, None]
    # The top logit is taken off first, since a vast one would swallow the shift's digits.
    joint = (logits - logits.amax(1, keepdim=True)).add_(shift.to(logits.device)[:, :, None])
    top = joint.amax(1, keepdim=True)
    shares = joint.sub_(top).exp_()
    return _Posteriors(shares, shares.sum(1, keepdim=True), top, weights)


def estimate_prior(rows: Rows, old: Tensor) -> tuple[Tensor, bool]:
    """The likeliest prior, and whether it was reached."""
    pseudo = old * _PSEUDO_ROWS * min(1.0, rows.counts.weight / rows.counts.n_samples)

    def step(log_prior: Tensor) -> tuple[Tensor, Tensor]:
        likelihood, counts = _likelihood_and_counts(rows, old, log_prior.exp())
        return (counts + pseudo).log().log_softmax(1), likelihood + (pseudo * log_prior).sum(1)

    return _fixed_point(step, old.log(), rows.counts.weight)


def estimate_bias(rows: Rows, new: Tensor) -> tuple[Tensor, bool]:
    """The old prior under which the mean posterior is `new`, and whether it was reached."""
    is_present = new > 0

    def step(log_prior: Tensor) -> tuple[Tensor, Tensor]:
        old = log_prior.exp()
        likelihood, counts = _likelihood_and_counts(rows, old, new)
        weight = counts.sum(1, keepdim=True)
        excess = torch.where(is_present, counts / (weight * new), 1).clamp(min=_LEAST_RATIO)
        # Each step raises this concave function of the shift, whose gradient is `new` less the mean posterior.
        value = (weight * torch.xlogy(new, new / old)).sum(1) - likelihood
        return (log_prior + excess.log()).log_softmax(1).clamp(min=_LEAST_LOG_PRIOR), value

    return _fixed_point(step, torch.zeros_like(new).log_softmax(1), rows.counts.weight)


def _fixed_point(step: Callable[[Tensor], tuple[Tensor, Tensor]], point: Tensor, weight: float) -> tuple[Tensor, bool]:
    """A step gives the next log-prior, and a value that it raises. Every two are extrapolated (SQUAREM)."""
    reach = torch.full_like(point[:, :1], 4.0)
    for _ in range(_MOST_ROUNDS):
        first, _ = step(point)
        if float((first - point).abs().max()) < _TOLERANCE:
            return first.exp(), True
        second, value = step(first)
        change, bend = first - point, second - 2 * first + point
        length = (change.norm(dim=1, keepdim=True) / bend.norm(dim=1, keepdim=True)).nan_to_num(1).clamp(min=1)
        length = torch.minimum(length, reach)
        leap, leap_value = step((point + 2 * length * change + length**2 * bend).log_softmax(1))
        better = (leap_value >= value - 1e-13 * weight)[:, None]
        point = torch.where(better, leap, second)
        reach = torch.where(better, torch.maximum(reach, 4 * length), (length / 4).clamp(min=1))
    return point.exp(), False
