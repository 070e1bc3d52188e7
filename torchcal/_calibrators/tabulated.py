"""What isotonic and histogram calibration share: the map is a table of observed frequencies."""

import torch
from torch import Tensor, nn

from torchcal._calibrators.layer import Parameters
from torchcal._calibrators.one_against_rest import OneAgainstRest
from torchcal._core.errors import check_flag
from torchcal._core.issues import argument
from torchcal._core.memory import require_memory
from torchcal._core.precision import HOST, cast_like
from torchcal._core.ranks import Ranks
from torchcal._data.outputs import Output
from torchcal._data.spec import Inputs, Layout, Spec, Task
from torchcal._fitting.columns import bytes_to_keep
from torchcal._kernels.columns import column_scores

CERTAIN = 750.0
"""The log-odds of a frequency of 1. Finite, so that it is no mask, yet exactly 0 and 1 even in float64."""

_INSTEAD = 'PlattScaler, BetaCalibrator and HistogramCalibrator(binning="width") keep only sums, and can'


class Tabulated(OneAgainstRest):
    """A column that the fit never saw has no table, and its `_learnt` is 0."""

    _fits_on_logits = False
    _enough_mistakes = 400

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        smooth: bool = True,
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(model, task=task, inputs=inputs, class_dim=class_dim, ignore_index=ignore_index, output=output)
        self.smooth = check_flag("smooth", smooth)

    @property
    def _is_smoothed(self) -> bool:
        return self.smooth

    def _sorting_name(self) -> str | None:
        """What to call this calibrator if its fit sorts the scores; None if it needs only sums."""
        raise NotImplementedError

    def _look_up(self, scores: Tensor, parameters: Parameters) -> Tensor:
        """The calibrated log-odds of (n, C) scores."""
        raise NotImplementedError

    def _log_odds(self, rows: Tensor, layout: Layout, parameters: Parameters, spec: Spec) -> Tensor:
        scores = column_scores(rows, layout.sigmoid, self._takes_probabilities)
        odds = self._look_up(scores.reshape(-1, scores.shape[-1]), parameters).reshape(scores.shape)
        odds = self._towards_temperature(odds, rows, layout, parameters, spec)
        return torch.where(scores.isnan(), scores, odds)  # A table would turn a NaN into a plausible number.

    def _admit(self, layout: Layout | None, max_memory: int | None, ranks: Ranks, n_rows: int = 0) -> None:
        if (name := self._sorting_name()) is None:
            return
        if ranks.group is not None:
            raise ValueError(
                f"{name} sorts all scores in one process, so it cannot take process_group or work across ranks. "
                f"Gather the outputs on one rank and fit there. {_INSTEAD} use ranks."
            )
        if layout is not None:
            remedy = f"It cannot stream: raise {argument('max_memory')}, or fit on a sample. {_INSTEAD} stream."
            require_memory(f"{name} sorts all scores", bytes_to_keep(layout, n_rows), max_memory, HOST, remedy)


def pick(table: Tensor, indices: Tensor, scores: Tensor) -> Tensor:
    """The entries of a (C, M) table at (n, C) indices, in the dtype of the scores."""
    return cast_like(table, scores).T.gather(0, indices)
