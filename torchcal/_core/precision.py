"""Which dtype arithmetic and sums use, and how masks are recognised."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

Flags = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]
"""On the host, NumPy is several times quicker than torch on a few values, and starts no threads for them."""
HOST = torch.device("cpu")
PLAIN_TYPES: set[type] = {Tensor}
"""The types that hold their values at their address. A subclass may hold them anywhere."""
_PRECISION_LOCK = threading.RLock()


def work_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def to_float64(values: Tensor) -> Tensor:
    """The values in float64. MPS has none, so its values come to the host."""
    return (values.cpu() if values.device.type == "mps" else values).double()


def moved(values: Tensor, device: torch.device) -> Tensor:
    """The values on a device, narrowed first if it has no float64. An upload does not wait for the GPU."""
    if values.device == device:
        return values
    if device.type == "cuda" and values.is_cpu:
        # torch reuses page-locked memory, but only once the upload from it has finished.
        return torch.empty_like(values, pin_memory=True).copy_(values).to(device, non_blocking=True)
    return (values.to(widest_dtype(device)) if values.dtype == torch.float64 else values).to(device)


def constant(values: float | tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small tensor that is uploaded once, however many blocks use it. Never write to it."""
    return _constant(values, dtype, device, torch.cuda.current_stream(device) if device.type == "cuda" else None)


@functools.lru_cache(maxsize=64)
def _constant(values: float | tuple[float, ...], dtype: torch.dtype, device: torch.device, stream: object) -> Tensor:
    with torch.inference_mode(False):
        return moved(torch.tensor(values, dtype=dtype, device=HOST), device)


def is_masked(logits: Tensor) -> Tensor:
    return logits <= torch.finfo(logits.dtype).min


def finite_masks(logits: Tensor, depth: float, sigmoid: bool) -> Tensor:
    """Which logits lie more than `depth` below the top of their row, along the last axis; for a sigmoid, below 0.

    A stand-in is also far below 0, or one huge logit would make masks of the others.
    """
    logits = logits.detach().to(work_dtype(logits.dtype))
    return logits < (-depth if sigmoid else (logits.amax(-1, keepdim=True) - depth).clamp(max=-depth / 2))


def upcast(logits: Tensor) -> Tensor:
    """A copy in float32 or better, with every mask as -inf."""
    converted = logits.to(work_dtype(logits.dtype))
    # threshold is one pass, but keeps its input for the gradient, and ONNX's tracing exporter refuses it.
    if logits.requires_grad or is_compiling() or _is_tracing():
        return converted.masked_fill(is_masked(logits), -math.inf)
    return torch.threshold(converted, torch.finfo(logits.dtype).min, -math.inf)


def is_plain(values: Tensor) -> bool:
    """Whether a kernel may be handed the tensor's address: it is no subclass, and nothing traces or transforms it."""
    return not (
        is_compiling()
        or type(values) not in PLAIN_TYPES
        or _is_tracing()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
    )


def is_free_to_read(values: Tensor) -> bool:
    """Whether code may branch on the values, with no wait for a device and no tracer to mislead."""
    return is_plain(values) and values.is_cpu


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    # Entered only when needed, since an autocast region would show in an exported graph.
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def rounds_products(device_types: tuple[str, ...] = ("cpu", "cuda")) -> bool:
    """Whether the user lets float32 matrix products round to TF32 or bfloat16."""
    settings: dict[str, Any] = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}
    if not hasattr(torch.backends, "fp32_precision"):  # Before torch 2.9 there is one setting for all.
        return torch.get_float32_matmul_precision() != "highest"
    return any(settings[name].matmul.fp32_precision in ("tf32", "bf16") for name in device_types if name in settings)


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Matrix products of float32 keep all its digits, since rounded ones would stall a line search.

    torch has no such switch for one call, so the process's setting changes for as long as this lasts.
    """
    with _PRECISION_LOCK, without_autocast(device), contextlib.ExitStack() as stack:
        if rounds_products((device.type,)):
            stack.callback(_stop_rounding(device.type))
        yield


def _stop_rounding(device_type: str) -> Callable[[], None]:
    """Gives the function that restores the user's setting."""
    if not hasattr(torch.backends, "fp32_precision"):
        restore = functools.partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        return restore
    settings: Any = (torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn).matmul
    before = settings.fp32_precision
    settings.fp32_precision = "none"
    is_inherited = settings.fp32_precision == before  # From torch.backends.fp32_precision, which it must still follow.
    settings.fp32_precision = "ieee"
    return functools.partial(setattr, settings, "fp32_precision", "none" if is_inherited else before)


def full_precision_product(left: Tensor, right: Tensor) -> Tensor:
    with full_precision(left.device):
        return left @ right


def records_gradient(*tensors: Tensor) -> bool:
    """Whether autograd follows any of these, backwards or forwards."""
    if is_grad_enabled():
        for part in tensors:  # A generator would be a measurable part of a small `forward`.
            if part.requires_grad:
                return True
    has_dual_level = forward_ad._current_level >= 0
    return has_dual_level and any(forward_ad.unpack_dual(part).tangent is not None for part in tensors)


def keeping_precision(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap a conversion of `nn.Module._apply` so that it moves tensors but never rounds them."""

    def move(tensor: Tensor) -> Tensor:
        device = convert(torch.empty(0, dtype=torch.float32, device=tensor.device)).device
        dtype = widest_dtype(device) if tensor.is_floating_point() else tensor.dtype
        with torch.inference_mode(False):
            if tensor.is_meta:
                return torch.empty_like(tensor, dtype=dtype, device=device)
            return tensor if device == tensor.device else tensor.cpu().to(dtype).to(device)

    return move


def cast_like(parameter: Tensor, logits: Tensor) -> Tensor:
    """A fitted value in the dtype and on the device of the logits that it acts on."""
    cast = parameter.float() if logits.dtype == torch.float32 else parameter.to(logits.dtype)
    return cast if cast.is_cpu and logits.is_cpu else cast.to(logits.device)
