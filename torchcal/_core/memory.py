"""How much memory there is, and how users write an amount of it."""

import contextlib
import functools
import numbers
import re
from pathlib import Path

import torch

from torchcal._core.errors import RefusalError
from torchcal._core.issues import argument

ALWAYS_FREE = 2**22
"""Bytes. Asking how much is free takes as long as a small fit."""
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def parse_bytes(name: str, amount: int | str) -> int:
    """Bytes from a number, or from text such as "2GB" (powers of 1000) or "512 MiB" (of 1024)."""
    size = 0.0
    if isinstance(amount, str):
        if match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)b?\s*", amount.lower(), re.ASCII):
            size = float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]
    elif isinstance(amount, numbers.Real) and not isinstance(amount, bool):
        size = float(amount)
    if not 1 <= size < 2**63:
        raise ValueError(f'{argument(name)} must be a positive number of bytes or text like "2GB", but is {amount!r}.')
    return int(size)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def default_budget(device: torch.device) -> int:
    """What may be used where `max_memory` is not given."""
    return free_memory(device) // 2


def require_memory(what: str, needed: float, max_memory: int | None, device: torch.device, remedy: str) -> None:
    """Refuse work that holds more than the budget allows."""
    if max_memory is None and needed <= ALWAYS_FREE:
        return
    if needed > (allowed := default_budget(device) if max_memory is None else max_memory):
        raise RefusalError(
            "max_memory",
            f"{what}, which needs about {format_bytes(needed)}, but only {format_bytes(allowed)} may be used. {remedy}",
        )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return int(min([psutil.virtual_memory().available, *_container_limits()]))


@functools.cache
def _container_limits() -> list[int]:
    """In a container, the system describes the host."""
    limits = []
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return limits
