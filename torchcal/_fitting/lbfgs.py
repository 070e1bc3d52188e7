"""L-BFGS on the host, in float64.

torch.optim.LBFGS takes no preconditioner, cannot tell why it stopped, and imports torch._dynamo (1.5 s) on
first use. Here the caller supplies the diagonal curvature, and decides when to stop.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

_SUFFICIENT_DECREASE = 1e-4
_CURVATURE_CONDITION = 0.9
_VALUE_NOISE = 1e-7
_MOST_TRIALS = 40


class Point(NamedTuple):
    x: Tensor
    value: float
    gradient: Tensor


Objective = Callable[[Tensor], Point]


def descend(
    objective: Objective, point: Point, inverse_curvature: Tensor, history: int = 10, longest_step: float = math.inf
) -> Iterator[tuple[Point, float]]:
    """Yield each iterate, the start included, with the further decrease that the quadratic model expects.

    Ends when no step makes progress. The objective should be a mean, with rounding of about float32's.
    """
    pairs: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=history)
    while True:
        direction = -_inverse_hessian_times(point.gradient, pairs, inverse_curvature)
        slope = float(point.gradient @ direction)
        yield point, -slope / 2
        if not slope < 0:
            return
        first_step = 1.0 if longest_step == math.inf else min(1.0, longest_step / float(direction.abs().max()))
        accepted = _line_search(objective, point, direction, slope, first_step)
        if accepted is None:
            return
        move, change = accepted.x - point.x, accepted.gradient - point.gradient
        if (curvature := float(move @ change)) > 0:
            pairs.append((move, change, curvature))
        point = accepted


def _inverse_hessian_times(
    gradient: Tensor, pairs: deque[tuple[Tensor, Tensor, float]], inverse_curvature: Tensor
) -> Tensor:
    result, shares = gradient.clone(), []
    for move, change, curvature in reversed(pairs):
        shares.append(float(move @ result) / curvature)
        result.sub_(change, alpha=shares[-1])
    result *= inverse_curvature
    if pairs:
        _, change, curvature = pairs[-1]
        result *= curvature / float(change @ (change * inverse_curvature))
    for (move, change, curvature), share in zip(pairs, reversed(shares), strict=True):
        result.add_(move, alpha=share - float(change @ result) / curvature)
    return result


def _line_search(objective: Objective, start: Point, direction: Tensor, slope: float, step: float) -> Point | None:
    """A step that meets the strong Wolfe conditions. Near the optimum values drown in noise, so slopes steer."""
    noise = _VALUE_NOISE * (1 + abs(start.value))
    low, low_slope, high, high_slope = 0.0, slope, math.inf, math.nan
    for _ in range(_MOST_TRIALS):
        trial = objective(start.x + step * direction)
        trial_slope = float(trial.gradient @ direction)
        decreased = trial.value <= start.value + _SUFFICIENT_DECREASE * step * slope + noise
        if decreased and abs(trial_slope) <= -_CURVATURE_CONDITION * slope:
            return trial
        if decreased and trial_slope < 0:
            low, low_slope = step, trial_slope
        else:
            high, high_slope = step, trial_slope
        if high == math.inf:
            step *= 2
        else:
            secant = low_slope / (low_slope - high_slope) if high_slope > 0 else 0.5
            step = low + (high - low) * min(max(secant, 0.1), 0.9)
    return None


def bisect(is_below: Callable[[float], bool], low: float, high: float, steps: int) -> float:
    """The last point found at which a condition, true at `low` and false at `high`, still holds."""
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (middle, high) if is_below(middle) else (low, middle)
    return low
