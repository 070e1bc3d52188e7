"""A repair for each segment."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.fx import is_under_fx, traced_call
from torchcal._calibrators.layer import Parameters, no_interval
from torchcal._calibrators.registry import class_of
from torchcal._calibrators.segment_effects import Effect, Effects
from torchcal._calibrators.segment_lookup import codes_in_graph
from torchcal._calibrators.segment_table import first_readings, in_table_order, pruned, readings_that_fit
from torchcal._calibrators.spline import SplineScaler
from torchcal._core.block import Block, join
from torchcal._core.errors import RefusalError, naming_unknown_keywords
from torchcal._core.issues import Issue, argument, raise_refusals
from torchcal._core.pickles import public
from torchcal._core.precision import cast_like, is_plain, moved
from torchcal._core.ranks import Ranks
from torchcal._data.alignment import has_index, in_order_of
from torchcal._data.model import in_eval_mode
from torchcal._data.outputs import Output, with_logits
from torchcal._data.rows import Rows
from torchcal._data.segments import UNNAMED, Segmentation, is_one_vector, named_columns, segments_of
from torchcal._data.spec import Inputs, Layout, Task
from torchcal._data.stored import with_segments
from torchcal._fitting.chance import ONE_OUTCOME, has_one_outcome
from torchcal._fitting.label_leaks import segments_of_labels
from torchcal._fitting.readings import solved_either_way
from torchcal._fitting.score_tests import measure_dependence
from torchcal._fitting.segment_objective import slope_features, with_effects
from torchcal._fitting.segments import fit_segments
from torchcal._fitting.solution import Solution

__all__ = ["Effect", "Effects", "SegmentScaler"]

_BASE = "base."
"""The prefix of the global calibrator's tensors, among this one's."""


@public("torchcal")
class SegmentScaler(Calibrator):
    """A global calibrator, and then a bias and a slope for each value of each column of `by`.

        logit_k = l_k + sum over columns of (bias[segment, k] + slope[segment] (l_k - centre_k))

    l is the result of `base`. The centre is its mean over the fitted rows, weighted by p (1 - p), so that a slope does
    not move the level; for a softmax, the slope acts on log-probabilities, centred to the same end.
    The data decide how far each column's effects are shrunk: a small segment borrows from the rest, and a column that
    says nothing changes nothing. A value that the fit never saw adds nothing.
    See [Hebert-Johnson et al., 2018](https://arxiv.org/abs/1711.08513) for the goal, multicalibration.

    Args:
        base: A bare calibrator, of which a copy is fitted to all rows. By default a `SplineScaler`.

    The other arguments are `Calibrator`'s. `fit` and every way of applying the map also take `by`.

    Values:
        7, 7.0 and "7" are one segment, and so are "Paris" and " PARIS", and a date in any type or as ISO text. "007"
        and "NA" are names of their own. A value that is not found as written is sought without what saving changes:
        leading zeros, a decimal comma and float32's rounding. Of a quantity, a value that fills a tenth by itself is a
        segment, and the cuts are saved. Over 50 whole numbers or dates are fitted by value, by tenth or both, as the
        labels call for. A segment of one sample is not kept, nor among over 20 segments one that has no effect.
        Segments times classes may be at most 2^22.

    Examples:
        >>> _ = torch.manual_seed(0)
        >>> logits, city = torch.randn(20_000), ["Oslo", "Rome"] * 10_000
        >>> labels = torch.bernoulli((logits + torch.tensor([1.0, -1.0] * 10_000)).sigmoid())
        >>> scaler = SegmentScaler().fit(logits, labels, by={"city": city})
        >>> scaler.predict_proba(torch.zeros(3), by={"city": ["Oslo", "Rome", "Lima"]}).round(decimals=1)
        tensor([0.7000, 0.3000, 0.5000])
    """

    _kind = "segment"
    _parameter_names = ("_effects", "_centre", "_rows")
    _described = (*Calibrator._described, "_columns")
    _takes_by = True

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        base: Calibrator | None = None,
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(model, task=task, inputs=inputs, class_dim=class_dim, ignore_index=ignore_index, output=output)
        base = SplineScaler() if base is None else base
        self._spec = Calibrator._spec_as_part(base, "base", self._spec)
        if not base._needs_labels:
            raise ValueError(f"base must be fitted on labels, which a {type(base).__name__} is not.")
        self.base = copy.deepcopy(base)
        if output is None:
            self.output = base.output
        self._columns: list[Segmentation] = []

    @naming_unknown_keywords(Calibrator.fit)
    def fit(self, data: Any, labels: Any = None, *, by: Any = None, **options: Any) -> Self:
        """As `Calibrator.fit`.

        Args:
            by: Each sample's segment, in order: a vector, a mapping of names to vectors, or a DataFrame. A quantity
                is cut into tenths. Missing values are a segment. With stored outputs, it may be the names of columns.

        Returns:
            The calibrator itself.
        """
        return self._fit_by(self.model, data, labels, by, **options)

    @naming_unknown_keywords(Calibrator.fit)
    def fit_logits(self, data: Any, labels: Any = None, *, by: Any = None, **options: Any) -> Self:
        """As `fit`, on stored outputs of the model, which is not run.

        Returns:
            The calibrator itself.
        """
        return self._fit_by(None, data, labels, by, **options)

    def forward(self, *args: Any, by: Any = None, codes: Tensor | None = None, **kwargs: Any) -> Any:
        """Calibrated logits, inside whatever structure the model returns its own."""
        if is_under_fx(args, kwargs):
            if not isinstance(args, tuple):  # fx would put `by` before the inputs.
                raise TypeError("To trace a SegmentScaler, put it in a module whose forward names its inputs and by.")
            return traced_call(self, args, kwargs, by=by, codes=codes)
        by = self._in_order(args, by)
        structure, logits = self._run_model(args, kwargs)
        calibrated = self._as_one_row(lambda rows: self.calibrate(rows, by, codes), logits)
        return with_logits(structure, calibrated, self.output)

    def predict_proba(self, *args: Any, by: Any = None, codes: Tensor | None = None, **kwargs: Any) -> Tensor:
        """Calibrated probabilities, in the shape of the model's outputs."""
        by = self._in_order(args, by)
        with in_eval_mode(self.model):
            _, logits = self._run_model(args, kwargs)
        return self._as_one_row(lambda rows: self._probabilities(self.calibrate(rows, by, codes)), logits)

    def calibrate(self, logits: Any, by: Any = None, codes: Tensor | None = None) -> Tensor:
        """Calibrated logits. `by` has the fit's columns, in any order; a single value serves all rows.

        `codes` are what `encode` makes of `by`, and take its place.
        """
        self._fitted_values()  # Raises if it is not fitted.
        by = in_order_of(logits, by, "by")
        places = self._places(by) if codes is None else self._places_in(codes, by)
        return self._shifted(self.base.calibrate(self._as_outputs(logits)), places)

    def encode(self, by: Any) -> Tensor:
        """The segments as whole numbers, for an exported or compiled graph, which can take no text and no dates.

        The codes of a value depend on nothing else, so a server without torchcal can look them up in a table. They
        hold for this fit alone.

        Returns:
            An int64 tensor with a row of codes for each sample, to pass as `codes=`.
        """
        self._fitted_values()
        places = self._places(by)
        n_axes = max(place.ndim for place in places)
        by_sample = [place.view(*place.shape, *[1] * (n_axes - place.ndim)) for place in places]
        return torch.stack(torch.broadcast_tensors(*by_sample), -1)

    @property
    def effects(self) -> Effects:
        """An `Effect` for each segment that the fit kept."""
        values = self._fitted_values()
        names = [(rule.column, key) for rule in in_table_order(self._columns) for key in rule.keys]
        table = zip(names, values["_rows"].tolist(), values["_effects"].tolist(), strict=True)
        effects = Effects()
        for (column, segment), rows, (*biases, slope) in table:
            if rows > 0:
                bias = tuple(biases) if len(biases) > 1 else biases[0]
                effects.append(Effect(column, segment, rows, bias, slope))
        return effects

    @staticmethod
    def _in_order(args: tuple[Any, ...], by: Any) -> Any:
        """By the index of the first argument, which is lost once that is a tensor."""
        return in_order_of(args[0], by, "by") if args else by

    def _shown_values(self) -> list[str]:
        return [f"segments={ {rule.column: len(rule.keys) for rule in self._columns} }"]

    def _named_as_in_fit(self, by: Any) -> Mapping[str, Any]:
        """The columns of `by`, among which are all that the fit had."""
        if by is None:
            self._refuse()
        given = named_columns(by)
        names = [rule.column for rule in self._columns]
        # A single column needs no name, in the fit or here.
        if len(given) == len(names) == 1 and (is_one_vector(by) or names == [UNNAMED]):
            return dict(zip(names, given.values(), strict=True))
        if absent := [name for name in names if name not in given]:
            text = f"{argument('by')} lacks the columns {absent}, which the fit had. It has {list(given)}."
            raise RefusalError("unclear_segments", text)
        return given

    def _places(self, by: Any) -> list[Tensor]:
        """For each reading of a column, every value's row in the table of effects; -1 for one that has none."""
        given = self._named_as_in_fit(by)
        places = []
        start = 0
        for rule in in_table_order(self._columns):
            values = given[rule.column]
            if isinstance(values, Tensor) and not is_plain(values):
                codes = codes_in_graph(rule, values)
            else:
                codes = torch.as_tensor(rule.codes_of(values))
            places.append(torch.where(codes < 0, -1, codes + start))
            start += len(rule.keys)
        return places

    def _places_in(self, codes: Tensor, by: Any) -> list[Tensor]:
        n_readings = len(in_table_order(self._columns))
        if by is not None or not isinstance(codes, Tensor) or codes.shape[-1:] != (n_readings,):
            raise ValueError("codes must be what this calibrator's encode(by) returned, and then take the place of by.")
        return list(codes.unbind(-1))

    def _shifted(self, logits: Tensor, places: list[Tensor]) -> Tensor:
        """The base's logits with the effects of these `_places`."""
        layout, class_axis = self._locate(logits)
        rows = logits[..., None] if class_axis is None else logits.movedim(class_axis, -1)
        values = self._parameters_for(rows, self._parameter_values(), layout)

        # A last row of zeros serves the place -1, so that a value that the fit never saw adds nothing.
        table = nn.functional.pad(cast_like(values["_effects"], rows), (0, 0, 0, 1))
        effects = table[-1]
        for rule, place in zip(in_table_order(self._columns), places, strict=True):
            place = _broadcastable(place, rows.shape[:-1], rule.column, logits.shape)
            effects = effects + table[moved(place, rows.device)]

        features = slope_features(rows, layout.sigmoid) - cast_like(values["_centre"], rows)
        rows = with_effects(rows, features, effects)
        return rows[..., 0] if class_axis is None else rows.movedim(-1, class_axis)

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"A SegmentScaler needs each sample's segment: pass {argument('by')} to fit, and to calibrate or "
            "predict_proba. Its .base is the global calibrator, which needs none."
        )

    def predict_interval(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused: the effects of the segments come with no intervals."""
        raise no_interval("A SegmentScaler gives no intervals.")

    def _map(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        self._refuse()

    def _fit_by(self, model: nn.Module | None, data: Any, labels: Any, by: Any, **options: Any) -> Self:
        group = options.pop("process_group", None)
        max_memory = options.pop("max_memory", None)
        if model is None and options.get("step") is None:
            data, by = with_segments(data, by, Ranks(group))
        by = in_order_of(data if has_index(data) else labels, by, "by")
        segments = segments_of(by, Ranks(group))
        if not segments:
            self._refuse()
        options = {"device": None, "progress": None} | options
        segments += [column.second for column in segments if column.second is not None]
        return self._fit(model, data, labels, group, max_memory, by=segments, **options)

    def _admit(self, layout: Layout | None, max_memory: int | None, ranks: Ranks, n_rows: int = 0) -> None:
        self.base._admit(layout, max_memory, ranks, n_rows)

    def _fit_rows(self, rows: Rows, issues: list[Issue], device: torch.device | None) -> None:
        firsts = first_readings(rows.grouping.segments)
        readings = readings_that_fit(rows.grouping.segments, rows.layout.n_classes)
        issues = issues + [issue for column in firsts for issue in column.issues] + segments_of_labels(rows)
        if has_one_outcome(rows):
            issues.append(ONE_OUTCOME)
        raise_refusals(issues)  # Before the base is fitted in vain.

        base = self._fitted_base(rows, device)
        rows.convert(partial(_calibrated_by, base))
        solution = _fit_effects(rows, [len(column.names) for column in readings], len(firsts))
        columns, parameters = pruned(readings, len(firsts), solution.parameters)

        # The result describes both steps, from the raw outputs on.
        solution = replace(
            solution, parameters=parameters, nll_before=base.result.nll_before, shrunk=base.result.shrunk
        )
        self._store(rows, solution, issues, device)
        if solution.problem is None and not base.result.converged:
            self._result = replace(self.result, converged=False, reason=base.result.reason)
        self.base = base
        self._columns = columns

    def _fitted_base(self, rows: Rows, device: torch.device | None) -> Calibrator:
        """A copy, so that a fit that fails later leaves this calibrator as it was."""
        base = copy.deepcopy(self.base)
        base._spec = replace(rows.spec.as_declared(), inputs=rows.spec.inputs)
        # A fit may convert or reweigh the rows that it is given, so it gets a view of its own.
        base._fit_rows(rows.map(lambda block: block, same_counts=True), [], device)
        return base

    def _fitted_values(self) -> dict[str, Tensor]:
        return super()._fitted_values() | {_BASE + name: part for name, part in self.base._fitted_values().items()}

    def _adopt(self, parameters: Mapping[str, Tensor], device: torch.device | None = None) -> None:
        super()._adopt(parameters, device)
        of_base = {name.removeprefix(_BASE): part for name, part in parameters.items() if name.startswith(_BASE)}
        if of_base:
            self.base._adopt(of_base, device)

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"base": self.base._description(), "by": list(map(asdict, self._columns))}

    def _restore(self, description: Mapping[str, Any]) -> None:
        super()._restore(description)
        if self.base._kind != description["base"]["kind"]:
            self.base = class_of(description["base"]["kind"])().to(self._home())
        self.base._restore(description["base"])
        self._columns = list(map(Segmentation.described, description["by"]))


def _calibrated_by(base: Calibrator, block: Block) -> Block:
    logits = join(list(base._calibrated(block))).scores
    return replace(block.with_logits(logits), masked=True, padded=False)


def _fit_effects(rows: Rows, sizes: Sequence[int], n_firsts: int) -> Solution:
    """On rows that the base has calibrated. Every rank gets the first one's result."""

    def solve(rows: Rows) -> Solution:
        measure_dependence(rows)
        return fit_segments(rows, sizes, n_firsts)

    if rows.counts.weighting == "sampling":
        rows.normalise_weights()
    solution = solved_either_way(solve, rows) if rows.counts.unclear_weighting() else solve(rows)
    return rows.ranks.from_first(solution)


def _broadcastable(place: Tensor, shape: torch.Size, column: str, outputs_shape: torch.Size) -> Tensor:
    """One column's places, for rows of this shape: that of the outputs without their classes."""
    is_one_value = place.ndim == 0
    is_one_per_sample = place.shape == shape[:1]
    if is_one_value or is_one_per_sample:
        if len(shape) == 0:
            return place.view(())
        trailing = [1] * (len(shape) - 1)  # A sample's value serves all its pixels or tokens.
        return place.view(-1, *trailing)

    # Otherwise there is a value for each pixel or token, either flat or with the samples on the first axis.
    if place.numel() != shape.numel() or place.shape[0] not in (*shape[:1], shape.numel()):
        raise RefusalError(
            "shape",
            f"Column {column!r} of {argument('by')} must have a value for each sample, or for each of "
            f"their pixels or tokens, but has shape {tuple(place.shape)} for outputs of {tuple(outputs_shape)}.",
        )
    return place.reshape(shape)
