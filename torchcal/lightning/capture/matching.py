"""Whether some logits are a module's output, and whether a loss's target is the batch's labels.

Tensors are compared by value, so that reshaping, permuting, shifting, selecting, upsampling and log_softmax pass.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torchcal._core.precision import upcast
from torchcal._core.resizing import is_resized
from torchcal._data.spec import Layout, remembered_axis
from torchcal._validation.loss_watch import LossCall

_SAMPLED_ROWS = 16
_SAMPLED_SCORES = 4096
_SEARCH_COLUMNS = 8
_MASK = -1e9


def is_telling(call: LossCall) -> bool:
    """NaN logits match nothing, and the equal ones of a zeroed head match anything."""
    rows = _sampled_rows(call)
    return bool(rows.any() if call.sigmoid else (rows != rows[:, :1]).any())


def has_telling_scores(logits: Tensor) -> bool:
    """As `is_telling`, where the class axis is not known."""
    scores = logits.flatten()
    sample = scores[:: (len(scores) // _SAMPLED_SCORES) | 1]
    return bool(sample.nan_to_num(0, 0, 0).any())


def layout_within(call: LossCall, output: Tensor) -> Layout | None:
    """The layout of a module's output if the loss was given its values, and otherwise None."""
    output = torch.atleast_1d(output).to(call.logits.device)
    if is_upsampled(call, output):
        return independent_layout(output) if call.sigmoid else Layout("multiclass", output.shape[1], 1)
    if call.sigmoid:
        return independent_layout(output) if holds_scores(output, call.logits) else None
    if output.ndim == 2 and output.shape == call.logits.shape and is_copy(output, call.logits):  # The usual case.
        return Layout("multiclass", output.shape[1])
    rows = _sampled_rows(call)
    slack = 2 * max(torch.finfo(dtype).eps for dtype in (output.dtype, call.logits.dtype, torch.float32))
    width = rows.shape[1]
    for axis in reversed(range(output.ndim)):
        if output.shape[axis] == width and _holds_rows(output.movedim(axis, -1).reshape(-1, width), rows, slack):
            return Layout("multiclass", width, remembered_axis(axis, output.ndim))
    return None


def is_upsampled(call: LossCall, output: Tensor) -> bool:
    """Whether the loss was given the output at the size of its masks, as a segmentation model's is."""
    logits = call.logits
    if output.ndim < 4 or logits.numel() <= output.numel():
        return False
    if call.sigmoid and logits.ndim == output.ndim - 1:  # The one channel was squeezed out.
        logits = logits[:, None]
    tolerance = 4 * max(torch.finfo(part.dtype).eps for part in (logits, output)) + 1e-5
    if logits.ndim <= 2 and (logits := _as_images(logits, output)).ndim <= 2:
        return False
    if call.sigmoid or logits.shape[1] != output.shape[1]:
        return is_resized(logits, output, tolerance)
    # Beside the first class, which log_softmax does not change.
    full, low = (part[:1].float() - part[:1, :1].float() for part in (logits, output))
    return is_resized(full, low, 4 * tolerance)


def _as_images(rows: Tensor, output: Tensor) -> Tensor:
    """Flat rows as images of the output's proportions, if they can be; and otherwise as they are."""
    factor = (rows.numel() / output.numel()) ** (1 / (output.ndim - 2))
    shape = (len(output), *(round(factor * side) for side in output.shape[2:]), output.shape[1])
    return rows.reshape(shape).movedim(-1, 1) if math.prod(shape) == rows.numel() else rows


def is_copy(values: Tensor, logits: Tensor) -> bool:
    if not values.is_floating_point() or values.numel() != logits.numel():
        return False
    return _are_one_tensor(values, logits) or values.to(logits).flatten().equal(logits.flatten())


def holds_rows_of(output: Tensor, logits: Tensor) -> bool:
    """Whether the logits are rows of the output, with their classes on axis 1 or on the last."""
    for axis in {1, logits.ndim - 1} if logits.ndim > 1 else ():
        if logits.shape[axis] in output.shape:
            call = LossCall("cross_entropy", logits.movedim(axis, 1), logits, {})
            if is_telling(call) and layout_within(call, output) is not None:
                return True
    return False


def holds_scores(output: Tensor, logits: Tensor) -> bool:
    """Whether each logit is a value of the output, in any order."""
    if _are_one_tensor(output, logits):
        return True
    if not 0 < logits.numel() <= output.numel():
        return False
    ours, theirs = (values.to(logits.device).float().flatten().nan_to_num() for values in (logits, output))
    if not (theirs == ours[0]).any():  # This spares most hidden layers a sort.
        return False
    if len(ours) == len(theirs):
        return torch.equal(ours.sort().values, theirs.sort().values)
    # Half precision has so few values that any large tensor holds them all.
    return output.element_size() > 2 and bool(torch.isin(ours, theirs).all())


def _are_one_tensor(first: Tensor, second: Tensor) -> bool:
    def form(values: Tensor) -> tuple[object, ...]:
        return values.device, values.dtype, values.shape, values.stride(), values.data_ptr()

    return form(first) == form(second)


def independent_layout(scores: Tensor) -> Layout:
    return Layout("multilabel", scores.shape[1]) if scores.ndim == 2 and scores.shape[1] > 1 else Layout("binary", 1)


def sources_of_target(call: LossCall, candidates: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that have each of the target's labels at least as often as it does."""
    target = call.target.cpu().float().flatten()
    labels, counts = target[target != call.options.get("ignore_index", -100)].unique(return_counts=True)
    sources = []
    for candidate in candidates:
        # An image has zeros and ones enough to pass for any binary target.
        if candidate.is_complex() or candidate.layout != torch.strided or candidate.is_nested:
            continue
        if not (candidate.is_floating_point() and candidate.numel() > 4 * len(target)):
            values = candidate.cpu().float().flatten().nan_to_num(math.inf).sort().values
            if (torch.searchsorted(values, labels, right=True) - torch.searchsorted(values, labels) >= counts).all():
                sources.append(candidate)
    return sources


def _sampled_rows(call: LossCall) -> Tensor:
    """A few rows of the loss's logits with no NaN or +inf, spread over the batch."""
    logits = torch.atleast_2d(call.logits)
    rows = logits.reshape(-1, 1) if call.sigmoid else logits.movedim(1, -1).reshape(-1, logits.shape[1])
    rows = upcast(rows[:: (len(rows) // _SAMPLED_ROWS) | 1])
    return rows[rows.amax(1).isfinite()]


def _holds_rows(table: Tensor, rows: Tensor, slack: float) -> bool:
    """Whether each row is in the table, up to an added constant and rounding."""
    if len(table) == 0:
        return False
    tops = table.amax(1, keepdim=True)
    for row in rows:
        wanted = (row - row.max()).clamp(min=_MASK)
        columns = wanted.topk(min(len(row), _SEARCH_COLUMNS)).indices
        distances = ((upcast(table[:, columns]) - tops).clamp(min=_MASK) - wanted[columns]).abs().amax(1)
        nearest = distances.nan_to_num(math.inf).topk(min(len(table), _SEARCH_COLUMNS), largest=False).indices
        errors = ((upcast(table[nearest]) - tops[nearest]).clamp(min=_MASK) - wanted).abs().amax(1)
        if not (errors <= slack * row.masked_fill(wanted == _MASK, 0).abs().max()).any():
            return False
    return True
