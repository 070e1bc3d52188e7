"""Chooses a calibrator by cross-validation."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchcal._calibrators import registry
from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.temperature import TemperatureScaler
from torchcal._core.bins import check_bins
from torchcal._core.errors import RefusalError, check_choice, check_flag, check_integer
from torchcal._core.issues import argument, warn_of
from torchcal._core.memory import parse_bytes, require_memory
from torchcal._core.pickles import public
from torchcal._core.precision import HOST
from torchcal._data.label_counts import Weighting
from torchcal._data.read import read_rows
from torchcal._data.reading import Reading
from torchcal._data.rows import Rows
from torchcal._data.spec import Inputs, Layout, Spec, Task
from torchcal._fitting.chance import misaligned_labels
from torchcal._fitting.columns import is_one_vs_rest
from torchcal._fitting.readings import issues_for_a_curve
from torchcal._fitting.score_tests import measure_dependence
from torchcal._report.choice import choose, clear_losers
from torchcal._report.comparison import Comparison, Row
from torchcal._report.cross_validation import FoldedRows, Trial, deal_into_folds

METHODS = ("none", *registry.FITTED_ON_LABELS)
"""From the simplest."""

_MOST_MATRIX_WORK = 2e9
_BYTES_PER_SCORE = 24
_FEW_POSITIVES = 20
_WORTH_DROPPING, _ENOUGH_UNITS = 2**18, 500
"""Scores, and independent rows. With fewer, the whole table costs little or one fold tells little."""


@public("torchcal")
def compare(
    logits: Any,
    labels: Any = None,
    *,
    methods: Sequence[str] | None = None,
    n_folds: int = 5,
    seed: int = 0,
    n_bins: int = 15,
    smooth: bool = True,
    task: Task | None = None,
    inputs: Inputs | None = None,
    class_dim: int | None = None,
    ignore_index: int | None = -100,
    weights: Any = None,
    weighting: Weighting | None = None,
    groups: Any = None,
    classes: Sequence[Any] | None = None,
    positive: Any = None,
    device: torch.device | str | None = None,
    max_memory: int | str | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Cross-validate the calibrators and no calibration, and fit the simplest that is as good as the best.

    A method is as good if its held-out NLL is within 1.5 standard errors of the lowest, on paired differences, and
    within 2%. From the simplest, they are "none", "temperature", "platt", "beta", "vector", "matrix", "spline",
    "histogram" and "isotonic". If the spline is tried, another method must also be clearly better than it, or simpler
    and shown to be within 0.4%. So a few labels, which show little, get the spline. All rows are held in memory.

    Args:
        methods: Which to try, whatever they cost. By default, all that apply and are not too costly.
        n_folds: The folds are stratified by class, keep groups whole, and are drawn from `seed`.
        n_bins: For the ECE, and for the histogram.
        smooth: For the histogram and the isotonic fit.

    The other arguments are those of `Calibrator` and its `fit`.

    Skipped:
        A method is skipped if it refuses the rows of some fold. Unless `methods` names it, so is one that equals
        another on this task, or is a histogram or isotonic fit on under 20 rows of the rarer outcome, or is too costly
        for N rows of K scores: beta, spline and isotonic above N K = 2e7, Platt above 5e7, vector and histogram above
        2e8, and the matrix above N K^2 = 2e9. From N K = 262,144 on, so is one that has fallen three standard errors
        behind after some fold, unless it is "none" or "temperature".

    Weights:
        Whole numbers need `weighting`. With "frequency", a row's repeats are dealt into several folds.

    Returns:
        A `Comparison`, which prints as a table. Its `best` is the chosen method, fitted on all rows.

    Examples:
        >>> logits = torch.tensor([4.0, -4.0]).repeat_interleave(100)
        >>> labels = torch.tensor([1] * 75 + [0] * 100 + [1] * 25)
        >>> compare(logits, labels).method
        'temperature'
    """
    names = _method_names(methods)
    n_folds = check_integer("n_folds", n_folds, 2)
    seed = check_integer("seed", seed, 0)
    n_bins = check_bins(n_bins)
    check_flag("smooth", smooth)
    spec = Spec.checked(task, inputs, class_dim, ignore_index)
    reading = Reading(
        weights=weights,
        weighting=weighting,
        groups=groups,
        classes=classes,
        positive=positive,
        device=device,
        max_memory=max_memory,
        progress=progress,
    )

    with read_rows(logits, labels, spec, reading) as rows:
        _require_room(rows, max_memory)
        _refuse_unsound(rows)
        data = deal_into_folds(rows, weighting, n_folds, seed)
        if data.groups is not None:
            measure_dependence(rows)  # Rows of one group count for less, in what is skipped and in what is chosen.
        build = partial(_build, rows.layout, rows.spec.inputs, n_bins, smooth)
        unsuitable = _unsuitable_methods(rows, data) if methods is None else {}
        trials = {name: Trial(partial(build, name), data, n_bins) for name in names if name not in unsuitable}
        left_out = unsuitable | _run_folds(trials, data, rows, were_named=methods is not None)
        trials = {name: trial for name, trial in trials.items() if name not in left_out}

    table = _table_of(trials, data)
    losses = {name: trial.losses for name, trial in trials.items()}
    n_independent = rows.counts.n_effective / rows.counts.dependence
    method, reason = choose(losses, data.mean_and_error, n_independent)

    best = build(method)
    if method != "none":
        data.fit(best, data.whole, progress)
    best._spec = _spec_of_original_outputs(best, spec, rows)
    return Comparison(
        method=method,
        best=best,
        rows=table,
        skipped={name: left_out[name] for name in names if name in left_out},
        n_samples=rows.counts.n_samples,
        n_folds=len(data.folds),
        n_units=data.units.number,
        weighting=data.units.weighting,
        notes=data.units.notes(),
        reason=reason,
    )


def _method_names(methods: Sequence[str] | None) -> list[str]:
    """From the simplest, in whatever order they were given."""
    if methods is None:
        return list(METHODS)
    if isinstance(methods, str) or len(methods) == 0:
        raise ValueError(f"methods must be a list of one or more of {METHODS}, but is {methods!r}.")
    for name in methods:
        check_choice("methods", name, METHODS)
    return [name for name in METHODS if name in methods]


def _require_room(rows: Rows, max_memory: int | str | None) -> None:
    allowed = None if max_memory is None else parse_bytes("max_memory", max_memory)
    remedy = f"Raise {argument('max_memory')}, or compare on a sample and fit the chosen method on all rows."
    require_memory("compare holds all rows", rows.n_scores * _BYTES_PER_SCORE, allowed, rows.device or HOST, remedy)


def _refuse_unsound(rows: Rows) -> None:
    """Each fit sees only a part of the rows, and no longer knows what the caller left unsaid about them."""
    refusals = [issue for issue in rows.counts.issues() if issue.is_refusal]
    warn_of(*issues_for_a_curve(rows), *refusals, *rows.counts.unclear_weighting())
    warn_of(misaligned_labels(rows))


def _build(layout: Layout, inputs: Inputs, n_bins: int, smooth: bool, name: str) -> Calibrator:
    if name == "none":
        return TemperatureScaler(temperature=1, task=layout.task, inputs=inputs, ignore_index=None)
    smooth = smooth or name in ("platt", "beta")  # Their smoothing guards the small folds.
    return registry.build(name, n_bins=n_bins, smooth=smooth, task=layout.task, inputs=inputs, ignore_index=None)


def _unsuitable_methods(rows: Rows, data: FoldedRows) -> dict[str, str]:
    """Each with the reason."""
    n_rarer = _rarer_count(rows, data)
    reasons = {name: _reason_to_skip(name, rows.layout, len(data.weights), n_rarer) for name in METHODS}
    return {name: reason for name, reason in reasons.items() if reason}


def _run_folds(trials: dict[str, Trial], data: FoldedRows, rows: Rows, were_named: bool) -> dict[str, str]:
    """Take all methods through one fold after another, and say why any fell out.

    A method that was asked for does so only if it refuses the rows. Any other error means that it should not have been.
    """
    left_out: dict[str, str] = {}
    excused = RefusalError if were_named else ValueError
    drops_losers = not were_named and rows.n_scores >= _WORTH_DROPPING and data.units.number >= _ENOUGH_UNITS
    for fold, held_out in enumerate(data.folds):
        seen = data.all_but(fold)
        for name in [name for name in trials if name not in left_out]:
            try:
                trials[name].add_fold(seen, held_out.block)
            except excused as error:
                left_out[name] = str(error)
                if len(left_out) == len(trials):  # There is nothing to choose from.
                    raise
            rows.progress.advance(len(held_out.block) + len(seen.block), name)
        if drops_losers and fold + 1 < len(data.folds):
            losses = {name: trial.losses for name, trial in trials.items() if name not in left_out}
            left_out |= clear_losers(losses, data.mean_and_error)
    return left_out


def _rarer_count(rows: Rows, data: FoldedRows) -> float:
    """How many independent rows have the rarer outcome."""
    counts = rows.counts
    by_outcome = counts.by_class[:2]
    if data.repeats is None:
        by_outcome = by_outcome / counts.outcome_weights
    effective = by_outcome / counts.dependence
    if is_one_vs_rest(rows.layout):
        return float(effective[1].min())  # Among many classes, the choice rests on all of them together.
    return float(effective.min())


def _reason_to_skip(name: str, layout: Layout, n_rows: int, n_rarer: float) -> str | None:
    width = layout.n_classes
    if name in ("histogram", "isotonic") and n_rarer < _FEW_POSITIVES:
        return "a table would win on so few rows of the rarer outcome only by chance"
    if name == "matrix" and width <= (1 if layout.sigmoid else 2):
        return "on a binary task it is the same as vector"
    if _is_too_costly(name, n_rows, width):
        return f"too costly for {n_rows:,} rows of {width:,} scores; name it in methods to try it all the same"
    return None


def _is_too_costly(name: str, n_rows: int, width: int) -> bool:
    if name == "none":
        return False
    if name == "matrix" and n_rows * width**2 > _MOST_MATRIX_WORK:
        return True
    return n_rows * width > registry.METHODS[name].most_scores


def _table_of(trials: dict[str, Trial], data: FoldedRows) -> dict[str, Row]:
    lowest = min(trials.values(), key=lambda trial: float(trial.losses.sum()))
    accuracy_before = data.uncalibrated_accuracy()
    table = {}
    for name, trial in trials.items():
        nll, nll_error = data.mean_and_error(trial.losses)
        excess, excess_error = data.mean_and_error(trial.losses - lowest.losses)
        table[name] = Row(
            nll=nll,
            nll_error=nll_error,
            excess=excess,
            excess_error=excess_error,
            brier=trial.brier(),
            ece=trial.ece(),
            accuracy_change=trial.accuracy() - accuracy_before,
            fit_seconds=statistics.fmean(trial.fit_seconds),
            converged=trial.converged,
        )
    return table


def _spec_of_original_outputs(fitted: Calibrator, declared: Spec, rows: Rows) -> Spec:
    """The calibrator was fitted on flat rows, but must take outputs in the shape in which they came."""
    layout = rows.layout
    spec = replace(
        declared, inputs=rows.spec.inputs, layout=layout, unstated=fitted._spec.unstated, **rows.spec.names()
    )
    return replace(spec, has_small_scores=layout.sigmoid and rows.signs.are_small)
