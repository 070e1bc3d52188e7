"""What a monitor keeps to fit a repair on: its latest rows, or for many classes the summary of a temperature."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.temperature import TemperatureScaler
from torchcal._calibrators.vector import VectorScaler
from torchcal._core.block import Block
from torchcal._core.errors import RefusalError
from torchcal._core.issues import argument, warn_of
from torchcal._core.precision import HOST, upcast
from torchcal._core.unstated import DEPTH_OF_ZERO
from torchcal._core.zero_floor import Floor
from torchcal._data.rows import Rows
from torchcal._data.signs import are_probabilities, starts_like_probabilities
from torchcal._data.spec import Spec
from torchcal._fitting.grid import GRID_SIZE, grid_summary
from torchcal._fitting.temperature import fit_summary
from torchcal._fitting.unstated import at_one_rate, learn_unstated
from torchcal._monitor.bets import MOST_CLASSES

_ROWS = 4000
_PIECE_ROWS = 64
_TELLING_ROWS = 256
"""No model that is worth monitoring gives so many logits in a row within (0, 1)."""


def _nothing() -> Tensor:
    return torch.empty(0, dtype=torch.float64, device=HOST)


@dataclass(frozen=True)
class RecentRows:
    """Float64, on the host. With many classes an entry is an update: its weight, and as its scores the `grid_summary`,
    its squared weight, the rows that hold exact zeros, and the labels that fell on those.
    """

    scores: Tensor = field(default_factory=_nothing)
    labels: Tensor = field(default_factory=_nothing)
    weights: Tensor = field(default_factory=_nothing)
    groups: Tensor = field(default_factory=_nothing)
    """Within the update; -1 for an independent row."""
    starts: Tensor = field(default_factory=_nothing)
    """The labelled rows that came before each one's update."""

    @staticmethod
    def of(rows: Rows, start: int) -> "RecentRows":
        """What is kept of one update."""
        if rows.layout.n_classes > MOST_CLASSES:
            summary = rows.summary if rows.mode == "one_pass" else rows.sum(grid_summary)
            scores = torch.cat([summary["grid"], _counts_of(rows)])
            entry = scores.new_tensor([[0], [rows.counts.weight], [-1], [start]])
            return RecentRows(scores[None], *entry)

        def kernel(block: Block) -> dict[str, list[Tensor]]:
            block = block.without_ignored_rows()
            labels = block.labels.argmax(1) if block.soft and not block.sigmoid else block.labels
            groups = block.column("group") if rows.grouping.is_grouped else torch.full((len(block),), -1, device=HOST)
            parts = (upcast(block.scores), labels, block.all_weights(), groups, torch.full_like(groups, start))
            return {name: [part] for name, part in zip(vars(RecentRows()), parts, strict=True)}

        found = rows.sample(3 * _ROWS // 2).sum(kernel)
        return RecentRows(**{name: torch.cat(parts).double() for name, parts in found.items()})

    @property
    def is_empty(self) -> bool:
        return len(self.starts) == 0

    def has_mistakes(self, spec: Spec) -> bool:
        """Whether some label is not the predicted one. Summaries cannot tell."""
        assert spec.layout is not None
        if spec.layout.n_classes > MOST_CLASSES:
            return False
        if not spec.layout.sigmoid:
            return bool((self.scores.argmax(1) != self.labels).any())
        threshold = 0.5 if spec.inputs == "probs" else 0.0
        return bool(((self.scores > threshold) != self.labels).any())

    def fitted(self, since: int, spec: Spec) -> Calibrator:
        assert spec.layout is not None
        rows = self._from(min(since, float(self.starts[-1])))
        if spec.layout.n_classes > MOST_CLASSES:
            return rows._temperature(spec)
        own = -1 - torch.arange(len(rows.groups), device=HOST)
        groups = torch.where(rows.groups < 0, own, rows.starts.long() * 2**24 + rows.groups.long())
        options: dict[str, Any] = {"weights": rows.weights, "weighting": "sampling", "progress": False}
        calibrator = VectorScaler(task=spec.layout.task, inputs=spec.inputs, ignore_index=None)
        calibrator.fit(rows.scores, rows.labels, groups=groups if (rows.groups >= 0).any() else None, **options)
        learnt = calibrator._spec
        calibrator._spec = replace(spec, unstated=learnt.unstated, has_small_scores=learnt.has_small_scores)
        return calibrator

    def _temperature(self, spec: Spec) -> Calibrator:
        grid, counts = self.scores.sum(0).split(GRID_SIZE)
        weight, (squared_weight, n_rows, n_labels) = float(self.weights.sum()), counts.tolist()
        fit = fit_summary({"grid": grid}, weight, weight**2 / squared_weight)
        warn_of(fit.problem, *fit.caveats)
        calibrator = TemperatureScaler(temperature=fit.temperature)
        floor = min(filter(None, self.labels.tolist()), default=0.0)  # Only updates that version 0.3 stored have one.
        unstated = at_one_rate(n_labels, n_rows, DEPTH_OF_ZERO, fit.temperature) if n_rows else Floor(floor, floor)
        calibrator._spec = replace(spec, unstated=unstated)
        return calibrator

    def _from(self, start: float) -> "RecentRows":
        first = int(torch.searchsorted(self.starts, start))
        return RecentRows(*(values[first:] for values in vars(self).values()))


class Window(NamedTuple):
    """The latest `RecentRows` in pieces, so that an update copies only the last few."""

    pieces: tuple[RecentRows, ...] = ()
    n_rows: int = 0
    """The labelled rows so far."""

    def extended(self, new: RecentRows, n_rows: int) -> "Window":
        pieces = list(self.pieces)
        if pieces and not new.is_empty and len(pieces[-1].starts) < _PIECE_ROWS:
            pieces[-1] = _joined([pieces[-1], new])
        elif not new.is_empty:
            pieces.append(new)
        while pieces[1:] and pieces[1].starts[0] <= n_rows - _ROWS:
            del pieces[0]
        return Window(tuple(pieces), n_rows)

    def whole(self) -> RecentRows:
        """Updates are dropped whole, since their rows may be sorted by label."""
        if not self.pieces:
            return RecentRows()
        rows = _joined(self.pieces)
        n_older = int(torch.searchsorted(rows.starts, self.n_rows - _ROWS, right=True))
        return rows._from(float(rows.starts[max(n_older - 1, 0)]))

    def refuse_probabilities(self, spec: Spec) -> None:
        """For updates that are too small to show it, each by itself."""
        assert spec.layout is not None
        if not spec.doubts_logits or not self.pieces or spec.layout.n_classes > MOST_CLASSES:
            return
        latest = self.pieces[-1 - _TELLING_ROWS // _PIECE_ROWS :]
        if not starts_like_probabilities(latest[-1].scores[-1:]):
            return
        if are_probabilities(torch.cat([piece.scores for piece in latest])[-_TELLING_ROWS:], spec.layout.sigmoid):
            raise RefusalError(
                "probabilities",
                "All of the latest outputs could be probabilities, and read as logits those raise false alarms. Begin "
                f"a monitor with {argument('inputs', 'probs')} if they are, or {argument('inputs', 'logits')} if not.",
            )


def _joined(pieces: Sequence[RecentRows]) -> RecentRows:
    return RecentRows(*(torch.cat(parts) for parts in zip(*(vars(piece).values() for piece in pieces), strict=True)))


def _counts_of(rows: Rows) -> Tensor:
    """What follows the grid in a summary."""
    counts = [rows.counts.squared_weight, 0.0, 0.0]
    if rows.counts.n_zeros:
        learnt = learn_unstated(rows, DEPTH_OF_ZERO, 1.0)
        counts[1:] = [learnt.n_rows, learnt.n_labels]
    return torch.tensor(counts, dtype=torch.float64, device=HOST)
