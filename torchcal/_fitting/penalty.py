"""Chooses a group's ridge weight from the data, by the Laplace approximation to the evidence."""

import math

import torch
from torch import Tensor

_RIDGES = [2.0**power for power in range(-6, 31)]
_LEAST_EVIDENCE = 1.0
_CAUTION = 6.0


def choose_ridge(pull: Tensor, curvature: Tensor, scatter: Tensor, reach: float, lowest: float = 0.0) -> float:
    """The weight under which the data are likeliest; infinite if the group does not earn its place.

    `pull` and `curvature` are the summed loss's gradient and diagonal curvature with the group at 0, and
    `scatter` is the sum of the rows' squared gradients. `reach` is how far a unit of the group moves a logit.
    """
    # One confident mistake pulls hard where there is no curvature. So each row's product with itself is
    # replaced by its expectation, and only rows that agree with each other count as evidence.
    squared = pull.square() - scatter + curvature

    def likeliest(ridges: list[float]) -> tuple[float, float]:
        evidence = [(squared / (curvature + ridge)).sum() - torch.log1p(curvature / ridge).sum() for ridge in ridges]
        return max(zip(torch.stack(evidence).tolist(), ridges, strict=True))

    _, coarse = likeliest(sorted({max(ridge, lowest) for ridge in _RIDGES}))
    evidence, best = likeliest([max(coarse * 2 ** (step / 4), lowest) for step in range(-3, 4)])
    # A large correction does the most harm if it is wrong, so it needs more evidence.
    return best if evidence > _LEAST_EVIDENCE + _CAUTION * reach / math.sqrt(best) else math.inf
