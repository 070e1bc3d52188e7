"""What vector and matrix scaling share."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.layer import AffineForm, Parameters
from torchcal._core.errors import check_flag
from torchcal._core.log_odds import FARTHEST
from torchcal._core.precision import is_free_to_read, is_masked
from torchcal._data.outputs import Output
from torchcal._data.rows import Rows
from torchcal._data.spec import Inputs, Layout, Task
from torchcal._fitting.affine import fit_affine
from torchcal._fitting.shrinkage import Penalty, check_penalty
from torchcal._fitting.solution import Solution
from torchcal._kernels.backends import Backend, mapping_backend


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
        penalty: Penalty = "auto",
        center: bool = True,
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(model, task=task, inputs=inputs, class_dim=class_dim, ignore_index=ignore_index, output=output)
        self.penalty = check_penalty(penalty)
        self.center = check_flag("center", center)

    def _centers(self, layout: Layout) -> bool:
        # Shifting a row means nothing to a softmax, but changes independent logits.
        return self.center and not layout.sigmoid

    def _solve(self, rows: Rows) -> Solution:
        return self._fit_affine(rows, self._mixes_classes)

    def _fit_affine(self, rows: Rows, matrix: bool) -> Solution:
        penalty = None if isinstance(self.penalty, str) else self.penalty
        return fit_affine(rows, penalty, self._centers(rows.layout), matrix)

    def _map_outputs(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        backend = mapping_backend(outputs)
        if backend is not None and self._spec.inputs == "logits" and not layout.sigmoid:
            mapped = self._shortcut(backend, outputs, parameters)
            if mapped is not None:
                return mapped
        return super()._map_outputs(outputs, layout, parameters)

    def _shortcut(self, backend: Backend, logits: Tensor, values: Parameters) -> Tensor | None:
        """The back end's own form of the map."""
        raise NotImplementedError

    def _affine_form(self, layout: Layout) -> AffineForm:
        return AffineForm(self.weight, self.bias, self._centers(layout))

    def _map(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        as_given = self._spec.inputs == "logits" and outputs.dtype in (torch.float32, torch.float64)
        logits, centers = outputs if as_given else self._spec.logits(outputs, layout.sigmoid), self._centers(layout)
        if is_free_to_read(logits) and logits.numel():
            totals = logits.sum(-1, True)
            if totals.min().item() > -FARTHEST:  # No row has a mask.
                return self._affine(logits.sub(totals, alpha=1 / logits.shape[-1]) if centers else logits, parameters)
        mask = is_masked(logits)
        features = logits.masked_fill(mask, 0)
        if centers:
            possible = (logits.shape[-1] - mask.sum(-1, keepdim=True, dtype=logits.dtype)).clamp(min=1)
            features = (features - features.sum(-1, keepdim=True) / possible).masked_fill(mask, 0)
        return self._affine(features, parameters).masked_fill(mask, -math.inf)

    def _affine(self, features: Tensor, parameters: Parameters) -> Tensor:
        raise NotImplementedError
