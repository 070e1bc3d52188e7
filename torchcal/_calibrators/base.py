"""`Calibrator`, the base of every method, and the way of one fit.

It is built up in four files: `state` holds the fitted values, `wrapper` the model and the saved file, `layer` applies
the map, and this one fits it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import nn

from torchcal._calibrators.layer import Layer
from torchcal._core.issues import Issue, raise_refusals, warn_of
from torchcal._core.pickles import public
from torchcal._core.ranks import Ranks
from torchcal._core.version import __version__
from torchcal._core.zero_floor import Floor
from torchcal._data.batches import Step
from torchcal._data.label_counts import Weighting
from torchcal._data.model import device_of, mode_issues, spec_for
from torchcal._data.outputs import Output, check_output
from torchcal._data.read import read_rows
from torchcal._data.reading import Reading
from torchcal._data.rows import Rows
from torchcal._data.spec import Inputs, Layout, Spec, Task
from torchcal._fitting.curve_rows import ReadyRows, ready_for_a_curve, ready_for_a_table
from torchcal._fitting.grid import grid_with_slopes
from torchcal._fitting.readings import issues_for_a_curve, solved_either_way
from torchcal._fitting.score_tests import measure_dependence
from torchcal._fitting.screening import screened_labels
from torchcal._fitting.solution import Solution, result_of
from torchcal._fitting.temperature.head_start import head_start

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@public("torchcal")
class Calibrator(Layer):
    """A map from a model's outputs to calibrated logits. It wraps a trained model, or is a bare layer.

    Every calibrator takes these arguments and has these methods. Outputs are (N,) or (N, K), or have more axes for
    pixels or tokens.

    Args:
        model: The trained network. Without one, the calibrator takes its outputs.
        task: "multiclass", "binary" or "multilabel". Left out, one score a row is binary, more multiclass.
        inputs: Whether the model gives "logits" or "probs". Left out, they are logits, unless a stored key says
            "probs". Outputs that could all be probabilities are then refused.
        class_dim: The class axis of outputs with more than two axes, where the labels cannot show it.
        ignore_index: The label of rows that count for nothing.
        output: The key, attribute or tuple index that holds the logits, if the model returns several things.

    Shapes:
        - Above two axes, the class axis is axis 1 or the last, whichever the labels show. It is remembered. A map that
          was fitted on (N, K) finds it by its size.
        - (N, 2) is multiclass unless `task="binary"`, which changes no fit. Such a map refuses a vector, which could be
          one row or two scores: pass `outputs[None]` for one row.
        - Only `TemperatureScaler` takes batches that differ in their classes. For the others, pad the logits with -inf.

    Modes:
        A calibrator starts in eval mode. It then runs a net that is in training mode in eval mode, and puts the net's
        modes back after each call. Call `.train()` on the calibrator to train the net through it.

    Precision:
        Arithmetic is in float32 or better, and totals and fitted values are float64. Half-precision logits come back as
        float32, since rounding them again would merge classes. `forward` never waits for a GPU, so a NaN that goes in
        comes out. On the CPU it refuses "probs" outside [0, 1], and probabilities where `inputs` was left out.

    Examples:
        >>> from torchcal import TemperatureScaler
        >>> net = TemperatureScaler(nn.Linear(8, 3), temperature=2.0)
        >>> net.predict_proba(torch.randn(5, 8)).shape
        torch.Size([5, 3])
    """

    _needs_labels: ClassVar[bool] = True
    """Without labels the input is taken to be calibrated, so a probability of 0 means 0."""
    _fits_on_logits: ClassVar[bool] = True
    """Otherwise `_solve` is given probabilities as they came."""
    _learns_intercept: ClassVar[bool] = True
    """The map can move the rate of a class, so it matters how the weights are read and whether both outcomes occur."""
    _takes_by: ClassVar[bool] = False
    """Fitting and applying need the segments."""
    _fits_in_one_pass: ClassVar[bool] = False
    """From `grid_summary`, and with a first pass that notices bad logits, so that they need no read of their own."""

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        task: Task | None = None,
        inputs: Inputs | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        output: Output = None,
    ) -> None:
        super().__init__(Spec.checked(task, inputs, class_dim, ignore_index), model)
        self.output = check_output(output)

    @property
    def classes(self) -> list[Any] | None:
        """The name of each column of the results: the fit's `classes`, or else the columns of its DataFrame."""
        for link in reversed(self._chain()):
            names = link._spec.classes or link._spec.columns
            if names is not None and link.output == self.output:
                return list(names)
        return None

    @property
    def positive(self) -> Any:
        """The class that a single score forecasts, if the fit was told."""
        return self._spec.positive

    def fit(
        self,
        data: Any,
        labels: Any = None,
        *,
        weights: Any = None,
        weighting: Weighting | None = None,
        groups: Any = None,
        classes: Sequence[Any] | None = None,
        positive: Any = None,
        step: Step | None = None,
        batch_size: int = 256,
        device: torch.device | str | None = None,
        max_memory: int | str | None = None,
        process_group: "ProcessGroup | None" = None,
        progress: bool | None = None,
    ) -> Self:
        """Fit the map on held-out data. A failed or interrupted fit leaves the calibrator as it was.

        The model runs in eval mode with no gradients. Its modes are then put back, and so is the global random state,
        unless another thread is at work. Where `numpy.ma` masks a label, a weight or all of a label's scores, that
        entry is left out. Labels that come as a dict or a tuple are picked by `output`.

        Args:
            data: A tensor, array or memory map, an iterable of batches, or stored outputs as `Shards` takes them.
                With a wrapped model these are its inputs, otherwise its outputs.
            labels: With a tensor, array or memory map: class indices or soft labels.
            weights: With a tensor, array or memory map: how much each sample counts.
            weighting: With "frequency" a weight of 2 is a repeated row. With "sampling" it says how much a row stands
                for, and its scale does not matter. Left out, fractions are sampling weights. Whole numbers can be
                either, so they are refused if the map depends on that, and T gets no standard error.
            groups: An id for each sample, in order. Rows that share one may depend on each other, which a penalty
                and a count of positives allow for. By default each image or text is a group; False for none.
                With stored outputs it may be the name of a column.
            classes: For labels that are names: the name of each column of scores.
            positive: For labels that are names: the class that a single score forecasts.
            step: `step(model, batch)` returns `(logits, labels)` or `(logits, labels, weights)`.
            batch_size: How many rows of a tensor of inputs the model is given at once.
            device: Where the fit works. By default, where the outputs are.
            max_memory: The most that the fit keeps, in bytes or as "2GB". By default half of what is free.
            process_group: The data-parallel group. Every row of its ranks counts, and every rank must call.
                Ranks that name the same stored outputs each read a share of the files.
            progress: Show a bar. By default only on a terminal, and on long work.

        Returns:
            The calibrator itself. Its `result` says how the fit went.
        """
        meaning = {"weighting": weighting, "groups": groups, "classes": classes, "positive": positive}
        running = {"step": step, "batch_size": batch_size, "device": device, "progress": progress}
        return self._fit(self.model, data, labels, process_group, max_memory, weights=weights, **meaning, **running)

    def fit_logits(
        self,
        data: Any,
        labels: Any = None,
        *,
        weights: Any = None,
        weighting: Weighting | None = None,
        groups: Any = None,
        classes: Sequence[Any] | None = None,
        positive: Any = None,
        step: Step | None = None,
        batch_size: int = 256,
        device: torch.device | str | None = None,
        max_memory: int | str | None = None,
        process_group: "ProcessGroup | None" = None,
        progress: bool | None = None,
    ) -> Self:
        """As `fit`, on stored outputs of the model, which is not run.

        Returns:
            The calibrator itself.
        """
        meaning = {"weighting": weighting, "groups": groups, "classes": classes, "positive": positive}
        running = {"step": step, "batch_size": batch_size, "device": device, "progress": progress}
        return self._fit(None, data, labels, process_group, max_memory, weights=weights, **meaning, **running)

    @staticmethod
    def _spec_as_part(part: Any, name: str, spec: Spec) -> Spec:
        """Check a calibrator that something else will fit, and give what the two declare together."""
        if not isinstance(part, Calibrator):
            raise TypeError(f"{name} must be an instance such as torchcal.VectorScaler(), but is {part!r}.")
        if part.model is not None:
            raise ValueError(f"{name} must wrap no model, since it is given the logits.")
        if part._takes_by:
            raise ValueError(f"{name} cannot be a {type(part).__name__}, since it would not be given the segments.")
        return spec.joined_with(part._spec, name)

    def _solve(self, rows: Rows) -> Solution:
        """The parameters that fit these rows, as float64 on the host, under the names in `_parameter_names`."""
        raise NotImplementedError

    def _home(self) -> torch.device:
        beside_model = None if self.is_fitted or self.model is None else device_of(self.model)
        return beside_model or super()._home()

    def _admit(self, layout: Layout | None, max_memory: int | None, ranks: Ranks, n_rows: int = 0) -> None:
        """Raise if this calibrator cannot take such data, as early as that is known."""

    def _fit(
        self, model: nn.Module | None, data: Any, labels: Any, group: Any, max_memory: int | str | None, **options: Any
    ) -> Self:
        """The way of one fit: read and check the rows, solve for the parameters, and store them."""
        spec = spec_for(self.model, self._spec.as_declared())
        reading = Reading(
            **options,
            model=model,
            output=self.output,
            max_memory=max_memory,
            ranks=Ranks(group),
            needs_labels=self._needs_labels,
            any_width=self._any_width,
            as_logits=self._fits_on_logits,
            defers_checks=self._fits_in_one_pass and group is None,
        )
        if model is not None:
            data = self._as_inputs(data)
        # Rows that come only once and exceed the memory can be fitted from their sums, or not at all.
        summary = grid_with_slopes if self._fits_in_one_pass else None
        first_pass = head_start if self._fits_in_one_pass else None

        with read_rows(data, labels, spec, reading, summary, self._admit, first_pass) as rows:
            issues = self._issues_of(rows)
            raise_refusals(issues)
            with self._reading_as(rows.spec.inputs):
                self._fit_rows(rows, issues, self._serving_device(rows, reading))
        self._remember_net()
        return self

    def _as_inputs(self, data: Any) -> Any:
        """For what this calibrator wraps: a net, or in the end a calibrator with no net, which takes scores."""
        innermost = self._chain()[0]
        if innermost.model is None:
            return innermost._by_name(data)
        warn_of(*mode_issues(innermost.model))
        return data

    def _issues_of(self, rows: Rows) -> list[Issue]:
        issues = issues_for_a_curve(rows) if self._learns_intercept else rows.input_issues()
        if self._needs_labels:
            issues += rows.counts.issues()
        return issues

    def _serving_device(self, rows: Rows, reading: Reading) -> torch.device | None:
        """The values go where `forward` will find the outputs. Stored or moved ones do not show that."""
        are_as_the_model_gave = reading.model is not None and reading.device is None
        if self.model is None or are_as_the_model_gave:
            return rows.device
        return device_of(self.model) or rows.device

    @contextlib.contextmanager
    def _reading_as(self, inputs: Inputs) -> Iterator[None]:
        """A stored key may have said what the outputs are. That lasts only if the fit succeeds."""
        before = self._spec
        if inputs != before.inputs:
            self._spec = replace(before, inputs=inputs)
        try:
            yield
        except BaseException:
            self._spec = before
            raise

    def _fit_rows(self, rows: Rows, issues: list[Issue], device: torch.device | None) -> None:
        self._store(rows, self._solve_rows(rows), issues, device)

    def _solve_rows(self, rows: Rows) -> Solution:
        """Bring rows into the form that `_solve` takes, for good, and solve."""
        if rows.counts.weighting == "sampling" and rows.mode != "one_pass":
            rows.normalise_weights()
        rows, unstated, mask_depth = self._ready(rows)

        # Whole-number weights may be repeats or sampling weights. A map must then come out the same either way.
        is_count_unclear = bool(rows.counts.unclear_weighting())
        if is_count_unclear and self._learns_intercept:
            solution = solved_either_way(self._screened_solve, rows)
        else:
            solution = self._screened_solve(rows)

        if is_count_unclear or rows.counts.has_few_groups:
            solution = replace(solution, temperature_error=None, covariance=None)
        solution = replace(solution, unstated=solution.unstated or unstated, mask_depth=mask_depth)
        if rows.ranks.group is None:
            return solution
        return rows.ranks.from_first(solution)  # So that rounding cannot leave the ranks with different maps.

    def _ready(self, rows: Rows) -> ReadyRows:
        """The rows as the map takes them, and what was learnt of their unstated logits."""
        return ready_for_a_curve(rows) if self._fits_on_logits else ready_for_a_table(rows)

    def _screened_solve(self, rows: Rows) -> Solution:
        """`_solve`, after looking for bad labels and dependent rows."""
        passes = rows.progress.passes
        issues = screened_labels(rows) + measure_dependence(rows)
        rows.progress.passes = passes  # The result counts only the solver's.
        solution = self._solve(rows)
        return replace(solution, caveats=(*issues, *solution.caveats))

    def _store(self, rows: Rows, solution: Solution, issues: list[Issue], device: torch.device | None) -> None:
        """Warn first, so that a warning that is turned into an error leaves the calibrator as it was."""
        warn_of(*issues, solution.problem, *solution.caveats)
        self._adopt(solution.parameters, device)
        spec = replace(
            self._spec,
            layout=rows.layout,
            unstated=solution.unstated or Floor(),
            has_small_scores=rows.layout.sigmoid and rows.signs.are_small,
            **rows.spec.names(),
        )
        vars(self).update(  # A module's `__setattr__` would be a measurable part of a small fit.
            _spec=spec,
            _result=result_of(solution, rows),
            _fitted_by=__version__,
            _mask_depth=solution.mask_depth,
            _covariance=None if solution.covariance is None else solution.covariance.tolist(),
            _dtype=None if rows.dtype is None else str(rows.dtype).removeprefix("torch."),
        )
