"""The NLL of a spline, its gradient, and a cheap approximation of its Hessian. All are sums over tiles of rows.

    logit_k = curve @ shared_k + weight_k @ own_k

`shared_k` holds the features of `Features.curve`. `own_k` is (1, u_k) and for a few classes also all of u and p; for a
sigmoid it is 1 and the shared features. The gradient in a coefficient is sum w (p_k - y_k) times its feature.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import FEW_CLASSES, Block
from torchcal._core.log_odds import FARTHEST, log_sigmoid
from torchcal._core.precision import full_precision, moved, to_float64, upcast
from torchcal._core.sums import summed
from torchcal._data.rows import Rows
from torchcal._data.spec import Layout
from torchcal._fitting.columns import is_one_vs_rest, n_columns
from torchcal._fitting.spline_features import N_BUMPS, N_RAMPS, Features
from torchcal._kernels.backends import backend_for
from torchcal._kernels.columns import column_scores

MOST_MIXED_CLASSES = 32
_CACHED_SCORES = 2**19
"""The features of so many logits are kept between passes."""
_CURVATURE_SCORES = 2**21
"""The curvature is estimated from a sample of at most about so many logits."""


def mixed_logs(logs: Tensor, smoothing: Tensor | float, n_classes: Tensor | int) -> Tensor:
    """log((1 - e) p + e / K), from log p."""
    return (logs.clamp(min=-60).exp() * (1 - smoothing) + smoothing / n_classes).log()


def kernel_parameters(scale_and_smoothing: Tensor, curve: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    """In the order of `native/spline.h`."""
    return torch.cat([scale_and_smoothing, curve, offset, *weight.T])


class SplineForm(NamedTuple):
    """Which features a spline has."""

    sigmoid: bool
    keep_order: bool
    n_columns: int

    @staticmethod
    def of(layout: Layout, keep_order: bool) -> "SplineForm":
        return SplineForm(not is_one_vs_rest(layout), keep_order, n_columns(layout))

    @property
    def mixes(self) -> bool:
        """Whether a class's logit also depends on the u and p of every other class."""
        return not self.sigmoid and not self.keep_order and self.n_columns <= MOST_MIXED_CLASSES

    @property
    def has_kernel(self) -> bool:
        """The kernel knows only a softmax in which each class has a bias and a slope."""
        return not (self.sigmoid or self.keep_order or self.mixes)

    @property
    def n_shared(self) -> int:
        """The features whose coefficients are the same for all classes."""
        return N_RAMPS if self.keep_order else 1 + N_BUMPS

    @property
    def n_own(self) -> int:
        """The coefficients that each class has for itself."""
        if self.keep_order:
            return 0
        if self.sigmoid:
            return 1 + self.n_shared
        if self.mixes:
            return 2 + 2 * self.n_columns
        return 2


class Curvature(NamedTuple):
    """The Hessian without the terms between one class's own coefficients and another's."""

    shared: Tensor
    """(J, J)"""
    cross: Tensor
    """(K, F, J)"""
    own: Tensor
    """(K, F, F)"""


class _Losses(NamedTuple):
    """Of each label of a tile, before any weights."""

    nll: Tensor
    smoothed_nll: Tensor
    """After mixing the probabilities with the uniform distribution."""
    residuals: Tensor
    """p - y, the gradient of `nll` in each logit."""


def _logits_and_weights(block: Block, form: SplineForm) -> tuple[Tensor, Tensor | None]:
    """Each has a row for each row of the block."""
    weights = None if block.weights is None else block.weights.reshape(len(block), -1)
    if not form.sigmoid:
        return upcast(block.scores), weights

    logits = column_scores(block.scores, block.sigmoid, False)
    if not block.masked:
        return logits, weights
    # A mask settles a yes-or-no answer whatever the curve is, so that label gets no weight.
    is_settled = logits.abs() >= FARTHEST / 2
    return logits.masked_fill(is_settled, 0), ~is_settled * (1 if weights is None else weights)


def _memory_for(size: int, like: Tensor, spare: Tensor | None) -> Tensor:
    """The last tile's memory if that will do, since fresh pages for each tile would cost as much as the arithmetic."""
    if spare is not None and spare.dtype == like.dtype and spare.device == like.device and len(spare) >= size:
        return spare
    return like.new_empty(size)


class _Tile:
    """The features and labels of a few rows. `spare` is the `memory` of a tile that is no longer needed.

    Attributes:
        class_axis: Few classes lie along axis 0, so that sums over them are vectorised. Many lie along axis 1.
        shared, own: Stacks of features, each in the shape of the logits. The constant of `own_k` is left out.
        mixed: (2 K, n) all of u and p, if the form mixes classes. Those are few, so they lie along axis 0.
    """

    def __init__(self, block: Block, form: SplineForm, scale: float, offset: Tensor, spare: Tensor | None) -> None:
        self.form = form
        self.class_axis = int(form.n_columns > FEW_CLASSES)
        self.row_axis = 1 - self.class_axis

        logits, weights = _logits_and_weights(block, form)
        dtype = logits.dtype
        logits = torch.add(moved(offset.to(dtype), logits.device), logits, alpha=scale)
        has_masks = block.masked and not form.sigmoid  # Those of a sigmoid have become weights.
        features = Features(self._laid_out(logits, dtype), form.sigmoid, self.class_axis, has_masks)
        self.mask = features.mask
        self.weights = None if weights is None else self._laid_out(weights, dtype)
        if block.soft or form.sigmoid:
            self.labels = self._laid_out(block.targets()[:, -form.n_columns :], dtype)
        else:
            self.labels = block.labels.unsqueeze(self.class_axis)

        probabilities = None if form.sigmoid or form.keep_order else features.probabilities()
        size = form.n_shared * features.base.numel()
        self.memory = _memory_for(size, features.base, spare)
        self.shared = self.memory[:size].view(-1, *features.base.shape)
        for _ in features.curve(form.keep_order, probabilities, out=self.shared):
            pass  # Each step of the generator writes one feature.

        self.own = self.shared
        self.mixed = None
        if probabilities is not None:
            self.own = features.centred()[None]
            if form.mixes:
                self.mixed = torch.cat([self.own[0], probabilities])

    def logits(self, curve: Tensor, weight: Tensor) -> Tensor:
        logits = (curve @ self.shared.flatten(1)).view(self.shared.shape[1:])
        if not self.form.keep_order:
            by_class = weight.T.unsqueeze(1 + self.row_axis)
            logits += by_class[0]
            # The coefficients that are left over belong to `mixed`.
            for values, coefficients in zip(self.own, by_class[1:], strict=False):
                logits.addcmul_(values, coefficients)
        if self.mixed is not None:
            logits.addmm_(weight[:, 2:], self.mixed)
        if self.mask is not None:
            logits.masked_fill_(self.mask, -FARTHEST)
        return logits

    def gradient_sums(self, curve: Tensor, weight: Tensor, smoothing: float) -> Tensor:
        """One vector: the NLL, the smoothed NLL, and the first one's gradient in `curve` and then in `weight`."""
        nll, smoothed_nll, residuals = self._losses(self.logits(curve, weight), smoothing)
        losses = torch.stack([nll, smoothed_nll if smoothing else nll])
        if self.weights is not None:
            losses = (losses * self.weights).nan_to_num_(0, torch.inf)  # With no weight, an infinite loss is 0.
            residuals.mul_(self.weights)

        sums = [to_float64(losses).sum((1, 2)), self.shared.flatten(1) @ residuals.flatten()]
        if not self.form.keep_order:
            sums.append(self._own_gradient(residuals).flatten())
        return torch.cat([to_float64(part) for part in sums])

    def curvature_sums(self, curve: Tensor, weight: Tensor) -> Tensor:
        """The parts of `Curvature`, as one vector.

        Each logit counts as a yes-or-no question of its own, which keeps the matrix positive definite. The features
        are scaled by the root of w p (1 - p), so that each part is one product of matrices.
        """
        shared, root = self._scaled_shared_features(self.logits(curve, weight))
        sums = [shared.flatten(1) @ shared.flatten(1).T]
        if not self.form.keep_order:
            own = self._classes_first(torch.cat([root[None], self.own * root]))
            if self.mixed is not None:
                own = torch.cat([own, self.mixed * root[:, None]], 1)
            sums += [own @ self._classes_first(shared).mT, own @ own.mT]
        return torch.cat([to_float64(part).flatten() for part in sums])

    def _laid_out(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """From (n, K)."""
        if self.class_axis == 0:
            values = values.T
        return values.to(dtype).contiguous()

    def _classes_first(self, features: Tensor) -> Tensor:
        """(K, features, n), for a product of matrices for each class."""
        return features.movedim(1 + self.class_axis, 0).contiguous()

    def _losses(self, logits: Tensor, smoothing: float) -> _Losses:
        """The logits may be overwritten."""
        if self.form.sigmoid:
            return self._sigmoid_losses(logits, smoothing)
        if self.labels.is_floating_point():
            return self._soft_label_losses(logits, smoothing)
        return self._hard_label_losses(logits, smoothing)

    def _sigmoid_losses(self, logits: Tensor, smoothing: float) -> _Losses:
        nll = torch.nn.functional.binary_cross_entropy_with_logits(logits, self.labels, reduction="none")
        log_yes = mixed_logs(log_sigmoid(logits), smoothing, 2)
        log_no = mixed_logs(log_sigmoid(-logits), smoothing, 2)
        smoothed_nll = -torch.lerp(log_no, log_yes, self.labels)
        return _Losses(nll, smoothed_nll, logits.sigmoid_().sub_(self.labels))

    def _soft_label_losses(self, logits: Tensor, smoothing: float) -> _Losses:
        logs = logits.log_softmax(self.class_axis)
        nll = -(logs * self.labels).sum(self.class_axis, keepdim=True)
        smoothed_logs = mixed_logs(logs, smoothing, self._n_unmasked())
        smoothed_nll = -(smoothed_logs * self.labels).sum(self.class_axis, keepdim=True)
        probabilities = logs.clamp_(min=-40).exp_()  # Far smaller ones would be denormal, which is slow.
        return _Losses(nll, smoothed_nll, probabilities.sub_(self.labels))

    def _hard_label_losses(self, logits: Tensor, smoothing: float) -> _Losses:
        logs = logits.log_softmax(self.class_axis)
        true_logs = logs.gather(self.class_axis, self.labels)
        nll = -true_logs
        smoothed_nll = -mixed_logs(true_logs, smoothing, self._n_unmasked())
        probabilities = logs.clamp_(min=-40).exp_()
        residuals = probabilities.scatter_add_(self.class_axis, self.labels, torch.full_like(nll, -1))
        return _Losses(nll, smoothed_nll, residuals)

    def _n_unmasked(self) -> Tensor | int:
        """The classes of each row, over which smoothing spreads its share."""
        if self.mask is None:
            return self.form.n_columns
        return (~self.mask).sum(self.class_axis, keepdim=True).clamp(min=1)

    def _own_gradient(self, residuals: Tensor) -> Tensor:
        """(K, F), as `weight` is."""
        by_constant = residuals.sum(self.row_axis)[:, None]
        by_own = (self.own * residuals).sum(1 + self.row_axis).T
        if self.mixed is None:
            return torch.cat([by_constant, by_own], 1)
        return torch.cat([by_constant, by_own, residuals @ self.mixed.T], 1)

    def _scaled_shared_features(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The shared features as they move each yes-or-no question, times the root of its curvature; and that root."""
        weights = 1 if self.weights is None else self.weights
        if self.form.sigmoid:
            probabilities = logits.sigmoid_()
            root = (probabilities * (1 - probabilities).clamp_(min=1e-7) * weights).sqrt_()
            return self.shared * root, root

        probabilities = logits.log_softmax(self.class_axis).clamp_(min=-30).exp_()
        # A form that keeps the order has only shared features, for which w p gives the softmax's exact Hessian.
        rest = 1.0 if self.form.keep_order else (1 - probabilities).clamp_(min=1e-7)
        root = (probabilities * rest * weights).sqrt_()
        # A feature moves a class against the rest by (feature - its mean under p) / (1 - p).
        means = torch.stack([(values * probabilities).sum(self.class_axis, keepdim=True) for values in self.shared])
        return (self.shared - means).mul_(root / rest), root


class _TileSums:
    """Applies one of a tile's sums to given coefficients, which are sent to each device and dtype only once."""

    def __init__(self, kernel: Callable[[_Tile, Tensor, Tensor], Tensor], curve: Tensor, weight: Tensor) -> None:
        self._kernel = kernel
        self._curve = curve
        self._weight = weight
        self._sent: dict[tuple[torch.dtype, torch.device], tuple[Tensor, Tensor]] = {}

    def __call__(self, tile: _Tile) -> Tensor:
        dtype = tile.shared.dtype
        device = tile.shared.device
        if (dtype, device) not in self._sent:
            self._sent[dtype, device] = moved(self._curve.to(dtype), device), moved(self._weight.to(dtype), device)
        with full_precision(device):
            return self._kernel(tile, *self._sent[dtype, device])


class SplineObjective:
    """Of the logits times `scale`, plus `offset`."""

    def __init__(self, rows: Rows, shape: SplineForm, scale: float, offset: Tensor) -> None:
        self.rows = rows
        self.shape = shape
        self.is_large = rows.n_scores > _CACHED_SCORES
        self._scale = scale
        self._offset = offset
        self._keeps_tiles = not self.is_large
        self._kept: dict[int, list[_Tile]] = {}
        """The tiles of each block, by its place in a pass."""

    def gradient(self, curve: Tensor, weight: Tensor, smoothing: float) -> tuple[float, float, Tensor, Tensor]:
        """The summed NLL without and with smoothing, and the gradient of the first in `curve` and in `weight`."""
        tile_sums = _TileSums(partial(_Tile.gradient_sums, smoothing=smoothing), curve, weight)
        places = itertools.count()

        def block_sums(block: Block) -> Tensor:
            fused = self._fused_gradient_sums(block, curve, weight, smoothing)
            if fused is not None:
                return fused
            return summed(tile_sums, self._tiles(block, next(places)))

        sums = self.rows.sum(block_sums)
        by_curve = sums[2 : 2 + len(curve)]
        by_weight = sums[2 + len(curve) :].view(weight.shape)
        return float(sums[0]), float(sums[1]), by_curve, by_weight

    def curvature(self, curve: Tensor, weight: Tensor, is_rough: bool = False) -> Curvature:
        """A large set's is that of evenly spaced rows, scaled up to the weight of all. A rough one takes fewer."""
        rows = self.rows
        if self.is_large:
            rows = rows.sample((_CURVATURE_SCORES // 16 if is_rough else _CURVATURE_SCORES) // rows.layout.n_classes)
        tile_sums = _TileSums(_Tile.curvature_sums, curve, weight)
        places = itertools.count()
        sums = rows.sum(lambda block: summed(tile_sums, self._tiles(block, next(places))))
        sums = sums * self.rows.counts.weight / rows.counts.weight

        k, f = weight.shape
        j = len(curve)
        shared, cross, own = sums.split([j * j, k * f * j, k * f * f])
        return Curvature(shared.view(j, j), cross.view(k, f, j), own.view(k, f, f))

    def _fused_gradient_sums(self, block: Block, curve: Tensor, weight: Tensor, smoothing: float) -> Tensor | None:
        """As `_Tile.gradient_sums`, in one kernel of the back end. None if tiles are kept, or there is no kernel."""
        if self._keeps_tiles or not self.shape.has_kernel:
            return None
        parameters = kernel_parameters(curve.new_tensor([self._scale, smoothing]), curve, self._offset, weight)
        return backend_for(block).spline_sums(block, parameters)

    def _tiles(self, block: Block, place: int) -> Iterable[_Tile]:
        """`place` counts the blocks of a pass."""
        if not self._keeps_tiles:
            return self._new_tiles(block)
        if place not in self._kept:
            self._kept[place] = list(self._new_tiles(block))
        return self._kept[place]

    def _new_tiles(self, block: Block) -> Iterator[_Tile]:
        """Unless tiles are kept, each overwrites the features of the one before it."""
        spare = None
        for rows in block.tiles(shrink=8):
            tile = _Tile(rows, self.shape, self._scale, self._offset, spare)
            yield tile
            if not self._keeps_tiles:
                spare = tile.memory
