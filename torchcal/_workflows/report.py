"""One table that says whether a model is calibrated, how sure that is, what is wrong, and what would fix it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from torchcal._core import notebook
from torchcal._core.bins import check_bins
from torchcal._core.errors import shortened
from torchcal._core.issues import Issue, warn_of
from torchcal._core.memory import parse_bytes
from torchcal._core.ranks import Ranks
from torchcal._core.sums import added, on_host
from torchcal._core.zero_floor import LOWEST_FLOOR
from torchcal._data.batches import Step
from torchcal._data.collector import read_rows
from torchcal._data.label_counts import Weighting
from torchcal._data.model import mode_issues, spec_for
from torchcal._data.rows import Rows
from torchcal._data.segments import segments_of
from torchcal._data.spec import Inputs, Spec, Task
from torchcal._fitting.screening import screen_temperature
from torchcal._fitting.standard_error import interval_of_temperature
from torchcal._fitting.temperature import fit_temperature
from torchcal._measures.bin_noise import units_of, warn_of_little_evidence
from torchcal._measures.binned import BinSums, error_of
from torchcal._measures.decomposition import BrierParts, binned_parts, isotonic_parts, softmax_isotonic_parts
from torchcal._measures.forecasts import forecasts, kind_for
from torchcal._measures.scores import brier_kind
from torchcal._measures.uncertainty import check_level, interval_of
from torchcal._workflows.findings import (
    BEYOND_TEMPERATURE,
    NO_EVIDENCE,
    OVERCONFIDENT,
    UNDERCONFIDENT,
    ClassRow,
    Diagnosis,
    Finding,
    SegmentRow,
)
from torchcal._workflows.repairs import Calls
from torchcal._workflows.report_sums import OnePassSummary, ReportKernel, SegmentSums, stages_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_LEVEL = 0.95
_ISOTONIC_BYTES, _ISOTONIC_MEMORY = 50, 10**9
"""What the isotonic split holds for each score, and may hold in all unless max_memory is given."""
_SHOWN = 5
_COLUMNS, _ROW = ("rows", "stated", "observed", "p"), "{:<16}{:>12}{:>10}{:>10}{:>8}"


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` measured. It prints as a table.

    Attributes:
        n_samples: The rows that counted.
        accuracy: How often the top class is right.
        mean_confidence: The mean probability of the top class.
        positive_rate: The share of positives; None unless the task is binary or multilabel.
        mean_probability: The mean stated probability of a positive, or None likewise.
        nll: The mean log loss.
        brier: The Brier score, which is `reliability - resolution + uncertainty + remainder`.
        decomposition: How it was split: "isotonic", or "binned" where the forecasts are too many to keep.
        kind: What the ECE bins: "top_label" or "positive".
        ece: The expected calibration error in `n_bins` bins. Its 95% interval is `ece_low` to `ece_high`.
        noise_floor: The ECE that a calibrated model would show on these rows.
        p_value: The chance that a calibrated model shows an ECE this large.
        temperature: The T that fits these rows best, if `temperature_converged`. It gives `nll_after` and `ece_after`.
        verdict: "no evidence of miscalibration", "overconfident", "underconfident", or "miscalibrated in a way that a
            temperature cannot mend".
        findings: What is wrong and where, what a repair would gain, and the call that makes it.
        per_class: A row for each class or label, on the raw outputs.
        segments: A row for each value of `by`, on the raw outputs. With several columns it is named "column=value".
        segment_intervals: The 95% interval of each segment's observed rate.
        n_units: The independent rows or groups that were counted. `units` says what those are.
        weighting: How the weights were read; None if there were none.
        notes: Limits on what the data can show.
        positive_ece: For two classes whose `kind` is "top_label": the ECE of the second's probability.
        temperature_error: The standard error of `temperature`. None with no optimum, or from under 8 groups.
    """

    n_samples: int
    accuracy: float
    mean_confidence: float
    positive_rate: float | None
    mean_probability: float | None
    nll: float
    brier: float
    reliability: float
    resolution: float
    uncertainty: float
    remainder: float
    decomposition: str
    kind: str
    n_bins: int
    ece: float
    ece_low: float
    ece_high: float
    noise_floor: float
    p_value: float
    temperature: float
    temperature_converged: bool
    nll_after: float
    ece_after: float
    verdict: str
    findings: tuple[Finding, ...] = ()
    per_class: dict[Any, ClassRow] = field(default_factory=dict, hash=False)
    segments: dict[Any, SegmentRow] = field(default_factory=dict, hash=False)
    n_units: float = 0.0
    units: str = "rows"
    weighting: Weighting | None = None
    notes: tuple[str, ...] = ()
    positive_ece: float | None = None
    temperature_error: float | None = None
    segment_intervals: dict[Any, tuple[float, float]] = field(default_factory=dict, hash=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles have no tables."""
        vars(self).update(
            {"per_class": {}, "segments": {}, "segment_intervals": {}, "n_units": state["n_samples"]} | state
        )

    def to_dict(self) -> dict[str, Any]:
        """Every field, as plain values that JSON can hold."""
        values = {entry.name: getattr(self, entry.name) for entry in dataclasses.fields(self)}
        for name in ("per_class", "segments"):
            values[name] = {str(key): row._asdict() for key, row in values[name].items()}
        values["segment_intervals"] = {str(key): list(ends) for key, ends in self.segment_intervals.items()}
        findings = [finding._asdict() | {"where": list(finding.where)} for finding in self.findings]
        return values | {"findings": findings, "notes": list(self.notes)}

    def __repr__(self) -> str:
        lines, findings = (
            [f"{name:<16}{value:>12}  {note}".rstrip() for name, value, note in self._figures()],
            self._findings(),
        )
        for title, rows, more in self._tables():
            lines += ["", _ROW.format(title, *_COLUMNS) + f"  {more}".rstrip(), *(_ROW.format(*row) for row in rows)]
        gap = [""] * bool(self._tables() or findings)
        return "\n".join([*lines, *gap, *(f"- {text}" for text in findings), *self.notes, f"verdict: {self.verdict}"])

    def _repr_html_(self) -> str:
        tables = (notebook.table((title, *_COLUMNS), rows, more) for title, rows, more in self._tables())
        figures = notebook.table(("", "value", ""), self._figures(), f"verdict: {self.verdict}")
        return "".join([figures, *tables, notebook.paragraphs([*self._findings(), *self.notes])])

    def _figures(self) -> list[tuple[str, str, str]]:
        ece_notes = f"{self.kind}, {self.n_bins} bins; 95% interval {self.ece_low:.4f} to {self.ece_high:.4f}"
        temperature_notes = "fitted on these rows" if self.temperature_converged else "no optimum"
        if self.temperature_error is not None:
            low, high = interval_of_temperature(self.temperature, self.temperature_error)
            temperature_notes += f"; 95% interval {low:.4g} to {high:.4g}"
        rows = [
            ("accuracy", self.accuracy, ""),
            ("mean confidence", self.mean_confidence, "in the predicted class"),
            ("positive rate", self.positive_rate, ""),
            ("mean probability", self.mean_probability, "of a positive"),
            ("NLL", self.nll, ""),
            ("Brier score", self.brier, f"{self.decomposition} split:"),
            *((f"  {name}", getattr(self, name), "") for name in BrierParts._fields),
            ("ECE", self.ece, ece_notes),
            ("  noise floor", self.noise_floor, f"p = {self.p_value:.4f}"),
            ("ECE of class 1", self.positive_ece, "its probability alone, which a threshold sees"),
            ("optimal T", self.temperature, temperature_notes),
            ("  NLL at that T", self.nll_after, ""),
            ("  ECE at that T", self.ece_after, "compare tries other methods" * (self.verdict == BEYOND_TEMPERATURE)),
        ]
        counts = [("samples", f"{self.n_samples:,}", ""), ("independent", f"{self.n_units:,.0f}", self.units)]
        return [*counts, *((name, f"{value:.6f}", note) for name, value, note in rows if value is not None)]

    def _tables(self) -> list[tuple[str, list[list[str]], str]]:
        """The title, the worst few rows, and a remark if there are more."""
        tables: dict[str, Mapping[Any, ClassRow | SegmentRow]] = {
            "class": self.per_class if len(self.per_class) > 1 else {},
            "segment": self.segments,
        }
        return [
            (title, _worst(rows), "raw outputs" + f", the worst {_SHOWN} of {len(rows):,}" * (len(rows) > _SHOWN))
            for title, rows in tables.items()
            if rows
        ]

    def _findings(self) -> list[str]:
        n_more = len(self.findings) - _SHOWN
        texts = [str(finding) for finding in self.findings[:_SHOWN]]
        if n_more > 0:
            texts.append(f"and {n_more} more findings")
        if len({finding.repair for finding in self.findings} - {""}) > 1:
            texts.append("Each repair takes the raw outputs. Use the last, in place of those above it.")
        return texts


def _worst(rows: Mapping[Any, ClassRow | SegmentRow]) -> list[list[str]]:
    """The cells of the few rows with the lowest p-values."""
    counted = [(shortened(str(name), printable=True), row) for name, row in rows.items() if row.stated == row.stated]
    worst = sorted(counted, key=lambda item: (item[1].p_value, -abs(item[1].stated - item[1].observed)))[:_SHOWN]
    return [
        [
            name,
            f"{row[0]:,.6g}",
            f"{row.stated:.2%}",
            f"{row.observed:.2%}",
            f"{row.p_value:.3f}",
        ]
        for name, row in worst
    ]


def report(
    preds: Any,
    target: Any = None,
    *,
    inputs: Inputs = "logits",
    task: Task | None = None,
    class_dim: int | None = None,
    ignore_index: int | None = -100,
    weights: Any = None,
    weighting: Weighting | None = None,
    groups: Any = None,
    by: Any = None,
    classes: Sequence[Any] | None = None,
    positive: Any = None,
    model: nn.Module | None = None,
    step: Step | None = None,
    batch_size: int = 256,
    n_bins: int = 15,
    top_label: bool = False,
    seed: int = 0,
    device: torch.device | str | None = None,
    max_memory: int | str | None = None,
    process_group: "ProcessGroup | None" = None,
    progress: bool | None = None,
) -> Report:
    """Accuracy, proper scores, the ECE with its uncertainty, the optimal temperature, what is wrong, and a verdict.

    Args:
        preds: (N,) or (N, K) outputs, or more axes for pixels or tokens; or batches, or a path.
        target: Class indices, or soft labels.
        by: Each sample's segment, in order, such as its country: a vector, a mapping of names to vectors, or a
            DataFrame. Each segment is tested too. Fractions of over 20 different values are cut into tenths.
        process_group: Report on the rows of all its ranks together. Every rank must call, and all get the same.
        model: Run it on `preds`, which then holds its inputs. `report(model, loader)` does the same.
        top_label: `preds` holds only each prediction's confidence, and `target` whether it was right.

    The other arguments are those of `functional.calibration_interval` and `Calibrator.fit`.

    Returns:
        A `Report`, which prints as a table.

    Examples:
        >>> logits = torch.tensor([4.0, -4.0]).repeat_interleave(100)
        >>> labels = torch.tensor([1] * 75 + [0] * 100 + [1] * 25)
        >>> found = report(logits, labels)
        >>> found.verdict, round(found.temperature, 2)
        ('overconfident', 3.64)
    """
    n_bins = check_bins(n_bins)
    check_level(_LEVEL, seed)
    data = ["preds"] if target is None else ["preds", "target"]
    if model is None and isinstance(preds, nn.Module) and target is not None:
        model, preds, target, data = preds, target, None, ["loader"]
    ranks = Ranks(process_group)
    segments = segments_of(by, ranks)
    spec, one_pass = Spec.checked(task, inputs, class_dim, ignore_index), OnePassSummary(n_bins, ranks.group is None)
    meaning = {"weights": weights, "weighting": weighting, "groups": groups, "classes": classes, "positive": positive}
    running: dict[str, Any] = {"step": step, "batch_size": batch_size, "device": device, "progress": progress}
    running |= {"ranks": ranks, "max_memory": max_memory}
    with read_rows(
        preds,
        target,
        spec,
        model=model,
        by=segments,
        summary=one_pass,
        **meaning,
        **running,
    ) as rows:
        layout = rows.layout
        if top_label and layout.n_classes != 1:
            raise ValueError(f"top_label=True takes one confidence a row, but there are {layout.n_classes}.")
        room = _ISOTONIC_MEMORY if max_memory is None else parse_bytes("max_memory", max_memory)
        is_isotonic = (
            rows.mode == "resident"
            and ranks.group is None
            and rows.n_scores * _ISOTONIC_BYTES <= room
            and not rows.is_linear
        )
        fit = fit_temperature(rows, with_error=True)
        if rows.mode == "one_pass":
            sums = added(rows.summary, on_host(one_pass.start(rows.reader)))
        else:
            sums = rows.sum(ReportKernel(rows.reader, n_bins, fit.scale, binned_brier=not is_isotonic))
        stated, scaled = stages_of(sums, rows, fit, fit.scale if one_pass.kernel is None else one_pass.kernel.scale)
        parts = _split_brier(rows, None if is_isotonic else BinSums(*sums["brier"]))
        interval, after = (interval_of(at.card.table, at.noise, _LEVEL, seed) for at in (stated, scaled))
        caveats = screen_temperature(rows, fit, check_bias=False)
        calls = Calls(
            data=[] if isinstance(preds, Iterator) else data,  # An iterator is spent.
            settings=spec_for(model, spec).arguments(only_changed=True),
            options=meaning | {"step": step, "process_group": process_group},
            has_model=model is not None,
        )
        diagnosis = Diagnosis(
            *(rows, fit, stated, scaled, interval, after),
            by_segment=SegmentSums.of(sums, rows),
            class_names=_class_names(layout.n_classes, classes, positive),
            top_label=top_label,
            outliers=next((issue.text for issue in caveats if issue.code == "outliers"), None),
            calls=calls,
        )
    verdict, units = diagnosis.verdict, units_of(rows, stated.residuals.bucket_weights)
    warn_of(*(issue for column in segments for issue in column.issues))
    warn_of(*_issues_of(rows), fit.problem, *caveats, *([] if model is None else mode_issues(model)))
    if verdict == NO_EVIDENCE or not units.are_too_few:
        warn_of_little_evidence(stated.card.table, units)

    kind, before = kind_for(layout, None), stated.card
    accuracy, confidence = _means(BinSums(*sums["top"]) if "top" in sums and not top_label else before.table)
    rate, probability = _means(before.table) if kind == "positive" and not top_label else (None, None)
    if top_label and verdict != NO_EVIDENCE:
        # Without the other classes' logits, what the model's own temperature would do cannot be tried.
        one_sided = abs(confidence - accuracy) > interval.estimate / 2
        verdict = (OVERCONFIDENT if confidence > accuracy else UNDERCONFIDENT) if one_sided else verdict
    return Report(
        n_samples=rows.counts.n_samples,
        accuracy=accuracy,
        mean_confidence=confidence,
        positive_rate=rate,
        mean_probability=probability,
        nll=before.nll,
        brier=float(parts.reliability - parts.resolution + parts.uncertainty + parts.remainder),
        reliability=float(parts.reliability),
        resolution=float(parts.resolution),
        uncertainty=float(parts.uncertainty),
        remainder=float(parts.remainder),
        decomposition="isotonic" if is_isotonic else "binned",
        kind="top_label" if top_label else kind,
        n_bins=n_bins,
        ece=interval.estimate,
        ece_low=interval.low,
        ece_high=interval.high,
        noise_floor=interval.noise_floor,
        p_value=interval.p_value,
        temperature=fit.temperature,
        temperature_error=fit.error,
        temperature_converged=fit.problem is None,
        nll_after=scaled.card.nll,
        ece_after=after.estimate,
        verdict=verdict,
        findings=diagnosis.findings,
        per_class=diagnosis.per_class(),
        segments=diagnosis.segments(),
        segment_intervals=diagnosis.segment_intervals(),
        n_units=units.number,
        units=str(units),
        weighting=units.weighting,
        notes=units.notes(),
        positive_ece=float(error_of(BinSums(*sums["positive"]))) if "positive" in sums else None,
    )


def _issues_of(rows: Rows) -> list[Issue]:
    """Those of any fit. A report also shows the NLL as it was stated, which a harmless floor leaves infinite."""
    floor, issues = rows.reader.spec.floor, rows.reader.issues(fitting=True)
    issues += [issue for issue in rows.counts.issues(floor) if issue.code != "impossible_outcomes"]
    if count := rows.counts.impossible_outcomes:
        text = (
            f"{count} of the true outcomes were given a probability of 0, or nearly. At 0 the NLL is infinite; "
            f"for the temperature it was raised to {min(floor) or LOWEST_FLOOR:.2g}."
        )
        issues.append(Issue("impossible_outcomes", text))
    return issues


def _class_names(n_classes: int, classes: Sequence[Any] | None, positive: Any) -> Sequence[Any]:
    """The name of each column of scores. A single score is that of the second class."""
    if classes is not None:
        return list(np.asarray(classes, dtype=object).tolist())[-n_classes:]
    if n_classes == 1:
        return [1 if positive is None else positive]
    return range(n_classes)


def _means(table: BinSums) -> tuple[float, float]:
    """The mean outcome, and the mean stated probability."""
    weight = table.weight.sum()
    return float(table.outcome.sum() / weight), float(table.probability.sum() / weight)


def _split_brier(rows: Rows, table: BinSums | None) -> BrierParts:
    """By these bins, or without any by isotonic regression."""
    weight = torch.tensor(rows.counts.weight, dtype=torch.float64)
    if table is not None:
        return binned_parts(table, weight)
    blocks, kind = list(rows.blocks()), brier_kind(rows.layout)
    found = softmax_isotonic_parts(blocks, rows.counts.weight) if kind == "classwise" else None
    return found or isotonic_parts([part for block in blocks for part in forecasts(block, kind)], weight)
