"""From a report's tests to what is wrong, where, and what would fix it.

The temperature, the classes or labels, the curve and the segments are tested on the model as it is, and share the 5%
equally. Once one rejects, the others are tested again at the fitted temperature, so that one fault is named once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchcal._calibrators.registry import METHODS
from torchcal._core.precision import HOST
from torchcal._data.rows import Rows
from torchcal._fitting.affine import fit_affine
from torchcal._fitting.finite_masks import without_finite_masks
from torchcal._fitting.score_tests import ScoreTests, measure_dependence, p_value_of, score_tests, temperature_effect
from torchcal._fitting.screening import CLOSE_LOOK
from torchcal._fitting.temperature import WORSE_THAN_CHANCE, TemperatureFit, fit_temperature
from torchcal._measures.binned import BinSums, error_of
from torchcal._measures.uncertainty import ErrorInterval
from torchcal._workflows.report_sums import AtScale

OVERCONFIDENT = "overconfident"
UNDERCONFIDENT = "underconfident"
BEYOND_TEMPERATURE = "miscalibrated in a way that a temperature cannot mend"
NO_EVIDENCE = "no evidence of miscalibration"

_ALPHA = 0.05
_NEGLIGIBLE = 1e-3
"""Of the NLL."""
_NAMED = 3


class Finding(NamedTuple):
    """One fault that the data show."""

    kind: str
    """"temperature", "class_bias", "label", "curve", "segment" or "outliers"."""
    where: tuple[Any, ...]
    """The classes, labels or segment, worst first."""
    message: str
    p_value: float
    """Corrected for the number of classes, labels or segments."""
    gain: float
    """About how much the repair would lower the NLL: of a segment's own rows, or beyond the temperature's gain."""
    negligible: bool
    method: str | None
    """The name of the calibrator that repairs it, as in `compare`; None if that should choose."""
    repair: str
    """The call."""

    def __str__(self) -> str:
        gain = f"a negligible gain ({self.gain:.1g})" if self.negligible else f"would gain about {self.gain:.2g}"
        if self.kind == "outliers":
            return self.message
        p_value = "p < 1e-15" if self.p_value < 1e-15 else f"p = {self.p_value:.2g}"
        return f"{self.message}\n  repair: {self.repair}\n  {gain} in NLL; {p_value}"


class ClassRow(NamedTuple):
    positives: float
    """The weight of the rows of this class."""
    stated: float
    """Its mean probability."""
    observed: float
    """Its share of the rows."""
    p_value: float
    """Of a bias, or of a label's own slope, corrected for their number. At the fitted T, if that is a finding."""


class SegmentRow(NamedTuple):
    weight: float
    stated: float
    """The mean confidence, or for binary and multilabel tasks the mean probability of a positive."""
    observed: float
    """The accuracy, or the positive rate."""
    ece: float
    p_value: float
    """Of a bias or a slope in this segment, corrected for the number of tests in all segments."""


def error_remains(before: ErrorInterval, after: ErrorInterval, alpha: float = 0.025) -> bool:
    """Whether the ECE is still significant after a map, with over half of its excess above the noise floor."""
    excess_before, excess_after = (found.estimate - found.noise_floor for found in (before, after))
    return after.p_value < alpha and excess_after > excess_before / 2


@dataclass
class Diagnosis:
    rows: Rows
    fit: TemperatureFit
    stated: AtScale
    scaled: AtScale
    before: ErrorInterval
    after: ErrorInterval
    segment_table: BinSums | None
    class_names: Sequence[Any]
    top_label: bool
    outliers: str | None
    call: Callable[[str | None, str], str]
    """The text of a repair, from a method's name and an index into the rows."""

    def __post_init__(self) -> None:
        layout, counts = self.rows.layout, self.rows.counts
        self._width, self._alpha = layout.n_classes, _ALPHA / (3 if self.segment_table is None else 4)
        self._is_grouped = self.rows.reader.grouping.is_grouped and len(self.stated.residuals.totals) > 0
        self._is_multilabel = layout.sigmoid and self._width > 1
        self._step = math.log(self.fit.scale / self.scaled.scale)
        self._overall = score_tests(self.stated.residuals.pooled(), counts, self._is_grouped)
        self._by_segment = score_tests(self.stated.residuals, counts, self._is_grouped)
        self._class_p = self._class_p_values(self._overall)
        self._segment_p = self._segment_p_values(self._by_segment)
        self.verdict, self.findings = self._conclude()

    def per_class(self) -> dict[Any, ClassRow]:
        counts = self.rows.counts
        weight = counts.positives + counts.negatives
        stated = (counts.positives - self._overall.score[0, : self._width]).clamp(min=0) / weight
        rows = torch.stack([counts.positives, stated, counts.positives / weight, self._class_p], 1).tolist()
        return dict(zip(self.class_names, map(ClassRow._make, rows), strict=True))

    def segments(self) -> dict[Any, SegmentRow]:
        table, names = self.segment_table, self.rows.reader.grouping.segment_names
        if table is None:
            return {}
        weight = table.weight.sum(1)
        means = [table.probability.sum(1) / weight, table.outcome.sum(1) / weight, error_of(table, by_column=True)]
        rows = torch.stack([weight, *means, self._segment_p], 1).tolist()
        return {name: SegmentRow(*row) for name, row in zip(names, rows, strict=True) if row[0] > 0}

    def _conclude(self) -> tuple[str, tuple[Finding, ...]]:
        """The verdict and the findings. The tables' p-values become those of what the earlier findings leave."""
        fit, counts = self.fit, self.rows.counts
        effect = temperature_effect(self.stated.residuals, counts, self._is_grouped)
        p_temperature = p_value_of(2 * counts.weight * (fit.nll_before - fit.nll_after) / effect)
        has_bias = float(self._class_p.min()) < self._alpha
        has_segment = self.segment_table is not None and float(self._segment_p.min()) < self._alpha
        if min(p_temperature, self.before.p_value) >= self._alpha and not has_bias and not has_segment:
            return NO_EVIDENCE, ()

        if self.outliers is not None:  # They decide every test, so nothing else can be told.
            message = f"{self.outliers} Report again without them."
            return BEYOND_TEMPERATURE, (
                self._finding("outliers", (), message, p_temperature, 0.0, None)._replace(negligible=False),
            )
        if self._is_multilabel and not has_segment and (shared := self._shared_bias(effect, has_bias)) is not None:
            return BEYOND_TEMPERATURE, (shared,)

        remains, found = error_remains(self.before, self.after, self._alpha), []
        only_the_curve = not (has_bias or has_segment or remains)
        is_scaled = (p_temperature < self._alpha or only_the_curve) and not (
            has_bias and self._bias_is_likelier(effect)
        )
        if is_scaled:
            found.append(
                self._temperature(min(p_temperature, self.before.p_value) if only_the_curve else p_temperature)
            )
        tests = self._at_temperature(pooled=True) if is_scaled else self._overall
        self._class_p = self._class_p_values(tests)
        if float(self._class_p.min()) < self._alpha:
            found.append(self._bias(tests, is_scaled))
        elif self.after.p_value < self._alpha and (is_scaled or self.before.p_value < self._alpha):
            found.append(self._curve())
        if has_segment:
            segments = self._segments(apart_from_all=bool(found))
            if segments and self._other_segments_are_sound():
                self._class_p = self._class_p_values(self._overall)
                return BEYOND_TEMPERATURE, tuple(segments)
            found += segments

        if not is_scaled or fit.problem == WORSE_THAN_CHANCE or remains:
            return BEYOND_TEMPERATURE, tuple(found)
        shares = {name: row.weight / counts.weight for name, row in self.segments().items()}
        left = sum(f.gain * (shares[f.where[0]] if f.kind == "segment" else 1) for f in found[1:])
        by_temperature = OVERCONFIDENT if fit.temperature > 1 else UNDERCONFIDENT
        return BEYOND_TEMPERATURE if left > found[0].gain else by_temperature, tuple(found)

    def _at_temperature(self, pooled: bool) -> ScoreTests:
        sums = self.scaled.residuals.pooled() if pooled else self.scaled.residuals
        return score_tests(sums, self.rows.counts, self._is_grouped, self._step, apart_from_all=not pooled)

    def _class_p_values(self, tests: ScoreTests) -> Tensor:
        p_values = tests.p_values()[0]
        if self._is_multilabel:
            return (p_values.view(2, -1).amin(0) * len(p_values)).clamp(max=1)
        return (p_values[: self._width] * (1 if self._width == 2 else self._width)).clamp(max=1)

    def _segment_p_values(self, tests: ScoreTests) -> Tensor:
        n_tests = tests.score.numel() - len(tests.score) * (self._width == 2 and not self._is_multilabel)
        return (tests.p_values().amin(1) * n_tests).clamp(max=1)

    def _bias_is_likelier(self, slope_effect: float) -> bool:
        """Where classes are uneven, a bias also looks like a temperature. Akaike's criterion chooses, on the scores."""
        tests, width = self._overall, self._width
        biases = (tests.score.square() / (tests.variance * tests.effect))[0, :width]
        # Rare classes are too far from normal for the square to mean much.
        biases = torch.where(tests.variance[0, :width] < tests.effect[0, :width], tests.deviance[0, :width], biases)
        share = 1 if self.rows.layout.sigmoid else 1 - 1 / width
        slope = float(tests.score[0, width:].sum() ** 2 / tests.variance[0, width:].sum()) / slope_effect
        return share * (float(biases.sum()) - 2 * width) > slope - 2

    def _shared_bias(self, slope_effect: float, has_bias: bool) -> Finding | None:
        """Where all labels are rare, one bias of them all passes for a temperature, and no label alone shows it."""
        tests, width, counts = self._overall, self._width, self.rows.counts
        biases, slopes = slice(width), slice(width, None)
        effect = (
            self.stated.residuals.pooled().dependence(biases, added=True) if len(self.stated.residuals.totals) else 1
        )
        score, variance = float(tests.score[0, biases].sum()), float(tests.variance[0, biases].sum())
        deviance = score**2 / max(float((tests.variance * tests.effect)[0, biases].sum()), variance * effect)
        slope = float(tests.score[0, slopes].sum() ** 2 / tests.variance[0, slopes].sum()) / slope_effect
        if (
            deviance <= slope
            or p_value_of(deviance) >= self._alpha
            or (has_bias and self._bias_is_likelier(slope_effect))
        ):
            return None
        message = (
            f"The model {'overstates' if score < 0 else 'understates'} positives across its labels, by "
            f"{100 * abs(score) / counts.weight:.2g} points. A temperature cannot fix that."
        )
        return self._finding("label", (), message, p_value_of(deviance), _vector_gain(self.rows, False), "vector")

    def _other_segments_are_sound(self) -> bool:
        """Then what seemed wrong overall comes from the segments that were named."""
        tests, others = self._by_segment, self._segment_p >= self._alpha
        if 2 * tests.variance[others].sum() < tests.variance.sum():
            return False
        deviance = tests.score[others].sum(0).square() / (tests.variance * tests.effect)[others].sum(0)
        return p_value_of(float(deviance.max())) * len(deviance) >= self._alpha

    def _finding(
        self, kind: str, where: Sequence[Any], message: str, p: float, gain: float, method: str | None, index: str = ""
    ) -> Finding:
        negligible = gain < _NEGLIGIBLE * self.fit.nll_before
        return Finding(kind, tuple(where), message, p, max(gain, 0.0), negligible, method, self.call(method, index))

    def _temperature(self, p_value: float) -> Finding:
        fit = self.fit
        message = (
            f"The model is {OVERCONFIDENT if fit.temperature > 1 else UNDERCONFIDENT}: T is {fit.temperature:.4g}."
        )
        if fit.problem == WORSE_THAN_CHANCE:
            message = "The outputs are no better than chance. Check that the labels belong to them."
        return self._finding("temperature", (), message, p_value, fit.nll_before - fit.nll_after, "temperature")

    def _bias(self, tests: ScoreTests, is_scaled: bool) -> Finding:
        p_values, width = self._class_p, self._width
        worst = tests.deviance[0].view(2, -1).amax(0) if self._is_multilabel else tests.deviance[0, :width]
        order = [k for k in worst.argsort(descending=True, stable=True).tolist() if p_values[k] < self._alpha]
        columns = [k + width * (self._is_multilabel and bool(tests.deviance[0, k] < worst[k])) for k in order[:_NAMED]]
        faults = [self._fault(tests, 0, column, self._weight_of(column)) for column in columns]
        more = f", and {len(order) - _NAMED} more" * (len(order) > _NAMED)
        message = f"{'At that T it still' if is_scaled else 'The model'} {', '.join(faults)}{more}."
        if not self.top_label:
            message += " A temperature cannot fix that."
        if not self.top_label and not self._is_multilabel:
            message += " If classes were resampled or have drifted, PriorShift fixes it without labels."

        gain = _vector_gain(self.rows, is_scaled)
        if self.rows.held_share < 1 or self.rows.n_scores >= 2 * CLOSE_LOOK:
            # A sample hides what is small, or spread over many classes.
            share = 1 if self.rows.layout.sigmoid else 1 - 1 / width
            gain = max(gain, share * float(tests.gains()[0, :width].sum()) / self.rows.counts.weight)
        where, kind = [self.class_names[k] for k in order], "label" if self._is_multilabel else "class_bias"
        return self._finding(kind, where, message, float(p_values.min()), gain, "platt" if width == 1 else "vector")

    def _weight_of(self, column: int) -> float:
        return float(self.rows.counts.by_class[:2, column % self._width].sum())

    def _fault(self, tests: ScoreTests, segment: int, column: int, weight: float) -> str:
        score, name = float(tests.score[segment, column]), self.class_names[column % self._width]
        if column >= self._width:
            return f"is {OVERCONFIDENT if score < 0 else UNDERCONFIDENT}" + f" on label {name!r}" * self._is_multilabel
        what = f"{'label' if self._is_multilabel else 'class'} {name!r}"
        if self._width == 1:
            what = "its accuracy" if self.top_label else "positives"
        return f"{'overstates' if score < 0 else 'understates'} {what} by {100 * abs(score) / weight:.2g} points"

    def _curve(self) -> Finding:
        table, effect = (BinSums(*(part[0] for part in self.scaled.card.table))), self.scaled.noise.effect
        stated, observed = table.mean(table.probability).clamp(1e-9, 1 - 1e-9), table.mean(table.outcome).clamp(0, 1)
        divergence = torch.xlogy(observed, observed / stated) + torch.xlogy(1 - observed, (1 - observed) / (1 - stated))
        gains = table.weight * divergence - effect / 2 * (table.weight > 0)
        worst = int((gains / effect).argmax())
        message = (
            f"The reliability curve has a shape that no temperature fixes: even at the best T, forecasts of "
            f"{stated[worst]:.1%} come true {observed[worst]:.1%} of the time."
        )
        return self._finding("curve", (), message, self.after.p_value, float(gains.sum() / table.weight.sum()), None)

    def _segments(self, apart_from_all: bool) -> list[Finding]:
        """After another finding, only what sets a segment apart from the rest."""
        tests = self._at_temperature(pooled=False) if apart_from_all else self._by_segment
        self._segment_p = p_values = self._segment_p.maximum(self._segment_p_values(tests))
        rows, found = self.segments(), []
        for segment in (p_values < self._alpha).nonzero()[:, 0].tolist():
            name, stated = self.rows.reader.grouping.segment_names[segment], self._by_segment
            column, row = int(tests.deviance[segment].argmax()), rows[name]
            fault = self._fault(stated, segment, column, row.weight / (self._width if self._is_multilabel else 1))
            stated_as, seen_as = ("stated", "observed") if self.rows.layout.sigmoid else ("confident", "accurate")
            message = (
                f"In segment {name!r} the model {fault}: {row.stated:.1%} {stated_as}, {row.observed:.1%} {seen_as}."
            )
            method = "temperature" if column >= self._width else "platt" if self._width == 1 else "vector"
            method = "vector" if self._is_multilabel else method
            gain, p_value = float(stated.gains()[segment, column]) / row.weight, float(p_values[segment])
            found.append(self._finding("segment", [name], message, p_value, gain, method, f"[by == {name!r}]"))
        return sorted(found, key=lambda finding: -finding.gain * rows[finding.where[0]].weight)


def _vector_gain(rows: Rows, is_scaled: bool) -> float:
    """Try vector scaling on a sample, and give the NLL that it gains over the model, or over its temperature."""
    sample = rows.sample(CLOSE_LOOK // rows.layout.n_classes)
    sample.device = HOST
    sample.convert(lambda block: block.as_logits().on_host())
    if sample.counts.weighting == "sampling":
        sample.normalise_weights()
    sample = without_finite_masks(sample)[0]
    measure_dependence(sample)
    found = fit_affine(sample, None, not rows.layout.sigmoid, False)
    return (fit_temperature(sample).nll_after if is_scaled else found.nll_before) - found.nll_after


def repair_call(method: str | None, index: str, arguments: dict[str, Any], fitting: dict[str, Any]) -> str:
    """`arguments` are a constructor's, and `fitting` those of its fit. `index` picks the rows."""
    settings = [
        f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}" for name, value in arguments.items()
    ]
    texts = {"weights": f"weights{index}", "weighting": f'"{fitting["weighting"]}"', "groups": f"groups{index}"}
    given = [
        name for name, value in fitting.items() if value is not None and (name, value is False) != ("groups", True)
    ]
    data = [f"preds{index}", f"target{index}", *(f"{name}={texts.get(name, name)}" for name in given)]
    if method is None:
        return f"torchcal.compare({', '.join(data + settings)}).best"
    return f"torchcal.{METHODS[method].class_name}({', '.join(settings)}).fit({', '.join(data)})"
