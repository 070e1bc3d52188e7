"""What a monitor keeps to fit a repair on: its latest rows, or for many classes the sums of a temperature grid."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.temperature import TemperatureScaler
from torchcal._calibrators.vector import VectorScaler
from torchcal._core.block import Block
from torchcal._core.errors import warn
from torchcal._core.precision import HOST, upcast
from torchcal._data.accumulator import Accumulator
from torchcal._data.collector import RowSample
from torchcal._data.evidence import Evidence
from torchcal._data.layout import Contract, Layout
from torchcal._fitting.grid import fit_on_grid, grid_sums
from torchcal._measures.bets import MOST_CLASSES
from torchcal._measures.scores import weight_sum

_ROWS = 4000


def _nothing() -> Tensor:
    return torch.empty(0, dtype=torch.float64, device=HOST)


@dataclass(frozen=True)
class RecentRows:
    """Float64, on the host. With many classes an entry is an update, with its grid sums in place of scores."""

    scores: Tensor = field(default_factory=_nothing)
    labels: Tensor = field(default_factory=_nothing)
    weights: Tensor = field(default_factory=_nothing)
    groups: Tensor = field(default_factory=_nothing)
    """Within the update; -1 for an independent row."""
    starts: Tensor = field(default_factory=_nothing)
    """The labelled rows that came before each one's update."""

    @property
    def is_empty(self) -> bool:
        return len(self.starts) == 0

    def tensors(self) -> dict[str, Tensor]:
        return dict(vars(self))

    def extended(self, new: "RecentRows", n_rows: int) -> "RecentRows":
        """Updates are dropped whole, since their rows may be sorted by label."""
        older = int(torch.searchsorted(self.starts, n_rows - _ROWS, right=True))
        if self.is_empty or (not new.is_empty and new.starts[0] <= n_rows - _ROWS):
            return new
        if new.is_empty:
            return self
        kept = self._from(float(self.starts[max(older - 1, 0)]))
        return RecentRows(*(torch.cat(pair) for pair in zip(vars(kept).values(), vars(new).values(), strict=True)))

    def fitted(self, since: int, contract: Contract, layout: Layout) -> Calibrator:
        rows, flat = self._from(min(since, float(self.starts[-1]))), Contract(layout.task, contract.inputs, None, None)
        calibrator: Calibrator
        if layout.n_classes > MOST_CLASSES:
            fit = fit_on_grid(rows.scores.sum(0), float(rows.weights.sum()))
            for message in filter(None, (fit.problem, *fit.caveats)):
                warn(message)
            calibrator = TemperatureScaler(temperature=fit.temperature)
        else:
            own = -1 - torch.arange(len(rows.groups), device=HOST)
            groups = torch.where(rows.groups < 0, own, rows.starts.long() * 2**24 + rows.groups.long())
            evidence: dict[str, Any] = {"weights": rows.weights, "weighting": "sampling"}
            evidence["groups"] = groups if (rows.groups >= 0).any() else None
            calibrator = VectorScaler(**vars(flat)).fit(rows.scores, rows.labels, progress=False, **evidence)
        calibrator._expect(contract, layout)
        return calibrator

    def _from(self, start: float) -> "RecentRows":
        first = int(torch.searchsorted(self.starts, start))
        return RecentRows(*(values[first:] for values in vars(self).values()))


class Sampler:
    """Takes the blocks of one update."""

    def __init__(self) -> None:
        self._sample: RowSample | None = None
        self._grid, self._weight = Accumulator(grid_sums), Accumulator(weight_sum)

    def add(self, block: Block) -> None:
        if block.width > MOST_CLASSES:
            self._grid.add(block)
            self._weight.add(block)
            return
        self._sample = self._sample or RowSample(3 * _ROWS * block.width)
        if len(counted := block.without_ignored_rows()):
            self._sample.add(counted)

    def rows(self, evidence: Evidence, start: int) -> RecentRows:
        if (sums := self._grid.result()) is not None and (weight := self._weight.result()) is not None:
            return RecentRows(
                sums.cpu()[None], *weight.new_tensor([[0], [float(weight)], [-1], [start]]).cpu().unbind()
            )
        found = []
        for block in [] if self._sample is None else self._sample.blocks():
            block = replace(block, scores=upcast(block.scores)).on_host()
            labels = block.labels.argmax(1) if block.soft and not block.sigmoid else block.labels
            groups = evidence.groups_of(block) if evidence.is_grouped else torch.full((len(block),), -1, device=HOST)
            found.append((block.scores, labels, block.all_weights(), groups, torch.full_like(groups, start)))
        return RecentRows(*(torch.cat(parts).double() for parts in zip(*found, strict=True)))
