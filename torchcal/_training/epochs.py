"""One pass over a loader: takes each step's rows, and at the end scores them together with the other ranks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import NLLOverflowError
from torchcal._core.ranks import Ranks
from torchcal._data.batch_buffer import Backlog, joined
from torchcal._data.checks import NotFiniteError
from torchcal._data.collector import Collector, NoRowsError
from torchcal._data.layout import Layout
from torchcal._data.reader import BINARY_EVIDENCE, Batch, Reader
from torchcal._data.source import Source
from torchcal._fitting.grid import GridSums
from torchcal._fitting.temperature import fit_temperature
from torchcal._measures.forecasts import kind_for
from torchcal._measures.scorecard import Scorecard, scorecard_of
from torchcal._measures.streamed import BIN_SCALES, StreamedScorecards, interpolated_scorecard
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

    def __init__(self, ranks: Ranks, n_bins: int, temperature: float) -> None:
        self.ranks = ranks
        self.error: Exception | None = None
        """Held back until all ranks can raise it."""
        self.obstacle: str | None = None
        """Why the epoch cannot be scored."""
        self.caveats: list[str] = []
        self._n_bins, self._temperature = n_bins, temperature
        self._reader: Reader | None = None
        self._n_values = 0
        self._declared_by_loss = False
        self._backlog = Backlog()
        self._collector = Collector(0, self._spill)
        self._cards = StreamedScorecards((1.0, 1 / temperature), n_bins)

    def add(self, logits: Tensor, labels: Tensor, origin: Origin, name: str) -> None:
        """The first batch is read at once. Small later ones wait and are read together, which spares a GPU syncs."""
        first = self._reader is None
        self._reader = self._reader or Reader(origin.contract)
        self._declared_by_loss = origin.watches_loss
        # A loss's arguments were copied already.
        batch = Batch(logits, labels, name=name, memory="ours" if origin.watches_loss else "volatile")
        for ready in self._backlog.push(batch, urgent=first):
            self._read(ready)

    def _read(self, batches: list[Batch]) -> None:
        reader = self._reader
        if self.obstacle is not None or reader is None:
            return
        batch = joined(batches)
        try:
            blocks = reader.read(batch)
        except ValueError as fault:
            if batches[1:]:  # Again one by one, so that the message names the batch.
                for single in batches:
                    self._read([single])
            elif isinstance(fault, NotFiniteError):
                self.obstacle = str(fault)
            else:
                raise
            return
        self._n_values += batch.outputs.numel()
        softmax = reader.layout is not None and not reader.layout.independent
        if softmax and self._n_values >= _SOFTMAX_EVIDENCE and reader.resembles_probabilities():
            raise ValueError(_LOOK_LIKE_PROBABILITIES)
        # Another copy pays only if it leaves out ignored rows.
        has_ignored_rows = any(block.weights is not None for block in blocks)
        self._collector.add(replace(batch, memory="volatile") if has_ignored_rows else batch, blocks)

    def finish(self) -> Scored | None:
        """A collective. Afterwards `obstacle` and `caveats` are those of all ranks; None goes with an obstacle."""
        try:
            for ready in self._backlog.drain() if self.error is None else ():
                self._read(ready)
        except Exception as error:
            self.error = error
        reader = self._reader
        if reader is not None and not self._declared_by_loss and reader.resembles_probabilities(BINARY_EVIDENCE):
            self.caveats.append(_LOOK_LIKE_PROBABILITIES)
        self.ranks.raise_together(self.error)
        obstacles, caveats = zip(*self.ranks.gather((self.obstacle, self.caveats)), strict=True)
        self.obstacle = next(filter(None, obstacles), None)
        self.caveats = list(dict.fromkeys(caveat for part in caveats for caveat in part))
        if self.obstacle is None:
            try:
                return self._score(self._collector.finish(None if reader is None else reader.layout, self.ranks))
            except (NoRowsError, NLLOverflowError) as fault:
                self.obstacle = str(fault)
        return None

    def release(self) -> None:
        """Free the rows now: the collector refers back to this object, so they would wait for the garbage collector."""
        self.__dict__.clear()

    def _spill(self, block: Block) -> None:
        assert self._reader is not None
        assert self._reader.layout is not None
        self._cards.add(block, kind_for(self._reader.layout, None))

    def _score(self, source: Source) -> Scored:
        before, after = map(Scorecard.from_sums, self._cards.totals(source, kind_for(source.layout, None)))
        return Scored(self._temperature, before, after, source.layout)


class FittingEpoch(Epoch):
    """Fits T, starting from the given one. Past `max_memory` it keeps sums on a grid of temperatures."""

    def __init__(self, ranks: Ranks, n_bins: int, temperature: float, max_memory: int | None) -> None:
        super().__init__(ranks, n_bins, temperature)
        self._backlog = Backlog(max_memory)
        self._collector = Collector(max_memory, self._spill)
        self._cards = StreamedScorecards(BIN_SCALES, n_bins)
        self._grid = GridSums()

    def _spill(self, block: Block) -> None:
        super()._spill(block)
        self._grid.add(block)

    def _score(self, source: Source) -> Scored:
        kind = kind_for(source.layout, None)
        if source.mode == "one_pass":
            fit, totals = self._grid.fit(source), self._cards.totals(source, kind)
            before, after = (interpolated_scorecard(totals, scale) for scale in (1.0, fit.scale))
        else:
            fit = fit_temperature(source, self._temperature)
            before, after = (scorecard_of(source, kind, self._n_bins, scale) for scale in (1.0, fit.scale))
        before, after = before._replace(nll=fit.nll_before), after._replace(nll=fit.nll_after)
        return Scored(fit.temperature, before, after, source.layout, fit.problem, fit.caveats)
