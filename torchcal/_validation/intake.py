"""Takes the rows of one loader, a step at a time, and at the end pools them with those of the other ranks."""

from dataclasses import dataclass, replace
from functools import partial, reduce

import torch
from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._core.errors import NoRowsError
from torchcal._core.issues import warn_of
from torchcal._core.precision import HOST
from torchcal._core.ranks import Ranks
from torchcal._data.batch import Batch, Memory
from torchcal._data.checks import NotFiniteError
from torchcal._data.collector import Collector
from torchcal._data.grouping import Grouping
from torchcal._data.reader import Checked, Reader
from torchcal._data.rows import Rows, Summary
from torchcal._data.signs import ProbabilitySigns
from torchcal._data.spec import Layout, Spec
from torchcal._data.upsampling import at_mask_size
from torchcal._measures.scorecard import scorecard_summary
from torchcal._validation.scoring import sums_before_and_after
from torchcal._validation.settings import Settings

VOCABULARY_MEMORY = 2**26
"""What a temperature keeps of a vocabulary's logits, unless max_memory says otherwise."""
_SAMPLES_IN_A_RUN = 6
"""A cut through every sixth sample makes a standard error at most about 3% too small."""


class UnscorableError(Exception):
    """This pass gives no figures, as when the net has diverged, but the run can go on."""


@dataclass(frozen=True)
class RowFormat:
    """How to read the logits and labels of a step."""

    spec: Spec
    are_logits: bool = False
    """A loss takes them as logits, or a linear layer made them. So if they lie in (0, 1), that is by chance."""
    memory: Memory = "volatile"


class Intake:
    """Keeps rows while they fit in `max_memory`, and past that only the sums of `summary`.

    Args:
        calibrator: One that is not a temperature, and so needs every batch to have the same classes.
        is_for_fit: The rows will be fitted, and not only scored.
    """

    def __init__(
        self,
        ranks: Ranks,
        summary: Summary,
        max_memory: int | None,
        calibrator: Calibrator | None,
        is_for_fit: bool,
    ) -> None:
        self.ranks = ranks
        self.error: Exception | None = None
        """Held back until all ranks can raise it."""
        self.skip_reason: str | None = None
        """Why the rows cannot be scored."""
        self.are_logits = False
        """It is known that the rows are no probabilities, however they look."""
        self._summary = summary
        self._max_memory = max_memory
        self._any_width = calibrator is None or calibrator._any_width
        self._is_for_fit = is_for_fit
        self._grouping = Grouping(is_paired=is_for_fit)
        self._start(Spec())  # For a rank that gets no batch.

    @staticmethod
    def keeping(ranks: Ranks, settings: Settings) -> "Intake":
        """For rows whose T is not known yet."""
        summary = partial(scorecard_summary, n_bins=settings.n_bins)
        return Intake(ranks, summary, settings.max_memory, settings.template, is_for_fit=True)

    @staticmethod
    def summing(ranks: Ranks, settings: Settings, calibrator: Calibrator | None) -> "Intake":
        """For rows that are only scored, with a fitted calibrator or with none. No row is kept."""
        summary = partial(sums_before_and_after, n_bins=settings.n_bins, calibrator=calibrator)
        return Intake(ranks, summary, 0, calibrator, is_for_fit=False)

    def _start(self, spec: Spec) -> None:
        self._reader = Reader(spec, any_width=self._any_width, grouping=self._grouping, max_memory=self._max_memory)
        self._collector = Collector(self._reader, self._max_memory, self._summary, may_drop_rows=self._any_width)

    @property
    def layout(self) -> Layout | None:
        return self._reader.spec.layout

    @property
    def n_rows(self) -> int:
        return self._grouping.n_rows

    @property
    def n_bytes(self) -> int:
        return self._collector.n_bytes

    @property
    def device(self) -> torch.device:
        return self._collector.device or HOST

    def take_turn(self, turn: int, n_turns: int) -> None:
        """This rank has every `n_turns`-th sample, from number `turn` on."""
        self._grouping.turn = turn
        self._grouping.n_turns = n_turns

    def add(self, logits: Tensor, labels: Tensor, row_format: RowFormat, name: str, n_samples: int = 0) -> None:
        """An error may come from a later batch or from `rows`. It still names its own batch.

        Args:
            n_samples: How many texts or images the batch had. More rows than that are their tokens or pixels, flat.
        """
        self.are_logits |= row_format.are_logits
        if self.skip_reason is not None:
            return
        if self.layout is None:
            self._start(row_format.spec)
        batch = Batch(logits, labels, name=name, memory=row_format.memory)
        if 0 < n_samples < len(logits) and logits.ndim <= 2:
            batch = replace(batch, lengths=_even_lengths(len(logits), n_samples))
        for tile in at_mask_size(batch, self._reader):
            self._collect(self._reader.take(tile, poll=True))

    def check_sample(self) -> None:
        """A collective, after the few batches of a sanity check: raise what is wrong with any rank's rows."""
        self._close(will_be_fitted=False)

    def rows(self) -> Rows:
        """A collective, after the last batch. It raises what is wrong with any rank's rows."""
        self._close(will_be_fitted=self._is_for_fit)
        for reason in self.ranks.gather(self.skip_reason):
            if reason is not None:
                raise UnscorableError(reason)
        try:
            return self._collector.rows(self.ranks)
        except NoRowsError as error:
            raise UnscorableError(str(error)) from error

    def _close(self, will_be_fitted: bool) -> None:
        try:
            if self.error is None:
                self._collect(self._reader.flush())
                self._collector.close()
                self._handle_faults()
        except Exception as error:
            self.error = error
        # One rank's few logits may lie in (0, 1) by chance, so the rows of all are judged together.
        of_ranks = self.ranks.gather((self._reader.spec, self._reader.signs, self.are_logits), self.error)
        specs, signs, are_logits = zip(*of_ranks, strict=True)
        spec = next((own for own in specs if own.layout is not None), None)
        if spec is not None and not any(are_logits):
            warn_of(*reduce(ProbabilitySigns.joined_with, signs).issues(spec, fitting=will_be_fitted))

    def _collect(self, due: list[Checked]) -> None:
        self._handle_faults()
        for checked in due:
            if not checked.block.is_linear:
                self._collector.add(checked)
                continue
            # The head may change before the pass ends, as when an average of weights is swapped out: so compute now.
            if self._collector.budget is None and self._any_width:
                self._collector.budget = VOCABULARY_MEMORY
            for part in checked.block.computed():
                self._collector.add(Checked(part, "volatile"))

    def _handle_faults(self) -> None:
        """Diverged logits spoil only this pass. Any other fault is the user's to fix."""
        reader = self._reader
        if isinstance(reader.fault, NotFiniteError):
            self.skip_reason = self.skip_reason or str(reader.fault)
        elif reader.fault is not None:
            raise reader.fault
        # Rows that sum to 1 are no accident, so they need not wait for the end of the pass.
        if reader.signs.look_like_probabilities(reader.spec) and not reader.layout.sigmoid:
            warn_of(*reader.issues())


def _even_lengths(n_rows: int, n_samples: int) -> int | list[int]:
    """Where the step selected some rows, the samples' ends are unknown. Runs of several then cut through few."""
    if n_rows % n_samples == 0:
        return n_rows // n_samples
    n_runs = max(1, n_samples // _SAMPLES_IN_A_RUN)
    length, n_longer = divmod(n_rows, n_runs)
    return [length + 1] * n_longer + [length] * (n_runs - n_longer)
