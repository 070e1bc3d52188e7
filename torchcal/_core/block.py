"""`Block`: checked rows, as every kernel receives them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from torchcal._core.bins import width_edges
from torchcal._core.linear_logits import LinearRows
from torchcal._core.precision import (
    HOST,
    constant,
    to_float64,
    upcast,
    widest_dtype,
    without_autocast,
    work_dtype,
)
from torchcal._core.sums import on_host
from torchcal._core.zero_floor import Floor

FEW_CLASSES = 48
"""Temporaries of so few are laid out class by class, which vectorises a sum over them."""
_CPU_TILE = 2**20
_ACCELERATOR_TILE = 2**25
"""Scores in a tile: what a CPU's cache holds, and what keeps a GPU busy."""


@dataclass(frozen=True)
class Column:
    """An integer for each row, on the host. With a range of places it takes no memory.

    It is `table[places // run]`, or with no table `places // run * factor + offset`.
    """

    places: range | Tensor
    run: int = 1
    table: Tensor | None = None
    factor: int = 1
    offset: int = 0

    def __getitem__(self, rows: slice | Tensor) -> "Column":
        if isinstance(rows, slice):
            return Column(self.places[rows], self.run, self.table, self.factor, self.offset)
        return Column(self.values()[rows.cpu()])

    def values(self) -> Tensor:
        places = self.places
        if isinstance(places, range):
            places = torch.arange(places.start, max(places.start, places.stop), places.step, device=HOST)
        if self.run > 1:
            places = places // self.run
        if self.table is not None:
            return self.table[places]
        if self.factor == 1 and self.offset == 0:
            return places
        return places * self.factor + self.offset


@dataclass(frozen=True)
class Block:
    """Rows with no NaN, no +inf, no masked true class and no label out of range.

    Ignored rows are still present, with a weight of 0. A GPU's checks are read late, so there a block may break a
    rule: its labels are still in range, and the error comes before any result does.
    """

    scores: Tensor
    """(n, K), in the stored dtype and with any strides. Never written to. No kernel sees a `LinearRows` here."""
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
    """False if the logits were left unchecked. A back end's NLL is then not finite if they break a rule."""
    has_zeros: bool = True
    """False if softmax probabilities are known to be positive."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    """What else each row carries: its number in the input as "row", its "group", and any segments."""

    def __len__(self) -> int:
        return self.scores.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(
            self,
            columns={name: column[rows] for name, column in self.columns.items()},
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
        parts = [self.scores, self.labels, self.weights, self.true_scores]
        parts += [column.places for column in self.columns.values()]  # type: ignore[misc]
        return sum(part.nbytes for part in parts if isinstance(part, Tensor | LinearRows))

    def form(self) -> tuple[object, ...]:
        """What blocks must share to be joined."""
        head = self.scores.head() if isinstance(self.scores, LinearRows) else None
        return self.scores.dtype, self.scores.device, self.labels.ndim, self.scores.shape[1], self.probs, head

    @property
    def is_linear(self) -> bool:
        """Its scores are still to be computed from hidden states."""
        return isinstance(self.scores, LinearRows)

    def computed(self) -> Iterator[Self]:
        """The block itself, or pieces with their logits computed. Copy a piece to keep it past the next."""
        if not isinstance(self.scores, LinearRows):
            yield self
            return
        for rows, logits in self.scores.products():
            yield replace(self[rows], scores=logits)

    def column(self, name: str) -> Tensor:
        return self.columns[name].values()

    def tile_rows(self, shrink: float = 1) -> int:
        size = _CPU_TILE if self.scores.device.type == "cpu" else _ACCELERATOR_TILE
        # Per-row results weigh as much as a few more columns.
        return max(1, min(len(self), int(size / shrink) // (self.width + 4)))

    def tiles(self, shrink: float = 1) -> Iterator[Self]:
        """Pieces whose temporaries fit in cache, with no padding."""
        step = self.tile_rows(shrink)
        for start in range(0, len(self), step):
            tile = self if step == len(self) else self[start : start + step]
            yield tile.without_padding()

    def without_padding(self) -> Self:
        if not self.padded or self.weights is None:
            return self
        return replace(self, scores=self.scores.masked_fill(self.weights[:, None] == 0, 0), padded=False)

    def small_tiles(self) -> Iterator[Self]:
        """For work that holds several float64 copies of every score."""
        return self.tiles(shrink=4)

    def is_counted(self) -> Tensor:
        """(n,) whether each row has some weight."""
        return (self.all_weights() > 0).reshape(len(self), -1).any(1)

    def without_ignored_rows(self) -> Self:
        if self.weights is None:
            return self
        counted = self.is_counted()
        kept = self if counted.all() else self[counted]
        return replace(kept, padded=False)

    def all_weights(self) -> Tensor:
        if self.weights is not None:
            return self.weights
        shape = self.scores.shape if self.sigmoid else (len(self),)
        device = self.scores.device
        return torch.ones((), dtype=widest_dtype(device), device=device).expand(shape)

    def total_weight(self) -> Tensor:
        if self.weights is not None:
            return to_float64(self.weights).sum()
        device = HOST if self.scores.is_mps else self.scores.device  # MPS has no float64.
        n_labels = self.scores.numel() if self.sigmoid else len(self)
        return constant(n_labels, torch.float64, device)

    def targets(self) -> Tensor:
        """(n, K) target probabilities, whichever form the labels have."""
        if self.soft:
            return self.labels
        zeros = self.scores.new_zeros(self.scores.shape, dtype=work_dtype(self.scores.dtype))
        return zeros.scatter_(1, self.labels[:, None], 1)

    def probabilities(self) -> Tensor:
        """(n, K). Stated probabilities pass through untouched."""
        # Only float16's mask is near enough to the other logits to matter.
        needs_masks = self.masked and self.scores.dtype == torch.float16
        scores = upcast(self.scores) if needs_masks else self.scores.to(work_dtype(self.scores.dtype))
        if self.probs:
            return scores
        if not self.sigmoid:
            return scores.softmax(1)
        # A CPU's sigmoid rounds the end of a vector otherwise than the rest, which would break ties. Its exp does not.
        return scores.neg().exp_().add_(1).reciprocal_() if scores.is_cpu else scores.sigmoid()

    def edges(self, n_bins: int) -> Tensor:
        """`width_edges`, rounded as stated probabilities were: a 0.2 in half precision still lies on the edge 0.2."""
        edges = width_edges(n_bins, self.scores.device)
        if self.probs and self.scores.itemsize < 4:
            return edges.to(self.scores.dtype).to(edges.dtype)
        return edges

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
        tensors = {name: getattr(self, name) for name in ("scores", "labels", "weights", "true_scores")}
        return replace(self, **on_host(tensors))

    def with_logits(self, logits: Tensor) -> Self:
        """The same rows with other scores."""
        true_scores = true_scores_of(logits, self.labels) if self.soft and not self.sigmoid else None
        return replace(self, scores=logits, true_scores=true_scores, probs=False)

    def as_logits(self) -> Self:
        """A probability of 0 is taken as tiny. A fit does better: see `_core/unstated.py`."""
        return self.with_logits(Floor().logits(self.scores, self.sigmoid)) if self.probs else self

    def as_softmax(self) -> Self:
        """The same likelihood as softmax rows of logits: a yes-or-no logit z becomes the row (0, z)."""
        block = self.as_logits() if self.probs else self
        if not block.sigmoid:
            return block
        logits = upcast(block.scores).flatten()
        yes = block.labels.flatten()
        return replace(
            block,
            scores=torch.stack([torch.zeros_like(logits), logits]).T,
            labels=torch.stack([1 - yes, yes]).T,
            weights=None if block.weights is None else block.weights.flatten(),
            true_scores=torch.where(yes > 0, yes * logits, 0),
            sigmoid=False,
            columns={},
        )


def true_scores_of(scores: Tensor, labels: Tensor) -> Tensor:
    # Measured from the row's top, so that a large offset costs no digits.
    top = scores.amax(1, keepdim=True).to(work_dtype(scores.dtype))
    return top[:, 0] + (torch.where(labels > 0, scores - top, 0) * labels).sum(1)


def join(blocks: Sequence[Block]) -> Block:
    """One block that owns a copy of the rows of blocks with the same dtype and form of labels."""
    weighted = any(block.weights is not None for block in blocks)
    true_scores = [block.true_scores for block in blocks if block.true_scores is not None]
    return replace(
        blocks[0],
        scores=_joined_scores(blocks),
        labels=torch.cat([block.labels for block in blocks]),
        weights=torch.cat([block.all_weights() for block in blocks]) if weighted else None,
        true_scores=torch.cat(true_scores) if true_scores else None,
        masked=any(block.masked for block in blocks),
        padded=any(block.padded for block in blocks),
        checked=all(block.checked for block in blocks),
        has_zeros=any(block.has_zeros for block in blocks),
        columns=joined_columns([block.columns for block in blocks]),
    )


def _joined_scores(blocks: Sequence[Block]) -> Any:
    parts: list[Any] = [block.scores for block in blocks]
    with without_autocast(parts[0].device):  # A CPU's refuses to join the other half precision.
        if blocks[0].is_linear:
            return LinearRows.joined(parts)
        if len(parts) == 1:
            return parts[0].clone()
        return torch.cat(parts)


def joined_columns(parts: Sequence[Mapping[str, Column]]) -> dict[str, Column]:
    return {name: _joined([columns[name] for columns in parts]) for name in parts[0]}


def _joined(columns: list[Column]) -> Column:
    """Neighbouring ranges stay one range."""
    first = columns[0]
    last = columns[-1]
    if len(columns) == 1:
        return first if isinstance(first.places, range) else Column(first.values().clone())
    if isinstance(first.places, range) and isinstance(last.places, range):
        places = range(first.places.start, last.places.stop, first.places.step)
        is_alike = all(column.run == first.run and isinstance(column.places, range) for column in columns)
        if is_alike and len(places) == sum(len(column.places) for column in columns):
            return replace(first, places=places)
    return Column(torch.cat([column.values() for column in columns]))
