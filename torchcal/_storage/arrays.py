"""Arrays in memory or in files, behind one way of reading a part of them."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchcal._core.issues import argument
from torchcal._core.linear_logits import LinearLogits
from torchcal._core.precision import HOST
from torchcal._core.sharded import gathered

Index = tuple[slice, ...]

_REMEDIES = {
    "U": " If these are class names, give the name of each column of scores as classes=, or of one score as positive=.",
    "O": " If some values are missing, drop those rows, or give them the label ignore_index.",
}


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    read: Callable[[Index], Tensor]
    device: torch.device = HOST
    on_disk: bool = False
    """Reading makes a copy, which takes memory; otherwise it makes a view."""
    holds_probs: bool = False
    """Its key, or the name of a file with no keys, says "probs"."""
    is_mapped: bool = False
    """A part that was read keeps its file open, so whoever holds on to many must copy them."""
    is_text: bool = False
    """It reads as `text_arrays.encoded` gives it, with an axis more than its `shape` has."""
    linear: Callable[[Index], LinearLogits] | None = None
    """For logits that are held as hidden states: reads some samples without computing their logits."""

    @property
    def n_samples(self) -> int:
        return self.shape[0] if self.shape else 0

    def stored_shape(self) -> tuple[int, ...]:
        """Of hidden states, where it holds those."""
        if self.linear is None:
            return self.shape
        return (*self.shape[:-1], self.linear((slice(0, 0),)).hidden.shape[-1])

    def rows(self, start: int, count: int) -> "Array":
        """`count` rows from `start`, or as many as there are. None is read yet."""
        count = max(0, min(count, self.n_samples - start))

        def shifted(index: Index) -> Index:
            first, last, _ = (index[0] if index else slice(None)).indices(count)
            return (slice(start + first, start + last), *index[1:])

        linear = self.linear
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            read=lambda index: self.read(shifted(index)),
            linear=None if linear is None else lambda index: linear(shifted(index)),
        )

    def loaded(self) -> "Array":
        """The same, read now."""
        if self.linear is not None:
            return as_array("it", self.linear(()))
        return replace(self, read=self.read(()).__getitem__)


def to_tensor(name: str, values: Any) -> Tensor:
    """A detached tensor that shares the values' memory where it can."""
    if isinstance(values, LinearLogits):
        return gathered(values).materialize()  # type: ignore[no-any-return]
    if isinstance(values, Tensor):
        # A subclass, such as MONAI's or fastai's, has rules of its own for slicing and mixing. This gives a plain one.
        with torch._C.DisableTorchFunctionSubclass():
            if values.layout != torch.strided or values.is_nested or values.is_complex():
                raise TypeError(f"{name} must be a dense tensor of real numbers. Convert or pad it first.")
            return values.dequantize() if values.is_quantized else values.detach()
    if np.ma.is_masked(values):
        raise ValueError(
            f"{name} must have no masked entries here. Fill them: with -inf for a class that is not possible, or with "
            f"{argument('ignore_index')} for a label to skip."
        )
    try:
        array = np.asarray(values)
        if array.dtype == object:  # pandas' nullable and object columns.
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        remedy = _REMEDIES.get(array.dtype.kind, "")
        raise TypeError(f"{name} must hold real numbers, but is a {type(values).__name__} of {array.dtype}.{remedy}")
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:  # torch would warn of it, but it is never written to.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(owner=array, __array_interface__=interface))
    return torch.from_numpy(array)


def to_outputs(name: str, values: Any) -> Tensor:
    """As `to_tensor`, but `LinearLogits` stay as they are. A `Reader` takes them for a tensor."""
    return cast(Tensor, values) if isinstance(values, LinearLogits) else to_tensor(name, values)


def masks_as_weights(outputs: Any, labels: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Where `numpy.ma` masks a label, a weight or a label's own score, that entry gets a weight of 0."""
    if labels is None or not any(map(np.ma.isMaskedArray, (outputs, labels, weights))):
        return outputs, labels, weights
    labels, weights = (
        part.detach().cpu().double().numpy() if isinstance(part, Tensor) else part for part in (labels, weights)
    )
    skipped, weights = np.ma.getmaskarray(labels), np.ma.filled(1.0 if weights is None else weights, 0)
    if isinstance(outputs, np.ma.MaskedArray) and outputs.shape[:1] == skipped.shape[:1]:
        unknown = np.ma.getmaskarray(outputs)
        if unknown.size == skipped.size:
            skipped, outputs = skipped | unknown.reshape(skipped.shape), outputs.filled(0)
        elif outputs.ndim == 2 and (unknown.any(1) == unknown.all(1)).all() and len(unknown) == skipped.size:
            skipped, outputs = skipped | unknown.all(1).reshape(skipped.shape), outputs.filled(0)
    if skipped.any():
        if weights.shape != skipped.shape[: weights.ndim]:
            raise ValueError(
                f"weights must have the shape of the masked labels, {skipped.shape}, but have {weights.shape}."
            )
        weights = np.where(skipped, 0, weights.reshape(weights.shape + (1,) * (skipped.ndim - weights.ndim)))
    return outputs, np.ma.filled(labels, 0), weights if weights.ndim else None


def as_array(name: str, values: Any) -> Array:
    if isinstance(values, Array):
        return values
    if isinstance(values, np.memmap):
        return Array(values.shape, lambda index: _read_mapped(name, values, index), on_disk=True)
    if isinstance(values, LinearLogits):
        return linear_array(tuple(values.shape), lambda index: values[index] if index else values, values.device)
    tensor = to_tensor(name, values)
    return Array(tuple(tensor.shape), tensor.__getitem__, tensor.device)


def linear_array(shape: tuple[int, ...], linear: Callable[[Index], LinearLogits], device: torch.device) -> Array:
    return Array(shape, lambda index: to_tensor("it", linear(index)), device, on_disk=True, linear=linear)


def _read_mapped(name: str, values: "np.memmap[Any, Any]", index: Index) -> Tensor:
    part = to_tensor(name, np.array(values[index]))
    # Hand the pages back, or they count as resident. A copy-on-write map would lose its changes.
    mapping = getattr(values, "_mmap", None)
    if mapping is not None and values.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
    return part
