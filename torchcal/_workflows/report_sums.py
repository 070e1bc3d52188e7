"""All that a report adds up over rows: for the model as it is, and at a temperature."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchcal._calibrators.base import Calibrator
from torchcal._core.bins import width_edges
from torchcal._core.block import Block, join
from torchcal._core.errors import NLLOverflowError
from torchcal._core.sums import Sums, added, on_host, summed
from torchcal._data.reader import Reader
from torchcal._data.rows import Rows
from torchcal._fitting.score_tests import Residuals, residual_sums
from torchcal._fitting.temperature import TemperatureFit, fit_summary
from torchcal._measures.bin_noise import BinNoise, bin_noise, cell_sums, with_squared_weights
from torchcal._measures.binned import BinSums, bin_sums
from torchcal._measures.forecasts import forecasts, kind_for
from torchcal._measures.scorecard import Scorecard, interpolated_scorecard, scorecard_summary, scorecard_sums
from torchcal._measures.tallies import DecompositionTally

_MOST_CELLS = 2**22
_PILOT_ROWS, _PILOT_SCORES = 2**12, 2**22
"""So many rows put T within a few percent, from where the score tests can step to the final one."""


class AtScale(NamedTuple):
    scale: float
    card: Scorecard
    noise: BinNoise
    residuals: Residuals


@dataclass
class ReportKernel:
    """Gives a block's sums at the scales 1 and `scale`, under keys such as ("card", 0) and ("card", 1)."""

    reader: Reader
    n_bins: int
    scale: float
    binned_brier: bool

    def __post_init__(self) -> None:
        layout, grouping = self.reader.layout, self.reader.grouping
        self._n_segments = grouping.n_segments
        if self._n_segments * max(layout.n_classes, self.n_bins) > _MOST_CELLS:
            raise ValueError(
                f"by has {self._n_segments:,} different values, too many for a table of {layout.n_classes:,} classes "
                f"and {self.n_bins:,} bins each. Merge or bin them. For ids of dependent rows, use groups."
            )
        n_columns = layout.n_classes + (layout.n_classes if layout.sigmoid else 1)
        self._n_residual_buckets = grouping.n_buckets(layout, n_columns * max(self._n_segments, 1))
        self._n_bin_buckets = grouping.n_buckets(layout, 2 * self.n_bins)

    def __call__(self, block: Block) -> Sums:
        layout, scales, n_bins = self.reader.layout, (1.0, self.scale), self.n_bins
        kind = kind_for(layout, None)
        cards = squared = scorecard_sums(block, kind, n_bins, scales)
        if block.weights is not None:
            squared = scorecard_sums(with_squared_weights(block), kind, n_bins, scales)
        sums: Sums = {}
        for stage, scale in enumerate(scales):
            own = residual_sums(block, scale, self._n_residual_buckets, max(self._n_segments, 1))
            own |= {"card": cards[stage], "squared": squared[stage]}
            if self._n_bin_buckets:
                own["buckets"] = cell_sums(block, kind, "group", self._n_bin_buckets, n_bins, scale)
            sums |= {(name, stage): part for name, part in own.items()}
        if kind != "top_label":
            sums["top"] = bin_sums(forecasts(block, "top_label"), width_edges(1, block.scores.device))
        elif layout.n_classes == 2:
            sums["positive"] = bin_sums(forecasts(block, "positive"), width_edges(n_bins, block.scores.device))
        if self._n_segments:
            sums["segments"] = cell_sums(block, kind, "segment", self._n_segments, n_bins)
        if self.binned_brier:
            sums["brier"] = DecompositionTally(None, n_bins)(block, layout)
        return sums


def segments_after(calibrator: Calibrator, rows: Rows, n_bins: int, n_buckets: int) -> tuple[Residuals, BinSums]:
    """Each segment's residuals and bins, after a calibrator of logits. Of rows that came once, their sample's."""
    kind, n_segments = kind_for(rows.layout, None), rows.reader.grouping.n_segments

    def tile_sums(tile: Block) -> Sums:
        bins = cell_sums(tile, kind, "segment", n_segments, n_bins)
        return residual_sums(tile, 1.0, n_buckets, n_segments) | {"bins": bins}

    sums = rows.sum(lambda block: summed(tile_sums, calibrator._calibrated(block.as_logits())))
    return Residuals.of(sums), BinSums(*sums["bins"])


class OnePassSummary:
    """For rows that come once and cannot be kept. T comes from the grid, and the first rows say where to measure."""

    def __init__(self, n_bins: int, has_pilot: bool) -> None:
        """Ranks can have no pilot, since all must measure at one scale and cannot talk while they read."""
        self._has_pilot = has_pilot
        self.kernel: ReportKernel | None = None
        self._n_bins = n_bins
        self._first: list[Block] = []
        self._grid: Sums = {}

    def __call__(self, block: Block, reader: Reader) -> Sums:
        sums = scorecard_summary(block, reader, self._n_bins)
        if not self._has_pilot:
            self.start(reader)
        if self.kernel is not None:
            return sums | self.kernel(block)
        self._first.append(join([block]))
        self._grid = added(self._grid, {"grid": sums["grid"], "weight": block.total_weight()})
        n_rows = sum(map(len, self._first))
        if (n_rows >= _PILOT_ROWS or n_rows * block.width >= _PILOT_SCORES) and self._grid["weight"] > 0:
            return sums | self.start(reader)
        return sums

    def start(self, reader: Reader) -> Sums:
        """Settle where to measure, and give the sums of the rows that waited for that."""
        if self.kernel is None:
            scale = 1.0
            if self._has_pilot:
                weight = float(self._grid["weight"])
                with contextlib.suppress(NLLOverflowError):  # A GPU's checks are read late, and will say why.
                    scale = fit_summary(on_host(self._grid), weight, weight, reader.spec.floor).scale
            self.kernel = ReportKernel(reader, self._n_bins, scale, binned_brier=True)
        total: Sums = {}
        while self._first:
            total = added(total, self.kernel(self._first.pop(0)))
        return total


def stages_of(sums: Sums, rows: Rows, fit: TemperatureFit, scale: float) -> tuple[AtScale, AtScale]:
    """The model as it is and at the temperature, from the total of a `ReportKernel` at `scale`."""
    stages = []
    for stage, measured_at in enumerate((1.0, scale)):
        own = {key[0]: part for key, part in sums.items() if key[1:] == (stage,)}
        card, squared = Scorecard.from_sums(own["card"]), Scorecard.from_sums(own["squared"])
        noise = bin_noise(card.table, squared.table, own.get("buckets", torch.empty(2, 0)), rows)
        if stage == 1 and rows.mode == "one_pass":
            card = interpolated_scorecard(sums["cards"], fit.scale)._replace(nll=fit.nll_after)
        stages.append(AtScale(measured_at, card, noise, Residuals.of(own)))
    return stages[0], stages[1]
