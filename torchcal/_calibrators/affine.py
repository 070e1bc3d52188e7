"""What vector and matrix scaling share."""

import math
from typing import ClassVar, Literal

from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator, Parameters, like
from torchcal._core.errors import check_choice, check_number
from torchcal._data.layout import Inputs, Layout, Task
from torchcal._data.source import Source
from torchcal._fitting.affine import fit_affine
from torchcal._fitting.solution import Solution


class AffineScaler(Calibrator):
    _parameter_names = ("weight", "bias")
    _setting_names = ("penalty", "center")
    _mixes_classes: ClassVar[bool]
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        penalty: float | Literal["auto"] = "auto",
        center: bool = True,
        task: Task | None = None,
        inputs: Inputs = "logits",
        class_dim: int | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        super().__init__(model, task=task, inputs=inputs, class_dim=class_dim, ignore_index=ignore_index)
        if isinstance(penalty, str) and penalty != "auto":
            raise ValueError(f'penalty must be "auto" or a non-negative number, but is {penalty!r}.')
        check_choice("center", center, (True, False))
        self.penalty = penalty if isinstance(penalty, str) else check_number("penalty", penalty, allow_zero=True)
        self.center = bool(center)

    def _centers(self, layout: Layout) -> bool:
        # Shifting a row means nothing to a softmax, but changes independent logits.
        return self.center and not layout.independent

    def _solve(self, source: Source) -> Solution:
        penalty = None if isinstance(self.penalty, str) else self.penalty
        return fit_affine(source, penalty, self._centers(source.layout), self._mixes_classes)

    def _map(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        logits = self._as_logits(outputs, layout)
        mask = logits == -math.inf
        features = logits.masked_fill(mask, 0)
        if self._centers(layout):
            possible = (~mask).to(logits.dtype).sum(-1, keepdim=True).clamp(min=1)
            features = (features - features.sum(-1, keepdim=True) / possible).masked_fill(mask, 0)
        weighted = self._weigh(features, like(parameters["weight"], logits))
        return (weighted + like(parameters["bias"], logits)).masked_fill(mask, -math.inf)

    def _weigh(self, features: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError
