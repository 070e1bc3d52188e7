"""Tells whether a model still has the weights that a temperature was fitted on."""

import hashlib
import inspect
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchcal._core.sharded import gathered

_VALUES_PER_TENSOR = 64
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
"""What torch.compile and activation checkpointing add to the name of a module."""


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """A hash of evenly spaced values of each tensor, as float32, so that device and widening do not change it.

    Checkpoints store it, so its definition is part of their format.
    """
    samples = [_sample(values) for values in tensors if not is_lazy(values) and not values.is_meta]
    if not samples:
        return ""
    joined = torch.cat([sample.to(samples[0].device) for sample in samples])
    return hashlib.sha256(joined.cpu().numpy().astype("<f4").tobytes()).hexdigest()[:16]


def _sample(values: Tensor) -> Tensor:
    flat: Tensor = gathered(values).detach().reshape(-1)
    return flat[:: (len(flat) // _VALUES_PER_TENSOR) | 1].real.float().nan_to_num()


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """Those that may decide the outputs, such as a batch norm's statistics.

    Scalars and integers are counters. A loss's do not count, and of the root's own only those that its forward names.
    """
    in_forward = getattr(getattr(inspect.unwrap(type(model).forward), "__code__", None), "co_names", ())
    return {
        plain_name(f"{prefix}.{name}".removeprefix(".")): values
        for prefix, module in model.named_modules()
        for name, values in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
        and not type(module).__name__.endswith("Loss")
        and (module is not model or name in in_forward)
        and not (is_lazy(values) or values.is_meta or values.is_sparse)
        and values.is_floating_point()
        and values.ndim > 0
    }


def weights_key(model: nn.Module, tallies: Collection[str] = (), stored: Mapping[str, Tensor] | None = None) -> str:
    """The fingerprints of the parameters and of the buffers but `tallies`, with the `stored` values where given."""
    known = {plain_name(name): values for name, values in (stored or {}).items()}
    parameters = (known.get(plain_name(name), values) for name, values in model.named_parameters())
    buffers = (known.get(name, values) for name, values in buffers_of(model).items() if name not in tallies)
    return f"{fingerprint(parameters)}+{fingerprint(buffers)}"


def are_same(first: str | None, second: str | None) -> bool:
    """Unknown weights match any. The keys of older checkpoints cover only the parameters."""
    if first is None or second is None:
        return True
    return all(ours == theirs for ours, theirs in zip(first.split("+"), second.split("+"), strict=False))


class BufferWatch:
    """Finds the buffers that a validation step changes: they hold its tallies, and not the model."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._before = model, {name: _sample(values) for name, values in buffers_of(model).items()}

    def changed(self) -> list[str]:
        now = {name: _sample(values) for name, values in buffers_of(self._model).items()}
        alike = [name for name, values in self._before.items() if name in now and now[name].shape == values.shape]
        flags = [(now[name] == self._before[name]).all().to(now[alike[0]].device) for name in alike]
        steady = torch.stack(flags).tolist() if flags else []  # One wait for a GPU.
        return sorted(now.keys() - {name for name, is_steady in zip(alike, steady, strict=True) if is_steady})
