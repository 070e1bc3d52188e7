"""Re-weighting for a new class prior."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.layer import AffineForm, Parameters
from torchcal._core.block import Block
from torchcal._core.errors import RefusalError
from torchcal._core.issues import Issue, argument, refusal
from torchcal._core.pickles import public
from torchcal._core.precision import HOST, cast_like, upcast
from torchcal._core.ranks import Ranks
from torchcal._core.zero_floor import LOWEST_FLOOR
from torchcal._data.alignment import in_class_order, plain_names
from torchcal._data.outputs import Output
from torchcal._data.rows import Rows
from torchcal._data.rules import SUM_SLACK
from torchcal._data.spec import Inputs, Layout, Task
from torchcal._fitting.columns import in_columns
from torchcal._fitting.curve_rows import ReadyRows
from torchcal._fitting.fit_statistics import fit_statistics
from torchcal._fitting.prior import estimate_bias, estimate_prior, expectation
from torchcal._fitting.solution import Solution
from torchcal._storage.arrays import to_tensor

_VAGUE = 0.1
"""The largest standard error of a share that is still an estimate."""
_UNFINISHED = refusal(
    "unfinished",
    "EM stopped before it converged: the outputs say little about the class. Pass target_prior if it is known.",
)


@public("torchcal")
class PriorShift(Calibrator):
    """z + log(target_prior / source_prior): the same model where the classes have other frequencies.

    It assumes that its input is calibrated under `source_prior`, and that only the prior has shifted, while each
    class looks as it did. Neither can be checked without labels. Calibrate first, and wrap the calibrator.

    With both priors it is ready for use. With `source_prior` alone, `fit` estimates the target from unlabelled outputs
    by EM (Saerens et al., 2002). Labels, if given, only mark ignored rows. So `result.nll_after` is that of the
    outputs, not of labels, and is measured from a `nll_before` of 0.

    With `target_prior` alone, `fit` learns the model's own bias, such as the answer that a prompt favours. That is the
    source prior under which the mean probability of each class, on unlabelled outputs, equals its known frequency.

    Args:
        source_prior: The class frequencies under which the input is calibrated: one for each class, or the rate
            of positives for a binary task, or that of each label for multilabel. A fit needs at least one prior.
        target_prior: The new frequencies, if they are known. A fit leaves them as they are.

    The other arguments are `Calibrator`'s.

    A fit is refused if the standard error of a class's share is above 0.1. A class of which the rows show no sign
    keeps a small share, with a warning, since an estimate of 0 would rule it out for good.

    Examples:
        >>> PriorShift(source_prior=0.5, target_prior=0.1, inputs="probs").predict_proba(torch.tensor([0.5, 0.9]))
        tensor([0.1000, 0.5000])
    """

    _kind = "prior_shift"
    _parameter_names = ("_source", "_target")
    _needs_labels = _learns_intercept = False

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        source_prior: Any = None,
        target_prior: Any = None,
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(model, task=task, inputs=inputs, class_dim=class_dim, ignore_index=ignore_index, output=output)
        given = {"source_prior": source_prior, "target_prior": target_prior}
        classes = plain_names(self.classes)
        priors = {
            name: _checked(name, in_class_order(value, classes, name), task)
            for name, value in given.items()
            if value is not None
        }
        self._given = dict.fromkeys(given) | {name: prior.tolist() for name, prior in priors.items()}
        if len(priors) == 2:
            source, target = priors.values()
            if _table(source, task).shape != _table(target, task).shape:
                raise ValueError(
                    f"source_prior and target_prior must cover the same classes, but have {source.numel()} and "
                    f"{target.numel()} values."
                )
            self._adopt({"_source": source, "_target": target})

    @property
    def source_prior(self) -> Tensor:
        """The prior that was given, or the model's own bias in the form of `target_prior`."""
        return self._fitted_values()["_source"].clone()

    @property
    def target_prior(self) -> Tensor:
        """The prior that was given, or the estimate in the form of `source_prior`."""
        return self._fitted_values()["_target"].clone()

    def _settings(self) -> dict[str, Any]:
        return dict(self._given)

    def _restore(self, description: Mapping[str, Any]) -> None:
        super()._restore(description)
        self._given = {name: description["settings"][name] for name in self._given}

    def _prepare(self, values: Parameters, layout: Layout) -> Parameters:
        old = _table_for(layout, "source_prior", values["_source"])
        shift = (_table_for(layout, "target_prior", values["_target"]) / old).log()
        return {"shift": shift[:, 1] - shift[:, 0] if layout.sigmoid else shift[0]}

    def _map(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        logits = self._spec.logits(outputs, layout.sigmoid)
        return logits + cast_like(parameters["shift"], logits)

    def _affine_form(self, layout: Layout) -> AffineForm:
        shift = self._prepare(self._fitted_values(), layout)["shift"]
        return AffineForm(shift.new_ones(()), shift)

    def _ready(self, rows: Rows) -> ReadyRows:
        """With no labels, nothing can be learnt of what is unstated."""
        if rows.spec.inputs == "probs":
            rows.convert(Block.as_logits)
        return ReadyRows(rows)

    def _screened_solve(self, rows: Rows) -> Solution:
        return self._solve(rows)  # There are no labels to screen.

    def _admit(self, layout: Layout | None, max_memory: int | None, ranks: Ranks, n_rows: int = 0) -> None:
        if not self._given_priors():
            raise RefusalError(
                "unknown_prior",
                "PriorShift needs source_prior or target_prior, since outputs without labels cannot show both. Pass "
                f"{argument('source_prior')}, the class frequencies under which the model is calibrated, to estimate "
                f"new ones. Or pass {argument('target_prior')}, the frequencies among these rows, to learn the model's "
                "own bias. For two equally common classes, either is 0.5.",
            )
        for name, prior in self._given_priors().items():
            if layout is not None:
                _table_for(layout, name, prior)

    def _given_priors(self) -> dict[str, Tensor]:
        given = {name: value for name, value in self._given.items() if value is not None}
        return {name: torch.tensor(value, dtype=torch.float64, device=HOST) for name, value in given.items()}

    def _solve(self, rows: Rows) -> Solution:
        layout, given = rows.layout, self._given_priors()
        before, after = given.get("source_prior"), given.get("target_prior")
        problem: Issue | None = None
        caveats: tuple[Issue, ...] = ()
        if before is None:
            after = given["target_prior"]
            before = _own_bias(rows, after)
        old = _table_for(layout, "source_prior", before)
        if after is None:
            new, problem, caveats = _estimated(rows, old)
            after = _in_form_of(before, new, layout.task)
        found = expectation(rows, old, _table_for(layout, "target_prior", after))
        parameters = {"_source": before, "_target": after}
        shift = self._prepare(parameters, layout)["shift"]
        changed = fit_statistics(rows, lambda tile: (logits := upcast(tile.scores)) + cast_like(shift, logits)).changed
        nll = -float(found.gain.sum()) / rows.counts.weight
        return Solution(parameters, 0.0, nll, problem, caveats, changed)


def _holds_rates(prior: Tensor, task: Task | None) -> bool:
    """Whether the values are rates of positives, and not shares that add up to 1."""
    return prior.numel() == 1 or task == "multilabel"


def _table(prior: Tensor, task: Task | None) -> Tensor:
    """(1, K) shares of the classes, or (C, 2) of no and yes."""
    return torch.stack([1 - prior, prior], -1).reshape(-1, 2) if _holds_rates(prior, task) else prior[None]


def _in_form_of(prior: Tensor, table: Tensor, task: Task | None) -> Tensor:
    """A `_table` as rates or as shares, whichever this prior holds."""
    return table[:, 1].reshape(prior.shape).contiguous() if _holds_rates(prior, task) else table[0]


def _table_for(layout: Layout, name: str, prior: Tensor) -> Tensor:
    table = _table(prior, layout.task)
    if table.shape != ((layout.n_classes, 2) if layout.sigmoid else (1, layout.n_classes)):
        raise RefusalError(
            "shape",
            f"{name} must have a value for each class, but has {prior.numel()} for outputs with "
            f"{layout.n_classes} scores a row. A single number serves only for a binary task.",
        )
    return table


def _checked(name: str, value: Any, task: Task | None) -> Tensor:
    is_number = isinstance(value, float | int)
    prior = torch.tensor(value, dtype=torch.float64, device=HOST) if is_number else to_tensor(name, value)
    prior = prior.detach().cpu().double()
    if prior.ndim > 1 or prior.numel() == 0:
        raise ValueError(f"{name} must be a number or have one for each class, but has shape {tuple(prior.shape)}.")
    rates = _holds_rates(prior, task)
    # A class may vanish from the target, but the model knows nothing of one that the source lacked.
    may_vanish = not rates and name == "target_prior" and int((prior > 0).sum()) > 1
    good = ((prior >= 0) if may_vanish else (prior > 0)) & (prior < (1 if rates else math.inf))
    if not good.all():
        raise ValueError(
            f"{name} must hold frequencies above 0 and below 1, but has {float(prior[~good][0]):g}. "
            "Give a class that was never seen a small one."
        )
    if not rates and abs(float(prior.sum()) - 1) > SUM_SLACK:
        raise ValueError(
            f"{name} must sum to 1, but sums to {float(prior.sum()):g}. Divide counts by their total, or pass "
            'task="multilabel" if these are the rates of separate labels.'
        )
    return prior if rates else prior / prior.sum()


def _independent_rows(rows: Rows) -> float:
    """Weights that may be of either kind count as the fewer rows. Each label of a multilabel task has its part."""
    counts, layout = rows.counts, rows.layout
    n_labels = counts.n_if_sampled if counts.weighting_assumed else counts.n_effective
    return n_labels / (layout.n_classes if layout.sigmoid else 1)


def _own_bias(rows: Rows, target: Tensor) -> Tensor:
    """The source prior under which the mean probabilities are the target."""
    task, new = rows.layout.task, _table_for(rows.layout, "target_prior", target)
    n_rows = _independent_rows(rows)
    if (new * (1 - new) / n_rows).sqrt().max() > _VAGUE:
        text = (
            f"{n_rows:.3g} rows are too few to show the model's bias: a class's share of them differs from "
            f"{argument('target_prior')} by over {_VAGUE} through chance alone. Use more rows; they need no labels."
        )
        raise RefusalError("vague_prior", text)
    old, reached = estimate_bias(rows, new)
    source = _in_form_of(target, old, task)
    found = expectation(rows, _table(source, task), new)
    means = found.counts / found.counts.sum(1, keepdim=True)
    shift = (new / old).log()[new > 0]
    # So large a shift would turn a stated probability of 0 into a likely outcome.
    lifts_zeros = rows.spec.inputs == "probs" and float(shift.max() - shift.min()) > -math.log(LOWEST_FLOOR) * 0.75
    if reached and not lifts_zeros and torch.allclose(means, new, atol=1e-4):
        return source
    text = (
        f"No bias gives these outputs the frequencies of {argument('target_prior')}: too many of them rule a class "
        "out, with a mask or a probability of 0. Check the frequencies, or have the model list more of the options."
    )
    raise RefusalError("unreachable_prior", text)


def _estimated(rows: Rows, old: Tensor) -> tuple[Tensor, Issue | None, tuple[Issue, ...]]:
    """The table of the target prior, any reason to refuse it, and any remark on it."""
    layout = rows.layout

    def where(cells: Tensor) -> str:
        return in_columns(layout, (cells.any(1) if layout.sigmoid else cells[0]).numpy())

    new, reached = estimate_prior(rows, old)
    found = expectation(rows, old, new)
    errors = found.errors(new, _independent_rows(rows))
    if (is_vague := errors > _VAGUE).any():
        text = (
            f"The prior is poorly determined{where(is_vague)}: the outputs are so few, or say so little about the "
            f"class, that its standard error is above {_VAGUE}. Use more rows, or pass {argument('target_prior')}."
        )
        return new, refusal("vague_prior", text), ()
    if not reached:
        return new, _UNFINISHED, ()
    # The likeliest share can be 0, but one that is well within its error explains the rows as well and rules out none.
    least = torch.minimum(errors, old) / 2
    if not (is_unseen := new < least).any():
        return new, None, ()
    text = (
        f"The estimated prior is almost 0{where(is_unseen)}. It was raised to a share that these rows cannot rule "
        f"out. If that outcome is not so rare, check {argument('source_prior')}, and that the input is calibrated."
    )
    raised = torch.maximum(new, least)
    return raised / raised.sum(1, keepdim=True), None, (Issue("unseen_class", text),)
