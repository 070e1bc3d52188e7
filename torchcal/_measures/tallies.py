"""What each metric accumulates. Functions and torchmetrics classes share these, so they cannot differ."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS, width_edges
from torchcal._core.block import Block
from torchcal._core.errors import NLLOverflowError
from torchcal._data.accumulator import Accumulator
from torchcal._data.collector import NoRowsError
from torchcal._data.feed import Feed
from torchcal._data.layout import Contract, Inputs, Layout, Task
from torchcal._data.progress import Progress
from torchcal._data.reader import Reader
from torchcal._fitting.grid import grid_sums
from torchcal._kernels.backends import N_TEMPERATURE_SUMS, backend_for
from torchcal._measures.binned import BinSums, bin_sums
from torchcal._measures.classwise import classwise_sums, is_sparse
from torchcal._measures.decomposition import BrierParts, binned_parts, isotonic_parts
from torchcal._measures.forecasts import Forecasts, Kind, check_kind, forecasts, is_softmax_of_logits, kind_for
from torchcal._measures.scores import brier_kind, brier_sum, nll_sum, weight_sum


class Tally:
    """A metric's state key is a hash of its tally's `repr`, so names and fields are part of the stored format."""

    @property
    def keeps_rows(self) -> bool:
        """Whether results are joined along axis 0, rather than added."""
        return False

    def notices_bad_logits(self, contract: Contract) -> bool:
        """Whether its result is not finite if a block that is not `checked` breaks a rule."""
        return False

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class NLLTally(Tally):
    def notices_bad_logits(self, contract: Contract) -> bool:
        return True

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        return nll_sum(block)


@dataclass(frozen=True)
class BrierTally(Tally):
    def __call__(self, block: Block, layout: Layout) -> Tensor:
        return brier_sum(block, layout)


@dataclass(frozen=True)
class GridTally(Tally):
    def notices_bad_logits(self, contract: Contract) -> bool:
        return True

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        return grid_sums(block)


@dataclass(frozen=True)
class ForecastTally(Tally):
    """Sums in `n_bins` bins of equal width, or with None the forecasts themselves."""

    kind: Kind | None
    n_bins: int | None

    def __post_init__(self) -> None:
        check_kind(self.kind)

    @property
    def keeps_rows(self) -> bool:
        return self.n_bins is None

    def notices_bad_logits(self, contract: Contract) -> bool:
        return not self.keeps_rows and self.resolved_kind(Layout(contract.task or "multiclass", 2)) == "top_label"

    def resolved_kind(self, layout: Layout) -> Kind:
        return kind_for(layout, self.kind)

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        kind = self.resolved_kind(layout)
        if self.n_bins is None:
            return torch.cat([part.packed() for part in forecasts(block, kind)])
        if kind == "top_label" and is_softmax_of_logits(block):
            sums = backend_for(block).softmax_sums(block, (1.0,), 0, self.n_bins)
            bins = sums.narrow(1, N_TEMPERATURE_SUMS, N_BIN_SUMS * self.n_bins).view(N_BIN_SUMS, 1, -1)
            return bins if block.checked else bins + 0 * sums[0, 0]
        if kind == "classwise" and is_sparse(block, self.n_bins):
            return classwise_sums(block, self.n_bins)
        return bin_sums(forecasts(block, kind), width_edges(self.n_bins, block.scores.device))


@dataclass(frozen=True)
class DecompositionTally(ForecastTally):
    def resolved_kind(self, layout: Layout) -> Kind:
        return kind_for(layout, self.kind or brier_kind(layout))

    def parts(self, state: Tensor, weight: Tensor) -> BrierParts:
        return (
            isotonic_parts([Forecasts.unpacked(state)], weight)
            if self.keeps_rows
            else binned_parts(BinSums(*state), weight)
        )


def add_up(tally: Tally, feed: Feed, show_progress: bool | None = False) -> tuple[Tensor, Tensor] | None:
    """The tally's state over a feed and the total weight, with no wait for a GPU. Errors are left in the reader."""
    if torch.compiler.is_compiling():  # It cannot trace this, and would warn.
        uncompiled: Any = torch.compiler.disable(add_up)
        return cast("tuple[Tensor, Tensor] | None", uncompiled(tally, feed, show_progress))

    def kernel(block: Block) -> Tensor:
        assert feed.reader.layout is not None
        return tally(block, feed.reader.layout)

    states, weights = Accumulator(kernel, tally.keeps_rows), Accumulator(weight_sum)
    # A generator may run a model.
    with contextlib.nullcontext() if feed.can_resume else torch.no_grad(), Progress(show_progress) as progress:
        for _, blocks in feed.read():
            for block in blocks:
                states.add(block)
                weights.add(block)
                progress.advance(len(block), "measuring")
    state, weight = states.result(), weights.result()
    return None if state is None or weight is None else (state, weight)


def accumulate(tally: Tally, feed: Feed, show_progress: bool | None = False) -> tuple[Tensor, Tensor]:
    """`add_up`, with its errors raised. One block is held at a time."""
    reader = feed.reader

    def work() -> tuple[Tensor, Tensor]:
        found = add_up(tally, feed, show_progress)
        # One number tells all: the weight, or NaN if logits that were taken on trust are bad.
        weight = reader.wait(found and (found[1] + 0 * found[0].sum() if reader.trusts else found[1]))
        feed.finish()
        total = 0.0 if weight is None else weight.item()
        if reader.trusts and math.isnan(total):
            raise NLLOverflowError
        if found is None or not total > 0:
            raise NoRowsError
        return found

    found = feed.on_trust(work) if tally.notices_bad_logits(reader.contract) else work()
    reader.warn_if_probabilities()
    return found


def feed_of(
    preds: Any,
    target: Any,
    *,
    inputs: Inputs = "logits",
    task: Task | None = None,
    class_dim: int | None = None,
    ignore_index: int | None = -100,
    **reading: Any,
) -> Feed:
    """From a public function's arguments."""
    return Feed(Reader(Contract(task, inputs, class_dim, ignore_index)), preds, target, **reading)


def tally_of(tally: Tally, preds: Any, target: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """`accumulate`, from a public function's arguments."""
    show_progress = options.pop("progress", None)
    return accumulate(tally, feed_of(preds, target, **options), show_progress)
