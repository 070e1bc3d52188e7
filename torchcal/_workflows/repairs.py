"""Writes a report's repairs as code, and tries them on a sample of the rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.registry import METHODS, class_of
from torchcal._core.block import Block
from torchcal._core.issues import quietly
from torchcal._core.precision import HOST, upcast
from torchcal._data.rows import Rows
from torchcal._fitting.fit_statistics import score_rows
from torchcal._fitting.folds import mean_and_error
from torchcal._fitting.screening import CLOSE_LOOK

_LEAST_TRIAL_ROWS = 256
"""Of a vocabulary, a sample holds fewer, which show nothing."""
_LEAST_SEGMENT_ROWS = 20
"""For each class. On fewer, the gain of a fit is mostly chance."""
_N_FOLDS, _STANDARD_ERRORS = 4, 2.0


@dataclass
class Calls:
    """Writes a fit in the names of `report`'s own arguments."""

    data: list[str]
    """The names of the rows, such as preds and target; none if they cannot be read again."""
    settings: dict[str, Any]
    """The constructor's arguments."""
    options: dict[str, Any]
    """Those of `fit`."""
    has_model: bool
    conditions: list[str] | None = None
    """Those of the `Segments`, if a fit can be given weights."""

    def text(self, method: str, segment: int | None = None) -> str:
        """Empty if it cannot be written."""
        given = {name: name for name, value in self.options.items() if value is not None}
        given |= {name: _literal(self.options[name]) for name in given if isinstance(self.options[name], bool | str)}
        if not self.data:
            return ""
        if segment is not None:
            weights = self.options["weights"]
            if self.conditions is None or not (weights is None or _is_plain_vector(weights)):
                return ""
            # A weight of 0 leaves a row out, whatever the rows are stored in.
            condition = self.conditions[segment]
            if "weights" in given:
                given["weights"] = f"[float(weight) * bool({condition}) for weight, value in zip(weights, by)]"
            else:
                given["weights"] = f"[{condition} for value in by]"
        settings = [f"{name}={_literal(value)}" for name, value in self.settings.items()]
        built = ", ".join(["model", *settings] if self.has_model else settings)
        fitted = ", ".join([*self.data, *(f"{name}={text}" for name, text in given.items())])
        return f"torchcal.{METHODS[method].class_name}({built}).fit({fitted})"


def _literal(value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    return f'"{value}"' if isinstance(value, str) and value.isidentifier() else repr(value)


def _is_plain_vector(values: Any) -> bool:
    return (values.ndim if isinstance(values, Tensor) else np.ndim(values)) == 1 and not np.ma.is_masked(values)


@dataclass
class Trials:
    """Fits calibrators to the logits of a sample, on the host."""

    rows: Rows
    _fitted: dict[str, Calibrator] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        return self.rows.held_share == 1 and self.rows.n_scores < 2 * CLOSE_LOOK

    @property
    def can_tell(self) -> bool:
        return self.is_whole or CLOSE_LOOK // self.rows.layout.n_classes >= _LEAST_TRIAL_ROWS

    def fitted(self, method: str) -> Calibrator:
        if method not in self._fitted:
            self._fitted[method] = self._fit(method, self._sample)
        return self._fitted[method]

    def gain(self, method: str, over_temperature: bool) -> float:
        """In mean NLL, on the rows that it was fitted on."""
        if not self.can_tell:
            return 0.0
        result = self.fitted(method).result
        return (
            self.fitted("temperature").result.nll_after if over_temperature else result.nll_before
        ) - result.nll_after

    def beyond(self, method: str, segment: int, earlier: Calibrator | None) -> tuple[float, float]:
        """What a fit to the segment gains after the `earlier` repair, less what it would by chance; and its slope."""
        own = self._segment(segment)
        if len(own) < _LEAST_SEGMENT_ROWS * own.width:
            return 0.0, 1.0
        fitted: Any = self._fit(method, own if earlier is None else replace(own, scores=earlier.calibrate(own.scores)))
        gain = fitted.result.nll_before - fitted.result.nll_after - own.width / len(own)
        return gain, float((fitted.slope if method == "platt" else fitted.weight).mean())

    def helps_segment(self, method: str, segment: int, rival: Calibrator | None) -> bool:
        """Whether a fit to the segment alone beats, in cross-validation, the raw outputs and the repair of all rows."""
        own = self._segment(segment)
        groups: Tensor = own.column("group").unique(return_inverse=True)[1]
        if len(own) == 0 or groups.max() < 2 * _N_FOLDS:
            return False
        # Not stratified: folds with equal shares of each class would confirm a bias that is only noise.
        shuffled = torch.randperm(int(groups.max()) + 1, generator=torch.Generator().manual_seed(0), device=HOST)
        folds, held_out = shuffled[groups] % _N_FOLDS, upcast(own.scores)
        for tested in (folds == fold for fold in range(_N_FOLDS)):
            held_out[tested] = self._fit(method, own[~tested]).calibrate(own.scores[tested])

        def by_group(values: Tensor) -> Tensor:
            return groups.bincount((values * own.all_weights()).reshape(len(own), -1).sum(1))

        ours = score_rows(own, held_out).nll
        for logits in [own.scores] if rival is None else [own.scores, rival.calibrate(own.scores)]:
            gain, error = mean_and_error(by_group(score_rows(own, logits).nll - ours), by_group(torch.ones_like(ours)))
            if not gain > _STANDARD_ERRORS * error:
                return False
        return True

    def _segment(self, segment: int) -> Block:
        return self._sample[self._sample.column("segment") == segment]

    @cached_property
    def _sample(self) -> Block:
        sample = self.rows.sample(CLOSE_LOOK // self.rows.layout.n_classes)
        return sample.map(Block.as_logits).as_block().on_host()

    def _fit(self, method: str, block: Block) -> Calibrator:
        calibrator = class_of(method)(task=self.rows.layout.task, ignore_index=None)
        groups = block.column("group") if self.rows.reader.grouping.is_grouped else None
        evidence: dict[str, Any] = {"weights": block.weights, "weighting": self.rows.counts.weighting, "groups": groups}
        with quietly():
            return calibrator.fit(block.scores, block.labels, progress=False, **evidence)
