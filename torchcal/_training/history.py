"""What the callback remembers: every fit and the weights that it was made on, stored as plain values."""

import copy
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.loading import restored
from torchcal._calibrators.temperature import TemperatureScaler
from torchcal._core.errors import warn
from torchcal._core.ranks import Ranks
from torchcal._data.layout import Contract, Inputs, Layout
from torchcal._data.outputs import Output
from torchcal._training.capture.logit_source import LogitSource
from torchcal._training.capture.module_outputs import Shapes
from torchcal._training.epochs import WORST_SCORES, Epoch, Scored

FORMAT = "torchcal.CalibrationCallback"
_VERSION = 2


@dataclass(frozen=True)
class Fit:
    entry: dict[str, Any]
    """As in `CalibrationCallback.history`."""
    weights: str | None
    """The fingerprint of the parameters; None where they are sharded over ranks."""
    scored: bool
    """If not, the entry only carries the previous T along."""
    method: str = "temperature"
    """Of the entry's "after" figures."""

    @property
    def temperature(self) -> float:
        return float(self.entry["temperature"])


@dataclass(frozen=True)
class Subject:
    """What T was fitted on, as far as a calibrator around the model needs to know."""

    source: str
    inputs: Inputs
    ignore_index: int | None
    layout: Layout
    module: str | None
    forward_differs: bool
    output: Output = None
    example: Shapes | None = None
    head: str | None = None


@dataclass
class FitLog:
    prefix: str
    history: list[Fit] = field(default_factory=list)
    latest: Fit | None = None
    """The last of the history, unless a stand-alone validation came since."""
    subject: Subject | None = None
    map: dict[str, Any] | None = None
    """The description and tensors of the last calibrator that was no temperature, and the fit that it belongs to."""
    output: Output = None
    """Where the user said that the logits lie."""

    def record(
        self,
        scored: Scored | None,
        logit_source: LogitSource,
        weights: str | None,
        when: dict[str, Any],
        training: bool,
    ) -> dict[str, Any]:
        """Remember a validation, and give its entry. `when` holds its epoch and step."""
        entry = {
            **when,
            **self.entry_for(None if scored is None else scored.temperature, training),
            **(WORST_SCORES if scored is None else scored.scores()),
            "converged": scored is not None and scored.problem is None,
        }
        self.latest = Fit(entry, weights, scored is not None)
        if scored is not None:
            contract, layout = logit_source.contract, logit_source.layout or scored.layout
            found = (
                logit_source.module,
                logit_source.forward_differs,
                logit_source.output,
                logit_source.example,
                logit_source.head,
            )
            self.subject = Subject(logit_source.description, contract.inputs, contract.ignore_index, layout, *found)
            if (calibrator := scored.calibrator) is not None:
                self.latest = replace(self.latest, method=calibrator._kind)
                tensors = {name: values.cpu() for name, values in calibrator._fitted_values().items()}
                self.map = {"description": calibrator._description(), "tensors": tensors, "fit": asdict(self.latest)}
        if training or not self.history:
            self.history.append(self.latest)
        return entry

    def usable_fit(self, weights: str | None) -> Fit | None:
        """The scored fit on these weights, if its calibrator is still held."""
        own = self.fit_on(weights)
        if own is None or not own.scored:
            return None
        is_held = own.method == "temperature" or (self.map is not None and self.map["fit"]["entry"] == own.entry)
        return own if is_held else None

    def fit_to_apply(self, weights: str | None, remedy: str) -> Fit | None:
        """That of these weights, or else the last, with a warning. None if there is none."""
        if (own := self.usable_fit(weights)) is not None:
            self.latest = own
            return own
        if (last := self.last_scored()) is not None:
            what = "temperature" if last.method == "temperature" else "calibrator"
            warn(
                f"The {what} is stale: it was fitted at step {last.entry['step']}, on other weights than those "
                f"now in use. {remedy}"
            )
        return last

    def test_epoch(self, fit: Fit | None, ranks: Ranks, n_bins: int) -> Epoch:
        """One that applies a fit, or with None T = 1."""
        if fit is None or fit.method == "temperature":
            return Epoch(ranks, n_bins, 1.0 if fit is None else fit.temperature)
        return Epoch(ranks, n_bins, fit.temperature, calibrator=self.calibrator_of(fit))

    def calibrator_of(self, fit: Fit) -> Calibrator:
        """A new, bare one that takes the logits in the shape in which the module gives them."""
        assert self.subject is not None
        layout = self.subject.layout
        with torch.inference_mode(False):
            if fit.method == "temperature" or self.map is None:
                calibrator: Calibrator = TemperatureScaler(temperature=fit.temperature)
            else:
                calibrator = restored(self.map["description"], self.map["tensors"])
        if calibrator._layout is not None and calibrator._layout.n_classes < layout.n_classes:
            layout = Layout("binary", 1)  # The step flattened its labels, so one map serves them all.
        # The class count shows the class axis where the step flattened its logits.
        contract = Contract(layout.task, self.subject.inputs, layout.class_dim, self.subject.ignore_index)
        calibrator._expect(contract, layout)
        calibrator.output = self.output if self.subject.module is None else self.subject.output
        return calibrator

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
    def from_state(state: Mapping[str, Any]) -> "FitLog":
        if state.get("format") != FORMAT:
            raise ValueError(f"This is not the state of a CalibrationCallback: its keys are {list(state)}.")
        if state.get("version") not in (1, _VERSION):
            raise ValueError(
                f"The callback's state has format version {state.get('version')!r}, but this torchcal reads versions "
                f"up to {_VERSION}. Upgrade torchcal."
            )

        def fit(stored: Mapping[str, Any]) -> Fit:
            return Fit(dict(stored["entry"]), stored["weights"], stored["scored"], stored.get("method", "temperature"))

        try:
            subject = state["subject"] and Subject(
                **{**state["subject"], "layout": Layout(**state["subject"]["layout"])}
            )
            latest = state["latest"] and fit(state["latest"])
            return FitLog(
                state["prefix"],
                list(map(fit, state["history"])),
                latest,
                subject,
                state.get("map"),
                state.get("output"),
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"The callback's state is damaged: {error!r}.") from error


def split_template(calibrator: Calibrator | None, contract: Contract) -> tuple[Calibrator | None, Contract, Output]:
    """A copy of what is to be fitted beside the temperature, the contract that both declare, and its `output`."""
    if calibrator is None:
        return None, contract, None
    if not isinstance(calibrator, Calibrator):
        raise TypeError(f"calibrator must be an instance such as torchcal.VectorScaler(), but is {calibrator!r}.")
    if calibrator.model is not None:
        raise ValueError("calibrator must wrap no model, since it is given the logits of each validation.")
    for name, value in asdict(calibrator._contract).items():
        if value != getattr(Contract, name):
            if getattr(contract, name) not in (value, getattr(Contract, name)):
                raise ValueError(f"{name} is {getattr(contract, name)!r} here, but {value!r} in the calibrator.")
            contract = replace(contract, **{name: value})
    return None if isinstance(calibrator, TemperatureScaler) else copy.deepcopy(calibrator), contract, calibrator.output


class BiasNotice:
    """Says once that a temperature is not enough. Only a late validation shows that: nets start out biased."""

    def __init__(self) -> None:
        self.is_said = False
        self._last: str | None = None

    def note(self, scored: Scored | None, is_final: bool) -> None:
        self._last = None if scored is None else scored.bias
        if is_final:
            self.say()

    def say(self) -> None:
        if self._last is not None and not self.is_said:
            self.is_said = True
            warn(self._last)


_VALUES_PER_TENSOR = 64


def fingerprint(parameters: Iterable[Tensor]) -> str:
    """A hash of evenly spaced values of each tensor, as float32, so that device and widening do not change it.

    Checkpoints store it, so its definition is part of their format.
    """
    flat = (values.detach().reshape(-1) for values in parameters if not is_lazy(values) and not values.is_meta)
    samples = [values[:: (len(values) // _VALUES_PER_TENSOR) | 1].real.float() for values in flat]
    if not samples:
        return ""
    joined = torch.cat([sample.to(samples[0].device) for sample in samples]).nan_to_num()
    return hashlib.sha256(joined.cpu().numpy().astype("<f4").tobytes()).hexdigest()[:16]


Ledger = FitLog
"""The name that pickles of version 0.1.0 hold."""
