"""Finds labels that no map should be fitted to: those that are flipped or shifted, and those that never differ.

Each yes-or-no question, or class against the rest, has a rank test: S = sum w (y - mean y) (rank - mean rank), which
is above 0 if the area under its ROC curve is above a half. Ranks do not change with a temperature, an offset or a far
score, so a model that is only miscalibrated passes. Among three or more classes S is also found with the labels moved
on by each number of classes, since a neighbouring class can resemble the true one and so do better than chance.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcal._core.block import Block
from torchcal._core.design_effect import centred, effective_count, shows_dependence
from torchcal._core.issues import Issue, argument, refusal
from torchcal._core.precision import HOST, Floats, to_float64, upcast
from torchcal._core.sums import Sums
from torchcal._data.rows import Rows
from torchcal._fitting.columns import in_columns, is_one_vs_rest
from torchcal._fitting.fit_statistics import score_rows
from torchcal._fitting.temperature import CLEARLY
from torchcal._kernels.columns import column_scores

_LOOKS = ((2**9, 2**12), (2**13, 2**16), (2**18, 2**19))
"""The most rows and scores of each sample. The first costs next to nothing, and settles it for a sound model."""
_LEAST_ROWS = 32
_PROMISING = 1.0
"""Standard deviations above chance. Labels that are clearly worse than chance do not get there on a sample."""
_BETTER = 1.1
"""Shifted labels must have so many times the S of the given ones. For calibrated outputs, no shift has a higher S."""

PAIRS = (
    "If the rows are pairs with the winner first, as a reward model's margins are, use TemperatureScaler, which needs "
    "no other outcome; or swap the sides of a random half of the pairs, which negates their margins and flips their "
    "labels. Otherwise use data with every outcome."
)
ONE_OUTCOME = refusal(
    "one_outcome",
    f"Every calibration row has the same outcome, so this map would predict it whatever the score. {PAIRS}",
)
_MANY_ROWS, _MANY_EXPECTED = 100, 30
"""An outcome is missing by design if so many rows have none, where the model expected so many."""


class _Sample(NamedTuple):
    """On the host, with only the rows that count."""

    logits: Tensor
    labels: Any
    """(n,) class indices if each class is set against the rest, and otherwise (n, C) targets."""
    weights: Floats
    """(n, 1) or (n, C)."""
    groups: Tensor | None
    are_repeats: bool
    """Each weight was declared to count rows."""


class _Verdict(NamedTuple):
    issue: Issue | None
    is_settled: bool
    """More rows would not change it."""


def has_one_outcome(rows: Rows) -> bool:
    """Whether all rows are of one class, or no label of a multilabel task is ever seen both ways."""
    positives, negatives = rows.counts.by_class.numpy()[:2]
    return not ((positives > 0) & (negatives > 0)).any()


def may_be_pairs(rows: Rows) -> bool:
    """With the winner first, of which only a temperature can be learnt. Scores with no positive are a rare event's."""
    return has_one_outcome(rows) and bool(rows.counts.positives.any())


def one_outcome(rows: Rows) -> Issue | None:
    """For any map with a bias. Where the other outcomes may be absent by chance, it falls back on a temperature."""
    if _lacks_outcomes(rows) and _expected_others(rows) >= _MANY_EXPECTED:
        return ONE_OUTCOME
    return None


def _lacks_outcomes(rows: Rows) -> bool:
    """Whether all rows are of one class, and are too many for that to be the usual luck with a rare one."""
    return rows.counts.n_effective >= _MANY_ROWS and has_one_outcome(rows)


def _expected_others(rows: Rows) -> float:
    """How many rows the model itself expected to have another outcome than they did."""

    def doubt(tile: Block) -> Tensor:
        nll = score_rows(tile, tile.as_logits().scores).nll
        return (-to_float64(nll).neg().expm1() * to_float64(tile.all_weights())).sum()

    sample = rows.sample(_MANY_ROWS**2)
    return float(sample.sum(doubt, tiled=True, is_pass=False)) / sample.counts.weight * rows.counts.n_effective


def misaligned_labels(rows: Rows) -> Issue | None:
    """Refuse labels that are clearly worse than chance, or clearly shifted. A collective."""
    n_held = rows.n_scores / rows.layout.n_classes * rows.held_share / rows.share
    for n_rows in _sizes_of_looks(rows):
        sample = _sample_of(_look(rows, n_rows), rows)
        if sample is None:
            continue
        with np.errstate(all="ignore"):  # A column may have no spread.
            verdict = _judge_classes(sample) if is_one_vs_rest(rows.layout) else _judge_questions(sample, rows)
        if verdict.is_settled or n_rows >= n_held:
            return verdict.issue
    return None


def _sizes_of_looks(rows: Rows) -> list[int]:
    return sorted({max(_LEAST_ROWS, min(n_rows, n_scores // rows.layout.n_classes)) for n_rows, n_scores in _LOOKS})


def _look(rows: Rows, n_rows: int) -> Sums:
    def parts_of(tile: Block) -> Sums:
        """A GPU only hands the rows over: so few cost less on the host than the launches would."""
        parts = {"logits": [tile.as_logits().scores], "labels": [tile.labels]}
        parts["weights"] = [torch.ones(len(tile), device=HOST) if tile.weights is None else tile.weights]
        if rows.grouping.is_grouped:
            parts["groups"] = [tile.column("group")]
        return parts

    return rows.sample(n_rows).sum(parts_of, tiled=True, is_pass=False)


def _sample_of(parts: Sums, rows: Rows) -> _Sample | None:
    if not parts:
        return None
    layout, counts = rows.layout, rows.counts
    # Batches may differ in their number of classes, and in the form of their labels and weights.
    logits = np.concatenate([_at_width(upcast(part), layout.n_classes).numpy() for part in parts["logits"]])
    labels = np.concatenate([_in_one_form(part.numpy(), rows) for part in parts["labels"]])
    ones = np.ones(layout.n_classes if layout.sigmoid else 1)
    weights = np.concatenate([part.numpy().reshape(len(part), -1) * ones for part in parts["weights"]])
    counted = (weights > 0).any(1)
    if not counted.any():
        return None
    groups = torch.from_numpy(torch.cat(parts["groups"]).numpy()[counted]) if "groups" in parts else None
    are_repeats = counts.weighting == "frequency" and not counts.weighting_assumed and groups is None
    if not counted.all():
        logits, labels, weights = logits[counted], labels[counted], weights[counted]
    return _Sample(torch.from_numpy(logits), labels, weights, groups, are_repeats)


def _at_width(logits: Tensor, width: int) -> Tensor:
    return logits if logits.shape[1] == width else pad(logits, (0, width - logits.shape[1]), value=-math.inf)


def _in_one_form(labels: Any, rows: Rows) -> Any:
    if is_one_vs_rest(rows.layout):
        return labels.argmax(1) if labels.ndim == 2 else labels
    if rows.layout.sigmoid:
        return labels.astype(np.float64)
    return labels.astype(np.float64).reshape(len(labels), -1)[:, -1:]


def _judge_questions(sample: _Sample, rows: Rows) -> _Verdict:
    scores, targets = column_scores(sample.logits, rows.layout.sigmoid, False).numpy(), sample.labels
    if _lacks_outcomes(rows):  # These are taken for pairs, and the sides of every other one are swapped.
        is_swapped = np.arange(len(scores))[:, None] % 2 == 1
        scores = np.where(is_swapped, -scores, scores)
        targets = np.where(is_swapped, 1 - targets, targets)
    terms, variances = _rank_terms(targets, _centred_ranks(scores, sample.weights), sample)
    overall = _overall(terms, variances, sample)
    each = _deviations(terms, variances, sample) if len(variances) > 1 else np.array([overall])
    is_flipped = each < -_bar_among(len(variances))
    if not is_flipped.any() and overall >= -CLEARLY:
        return _Verdict(None, overall > _PROMISING)
    where = in_columns(rows.layout, is_flipped) if is_flipped.any() else ""
    text = (
        f"The outputs are clearly worse than chance{where}: the higher the score, the rarer a positive. The labels "
        f"seem to be flipped, or the score is that of the other class. Check which outcome is 1, or name it with "
        f"{argument('positive')}; negate a score that falls as a positive gets likelier, such as a distance."
    )
    return _Verdict(refusal("worse_than_chance", text), True)


def _judge_classes(sample: _Sample) -> _Verdict:
    verdict = _judge_logits(sample.logits, sample)
    if verdict.issue is None:
        return verdict
    # A heavy bias of one class changes what "the rest" is for all others, so the fault must also show without it.
    typical = sample.logits.log_softmax(1).nan_to_num(neginf=math.nan).nanmedian(0).values.nan_to_num(0)
    frequencies = torch.from_numpy(sample.labels).bincount(minlength=len(typical)) + 0.5
    return _judge_logits(sample.logits - typical + frequencies.log(), sample)


def _judge_logits(logits: Tensor, sample: _Sample) -> _Verdict:
    n_classes = logits.shape[1]
    ranks = _centred_ranks(column_scores(logits, False, False).numpy(), sample.weights)
    classes = np.arange(n_classes)
    shifted_labels = (sample.labels[:, None] + classes) % n_classes

    def terms_at(shift: int) -> tuple[Floats, Floats]:
        return _rank_terms((shifted_labels[:, shift, None] == classes).astype(np.float64), ranks, sample)

    terms, variances = terms_at(0)
    as_given = _overall(terms, variances, sample)

    sums_by_shift = (np.take_along_axis(ranks, shifted_labels, 1) * sample.weights).sum(0)
    best, given_sum = int(sums_by_shift.argmax()), float(sums_by_shift[0])
    # The sums add up to about 0, so negated logits make every shift look somewhat good.
    seems_shifted = best != 0 and float(sums_by_shift[best]) > max(_BETTER * given_sum, -given_sum)
    gain = 0.0
    if seems_shifted:
        best_terms, best_variances = terms_at(best)
        gain = _overall(best_terms - terms, best_variances + variances, sample)

    if gain > _bar_among(n_classes):
        change = f"plus {best}" if 2 * best <= n_classes else f"minus {n_classes - best}"
        fault = f"The labels seem to be shifted: the outputs fit each label {change} better than the label itself."
    elif as_given < -CLEARLY:
        fault = "The outputs are clearly worse than chance: a class is rarer where its score is higher."
    else:
        return _Verdict(None, as_given > _PROMISING and not seems_shifted)
    remedy = f"Number the labels from 0 in the order of the outputs' columns, or name those with {argument('classes')}."
    return _Verdict(refusal("worse_than_chance", f"{fault} {remedy}"), True)


def _centred_ranks(scores: Floats, weights: Floats) -> Floats:
    """Within each column. Tied scores share their mean rank."""
    by_column = np.ascontiguousarray(scores.T)
    # As places among all scores, so that one search for ties serves all columns.
    order = (by_column.argsort(1) + len(scores) * np.arange(len(by_column))[:, None]).ravel()
    in_order = by_column.ravel()[order]
    is_border = np.concatenate([[True], in_order[1:] != in_order[:-1], [True]])
    is_border[:: len(scores)] = True
    borders = np.flatnonzero(is_border)
    ranks = np.empty(scores.size)
    ranks[order] = (borders[:-1] + borders[1:]).repeat(borders[1:] - borders[:-1])
    return _less_mean(ranks.reshape(by_column.shape).T, weights)


def _less_mean(values: Floats, weights: Floats) -> Floats:
    # Measured from the first row, so that a column that never differs is exactly 0.
    values = values - values[:1]
    return values - _mean(values, weights)


def _mean(values: Floats, weights: Floats) -> Floats:
    mean: Floats = (values * weights).sum(0) / np.maximum(weights.sum(0), 1e-300)
    return mean


def _rank_terms(targets: Floats, ranks: Floats, sample: _Sample) -> tuple[Floats, Floats]:
    """The (n, C) terms of S, and the (C,) variance of their sum if the ranks have nothing to do with the labels."""
    residuals = _less_mean(targets, sample.weights) * sample.weights
    return residuals * ranks, _scatter(residuals, sample) * _mean(ranks * ranks, sample.weights)


def _scatter(terms: Floats, sample: _Sample) -> Floats:
    """The sum of the squares of weighted terms. A row that stands for w repeats adds w squares of 1 / w of it."""
    squares = terms * terms
    if sample.are_repeats:
        squares /= sample.weights.max(1, keepdims=True)
    total: Floats = squares.sum(0)
    return total


def _overall(terms: Floats, variances: Floats, sample: _Sample) -> float:
    """The `_deviations` of all columns together."""
    return float(_deviations(terms.sum(1, keepdims=True), variances.sum(keepdims=True), sample)[0])


def _deviations(terms: Floats, variances: Floats, sample: _Sample) -> Floats:
    """Each column's sum, in standard deviations. A few rare rows, or a few groups, cannot make it large."""
    scatter = _scatter(terms, sample)
    # Untied ranks lie within sqrt(3) standard deviations. Past that, a few terms are so large that S is not normal.
    variances = np.maximum(variances, scatter / 3)
    if sample.groups is not None:
        parts = (terms, scatter, sample.weights.sum(1))
        variances = variances * _group_effect(sample.groups, *map(torch.from_numpy, parts))
    return np.where(variances > 0, terms.sum(0) / np.sqrt(variances), 0)


def _group_effect(groups: Tensor, terms: Tensor, scatter: Tensor, weights: Tensor) -> float:
    groups = groups.unique(return_inverse=True)[1]
    group_weights = groups.bincount(weights)
    totals = terms.new_zeros(len(group_weights), terms.shape[1]).index_add_(0, groups, terms)
    effect = float((centred(totals, group_weights[:, None]).square().sum() / scatter.sum()).nan_to_num())
    n_groups = effective_count(group_weights)
    if not shows_dependence(effect, n_groups):
        return 1.0
    # Few groups give a rough estimate, which Student's t allows for: this is its bar, to the first order.
    return effect * (1 + (CLEARLY**2 + 1) / (4 * (n_groups - 1))) ** 2


def _bar_among(n_tests: int) -> float:
    """The largest of so many deviations passes it by chance as seldom as a single one passes `CLEARLY`."""
    return math.sqrt(CLEARLY**2 + 2 * math.log(n_tests))
