"""Any task's outputs as log-odds, a column for each yes-or-no question."""

import math

import torch
from torch import Tensor

from torchcal._core.log_odds import FARTHEST
from torchcal._core.precision import cast_like, upcast, work_dtype
from torchcal._kernels.backends import mapping_backend


def column_scores(outputs: Tensor, sigmoid: bool, probs: bool, scale: Tensor | None = None) -> Tensor:
    """(..., C) stated probabilities, or finite log-odds, of outputs with their classes last. Logits take a `scale`."""
    two_classes = not sigmoid and outputs.shape[-1] == 2
    if probs:
        return (outputs[..., 1:] if two_classes else outputs).to(work_dtype(outputs.dtype))
    backend = None if sigmoid or two_classes else mapping_backend(outputs)
    if backend is not None and (odds := backend.against_rest(outputs, scale)) is not None:
        return odds

    logits = upcast(outputs)
    if scale is not None:
        logits = logits * cast_like(scale, logits)
    logits = logits.clamp(-FARTHEST, FARTHEST)
    if sigmoid:
        return logits
    return logits[..., 1:] - logits[..., :1] if two_classes else _against_rest(logits)


def _against_rest(logits: Tensor) -> Tensor:
    gaps = logits - logits.detach().amax(-1, keepdim=True)
    is_top = torch.arange(logits.shape[-1], device=logits.device) == gaps.argmax(-1, keepdim=True)
    # The total less the top class would cancel to 0 in a confident row, so its rivals are summed apart.
    rivals = gaps.masked_fill(is_top, -math.inf)
    second = rivals.detach().amax(-1, keepdim=True)
    terms = (rivals - second).exp()
    rest = terms.sum(-1, keepdim=True)
    top = gaps.masked_fill(~is_top, 0).sum(-1, keepdim=True).exp()
    return gaps - torch.where(is_top, second + rest.log(), (top + (rest - terms) * second.exp()).log())
