"""Tells whether a model has the weights that a calibrator was fitted on, in whatever precision each is held.

A hash would change with the precision. So each tensor is stored as two sums of its values under fixed, random signs.
Other weights move such a sum by about the norm of their difference, and rounding by far less.
"""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchcal._calibrators.state import FittedMap
from torchcal._core.precision import HOST
from torchcal._core.sharded import is_sharded, is_under_fsdp

_MOST_VALUES = 4096
"""Of each tensor, evenly spaced, so that the cost does not grow with its size."""
_ROUNDOFFS = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}
_LEAST_ROUNDOFF = 2.0**-20
_SUBNORMAL_NORM = 2.0**-24 * _MOST_VALUES**0.5
"""How far float16 can move a sample whose values are too small for it."""
_MARGIN = 3
"""Rounding moves a sum by about 0.4 of the roundoff times the norm, so this is seven standard deviations."""


class _Mark(NamedTuple):
    """What a file holds of one tensor."""

    size: int
    norm: float
    roundoff: float
    """Of the narrowest dtype that holds its values exactly, which may not be the one that they are in now."""
    first_sum: float
    second_sum: float

    def matches(self, other: "_Mark") -> bool:
        allowed = _MARGIN * (self.roundoff + other.roundoff) * self.norm + _SUBNORMAL_NORM
        moved = max(abs(self.first_sum - other.first_sum), abs(self.second_sum - other.second_sum))
        return self.size == other.size and moved <= allowed


class Fingerprint:
    """Of a model's weights as they are now. They stay on their device until the `marks` are wanted."""

    def __init__(self, model: nn.Module) -> None:
        tensors = list(_weights_of(model))
        if not all(map(_is_readable, tensors)) or any(map(is_under_fsdp, model.modules())):
            tensors = []
        samples = [_sample(tensor) for tensor in tensors]
        self._sizes = [tensor.numel() for tensor in tensors]
        self._lengths = [len(sample) for sample in samples]
        self._values = torch.cat([part.to(samples[0].device, torch.float32) for part in samples]) if samples else None

    def marks(self) -> list[Any] | None:
        """As a file holds them. None if the model has no weights, or does not hold them whole."""
        if self._values is None:
            return None
        samples = self._values.cpu().split(self._lengths)
        return [list(_mark_of(size, sample)) for size, sample in zip(self._sizes, samples, strict=True)]


def are_alike(ours: list[Any] | None, theirs: list[Any] | None) -> bool:
    """Of two `Fingerprint.marks`. Unknown weights match any."""
    if ours is None or theirs is None:
        return True
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(_Mark(*first).matches(_Mark(*second)) for first, second in pairs)


def is_retrained(ours: list[Any] | None, theirs: list[Any] | None) -> bool:
    """Whether two marks are of one architecture with other weights. A part of a model, or a merged one, is neither."""
    if ours is None or theirs is None:
        return False
    has_same_sizes = [_Mark(*mark).size for mark in ours] == [_Mark(*mark).size for mark in theirs]
    return has_same_sizes and not are_alike(ours, theirs)


def _weights_of(model: nn.Module) -> Iterator[Tensor]:
    """The parameters, and the buffers that are learnt. Others are masks and caches, which come and go."""
    yield from model.parameters()
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            yield buffer
    for module in model.modules():
        if isinstance(module, FittedMap):
            yield from module._parameter_values().values()


def _is_readable(tensor: Tensor) -> bool:
    if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer) or is_sharded(tensor):
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 0 and not tensor.is_meta


def _sample(tensor: Tensor) -> Tensor:
    """An odd stride does not fall in step with the rows of a matrix."""
    stride = -(-tensor.numel() // _MOST_VALUES) | 1
    return tensor.detach().reshape(-1)[::stride]


def _mark_of(size: int, sample: Tensor) -> _Mark:
    exact = [roundoff for dtype, roundoff in _ROUNDOFFS.items() if torch.equal(sample.to(dtype).float(), sample)]
    most = torch.finfo(torch.float16).max  # So that a value that overflows in half precision still matches.
    values = sample.double().nan_to_num().clamp(-most, most)
    numbers = [values.norm(), max(exact, default=_LEAST_ROUNDOFF), *(_signs()[:, : len(values)] @ values)]
    return _Mark(size, *(float(f"{number:.8g}") for number in numbers))


@functools.cache
def _signs() -> Tensor:
    """(2, _MOST_VALUES). They are part of the file format, so they come from a hash and not from a generator."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_256(b"torchcal").digest(_MOST_VALUES // 4), np.uint8))
    return torch.tensor(2.0 * bits - 1, device=HOST).view(2, _MOST_VALUES)
