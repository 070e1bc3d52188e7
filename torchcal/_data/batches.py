"""Gets outputs and labels out of one batch of a user's loader, running the model if there is one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchcal._core.errors import RefusalError
from torchcal._core.linear_logits import LinearLogits
from torchcal._data.batch import Batch, Memory
from torchcal._data.causal_lm import FlatTokens, causal_lm_step, refuse_unshifted
from torchcal._data.class_names import Naming
from torchcal._data.heads import HeadlessModel
from torchcal._data.model import batch_on, device_of, label_that_loss_ignores, names_argument
from torchcal._data.outputs import Output, form_of, labels_for, logits_of, named_logits
from torchcal._storage.arrays import masks_as_weights, to_outputs, to_tensor
from torchcal._storage.shard import LABEL_KEYS, SCORE_KEYS, WEIGHT_KEYS

Step = Callable[[Any, Any], tuple[Any, ...]]

# Stored pickles look for this name and for `causal_lm_step` in this module, so both must stay here.
_Tokens = FlatTokens

_STEP_HINT = "Pass step=, a function (model, batch) -> (logits, labels)."
_SHIFT_HINT = (
    "Pass step=torchcal.causal_lm_step. If each position really predicts its own token, pass a step that "
    "returns flat (tokens, vocabulary) logits."
)


class _Parts(NamedTuple):
    """What one batch holds, still in the user's own types."""

    outputs: Any
    labels: Any = None
    weights: Any = None
    lengths: list[int] | None = None
    holds_probs: bool = False


class Unpacker:
    """Turns what a loader yields into a `Batch`: through the step, or else the model, or else as it is."""

    def __init__(
        self, model: nn.Module | None, step: Step | None, output: Output, naming: Naming, *, needs_labels: bool
    ) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module  # Its forward is a collective, which uneven ranks would not all reach.
        self._model = model
        self._step = _without_logits(step, model)
        self._output = output
        self._naming = naming
        self._needs_labels = needs_labels
        self._ignored_by_loss = label_that_loss_ignores(model) if needs_labels else None

    def unpack(self, raw: Any, name: str, memory: Memory = "volatile") -> Batch:
        """`name` is what messages call this batch."""
        if self._model is not None:
            raw = batch_on(raw, device_of(self._model))
        parts = self._parts_of(raw)
        if parts.labels is None and self._needs_labels:
            raise _missing_labels(raw, name)
        return self._as_batch(parts, name, memory)

    def _parts_of(self, raw: Any) -> _Parts:
        if self._step is not None:
            return _run_step(self._step, self._model, raw)
        if self._model is None:
            return _stored_parts(raw)
        if isinstance(raw, Mapping):
            return self._run_on_dict(self._model, raw)
        return self._run_on_inputs(self._model, raw)

    def _run_on_dict(self, model: nn.Module, raw: Mapping[str, Any]) -> _Parts:
        if "id" in raw and not names_argument(model, "id"):  # So that one loader serves a fit and `write_shards`.
            raw = {key: value for key, value in raw.items() if key != "id"}
        label_key = _label_key(raw, self._output)
        labels = None if label_key is None else raw[label_key]
        if labels is None and self._needs_labels:  # The batch will be refused, so the model need not run.
            return _Parts(outputs=None)

        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            # Such a model makes its decoder's inputs from the labels, and without them from the source text.
            # Its attention mask is of the source text too, and says nothing of the labels.
            return _Parts(logits_of(model(**raw), self._output), labels)

        inputs = {key: value for key, value in raw.items() if key != label_key}
        logits = logits_of(model(**inputs), self._output)
        for value in inputs.values():  # The token ids may be under any key.
            refuse_unshifted(value, labels, logits, _SHIFT_HINT)
        mask = raw.get("attention_mask")
        if isinstance(mask, Tensor) and logits.ndim == 3 and _is_token_mask(mask, labels, logits):
            return _Parts(logits, labels, weights=mask != 0)
        return _Parts(logits, labels)

    def _run_on_inputs(self, model: nn.Module, raw: Any) -> _Parts:
        inputs, labels = _inputs_and_labels(raw)
        if labels is None and self._needs_labels:  # The batch will be refused, so the model need not run.
            return _Parts(outputs=None)
        logits = logits_of(_called_on(model, inputs), self._output)
        refuse_unshifted(inputs, labels, logits, _SHIFT_HINT)
        return _Parts(logits, labels)

    def _as_batch(self, parts: _Parts, name: str, memory: Memory) -> Batch:
        """Pick the head that `output` names, read class names and masks, and convert to tensors."""
        outputs, labels, weights = parts[:3]
        are_tensors = type(outputs) is type(labels) is Tensor and (weights is None or type(weights) is Tensor)
        if self._naming.has_names or not are_tensors:  # Tensors have no heads, no index and no masks.
            head = named_logits(outputs, self._output)
            paired = self._naming.paired(outputs if head is None else head, labels_for(labels, self._output), weights)
            labels = self._naming.indices(paired.labels)
            outputs, labels, weights = masks_as_weights(paired.scores, labels, paired.weights)
        if labels is not None:
            labels = with_ignored(to_tensor("labels", labels), self._ignored_by_loss, self._naming.ignore_index)
        return Batch(
            to_outputs("The outputs", outputs),
            labels,
            None if weights is None else to_tensor("weights", weights),
            name,
            memory,
            lengths=parts.lengths,
            holds_probs=parts.holds_probs,
        )


def with_ignored(labels: Tensor, label: int | None, ignore_index: int | None) -> Tensor:
    """The labels with `ignore_index` in place of another one that is to be ignored too."""
    if label is None or ignore_index is None or ignore_index == label:
        return labels
    labels = labels if labels.is_floating_point() else labels.long()
    return labels.masked_fill(labels == label, ignore_index)


def only_key(batch: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    present = [key for key in keys if key in batch]
    if len(present) > 1:
        raise RefusalError(
            "unclear_key", f"The batch has both {present[0]!r} and {present[1]!r}: which is meant is unclear."
        )
    return present[0] if present else None


def _without_logits(step: Step | None, model: nn.Module | None) -> Step | None:
    """`causal_lm_step` as it runs on `LinearLogits`. Any other step stays as it is."""
    if step is not causal_lm_step or model is None:
        return step
    headless = HeadlessModel(model)
    return lambda _, batch: causal_lm_step(headless, batch)


def _run_step(step: Step, model: nn.Module | None, raw: Any) -> _Parts:
    returned = step(model, raw)
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise TypeError(
            f"step must return (logits, labels) or (logits, labels, weights), but returned {form_of(returned)}."
        )
    lengths = returned.lengths if isinstance(returned, FlatTokens) else None
    weights = returned[2] if len(returned) == 3 else None
    parts = _Parts(returned[0], returned[1], weights, lengths)
    if isinstance(raw, Mapping) and isinstance(parts.outputs, Tensor | LinearLogits):
        refuse_unshifted(raw.get("input_ids"), parts.labels, parts.outputs, _SHIFT_HINT)
    return parts


def _stored_parts(raw: Any) -> _Parts:
    """Of a batch that holds the outputs already."""
    if not isinstance(raw, tuple | list):
        return _stored_parts_of_dict(raw) if isinstance(raw, Mapping) else _Parts(raw)
    if not 1 <= len(raw) <= 3 or isinstance(raw[0], int | float):
        raise ValueError(
            f"With no model, a batch must be (logits, labels) or (logits, labels, weights), but is {form_of(raw)}. "
            "For a list of rows, pass the labels as the second argument."
        )
    return _Parts(*raw)


def _stored_parts_of_dict(raw: Mapping[str, Any]) -> _Parts:
    score_key = only_key(raw, SCORE_KEYS)
    if score_key is None:
        raise ValueError(f"With no model, a dict batch needs a 'logits' key, but is {form_of(raw)}.")
    outputs = raw[score_key]
    labels = raw.get(only_key(raw, LABEL_KEYS) or "labels")
    weights = next((raw[name] for name in WEIGHT_KEYS if name in raw), None)

    mask = raw.get("attention_mask")
    if mask is not None and getattr(labels, "ndim", 0) == 2 and _is_token_mask(mask, labels, outputs):
        weights = _masked_weights(weights, mask)
    return _Parts(outputs, labels, weights, holds_probs="probs" in raw)


def _masked_weights(weights: Any, mask: Any) -> Tensor:
    """Padding gets a weight of 0. The given weights may be one for each text, or one for each token."""
    counted = to_tensor("attention_mask", mask) != 0
    if weights is None:
        return counted
    return to_tensor("weights", weights).reshape(len(counted), -1) * counted


def _is_token_mask(mask: Any, labels: Any, outputs: Any) -> bool:
    """Whether the mask says which labels are padding. It does not if a whole text has one label."""
    return bool(mask.shape == getattr(labels, "shape", ()) == outputs.shape[:2])


def _label_key(raw: Mapping[str, Any], output: Output) -> str | None:
    # In question answering, start_logits go with start_positions.
    positions_key = str(output).replace("_logits", "_positions")
    return only_key(raw, LABEL_KEYS) or only_key(raw, (positions_key,))


def _inputs_and_labels(raw: Any) -> tuple[Any, Any]:
    if not isinstance(raw, tuple | list):
        return raw, None
    if len(raw) == 1:
        return raw[0], None
    if len(raw) == 2:
        return raw[0], raw[1]
    raise ValueError(f"A tuple batch must be (inputs, labels), but is {form_of(raw)}. {_STEP_HINT}")


def _called_on(model: nn.Module, inputs: Any) -> Any:
    try:
        return model(inputs)
    except Exception as error:
        if not isinstance(inputs, Tensor):
            error.add_note(f"A tuple batch calls model(batch[0]), here on {form_of(inputs)}. {_STEP_HINT}")
        raise


def _missing_labels(raw: Any, name: str) -> ValueError:
    hint = _STEP_HINT
    if isinstance(raw, Mapping) and "input_ids" in raw:
        hint = "For a causal language model, pass step=torchcal.causal_lm_step."
    return ValueError(
        f"Each batch must be a pair, or a dict with one of the keys {LABEL_KEYS}, but {name} is "
        f"{form_of(raw)}. For a list of rows, pass the labels as the second argument. {hint}"
    )
