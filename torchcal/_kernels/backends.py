"""What a back end computes, and which one serves a device.

Every function of a back end takes a block of logits, softmax ones unless it says otherwise. None reads back from a GPU.
"""

import functools
import importlib
import os
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS
from torchcal._core.block import Block
from torchcal._core.errors import check_choice
from torchcal._core.precision import is_free_to_read

_FOLDERS = {"native": "native", "triton": "triton", "torch": "torch_ops"}
_FASTEST = {"cpu": "native", "cuda": "triton"}
"""For each type of device. torch serves the others, and these where their own is not installed."""


class TemperatureSums(NamedTuple):
    """Sums over rows at one scale b = 1/T, with y = b (z - max z) and q = softmax(y).

    `slope` to `fourth` are the derivatives of the NLL in r, where the scale is b (1 + r).
    From `curvature` on, they are the cumulants of y under q.
    """

    nll: float
    slope: float
    curvature: float
    third: float
    fourth: float
    confidence: float
    shortfall: float
    """-y of the true class: 0 only if every prediction is right."""


N_TEMPERATURE_SUMS = len(TemperatureSums._fields)


class RowScores(NamedTuple):
    """Each is (n,). Rows of weight 0 have some finite value."""

    confidence: Tensor
    correct: Tensor
    """The target probability of the first class that has the top score."""
    nll: Tensor


class Backend(Protocol):
    def softmax_sums(
        self, block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, slopes: Tensor | None = None
    ) -> Tensor:
        """(scales, `sums_per_scale`) in float64, from one read of the logits. There are at most 32 scales.

        Each row holds `TemperatureSums`, then the N_BIN_SUMS x `n_bins` sums of the top class's confidence in bins
        of equal width. Past the first `n_derived` scales, which rise, only the NLL of the former is defined.
        It is not finite if a row that counts has a NaN, a +inf or a masked true class.

        A contiguous (n_derived, 2, n) `slopes` is filled with each row's own slope and curvature, unweighted. Rows of
        weight 0 get some finite value.
        """

    def vector_sums(self, block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
        """The NLL of `weight * u + bias`, then its gradients in weight and in bias. Float64, 1 + 2K."""

    def sigmoid_sums(self, block: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
        """As `_kernels/sigmoid.py` says, of sigmoid rows whose columns are contiguous. Problem p reads column p % K.

        With one column and no `beta`, a contiguous (problems, 2, n) `slopes` is filled with r x and h x^2.
        """

    def row_scores(self, block: Block, scale: float) -> RowScores:
        """What metrics need of each row of `scale * z`."""


def sums_per_scale(n_bins: int) -> int:
    return N_TEMPERATURE_SUMS + N_BIN_SUMS * n_bins


def correctness(block: Block, predictions: Tensor) -> Tensor:
    if block.soft:
        return block.labels.gather(1, predictions[:, None])[:, 0]
    return (predictions == block.labels).float()


def backend(device: torch.device | str = "cpu") -> str:
    """The name of the back end that serves a device: "native", "triton" or "torch".

    A CPU gets "native" if a C compiler was at hand when torchcal was installed, and CUDA gets "triton" if Triton is
    installed and has not failed. The environment variable TORCHCAL_BACKEND overrides the choice.

    Each gives the same bits on every run. float64 logits, bins of soft labels, matrix products, curvatures and the
    effects of segments always use torch. Each Triton kernel is compared with torch before its first use. If it fails or
    disagrees, torch takes over with one warning, or a forced Triton raises.

    Returns:
        One of those three names.

    Examples:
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


def native_by_class(block: Block) -> Any:
    """The native back end if its kernels of sums for each class take this block, and otherwise None."""
    native = native_for(block.scores)
    return native if native is not None and native.takes_classes(block) else None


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
