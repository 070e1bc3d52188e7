"""Rows as yes-or-no forecasts: a stated probability, and whether the thing happened."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import check_choice
from torchcal._core.precision import upcast, wide, work_dtype
from torchcal._data.layout import Layout
from torchcal._kernels.backends import backend_for
from torchcal._kernels.interface import correctness

Kind = Literal["top_label", "positive", "classwise"]


class Forecasts(NamedTuple):
    """Each is (n, C), with a column for each class if classwise and otherwise one."""

    probability: Tensor
    outcome: Tensor
    weight: Tensor

    def packed(self) -> Tensor:
        """(n, C, 3) in float64, without the rows that do not count."""
        return torch.stack([wide(part) for part in self], -1)[wide(self.weight).any(1)]

    @staticmethod
    def unpacked(rows: Tensor) -> "Forecasts":
        return Forecasts(*rows.unbind(-1))


def check_kind(kind: Kind | None) -> None:
    check_choice("kind", kind, ("top_label", "positive", "classwise", None))


def kind_for(layout: Layout, kind: Kind | None) -> Kind:
    if kind == "positive" and layout.n_classes > 2 and not layout.independent:
        raise ValueError(
            f'kind="positive" needs two classes, but there are {layout.n_classes}. Use "top_label" or "classwise".'
        )
    return kind or ("top_label" if layout.task == "multiclass" else "positive")


def probabilities(block: Block, scale: float = 1.0) -> Tensor:
    """(n, K), after multiplying the logits by `scale`. Stated probabilities pass through untouched."""
    if block.probs and scale == 1:
        return block.scores.to(work_dtype(block.scores.dtype))
    logits = upcast(block.as_logits().scores).mul_(scale)
    return logits.sigmoid_() if block.independent else logits.softmax(1)


def forecasts(block: Block, kind: Kind, scale: float = 1.0) -> Iterator[Forecasts]:
    if kind == "top_label" and uses_row_kernel(block, scale):
        confidence, correct, _ = backend_for(block).row_scores(block.as_logits(), scale)
        yield from row_forecasts(block, confidence, correct)
        return
    for tile in block.small_tiles():
        stated = probabilities(tile, scale)
        if kind == "top_label" and not tile.independent:
            confidence, predictions = stated.max(1)
            yield from row_forecasts(tile, confidence, correctness(tile, predictions))
            continue
        outcome = tile.targets()
        weight = tile.all_weights().reshape(len(tile), -1).expand_as(stated)
        if kind == "top_label":
            says_yes = stated > 0.5
            stated, outcome = torch.where(says_yes, stated, 1 - stated), torch.where(says_yes, outcome, 1 - outcome)
        parts = (stated, outcome, weight)
        if kind == "classwise":
            yield Forecasts(*parts)
        else:
            yield Forecasts(*(part.reshape(-1, 1) if tile.independent else part[:, 1:] for part in parts))


def uses_row_kernel(block: Block, scale: float) -> bool:
    return not block.independent and (not block.probs or scale != 1)


def row_forecasts(block: Block, confidence: Tensor, correct: Tensor) -> Iterator[Forecasts]:
    step = 2**16 if confidence.device.type == "cpu" else 2**23
    columns = (part[:, None].split(step) for part in (confidence, correct, block.all_weights()))
    return (Forecasts(*parts) for parts in zip(*columns, strict=True))
