"""What the calibrators that give intervals share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchcal._core.errors import RefusalError
from torchcal._core.issues import argument
from torchcal._core.log_odds import FARTHEST
from torchcal._core.precision import HOST, cast_like
from torchcal._data.spec import Spec
from torchcal._kernels.columns import column_scores


def known_covariance(stored: list[Any] | None) -> Tensor:
    if stored is None:
        raise RefusalError(
            "no_interval",
            "This calibrator does not know how sure it is. Its values were given, or stored before version 0.4; or its "
            "fit had outputs at chance, fewer than 8 groups, or weights that are whole numbers and came without "
            f"{argument('weighting')}. Fit it again, on rows that are none of these.",
        )
    return torch.tensor(stored, dtype=torch.float64, device=HOST)


def linear_ends(features: list[Tensor], posterior: Tensor, n_errors: float) -> tuple[Tensor, Tensor]:
    """The interval of (..., C) log-odds that are linear in these features and a last one of 1.

    `posterior` is (C, 1 + F, F): the means of the coefficients, and below them their covariance.
    """
    values = torch.stack([*features, torch.ones_like(features[0])], -1)
    means, covariance = posterior[:, 0], posterior[:, 1:]
    middle = (values * cast_like(means, values)).sum(-1)

    # A sum of squares loses no digits in float32, as a quadratic form would.
    variances, directions = torch.linalg.eigh(covariance)
    roots = directions * variances.clamp(min=0).sqrt()[:, None]
    deviations = (values[..., None] * cast_like(roots, values)).sum(-2)
    reach = n_errors * deviations.square().sum(-1).sqrt()
    return middle - reach, middle + reach


def between_log_odds(
    outputs: Tensor, served: Tensor, spec: Spec, axis: int | None, ends_of: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The interval of yes-or-no outputs, which holds the `served` probabilities.

    `ends_of` takes the raw (..., C) log-odds, and gives the lowest and the highest calibrated ones.
    """
    assert spec.layout is not None
    sigmoid = spec.layout.sigmoid
    rows = outputs[..., None] if axis is None else outputs.movedim(axis, -1)
    odds = column_scores(spec.logits(rows, sigmoid), sigmoid, False)
    is_masked = odds.abs() >= FARTHEST / 2  # A mask leaves no doubt.
    low, high = (torch.where(is_masked, odds, end) for end in ends_of(odds.masked_fill(is_masked, 0)))
    if not sigmoid:  # Of two classes, the first is likeliest where the second is least likely.
        low, high = torch.cat([-high, low], -1), torch.cat([-low, high], -1)
    low, high = (end[..., 0] if axis is None else end.movedim(-1, axis) for end in (low, high))
    return torch.minimum(low.sigmoid(), served), torch.maximum(high.sigmoid(), served)
