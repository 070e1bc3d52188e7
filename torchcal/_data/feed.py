"""Whatever a user passes as `data`, as a sequence of batches of model outputs."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchcal._core.block import Block
from torchcal._core.errors import NLLOverflowError, check_integer
from torchcal._core.memory import parse_bytes
from torchcal._core.precision import to_float64
from torchcal._data.accumulator import Accumulator
from torchcal._data.batches import Step, unpack
from torchcal._data.checks import RowError
from torchcal._data.class_names import IGNORED, ClassNames
from torchcal._data.evidence import Evidence
from torchcal._data.model import save_random_state
from torchcal._data.outputs import Output, labels_for, named_logits
from torchcal._data.pages import as_one_page, column_array, is_stored, pages_of, stored_shards
from torchcal._data.reader import Batch, Reader
from torchcal._data.transfer import on_device
from torchcal._storage.arrays import Array, as_array, masks_as_weights, to_tensor

T = TypeVar("T")

_WORTH_TRUSTING = 2**15
_SAME_WITHIN = 1e-6


class Feed:
    """Reads `data` through a reader. With a model, `data` holds its inputs, and is read only once."""

    def __init__(
        self,
        reader: Reader,
        data: Any,
        labels: Any = None,
        *,
        weights: Any = None,
        model: nn.Module | None = None,
        step: Step | None = None,
        batch_size: int = 256,
        device: torch.device | str | None = None,
        max_memory: int | str | None = None,
        whole_samples: bool = False,
        evidence: Evidence | None = None,
        classes: Sequence[Any] | None = None,
        positive: Any = None,
        output: Output = None,
    ) -> None:
        self.reader, self._whole_samples, self._output = reader, whole_samples, output
        self.evidence = evidence
        """With it, rows are numbered."""
        self.names = self._unread_names = None
        if classes is not None or positive is not None:
            self.names = self._unread_names = ClassNames(classes, positive, reader.contract.ignore_index)
        self.device = usable_device(device)
        self.max_memory = None if max_memory is None else parse_bytes("max_memory", max_memory)
        self._batch_size = check_integer("batch_size", batch_size, 1)
        # DistributedDataParallel's forward is a collective, which ranks with uneven data would not all reach.
        self._model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        if hasattr(data, "label_ids") and hasattr(data, "predictions"):  # What a Hugging Face Trainer predicts.
            labels = data.label_ids if labels is None else labels
            data = data.predictions if isinstance(output, int) else _only_output(data.predictions)
        if output is not None and labels is not None:
            found = named_logits(data, output) if model is None else None
            data, labels = found if getattr(found, "ndim", 0) else data, labels_for(labels, output)
        if self.names is not None and labels is not None and not isinstance(labels, str | os.PathLike | Array):
            labels, self._unread_names = self._indices(labels), None
        if evidence is not None:
            evidence.match(data)
        if model is None:
            data, labels, weights = masks_as_weights(data, labels, weights)
        else:
            _, labels, weights = masks_as_weights(None, labels, weights)
        self._step, self._data, self._labels, self._weights = step, data, labels, weights

        self._first_checksums: torch.Tensor | None = None
        self._rewind: Callable[[], None] | None = None
        _refuse_model(data)
        runs_code = model is not None or step is not None
        self._whole = None if runs_code or weights is not None else as_one_page(data, labels, self.max_memory)
        self._arrays = self._whole is not None or is_stored(data, labels)
        if not self._arrays:
            _check_iterable(data, labels, weights)
        is_paged = self._arrays and not runs_code and self._whole is None
        self._shards = stored_shards(data, labels, weights) if is_paged else None
        self.can_resume = not runs_code and (self._arrays or isinstance(data, list | tuple))
        """Reading can start again from any batch."""
        self.can_restart = self.can_resume or (not runs_code and _is_repeatable_loader(data))
        reader.counts_all_batches = self.can_resume

    def batches(self, start: int = 0) -> Iterator[Batch]:
        if self._whole is not None:
            batches = iter([self._whole][start:])
        else:
            batches = self._stored(start) if self._shards else self._unpacked(start)
        return batches if self.device is None else on_device(batches, self.device)

    def read(self, start: int = 0) -> Iterator[tuple[Batch, list[Block]]]:
        """Each batch with its blocks, up to the first that is known to be bad. Call `finish` afterwards."""
        checksums, is_loader = Accumulator(_checksums), self.can_restart and not self.can_resume
        for position, batch in enumerate(self.batches(start), start):
            blocks = self.reader.take(batch, poll=not self.can_resume)
            if self.reader.fault is None:
                if self.evidence is not None:
                    blocks = self.evidence.rows.numbered(batch, blocks, position)
                for block in blocks if is_loader else ():
                    checksums.add(block)
                yield batch, blocks
            elif not self.can_resume:
                return
        if is_loader:
            self._require_same_rows(checksums.result())

    def _require_same_rows(self, checksums: torch.Tensor | None) -> None:
        if self._first_checksums is None:
            self._first_checksums = checksums
            return
        self.finish()
        first, now = self._first_checksums.tolist(), [0.0] * 3 if checksums is None else checksums.tolist()
        if not all(math.isclose(a, b, rel_tol=_SAME_WITHIN) for a, b in zip(first, now, strict=True)):
            what = "other values" if first[0] == now[0] else f"{now[0]:,.0f} rows, not {first[0]:,.0f}"
            raise ValueError(
                f"The outputs exceed max_memory, so the loader is read on every pass, but on a later one it gave "
                f"{what}. Store them once with torchcal.write_shards and pass the folder, or raise max_memory."
            )

    def finish(self) -> None:
        """Raise if a row broke a rule. For stored data, the error counts the bad rows of all of it."""
        self.reader.wait()
        if self.reader.fault is not None:
            raise self.reader.fault
        if self.evidence is not None:
            self.evidence.check()
        if self.names is not None and self.reader.layout is not None:
            self.names.check(self.reader.layout)

    def blocks(self, start: int = 0) -> Iterator[Block]:
        for _, blocks in self.read(start):
            yield from blocks
        self.finish()

    def on_trust(self, work: Callable[[], T]) -> T:
        """Spare a read, for work whose first pass notices bad logits. If it does, the checks say what is wrong."""
        if self.can_resume and (self._whole is None or self._whole.outputs.numel() >= _WORTH_TRUSTING):
            self.reader.trusts = True
            with contextlib.suppress(RowError, NLLOverflowError):
                return work()
            self.reader.restart()
        return work()

    def _stored(self, start: int) -> Iterator[Batch]:
        assert self._shards is not None
        pages = (
            page
            for shard in self._shards()
            for page in pages_of(shard, self.reader, self.max_memory, self._whole_samples)
        )
        batches = (page() for page in itertools.islice(pages, start, None))
        return batches if self._unread_names is None else (replace(b, labels=self._indices(b.labels)) for b in batches)

    def _indices(self, labels: Any) -> Any:
        if self._unread_names is None or labels is None or self._unread_names.are_indices(labels):
            return labels
        # The caller's ignore_index may be the index of a class.
        self.reader.contract = replace(self.reader.contract, ignore_index=IGNORED)
        return self._unread_names.indices(labels)

    def _unpacked(self, start: int) -> Iterator[Batch]:
        raws = self._split_inputs() if self._arrays else ((raw, None) for raw in self._iterate())
        for number, (raw, weights) in itertools.islice(enumerate(raws), start, None):
            batch = unpack(
                raw, self._model, self._step, self.reader.needs_labels, f"batch {number}", self._indices, self._output
            )
            if weights is not None:
                if batch.weights is not None:
                    raise ValueError("weights were both passed and returned by step. Give them only once.")
                batch = replace(batch, weights=weights)
            yield replace(batch, memory="lent") if self.can_resume else batch

    def _iterate(self) -> Iterator[Any]:
        # From the same random state, a loader that shuffles or samples gives the same rows on every pass.
        if self._rewind is not None:
            self._rewind()
        elif _is_repeatable_loader(self._data):
            owners = (self._data, self._data.sampler, getattr(self._data.batch_sampler, "sampler", None))
            generators = (getattr(owner, "generator", None) for owner in owners)
            self._rewind = save_random_state(g for g in generators if isinstance(g, torch.Generator))
        yield from self._data

    def _split_inputs(self) -> Iterator[tuple[Any, torch.Tensor | None]]:
        if isinstance(self._data, str) or not (hasattr(self._data, "shape") or isinstance(self._data, list | tuple)):
            raise TypeError("A path holds stored outputs, not the model's inputs. Use fit_logits for it.")
        inputs = as_array("data", self._data)
        labels, weights = column_array("labels", self._labels), column_array("weights", self._weights)
        for role, column in (("data", inputs), ("labels", labels), ("weights", weights)):
            if column is not None and (not column.shape or column.shape[0] != inputs.shape[0]):
                raise ValueError(f"{role} must have a row for each sample of {inputs.shape}, but has {column.shape}.")
        for start in range(0, inputs.shape[0], self._batch_size):
            rows = (slice(start, start + self._batch_size),)
            # Copied, since a model may work in place on its input.
            part = to_tensor("data", inputs.read(rows)).clone()
            raw = part if labels is None else (part, labels.read(rows))
            yield raw, None if weights is None else weights.read(rows)


def usable_device(device: torch.device | str | int | None) -> torch.device | None:
    """The device with its index filled in."""
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"device must be one that torch can use here, but is {device!r}: {cause}") from error


def _checksums(block: Block) -> torch.Tensor:
    """Sums that no order of the rows changes: their number, their weight, and one of their labels and scores."""
    scores = block.scores[:, 0] if block.soft else block.scores.gather(1, block.labels[:, None])[:, 0]
    labels, weights = (to_float64(part.reshape(len(block), -1)[:, 0]) for part in (block.labels, block.all_weights()))
    mixed = weights * (2 + (to_float64(scores).nan_to_num(0, 0, 0) + labels).sin())
    return torch.stack([torch.ones_like(mixed), weights, mixed]).sum(1)


def _only_output(predictions: Any) -> Any:
    if isinstance(predictions, tuple) and len(predictions) != 1:
        raise ValueError(
            f"The predictions hold {len(predictions)} outputs, and which are the logits is unclear. Pass them and the "
            "labels apart, such as (output.predictions[0], output.label_ids), or give a calibrator output=0."
        )
    return predictions[0] if isinstance(predictions, tuple) else predictions


def _refuse_model(data: Any) -> None:
    if isinstance(data, nn.Module):
        raise TypeError(
            f"data must hold samples, but is a {type(data).__name__}, a module. To measure a model, call "
            "report(model, loader), or put it in eval mode and pass ((model(x), y) for x, y in loader). To calibrate "
            "one, give it to the constructor."
        )


def _check_iterable(data: Any, labels: Any, weights: Any) -> None:
    single_samples = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if single_samples or isinstance(data, Mapping) or not isinstance(data, Iterable):
        usual = "Put a Dataset in a DataLoader, and a single batch in a list."
        raise TypeError(
            f"data must be a tensor, an array, a path or an iterable of batches, but is a {type(data).__name__}. "
            + ("Pass its .logits." if hasattr(data, "logits") else usual)
        )
    for name, value in (("labels", labels), ("weights", weights)):
        if value is not None:
            raise ValueError(
                f"{name}= cannot be matched to an iterable of batches. Put them in the batches, or have "
                "step= return (logits, labels, weights)."
            )


def _is_repeatable_loader(data: Any) -> bool:
    return isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
