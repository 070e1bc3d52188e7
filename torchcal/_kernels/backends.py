"""Which back end serves a device."""

import functools
import importlib
import os
from typing import Any, cast

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import check_choice
from torchcal._core.precision import is_free_to_read
from torchcal._kernels.interface import Backend

_FOLDERS = {"native": "native", "triton": "triton", "torch": "torch_ops"}
_FASTEST = {"cpu": "native", "cuda": "triton"}
"""For each type of device. torch serves the others, and these where their own is not installed."""


def backend(device: torch.device | str = "cpu") -> str:
    """The name of the back end that serves a device: "native", "triton" or "torch".

    A CPU gets "native" if a C compiler was at hand when torchcal was installed, and CUDA gets "triton" if Triton is
    installed and has not failed. The environment variable TORCHCAL_BACKEND overrides the choice.

    >>> backend("meta")
    'torch'
    """
    name = _choose(device, forced := os.environ.get("TORCHCAL_BACKEND") or None)
    return "torch" if name == "triton" and not forced and cast(Any, _module(name)).failures else name


def backend_for(block: Block) -> Backend:
    return _module(backend(block.scores.device))


def native_for(outputs: Tensor) -> Any:
    """The native back end if it is in use and `forward` may hand it these outputs, and otherwise None."""
    return _module("native") if is_free_to_read(outputs) and outputs.numel() and backend() == "native" else None


@functools.cache
def _choose(device: torch.device | str, forced: str | None) -> str:
    check_choice("TORCHCAL_BACKEND", forced, (*_FOLDERS, None))
    name = forced or _FASTEST.get(torch.device(device).type, "torch")
    try:
        _module(name)
    except ImportError as error:
        if forced:
            raise RuntimeError(f"TORCHCAL_BACKEND is {name!r}, but that back end is not installed: {error}") from error
        return "torch"
    return name


@functools.cache
def _module(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"torchcal._kernels.{_FOLDERS[name]}.backend"))
