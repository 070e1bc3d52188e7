"""Spline scaling."""

import math

import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.intervals import between_log_odds, known_covariance, linear_ends
from torchcal._calibrators.layer import Parameters, no_interval
from torchcal._calibrators.temperature import keep_winner
from torchcal._core.errors import check_flag
from torchcal._core.log_odds import FARTHEST, as_outputs, log_sigmoid
from torchcal._core.pickles import public
from torchcal._core.precision import cast_like, is_masked, without_autocast
from torchcal._data.outputs import Output
from torchcal._data.rows import Rows
from torchcal._data.spec import Inputs, Layout, Task
from torchcal._fitting.columns import n_columns
from torchcal._fitting.solution import Solution
from torchcal._fitting.spline import fit_spline
from torchcal._fitting.spline_features import Features
from torchcal._fitting.spline_objective import SplineForm, kernel_parameters, mixed_logs
from torchcal._kernels.backends import mapping_backend
from torchcal._kernels.columns import column_scores


@public("torchcal")
class SplineScaler(Calibrator):
    """A smooth curve of each class's probability, with class biases and confusions, each shrunk as the data say.

        logit_k = a l_k + sum_j w_j bump_j(s_k) + b_k + d_k u_k + (M u)_k + (C p)_k

    l is the log-softmax at the best temperature, p = exp(l), u is l less its row mean, and s = log(p / (1 - p)).
    M and C are for 3 to 32 classes. The result is mixed with the uniform distribution at a weight of 0.5 / (n + 1),
    which bounds the loss of one confident mistake. Each group of terms has a Gaussian prior whose width the data set
    (MacKay, 1992). The memory of a fit does not grow with the number of bumps.

    Args:
        keep_order: Fit one rising curve f for all classes, logit_k = f(l_k). It never changes a prediction, or the
            ranking of a binary task's rows.

    The other arguments are `Calibrator`'s.

    Examples:
        >>> probs = torch.tensor([0.0, 0.3, 0.6, 1.0] * 400)
        >>> labels = torch.tensor([0, 0, 1, 1] * 300 + [1, 1, 0, 0] * 100)
        >>> calibrated = SplineScaler(inputs="probs").fit(probs, labels).predict_proba(probs[:4])
        >>> torch.allclose(calibrated, torch.tensor([0.25, 0.25, 0.75, 0.75]), atol=0.02)
        True
    """

    _kind = "spline"
    _parameter_names = ("scale", "offset", "smoothing", "curve", "weight")
    _setting_names = ("keep_order",)

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        keep_order: bool = False,
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(model, task=task, inputs=inputs, class_dim=class_dim, ignore_index=ignore_index, output=output)
        self.keep_order = check_flag("keep_order", keep_order)

    def _solve(self, rows: Rows) -> Solution:
        return fit_spline(rows, self.keep_order)

    def _is_costly(self, layout: Layout) -> bool:
        return True

    def _map(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        mapped = self._map_logits(self._spec.logits(outputs, layout.sigmoid), layout, parameters)
        return keep_winner(outputs.detach(), mapped) if self.keep_order and not layout.sigmoid else mapped

    def _interval(self, outputs: Tensor, calibrated: Tensor, n_errors: float) -> tuple[Tensor, Tensor]:
        layout, axis = self._locate(outputs)
        if n_columns(layout) > 1:
            raise no_interval("SplineScaler gives no intervals for several scores a row.")
        posterior = known_covariance(self._covariance)[None]
        values = self._fitted_values()

        def ends_of(odds: Tensor) -> tuple[Tensor, Tensor]:
            scaled = odds * cast_like(values["scale"], odds) + cast_like(values["offset"], odds)
            curve = Features(scaled, sigmoid=True, axis=-1, masked=False).curve(self.keep_order, None)
            return linear_ends(list(curve), posterior, n_errors)

        return between_log_odds(outputs, self._probabilities(calibrated), self._spec, axis, ends_of)

    def _map_logits(self, logits: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        shape = SplineForm.of(layout, self.keep_order)
        if shape.has_kernel and (in_one_step := _by_kernel(logits, parameters)) is not None:
            return in_one_step

        mask = is_masked(logits)
        scale, offset, smoothing, curve, weight = (
            cast_like(parameters[name], logits) for name in self._parameter_names
        )
        scores = column_scores(logits, layout.sigmoid, False) if shape.sigmoid else logits
        features = Features(scores * scale + offset, shape.sigmoid, -1, not shape.sigmoid)
        stated = None if shape.sigmoid or self.keep_order else features.probabilities()
        mapped = torch.zeros_like(scores)
        for index, values in enumerate(features.curve(self.keep_order, stated)):
            has_own = shape.sigmoid and not self.keep_order
            mapped = mapped.addcmul(values, curve[index] + weight[:, 1 + index] if has_own else curve[index])
        if self.keep_order:
            return as_outputs(mapped, mask, layout.sigmoid) if shape.sigmoid else mapped.masked_fill(mask, -math.inf)
        mapped = mapped + weight[:, 0]
        if stated is None:
            yes, no = (mixed_logs(log_sigmoid(odds), smoothing, 2) for odds in (mapped, -mapped))
            return as_outputs(yes - no, mask, layout.sigmoid)
        centred = features.centred()
        mapped = mapped.addcmul(centred, weight[:, 1])
        if shape.mixes:
            with without_autocast(logits.device):
                mapped = mapped + torch.cat([centred, stated], -1) @ weight[:, 2:].T
        possible = (~mask).to(mapped.dtype).sum(-1, keepdim=True).clamp(min=1)
        return mixed_logs(mapped.masked_fill(mask, -FARTHEST).log_softmax(-1), smoothing, possible).masked_fill(
            mask, -math.inf
        )


def _by_kernel(logits: Tensor, parameters: Parameters) -> Tensor | None:
    backend = mapping_backend(logits)
    if backend is None or not logits.is_cpu:  # Only C has the kernel, and to pack its parameters would cost launches.
        return None
    numbers = torch.stack([parameters["scale"], parameters["smoothing"]])
    packed = kernel_parameters(numbers, parameters["curve"], parameters["offset"], parameters["weight"])
    return backend.spline_mapped(logits, packed)
