"""Logits at a lower resolution than their masks, as SegFormer's are, and how a loss brings them to that size."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from torchcal._core.log_odds import FARTHEST
from torchcal._core.precision import upcast

_LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}
"""By the number of axes."""


def mask_size(shape: Sequence[int], label_shape: Sequence[int]) -> tuple[int, ...] | None:
    """The size of the masks, if (N, K, ...) logits are the same images or volumes at a whole stride. Otherwise None.

    Sizes that differ in any other way may be a crop, or other samples, so they are not taken for a resolution.
    """
    n_axes = len(shape) - 2
    if n_axes not in (2, 3) or len(label_shape) not in (n_axes + 1, n_axes + 2) or 0 in shape:
        return None
    size = tuple(label_shape[-n_axes:])
    has_same_samples = tuple(label_shape[:-n_axes]) in ((shape[0],), (shape[0], 1), tuple(shape[:2]))
    has_classes_last = tuple(label_shape) in (tuple(shape[:-1]), (*shape[:-1], 1))
    if not has_same_samples or has_classes_last:
        return None
    # A net rounds each side up or down as it shrinks the image.
    pairs = list(zip(shape[2:], size, strict=True))
    strides = range(2, max(size) + 1)
    is_strided = any(all(full // stride <= low <= -(-full // stride) for low, full in pairs) for stride in strides)
    return size if is_strided and size != tuple(shape[2:]) else None


def upsampled_rows(logits: Tensor, size: Sequence[int], rows: slice) -> Tensor:
    """These rows of the logits at `size`: linear, without `align_corners`, which is what segmentation losses do."""
    n_low = logits.shape[2]
    places = torch.arange(size[0], dtype=torch.float32, device=logits.device)[rows]
    places = ((places + 0.5) * (n_low / size[0]) - 0.5).clamp(min=0)
    before = places.long()
    after = (before + 1).clamp(max=n_low - 1)
    # Between two masks of -inf there would be a NaN. So they are finite meanwhile, and spread to all that they touch.
    first, second = (upcast(logits.index_select(2, near)).clamp_(min=-FARTHEST) for near in (before, after))
    band = first.lerp_(second, (places - before).to(first.dtype).view(-1, *[1] * (logits.ndim - 3)))
    resized = interpolate(band, (len(places), *size[1:]), mode=_LINEAR[logits.ndim], align_corners=False)
    return torch.threshold_(resized, -FARTHEST * 1e-10, -math.inf)


def is_resized(resized: Tensor, original: Tensor, tolerance: float = 1e-6) -> bool:
    """Whether `interpolate` makes one of the other, in any of its usual modes."""
    if resized.shape == original.shape or resized.shape[:2] != original.shape[:2] or resized.ndim != original.ndim:
        return False
    if original.ndim not in _LINEAR:
        return False
    modes = [_LINEAR[original.ndim], *["bicubic"] * (original.ndim == 4)]
    ways: list[dict[str, Any]] = [{"mode": mode, "align_corners": on} for mode in modes for on in (False, True)]
    ways += [{"mode": "nearest"}, {"mode": "nearest-exact"}]
    # Every image and class is resized alike, so the first few tell.
    found, given = resized.detach()[:1, :4].float(), original.detach()[:1, :4].to(resized.device).float()
    slack = tolerance * float(given.abs().max())
    return any(torch.allclose(found, interpolate(given, found.shape[2:], **way), 0, slack) for way in ways)
