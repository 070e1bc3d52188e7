"""Temperature scaling."""

import math
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator, Parameters, cast_like
from torchcal._core.errors import check_number, warnings_enabled
from torchcal._core.precision import HOST, is_free_to_read
from torchcal._core.ranks import Ranks
from torchcal._data.accumulator import Accumulator
from torchcal._data.collector import collect
from torchcal._data.feed import Feed
from torchcal._data.layout import Inputs, Layout, Task
from torchcal._data.outputs import Output
from torchcal._data.progress import Progress
from torchcal._data.reader import check_floating
from torchcal._data.source import Source
from torchcal._fitting.grid import GRID_SIZE, fit_on_grid, grid_sums
from torchcal._fitting.screening import temperature_caveats
from torchcal._fitting.solution import Solution
from torchcal._fitting.temperature import fit_temperature
from torchcal._kernels.backends import native_for

_ANY_SHAPE = Layout("binary", 1)


class TemperatureScaler(Calibrator):
    """z / T, with the T that minimises the NLL. It never changes a prediction.

        T = argmin -mean log softmax(z / T)[label]

    The result has the shape of the logits z. See [Guo et al., 2017](https://arxiv.org/abs/1706.04599).

    Args:
        temperature: A known T. The scaler can then be used without a fit, and a fit starts from it.

    The other arguments are `Calibrator`'s.

    Examples:
        >>> logits, labels = torch.tensor([[4.0, 0.0]] * 4), torch.tensor([0, 0, 0, 1])
        >>> round(TemperatureScaler().fit(logits, labels).temperature, 4)
        3.641
    """

    _kind = "temperature"
    _parameter_names = ("divisor",)
    _any_width = True
    divisor: Tensor

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        temperature: float | None = None,
        task: Task | None = None,
        inputs: Inputs = "logits",
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(model, task=task, inputs=inputs, class_dim=class_dim, ignore_index=ignore_index, output=output)
        self._start = 1.0
        if temperature is not None:
            self._start = check_number("temperature", temperature)
            self._adopt({"divisor": torch.tensor(self._start, dtype=torch.float64, device=HOST)})

    @property
    def temperature(self) -> float:
        """T, never 1/T. Above 1, the model was overconfident."""
        return float(self._fitted_values()["divisor"])

    def extra_repr(self) -> str:
        shown = [f"temperature={self.temperature:.6g}"] if self.is_fitted and not self.divisor.is_meta else []
        return ", ".join(filter(None, [*shown, super().extra_repr()]))

    def calibrate(self, logits: Tensor) -> Tensor:
        class_dim = self._contract.class_dim if self._layout is None else self._layout.class_dim
        if isinstance(logits, Tensor) and logits.ndim > 2 and self._contract.inputs == "logits" and class_dim is None:
            # Dividing needs no class axis, so an unknown one is no reason to refuse.
            check_floating(logits)
            return self._map(logits, _ANY_SHAPE, self._parameters_for(logits, self._fitted_values(), _ANY_SHAPE))
        return super().calibrate(logits)

    def _map(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        divisor, given_logits = parameters["divisor"], self._contract.inputs == "logits"
        on_host = is_free_to_read(outputs) and is_free_to_read(divisor)
        native = native_for(outputs) if on_host and given_logits and not layout.sigmoid else None
        if native is not None and (result := native.divided(outputs, divisor)) is not None:
            return cast(Tensor, result)
        logits = self._as_logits(outputs, layout)
        scaled = (
            logits.div_(cast_like(divisor, logits)) if on_host and given_logits else logits / cast_like(divisor, logits)
        )
        # Half-precision logits lie too far apart for float32's rounding to merge them.
        if layout.sigmoid or (given_logits and outputs.dtype != scaled.dtype):
            return scaled
        return keep_winner(outputs.detach(), scaled)

    def _collect_and_solve(self, feed: Feed, ranks: Ranks, progress: Progress) -> tuple[Source, Solution]:
        def work() -> tuple[Source, Solution]:
            grid = Accumulator(grid_sums)
            source = collect(feed, ranks, progress, as_logits=True, spill=grid)
            if source.mode == "one_pass":
                fit = fit_on_grid(source.total(grid, GRID_SIZE), source.counts.weight, source.counts.n_effective)
            else:
                fit = fit_temperature(source, self._start)
            passes, caveats = source.passes, temperature_caveats(source, fit) if warnings_enabled() else fit.caveats
            source.passes = passes
            return source, replace(fit, caveats=caveats).solution()

        return feed.on_trust(work) if ranks.group is None else work()

    def _missing_class_caveat(self, source: Source) -> str | None:
        # One T serves all classes, so an absence matters only where chance cannot explain it.
        n_classes = max(source.layout.n_classes, 2)
        surprising = source.counts.n_samples > n_classes * math.log(20 * n_classes)
        return super()._missing_class_caveat(source) if surprising else None


def keep_winner(outputs: Tensor, scaled: Tensor) -> Tensor:
    """Rounding can merge a runner-up with the top class; such a one is put back just below it."""
    values = scaled.detach()
    top = values.amax(-1, keepdim=True)
    merged = (values == top) & (outputs < outputs.amax(-1, keepdim=True))
    info = torch.finfo(scaled.dtype)
    return torch.where(merged, scaled - (top.abs() * info.eps + info.tiny), scaled)
