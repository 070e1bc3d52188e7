"""How weights and groups change the noise in each bin's gap, from sums over rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS, bin_indices, bin_terms, sum_by_bin
from torchcal._core.block import Block
from torchcal._core.design_effect import (
    FEW_GROUPS,
    centred,
    effective_count,
    few_groups_note,
    group_effect,
    shows_dependence,
    weight_effect,
)
from torchcal._core.errors import warn
from torchcal._core.precision import to_float64, upcast
from torchcal._data.evidence import Evidence, Weighting
from torchcal._data.label_counts import LabelCounts
from torchcal._data.layout import Layout
from torchcal._measures.binned import BinSums, warn_of_light_weights
from torchcal._measures.forecasts import Forecasts, Kind, forecasts


class Units(NamedTuple):
    """The independent units of some data."""

    number: float
    weighting: Weighting | None
    effective_groups: float | None = None
    """With groups: how many of equal weight they are worth."""

    @property
    def are_too_few(self) -> bool:
        return self.effective_groups is not None and round(self.effective_groups) < FEW_GROUPS

    def __str__(self) -> str:
        if self.effective_groups is not None:
            return "groups" + "; weights add no evidence within one" * (self.weighting is not None)
        if self.weighting == "frequency":
            return 'rows; weights read as repeats, so if they are not, pass weighting="sampling"'
        return "rows" if self.weighting is None else "rows of equal weight; weights read as sampling weights"


def units_of(counts: LabelCounts, layout: Layout, evidence: Evidence, bucket_weights: Tensor) -> Units:
    if not evidence.is_grouped or len(bucket_weights) == 0:
        count = counts.n_effective
        if layout.sigmoid:  # The labels of a row are one unit.
            count *= float(counts.by_class[:2].sum(0).max()) / counts.weight
        return Units(count, counts.weighting)
    each_has_a_bucket = evidence.n_groups <= len(bucket_weights)
    count = int(bucket_weights.count_nonzero()) if each_has_a_bucket else evidence.n_groups
    return Units(count, counts.weighting, effective_count(bucket_weights))


def warn_of_little_evidence(table: BinSums, units: Units) -> None:
    if units.are_too_few:
        warn(few_groups_note(units.effective_groups or 0))
    elif units.weighting == "frequency" and units.effective_groups is None:
        warn_of_light_weights(table)


class BinNoise(NamedTuple):
    """Each is (n_bins,), or (buckets, n_bins)."""

    effect: Tensor
    """The design effect in a calibrated model."""
    variance: Tensor
    """Of the summed gap, whether the model is calibrated or not."""
    totals: Tensor | None = None
    """The summed gaps of each bucket of groups, which show how bins move together."""
    centred_totals: Tensor | None = None
    n_groups: float = 0.0


def bin_noise(table: BinSums, squared: BinSums, buckets: Tensor, sampling: bool, is_grouped: bool) -> BinNoise:
    """`squared` is the table with squared weights, and `buckets` (2, buckets, n_bins) their weights and gaps."""
    count, stated, happened, stated_squared, _, seen = (part[0].cpu() for part in table)
    count_2, stated_2, happened_2, _, _, scatter = (part[0].cpu() for part in squared)
    gap, variance = happened - stated, (stated - stated_squared).clamp(min=0)
    mean_gap = (gap / count).nan_to_num()
    effect, observed = torch.ones_like(gap), seen - gap * mean_gap
    if sampling or is_grouped:
        typical = count_2.sum() / count.sum()
        yes = torch.where(happened.sum() > 0, happened_2.sum() / happened.sum(), typical)
        no = torch.where((count - happened).sum() > 0, (count_2 - happened_2).sum() / (count - happened).sum(), typical)
        effect = weight_effect(variance, seen, scatter, torch.where(gap < 0, yes, no))
        observed = scatter - 2 * mean_gap * (happened_2 - stated_2) + mean_gap.square() * count_2
    # A bin with no mistakes shows no variance, and a miscalibrated one hides some: take the larger.
    noise = BinNoise(effect, torch.maximum(variance * effect, observed))
    weights, totals = buckets.cpu()
    if len(totals) == 0:
        return noise
    n_groups, own = effective_count(weights.sum(1)), centred(totals, weights)
    largest = max(float(own.square().sum()), float(own.sum(1).square().sum())) / max(float(scatter.sum()), 1e-300)
    if not is_grouped and not shows_dependence(largest, n_groups):
        return noise
    # One more group, with outcomes as uneven as the model states, stands for a kind that was not seen.
    unseen = count * variance / n_groups**2
    between = (own.square().sum(0) + unseen) * (1 if is_grouped else (seen / scatter).nan_to_num(1) ** (not sampling))
    return BinNoise(effect * group_effect(totals, scatter), noise.variance.maximum(between), totals, own, n_groups)


def with_squared_weights(block: Block) -> Block:
    return block if block.weights is None else replace(block, weights=block.weights.square())


def scaled_forecasts(block: Block, kind: Kind, scale: float = 1.0) -> Iterator[tuple[Block, Forecasts]]:
    """Each tile with the forecasts of `scale` times its logits. `kind` is "top_label" or "positive"."""
    for tile in block.small_tiles():
        if scale != 1:
            tile = tile.as_logits()
            tile = replace(tile, scores=upcast(tile.scores).mul_(scale))
        yield tile, Forecasts(*(torch.cat(parts) for parts in zip(*forecasts(tile, kind), strict=True)))


def sums_by_cell(rows: Forecasts, cells: Tensor, n_cells: int, edges: Tensor, gaps_only: bool) -> Tensor:
    """(N_BIN_SUMS, cells, n_bins), or (2, cells, n_bins) weights and gaps. The forecasts of a row share its cell."""
    n_bins, weight = edges.shape[1] - 1, to_float64(rows.weight)
    cells = cells.to(rows.probability.device).repeat_interleave(len(weight) // len(cells))
    indices = bin_indices(rows.probability, edges) + n_bins * cells[:, None]
    if gaps_only:
        terms = torch.stack([weight, weight * (to_float64(rows.outcome) - to_float64(rows.probability))])
    else:
        terms = bin_terms(*rows)
    return sum_by_bin(indices, terms, n_cells * n_bins).view(2 if gaps_only else N_BIN_SUMS, n_cells, n_bins)
