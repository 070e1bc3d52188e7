"""Platt scaling."""

import torch
from torch import Tensor, nn

from torchcal._calibrators.layer import AffineForm, Parameters
from torchcal._calibrators.logistic import Logistic
from torchcal._core.errors import check_flag
from torchcal._core.pickles import public
from torchcal._core.precision import cast_like
from torchcal._data.outputs import Output
from torchcal._data.spec import Inputs, Layout, Task


@public("torchcal")
class PlattScaler(Logistic):
    """slope * s + intercept, where s is a log-odds or a raw margin. Probabilities are turned into log-odds first.

    It is the method of Platt (1999). With under 30 mistakes it falls back towards a temperature.

    `.slope` and `.intercept` are 0-d for a binary task, and otherwise have a value for each class or label. Among
    three or more classes they are only a part of the map if `result.shrunk`, so apply the calibrator itself.

    Args:
        smooth_targets: Fit to (P + 1) / (P + 2) for the P positives and 1 / (N + 2) for the N negatives, as
            Platt did, which guards a small set against overconfidence. A score that lies far beyond all the
            rest, on the side of its label, keeps that label as its target. False is plain logistic regression, however
            few the labels are.

    The other arguments are `Calibrator`'s.

    Examples:
        >>> margins = torch.tensor([-3.0, 3.0]).repeat_interleave(40)
        >>> labels = torch.tensor([0] * 30 + [1] * 40 + [0] * 10)
        >>> PlattScaler(smooth_targets=False).fit(margins, labels).predict_proba(torch.tensor([-3.0, 3.0]))
        tensor([0.2500, 0.7500])
    """

    _kind = "platt"
    _coefficient_names = ("slope", "intercept")
    _parameter_names = (*_coefficient_names, "_learnt", "_scale")
    _setting_names = ("smooth_targets",)
    _enough_mistakes = 30
    _is_beta = False
    slope: Tensor
    intercept: Tensor

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        smooth_targets: bool = True,
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(model, task=task, inputs=inputs, class_dim=class_dim, ignore_index=ignore_index, output=output)
        self.smooth_targets = check_flag("smooth_targets", smooth_targets)

    @property
    def _is_smoothed(self) -> bool:
        return self.smooth_targets

    def _affine_form(self, layout: Layout) -> AffineForm | None:
        if layout.sigmoid:
            return AffineForm(self.slope, self.intercept)
        if layout.n_classes > 2:  # A class's log-odds against the rest are no linear function of the logits.
            return None
        # Each column gets half of the log-odds, which a softmax cannot tell from the log-probabilities of `forward`.
        return AffineForm(self.slope, torch.stack([-self.intercept, self.intercept]) / 2, centers=True)

    def _map_columns(self, scores: Tensor, parameters: Parameters) -> Tensor:
        return scores * cast_like(parameters["slope"], scores) + cast_like(parameters["intercept"], scores)
