"""What `CalibrationMetrics` needs to know of a Trainer, which tells `compute_metrics` nothing but the predictions."""

import hashlib
import math
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from torchcal._training.weights import are_same, weights_key

_LOWER_IS_BETTER = ("nll_before", "nll_after", "ece_before", "ece_after")


class Loop(NamedTuple):
    """One evaluation or prediction."""

    dataset: Any = None
    is_prediction: bool = False
    is_known: bool = True
    """False if the predictions came by a way that does not show their dataset."""
    loader: Any = None


class TrainerLink:
    """Learns of each loop from the two public methods that give its loader, as every subclass calls those."""

    def __init__(self, trainer: Any, on_loop: Callable[[Any, Loop], None]) -> None:
        if not (trainer.args.batch_eval_metrics or trainer.args.eval_do_concat_batches):
            raise ValueError(
                "CalibrationMetrics cannot take eval_do_concat_batches=False. Use batch_eval_metrics=True."
            )
        self._trainer, self._model = weakref.ref(trainer), weakref.ref(trainer.model)
        self._state, self.args = trainer.state, trainer.args
        for name, is_prediction in (("get_eval_dataloader", False), ("get_test_dataloader", True)):
            setattr(trainer, name, partial(_announced, getattr(trainer, name), trainer, on_loop, is_prediction))

    @property
    def trainer(self) -> Any:
        """None once the user has let it go. The model and the state may outlive it."""
        return self._trainer()

    @property
    def model(self) -> Any:
        if self.trainer is not None:
            self._model = weakref.ref(self.trainer.model)
        return self._model()

    @property
    def state(self) -> Any:
        if self.trainer is not None:
            self._state = self.trainer.state
        return self._state

    @property
    def is_training(self) -> bool:
        return self.trainer is not None and bool(self.trainer.is_in_train)

    def dataset_of(self, loop: Loop) -> Any:
        own = self.trainer.eval_dataset
        if isinstance(loop.dataset, str):
            return own[loop.dataset]
        return own if loop.dataset is None else loop.dataset

    def is_running(self, loop: Loop) -> bool:
        """A loader may have been asked for, and another one used."""
        used = self.trainer.callback_handler.eval_dataloader
        if loop.loader is None or used is None:
            return loop.is_known
        return getattr(used, "dataset", None) is getattr(loop.loader, "dataset", None)

    def is_own_set(self, loop: Loop) -> bool:
        """Whether it is the Trainer's `eval_dataset`, or the first of those."""
        own = self.trainer.eval_dataset
        own = next(iter(own.values())) if isinstance(own, dict) else own
        return own is not None and self.dataset_of(loop) is own

    def n_batches(self) -> float:
        loader = self.trainer.callback_handler.eval_dataloader
        return len(loader) if hasattr(getattr(loader, "dataset", None), "__len__") else math.inf

    def prefer_lower(self, prefix: str) -> None:
        """A Trainer takes every metric that does not end in "loss" as better when higher."""
        if (self.args.metric_for_best_model or "").endswith(tuple(f"{prefix}_{key}" for key in _LOWER_IS_BETTER)):
            self.args.greater_is_better = False

    def weights(self) -> str:
        """The fingerprint of the model's values, that of their shapes and dtypes, and the step that they are of."""
        step, best, model = self.state.global_step, self.state.best_model_checkpoint, self.model
        if self.args.load_best_model_at_end and best and not self.is_training:
            step = best.rpartition("-")[2]
        is_sharded = self.args.fsdp or self.args.deepspeed or model is None
        if is_sharded or any(hasattr(part, "placements") or hasattr(part, "ds_id") for part in model.parameters()):
            return f"? ? {step}"
        form = str([(tuple(values.shape), values.dtype) for values in model.parameters()])
        return f"{weights_key(model)} {hashlib.sha256(form.encode()).hexdigest()[:8]} {step}"


def matching_weights(present: str, own: list[str], others: list[str]) -> str:
    """The latest key of `TrainerLink.weights`, of this Trainer or of others, that stands for the present model.

    Values can be compared only between like forms. After a cast, a merge of adapters or sharding, the step tells.
    """
    values, form, step = present.split()
    for key in reversed([*others, *own]):
        if values != "?" and are_same(key.partition(" ")[0], values):
            return key
    at_step = [key for key in own if key.split()[2:] == [step]]
    if at_step and (values == "?" or all(key.split()[1] != form for key in at_step)):
        return at_step[-1]
    return present


def _announced(
    get_loader: Callable[..., Any], trainer: Any, on_loop: Any, is_prediction: bool, *args: Any, **kwargs: Any
) -> Any:
    loader = get_loader(*args, **kwargs)  # First, since one of the two methods may call the other.
    on_loop(trainer, Loop(next(iter([*args, *kwargs.values()]), None), is_prediction, loader=loader))
    return loader


def calling_trainer() -> tuple[Any, Loop]:
    """For metrics that were not attached: the Trainer among the callers, if any, and the loop that it is in."""
    kind, trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", ()), None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), kind):
            trainer = frame.f_locals["self"]
            if code.co_name in ("evaluate", "predict"):
                dataset = frame.f_locals.get(code.co_varnames[1]) if code.co_argcount > 1 else None
                if code.co_argcount > 1 or code.co_name == "evaluate":
                    return trainer, Loop(dataset, code.co_name == "predict")
        frame = frame.f_back
    return trainer, Loop(is_known=False)
