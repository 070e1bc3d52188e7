"""What a back end computes. Every function takes a softmax block of logits and reads nothing back."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from torchcal._core.block import Block


class TemperatureSums(NamedTuple):
    """Sums over rows at one scale b = 1/T, with y = b (z - max z) and q = softmax(y).

    `slope` to `fourth` are the derivatives of the NLL in r, where the scale is b (1 + r).
    From `curvature` on, they are the cumulants of y under q.
    """

    nll: float
    slope: float
    curvature: float
    third: float
    fourth: float
    confidence: float
    shortfall: float
    """-y of the true class: 0 only if every prediction is right."""


N_TEMPERATURE_SUMS = len(TemperatureSums._fields)


class RowScores(NamedTuple):
    confidence: Tensor
    correct: Tensor
    """The target probability of the first class that has the top score."""
    nll: Tensor


class Backend(Protocol):
    def temperature_sums(self, block: Block, scales: Sequence[float], baseline: bool) -> Tensor:
        """`TemperatureSums` of each scale in turn, then with `baseline` the NLL at scale 1. Float64."""

    def vector_sums(self, block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
        """The NLL of `weight * u + bias`, then its gradients in weight and in bias. Float64, 1 + 2K."""

    def row_scores(self, block: Block, scale: float) -> RowScores:
        """What metrics need of each row of `scale * z`."""


def correctness(block: Block, predictions: Tensor) -> Tensor:
    if block.soft:
        return block.labels.gather(1, predictions[:, None])[:, 0]
    return (predictions == block.labels).float()
