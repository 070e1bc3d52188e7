"""Brings logits to the resolution of their masks a tile at a time, since all at once they can take gigabytes."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from torchcal._core.resizing import upsampled_rows
from torchcal._data.batch import Batch, check_floating
from torchcal._data.reader import Reader

_HOST_TILE, _DEVICE_TILE = 2**22, 2**26
"""Scores."""


def at_mask_size(batch: Batch, reader: Reader) -> Iterator[Batch]:
    """The batch itself, unless its logits have a lower resolution."""
    outputs, labels = batch.outputs, batch.labels
    size = None
    if outputs.ndim > 3 and labels is not None and isinstance(outputs, Tensor):
        size = reader.settle_for_masks(tuple(outputs.shape), tuple(labels.shape))
    if size is None:
        yield batch
        return

    check_floating(outputs)
    most = _HOST_TILE if outputs.is_cpu else _DEVICE_TILE
    per_row = outputs.shape[1] * math.prod(size[1:])
    n_rows = max(1, most // per_row)
    n_samples = max(1, n_rows // size[0])
    for first in range(0, len(outputs), n_samples):
        samples = slice(first, first + n_samples)
        for start in range(0, size[0], n_rows):
            rows = slice(start, start + n_rows)
            yield replace(
                batch,
                outputs=upsampled_rows(outputs[samples], size, rows),
                labels=_tile_of(labels, samples, rows, len(size)),
                weights=_tile_of(batch.weights, samples, rows, len(size)),
                memory="ours",
                from_file=False,
                continues=start > 0,
            )


def _tile_of(values: Tensor | None, samples: slice, rows: slice, n_axes: int) -> Tensor | None:
    """A copy, since the loader may reuse its memory. Weights may have only one value for each sample."""
    if values is None:
        return None
    if values.ndim <= n_axes:
        return values[samples].clone()
    return values[samples].movedim(-n_axes, 0)[rows].movedim(0, -n_axes).clone()
