"""Calibration metrics as functions.

`preds` is a tensor, array or memory map with `target`, or without it an iterable of `(preds, target)` batches or
the path of stored outputs. It is read a block at a time. Every function takes the keywords of `Options`, and
gives float64 tensors.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack

import torch
from torch import Tensor

from torchcal._core.bins import Binning, check_bins
from torchcal._core.errors import check_choice, naming_unknown_keywords
from torchcal._data.evidence import Evidence, Weighting
from torchcal._data.layout import Inputs, Task
from torchcal._measures.bin_noise import warn_of_little_evidence
from torchcal._measures.binned import BinSums, Norm, ReliabilityCurve, check_norm, curve_of, error_of, table_of
from torchcal._measures.decomposition import BrierParts
from torchcal._measures.forecasts import Kind
from torchcal._measures.interval_tally import IntervalTally
from torchcal._measures.tallies import (
    BrierTally,
    DecompositionTally,
    ForecastTally,
    NLLTally,
    accumulate,
    feed_of,
    tally_of,
)
from torchcal._measures.uncertainty import ErrorInterval, check_level, interval_of

__all__ = [
    "BrierParts",
    "ErrorInterval",
    "Options",
    "ReliabilityCurve",
    "brier_decomposition",
    "brier_score",
    "calibration_error",
    "calibration_interval",
    "nll",
    "reliability_curve",
]


class Options(TypedDict, total=False):
    """The input contract, as for calibrators and their `fit`."""

    inputs: Inputs
    task: Task | None
    class_dim: int | None
    ignore_index: int | None
    weights: Any
    classes: Sequence[Any] | None
    positive: Any
    device: torch.device | str | None
    progress: bool | None


@naming_unknown_keywords(Options)
def calibration_error(
    preds: Any,
    target: Any = None,
    *,
    n_bins: int = 15,
    norm: Norm = "l1",
    kind: Kind | None = None,
    binning: Binning = "width",
    debias: bool = False,
    average: Literal["weighted"] | None = "weighted",
    **options: Unpack[Options],
) -> Tensor:
    """The gap between stated probability and observed frequency, over bins. With `norm="l1"` it is the ECE.

    Args:
        norm: The gaps' weighted mean ("l1"), root mean square ("l2"), or largest ("max").
        kind: What is forecast: that the top class is right ("top_label", the multiclass default), that the label
            is 1 ("positive", the binary and multilabel default), or each class against the rest ("classwise").
        binning: Bins of equal "width", or of equal "mass", which keeps one score a row.
        debias: With "l2", subtract what sampling noise adds.
        average: None gives a value for each class, with `kind="classwise"`.

    >>> float(calibration_error(torch.tensor([0.25, 0.5]), torch.tensor([1, 0]), inputs="probs", n_bins=2))
    0.125
    """
    check_norm(norm, debias)
    check_choice("average", average, ("weighted", None))
    if average is None and kind != "classwise":
        raise ValueError(
            f'average=None gives a value for each class, and needs kind="classwise", but kind is {kind!r}.'
        )
    return error_of(_table(preds, target, n_bins, kind, binning, options)[0], norm, debias, by_column=average is None)


@naming_unknown_keywords(Options)
def calibration_interval(
    preds: Any,
    target: Any = None,
    *,
    n_bins: int = 15,
    kind: Kind | None = None,
    binning: Binning = "width",
    level: float = 0.95,
    seed: int = 0,
    weighting: Weighting | None = None,
    groups: Any = None,
    **options: Unpack[Options],
) -> ErrorInterval:
    """The ECE with an interval for its true value, its noise floor and a p-value.

    `weighting` and `groups` say which rows are independent evidence, as in `Calibrator.fit`.
    """
    check_level(level, seed)
    if kind == "classwise":
        raise ValueError('kind must be "top_label" or "positive": the classes of a row are not independent.')
    evidence, reading = Evidence(weighting, groups), dict[str, Any](options)
    tally, show_progress = (
        IntervalTally(kind, check_bins(n_bins, binning), binning == "mass", evidence),
        reading.pop("progress", None),
    )
    feed = feed_of(preds, target, evidence=evidence, **reading)
    state, _ = accumulate(tally, feed, show_progress)
    assert feed.reader.layout is not None
    table, noise, units = tally.results(state, feed.reader.layout)
    warn_of_little_evidence(table, units)
    found = interval_of(table, noise, level, seed)
    found.n_units, found.weighting = units.number, units.weighting
    return found


@naming_unknown_keywords(Options)
def reliability_curve(
    preds: Any,
    target: Any = None,
    *,
    n_bins: int = 15,
    kind: Kind | None = None,
    binning: Binning = "width",
    **options: Unpack[Options],
) -> ReliabilityCurve:
    """Each bin's mean stated probability, observed frequency and count."""
    table, edges = _table(preds, target, n_bins, kind, binning, options)
    return curve_of(table, edges, classwise=kind == "classwise")


@naming_unknown_keywords(Options)
def nll(preds: Any, target: Any = None, **options: Unpack[Options]) -> Tensor:
    """The mean of -log p(true outcome), in nats.

    >>> round(float(nll(torch.zeros(3, 2), torch.tensor([0, 1, 1]))), 4)
    0.6931
    """
    total, weight = tally_of(NLLTally(), preds, target, **options)
    return total / weight


@naming_unknown_keywords(Options)
def brier_score(preds: Any, target: Any = None, **options: Unpack[Options]) -> Tensor:
    """The mean of (p - y)^2: summed over classes if multiclass (0 to 2), else of the positive one (0 to 1)."""
    total, weight = tally_of(BrierTally(), preds, target, **options)
    return total / weight


@naming_unknown_keywords(Options)
def brier_decomposition(
    preds: Any, target: Any = None, *, n_bins: int | None = None, kind: Kind | None = None, **options: Unpack[Options]
) -> BrierParts:
    """The Brier score as reliability - resolution + uncertainty + remainder.

    Args:
        n_bins: Bins of equal width. None uses isotonic regression (CORP), which keeps every forecast.
        kind: By default each class is split against the rest, so that the parts add up to `brier_score`.
    """
    tally = DecompositionTally(kind, None if n_bins is None else check_bins(n_bins))
    return tally.parts(*tally_of(tally, preds, target, **options))


def _table(
    preds: Any, target: Any, n_bins: int, kind: Kind | None, binning: Binning, options: Options
) -> tuple[BinSums, Tensor]:
    n_bins = check_bins(n_bins, binning)
    tally = ForecastTally(kind, n_bins if binning == "width" else None)
    return table_of(tally_of(tally, preds, target, **options)[0], n_bins, tally.keeps_rows)
