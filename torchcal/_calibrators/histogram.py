"""Histogram binning."""

import numpy as np
import torch
from torch import Tensor, nn

from torchcal._calibrators.layer import Parameters
from torchcal._calibrators.one_against_rest import ColumnFit
from torchcal._calibrators.tabulated import CERTAIN, Tabulated, pick
from torchcal._core.bins import Binning, bin_indices, check_bins, check_cells, mass_edges, width_edges
from torchcal._core.block import Block
from torchcal._core.log_odds import FARTHEST
from torchcal._core.pickles import public
from torchcal._core.precision import work_dtype
from torchcal._data.outputs import Output
from torchcal._data.rows import Rows
from torchcal._data.spec import Inputs, Task
from torchcal._fitting.columns import as_questions, each_column, learnt_columns, n_columns
from torchcal._kernels.bins import binned_sums


@public("torchcal")
class HistogramCalibrator(Tabulated):
    """The observed frequency of the score's bin. A bin is (lo, hi], and an empty one answers with its centre.

    Args:
        n_bins: How many bins each class or label gets.
        binning: "width" splits the probabilities from 0 to 1 evenly. "mass" gives each bin the same weight,
            which suits margins and rare positives; it sorts the scores, so it cannot stream or use ranks.
        smooth: Add to each bin one row whose outcome is the bin's centre, which keeps the outputs off 0 and 1; and
            with under 400 mistakes, fall back towards a temperature. False is the textbook fit, whose 0 and 1 come out
            as logits of -750 and 750.

    The other arguments are `Calibrator`'s.

    It is the method of Zadrozny and Elkan (2001). An edge of equal mass lies midway between two scores.

    Examples:
        >>> probs, labels = torch.tensor([0.1, 0.3, 0.6, 0.9] * 100), torch.tensor([0, 1, 1, 1] * 100)
        >>> HistogramCalibrator(n_bins=2, smooth=False, inputs="probs").fit(probs, labels).predict_proba(probs[:4])
        tensor([0.5000, 0.5000, 1.0000, 1.0000])
    """

    _kind = "histogram"
    _parameter_names = ("_edges", "_odds", "_learnt", "_scale")
    _setting_names = ("n_bins", "binning", "smooth")
    _odds: Tensor

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        n_bins: int = 15,
        binning: Binning = "width",
        smooth: bool = True,
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(
            model,
            smooth=smooth,
            task=task,
            inputs=inputs,
            class_dim=class_dim,
            ignore_index=ignore_index,
            output=output,
        )
        self.n_bins = check_bins(n_bins, binning)
        self.binning = binning

    def _sorting_name(self) -> str | None:
        return 'HistogramCalibrator(binning="mass")' if self.binning == "mass" else None

    def _binned_values(self, scores: Tensor) -> Tensor:
        # Equal masses need only the order, which a sigmoid would lose among large log-odds.
        return scores.sigmoid() if self.binning == "width" and not self._takes_probabilities else scores

    def _fit_columns(self, rows: Rows) -> ColumnFit:
        check_cells(self.n_bins, n_columns(rows.layout))
        edges = width_edges(self.n_bins) if self.binning == "width" else self._mass_edges(rows)

        def tile_sums(tile: Block) -> Tensor:
            tile = as_questions(tile)
            scores = self._binned_values(tile.scores.to(work_dtype(tile.scores.dtype)))
            return binned_sums(scores, tile.labels, tile.all_weights(), edges)

        weights, _, positives, *_ = rows.sum(tile_sums, tiled=True)
        negatives = (weights - positives).clamp(min=0)
        learnt = learnt_columns(rows.layout, positives.sum(1).numpy(), negatives.sum(1).numpy())
        made_up, centres = (positives + negatives == 0) | self.smooth, self._centres(edges)
        made_up = made_up.double() * rows.counts.row_weight
        odds = (positives + made_up * centres).log() - (negatives + made_up * (1 - centres)).log()
        parameters = {
            "_edges": edges,
            "_odds": odds.clamp(-CERTAIN, CERTAIN),
            "_learnt": torch.from_numpy(learnt).double(),
            "_scale": odds.new_ones(()),
        }
        return ColumnFit(parameters, freedom=(positives + negatives > 0).double().sum(1).numpy())

    def _mass_edges(self, rows: Rows) -> Tensor:
        edges = []
        for scores, _, weights in each_column(rows):
            weights = np.ones(len(scores)) if weights is None else weights
            edges.append(self._column_edges(torch.from_numpy(scores), torch.from_numpy(weights).double()))
        return torch.cat(edges)

    def _column_edges(self, scores: Tensor, weights: Tensor) -> Tensor:
        """Each edge lies midway to the next score. On a score, rounding would move all its ties to another bin."""
        if len(scores) == 0:
            return width_edges(self.n_bins)
        distinct = scores.unique()
        edges = mass_edges(scores[:, None], weights[:, None], self.n_bins)
        cuts = edges[0, 1:-1].to(distinct.dtype)
        following = torch.searchsorted(distinct, cuts, right=True)
        above = distinct[following.clamp(max=len(distinct) - 1)]
        middle = cuts / 2 + above / 2
        top = 1.0 if self._takes_probabilities else FARTHEST
        edges[0, 1:-1] = torch.where(middle < above, middle, cuts).masked_fill(following == len(distinct), top)
        return edges

    def _centres(self, edges: Tensor) -> Tensor:
        if self.binning == "mass" and not self._takes_probabilities:
            edges = torch.cat([edges[:, :1], edges[:, 1:-1].sigmoid(), edges[:, -1:]], 1)
        # A bin of equal mass can hold nothing but exact zeros, and would then be smoothed towards 0.
        margin = 0.5 / self.n_bins
        return ((edges[:, :-1] + edges[:, 1:]) / 2).clamp(margin, 1 - margin)

    def _look_up(self, scores: Tensor, parameters: Parameters) -> Tensor:
        bins = bin_indices(self._binned_values(scores.detach()), parameters["_edges"])
        return pick(parameters["_odds"], bins, scores)
