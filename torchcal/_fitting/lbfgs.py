"""L-BFGS in float64, on the device of its starting point.

torch.optim.LBFGS takes no preconditioner, cannot tell why it stopped, and imports torch._dynamo (1.5 s) on
first use. Here the caller supplies a rough inverse Hessian, and decides when to stop.

The direction is d = -B g, with B from the last moves and changes of gradient. A step a must meet the strong Wolfe
conditions, f(x + a d) <= f(x) + 1e-4 a g . d and |g(x + a d) . d| <= 0.9 |g . d|. The expected decrease is -g . d / 2.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from torchcal._core.issues import Issue

_SUFFICIENT_DECREASE = 1e-4
_CURVATURE_CONDITION = 0.9
_VALUE_NOISE = 1e-7
_MOST_TRIALS, _MOST_ITERATIONS = 40, 500
_UNFINISHED = Issue("unfinished", "L-BFGS stopped before it converged. Check the logits for extreme values.")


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
        accepted = _line_search(objective, point, direction, slope)
        if accepted is None:
            return
        move, change = accepted.x - point.x, accepted.gradient - point.gradient
        if (curvature := float(move @ change)) > 0:
            pairs.append((move, change, curvature))
        point = accepted


def minimise(
    objective: Objective, start: Tensor, precondition: Callable[[Tensor], Tensor], enough: float, history: int = 10
) -> tuple[Tensor, Issue | None]:
    """Descend until the decrease that is still expected is under `enough`. Also gives any problem."""
    steps = descend(objective, objective(start), precondition, history)
    for point, expected_decrease in itertools.islice(steps, _MOST_ITERATIONS):
        if expected_decrease <= enough:
            return point.x, None
    # Where rounding ends the descent early, a decrease too small to matter is still convergence.
    return point.x, None if expected_decrease <= 1e-6 * point.value else _UNFINISHED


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


def _line_search(objective: Objective, start: Point, direction: Tensor, slope: float) -> Point | None:
    """The first point that meets the strong Wolfe conditions. Near the optimum values are noise, so slopes steer."""
    value, step = start.value, 1.0
    noise = _VALUE_NOISE * (1 + abs(value))
    low, low_slope, high, high_slope = 0.0, slope, math.inf, math.nan
    for _ in range(_MOST_TRIALS):
        trial = objective(start.x + step * direction)
        trial_slope = float(trial.gradient @ direction)
        decreased = trial.value <= value + _SUFFICIENT_DECREASE * step * slope + noise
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
