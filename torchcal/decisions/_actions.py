"""The cheapest action for each row, and what actions cost once the labels are known."""

from typing import Any

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import (
    NoRowsError,
    RefusalError,
)
from torchcal._core.issues import warn_of
from torchcal._core.pickles import public
from torchcal._core.precision import HOST, moved, to_float64, work_dtype
from torchcal._data.alignment import has_index, in_order_of, with_columns
from torchcal._data.batch import Batch
from torchcal._data.checks import Checks
from torchcal._data.reader import Reader
from torchcal._data.rules import checked_block
from torchcal._data.spec import Inputs, Spec, Task
from torchcal._storage.arrays import to_tensor
from torchcal.decisions._costs import check_samples, cost_table, in_order_of_columns, numbers_of
from torchcal.decisions._sets import outcome_probabilities


@public("torchcal.decisions")
def decide(
    preds: Any,
    costs: Any,
    *,
    abstain: Any = None,
    inputs: Inputs | None = None,
    task: Task | None = None,
    class_dim: int | None = None,
) -> Tensor:
    """The action with the least expected cost; the first of those that tie.

        action = argmin_a sum_k p_k costs[k, a]

    Args:
        preds: Calibrated outputs, as a tensor or an array.
        costs: `costs[true, action]`, or `costs[sample, true, action]`. There may be more or fewer actions than classes.
        abstain: The cost of one more action, whatever the truth. Its index is the number of columns of `costs`.

    Costs must be finite, and may be negative. A probability exactly on a threshold is negative. Outputs with more than
    two axes need `class_dim`. A DataFrame of costs whose index names the columns of `preds` is read by name.

    Returns:
        Indices in the shape of `preds` without its class axis. Single scores and multilabel keep their shape.

    Examples:
        >>> decide(torch.tensor([0.01, 0.2, 0.9]), [[0, 5], [20, 0]], abstain=1, inputs="probs")
        tensor([0, 2, 1])
    """
    scores, columns = with_columns(preds, None)
    table = cost_table(in_order_of_columns(columns, costs), abstain, preds)
    outputs = numbers_of("preds", scores)
    reader = Reader(Spec.checked(task, inputs, class_dim, None), needs_labels=False)
    layout = reader.settle(tuple(outputs.shape), None)
    n_outcomes = 2 if layout.sigmoid else layout.n_classes
    if table.shape[1] != n_outcomes:
        raise RefusalError(
            "shape",
            f"costs must have a row for each of the {n_outcomes} true outcomes, but has {table.shape[1]}. "
            "Its rows are the truth and its columns the actions.",
        )
    check_samples("costs", table, outputs)
    actions = _cheapest_of_all(reader.read(Batch(outputs, None)), table)
    warn_of(*reader.issues())
    flat = torch.cat(actions).to(outputs.device) if actions else outputs.new_empty(0, dtype=torch.int64)
    axis = layout.axis_in(outputs.shape)
    if axis is None:
        return flat.view(outputs.shape)
    shape = outputs.movedim(axis, -1).shape
    return flat.view(shape).movedim(-1, axis) if layout.sigmoid else flat.view(shape[:-1])


@public("torchcal.decisions")
def expected_cost(
    actions: Any,
    target: Any,
    costs: Any,
    *,
    abstain: Any = None,
    weights: Any = None,
    ignore_index: int | None = -100,
) -> Tensor:
    """The mean of `costs[target, actions]`: what the actions really cost on labelled data.

    Args:
        actions: Indices, as `decide` returns them, or the booleans of a threshold.
        target: The true class of each action.
        weights: One for each sample, or for each action.

    Returns:
        A 0-d float64 tensor.

    Examples:
        >>> float(expected_cost([1, 1, 0, 0], [1, 0, 1, 0], [[0, 5], [20, 0]]))
        6.25
    """
    table = cost_table(costs, abstain, actions if has_index(actions) else target)
    truth, taken, counted = _outcomes(actions, target, table, weights, ignore_index)
    samples = torch.arange(len(taken), device=counted.device) // (len(taken) // len(table))
    return (table.to(counted.device)[samples, truth, taken] * counted).sum() / counted.sum()


@public("torchcal.decisions")
def confusion_counts(
    actions: Any, target: Any, costs: Any, *, abstain: Any = None, weights: Any = None, ignore_index: int | None = -100
) -> Tensor:
    """How many rows of each true class got each action. The arguments are those of `expected_cost`.

    Returns:
        A float64 tensor in the shape of the cost matrix.

    Examples:
        >>> confusion_counts([1, 1, 0, 1], [1, 0, 0, 1], [[0, 5], [20, 0]]).tolist()
        [[1.0, 1.0], [0.0, 2.0]]
    """
    table = cost_table(costs, abstain)
    truth, taken, counted = _outcomes(actions, target, table, weights, ignore_index)
    return counted.new_zeros(table.shape[1:]).index_put_((truth, taken), counted, accumulate=True)


def _outcomes(
    actions: Any, target: Any, table: Tensor, weights: Any, ignore_index: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's true class, action and weight, checked against the table of costs."""
    target = in_order_of(actions, target, "target")
    weights = in_order_of(actions if has_index(actions) else target, weights, "weights")
    chosen = to_tensor("actions", actions)
    if chosen.is_floating_point() and not (chosen == chosen.round()).all():
        raise ValueError("actions must be whole numbers, but has fractions. Turn scores into actions with decide.")
    if chosen.numel() == 0:
        raise NoRowsError
    truth = _matched("target", to_tensor("target", target), chosen, per_sample=False)
    amounts = None if weights is None else _matched("weights", numbers_of("weights", weights), chosen, per_sample=True)
    # The labels are held to the same rules as everywhere, beside logits that break none.
    blank = torch.zeros((), device=chosen.device).expand(len(truth), table.shape[1])
    rows = checked_block(blank, truth, amounts, False, Spec.checked(ignore_index=ignore_index), Checks())
    counted = to_float64(rows.all_weights())
    taken = chosen.flatten().long().to(counted.device).masked_fill(counted == 0, 0)
    unknown = (taken < 0) | (taken >= table.shape[2])
    if unknown.any():
        raise ValueError(
            f"actions must lie in 0..{table.shape[2] - 1}, the columns of costs, but has {int(taken[unknown][0])}. "
            "Pass the same costs and abstain as to decide."
        )
    if counted.sum() == 0:
        raise NoRowsError
    check_samples("costs", table, chosen)
    return rows.labels.to(counted.device), taken, counted


def _cheapest_of_all(blocks: list[Block], table: Tensor) -> list[Tensor]:
    if len(table) == 1:
        return [_cheapest(tile, table) for block in blocks for tile in block.small_tiles()]
    # Each sample has its own costs, which all the rows of its image or text share.
    rows_per_sample = sum(map(len, blocks)) // max(len(table), 1)
    actions = []
    start = 0
    for block in blocks:
        for tile in block.tiles(shrink=table.shape[2]):
            samples = torch.arange(start, start + len(tile), device=HOST) // rows_per_sample
            actions.append(_cheapest(tile, table[samples]))
            start += len(tile)
    return actions


def _cheapest(block: Block, table: Tensor) -> Tensor:
    probs = outcome_probabilities(block).clamp(min=0)
    table = table.to(probs.device)
    # Regrets, so that a cost which all actions share does not widen what counts as a tie.
    risks = probs.reshape(len(table), -1, table.shape[1]) @ (table - table.amin(2, keepdim=True))
    # A stated 0.2 lies on the threshold 0.2 in float32 as in float64.
    slack = 1 + 2 * torch.finfo(work_dtype(block.scores.dtype)).eps
    return (risks <= slack * risks.amin(-1, keepdim=True)).to(torch.uint8).argmax(-1).flatten()


def _matched(name: str, values: Tensor, actions: Tensor, per_sample: bool) -> Tensor:
    """The values flat, one for each action."""
    if per_sample and values.shape == actions.shape[:1]:
        values = values[(..., *[None] * (actions.ndim - 1))].expand(actions.shape)
    if values.squeeze().shape != actions.squeeze().shape:
        raise RefusalError(
            "shape",
            f"{name} must have the shape of actions, {tuple(actions.shape)}, but has {tuple(values.shape)}. "
            "Turn scores into actions with decide, and give classes as indices.",
        )
    return moved(values.flatten(), actions.device)
