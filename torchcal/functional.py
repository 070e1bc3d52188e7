"""Calibration metrics as functions.

`preds` holds (N,) or (N, K) outputs, or has more axes for pixels or tokens. `target` holds class indices, or soft
labels in the shape of `preds`. Without `target`, `preds` is an iterable of `(preds, target)` batches or the path of
stored outputs. It is read a block at a time. Every function takes the keywords of `Options`, and gives float64 tensors.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack

import torch
from torch import Tensor

from torchcal._core.bins import Binning, check_bins
from torchcal._core.errors import check_choice, check_integer, check_share, naming_unknown_keywords
from torchcal._data.label_counts import Weighting
from torchcal._data.spec import Inputs, Task
from torchcal._measures.binned import BinSums, Norm, ReliabilityCurve, check_norm, curve_of, error_of, table_of
from torchcal._measures.by_row import ScoreInterval, area_under_roc, interval_of_score
from torchcal._measures.decomposition import BrierParts
from torchcal._measures.forecasts import Kind, check_kind
from torchcal._measures.tallies import BrierTally, DecompositionTally, ForecastTally, NLLTally
from torchcal._measures.uncertainty import ErrorInterval, measured_interval

__all__ = [
    "BrierParts",
    "ErrorInterval",
    "Options",
    "ReliabilityCurve",
    "ScoreInterval",
    "brier_decomposition",
    "brier_score",
    "calibration_error",
    "calibration_interval",
    "nll",
    "reliability_curve",
    "roc_auc",
    "score_interval",
]


class Options(TypedDict, total=False):
    """How to read the rows, as for calibrators and their `fit`."""

    inputs: Inputs | None
    task: Task | None
    class_dim: int | None
    ignore_index: int | None
    weights: Any
    classes: Sequence[Any] | None
    positive: Any
    device: torch.device | str | None
    process_group: Any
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

        ECE = sum over bins of (n_bin / N) |mean y - mean p|

    See [Guo et al., 2017](https://arxiv.org/abs/1706.04599).

    Args:
        norm: The gaps' weighted mean ("l1"), root mean square ("l2"), or largest ("max").
        kind: What is forecast: that the top class is right ("top_label", the multiclass default), that the label
            is 1 ("positive", the binary and multilabel default), or each class against the rest ("classwise").
        binning: Bins of equal "width", or of equal "mass", which keeps one score a row.
        debias: With "l2", subtract what sampling noise adds.
        average: None gives a value for each class, with `kind="classwise"`.

    Details:
        A tie for the top goes to the first class, multilabel entries are pooled, and equal values share a bin of equal
        mass. A bin is (lo, hi], and a stated 0.2 lies on the edge 0.2 in any dtype. `debias` takes var(y) / (n - 1)
        from each squared gap, with weights as repeats; a bin of one row counts as 0.

    Returns:
        A 0-d tensor; (K,) with `average=None`.

    Examples:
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

    The floor is the mean ECE when each outcome is drawn from its stated probability, and the p-value is the share of
    such draws that reach the measured ECE. `weighting` and `groups` say which rows are independent, as in
    `Calibrator.fit`. As `report` does, it refuses a verdict against rows that seem chosen by their outcome, such as
    pairs with the winner first. `kind="top_label"` does not depend on which comes first, and takes those.

    Method:
        It draws 2,000 seeded simulations from the bins' sums, so it costs the same at any size; above 10,000 occupied
        bins fewer, and at least 200. `low` subtracts how far noise may have raised the estimate, and is 0 unless
        calibration is rejected. `high` is the largest true ECE that could have given so low an estimate, and at least
        the error rate that n right answers leave open. With weights or groups, each variance is multiplied by a design
        effect (Rao and Scott, 1981), from the squared weights and the totals of up to 1,024 buckets of groups.

    Returns:
        An `ErrorInterval` of floats.

    Examples:
        >>> probs, labels = torch.tensor([0.2, 0.9] * 500), torch.tensor([0, 1] * 400 + [1, 0] * 100)
        >>> found = calibration_interval(probs, labels, inputs="probs")
        >>> round(found.estimate, 3), found.low > 0, found.p_value < 0.05
        (0.05, True, True)
    """
    level, seed = check_share("level", level), check_integer("seed", seed, 0)
    if kind == "classwise":
        raise ValueError('kind must be "top_label" or "positive": the classes of a row are not independent.')
    check_kind(kind)
    n_bins, by_mass = check_bins(n_bins, binning), binning == "mass"
    return measured_interval(
        preds, target, kind, n_bins, by_mass, level, seed, weighting=weighting, groups=groups, **options
    )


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
    """Each bin's mean stated probability, observed frequency and count.

    Returns:
        A `ReliabilityCurve` of (bins,) tensors, or (K, bins) if classwise. `edges` has one more.

    Examples:
        >>> probs, labels = torch.tensor([0.2, 0.9] * 500), torch.tensor([0, 1] * 400 + [1, 0] * 100)
        >>> reliability_curve(probs, labels, inputs="probs", n_bins=2).frequency.tolist()
        [0.2, 0.8]
    """
    table, edges = _table(preds, target, n_bins, kind, binning, options)
    return curve_of(table, edges, classwise=kind == "classwise")


@naming_unknown_keywords(Options)
def nll(preds: Any, target: Any = None, **options: Unpack[Options]) -> Tensor:
    """The mean of -log p(true outcome), in nats.

    Returns:
        A 0-d tensor.

    Examples:
        >>> round(float(nll(torch.zeros(3, 2), torch.tensor([0, 1, 1]))), 4)
        0.6931
    """
    total, weight = NLLTally().of(preds, target, **options)
    return total / weight


@naming_unknown_keywords(Options)
def brier_score(preds: Any, target: Any = None, **options: Unpack[Options]) -> Tensor:
    """The mean of (p - y)^2: summed over classes if multiclass (0 to 2), else of the positive one (0 to 1).

    Returns:
        A 0-d tensor.

    Examples:
        >>> float(brier_score(torch.tensor([0.25, 0.5]), torch.tensor([0, 1]), inputs="probs"))
        0.15625
    """
    total, weight = BrierTally().of(preds, target, **options)
    return total / weight


@naming_unknown_keywords(Options)
def brier_decomposition(
    preds: Any, target: Any = None, *, n_bins: int | None = None, kind: Kind | None = None, **options: Unpack[Options]
) -> BrierParts:
    """The Brier score as reliability - resolution + uncertainty + remainder.

    With f(p) the observed frequency among forecasts like p, and m the base rate:

        reliability = mean (p - f(p))^2,    resolution = mean (f(p) - m)^2,    uncertainty = m (1 - m)

    In the isotonic form, reliability is what replacing p by f(p) would gain
    ([Dimitriadis, Gneiting and Jordan](https://arxiv.org/abs/2008.03033)). With more than two classes it is classwise,
    and does not see errors that show only in several classes' probabilities together.

    Args:
        n_bins: Bins of equal width. None uses isotonic regression (CORP), which keeps every forecast.
        kind: By default each class is split against the rest, so that the parts add up to `brier_score`.

    Returns:
        `BrierParts` of 0-d tensors.

    Examples:
        >>> probs, labels = torch.tensor([0.2, 0.9] * 500), torch.tensor([0, 1] * 400 + [1, 0] * 100)
        >>> [round(float(part), 3) for part in brier_decomposition(probs, labels, inputs="probs")]
        [0.005, 0.09, 0.25, 0.0]
    """
    tally = DecompositionTally(kind, None if n_bins is None else check_bins(n_bins))
    return tally.parts(*tally.of(preds, target, **options))


@naming_unknown_keywords(Options)
def score_interval(
    preds: Any,
    target: Any = None,
    *,
    score: Literal["nll", "brier"] = "nll",
    level: float = 0.95,
    weighting: Weighting | None = None,
    groups: Any = None,
    **options: Unpack[Options],
) -> ScoreInterval:
    """The NLL or the Brier score with Student's interval for its true value. It keeps a few numbers of each row.

    `weighting` and `groups` say which rows are independent, as in `Calibrator.fit`.

    Returns:
        A `ScoreInterval` of floats.

    Examples:
        >>> probs, labels = torch.tensor([0.2, 0.9] * 500), torch.tensor([0, 1] * 400 + [1, 0] * 100)
        >>> [round(part, 3) for part in score_interval(probs, labels, score="brier", inputs="probs")]
        [0.165, 0.147, 0.183]
    """
    check_choice("score", score, ("nll", "brier"))
    level = check_share("level", level)
    return interval_of_score(preds, target, score, level, weighting=weighting, groups=groups, **options)


@naming_unknown_keywords(Options)
def roc_auc(preds: Any, target: Any = None, **options: Unpack[Options]) -> Tensor:
    """The chance that a positive outranks a negative, with ties as half. Multilabel outputs are pooled.

    It measures ranking alone, so it cannot see miscalibration. It keeps every score.

    Returns:
        A 0-d tensor; NaN if only one outcome occurs.

    Examples:
        >>> float(roc_auc(torch.tensor([-2.0, 1.0, -1.0, 3.0]), torch.tensor([0, 0, 1, 1])))
        0.75
    """
    return area_under_roc(preds, target, **options)


def _table(
    preds: Any, target: Any, n_bins: int, kind: Kind | None, binning: Binning, options: Options
) -> tuple[BinSums, Tensor]:
    n_bins = check_bins(n_bins, binning)
    tally = ForecastTally(kind, n_bins if binning == "width" else None)
    return table_of(tally.of(preds, target, **options)[0], n_bins, tally.keeps_rows)
