"""Decisions with a guarantee that needs no calibration, only rows like the fitted ones."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import NotFittedError, check_choice, check_number, first_few, naming_unknown_keywords, warn
from torchcal._core.precision import is_masked, to_float64, upcast
from torchcal._data.evidence import Evidence
from torchcal._data.layout import Contract, Inputs, Layout, Task
from torchcal._data.reader import Batch, Reader
from torchcal._measures.tallies import ForecastTally, Tally, accumulate, feed_of
from torchcal._storage.arrays import naming_damage, to_tensor
from torchcal._storage.atomic import PathLike
from torchcal._storage.calibrator_file import read_record, write_calibrator
from torchcal.functional import Options

_N_LEVELS = 50
_VERSION = 1


class RiskCoverage(NamedTuple):
    """For each rule `confidence > threshold`, from the strictest. Thresholds lie midway between confidences."""

    threshold: Tensor
    coverage: Tensor
    """The share of rows that are accepted."""
    risk: Tensor
    """The error rate among those."""


def _check_share(name: str, value: float) -> float:
    if check_number(name, value) >= 1:
        raise ValueError(f"{name} must lie between 0 and 1, but is {value}.")
    return float(value)


def _require_plain(outcomes: Tensor, weights: Tensor) -> None:
    if ((weights != 1) | (outcomes != outcomes.round())).any():
        raise ValueError("This guarantee counts rows, so it takes no weights other than 0 and 1, and no soft labels.")


def _ranked(preds: Any, target: Any, options: Options) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Thresholds, and the weight and errors above each; and whether those are counts of independent rows."""
    reading, evidence = dict[str, Any](options), Evidence()
    show_progress, feed = reading.pop("progress", None), feed_of(preds, target, evidence=evidence, **reading)
    rows = accumulate(ForecastTally("top_label", None), feed, show_progress)[0][:, 0].cpu()
    rows = rows[rows[:, 2] > 0]
    confidence, right, weights = rows[rows[:, 0].argsort(descending=True)].T
    values, counts = confidence.unique_consecutive(return_counts=True)
    ends, thresholds = counts.cumsum(0) - 1, torch.cat([(values[:-1] + values[1:]) / 2, values.new_zeros(1)])
    assert feed.reader.layout is not None
    is_plain = bool(((weights == 1) & (right == right.round())).all()) and not evidence.needs_buckets(
        feed.reader.layout
    )
    return thresholds, weights.cumsum(0)[ends], (weights * (1 - right)).cumsum(0)[ends], is_plain


@naming_unknown_keywords(Options)
def risk_coverage(preds: Any, target: Any = None, **options: Unpack[Options]) -> RiskCoverage:
    """The error rate of the most confident predictions, against their share. Confidence is the top probability.

    Returns:
        A `RiskCoverage` of 1-d tensors, with an entry for each distinct confidence.

    Examples:
        >>> risk_coverage(torch.tensor([0.9, 0.6]), torch.tensor([1, 0]), inputs="probs").risk.tolist()
        [0.0, 0.5]
    """
    thresholds, accepted, errors, _ = _ranked(preds, target, options)
    return RiskCoverage(thresholds, accepted / accepted[-1], errors / accepted)


@naming_unknown_keywords(Options)
def threshold_for_risk(
    preds: Any, target: Any = None, *, risk: float = 0.02, confidence: float = 0.95, **options: Unpack[Options]
) -> float:
    """The top probability above which new rows are wrong at a rate of at most `risk`, with this `confidence`.

    Up to 50 thresholds get exact binomial tests, from the strictest. Each has an equal part of 1 - `confidence`, and
    hands it on to the next if it passes.

    Returns:
        The lowest threshold that passes; if none does, infinity, with a warning.

    Examples:
        >>> probs = torch.tensor([0.99] * 900 + [0.6] * 100)
        >>> round(threshold_for_risk(probs, torch.arange(1000) < 960, inputs="probs"), 3)
        0.795
    """
    from scipy.special import bdtr

    risk, chance = _check_share("risk", risk), 1 - _check_share("confidence", confidence)
    thresholds, accepted, errors, is_plain = _ranked(preds, target, options)
    if not is_plain:
        warn(
            "The bound holds for independent rows of weight 1, and these have weights, soft labels, or several labels "
            "a sample. So the stated confidence may be too high. Pass one row of each image, text or sample."
        )
    fewest, total = math.log(chance / _N_LEVELS) / math.log1p(-risk), float(accepted[-1])
    sizes = np.linspace(min(fewest, total), total, _N_LEVELS)
    levels, best, carried = np.unique(np.searchsorted(accepted.numpy(), sizes * (1 - 1e-12))), math.inf, 0.0
    for level in levels:
        allowed = carried + chance / len(levels)
        passes = bdtr(math.ceil(errors[level] - 1e-9), int(accepted[level] + 1e-9), risk) <= allowed
        best, carried = (float(thresholds[level]), allowed) if passes else (best, 0.0)
    if best == math.inf:
        warn(
            f"No threshold keeps the error rate under {risk:g} with a confidence of {confidence:g} on these "
            f"{total:,.0f} rows, so nothing is accepted. Allow more risk, or use more rows. If many confidences "
            "round to 1, calibrate first, so that they can be told apart."
        )
    return best


def _outcome_probabilities(block: Block) -> Tensor:
    """Float64 (n, K), or for sigmoid scores (n x labels, 2). A masked class has -1, so that no set holds it."""
    scores = to_float64(upcast(block.scores))
    if block.sigmoid:
        scores = scores.reshape(-1, 1)
        return torch.cat([1 - scores, scores], 1) if block.probs else torch.cat([-scores, scores], 1).sigmoid()
    return scores if block.probs else scores.softmax(1).masked_fill(is_masked(scores), -1)


@dataclass(frozen=True)
class _TrueClassTally(Tally):
    keeps_rows = True

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        """(n, 4) the true class's probability, that class, its share of the label, and the weight."""
        parts = []
        for tile in block.small_tiles():
            targets = tile.as_softmax().labels if tile.soft else None
            shares, labels = (torch.ones_like(tile.labels), tile.labels) if targets is None else targets.max(1)
            stated = _outcome_probabilities(tile).gather(1, labels[:, None])[:, 0]
            if tile.sigmoid:  # Each label has a no and a yes of its own.
                labels = labels + 2 * torch.arange(tile.width, device=labels.device).repeat(len(tile))
            parts.append(torch.stack([stated, *map(to_float64, (labels, shares, tile.all_weights().flatten()))], 1))
        return torch.cat(parts)


class PredictionSets:
    """Split-conformal sets: every class whose probability reaches a threshold (Sadinle, Lei and Wasserman, 2019).

    The threshold is the floor((n + 1) alpha)-th lowest probability of a true class among n fitted rows. So a new row's
    set holds its class with a probability of at least 1 - alpha. A set can be empty.

    Args:
        per_class: Give each class, or each label's yes and no, its own threshold, so that the rate holds for each.

    `task`, `inputs`, `class_dim` and `ignore_index` are `Calibrator`'s.

    Examples:
        >>> probs = torch.tensor([[0.7, 0.2, 0.1]] * 20)
        >>> PredictionSets(alpha=0.1, inputs="probs").fit(probs, [0] * 15 + [1] * 4 + [2])(probs[:1])
        tensor([[ True,  True, False]])
    """

    def __init__(
        self,
        alpha: float = 0.1,
        *,
        per_class: bool = False,
        task: Task | None = None,
        inputs: Inputs = "logits",
        class_dim: int | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        check_choice("per_class", per_class, (True, False))
        self.alpha, self.per_class = _check_share("alpha", alpha), bool(per_class)
        self.thresholds: Tensor | None = None
        self._contract = Contract(task, inputs, class_dim, ignore_index)
        self._layout: Layout | None = None

    def fit(self, preds: Any, target: Any = None, **options: Unpack[Options]) -> Self:
        """On held-out rows that no calibrator was fitted on. The options are the metrics'."""
        reading = asdict(self._contract) | dict[str, Any](options)
        show_progress, feed = reading.pop("progress", None), feed_of(preds, target, **reading)
        rows, layout = accumulate(_TrueClassTally(), feed, show_progress)[0].cpu(), feed.reader.layout
        assert layout is not None
        stated, labels, shares, weights = rows[rows[:, 3] > 0].T
        _require_plain(shares, weights)
        n_outcomes = layout.n_classes * (1 + layout.sigmoid)
        order = stated.argsort()
        order = order[labels[order].argsort(stable=True)] if self.per_class else order
        counts = labels.long().bincount(minlength=n_outcomes) if self.per_class else torch.tensor([len(stated)])
        ranks = ((counts + 1).double() * self.alpha + 1e-9).floor().long()
        if too_few := (ranks == 0).nonzero()[:, 0].tolist():
            which = f" of each class, and some have fewer ({first_few(too_few)})" * self.per_class
            warn(
                f"alpha={self.alpha:g} needs {math.ceil(1 / self.alpha) - 1} rows{which}. "
                "Without them a class is in every set."
            )
        places = (counts.cumsum(0) - counts + ranks - 1).clamp(0, len(order) - 1)
        self.thresholds, self._layout = stated[order[places]].masked_fill(ranks == 0, 0), layout
        self._contract = Contract(**{name: reading[name] for name in asdict(self._contract)})
        return self

    def __call__(self, preds: Any) -> Tensor:
        """Booleans in the shape of `preds`. Single scores and multilabel outputs gain a last axis: no, and yes."""
        (thresholds, layout), outputs = self._fitted(), to_tensor("preds", preds)
        blocks = Reader(self._contract, needs_labels=False, layout=layout).read(Batch(outputs, None))
        probs = (_outcome_probabilities(tile).view(len(tile), -1) for block in blocks for tile in block.small_tiles())
        # The slack keeps a tie with the threshold in the set, however its row's sum was rounded.
        parts = [part >= thresholds.to(part.device) * (1 - 1e-12) for part in probs]
        flat = torch.cat(parts).to(outputs.device) if parts else outputs.new_empty(0, dtype=torch.bool)
        if (axis := layout.axis_in(outputs.shape)) is None:
            return flat.view(*outputs.shape, 2)
        shape = outputs.movedim(axis, -1).shape
        return flat.view(*shape, 2).movedim(-2, axis) if layout.sigmoid else flat.view(shape).movedim(-1, axis)

    def save(self, path: PathLike) -> None:
        """Write the thresholds and settings, atomically and with no pickle."""
        thresholds, layout = self._fitted()
        settings = {"alpha": self.alpha, "per_class": self.per_class, **asdict(self._contract)}
        description = {"version": _VERSION, "kind": "set predictor", "settings": settings, "layout": asdict(layout)}
        write_calibrator(path, description, {"thresholds": thresholds})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """The sets that `save` wrote."""
        description, tensors = read_record(path, "set predictor", _VERSION)
        with naming_damage(Path(path)):
            sets = cls(**description["settings"])
            sets.thresholds, sets._layout = tensors["thresholds"], Layout(**description["layout"])
        return sets

    def _fitted(self) -> tuple[Tensor, Layout]:
        if self.thresholds is None or self._layout is None:
            raise NotFittedError("These PredictionSets are not fitted: call fit, or load saved ones.")
        return self.thresholds, self._layout
