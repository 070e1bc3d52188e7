"""Cuts what `write_shards` is given into batches, each with its ids, before any model has run."""

import base64
import copy
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from torchcal._core.errors import RefusalError
from torchcal._core.precision import HOST
from torchcal._data.alignment import in_order_of
from torchcal._data.arguments import aligned_arguments, runs_user_code
from torchcal._data.causal_lm import causal_lm_step
from torchcal._data.class_names import Naming
from torchcal._data.forms import check_iterable, input_batches, is_arrays
from torchcal._data.model import names_argument
from torchcal._data.outputs import form_of
from torchcal._data.pages import stored_shards
from torchcal._data.reading import Reading
from torchcal._data.replay import in_order, order_of
from torchcal._data.spec import Spec
from torchcal._storage.shard import ID_KEYS
from torchcal._storage.shards import as_dict, pieces_of
from torchcal._storage.text_arrays import encoded

_STORED_BYTES = 2**22
"""Outputs that exist already go in batches of so much, since a batch costs some calls."""


class Input(NamedTuple):
    raw: Any
    """As the loader gave it, but for ids that the model would not take."""
    ids: Any = None
    is_padding: bool = False
    """It only evens out the ranks. The model still runs on it, since under FSDP all ranks must."""


class Ids(NamedTuple):
    values: Tensor
    is_text: bool


def inputs_of(data: Any, labels: Any, ids: Any, reading: Reading, shard_bytes: int) -> Iterator[Input]:
    """`ids` is the argument of `write_shards`."""
    is_array = np.ndim(ids) > 0 if not isinstance(ids, Tensor | list) else True
    if is_array:
        ids = in_order_of(data, ids, "ids")
    arguments = aligned_arguments(data, labels, Spec(), reading, Naming(Spec(), None, None))

    if not is_arrays(arguments.data, arguments.labels):
        check_iterable(data, labels, None)
        if is_array:
            raise ValueError("An array of ids cannot be matched to batches. Put them in each batch, and name that key.")
        return _of_batches(data, ids, reading)
    if runs_user_code(reading):
        inputs = (Input(raw) for raw, _ in input_batches(arguments, reading.batch_size))
        return _with_array_of_ids(inputs, ids) if is_array else (_with_ids(item.raw, ids, reading) for item in inputs)

    shards = stored_shards(arguments.data, arguments.labels, arguments.weights, with_ids=True)()
    n_bytes = min(_STORED_BYTES, shard_bytes)
    batches = (as_dict(piece) for shard in shards for piece in pieces_of(shard, n_bytes))
    if is_array:
        return _with_array_of_ids(map(Input, batches), ids)
    return (_with_ids(batch, ids, reading) for batch in batches)


def _with_array_of_ids(inputs: Iterator[Input], ids: Any) -> Iterator[Input]:
    ids = ids if isinstance(ids, Tensor | list) else np.asarray(ids)
    start = 0
    for item in inputs:
        first = next(iter(item.raw.values())) if isinstance(item.raw, dict) else item.raw
        count = len(first[0] if isinstance(first, tuple) else first)
        yield item._replace(ids=ids[start : start + count])
        start += count
    if start != len(ids):
        raise RefusalError("shape", f"ids must have one value for each of the {start:,} samples, but has {len(ids):,}.")


def _of_batches(data: Iterable[Any], ids: Any, reading: Reading) -> Iterator[Input]:
    n_real_batches = None
    if isinstance(data, DataLoader) and (sampler := distributed_sampler(data)) is not None:
        data, n_real_batches = _without_padding(data, sampler)
    if isinstance(data, DataLoader) and data.persistent_workers:
        # Workers that are left from an earlier epoch would draw other random numbers than a new process does.
        data = copy.copy(data)
        data._iterator = None
    for number, raw in enumerate(data):
        yield _with_ids(raw, ids, reading)._replace(is_padding=number == n_real_batches)


def distributed_sampler(data: Any) -> "DistributedSampler[Any] | None":
    if not isinstance(data, DataLoader):
        return None
    sampler = data.sampler if data.batch_sampler is None else data.batch_sampler
    sampler = getattr(sampler, "sampler", sampler)
    return sampler if isinstance(sampler, DistributedSampler) else None


def _without_padding(loader: "DataLoader[Any]", sampler: "DistributedSampler[Any]") -> tuple[Iterable[Any], int | None]:
    """The sampler repeats a sample at the end of some ranks. If that is a batch of its own, its number is given too."""
    n_samples = len(sampler.dataset)  # type: ignore[arg-type]
    n_own = len(range(sampler.rank, n_samples, sampler.num_replicas))
    if len(sampler) <= n_own:
        return loader, None
    order = order_of(loader)
    if loader.batch_sampler is None and loader.sampler is sampler:
        return loader, n_own
    if sum(map(len, order)) <= n_own:  # The loader drops its last batch.
        return loader, None
    if len(order[-1]) == 1:
        return loader, len(order) - 1
    return in_order(loader, [*order[:-1], order[-1][:-1]]), None


def _with_ids(raw: Any, key: Any, reading: Reading) -> Input:
    if key is None:
        key = _usual_key(raw, reading)
    if key is None or key is False:
        return Input(raw)
    is_in_dict = isinstance(raw, Mapping) and key in raw
    is_in_tuple = isinstance(raw, tuple | list) and isinstance(key, int) and -len(raw) <= key < len(raw)
    if not (is_in_dict or is_in_tuple):
        raise RefusalError(
            "unclear_key", f"ids={key!r} must be a key or an index of each batch, which is {form_of(raw)}."
        )

    has_own_step = reading.step not in (None, causal_lm_step)
    if has_own_step or (is_in_dict and names_argument(reading.model, key)):
        return Input(raw, raw[key])
    if is_in_dict:
        return Input({name: value for name, value in raw.items() if name != key}, raw[key])
    return Input([value for place, value in enumerate(raw) if place != key % len(raw)], raw[key])


def _usual_key(raw: Any, reading: Reading) -> str | None:
    """A step may drop or reorder rows, and beside a model's inputs "ids" often means tokens."""
    if not isinstance(raw, Mapping) or reading.step not in (None, causal_lm_step):
        return None
    keys = ("id",) if runs_user_code(reading) else ID_KEYS
    return next((key for key in keys if key in raw), None)


def as_ids(values: Any) -> Ids:
    """Numbers stay numbers, and anything else becomes text."""
    if getattr(values, "ndim", 1) == 0 or isinstance(values, str) or not isinstance(values, Iterable):
        raise RefusalError("shape", "A batch must have an id for each sample. Put single samples in a DataLoader.")
    if isinstance(values, Tensor):
        return Ids(values.detach(), False)
    if getattr(values, "dtype", np.dtype(object)).kind in "biuf":
        return Ids(torch.from_numpy(np.array(values)), False)
    items = [item.item() if isinstance(item, Tensor) and item.ndim == 0 else item for item in values]
    if any(isinstance(item, Tensor | list | tuple | Mapping) for item in items):
        raise RefusalError("shape", "ids must be one number or one text for each sample. Join their parts into a text.")
    if all(isinstance(item, numbers.Integral) for item in items):
        for dtype in (np.int64, np.uint64):
            if all(np.iinfo(dtype).min <= item <= np.iinfo(dtype).max for item in items):
                return Ids(torch.from_numpy(np.array(items, dtype)), False)
    elif all(isinstance(item, float) for item in items):
        return Ids(torch.tensor(items, dtype=torch.float64, device=HOST), False)
    return Ids(encoded(item if isinstance(item, str | bytes) else str(item) for item in items), True)


def _generators_of(data: Any) -> list[torch.Generator]:
    """Those that decide how a loader shuffles and augments its samples."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return []
    sampler = getattr(data.batch_sampler, "sampler", data.sampler)
    own = [data.generator, getattr(sampler, "generator", None)]
    return [torch.default_generator, *(generator for generator in own if isinstance(generator, torch.Generator))]


def random_states(data: Any) -> list[str]:
    return [base64.b64encode(generator.get_state().numpy().data).decode() for generator in _generators_of(data)]


def restore_random_states(data: Any, states: list[str]) -> None:
    """So that a loader gives its batches as it did in the run that was stopped."""
    for generator, state in zip(_generators_of(data), states, strict=False):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
