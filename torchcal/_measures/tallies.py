"""What each metric accumulates. Functions and torchmetrics classes share these, so they cannot differ."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from torchcal._core.bins import width_edges
from torchcal._core.block import Block
from torchcal._core.precision import added
from torchcal._data.collector import NoRowsError
from torchcal._data.feed import Feed
from torchcal._data.layout import Contract, Inputs, Layout, Task
from torchcal._data.progress import Progress
from torchcal._data.reader import BINARY_EVIDENCE, Reader
from torchcal._fitting.grid import grid_sums
from torchcal._measures.binned import BinSums, bin_sums
from torchcal._measures.decomposition import BrierParts, binned_parts, isotonic_parts
from torchcal._measures.forecasts import Kind, check_kind, forecasts, kind_for
from torchcal._measures.scores import brier_kind, brier_sum, nll_sum, weight_sum


class Tally(Protocol):
    @property
    def keeps_rows(self) -> bool:
        """Whether results are joined along axis 0, rather than added."""

    def __call__(self, block: Block, layout: Layout) -> Tensor: ...


@dataclass(frozen=True)
class NLLTally:
    keeps_rows = False

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        return nll_sum(block)


@dataclass(frozen=True)
class BrierTally:
    keeps_rows = False

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        return brier_sum(block, layout)


@dataclass(frozen=True)
class GridTally:
    keeps_rows = False

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        return grid_sums(block)


@dataclass(frozen=True)
class ForecastTally:
    """Sums in `n_bins` bins of equal width, or with None the forecasts themselves."""

    kind: Kind | None
    n_bins: int | None

    def __post_init__(self) -> None:
        check_kind(self.kind)

    @property
    def keeps_rows(self) -> bool:
        return self.n_bins is None

    def resolved_kind(self, layout: Layout) -> Kind:
        return kind_for(layout, self.kind)

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        parts = forecasts(block, self.resolved_kind(layout))
        if self.n_bins is None:
            return torch.cat([part.packed() for part in parts])
        return bin_sums(parts, width_edges(self.n_bins))


@dataclass(frozen=True)
class DecompositionTally(ForecastTally):
    def resolved_kind(self, layout: Layout) -> Kind:
        return kind_for(layout, self.kind or brier_kind(layout))

    def parts(self, state: Tensor, weight: Tensor) -> BrierParts:
        return isotonic_parts(state, weight) if self.keeps_rows else binned_parts(BinSums(*state), weight)


def accumulate(tally: Tally, feed: Feed, show_progress: bool | None = False) -> tuple[Tensor, Tensor]:
    """The tally's state over a whole feed, and the total weight. One block is held at a time."""
    states: list[Tensor] = []
    weight = None
    with torch.no_grad(), Progress(show_progress) as progress:
        for block in progress.over(feed.blocks(), "measuring"):
            assert feed.reader.layout is not None
            state = tally(block, feed.reader.layout)
            states.append(state if tally.keeps_rows or not states else states.pop() + state)
            weight = added(weight, weight_sum(block))
    if weight is None or not weight > 0:
        raise NoRowsError
    feed.reader.warn_if_probabilities(BINARY_EVIDENCE)
    return torch.cat(states) if states[1:] else states[0], weight


def tally_of(
    tally: Tally,
    preds: Any,
    target: Any,
    *,
    inputs: Inputs = "logits",
    task: Task | None = None,
    class_dim: int | None = None,
    ignore_index: int | None = -100,
    weights: Any = None,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """`accumulate`, from a public function's arguments."""
    reader = Reader(Contract(task, inputs, class_dim, ignore_index))
    return accumulate(tally, Feed(reader, preds, target, weights=weights, device=device), progress)
