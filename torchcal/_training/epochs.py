"""One pass over a loader: takes each step's rows, and at the end scores them together with the other ranks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import NLLOverflowError
from torchcal._core.ranks import Ranks
from torchcal._data.accumulator import Accumulator
from torchcal._data.checks import NotFiniteError
from torchcal._data.collector import Collector, NoRowsError
from torchcal._data.evidence import Evidence
from torchcal._data.layout import Layout
from torchcal._data.reader import BINARY_EVIDENCE, Batch, Reader
from torchcal._data.source import Source
from torchcal._fitting.grid import fit_on_grid
from torchcal._fitting.screening import temperature_caveats
from torchcal._fitting.temperature import fit_temperature
from torchcal._kernels.interface import sums_per_scale
from torchcal._measures.forecasts import kind_for
from torchcal._measures.scorecard import (
    BIN_SCALES,
    Scorecard,
    grid_of,
    interpolated_scorecard,
    scorecard_sums,
    scorecards_of,
)
from torchcal._training.capture.logit_source import Origin

WORST_NLL = torch.finfo(torch.float32).max
WORST_SCORES = {"ece_before": 1.0, "ece_after": 1.0, "nll_before": WORST_NLL, "nll_after": WORST_NLL}

_SOFTMAX_EVIDENCE = 8
"""How many values must look like probabilities before chance is ruled out."""
_LOOK_LIKE_PROBABILITIES = (
    'The outputs were declared as logits, but all look like probabilities. If they are, pass inputs="probs": '
    "read as logits they give a plausible but wrong T."
)


@dataclass(frozen=True)
class Scored:
    temperature: float
    before: Scorecard
    after: Scorecard
    layout: Layout
    problem: str | None = None
    caveats: tuple[str, ...] = ()

    def scores(self) -> dict[str, float]:
        values = (self.before.ece, self.after.ece, min(self.before.nll, WORST_NLL), min(self.after.nll, WORST_NLL))
        return dict(zip(WORST_SCORES, values, strict=True))


class Epoch:
    """Keeps no rows, and scores them at a given T."""

    _derived = False

    def __init__(self, ranks: Ranks, n_bins: int, temperature: float, max_memory: int | None = 0) -> None:
        self.ranks = ranks
        self.error: Exception | None = None
        """Held back until all ranks can raise it."""
        self.obstacle: str | None = None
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

    def add(self, logits: Tensor, labels: Tensor, origin: Origin, name: str) -> None:
        """On a GPU, an error may come from a later batch or from `finish`. It still names its own batch."""
        reader = self._reader = self._reader or Reader(origin.contract, any_width=True)
        self._declared_by_loss = origin.watches_loss
        if self.obstacle is not None:
            return
        # A loss's arguments were copied already.
        batch = Batch(logits, labels, name=name, memory="ours" if origin.watches_loss else "volatile")
        blocks = reader.take(batch, poll=True)
        self._layout, self._n_values = reader.layout, self._n_values + logits.numel()
        self._heed(reader)
        self._collector.add(batch, self._evidence.rows.numbered(batch, blocks))

    def check(self) -> None:
        """A collective: raise what any rank has found wrong with its rows."""
        try:
            if self._reader is not None and self.error is None:
                self._collector.wait(self._reader)
                self._heed(self._reader)
        except Exception as error:
            self.error = error
        self.ranks.raise_together(self.error)

    def finish(self) -> Scored | None:
        """A collective. Afterwards `obstacle` and `caveats` are those of all ranks; None goes with an obstacle."""
        self.check()
        reader = self._reader
        if reader is not None and not self._declared_by_loss and reader.resembles_probabilities(BINARY_EVIDENCE):
            self.caveats.append(_LOOK_LIKE_PROBABILITIES)
        obstacles, caveats = zip(*self.ranks.gather((self.obstacle, self.caveats)), strict=True)
        self.obstacle = next(filter(None, obstacles), None)
        self.caveats = list(dict.fromkeys(caveat for part in caveats for caveat in part))
        if self.obstacle is None:
            try:
                return self._score(self._collector.finish(self._layout, self.ranks, self._evidence))
            except (NoRowsError, NLLOverflowError) as fault:
                self.obstacle = str(fault)
        return None

    def release(self) -> None:
        """Free the rows now: the collector refers back to this object, so they would wait for the garbage collector."""
        self.__dict__.clear()

    def _heed(self, reader: Reader) -> None:
        """Diverged logits spoil only this epoch. Any other fault is the user's to fix."""
        if isinstance(reader.fault, NotFiniteError):
            self.obstacle = self.obstacle or str(reader.fault)
        elif reader.fault is not None:
            raise reader.fault
        softmax = reader.layout is not None and not reader.layout.independent
        if softmax and self._n_values >= _SOFTMAX_EVIDENCE and reader.resembles_probabilities():
            raise ValueError(_LOOK_LIKE_PROBABILITIES)

    def _sums(self, block: Block) -> Tensor:
        assert self._layout is not None
        return scorecard_sums(block, kind_for(self._layout, None), self._n_bins, self._scales, self._derived)

    def _totals(self, source: Source) -> Tensor:
        """A row for each scale: of what was spilled, and of what ranks with room still hold."""
        count = len(self._scales)
        return source.total(self._spilled, count * sums_per_scale(self._n_bins)).view(count, -1)

    def _score(self, source: Source) -> Scored:
        before, after = map(Scorecard.from_sums, self._totals(source))
        return Scored(self._temperature, before, after, source.layout)


class FittingEpoch(Epoch):
    """Fits T, starting from the given one. Past `max_memory` it keeps sums on a grid of temperatures."""

    _derived = True

    def _score(self, source: Source) -> Scored:
        if source.mode == "one_pass":
            totals = self._totals(source)
            fit = fit_on_grid(grid_of(totals), source.census.weight)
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
            caveats = temperature_caveats(source, fit, check_bias=False)
        # The NLL is convex, so at an optimum any excess over the unscaled one is rounding.
        after = after._replace(nll=fit.nll_after if fit.problem else min(fit.nll_after, before.nll))
        return Scored(fit.temperature, before, after, source.layout, fit.problem, caveats)


def _outliers_in_bins(totals: Tensor, temperature: float, ece: float) -> tuple[str, ...]:
    """With no rows to look at, outliers show as a far lower ECE at a lower T, since a few rows hardly move an ECE."""
    least, scale = min((Scorecard.from_sums(sums).ece, scale) for sums, scale in zip(totals, BIN_SCALES, strict=True))
    if temperature * scale < 1.3 or ece < max(3 * least, least + 0.05):
        return ()
    return (
        f"A few outlying rows seem to decide the fit: at T = {temperature:.4g} the ECE is {ece:.3f}, but near "
        f"T = {1 / scale:.2g} it is {least:.3f}. To have them named, raise max_memory.",
    )
