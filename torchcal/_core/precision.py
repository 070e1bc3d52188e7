"""Which dtype arithmetic and sums use, and how masks are recognised."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HOST = torch.device("cpu")


def work_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def wide(values: Tensor) -> Tensor:
    """The values in float64. MPS has none, so its values come to the host."""
    return (values.cpu() if values.device.type == "mps" else values).double()


def moved(values: Tensor, device: torch.device) -> Tensor:
    """The values on a device, narrowed first if it has no float64."""
    return (values.to(widest_dtype(device)) if values.dtype == torch.float64 else values).to(device)


def is_masked(logits: Tensor) -> Tensor:
    return logits <= torch.finfo(logits.dtype).min


def upcast(logits: Tensor) -> Tensor:
    """A copy in float32 or better, with every mask as -inf."""
    return logits.to(work_dtype(logits.dtype)).masked_fill(is_masked(logits), -math.inf)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    # Entered only when needed, since an autocast region would show in an exported graph.
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def product_dtype(values: Tensor) -> torch.dtype:
    """float64 where the user lets float32 products round to TF32 or bfloat16, which stalls a line search."""
    settings: Any = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(values.device.type)
    rounds = settings is not None and settings.matmul.fp32_precision in ("tf32", "bf16")
    return torch.float64 if rounds else values.dtype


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


def added(total: Tensor | None, part: Tensor) -> Tensor:
    """A running sum that starts as None, and stays on the device of its first part."""
    return part if total is None else total + part.to(total.device)
