"""All that is read of Lightning's private attributes, and so all that a new version of it can break unannounced."""

from typing import Any

import lightning.pytorch as pl


def loaders_behind(trainer: pl.Trainer, dataloader_idx: int) -> list[Any]:
    """The loaders whose batches arrive under this index: several if a CombinedLoader zips them."""
    # `trainer.val_dataloaders` still gives those of `fit` during a later `validate`.
    combined: Any = trainer._evaluation_loop._combined_loader
    return [combined.flattened[dataloader_idx]] if combined._mode == "sequential" else combined.flattened


def validation_loaders(trainer: pl.Trainer) -> list[Any]:
    """Those of a running `fit`."""
    combined: Any = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return list(combined.flattened)


def resumes_validation(trainer: pl.Trainer) -> bool:
    """Whether Lightning counts some batches of the validation that is starting as done before a checkpoint."""
    return trainer.state.fn == "fit" and trainer.fit_loop.epoch_loop.val_loop.batch_progress.current.ready > 0


def logging_step(trainer: pl.Trainer) -> int:
    """The step at which loggers receive this epoch's scalars, which trails `global_step`."""
    return getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
