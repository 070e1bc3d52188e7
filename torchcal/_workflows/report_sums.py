"""All that a report adds up over rows: for the model as it is, and at a temperature."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.bins import width_edges
from torchcal._core.block import Block, join
from torchcal._data.accumulator import Accumulator, Kernel
from torchcal._data.evidence import Evidence, n_buckets_for
from torchcal._data.label_counts import LabelCounts
from torchcal._data.layout import Layout
from torchcal._data.reader import Reader
from torchcal._fitting.grid import fit_on_grid
from torchcal._fitting.residuals import ResidualKernel, Residuals
from torchcal._fitting.temperature import TemperatureFit
from torchcal._measures.bin_noise import BinNoise, bin_noise, scaled_forecasts, sums_by_cell, with_squared_weights
from torchcal._measures.binned import BinSums, bin_sums
from torchcal._measures.forecasts import forecasts, kind_for
from torchcal._measures.scorecard import BIN_SCALES, Scorecard, grid_of, scorecard_sums
from torchcal._measures.scores import weight_sum
from torchcal._measures.tallies import DecompositionTally

_MOST_CELLS = 2**22
_PILOT_ROWS, _PILOT_SCORES = 2**12, 2**22


class AtScale(NamedTuple):
    scale: float
    card: Scorecard
    noise: BinNoise
    residuals: Residuals


class ReportSums:
    """Takes each block once."""

    def __init__(self, layout: Layout, evidence: Evidence, n_bins: int, scale: float, binned_brier: bool) -> None:
        self._layout, self._evidence, self._n_bins = layout, evidence, n_bins
        self._kind, self._scales = kind_for(layout, None), (1.0, scale)
        self._n_segments = 0 if evidence.segments is None else len(evidence.segments.names)
        if self._n_segments * max(layout.n_classes, n_bins) > _MOST_CELLS:
            raise ValueError(
                f"by has {self._n_segments:,} different values, too many for a table of {layout.n_classes:,} classes "
                f"and {n_bins:,} bins each. Merge or bin them. For ids of dependent rows, use groups."
            )
        buckets = evidence.needs_buckets(layout)
        self._is_grouped, self._n_buckets = evidence.is_grouped, n_buckets_for(2 * n_bins) * buckets
        self._residuals = [ResidualKernel(layout, at, evidence, buckets, by_segment=True) for at in self._scales]
        kernels: dict[str, Kernel] = {"cards": self._cards, "stated": self._residuals[0], "scaled": self._residuals[1]}
        if self._kind != "top_label":
            kernels["top"] = lambda block: bin_sums(forecasts(block, "top_label"), width_edges(1, block.scores.device))
        if buckets:
            kernels["buckets"] = lambda block: torch.stack([self._by_cell(block, at, True) for at in self._scales])
        if self._n_segments:
            kernels["segments"] = lambda block: self._by_cell(block, 1.0, False)
        if binned_brier:
            kernels["brier"] = lambda block: DecompositionTally(None, n_bins)(block, layout)
        self._sums = {name: Accumulator(kernel) for name, kernel in kernels.items()}

    def add(self, block: Block) -> None:
        for sums in self._sums.values():
            sums.add(block)

    def total(self, name: str) -> Tensor:
        found = self._sums[name].result()
        assert found is not None
        return found.cpu()

    def at_scales(self, counts: LabelCounts) -> tuple[AtScale, AtScale]:
        """The model as it is, and at the temperature."""
        cards, found = self.total("cards"), []
        buckets = self.total("buckets") if self._n_buckets else cards.new_zeros(2, 2, 0, self._n_bins)
        for index, name in enumerate(("stated", "scaled")):
            card, squared = map(Scorecard.from_sums, cards[:, index])
            noise = bin_noise(
                card.table, squared.table, buckets[index], counts.weighting == "sampling", self._is_grouped
            )
            found.append(AtScale(self._scales[index], card, noise, self._residuals[index].unpack(self.total(name))))
        return found[0], found[1]

    def top_label_table(self) -> BinSums:
        if "top" in self._sums:
            return BinSums(*self.total("top"))
        return Scorecard.from_sums(self.total("cards")[0, 0]).table

    def segment_table(self) -> BinSums | None:
        """With a column for each segment."""
        return BinSums(*self.total("segments")) if self._n_segments else None

    def _cards(self, block: Block) -> Tensor:
        sums = squared = scorecard_sums(block, self._kind, self._n_bins, self._scales)
        if block.weights is not None:
            squared = scorecard_sums(with_squared_weights(block), self._kind, self._n_bins, self._scales)
        return torch.stack([sums, squared])

    def _by_cell(self, block: Block, scale: float, buckets: bool) -> Tensor:
        count, edges = self._n_buckets if buckets else self._n_segments, width_edges(self._n_bins, block.scores.device)
        sums = Accumulator(weight_sum)
        for tile, rows in scaled_forecasts(block, self._kind, scale):
            cells = self._evidence.groups_of(tile) % count if buckets else self._evidence.segments_of(tile)
            assert cells is not None
            sums.merge(sums_by_cell(rows, cells, count, edges, gaps_only=buckets))
        found = sums.result()
        assert found is not None
        return found


class OnePassSums(Accumulator):
    """For rows that come once and cannot be kept. T comes from the grid, and the first rows say where to measure."""

    def __init__(self, reader: Reader, evidence: Evidence, n_bins: int) -> None:
        super().__init__(self._grid_sums)
        self._reader, self._evidence, self._n_bins = reader, evidence, n_bins
        self._first: list[Block] = []
        self._sums: ReportSums | None = None

    def add(self, block: Block) -> None:
        super().add(block)
        if self._sums is not None:
            self._sums.add(block)
            return
        self._first.append(join([block]))
        n_rows = sum(map(len, self._first))
        if (n_rows >= _PILOT_ROWS or n_rows * block.width >= _PILOT_SCORES) and self._weight() > 0:
            self._start()

    def finish(self, counts: LabelCounts) -> tuple[TemperatureFit, Tensor, ReportSums]:
        """The fit, the totals at `BIN_SCALES`, and the other sums."""
        sums, totals = self._sums or self._start(), self._totals()
        return fit_on_grid(grid_of(totals), counts.weight, counts.n_effective), totals, sums

    def _start(self) -> ReportSums:
        assert self._reader.layout is not None
        scale = fit_on_grid(grid_of(self._totals()), self._weight()).scale
        self._sums = ReportSums(self._reader.layout, self._evidence, self._n_bins, scale, binned_brier=True)
        while self._first:
            self._sums.add(self._first.pop(0))
        return self._sums

    def _weight(self) -> float:
        return float(Scorecard.from_sums(self._totals()[0]).table.weight.sum())

    def _totals(self) -> Tensor:
        found = self.result()
        assert found is not None
        if not found.isfinite().all():  # A GPU's checks are read late.
            self._reader.wait()
            if self._reader.fault is not None:
                raise self._reader.fault
        return found.cpu()

    def _grid_sums(self, block: Block) -> Tensor:
        assert self._reader.layout is not None
        return scorecard_sums(block, kind_for(self._reader.layout, None), self._n_bins, BIN_SCALES, derived=True)
