"""Finds the labels of some logits among the tensors of a batch. A position is never taken for a sign."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchcal._core.resizing import mask_size
from torchcal._data.batch import Batch
from torchcal._data.reader import Reader
from torchcal._data.spec import Spec
from torchcal._storage.shard import LABEL_KEYS
from torchcal._validation.loss_watch import LossCall
from torchcal.lightning.capture.containers import Place, tensors_in
from torchcal.lightning.capture.matching import is_copy


def candidate_labels(batch: Any, logits: Tensor, spec: Spec, call: LossCall | None) -> list[Place]:
    """A label key of the batch, or else the tensors that can be the labels. More than one leaves it unclear."""
    tensors = tensors_in(batch)
    places = [place for place in tensors if place and place[-1] in LABEL_KEYS]
    if len(places) != 1:
        places = [place for place in places or tensors if _same_rows(tensors[place], logits)]
    # Stored outputs that the module passes on are not their own labels.
    if len(places) > 1 and isinstance(logits, Tensor):
        places = [place for place in places if not is_copy(tensors[place], logits)] or places
    if len(places) > 1 and call is not None:
        places = [place for place in places if same_values(tensors[place], call.target)] or places
    if len(places) > 1:
        usable = [place for place in places if _can_be_labels(tensors[place], logits, spec)]
        # If none can, the reader says what is wrong with the only whole numbers.
        places = usable or [place for place in places if not tensors[place].is_floating_point()] or places
    return places


def places_of(labels: Tensor, batch: Any) -> list[Place]:
    """Where a batch holds just these labels, in this order."""
    return [
        place
        for place, values in tensors_in(batch).items()
        if type(values) is type(labels)
        and values.layout == torch.strided
        and values.numel() == labels.numel()
        and values.to(labels.device).flatten().float().equal(labels.flatten().float())
    ]


def same_values(labels: Tensor, target: Tensor) -> bool:
    """In any order, since the step may permute axes."""
    ours, theirs = (values.cpu().float().flatten().sort().values for values in (labels, target))
    return torch.equal(ours, theirs)


def contradicts(call: LossCall, labels: Tensor) -> bool:
    """Whether the loss was given other labels. Smoothed, one-hot or argmax forms of them are the same labels."""
    if call.sigmoid:
        return bool((call.target == call.target.round()).all()) and not same_values(labels, call.target)
    if call.target.is_floating_point() or (labels.is_floating_point() and labels.numel() > call.target.numel()):
        return False
    return not same_values(labels, call.target)


def _same_rows(labels: Tensor, logits: Tensor) -> bool:
    def sizes(shape: tuple[int, ...]) -> list[int]:
        return [size for size in shape if size != 1]

    shape = tuple(logits.shape)
    without_an_axis = [shape[:axis] + shape[axis + 1 :] for axis in range(1, len(shape))]
    if sizes(tuple(labels.shape)) in map(sizes, [shape, *without_an_axis]):
        return True
    return not labels.is_floating_point() and mask_size(shape, labels.shape) is not None  # An image is that size too.


def _can_be_labels(labels: Tensor, logits: Tensor, spec: Spec) -> bool:
    zeros = torch.zeros((), dtype=torch.float32, device=logits.device).expand(logits.shape)
    try:
        Reader(replace(spec, inputs="logits")).read(Batch(zeros, labels))
    except (ValueError, TypeError):
        return False
    return True
