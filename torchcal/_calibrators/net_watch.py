"""Tells whether a call runs a net: whether its weights meet any data, by whatever way the call comes to them."""

import re
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_Origin = Literal["weights", "nothing", "data"]
"""What the values in some memory were made of. Ranges, zeros and random numbers are made of nothing."""

_LAYER = re.compile(r"(^|_)[a-z]*(mm|mv|matmul|linear|conv\w*|embedding|attention|lstm|gru|rnn)(_|$)")
"""Among the names of torch's operations."""


class NetWatch(TorchDispatchMode):
    """While entered, it stops this thread at the first such operation."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saw_it_run = False
        self._origins = WeakIdKeyDictionary()
        self._origins.update((_memory_of(buffer), "nothing") for buffer in net.buffers())
        self._origins.update((_memory_of(weight), "weights") for weight in net.parameters())
        # Of a frozen or a quantised net, any layer may hold weights that are no parameters.
        self._hides_weights = any(map(_hides_weights, net.modules()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [self._origins.get(_memory_of(values), "data") for values in _tensors_in(args, kwargs)]
        sets_weights = func._schema.is_mutable and given[:1] == ["weights"]
        meets_data = "weights" in given and "data" in given and not sets_weights
        if meets_data or (self._hides_weights and _LAYER.search(func.overloadpacket.__name__)):
            self.saw_it_run = True
            raise RuntimeError("The model was about to run without its calibrator.")

        result = func(*args, **kwargs or {})
        origin: _Origin = "weights" if "weights" in given else "data" if "data" in given else "nothing"
        self._origins.update((_memory_of(values), origin) for values in _tensors_in(result))
        return result


def _hides_weights(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or ".quantized" in type(module).__module__


def _tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _memory_of(values: Tensor) -> object:
    """The same for a tensor and for its views."""
    has_storage = type(values) in (Tensor, nn.Parameter) and values.layout == torch.strided
    return values.untyped_storage() if has_storage else values
