"""Runs a user's model without changing it: its device, its mode and the random state."""

import contextlib
import copy
import itertools
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcal._core.errors import first_few
from torchcal._core.issues import Issue
from torchcal._data.spec import Spec


def check_model(model: nn.Module | None) -> nn.Module | None:
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be an nn.Module or None, but is a {type(model).__name__}.")
    return model


def spec_for(model: nn.Module | None, spec: Spec) -> Spec:
    """A Hugging Face multilabel model's labels may happen to be one-hot, and would then pass for soft labels."""
    is_multilabel = getattr(getattr(model, "config", None), "problem_type", None) == "multi_label_classification"
    return replace(spec, task=spec.task or "multilabel") if is_multilabel else spec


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
        f"The model is in eval mode but for some layers ({first_few(switched_on, 3)}), as for MC dropout. The fit, "
        "like predict_proba, ran them in eval mode, so it does not hold for calls that leave them on. For those, use "
        "fit_logits((model(x), y) for x, y in loader), and call the calibrator itself. Otherwise call model.eval()."
    )
    return [Issue("layers_in_training", text)]


def _layers_left_training(model: nn.Module) -> list[str]:
    """In a model in eval mode, the dropout and batch norm layers that are in training mode, and compute otherwise."""
    return [
        name
        for name, layer in ([] if model.training else model.named_modules())
        if layer.training
        and (
            (isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0)
            or (isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats)
        )
    ]


@contextlib.contextmanager
def in_eval_mode(model: nn.Module | None) -> Iterator[None]:
    """Afterwards every submodule has its own mode again."""
    modes = [] if model is None else [(module, module.training) for module in model.modules()]
    if model is None or not any(training for _, training in modes):
        yield
        return
    try:
        model.eval()
        yield
    finally:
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
