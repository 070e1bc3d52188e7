"""Readies rows with unstated logits for a map that learns more than T.

Zeros among probabilities are filled in before the map, which can then learn from them as from any logit. Stand-ins
among softmax logits are masks to the map, since one class's slope must not depend on which others are absent. They are
filled in after it.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import RefusalError
from torchcal._core.log_odds import FARTHEST
from torchcal._core.precision import to_float64, upcast
from torchcal._core.unstated import DEPTH_OF_ZERO, Unstated, is_unstated
from torchcal._data.rows import Rows
from torchcal._fitting.stated import A_HANDFUL, as_sentinels, depth_of_unstated, stated, widest_depth
from torchcal._fitting.temperature import TemperatureFit, fit_temperature
from torchcal._fitting.unstated import learn_unstated, rows_filled

_LEAST_MASK_DEPTH, _HEADROOM = 500.0, 4
_TELLING_ROWS = 256


class ReadyRows(NamedTuple):
    rows: Rows
    unstated: Unstated | None = None
    mask_depth: float = math.inf
    """Where these rows state everything: later logits that lie this deep are masks."""


def ready_for_a_curve(rows: Rows) -> ReadyRows:
    """Probabilities are converted for good. The passes that this takes are not counted."""
    are_probs = rows.spec.inputs == "probs"
    if are_probs:
        rows.convert(as_sentinels)
    widest, has_masks = widest_depth(rows)
    if widest >= FARTHEST / _HEADROOM:
        _require_usual_size(rows)
    if not has_masks:  # A GPU's blocks are assumed to have some, which makes them slower to read.
        rows = rows.map(lambda block: replace(block, masked=False), same_counts=True)
    depth = depth_of_unstated(rows, widest)
    if depth == math.inf:
        has_no_limit = are_probs or rows.layout.sigmoid or widest >= FARTHEST
        return ReadyRows(rows, None, math.inf if has_no_limit else max(_LEAST_MASK_DEPTH, _HEADROOM * widest))

    fit = _stated_fit(rows, depth)
    # A bias can hide all that the rows tell from a temperature. Its T then says nothing of their scale.
    is_at_chance = fit.problem is not None or bool(fit.caveats)
    learnt = learn_unstated(rows, depth, 1.0 if is_at_chance else fit.temperature, for_a_curve=True)
    if not (are_probs or rows.layout.sigmoid):
        return ReadyRows(_recounted(rows.map(partial(stated, depth=depth)), rows), learnt.unstated)
    if are_probs or learnt.n_labels > A_HANDFUL:
        return ReadyRows(rows_filled(rows, learnt.unstated), learnt.unstated)
    # A far score on the side of its label costs nothing. So few on the other side tell nothing, but would bend a curve.
    return ReadyRows(_recounted(rows.map(partial(_without_far_mistakes, depth=depth)), rows), learnt.unstated)


def ready_for_a_table(rows: Rows) -> ReadyRows:
    """A table takes probabilities as they are. Only the temperature that it falls back on needs their zeros filled."""
    if rows.spec.inputs == "logits":
        return ready_for_a_curve(rows)
    if not rows.counts.n_zeros:
        return ReadyRows(rows)
    unstated = learn_unstated(rows, DEPTH_OF_ZERO, _stated_fit(rows, DEPTH_OF_ZERO).temperature).unstated
    own = rows.map(lambda block: block, same_counts=True)
    own.spec = replace(rows.spec, unstated=unstated)
    return ReadyRows(own, unstated)


def _require_usual_size(rows: Rows) -> None:
    """Maps take what lies at `FARTHEST` for infinite. That suits a mask or a stray score, but not the real ones."""

    def sizes(tile: Block) -> Tensor:
        """Of each row's top logit, or of each yes-or-no logit."""
        logits = upcast(tile.scores if tile.sigmoid else tile.scores.amax(1))
        return to_float64(logits.abs()[(tile.all_weights() > 0) & (logits > -math.inf)])

    found = rows.sample(_TELLING_ROWS).gather(sizes)
    if len(found) and found.quantile(0.1, interpolation="lower") > FARTHEST / 1e4:
        text = f"The scores are too large to be fitted: half of them exceed {found.median():.1e}. Scale them down."
        raise RefusalError("overflow", text)


def _stated_fit(rows: Rows, depth: float) -> TemperatureFit:
    passes = rows.progress.passes
    fit = fit_temperature(rows.map(partial(stated, depth=depth), same_counts=True), baseline=False)
    rows.progress.passes = passes
    return fit


def _recounted(fewer: Rows, rows: Rows) -> Rows:
    """Leaving rows out must not change how the weights of the others are read."""
    counts = rows.counts
    fewer.counts = replace(fewer.counts, weighting=counts.weighting, weighting_assumed=counts.weighting_assumed)
    return fewer


def _without_far_mistakes(block: Block, depth: float) -> Block:
    is_mistake = (block.scores < 0) == (block.labels > 0.5)
    is_far = is_unstated(upcast(block.scores), depth, sigmoid=True)
    return replace(block, weights=block.all_weights().masked_fill(is_far & is_mistake, 0))
