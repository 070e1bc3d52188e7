"""L-BFGS in float64, on the device of its starting point.

torch.optim.LBFGS takes no preconditioner, cannot tell why it stopped, and imports torch._dynamo (1.5 s) on
first use. Here the caller supplies a rough inverse Hessian, and decides when to stop.

The direction is d = -B g, with B from the last moves and changes of gradient. A step a must meet the strong Wolfe
conditions, f(x + a d) <= f(x) + 1e-4 a g . d and |g(x + a d) . d| <= 0.9 |g . d|. The expected decrease is -g . d / 2.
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
    objective: Objective, point: Point, precondition: Callable[[Tensor], Tensor], history: int = 10
) -> Iterator[tuple[Point, float]]:
    """Yield each iterate, the start included, with the further decrease that the quadratic model expects.

    Ends when no step makes progress. The objective should be a mean, with rounding of about float32's.
    """
    pairs: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=history)
    while True:
        direction = -_inverse_hessian_times(point.gradient, pairs, precondition)
        slope = float(point.gradient @ direction)
        yield point, -slope / 2
        if not slope < 0:
            return
        accepted = _step_along(objective, point, direction, slope)
        if accepted is None:
            return
        move, change = accepted.x - point.x, accepted.gradient - point.gradient
        if (curvature := float(move @ change)) > 0:
            pairs.append((move, change, curvature))
        point = accepted


def _inverse_hessian_times(
    gradient: Tensor, pairs: deque[tuple[Tensor, Tensor, float]], precondition: Callable[[Tensor], Tensor]
) -> Tensor:
    result, shares = gradient.clone(), []
    for move, change, curvature in reversed(pairs):
        shares.append(move @ result / curvature)
        result.addcmul_(change, shares[-1], value=-1)
    result = precondition(result)
    if pairs:
        _, change, curvature = pairs[-1]
        result *= curvature / (change @ precondition(change))
    for (move, change, curvature), share in zip(pairs, reversed(shares), strict=True):
        result.addcmul_(move, share - change @ result / curvature)
    return result


def _step_along(objective: Objective, start: Point, direction: Tensor, slope: float) -> Point | None:
    trial = start

    def along(step: float) -> tuple[float, float]:
        nonlocal trial
        trial = objective(start.x + step * direction)
        return trial.value, float(trial.gradient @ direction)

    return None if line_search(along, start.value, slope, 1.0) is None else trial


def line_search(along: Callable[[float], tuple[float, float]], value: float, slope: float, step: float) -> float | None:
    """The last step tried, once it meets the strong Wolfe conditions. `along` gives the value and slope at a step.

    Near the optimum values drown in noise, so slopes steer.
    """
    noise = _VALUE_NOISE * (1 + abs(value))
    low, low_slope, high, high_slope = 0.0, slope, math.inf, math.nan
    for _ in range(_MOST_TRIALS):
        trial_value, trial_slope = along(step)
        decreased = trial_value <= value + _SUFFICIENT_DECREASE * step * slope + noise
        if decreased and abs(trial_slope) <= -_CURVATURE_CONDITION * slope:
            return step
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
