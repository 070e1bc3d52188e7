"""Watches served predictions, with a false-alarm rate that holds however often it is looked at.

Each of `_measures.bets` is restarted at every batch with a little new capital. For m units that follow n,

    R <- (R + F(n + m) - F(n)) * (the batch's factors),    F(n) = n / (n + 100,000)

The evidence is the bets' weighted mean of R. F adds at most 1 in all, so by Ville's inequality the evidence ever
reaches 1 / alpha with a probability of at most alpha. The richest bet names the change, and the last time that its
CUSUM was at 0 dates it.
"""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._core.block import Block
from torchcal._core.errors import NotFittedError, check_number
from torchcal._core.precision import HOST, constant, moved, to_float64
from torchcal._data.accumulator import Accumulator
from torchcal._data.evidence import Evidence
from torchcal._data.feed import Feed
from torchcal._data.layout import Contract, Inputs, Layout, Task
from torchcal._data.reader import Reader
from torchcal._measures import bets
from torchcal._storage.arrays import naming_damage, to_tensor
from torchcal._storage.atomic import PathLike
from torchcal._storage.calibrator_file import read_record, write_calibrator
from torchcal._workflows.recent_rows import RecentRows, Sampler

_VERSION = 1
_HORIZON = 100_000
_MOST_HISTORY = 2048


class Status(NamedTuple):
    """What a monitor has seen."""

    alarm: bool
    """Whether to act. It stays on until `reset`."""
    evidence: float
    """Against calibration. The alarm is raised when it reaches 1 / alpha."""
    change: str | None
    """With an alarm: "overconfident", "underconfident", or a prior shift and its class."""
    since: int | None
    """With an alarm: how many labelled rows had come before the change, to the nearest update."""
    n_rows: int
    """Labelled rows so far."""


class Monitor:
    """Raises an alarm once the labels show that a simple repair would lower the served log loss by over `tolerance`.

    It bets on each of a few repairs. The evidence is the wealth of those bets, which without a fault ever reaches
    1 / alpha with a probability of at most alpha.

    Args:
        tolerance: In nats a row. About 2 / (the rows that the calibrator was fitted on) excuses its own error.
        alpha: The chance of ever raising a false alarm, across resets.
        least_inclusion: For audits, the lowest inclusion probability that a row can have. By default, the lowest seen.

    `task`, `inputs`, `class_dim` and `ignore_index` are `Calibrator`'s.

    Examples:
        >>> monitor, stated = Monitor(inputs="probs"), torch.full((1000,), 0.9)
        >>> monitor.update(stated, torch.arange(1000) < 900).alarm
        False
        >>> monitor.update(stated, torch.arange(1000) < 700).since
        1000
    """

    def __init__(
        self,
        tolerance: float = 0.002,
        alpha: float = 0.05,
        *,
        least_inclusion: float | None = None,
        task: Task | None = None,
        inputs: Inputs = "logits",
        class_dim: int | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        self.tolerance, self.alpha = check_number("tolerance", tolerance, allow_zero=True), check_number("alpha", alpha)
        self.least_inclusion = None if least_inclusion is None else check_number("least_inclusion", least_inclusion)
        if self.alpha >= 1 or (self.least_inclusion or 0) > 1:
            raise ValueError(
                f"alpha must be below 1 and least_inclusion at most 1, but are {alpha} and {least_inclusion}."
            )
        self._contract = Contract(task, inputs, class_dim, ignore_index)
        self._layout: Layout | None = None
        self._n_rows = self._n_units = 0
        self._least_seen, self._largest_group = 1.0, 1
        self._history: list[tuple[int, float]] = []
        self._shares = torch.empty(0, dtype=torch.float64, device=HOST)
        self._recent = RecentRows()
        self._notes: dict[str, Any] = {}
        """What the command line keeps with the state."""
        self.reset()

    @property
    def status(self) -> Status:
        """What the latest `update` returned."""
        evidence = math.exp(min(self._log_evidence(), 700))
        if not self._alarm or self._layout is None:
            return Status(False, evidence, None, None, self._n_rows)
        return Status(True, evidence, self._cause[0], self._cause[1], self._n_rows)

    @property
    def history(self) -> list[tuple[int, float]]:
        """(labelled rows, evidence) after each update. Of a long stream, the highest of neighbouring updates."""
        return [(n_rows, math.exp(min(level, 700))) for n_rows, level in self._history]

    def update(self, preds: Any, target: Any = None, inclusion: Any = None, groups: Any = None) -> Status:
        """Add one complete cohort of served outputs and their labels. If it is refused, nothing changes.

        Args:
            inclusion: For an audited sample, each sample's probability of having been labelled.
            groups: An id for each sample. Rows that share one may depend on each other, and must come in one update.
                By default each image or text is a group.

        Returns:
            The new `Status`.
        """
        weights, least = self._audit(inclusion)
        reader, evidence = Reader(self._contract, layout=self._layout), Evidence(None, groups)
        feed, cohort = (
            Feed(reader, preds, target, weights=weights, evidence=evidence),
            _Cohort(evidence, self.tolerance, least),
        )
        with torch.no_grad():
            for block in feed.blocks():
                cohort.add(block)
        factors, n_rows, n_units, largest = cohort.result(self._largest_group)
        reader.warn_if_probabilities()
        if n_rows and reader.layout is not None:
            self._recent = self._recent.extended(cohort.sampler.rows(evidence, self._n_rows), self._n_rows + n_rows)
            self._bet(factors, reader.layout, n_rows, n_units)
            self._least_seen, self._largest_group = min(self._least_seen, least or 1.0), largest
        return self.status

    def repair(self) -> Calibrator:
        """A bare calibrator to put after what was served. Call `reset` once it is in use.

        It is fitted on the rows since the change, or with no alarm since the last reset: the latest 4,000 or so.
        """
        if self._layout is None or self._recent.is_empty:
            raise NotFittedError("There are no rows to fit a repair on: call update first, and repair before reset.")
        return self._recent.fitted(self.status.since or 0, self._contract, self._layout)

    def reset(self) -> None:
        """Forget the evidence and the rows, as after a repair. The counts go on, so that alpha holds across resets."""
        self._wealth = torch.full((3, len(self._shares)), -math.inf, dtype=torch.float64, device=HOST)
        """Of each bet: log R, its CUSUM, and the row at which that last left 0."""
        self._alarm, self._cause, self._recent = False, ("", 0), RecentRows()
        self._least_seen, self._largest_group = 1.0, 1

    def save(self, path: PathLike) -> None:
        """Write the whole state, atomically and with no pickle."""
        description = {
            "version": _VERSION,
            "kind": "monitor",
            "settings": {name: getattr(self, name) for name in ("tolerance", "alpha", "least_inclusion")},
            "contract": asdict(self._contract),
            "layout": None if self._layout is None else asdict(self._layout),
            "state": {name: getattr(self, f"_{name}") for name in _STORED},
        }
        write_calibrator(path, description, {"wealth": self._wealth, **self._recent.tensors()})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """A monitor that goes on exactly as the saved one would have."""
        description, tensors = read_record(path, "monitor", _VERSION)
        with naming_damage(Path(path)):
            monitor = cls(**description["settings"], **description["contract"])
            vars(monitor).update(
                {f"_{name}": description["state"][name] for name in _STORED if name in description["state"]}
            )
            if description["layout"] is not None:
                monitor._layout = Layout(**description["layout"])
                monitor._shares = bets.log_shares(monitor._layout)
            monitor._wealth, monitor._recent = tensors.pop("wealth"), RecentRows(**tensors)
        return monitor

    def __repr__(self) -> str:
        return f"Monitor(tolerance={self.tolerance}, alpha={self.alpha}): {self.status}"

    def _audit(self, inclusion: Any) -> tuple[Tensor | None, float | None]:
        """Each sample's weight, and the inclusion probability that has the full stake."""
        if inclusion is None:
            return None, None
        chances = to_float64(to_tensor("inclusion", inclusion))
        if chances.numel() == 0:
            return chances, None
        low, high = float(chances.min()), float(chances.max())
        if not (low > 0 and high <= 1 and low >= (self.least_inclusion or 0) * (1 - 1e-6)):
            raise ValueError(
                f"inclusion must hold probabilities above 0, from least_inclusion ({self.least_inclusion}) to 1, "
                f"but runs from {low:g} to {high:g}. It is each row's chance of being audited, not its weight."
            )
        if chances.ndim == 0:  # An even audit is a smaller stream.
            return None, None
        return 1 / chances, min(low, self.least_inclusion or self._least_seen)

    def _bet(self, factors: Tensor, layout: Layout, n_rows: int, n_units: int) -> None:
        if self._layout is None:
            self._layout, self._shares = layout, bets.log_shares(layout)
            self._wealth = self._wealth.new_full((3, len(self._shares)), -math.inf)
        before = self._n_units + _HORIZON
        fresh = factors.new_tensor(math.log(n_units * _HORIZON / (before * (before + n_units))))
        total, best, start = self._wealth
        start = start.masked_fill(best <= 0, self._n_rows)
        self._wealth = torch.stack([total.logaddexp(fresh) + factors, best.clamp(min=0) + factors, start])
        self._n_rows, self._n_units, level = self._n_rows + n_rows, self._n_units + n_units, self._log_evidence()
        if level >= -math.log(self.alpha):
            richest = int((self._wealth[0] + self._shares).argmax())
            self._alarm, self._cause = True, (bets.described(richest, layout), int(start[richest]))
        self._history.append((self._n_rows, level))
        if len(self._history) > _MOST_HISTORY:  # Keep the highest point of each of 1,024 equal stretches.
            rising = sorted(self._history, key=lambda point: point[1])
            self._history = sorted(
                {point[0] * (_MOST_HISTORY // 2) // self._n_rows: point for point in rising}.values(),
                key=lambda point: point[0],
            )

    def _log_evidence(self) -> float:
        return float((self._wealth[0] + self._shares).logsumexp(0))


_STORED = ("n_rows", "n_units", "least_seen", "largest_group", "history", "notes", "alarm", "cause")


class _Cohort:
    """The sums of one update. `least` is None unless it is an audit."""

    def __init__(self, evidence: Evidence, tolerance: float, least: float | None) -> None:
        self.sampler = Sampler()
        self._evidence, self._tolerance, self._least = evidence, tolerance, least
        self._factors, self._counts = Accumulator(self._log_factors), Accumulator(self._count)
        self._groups: list[tuple[Tensor, Tensor]] = []

    def add(self, block: Block) -> None:
        self._counts.add(block)
        self.sampler.add(block)
        for tile in block.tiles(shrink=16 if block.width <= bets.MOST_CLASSES else 1):
            if not self._evidence.is_grouped:
                self._factors.add(tile)
                continue
            ids, places = self._evidence.groups_of(tile).unique(return_inverse=True)
            gains, weights = self._gains(tile), tile.all_weights().reshape(len(tile), -1).amax(1)
            terms = to_float64(torch.cat([gains.flatten(0, 1), (weights > 0)[None]]))
            self._groups.append(
                (ids, terms.new_zeros(len(terms), len(ids)).index_add_(1, moved(places, terms.device), terms))
            )

    def result(self, largest: int) -> tuple[Tensor, int, int, int]:
        """The bets' log factors, the labelled rows, the independent units, and the largest group so far."""
        counts, factors = self._counts.result(), self._factors.result()
        n_rows, n_soft, n_weighted = (0, 0, 0) if counts is None else map(int, counts.tolist())
        if n_soft:
            raise ValueError("A monitor needs outcomes, but some labels lie between 0 and 1. Pass what happened.")
        if n_weighted and self._least is None:
            raise ValueError("A monitor takes no weights. For an audit pass inclusion=, each row's chance of a label.")
        if not self._groups:
            return torch.empty(0) if factors is None else factors.cpu(), n_rows, n_rows, largest
        ids, places = torch.cat([ids for ids, _ in self._groups]).unique(return_inverse=True)
        parts = torch.cat([sums for _, sums in self._groups], 1).cpu()
        sums = parts.new_zeros(len(parts), len(ids)).index_add_(1, places, parts)
        # Not each group's own mean: its size may depend on its outcomes.
        largest = max(largest, int(sums[-1].max()))
        factors = bets.log_factors((sums[:-1] / largest).unflatten(0, (2, -1)), self._tolerance)
        return factors, n_rows, int(sums[-1].count_nonzero()), largest

    def _gains(self, tile: Block) -> Tensor:
        return bets.gains(tile, self._tolerance, self._least or 1.0)

    def _log_factors(self, tile: Block) -> Tensor:
        return bets.log_factors(self._gains(tile), self._tolerance)

    @staticmethod
    def _count(block: Block) -> Tensor:
        if block.weights is None and not block.soft:
            return constant((len(block), 0, 0), torch.int64, block.scores.device)
        weights = block.all_weights().reshape(len(block), -1)
        soft = (block.labels > 0) & (block.labels < 1) & (weights > 0) if block.soft else weights[:0]
        return torch.stack([flags.count_nonzero() for flags in (weights.amax(1), soft, weights * (weights - 1))])
