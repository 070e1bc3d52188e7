"""Shows a wrapped net's attributes through its calibrator, but lets no method return or write uncalibrated results."""

import functools
import inspect
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from torchcal._calibrators.net_watch import NetWatch
from torchcal._core.errors import RefusalError
from torchcal._data.outputs import logits_of, with_logits

_SHIPS_THE_NET = re.compile(r"(save|export|push|upload|write|dump|merge_and)(_\w+)?|to_(onnx|torchscript)|unload")


def attribute_of_net(chain: Sequence[Any], name: str) -> Any:
    """`chain` holds the calibrators, from the one around the net outwards."""
    net = chain[0].model
    if net is None or not hasattr(net, name):
        raise AttributeError(f"Neither this {type(chain[-1]).__name__} nor its model has the attribute {name!r}.")
    value = getattr(net, name)
    if isinstance(value, nn.Module | type) or not callable(value):
        return value

    @functools.wraps(value, updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(value, *args, **kwargs)
        return _generated(chain, call) if name == "generate" else _unless_it_runs_the_net(chain, name, value, call)

    return method


def _generated(chain: Sequence[Any], generate: Callable[[], Any]) -> Any:
    """Each step's logits are calibrated before anything is sampled from them."""
    net = chain[0].model
    net = getattr(net, "_orig_mod", net)  # The `generate` of a compiled model or an adapter calls the model inside.
    net = net.get_base_model() if hasattr(net, "get_base_model") else net
    thread = threading.get_ident()
    n_steps = 0

    def calibrate(_: nn.Module, __: Any, structure: Any) -> Any:
        nonlocal n_steps
        if threading.get_ident() != thread:  # Another thread may be calling the net itself.
            return None
        n_steps += 1
        for link in chain:
            structure = with_logits(structure, link.calibrate(logits_of(structure, link.output)), link.output)
        return structure

    with net.register_forward_hook(calibrate):
        result = generate()
    if n_steps == 0:
        raise _bypass(chain, "generate")
    return result


def _unless_it_runs_the_net(chain: Sequence[Any], name: str, method: Any, call: Callable[[], Any]) -> Any:
    net = chain[0].model
    if _SHIPS_THE_NET.fullmatch(name):
        raise _without_the_map(name)
    if any(check(inspect.unwrap(method)) for check in (inspect.iscoroutinefunction, inspect.isasyncgenfunction)):
        raise _bypass(chain, name)
    watch = NetWatch(net)

    def watched(step: Callable[[], Any]) -> Any:
        try:
            with watch:
                result = step()
        except Exception:
            if not watch.saw_it_run:  # TorchScript, among others, puts an error of its own around ours.
                raise
        if watch.saw_it_run:
            raise _bypass(chain, name)
        return result

    result = watched(call)
    if result is net:
        return chain[-1]
    if isinstance(result, type(net)) and result not in net.modules():
        raise _without_the_map(name)
    if isinstance(result, Iterator):  # It does its work only as it is read.
        return _each_watched(result, watched)
    return result


def _each_watched(items: Iterator[Any], watched: Callable[[Callable[[], Any]], Any]) -> Iterator[Any]:
    while found := watched(lambda: list(itertools.islice(items, 1))):
        yield from found


def _without_the_map(name: str) -> RefusalError:
    return RefusalError(
        "uncalibrated_method",
        f"{name} would give the model without its calibrator. Call it on torchcal.fold_into_linear(calibrator, "
        "example); or use torchcal.hf.save_pretrained, calibrator.save or torch.export. For the raw model, call "
        f"calibrator.model.{name}.",
    )


def _bypass(chain: Sequence[Any], name: str) -> RefusalError:
    return RefusalError(
        "uncalibrated_method",
        f"{type(chain[0].model).__name__}.{name} runs the model itself, so its results would not be calibrated. Call "
        f"the calibrator, or its predict_proba; or fold it in with torchcal.fold_into_linear. For raw results, call "
        f"calibrator.model.{name}.",
    )
