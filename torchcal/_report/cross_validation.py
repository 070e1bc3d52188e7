"""Deals rows into folds, and scores a calibrator on the rows that were held out of its fits, a fold at a time."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._core.bins import width_edges
from torchcal._core.block import Block, join
from torchcal._core.design_effect import effective_count
from torchcal._core.errors import RefusalError
from torchcal._core.issues import argument, quietly
from torchcal._core.precision import HOST, moved, to_float64
from torchcal._core.sums import Sums, added
from torchcal._data.label_counts import Weighting
from torchcal._data.rows import Rows
from torchcal._data.spec import Layout
from torchcal._fitting.fit_statistics import score_rows
from torchcal._fitting.folds import assign_folds, mean_and_error, split_repeats
from torchcal._measures.bin_noise import Units, units_of
from torchcal._measures.binned import BinSums, bin_sums, error_of
from torchcal._measures.forecasts import forecasts, kind_for
from torchcal._measures.scores import brier_sum


class Part(NamedTuple):
    """Some rows, with what a fit and a standard error need of them."""

    block: Block
    groups: Tensor | None
    """(n,) codes from 0, on the host."""

    def at(self, rows: Tensor) -> "Part":
        block = self.block[moved(rows, self.block.scores.device)]
        return Part(block, None if self.groups is None else self.groups[rows])


class FoldedRows(NamedTuple):
    """All rows, dealt into folds."""

    whole: Part
    """In the order in which they came."""
    folds: list[Part]
    """Fewer than were asked for, if there are fewer groups."""
    layout: Layout
    weighting: Weighting | None
    units: Units
    weights: Tensor
    """(n,) of each row, on the host. These three are in the order of the folds."""
    groups: Tensor | None
    repeats: Tensor | None
    """If a row of weight w is w independent rows, which may lie in several folds."""

    def fit(self, calibrator: Calibrator, part: Part, progress: bool | None = False) -> Calibrator:
        block = part.block
        return calibrator.fit(
            block.scores,
            block.labels,
            weights=block.weights,
            weighting=self.weighting,
            groups=part.groups,
            progress=progress,
        )

    def all_but(self, fold: int) -> Part:
        others = self.folds[:fold] + self.folds[fold + 1 :]
        groups = [part.groups for part in others if part.groups is not None]
        return Part(join([part.block for part in others]), torch.cat(groups) if groups else None)

    def mean_and_error(self, totals: Tensor) -> tuple[float, float]:
        """The mean of a score and its standard error, from the weighted total of each row of the first folds."""
        weights = self.weights[: len(totals)]
        if self.groups is not None:
            groups = self.groups[: len(totals)]
            return mean_and_error(groups.bincount(totals), groups.bincount(weights))
        return mean_and_error(totals, weights, None if self.repeats is None else self.repeats[: len(totals)])

    def uncalibrated_accuracy(self) -> float:
        block = self.whole.block
        return float(_row_totals(block, score_rows(block, block.as_logits().scores).correct).sum() / self.weights.sum())


class Trial:
    """How one method did on held-out rows. `build` makes a fresh calibrator; one that has its values is not fitted."""

    def __init__(self, build: Callable[[], Calibrator], data: FoldedRows, n_bins: int) -> None:
        self._build = build
        self._data = data
        self._n_bins = n_bins
        self._sums: Sums = {}
        self.losses = torch.empty(0, dtype=torch.float64, device=HOST)
        """Each row's weighted NLL, in the folds so far."""
        self.fit_seconds: list[float] = []
        self.converged = True

    def add_fold(self, seen: Part, held_out: Block) -> None:
        calibrator = self._build()
        start = time.perf_counter()
        if not calibrator.is_fitted:
            with quietly():  # This fit is thrown away. What matters is warned of by the fit on all rows.
                self.converged &= self._data.fit(calibrator, seen).result.converged
        self.fit_seconds.append(time.perf_counter() - start)

        block = replace(held_out.with_logits(calibrator.calibrate(held_out.scores)), masked=True)
        scored = score_rows(block, block.scores)
        self.losses = torch.cat([self.losses, _row_totals(block, scored.nll)])
        parts = forecasts(block, kind_for(self._data.layout, None))
        sums = {
            "correct": _row_totals(block, scored.correct).sum(),
            "brier": brier_sum(block, self._data.layout),
            "bins": bin_sums(parts, width_edges(self._n_bins, block.scores.device)),
        }
        self._sums = added(self._sums, sums)

    def accuracy(self) -> float:
        return float(self._sums["correct"] / self._data.weights.sum())

    def brier(self) -> float:
        return float(self._sums["brier"].cpu() / self._data.weights.sum())

    def ece(self) -> float:
        return float(error_of(BinSums(*self._sums["bins"])))


def deal_into_folds(rows: Rows, declared: Weighting | None, n_folds: int, seed: int) -> FoldedRows:
    """`declared` is the user's `weighting`. This may change how `rows.counts` reads undeclared weights."""
    block = rows.as_block()
    weighting = rows.counts.weighting
    weights = _row_weights(block)
    if rows.grouping.is_grouped:
        groups = block.column("group").unique(return_inverse=True)[1]
        weights_are_repeats = False
        units = _units_of_groups(groups, weights, weighting)
    else:
        groups = None
        # Whole weights that were not declared may be sampling weights, whose copies must not meet across folds.
        weights_are_repeats = declared == weighting == "frequency"
        if weighting is not None and not weights_are_repeats:
            rows.counts = replace(rows.counts, weighting="sampling")
        no_group_weights = weights[:0]
        units = units_of(rows, no_group_weights)._replace(weighting=weighting)

    has_enough_rows = len(block) >= n_folds or (weights_are_repeats and units.number >= n_folds)
    if not has_enough_rows:
        raise ValueError(f"n_folds must be at most the {len(block)} rows that count, but is {n_folds}. Use more data.")
    folds = assign_folds(block, n_folds, seed, groups)
    if weights_are_repeats:
        block, folds = split_repeats(block, folds, n_folds)

    whole = Part(replace(block, columns={}), groups)
    parts = [whole.at((folds == fold).nonzero()[:, 0]) for fold in folds.bincount().nonzero()[:, 0].tolist()]
    weights = torch.cat([_row_weights(part.block) for part in parts])
    repeats = None
    if weights_are_repeats:
        repeats = torch.cat([_each_row(part.block, part.block.all_weights()).amax(1).cpu() for part in parts])
    if groups is not None:
        groups = torch.cat([part.groups for part in parts if part.groups is not None])
    return FoldedRows(whole, parts, rows.layout, weighting, units, weights, groups, repeats)


def _units_of_groups(groups: Tensor, weights: Tensor, weighting: Weighting | None) -> Units:
    units = Units(int(groups.max()) + 1, weighting, effective_count(groups.bincount(weights)))
    if units.number == 1:
        raise RefusalError(
            "one_group",
            "All rows come from one image, text or group, so none can be held out to show what a method does on "
            f"another. Use more of them; if the rows are independent, pass {argument('groups', False)}.",
        )
    return units


def _row_totals(block: Block, values: Tensor) -> Tensor:
    """(n,) the weighted sum of each row's values, of which a multilabel row has several."""
    if block.weights is not None:
        values = to_float64(values) * to_float64(block.weights)
    return _each_row(block, values).sum(1).cpu()


def _row_weights(block: Block) -> Tensor:
    return _each_row(block, block.all_weights()).sum(1).cpu()


def _each_row(block: Block, values: Tensor) -> Tensor:
    return to_float64(values).reshape(len(block), -1)
