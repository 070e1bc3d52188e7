"""Tells finite stand-ins for a mask, such as -1e4, from real logits.

A logit's depth is how far it lies below its row's top, or for a sigmoid below 0. Real depths are spread without a
break, however large their scale. Stand-ins lie far beyond a stretch that is empty, and are hardly ever the true class.
"""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import HOST, finite_masks, to_float64, upcast
from torchcal._data.source import Source
from torchcal._fitting.fit_statistics import summed
from torchcal._fitting.outliers import rows_named

LEAST_DEPTH = 500.0
_HEADROOM = 4
"""New logits may lie so many times deeper than any that the fit saw, and still be real."""
_OCTAVES = 130
_MOST_TRUE_SHARE, _LEAST_REAL_SHARE = 0.01, 0.05


def without_finite_masks(source: Source) -> tuple[Source, float, str | None]:
    """The rows with -inf for each stand-in, the depth beyond which a logit is one, and a caveat."""
    widest = source.widest_spread()
    depth, n_true = _depth_of_masks(source) if widest > LEAST_DEPTH else (None, 0)
    if depth is None:
        return source, max(LEAST_DEPTH, _HEADROOM * widest) if widest < 1e30 else math.inf, None
    masked = source.changed(lambda block: _masked(block, depth))
    if not n_true or not len(rows := source.gathered(lambda block: _impossible_rows(block, depth))):
        return masked, depth, None
    caveat = (
        f"In {rows_named(rows, source)} the true class lies more than {depth:g} below the top logit, as a mask does. "
        "The fit left such rows out. Check the masks and the labels, or give those rows the label ignore_index."
    )
    return masked, depth, caveat


def _depth_of_masks(source: Source) -> tuple[float | None, int]:
    """Also the number of labels that such masks would rule out."""
    entries, trues = summed(source, _octave_counts, 2, _OCTAVES).tolist()
    occupied, n_labels = [octave for octave, count in enumerate(entries) if count], source.counts.n_samples
    for real, far in itertools.pairwise(occupied):
        # Octave i ends at 2^i. A heavy tail can leave one or two values somewhat apart.
        is_apart = far - real > (2 if sum(entries[far:]) > 2 else 4) and 2.0 ** (far - 1) > LEAST_DEPTH
        n_true = int(sum(trues[far:]))
        if (
            is_apart
            and sum(entries[:far]) >= _LEAST_REAL_SHARE * n_labels
            and n_true <= 1 + _MOST_TRUE_SHARE * n_labels
        ):
            return max(LEAST_DEPTH, min(_HEADROOM * 2.0**real, 0.75 * 2.0 ** (far - 1))), n_true
    return None, 0


def _octave_counts(tile: Block) -> Tensor:
    """(2, octaves) how many logits lie at each depth, and how many of those are a true class."""
    logits = upcast(tile.scores)
    depths = logits.abs() if tile.sigmoid else logits.amax(1, keepdim=True) - logits
    counted = (tile.all_weights() > 0).reshape(len(tile), -1) & (depths > 0) & (depths < math.inf)
    octaves = depths.nan_to_num_(1, 1).log2_().ceil_().clamp_(0, _OCTAVES - 1).long().flatten()
    true = counted & (tile.targets() > 0) & ((logits < 0) | (not tile.sigmoid))
    flags = to_float64(torch.stack([counted, true]).flatten(1))
    return flags.new_zeros(2, _OCTAVES).index_add_(1, octaves.to(flags.device), flags)


def _impossible(block: Block, masks: Tensor) -> Tensor:
    """In the shape of the weights: the labels that count, and that these masks rule out."""
    hit = masks & (block.labels > 0) if block.soft else masks.gather(1, block.labels[:, None])
    return (hit if block.sigmoid else hit.any(1)) & (block.all_weights() > 0)


def _impossible_rows(block: Block, depth: float) -> Tensor:
    hit = _impossible(block, finite_masks(block.scores, depth, block.sigmoid))
    return block.row_numbers()[hit.reshape(len(block), -1).any(1).to(HOST)]


def _masked(block: Block, depth: float) -> Block:
    masks = finite_masks(block.scores, depth, block.sigmoid)
    weights = block.all_weights().masked_fill(_impossible(block, masks), 0)
    scores = block.scores.masked_fill(masks, -math.inf)
    if block.sigmoid:
        return replace(block, scores=scores, labels=block.labels.masked_fill(masks, 0), weights=weights, masked=True)
    return replace(block, scores=scores, weights=weights, masked=True, padded=True)
