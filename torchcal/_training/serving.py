"""Decides which module a fitted calibrator may wrap: one whose `forward` returns the logits that were validated."""

import contextlib

import torch
from torch import Tensor, nn

from torchcal._core.issues import warn
from torchcal._data.model import batch_on, device_of, preserving_state
from torchcal._data.outputs import Output
from torchcal._training.capture.containers import tensors_in
from torchcal._training.capture.module_outputs import OutputWatch, Producer, Shapes
from torchcal._training.history import Subject


def module_to_wrap(root: nn.Module, subject: Subject) -> tuple[nn.Module, Output]:
    """Also where the logits lie in what that module returns. Warns if it is in doubt."""
    name, forward = subject.module, f"{type(root).__name__}.forward"
    if name is None:
        if subject.forward_differs:
            warn(
                "other_module",
                f"The validated logits were not the output of a module, so {forward} may return others. "
                "If it does, use .calibrate(logits).",
            )
        elif twin := next(filter(None, (_twin_of(root, child) for child, _ in root.named_children())), None):
            warn(
                "other_module",
                f"Which of {twin!r} and its twin was validated could not be seen. Check that {forward} runs that one.",
            )
        return root, subject.output
    if not name:  # The step may have called forward with arguments that choose another net.
        tried = _try_forward(root, subject.example) if subject.head else None
        if tried is not None and subject.head and not tried[0].ran(subject.head):
            warn(
                "other_module",
                f"The calibrator was fitted on the output of {subject.head!r}, "
                f"which a plain call of {forward} does not run.",
            )
        return root, subject.output
    validated = root.get_submodule(name)  # Wrappers pass on the names of their children.
    if type(root).forward.__qualname__ == "LightningModule.forward":
        return validated, subject.output
    fitted_on = f"The calibrator was fitted on the output of {name!r}"
    if not subject.forward_differs:
        # The step went around forward, so only a call can show what that does.
        if (tried := _try_forward(root, subject.example)) is None:
            if (twin := _twin_of(root, name)) is not None:
                warn(
                    "other_module",
                    f"{fitted_on}. If {forward} runs {twin!r} instead, apply .calibrate to the logits of {name!r}.",
                )
            return root, subject.output
        modules, returned = tried
        if modules.called - {""} and not modules.ran(name):
            warn(
                "other_module",
                f"{fitted_on}, which {forward} does not run. So it wraps {name!r} alone: give it that module's inputs.",
            )
            return validated, subject.output
        for place, values in returned.items():
            found = modules.producer_of(values, lambda module: module == name)
            if (found is not None and found.output == subject.output) or not modules.ran(name):
                return root, Producer("", place).output
        if not subject.layout.sigmoid and any(_are_log_probabilities(values) for values in returned.values()):
            return root, subject.output
    warn(
        "other_module",
        f"{fitted_on}, which {forward} does not seem to return, so calling the calibrator would scale the wrong "
        "tensor. Use its .calibrate(logits).",
    )
    return root, subject.output


def _try_forward(
    root: nn.Module, example: Shapes | None
) -> tuple[OutputWatch, dict[tuple[object, ...], Tensor]] | None:
    """On one made-up sample. None if forward takes other inputs."""
    if not example:
        return None
    modules, generator = OutputWatch(), torch.Generator().manual_seed(0)
    with contextlib.suppress(Exception), preserving_state(root), modules.attached(root):
        made = {}
        for key, (shape, dtype_name) in example.items():
            dtype, shape = getattr(torch, dtype_name.removeprefix("torch.")), (*[1][: len(shape)], *shape[1:])
            made[key] = torch.ones(shape, dtype=dtype)
            if dtype.is_floating_point:
                own = next((values.dtype for values in root.parameters() if values.is_floating_point()), dtype)
                made[key] = torch.rand(shape, generator=generator).to(own)
        made = batch_on(made, device_of(root))
        positional = [values for key, values in made.items() if key.isdigit()]
        return modules, tensors_in(root(*positional, **{key: x for key, x in made.items() if not key.isdigit()}))
    return None


def _twin_of(root: nn.Module, name: str) -> str | None:
    """Another child that holds parameters of the same shapes, as a teacher or a moving average does."""

    def shapes(module: nn.Module) -> list[torch.Size]:
        return [values.shape for values in module.parameters()]

    own = root.get_submodule(name.partition(".")[0])
    twins = (other for other, child in root.named_children() if child is not own and shapes(child) == shapes(own) != [])
    return next(twins, None)


def _are_log_probabilities(values: Tensor) -> bool:
    axes = {1, values.ndim - 1} if values.ndim > 1 and values.is_floating_point() else ()
    return any(bool(values.float().logsumexp(axis).abs().max() < 1e-2) for axis in axes)
