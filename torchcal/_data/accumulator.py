"""Every objective and every binned metric is a sum over rows. This is the one mechanism that adds them up."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import HOST, added
from torchcal._core.ranks import Ranks

Kernel = Callable[[Block], Tensor]


class Accumulator:
    """A kernel's float64 sums over blocks, which stay on the device until they are asked for.

    With `keeps_rows` the kernel's results are joined along their first axis instead.
    """

    def __init__(self, kernel: Kernel, keeps_rows: bool = False) -> None:
        self._kernel, self._keeps_rows = kernel, keeps_rows
        self._parts: list[Tensor] = []

    def add(self, block: Block) -> None:
        self.merge(self._kernel(block))

    def merge(self, part: Tensor) -> None:
        """Take in another accumulator's result."""
        self._parts.append(part if self._keeps_rows or not self._parts else added(self._parts.pop(), part))

    def result(self) -> Tensor | None:
        """Of this process; None if it saw no block."""
        return torch.cat(self._parts) if self._parts[1:] else next(iter(self._parts), None)

    def total(self, ranks: Ranks, size: int, error: Exception | None = None, device: torch.device = HOST) -> Tensor:
        """The `size` sums of all ranks, flat. A rank may have none, and its `error` is raised on all."""
        sums = self.result()
        if sums is None or error is not None:
            sums = torch.zeros(size, dtype=torch.float64, device=HOST)
        if ranks.group is None:
            return sums.flatten().to(device)
        total = ranks.add(torch.cat([sums.flatten(), sums.new_full((1,), error is not None)]))
        if total[-1] > 0:
            ranks.raise_together(error)
        return total[:-1].to(device)
