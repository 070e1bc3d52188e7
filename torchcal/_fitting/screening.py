"""Looks for what a fitted temperature hides: outlying rows that decided it, and a class bias that it leaves.

A fit is about one pass, so these checks must cost far less. A glance at a few hundred rows decides which are run.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import upcast
from torchcal._data.source import Source
from torchcal._fitting.affine import fit_affine
from torchcal._fitting.finite_masks import without_finite_masks
from torchcal._fitting.outliers import find_outliers, gaps_of
from torchcal._fitting.residuals import measure_dependence
from torchcal._fitting.temperature import WORSE_THAN_CHANCE, TemperatureFit, fit_temperature

BIAS_LEFT = "A temperature cannot fix this model"

_GLANCE_SCORES, _GLANCE_SHARE, _LEAST_ROWS = 2**15, 64, 128
_TRIAL_SCORES = 2**21
_LARGE_GAIN = 0.03
"""Of the NLL."""
_LEAST_DEVIANCE = 25


class Trial(NamedTuple):
    """Vector scaling beside a temperature, on some or all of the rows."""

    nll_before: float
    nll_temperature: float
    nll_vector: float
    deviance: float
    """Twice the gain in log-likelihood, counted in independent rows."""
    is_whole: bool


def try_vector_scaling(source: Source) -> Trial:
    rows = source.subset(_TRIAL_SCORES)
    is_whole = rows.counts.n_samples == source.counts.n_samples
    rows = without_finite_masks(rows)[0]
    measure_dependence(rows)
    base, found, counts = fit_temperature(rows), fit_affine(rows, None, not rows.layout.sigmoid, False), rows.counts
    deviance = 2 * (base.nll_after - found.nll_after) * min(counts.n_effective, counts.weight / counts.row_weight)
    return Trial(base.nll_before, base.nll_after, found.nll_after, deviance / counts.dependence, is_whole)


def temperature_caveats(source: Source, fit: TemperatureFit, check_bias: bool = True) -> tuple[str, ...]:
    """`fit.caveats` and what the checks add. An outlier explains the rest, so it is named alone."""
    if fit.problem not in (None, WORSE_THAN_CHANCE):
        return fit.caveats
    may_have_outliers, may_have_bias = _quick_check(source, fit, check_bias and not source.ragged)
    if may_have_outliers and (caveat := outlier_caveat(source, fit)) is not None:
        return (caveat,)
    if may_have_bias and (caveat := _bias_caveat(source)) is not None:
        return (caveat,)
    return fit.caveats


def outlier_caveat(source: Source, fit: TemperatureFit) -> str | None:
    if source.mode != "one_pass":
        return None if (found := find_outliers(source)) is None else found.description
    sample = source.subset(_TRIAL_SCORES)
    if sample.counts.n_samples == 0:
        return None
    if (found := find_outliers(sample)) is not None:
        return f"On a sample of the rows: {found.description}"
    on_sample = fit_temperature(sample, baseline=False)
    noise = 1 / math.sqrt(max(on_sample.curvature * sample.counts.n_effective, 1e-9))
    if on_sample.problem is not None or math.log(on_sample.scale / fit.scale) < max(math.log(1.2), 5 * noise):
        return None
    return (
        f"A few outlying rows seem to decide the fit: T is {fit.temperature:.4g}, but {on_sample.temperature:.4g} on "
        "evenly spaced rows. To have them named, raise max_memory or store the logits with torchcal.write_shards."
    )


def _quick_check(source: Source, fit: TemperatureFit, check_bias: bool) -> tuple[bool, bool]:
    width = source.layout.n_classes
    n_rows = max(_LEAST_ROWS, max(_GLANCE_SCORES, source.n_scores // _GLANCE_SHARE) // width)
    check_bias &= 4 * n_rows > width

    def kernel(block: Block) -> Tensor:
        """One vector, for one copy from a GPU: its length, the sums by class, and the gaps."""
        block = block.as_logits().without_padding()
        gaps = gaps_of(block).flatten()
        gaps = gaps if block.weights is None else gaps.masked_fill(block.weights.flatten() == 0, math.nan)
        sums = _class_sums(block, fit.scale) if check_bias else []
        return torch.cat([gaps.new_full((1,), len(gaps)), *sums, gaps])

    found, head = source.gathered(kernel, source.thinned(n_rows)).numpy(), 1 + 2 * width * check_bias
    sums, parts = np.zeros(head), []
    while len(found):
        sums += found[:head]
        parts.append(found[head : (end := head + int(found[0]))])
        found = found[end:]
    gaps = np.concatenate(parts) if parts else np.zeros(0)
    gaps = gaps[gaps >= 0]
    if len(gaps) == 0:
        return True, False
    mistakes = np.sort(gaps[gaps > 0])
    uneven = len(mistakes) < 20 or mistakes[-1] > 80 * mistakes[len(mistakes) // 4]
    # The mean gap of all rows also holds the outliers that the glance missed.
    may_have_outliers = bool(uneven or fit.mean_gap * len(gaps) > mistakes.sum() * (1.1 + 2 / len(mistakes) ** 0.5))
    if not check_bias:
        return may_have_outliers, False
    mean_weight = source.counts.weight / source.counts.n_samples
    score, variance = sums[1:].reshape(2, -1) / mean_weight
    excess = (score**2 / (variance + 1)).sum() - (variance / (variance + 1)).sum()
    enough = max(3 * math.sqrt(2 * width), _LARGE_GAIN * fit.nll_after * len(gaps))
    return may_have_outliers, bool(excess * max(1.0, source.counts.n_effective / source.counts.n_samples) > enough)


def _class_sums(block: Block, scale: float) -> list[Tensor]:
    """sum w (p - y) and sum w p (1 - p)."""
    logits = upcast(block.scores).mul_(scale)
    stated = logits.sigmoid_() if block.sigmoid else logits.softmax(1)
    terms = [torch.addcmul(stated, stated, stated, value=-1), block.subtract_targets(stated)][::-1]
    if block.weights is not None:
        terms = [part.mul_(block.weights.to(part.dtype).reshape(len(block), -1)) for part in terms]
    return [part.sum(0).float() for part in terms]


def _bias_caveat(source: Source) -> str | None:
    trial = try_vector_scaling(source)
    gain = trial.nll_temperature - trial.nll_vector
    if gain < _LARGE_GAIN * trial.nll_temperature or trial.deviance < _LEAST_DEVIANCE + 2 * source.layout.n_classes:
        return None
    what, remedy = ("some classes", "VectorScaler") if source.layout.n_classes > 1 else ("one outcome", "PlattScaler")
    return (
        f"{BIAS_LEFT}: it favours {what}. {remedy} would lower the NLL by another "
        f"{gain / trial.nll_temperature:.0%}, from {trial.nll_temperature:.4g} to {trial.nll_vector:.4g}"
        f"{'' if trial.is_whole else ' on a sample of the rows'}. torchcal.report says where the bias is."
    )
