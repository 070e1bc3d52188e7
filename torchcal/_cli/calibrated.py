"""Runs a calibrator over stored predictions, a page at a time."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from torchcal._calibrators.base import Calibrator
from torchcal._cli.predictions import Predictions
from torchcal._data.checks import RowError
from torchcal._data.feed import Feed
from torchcal._data.progress import Progress
from torchcal._data.reader import Batch, Reader


def calibrated_batches(
    calibrator: Calibrator, found: Predictions, args: Namespace, *, probabilities: bool, for_scoring: bool = False
) -> Iterator[Batch]:
    """The batches with calibrated outputs. `for_scoring` takes rows that a fit has checked already."""
    reader = Reader(calibrator._contract, needs_labels=False)
    reader.layout = calibrator._layout
    # Long sequences may be cut up for scoring, but are written whole.
    options = {"max_memory": args.max_memory} if for_scoring else {"whole_samples": True}
    feed = Feed(reader, found.scores, found.labels, weights=found.weights, device=args.device, **options)
    with Progress(args.progress) as progress:
        for batch in feed.batches():
            if batch.outputs.numel() == 0:
                continue
            if not for_scoring:
                _check_scores(reader, batch)
            logits = calibrator.calibrate(batch.outputs)
            progress.advance(len(logits), "calibrating")
            yield replace(batch, outputs=calibrator._probabilities(logits) if probabilities else logits)


def _check_scores(reader: Reader, batch: Batch) -> None:
    """Refuse scores that a fit would. Labels, which a test set may fill with -1, serve only to excuse padding."""
    try:
        reader.read(replace(batch, labels=None, weights=None))
    except RowError as fault:
        try:
            copy.copy(reader).read(batch)
        except ValueError:
            raise fault from None
