"""The Triton back end: gives each operation to its kernel, or to torch where there is none for such rows.

The kernels read float32, bfloat16 and float16 logits in their stored dtype and strides. Each compiles on its first
use, for the dtype and the rough number of classes, and Triton keeps the binary on disk. Each that sums or checks
rows is then compared with torch. The one of a temperature also reads probabilities.
"""

import os
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.issues import warn
from torchcal._core.precision import is_plain, records_gradient
from torchcal._core.sums import summed
from torchcal._kernels.backends import CheckedRows, RawSums, RowScores
from torchcal._kernels.torch_ops import backend as torch_backend
from torchcal._kernels.torch_ops.backend import against_rest as against_rest
from torchcal._kernels.torch_ops.backend import forecast_sums as forecast_sums
from torchcal._kernels.torch_ops.backend import interpolated_odds as interpolated_odds
from torchcal._kernels.torch_ops.backend import knot_masses as knot_masses
from torchcal._kernels.torch_ops.backend import probability_doubts as probability_doubts
from torchcal._kernels.torch_ops.backend import ready_map as ready_map
from torchcal._kernels.torch_ops.backend import spline_mapped as spline_mapped
from torchcal._kernels.torch_ops.backend import spline_sums as spline_sums
from torchcal._kernels.torch_ops.backend import true_probabilities as true_probabilities
from torchcal._kernels.triton import launches, maps, probes
from torchcal._kernels.triton.device import alignment, power_of_two

T = TypeVar("T")

_MOST_BINS = 256
"""Each thread has bins of its own."""
_MOST_COMPARED_BINS = 1024
"""The bin kernel compares each row with each bin. With more of them, torch's sort is the faster."""

_passed: set[Hashable] = set()
failures: list[str] = []
"""Once there is one, torch does all the work."""


def reads_probabilities(block: Block) -> bool:
    """A 0 would need its row's least positive value, and so a second read."""
    return _reads(block.scores) and not (block.soft or block.has_zeros)


def softmax_sums(
    block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, slopes: Tensor | None = None
) -> Tensor:
    fits = _reads(block.scores) and n_bins <= _MOST_BINS and not (block.soft and n_bins)
    variant = (len(scales), n_derived, n_bins > 0, scales[-1] == 1, block.probs)
    return _run(launches.softmax_sums, fits, block, scales, n_derived, n_bins, slopes, variant=variant)


def takes_squares(block: Block) -> bool:
    return not block.sigmoid


def raw_sums(
    block: Block,
    ignore_index: int | None,
    scales: tuple[float, ...],
    n_derived: int,
    n_bins: int,
    findings: Tensor | None,
) -> RawSums:
    fits = _reads(block.scores) and n_bins <= _MOST_BINS
    variant = (len(scales), n_bins > 0)
    return _run(launches.raw_sums, fits, block, ignore_index, scales, n_derived, n_bins, findings, variant=variant)


def row_scores(block: Block, scale: float) -> RowScores:
    return _run(launches.row_scores, _reads(block.scores) and not block.soft, block, scale)


def sigmoid_sums(block: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
    return _run(launches.sigmoid_sums, _reads(block.scores), block, parameters, beta, slopes, variant=beta)


def check_rows(
    scores: Tensor, labels: Tensor, ignore_index: int | None, ends: tuple[int, ...], reads_scores: bool
) -> CheckedRows:
    arguments = (scores, labels, ignore_index, ends, reads_scores)
    return _run(launches.check_rows, _reads(scores), *arguments, variant=reads_scores)


def class_weights(block: Block) -> Tensor:
    return _run(launches.class_weights, _reaches(block.labels), block)


def sum_by_bin(indices: Tensor, terms: Tensor, n_bins: int) -> Tensor:
    fits = _reaches(terms) and terms.numel() > 0 and n_bins <= _MOST_COMPARED_BINS
    return _run(launches.sum_by_bin, fits, indices, terms, n_bins)


def vector_sums(block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
    return _run(launches.vector_sums, _reads_softmax(block), block, weight, bias, center)


def matrix_sums(block: Block, weight: Tensor, bias: Tensor, mixing: Tensor, center: bool) -> Tensor:
    fits = _reads_softmax(block)
    return summed(lambda tile: _run(launches.matrix_sums, fits, tile, weight, bias, mixing, center), block.tiles())


def curvature_sums(block: Block, scale: float, center: bool) -> Tensor:
    return _run(launches.curvature_sums, _reads_softmax(block), block, scale, center)


def residual_sums(block: Block, scale: float) -> Tensor:
    return _run(launches.residual_sums, _reads_softmax(block), block, scale)


def classwise_sums(block: Block, n_bins: int) -> Tensor:
    fits = _reads_softmax(block) and not block.soft and n_bins <= _MOST_BINS
    return _run(launches.classwise_sums, fits, block, n_bins)


def divided(logits: Tensor, divisor: Tensor, keeps_winner: bool) -> Tensor | None:
    return _run(maps.divided, _maps(logits, divisor), logits, divisor, keeps_winner)


def vector_mapped(logits: Tensor, weight: Tensor, bias: Tensor, center: bool, depth: float) -> Tensor | None:
    return _run(maps.vector_mapped, _maps(logits, weight, bias), logits, weight, bias, center, depth)


def matrix_mapped(logits: Tensor, weight: Tensor, bias: Tensor, center: bool, depth: float) -> Tensor | None:
    return _run(maps.matrix_mapped, _maps(logits, weight, bias), logits, weight, bias, center, depth)


def _reaches(values: Tensor) -> bool:
    """Rows on the host run only in the interpreter, which a machine with a GPU does not use."""
    return (values.is_cuda or not torch.cuda.is_available()) and is_plain(values) and not values.is_neg()


def _reads(scores: Tensor) -> bool:
    return scores.dtype != torch.float64 and len(scores) > 0 and _reaches(scores)


def _reads_softmax(block: Block) -> bool:
    return _reads(block.scores) and not (block.sigmoid or block.probs)


def _maps(logits: Tensor, *parameters: Tensor) -> bool:
    are_beside = all(part.device == logits.device and is_plain(part) and part.is_contiguous() for part in parameters)
    return _reads(logits) and are_beside and not records_gradient(logits, *parameters)


def _run(operation: Callable[..., T], fits: bool, *arguments: Any, variant: Hashable = None) -> T:
    """The Triton operation if it `fits` the rows and works here, and otherwise torch's of the same name.

    `variant` is what chooses the binary, apart from the form of the rows.
    """
    name = operation.__name__
    if fits and (not failures or _is_forced()):
        try:
            if _agrees_with_torch(name, arguments, variant):
                return operation(*arguments)
            failure = f"Triton's results of {name} disagree with torch's."
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A missing compiler or driver can surface as any type.
            hint = "" if torch.cuda.is_available() else " Without a GPU it needs TRITON_INTERPRET=1."
            failure = f"Triton does not run here: {error!r}.{hint}"
        _give_up(failure)
    result: T = getattr(torch_backend, name)(*arguments)
    return result


def _agrees_with_torch(name: str, arguments: tuple[Any, ...], variant: Hashable) -> bool:
    probe = getattr(probes, name, None)
    if probe is None:  # A comparison would make `forward` wait for the GPU.
        return True
    key = (name, variant, _form_of(arguments[0]))
    if key not in _passed:
        pairs = zip(probe(launches, *arguments), probe(torch_backend, *arguments), strict=True)
        if not all(map(_are_close, pairs)):
            return False
        _passed.add(key)
    return True


def _form_of(rows: Block | Tensor) -> Hashable:
    scores = rows.scores if isinstance(rows, Block) else rows
    if not isinstance(scores, Tensor):  # Only the labels of logits that are still to be computed are read.
        return scores.device
    is_soft = isinstance(rows, Block) and rows.soft
    return scores.device, scores.dtype, power_of_two(scores.shape[1]), scores.stride(1) == 1, alignment(scores), is_soft


def _are_close(pair: tuple[Tensor, Tensor]) -> bool:
    return torch.allclose(*pair, rtol=1e-3, atol=1e-2) if pair[0].is_floating_point() else torch.equal(*pair)


def _give_up(failure: str) -> None:
    if _is_forced():
        raise RuntimeError(failure)
    failures.append(failure)
    warn("triton", f"{failure} Using the slower torch back end; TORCHCAL_BACKEND=torch does so with no warning.")


def _is_forced() -> bool:
    return os.environ.get("TORCHCAL_BACKEND") == "triton"
