"""Counts the passes over the rows, and shows a bar on long work."""

import math
import sys
from typing import Any

from torchcal._core.errors import check_choice
from torchcal._core.ranks import Ranks

_PATIENCE_SECONDS = 2.0


class Progress:
    """`show=None` means: on a terminal, once the work has taken a while. Only the first rank shows a bar."""

    def __init__(self, show: bool | None = False, ranks: Ranks = Ranks()) -> None:  # noqa: B008 (it is frozen)
        check_choice("progress", show, (True, False, None))
        self.passes = 0.0
        wanted = sys.stderr is not None and sys.stderr.isatty() if show is None else show
        self.is_shown = wanted and ranks.rank == 0
        if self.is_shown:
            from tqdm import tqdm

            delay = 0 if show else _PATIENCE_SECONDS
            self._bar: Any = tqdm(desc="torchcal", unit=" rows", unit_scale=True, delay=delay, leave=False)

    def advance(self, n_rows: int, stage: str | None = None) -> None:
        if self.is_shown:
            self._bar.set_postfix_str(stage or f"pass {math.ceil(self.passes)}", refresh=False)
            self._bar.update(n_rows)

    def close(self) -> None:
        if self.is_shown:
            self._bar.close()
