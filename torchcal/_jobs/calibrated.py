"""Applies a calibrator to stored outputs a page at a time, with the checks that a fit would make."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.segment import SegmentScaler
from torchcal._calibrators.temperature import TemperatureScaler
from torchcal._core.errors import RefusalError
from torchcal._core.issues import argument, warn_of
from torchcal._core.linear_logits import CPU_PRODUCT, LinearLogits
from torchcal._data.batch import Batch
from torchcal._data.checks import RowError
from torchcal._data.reader import Reader
from torchcal._data.reading import Reading
from torchcal._data.source import BatchSource


class Applier:
    """A chain of calibrators that wraps no net is applied whole."""

    def __init__(self, calibrator: Calibrator, probabilities: bool, check: bool = True) -> None:
        calibrator._fitted_values()
        self.links = calibrator._links()
        self.reader = Reader(self.links[0]._spec, needs_labels=False)
        self._calibrator = calibrator
        self.gives_probabilities = probabilities
        self._check = check

    @property
    def keeps_hidden_states(self) -> bool:
        """Whether `LinearLogits` need not be computed, since the map only changes their scale."""
        only_scales = all(isinstance(link, TemperatureScaler) and link._spec.inputs == "logits" for link in self.links)
        return only_scales and not self.gives_probabilities

    def places(self, by: Any) -> list[Tensor]:
        """Of the segments of some samples, as `calibrated` takes them."""
        return self._calibrator._places(by) if isinstance(self._calibrator, SegmentScaler) else []

    def calibrated(self, batch: Batch, places: list[Tensor]) -> Batch:
        if self._check:
            self._check_outputs(batch)
        if self.reader.spec.inputs != self.links[0]._spec.inputs:
            raise RefusalError(
                "probabilities",
                "These outputs are stored as probs, but the calibrator takes logits. Pass the logits, or make it with "
                f"{argument('inputs', 'probs')}.",
            )
        warn_of(*self.reader.issues())

        outputs = batch.outputs
        for link in self.links:
            if isinstance(outputs, LinearLogits):
                outputs = link.calibrate(outputs)
            elif link is self._calibrator and isinstance(link, SegmentScaler):
                outputs = link._shifted(link.base._calibrate(outputs), places)
            else:
                outputs = link._calibrate(outputs)
        if self.gives_probabilities:
            outputs = self._calibrator._probabilities(outputs)
        return replace(batch, outputs=outputs, holds_probs=self.gives_probabilities)

    def _check_outputs(self, batch: Batch) -> None:
        """Refuse outputs that a fit would. Labels, which a test set may fill with -1, serve only to excuse padding."""
        try:
            self.reader.read(replace(batch, labels=None, weights=None))
        except RowError as fault:
            try:
                copy.copy(self.reader).read(batch)
            except ValueError:
                raise fault from None


def computed(batch: Batch) -> Iterator[Batch]:
    """The batch itself, or if it holds hidden states, the logits of a few samples at a time."""
    logits = batch.outputs
    if not isinstance(logits, LinearLogits):
        yield batch
        return
    step = max(1, CPU_PRODUCT // math.prod(logits.shape[1:]))
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        labels, weights = (None if part is None else part[rows] for part in (batch.labels, batch.weights))
        yield replace(batch, outputs=logits[rows].materialize(), labels=labels, weights=weights)


def with_places(batches: Iterator[Batch], places: list[Tensor]) -> Iterator[tuple[Batch, list[Tensor]]]:
    """Each batch with its own part of the places of all samples."""
    n_done = 0
    for batch in batches:
        if batch.outputs.numel() > 0:
            yield batch, [column[n_done : n_done + len(batch.outputs)] for column in places]
            n_done += len(batch.outputs)
    if any(len(column) != n_done for column in places):
        raise ValueError(f"{argument('by')} must have a value for each of the {n_done:,} samples, but has more.")


def calibrated_batches(
    calibrator: Calibrator,
    data: Any,
    labels: Any = None,
    *,
    probabilities: bool,
    check: bool = True,
    by: Any = None,
    **reading: Any,
) -> Iterator[Batch]:
    """Of any stored outputs. `reading` are fields of `Reading`."""
    applier = Applier(calibrator, probabilities, check)
    source = BatchSource(data, labels, applier.reader.spec, Reading(**reading, needs_labels=False))
    batches = (piece for batch in source.batches(applier.reader) for piece in computed(batch))
    for batch, places in with_places(batches, applier.places(by)):
        yield applier.calibrated(batch, places)
