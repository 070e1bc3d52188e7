"""The unit of work: validated rows, as every kernel receives them, and how small batches are joined into it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from torchcal._core.precision import HOST, to_float64, upcast, widest_dtype, without_autocast, work_dtype

PROBABILITY_FLOOR = 1e-12
"""Where a stated probability of exactly 0 is moved, so that it has a logarithm."""

_CPU_TILE = 2**20
_ACCELERATOR_TILE = 2**25


@dataclass(frozen=True)
class Block:
    """Rows with no NaN, no +inf, no masked true class and no label out of range.

    Ignored rows are still present, with a weight of 0. A GPU's checks are read late, so there a block may break a
    rule: its labels are still in range, and the error comes before any result does.
    """

    scores: Tensor
    """(n, K), in the stored dtype and with any strides. Never written to."""
    labels: Tensor
    """(n,) class indices, or (n, K) target probabilities."""
    weights: Tensor | None
    """(n,), or (n, K) where the columns are independent. None means all 1."""
    sigmoid: bool
    """Each column is a yes-or-no question of its own (sigmoid), not one class of many (softmax)."""
    probs: bool
    """The scores are probabilities, not logits."""
    masked: bool
    """Some logit may be -inf or the minimum of its dtype."""
    true_scores: Tensor | None = None
    """(n,) the logit that is expected under the labels. Only for softmax rows of logits with soft labels."""
    padded: bool = False
    """Rows of weight 0 may hold anything, even NaN. Back ends skip them, and `tiles` zeroes them."""
    checked: bool = True
    """False if the logits were taken on trust. A back end's NLL is then not finite if they break a rule."""
    rows: range | Tensor | None = None
    """Each row's number in the whole input, on the host. Only where rows may have to be named or grouped."""

    def __len__(self) -> int:
        return self.scores.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        numbers = self.rows
        if numbers is not None:
            numbers = numbers[rows] if isinstance(rows, slice) else self.row_numbers()[rows.cpu()]
        return replace(
            self,
            rows=numbers,
            scores=self.scores[rows],
            labels=self.labels[rows],
            weights=None if self.weights is None else self.weights[rows],
            true_scores=None if self.true_scores is None else self.true_scores[rows],
        )

    @property
    def width(self) -> int:
        return self.scores.shape[1]

    @property
    def soft(self) -> bool:
        return self.labels.ndim == 2

    @property
    def nbytes(self) -> int:
        parts = (self.scores, self.labels, self.weights, self.true_scores, self.rows)
        return sum(part.nbytes for part in parts if isinstance(part, Tensor))

    def row_numbers(self) -> Tensor:
        assert self.rows is not None
        rows = self.rows
        return rows if isinstance(rows, Tensor) else rows.start + rows.step * torch.arange(len(rows), device=HOST)

    def tile_rows(self, shrink: int = 1) -> int:
        size = _CPU_TILE if self.scores.device.type == "cpu" else _ACCELERATOR_TILE
        # Per-row results weigh as much as a few more columns.
        return max(1, min(len(self), size // shrink // (self.width + 4)))

    def tiles(self, shrink: int = 1) -> Iterator[Self]:
        """Pieces whose temporaries fit in cache, with no padding."""
        step = self.tile_rows(shrink)
        for start in range(0, len(self), step):
            yield (self if step == len(self) else self[start : start + step]).without_padding()

    def without_padding(self) -> Self:
        if not self.padded or self.weights is None:
            return self
        return replace(self, scores=self.scores.masked_fill(self.weights[:, None] == 0, 0), padded=False)

    def small_tiles(self) -> Iterator[Self]:
        """For work that holds several float64 copies of every score."""
        return self.tiles(shrink=4)

    def without_ignored_rows(self) -> Self:
        if self.weights is None:
            return self
        counted = (self.weights > 0).reshape(len(self), -1).any(1)
        return replace(self if counted.all() else self[counted], padded=False)

    def all_weights(self) -> Tensor:
        if self.weights is not None:
            return self.weights
        shape = self.scores.shape if self.sigmoid else (len(self),)
        device = self.scores.device
        return torch.ones((), dtype=widest_dtype(device), device=device).expand(shape)

    def targets(self) -> Tensor:
        """(n, K) target probabilities, whichever form the labels have."""
        if self.soft:
            return self.labels
        zeros = self.scores.new_zeros(self.scores.shape, dtype=work_dtype(self.scores.dtype))
        return zeros.scatter_(1, self.labels[:, None], 1)

    def subtract_targets(self, probabilities: Tensor) -> Tensor:
        """p - y, in place."""
        if self.soft:
            return probabilities.sub_(self.labels)
        return probabilities.scatter_add_(1, self.labels[:, None], probabilities.new_full((len(self), 1), -1))

    def weighted_sum(self, per_row: Tensor) -> Tensor:
        """The float64 sum over the last axis, which runs over this block's rows."""
        values = to_float64(per_row)
        return values.sum(-1) if self.weights is None else values @ to_float64(self.weights)

    def on_host(self) -> Self:
        """In one copy, so with one wait."""
        if self.scores.is_cpu:
            return self
        named = {name: getattr(self, name) for name in ("scores", "labels", "weights", "true_scores")}
        parts = {name: part for name, part in named.items() if part is not None}
        flat = torch.cat([to_float64(part).flatten() for part in parts.values()]).cpu()
        pieces = zip(parts.items(), flat.split([part.numel() for part in parts.values()]), strict=True)
        return replace(self, **{name: piece.view(part.shape).to(part.dtype) for (name, part), piece in pieces})

    def as_logits(self) -> Self:
        if not self.probs:
            return self
        logits = log_odds(self.scores) if self.sigmoid else log_probabilities(self.scores, 1)
        true_scores = true_scores_of(logits, self.labels) if self.soft and not self.sigmoid else None
        return replace(self, scores=logits, true_scores=true_scores, probs=False)

    def as_softmax(self) -> Self:
        """The same likelihood as softmax rows of logits: a yes-or-no logit z becomes the row (0, z)."""
        block = self.as_logits()
        if not block.sigmoid:
            return block
        logits, yes = upcast(block.scores).flatten(), block.labels.flatten()
        return replace(
            block,
            scores=torch.stack([torch.zeros_like(logits), logits]).T,
            labels=torch.stack([1 - yes, yes]).T,
            weights=None if block.weights is None else block.weights.flatten(),
            true_scores=torch.where(yes > 0, yes * logits, 0),
            sigmoid=False,
            rows=None,
        )


def true_scores_of(scores: Tensor, labels: Tensor) -> Tensor:
    # Measured from the row's top, so that a large offset costs no digits.
    top = scores.amax(1, keepdim=True).to(work_dtype(scores.dtype))
    return top[:, 0] + (torch.where(labels > 0, scores - top, 0) * labels).sum(1)


def join(blocks: Sequence[Block]) -> Block:
    """One block that owns a copy of the rows of blocks with the same dtype and form of labels."""
    weighted = any(block.weights is not None for block in blocks)
    true_scores = [block.true_scores for block in blocks if block.true_scores is not None]
    with without_autocast(blocks[0].scores.device):  # A CPU's refuses to join the other half precision.
        scores = torch.cat([block.scores for block in blocks]) if blocks[1:] else blocks[0].scores.clone()
    return replace(
        blocks[0],
        scores=scores,
        labels=torch.cat([block.labels for block in blocks]),
        weights=torch.cat([block.all_weights() for block in blocks]) if weighted else None,
        true_scores=torch.cat(true_scores) if true_scores else None,
        masked=any(block.masked for block in blocks),
        padded=any(block.padded for block in blocks),
        checked=all(block.checked for block in blocks),
        rows=_joined_rows(blocks),
    )


def _joined_rows(blocks: Sequence[Block]) -> range | Tensor | None:
    first, last = blocks[0].rows, blocks[-1].rows
    if first is None or last is None:
        return None
    if isinstance(first, range) and isinstance(last, range) and last.stop - first.start == sum(map(len, blocks)):
        return range(first.start, last.stop)
    return torch.cat([block.row_numbers() for block in blocks])


def every_nth_row(blocks: Iterable[Block], stride: int, n_before: int = 0) -> Iterator[Block]:
    """Views of evenly spaced rows, counted across blocks."""
    for block in blocks:
        if (first := -n_before % stride) < len(block):
            yield block if stride == 1 else block[first::stride]
        n_before += len(block)


def log_probabilities(probs: Tensor, dim: int) -> Tensor:
    """Logarithms, with each exact 0 moved to the floor, or to its row's least value if that is lower."""
    probs = probs.to(work_dtype(probs.dtype))
    tiny = torch.finfo(probs.dtype).tiny
    least = probs.detach().masked_fill(probs <= 0, 1).amin(dim, keepdim=True)
    return torch.maximum(probs, least.clamp(tiny, PROBABILITY_FLOOR)).log()


def log_odds(probs: Tensor) -> Tensor:
    probs = probs.to(work_dtype(probs.dtype))
    return probs.clamp(min=PROBABILITY_FLOOR).log() - (1 - probs).clamp(min=PROBABILITY_FLOOR).log()


T = TypeVar("T")


class BatchBuffer(Generic[T]):
    """Holds neighbouring batches of one form until they come to `limit`, then hands them over joined."""

    def __init__(self, join: Callable[[list[T]], T], limit: int) -> None:
        self.waiting: list[T] = []
        self._join, self._limit = join, limit
        self._form: object = None
        self._size = 0

    def push(self, batch: T, form: object, size: int) -> list[T]:
        """What is now due, in order. A batch that is over the limit by itself comes back as it is."""
        due = self.drain() if form != self._form or self._size + size > self._limit else []
        self.waiting.append(batch)
        self._form, self._size = form, self._size + size
        return due + self.drain() if self._size >= self._limit else due

    def drain(self) -> list[T]:
        waiting, self.waiting, self._size = self.waiting, [], 0
        return [self._join(waiting)] if waiting[1:] else waiting
