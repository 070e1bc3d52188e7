"""What the calibrators of a single score share: other tasks are mapped a column at a time."""

import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.layer import Parameters
from torchcal._core.block import Block
from torchcal._core.issues import Issue, warn_of
from torchcal._core.log_odds import as_outputs
from torchcal._core.precision import HOST, Flags, Floats, cast_like, constant, is_free_to_read, is_masked
from torchcal._core.unstated import Unstated
from torchcal._data.rows import Rows
from torchcal._data.spec import Layout, Spec
from torchcal._fitting.chance import ONE_OUTCOME, has_one_outcome
from torchcal._fitting.columns import in_columns, is_one_vs_rest
from torchcal._fitting.fit_statistics import FitStatistics, fit_statistics
from torchcal._fitting.solution import Solution
from torchcal._fitting.temperature import fit_temperature
from torchcal._fitting.trust import LogOdds, count_mistakes, trust_by_count, trust_by_gain
from torchcal._kernels.columns import column_scores


class ColumnFit(NamedTuple):
    parameters: dict[str, Tensor]
    freedom: Floats | float
    """How many numbers each column's map has fitted."""
    problem: Issue | None = None
    unranked: Flags | None = None
    """(C,) whether the map fails to rise with scores that do differ."""
    statistics: FitStatistics | None = None
    """If the fit knows it without applying the map."""
    covariance: Tensor | None = None
    is_shrunk: bool = False


class OneAgainstRest(Calibrator):
    """Multilabel is per label, two columns are column 1 against column 0, and more are each against the rest.

    One against the rest can change the top class. A column with few mistakes falls back towards the temperature: the
    parameter `_learnt` is the trust in its own map, and `_scale` is 1/T.
    """

    _enough_mistakes: ClassVar[int]
    """From so many on, the map is the textbook's."""

    @property
    def _is_smoothed(self) -> bool:
        """False if the user asked for the textbook's map, however few the labels are."""
        raise NotImplementedError

    def _fit_columns(self, rows: Rows) -> ColumnFit:
        raise NotImplementedError

    def _fit_few(self, rows: Rows, scale: float) -> ColumnFit:
        """The map that is blended with the temperature 1 / `scale`."""
        return self._fit_columns(rows)

    def _blended(self, parameters: Parameters, trust: Tensor, scale: float, layout: Layout) -> dict[str, Tensor]:
        """The parameters of `trust` times these log-odds, plus the rest times those of the logits times `scale`."""
        return {**parameters, "_learnt": parameters["_learnt"] * trust, "_scale": trust.new_tensor(scale)}

    def _towards_temperature(
        self, odds: Tensor, rows: Tensor, layout: Layout, parameters: Parameters, spec: Spec
    ) -> Tensor:
        """Blend each column's own log-odds with those that the temperature gives the same rows."""
        trust = parameters["_learnt"]
        if is_free_to_read(trust) and trust.min() == 1:
            return odds
        fallback = self._odds_at_scale(rows, layout, parameters["_scale"], spec)
        return torch.lerp(fallback, odds, cast_like(trust, odds))

    def _odds_at_scale(self, rows: Tensor, layout: Layout, scale: Tensor, spec: Spec) -> Tensor:
        logits = spec.logits(rows, layout.sigmoid) if self._takes_probabilities else rows
        return column_scores(logits, layout.sigmoid, False, scale)

    @property
    def _takes_probabilities(self) -> bool:
        return self._spec.inputs == "probs" and not self._fits_on_logits

    def _is_costly(self, layout: Layout) -> bool:
        return not layout.sigmoid

    def _map(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        converts = self._spec.inputs == "probs" and self._fits_on_logits
        rows = self._spec.logits(outputs, layout.sigmoid) if converts else outputs
        return as_outputs(self._log_odds(rows, layout, parameters, self._spec), is_masked(rows), layout.sigmoid)

    def _log_odds(self, rows: Tensor, layout: Layout, parameters: Parameters, spec: Spec) -> Tensor:
        """(..., C) the calibrated log-odds of rows in the form in which a fit sees them."""
        raise NotImplementedError

    def _solve(self, rows: Rows) -> Solution:
        layout = rows.layout
        if not self._is_smoothed and has_one_outcome(rows):
            warn_of(ONE_OUTCOME)
        fit = self._fit_with_fallback(rows) if self._is_smoothed else self._fit_columns(rows)
        log_odds = self._on_tiles(fit.parameters, rows)
        statistics = fit.statistics or fit_statistics(
            rows, lambda tile: as_outputs(log_odds(tile), is_masked(tile.scores), layout.sigmoid)
        )
        caveats = _order_caveat(layout, fit.unranked), _accuracy_caveat(layout, statistics, rows)
        return Solution(
            fit.parameters,
            statistics.nll_before,
            statistics.nll_after,
            fit.problem,
            tuple(filter(None, caveats)),
            statistics.changed,
            shrunk=fit.is_shrunk,
            covariance=fit.covariance,
        )

    def _on_tiles(self, parameters: Parameters, rows: Rows) -> LogOdds:
        prepared = self._prepare(parameters, rows.layout)
        return lambda tile: self._log_odds(tile.scores, rows.layout, prepared, rows.spec)

    def _fit_with_fallback(self, rows: Rows) -> ColumnFit:
        mistakes = count_mistakes(rows, self._enough_mistakes)
        by_count = trust_by_count(rows, mistakes, self._enough_mistakes)
        if by_count.min() == 1:
            return self._fit_columns(rows)
        unstated = rows.spec.unstated  # A table's rows still hold their zeros.
        if isinstance(unstated, Unstated):
            scale = 1 / unstated.temperature
        else:
            scale = fit_temperature(rows, baseline=False).scale
        fit = self._fit_few(rows, scale)

        def fallback(tile: Block) -> Tensor:
            return self._odds_at_scale(tile.scores, rows.layout, constant(scale, torch.float64, HOST), rows.spec)

        by_gain = trust_by_gain(rows, mistakes, self._on_tiles(fit.parameters, rows), fallback, fit.freedom)
        trust = torch.from_numpy(by_count + (1 - by_count) * by_gain)
        return fit._replace(
            parameters=self._blended(fit.parameters, trust, scale, rows.layout),
            unranked=None if fit.unranked is None else fit.unranked & (by_count > 0),
            statistics=None,
            is_shrunk=True,
        )


def _order_caveat(layout: Layout, unranked: Flags | None) -> Issue | None:
    if unranked is None or not unranked.any():
        return None
    return Issue(
        "unranked",
        f"Higher scores are not more often positive{in_columns(layout, unranked)}, so the map is flat or falls. "
        "If the model should do better, check that the labels are not misaligned with the outputs.",
    )


def _accuracy_caveat(layout: Layout, statistics: FitStatistics, rows: Rows) -> Issue | None:
    # With two outcomes, moving the point where 0.5 is crossed is what the map is for.
    if not is_one_vs_rest(layout):
        return None
    # Of predictions that are changed at random, as many are mended as are spoilt, give or take the root of them.
    rows_lost = (statistics.accuracy_before - statistics.accuracy_after) * rows.counts.n_samples
    if rows_lost <= 2 * math.sqrt(statistics.changed):
        return None
    return Issue(
        "accuracy_fell",
        f"Calibrating each class against the rest changed {statistics.changed} predictions, and accuracy on the "
        f"calibration data fell from {statistics.accuracy_before:.2%} to {statistics.accuracy_after:.2%}. "
        "TemperatureScaler changes none.",
    )
