"""What a back end computes, and which one serves a device.

Every function of a back end takes a block of logits, softmax ones unless it says otherwise. None reads back from a GPU.
"""

import functools
import importlib
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS
from torchcal._core.block import Block
from torchcal._core.errors import check_choice
from torchcal._core.pickles import public
from torchcal._core.precision import is_plain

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


N_SQUARES = 4
"""With a row's slope g, curvature h and weight w: the sums of w^2 g^2, w^2 g h, w g^2 and w g h."""
N_RESIDUAL_SUMS = 5
N_ROW_RULES = 3
"""A label is in range, no logit is NaN or +inf, and the true class is not masked."""
LAST_ROW = 2**31 - 1


class CheckedRows(NamedTuple):
    labels: Tensor
    """In range, whatever they were."""
    weights: Tensor
    """Float64: 0 where the label is ignored, and otherwise 1."""
    findings: Tensor
    """(batches, N_ROW_RULES, 2) int64: how many rows break each rule, and then the first of them.

    That has LAST_ROW less its row in the upper half, so that the first is the largest, and in the lower half the bits
    of its value as a float32.
    """


class RawSums(NamedTuple):
    cards: Tensor
    """As `Backend.softmax_sums` gives them."""
    totals: Tensor
    """The number of rows that count, or NaN if one breaks a rule; how many have a top logit over 2 or a true one under
    -1, as no probabilities do; and at one scale with no derivatives or bins, the summed Brier score."""


class RowScores(NamedTuple):
    """Each is (n,). Rows of weight 0 have some finite value."""

    confidence: Tensor
    correct: Tensor
    """The target probability of the first class that has the top score."""
    nll: Tensor


class ProbabilityDoubts(NamedTuple):
    are_unsound: bool
    """Some value is NaN or outside [0, 1], or some row does not sum to 1."""
    hold_zeros: bool


class MapForm(NamedTuple):
    """A temperature or a vector, as it was fitted on softmax logits."""

    values: Mapping[str, Tensor]
    """The divisor, or the weight and the bias."""
    width: int
    """0 for any."""
    center: bool = True
    depth: float = math.inf
    doubts_logits: bool = False
    """Logits that may be probabilities must go the caller's own way, to be looked at."""


ReadyMap = Callable[[Tensor, Mapping[str, Any]], Tensor | None]
"""Takes plain logits, and the module's buffers as they are now. None sends the caller its own way."""


class Backend(Protocol):
    def softmax_sums(
        self, block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, slopes: Tensor | None = None
    ) -> Tensor:
        """(scales, `sums_per_scale`) in float64, from one read of the logits. There are at most 32 scales.

        Each row holds `TemperatureSums`, then the N_BIN_SUMS x `n_bins` sums of the top class's confidence in bins
        of equal width. Past the first `n_derived` scales, which rise, only the NLL of the former is defined.
        It is not finite if a row that counts has a NaN, a +inf or a masked true class.

        A contiguous (n_derived, 2, n) `slopes` is filled with each row's own slope and curvature, unweighted. Rows of
        weight 0 get some finite value. Where `takes_squares` allows, it may be (n_derived, N_SQUARES) and float64.
        """

    def takes_squares(self, block: Block) -> bool:
        """Whether the kernel of this block adds up the squares of the slopes itself."""

    def raw_sums(
        self,
        block: Block,
        ignore_index: int | None,
        scales: tuple[float, ...],
        n_derived: int,
        n_bins: int,
        findings: Tensor | None,
    ) -> RawSums:
        """`softmax_sums` of unweighted rows whose int64 labels and logits nothing has checked yet.

        Zeroed `findings` get those of `check_rows`, for one batch.
        """

    def check_rows(
        self, scores: Tensor, labels: Tensor, ignore_index: int | None, ends: tuple[int, ...], reads_scores: bool
    ) -> CheckedRows:
        """Hold int64 labels, and if asked their logits, to the rules. `ends` are those of the batches in the rows."""

    def class_weights(self, block: Block) -> Tensor:
        """(4, K) for the rows of each class: the sums of w and w^2, how many count, and how many w are no count."""

    def sum_by_bin(self, indices: Tensor, terms: Tensor, n_bins: int) -> Tensor:
        """Add (m, n, C) float64 terms into (m, C, n_bins) by their (n, C) bins, in the same order on every run."""

    def vector_sums(self, block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
        """The NLL of `weight * u + bias`, then its gradients in weight and in bias. Float64, 1 + 2K."""

    def matrix_sums(self, block: Block, weight: Tensor, bias: Tensor, mixing: Tensor, center: bool) -> Tensor:
        """The same of `weight * u + mixing @ u + bias`, then the flat gradient in mixing. Both take sigmoid rows."""

    def curvature_sums(self, block: Block, scale: float, center: bool) -> Tensor:
        """6K moments of v = scale * u: the sums of h, h v and h v^2, for h = p (1 - p) and then for h = (p - y)^2."""

    def residual_sums(self, block: Block, scale: float) -> Tensor:
        """(N_RESIDUAL_SUMS, columns) the first fields of `Residuals`, in `_fitting/score_tests.py`. Of any block."""

    def classwise_sums(self, block: Block, n_bins: int) -> Tensor:
        """(N_BIN_SUMS, K, n_bins) of each class against the rest, in bins of equal width. Of any block."""

    def true_probabilities(self, block: Block) -> tuple[Tensor, Tensor]:
        """Each row's float32 probability of its label, and the weighted sum of the squares of all probabilities."""

    def knot_masses(self, block: Block, starts: Tensor, knots: Tensor) -> Tensor:
        """The weight of each class's probabilities from each of its knots up to the next.

        The knots are `true_probabilities`, on the host. They rise within a class, and `starts` says where each begins.
        """

    def sigmoid_sums(self, block: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
        """As `_kernels/sigmoid.py` says, of sigmoid rows whose columns are contiguous. Problem p reads column p % K.

        With one column and no `beta`, a contiguous (problems, 2, n) `slopes` is filled with r x and h x^2.
        """

    def row_scores(self, block: Block, scale: float) -> RowScores:
        """What metrics need of each row of `scale * z`."""

    # The rest are shortcuts. None sends the caller its own way, which serves every input, autograd and tracers too.

    def reads_probabilities(self, block: Block) -> bool:
        """Whether `softmax_sums` takes this block of probabilities as it lies, as if it were `as_logits`."""

    def probability_doubts(self, probs: Tensor, slack: float) -> ProbabilityDoubts | None:
        """From one read of softmax rows, whose sums may be off by `slack`."""

    def spline_sums(self, block: Block, parameters: Tensor) -> Tensor | None:
        """As `native/spline.h` says."""

    def spline_mapped(self, logits: Tensor, parameters: Tensor) -> Tensor | None:
        """`SplineScaler`'s map of float32 or float64 logits with their classes last, from the same parameters."""

    def forecast_sums(self, probability: Tensor, outcome: Tensor, weight: Tensor, edges: Tensor) -> Tensor | None:
        """`binned_sums`, of `_kernels/bins.py`."""

    def against_rest(self, logits: Tensor, scale: Tensor | None) -> Tensor | None:
        """`column_scores` of three or more classes."""

    def interpolated_odds(self, scores: Tensor, tables: Tensor, certain: float) -> Tensor | None:
        """`IsotonicCalibrator`'s map of (n, C) scores, from (C, 3, M) knots, frequencies and their complements."""

    def ready_map(self, form: MapForm) -> ReadyMap | None:
        """`divided` or `vector_mapped` for (n, K) logits, with all that the fit decides bound in."""

    def divided(self, logits: Tensor, divisor: Tensor, keeps_winner: bool) -> Tensor | None:
        """`TemperatureScaler`'s map, of logits with their classes last. Independent ones have no winner to keep."""

    def vector_mapped(self, logits: Tensor, weight: Tensor, bias: Tensor, center: bool, depth: float) -> Tensor | None:
        """`VectorScaler`'s map. A logit that lies `depth` below its row's top is a mask."""

    def matrix_mapped(self, logits: Tensor, weight: Tensor, bias: Tensor, center: bool, depth: float) -> Tensor | None:
        """`MatrixScaler`'s map."""


def sums_per_scale(n_bins: int) -> int:
    return N_TEMPERATURE_SUMS + N_BIN_SUMS * n_bins


def correctness(block: Block, predictions: Tensor) -> Tensor:
    if block.soft:
        return block.labels.gather(1, predictions[:, None])[:, 0]
    return (predictions == block.labels).float()


@public("torchcal")
def backend(device: torch.device | str = "cpu") -> str:
    """The name of the back end that serves a device: "native", "triton" or "torch".

    A CPU gets "native" if a C compiler was at hand when torchcal was installed, and CUDA gets "triton" if Triton is
    installed and has not failed. The environment variable TORCHCAL_BACKEND overrides the choice. A
    calibrator's `forward` reads it on its first call.

    Each gives the same bits on every run. Bins of soft labels, matrix products, the effects of segments and
    float64 on a GPU always use torch. A Triton kernel compiles on its first use, and one that sums is then compared
    with torch. If it fails or disagrees, torch takes over with one warning, or a forced Triton raises.

    Returns:
        One of those three names.

    Examples:
        >>> backend("meta")
        'torch'
    """
    name = _choose(device, forced := os.environ.get("TORCHCAL_BACKEND") or None)
    return "torch" if name == "triton" and not forced and cast(Any, _module(name)).failures else name


def backend_on(device: torch.device) -> Backend:
    return _module(backend(device))


def backend_for(block: Block) -> Backend:
    return backend_on(block.scores.device)


def mapping_backend(outputs: Tensor) -> Backend | None:
    """The back end whose shortcuts a `forward` may try; None under a tracer, which must see torch's operations."""
    return backend_on(outputs.device) if is_plain(outputs) and outputs.numel() else None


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
