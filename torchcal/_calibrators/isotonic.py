"""Isotonic calibration."""

import torch
from torch import Tensor

from torchcal._calibrators.base import Parameters
from torchcal._calibrators.one_against_rest import ColumnFit
from torchcal._calibrators.tabulated import CERTAIN, Tabulated, pick
from torchcal._data.source import Source
from torchcal._fitting.columns import each_column, learnt_columns
from torchcal._kernels.precision import HOST, work_dtype
from torchcal._primitives.bins import bin_indices
from torchcal._primitives.isotonic import pool_adjacent_violators


class IsotonicCalibrator(Tabulated):
    """The non-decreasing map that fits best, by pooling adjacent violators.

    Between pools it is linear in the score (the probability with `inputs="probs"`, otherwise the log-odds), and
    beyond the fitted range it keeps the end values. A fit sorts the scores, so it cannot stream or use ranks.

    Args:
        smooth: Add half a positive at the lowest score and half a negative at the highest, which keeps the
            outputs off 0 and 1. False is the textbook fit, whose 0 and 1 come out as logits of -750 and 750.

    The other arguments are `Calibrator`'s.

    >>> probs, labels = torch.tensor([0.2, 0.2, 0.6, 0.9] * 100), torch.tensor([1, 0, 0, 1] * 100)
    >>> IsotonicCalibrator(smooth=False, inputs="probs").fit(probs, labels).predict_proba(probs[:4])
    tensor([0.3333, 0.3333, 0.3333, 1.0000])
    """

    _kind = "isotonic"
    _parameter_names = ("_knots", "_frequencies", "_learnt")
    _setting_names = ("smooth",)

    def _sorting_name(self) -> str:
        return "IsotonicCalibrator"

    def _fit_columns(self, source: Source) -> ColumnFit:
        tables, outcomes, unranked = [], [], []
        for scores, targets, weights in each_column(source):
            yes = weights * targets
            outcomes.append(torch.stack([yes.sum(), (weights - yes).sum()]))
            table = torch.zeros(2, 2, dtype=torch.float64, device=HOST)
            if len(scores):
                scores = scores.to(work_dtype(scores.dtype))
                pools = pool_adjacent_violators(scores, targets, weights, doubt=0.5 * self.smooth)
                knots = torch.stack([pools.lowest, pools.highest], 1).flatten()
                table = torch.stack([knots, pools.value.repeat_interleave(2)])
            tables.append(table)
            unranked.append(table.shape[1] == 2 and bool(table[0, 0] < table[0, 1]))
        longest = max(table.shape[1] for table in tables)
        padded = [torch.cat([table, table[:, -1:].expand(2, longest - table.shape[1])], 1) for table in tables]
        knots, frequencies = torch.stack(padded, 1)
        positives, negatives = torch.stack(outcomes, 1)
        learnt = learnt_columns(source.layout, positives, negatives)
        parameters = {"_knots": knots, "_frequencies": frequencies, "_learnt": learnt.double()}
        return ColumnFit(parameters, unranked=learnt.new_tensor(unranked) & (positives > 0) & (negatives > 0))

    def _look_up(self, scores: Tensor, parameters: Parameters) -> Tensor:
        scores, knots = scores.to(work_dtype(scores.dtype)), parameters["_knots"]
        segment = bin_indices(scores.detach(), knots)

        def ends(table: Tensor) -> tuple[Tensor, Tensor]:
            return pick(table[:, :-1], segment, scores), pick(table[:, 1:], segment, scores)

        low, high = ends(knots)
        share = ((scores - low) / (high - low).masked_fill(high == low, 1)).clamp(0, 1)

        def log_of(frequencies: Tensor) -> Tensor:
            first, last = ends(frequencies)
            value = torch.where(share == 1, last, first + share * (last - first))
            return value.clamp(min=torch.finfo(value.dtype).tiny).log().masked_fill(value <= 0, -CERTAIN)

        # Each side has its own table, so that a frequency near 1 keeps its digits in float32.
        return log_of(parameters["_frequencies"]) - log_of(1 - parameters["_frequencies"])
