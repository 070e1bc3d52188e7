"""Hashes of what a shard was made from, by which a later run knows its own work from that of another job."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import io
import pickle
import re
import types
import uuid
from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcal._core.linear_logits import LinearLogits, LinearRows
from torchcal._core.sharded import is_sharded, is_under_fsdp
from torchcal._core.sums import on_host
from torchcal._storage.arrays import to_tensor
from torchcal._storage.safetensors_format import bytes_of

_WORDS_IN_A_ROW = 1021
"""A prime, so that the rows of a checksum do not fall in step with the samples of a batch."""
_FEW_BYTES = 2**16
"""So few are hashed as they are."""
_SETTINGS = (int, float, str, type(None), list, tuple, dict, slice, range, torch.dtype, Tensor, np.ndarray, Namespace)


class Digest:
    """Of any value. Every byte of its tensors counts, and a GPU is not waited for until `text` is called."""

    def __init__(self, value: Any, heads: "Heads | None" = None) -> None:
        self._hash = hashlib.sha256()
        self._on_device: list[Tensor] = []
        self._heads = heads or Heads()
        structure = io.BytesIO()
        try:
            _Pickler(structure, self).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
            # What cannot be read cannot be known again. The job still runs, but cannot go on after a stop.
            structure.write(uuid.uuid4().bytes)
        self._hash.update(structure.getbuffer())

    def text(self) -> str:
        for part in on_host(self._on_device):
            self._hash.update(part.numpy().data)
        self._on_device = []
        return self._hash.hexdigest()[:32]

    def take(self, values: Tensor | LinearLogits) -> str:
        """Add its bytes, and give what else there is to know of it."""
        if isinstance(values, LinearLogits):
            return f"{self.take(values.hidden)} {self._heads.name_of(values)} {values.scale} {values.softcap}"
        description = f"{values.dtype} {tuple(values.shape)}"
        for dense in _dense_parts(values):
            for part in _checksums(bytes_of(dense)):
                if part.is_cpu:
                    self._hash.update(part.numpy().data)
                else:
                    self._on_device.append(part.clone())
        return description


class _Pickler(pickle.Pickler):
    """It walks through any container for us. The result is only hashed, and never loaded."""

    def __init__(self, stream: io.BytesIO, digest: Digest) -> None:
        super().__init__(stream, protocol=4)
        self.fast = True  # With a memo, equal values would differ by which of their parts are one object.
        self._digest = digest

    def persistent_id(self, value: Any) -> Any:
        return self._digest.take(value) if isinstance(value, Tensor | LinearLogits) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Mapping):  # A tokenizer's batch also holds its offsets, which are slow to pickle.
            return dict, (dict(value),)
        return NotImplemented


def _dense_parts(values: Tensor) -> list[Tensor]:
    if values.is_meta or isinstance(values, nn.UninitializedParameter | nn.UninitializedBuffer):
        return []
    if is_sharded(values):
        return [values.detach().to_local()]  # type: ignore[attr-defined]
    if values.is_nested:
        return list(values.unbind())
    if values.is_quantized:
        return [values.dequantize()]
    if values.layout != torch.strided:
        sparse = values.to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    return [to_tensor("it", torch.view_as_real(values.resolve_conj()) if values.is_complex() else values)]


def _checksums(content: Tensor) -> list[Tensor]:
    """The bytes as a table of words, added along its rows and its columns. That is many times faster than a hash."""
    if len(content) <= _FEW_BYTES:
        return [content]
    if content.storage_offset() % 8:
        content = content.clone()
    n_whole = len(content) - len(content) % (8 * _WORDS_IN_A_ROW)
    table = content[:n_whole].view(torch.int64).view(-1, _WORDS_IN_A_ROW)
    return [table.sum(0), table.sum(1), content[n_whole:]]


def joined_text(digests: Iterable[Digest]) -> str:
    return hashlib.sha256("".join(digest.text() for digest in digests).encode()).hexdigest()[:32]


class Heads:
    """Names the file of a head by its weights. The last one is remembered, since batch after batch has the same."""

    def __init__(self) -> None:
        self._last: tuple[object, LinearLogits, str] | None = None

    def name_of(self, logits: LinearLogits) -> str:
        no_rows = logits._with(hidden=logits.hidden.new_empty(0, logits.hidden.shape[-1]))
        key = LinearRows(no_rows).head()
        if self._last is None or self._last[0] != key:
            # The head is kept, so that no other can take its address.
            self._last = (key, no_rows, f"head-{Digest([logits.weight, logits.bias]).text()[:16]}.safetensors")
        return self._last[2]


def is_sharded_model(model: nn.Module | None) -> bool:
    """Each rank then holds a part of the weights, and `forward` is a collective."""
    if model is None:
        return False
    return any(map(is_sharded, model.parameters())) or any(map(is_under_fsdp, model.modules()))


def model_marks(model: nn.Module | None) -> list[Any]:
    """Its weights and its innermost layers. Names do not count, so a wrapper such as DDP's changes nothing."""
    if model is None:
        return []
    layers = [repr(module) for module in model.modules() if next(module.children(), None) is None]
    # Quantised and exported models show their weights only in a state dict, which FSDP would gather whole.
    weights = model.parameters() if is_sharded_model(model) else model.state_dict().values()
    marks = [re.sub("0x[0-9a-fA-F]+", "", "".join(layers)), *weights]
    if isinstance(model, torch.jit.ScriptModule) and hasattr(model, "code_with_constants"):
        marks += model.code_with_constants[1].const_mapping.values()  # A frozen model has its weights here.
    return marks


def step_code(step: Any) -> Any:
    if isinstance(step, functools.partial):
        return step_code(step.func)
    if isinstance(step, types.FunctionType | types.MethodType):
        return _code_marks(step.__code__)
    return type(step).__qualname__


class HeldValues:
    """The variables that a step reads, such as a map of labels. Those that it changes are its counters and logs."""

    def __init__(self, step: Any) -> None:
        self._step = step
        self._at_start = self._digests()

    @functools.cached_property
    def unchanged(self) -> dict[str, str]:
        """Ask once the step has run."""
        return dict(self._digests().items() & self._at_start.items())

    def first_change(self, earlier: Mapping[str, str]) -> str | None:
        return next((name for name, digest in earlier.items() if self._at_start.get(name) != digest), None)

    def _digests(self) -> dict[str, str]:
        found = {}
        for name, value in _variables_of(self._step).items():
            if isinstance(value, nn.Module):
                found[name] = Digest(model_marks(value)).text()
            elif isinstance(value, set | frozenset):  # Each process has its own order for them.
                found[name] = Digest(sorted(map(repr, value))).text()
            elif isinstance(value, _SETTINGS) or dataclasses.is_dataclass(value):
                found[name] = Digest(value).text()
        return found


def _variables_of(step: Any) -> dict[str, Any]:
    if isinstance(step, functools.partial):
        return _variables_of(step.func) | {"arguments": step.args} | step.keywords
    if isinstance(step, types.MethodType):
        return _variables_of(step.__func__) | _variables_of(step.__self__)
    if not isinstance(step, types.FunctionType):
        own = {} if isinstance(step, nn.Module) else getattr(step, "__dict__", {})
        return {"self": step} | own
    defaults = {name: part.default for name, part in inspect.signature(step).parameters.items()}
    shared = {name: step.__globals__[name] for name in _names_in(step.__code__) if name in step.__globals__}
    return shared | defaults | dict(inspect.getclosurevars(step).nonlocals)


def _names_in(code: types.CodeType) -> set[str]:
    """The globals that it reads, also within its comprehensions."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _code_marks(code: types.CodeType) -> list[Any]:
    inner = [_code_marks(value) for value in code.co_consts if isinstance(value, types.CodeType)]
    constants = [repr(value) for value in code.co_consts if not isinstance(value, types.CodeType | frozenset)]
    return [code.co_code, code.co_names, constants, inner]


def autocast_marks() -> list[str]:
    enabled = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return [f"{device} {torch.get_autocast_dtype(device)}" for device in enabled]
