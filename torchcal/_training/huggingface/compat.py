"""A Trainer tells `compute_metrics` nothing of its model, or of which set it is on. Both are read from its frames."""

import math
import sys
from types import FrameType
from typing import Any, NamedTuple


class Caller(NamedTuple):
    model: Any = None
    dataset: Any = None
    is_own_set: bool = True
    """It is the Trainer's `eval_dataset`, or the first of those."""
    epoch: float | None = None
    step: int | None = None
    is_early: bool = False
    """Over a quarter of the training is still to come."""
    in_batches: bool = False
    n_batches: float = math.inf
    is_first_batch: bool = False


def calling_trainer() -> Caller:
    """The defaults, if no Trainer's evaluation loop is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (
        frame.f_code.co_name == "evaluation_loop" and "dataloader" in frame.f_code.co_varnames
    ):
        frame = frame.f_back
    if frame is None:
        return Caller()
    trainer, loader, batch = (frame.f_locals.get(name) for name in ("self", "dataloader", "step"))
    assert trainer is not None
    in_batches, own = trainer.args.batch_eval_metrics, trainer.eval_dataset
    if not (in_batches or trainer.args.eval_do_concat_batches):
        raise ValueError("CalibrationMetrics cannot take eval_do_concat_batches=False. Use batch_eval_metrics=True.")
    while frame.f_back is not None and not (
        given := {"eval_dataset", "test_dataset"} & {*frame.f_code.co_varnames[:3]}
    ):
        frame = frame.f_back
    dataset = frame.f_locals[given.pop()] if given else None
    dataset = own if dataset is None else own[dataset] if isinstance(dataset, str) else dataset
    return Caller(
        trainer.model,
        dataset,
        dataset is (next(iter(own.values())) if isinstance(own, dict) else own),
        trainer.state.epoch or 0,
        trainer.state.global_step,
        trainer.is_in_train and trainer.state.global_step < 0.75 * trainer.state.max_steps,
        in_batches,
        len(loader) if loader is not None and hasattr(getattr(loader, "dataset", None), "__len__") else math.inf,
        not in_batches or batch == 0,
    )


def shifts_labels(model: Any) -> bool:
    """Whether its loss pairs position t with label t + 1. BART's kind of decoder is given them aligned."""
    if not getattr(model, "can_generate", bool)() or getattr(model.config, "is_encoder_decoder", False):
        return False
    return not any(type(part).__name__.endswith("DecoderWrapper") for part in model.modules())
