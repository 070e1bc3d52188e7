"""What the ranks of a job tell each other while they work: how many rows are done, and whether one has failed.

They use the group's store and no collective. So uneven ranks may take hours without a timeout, and nothing gets in
between the collectives that a model or a loader makes itself.
"""

import contextlib
import pickle
import time
from collections.abc import Iterator

import torch.distributed as dist

from torchcal._core.errors import RefusalError
from torchcal._core.ranks import Failure, Ranks
from torchcal._core.threads import repeating
from torchcal._data.progress import Progress

_REPORT_SECONDS = 0.5
_PATIENCE_SECONDS = 30.0
"""For ranks to stop after a failure; and for a sign of life from those that still work."""


class Team:
    def __init__(self, ranks: Ranks, progress: Progress, token: str) -> None:
        self._size = ranks.size
        self._progress = progress
        self._store = None if ranks.group is None else ranks.store(f"torchcal/{token}")
        self._failure: Failure | None = None
        self._n_rows = 0
        self._n_reported = 0
        self._n_shown = 0

    def advance(self, n_rows: int) -> None:
        """Count rows as done. If another rank has failed, this raises its error."""
        self._n_rows += n_rows
        if self._store is None:
            self._progress.advance(n_rows, "writing")
        elif self._failure is not None:
            raise self._failure.error()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """It ends when every rank's work has. An error on one is raised on all."""
        if self._store is None:
            yield
            return
        try:
            with repeating(self._beat, _REPORT_SECONDS):
                yield
            self._store.add("done", 1)
            self._wait_for("done")
            self.advance(0)
        except BaseException as error:
            with contextlib.suppress(RuntimeError):  # The store may have gone with the rank that held it.
                self._store.compare_set("failure", b"", pickle.dumps(Failure.of(error)))
                self._store.add("stopped", 1)
                self._wait_for("stopped")
            raise

    def _beat(self) -> None:
        assert self._store is not None
        self._store.add("beats", 1)
        self._report()

    def _report(self) -> None:
        assert self._store is not None
        n_rows = self._n_rows
        total = self._store.add("rows", n_rows - self._n_reported)
        self._n_reported = n_rows
        self._progress.advance(total - self._n_shown, "writing")
        self._n_shown = total
        if self._store.check(["failure"]):
            self._failure = pickle.loads(self._store.get("failure"))

    def _wait_for(self, state: str) -> None:
        """Until all ranks are in that state. If those that are not seem dead, the next collective will say so."""
        assert self._store is not None
        last_sign, n_beats = time.monotonic(), 0
        pause = 0.005
        while self._store.add(state, 0) < self._size and time.monotonic() - last_sign < _PATIENCE_SECONDS:
            time.sleep(pause)
            pause = min(2 * pause, _REPORT_SECONDS)
            if state == "stopped":  # A rank that is stuck in its model's collective would beat for ever.
                continue
            self._report()
            if self._failure is not None:
                return
            if (seen := self._store.add("beats", 0)) != n_beats:
                last_sign, n_beats = time.monotonic(), seen
        self._report()


class Siblings:
    """Notices ranks of one launch that write to one folder with no `process_group`. Each has only a part of the rows.

    One of them gets the folder, and another is refused. That one then tells the first, which must not commit its part.
    """

    def __init__(self, ranks: Ranks, token: str) -> None:
        self._token = token
        self._store = None
        if ranks.group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._store = Ranks(dist.group.WORLD).store("torchcal")
            self._store.set(f"{token}/rank", str(dist.get_rank()))

    def warn(self, token: str | None) -> bool:
        """Tell the writer with this token, if it is another rank of this launch, and say whether it was."""
        if self._store is None or not self._store.check([f"{token}/rank"]):
            return False
        if int(self._store.get(f"{token}/rank")) == dist.get_rank():
            return False
        self._store.set(f"{token}/rival", "")
        return True

    def check(self) -> None:
        if self._store is not None and self._store.check([f"{self._token}/rival"]):
            raise RivalError


class RivalError(RefusalError):
    def __init__(self, *_: object) -> None:
        text = "Several ranks write to this folder, each as if it had all the rows. Pass process_group on all of them."
        super().__init__("second_writer", text)
