"""A torchmetrics Metric over a tally, with float64 state that no batching, cast or rank can disturb."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from torchcal._core.errors import check_choice, quietly
from torchcal._core.precision import HOST, keeping_precision, moved
from torchcal._core.ranks import Ranks
from torchcal._data.collector import NoRowsError
from torchcal._data.feed import Feed
from torchcal._data.layout import Contract, Inputs, Layout, Task
from torchcal._data.reader import Reader
from torchcal._measures.tallies import GridTally, Tally, accumulate, add_up

_REFUSED_ELSEWHERE = (
    "A batch had bad rows, which another rank or another metric of this collection saw. Set validate_args=True to "
    "have the update say which they are."
)


class TallyMetric(Metric):
    is_differentiable = False
    higher_is_better: bool | None = False
    full_state_update = False
    total_weight: Tensor
    validate_args = True
    _reader: Reader | None = None
    """Holds the errors that `validate_args=False` defers."""

    def __init__(
        self,
        tally: Tally,
        *,
        task: Task | None = None,
        inputs: Inputs = "logits",
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> None:
        check_choice("validate_args", validate_args, (True, False))
        if kwargs.get("dist_sync_on_step"):
            raise ValueError("dist_sync_on_step must be False: ranks are added in compute().")
        super().__init__(**{"dist_sync_fn": _gather, **kwargs})
        self._tally, self._contract = tally, Contract(task, inputs, class_dim, ignore_index)
        self.validate_args = bool(validate_args)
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
        reader = self._reader or Reader(self._contract)
        reader.layout = self._layout
        feed, found = Feed(reader, preds, target, weights=weights), None
        if self.validate_args:
            with contextlib.suppress(NoRowsError):
                found = accumulate(self._tally, feed)
        else:
            found = self._unvalidated(feed)
        # Past `__setattr__`, which for a module costs as much as a small batch does.
        attributes = vars(self)
        attributes["_last_batch"] = found
        if found is not None:
            device, so_far = self.total_weight.device, attributes[self._state_name]
            state, weight = moved(found[0], device), moved(found[1], device)
            # Never in place: a collection shares state among its members, and a reset under inference
            # mode leaves tensors that cannot be changed outside it.
            attributes[self._state_name] = [*so_far, state] if self._tally.keeps_rows else so_far + state
            attributes.update(total_weight=self.total_weight + weight, _layout=reader.layout)

    def forward(self, preds: Tensor, target: Tensor, weights: Tensor | None = None) -> Any:
        """Add a batch, and return its own value: NaN if none of its rows count."""
        # The inherited forward resets the state around the update, and loses it if that raises.
        self.update(preds, target, weights)
        with quietly():  # One batch alone is often degenerate.
            self._forward_cache = self._no_value() if self._last_batch is None else self._batch_value(*self._last_batch)
        return self._forward_cache

    def compute(self) -> Any:
        if self._reader is not None:
            self._reader.wait()
            if self._reader.fault is not None:
                raise self._reader.fault
            self._reader.warn_if_probabilities()
        if self.total_weight.isnan():
            raise ValueError(_REFUSED_ELSEWHERE)
        if not self.total_weight > 0:
            raise NoRowsError
        state = getattr(self, self._state_name)
        if isinstance(state, list):
            state = torch.cat(state)
        return self._value(state, self.total_weight.to(state.device))

    def reset(self) -> None:
        super().reset()
        self._layout = self._last_batch = self._reader = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + "total_weight" in state_dict:  # The errors belong to the state that is replaced.
            self._reader = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _unvalidated(self, feed: Feed) -> tuple[Tensor, Tensor] | None:
        """A bad row makes the weight NaN, so that whoever shares or adds up this state learns of it."""
        self._reader = reader = feed.reader
        reader.begin(f"update {self.update_count - 1}")
        reader.counts_all_batches = False
        before, found = reader.n_batches, add_up(self._tally, feed)
        if reader.fault is not None:
            self.total_weight = self.total_weight + math.nan
        if found is None or reader.fault is not None:
            return None
        state, weight = found
        for broken in reader.unread_faults(before):
            weight = weight.masked_fill(broken, math.nan)
        return state, weight

    def _batch_value(self, state: Tensor, weight: Tensor) -> Any:
        if self.validate_args:
            return self._value(state, weight)
        # These values are found on the host, so the GPU is waited for anyway.
        if (self._tally.keeps_rows or isinstance(self._tally, GridTally)) and not weight > 0:
            return self._no_value()
        value, unsound = self._value(state, weight), ~(weight > 0)
        if isinstance(value, dict):
            return {name: part.masked_fill(unsound, math.nan) for name, part in value.items()}
        return value.masked_fill(unsound, math.nan)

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
