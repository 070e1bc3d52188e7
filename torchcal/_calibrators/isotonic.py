"""Isotonic calibration."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcal._calibrators.layer import Parameters
from torchcal._calibrators.one_against_rest import ColumnFit
from torchcal._calibrators.tabulated import CERTAIN, Tabulated, pick
from torchcal._core.bins import bin_indices
from torchcal._core.block import Block
from torchcal._core.isotonic import Pools, pool_adjacent_violators
from torchcal._core.pickles import public
from torchcal._core.precision import HOST, Floats, cast_like
from torchcal._core.sums import summed
from torchcal._data.rows import Rows
from torchcal._data.spec import Layout
from torchcal._fitting.columns import as_questions, each_column, is_one_vs_rest, learnt_columns
from torchcal._fitting.fit_statistics import FitStatistics, count_changed
from torchcal._kernels.backends import mapping_backend
from torchcal._kernels.columns import column_scores
from torchcal._kernels.sigmoid import summed_losses

_MANY_SCORES = 2**14


@public("torchcal")
class IsotonicCalibrator(Tabulated):
    """The non-decreasing f that minimises sum (y - f(score))^2, by pooling adjacent violators.

    Between pools it is linear in the score (the probability with `inputs="probs"`, otherwise the log-odds), and
    beyond the fitted range it keeps the end values. A fit sorts the scores, so it cannot stream or use ranks.

    Args:
        smooth: Add half a positive at the lowest score and half a negative at the highest, which keeps the
            outputs off 0 and 1; and with under 400 mistakes, fall back towards a temperature. False is the textbook
            fit, whose 0 and 1 come out as logits of -750 and 750.

    The other arguments are `Calibrator`'s.

    It is the method of Zadrozny and Elkan (2002), and with `smooth=False` equals scikit-learn's.

    Examples:
        >>> probs, labels = torch.tensor([0.2, 0.2, 0.6, 0.9] * 100), torch.tensor([1, 0, 0, 1] * 100)
        >>> IsotonicCalibrator(smooth=False, inputs="probs").fit(probs, labels).predict_proba(probs[:4])
        tensor([0.3333, 0.3333, 0.3333, 1.0000])
    """

    _kind = "isotonic"
    _parameter_names = ("_knots", "_frequencies", "_learnt", "_scale")
    _setting_names = ("smooth",)

    def _sorting_name(self) -> str:
        return "IsotonicCalibrator"

    def _fit_columns(self, rows: Rows) -> ColumnFit:
        doubt = 0.5 * self.smooth * rows.counts.row_weight
        columns = [_pools_of(*column, doubt) for column in each_column(rows)]
        n_pools = np.array([len(pools.value) for pools in columns], dtype=np.float64)

        # Each pool has two knots, and a table that is shorter than the longest repeats its last.
        knots, frequencies = np.empty((2, len(columns), int(n_pools.max()), 2))
        for own_knots, own_frequencies, pools in zip(knots, frequencies, columns, strict=True):
            own_knots[:], own_frequencies[:] = pools.highest[-1], pools.value[-1]
            own_knots[: len(pools.value)] = np.array([pools.lowest, pools.highest]).T
            own_frequencies[: len(pools.value)] = pools.value[:, None]

        positives, negatives = np.array([_counts(pools, doubt).sum(1) for pools in columns]).T
        parameters = {
            "_knots": torch.from_numpy(knots).flatten(1),
            "_frequencies": torch.from_numpy(frequencies).flatten(1),
            "_learnt": torch.from_numpy(learnt_columns(rows.layout, positives, negatives)).double(),
            "_scale": torch.ones((), dtype=torch.float64, device=HOST),
        }
        is_flat = (n_pools == 1) & (knots[:, 0, 0] < knots[:, 0, 1])
        unranked = is_flat & (positives > 0) & (negatives > 0)
        return ColumnFit(parameters, n_pools, None, unranked, _effect(rows, columns, doubt))

    def _prepare(self, values: Parameters, layout: Layout) -> Parameters:
        # Each side has its own table, so that a frequency near 1 keeps its digits in float32.
        return {**values, "complements": 1 - values["_frequencies"]}

    def _look_up(self, scores: Tensor, parameters: Parameters) -> Tensor:
        knots = parameters["_knots"]
        if (backend := mapping_backend(scores)) is not None:
            tables = torch.stack([knots, parameters["_frequencies"], parameters["complements"]], 1)
            if (odds := backend.interpolated_odds(scores, tables, CERTAIN)) is not None:
                return odds
        segment = bin_indices(scores.detach(), knots)

        def ends(table: Tensor) -> "tuple[Tensor, Tensor]":  # Quoted, since older torch cannot trace the type.
            return pick(table[:, :-1], segment, scores), pick(table[:, 1:], segment, scores)

        low, high = ends(knots)
        share = ((scores - low) / (high - low).masked_fill(high == low, 1)).clamp(0, 1)

        def log_of(frequencies: Tensor) -> Tensor:
            first, last = ends(frequencies)
            value = torch.where(share == 1, last, first + share * (last - first))
            return value.clamp(min=torch.finfo(value.dtype).tiny).log().masked_fill(value <= 0, -CERTAIN)

        return log_of(parameters["_frequencies"]) - log_of(parameters["complements"])


def _pools_of(scores: Floats, targets: Floats, weights: Floats | None, doubt: float) -> Pools:
    if len(scores) == 0:
        return Pools(*np.array([[0], [0], [0.5], [2 * doubt]]))
    return pool_adjacent_violators(scores, targets, weights, doubt)


def _counts(pools: Pools, doubt: float) -> Floats:
    """(2, P) weight of the real positives and negatives in each pool."""
    counts = np.array([pools.value, 1 - pools.value]) * pools.weight
    counts[0, 0] -= doubt
    counts[1, -1] -= doubt
    return np.where(counts <= 1e-12 * pools.weight, 0, counts)


def _effect(rows: Rows, columns: list[Pools], doubt: float) -> FitStatistics | None:
    """Every fitted row lies in a pool, so looking each one up can be spared. That is worth it only on many rows."""
    from scipy.special import xlogy

    if is_one_vs_rest(rows.layout) or rows.n_scores < _MANY_SCORES:
        return None
    cuts = torch.from_numpy(np.array([pools.lowest[pools.value > 0.5].min(initial=np.inf) for pools in columns]))

    def tile_sums(tile: Block) -> Tensor:
        """The NLL before, and how many predictions change."""
        questions = as_questions(tile)
        odds = questions.scores
        if tile.probs:
            odds = column_scores(rows.spec.logits(tile.scores, tile.sigmoid), tile.sigmoid, False)
        is_changed = (odds > 0) != (questions.scores >= cast_like(cuts, questions.labels))
        nll = summed_losses(replace(questions, scores=odds)).sum()
        return torch.stack([nll, count_changed(questions, is_changed)])

    nll_before, n_changed = rows.sum(lambda block: summed(tile_sums, block.tiles())).tolist()
    likelihood = sum(xlogy(_counts(pools, doubt), [pools.value, 1 - pools.value]).sum() for pools in columns)
    weight = rows.counts.weight
    return FitStatistics(nll_before / weight, abs(float(likelihood)) / weight, math.nan, math.nan, int(n_changed))
