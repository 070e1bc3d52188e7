"""Murphy's split of the Brier score, by bins or by isotonic regression (CORP)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.pickles import public
from torchcal._core.precision import HOST, Floats
from torchcal._core.sums import Sums, on_host, summed
from torchcal._kernels.backends import backend_for
from torchcal._measures.binned import BinSums
from torchcal._measures.forecasts import Forecasts

_GROUP_ELEMENTS = 2**20
_MANY_POSITIVES = 2**14


@public("torchcal.functional")
class BrierParts(NamedTuple):
    """Brier score = reliability - resolution + uncertainty + remainder."""

    reliability: Tensor
    """Lost to miscalibration; 0 is best."""
    resolution: Tensor
    """Gained by telling cases apart; more is better."""
    uncertainty: Tensor
    """The score of always stating the base rate."""
    remainder: Tensor
    """What varies within bins; 0 in the isotonic form."""


def binned_parts(table: BinSums, weight: Tensor) -> BrierParts:
    """Each part is summed over columns and divided by `weight`."""
    frequency = table.mean(table.outcome)
    column_weight = table.weight.sum(1, keepdim=True)
    base_rate = torch.where(column_weight > 0, table.outcome.sum(1, keepdim=True) / column_weight, 0)
    reliability = (table.weight * (table.mean(table.probability) - frequency).square()).sum()
    resolution = (table.weight * (frequency - base_rate).square()).sum()
    uncertainty = table.outcome_squared.sum() - (column_weight * base_rate.square()).sum()
    remainder = table.error_squared.sum() - (reliability - resolution + uncertainty)
    return BrierParts(*(part / weight for part in (reliability, resolution, uncertainty, remainder)))


def isotonic_parts(parts: Sequence[Forecasts], weight: Tensor) -> BrierParts:
    """Column by column: reliability is what isotonic recalibration would gain."""
    total = np.zeros(3)
    step = max(1, _GROUP_ELEMENTS // sum(len(part.weight) for part in parts))
    for first in range(0, parts[0].weight.shape[1], step):
        group = (_as_rows([part[:, first : first + step] for part in field]) for field in zip(*parts, strict=True))
        for column in zip(*group, strict=True):
            total += _isotonic_column(*column)
    reliability, resolution, uncertainty = torch.from_numpy(total).to(weight.device) / weight
    return BrierParts(reliability, resolution, uncertainty, torch.zeros_like(reliability))


def softmax_isotonic_parts(blocks: Sequence[Block], weight: float) -> BrierParts:
    """`isotonic_parts` of every class against the rest, with no probability kept. The labels are class indices."""
    from scipy.optimize import isotonic_regression

    def of_rows(block: Block) -> Sums:
        true, squares = backend_for(block).true_probabilities(block)
        return {"stated": [true], "labels": [block.labels], "weights": [block.all_weights()], "squares": squares}

    sums, width = on_host(summed(of_rows, blocks)), blocks[0].width
    stated, labels, weights = (torch.cat(sums[name]).numpy() for name in ("stated", "labels", "weights"))
    counted = weights > 0
    stated, labels, weights = stated[counted], labels[counted], weights[counted]
    # The bits of floats from 0 to 1 rise as they do, so one sort puts each class's knots in order.
    keys, places = np.unique(labels << 32 | stated.view(np.int32), return_inverse=True)
    classes, knots = keys >> 32, torch.from_numpy(keys.astype(np.int32).view(np.float32))
    starts = torch.from_numpy(np.searchsorted(classes, np.arange(width + 1)))
    masses = summed(lambda block: backend_for(block).knot_masses(block, starts, knots), blocks).cpu().numpy()
    # Each class is lifted above the one before, so that one regression never pools two.
    fitted = isotonic_regression(np.bincount(places, weights) / masses + classes, weights=masses).x - classes
    explained, constant = (masses * fitted**2).sum(), np.square(np.bincount(labels, weights)).sum() / weight
    parts = (
        float(sums["squares"]) - 2 * (weights * stated).sum() + explained,
        explained - constant,
        weight - constant,
        0,
    )
    return BrierParts(*torch.tensor(parts, dtype=torch.float64, device=HOST).clamp(min=0) / weight)


def _as_rows(pieces: list[Tensor]) -> Floats:
    """(C, n) on the host, from the pieces of (n, C) values. A column that all share is copied once."""
    shared = all(piece.stride(1) == 0 for piece in pieces)
    arrays = [(piece[:, :1] if shared else piece).cpu().numpy().T for piece in pieces]
    rows = np.empty((len(arrays[0]), sum(map(len, pieces))), np.result_type(*{array.dtype for array in arrays}))
    return np.broadcast_to(np.concatenate(arrays, 1, out=rows), (pieces[0].shape[1], rows.shape[1]))


def _isotonic_column(stated: Floats, outcome: Floats, weights: Floats) -> tuple[float, float, float]:
    """The summed reliability, resolution and uncertainty."""
    from scipy.optimize import isotonic_regression

    squares = float((weights * np.square(stated, dtype=np.float64)).sum())
    hits = np.flatnonzero(outcome > 0)
    if len(hits) > _MANY_POSITIVES:  # In order, the searches below stay in the cache.
        order = np.argsort(stated)
        stated, outcome, weights = stated[order], outcome[order], weights[order]
        hits = np.flatnonzero(outcome > 0)
    hits = hits[weights[hits] > 0]
    if len(hits) == 0:
        return squares, 0.0, 0.0
    happened = weights[hits] * outcome[hits].astype(np.float64)
    # Negatives always pool with the positive just below them, and those below all have a value of 0.
    # So only the positives, which among many classes are few, need sorting.
    knots, places = np.unique(stated[hits], return_inverse=True)
    rest = np.flatnonzero(stated >= knots[0])
    masses = np.bincount(np.searchsorted(knots, stated[rest], side="right"), weights[rest])[1:]
    fitted = isotonic_regression(np.bincount(places, happened) / masses, weights=masses).x
    explained, constant = (masses * fitted**2).sum(), happened.sum() ** 2 / weights.sum(dtype=np.float64)
    reliability = squares - 2 * (happened * stated[hits]).sum() + explained
    return max(reliability, 0.0), max(explained - constant, 0.0), max((happened * outcome[hits]).sum() - constant, 0.0)
