"""Turns what a Trainer hands to `compute_metrics` into logits and labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from torchcal._core.errors import RefusalError
from torchcal._data.batches import with_ignored
from torchcal._data.causal_lm import refuse_unshifted
from torchcal._data.model import label_that_loss_ignores, spec_for
from torchcal._data.outputs import form_of, named_logits
from torchcal._data.spec import Spec
from torchcal._storage.arrays import to_outputs, to_tensor
from torchcal._validation.intake import RowFormat
from torchcal._validation.settings import Settings
from torchcal.hf.alignment import IGNORED, aligned, loss_shifts
from torchcal.hf.trainers import TrainerLink


class PredictionReader:
    """For one Trainer, or for none. `causal_lm` is that of `CalibrationMetrics`."""

    def __init__(self, settings: Settings, causal_lm: bool | None, link: TrainerLink | None) -> None:
        self._settings = settings
        self._causal_lm = causal_lm
        self._shifts = causal_lm
        """Whether position t predicts label t + 1, once that is known."""
        self._link = link
        self._ignored_by_loss = None if link is None else label_that_loss_ignores(link.model)

    def read(self, predictions: Any, label_ids: Any, inputs: Any) -> tuple[Tensor, Tensor, RowFormat]:
        logits, labels = self._tensors(predictions, label_ids)
        if not logits.dtype.is_floating_point:
            raise TypeError(
                "The predictions are whole numbers, not logits. Turn off predict_with_generate and any argmax in "
                "preprocess_logits_for_metrics; batch_eval_metrics=True bounds the memory instead."
            )
        spec = self._spec_for(logits, labels)
        has_tokens = logits.ndim == 3 and labels.ndim == 2 and spec.class_dim in (None, -1, 2)
        if has_tokens and (self._link is not None or self._causal_lm):
            labels = aligned(labels, logits, self._shifts_labels())
        if spec.class_dim is None and logits.ndim == 3 and labels.shape == logits.shape[:2]:
            spec = replace(spec, class_dim=-1)

        tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
        if tokens is not None and self._causal_lm is None and not self._shifts:
            refuse_unshifted(to_tensor("inputs", tokens), labels, logits, "Pass causal_lm=True.")
        if spec.ignore_index is not None:  # The Trainer pads with -100 whatever the model ignores.
            for label in (spec.ignore_index, self._ignored_by_loss):
                labels = with_ignored(labels, label, IGNORED)
            spec = replace(spec, ignore_index=IGNORED)
        return logits, labels, RowFormat(spec, are_logits=self._gives_logits())

    def _spec_for(self, logits: Tensor, labels: Tensor) -> Spec:
        model = None if self._link is None else self._link.model
        spec = spec_for(model, self._settings.spec)
        if spec.task is not None:
            return spec
        if getattr(getattr(model, "config", None), "problem_type", None) == "regression":
            raise RefusalError(
                "unclear_logits",
                'The model\'s problem_type is "regression". If its output is a log-odds, pass task="binary".',
            )
        if model is None and labels.shape == logits.shape and logits.ndim == 2:
            are_soft = bool((labels % 1 > 0).any()) and bool(((labels.sum(1) - 1).abs() < 1e-3).all())
            if not are_soft:  # A Hugging Face model reads them so.
                return replace(spec, task="multilabel")
        return spec

    def _gives_logits(self) -> bool:
        """A model of the library does, unless the Trainer was told to process them."""
        link = self._link
        if link is None or link.trainer.preprocess_logits_for_metrics is not None:
            return False
        return hasattr(link.model, "save_pretrained")

    def _shifts_labels(self) -> bool:
        if self._shifts is None and self._link is not None:
            self._shifts = loss_shifts(self._link.trainer, self._as_logits)
        return bool(self._shifts)

    def _as_logits(self, predictions: Any, label_ids: Any) -> tuple[Tensor, Tensor]:
        outputs, labels = self._tensors(predictions, label_ids)
        if self._settings.spec.inputs == "probs":
            outputs = outputs.log()
        return outputs, labels

    def _tensors(self, predictions: Any, label_ids: Any) -> tuple[Tensor, Tensor]:
        if isinstance(predictions, tuple | list) and self._settings.output is None:
            # The logits come before the hidden states and the like, but an auxiliary loss may come before them.
            predictions = ([part for part in predictions if getattr(part, "ndim", 0) > 1] or predictions)[:1]
        logits = to_outputs("The logits", self._chosen(predictions, "predictions"))
        return logits, to_tensor("labels", self._chosen(label_ids, "labels"))

    def _chosen(self, parts: Any, name: str) -> Any:
        if not isinstance(parts, tuple | list | Mapping):
            return parts
        if len(parts) == 0:
            raise RefusalError("unclear_logits", f"There are no {name}, as when a model returns a loss and no logits.")
        if self._settings.output is None and len(parts) == 1 and not isinstance(parts, Mapping):
            return parts[0]
        if (found := named_logits(parts, self._settings.output)) is None:
            raise RefusalError(
                "unclear_logits",
                f"The {name} are {form_of(parts)}, and which to take is unclear. Name it, as in "
                "calibrator=TemperatureScaler(output=0) for the start of an answer.",
            )
        return found
