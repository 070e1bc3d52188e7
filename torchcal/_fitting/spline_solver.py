"""Solves for a spline: a softmax regression with a Gaussian prior on each group of coefficients, set by the data.

It minimises NLL(x) + sum_g ridge_g |x_g|^2 / 2, with the NLL summed over independent rows. Between runs of L-BFGS each
ridge moves to where the Laplace approximation to the marginal likelihood is highest (MacKay, 1992), held near its
default 1 / sigma^2 by h = 0.2 degrees of freedom:

    ridge_g = (gamma_g + h) / (|x_g|^2 + h sigma_g^2),    gamma_g = sum_i 1 - ridge_g [(H + ridges)^-1]_ii

The fit stops once the decrease that L-BFGS still expects is a small part of one nat.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.issues import Issue
from torchcal._fitting.lbfgs import Point, minimise
from torchcal._fitting.spline_coefficients import Coefficients
from torchcal._fitting.spline_objective import Curvature, SplineObjective

_HYPERPRIOR = 0.2
_ROUNDS, _RIDGE_UPDATES = 5, 4
_ROUGH_NATS, _FINAL_NATS = 0.02, 0.002
"""The decrease that may be left after an early round, and after the last."""
_COEFFICIENTS_PER_TOLERANCE = 100
"""Each so many coefficients may leave that much again."""
_HISTORY = 20


class Evaluation(NamedTuple):
    """Sums over independent rows."""

    x: Tensor
    nll: float
    gradient: Tensor
    smoothed_nll: float
    """After mixing with the uniform distribution."""


class Optimum(NamedTuple):
    at: Evaluation
    curvature: Curvature
    """Of the NLL in x, from the start of the last round."""
    problem: Issue | None


class Likelihood:
    """The NLL as a function of x. It remembers the last point, which each round begins by asking for again."""

    def __init__(self, objective: SplineObjective, coefficients: Coefficients, smoothing: float) -> None:
        self.objective, self.coefficients, self._smoothing = objective, coefficients, smoothing
        counts = objective.rows.counts
        self.unit = counts.row_weight * counts.dependence
        """The weight of one independent row."""
        self.n_rows = counts.weight / self.unit
        self._last: Evaluation | None = None

    def __call__(self, x: Tensor) -> Evaluation:
        if self._last is None or self._last.x is not x:
            curve, weight, jacobian = self.coefficients.unpack(x)
            nll, smoothed_nll, by_curve, by_weight = self.objective.gradient(curve, weight, self._smoothing)
            if not math.isfinite(nll):  # A step went too far, and the line search must take it back.
                nll = math.inf
            gradient = torch.cat([by_curve @ jacobian, by_weight.flatten()])
            self._last = Evaluation(x, nll / self.unit, gradient / self.unit, smoothed_nll / self.unit)
        return self._last


class _Inverse:
    """Of a `Curvature` plus ridges, through the Schur complement of the classes' own blocks."""

    def __init__(self, curvature: Curvature, ridges: Tensor) -> None:
        shared, cross, own = curvature
        self._n_shared = len(shared)
        # The sums have float32's rounding, which must not make the matrix indefinite.
        ridges = ridges + 1e-5 * torch.cat([shared.diagonal(), own.diagonal(dim1=1, dim2=2).flatten()])
        shared_ridges, own_ridges = ridges[: len(shared)], ridges[len(shared) :].view(own.shape[:2])
        self._own = torch.linalg.inv(own + own_ridges.diag_embed())
        self._coupling = (self._own @ cross).flatten(0, 1)
        self._shared = torch.linalg.inv(shared + shared_ridges.diag() - cross.flatten(0, 1).T @ self._coupling)

    def __call__(self, vector: Tensor) -> Tensor:
        shared, own = vector[: self._n_shared], vector[self._n_shared :]
        shared = self._shared @ (shared - own @ self._coupling)
        by_class = own.view(len(self._own), 1, self._own.shape[1])
        own = (self._own * by_class).sum(2).flatten() - self._coupling @ shared
        return torch.cat([shared, own])

    def diagonal(self) -> Tensor:
        through_shared = (self._coupling @ self._shared * self._coupling).sum(1)
        return torch.cat([self._shared.diagonal(), self._own.diagonal(dim1=1, dim2=2).flatten() + through_shared])


def solve(likelihood: Likelihood) -> Optimum:
    coefficients, objective = likelihood.coefficients, likelihood.objective
    x, ridges = coefficients.zeros, coefficients.first_ridges()
    for round_number in range(_ROUNDS):
        curve, weight, jacobian = coefficients.unpack(x)
        if round_number < 2 or not objective.is_large:  # On many rows it has settled by then, and is costly.
            found = objective.curvature(curve, weight, is_rough=round_number == 0)  # The first sets no ridge.
            shared, cross, own = (part / likelihood.unit for part in found)
        curvature = Curvature(jacobian.T @ shared @ jacobian, cross @ jacobian, own)
        if round_number > 0:
            ridges = _likelier_ridges(ridges, likelihood(x), curvature, coefficients)
        nats = _FINAL_NATS if round_number == _ROUNDS - 1 else _ROUGH_NATS
        x, problem = _descend(likelihood, x, ridges, curvature, nats * (1 + len(x) / _COEFFICIENTS_PER_TOLERANCE))
    return Optimum(likelihood(x), curvature, problem)


def _likelier_ridges(ridges: Tensor, at: Evaluation, curvature: Curvature, coefficients: Coefficients) -> Tensor:
    """MacKay's updates on the NLL's quadratic, which need no pass over the rows."""
    groups, variances = coefficients.groups, coefficients.variances
    for _ in range(_RIDGE_UPDATES):
        inverse = _Inverse(curvature, ridges)
        optimum = at.x - inverse(at.gradient + ridges * at.x)
        freedom = groups.bincount((1 - ridges * inverse.diagonal()).clamp(min=0), len(variances))
        size = groups.bincount(optimum.square(), len(variances))
        ridges = ((freedom + _HYPERPRIOR) / (size + _HYPERPRIOR * variances))[groups]
    return ridges


def _descend(
    likelihood: Likelihood, start: Tensor, ridges: Tensor, curvature: Curvature, nats: float
) -> tuple[Tensor, Issue | None]:
    """L-BFGS on the mean penalised NLL, until it expects to gain less than so many `nats` on all rows."""
    n_rows, inverse = likelihood.n_rows, _Inverse(curvature, ridges)

    def penalised(x: Tensor) -> Point:
        at, pull = likelihood(x), ridges * x
        return Point(x, (at.nll + float(pull @ x) / 2) / n_rows, (at.gradient + pull) / n_rows)

    return minimise(penalised, start, lambda vector: n_rows * inverse(vector), nats / n_rows, _HISTORY)
