"""Scorecards of rows that are not kept: exact at temperatures chosen in advance, interpolated between them."""

import bisect
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import added
from torchcal._data.source import Source, add_over_ranks
from torchcal._fitting.grid import SCALES
from torchcal._measures.binned import BinSums
from torchcal._measures.forecasts import Kind
from torchcal._measures.scorecard import Scorecard, scorecard_sums

BIN_SCALES = tuple(sorted({*SCALES, *(2 ** (power / 4) for power in range(-9, 5))}))
"""The nodes of the temperature grid, and more from T = 1/2 to 5: sums by bin are less smooth than the NLL."""

_STENCIL = 4


class StreamedScorecards:
    """Takes the blocks that a collector cannot keep. `scales` are values of 1/T."""

    def __init__(self, scales: Sequence[float], n_bins: int) -> None:
        self._scales, self._n_bins = scales, n_bins
        self._sums: Tensor | None = None

    def add(self, block: Block, kind: Kind) -> None:
        self._sums = added(self._sums, self._sums_of(block, kind))

    def totals(self, source: Source, kind: Kind) -> Tensor:
        """A row of `Scorecard` sums for each scale: of what was added, and what ranks with room still hold."""
        size = len(self._scales) * Scorecard.size(self._n_bins)
        held = source.total(lambda block: self._sums_of(block, kind), size)
        return (held + add_over_ranks(source.ranks, self._sums, size)).view(len(self._scales), -1)

    def _sums_of(self, block: Block, kind: Kind) -> Tensor:
        return torch.cat([scorecard_sums(block, kind, self._n_bins, scale) for scale in self._scales])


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
