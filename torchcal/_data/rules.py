"""The rules on values: turns rows as they came into a Block, or says which rows break which rule.

Small batches are joined first, so that the checks run once for each block. That happens at one of three times:
    - In the first pass. A temperature fit, the NLL and the top-label ECE defer the check of logits. A NaN, a +inf or
      a masked true class makes a back end's NLL non-finite, and only then are the rows read again, to name the bad one.
    - Late, on CUDA. Each block's findings stay on the device, and meanwhile its labels are clamped. A stream is polled
      after 1, 16 and 256 batches and every 4,096 blocks, so that a long job fails early.
    - At once, everywhere else.

An error has the same words and row numbers whichever way finds it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchcal._core.block import Block, true_scores_of
from torchcal._core.issues import argument
from torchcal._core.linear_logits import LinearLogits, LinearRows
from torchcal._core.precision import PLAIN_TYPES, is_masked, is_plain, widest_dtype, work_dtype
from torchcal._data.checks import Checks, DeferredChecks, NotFiniteError, Rule
from torchcal._data.spec import Spec
from torchcal._kernels.backends import LAST_ROW, backend_on

RANGE_SLACK = 1e-3
SUM_SLACK = 0.02
_ROUNDINGS = ((10, 0.5), (100, 0.5), (1000, 0.5), (255, 1.0), (256, 1.0), (127, 1.0))
"""Steps from 0 to 1, and how much of one a value can lose. Integers of 8 bits are often rounded down."""
_ORDINARY_SIZE = 1e3
"""Logits within this of 0 break no rule, and are neither masks nor the junk that padding may hold."""
_SMALL_BATCH = 2**17
"""The most scores that `plain_block` takes."""


_DIVERGED = "Check the model for divergence or overflow; only -inf may stand for a masked class."
_FINITE_LOGITS = Rule("Logits must not be NaN or +inf", _DIVERGED, NotFiniteError)


def _possible_labels() -> Rule:
    remedy = (
        f"Check the mask, or give such rows the label {argument('ignore_index')}. If -inf means only that a class is "
        "not listed, put -9999 in its place."
    )
    return Rule("The true class must not be masked (-inf or the dtype's minimum)", remedy, NotFiniteError)


def _known_labels(n_classes: int, ignore_index: int | None) -> Rule:
    remedy = f"To skip such rows, set {argument('ignore_index')} (now {ignore_index}) to their label."
    from_one = (n_classes, f"If the classes are numbered from 1, subtract 1 from every label. {remedy}")
    return Rule(f"labels must lie in 0..{n_classes - 1}", remedy, special_case=from_one)


def _labels_in_unit_range(ignore_index: int | None) -> Rule:
    remedy = f"Use 0 and 1 for no and yes, and {argument('ignore_index')} (now {ignore_index}) for rows to skip."
    from_one = f"If the classes are 1 and 2, subtract 1 from every label, or pass {argument('positive', 2)}. {remedy}"
    return Rule("Binary and soft labels must lie in [0, 1]", remedy, special_case=(2.0, from_one))


def row_rules(n_classes: int, ignore_index: int | None) -> list[Rule]:
    """Those of `Backend.check_rows`, in its order."""
    return [_known_labels(n_classes, ignore_index), _FINITE_LOGITS, _possible_labels()]


def checked_on_device(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    sigmoid: bool,
    spec: Spec,
    ends: tuple[int, ...],
    defers: bool,
) -> tuple[Block, list[Rule], Tensor]:
    """`checked_block` with no wait for a GPU. It also gives the rules, and the findings for `first_faults`."""
    has_indices = labels.ndim == 1 and not labels.is_floating_point()
    is_usual = has_indices and weights is None and spec.inputs == "logits" and isinstance(scores, Tensor)
    if is_usual and scores.dtype != torch.float64:  # One kernel does it all, and gives values in float32.
        rows = backend_on(scores.device).check_rows(scores, labels.long(), spec.ignore_index, ends, not defers)
        block = Block(
            scores, rows.labels, rows.weights, sigmoid=False, probs=False, masked=True, padded=True, checked=not defers
        )
        return block, row_rules(block.width, spec.ignore_index), rows.findings
    checks = DeferredChecks()
    block = checked_block(scores, labels, weights, sigmoid, spec, checks, defers)
    return block, checks.rules, checks.findings(ends)


def checked_block(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    sigmoid: bool,
    spec: Spec,
    checks: Checks,
    defers: bool = False,
) -> Block:
    """Shapes are as in Block, and values as the user gave them. If it `defers`, logits of class labels go unread."""
    if labels.ndim == 1:
        labels, ignored = _index_labels(checks, labels, scores.shape[1], spec.ignore_index)
    else:
        labels, ignored = _soft_labels(checks, labels, work_dtype(scores.dtype), sigmoid, spec.ignore_index)
    if weights is not None:
        weights = _checked_weights(checks, weights, ignored)
    elif ignored is not None:
        weights = (~ignored).to(widest_dtype(ignored.device))

    if isinstance(scores, LinearRows):
        masked = _check_linear(checks, scores.logits, labels, weights)
        return Block(scores, labels, weights, sigmoid=False, probs=False, masked=masked)
    if spec.inputs == "probs":
        return _probabilities(checks, scores, labels, weights, sigmoid)
    if labels.ndim != 1:
        return _logits_with_soft_labels(checks, scores, labels, weights, sigmoid)
    if defers:  # Nothing is known of logits that were not read, so masks and padding are assumed.
        padded = weights is not None
        return Block(scores, labels, weights, sigmoid=False, probs=False, masked=True, padded=padded, checked=False)
    return _logits_with_class_labels(checks, scores, labels, weights)


def _logits_with_class_labels(checks: Checks, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Block:
    masked, unusual = _masked_and_unusual(checks, logits)
    if unusual:
        _check_labelled_logits(checks, logits, labels, weights)
    padded = unusual and weights is not None
    return Block(logits, labels, weights, sigmoid=False, probs=False, masked=masked, padded=padded)


def _logits_with_soft_labels(
    checks: Checks, logits: Tensor, labels: Tensor, weights: Tensor | None, sigmoid: bool
) -> Block:
    masked, unusual = _masked_and_unusual(checks, logits)
    if unusual:
        logits, labels = _unusual_logits(checks, logits, labels, weights, sigmoid)
    true_scores = None if sigmoid else true_scores_of(logits, labels)
    return Block(logits, labels, weights, sigmoid, probs=False, masked=masked, true_scores=true_scores)


def _masked_and_unusual(checks: Checks, logits: Tensor) -> tuple[bool, bool]:
    """Whether some logit may be a mask, and whether the rows need a check beyond this one of their range."""
    low, high = checks.range(logits)
    masked = not low > torch.finfo(logits.dtype).min  # Written so that a NaN counts too.
    return masked, masked or max(-low, high) > _ORDINARY_SIZE


def is_usual_batch(scores: Any, labels: Any, spec: Spec) -> bool:
    """Whether these are plain (n, K) logits of a known layout, with int64 labels beside them."""
    layout = spec.layout
    if layout is None or layout.sigmoid or spec.inputs != "logits" or spec.class_dim not in (None, 1, -1):
        return False
    if not (is_plain(scores) and type(labels) in PLAIN_TYPES and labels.dtype == torch.int64):
        return False
    if scores.dtype not in (torch.float32, torch.bfloat16, torch.float16) or labels.device != scores.device:
        return False
    shape = scores.shape
    return bool(len(shape) == 2 and shape == (*labels.shape, layout.n_classes) and 0 < shape[0] <= LAST_ROW)


def plain_block(scores: Tensor, labels: Tensor, ignore_index: int | None) -> Block | None:
    """A small, usual batch on the host, if no rule, mask or warning can apply. A reader costs more than it does."""
    if scores.numel() > _SMALL_BATCH:
        return None
    if scores.requires_grad:
        scores = scores.detach()
    low, high, least_label, largest_label = (end.item() for end in (*scores.aminmax(), *labels.aminmax()))
    is_ordinary = low > -_ORDINARY_SIZE and high < _ORDINARY_SIZE
    may_be_probabilities = low >= -1 and high <= 2
    if not is_ordinary or may_be_probabilities:
        return None
    may_have_ignored = ignore_index is not None and least_label <= ignore_index <= largest_label
    if may_have_ignored or least_label < 0 or largest_label >= scores.shape[1]:
        return None
    return Block(scores, labels, None, sigmoid=False, probs=False, masked=False)


def _index_labels(
    checks: Checks, labels: Tensor, n_classes: int, ignore_index: int | None
) -> tuple[Tensor, Tensor | None]:
    if labels.is_floating_point():
        rule = Rule("Class labels must be whole numbers", "Soft labels need the outputs' shape.")
        checks.require((labels == labels.round()) & labels.isfinite(), labels, rule)
    labels = labels.long()
    low, high = checks.range(labels)
    ignored = None
    if ignore_index is not None and low <= ignore_index <= high:
        ignored = labels == ignore_index
        labels = labels.masked_fill(ignored, 0)
    if low < 0 or high >= n_classes:
        given = labels
        labels = given.clamp(0, n_classes - 1)  # A GPU goes on to index with them before the error is raised.
        checks.require(labels == given, given, _known_labels(n_classes, ignore_index))
    return labels, ignored


def _soft_labels(
    checks: Checks, labels: Tensor, dtype: torch.dtype, sigmoid: bool, ignore_index: int | None
) -> tuple[Tensor, Tensor | None]:
    labels = labels.to(dtype)
    low, high = checks.range(labels)
    ignored = None
    # Zeros and ones within a row of class probabilities are never a request to ignore it.
    if ignore_index is not None and low <= ignore_index <= high and (sigmoid or ignore_index not in (0, 1)):
        marked = labels == ignore_index
        ignored = marked if sigmoid else marked.all(1)
        labels = labels.masked_fill(ignored.reshape(len(labels), -1), 0)
    if not (low >= 0 and high <= 1):
        checks.require(in_unit_range(labels), labels, _labels_in_unit_range(ignore_index))
        labels = labels.clamp(0, 1)
    if sigmoid:
        return labels, ignored
    totals = labels.sum(1)
    if ignored is not None:
        totals = totals.masked_fill(ignored, 1)
    remedy = f"If each column is a yes-or-no label of its own, pass {argument('task', 'multilabel')}."
    checks.require((totals - 1).abs() <= SUM_SLACK, totals, Rule("Soft labels must sum to 1 over classes", remedy))
    return labels / totals[:, None], ignored


def _checked_weights(checks: Checks, weights: Tensor, ignored: Tensor | None) -> Tensor:
    given = weights.dtype
    weights = weights.to(widest_dtype(weights.device))
    if given.is_floating_point and given != weights.dtype:
        # Past 1 / eps a float is whole whatever it stood for. One step down keeps it from being read as a count.
        is_coarse = (weights >= 1 / torch.finfo(given).eps) & weights.isfinite()
        weights = torch.where(is_coarse, weights.nextafter(torch.zeros_like(weights)), weights)
    if ignored is not None:
        weights = weights.masked_fill(ignored, 0)
    rule = Rule("weights must be finite and non-negative", "A weight of 0 skips a row.")
    checks.require((weights >= 0) & (weights < math.inf), weights, rule)
    return weights


def in_unit_range(values: Tensor) -> Tensor:
    return (values >= -RANGE_SLACK) & (values <= 1 + RANGE_SLACK)


def _uncounted(weights: Tensor) -> Tensor:
    return (weights == 0).reshape(len(weights), -1)


def _probabilities(checks: Checks, probs: Tensor, labels: Tensor, weights: Tensor | None, sigmoid: bool) -> Block:
    doubts = None if sigmoid else backend_on(probs.device).probability_doubts(probs, SUM_SLACK)
    if doubts is not None and not doubts.are_unsound:
        return Block(probs, labels, weights, sigmoid, probs=True, masked=False, has_zeros=doubts.hold_zeros)

    low, high = checks.range(probs)
    are_positive = low > 0 and high <= 1
    if not (low >= 0 and high <= 1):
        if weights is not None:
            probs = probs.masked_fill(_uncounted(weights), 0)
        remedy = "Check the model for divergence, and the data for missing values."
        checks.require(~probs.isnan(), probs, Rule("Probabilities must not be NaN", remedy, NotFiniteError))
        remedy = f"If these are logits or margins, pass {argument('inputs', 'logits')}."
        rule = Rule(f"With {argument('inputs', 'probs')}, values must lie in [0, 1]", remedy)
        checks.require(in_unit_range(probs), probs, rule)
        probs = probs.clamp(0, 1)
    if not sigmoid:
        _check_sums(checks, probs, weights)
    return Block(probs, labels, weights, sigmoid, probs=True, masked=False, has_zeros=sigmoid or not are_positive)


def _check_sums(checks: Checks, probs: Tensor, weights: Tensor | None) -> None:
    totals = probs.sum(1, dtype=work_dtype(probs.dtype))
    good = (totals - 1).abs() <= SUM_SLACK
    if checks.any(~good):
        doubted = ~good if probs.is_cpu else slice(None)  # Choosing rows would make a GPU wait.
        good[doubted] = is_sum_explained(probs[doubted])
    if weights is not None:
        good = good | (weights == 0)

    declared = f"With {argument('inputs', 'probs')}"
    others = f"{argument('task', 'multilabel')} or {argument('inputs', 'logits')}"
    remedy = f"Normalise them, or pass {others} if that is what they are."
    rule = Rule(f"{declared}, each row must sum to 1 over classes, but for rounding or a cut to the top few", remedy)
    checks.require(good, totals, rule)


def is_sum_explained(probs: Tensor) -> Tensor:
    """(n,) whether each row sums to 1, but for what a cut to its top few classes or rounding explains."""
    lacking = 1 - probs.sum(1, dtype=work_dtype(probs.dtype))
    n_stated = (probs > 0).sum(1)
    # Each class that was cut had less than the least one that was kept.
    least = probs.masked_fill(probs == 0, 1).amin(1).to(lacking.dtype) * (n_stated > 0)
    cut = (probs.shape[1] - n_stated) * least
    good = (lacking >= -SUM_SLACK) & (lacking <= cut + SUM_SLACK)
    for n_steps, most_lost in _ROUNDINGS:
        most_lacking = (cut + most_lost * n_stated / n_steps).clamp(min=most_lost * probs.shape[1] / n_steps)
        most_excess = n_stated / n_steps / 2  # Each value may have been rounded up by half a step.
        good |= is_rounded(probs, n_steps) & (lacking <= most_lacking + 1e-6) & (-lacking <= most_excess + 1e-6)
    return good


def is_rounded(probs: Tensor, n_steps: int) -> Tensor:
    """(n,) whether all of a row's values are multiples of 1 / n_steps, as nearly as their dtype allows."""
    steps = probs.to(work_dtype(probs.dtype)) * n_steps
    return ((steps - steps.round()).abs() <= max(torch.finfo(probs.dtype).eps, 1e-6) * steps).all(1)


def _check_labelled_logits(checks: Checks, logits: Tensor, labels: Tensor, weights: Tensor | None) -> None:
    """One read, and no copy."""
    top = logits.amax(1)
    true = logits.gather(1, labels[:, None])[:, 0]
    if weights is not None:
        ignored = weights == 0
        top = top.masked_fill(ignored, 0)
        true = true.masked_fill(ignored, 0)
    checks.require(top < math.inf, top, _FINITE_LOGITS)
    checks.require(~is_masked(true), true, _possible_labels())


def _check_linear(checks: Checks, logits: LinearLogits, labels: Tensor, weights: Tensor | None) -> bool:
    """Check all rows of the logits without computing them, and say whether the bias may mask a class."""
    _check_linear_is_finite(checks, logits, weights, n_rows=len(labels))
    # A soft cap makes even a bias of -inf finite.
    if logits.bias is None or logits.softcap is not None or not checks.any(is_masked(logits.bias)):
        return False
    true = logits.bias[labels]
    if weights is not None:
        true = true.masked_fill(weights == 0, 0)
    checks.require(~is_masked(true), true, _possible_labels())
    return True


def _check_linear_is_finite(checks: Checks, logits: LinearLogits, weights: Tensor | None, n_rows: int) -> None:
    remedy = "Check the model for divergence or overflow."
    low, high = logits.hidden.aminmax(dim=-1)
    hidden_size = torch.maximum(high.flatten(), -low.flatten())
    if weights is not None:
        hidden_size = hidden_size.masked_fill(weights == 0, 0)
    checks.require(hidden_size < math.inf, hidden_size, Rule("Hidden states must be finite", remedy, NotFiniteError))

    low, high = logits.weight.aminmax()
    weight_size = torch.maximum(high, -low)
    head_size = weight_size
    if logits.bias is not None:  # Only its top counts, since -inf there masks a class.
        head_size = torch.maximum(weight_size, logits.bias.max())
    head_size = head_size.expand(n_rows)  # Rules are about rows, and a bad head spoils them all.
    rule = Rule("The head's weight and bias must be finite", remedy, NotFiniteError)
    checks.require(head_size < math.inf, head_size, rule)

    # No dot product exceeds its number of terms times the largest that a term can be.
    bound = hidden_size.to(logits.dtype) * weight_size * logits.hidden.shape[-1]
    checks.require(bound < math.inf, bound, Rule("The logits must not overflow", remedy, NotFiniteError))


def _unusual_logits(
    checks: Checks, logits: Tensor, labels: Tensor, weights: Tensor | None, sigmoid: bool
) -> tuple[Tensor, Tensor]:
    """For labels in the shape of the logits. Padding may hold anything, and a weight of 0 does not cancel a NaN."""
    if weights is not None:
        junk = _uncounted(weights)
        labels = labels.masked_fill(junk, 0)
        if sigmoid:  # A matrix computes a row's other labels from an ignored one's output.
            junk = junk & ~(is_masked(logits) | (logits.abs() <= _ORDINARY_SIZE))
        if checks.any(junk):
            logits = logits.masked_fill(junk, 0)
    top = logits.amax(1)
    checks.require(top < math.inf, top, _FINITE_LOGITS)
    checks.require(~is_masked(logits) | (labels == 0), logits, _possible_labels())
    return logits, labels
