"""Which back end serves a device."""

import functools
import math
import os

import torch
from torch import Tensor

from torchcal._core.block import Block, true_scores_of
from torchcal._core.errors import check_choice, warn
from torchcal._kernels.interface import Backend
from torchcal._kernels.torch_ops import backend as blocked


def backend_for(block: Block) -> Backend:
    """Triton on CUDA, once it has passed a check there, and torch elsewhere."""
    device = block.scores.device
    forced = os.environ.get("TORCHCAL_BACKEND") or None
    check_choice("TORCHCAL_BACKEND", forced, ("torch", "triton", None))
    if forced == "triton":
        return _checked_triton(device)
    if forced == "torch" or device.type != "cuda":
        return blocked
    return _triton_or_torch(device)


@functools.cache
def _triton_or_torch(device: torch.device) -> Backend:
    try:
        return _checked_triton(device)
    except RuntimeError as error:
        warn(f"{error} Using the slower torch back end; TORCHCAL_BACKEND=torch does so without this warning.")
        return blocked


@functools.cache
def _checked_triton(device: torch.device) -> Backend:
    try:
        from torchcal._kernels.triton import backend as triton_backend

        actual = _probe(triton_backend, device)
    except Exception as error:  # A missing compiler or driver can surface as any type.
        hint = "" if device.type == "cuda" else " Without a GPU it needs TRITON_INTERPRET=1."
        raise RuntimeError(f"Triton does not run on {device}: {error!r}.{hint}") from error
    if not torch.allclose(actual, _probe(blocked, device), rtol=1e-4, atol=1e-3):
        raise RuntimeError(f"Triton's results on {device} disagree with torch's.")
    return triton_backend


def _probe(backend: Backend, device: torch.device) -> Tensor:
    """Every kernel's results on a small input with a mask and weights."""
    steps = torch.arange(37 * 11, dtype=torch.float32, device=device)
    scores = 4 * steps.sin().view(37, 11)
    scores[::3, -1] = -math.inf
    labels = steps[:37].long() % 10
    block = Block(
        scores,
        labels,
        weights=(steps[:37] % 3).double(),
        independent=False,
        probs=False,
        masked=True,
        spread=8.0,
        true_scores=true_scores_of(scores, labels),
    )
    results = (
        backend.temperature_sums(block, [0.7], True),
        backend.vector_sums(block, 1 + steps[:11] / 20, steps[:11].cos(), True),
        *backend.row_scores(block, 0.7),
    )
    return torch.cat([result.double() for result in results])
