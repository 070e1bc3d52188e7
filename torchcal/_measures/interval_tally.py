"""What `calibration_interval` accumulates, in one read."""

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS, mass_edges, width_edges
from torchcal._core.block import Block
from torchcal._core.precision import to_float64
from torchcal._core.ranks import Ranks
from torchcal._data.evidence import Evidence, n_buckets_for
from torchcal._data.label_counts import LabelCounter
from torchcal._data.layout import Layout
from torchcal._measures.bin_noise import (
    BinNoise,
    Units,
    bin_noise,
    scaled_forecasts,
    sums_by_cell,
    units_of,
    with_squared_weights,
)
from torchcal._measures.binned import BinSums, bin_sums
from torchcal._measures.forecasts import Forecasts, Kind, kind_for
from torchcal._measures.tallies import ForecastTally, Tally


class IntervalTally(Tally):
    """The sums by bin, the same with squared weights, and each bucket's. With bins of equal mass, the rows."""

    def __init__(self, kind: Kind | None, n_bins: int, keeps_rows: bool, evidence: Evidence) -> None:
        self._sums, self._keeps_rows, self._evidence = ForecastTally(kind, n_bins), keeps_rows, evidence
        self._n_bins, self._counter = n_bins, LabelCounter()
        self._n_buckets: int | None = None

    @property
    def keeps_rows(self) -> bool:
        return self._keeps_rows

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        self._counter.add(block)
        if self._n_buckets is None:
            self._n_buckets = n_buckets_for(2 * self._n_bins) * self._evidence.needs_buckets(layout)
        parts = scaled_forecasts(block, kind_for(layout, self._sums.kind))
        if self.keeps_rows:
            return torch.cat([self._packed(tile, rows) for tile, rows in parts])
        table = self._sums(block, layout)
        squared = table if block.weights is None else self._sums(with_squared_weights(block), layout)
        buckets, edges = table.new_zeros(2, self._n_buckets, self._n_bins), width_edges(self._n_bins, table.device)
        for tile, rows in parts if self._n_buckets else ():
            buckets += sums_by_cell(rows, self._buckets_of(tile), self._n_buckets, edges, gaps_only=True)
        return torch.cat([table.flatten(), squared.flatten(), buckets.flatten()])

    def results(self, state: Tensor, layout: Layout) -> tuple[BinSums, BinNoise, Units]:
        n_buckets, size = self._n_buckets or 0, 2 * N_BIN_SUMS * self._n_bins
        if self.keeps_rows:
            rows = Forecasts.unpacked(state[..., :3])
            edges = mass_edges(rows.probability, rows.weight, self._n_bins)
            chunks = [Forecasts.unpacked(chunk[..., :3]) for chunk in state.split(2**20)]
            table = bin_sums(chunks, edges)
            squared = bin_sums((chunk._replace(weight=chunk.weight.square()) for chunk in chunks), edges)
            buckets = table.new_zeros(2, 0, self._n_bins)
            if n_buckets:
                buckets = sums_by_cell(rows, state[:, 0, 3].long(), n_buckets, edges, gaps_only=True)
        else:
            table, squared = state[:size].view(2, N_BIN_SUMS, 1, -1)
            buckets = state[size:].view(2, n_buckets, self._n_bins)
        counts = self._counter.finish(Ranks(), layout.n_classes, self._evidence.weighting)
        is_grouped = self._evidence.is_grouped and n_buckets > 0
        noise = bin_noise(BinSums(*table), BinSums(*squared), buckets, counts.weighting == "sampling", is_grouped)
        return BinSums(*table), noise, units_of(counts, layout, self._evidence, buckets[0].sum(1))

    def _buckets_of(self, tile: Block) -> Tensor:
        return self._evidence.groups_of(tile) % (self._n_buckets or 1)

    def _packed(self, tile: Block, rows: Forecasts) -> Tensor:
        parts = [to_float64(part) for part in rows]
        if self._n_buckets:
            parts.append(self._buckets_of(tile).repeat_interleave(len(parts[0]) // len(tile))[:, None].to(parts[0]))
        packed = torch.stack(parts, -1)
        return packed[packed[:, 0, 2] > 0]
