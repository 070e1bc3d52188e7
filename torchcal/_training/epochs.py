"""One pass over a loader: takes each step's rows, and at the end scores them together with the other ranks."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._core.block import Block
from torchcal._core.errors import NLLOverflowError
from torchcal._core.memory import default_budget, format_bytes
from torchcal._core.precision import HOST
from torchcal._core.ranks import Ranks
from torchcal._data.accumulator import Accumulator
from torchcal._data.checks import NotFiniteError
from torchcal._data.collector import Collector, NoRowsError
from torchcal._data.evidence import Evidence
from torchcal._data.layout import Contract, Layout
from torchcal._data.reader import LOOK_LIKE_PROBABILITIES, Batch, Reader
from torchcal._data.source import Source
from torchcal._fitting.grid import fit_on_grid
from torchcal._fitting.screening import BIAS_LEFT, temperature_caveats
from torchcal._fitting.temperature import fit_temperature
from torchcal._kernels.backends import sums_per_scale
from torchcal._measures.forecasts import kind_for
from torchcal._measures.scorecard import (
    BIN_SCALES,
    Scorecard,
    grid_of,
    interpolated_scorecard,
    scorecard_sums,
    scorecards_of,
)
from torchcal._training.capture.logit_source import LogitSource

WORST_NLL = torch.finfo(torch.float32).max
WORST_SCORES = {"ece_before": 1.0, "ece_after": 1.0, "nll_before": WORST_NLL, "nll_after": WORST_NLL}

_ENOUGH_TO_STOP = 8
"""So many softmax outputs must look like probabilities before a run is stopped for it."""


@dataclass(frozen=True)
class Scored:
    temperature: float
    before: Scorecard
    after: Scorecard
    layout: Layout
    problem: str | None = None
    caveats: tuple[str, ...] = ()
    calibrator: Calibrator | None = None
    """If there is one, `after` is its scorecard."""
    bias: str | None = None
    """What a temperature leaves, if that is much."""

    def warnings(self) -> list[str]:
        """A calibrator has issued its own."""
        return [] if self.calibrator is not None else [*filter(None, (self.problem, *self.caveats))]

    def scores(self) -> dict[str, float]:
        values = (self.before.ece, self.after.ece, min(self.before.nll, WORST_NLL), min(self.after.nll, WORST_NLL))
        return dict(zip(WORST_SCORES, values, strict=True))


class Epoch:
    """Keeps no rows, and scores them at a given T, or after a fitted calibrator."""

    _derived = False

    def __init__(
        self,
        ranks: Ranks,
        n_bins: int,
        temperature: float,
        max_memory: int | None = 0,
        calibrator: Calibrator | None = None,
    ) -> None:
        self.ranks, self.calibrator, self._max_memory = ranks, calibrator, max_memory
        self.error: Exception | None = None
        """Held back until all ranks can raise it."""
        self.skip_reason: str | None = None
        """Why the epoch cannot be scored."""
        self.caveats: list[str] = []
        self._n_bins, self._temperature = n_bins, temperature
        self._scales: tuple[float, ...] = BIN_SCALES if self._derived else (1.0, 1 / temperature)
        self._reader: Reader | None = None
        self._layout: Layout | None = None
        self._n_values = 0
        self._declared_by_loss = False
        self._evidence = Evidence()
        self._spilled = Accumulator(self._sums)
        self._collector = Collector(max_memory, self._spilled)

    def add(self, logits: Tensor, labels: Tensor, logit_source: LogitSource, name: str, lent: bool = False) -> None:
        """On a GPU, an error may come from a later batch or from `finish`. It still names its own batch."""
        reader = self._reader = self._reader or Reader(logit_source.contract, any_width=self.calibrator is None)
        self._declared_by_loss = logit_source.watches_loss
        if self.skip_reason is not None:
            return
        # A loss's arguments were copied already.
        batch = Batch(
            logits, labels, name=name, memory="lent" if lent else "ours" if logit_source.watches_loss else "volatile"
        )
        blocks = reader.take(batch, poll=True)
        self._layout, self._n_values = reader.layout, self._n_values + logits.numel()
        self._handle_faults(reader)
        self._collector.add(batch, self._evidence.rows.numbered(batch, blocks))

    def check(self) -> None:
        """A collective: raise what any rank has found wrong with its rows."""
        try:
            if self._reader is not None and self.error is None:
                self._collector.wait(self._reader)
                self._handle_faults(self._reader)
        except Exception as error:
            self.error = error
        self.ranks.raise_together(self.error)

    def finish(self) -> Scored | None:
        """A collective. Afterwards `skip_reason` and `caveats` are those of all ranks; None means skipped."""
        self.check()
        reader = self._reader
        if reader is not None and not self._declared_by_loss and reader.looks_like_probabilities():
            self.caveats.append(LOOK_LIKE_PROBABILITIES)
        skip_reasons, caveats = zip(*self.ranks.gather((self.skip_reason, self.caveats)), strict=True)
        self.skip_reason = next(filter(None, skip_reasons), None)
        self.caveats = list(dict.fromkeys(caveat for part in caveats for caveat in part))
        if self.skip_reason is None:
            try:
                return self._score(self._collector.finish(self._layout, self.ranks, self._evidence))
            except (NoRowsError, NLLOverflowError) as fault:
                self.skip_reason = str(fault)
        return None

    def release(self) -> None:
        """Free the rows now: the collector refers back to this object, so they would wait for the garbage collector."""
        self.__dict__.clear()

    def _handle_faults(self, reader: Reader) -> None:
        """Diverged logits spoil only this epoch. Any other fault is the user's to fix."""
        if isinstance(reader.fault, NotFiniteError):
            self.skip_reason = self.skip_reason or str(reader.fault)
        elif reader.fault is not None:
            raise reader.fault
        softmax = reader.layout is not None and not reader.layout.sigmoid
        if softmax and self._n_values >= _ENOUGH_TO_STOP and reader.looks_like_probabilities():
            raise ValueError(LOOK_LIKE_PROBABILITIES)

    def _sums(self, block: Block) -> Tensor:
        assert self._layout is not None
        sums = scorecard_sums(block, kind_for(self._layout, None), self._n_bins, self._scales, self._derived)
        if self.calibrator is not None and not self._derived:
            sums[1] = self._sums_after(self.calibrator, block)
        return sums

    def _sums_after(self, calibrator: Calibrator, block: Block) -> Tensor:
        assert self._layout is not None
        kind, sums = (
            kind_for(self._layout, None),
            Accumulator(lambda tile: scorecard_sums(tile, kind, self._n_bins, (1.0,))[0]),
        )
        for tile in calibrator._calibrated(block):
            sums.add(tile)
        return cast(Tensor, sums.result())

    def _totals(self, source: Source) -> Tensor:
        """A row for each scale: of what was spilled, and of what ranks with room still hold."""
        count = len(self._scales)
        return source.total(self._spilled, count * sums_per_scale(self._n_bins)).view(count, -1)

    def _score(self, source: Source) -> Scored:
        before, after = map(Scorecard.from_sums, self._totals(source))
        return Scored(self._temperature, before, after, source.layout)


class FittingEpoch(Epoch):
    """Fits T, starting from the given one. Past `max_memory` it keeps sums on a grid of temperatures.

    It also fits a copy of the calibrator, if one is given. That needs the rows.
    """

    _derived = True
    checks_bias = False

    def require_room(self, n_batches: float) -> None:
        """After the first batch, raise if so many like it would be too much for the calibrator."""
        if self.calibrator is None or self._layout is None or n_batches == math.inf:
            return
        self.calibrator._admit(self._layout, self._max_memory, self.ranks, int(self._evidence.rows.n_rows * n_batches))
        require_room(
            self.calibrator, self._collector.held * n_batches, self._max_memory, self._collector.device or HOST
        )

    def _score(self, source: Source) -> Scored:
        scored = self._score_temperature(source)
        if self.calibrator is None:
            return scored
        if source.mode == "one_pass":
            too_much = (
                f"The validation's logits exceed max_memory, so a temperature stands in for "
                f"{type(self.calibrator).__name__} this time. Raise max_memory, or validate on fewer rows."
            )
            return replace(scored, problem=too_much)
        calibrator, size = self._fitted(self.calibrator, source), sums_per_scale(self._n_bins)
        after = Scorecard.from_sums(source.total(lambda block: self._sums_after(calibrator, block), size))
        problem = None if calibrator.result.converged else calibrator.result.reason
        return Scored(scored.temperature, scored.before, after, source.layout, problem, calibrator=calibrator)

    def _fitted(self, template: Calibrator, source: Source) -> Calibrator:
        """It warns for itself."""
        calibrator, options = copy.deepcopy(template), dict[str, Any](max_memory=self._max_memory, progress=False)
        inputs = next(filter(None, self.ranks.gather(None if self._reader is None else self._reader.contract.inputs)))
        calibrator._expect(Contract(source.layout.task, inputs, None, None), None)
        if any(self.ranks.gather(self._evidence.is_grouped)):
            groups = [self._evidence.groups_of(block) for block in source.kept] or [torch.zeros(0, dtype=torch.int64)]
            options["groups"] = torch.cat(groups) + 2**40 * self.ranks.rank
        batches = [(block.scores, block.labels, block.weights) for block in source.kept]
        with torch.inference_mode(False):
            return calibrator.fit_logits(batches, process_group=self.ranks.group, **options)

    def _score_temperature(self, source: Source) -> Scored:
        if source.mode == "one_pass":
            totals = self._totals(source)
            fit = fit_on_grid(grid_of(totals), source.counts.weight)
            before, after = (interpolated_scorecard(totals, scale) for scale in (1.0, fit.scale))
            before = before._replace(nll=fit.nll_before)
            caveats = (
                fit.caveats if fit.problem else _outliers_in_bins(totals, fit.temperature, after.ece) or fit.caveats
            )
        else:
            fit = fit_temperature(source, self._temperature, baseline=False, is_near=self._temperature != 1)
            before, after = scorecards_of(source, kind_for(source.layout, None), self._n_bins, 1.0, fit.scale)
            if not before.nll < math.inf:  # A stated probability of 0, which the fit takes as tiny.
                before = before._replace(nll=fit_temperature(source, fit.temperature).nll_before)
            caveats = () if self.calibrator is not None else temperature_caveats(source, fit, self.checks_bias)
        # The NLL is convex, so at an optimum any excess over the unscaled one is rounding.
        after = after._replace(nll=fit.nll_after if fit.problem else min(fit.nll_after, before.nll))
        if caveats and caveats[0].startswith(BIAS_LEFT):
            bias = f"{caveats[0]} To fit that calibrator at each validation, pass it as calibrator=."
            return Scored(fit.temperature, before, after, source.layout, fit.problem, bias=bias)
        return Scored(fit.temperature, before, after, source.layout, fit.problem, caveats)


def require_room(calibrator: Calibrator, needed: float, max_memory: int | None, device: torch.device) -> None:
    if needed > (allowed := default_budget(device) if max_memory is None else max_memory):
        raise ValueError(
            f"{type(calibrator).__name__} needs all of a validation's logits, {format_bytes(needed)} or so, but "
            f"max_memory allows {format_bytes(allowed)}. Raise it, or validate on fewer rows. Only a temperature "
            "works in any memory."
        )


def _outliers_in_bins(totals: Tensor, temperature: float, ece: float) -> tuple[str, ...]:
    """With no rows to look at, outliers show as a far lower ECE at a lower T, since a few rows hardly move an ECE."""
    least, scale = min((Scorecard.from_sums(sums).ece, scale) for sums, scale in zip(totals, BIN_SCALES, strict=True))
    if temperature * scale < 1.3 or ece < max(3 * least, least + 0.05):
        return ()
    return (
        f"A few outlying rows seem to decide the fit: at T = {temperature:.4g} the ECE is {ece:.3f}, but near "
        f"T = {1 / scale:.2g} it is {least:.3f}. To have them named, raise max_memory.",
    )
