"""Chooses a group's ridge weight from the data, by the Laplace approximation to the evidence."""

import math

import torch
from torch import Tensor

_RIDGES = [2.0**power for power in range(-6, 31)]
_LEAST_EVIDENCE = 2.0


def choose_ridge(pull: Tensor, curvature: Tensor, scatter: Tensor, lowest: float = 0.0) -> float:
    """The weight under which the data are likeliest; infinite if the group does not earn its place.

    `pull` and `curvature` are the summed loss's gradient and diagonal curvature with the group at 0, and
    `scatter` is the sum of the rows' squared gradients.
    """
    # One confident mistake pulls hard where there is no curvature. So each row's product with itself is
    # replaced by its expectation, and only rows that agree with each other count as evidence.
    squared = pull.square() - scatter + curvature

    def evidence(ridge: float) -> float:
        return float((squared / (curvature + ridge)).sum() - torch.log1p(curvature / ridge).sum())

    coarse = max({max(ridge, lowest) for ridge in _RIDGES}, key=evidence)
    best = max((max(coarse * 2 ** (step / 4), lowest) for step in range(-3, 4)), key=evidence)
    return best if evidence(best) > _LEAST_EVIDENCE else math.inf
