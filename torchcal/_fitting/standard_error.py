"""The standard error of T, and of the difference between two Ts that were fitted on the same samples.

At the optimum, let g_i be the slope of row i's NLL in log(1/T), and h_i its curvature. With weights w, the row moves
T by its influence

    f_i = T w_i g_i / sum w h

The standard error is the norm of f, after adding f within each group. This is the sandwich estimate (Huber, 1967;
White, 1982), which holds however wrong the model is. A frequency weight stands for w rows, and so adds w g^2 and not
(w g)^2. The error of a difference is the norm of f - f'.

No pass is made at the optimum itself. So each sum comes with its derivative, and is carried there from nearby scales.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torchcal._core.block import Block, Column, join
from torchcal._core.buffer import BatchBuffer
from torchcal._core.design_effect import FEW_GROUPS, centred
from torchcal._core.precision import to_float64, work_dtype
from torchcal._core.sums import Sums, added, summed
from torchcal._data.grouping import Grouping
from torchcal._data.label_counts import Weighting
from torchcal._kernels.backends import N_SQUARES, backend_for
from torchcal._kernels.bins import sum_by_bin

SlopeKernel = Callable[[Block, Tensor | None], Tensor]
"""Gives a row of `TemperatureSums` for each scale, and fills in `slopes` as `Backend.softmax_sums` does."""

Z_95 = 1.96
"""So many standard errors cover 95%."""
_GROUP_BUCKETS, _PAIR_BUCKETS = 1024, 256
"""B buckets give an error to within 1 / sqrt(2 B): 2% and 4%. The second are stored in checkpoints."""
_CPU_SLOPES, _DEVICE_SLOPES = 2**17, 2**24
"""So many are held at once: what a CPU's cache holds, and what keeps a GPU busy."""
_FEW_ROWS = 2**13
"""On fewer, adding up costs its calls alone."""
_LEAST_ERROR = 1e-5
"""Relative to T. A smaller difference may be the search's own."""


class Influence(NamedTuple):
    """What pairs one fit with another."""

    by_bucket: list[float]
    """The sum of f over the samples whose number leaves each remainder."""
    labels: list[float]
    """The sum of their labels, which changes if the samples or their order do."""


def sums_with_slopes(block: Block, kernel: SlopeKernel, n_scales: int, grouping: Grouping) -> Sums:
    """The kernel's total as "cards", and for its first scales the sums that `error_at` takes."""
    summing = SlopeSums(kernel, n_scales, grouping)
    return added(summing(block), summing.rest())


class SlopeSums:
    """`sums_with_slopes` for the blocks of one pass. The slopes of small blocks wait, and are added up together."""

    def __init__(self, kernel: SlopeKernel, n_scales: int, grouping: Grouping) -> None:
        self._kernel, self._n_scales, self._grouping = kernel, n_scales, grouping
        self._waiting = BatchBuffer(join, _FEW_ROWS)

    def __call__(self, block: Block) -> Sums:
        grouping, groups = self._grouping, block.columns["group"]
        needs_rows = grouping.is_grouped or grouping.is_paired or block.scores.is_mps
        if not needs_rows and backend_for(block).takes_squares(block):
            squares = block.scores.new_empty((self._n_scales, N_SQUARES), dtype=torch.float64)
            return {"cards": self._kernel(block, squares), "squares": squares}
        room = _CPU_SLOPES if block.scores.is_cpu else _DEVICE_SLOPES
        if grouping.is_grouped and groups.run > 1 and block.weights is None and block.scores.is_cpu:
            room *= 8  # They are added up within each sample at once, with no copy in float64.
        step = max(1, room // (self._n_scales * (block.width if block.sigmoid else 1)))
        if groups.run < step:
            step -= step % groups.run
        if len(block) <= step or self._is_one_group(block):
            return self._tile_sums(block)
        return summed(self._tile_sums, (block[start : start + step] for start in range(0, len(block), step)))

    def rest(self) -> Sums:
        """Of the rows that still wait."""
        return self._sums_of(self._waiting.drain())

    def _is_one_group(self, block: Block) -> bool:
        return self._grouping.is_grouped and _shared_rows(block.columns["group"]) == len(block)

    def _tile_sums(self, tile: Block) -> Sums:
        if self._is_one_group(tile):  # Such as one image, whose slopes need not be kept.
            cards = self._kernel(tile, None)
            return {"cards": cards} | self._unit_sums(cards[: self._n_scales, 1:3, None], tile)
        n_labels = tile.scores.numel() if tile.sigmoid else len(tile)
        slopes = tile.scores.new_empty((self._n_scales, 2, n_labels), dtype=work_dtype(tile.scores.dtype))
        sums = {"cards": self._kernel(tile, slopes)}
        if tile.soft or len(tile) >= _FEW_ROWS:
            return sums | self._label_sums(slopes, tile)
        own = replace(tile, scores=slopes.view(-1, n_labels).T)
        return sums | self._sums_of(self._waiting.push(own, own.form(), n_labels))

    def _sums_of(self, due: Iterable[Block]) -> Sums:
        """Of blocks that hold slopes in place of scores."""
        sums: Sums = {}
        for block in due:
            sums = added(sums, self._label_sums(block.scores.T.reshape(self._n_scales, 2, -1), block))
        return sums

    def _label_sums(self, slopes: Tensor, tile: Block) -> Sums:
        """From (scales, 2, labels) unweighted slopes."""
        if tile.weights is not None:
            slopes = to_float64(slopes) * to_float64(tile.weights).flatten()
        n_units = len(tile) // (_shared_rows(tile.columns["group"]) if self._grouping.is_grouped else 1)
        if slopes.shape[2] > n_units:
            slopes = slopes.unflatten(2, (n_units, -1)).sum(3)
        return self._unit_sums(slopes, tile)

    def _unit_sums(self, slopes: Tensor, tile: Block) -> Sums:
        """From the weighted slopes of rows, or of equal runs of rows that share a group."""
        grouping = self._grouping
        sums = {} if grouping.is_grouped else _squares(slopes, tile.weights)
        if grouping.is_grouped or grouping.is_paired:
            numbers = tile.columns["group"][:: len(tile) // slopes.shape[2]].values()
            if grouping.is_grouped:
                sums["groups"] = _by_bucket(slopes, numbers, _GROUP_BUCKETS)
            if grouping.is_paired:
                sums["pairs"] = _by_bucket(slopes, numbers, _PAIR_BUCKETS)
                sums["labels"] = _by_bucket(_label_marks(tile).view(len(numbers), -1).sum(1), numbers, _PAIR_BUCKETS)
        return sums


def _shared_rows(groups: Column) -> int:
    """A length such that the rows, cut into pieces of it, surely have one group in each piece."""
    places = groups.places
    if not isinstance(places, range) or places.step != 1:
        return 1
    if places[0] // groups.run == places[-1] // groups.run:
        return len(places)
    return math.gcd(groups.run, places.start, len(places))


def _squares(slopes: Tensor, weights: Tensor | None) -> Sums:
    """(scales, N_SQUARES) from weighted slopes. The last two serve frequency weights."""
    products = slopes * slopes[:, :1]
    squares = repeats = to_float64(products.sum(2))
    if weights is not None:
        counts = to_float64(weights).reshape(slopes.shape[2], -1).amax(1)
        repeats = products @ torch.where(counts > 0, 1 / counts, 0)
    return {"squares": torch.cat([squares, repeats], 1)}


def _by_bucket(values: Tensor, numbers: Tensor, n_buckets: int) -> Tensor:
    terms = to_float64(values).reshape(-1, len(numbers), 1)
    return sum_by_bin((numbers % n_buckets)[:, None], terms, n_buckets).view(*values.shape[:-1], n_buckets)


def _label_marks(tile: Block) -> Tensor:
    """A number for each row that depends on its label, and is 0 if it is ignored."""
    if not tile.soft:
        return tile.labels + 1 if tile.weights is None else (tile.labels + 1) * (tile.weights > 0)
    marks = tile.labels * torch.arange(1, tile.width + 1, device=tile.labels.device) + 1
    return (marks * (tile.all_weights() > 0).reshape(len(tile), -1)).sum(1)


def error_at(
    sums: Sums, scales: Sequence[float], scale: float, weighting: Weighting | None
) -> tuple[float | None, Influence | None]:
    """The standard error of T = 1 / `scale`, from the total of `sums_with_slopes` at the rising `scales`.

    It is None where fewer than `FEW_GROUPS` groups are all that there is.
    """
    factors = _interpolation(scales, scale)

    def of_squares(values: Tensor, growth: int) -> float:
        """From (scales, 2) sums in units of b^2, whose derivative is `growth` times the second."""
        rows = values.tolist()
        return sum((own * rows[k][0] + step * growth * rows[k][1]) / scales[k] ** 2 for k, own, step in factors)

    def of_buckets(values: Tensor) -> Tensor:
        """From (scales, 2, buckets) slopes and curvatures. What is left of their total is no noise, and goes."""
        slopes = sum((own * values[k, 0] + step * values[k, 1]) / scales[k] for k, own, step in factors)
        return centred(cast(Tensor, slopes), values[factors[0][0], 1])

    curvature, variance = of_squares(sums["cards"][:, 2:4], 1), 0.0
    if "squares" in sums:
        variance += of_squares(sums["squares"][:, 2:] if weighting == "frequency" else sums["squares"], 2)
    if "groups" in sums:
        if "squares" not in sums and sums["groups"][factors[0][0], 1].count_nonzero() < FEW_GROUPS:
            return None, None
        variance += float(of_buckets(sums["groups"]).square().sum())
    if not (0 < curvature < math.inf and 0 <= variance < math.inf):
        return None, None
    unit = 1 / (curvature * scale**2)
    if "pairs" not in sums:
        return unit * math.sqrt(variance), None
    return unit * math.sqrt(variance), Influence((unit * of_buckets(sums["pairs"])).tolist(), sums["labels"].tolist())


def _interpolation(scales: Sequence[float], scale: float) -> list[tuple[int, float, float]]:
    """The nodes to use, each with the factors of its value and of its derivative in log b.

    From one node that is Taylor's formula, and between two the cubic of Hermite.
    """
    if len(scales) == 1:
        return [(0, 1, scale / scales[0] - 1)]
    first = max(index for index, node in enumerate(scales[:-1]) if node <= scale or index == 0)
    low, high = scales[first : first + 2]
    t = (scale - low) / (high - low)
    return [
        (first, (1 + 2 * t) * (1 - t) ** 2, t * (1 - t) ** 2 * (high - low) / low),
        (first + 1, t**2 * (3 - 2 * t), t**2 * (t - 1) * (high - low) / high),
    ]


def interval_of_temperature(temperature: float, error: float) -> tuple[float, float]:
    """The 95% interval. It is symmetric in log T, and so never reaches below 0."""
    factor = math.exp(min(Z_95 * error / temperature, 100))
    return temperature / factor, temperature * factor


def paired_error(one: Influence, other: Influence, temperature: float) -> float | None:
    """The standard error of the difference of two Ts; None unless both saw the same labels in the same order."""
    if not all(math.isclose(*pair, rel_tol=1e-6) for pair in zip(one.labels, other.labels, strict=True)):
        return None
    return math.hypot(math.dist(one.by_bucket, other.by_bucket), _LEAST_ERROR * temperature)
