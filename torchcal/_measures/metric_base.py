"""A torchmetrics Metric over a tally, with float64 state that no batching, cast or rank can disturb."""

import contextlib
import hashlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from torchcal._core.errors import CalibrationWarning
from torchcal._core.precision import HOST, keeping_precision
from torchcal._core.ranks import Ranks
from torchcal._data.collector import NoRowsError
from torchcal._data.feed import Feed
from torchcal._data.layout import Contract, Inputs, Layout, Task
from torchcal._data.reader import Reader
from torchcal._measures.tallies import Tally, accumulate


class TallyMetric(Metric):
    is_differentiable = False
    higher_is_better: bool | None = False
    full_state_update = False

    def __init__(
        self,
        tally: Tally,
        *,
        task: Task | None = None,
        inputs: Inputs = "logits",
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("dist_sync_on_step"):
            raise ValueError("dist_sync_on_step must be False: ranks are added in compute().")
        super().__init__(**{"dist_sync_fn": _gather, **kwargs})
        self._tally, self._contract = tally, Contract(task, inputs, class_dim, ignore_index)
        self._layout: Layout | None = None
        self._last_batch: tuple[Tensor, Tensor] | None = None
        # A MetricCollection merges metrics whose states have equal names and first values.
        self._state_name = "tally_" + hashlib.sha256(repr((tally, self._contract)).encode()).hexdigest()[:12]
        # A 0-d zero takes on the shape of the first sums that are added to it.
        zero = torch.zeros((), dtype=torch.float64, device=HOST)
        self.add_state("total_weight", zero.clone(), "sum")
        self.add_state(self._state_name, [] if tally.keeps_rows else zero, "cat" if tally.keeps_rows else "sum")

    def update(self, preds: Tensor, target: Tensor, weights: Tensor | None = None) -> None:
        """Add a batch. If it is refused, what was added before stays."""
        reader = Reader(self._contract, layout=self._layout)
        self._last_batch = None
        with contextlib.suppress(NoRowsError):
            self._last_batch = accumulate(self._tally, Feed(reader, preds, target, weights=weights))
        if self._last_batch is not None:
            self._layout = reader.layout
            state, weight = (part.to(self.total_weight.device) for part in self._last_batch)
            so_far = getattr(self, self._state_name)
            # Never in place: a collection shares state among its members, and a reset under inference
            # mode leaves tensors that cannot be changed outside it.
            self.total_weight: Tensor = self.total_weight + weight
            setattr(self, self._state_name, [*so_far, state] if self._tally.keeps_rows else so_far + state)

    def forward(self, preds: Tensor, target: Tensor, weights: Tensor | None = None) -> Any:
        """Add a batch, and return its own value: NaN if none of its rows count."""
        # The inherited forward resets the state around the update, and loses it if that raises.
        self.update(preds, target, weights)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CalibrationWarning)  # One batch alone is often degenerate.
            self._forward_cache = self._no_value() if self._last_batch is None else self._value(*self._last_batch)
        return self._forward_cache

    def compute(self) -> Any:
        if not self.total_weight > 0:
            raise NoRowsError
        state = getattr(self, self._state_name)
        if isinstance(state, list):
            state = torch.cat(state)
        return self._value(state, self.total_weight.to(state.device))

    def reset(self) -> None:
        super().reset()
        self._layout = self._last_batch = None

    def _value(self, state: Tensor, weight: Tensor) -> Any:
        return state / weight

    def _no_value(self) -> Any:
        return torch.full_like(self.total_weight, math.nan)

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = "") -> Self:
        # MPS has no float64, so there the state stays on the host.
        probe = torch.empty(0, dtype=torch.float32, device=self.device)
        if fn(probe).device.type != "mps":
            super()._apply(keeping_precision(fn), exclude_state)
        return self


def _gather(state: Tensor, group: Any = None) -> list[Tensor]:
    """Each rank's state, in shapes that can be combined even where a rank saw no rows."""
    states = [part.to(state.device) for part in Ranks(group or dist.group.WORLD).gather(state.cpu())]
    if any(part.numel() == 0 for part in states):
        return [part for part in states if part.numel() > 0] or states
    return list(torch.broadcast_tensors(*states)) if any(part.ndim == 0 for part in states) else states
