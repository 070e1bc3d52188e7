"""Sees what a step does without changing it: its loss calls, and on a first batch its modules' outputs."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torchcal._training.capture.containers import tensors_in

_SOFTMAX_ARGUMENTS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")
_ARGUMENTS = {
    "cross_entropy": _SOFTMAX_ARGUMENTS,
    "nll_loss": _SOFTMAX_ARGUMENTS,
    "binary_cross_entropy_with_logits": ("input", "target", "weight", "size_average", "reduce", "reduction"),
}
_LOSSES = {getattr(F, name): name for name in _ARGUMENTS}

_SHALLOW_OUTPUTS, _DEEP_OUTPUTS = 16, 4
_TENSORS_PER_OUTPUT = 4


@dataclass(frozen=True)
class LossCall:
    name: str
    logits: Tensor
    target: Tensor
    options: dict[str, Any]
    """The other arguments. Defaults may be absent."""

    @property
    def independent(self) -> bool:
        return self.name == "binary_cross_entropy_with_logits"

    def repeats(self, other: "LossCall") -> bool:
        pairs = ((self.logits, other.logits), (self.target, other.target))
        return all(torch.equal(ours.nan_to_num(), theirs.nan_to_num()) for ours, theirs in pairs)


class LossWatch(TorchFunctionMode):
    """While entered, copies the logits and target of each loss call, since the step may go on to change them."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, Tensor, Tensor, dict[str, Any]]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # torch.compile traces through this, so it keeps to plain containers.
        kwargs = kwargs or {}
        if func in _LOSSES:
            name = _LOSSES[func]
            options = {**dict(zip(_ARGUMENTS[name], args, strict=False)), **kwargs}
            logits, target = options.pop("input"), options.pop("target")
            self.seen.append((name, logits.detach().clone(), target.detach().clone(), options))
        return func(*args, **kwargs)

    def take(self) -> list[LossCall]:
        """The distinct calls since the last time."""
        calls: list[LossCall] = []
        for call in (LossCall(*parts) for parts in self.seen):
            if not any(map(call.repeats, calls)):
                calls.append(call)
        self.seen.clear()
        return calls


class ModuleOutput(NamedTuple):
    module: str
    """Its dotted name; empty for the root."""
    values: Tensor


class OutputWatch:
    """Copies the last outputs of the root, its children and a few deeper modules, up to the first loss call."""

    def __init__(self, losses: LossWatch) -> None:
        self._losses = losses
        self._shallow: deque[ModuleOutput] = deque(maxlen=_SHALLOW_OUTPUTS)
        self._deep: deque[ModuleOutput] = deque(maxlen=_DEEP_OUTPUTS)
        self._last: Tensor | None = None

    def outputs(self) -> list[ModuleOutput]:
        """The outermost first, and among equals the latest."""
        latest_first = [*reversed(self._shallow), *reversed(self._deep)]
        return sorted(latest_first, key=lambda output: bool(output.module) + output.module.count("."))

    @contextlib.contextmanager
    def attached(self, root: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_EAGER.held())
            for name, module in root.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(partial(self._record, name)))
            yield

    def _record(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        # This also leaves out DDP's last call of the root, whose output is the step's own.
        if self._losses.seen:
            return
        found = [part for part in tensors_in(output).values() if part.is_floating_point() and _is_dense(part)]
        for values in found[:_TENSORS_PER_OUTPUT]:
            # Nested modules hand on one tensor, which for a language model is too large to copy each time.
            last = self._last
            if last is None or (last.dtype, last.device) != (values.dtype, values.device) or not last.equal(values):
                last = self._last = values.detach().clone()
            (self._deep if "." in name else self._shallow).append(ModuleOutput(name, last))


def _is_dense(values: Tensor) -> bool:
    return values.layout == torch.strided and not values.is_nested


class _Eager:
    """Hooks added after compilation fire only in eager mode. Callbacks do not leave it in the order they enter."""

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


_EAGER = _Eager()
