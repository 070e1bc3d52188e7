"""The forms that a user's `data` can have. Each knows how to give its batches, and whether it can do so again."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchcal._core.linear_logits import LinearLogits
from torchcal._core.sharded import is_sharded
from torchcal._data.arguments import Arguments, aligned_arguments, runs_user_code
from torchcal._data.batch import Batch, Memory
from torchcal._data.batches import Unpacker
from torchcal._data.class_names import Naming
from torchcal._data.pages import column_array, pages_of, stored_shards
from torchcal._data.reader import Reader
from torchcal._data.reading import Reading
from torchcal._data.replay import replayed
from torchcal._data.spec import Spec
from torchcal._storage.arrays import Array, as_array, to_tensor
from torchcal._storage.shards import Shards


class DataForm:
    """What `BatchSource` needs to know of its data."""

    is_stored = False
    """The data is the caller's for as long as the work lasts, and reading it runs no code of theirs."""
    can_restart = False
    """It can be read more than once."""
    may_not_restart = False
    """Only a second pass will show that, so work that can do with one pass should."""
    n_file_bytes = 0
    """The size of its files of arrays, which tells before they are read that they will not fit."""
    is_slow_to_read = False
    """Its files are remote or must be decoded, so the system's cache does not make a second pass cheap."""
    has_own_batches = False
    """They are the user's, each with a name, and so may be small and many."""

    def batches(self, reader: Reader) -> Iterator[Batch]:
        """One pass. The reader settles the layout, which says where stored arrays may be cut."""
        raise NotImplementedError


class SmallTensors(DataForm):
    """Plain tensors of outputs and labels, which make one batch as they are."""

    is_stored = True
    can_restart = True

    def __init__(self, outputs: Tensor, labels: Tensor) -> None:
        self.outputs = outputs
        self.labels = labels

    def batches(self, reader: Reader) -> Iterator[Batch]:
        return iter([Batch(self.outputs.detach(), self.labels.detach(), memory="whole")])


class UnslicedOutputs(DataForm):
    """`LinearLogits` or a DTensor. Neither is cut into pages, so they make one batch."""

    is_stored = True
    can_restart = True

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments

    def batches(self, reader: Reader) -> Iterator[Batch]:
        labels = _read_whole("labels", self._arguments.labels)
        weights = _read_whole("weights", self._arguments.weights)
        return iter([Batch(self._arguments.data, labels, weights, memory="whole")])


class PagedOutputs(DataForm):
    """Outputs in an array or in files, which are read a page at a time."""

    is_stored = True
    can_restart = True

    def __init__(self, arguments: Arguments, naming: Naming, max_memory: int | None, whole_samples: bool) -> None:
        self._shards = stored_shards(arguments.data, arguments.labels, arguments.weights)
        if isinstance(arguments.data, Shards):
            self.is_slow_to_read = arguments.data._is_slow_to_read()
            self.n_file_bytes = (
                0 if self.is_slow_to_read else sum(file.entry.size for file in arguments.data._members())
            )
        self._has_indices = arguments.has_indices
        self._naming = naming
        self._max_memory = max_memory
        self._whole_samples = whole_samples

    def batches(self, reader: Reader) -> Iterator[Batch]:
        for shard in self._shards():
            for batch in pages_of(shard, reader, self._max_memory, self._whole_samples):
                if self._has_indices or batch.labels is None:
                    yield batch
                else:
                    yield replace(batch, labels=to_tensor("labels", self._naming.indices(batch.labels)))


class InputArray(DataForm):
    """An array of inputs, which goes through the model or the step `batch_size` samples at a time."""

    def __init__(self, arguments: Arguments, unpacker: Unpacker, batch_size: int) -> None:
        self._arguments = arguments
        self._unpacker = unpacker
        self._batch_size = batch_size

    def batches(self, reader: Reader) -> Iterator[Batch]:
        for number, (raw, weights) in enumerate(input_batches(self._arguments, self._batch_size)):
            batch = self._unpacker.unpack(raw, f"batch {number}")
            if weights is not None:
                if batch.weights is not None:
                    raise ValueError("weights were both passed and returned by step. Give them only once.")
                batch = replace(batch, weights=weights)
            yield batch


def input_batches(arguments: Arguments, batch_size: int) -> Iterator[tuple[Any, Tensor | None]]:
    """An array of inputs as a loader would give it, each batch with its weights."""
    data = arguments.data
    if isinstance(data, str) or not (hasattr(data, "shape") or isinstance(data, list | tuple)):
        raise TypeError("A path holds stored outputs, not the model's inputs. Use fit_logits for it.")
    inputs = as_array("data", data)
    labels = column_array("labels", arguments.labels)
    weights = column_array("weights", arguments.weights)
    for role, column in (("data", inputs), ("labels", labels), ("weights", weights)):
        if column is not None and (not column.shape or column.shape[0] != inputs.shape[0]):
            raise ValueError(f"{role} must have a row for each sample of {inputs.shape}, but has {column.shape}.")

    for start in range(0, inputs.shape[0], batch_size):
        rows = (slice(start, start + batch_size),)
        # Copied, since a model may work in place on its input.
        raw: Any = to_tensor("data", inputs.read(rows)).clone()
        if labels is not None:
            raw = (raw, labels.read(rows))
        yield raw, None if weights is None else weights.read(rows)


class BatchList(DataForm):
    """A list or tuple of batches that hold outputs."""

    has_own_batches = True
    is_stored = True
    can_restart = True

    def __init__(self, batches: Iterable[Any], unpacker: Unpacker) -> None:
        self._batches = batches
        self._unpacker = unpacker

    def batches(self, reader: Reader) -> Iterator[Batch]:
        return _unpacked(self._batches, self._unpacker, "borrowed")


class RepeatableLoader(DataForm):
    """A DataLoader of outputs, which is made to give the same rows on every pass."""

    has_own_batches = True
    can_restart = True

    def __init__(self, loader: Any, unpacker: Unpacker) -> None:
        self.may_not_restart = isinstance(loader.dataset, IterableDataset)
        self._loader = loader
        self._unpacker = unpacker
        self._replay: Callable[[], Iterable[Any]] | None = None

    def batches(self, reader: Reader) -> Iterator[Batch]:
        # Fixing the order draws random numbers, so it waits for the first pass, when the user's state has been saved.
        if self._replay is None:
            self._replay = replayed(self._loader)
        yield from _unpacked(self._replay(), self._unpacker)


class BatchStream(DataForm):
    """Batches that are read only once: those of a generator, or any that go through a model or a step."""

    has_own_batches = True

    def __init__(self, batches: Iterable[Any], unpacker: Unpacker) -> None:
        self._batches = batches
        self._unpacker = unpacker

    def batches(self, reader: Reader) -> Iterator[Batch]:
        return _unpacked(self._batches, self._unpacker)


def find_form(
    data: Any, labels: Any, spec: Spec, reading: Reading, naming: Naming, *, max_memory: int | None, batch_size: int
) -> DataForm:
    """The form of anything but `SmallTensors`. `max_memory` and `batch_size` are those of `reading`, checked."""
    arguments = aligned_arguments(data, labels, spec, reading, naming)
    if not is_arrays(arguments.data, arguments.labels):
        return _form_of_batches(arguments, reading, naming)
    if runs_user_code(reading):
        if arguments.has_indices:  # The indices must not be looked up as class names a second time.
            naming = Naming(spec, None, None)
        return InputArray(arguments, _unpacker(reading, naming), batch_size)
    if isinstance(arguments.data, LinearLogits) or is_sharded(arguments.data):
        return UnslicedOutputs(arguments)
    return PagedOutputs(arguments, naming, max_memory, reading.whole_samples)


def is_arrays(data: Any, labels: Any) -> bool:
    """Whether `data` is arrays or files, and not an iterable of batches."""
    if isinstance(data, str | os.PathLike | Shards | Array | Tensor | LinearLogits) or hasattr(data, "__array__"):
        return True
    if not isinstance(data, list | tuple):
        return False
    # Batches bring their own labels, and are never bare numbers.
    return labels is not None or (len(data) > 0 and isinstance(data[0], int | float))


def _form_of_batches(arguments: Arguments, reading: Reading, naming: Naming) -> DataForm:
    data = arguments.data
    check_iterable(data, arguments.labels, arguments.weights)
    unpacker = _unpacker(reading, naming)
    if runs_user_code(reading):
        return BatchStream(data, unpacker)
    if isinstance(data, list | tuple):
        return BatchList(data, unpacker)
    if isinstance(data, DataLoader):
        return RepeatableLoader(data, unpacker)
    return BatchStream(data, unpacker)


def check_iterable(data: Any, labels: Any, weights: Any) -> None:
    single_samples = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if single_samples or isinstance(data, Mapping) or not isinstance(data, Iterable):
        remedy = "Put a Dataset in a DataLoader, and a single batch in a list."
        if hasattr(data, "logits"):
            remedy = "Pass its .logits."
        raise TypeError(
            f"data must be a tensor, an array, a path or an iterable of batches, but is a {type(data).__name__}. "
            f"{remedy}"
        )
    for name, value in (("labels", labels), ("weights", weights)):
        if value is not None:
            raise ValueError(
                f"{name}= cannot be matched to an iterable of batches. Put them in the batches, or have "
                "step= return (logits, labels, weights)."
            )


def _unpacker(reading: Reading, naming: Naming) -> Unpacker:
    return Unpacker(reading.model, reading.step, reading.output, naming, needs_labels=reading.needs_labels)


def _unpacked(raw_batches: Iterable[Any], unpacker: Unpacker, memory: Memory = "volatile") -> Iterator[Batch]:
    for number, raw in enumerate(raw_batches):
        yield unpacker.unpack(raw, f"batch {number}", memory)


def _read_whole(role: str, values: Any) -> Tensor | None:
    if isinstance(values, Tensor):
        return values.detach()
    array = column_array(role, values)
    return None if array is None else array.read(())
