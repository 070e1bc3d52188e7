"""Applies a fitted map to a model's outputs.

`forward` runs the model, and `calibrate` checks its outputs. `_calibrate` then puts their classes last, `_mapped` and
`_map_outputs` deal with stand-ins and masks, and the method's own `_map` does the arithmetic.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchcal._calibrators.fx import is_under_fx, traced_call
from torchcal._calibrators.wrapper import Wrapper
from torchcal._core.block import Block
from torchcal._core.errors import RefusalError, check_share
from torchcal._core.issues import argument
from torchcal._core.linear_logits import LinearLogits
from torchcal._core.precision import finite_masks, is_free_to_read, is_plain, records_gradient, upcast, work_dtype
from torchcal._core.unstated import Unstated, is_unstated
from torchcal._data.alignment import in_class_order, is_a_named_row, with_columns
from torchcal._data.batch import check_floating
from torchcal._data.checks import Checks
from torchcal._data.model import in_eval_mode, run_in_eval_mode
from torchcal._data.outputs import logits_of, named_logits, with_logits
from torchcal._data.ragged import with_options_padded
from torchcal._data.rules import RANGE_SLACK
from torchcal._data.signs import are_probabilities, starts_like_probabilities
from torchcal._data.spec import Layout, find_layout, holds_single_scores
from torchcal._kernels.backends import MapForm, backend_on
from torchcal._storage.arrays import to_tensor
from torchcal._storage.shard import LABEL_KEYS

Parameters = Mapping[str, Tensor]

_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # From torch 2.7.

_TILE_SCORES = 2**17

_NO_INPUTS = (
    "The calibrator was called with no inputs, as by a Hugging Face Trainer, which drops the columns that forward does "
    "not name. Give the Trainer the plain model, and call calibrator.calibrate(trainer.predict(data).predictions); or "
    "give it torchcal.fold_into_linear(calibrator, example), a plain model that is calibrated."
)


class AffineForm(NamedTuple):
    """A map as weight u + bias, where u is the logits, less their mean if `centers`."""

    weight: Tensor
    """One number, one for each class, or (K, K)."""
    bias: Tensor | None = None
    centers: bool = False

    @property
    def treats_all_alike(self) -> bool:
        """It then serves every value, wherever the classes lie."""
        return self.weight.numel() == 1 and (self.bias is None or self.bias.numel() == 1) and not self.centers


class Layer(Wrapper):
    _any_width: ClassVar[bool] = False
    """Batches may differ in their number of classes."""
    _doubts_forward = False
    """Nothing shows that the model's forward returns the logits of the fit, so its first outputs are worth a wait."""
    _heads: Sequence[str] = ()
    """The callbacks' prefixes, if `load_calibrated` made this stand for the calibrators of several heads."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calibrated logits, inside whatever structure the model returns its own."""
        if type(args) is tuple and len(args) == 1 and not kwargs and "model" not in self._modules:
            result = self._at_once(args[0])
            if result is not None:
                return result
        if is_under_fx(args, kwargs):
            return traced_call(self, args, kwargs)
        structure, logits = self._run_model(args, kwargs)
        return with_logits(structure, self._as_one_row(self.calibrate, logits), self.output)

    def predict_proba(self, *args: Any, **kwargs: Any) -> Tensor:
        """Calibrated probabilities, in the shape of the model's outputs. The model runs in eval mode, as in a fit."""
        self._require_one_head()
        with in_eval_mode(self.model):
            _, logits = self._run_model(args, kwargs)
        if isinstance(logits, LinearLogits) and logits.ndim > 2:
            flat = self.calibrate(self._as_outputs(logits.reshape(-1, logits.shape[-1])))
            return self._probabilities(flat).view(logits.shape)
        return self._as_one_row(lambda rows: self._probabilities(self.calibrate(self._as_outputs(rows))), logits)

    def predict_interval(self, *args: Any, confidence: float = 0.9, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """How sure the fit is of each probability: a low and a high one, each in the shape of `predict_proba`.

        It is for a temperature, Platt and beta on yes-or-no outputs, and the spline on one score. The interval comes
        from the curvature of the fit, counted in independent rows. It tells what other calibration rows could have
        given, and takes the form of the map to be right: only the spline's allows for a curve that bends.

        Args:
            confidence: The share of cases in which the interval should hold the true probability.

        Examples:
            >>> from torchcal import PlattScaler
            >>> margins, labels = torch.tensor([-1.0, 1.0] * 200), torch.tensor([0, 1] * 150 + [1, 0] * 50)
            >>> low, high = PlattScaler().fit(margins, labels).predict_interval(torch.tensor([1.0]))
            >>> print(f"{low.item():.2f} to {high.item():.2f}")
            0.69 to 0.79
        """
        n_errors = NormalDist().inv_cdf((1 + check_share("confidence", confidence)) / 2)
        self._fitted_values()
        self._require_one_head()
        with in_eval_mode(self.model):
            _, logits = self._run_model(args, kwargs)

        def bounds(rows: Tensor) -> Tensor:
            outputs = self._as_outputs(rows)
            return torch.stack(self._interval(self._filled(outputs), self.calibrate(outputs), n_errors), -1)

        low, high = self._as_one_row(bounds, logits).unbind(-1)
        return low, high

    def calibrate(self, logits: Any) -> Tensor:
        """Apply the map to the model's outputs (probabilities, with `inputs="probs"`), and return logits."""
        if (result := self._at_once(logits)) is not None:
            return result
        if isinstance(logits, LinearLogits):
            return self._calibrate_linear(logits)
        outputs = self._as_outputs(logits)
        if self._spec.inputs == "probs" and is_free_to_read(outputs) and outputs.numel():
            low, high = Checks().range(outputs.detach().nan_to_num(0))
            if low < -RANGE_SLACK or high > 1 + RANGE_SLACK:
                raise RefusalError(
                    "bad_rows",
                    f"This calibrator has {argument('inputs', 'probs')}, so values must lie in [0, 1], but these run "
                    f"from {low:g} to {high:g}. Pass probabilities, or fit it on logits or margins.",
                )
        if self._spec.doubts_logits and is_free_to_read(outputs):
            self._refuse_probabilities(outputs)
        return self._calibrate(outputs)

    def _at_once(self, logits: Any) -> Tensor | None:
        """A plain batch like those of the fit goes straight to a kernel. For any other this gives None."""
        if not is_plain(logits):
            return None
        spec, ready = self._ready_map
        if spec is not self._spec:
            form = self._map_form() if self.is_fitted else None
            ready = None if form is None else backend_on(self._home()).ready_map(form)
            vars(self)["_ready_map"] = (self._spec, ready)
        return None if ready is None else ready(logits, self._buffers)

    def _map_form(self) -> MapForm | None:
        """None unless a back end can make the whole map."""
        return None

    def _calibrate_linear(self, logits: LinearLogits) -> Tensor:
        return self.calibrate(self._as_outputs(logits))

    def _affine_form(self, layout: Layout) -> AffineForm | None:
        """None unless the map is one, for outputs of this layout."""
        return None

    def _require_one_head(self) -> None:
        if self._heads:
            raise ValueError(
                f"This model has several calibrated heads, {list(self._heads)}. Call it to get the logits of all, or "
                "choose one with load_calibrated(..., prefix=)."
            )

    def _look_once(self, outputs: Any) -> None:
        """Check the model's first outputs on any device, as `calibrate` does all on the CPU."""
        if is_plain(outputs) and not outputs.is_meta and not _is_capturing(outputs):
            self._refuse_probabilities(outputs)
            self._doubts_forward = False

    def _refuse_probabilities(self, outputs: Tensor) -> None:
        if not starts_like_probabilities(outputs):
            return
        try:
            layout, axis = self._locate(outputs)
        except ValueError:  # The map says what is wrong with the shape, if it needs to know the axis.
            return
        rows = outputs.detach()[..., None] if axis is None else outputs.detach().movedim(axis, -1)
        if are_probabilities(rows.reshape(-1, rows.shape[-1]), layout.sigmoid):
            raise RefusalError(
                "probabilities",
                "These outputs look like probabilities, but the calibrator takes logits, as in its fit. Pass the "
                f"logits, or fit it with {argument('inputs', 'probs')}. If they are logits, make it with "
                f"{argument('inputs', 'logits')}.",
            )

    def _as_outputs(self, values: Any) -> Tensor:
        if not isinstance(values, Tensor):
            values = to_tensor("The outputs", with_options_padded(self._by_name(values), self._spec))
        elif values.is_quantized:
            values = values.dequantize()
        check_floating(values)
        return cast(Tensor, values)

    def _by_name(self, values: Any) -> Any:
        """A frame, or one row of a frame, in the order of the fit's columns."""
        columns = self._spec.columns or self._spec.classes
        if is_a_named_row(values, columns):
            return in_class_order(values, columns, "The row")
        return with_columns(values, self._spec.columns, self._spec.classes)[0]

    def _as_one_row(self, apply: Callable[[Tensor], Tensor], outputs: Tensor) -> Tensor:
        """Two values are one row, and not two scores, only where the wrapped model hands them over."""
        layout = self._spec.layout
        if outputs.ndim == 1 and layout is not None and layout.n_classes == 2 and self.model is not None:
            return apply(outputs[None])[0]
        return apply(outputs)

    def _calibrate(self, outputs: Tensor) -> Tensor:
        """`calibrate` with no check of the values, for outputs whose ignored rows may hold anything."""
        values = self._fitted_values()
        layout, axis = self._locate(outputs)
        parameters = self._parameters_for(outputs, values, layout)
        if self._needs_tiles(outputs, layout, values):
            return self._mapped_in_tiles(outputs.reshape(len(outputs), -1), layout, parameters).view(outputs.shape)
        if axis is None:
            return self._mapped(outputs[..., None], layout, parameters)[..., 0]
        if axis == outputs.ndim - 1:
            return self._mapped(outputs, layout, parameters)
        return self._mapped(outputs.movedim(axis, -1), layout, parameters).movedim(-1, axis)

    def _is_costly(self, layout: Layout) -> bool:
        """Whether `_map` makes many copies of the outputs."""
        return False

    def _needs_tiles(self, outputs: Tensor, layout: Layout, values: Parameters) -> bool:
        """On a CPU, fresh memory for each of those copies would cost more than the arithmetic."""
        if not (self._is_costly(layout) and is_free_to_read(outputs)) or outputs.numel() <= 2 * _TILE_SCORES:
            return False
        is_flat = outputs.ndim <= 2 and outputs.numel() == len(outputs) * layout.n_classes
        return is_flat and not records_gradient(outputs, *values.values())

    def _mapped_in_tiles(self, rows: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        """Each tile's result is copied at once, so that the next can use its memory."""
        step = max(1, _TILE_SCORES // layout.n_classes)
        out = None
        for start in range(0, len(rows), step):
            mapped = self._mapped(rows[start : start + step], layout, parameters)
            out = mapped.new_empty(rows.shape) if out is None else out
            out[start : start + step] = mapped
        assert out is not None
        return out

    def _prepare(self, values: Parameters, layout: Layout) -> Parameters:
        """What `_map` takes: all that follows from the fitted values alone."""
        return values

    def _parameters_for(self, outputs: Tensor, values: Parameters, layout: Layout) -> Parameters:
        """An exported graph gets them as constants in the working dtype, since many runtimes have no float64."""
        if not _is_exporting() or torch.compiler.is_dynamo_compiling() or not self._stand_for_ours(values):
            return self._prepare(values, layout)
        dtype, device = work_dtype(outputs.dtype), outputs.device
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            prepared = self._prepare(vars(self._real), layout)
            return {name: value.to(dtype).to(device).clone() for name, value in prepared.items()}

    def _filled(self, outputs: Tensor) -> Tensor:
        """The outputs with what was learnt for any stand-ins among logits."""
        unstated = self._spec.unstated
        if not isinstance(unstated, Unstated) or self._spec.inputs == "probs":
            return outputs
        layout, axis = self._locate(outputs)
        return unstated.filled(outputs.movedim(axis or 0, -1), layout.sigmoid).movedim(-1, axis or 0)

    def _mapped(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        """`_map_outputs`, with what was learnt for stand-ins among logits. `Spec.logits` does that for zeros."""
        unstated = self._spec.unstated
        if not isinstance(unstated, Unstated) or self._spec.inputs == "probs":
            return self._map_outputs(outputs, layout, parameters)
        if layout.sigmoid:
            return self._map_outputs(unstated.filled(outputs, sigmoid=True), layout, parameters)
        logits = upcast(outputs)
        stated = logits.masked_fill(is_unstated(logits, unstated.depth), -math.inf)
        return unstated.filled_after(logits, self._map_outputs(stated, layout, parameters))

    def _map_outputs(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        """`_map`, with stand-ins that the fit never saw taken as masks. One score has no class to mask."""
        depth = self._mask_depth
        if depth < math.inf and layout.n_classes > 1 and not _lies_above(outputs, -depth / 2):
            outputs = outputs.masked_fill(finite_masks(outputs, depth, layout.sigmoid), -math.inf)
        return self._map(outputs, layout, parameters)

    def _map(self, outputs: Tensor, layout: Layout, parameters: Parameters) -> Tensor:
        """Calibrated logits, in float32 or better, of outputs as declared with their classes last.

        `parameters` are those of the `Solution`. Masks must stay -inf.
        """
        raise NotImplementedError

    def _interval(self, outputs: Tensor, calibrated: Tensor, n_errors: float) -> tuple[Tensor, Tensor]:
        """The probabilities so many standard errors below and above those of the calibrated logits."""
        raise no_interval(f"{type(self).__name__} gives no intervals.")

    def _calibrated(self, block: Block) -> Iterator[Block]:
        """The same rows with calibrated logits, a tile at a time."""
        for tile in block.small_tiles():
            layout = self._spec.layout or Layout("multilabel" if tile.sigmoid else "multiclass", tile.width)
            layout.axis_in(tile.scores.shape, self._any_width)
            logits = self._mapped(tile.scores, layout, self._prepare(self._fitted_values(), layout))
            yield replace(tile.with_logits(logits), masked=True)

    def _probabilities(self, logits: Tensor) -> Tensor:
        layout, axis = self._locate(logits)
        return logits.sigmoid() if axis is None or layout.sigmoid else logits.softmax(axis)

    def _locate(self, outputs: Tensor) -> tuple[Layout, int | None]:
        shape = tuple(outputs.shape)
        layout = self._spec.layout or find_layout(self._spec, shape, None)
        if len(shape) == 2 and shape[1] == layout.n_classes > 1:
            return layout, 1
        on_known_axis = layout.class_dim == 1 and shape[1:2] == (1,)
        if layout.n_classes == 1 and not (on_known_axis or holds_single_scores(self._spec, shape, None)):
            raise RefusalError(
                "shape",
                f"This calibrator was fitted on one score a row, but the outputs have shape {shape}. "
                "Pass the positive class's score alone; flatten the outputs if each value is one.",
            )
        return layout, layout.axis_in(shape, self._any_width)

    def _run_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """What the model returns, and the logits in it."""
        model = self.model
        if model is None:
            if len(args) != 1 or kwargs:
                raise TypeError("A calibrator with no model takes one argument, the model's outputs.")
            if isinstance(args[0], (Tensor, LinearLogits)):
                return args[0], args[0]
            if isinstance(args[0], Mapping) or isinstance(named_logits(args[0], self.output), Tensor):
                return args[0], logits_of(args[0], self.output)
            return (self._as_outputs(args[0]),) * 2
        self._fitted_values()
        if not args and all(name in LABEL_KEYS for name in kwargs) and hasattr(model, "main_input_name"):
            raise TypeError(_NO_INPUTS)
        structure = model(*args, **kwargs) if self.training else run_in_eval_mode(model, args, kwargs)
        logits = logits_of(structure, self.output)
        if self._doubts_forward and self._spec.doubts_logits:
            self._look_once(logits)
        return structure, logits


def no_interval(cause: str) -> RefusalError:
    return RefusalError(
        "no_interval",
        f"{cause} TemperatureScaler does for any task, PlattScaler and BetaCalibrator for binary and multilabel ones, "
        "and SplineScaler for a binary one.",
    )


def _is_capturing(outputs: Tensor) -> bool:
    return outputs.is_cuda and torch.cuda.is_current_stream_capturing()


def _lies_above(outputs: Tensor, least: float) -> bool:
    """False also where it cannot be told at once."""
    if not is_free_to_read(outputs) or outputs.numel() == 0:
        return False
    return Checks().range(outputs.detach())[0] > least
