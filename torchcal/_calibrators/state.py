"""A module whose fitted values survive `state_dict`, `.to()` and a file without knowing their shapes first."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchcal._core.errors import NotFittedError
from torchcal._core.pickles import DESCRIPTION, without
from torchcal._core.precision import HOST, keeping_precision, moved, widest_dtype
from torchcal._data.spec import Spec
from torchcal._fitting.solution import FitResult
from torchcal._kernels.backends import ReadyMap
from torchcal._released import calibrators as released
from torchcal._storage.calibrator_file import FORMAT_VERSION, check_version

_EXTRA_STATE = "_extra_state"
_MOST_SHOWN = 5


class FittedMap(nn.Module):
    _kind: ClassVar[str]
    """The name under which the map is stored."""
    _parameter_names: ClassVar[tuple[str, ...]]
    _setting_names: ClassVar[tuple[str, ...]] = ()
    """Constructor arguments beyond `Calibrator`'s, kept as attributes of plain values."""
    _described: ClassVar[tuple[str, ...]] = ("_spec", "_result", "_mask_depth", "_covariance", "_dtype", "_fitted_by")
    """The attributes that `_restore` sets. A pickle holds the `_description` in their place."""
    _real: SimpleNamespace
    _ready_map: tuple[Spec | None, ReadyMap | None] = (None, None)
    """The quick form of the map, if it has one, and the spec that it was made for."""
    output: str | int | None = None
    notes: str | None = None
    """Your own text, such as which data and which model it was fitted on. It is saved with the map."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self._spec = spec
        self._result: FitResult | None = None
        self._mask_depth = math.inf
        """A logit that lies farther below its row's top is a mask."""
        self._covariance: Any = None
        """`Solution.covariance`, as lists. It is no buffer, since `forward` never needs it."""
        self._dtype: str | None = None
        """Of the outputs that it was fitted on."""
        self._fitted_by: str | None = None
        with torch.inference_mode(False):
            for name in self._parameter_names:
                super().register_buffer(name, torch.empty(0, dtype=torch.float64, device=HOST))
        self._remember_values()

    @property
    def is_fitted(self) -> bool:
        """Whether the map has values, from a fit, a file or its arguments."""
        return all(values.numel() > 0 for values in self._parameter_values().values())

    @property
    def result(self) -> FitResult:
        """How the last fit went."""
        if self._result is None:
            raise NotFittedError(f"This {type(self).__name__} has no result: call fit first.")
        return self._result

    def __dir__(self) -> list[str]:
        # torch.jit.trace reads every listed attribute, and a map that was given its values has no result.
        names = super().__dir__()  # type: ignore[no-untyped-call]
        return [name for name in names if name != "result" or self._result is not None]

    @property
    def provenance(self) -> dict[str, Any]:
        """The version of "torchcal" that fitted the map, its "rows", its "result" and your "notes"; None if unknown."""
        result = self._result and asdict(self._result)
        return {
            "torchcal": self._fitted_by,
            "rows": result and result["n_samples"],
            "result": result,
            "notes": self.notes,
        }

    def extra_repr(self) -> str:
        changed = self._spec.arguments(only_changed=True)
        if self.output is not None:
            changed["output"] = self.output
        shown = [f"{name}={value!r}" for name, value in (self._settings() | changed).items()]
        if not self.is_fitted:
            return ", ".join([*shown, "not fitted"])
        return ", ".join(shown if self._home().type == "meta" else [*self._shown_values(), *shown])

    def _shown_values(self) -> list[str]:
        """The few numbers of each parameter, or else its shape."""

        def shown(values: Tensor) -> str:
            if values.numel() > _MOST_SHOWN or values.squeeze().ndim > 1:
                return f"<{' x '.join(map(str, values.shape))} values>"
            numbers = ", ".join(f"{value:.4g}" for value in values.flatten().tolist())
            return f"[{numbers}]" if values.ndim else numbers

        return [f"{name.lstrip('_')}={shown(values)}" for name, values in self._parameter_values().items()]

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names}

    def _parameter_values(self) -> dict[str, Tensor]:
        buffers = self._buffers  # Faster than getattr, which still finds a value that was made a Parameter.
        values = {}
        for name in self._parameter_names:
            found = buffers.get(name)
            values[name] = getattr(self, name) if found is None else found
        return values

    def _fitted_values(self) -> dict[str, Tensor]:
        values = self._parameter_values()
        for part in values.values():
            if not part.numel():
                raise NotFittedError(f"This {type(self).__name__} is not fitted: call fit, or load a saved one.")
        return values

    def _remember_values(self) -> None:
        """torch.export swaps the buffers for fakes. It leaves an object of an unknown type alone."""
        vars(self).update(_real=SimpleNamespace(**self._buffers), _ready_map=(None, None))

    def _stand_for_ours(self, fakes: Mapping[str, Any]) -> bool:
        """Whether these are torch.export's fakes of the remembered values, and not of others put in their place."""
        real = vars(self._real)
        return all(
            name in real
            and hasattr(fake, "fake_mode")
            and fake.fake_mode.fake_tensor_converter._get_memo(real[name]) is fake
            for name, fake in fakes.items()
        )

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        self._remember_values()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return without(state, ("_real", "_ready_map", *self._described)) | {DESCRIPTION: self._description()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = released.upgraded_pickle(state, self._kind)
        super().__setstate__(without(state, [DESCRIPTION]))  # type: ignore[no-untyped-call]
        self._restore(state[DESCRIPTION])
        self._remember_values()

    def _home(self) -> torch.device:
        """Where fitted values belong, unless a fit knows better."""
        return self._parameter_values()[self._parameter_names[0]].device

    def _adopt(self, parameters: Mapping[str, Tensor], device: torch.device | None = None) -> None:
        device = device or self._home()
        device = HOST if device.type == "meta" else device
        # Tensors made under inference mode would break a later backward pass.
        with torch.inference_mode(False):
            copies = {
                name: moved(parameters[name].detach().cpu().to(widest_dtype(device), copy=True), device)
                for name in self._parameter_names
            }
        self._buffers.update(copies)
        self._remember_values()

    def _description(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "kind": self._kind,
            **self._spec.description(),
            "settings": self._settings(),
            "result": None if self._result is None else asdict(self._result),
            "mask_depth": None if self._mask_depth == math.inf else self._mask_depth,
            "covariance": self._covariance,
            "dtype": self._dtype,
            "output": self.output,
            "fitted_by": self._fitted_by,
            "notes": None if self.notes is None else str(self.notes),
        }

    def _restore(self, description: Mapping[str, Any]) -> None:
        check_version(description["version"])
        if description["kind"] != self._kind:
            raise ValueError(f"This state is of a {description['kind']} calibrator, not a {type(self).__name__}.")
        result = description["result"] and FitResult(**description["result"])
        settings = {name: value for name, value in description["settings"].items() if name in self._setting_names}
        self.__dict__.update(settings, _spec=Spec.described(description), _result=result)
        self._mask_depth = description["mask_depth"] or math.inf
        self._covariance = description["covariance"]
        self._dtype = description["dtype"]
        self._fitted_by = description["fitted_by"]
        self.notes = description["notes"]
        if description["output"] is not None:
            self.output = description["output"]

    def get_extra_state(self) -> Tensor:
        return _as_bytes(self._description())

    def set_extra_state(self, state: Tensor) -> None:
        self._restore(_from_bytes(state))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + _EXTRA_STATE in state_dict:
            state_dict = state_dict | self._upgraded_entries(state_dict, prefix)
        keys = [prefix + name for name in (*self._parameter_names, _EXTRA_STATE)]
        if all(key in state_dict for key in keys):
            # torch copies each value into its buffer, so the buffers need their shapes first.
            self.set_extra_state(state_dict[prefix + _EXTRA_STATE])
            self._adopt({name: state_dict[prefix + name] for name in self._parameter_names})
        elif any(key in state_dict for key in keys):
            absent = [key for key in keys if key not in state_dict]
            raise ValueError(f"The state dict lacks {absent}, so it is not that of a {type(self).__name__}.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._adopt(self._parameter_values())  # With assign=True the buffers are now the caller's, in any dtype.

    def _upgraded_entries(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        own = {name: state_dict[prefix + name] for name in self._parameter_names if prefix + name in state_dict}
        description, tensors = released.upgraded(_from_bytes(state_dict[prefix + _EXTRA_STATE]), own)
        entries = tensors | {_EXTRA_STATE: _as_bytes(description)}
        return {prefix + name: values for name, values in entries.items()}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for child in self.children() if recurse else ():
            child._apply(fn)
        super()._apply(keeping_precision(fn), recurse=False)  # type: ignore[no-untyped-call]
        self._remember_values()
        return self


def _as_bytes(description: Mapping[str, Any]) -> Tensor:
    """safetensors and weight averagers take only tensors."""
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8, device=HOST)


def _from_bytes(state: Tensor) -> dict[str, Any]:
    description: dict[str, Any] = json.loads(bytes(state.to(torch.uint8).tolist()))
    return description
