"""The NLL and the sums by bin at any temperatures, from one read of the logits.

Rows that are not kept are scored at `BIN_SCALES`, and the scorecard of a T between those is interpolated.
"""

import bisect
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS, width_edges
from torchcal._core.block import Block
from torchcal._core.precision import constant, upcast, work_dtype
from torchcal._core.sums import Sums
from torchcal._core.unstated import Unstated
from torchcal._core.zero_floor import Floor
from torchcal._data.rows import Known, Rows
from torchcal._fitting.grid import BIN_SCALES, SCALES
from torchcal._fitting.standard_error import sums_with_slopes
from torchcal._fitting.stated import stated_in_one_pass
from torchcal._fitting.unstated import filled
from torchcal._kernels.backends import N_TEMPERATURE_SUMS, backend_for
from torchcal._measures.binned import BinSums, bin_sums, error_of
from torchcal._measures.forecasts import Forecasts, Kind, forecasts, kind_for
from torchcal._measures.scores import nll_sum

_STENCIL = 4


class Scorecard(NamedTuple):
    nll: float
    table: BinSums

    @property
    def ece(self) -> float:
        return float(error_of(self.table))

    @staticmethod
    def from_sums(sums: Tensor) -> "Scorecard":
        """From one row of `scorecard_sums`."""
        table = BinSums(*sums[N_TEMPERATURE_SUMS:].view(N_BIN_SUMS, 1, -1))
        return Scorecard(float(sums[0] / table.weight.sum()), table)


def scorecard_sums(
    block: Block,
    kind: Kind,
    n_bins: int,
    scales: tuple[float, ...],
    derived: bool = False,
    slopes: Tensor | None = None,
) -> Tensor:
    """A row for each scale 1/T, as in `Backend.softmax_sums`. `kind` is "top_label" or "positive"."""
    rows, edges = block.as_softmax(), width_edges(n_bins, block.scores.device)
    sums = backend_for(rows).softmax_sums(rows, scales, len(scales) * derived, n_bins * (kind == "top_label"), slopes)
    if kind == "positive":
        factors = constant(scales, work_dtype(rows.scores.dtype), rows.scores.device)
        parts = (
            Forecasts(
                (upcast(tile.scores).diff() * factors).sigmoid_(), tile.targets()[:, 1:], tile.all_weights()[:, None]
            )
            for tile in rows.tiles(len(scales))
        )
        sums = torch.cat([sums, bin_sums(parts, edges).transpose(0, 1).flatten(1)], 1)
    for row, scale in zip(sums, scales, strict=True) if block.probs else ():
        if scale == 1:  # Stated probabilities are scored as they are: a logarithm could move them over an edge.
            row[N_TEMPERATURE_SUMS:] = bin_sums(forecasts(block, kind), block.edges(n_bins)).flatten()
            row[0] = nll_sum(block)
    return sums


def scorecard_summary(block: Block, known: Known, n_bins: int) -> Sums:
    """For rows that are seen once: the "cards" and slopes at `BIN_SCALES` of what they state, and its `grid_sums`.

    "as_given" is what the card of the outputs as they came has beyond that, if anything.
    """
    kind, own = kind_for(known.layout, None), stated_in_one_pass(block)

    def cards_of(tile: Block, slopes: Tensor | None) -> Tensor:
        return scorecard_sums(tile, kind, n_bins, BIN_SCALES, derived=True, slopes=slopes)

    sums = sums_with_slopes(own, cards_of, len(BIN_SCALES), known.grouping)
    sums["grid"] = torch.cat([sums["cards"][BIN_SCALES.index(scale), :N_TEMPERATURE_SUMS] for scale in SCALES])
    if own is not block:
        sums["as_given"] = scorecard_sums(block, kind, n_bins, (1.0,))[0] - sums["cards"][BIN_SCALES.index(1.0)]
    return sums


def scorecards_of(rows: Rows, n_bins: int, scale: float, unstated: Unstated | None = None) -> list[Scorecard]:
    """Before and after scaling: from a pass, or else from the `scorecard_summary`."""
    if rows.mode == "one_pass":
        as_given = rows.summary["cards"][BIN_SCALES.index(1.0)] + rows.summary.get("as_given", 0)
        return [Scorecard.from_sums(as_given), interpolated_scorecard(rows.summary["cards"], scale)]
    kernel = partial(before_and_after, kind=kind_for(rows.layout, None), n_bins=n_bins, scale=scale, unstated=unstated)
    return [Scorecard.from_sums(row) for row in rows.sum(kernel, is_pass=False)]


def before_and_after(block: Block, kind: Kind, n_bins: int, scale: float, unstated: Unstated | Floor | None) -> Tensor:
    """The `scorecard_sums` of the outputs as they came, and of what a temperature's fit makes of them."""
    if isinstance(unstated, Unstated):
        read = filled(block, unstated)
    elif unstated is not None and block.probs:
        read = block.with_logits(unstated.logits(block.scores, block.sigmoid))
    elif block.probs and scale == 1:  # Even a T of 1 makes rounded rows sum to 1.
        read = block.as_logits()
    else:
        return scorecard_sums(block, kind, n_bins, (1.0, scale))
    return torch.cat([scorecard_sums(block, kind, n_bins, (1.0,)), scorecard_sums(read, kind, n_bins, (scale,))])


def interpolated_scorecard(totals: Tensor, scale: float) -> Scorecard:
    """From totals at `BIN_SCALES`, the scorecard between them: a cubic in log(1/T) through the four nearest.

    The sums are interpolated, and not the ECE, which has a sharp minimum near the fitted T.
    """
    first = min(max(bisect.bisect(BIN_SCALES, scale) - _STENCIL // 2, 0), len(BIN_SCALES) - _STENCIL)
    nodes = [math.log(node / scale) for node in BIN_SCALES[first : first + _STENCIL]]
    lagrange = [math.prod(other / (other - node) for other in nodes if other != node) for node in nodes]
    card = Scorecard.from_sums(totals.new_tensor(lagrange) @ totals[first : first + _STENCIL])
    # A cubic can undershoot in a bin that is nearly empty.
    occupied = card.table.weight > 0
    return Scorecard(card.nll, BinSums(*(sums * occupied for sums in card.table)))
