"""A Trainer tells `compute_metrics` nothing of its model, or of whether it is testing. Both are read from its frame."""

import sys
from types import FrameType
from typing import Any, NamedTuple


class Caller(NamedTuple):
    model: Any = None
    split: str = "eval"
    """The Trainer's `metric_key_prefix`."""
    epoch: float | None = None
    step: int | None = None
    is_training: bool = True
    in_batches: bool = False
    n_batches: float = float("inf")
    is_first_batch: bool = False


def calling_trainer() -> Caller:
    """The defaults, if no Trainer's evaluation loop is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "evaluation_loop" and "metric_key_prefix" in frame.f_code.co_varnames:
            names = frame.f_locals
            trainer, loader = names["self"], names["dataloader"]
            in_batches = trainer.args.batch_eval_metrics
            return Caller(
                trainer.model,
                names["metric_key_prefix"],
                trainer.state.epoch or 0,
                trainer.state.global_step,
                trainer.is_in_train,
                in_batches,
                len(loader) if hasattr(getattr(loader, "dataset", None), "__len__") else float("inf"),
                not in_batches or names.get("step") == 0,
            )
        frame = frame.f_back
    return Caller()
