"""The rules on values: turns rows as they came into a Block, or says which rows break which rule."""

import math

import torch
from torch import Tensor

from torchcal._core.block import Block, true_scores_of
from torchcal._core.precision import is_masked, upcast, widest_dtype, without_autocast, work_dtype
from torchcal._data.layout import Contract

RANGE_SLACK = 1e-3
SUM_SLACK = 0.02
_ORDINARY_SPREAD = 1e3


class RowError(ValueError):
    """Some rows break a rule. The reader adds where they are in the whole input."""

    def __init__(self, rule: str, remedy: str, count: int, first: int, value: float) -> None:
        super().__init__(rule, remedy, count, first, value)
        self.rule, self.remedy, self.count, self.first, self.value = rule, remedy, count, first, value
        self.place = ""

    def __str__(self) -> str:
        rows = "1 row breaks" if self.count == 1 else f"{self.count} rows break"
        return (
            f"{self.rule}, but {rows} that. The first is row {self.first}{self.place}, "
            f"with {self.value:g}. {self.remedy}"
        )


class NotFiniteError(RowError):
    """The outputs are NaN or infinite, as a diverged model's are."""


def _require(good: Tensor, values: Tensor, rule: str, remedy: str, kind: type[RowError] = RowError) -> None:
    if not good.all():
        bad = ~good.reshape(len(good), -1)
        rows = bad.any(1).nonzero()[:, 0]
        first = int(rows[0])
        raise kind(rule, remedy, len(rows), first, float(values[first].reshape(-1)[bad[first]][0]))


def checked_block(
    scores: Tensor, labels: Tensor, weights: Tensor | None, independent: bool, contract: Contract
) -> Block:
    """Shapes are as in Block; values are as the user gave them."""
    if labels.ndim == 1:
        labels, ignored = _index_labels(labels, scores.shape[1], contract.ignore_index)
    else:
        labels, ignored = _soft_labels(labels, work_dtype(scores.dtype), independent, contract.ignore_index)
    weights = _weights(weights, ignored)

    low, high = value_range(scores)
    masked, spread = False, max(high, 0) - min(low, 0) if independent else high - low
    if contract.inputs == "probs":
        scores, spread = _probabilities(scores, weights, independent, low, high), 1.0
    elif not (spread <= _ORDINARY_SPREAD and low > torch.finfo(scores.dtype).min):
        scores, spread = _unusual_logits(scores, weights, independent)
        masked = bool(is_masked(scores).any())
        if masked:
            labels = _possible_labels(scores, labels, weights)
    true_scores = None if independent else true_scores_of(scores, labels)
    return Block(scores, labels, weights, independent, contract.inputs == "probs", masked, spread, true_scores)


def value_range(values: Tensor) -> tuple[float, float]:
    """The least and greatest value, both NaN if any is. One read, and no copy."""
    in_order = values.T if values.ndim == 2 and values.stride(0) == 1 else values
    ends = torch.aminmax(in_order) if in_order.is_contiguous() else (values.amin(), values.amax())
    with without_autocast(values.device):
        low, high = torch.stack(tuple(ends)).tolist()
    return low, high


def _index_labels(labels: Tensor, n_classes: int, ignore_index: int | None) -> tuple[Tensor, Tensor | None]:
    if labels.is_floating_point():
        whole = (labels == labels.round()) & labels.isfinite()
        _require(whole, labels, "Class labels must be whole numbers", "Soft labels need the outputs' shape.")
    labels = labels.long()
    low, high = value_range(labels)
    ignored = None
    if ignore_index is not None and low <= ignore_index <= high:
        ignored = labels == ignore_index
        labels = labels.masked_fill(ignored, 0)
    if low < 0 or high >= n_classes:
        rule = f"labels must lie in 0..{n_classes - 1}"
        remedy = f"To skip such rows, set ignore_index (now {ignore_index}) to their label."
        _require((labels >= 0) & (labels < n_classes), labels, rule, remedy)
    return labels, ignored


def _soft_labels(
    labels: Tensor, dtype: torch.dtype, independent: bool, ignore_index: int | None
) -> tuple[Tensor, Tensor | None]:
    labels = labels.to(dtype)
    low, high = value_range(labels)
    ignored = None
    # Zeros and ones within a row of class probabilities are never a request to ignore it.
    if ignore_index is not None and low <= ignore_index <= high and (independent or ignore_index not in (0, 1)):
        marked = labels == ignore_index
        ignored = marked if independent else marked.all(1)
        labels = labels.masked_fill(ignored.reshape(len(labels), -1), 0)
    if not (low >= 0 and high <= 1):
        remedy = f"Use 0 and 1 for no and yes, and ignore_index (now {ignore_index}) for rows to skip."
        _require(_in_unit_range(labels), labels, "Binary and soft labels must lie in [0, 1]", remedy)
        labels = labels.clamp(0, 1)
    if independent:
        return labels, ignored
    totals = labels.sum(1) if ignored is None else labels.sum(1).masked_fill(ignored, 1)
    remedy = 'If each column is a yes-or-no label of its own, pass task="multilabel".'
    _require((totals - 1).abs() <= SUM_SLACK, totals, "Soft labels must sum to 1 over classes", remedy)
    return labels / totals[:, None], ignored


def _weights(weights: Tensor | None, ignored: Tensor | None) -> Tensor | None:
    if weights is None:
        return None if ignored is None else (~ignored).to(widest_dtype(ignored.device))
    weights = weights.to(widest_dtype(weights.device))
    if ignored is not None:
        weights = weights.masked_fill(ignored, 0)
    good = (weights >= 0) & (weights < math.inf)
    _require(good, weights, "weights must be finite and non-negative", "A weight of 0 skips a row.")
    return weights


def _in_unit_range(values: Tensor) -> Tensor:
    return (values >= -RANGE_SLACK) & (values <= 1 + RANGE_SLACK)


def _uncounted(weights: Tensor) -> Tensor:
    return (weights == 0).reshape(len(weights), -1)


def _probabilities(probs: Tensor, weights: Tensor | None, independent: bool, low: float, high: float) -> Tensor:
    if not (low >= 0 and high <= 1):
        if weights is not None:
            probs = probs.masked_fill(_uncounted(weights), 0)
        remedy = "Check the model for divergence, and the data for missing values."
        _require(~probs.isnan(), probs, "Probabilities must not be NaN", remedy, NotFiniteError)
        remedy = 'If these are logits or margins, pass inputs="logits".'
        _require(_in_unit_range(probs), probs, 'With inputs="probs", values must lie in [0, 1]', remedy)
        probs = probs.clamp(0, 1)
    if not independent:
        totals = probs.sum(1, dtype=work_dtype(probs.dtype))
        good = (totals - 1).abs() <= SUM_SLACK
        rule = 'With inputs="probs", each row must sum to 1 over classes'
        remedy = 'Normalise them, or pass task="multilabel" or inputs="logits" if that is what they are.'
        _require(good if weights is None else good | (weights == 0), totals, rule, remedy)
    return probs


def _unusual_logits(logits: Tensor, weights: Tensor | None, independent: bool) -> tuple[Tensor, float]:
    """The careful path, for logits with masks, faults or a wide range. Also returns their spread."""
    if independent:
        spreads = logits.masked_fill(is_masked(logits), 0).abs()
    else:
        top = upcast(logits.amax(1, keepdim=True))
        spreads = top - logits.masked_fill(is_masked(logits), math.inf).amin(1, keepdim=True)
    if weights is not None:
        # Padding may hold anything, and a weight of 0 does not cancel a NaN.
        junk = _uncounted(weights) & ~(spreads.abs() <= _ORDINARY_SPREAD)
        if junk.any():
            logits, spreads = logits.masked_fill(junk, 0), spreads.masked_fill(junk, 0)
    spread = float(spreads.max())
    if not spread < math.inf:
        remedy = "Check the model for divergence or overflow; only -inf may stand for a masked class."
        _require(logits < math.inf, logits, "Logits must not be NaN or +inf", remedy, NotFiniteError)
    return logits, max(spread, 0.0)


def _possible_labels(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Refuse a masked true class. Rows that do not count get a label that is not masked."""
    rule = "The true class must not be masked (-inf or the dtype's minimum)"
    remedy = "Check the mask, or give such rows the label ignore_index."
    if labels.ndim == 2:
        labels = labels if weights is None else labels.masked_fill(_uncounted(weights), 0)
        _require(~is_masked(logits) | (labels == 0), logits, rule, remedy, NotFiniteError)
        return labels
    if weights is not None:
        labels = torch.where(weights > 0, labels, logits.argmax(1))
    true_logits = logits.gather(1, labels[:, None])
    _require(~is_masked(true_logits), true_logits, rule, remedy, NotFiniteError)
    return labels


def resembles_probabilities(block: Block) -> bool:
    """Whether declared logits could all be probabilities."""
    if block.probs or block.masked or block.spread > 1 + RANGE_SLACK:
        return False
    scores = block.scores
    if not _in_unit_range(scores).all():
        return False
    return block.independent or bool(((scores.float().sum(1) - 1).abs() <= SUM_SLACK).all())
