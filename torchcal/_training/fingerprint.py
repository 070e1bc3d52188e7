"""A cheap name for a model's weights, which tells whether a T was fitted on them."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

_VALUES_PER_TENSOR = 64


def fingerprint(parameters: Iterable[Tensor]) -> str:
    """A hash of evenly spaced values of each tensor, as float32, so that device and widening do not change it.

    Checkpoints store it, so its definition is part of their format.
    """
    flat = (values.detach().reshape(-1) for values in parameters if not is_lazy(values) and not values.is_meta)
    samples = [values[:: (len(values) // _VALUES_PER_TENSOR) | 1].real.float() for values in flat]
    if not samples:
        return ""
    joined = torch.cat([sample.to(samples[0].device) for sample in samples]).nan_to_num()
    return hashlib.sha256(joined.cpu().numpy().astype("<f4").tobytes()).hexdigest()[:16]
