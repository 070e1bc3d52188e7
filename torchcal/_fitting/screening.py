"""Fits T on what the rows state, and looks for what it hides: labels that are misaligned, or a class bias.

A row's gap is how far its true class lies below the top logit. The NLL grows with the gap without bound, so one
stand-in of -9999 outweighs thousands of ordinary rows. A fit is about one pass, so the search for stand-ins and the
other checks must cost far less: a glance at a few hundred rows decides which of them are run.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.issues import Issue, argument, refusal, warnings_enabled
from torchcal._core.sums import Sums
from torchcal._core.unstated import Unstated
from torchcal._data.rows import Rows
from torchcal._fitting.chance import has_one_outcome, misaligned_labels, one_outcome
from torchcal._fitting.score_tests import bias_gain, residual_sums
from torchcal._fitting.stated import (
    depth_of_unstated,
    depth_of_zeros,
    gaps_of,
    glimpse,
    has_empty_stretch,
    least_depth,
    shows_stand_ins,
    stated,
)
from torchcal._fitting.temperature import WORSE_THAN_CHANCE, TemperatureFit, fit_temperature
from torchcal._fitting.unstated import Learnt, learn_unstated, rows_filled
from torchcal._kernels.sigmoid import temperature_sums

_GLANCE_SCORES, _GLANCE_SHARE, _GLANCE_ROWS = 2**15, 64, 128
"""A glance takes the most of: so many scores, one in so many, and so many rows."""
CLOSE_LOOK = 2**21
"""Scores in the sample that confirms a suspicion. It costs a few milliseconds."""
_LARGE_GAIN = 0.03
"""The share of the NLL that a class bias must cost to be worth a warning."""
_BEYOND_CHANCE = 25
"""A deviance of five standard deviations."""
_UNSEEN_GAPS = 0.1
"""A glance has missed something if all rows have this much larger a mean gap, beyond chance."""
_UNEVEN_SLOPES = 4
"""One far label makes the variance of T many times that of a model whose probabilities are right."""
_LEAST_CHANGE = 1.2
_WEAK = 2 / 3
"""Labels are tested only if T leaves this share of the NLL of equal probabilities. Misaligned ones leave nearly all."""


class Screened(NamedTuple):
    fit: TemperatureFit
    """Its NLLs are those of all rows, and its `problem` is also any refusal of their labels."""
    stated_fit: TemperatureFit
    stated_rows: Rows
    """These two leave out what is unstated, and the rows whose label is."""
    learnt: Learnt | None

    @property
    def unstated(self) -> Unstated | None:
        return self.learnt and self.learnt.unstated


def screened_labels(rows: Rows) -> list[Issue]:
    """The refusal of any labels that a map with a bias or a free slope would otherwise learn."""
    refused = one_outcome(rows)
    # A quiet fit is a trial on a part of some rows, all of which were tested together.
    if refused is None and warnings_enabled():
        refused = misaligned_labels(rows)
    return [] if refused is None else [refused]


def screened_temperature(rows: Rows, start: float = 1.0, *, check_bias: bool = True, **search: Any) -> Screened:
    """T with its error, and what the unstated logits are worth. `search` is for `fit_temperature`."""
    glance_rows = max(_GLANCE_ROWS, max(_GLANCE_SCORES, rows.n_scores // _GLANCE_SHARE) // rows.layout.n_classes)
    check_bias = check_bias and _can_show_bias(rows, glance_rows)

    def fit_and_glance(depth: float) -> tuple[Rows, TemperatureFit, Sums]:
        """Of what the rows state, if the logits beyond this depth are unstated."""
        stated_rows = rows
        if depth < math.inf or rows.spec.inputs == "probs":
            stated_rows = rows.map(partial(stated, depth=depth), same_counts=True)
        # A kernel may read probabilities where they lie, if nothing is to be left out.
        fit = fit_temperature(stated_rows if depth < math.inf else rows, start, with_error=True, **search)
        return stated_rows, fit, _glance(stated_rows.sample(glance_rows), fit.scale if check_bias else None)

    # Exact zeros were counted as the rows were read. Stand-ins are sought only if the first fit gives cause.
    depth = depth_of_zeros(rows)
    stated_rows, stated_fit, seen = fit_and_glance(depth)
    is_suspect = _may_have_stand_ins(seen, stated_fit, rows)
    has_stand_ins = False
    if is_suspect and (shallower := depth_of_unstated(rows)) < depth:
        has_stand_ins = True
        depth = shallower
        stated_rows, stated_fit, seen = fit_and_glance(depth)

    passes = rows.progress.passes  # The result counts only those of the fits.
    fit, learnt = stated_fit, None
    if depth < math.inf:
        learnt = learn_unstated(rows, depth, stated_fit.temperature)
        fit = _on_all_rows(stated_fit, rows, stated_rows, learnt.unstated)
    if is_suspect and rows.mode == "one_pass" and fit.problem in (None, WORSE_THAN_CHANCE):
        fit = replace(fit, problem=_missed_in_one_pass(stated_fit, stated_rows, has_stand_ins) or fit.problem)
    if warnings_enabled():
        caveats = _caveats(fit, rows, stated_rows, seen)
        problem = next((issue for issue in caveats if issue.is_refusal), fit.problem)
        fit = replace(fit, problem=problem, caveats=caveats)
    rows.progress.passes = passes
    return Screened(fit, stated_fit, stated_rows, learnt)


def _can_show_bias(rows: Rows, glance_rows: int) -> bool:
    if not warnings_enabled() or rows.counts.is_ragged or 4 * glance_rows <= rows.layout.n_classes:
        return False
    # Where the winner always comes first, a bias towards it would gain much and mean nothing.
    return not has_one_outcome(rows)


def _glance(sample: Rows, scale: float | None) -> Sums:
    """The gaps of these rows, the logits of a few, and with a scale their `residual_sums`. All come in one copy."""
    has_glimpse = False

    def look(block: Block) -> Sums:
        nonlocal has_glimpse
        sums = {} if scale is None else residual_sums(block, scale)
        glimpses = [] if has_glimpse else [glimpse(block).scores.contiguous()]
        has_glimpse = True
        return sums | {"gaps": [gaps_of(block, ignored=-1).flatten()], "glimpses": glimpses}

    return sample.sum(look, tiled=True, is_pass=False)


def _may_have_stand_ins(seen: Sums, fit: TemperatureFit, rows: Rows) -> bool:
    are_probs, n_rows = rows.spec.inputs == "probs", rows.counts.n_effective
    if any(shows_stand_ins(scores, rows.layout.sigmoid, are_probs) for scores in seen["glimpses"]):
        return True
    if fit.mean_gap * rows.counts.n_samples < least_depth(rows):
        return False
    gaps = torch.cat(seen["gaps"]).numpy()
    mistakes = np.sort(gaps[gaps > 0])
    if has_empty_stretch(mistakes, are_probs):
        return True
    if len(gaps) >= rows.counts.n_samples + rows.counts.n_ignored:
        return False
    # The sums of all rows also hold the far labels that the glance missed.
    expected = fit.mean_gap * np.count_nonzero(gaps >= 0)
    if len(mistakes) < 20 or expected > mistakes.sum() * (1 + _UNSEEN_GAPS + 2 / math.sqrt(len(mistakes))):
        return True
    is_uneven = fit.error is not None and (fit.error * fit.scale) ** 2 * n_rows * fit.curvature > _UNEVEN_SLOPES
    return is_uneven and not rows.grouping.is_grouped


def _on_all_rows(fit: TemperatureFit, rows: Rows, stated_rows: Rows, unstated: Unstated) -> TemperatureFit:
    """The fit of the stated classes, with the NLLs that all rows have once the others are filled in."""

    def nlls(some: Rows) -> Tensor:
        return some.sum(lambda block: temperature_sums(block, (1.0, fit.scale), 0)[:, 0], is_pass=False)

    if rows.mode == "one_pass":  # Its sample tells what the unstated add.
        added = (nlls(rows_filled(rows, unstated)) - nlls(stated_rows)) / rows.sum(Block.total_weight, is_pass=False)
        before, after = fit.nll_before + float(added[0]), fit.nll_after + float(added[1])
    else:
        before, after = (nlls(rows_filled(rows, unstated)) / rows.counts.weight).tolist()
    return replace(fit, nll_before=before, nll_after=after)


def _missed_in_one_pass(fit: TemperatureFit, stated_rows: Rows, has_stand_ins: bool) -> Issue | None:
    """Stand-ins that were added up as they came show as a T that the rows of the sample fall well short of."""
    sample = stated_rows.sample(CLOSE_LOOK // stated_rows.layout.n_classes)
    if sample.counts.n_samples == 0:
        return None
    own = fit_temperature(sample, baseline=False)
    noise = 1 / math.sqrt(max(own.curvature * sample.counts.n_effective, 1e-9))
    least_change = 3 * noise if has_stand_ins else max(math.log(_LEAST_CHANGE), 5 * noise)
    if own.problem is not None or math.log(own.scale / fit.scale) < least_change:
        return None
    text = (
        f"Some labels seem to fall on a stand-in such as -9999: T is {fit.temperature:.4g}, but {own.temperature:.4g} "
        "on evenly spaced rows. Rows that come only once do not always show stand-ins in time. Raise "
        f"{argument('max_memory')}, or pass probabilities with exact zeros."
    )
    return refusal("stand_ins_in_one_pass", text)


def _caveats(fit: TemperatureFit, rows: Rows, stated_rows: Rows, seen: Sums) -> tuple[Issue, ...]:
    """Give `fit.caveats`, or else the labels' refusal or the class bias, which explain those."""
    is_weak = fit.problem == WORSE_THAN_CHANCE or fit.nll_after > _WEAK * math.log(_n_options(rows))
    if is_weak and (misaligned := misaligned_labels(rows)) is not None:
        return (misaligned,)
    if fit.problem not in (None, WORSE_THAN_CHANCE) or "residuals" not in seen:
        return fit.caveats
    gain, deviance = bias_gain(seen, rows.counts)
    is_suspect = gain > _LARGE_GAIN / 2 * fit.nll_after and deviance > 3 * math.sqrt(2 * rows.layout.n_classes)
    if is_suspect and (issue := _class_bias(stated_rows, fit)) is not None:
        # Where one outcome is rare, a bias towards the other keeps the NLL low even if the labels are flipped.
        misaligned = None if is_weak else misaligned_labels(rows)
        return (misaligned or issue,)
    return fit.caveats


def _n_options(rows: Rows) -> int:
    return 2 if rows.layout.sigmoid else rows.layout.n_classes


def _class_bias(rows: Rows, fit: TemperatureFit) -> Issue | None:
    width = rows.layout.n_classes
    n_buckets = rows.grouping.n_buckets(rows.layout, 2 * width) if rows.grouping.is_grouped else 0
    sums = rows.sample(CLOSE_LOOK // width).sum(lambda block: residual_sums(block, fit.scale, n_buckets), is_pass=False)
    gain, deviance = bias_gain(sums, rows.counts)
    if gain < _LARGE_GAIN * fit.nll_after or deviance < _BEYOND_CHANCE + width:
        return None
    what, remedy = ("some classes", "VectorScaler") if width > 1 else ("one outcome", "PlattScaler")
    return Issue(
        "class_bias",
        f"A temperature cannot fix this model: it favours {what}. {remedy} would lower the NLL of {fit.nll_after:.4g} "
        f"by about {min(gain / fit.nll_after, 0.9):.0%} more. torchcal.report says where the bias is.",
    )
