"""Finds the depth beyond which logits are unstated, and gives the rows without those.

A logit's depth is how far it lies below its row's top, or for a sigmoid from 0. Real depths are spread without a break,
however large their scale. Stand-ins lie beyond a stretch that is empty, and are less often the label than real logits.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import is_free_to_read, is_masked, to_float64, upcast, work_dtype
from torchcal._core.sums import summed
from torchcal._core.unstated import DEPTH_OF_ZERO, depths_of, is_unstated, with_sentinels
from torchcal._data.rows import Rows
from torchcal._data.rules import RANGE_SLACK, is_rounded

A_HANDFUL = 5
_LEAST_DEPTH = {False: 50.0, True: 20.0}
"""Of a stand-in among logits, such as -100, and among the logarithms of probabilities, such as a clip at 1e-12."""
_STEPS, _N_STEPS = 4, 4 * 130
"""Depths are counted in so many steps to each doubling, from 1 to the end of float32."""
_LEAST_RATIO, _WIDE_RATIO = 1.3, 16
"""Of the depths at the two ends of an empty stretch."""
_REAL_EVIDENCE, _FAR_EVIDENCE = 10, 1
"""n real depths leave a stretch of ratio r empty, beside them, with a chance of about r^-n. These bound n log r."""
_MOST_FAR_LABELS = 0.05
_HEADROOM = 4
"""New logits may lie so many times deeper than any that the fit saw, and still be real."""
_FINE_STEPS, _BIASED_STEPS = (100, 127, 255, 256, 1000), 2
_GLIMPSE_SCORES, _GLIMPSE_ROWS, _SAMPLE_SCORES = 2**12, 4, 2**16


def as_sentinels(block: Block) -> Block:
    """Probabilities as logits whose zeros are still known."""
    return block.with_logits(with_sentinels(block.scores, block.sigmoid)) if block.probs else block


def stated(block: Block, depth: float) -> Block:
    """The same rows as logits in which the unstated are masks. A label that falls on one loses its weight."""
    block = as_sentinels(block)
    if depth == math.inf:
        return block
    logits = upcast(block.without_padding().scores)
    unstated = is_unstated(logits, depth, block.sigmoid)
    if block.sigmoid:
        weights = block.all_weights().masked_fill(unstated, 0)
        return replace(block, scores=logits.masked_fill(unstated, 0), weights=weights)
    share = 1 - unstated_share(block, unstated)
    if block.soft:
        block = replace(block, labels=block.labels.masked_fill(unstated, 0) / share.clamp(min=1e-30)[:, None])
    else:  # A true class of -inf would make a kernel's sum NaN, even with no weight.
        unstated = unstated & (share > 0)[:, None]
    block = block.with_logits(logits.masked_fill(unstated, -math.inf))
    return replace(block, weights=block.all_weights() * share, masked=True, padded=False)


def without_lowest_steps(block: Block) -> Block:
    """Softmax probabilities that were rounded, with 0 for those that rounding biases.

    Small values are the more common, so more are rounded up to 0.01 than down to it. Among many classes a test would
    take that for underconfidence. The bias falls with the square of the number of steps.
    """
    if not block.probs or block.sigmoid:
        return block
    probs = block.scores
    is_low = torch.zeros_like(probs, dtype=torch.bool)
    for n_steps in _FINE_STEPS:
        is_low |= is_rounded(probs, n_steps)[:, None] & (probs < (_BIASED_STEPS + 0.5) / n_steps)
    return replace(block, scores=probs.masked_fill(is_low & (probs < probs.amax(1, keepdim=True)), 0))


def unstated_share(block: Block, unstated: Tensor) -> Tensor:
    """(n,) how much of each softmax row's label falls on these classes."""
    if block.soft:
        return (block.labels * unstated).sum(1).clamp(max=1)
    return unstated.gather(1, block.labels[:, None])[:, 0].float()


def stated_in_one_pass(block: Block) -> Block:
    """For rows that cannot wait for the others: their `stated` form, at the depth that they show by themselves.

    A GPU is not waited for, so there only exact zeros are found.
    """
    are_probs, block = block.probs, as_sentinels(block)
    depth = math.inf
    if is_free_to_read(block.scores) and _may_have_stand_ins(block, are_probs):
        depth = _depth_in(summed(_counts_by_depth, block.small_tiles()), are_probs)
    if are_probs:
        depth = min(depth, DEPTH_OF_ZERO)
    return stated(block, depth)


def stated_if_cut(block: Block) -> Block:
    """The `stated` form of softmax rows that lack mass, since their zeros claim nothing. Others stay as they are."""
    if block.sigmoid:
        return block
    if not block.probs:
        own = stated_in_one_pass(block)
        return own if own is not block and float(block.without_padding().scores.max()) <= 0 else block
    miss = (1 - block.scores.sum(1, dtype=work_dtype(block.scores.dtype))).abs() * block.is_counted()
    return stated_in_one_pass(without_lowest_steps(block)) if float(miss.max()) > RANGE_SLACK else block


def depth_of_unstated(rows: Rows, widest: float | None = None) -> float:
    """From all rows, given their `widest_depth` if that is known. It is infinite if they state everything."""
    are_probs, logits = rows.spec.inputs == "probs", rows.map(as_sentinels, same_counts=True)
    if widest is None:
        widest = widest_depth(logits)[0]
    if widest <= least_depth(rows):
        return depth_of_zeros(rows)
    # Counting takes several passes' time. It can find nothing if a sample's depths run on to the widest of all.
    sample = logits.sample(max(_GLIMPSE_ROWS, _SAMPLE_SCORES // rows.layout.n_classes))
    depths = sample.gather(lambda block: _counted_depths(block).flatten()).numpy()
    if not has_empty_stretch(np.append(depths, widest), are_probs):
        return depth_of_zeros(rows)
    counts = logits.sum(_counts_by_depth, tiled=True, is_pass=False)
    return min(_depth_in(counts, are_probs), depth_of_zeros(rows))


def depth_of_zeros(rows: Rows) -> float:
    """The depth as far as it is known without a pass."""
    return DEPTH_OF_ZERO if rows.counts.n_zeros else math.inf


def least_depth(rows: Rows) -> float:
    return _LEAST_DEPTH[rows.spec.inputs == "probs"]


def glimpse(block: Block) -> Block:
    """A view of so few rows that the host can look at them for next to nothing."""
    n_rows = max(_GLIMPSE_ROWS, _GLIMPSE_SCORES // block.width)
    return block[:: -(-len(block) // n_rows)]


def shows_stand_ins(scores: Tensor, sigmoid: bool, are_probs: bool) -> bool:
    """Whether the logits of a `glimpse`, on the host, have deep ones beyond an empty stretch."""
    low, high = (end.item() for end in scores.aminmax())
    if max(high, 0) - min(low, 0) <= _LEAST_DEPTH[are_probs]:
        return False
    return has_empty_stretch(depths_of(upcast(scores), sigmoid).numpy(), are_probs)


def has_empty_stretch(depths: NDArray[np.floating], are_probs: bool) -> bool:
    """Whether some of these depths are those of stand-ins, by their size and the break before them."""
    least = _LEAST_DEPTH[are_probs]
    deep = depths[(depths > least / _LEAST_RATIO) & (depths < (DEPTH_OF_ZERO if are_probs else math.inf))]
    if not (deep > least).any():
        return False
    deep = np.sort(deep)
    return bool(deep[0] > least or (deep[1:] > _LEAST_RATIO * deep[:-1]).any())


def gaps_of(block: Block, ignored: float = 0.0) -> Tensor:
    """How far each label lies below the top logit, in the shape of the weights."""
    if block.sigmoid:
        logits = upcast(block.scores)
        gaps = logits.clamp(min=0).addcmul_(logits, block.labels, value=-1).nan_to_num_(0, math.inf)
    else:
        true = block.scores.gather(1, block.labels[:, None])[:, 0] if block.true_scores is None else block.true_scores
        gaps = block.scores.amax(1).float() - true.float()
    return gaps if block.weights is None else gaps.masked_fill_(block.weights == 0, ignored)


def widest_depth(rows: Rows) -> tuple[float, bool]:
    """The greatest depth of a logit that is no mask, and whether there are masks. Without any, nothing is copied."""
    widest, has_masks = rows.gather(_survey).amax(0).tolist()
    if has_masks:
        widest = float(rows.gather(_depth_beside_masks).max())
    return widest, bool(has_masks)


def _survey(block: Block) -> Tensor:
    if block.sigmoid and block.weights is None:
        lowest, top = block.scores.aminmax()
        return torch.stack([torch.maximum(top, -lowest).float(), is_masked(lowest)])[None]
    if block.sigmoid:  # An ignored label's output may still serve a matrix.
        lowest = block.scores.amin()
        depths = block.scores.abs()
    else:
        lowest, top = _extremes(block.scores)
        depths = top.float() - lowest.float()
        lowest = lowest if block.weights is None else lowest.masked_fill(block.weights == 0, 0)
    if block.weights is not None:
        depths = depths.masked_fill(block.weights == 0, 0)
    return torch.stack([depths.max().float(), is_masked(lowest).any()])[None]


def _extremes(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Of each row. A GPU finds both in one read, but on a CPU that is the slower way."""
    return (scores.amin(1), scores.amax(1)) if scores.is_cpu else scores.aminmax(dim=1)


def _depth_beside_masks(block: Block) -> Tensor:
    return torch.stack([_counted_depths(tile).max().float() for tile in block.tiles()])


def _counted_depths(tile: Block) -> Tensor:
    """They are 0 for masks, and for rows that do not count."""
    depths = depths_of(upcast(tile.scores), tile.sigmoid).nan_to_num_(0, 0)
    return depths if tile.weights is None else depths.masked_fill_((tile.weights == 0).reshape(len(tile), -1), 0)


def _may_have_stand_ins(block: Block, are_probs: bool) -> bool:
    """By a glimpse, and by the row whose label has the lowest logit."""
    scores = block.scores
    if scores.numel() > _GLIMPSE_SCORES:
        if block.soft:
            true = -gaps_of(block).reshape(len(block), -1).amax(1)
        else:
            true = scores.gather(1, block.labels[:, None])[:, 0]
        if block.weights is not None:
            true = true.masked_fill(~block.is_counted(), math.inf)
        scores = torch.cat([glimpse(block).scores, scores[true.argmin()][None]])
    return shows_stand_ins(scores, block.sigmoid, are_probs)


def _counts_by_depth(tile: Block) -> Tensor:
    """(3, steps) the logits below the top at each depth, the labels among them, and the rows that end there."""
    depths = _counted_depths(tile)
    steps = depths.clamp(min=1).log2_().mul_(_STEPS).ceil_().clamp_(max=_N_STEPS - 1).long()
    steps = steps.masked_fill_(depths == 0, _N_STEPS)
    if tile.sigmoid:  # The outcome that lies deep is the one that the logit speaks against.
        labels, label_steps, ends = torch.where(tile.scores < 0, tile.labels, 1 - tile.labels), steps, steps
    else:
        labels, label_steps = tile.labels, steps
        if not tile.soft:
            labels, label_steps = torch.ones_like(tile.labels), steps.gather(1, tile.labels[:, None])
        ends = steps.gather(1, depths.argmax(1, keepdim=True))

    def count(places: Tensor, values: Tensor | None = None) -> Tensor:
        terms = to_float64(depths.new_ones(1) if values is None else values).flatten().expand(places.numel())
        return terms.new_zeros(_N_STEPS + 1).index_add_(0, places.flatten().to(terms.device), terms)[:-1]

    return torch.stack([count(steps), count(label_steps, labels), count(ends)])


def _depth_in(counts: Tensor, are_probs: bool) -> float:
    """A depth within the first empty stretch that only stand-ins explain; infinite if there is none."""
    last_step = int(_STEPS * math.log2(DEPTH_OF_ZERO)) if are_probs else _N_STEPS  # Exact zeros need no finding.
    entries, labels, ends = counts.numpy()[:, :last_step]
    for real, far in itertools.pairwise(np.flatnonzero(entries).tolist()):
        start, end = 2 ** (real / _STEPS), 2 ** ((far - 1) / _STEPS)
        if end < _LEAST_DEPTH[are_probs] or end < _LEAST_RATIO * start:
            continue
        n_real, n_far, width = entries[:far].sum(), entries[far:].sum(), math.log(end / start)
        if n_real * width < _REAL_EVIDENCE or ends[far:].sum() * width < _FAR_EVIDENCE:
            continue
        # A class whose logits are all far too low is still often the label. That is a bias, which a map can mend.
        far_labels = labels[far:].sum()
        are_rarer = far_labels <= A_HANDFUL or far_labels / n_far < labels[:far].sum() / n_real / 2
        if are_rarer or (end >= _WIDE_RATIO * start and far_labels <= _MOST_FAR_LABELS * ends.sum()):
            return min(max(_HEADROOM * start, _LEAST_DEPTH[are_probs]), (start + end) / 2)
    return math.inf
