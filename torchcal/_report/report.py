"""One table that says whether a model is calibrated, how sure that is, what is wrong, and what would fix it.

`report` reads the rows, and then takes four steps, each in a file of its own: `measurements`, the `evidence` of the
tests, the `verdict` with its `findings`, and the `tables`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from torchcal._core.bins import check_bins
from torchcal._core.errors import check_integer
from torchcal._core.issues import Issue, raise_refusals, warn_of
from torchcal._core.pickles import public
from torchcal._core.ranks import Ranks
from torchcal._data.alignment import has_index, in_order_of
from torchcal._data.batches import Step
from torchcal._data.label_counts import Weighting
from torchcal._data.model import mode_issues, spec_for
from torchcal._data.read import read_rows
from torchcal._data.reading import Reading
from torchcal._data.rows import Rows
from torchcal._data.segments import segments_of
from torchcal._data.spec import Inputs, Spec, Task
from torchcal._data.stored import with_segments
from torchcal._fitting.label_leaks import segments_of_labels
from torchcal._fitting.temperature import SEPARABLE
from torchcal._fitting.unstated import Learnt
from torchcal._measures.bin_noise import Units, units_of, warn_of_few_units
from torchcal._measures.forecasts import kind_for
from torchcal._measures.one_outcome import check_verdict, present_classes
from torchcal._report import tables
from torchcal._report.evidence import Evidence
from torchcal._report.findings import FindingWriter
from torchcal._report.measurements import Measurements, means_of, measured
from torchcal._report.repairs import Calls
from torchcal._report.result import (
    NO_EVIDENCE,
    Report,
)
from torchcal._report.sums import OnePassSummary
from torchcal._report.verdict import Conclusion, conclude

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ROUNDING = 1e-9


@public("torchcal")
def report(
    preds: Any,
    target: Any = None,
    *,
    inputs: Inputs | None = None,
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
            With stored outputs, it may be the names of columns.
        process_group: The data-parallel group. Every row of its ranks counts; all must call, and all get the same.
        model: Run it on `preds`, which then holds its inputs. `report(model, loader)` does the same.
        top_label: `preds` holds only each prediction's confidence, and `target` whether it was right.

    The other arguments are those of `functional.calibration_interval` and `Calibrator.fit`.

    Tests:
        The temperature (by likelihood ratio), the classes or labels, the curve and the segments share 5% equally, and
        each is corrected for its number of tests (Bonferroni). Once one rejects, classes and the curve are tested again
        after the fitted T, and segments after the last repair of all rows, so that one fault is named once. If the
        other segments are sound, only the bad ones are named.

    Zeros and stand-ins:
        The figures count every row. The tests are of the classes that each row states, so a calibrated model passes
        them though it was rounded or cut to its top few. One more asks whether labels are unstated too often.

    Verdict:
        It is "overconfident" or "underconfident" if a temperature gains more than all other repairs, and removes at
        least half of the ECE's excess over its noise floor.

    Repairs:
        A temperature is given only below a p-value of 1e-5.
        Any other needs one of 0.001, and a gain of 10 nats over all rows.
        In cross-validation, a `SegmentScaler` must also beat the raw outputs and the repairs of all rows: by two
        standard errors on that segment, and at all on the whole. The call is written in the names of these arguments,
        or with `model` and `loader` for `report(model, loader)`. A gain is negligible under 0.1% of the NLL.

    Refused:
        Outputs that look like probabilities, with no `inputs`. Whole-number weights of independent rows with no
        `weighting`, if its two readings give other counts of rows. Labels that are clearly worse than chance, or
        shifted. And a verdict against rows that all have one label though the model predicts others, such as pairs with
        the winner first: swap the sides of a random half.

    Limits:
        Past `max_memory` the report streams; if the rows come only once, the ECE at the optimal T is interpolated, and
        a T that one pass cannot find is NaN. The Brier split is isotonic if, at 50 bytes a score, it fits `max_memory`
        (1 GB unless given). With `top_label=True`, T acts on the confidence's log-odds, and is not the model's own.

    Returns:
        A `Report`, which prints as a table.

    Examples:
        >>> logits = torch.tensor([4.0, -4.0]).repeat_interleave(400)
        >>> labels = torch.tensor([1] * 300 + [0] * 400 + [1] * 100)
        >>> found = report(logits, labels)
        >>> found.verdict, round(found.temperature, 2)
        ('overconfident', 3.64)
    """
    n_bins = check_bins(n_bins)
    seed = check_integer("seed", seed, 0)
    data_names = ["preds"] if target is None else ["preds", "target"]
    if model is None and isinstance(preds, nn.Module) and target is not None:  # report(model, loader)
        model, preds, target = preds, target, None
        data_names = ["loader"]
    if isinstance(preds, Iterator):  # It will be spent, so no repair can be fitted on it.
        data_names = []

    ranks = Ranks(process_group)
    if model is None and step is None:
        preds, by = with_segments(preds, by, ranks)
    segments = segments_of(in_order_of(preds if has_index(preds) else target, by, "by"), ranks)
    spec = Spec.checked(task, inputs, class_dim, ignore_index)
    meaning = {"weights": weights, "weighting": weighting, "groups": groups, "classes": classes, "positive": positive}
    running: dict[str, Any] = {"step": step, "batch_size": batch_size, "device": device, "progress": progress}
    reading = Reading(**meaning, **running, by=segments, model=model, max_memory=max_memory, ranks=ranks)
    one_pass = OnePassSummary(n_bins, has_pilot=ranks.group is None)

    with read_rows(preds, target, spec, reading, one_pass) as rows:
        issues = _issues_of(rows, reading)
        raise_refusals(issues)
        if top_label and rows.layout.n_classes != 1:
            raise ValueError(f"top_label=True takes one confidence a row, but there are {rows.layout.n_classes}.")

        evidence = Evidence(measured(rows, one_pass, n_bins, seed, max_memory, top_label))
        class_names = _class_names(rows.spec, classes, positive)
        calls = Calls(
            data=data_names,
            settings=_settings_of(spec_for(model, spec), rows),
            options=meaning | {"step": step, "process_group": process_group},
            has_model=model is not None,
        )
        conclusion = conclude(evidence, FindingWriter(evidence, calls, class_names, top_label))

    found = evidence.found
    units = units_of(rows, found.given.residuals.bucket_weights)
    is_cleared = conclusion.verdict == NO_EVIDENCE
    if not is_cleared and top_label:
        # Without the other classes' logits, what the model's own temperature would do cannot be tried.
        conclusion = conclusion._replace(verdict=evidence.direction() or conclusion.verdict)
    elif not is_cleared:
        check_verdict(present_classes(rows), lambda: found.accuracy < 1 - _ROUNDING)

    warn_of(*issues, _remark_on_temperature(found, rows, is_cleared and not top_label), *found.screened.fit.caveats)
    if is_cleared or not units.are_too_few:
        warn_of_few_units(found.given.card.table, units)
    kind = "top_label" if top_label else kind_for(rows.layout, None)
    return _assembled(evidence, conclusion, units, class_names, kind, n_bins)


def _remark_on_temperature(found: Measurements, rows: Rows, is_cleared: bool) -> Issue | None:
    problem = found.screened.fit.problem
    if problem is not None and problem.is_refusal:  # All that is said of the raw outputs still holds.
        return Issue("no_fit", f"No T is given. {problem.text}")
    if problem == SEPARABLE and is_cleared and len(present_classes(rows)) == 1:
        return None  # A rare event did not happen, as the model expected.
    return problem


def _assembled(
    evidence: Evidence, conclusion: Conclusion, units: Units, class_names: Sequence[Any], kind: str, n_bins: int
) -> Report:
    found = evidence.found
    fit, parts, ece = found.screened.fit, found.brier, found.given_ece
    rate, probability = means_of(found.given.card.table) if kind == "positive" else (None, None)
    result = Report(
        n_samples=evidence.rows.counts.n_samples,
        accuracy=found.accuracy,
        mean_confidence=found.confidence,
        positive_rate=rate,
        mean_probability=probability,
        nll=found.given.card.nll,
        brier=float(parts.reliability - parts.resolution + parts.uncertainty + parts.remainder),
        reliability=float(parts.reliability),
        resolution=float(parts.resolution),
        uncertainty=float(parts.uncertainty),
        remainder=float(parts.remainder),
        decomposition="isotonic" if found.is_brier_isotonic else "binned",
        kind=kind,
        n_bins=n_bins,
        ece=ece.estimate,
        ece_low=ece.low,
        ece_high=ece.high,
        noise_floor=ece.noise_floor,
        p_value=ece.p_value,
        temperature=fit.temperature,
        temperature_error=fit.error,
        temperature_converged=fit.problem is None,
        nll_after=found.nll_after,
        ece_after=found.ece_after,
        verdict=conclusion.verdict,
        findings=conclusion.findings,
        per_class=tables.per_class(evidence, class_names),
        segments=tables.per_segment(evidence),
        segment_intervals=tables.segment_intervals(evidence),
        n_units=units.number,
        units=str(units),
        weighting=units.weighting,
        notes=(*units.notes(), *_notes_on_unstated(found.screened.learnt)),
        positive_ece=found.positive_ece,
    )
    if found.has_temperature:
        return result
    return replace(result, temperature=math.nan, temperature_error=None, nll_after=math.nan, ece_after=math.nan)


def _settings_of(spec: Spec, rows: Rows) -> dict[str, Any]:
    """What a repair's constructor must be told."""
    settings = spec.arguments(only_changed=True)
    if not spec.inputs_assumed and not rows.signs.counts.n_against:  # Otherwise it may take them for probabilities.
        settings["inputs"] = spec.inputs
    return settings


def _issues_of(rows: Rows, reading: Reading) -> list[Issue]:
    """Those of any fit, the cause of an infinite NLL, and those of the model and the segments."""
    issues = rows.input_issues() + rows.counts.issues()
    if not rows.grouping.is_grouped:  # Groups are counted in place of their rows, however the weights are read.
        issues += rows.counts.unclear_weighting()
    if count := rows.counts.impossible_outcomes:
        text = (
            f"{count} of the true outcomes were given a probability of 0, or nearly. At 0 the NLL is infinite. A "
            "calibrator learns what such a 0 is worth, and makes it finite."
        )
        issues.append(Issue("impossible_outcomes", text))
    issues += segments_of_labels(rows)
    if reading.model is not None:
        issues += mode_issues(reading.model)
    return issues + [issue for column in reading.by for issue in column.issues]


def _notes_on_unstated(learnt: Learnt | None) -> list[str]:
    if learnt is None or not learnt.n_labels:
        return []
    return [
        f"About {learnt.n_labels:,.0f} labels fell on a zero or a stand-in. The figures count those rows; T and the "
        "verdict rest on the stated classes, and on whether that is more than the rows leave room for."
    ]


def _class_names(spec: Spec, classes: Sequence[Any] | None, positive: Any) -> Sequence[Any]:
    """The name of each column of scores. A single score is that of the second class."""
    assert spec.layout is not None
    n_classes = spec.layout.n_classes
    if classes is None:
        classes = spec.classes
    if classes is not None:
        return list(np.asarray(classes, dtype=object).tolist())[-n_classes:]
    if n_classes == 1:
        return [1 if positive is None else positive]
    return range(n_classes)
