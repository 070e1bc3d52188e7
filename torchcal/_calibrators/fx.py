"""A calibrator under `torch.fx`. The net is traced, and the map is one node, since it must see shapes and dtypes."""

import inspect
from typing import Any, cast

import torch
from torch import fx, nn

from torchcal._data.model import run_in_eval_mode


def is_under_fx(args: Any, kwargs: Any) -> bool:
    return bool(_proxies_in(args, kwargs))


def _proxies_in(args: Any, kwargs: Any) -> list[Any]:
    if torch.compiler.is_compiling():
        return []
    values = [args] if isinstance(args, fx.Proxy) else [*args, *kwargs.values()]
    values += [part for value in values if isinstance(value, dict) for part in value.values()]
    return [value for value in values if isinstance(value, fx.Proxy)]


def traced_call(calibrator: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    """`options` are for the map itself."""
    tracer = _proxies_in(args, kwargs)[0].tracer
    model = calibrator.model
    if not isinstance(args, tuple):  # The calibrator is the root, and fx has one placeholder for all of `*args`.
        args, kwargs = _unpacked(args, kwargs, _n_inputs(calibrator._chain()[0].model)), {}
    if model is None:
        (outputs,) = args
    else:
        outputs = model(*args, **kwargs) if calibrator.training else run_in_eval_mode(model, args, kwargs)
    path = f"{tracer.path_of_module(calibrator)}._bare".removeprefix(".")
    return tracer.create_proxy("call_module", path, (outputs,), options)


def _n_inputs(net: nn.Module | None) -> int:
    """Those that have no default, or else the first."""
    if net is None:
        return 1
    if isinstance(net, torch.jit.ScriptModule):
        arguments = cast(Any, net.forward).schema.arguments[1:]
        return max(1, sum(not part.has_default_value() for part in arguments))
    parameters = inspect.signature(net.forward).parameters.values()
    positional = [part for part in parameters if part.kind in (part.POSITIONAL_ONLY, part.POSITIONAL_OR_KEYWORD)]
    return max(1, sum(part.default is part.empty for part in positional))


def _unpacked(args: Any, kwargs: Any, count: int) -> tuple[Any, ...]:
    """The graph refuses any other input, which it would otherwise pass over."""
    # `len` cannot be traced. An fx Interpreter gives lists for both.
    no_args = args[:0]
    has_no_keywords = (kwargs == {}) | (kwargs == [])
    has_just_those = (args[count - 1 :] != no_args) & (args[count:] == no_args) & has_no_keywords
    text = f"This graph takes {count} input(s), by position. For others, trace a module whose forward names them."
    torch._assert(has_just_those, text)
    return tuple(args[index] for index in range(count))
