"""Predictions as the commands take them, whichever kind of file they came from."""

import contextlib
import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchcal._cli.wording import ShellWording
from torchcal._core.bins import check_cells
from torchcal._core.issues import warn, worded_by
from torchcal._data.checks import RANGE_SLACK, RowError
from torchcal._data.spec import Inputs
from torchcal._storage.arrays import ARRAY_SUFFIXES, Array, as_array
from torchcal._storage.shards import Shards
from torchcal._storage.table import TABLE_SUFFIXES, kind_of

_SAMPLE_SIZE = 2**20
_MOSTLY = 0.9
"""A few codes such as -999 among probabilities must not make them pass for logits."""
_ENOUGH_ROWS = 30
_ASK = "Say what they are with --inputs probs or --inputs logits."


@dataclass(frozen=True)
class Predictions:
    path: Path
    scores: Tensor | Array | Shards
    labels: Tensor | Array | None = None
    """None if they lie in the shards."""
    weights: Tensor | Array | None = None
    top_label: bool = False
    columns: list[str] | None = None
    classes: list[str] | None = None
    lines: Any = None
    """For a table, the line of each row that was kept."""
    rows_skipped: int = 0
    groups: Any = None
    segments: Any = None

    def first_scores(self) -> Array:
        return next(iter(self.scores)).scores if isinstance(self.scores, Shards) else as_array("data", self.scores)

    def exponentiated(self) -> "Predictions":
        """For --inputs log-probs."""
        labels, weights, scores = self.labels, self.weights, self.first_scores()
        if isinstance(self.scores, Shards):
            if len(self.scores.files) > 1:
                raise ValueError("--inputs log-probs takes one file. A full row of log-probabilities is also logits.")
            shard = next(iter(self.scores))
            labels, weights = labels if labels is not None else shard.labels, weights or shard.weights
        stated = replace(scores, read=lambda index: scores.read(index).double().exp(), on_disk=True)
        return replace(self, scores=stated, labels=labels, weights=weights)

    @contextlib.contextmanager
    def naming_lines(self) -> Iterator[None]:
        """Make the library's messages point at the table's lines, and not at the rows that were kept."""
        with worded_by(ShellWording(self.path, self.lines)):
            try:
                yield
            except RowError as error:
                raise ValueError(str(error)) from None  # It is worded when it is read, so that must be here.


def is_table(path: Path) -> bool:
    """Raises for a path that is neither a table, nor arrays, nor a folder."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir():
        has_arrays = any(file.suffix.lower() in ARRAY_SUFFIXES for file in path.iterdir())
        return not has_arrays and any(path.rglob("*.parquet"))
    suffix = kind_of(path) or ".txt"
    if suffix not in (*TABLE_SUFFIXES, *ARRAY_SUFFIXES):
        raise ValueError(
            f"{path} must be a table ({', '.join(TABLE_SUFFIXES)}), an array file ({', '.join(ARRAY_SUFFIXES)}) or "
            "a folder of shards. Save it as one of those."
        )
    return suffix in TABLE_SUFFIXES


def reading_notes(args: Namespace, found: Predictions) -> dict[str, Any]:
    """How a file was read, for `recall_reading`."""
    sign = _suspect_sign(args, _sample(found.first_scores())) if args.inputs == "logits" else 0
    return {"columns": found.columns, "classes": found.classes, "log": args.log, "sign": sign}


def recall_reading(args: Namespace, notes: Mapping[str, Any]) -> None:
    """What the flags leave open is as it was for a fit, or for a monitor's first file."""
    args.sign_of_fit = notes.get("sign")
    if notes.get("columns") and args.predicted is None and is_table(args.file):
        args.notes_of_fit = notes
        args.scores, args.classes = args.scores or notes["columns"], args.classes or notes.get("classes")


def declared_inputs(args: Namespace, predictions: Predictions, remedy: str = _ASK) -> Inputs:
    """What --inputs says. Left out it means logits, but only for scores that could hardly be anything else."""
    if args.inputs is not None or predictions.top_label:
        inputs: Inputs = args.inputs or "probs"
        return inputs
    values = _sample(predictions.first_scores())
    if not values.is_floating_point() or values.numel() == 0:
        return "logits"  # The library refuses them, and says why.
    values = values.double()
    share = float(((values >= -RANGE_SLACK) & (values <= 1 + RANGE_SLACK)).double().mean())
    if share >= _MOSTLY:
        raise ValueError(
            f"{'The' if share == 1 else 'Nearly all the'} scores in {predictions.path} lie between 0 and 1, and look "
            f"like probabilities. {remedy}"
        )
    if values.ndim == 2 and values.min() >= 0 and bool(((values.sum(1) - 100).abs() <= 2).all()):
        raise ValueError(
            f"The rows of {predictions.path} sum to 100, and look like percentages. Divide them by 100 and pass "
            "--inputs probs, or confirm --inputs logits."
        )
    if _suspect_sign(args, values) not in (0, args.sign_of_fit) and len(values) >= _ENOUGH_ROWS:
        warn(
            "table",
            "The scores were read as logits, though all have one sign, as percentages, counts and log-probabilities "
            "do. If they are logits or margins, confirm it with --inputs logits; or pass --inputs log-probs.",
        )
    return "logits"


def _suspect_sign(args: Namespace, values: Tensor) -> int:
    """1 or -1 if all scores have that sign, and else 0. To a softmax, log-probabilities are sound logits."""
    if values.ndim == 0 or values.numel() == 0 or not values.is_floating_point():
        return 0
    if values.min() >= 0:
        return 1
    is_sigmoid = values.ndim == 1 or values.shape[1:] == (1,) or args.task == "multilabel"
    return -1 if is_sigmoid and values.max() <= 0 else 0


def _sample(scores: Array) -> Tensor:
    """The first values, a million at most."""
    index = tuple(
        slice(0, min(size, max(1, _SAMPLE_SIZE // max(1, math.prod(scores.shape[axis + 1 :])))))
        for axis, size in enumerate(scores.shape)
    )
    return scores.read(index) if math.prod(scores.shape) else torch.empty(0)


def library_options(args: Namespace, predictions: Predictions) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of a `Spec`, and those that say how to run."""
    spec = {
        "task": None if predictions.top_label else args.task,
        "inputs": declared_inputs(args, predictions),
        "class_dim": args.class_dim,
        "ignore_index": args.ignore_index,
    }
    shape = predictions.first_scores().shape
    check_cells(getattr(args, "bins", 1), shape[1] if len(shape) == 2 else 1)
    running = {"device": args.device, "max_memory": args.max_memory, "progress": args.progress}
    counting = {"weighting": args.weighting, "groups": False if args.no_groups else predictions.groups}
    return spec, {"weights": predictions.weights, **counting, **running}
