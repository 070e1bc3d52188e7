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


def expectation(rows: Rows, old: Tensor, new: Tensor) -> Expectation:
    shift = (new / old).log().clamp(min=-FARTHEST)
    groups, width = old.shape

    def tile_sums(tile: Block) -> Tensor:
        logits = to_float64(upcast(tile.scores))
        logits = torch.stack([torch.zeros_like(logits.T), logits.T], 2) if tile.sigmoid else logits[None]
        weights = to_float64(tile.all_weights()).reshape(len(tile), groups).T[:, None]
        joint = logits.log_softmax(2).add_(shift.to(logits.device)[:, None])  # (G, n, K)
        posterior = joint.softmax(2)
        # Any class's joint over its posterior is the row's likelihood. The likeliest one's cannot underflow.
        likelihood = joint.amax(2, keepdim=True) - posterior.amax(2, keepdim=True).log()
        return torch.cat([weights @ likelihood, weights @ posterior, weights @ posterior.square_()], 2)[:, 0]

    sums = rows.sum(tile_sums, tiled=True)
    return Expectation(sums[:, 0], sums[:, 1 : 1 + width], sums[:, 1 + width :])


def estimate_prior(rows: Rows, old: Tensor) -> tuple[Tensor, bool]:
    """The likeliest prior, and whether it was reached."""
    pseudo = old * _PSEUDO_ROWS * min(1.0, rows.counts.weight / rows.counts.n_samples)

    def step(log_prior: Tensor) -> tuple[Tensor, Tensor]:
        found = expectation(rows, old, log_prior.exp())
        return (found.counts + pseudo).log().log_softmax(1), found.gain + (pseudo * log_prior).sum(1)

    return _fixed_point(step, old.log(), rows.counts.weight)


def estimate_bias(rows: Rows, new: Tensor) -> tuple[Tensor, bool]:
    """The old prior under which the mean posterior is `new`, and whether it was reached."""
    is_present = new > 0

    def step(log_prior: Tensor) -> tuple[Tensor, Tensor]:
        old = log_prior.exp()
        found = expectation(rows, old, new)
        weight = found.counts.sum(1, keepdim=True)
        excess = torch.where(is_present, found.counts / (weight * new), 1).clamp(min=_LEAST_RATIO)
        # Each step raises this concave function of the shift, whose gradient is `new` less the mean posterior.
        value = (weight * torch.xlogy(new, new / old)).sum(1) - found.gain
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
