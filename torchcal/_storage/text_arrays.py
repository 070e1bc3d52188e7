"""Text in a format that has only numbers: each row holds one text as UTF-8, padded with zero bytes."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def encoded(texts: Iterable[str | bytes]) -> Tensor:
    """(n, the longest) uint8. A file name that is not valid UTF-8 keeps its bytes."""
    rows = [text if isinstance(text, bytes) else text.encode(errors="surrogateescape") for text in texts]
    if any(row.endswith(b"\0") for row in rows):
        raise ValueError("A text must not end in a zero byte, which pads it in the file. Give binary ids as hex.")
    padded = np.array(rows, dtype=bytes)
    return torch.from_numpy(padded.view(np.uint8).reshape(len(rows), padded.itemsize))


def decoded(rows: Tensor) -> list[str]:
    padded = np.ascontiguousarray(rows.numpy()).view(f"S{rows.shape[1]}")[:, 0]
    return [row.decode(errors="surrogateescape") for row in padded.tolist()]


def of_one_width(parts: Iterable[Tensor]) -> list[Tensor]:
    parts = list(parts)
    width = max(part.shape[1] for part in parts)
    return [torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in parts]
