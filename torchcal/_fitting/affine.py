"""Fits vector and matrix scaling: temperature first, then L-BFGS on what the data justify adding to it.

With logits W u + b and p = softmax(W u + b), it minimises

    L = -sum_i w_i log p_i[c_i] + sum_g ridge_g |x_g|^2 / 2
    dNLL/db = sum_i w_i (p_i - y_i),    dNLL/dW = sum_i w_i (p_i - y_i) u_i^T, of which a vector keeps the diagonal

The groups x_g (biases, slopes, cross terms) are 0 at the fitted temperature: see `affine_objective`. Each ridge r
maximises Laplace's approximation to the marginal likelihood m, from the gradients g and diagonal curvatures h at 0:

    2 log m(r) = sum_j g_j^2 / (h_j + r) - log(1 + h_j / r)

L-BFGS stops once the decrease that it still expects is under 1e-8 of L (1e-11 with a fixed penalty).
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.design_effect import light_weights
from torchcal._core.issues import Issue
from torchcal._core.precision import HOST, moved, upcast, work_dtype
from torchcal._data.rows import Rows
from torchcal._fitting.affine_objective import AffineObjective, Groups
from torchcal._fitting.lbfgs import Point, descend
from torchcal._fitting.solution import Solution
from torchcal._fitting.temperature import WORSE_THAN_CHANCE, fit_temperature

BYTES_PER_MATRIX_ENTRY = 8 * 48
"""The solver's float64 copies of the matrix: its history, gradients, curvature and centres."""

_ROUNDS = 3
_ROUGH_TOLERANCE = 1e-5
_TOLERANCE = 1e-8
_FIXED_PENALTY_TOLERANCE = 1e-11
_MOST_ITERATIONS = 2000
_SEPARATED_NLL = 1e-6
_OFFSET_DEVIANCE = 10
_LONE_RIDGE = 1 / 3**2
"""A prior of 3 logits, which hardly shrinks a bias that is beyond doubt."""

_SEPARATED = Issue(
    "separable",
    "The map separates the calibration rows perfectly, so the NLL has no finite optimum and the result is "
    'overconfident. Use penalty="auto", or more data.',
)
_UNFINISHED = Issue(
    "unfinished", 'L-BFGS stopped before it converged. Use penalty="auto" or a larger penalty, or TemperatureScaler.'
)


class _State(NamedTuple):
    groups: Groups
    nll: float
    problem: Issue | None


def fit_affine(rows: Rows, penalty: float | None, center: bool, matrix: bool, recentre: bool = True) -> Solution:
    """`penalty=None` chooses a ridge weight for each group of parameters from the data."""
    width, counts = rows.layout.n_classes, rows.counts
    base = fit_temperature(rows)
    # A class bias can hide a good model, and more parameters can fix that. No errors at all, they cannot.
    hopeful = base.problem in (None, WORSE_THAN_CHANCE)
    scale = base.scale * (1e3 if base.problem == WORSE_THAN_CHANCE else 1)
    weight = torch.full((width,), base.scale, dtype=torch.float64, device=HOST)
    bias, mixing, nll, problem = torch.zeros_like(weight), None, base.nll_after, base.problem

    if hopeful:
        objective = AffineObjective(rows, scale, center, matrix and width > 1, penalised=penalty != 0)
        if base.problem is None:  # The sum over classes overstates it many times, since their logits move together.
            objective.curvature["scale"].fill_(base.curvature * counts.weight)
        state = _fit_automatic(objective) if penalty is None else _fit_fixed(objective, penalty)
        candidate = objective.coefficients(state.groups)
        flipped = base.problem is not None and float(candidate[0].mean()) <= 0
        found, to_beat = state.nll, nll
        if objective.hides_classes:  # Giving them back their share costs something on these rows.
            found, to_beat = float(objective.sums(*candidate)[0]) / rows.counts.weight, base.nll_before
        if (found < to_beat or state.problem is not None) and not flipped:
            weight, bias, nll, problem = candidate[0].cpu(), candidate[1].cpu(), found, state.problem
            mixing = None if candidate[2] is None else candidate[2].cpu()
    if matrix:
        weight = torch.diag(weight) + (0 if mixing is None else mixing)
    # What a second fit must gain to pay for an offset of each class. Of a vocabulary that is often more than the NLL.
    least_gain = (_OFFSET_DEVIANCE / 2 + width) * counts.row_weight * counts.dependence / counts.weight
    if hopeful and recentre and penalty is None and nll > least_gain and (offsets := objective.offsets()) is not None:
        other = _fit_without(offsets, objective, matrix)
        if other.problem is None and nll - other.nll_after > least_gain:
            return replace(other, nll_before=base.nll_before)
    caveats = base.caveats if nll > 0.99 * base.nll_after else ()
    if penalty is None and counts.weighting == "frequency" and counts.weight < counts.n_samples / 10:
        caveats += (light_weights(),)
    return Solution({"weight": weight, "bias": bias}, base.nll_before, nll, problem, caveats)


def less_offsets(rows: Rows, offsets: Tensor) -> Rows:
    def shifted(block: Block) -> Block:
        shift = moved(offsets.to(work_dtype(block.scores.dtype)), block.scores.device)
        return block.with_logits(upcast(block.scores).sub_(shift))

    return rows.map(shifted, same_counts=True)


def _fit_without(offsets: Tensor, objective: AffineObjective, matrix: bool) -> Solution:
    """The penalty shrinks towards a temperature on the logits less their offsets, which then join the bias."""
    rows = less_offsets(objective.rows, offsets)
    found = fit_affine(rows, None, objective.center, matrix, recentre=False)
    weight, shift = found.parameters["weight"], (offsets - objective.center * offsets.mean()).cpu()
    bias = found.parameters["bias"] - (weight @ shift if matrix else weight * shift)
    # Masks make a row's mean differ from that of the offsets, so the NLL is measured anew.
    diagonal = weight.diagonal() if matrix else weight
    mixing = weight - diagonal.diag() if "mixing" in objective.curvature else None
    nll = float(objective.sums(diagonal, bias, mixing)[0]) / rows.counts.weight
    return replace(found, parameters={"weight": weight, "bias": bias}, nll_after=nll)


def _zeros(objective: AffineObjective, names: list[str]) -> Groups:
    return {name: torch.zeros_like(objective.curvature[name]) for name in names}


def _fit_fixed(objective: AffineObjective, penalty: float) -> _State:
    groups = _zeros(objective, list(objective.curvature))
    return _solve(objective, groups, dict.fromkeys(groups, 0.0), _FIXED_PENALTY_TOLERANCE, penalty)


def _fit_automatic(objective: AffineObjective) -> _State:
    width = objective.width
    # Without this floor, noise in K^2 gradients passes for a signal when rows are few.
    lowest = {"mixing": width * (width - 1) / 4}
    fixed = {"scale": 0.0}
    groups, ridges = _zeros(objective, ["scale"]), dict(fixed)
    n_rounds = _ROUNDS + ("mixing" in objective.scatter)
    for round_number in range(n_rounds):
        # Mixing waits two rounds, so that it is not credited with what a bias explains.
        names = [name for name in objective.scatter if name != "mixing" or round_number > 1]
        groups = _zeros(objective, names) | groups
        _, _, gradients = objective(groups)
        if round_number == 0 and objective.add_lone_biases(gradients["bias"]):
            groups |= _zeros(objective, ["lone bias"])
            fixed["lone bias"] = _LONE_RIDGE * objective.rows.counts.row_weight
        previous, ridges = ridges, dict(fixed)
        for name in names:
            free, curvature = objective.free[name], objective.curvature[name]
            pull = curvature * groups[name] - gradients[name]
            reach = float(curvature.mean() / objective.curvature["bias"].mean().clamp(min=1e-300)) ** 0.5
            # In units of independent rows.
            effect = objective.design_effect[name] * (dependence := objective.rows.counts.dependence)
            sums = pull[free] / effect, curvature[free] / effect, objective.scatter[name][free] * dependence / effect**2
            ridge = effect * choose_ridge(*sums, 0.0 if name in lowest else reach, lowest.get(name, 0.0))
            if ridge < math.inf:
                ridges[name] = ridge
        groups = {name: groups[name] for name in ridges}
        settled = ridges == previous and len(names) == len(objective.scatter)
        if settled or round_number == n_rounds - 1:
            break
        # Passes are cheap until mixing joins, so the others are settled before it does.
        is_cheap = "mixing" in objective.scatter and round_number == 1
        groups = _solve(objective, groups, ridges, 10 * _TOLERANCE if is_cheap else _ROUGH_TOLERANCE).groups
    return _solve(objective, groups, ridges, _TOLERANCE)


def _solve(
    objective: AffineObjective, start: Groups, ridges: dict[str, float], tolerance: float, plain_ridge: float = 0.0
) -> _State:
    """Minimise the mean penalised NLL until the decrease still expected is `tolerance` times its value."""
    weight = objective.rows.counts.weight
    sizes = [values.numel() for values in start.values()]

    def pack(groups: Groups) -> Tensor:
        return torch.cat([groups[name].flatten() for name in start])

    def unpack(x: Tensor) -> Groups:
        return {name: part.view_as(start[name]) for name, part in zip(start, x.split(sizes), strict=True)}

    def filled(values: dict[str, float]) -> Tensor:
        return pack({name: torch.full_like(start[name], values[name]) for name in start})

    ridge, nll_at = filled(ridges), {}

    def evaluate(x: Tensor) -> Point:
        nll, value, gradients = objective(unpack(x), plain_ridge)
        shrink = ridge * x
        point = Point(x, (value + float(shrink @ x) / 2) / weight, (pack(gradients) + shrink) / weight)
        nll_at[point.value] = nll / weight
        return point

    units = {
        "scale": 0.0,
        "bias": 1.0,
        "lone bias": 1.0,
        "diagonal": objective.base_scale**2,
        "mixing": objective.base_scale**2,
    }
    curvature = pack(objective.curvature) + ridge + plain_ridge * filled(units)
    inverse_curvature = weight / (curvature + 1e-6 * weight / objective.width)
    history = 10 if len(ridge) > 20_000 else 40
    steps = descend(evaluate, evaluate(pack(start)), inverse_curvature.mul, history)
    problem: Issue | None = _UNFINISHED
    for point, expected_decrease in itertools.islice(steps, _MOST_ITERATIONS):
        if point.value < _SEPARATED_NLL:
            return _State(unpack(point.x), nll_at[point.value], _SEPARATED)
        # Where rounding ends the descent early, a decrease too small to matter is still convergence.
        problem = None if expected_decrease <= max(tolerance, _TOLERANCE) * point.value else _UNFINISHED
        if expected_decrease <= tolerance * point.value:
            break
    return _State(unpack(point.x), nll_at[point.value], problem)


_RIDGES = [2.0**power for power in range(-6, 31)]
_LEAST_GAIN = 1.0
_CAUTION = 6.0


def choose_ridge(pull: Tensor, curvature: Tensor, scatter: Tensor, reach: float, lowest: float = 0.0) -> float:
    """The weight under which the data are likeliest; infinite if the group does not earn its place.

    `pull` and `curvature` are the summed loss's gradient and diagonal curvature with the group at 0, and
    `scatter` is the sum of the rows' squared gradients. `reach` is how far a unit of the group moves a logit.
    """
    # One confident mistake pulls hard where there is no curvature. So each row's product with itself is
    # replaced by its expectation, and only rows that agree with each other count.
    squared = pull.square() - scatter + curvature

    def likeliest(ridges: list[float]) -> tuple[float, float]:
        gain = [(squared / (curvature + ridge)).sum() - torch.log1p(curvature / ridge).sum() for ridge in ridges]
        return max(zip(torch.stack(gain).tolist(), ridges, strict=True))

    _, coarse = likeliest(sorted({max(ridge, lowest) for ridge in _RIDGES}))
    gain, best = likeliest([max(coarse * 2 ** (step / 4), lowest) for step in range(-3, 4)])
    # A large correction does the most harm if it is wrong, so it must gain more.
    return best if gain > _LEAST_GAIN + _CAUTION * reach / math.sqrt(best) else math.inf
