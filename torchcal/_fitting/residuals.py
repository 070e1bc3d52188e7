"""Residuals for score tests of a class bias and of a wrong temperature, and their variances.

At a scale b = 1/T, with p = softmax(b z) and u = b z - sum p b z, a row has these residuals. Each has mean 0 if the
labels y are drawn from p.

    bias of class k:  y_k - p_k,        variance p_k (1 - p_k)
    slope:            sum (y - p) u,    variance sum p u^2

Sigmoid outputs have a bias and a slope for each label, with u = b z. Columns hold the biases and then the slopes.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.design_effect import FEW_GROUPS, centred, effective_count, few_groups_note, shows_dependence
from torchcal._core.precision import moved, to_float64, upcast
from torchcal._data.evidence import Evidence, n_buckets_for
from torchcal._data.layout import Layout
from torchcal._data.source import Source
from torchcal._fitting.temperature import fit_temperature

_FARTHEST = 40.0
"""Logits are clipped here, so that no square of a probability becomes denormal."""


class Residuals(NamedTuple):
    """Weighted sums, (segments, columns) each. The names are those of `design_effect`."""

    score: Tensor
    variance: Tensor
    seen: Tensor
    scatter: Tensor
    drift: Tensor
    """How fast the score falls as log b rises."""
    totals: Tensor
    """(buckets, segments, columns) the score of each bucket of groups. There are none if rows are independent."""
    bucket_weights: Tensor

    def pooled(self) -> "Residuals":
        """As one segment."""
        return Residuals._make([*(part.sum(-2, keepdim=True) for part in self[:-1]), self.bucket_weights])

    def dependence(self, columns: slice, added: bool = False) -> float:
        """The group effect of these columns together, or of their sum; 1 unless the data show one."""
        weights = self.bucket_weights
        totals = centred(self.totals.sum(1)[:, columns], weights[:, None])
        effect = float((totals.sum(1) if added else totals).square().sum() / self.scatter[:, columns].sum())
        return effect if shows_dependence(effect, effective_count(weights)) else 1.0


class ResidualKernel:
    def __init__(self, layout: Layout, scale: float, evidence: Evidence, buckets: bool, by_segment: bool) -> None:
        self._scale, self._evidence = scale, evidence
        self._n_segments = len(evidence.segments.names) if by_segment and evidence.segments is not None else 1
        self._n_columns = layout.n_classes + (layout.n_classes if layout.sigmoid else 1)
        self._n_cells = self._n_segments * self._n_columns
        self._n_buckets = n_buckets_for(self._n_cells) if buckets else 0
        self.size = (5 + self._n_buckets) * self._n_cells + self._n_buckets

    def __call__(self, block: Block) -> Tensor:
        flat = to_float64(block.scores.new_zeros(0)).new_zeros(self.size)
        sums, device = self.unpack(flat), flat.device
        for tile in block.tiles(shrink=4):
            weights = None if tile.weights is None else to_float64(tile.weights).reshape(len(tile), -1)
            segments = self._evidence.segments_of(tile) if self._n_segments > 1 else None
            segments = None if segments is None else moved(segments, device)
            if self._n_buckets:
                cells = moved(self._evidence.groups_of(tile) % self._n_buckets, device)
                sums.bucket_weights.index_add_(0, cells, to_float64(tile.all_weights()).reshape(len(tile), -1).sum(1))
                cells = cells * self._n_segments + (0 if segments is None else segments)
            for columns, residual, variance, drift in _terms(tile.as_logits(), self._scale):
                if self._n_buckets:
                    _add(sums.totals.flatten(0, 1)[:, columns], residual, weights, cells)
                for total, terms in ((sums.score, residual), (sums.variance, variance), (sums.drift, drift)):
                    _add(total[:, columns], terms, weights, segments)
                _add(sums.seen[:, columns], residual.square_(), weights, segments)
                if weights is not None:
                    _add(sums.scatter[:, columns], residual, weights * (weights - 1), segments)
        sums.scatter.add_(sums.seen)
        return flat

    def unpack(self, flat: Tensor) -> Residuals:
        cells = flat[: self.size - self._n_buckets].view(-1, self._n_segments, self._n_columns)
        return Residuals._make([*cells[:5], cells[5:], flat[self.size - self._n_buckets :]])


def _add(total: Tensor, terms: Tensor, weights: Tensor | None, cells: Tensor | None) -> None:
    if cells is None:
        total += to_float64((terms if weights is None else to_float64(terms) * weights).sum(0))
    else:
        total.index_add_(0, cells, to_float64(terms) if weights is None else to_float64(terms) * weights)


def _terms(tile: Block, scale: float) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """The columns, residuals, variances and drifts of the biases, and then of the slopes."""
    biases, slopes, logits = slice(tile.width), slice(tile.width, None), upcast(tile.scores)
    if tile.sigmoid:
        logits.mul_(scale).clamp_(-_FARTHEST, _FARTHEST)
        yes, no = logits.sigmoid(), (-logits).sigmoid_()
        residual, variance = tile.labels * no - (1 - tile.labels) * yes, yes * no
        slope, drift = residual * logits, variance * logits
        yield biases, residual, variance, drift
        yield slopes, slope, (slope_variance := drift * logits), slope_variance
        return
    gaps = logits.sub_(logits.amax(1, keepdim=True)).mul_(scale).clamp_(min=-_FARTHEST)
    true = (gaps * tile.labels).sum(1, keepdim=True) if tile.soft else gaps.gather(1, tile.labels[:, None])
    stated = gaps.softmax(1)
    drift = stated * gaps
    mean = drift.sum(1, keepdim=True)
    variance = (gaps.mul_(drift).sum(1, keepdim=True) - mean.square()).clamp_(min=0)
    yield slopes, true - mean, variance, variance
    drift.addcmul_(stated, mean, value=-1)
    variance = torch.addcmul(stated, stated, stated, value=-1, out=gaps)
    yield biases, tile.subtract_targets(stated).neg_(), variance, drift


def residuals_of(source: Source, scale: float, buckets: bool) -> Residuals:
    kernel = ResidualKernel(source.layout, scale, source.evidence, buckets, by_segment=False)
    return kernel.unpack(source.total(kernel, kernel.size))


def measure_dependence(source: Source) -> str | None:
    """Set `counts.dependence`, from the residuals of a temperature. Gives a caveat if groups are too few."""
    if not any(source.ranks.gather(source.evidence.is_grouped)):
        return None
    found = residuals_of(source, fit_temperature(source, baseline=False).scale, buckets=True)
    width, n_groups = source.layout.n_classes, effective_count(found.bucket_weights)
    effect = max(found.dependence(slice(width)), found.dependence(slice(width, None)))
    if effect == 1:
        return None
    # The variance of Student's t, since few groups give a rough estimate.
    effect *= (n_groups - 1) / (n_groups - 3) if n_groups > 4 else 3
    # A weight of 2 repeats a row within its group, so it adds no evidence.
    weighting = source.counts.weighting and "sampling"
    source.counts = replace(source.counts, dependence=effect, weighting=weighting)
    return few_groups_note(n_groups) if n_groups < FEW_GROUPS else None
