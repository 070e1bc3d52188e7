"""Changes how a module is called for a while, without changing what it computes."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchcal._training.weights import plain_name

FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
"""A function mode, or a hook within, sends these down a slow path that treats padding differently."""

COMPILES_ENCODERS = "is_compiling" in nn.TransformerEncoder.forward.__code__.co_names
"""Older torch gives up on compiling a TransformerEncoder with a padding mask, and runs its fast path."""


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of a method go to `wrapper(method, ...)`. Callbacks do not leave in the order in which they enter."""
    method, attributes, is_on = getattr(owner, name), vars(owner), True

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs) if is_on else method(*args, **kwargs)

    vars(call).update(is_on=True, replaced=attributes.get(name))
    attributes[name] = call
    try:
        yield
    finally:
        vars(call)["is_on"] = is_on = False  # torch.compile can read the variable, and other callbacks the attribute.
        while getattr(attributes.get(name), "is_on", None) is False:
            if (before := attributes.pop(name).replaced) is not None:
                attributes[name] = before


def outside_fused(root: nn.Module) -> tuple[dict[nn.Module, str], list[nn.Module]]:
    """The modules that may be hooked, with their names; and the outermost fused ones."""
    plain, fused, hidden = dict[nn.Module, str](), list[nn.Module](), set[nn.Module]()
    for name, module in root.named_modules():
        if module in hidden or isinstance(module, torch.jit.ScriptModule):
            continue
        if not isinstance(module, FUSED):
            plain[module] = plain_name(name) or name
            continue
        fused.append(module)
        # A subclass may hold a head of its own.
        own = type(module).__module__.startswith("torch.")
        hidden.update(module.modules() if own or not isinstance(module, nn.TransformerEncoder) else ())
    return plain, fused


def as_if_compiled(encoder: nn.TransformerEncoder, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compiled, a TransformerEncoder never makes nested tensors. Nor must it while it is only held back from that."""
    nests = encoder.use_nested_tensor
    encoder.use_nested_tensor = nests and not (COMPILES_ENCODERS and encoder.mask_check and _is_in_compiled_call())
    try:
        return forward(*args, **kwargs)
    finally:
        encoder.use_nested_tensor = nests


def _is_in_compiled_call() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            return type(frame.f_locals.get("self")).__name__ != "DisableContext"
        frame = frame.f_back
    return False


class _Eager:
    """Hooks added after compilation fire only in eager mode."""

    def __init__(self) -> None:
        self._holders = 0
        self._stance = contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if self._holders == 0:
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if self._holders == 0:
                self._stance.close()


EAGER = _Eager()
