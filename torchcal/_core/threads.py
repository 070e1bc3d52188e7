"""Lets reading and writing overlap with computing. Only input and output go to another thread, never torch's work."""

import collections
import contextlib
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

T = TypeVar("T")


def read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Each item is fetched while the one before it is worked on. None of them may be None."""
    with ThreadPoolExecutor(1, "torchcal-reader") as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item


class Background:
    """Makes calls in order on another thread. An error is raised at a later `submit`, or at the end of the block."""

    def __init__(self, most_waiting: int) -> None:
        self._thread = ThreadPoolExecutor(1, "torchcal-writer")
        self._waiting: collections.deque[Future[Any]] = collections.deque()
        self._most_waiting = most_waiting

    def submit(self, call: Callable[..., object], *args: Any) -> None:
        self._wait_until(self._most_waiting - 1)
        self._waiting.append(self._thread.submit(call, *args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._thread:
            if kind is None:
                self._wait_until(0)

    def _wait_until(self, n_waiting: int) -> None:
        while len(self._waiting) > n_waiting:
            self._waiting.popleft().result()


@contextlib.contextmanager
def repeating(call: Callable[[], object], seconds: float) -> Iterator[None]:
    """Make a call every so many seconds, on another thread, for as long as the block lasts."""
    has_ended = threading.Event()

    def repeat() -> None:
        while not has_ended.wait(seconds):
            with contextlib.suppress(Exception):  # A store that fails for good also fails the work itself.
                call()

    thread = threading.Thread(target=repeat, name="torchcal-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
