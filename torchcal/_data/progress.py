"""A progress bar that appears only on long work."""

import sys
from collections.abc import Iterator
from typing import Any, Self

from torchcal._core.block import Block
from torchcal._core.errors import check_choice

_PATIENCE_SECONDS = 2.0


class Progress:
    """Counts the rows worked on. `show=None` means: on a terminal, once the work has taken a while."""

    def __init__(self, show: bool | None = False, first_rank: bool = True) -> None:
        check_choice("progress", show, (True, False, None))
        self._bar: Any = None
        if first_rank and (show or (show is None and sys.stderr is not None and sys.stderr.isatty())):
            from tqdm import tqdm

            delay = 0 if show else _PATIENCE_SECONDS
            self._bar = tqdm(desc="torchcal", unit=" rows", unit_scale=True, delay=delay, leave=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, rows: int, stage: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(stage, refresh=False)
            self._bar.update(rows)

    def over(self, blocks: Iterator[Block], stage: str) -> Iterator[Block]:
        for block in blocks:
            yield block
            self.advance(len(block), stage)
