"""What the callback remembers: every fit and the weights that it was made on, stored as plain values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torchcal._data.layout import Inputs, Layout

FORMAT = "torchcal.CalibrationCallback"
_VERSION = 1


@dataclass(frozen=True)
class Fit:
    entry: dict[str, Any]
    """As in `CalibrationCallback.history`."""
    weights: str | None
    """The fingerprint of the parameters; None where they are sharded over ranks."""
    scored: bool
    """If not, the entry only carries the previous T along."""

    @property
    def temperature(self) -> float:
        return float(self.entry["temperature"])


@dataclass(frozen=True)
class Subject:
    """What T was fitted on, as far as a calibrator round the model needs to know."""

    source: str
    inputs: Inputs
    ignore_index: int | None
    layout: Layout
    module: str | None
    forward_differs: bool


@dataclass
class Ledger:
    prefix: str
    history: list[Fit] = field(default_factory=list)
    latest: Fit | None = None
    """The last of the history, unless a stand-alone validation came since."""
    subject: Subject | None = None

    def fits(self) -> list[Fit]:
        """The latest first."""
        return [*filter(None, [self.latest]), *reversed(self.history)]

    def last_scored(self) -> Fit | None:
        return next((fit for fit in self.fits() if fit.scored), None)

    def fit_on(self, weights: str | None) -> Fit | None:
        """The latest fit on these weights, scored if any is. Unknown weights are taken to be the latest."""
        matches = [fit for fit in self.fits() if fit.weights == weights or None in (weights, fit.weights)]
        return next((fit for fit in matches if fit.scored), next(iter(matches), None))

    def entry_for(self, temperature: float | None, training: bool) -> dict[str, float]:
        """T and its drifts. Without a new T, the previous one stands."""
        known = [fit.temperature for fit in self.history if fit.scored]
        last = self.last_scored()
        if last is not None and not (training and known):
            known.append(last.temperature)
        if temperature is None:
            temperature = known[-1] if known else 1.0
        known = known or [temperature]
        return {"temperature": temperature, "drift": temperature - known[-1], "drift_total": temperature - known[0]}

    def to_state(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": _VERSION, **asdict(self)}

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> "Ledger":
        if state.get("format") != FORMAT:
            raise ValueError(f"This is not the state of a CalibrationCallback: its keys are {list(state)}.")
        if state.get("version") != _VERSION:
            raise ValueError(
                f"The callback's state has format version {state.get('version')!r}, but this torchcal reads version "
                f"{_VERSION}. Upgrade torchcal."
            )

        def fit(stored: Mapping[str, Any]) -> Fit:
            return Fit(dict(stored["entry"]), stored["weights"], stored["scored"])

        try:
            subject = state["subject"] and Subject(
                **{**state["subject"], "layout": Layout(**state["subject"]["layout"])}
            )
            latest = state["latest"] and fit(state["latest"])
            return Ledger(state["prefix"], list(map(fit, state["history"])), latest, subject)
        except (KeyError, TypeError) as error:
            raise ValueError(f"The callback's state is damaged: {error!r}.") from error
