"""Watches served predictions, with a false-alarm rate that holds however often it is looked at.

Each of the `bets` is restarted at every batch with a little new capital. For m units that follow n,

    R <- (R + F(n + m) - F(n)) * (the batch's factors),    F(n) = n / (n + 100,000)

The evidence is the bets' weighted mean of R. F adds at most 1 in all, so by Ville's inequality the evidence ever
reaches 1 / alpha with a probability of at most alpha. The richest bet names the change, and the last time that its
CUSUM was at 0 dates it.
"""

import contextlib
import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._core.errors import NoRowsError, NotFittedError, RefusalError, check_number
from torchcal._core.issues import argument, warn, warn_of
from torchcal._core.pickles import DESCRIPTION, TENSORS, public, without
from torchcal._core.precision import HOST, to_float64
from torchcal._data.alignment import plain_names
from torchcal._data.class_names import ClassNames
from torchcal._data.read import read_rows
from torchcal._data.reading import Reading
from torchcal._data.rows import Rows
from torchcal._data.spec import Inputs, Layout, Spec, Task
from torchcal._measures.one_outcome import check_verdict, present_classes
from torchcal._monitor import bets
from torchcal._monitor.cohort import Cohort
from torchcal._monitor.recent_rows import RecentRows, Window
from torchcal._released import monitors as released
from torchcal._storage.array_files import naming_damage
from torchcal._storage.arrays import to_tensor
from torchcal._storage.atomic import PathLike
from torchcal._storage.calibrator_file import read_record, write_calibrator

_VERSION = 1
_STORED = ("n_rows", "n_units", "least_seen", "largest_group", "history", "notes", "alarm", "cause", "seen_classes")
_HORIZON = 100_000
_MOST_HISTORY = 2048
_N_TEMPERATURE_BETS = len(bets.TEMPERATURES) * bets.BETS_EACH
"""They come first, and the bets on a bias after them."""
_FEW_ROWS = 32
"""Fewer cannot show by themselves that they are probabilities."""
_MOST_KEPT = 2**26
"""Bytes. Of a longer update that comes in batches, only sums are kept."""


@public("torchcal.results")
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


@public("torchcal")
class Monitor:
    """Raises an alarm once the labels show that a simple repair would lower the served log loss by over `tolerance`.

    It bets on each of a few repairs. The evidence is the wealth of those bets, which without a fault ever reaches
    1 / alpha with a probability of at most alpha.

    Args:
        tolerance: In nats a row. About 2 / (the rows that the calibrator was fitted on) excuses its own error.
        alpha: The chance of ever raising a false alarm, across resets.
        least_inclusion: For audits, the lowest inclusion probability that a row can have. By default, the lowest seen.
        classes: For labels that are names: the name of each column of scores. For one score, the negative class and
            then the positive one.

    `task`, `inputs`, `class_dim` and `ignore_index` are `Calibrator`'s.

    Guarantee:
        The repairs are T = 0.5, 0.7, 1.4 and 2, and a bias of 1.5 up or down on each class, each blended in at 10% and
        30%. Suppose that, given all earlier rows, none is expected to gain more than `tolerance` on the next. Then the
        bound holds, if predictions were made before their labels, the updates' boundaries ignore the labels, and
        inclusion probabilities are right. The diagnosis and the repair carry no guarantee.

    Audits and groups:
        For an audit the bound is exact if `least_inclusion` is fixed beforehand; by default the lowest since the last
        reset stands in. A group bets its share of the largest group since then, which is exact for groups of one size.
        So one very low inclusion, or one huge group, slows the alarm.

    Refused updates:
        Outputs that look like probabilities need `inputs=`. A DataFrame is read by the column names of the first. An
        update that would raise the alarm for a prior shift is refused if the labels themselves may be the cause: if
        some are NaN and there is no `inclusion`, or if all so far are one class, as with winner-first pairs.

    Many classes:
        Above 256 it tries only temperatures, keeps only sums, and repairs with a `TemperatureScaler`.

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
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        classes: Sequence[Any] | None = None,
    ) -> None:
        self.tolerance = check_number("tolerance", tolerance, allow_zero=True)
        self.alpha = check_number("alpha", alpha)
        self.least_inclusion = None if least_inclusion is None else check_number("least_inclusion", least_inclusion)
        if self.alpha >= 1 or (self.least_inclusion or 0) > 1:
            raise ValueError(
                f"alpha must be below 1 and least_inclusion at most 1, but are {alpha} and {least_inclusion}."
            )
        names = plain_names(ClassNames(classes, None, ignore_index).names)
        self._spec = replace(Spec.checked(task, inputs, class_dim, ignore_index), classes=names)
        self._seen_classes: list[int] | None = []
        """Up to two of the classes that the labels have had. None if that was not recorded from the start."""
        self._n_rows = self._n_units = 0
        self._history: list[tuple[int, float]] = []
        self._shares = torch.empty(0, dtype=torch.float64, device=HOST)
        self._notes: dict[str, Any] = {}
        """What the command line keeps with the state."""
        self.reset()

    @property
    def status(self) -> Status:
        """What the latest `update` returned."""
        evidence = math.exp(min(self._log_evidence(), 700))
        if not self._alarm:
            return Status(False, evidence, None, None, self._n_rows)
        return Status(True, evidence, self._cause[0], self._cause[1], self._n_rows)

    @property
    def history(self) -> list[tuple[int, float]]:
        """(labelled rows, evidence) after each update. Of a long stream, the highest of neighbouring updates."""
        return [(n_rows, math.exp(min(level, 700))) for n_rows, level in self._history]

    def update(self, preds: Any, target: Any = None, inclusion: Any = None, groups: Any = None) -> Status:
        """Add one complete cohort of served outputs and their labels. If it is refused, nothing changes.

        Args:
            target: The labels. Rows whose label is NaN, as one that has not arrived, are left out with a warning.
            inclusion: For an audited sample, each sample's probability of having been labelled. One number says that
                every sample had the same.
            groups: An id for each sample. Rows that share one may depend on each other, and must come in one update.
                By default each image or text is a group.

        Returns:
            The new `Status`.
        """
        weights, least = self._audit(inclusion)
        cohort = Cohort(self.tolerance, least, self._largest_group)
        unlabelled: list[Tensor] = []
        reading = Reading(weights, "sampling", groups, classes=self._spec.classes, max_memory=_MOST_KEPT)
        reading = reading._replace(on_unlabelled=unlabelled.append)
        recent = None
        with contextlib.suppress(NoRowsError), read_rows(preds, target, self._spec, reading, cohort.summary) as rows:
            n_batches = len(unlabelled)  # A later pass would count them again.
            self._check_outputs(rows)
            cohort.settle(rows)
            recent = self._recent.extended(RecentRows.of(rows, self._n_rows), self._n_rows + cohort.n_rows)
            del unlabelled[n_batches:]
        n_unlabelled = int(sum(unlabelled))

        # A copy takes the update, so that a refusal leaves this monitor as it was.
        updated = copy.copy(self)
        if recent is not None:
            if cohort.n_rows < _FEW_ROWS:
                recent.refuse_probabilities(rows.spec)
            updated._remember(rows, recent, cohort, least)
            updated._bet(cohort.factors, rows.layout, cohort.n_rows, cohort.n_units)
            if updated._alarm and not self._alarm:
                updated._check_alarm(n_unlabelled if inclusion is None else 0, cohort.n_rows)
        if n_unlabelled:
            text = (
                f"{n_unlabelled:,} labels are NaN, and were left out. If whether a label has arrived depends on the "
                "outcome, wait until the cohort is complete."
            )
            warn("missing_labels", text)
        vars(self).update(vars(updated))
        return self.status

    def repair(self) -> Calibrator:
        """A bare calibrator to put after what was served. Call `reset` once it is in use.

        It is fitted on the rows since the change, or with no alarm since the last reset: the latest 4,000 or so.
        It is a `VectorScaler`, and so a temperature unless those rows show more.
        """
        if not self._recent.pieces:
            raise NotFittedError("There are no rows to fit a repair on: call update first, and repair before reset.")
        return self._recent.whole().fitted(self.status.since or 0, self._spec)

    def reset(self) -> None:
        """Forget the evidence and the rows, as after a repair. The counts go on, so that alpha holds across resets."""
        self._wealth = torch.full((3, len(self._shares)), -math.inf, dtype=torch.float64, device=HOST)
        """Of each bet: log R, its CUSUM, and the row at which that last left 0."""
        self._alarm = False
        self._cause = ("", 0)
        """The change, and the row at which it began."""
        self._recent = Window()
        self._least_seen = 1.0
        """The lowest inclusion probability."""
        self._largest_group = 1

    def save(self, path: PathLike) -> None:
        """Write the whole state, atomically and with no pickle."""
        write_calibrator(path, self._description(), self._tensors())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """A monitor that goes on exactly as the saved one would have."""
        description, tensors = read_record(path, "monitor", _VERSION)
        with naming_damage(Path(path)):
            monitor = cls(**description["settings"])
            monitor._restore(*released.upgraded_monitor(description, tensors))
        return monitor

    def _description(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "kind": "monitor",
            "settings": {name: getattr(self, name) for name in ("tolerance", "alpha", "least_inclusion")},
            **self._spec.description(),
            "state": {name: getattr(self, f"_{name}") for name in _STORED},
        }

    def _tensors(self) -> dict[str, Tensor]:
        return {"wealth": self._wealth, **vars(self._recent.whole())}

    def _restore(self, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._spec = Spec.described(description)
        for name in _STORED:
            setattr(self, f"_{name}", description["state"][name])
        if self._spec.layout is not None:
            self._shares = bets.log_shares(self._spec.layout)
        self._wealth = tensors["wealth"]
        self._recent = Window().extended(RecentRows(**without(tensors, ["wealth"])), self._n_rows)

    def __getstate__(self) -> dict[str, Any]:
        attributes = without(vars(self), ["_spec", "_wealth", "_recent", *(f"_{name}" for name in _STORED)])
        return attributes | {DESCRIPTION: self._description(), TENSORS: self._tensors()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = released.upgraded_monitor_pickle(state)
        vars(self).update(without(state, [DESCRIPTION, TENSORS]))
        self._restore(state[DESCRIPTION], state[TENSORS])

    def __copy__(self) -> Self:
        """Each update makes one, so it does without the description."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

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

    def _check_outputs(self, rows: Rows) -> None:
        warn_of(*rows.signs.issues(rows.spec))
        if self._spec.layout is not None and rows.spec.inputs != self._spec.inputs:
            raise RefusalError(
                "probabilities",
                f"These outputs are stored as {rows.spec.inputs!r}, but the monitor was begun on "
                f"{self._spec.inputs!r}. Give it the same kind each time, or begin another.",
            )

    def _check_alarm(self, n_unlabelled: int, n_rows: int) -> None:
        """Refuse a new alarm that may be about the labels, and not the model."""
        check_verdict(self._seen_classes or (), lambda: self._recent.whole().has_mistakes(self._spec))
        # Leaving out a share of the rows, however they are chosen, wins a repair about that many nats a row at most.
        if n_unlabelled > self.tolerance * n_rows and self._richest_bet() >= _N_TEMPERATURE_BETS:
            raise RefusalError(
                "incomplete_labels",
                f"These rows would raise the alarm ({self._cause[0]}), but {n_unlabelled:,} labels are NaN, and that "
                "alone does so if one outcome arrives sooner than another. Wait until the cohort is complete. If "
                f"labels are missing whatever the outcome, pass {argument('inclusion')}, each row's chance of one.",
            )

    def _remember(self, rows: Rows, recent: Window, cohort: Cohort, least: float | None) -> None:
        """All but the bets."""
        if self._spec.layout is None:
            self._spec = replace(self._spec, layout=rows.layout, inputs=rows.spec.inputs)
            self._shares = bets.log_shares(rows.layout)
            self._wealth = self._wealth.new_full((3, len(self._shares)), -math.inf)
        self._spec = replace(self._spec, **rows.spec.names())
        self._recent = recent
        self._least_seen = min(self._least_seen, least or 1.0)
        self._largest_group = cohort.largest
        if self._seen_classes is not None:
            self._seen_classes = sorted({*self._seen_classes, *present_classes(rows)})[:2]

    def _richest_bet(self) -> int:
        return int((self._wealth[0] + self._shares).argmax())

    def _bet(self, factors: Tensor, layout: Layout, n_rows: int, n_units: int) -> None:
        before = self._n_units + _HORIZON
        new_capital = factors.new_tensor(math.log(n_units * _HORIZON / (before * (before + n_units))))  # F's rise.
        total, cusum, start = self._wealth
        start = start.masked_fill(cusum <= 0, self._n_rows)
        self._wealth = torch.stack([total.logaddexp(new_capital) + factors, cusum.clamp(min=0) + factors, start])
        self._n_rows += n_rows
        self._n_units += n_units

        level = self._log_evidence()
        if level >= -math.log(self.alpha):
            richest = self._richest_bet()
            self._alarm = True
            self._cause = (bets.described(richest, layout), int(start[richest]))
        self._history = [*self._history, (self._n_rows, level)]  # A new list, since a copy shares the old one.
        if len(self._history) > _MOST_HISTORY:
            self._history = _thinned(self._history, self._n_rows)

    def _log_evidence(self) -> float:
        return float((self._wealth[0] + self._shares).logsumexp(0))


def _thinned(history: list[tuple[int, float]], n_rows: int) -> list[tuple[int, float]]:
    """The highest point of each of 1,024 equal stretches."""
    highest = {}
    for point in sorted(history, key=lambda point: point[1]):
        highest[point[0] * (_MOST_HISTORY // 2) // n_rows] = point
    return sorted(highest.values(), key=lambda point: point[0])
