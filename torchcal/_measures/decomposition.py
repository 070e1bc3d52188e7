"""Murphy's split of the Brier score, by bins or by isotonic regression (CORP)."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.isotonic import pool_adjacent_violators
from torchcal._measures.binned import BinSums
from torchcal._measures.forecasts import Forecasts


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


def isotonic_parts(rows: Tensor, weight: Tensor) -> BrierParts:
    """From packed forecasts, column by column: reliability is what isotonic recalibration would gain."""
    total = rows.new_zeros(3, device="cpu")
    for column in rows.cpu().unbind(1):
        stated, outcome, weights = Forecasts.unpacked(column.contiguous())
        if weights.any():
            pools = pool_adjacent_violators(stated, outcome, weights)
            base_rate = (weights @ outcome) / weights.sum()
            uncertainty = weights @ (outcome - base_rate).square()
            resolution = pools.weight @ (pools.value - base_rate).square()
            reliability = weights @ (stated - outcome).square() - (uncertainty - resolution)
            total += torch.stack([reliability.clamp(min=0), resolution, uncertainty])
    parts = total.to(weight.device) / weight
    return BrierParts(parts[0], parts[1], parts[2], torch.zeros_like(parts[0]))
