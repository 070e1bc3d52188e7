"""Runs a user's model without changing it: its device, its mode and the random state."""

import contextlib
import copy
import inspect
import itertools
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcal._core.errors import first_few
from torchcal._core.issues import Issue, refusal
from torchcal._data.spec import Spec

Modes = list[tuple[nn.Module, bool]]


@dataclass
class _Borrowed:
    """A model that is in eval mode for now."""

    modes: Modes = field(default_factory=list)
    n_users: int = 0


_MODE_LOCK = threading.RLock()
_borrowed: dict[int, _Borrowed] = {}


def check_model(model: "nn.Module | torch.export.ExportedProgram | None") -> nn.Module | None:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be an nn.Module or None, but is a {type(model).__name__}.")
    return model


def spec_for(model: nn.Module | None, spec: Spec) -> Spec:
    """A Hugging Face multilabel model's labels may happen to be one-hot, and would then pass for soft labels."""
    is_multilabel = getattr(getattr(model, "config", None), "problem_type", None) == "multi_label_classification"
    return replace(spec, task=spec.task or "multilabel") if is_multilabel else spec


def label_that_loss_ignores(model: nn.Module | None) -> int | None:
    """That of a Hugging Face segmentation model. The config of its classifier has one too, which no loss uses."""
    for module in () if model is None else model.modules():
        if type(module).__name__.endswith("ForSemanticSegmentation"):
            return getattr(module.config, "semantic_loss_ignore_index", None)
    return None


def names_argument(model: nn.Module | None, name: Any) -> bool:
    """Whether the model's `forward` has a parameter of this name."""
    if model is None or isinstance(model, torch.jit.ScriptModule):
        return False
    return name in inspect.signature(getattr(model, "module", model).forward).parameters


def device_of(model: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)


def batch_on(value: Any, device: torch.device | None) -> Any:
    """The batch on the model's device. Containers that need no change are passed on as they are."""
    if device is None:
        return value
    if isinstance(value, Tensor):
        return value.to(device)
    if callable(getattr(value, "to", None)):  # BatchEncoding, PackedSequence and graphs know best; some work in place.
        return copy.copy(value).to(device)
    if isinstance(value, Mapping):
        items = {key: batch_on(item, device) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in items) else items
    if isinstance(value, tuple | list):
        parts = [batch_on(item, device) for item in value]
        if any(new is not old for new, old in zip(parts, value, strict=True)):
            return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def save_random_state() -> Callable[[], None]:
    """A function that puts the global generators back as they are now.

    It does so only while no other thread is at work, since that thread's random numbers would then repeat.
    """
    python_state, numpy_state, was_alone = random.getstate(), np.random.get_state(), _is_only_thread()
    generators = (torch.default_generator, *torch.cuda.default_generators)
    states = [generator.get_state() for generator in generators]

    def restore() -> None:
        if was_alone and _is_only_thread():
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    return restore


def _is_only_thread() -> bool:
    """Daemons do not count: notebooks, progress bars and loaders all keep some."""
    return all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate())


def mode_issues(model: nn.Module) -> list[Issue]:
    if not (switched_on := _layers_left_training(model)):
        return []
    text = (
        f"The model is in eval mode but for some layers ({first_few(switched_on, 3)}), so how it will be served is "
        "unclear. Call model.eval(). For MC dropout, use fit_logits((model(x), y) for x, y in loader), and call the "
        "calibrator itself."
    )
    return [refusal("layers_in_training", text)]


def _layers_left_training(model: nn.Module) -> list[str]:
    """In a model in eval mode, the dropout and batch norm layers that are in training mode, and compute otherwise."""
    return [
        name
        for name, layer in ([] if getattr(model, "training", False) else model.named_modules())
        if getattr(layer, "training", False)
        and (
            (isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0)
            or (isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats)
        )
    ]


@contextlib.contextmanager
def in_eval_mode(model: nn.Module | None) -> Iterator[None]:
    """Afterwards every submodule has its own mode again."""
    if model is None:
        yield
    elif torch.compiler.is_compiling():  # It cannot trace a lock.
        modes = _switch_to_eval(model)
        try:
            yield
        finally:
            _restore_modes(modes)
    else:
        _borrow(model)
        try:
            yield
        finally:
            _give_back(model)


def run_in_eval_mode(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a model as it is served. One that is in eval mode runs as its user has set it, as for MC dropout."""
    is_borrowed = not torch.compiler.is_compiling() and id(model) in _borrowed
    is_exported = isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints")
    if is_exported or not (getattr(model, "training", False) or is_borrowed):
        return model(*args, **kwargs)
    with in_eval_mode(model):
        return model(*args, **kwargs)


def _borrow(model: nn.Module) -> None:
    with _MODE_LOCK:
        borrowed = _borrowed.setdefault(id(model), _Borrowed())
        if borrowed.n_users == 0:
            borrowed.modes = _switch_to_eval(model)
        borrowed.n_users += 1


def _give_back(model: nn.Module) -> None:
    """Of threads that share a model, the last to leave restores its modes."""
    with _MODE_LOCK:
        borrowed = _borrowed[id(model)]
        borrowed.n_users -= 1
        if borrowed.n_users == 0:
            _restore_modes(borrowed.modes)
            del _borrowed[id(model)]


def _switch_to_eval(model: nn.Module) -> Modes:
    """Gives the modes that its submodules had. A frozen or an exported model has none to switch."""
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    if any(training for _, training in modes):
        set_mode(model, training=False)
    return modes


def set_mode(model: nn.Module, training: bool) -> None:
    """A frozen or an exported model runs as it was traced, and has no mode to set."""
    if hasattr(model, "training"):
        with contextlib.suppress(NotImplementedError):
            model.train(training)


def _restore_modes(modes: Modes) -> None:
    for module, training in modes:
        if module.training != training:
            module.train(training)  # Some layers merge weights or fill caches in eval mode, and undo that here.
            module.training = training


@contextlib.contextmanager
def preserving_state(model: nn.Module | None) -> Iterator[None]:
    """Evaluate without gradients, then put back every submodule's mode and the global random state.

    Never yield from inside it: an abandoned generator would leave it at some arbitrary later time.
    """
    restore_random_state = save_random_state()
    try:
        with torch.no_grad(), in_eval_mode(model):
            yield
    finally:
        restore_random_state()
