"""Reads a command's labelled predictions, and puts them and the flags into the library's terms."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow

from torchcal._calibrators.base import Calibrator
from torchcal._cli.from_arrays import is_read_as_table, labelled_arrays
from torchcal._cli.options import Options
from torchcal._cli.predictions import Predictions
from torchcal._cli.printing import Outcome
from torchcal._cli.scales import declared_inputs, rescaled
from torchcal._cli.tables.from_table import labelled_table
from torchcal._core.bins import check_cells
from torchcal._core.errors import first_few
from torchcal._jobs.calibrated import calibrated_batches

_TOP_LABEL_NOTE = "read as the confidence in a predicted class; a T or a fit applies to it, not to the model's logits"


@dataclass(frozen=True)
class LabelledData:
    """Its dicts are keyword arguments of the library's functions."""

    predictions: Predictions
    options: Options
    inputs: str | None
    """What the scores are. None leaves it to the library, which takes them for logits or refuses them."""

    @property
    def scores(self) -> Any:
        return self.predictions.scores

    @property
    def labels(self) -> Any:
        return self.predictions.labels

    @property
    def spec(self) -> dict[str, Any]:
        """How to read the scores."""
        return {
            "task": None if self.predictions.top_label else self.options.task,
            "inputs": self.inputs,
            "class_dim": self.options.class_dim,
            "ignore_index": self.options.ignore_index,
        }

    @property
    def groups(self) -> Any:
        return False if self.options.no_groups else self.predictions.groups

    @property
    def running(self) -> dict[str, Any]:
        """How the rows count, and where to compute."""
        return {
            "weights": self.predictions.weights,
            "weighting": self.options.weighting,
            "groups": self.groups,
            "device": self.options.device,
            "max_memory": self.options.max_memory,
            "progress": self.options.progress,
        }

    def calibrated(self, calibrator: Calibrator, whole_samples: bool = True) -> Iterator[tuple[Any, ...]]:
        """Batches of calibrated logits with their labels and weights. They are never all in memory."""
        batches = calibrated_batches(
            calibrator,
            self.scores,
            self.labels,
            probabilities=False,
            check=False,
            weights=self.predictions.weights,
            by=self.predictions.segments,
            whole_samples=whole_samples or calibrator._takes_by,
            device=self.options.device,
            max_memory=self.options.max_memory,
        )
        return ((batch.outputs, batch.labels, batch.weights) for batch in batches)

    def calibrated_spec(self, calibrator: Calibrator) -> dict[str, Any]:
        """How to read the batches of `calibrated`."""
        spec = self.spec | {"inputs": "logits"}
        if calibrator._spec.layout is not None:
            spec["class_dim"] = calibrator._spec.layout.class_dim
        return spec

    def outcome(self, fields: dict[str, Any], text: str) -> Outcome:
        """A command's result with how its file was read, so that no choice made for the user goes unseen."""
        predictions = self.predictions
        inputs = self.inputs or "logits"
        notes = [_TOP_LABEL_NOTE if predictions.top_label else f"read as {inputs}"]
        if predictions.classes is not None:
            notes.append(f"classes {first_few(predictions.classes, 12)}")
        if predictions.rows_skipped:
            notes.append(f"rows left out for a missing value: {predictions.rows_skipped:,}")

        reading = {
            "inputs": inputs,
            "top_label": predictions.top_label,
            "classes": predictions.classes,
            "rows_skipped": predictions.rows_skipped,
        }
        return Outcome(fields | reading, f"{text}\n{'; '.join(notes)}")


def read_labelled(options: Options) -> LabelledData:
    read = labelled_table if is_read_as_table(options) else labelled_arrays
    predictions = read(options)
    pyarrow.default_memory_pool().release_unused()  # Arrow would keep the table's memory, which the fit may need.
    predictions = rescaled(predictions, options)

    inputs = declared_inputs(predictions, options)
    if inputs is None and options.earlier is not None and options.earlier.has_small_scores:
        inputs = "logits"  # As the similarities of the fit were, though they may all lie in [0, 1].

    shape = predictions.first_scores().shape
    n_classes = shape[1] if len(shape) == 2 else 1
    check_cells(options.bins, n_classes)
    return LabelledData(predictions, options, inputs)
