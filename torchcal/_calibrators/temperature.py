"""Temperature scaling."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.intervals import known_covariance
from torchcal._calibrators.layer import AffineForm, Parameters
from torchcal._core.block import Block
from torchcal._core.errors import check_number
from torchcal._core.issues import Issue
from torchcal._core.linear_logits import LinearLogits
from torchcal._core.pickles import public
from torchcal._core.precision import HOST, cast_like, is_free_to_read
from torchcal._core.unstated import Unstated
from torchcal._data.outputs import Output
from torchcal._data.rows import Rows
from torchcal._data.spec import Inputs, Layout, Task
from torchcal._fitting.chance import one_outcome
from torchcal._fitting.curve_rows import ReadyRows
from torchcal._fitting.screening import screened_temperature
from torchcal._fitting.shrinkage import Penalty, check_penalty
from torchcal._fitting.solution import Solution
from torchcal._fitting.stated import as_sentinels
from torchcal._fitting.temperature import variance_of_log
from torchcal._kernels.backends import MapForm, backend_for, mapping_backend

_ANY_SHAPE = Layout("binary", 1)
_ONE_OUTCOME = Issue(
    "missing_classes",
    "Every calibration row has the same outcome, and the others are missing. That is sound for pairs with the winner "
    "first, as a reward model's margins are, since T treats both sides alike. Otherwise use data with every outcome.",
)


@public("torchcal")
class TemperatureScaler(Calibrator):
    """z / T, with the T that minimises the NLL. It never changes a prediction.

        T = argmin -mean log softmax(z / T)[label]

    The result has the shape of the logits z, and `LinearLogits` come back as such. See [Guo et al., 2017](https://arxiv.org/abs/1706.04599).

    Args:
        temperature: A known T. The scaler can then be used without a fit, and a fit starts from it.
        penalty: "auto" shrinks T towards 1 where the labels leave it unsure, and `result.shrunk` says if it did. Where
            log T is known to 12.5% or better, T is the plain optimum. 0 always gives that. Another number l adds
            l / 2 (log T)^2 to the summed NLL.

    The other arguments are `Calibrator`'s.

    Method:
        One pass gives the exact curvature, which L-BFGS could only estimate. So the search takes Newton steps in
        log(1/T), and the last on a Taylor polynomial, once its error is under 3e-6. A large fit starts on a seventh of
        the rows or fewer, and a GPU tries 21 temperatures on those at once. All rows decide convergence.

    Pairs:
        T treats all classes alike. So it is the one map that can be fitted where the winner always comes first, as in
        a reward model's margins, whose labels are all 1.

    Ties:
        Where dividing would round a runner-up onto the top logit, it is kept one step below. That needs the class axis:
        with more than two axes, fit on that shape or pass `class_dim`.

    Examples:
        >>> logits, labels = torch.tensor([[4.0, 0.0]] * 400), torch.tensor([0, 0, 0, 1] * 100)
        >>> round(TemperatureScaler().fit(logits, labels).temperature, 4)
        3.641
        >>> TemperatureScaler().fit(logits[:4], labels[:4]).result.shrunk
        True
    """

    _kind = "temperature"
    _parameter_names = ("divisor",)
    _setting_names = ("penalty",)
    _any_width = _fits_in_one_pass = True
    _learns_intercept = False
    divisor: Tensor

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        temperature: float | None = None,
        penalty: Penalty = "auto",
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(model, task=task, inputs=inputs, class_dim=class_dim, ignore_index=ignore_index, output=output)
        self.penalty = check_penalty(penalty)
        self._start = 1.0
        if temperature is not None:
            self._start = check_number("temperature", temperature)
            self._adopt({"divisor": torch.tensor(self._start, dtype=torch.float64, device=HOST)})

    @property
    def temperature(self) -> float:
        """T, never 1/T. Above 1, the model was overconfident."""
        self._require_one_head()
        return float(self._fitted_values()["divisor"])

    def __dir__(self) -> list[str]:
        # torch.jit.trace reads every listed attribute, and several heads have no one temperature.
        return [name for name in super().__dir__() if name != "temperature" or not self._heads]

    def _shown_values(self) -> list[str]:
        return [f"temperature={float(self.divisor):.6g}"]

    def _calibrate_linear(self, logits: LinearLogits) -> Any:
        """They are still not computed."""
        if self._spec.inputs == "probs":
            return super()._calibrate_linear(logits)
        softcap = logits.softcap and logits.softcap / self.temperature
        return logits._with(scale=logits.scale / self.temperature, softcap=softcap)

    def _map_form(self) -> MapForm | None:
        if not self._spec.has_plain_softmax:
            return None
        return MapForm(self._fitted_values(), width=0, doubts_logits=self._spec.doubts_logits)

    def _affine_form(self, layout: Layout) -> AffineForm:
        return AffineForm(1 / self.divisor)

    def _calibrate(self, outputs: Tensor) -> Tensor:
        only_divides = self._spec.inputs == "logits" and not isinstance(self._spec.unstated, Unstated)
        if outputs.ndim > 2 and only_divides and (self._spec.layout or self._spec).class_dim is None:
            # Dividing needs no class axis, so an unknown one is no reason to refuse.
            return self._map(outputs, _ANY_SHAPE, self._parameters_for(outputs, self._fitted_values(), _ANY_SHAPE))
        return super()._calibrate(outputs)

    def _map(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        divisor, given_logits = parameters["divisor"], self._spec.inputs == "logits"
        if given_logits and (backend := mapping_backend(outputs)) is not None:
            result = backend.divided(outputs, divisor, not layout.sigmoid)
            if result is not None:
                return result
        on_host = is_free_to_read(outputs) and is_free_to_read(divisor)
        logits = self._spec.logits(outputs, layout.sigmoid)
        scaled = (
            logits.div_(cast_like(divisor, logits)) if on_host and given_logits else logits / cast_like(divisor, logits)
        )
        # Half-precision logits lie too far apart for float32's rounding to merge them.
        if layout.sigmoid or (given_logits and outputs.dtype != scaled.dtype):
            return scaled
        return keep_winner(outputs.detach(), scaled)

    def _interval(self, outputs: Tensor, calibrated: Tensor, n_errors: float) -> tuple[Tensor, Tensor]:
        factor = math.exp(n_errors * math.sqrt(float(known_covariance(self._covariance))))
        # A class in the middle of its row can be likeliest at the fitted T, so that counts as an end too.
        ends = torch.stack([self._probabilities(calibrated * by) for by in (1 / factor, 1, factor)])
        return ends.amin(0), ends.amax(0)

    def _ready(self, rows: Rows) -> ReadyRows:
        if rows.spec.inputs == "probs":
            rows.convert(_as_a_kernel_takes_it)
        return ReadyRows(rows)

    def _screened_solve(self, rows: Rows) -> Solution:
        """A fit is about one pass, so the rows are screened afterwards, and only as far as its sums give cause."""
        screened = screened_temperature(rows, self._start, penalty=self.penalty)
        fit = screened.fit
        caveats = fit.caveats if one_outcome(rows) is None else (*fit.caveats, _ONE_OUTCOME)
        variance = variance_of_log(fit, rows)
        return Solution(
            {"divisor": torch.tensor(1 / fit.scale, dtype=torch.float64, device=HOST)},
            fit.nll_before,
            fit.nll_after,
            fit.problem,
            caveats,
            changed_predictions=0,
            unstated=screened.unstated,
            temperature_error=fit.error,
            shrunk=fit.is_shrunk,
            covariance=None if variance is None else torch.tensor(variance, dtype=torch.float64, device=HOST),
        )


def _as_a_kernel_takes_it(block: Block) -> Block:
    return block if not block.has_zeros and backend_for(block).reads_probabilities(block) else as_sentinels(block)


def keep_winner(outputs: Tensor, scaled: Tensor) -> Tensor:
    """Rounding can merge a runner-up with the top class; such a one is put back just below it."""
    values = scaled.detach()
    top = values.amax(-1, keepdim=True)
    is_top = values == top
    if is_free_to_read(values) and np.count_nonzero(is_top.numpy()) == top.numel() and not top.isnan().any():
        return scaled
    merged = is_top & (outputs < outputs.amax(-1, keepdim=True))
    info = torch.finfo(scaled.dtype)
    return torch.where(merged, scaled - (top.abs() * info.eps + info.tiny), scaled)
