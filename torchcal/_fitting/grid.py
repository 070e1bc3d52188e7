"""The temperature in one pass: sums at fixed temperatures, and an interpolant between them.

The NLL L(b) of `temperature` and its first four derivatives are summed at 21 scales b = 2^(k/2). Between the two nodes
where L' changes sign, L' is replaced by the polynomial of degree 7 that matches L' to L'''' at both. 50 bisections
find its root. The state is 147 sums, which add across batches and ranks.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import NLLOverflowError
from torchcal._fitting.lbfgs import bisect
from torchcal._fitting.temperature import SEPARABLE, TemperatureFit, converged, most_confidence
from torchcal._kernels.backends import N_TEMPERATURE_SUMS, TemperatureSums, backend_for

SCALES = tuple(2 ** (power / 2) for power in range(-12, 9))
"""b = 1/T at the nodes, rising: T runs from 64 down to 1/16."""

GRID_SIZE = len(SCALES) * N_TEMPERATURE_SUMS


def grid_sums(block: Block) -> Tensor:
    return backend_for(block).softmax_sums(block.as_softmax(), SCALES, len(SCALES), 0).flatten()


def fit_on_grid(sums: Tensor, weight: float, n_rows: float | None = None) -> TemperatureFit:
    """`n_rows` is how many independent rows the weight is worth, if not as many."""
    n_rows = weight if n_rows is None else n_rows
    if not torch.isfinite(sums).all():
        raise NLLOverflowError
    nodes = [TemperatureSums(*row) for row in (sums.reshape(len(SCALES), -1) / weight).tolist()]
    nll_before = nodes[SCALES.index(1.0)].nll

    def at_node(index: int, problem: str) -> TemperatureFit:
        return TemperatureFit(SCALES[index], nll_before, nodes[index].nll, problem)

    if nodes[-1].shortfall == 0:
        modest = [index for index, node in enumerate(nodes) if node.confidence <= most_confidence(n_rows)]
        return at_node(max(modest, default=0), SEPARABLE)
    above = next((index for index, node in enumerate(nodes) if node.slope > 0), None)
    if above is None or above == 0:
        end = -1 if above is None else 0
        return at_node(
            end,
            f"The best temperature lies {'below' if end else 'above'} the one-pass grid, whose end, "
            f"T = {1 / SCALES[end]:g}, was returned. Check that the labels are not misaligned; to fit any T, "
            "raise max_memory or store the logits with torchcal.write_shards.",
        )

    low, high = SCALES[above - 1], SCALES[above]
    slope = _hermite(_derivatives(nodes[above - 1], low, high - low), _derivatives(nodes[above], high, high - low))
    root = bisect(lambda position: sum(c * position**i for i, c in enumerate(slope)) < 0, 0.0, 1.0, steps=50)
    nll_after = nodes[above - 1].nll + sum(c * root ** (i + 1) / (i + 1) for i, c in enumerate(slope))
    return converged(low + root * (high - low), nll_before, nll_after, nodes[above], high, n_rows)


def _derivatives(node: TemperatureSums, scale: float, width: float) -> list[float]:
    """The NLL's first four derivatives in the position between two nodes."""
    relative = (node.slope, node.curvature, node.third, node.fourth)
    return [value * (width / scale) ** order for order, value in enumerate(relative, start=1)]


def _hermite(at_zero: list[float], at_one: list[float]) -> list[float]:
    """The coefficients, lowest power first, of the polynomial with this value and these derivatives at 0 and at 1."""
    count = len(at_zero)
    conditions = [
        [math.perm(power, order) * end ** max(power - order, 0) for power in range(2 * count)]
        for end in (0, 1)
        for order in range(count)
    ]
    return [float(c) for c in np.linalg.solve(np.array(conditions, dtype=float), np.array(at_zero + at_one))]
