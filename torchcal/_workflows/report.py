"""One table that says whether a model is calibrated, how sure that is, and what would mend it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from torchcal._core.bins import N_BIN_SUMS, check_bins
from torchcal._core.block import PROBABILITY_FLOOR
from torchcal._core.errors import warn
from torchcal._core.ranks import Ranks
from torchcal._data.collector import collect
from torchcal._data.feed import Feed
from torchcal._data.layout import Contract, Inputs, Task
from torchcal._data.model import undisturbed
from torchcal._data.progress import Progress
from torchcal._data.reader import Reader
from torchcal._data.source import Source
from torchcal._fitting.temperature import WORSE_THAN_CHANCE, TemperatureFit, fit_temperature
from torchcal._measures.binned import BinSums
from torchcal._measures.decomposition import BrierParts, isotonic_parts
from torchcal._measures.forecasts import forecasts, kind_for
from torchcal._measures.scorecard import scorecards_of
from torchcal._measures.scores import brier_kind
from torchcal._measures.tallies import DecompositionTally
from torchcal._measures.uncertainty import ErrorInterval, check_level, interval_of

OVERCONFIDENT = "overconfident"
UNDERCONFIDENT = "underconfident"
BEYOND_TEMPERATURE = "miscalibrated in a way that a temperature cannot mend"
NO_EVIDENCE = "no evidence of miscalibration"

_LEVEL = 0.95
_ALPHA = 0.025
"""For each of the two tests, so that a calibrated model is accused at most 5% of the time."""
_ISOTONIC_BYTES, _ISOTONIC_MEMORY = 50, 10**9
"""What the isotonic split holds for each score, and may hold in all unless max_memory is given."""


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` measured. It prints as a table."""

    n_samples: int
    accuracy: float
    mean_confidence: float
    positive_rate: float | None
    mean_probability: float | None
    """Of a positive. Both are None unless the task is binary or multilabel."""
    nll: float
    brier: float
    reliability: float
    resolution: float
    uncertainty: float
    remainder: float
    decomposition: str
    """"isotonic", or "binned" where the forecasts are too many to keep."""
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

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        ece_notes = f"{self.kind}, {self.n_bins} bins; 95% interval {self.ece_low:.4f} to {self.ece_high:.4f}"
        rates = [
            ("positive rate", self.positive_rate, ""),
            ("mean probability", self.mean_probability, "of a positive"),
        ]
        rows = [
            ("accuracy", self.accuracy, ""),
            ("mean confidence", self.mean_confidence, "in the predicted class"),
            *(row for row in rates if row[1] is not None),
            ("NLL", self.nll, ""),
            ("Brier score", self.brier, f"{self.decomposition} split:"),
            *((f"  {name}", getattr(self, name), "") for name in BrierParts._fields),
            ("ECE", self.ece, ece_notes),
            ("  noise floor", self.noise_floor, f"p = {self.p_value:.4f}"),
            ("optimal T", self.temperature, "fitted on these rows" if self.temperature_converged else "no optimum"),
            ("  NLL at that T", self.nll_after, ""),
            ("  ECE at that T", self.ece_after, "compare tries other methods" * (self.verdict == BEYOND_TEMPERATURE)),
        ]
        lines = [f"{name:<16}{value:>12.6f}  {note}".rstrip() for name, value, note in rows]
        return "\n".join([f"{'samples':<16}{self.n_samples:>12,}", *lines, f"verdict: {self.verdict}"])


def report(
    preds: Any,
    target: Any = None,
    *,
    inputs: Inputs = "logits",
    task: Task | None = None,
    class_dim: int | None = None,
    ignore_index: int | None = -100,
    weights: Any = None,
    n_bins: int = 15,
    top_label: bool = False,
    seed: int = 0,
    device: torch.device | str | None = None,
    max_memory: int | str | None = None,
    progress: bool | None = None,
) -> Report:
    """Accuracy, proper scores, the ECE with its uncertainty, the optimal temperature, and a verdict.

    Args:
        top_label: `preds` holds only each prediction's confidence, and `target` whether it was right.

    The other arguments are those of `functional.calibration_interval` and `Calibrator.fit`.
    """
    n_bins = check_bins(n_bins)
    check_level(_LEVEL, seed)
    reader = Reader(Contract(task, inputs, class_dim, ignore_index))
    feed = Feed(reader, preds, target, weights=weights, device=device, max_memory=max_memory)
    with undisturbed(None), Progress(progress) as bar:
        source = collect(feed, Ranks(), bar)
        if top_label and source.layout.n_classes != 1:
            raise ValueError(f"top_label=True takes one confidence a row, but there are {source.layout.n_classes}.")
        kind = kind_for(source.layout, None)
        fit = fit_temperature(source)
        before, after = scorecards_of(source, kind, n_bins, 1.0, fit.scale)
        top = before.table if top_label or kind == "top_label" else scorecards_of(source, "top_label", 1, 1.0)[0].table
        parts, decomposition = _split_brier(source, n_bins, feed.max_memory)
    reader.warn_if_probabilities()
    if count := source.census.impossible_outcomes:
        warn(
            f"{count} of the true outcomes were given a probability of 0, or nearly. At 0 the NLL is infinite; "
            f"for the temperature it was raised to {PROBABILITY_FLOOR:g}."
        )
    for message in filter(None, (fit.problem, *fit.caveats)):
        warn(message)

    interval = interval_of(before.table, _LEVEL, seed)
    accuracy, confidence = _means(top)
    rate, probability = _means(before.table) if kind == "positive" and not top_label else (None, None)
    verdict = _verdict(interval, interval_of(after.table, _LEVEL, seed), fit, source.census.weight)
    if top_label and verdict != NO_EVIDENCE:
        # Without the other classes' logits, what the model's own temperature would do cannot be tried.
        one_sided = abs(confidence - accuracy) > interval.estimate / 2
        verdict = (OVERCONFIDENT if confidence > accuracy else UNDERCONFIDENT) if one_sided else verdict
    return Report(
        n_samples=source.census.n_samples,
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
        decomposition=decomposition,
        kind="top_label" if top_label else kind,
        n_bins=n_bins,
        ece=interval.estimate,
        ece_low=interval.low,
        ece_high=interval.high,
        noise_floor=interval.noise_floor,
        p_value=interval.p_value,
        temperature=fit.temperature,
        temperature_converged=fit.problem is None,
        nll_after=after.nll,
        ece_after=after.ece,
        verdict=verdict,
    )


def _means(table: BinSums) -> tuple[float, float]:
    """The mean outcome, and the mean stated probability."""
    weight = table.weight.sum()
    return float(table.outcome.sum() / weight), float(table.probability.sum() / weight)


def error_remains(before: ErrorInterval, after: ErrorInterval) -> bool:
    """Whether the ECE is still significant after a map, with over half of its excess above the noise floor."""
    excess_before, excess_after = (found.estimate - found.noise_floor for found in (before, after))
    return after.p_value < _ALPHA and excess_after > excess_before / 2


def _split_brier(source: Source, n_bins: int, max_memory: int | None) -> tuple[BrierParts, str]:
    layout, weight = source.layout, torch.tensor(source.census.weight, dtype=torch.float64)
    if source.mode == "resident" and source.n_scores * _ISOTONIC_BYTES <= (max_memory or _ISOTONIC_MEMORY):
        parts = [part for block in source.blocks() for part in forecasts(block, brier_kind(layout))]
        return isotonic_parts(parts, weight), "isotonic"
    tally = DecompositionTally(None, n_bins)
    columns = layout.n_classes if tally.resolved_kind(layout) == "classwise" else 1
    sums = source.total(lambda block: tally(block, layout), N_BIN_SUMS * columns * n_bins)
    return tally.parts(sums.view(N_BIN_SUMS, columns, n_bins), weight), "binned"


def _verdict(before: ErrorInterval, after: ErrorInterval, fit: TemperatureFit, weight: float) -> str:
    # The likelihood-ratio test of T = 1 sees a wrong temperature long before the ECE does.
    ratio_p_value = math.erfc(math.sqrt(weight * max(fit.nll_before - fit.nll_after, 0)))
    if min(before.p_value, ratio_p_value) >= _ALPHA:
        return NO_EVIDENCE
    if error_remains(before, after) or fit.problem == WORSE_THAN_CHANCE:
        return BEYOND_TEMPERATURE
    return OVERCONFIDENT if fit.temperature > 1 else UNDERCONFIDENT
