"""Jobs that write shards: storing a model's outputs, and calibrating stored ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._data.batches import Step, undisturbed
from torchcal._data.feed import Feed
from torchcal._data.layout import Contract
from torchcal._data.progress import Progress
from torchcal._data.reader import Batch, Reader, check_floating
from torchcal._errors import check_choice
from torchcal._kernels.precision import is_masked
from torchcal._primitives.memory import parse_bytes
from torchcal._storage.atomic import PathLike
from torchcal._storage.shards import Shards, write_folder


def write_shards(
    model: nn.Module | None,
    data: Any,
    path: PathLike,
    *,
    labels: Any = None,
    step: Step | None = None,
    batch_size: int = 256,
    dtype: torch.dtype | None = None,
    shard_size: int | str = "128MB",
    progress: bool | None = None,
) -> Shards:
    """Run a model over data once, and store its outputs and the labels in a new folder.

    Args:
        model: None if `data` holds outputs already.
        dtype: Store the outputs in this precision, not their own.
        shard_size: Batches are joined into files of about this many bytes.

    The other arguments are those of `Calibrator.fit`.
    """
    check_choice("dtype", dtype, (torch.float16, torch.bfloat16, torch.float32, torch.float64, None))
    if model is None and step is None and hasattr(data, "shape"):
        step = _as_given  # Storing needs no class axis, so none is looked for.
    reader = Reader(Contract(), needs_labels=False)
    feed = Feed(reader, data, labels, model=model, step=step, batch_size=batch_size)
    with undisturbed(model):
        return _write(feed, path, "logits", lambda batch: _narrowed(batch.outputs, dtype), shard_size, progress)


def apply_to_shards(
    calibrator: Calibrator,
    source: PathLike | Shards,
    destination: PathLike,
    *,
    probabilities: bool = False,
    device: torch.device | str | None = None,
    shard_size: int | str = "128MB",
    progress: bool | None = None,
) -> Shards:
    """Calibrate stored outputs into a new folder, with their labels. A wrapped model is not run.

    Args:
        probabilities: Write probabilities, under the name "probs", and not logits.
    """
    calibrator._fitted_values()
    reader = Reader(calibrator._contract, needs_labels=False)
    reader.layout = calibrator._layout
    feed = Feed(reader, source, device=device, whole_samples=True)

    def calibrated(batch: Batch) -> Tensor:
        reader.read(batch)  # Refuses what a fit would refuse, so that no NaN is written in silence.
        logits = calibrator.calibrate(batch.outputs)
        return calibrator._probabilities(logits) if probabilities else logits

    with torch.no_grad():
        return _write(feed, destination, "probs" if probabilities else "logits", calibrated, shard_size, progress)


def _write(
    feed: Feed, path: PathLike, name: str, outputs_of: Callable[[Batch], Tensor], size: int | str, show: bool | None
) -> Shards:
    def part(batch: Batch) -> dict[str, Tensor]:
        progress.advance(len(batch.outputs), "writing")
        tensors = {name: outputs_of(batch), "labels": batch.labels, "weights": batch.weights}
        return {key: value for key, value in tensors.items() if value is not None}

    with Progress(show) as progress:
        parts = (part(batch) for batch in feed.batches() if batch.outputs.numel() > 0)
        return write_folder(path, parts, parse_bytes("shard_size", size))


def _as_given(model: None, batch: Any) -> tuple[Any, ...]:
    return batch if isinstance(batch, tuple) else (batch, None)


def _narrowed(outputs: Tensor, dtype: torch.dtype | None) -> Tensor:
    check_floating(outputs)
    if dtype in (None, outputs.dtype):
        return outputs
    narrow = outputs.to(dtype).masked_fill(is_masked(outputs), -torch.inf)
    if (narrow.isposinf() & outputs.isfinite()).any():
        raise ValueError(f"dtype {dtype} cannot hold outputs as large as {float(outputs.max()):g}. Leave dtype out.")
    return narrow
