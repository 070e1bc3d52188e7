"""Finds the logits in whatever a model returns, and puts others in their place."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from torchcal._core.linear_logits import LinearLogits

Output = str | int | None
"""The key, attribute or index that holds the logits. None means a bare tensor, or the name `logits`."""


def check_output(output: Output) -> Output:
    if isinstance(output, bool) or not isinstance(output, str | int | None):
        raise TypeError(f"output must be a key, an attribute's name or an index, but is {output!r}.")
    return output


def named_logits(structure: Any, output: Output = None) -> Any:
    """None if there is no such part."""
    key = "logits" if output is None else output
    if isinstance(structure, Mapping):
        return structure.get(key)
    if isinstance(key, str):
        return getattr(structure, key, None)
    return structure[key] if isinstance(structure, tuple | list) and -len(structure) <= key < len(structure) else None


def logits_of(structure: Any, output: Output = None) -> Tensor:
    is_bare = isinstance(structure, (Tensor, LinearLogits)) and output is None
    logits: Tensor = structure if is_bare else named_logits(structure, output)
    if isinstance(logits, (Tensor, LinearLogits)):
        return logits
    if output is not None:
        raise TypeError(
            f"output={output!r} must name a tensor of what the model returns, which is {form_of(structure)}."
        )
    raise TypeError(
        f"The model must return a tensor, or something with a `logits` key or attribute, but returned "
        f"{form_of(structure)}. Pass output=, the key, attribute or index that holds the logits."
    )


def labels_for(labels: Any, output: Output) -> Any:
    """Of labels for several heads, those under the same key or index as the logits."""
    if output is None or not isinstance(labels, Mapping | tuple | list):
        return labels
    found = named_logits(labels, output)
    if getattr(found, "ndim", 0) == 0 and isinstance(labels, Mapping):
        raise ValueError(f"The labels are {form_of(labels)}, and none are named {output!r}. Pass step= to pick them.")
    return found if getattr(found, "ndim", 0) else labels


def with_logits(structure: Any, logits: Tensor, output: Output = None) -> Any:
    """A shallow copy with other logits. Common types are rebuilt, which torch.compile can trace."""
    if isinstance(structure, (Tensor, LinearLogits)):
        return logits
    key: Any = "logits" if output is None else output
    if isinstance(structure, (tuple, list)):  # Older torch cannot trace a union.
        parts, fields = list(structure), getattr(structure, "_fields", None)
        parts[key if isinstance(key, int) else list(fields or ()).index(key)] = logits
        return type(structure)(parts) if fields is None else type(structure)(*parts)
    if type(structure) is OrderedDict:
        return OrderedDict({**structure, key: logits})
    if dataclasses.is_dataclass(structure) and not isinstance(structure, type):
        return dataclasses.replace(structure, **{key: logits})
    if isinstance(structure, Mapping) and (type(structure) is dict or not isinstance(structure, MutableMapping)):
        return {**structure, key: logits}
    changed = copy.copy(structure)
    if isinstance(changed, MutableMapping):
        changed.update({**structure, key: logits})  # Under torch.compile the copy starts empty.
    else:
        setattr(changed, key, logits)
    return changed


def form_of(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return f"a {type(value).__name__}{length}"
