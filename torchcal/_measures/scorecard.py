"""The NLL and the sums by bin at one temperature, from one read of the logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.bins import width_edges
from torchcal._core.block import Block
from torchcal._data.source import Source
from torchcal._kernels.backends import backend_for
from torchcal._measures.binned import N_BIN_SUMS, BinSums, bin_sums, error_of
from torchcal._measures.forecasts import Kind, forecasts, row_forecasts, uses_row_kernel
from torchcal._measures.scores import nll_sum


class Scorecard(NamedTuple):
    nll: float
    table: BinSums

    @property
    def ece(self) -> float:
        return float(error_of(self.table))

    @staticmethod
    def size(n_bins: int) -> int:
        return 1 + N_BIN_SUMS * n_bins

    @staticmethod
    def from_sums(sums: Tensor) -> "Scorecard":
        table = BinSums(*sums[1:].view(N_BIN_SUMS, 1, -1))
        return Scorecard(float(sums[0] / table.weight.sum()), table)


def scorecard_sums(block: Block, kind: Kind, n_bins: int, scale: float = 1.0) -> Tensor:
    """Float64 sums that add across blocks and ranks. `kind` is "top_label" or "positive"; `scale` is 1/T."""
    if kind == "top_label" and uses_row_kernel(block, scale):
        confidence, correct, losses = backend_for(block).row_scores(block.as_logits(), scale)
        nll, parts = block.weighted_sum(losses), row_forecasts(block, confidence, correct)
    else:
        nll, parts = nll_sum(block, scale), forecasts(block, kind, scale)
    return torch.cat([nll[None], bin_sums(parts, width_edges(n_bins)).flatten()])


def scorecard_of(source: Source, kind: Kind, n_bins: int, scale: float = 1.0) -> Scorecard:
    sums = source.total(lambda block: scorecard_sums(block, kind, n_bins, scale), Scorecard.size(n_bins))
    return Scorecard.from_sums(sums)
