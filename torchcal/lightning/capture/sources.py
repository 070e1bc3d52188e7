"""The four places that logits and labels can come from, and the checks that choose one on a first batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torchcal._core.errors import RefusalError
from torchcal._core.linear_logits import LinearLogits
from torchcal._core.sharded import gathered
from torchcal._data.batches import only_key
from torchcal._data.causal_lm import refuse_unshifted
from torchcal._data.outputs import form_of, named_logits
from torchcal._data.spec import Spec
from torchcal._storage.arrays import to_outputs, to_tensor
from torchcal._storage.shard import LABEL_KEYS
from torchcal._validation.fits import Fit
from torchcal._validation.loss_watch import LossCall, distinct
from torchcal._validation.origin import ROOT
from torchcal._validation.settings import Settings
from torchcal.lightning.capture.containers import Place, parts_of, spelled, tensors_in
from torchcal.lightning.capture.labels import candidate_labels, contradicts
from torchcal.lightning.capture.matching import (
    independent_layout,
    is_telling,
    is_upsampled,
    layout_within,
    sources_of_target,
)
from torchcal.lightning.capture.module_outputs import OutputWatch, outermost
from torchcal.lightning.capture.named_output import NamedOutput

Extract = Callable[[Any, Any], tuple[Any, Any]]

_SHIFT = "Pass extract=, returning logits[:, :-1] and labels[:, 1:]."


class SeenStep(NamedTuple):
    """What was seen of one validation or test step."""

    name: str
    outputs: Any
    batch: Any
    calls: list[LossCall]
    returned_by: Mapping[str, list[Any]]
    """What each call of some modules returned, by their names."""

    def refusal(self, why: str) -> RefusalError:
        return RefusalError(
            "unclear_logits",
            f"CalibrationCallback cannot be sure of the logits and labels of {self.name}: {why}. End the step with "
            '`return {"logits": logits, "labels": labels}`; or pass logits_from=, the name of the submodule that '
            "returns the logits; or extract=, a function (outputs, batch) -> (logits, labels). A fused loss's logits "
            "are torchcal.LinearLogits(hidden, weight).",
        )


@dataclass(frozen=True)
class Request:
    """What is known before the step has been seen."""

    spec: Spec
    extract: Extract | None = None
    named: NamedOutput | None = None
    """The user's `logits_from`."""
    by_label: bool = False
    """Keep the columns of a multilabel loss apart, which a temperature has no need of."""
    fallbacks: tuple[NamedOutput, ...] = ()
    """The first of these that ran is read if the step shows no logits."""
    fallback_labels: Place | None = None
    fallback_spec: Spec | None = None
    """These two are as the validation showed them, for a test step that shows less."""

    @staticmethod
    def for_step(
        settings: Settings, extract: Extract | None, named: NamedOutput | None, validated: Fit | None
    ) -> "Request":
        """A step that shows no logits is read from `forward`, or in a test from the module that was `validated`."""
        forward = NamedOutput(ROOT, settings.output)
        request = Request(settings.spec, extract, named, settings.template is not None, (forward,))
        if validated is None or validated.calibrator is None or validated.origin.module is None:
            return request
        origin = validated.origin
        inner = [NamedOutput(name) for name in reversed(origin.producers or ()) if name != origin.module]
        fallbacks = (NamedOutput(validated.origin.module, origin.output), *inner)
        spec = validated.new_calibrator()._spec.as_declared()
        return replace(request, fallbacks=(*fallbacks, forward), fallback_labels=origin.labels, fallback_spec=spec)


@dataclass(frozen=True)
class Source:
    description: str
    spec: Spec
    """How to read the pair."""
    pair: Callable[[SeenStep], tuple[Any, Any]]
    reads: Literal["outputs", "loss", "module"] = "outputs"
    """What has to be watched in later steps."""
    loss_number: int | None = None
    """Of the loss call that is given these logits, if there is one."""
    module: str | None = None
    """The one that it reads."""


def choose_source(first: SeenStep, modules: OutputWatch, request: Request) -> Source:
    if request.extract is not None:
        return _extracted(request.spec, request.extract)
    if request.named is not None:
        return _of_named_output(first, modules, request, request.named)
    if named_logits(first.outputs) is not None:
        return _of_returned_logits(first, modules, request)
    calls = distinct(first.calls)
    if len(calls) == 1:
        return _of_loss(first, modules, request, calls[0], _only_call)

    ran = [fallback for fallback in request.fallbacks if first.returned_by.get(fallback.module)]
    # Unless a validation showed the labels, several losses or labels on many axes may go with masks that are not seen.
    if ran and request.fallback_labels is not None:
        return _of_module(first, ran[0], request.fallback_spec or request.spec, request.fallback_labels)
    if ran and not calls and _logits_of(first, ran[0]).ndim <= 2:
        return _of_module(first, ran[0], request.fallback_spec or request.spec, None)
    raise _no_single_call(first, calls)


def _of_named_output(first: SeenStep, modules: OutputWatch, request: Request, named: NamedOutput) -> Source:
    """What the step returns or gives to a loss comes first, since that shows the labels too."""
    if not first.returned_by.get(named.module):
        raise RefusalError(
            "other_module",
            f"logits_from asks for {named}, but {first.name} does not run that module. Run it there, since a "
            "temperature belongs to that one output.",
        )
    returned = named_logits(first.outputs)
    if isinstance(returned, Tensor) and named.is_among(modules.producers_of(gathered(returned))):
        return _of_returned_logits(first, modules, request)
    calls = distinct([call for call in first.calls if named.is_among(modules.producers_of_loss(call))])
    if len(calls) != 1:
        return _of_module(first, named, request.fallback_spec or request.spec, request.fallback_labels)
    return _of_one_of_the_losses(first, modules, request, calls[0])


def _of_returned_logits(first: SeenStep, modules: OutputWatch, request: Request) -> Source:
    """If a loss takes them at a higher resolution, they are read there, however it has upsampled them."""
    logits = gathered(to_outputs("The logits", named_logits(first.outputs)))
    call = _loss_on(first, logits)
    if call is not None and isinstance(logits, Tensor) and is_upsampled(call, logits):
        return _of_one_of_the_losses(first, modules, request, call)
    return _returned(first, request.spec, logits, call)


def _of_one_of_the_losses(first: SeenStep, modules: OutputWatch, request: Request, call: LossCall) -> Source:
    number, n_calls = call.number, len(first.calls)

    def same_call(step: SeenStep) -> LossCall:
        if len(step.calls) != n_calls:
            raise step.refusal(f"it made {n_calls} loss calls on the first batch, and {len(step.calls)} on a later one")
        return step.calls[number]

    return _of_loss(first, modules, request, call, same_call)


def _extracted(spec: Spec, extract: Extract) -> Source:
    is_checked = False

    def pair(step: SeenStep) -> tuple[Any, Any]:
        nonlocal is_checked
        parts = extract(step.outputs, step.batch)
        if not isinstance(parts, tuple | list) or len(parts) != 2 or any(part is None for part in parts):
            shown = tuple(type(part).__name__ for part in parts) if isinstance(parts, tuple | list) else type(parts)
            raise TypeError(f"extract must return (logits, labels), but returned {shown}.")
        if not is_checked and isinstance(step.batch, Mapping):
            refuse_unshifted(step.batch.get("input_ids"), parts[1], to_outputs("The logits", parts[0]), _SHIFT)
        is_checked = True
        return parts[0], parts[1]

    return Source("extract=", spec, pair)


def _returned(first: SeenStep, spec: Spec, logits: Tensor, call: LossCall | None) -> Source:
    if call is not None:
        spec = _with_ignore_index(spec, call)
        if call.sigmoid and spec.task is None and logits.ndim > 1:
            spec = replace(spec, task=independent_layout(logits).task)
    labels = _Labels.found(first, logits, spec, call)
    if call is not None and labels.key is None:
        if contradicts(call, labels.tensor_in(first)):
            raise first.refusal(f"it returns `logits`, but gives its loss other labels than {labels}")
        _refuse_unreduced(first, call, [labels.tensor_in(first)])

    def pair(step: SeenStep) -> tuple[Any, Any]:
        if (found := named_logits(step.outputs)) is None:
            raise step.refusal("the first batch gave `logits`, but a later one does not")
        return found, labels.read(step)

    description = f"the `logits` that {first.name} returns, with {labels} as labels"
    return Source(description, spec, pair, loss_number=None if call is None else call.number)


def _loss_on(step: SeenStep, logits: Any) -> LossCall | None:
    if isinstance(logits, LinearLogits):
        calls = [call for call in step.calls if call.logits.shape[-1] == logits.shape[-1]]
    else:
        calls = [call for call in step.calls if isinstance(call.logits, Tensor) and layout_within(call, logits)]
    calls = distinct(calls)
    return calls[0] if len(calls) == 1 else None


def _of_module(first: SeenStep, named: NamedOutput, spec: Spec, place: Place | None) -> Source:
    """The module's own output, with the labels at `place` in the batch if that is known."""
    logits = gathered(_logits_of(first, named))
    # A margin's loss is on other logits, but on these labels.
    calls = distinct([call for call in first.calls if call.logits.shape == logits.shape and not call.sigmoid])
    call = calls[0] if len(calls) == 1 else None
    if call is not None:
        spec = _with_ignore_index(spec, call)
    if place in tensors_in(first.batch):
        labels = _Labels(None, place or ())
    else:
        labels = _Labels.found(first, logits, spec, call)

    def pair(step: SeenStep) -> tuple[Any, Any]:
        return _logits_of(step, named), labels.read(step)

    return Source(f"{named} in {first.name}, with {labels} as labels", spec, pair, "module", module=named.module)


def _logits_of(step: SeenStep, named: NamedOutput) -> Tensor:
    results = step.returned_by.get(named.module, [])
    if len(results) != 1:
        raise step.refusal(f"it computes {named} {len(results)} times")
    is_bare = isinstance(results[0], Tensor) and named.output is None
    logits = results[0] if is_bare else named_logits(results[0], named.output)
    if not isinstance(logits, Tensor):
        example = f"{named.module or 'forward'}.0"
        raise step.refusal(
            f"{named} is no tensor, since that module returns {form_of(results[0])} (name a part by its key or "
            f"index, as in logits_from={example!r})"
        )
    return logits


class _Labels(NamedTuple):
    """Where the labels lie: under a key of what the step returns, or else at a place in the batch."""

    key: str | None
    place: Place

    @staticmethod
    def found(first: SeenStep, logits: Tensor, spec: Spec, call: LossCall | None) -> "_Labels":
        returned = {key: part for key, part in parts_of(first.outputs).items() if part is not None}
        if (key := only_key(returned, LABEL_KEYS)) is not None:
            labels = _Labels(key, ())
        elif len(places := candidate_labels(first.batch, logits, spec, call)) == 1:
            labels = _Labels(None, places[0])
        else:
            listed = " and ".join(map(spelled, places)) or "nothing in the batch"
            raise first.refusal(f"its logits have shape {tuple(logits.shape)}, and {listed} could be their labels")
        tensors = tensors_in(first.batch)
        token_ids = tensors.get(("input_ids",), tensors.get((0,), tensors.get(())))
        refuse_unshifted(token_ids, labels.tensor_in(first), logits, _SHIFT)
        return labels

    def __str__(self) -> str:
        return spelled(self.place) if self.key is None else f"its {self.key!r}"

    def read(self, step: SeenStep) -> Any:
        labels = tensors_in(step.batch).get(self.place) if self.key is None else parts_of(step.outputs).get(self.key)
        if labels is None:
            raise step.refusal(f"the first batch gave {self}, but a later one does not")
        return labels

    def tensor_in(self, step: SeenStep) -> Tensor:
        labels: Tensor = gathered(to_tensor("labels", self.read(step)))
        return labels


def _of_loss(
    first: SeenStep, modules: OutputWatch, request: Request, call: LossCall, find: Callable[[SeenStep], LossCall]
) -> Source:
    """The input and the target of a loss call. `find` gives the same call in a later step."""
    spec = request.spec
    if spec.inputs == "probs":
        raise first.refusal('with inputs="probs" the loss is not consulted, and nothing named `logits` is returned')
    _refuse_masks(first, call)
    is_fused = isinstance(call.logits, LinearLogits)  # Its logits are then no module's output.
    producers = modules.producers_of_loss(call)
    if not producers and not is_fused and is_telling(call):
        raise first.refusal(
            f"the input of its {call.name} call, of shape {tuple(call.logits.shape)}, is not the output of a module "
            "(it may be scaled, averaged or given a margin)"
        )

    own_layout = independent_layout(call.logits)
    is_reshaped = bool(producers) and outermost(producers).layout != own_layout
    by_label = request.by_label and spec.task != "binary" and own_layout.task == "multilabel" and not is_reshaped
    if call.sigmoid:
        spec = replace(spec, task="multilabel" if by_label else "binary", class_dim=None)
    else:
        spec = replace(_with_ignore_index(spec, call), task=spec.task or "multiclass", class_dim=1)
    name = call.name  # `pair` outlives the batch, so it must not hold the call's tensors.

    def pair(step: SeenStep) -> tuple[Any, Any]:
        later = find(step)
        # torch.compile traces into linear_cross_entropy, so that only the cross_entropy within it is seen.
        is_unfused = is_fused and later.name == "cross_entropy"
        if later.name != name and not is_unfused:
            raise step.refusal(f"it called {name} on the first batch, and {later.name} on a later one")
        if later.sigmoid and not by_label:
            return later.logits.flatten(), later.target.flatten()
        if later.logits.ndim == 1:  # A single row.
            return later.logits[None], later.target[None]
        return later.logits, later.target

    return Source(f"the {name} call in {first.name}", spec, pair, "loss", call.number)


def _only_call(step: SeenStep) -> LossCall:
    calls = distinct(step.calls)
    if len(calls) != 1:
        raise _no_single_call(step, calls)
    return calls[0]


def _no_single_call(step: SeenStep, calls: list[LossCall]) -> RefusalError:
    returned = "None" if step.outputs is None else f"a {type(step.outputs).__name__} with no `logits`"
    names = ", ".join(call.name for call in calls)
    made = f"{len(calls)} loss calls ({names})" if calls else "no cross-entropy call"
    return step.refusal(f"it returns {returned}, and makes {made}")


def _refuse_masks(step: SeenStep, call: LossCall) -> None:
    """Refuse a call whose rows are not simply labelled rows of the batch."""
    sources = sources_of_target(call, tensors_in(step.batch).values())
    if not sources:
        raise step.refusal(f"the target of its {call.name} call is not taken from the batch")
    weight = call.options.get("weight")
    if weight is not None and (call.sigmoid or not weight.all()):
        hint = "" if call.sigmoid else " (a class of weight 0 is left out only if it is also the ignore_index)"
        raise step.refusal(f"the weight of its {call.name} call may be a mask{hint}")
    _refuse_unreduced(step, call, sources)


def _refuse_unreduced(step: SeenStep, call: LossCall, sources: list[Tensor]) -> None:
    unreduced = call.options.get("reduction") == "none" or call.options.get("reduce") is False
    n_classes = 1 if call.sigmoid else call.logits.shape[min(1, call.logits.ndim - 1)]
    n_losses = call.logits.numel() // n_classes
    if unreduced and not any(source.shape[:1] == (n_losses,) for source in sources):
        raise step.refusal(
            f'its {call.name} call has reduction="none" on several labels a sample, so a mask may follow'
        )


def _with_ignore_index(spec: Spec, call: LossCall) -> Spec:
    ignore_index = call.options.get("ignore_index", Spec.ignore_index)
    if ignore_index == Spec.ignore_index:
        return spec
    if spec.ignore_index not in (Spec.ignore_index, ignore_index):
        raise ValueError(
            f"ignore_index must agree with the step's {call.name} call, which has {ignore_index}, but is "
            f"{spec.ignore_index}. Leave it out to use the call's."
        )
    return replace(spec, ignore_index=ignore_index)
