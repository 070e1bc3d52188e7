"""The callback's figures, as a Trainer's `compute_metrics`."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from torchcal._calibrators.base import Calibrator
from torchcal._core.bins import check_bins
from torchcal._core.errors import NotFittedError, check_choice
from torchcal._core.issues import warn_of
from torchcal._core.memory import parse_bytes
from torchcal._core.ranks import Ranks
from torchcal._core.released import HoldsSpec
from torchcal._data.batches import refuse_unshifted
from torchcal._data.model import spec_for
from torchcal._data.outputs import form_of, named_logits
from torchcal._data.spec import Spec, Task
from torchcal._storage.arrays import to_tensor
from torchcal._training.capture.logit_source import LogitSource
from torchcal._training.epochs import WORST_SCORES, Epoch, FittingEpoch
from torchcal._training.history import BiasNotice, Fit, FitLog, fingerprint, split_template
from torchcal._training.huggingface.compat import Caller, calling_trainer, shifts_labels

_REFIT = "Run trainer.evaluate() on these weights first."
_BATCH_MEMORY = 2**26
_IGNORED = -100


class CalibrationMetrics(HoldsSpec):
    """`Trainer(compute_metrics=...)` that fits a temperature at every evaluation, and logs the callback's keys.

    It fits on the Trainer's `eval_dataset`, or with none on the first set that it sees. Any other is scored with
    that fit. The model shows the task: sequence, multilabel or token classification, or a causal language model.

    Args:
        compute_metrics: Your own, whose results are logged beside these.
        calibrator: Fit a copy of this bare calibrator too. With an index as its `output`, that of several outputs.
        prefix: The Trainer logs `eval_cal_nll_after` and so on.
        causal_lm: Whether position t predicts label t + 1. By default, if the model is a decoder that generates.
        max_memory: The most that an evaluation keeps. With `batch_eval_metrics=True` and a temperature the default
            is 64 MiB, past which only sums are kept.

    `task`, `class_dim` and `ignore_index` are `Calibrator`'s, and `n_bins` is the ECE's.

    Examples:
        >>> import torch
        >>> from transformers import EvalPrediction
        >>> outputs = EvalPrediction(torch.tensor([[4.0, 0.0]] * 4).numpy(), torch.tensor([0, 0, 0, 1]).numpy())
        >>> round(CalibrationMetrics()(outputs)["cal_temperature"], 3)
        3.641
    """

    def __init__(
        self,
        compute_metrics: Callable[..., Mapping[str, Any]] | None = None,
        *,
        calibrator: Calibrator | None = None,
        prefix: str = "cal",
        causal_lm: bool | None = None,
        task: Task | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
        n_bins: int = 15,
        max_memory: int | str | None = None,
    ) -> None:
        if isinstance(compute_metrics, Calibrator) or not (compute_metrics is None or callable(compute_metrics)):
            raise TypeError(
                "compute_metrics must be a function of an EvalPrediction. Pass a calibrator as calibrator=."
            )
        check_choice("causal_lm", causal_lm, (True, False, None))
        spec = Spec.checked(task, "logits", class_dim, ignore_index)
        self._template, self._spec, self._output = split_template(calibrator, spec)
        self._others, self._prefix, self._causal_lm, self._n_bins = (
            compute_metrics,
            prefix,
            causal_lm,
            check_bins(n_bins),
        )
        self._max_memory = None if max_memory is None else parse_bytes("max_memory", max_memory)
        self._fit_log, self._bias = FitLog(prefix), BiasNotice()
        self._fitted_set: Any = None
        self._model: Callable[[], Any] | None = None
        self._epoch: Epoch | None = None
        self._applied: Fit | None = None
        self._n_batches = 0

    @property
    def calibrator(self) -> Calibrator:
        """The fit on the model's present weights, as a bare layer. It warns if they were never evaluated."""
        return self._fit_log.calibrator_of(self._present_fit())

    @property
    def temperature(self) -> float:
        return self._present_fit().temperature

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict for each evaluation that was fitted: `epoch`, `step` and the logged keys without their prefix."""
        return [dict(fit.entry) for fit in self._fit_log.history]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None, "_epoch": None, "_fitted_set": None}

    def __call__(self, eval_pred: Any, compute_result: bool = True) -> dict[str, Any]:
        caller = calling_trainer()
        in_batches = caller.in_batches or not compute_result or (caller.model is None and self._epoch is not None)
        try:
            logits, labels, logit_source = self._read(eval_pred, caller.model)
            if self._epoch is None or caller.is_first_batch:
                self._epoch, self._n_batches = self._begin(caller, in_batches), 0
            self._epoch.add(logits, labels, logit_source, f"batch {self._n_batches}" * in_batches, lent=not in_batches)
            if self._n_batches == 0 and isinstance(self._epoch, FittingEpoch) and not self._fit_log.history:
                self._epoch.require_room(caller.n_batches if in_batches else 1)
            self._n_batches += 1
            own = self._finish(self._epoch, logit_source, caller) if compute_result else {}
        except BaseException:
            self._epoch = None
            raise
        if self._others is None:
            return own
        others = self._others(eval_pred, compute_result=compute_result) if in_batches else self._others(eval_pred)
        return {**(others or {}), **own}

    def _present_fit(self) -> Fit:
        if (fit := self._fit_log.fit_to_apply(_weights_of(self._model and self._model()), _REFIT)) is None:
            raise NotFittedError("No evaluation has been scored. Run trainer.evaluate() first.")
        return fit

    def _begin(self, caller: Caller, in_batches: bool) -> Epoch:
        self._model = None if caller.model is None else weakref.ref(caller.model)
        if caller.is_own_set or caller.dataset is self._fitted_set or self._fit_log.last_scored() is None:
            self._applied = None
        else:
            self._applied = self._fit_log.fit_to_apply(_weights_of(caller.model), _REFIT)
        if self._applied is not None:
            return self._fit_log.test_epoch(self._applied, Ranks(), self._n_bins)
        self._fitted_set = caller.dataset
        budget = self._max_memory or (_BATCH_MEMORY if in_batches and self._template is None else None)
        # The Trainer has gathered the rows of all ranks already.
        epoch = FittingEpoch(
            Ranks(), self._n_bins, self._fit_log.entry_for(None, True)["temperature"], budget, self._template
        )
        epoch.checks_bias = not self._bias.is_said
        return epoch

    def _finish(self, epoch: Epoch, logit_source: LogitSource, caller: Caller) -> dict[str, float]:
        scored, self._epoch = epoch.finish(), None
        if self._applied is not None:
            entry = self._applied.entry | (WORST_SCORES if scored is None else scored.scores())
        else:
            count = len(self._fit_log.history)
            when = {
                "epoch": count if caller.epoch is None else caller.epoch,
                "step": count if caller.step is None else caller.step,
            }
            entry = self._fit_log.record(scored, logit_source, _weights_of(caller.model), when, training=True)
            self._bias.note(scored, is_final=not caller.is_early)
        warn_of(*epoch.issues)
        return {f"{self._prefix}_{key}": float(value) for key, value in entry.items() if key not in ("epoch", "step")}

    def _read(self, eval_pred: Any, model: Any) -> tuple[Tensor, Tensor, LogitSource]:
        predictions, label_ids = (
            (eval_pred.predictions, eval_pred.label_ids) if hasattr(eval_pred, "label_ids") else eval_pred
        )
        logits = to_tensor("The logits", self._chosen(predictions, "predictions", first_by_default=True))
        labels = to_tensor("labels", self._chosen(label_ids, "labels", first_by_default=False))
        if not logits.is_floating_point():
            raise TypeError(
                "The predictions are whole numbers, not logits. Turn off predict_with_generate and any argmax in "
                "preprocess_logits_for_metrics; batch_eval_metrics=True bounds the memory instead."
            )
        config, spec = getattr(model, "config", None), spec_for(model, self._spec)
        if spec.task is None and getattr(config, "problem_type", None) == "regression":
            raise ValueError(
                'The model\'s problem_type is "regression". If its output is a log-odds, pass task="binary".'
            )
        if spec.task is None and model is None and labels.shape == logits.shape and logits.ndim == 2:
            spec = replace(spec, task="multilabel")  # As a Hugging Face model reads such labels.
        if spec.class_dim is None and logits.ndim == 3 and labels.shape == logits.shape[:2]:
            spec = replace(spec, class_dim=-1)
        if logits.ndim == 3 and shifts_labels(model) if self._causal_lm is None else self._causal_lm:
            labels = pad(labels[:, 1:], (0, 1), value=_IGNORED)
        elif self._causal_lm is None:
            inputs = getattr(eval_pred, "inputs", None)
            tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
            refuse_unshifted(
                None if tokens is None else to_tensor("inputs", tokens), labels, logits, "Pass causal_lm=True."
            )
        if spec.ignore_index not in (None, _IGNORED):  # The Trainer pads with -100 whatever the model ignores.
            labels = labels.long().masked_fill(labels == spec.ignore_index, _IGNORED)
            spec = replace(spec, ignore_index=_IGNORED)
        return logits, labels, LogitSource("compute_metrics", spec)

    def _chosen(self, parts: Any, name: str, first_by_default: bool) -> Any:
        """A model's logits come first, before its hidden states and the like."""
        if not isinstance(parts, tuple | list | Mapping):
            return parts
        output = self._output
        if output is None and first_by_default and not isinstance(parts, Mapping):  # An auxiliary loss may come first.
            parts = [part for part in parts if getattr(part, "ndim", 0) > 1] or parts
        is_first = output is None and not isinstance(parts, Mapping) and (first_by_default or len(parts) == 1)
        if (found := parts[0] if is_first else named_logits(parts, output)) is None:
            raise ValueError(
                f"The {name} are {form_of(parts)}, and which to take is unclear. Name it, as in "
                "calibrator=TemperatureScaler(output=0) for the start of an answer."
            )
        return found


def _weights_of(model: Any) -> str | None:
    """None if there is no model, or no rank holds all of it."""
    if model is None or any(hasattr(values, "placements") for values in model.parameters()):
        return None
    return fingerprint(model.parameters())
