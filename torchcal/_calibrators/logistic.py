"""What Platt scaling and beta calibration share: a logistic regression on features of each column's log-odds."""

from typing import ClassVar

import torch
from torch import Tensor

from torchcal._calibrators.intervals import between_log_odds, known_covariance, linear_ends
from torchcal._calibrators.layer import Parameters, no_interval
from torchcal._calibrators.one_against_rest import ColumnFit, OneAgainstRest
from torchcal._data.rows import Rows
from torchcal._data.spec import Layout, Spec
from torchcal._fitting.columns import is_one_vs_rest
from torchcal._fitting.logistic import features, fit_logistic
from torchcal._kernels.columns import column_scores


class Logistic(OneAgainstRest):
    _coefficient_names: ClassVar[tuple[str, ...]]
    """The slopes of the features, and then the intercept."""
    _is_beta: ClassVar[bool]

    def _map_columns(self, scores: Tensor, parameters: Parameters) -> Tensor:
        """The calibrated log-odds of (..., C) raw ones."""
        raise NotImplementedError

    def _log_odds(self, rows: Tensor, layout: Layout, parameters: Parameters, spec: Spec) -> Tensor:
        odds = self._map_columns(column_scores(rows, layout.sigmoid, False), parameters)
        return self._towards_temperature(odds, rows, layout, parameters, spec) if is_one_vs_rest(layout) else odds

    def _fit_columns(self, rows: Rows) -> ColumnFit:
        return self._fit_targets(rows, smooth=self._is_smoothed and not self._is_beta)

    def _fit_few(self, rows: Rows, scale: float) -> ColumnFit:
        # A few labels all but separate, and then give slopes so steep that no blend could tame them.
        return self._fit_targets(rows, smooth=True, scale=scale)

    def _fit_targets(self, rows: Rows, smooth: bool, scale: float = 1.0) -> ColumnFit:
        fit = fit_logistic(rows, beta=self._is_beta, smooth=smooth, scale=scale)
        parameters = dict(zip(self._coefficient_names, map(_one_or_each, fit.coefficients.T), strict=True))
        parameters |= {name: fit.coefficients.new_ones(()) for name in ("_learnt", "_scale")}
        # Separable rows have no optimum, but a smoothed map does not promise one.
        is_excused = self._is_smoothed and fit.problem is not None and not fit.problem.is_refusal
        problem = None if is_excused else fit.problem
        # The interval lies about the fit itself, since a blend with the temperature is biased.
        posterior = None if fit.covariance is None else torch.cat([fit.coefficients[:, None], fit.covariance], 1)
        return ColumnFit(parameters, len(self._coefficient_names), problem, fit.unranked, fit.statistics, posterior)

    def _blended(self, parameters: Parameters, trust: Tensor, scale: float, layout: Layout) -> dict[str, Tensor]:
        if is_one_vs_rest(layout):
            return super()._blended(parameters, trust, scale, layout)
        # Of yes-or-no outputs a temperature is one more slope, so the coefficients that users read can hold the blend.
        *slopes, intercept = self._coefficient_names
        trust = _one_or_each(trust)
        blended = {name: trust * parameters[name] + (1 - trust) * scale for name in slopes}
        return {**parameters, **blended, intercept: trust * parameters[intercept]}

    def _interval(self, outputs: Tensor, calibrated: Tensor, n_errors: float) -> tuple[Tensor, Tensor]:
        layout, axis = self._locate(outputs)
        if is_one_vs_rest(layout):
            raise no_interval(f"{type(self).__name__} gives no intervals among three or more classes.")
        posterior = known_covariance(self._covariance)

        def ends_of(odds: Tensor) -> tuple[Tensor, Tensor]:
            return linear_ends(features(odds, self._is_beta), posterior, n_errors)

        return between_log_odds(outputs, self._probabilities(calibrated), self._spec, axis, ends_of)


def _one_or_each(values: Tensor) -> Tensor:
    """(C,) values, as a 0-d tensor where there is one column."""
    return values.squeeze(0).contiguous()
