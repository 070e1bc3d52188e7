"""Joins small batches, since each block costs some dispatches on every pass, and each shard a file."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class BatchBuffer(Generic[T]):
    """Holds neighbouring batches of one form until they come to `limit`, then hands them over joined."""

    def __init__(self, join: Callable[[list[T]], T], limit: int) -> None:
        self.waiting: list[T] = []
        self._join, self._limit = join, limit
        self._form: object = None
        self._size = 0

    def push(self, batch: T, form: object, size: int) -> list[T]:
        """What is now due, in order. A batch that is over the limit by itself comes back as it is."""
        due = self.drain() if form != self._form or self._size + size > self._limit else []
        self.waiting.append(batch)
        self._form, self._size = form, self._size + size
        return due + self.drain() if self._size >= self._limit else due

    def drain(self) -> list[T]:
        waiting, self.waiting, self._size = self.waiting, [], 0
        return [self._join(waiting)] if waiting[1:] else waiting
