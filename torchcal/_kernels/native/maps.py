"""The `forward` of temperature and vector scaling in C, on contiguous float32 logits with no gradient to record.

A mask, or a near tie for the top, gives None, which sends the batch the general way.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, empty_like, float32, float64, get_num_threads

from torchcal._core.precision import PLAIN_TYPES, records_gradient
from torchcal._kernels.backends import MapForm, ReadyMap
from torchcal._kernels.native import _compiled
from torchcal._kernels.native.call import Kernel
from torchcal._kernels.native.processor import fastest_set


def ready_map(form: MapForm) -> ReadyMap | None:
    """One row takes a microsecond, so this makes only the checks that depend on the call, and in one function."""
    kernel = _kernel_for(form)
    if kernel is None:
        return None
    # A copy of each tensor's handle keeps its memory alive, so that no other values can come to lie at its address.
    known = [(name, values, values.data_ptr(), values.detach()) for name, values in form.values.items()]
    tensors = tuple(form.values.values())
    own_width = form.width

    def mapped(logits: Tensor, buffers: Mapping[str, Any]) -> Tensor | None:
        if logits.dtype is not float32 or not logits.is_cpu or logits.ndim != 2 or logits.is_neg():
            return None
        for name, values, address, _ in known:
            if buffers.get(name) is not values or values.data_ptr() != address:
                return None
        n_rows, width = logits.shape
        if width < 2 or own_width not in (0, width) or not logits.is_contiguous() or records_gradient(logits, *tensors):
            return None
        out = empty_like(logits)
        is_safe = kernel(get_num_threads(), n_rows, width, width, 1, logits.data_ptr(), out.data_ptr())
        return out if is_safe else None

    return mapped


def divided(logits: Tensor, divisor: Tensor, keeps_winner: bool) -> Tensor | None:
    kernel = _kernel_for(MapForm({"divisor": divisor}, 0, center=keeps_winner))
    if kernel is None or not _can_map(logits):
        return None
    if logits.is_contiguous() and not records_gradient(logits, divisor):
        return _mapped(kernel, logits)
    if not keeps_winner:
        return None
    # The C only looks, and torch divides.
    rows = logits.reshape(-1, logits.shape[-1])
    is_safe = kernel(get_num_threads(), *rows.shape, *rows.stride(), rows.data_ptr(), 0)
    return logits / divisor if is_safe else None


def vector_mapped(logits: Tensor, weight: Tensor, bias: Tensor, center: bool, depth: float) -> Tensor | None:
    if not (_can_map(logits) and logits.is_contiguous()) or records_gradient(logits, weight, bias):
        return None
    kernel = _kernel_for(MapForm({"weight": weight, "bias": bias}, logits.shape[-1], center, depth))
    return None if kernel is None else _mapped(kernel, logits)


def _kernel_for(form: MapForm) -> Callable[..., bool] | None:
    """It reads the values where they lie, so a change in place shows. None if C cannot read them."""
    for values in form.values.values():
        is_at_hand = type(values) in PLAIN_TYPES and values.is_cpu and values.dtype is float64
        if not (is_at_hand and values.numel() == max(form.width, 1) and values.is_contiguous()):
            return None
    if "divisor" in form.values:
        kind, addresses = Kernel.DIVIDE, (form.values["divisor"].data_ptr(), 0)
    else:
        kind, addresses = Kernel.VECTOR_MAP, (form.values["weight"].data_ptr(), form.values["bias"].data_ptr())
    settings = (kind, fastest_set(), form.center, form.doubts_logits)
    return functools.partial(_compiled.map, *settings, *addresses, form.depth)


def _can_map(logits: Tensor) -> bool:
    """`mapping_backend` has seen to it that no tracer is at work."""
    return logits.dtype is float32 and logits.is_cpu and not logits.is_neg()


def _mapped(kernel: Callable[..., bool], logits: Tensor) -> Tensor | None:
    out = empty_like(logits)
    width = logits.shape[-1]
    shape = (logits.numel() // width, width)
    return out if kernel(get_num_threads(), *shape, width, 1, logits.data_ptr(), out.data_ptr()) else None
