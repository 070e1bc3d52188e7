"""Groups small batches, since reading one costs about the same whatever its size."""

from dataclasses import replace

import torch

from torchcal._data.reader import Batch

_MOST_BYTES = 2**23


class Backlog:
    """For labelled batches without weights."""

    def __init__(self, max_memory: int | None = None) -> None:
        self._limit = _MOST_BYTES if max_memory is None else min(_MOST_BYTES, max_memory // 8)
        self._waiting: list[Batch] = []
        self._bytes = 0

    def push(self, batch: Batch, urgent: bool = False) -> list[list[Batch]]:
        """The groups that are now due, in order. The batches of a group can be `joined`."""
        assert batch.labels is not None
        if urgent or batch.outputs.nbytes >= self._limit or len(batch.outputs) != len(batch.labels):
            return [*self.drain(), [batch]]
        due = self.drain() if self._waiting and _form(batch) != _form(self._waiting[0]) else []
        if batch.memory == "volatile":
            batch = replace(batch, outputs=batch.outputs.clone(), labels=batch.labels.clone(), memory="ours")
        self._waiting.append(batch)
        self._bytes += batch.outputs.nbytes
        return due + self.drain() if self._bytes >= self._limit else due

    def drain(self) -> list[list[Batch]]:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        return [waiting] if waiting else []


def joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    labels = torch.cat([batch.labels for batch in batches if batch.labels is not None])
    return Batch(torch.cat([batch.outputs for batch in batches]), labels, name="several batches", memory="ours")


def _form(batch: Batch) -> list[object]:
    return [(part.shape[1:], part.dtype, part.device) for part in (batch.outputs, batch.labels) if part is not None]
