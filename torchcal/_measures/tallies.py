"""What each metric accumulates. Functions and torchmetrics classes share these, so they cannot differ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS, check_cells
from torchcal._core.block import Block
from torchcal._core.issues import warn_of
from torchcal._core.linear_logits import LinearLogits
from torchcal._core.memory import require_memory
from torchcal._core.ranks import Ranks
from torchcal._core.sums import Sums
from torchcal._data.read import sum_rows
from torchcal._data.reading import Reading
from torchcal._data.rows import Known, Rows, Summary
from torchcal._data.signs import ProbabilitySigns
from torchcal._data.spec import Layout, Spec, Task
from torchcal._fitting.grid import SCALES, grid_sums
from torchcal._fitting.stated import stated_in_one_pass
from torchcal._kernels.backends import N_TEMPERATURE_SUMS, RawSums, backend_for
from torchcal._measures.binned import BinSums, bin_sums
from torchcal._measures.decomposition import BrierParts, binned_parts, isotonic_parts
from torchcal._measures.forecasts import Forecasts, Kind, check_kind, forecasts, is_softmax_of_logits, kind_for
from torchcal._measures.scores import brier_kind, brier_sum, nll_sum

_BYTES_PER_FORECAST = 48
"""Three float64, and their copy when the pieces are joined."""


class Request(NamedTuple):
    """How one call of `Backend.raw_sums` gives a tally."""

    state_of: Callable[[RawSums], Tensor]
    scales: tuple[float, ...] = (1.0,)
    n_derived: int = 0
    n_bins: int = 0


@dataclass(frozen=True)
class Tally:
    """What a metric adds up of each block. Its name and fields are stored, in the key of the state."""

    @property
    def keeps_rows(self) -> bool:
        """Whether results are joined along axis 0, rather than added."""
        return False

    def notices_bad_logits(self, task: Task | None) -> bool:
        """Whether its result is not finite if a block that is not `checked` breaks a rule."""
        return False

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        """The block's weighted sums, in float64. A row that weighs 0 may hold NaN, and must add nothing."""
        raise NotImplementedError

    def request(self, layout: Layout) -> Request | None:
        """None unless the kernel of softmax rows finds it."""
        return None

    def require_room(self, preds: Any) -> None:
        """Raise if it would keep more of logits that were never held than memory has room for."""

    def summary(self, block: Block, known: Known) -> Sums:
        state = self(block, known.layout)
        return {"state": [state] if self.keeps_rows else state}

    def of(self, preds: Any, target: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """The state and the total weight, from a public function's arguments."""
        self.require_room(preds)
        sums = measure(
            self.summary, preds, target, defers_checks=self.notices_bad_logits(options.get("task")), **options
        ).summary
        return torch.cat(sums["state"]) if self.keeps_rows else sums["state"], sums["weight"]


@dataclass(frozen=True)
class NLLTally(Tally):
    def notices_bad_logits(self, task: Task | None) -> bool:
        return True

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        return nll_sum(block)

    def request(self, layout: Layout) -> Request | None:
        return Request(lambda sums: sums.cards[0, 0])


@dataclass(frozen=True)
class BrierTally(Tally):
    def __call__(self, block: Block, layout: Layout) -> Tensor:
        return brier_sum(block, layout)

    def request(self, layout: Layout) -> Request | None:
        return Request(lambda sums: sums.totals[2]) if layout.task == "multiclass" else None


@dataclass(frozen=True)
class GridTally(Tally):
    def notices_bad_logits(self, task: Task | None) -> bool:
        return True

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        return grid_sums(stated_in_one_pass(block))

    def request(self, layout: Layout) -> Request | None:
        return Request(lambda sums: sums.cards.flatten(), SCALES, len(SCALES))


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

    def notices_bad_logits(self, task: Task | None) -> bool:
        return not self.keeps_rows and self.resolved_kind(Layout(task or "multiclass", 2)) == "top_label"

    def resolved_kind(self, layout: Layout) -> Kind:
        return kind_for(layout, self.kind)

    def require_room(self, preds: Any) -> None:
        is_held_whole = self.keeps_rows and isinstance(preds, LinearLogits)
        if is_held_whole and self.resolved_kind(Layout("multiclass", 2)) == "classwise":
            what = "This metric holds a forecast for each class of each row"
            remedy = "Use bins of equal width, with n_bins, which keep only sums."
            require_memory(what, _BYTES_PER_FORECAST * preds.numel(), None, preds.device, remedy)

    def __call__(self, block: Block, layout: Layout) -> Tensor:
        kind = self.resolved_kind(layout)
        if self.n_bins is None:
            return torch.cat([part.packed() for part in forecasts(block, kind)])
        if kind == "top_label" and is_softmax_of_logits(block):
            cards = backend_for(block).softmax_sums(block, (1.0,), 0, self.n_bins)
            bins = _bins_in(cards)
            return bins if block.checked else bins + 0 * cards[0, 0]  # The NLL's NaN must show.
        if kind == "classwise":
            check_cells(self.n_bins, block.width)
            return backend_for(block).classwise_sums(block, self.n_bins)
        return bin_sums(forecasts(block, kind), block.edges(self.n_bins))

    def request(self, layout: Layout) -> Request | None:
        if self.n_bins is None or self.resolved_kind(layout) != "top_label":
            return None
        return Request(lambda sums: _bins_in(sums.cards), n_bins=self.n_bins)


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


def _bins_in(cards: Tensor) -> Tensor:
    """(N_BIN_SUMS, 1, n_bins) from the `Backend.softmax_sums` of one scale."""
    return cards.narrow(1, N_TEMPERATURE_SUMS, cards.shape[1] - N_TEMPERATURE_SUMS).view(N_BIN_SUMS, 1, -1)


def measure(
    kernel: Summary,
    preds: Any,
    target: Any,
    spec: Spec | None = None,
    earlier_signs: ProbabilitySigns | None = None,
    **options: Any,
) -> Rows:
    """Add up a kernel in one read, from a public function's arguments. The result is the `summary` of the rows.

    One batch of sigmoid scores says little of what they are, so the `earlier_signs` of a metric's count too.
    """
    if torch.compiler.is_compiling():  # It cannot trace this, and would warn.
        uncompiled: Any = torch.compiler.disable(measure)
        return cast(Rows, uncompiled(kernel, preds, target, spec, earlier_signs, **options))
    spec = spec or Spec.taken_from(options)
    defaults: dict[str, Any] = {"progress": None, "numbered": False, "ranks": Ranks(options.pop("process_group", None))}
    rows = sum_rows(kernel, preds, target, spec, Reading(**defaults | options))
    if earlier_signs is not None and rows.layout.sigmoid:
        rows.signs = rows.signs.joined_with(earlier_signs)
    warn_of(*rows.signs.issues(rows.spec))
    return rows
