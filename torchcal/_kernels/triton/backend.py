"""The Triton back end: decides what is worth a compiled kernel, and checks each against torch before its first use.

The kernels read logits in their stored dtype and strides, in 16-byte loads whatever the class count. The softmax kernel
compiles for each dtype and rough class count, and the two vector kernels for each exact count.
"""

import math
import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchcal._core.block import Block, true_scores_of
from torchcal._core.issues import warn
from torchcal._core.precision import constant
from torchcal._kernels.backends import N_TEMPERATURE_SUMS, RowScores
from torchcal._kernels.torch_ops import backend as torch_backend
from torchcal._kernels.triton import launches

T = TypeVar("T")

_WORTH_COMPILING = 2**22
"""Compiling takes a second or so, and below this many exponentials torch needs under a millisecond."""
_MOST_BINS = 256
_PROBE_ROWS = 7

_passed: set[Hashable] = set()
failures: list[str] = []
"""Once there is one, torch does all the work."""


def softmax_sums(
    block: Block, scales: tuple[float, ...], n_derived: int, n_bins: int, slopes: Tensor | None = None
) -> Tensor:
    def call(backend: Any, rows: Block) -> Tensor:
        sums: Tensor = backend.softmax_sums(rows, scales, n_derived, n_bins, slopes)
        return sums

    def probe(backend: Any, rows: Block) -> Tensor:
        # Scales of its own, since an extreme one would hide any fault. The last row's NaN must reach the NLL.
        tame = (0.7, 1.0) if variant.UNSCALED else tuple(0.5 + index / 32 for index in range(len(scales)))
        own = rows.scores.new_zeros((n_derived, 2, len(rows) - 1), dtype=torch.float32)
        sums = backend.softmax_sums(rows[:-1], tame, n_derived, min(n_bins, 3), own if n_derived else None)
        poisoned = backend.softmax_sums(rows, tame, n_derived, min(n_bins, 3))
        defined = (
            rows[:-1].weighted_sum(own),
            sums[:, 0],
            sums[:n_derived, :N_TEMPERATURE_SUMS],
            sums[:, N_TEMPERATURE_SUMS:],
            poisoned[:, 0].isnan(),
        )
        return torch.cat([part.flatten() for part in defined])

    variant = launches.variant_of(block.scores, scales, n_derived, n_bins > 0)
    if n_bins > _MOST_BINS or (block.soft and n_bins):
        return call(torch_backend, block)
    return _run(block, variant, call, probe, work=block.scores.numel() * len(scales))


def vector_sums(block: Block, weight: Tensor, bias: Tensor, center: bool) -> Tensor:
    def call(backend: Any, rows: Block) -> Tensor:
        sums: Tensor = backend.vector_sums(rows, weight, bias, center)
        return sums

    def probe(backend: Any, rows: Block) -> Tensor:
        waves = torch.arange(rows.width, device=rows.scores.device).cos()
        sums: Tensor = backend.vector_sums(rows[:-1], 1 + waves / 4, waves, center)
        return sums

    return _run(block, ("vector", block.width, block.soft, center), call, probe, work=block.scores.numel())


def sigmoid_sums(block: Block, parameters: Tensor, beta: bool, slopes: Tensor | None = None) -> Tensor:
    def call(backend: Any, rows: Block) -> Tensor:
        sums: Tensor = backend.sigmoid_sums(rows, parameters, beta, slopes)
        return sums

    def probe(backend: Any, rows: Block) -> Tensor:
        scores = rows.scores[:, :1].nan_to_num(1, neginf=-3).contiguous()
        rows = Block(scores, (scores.cos() > 0).float(), rows.all_weights()[:, None], True, False, False)
        tame = constant((0.9, 0.2, 0.7, 0.4, -0.3, 0.5, 0.02, 0.05), torch.float64, scores.device)
        own = scores.new_zeros((1, 2, len(rows)), dtype=torch.float32)
        sums = backend.sigmoid_sums(rows, tame[None], beta, None if beta else own)
        return torch.cat([sums.flatten(), own.flatten()])

    return _run(block, ("sigmoid", beta), call, probe, work=len(block) * len(parameters))


def row_scores(block: Block, scale: float) -> RowScores:
    def call(backend: Any, rows: Block) -> RowScores:
        scores: RowScores = backend.row_scores(rows, scale)
        return scores

    def probe(backend: Any, rows: Block) -> Tensor:
        return rows[:-1].weighted_sum(torch.stack(backend.row_scores(rows[:-1], 0.7)))

    variant = ("rows", launches.variant_of(block.scores, (scale,), 0, True))
    return call(torch_backend, block) if block.soft else _run(block, variant, call, probe, work=block.scores.numel())


def _run(
    block: Block, variant: Hashable, call: Callable[[Any, Block], T], probe: Callable[[Any, Block], Tensor], work: int
) -> T:
    scores, forced = block.scores, os.environ.get("TORCHCAL_BACKEND") == "triton"
    # Beside a GPU, the few rows that a check brings to the host have no interpreter to run on.
    is_stray = scores.is_cpu and torch.cuda.is_available()
    if is_stray or scores.dtype == torch.float64 or (not forced and (failures or work < _WORTH_COMPILING)):
        return call(torch_backend, block)
    if (key := (variant, scores.dtype, scores.device, scores.stride(1) == 1)) not in _passed:
        if failure := _failure(_probe_rows(block), probe):
            if forced:
                raise RuntimeError(failure)
            failures.append(failure)
            warn(
                "triton",
                f"{failure} Using the slower torch back end; TORCHCAL_BACKEND=torch does so with no warning.",
            )
            return call(torch_backend, block)
        _passed.add(key)
    return call(launches, block)


def _failure(rows: Block, probe: Callable[[Any, Block], Tensor]) -> str | None:
    device, expected = rows.scores.device, probe(torch_backend, rows)
    try:
        agrees = torch.allclose(probe(launches, rows), expected, rtol=1e-3, atol=1e-2)
    except Exception as error:  # A missing compiler or driver can surface as any type.
        hint = "" if device.type == "cuda" else " Without a GPU it needs TRITON_INTERPRET=1."
        return f"Triton does not run on {device}: {error!r}.{hint}"
    return None if agrees else f"Triton's results on {device} disagree with torch's."


def _probe_rows(block: Block) -> Block:
    """A few rows of the block's form, with masks and weights. The last has a NaN."""
    steps = torch.arange(_PROBE_ROWS * block.width, device=block.scores.device).view(_PROBE_ROWS, -1)
    scores = (4 * steps.float().sin()).to(block.scores.dtype)
    scores[::3, -1].fill_(-math.inf)
    scores[-1, 0].fill_(math.nan)
    labels = torch.where(steps[:, 0] % 2 == 0, scores.argmax(1), 0)
    scores = scores if block.scores.stride(1) == 1 else scores.T.contiguous().T
    weights = ((steps[:, 0] // block.width + 1) % 3).double()
    rows = Block(scores, labels, weights, sigmoid=False, probs=False, masked=True, padded=True)
    if block.soft:
        return replace(rows, labels=rows.targets(), true_scores=true_scores_of(scores, rows.targets()))
    return rows
