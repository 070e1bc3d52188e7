"""Gets the logits and labels of each step of one stage, watching the step only as closely as it must."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from torchcal._data.layout import Contract
from torchcal._storage.arrays import to_tensor
from torchcal._training.capture.containers import BatchMemo
from torchcal._training.capture.logit_source import Extract, Origin, Step, choose_origin
from torchcal._training.capture.loss_hooks import LossWatch, OutputWatch


class Tap:
    def __init__(self, step_name: str, contract: Contract, extract: Extract | None) -> None:
        self.origin: Origin | None = None
        self._step_name, self._contract, self._extract = step_name, contract, extract
        # One watch for all batches, or torch.compile would trace the step anew for each.
        self._losses = LossWatch()
        self._outputs: OutputWatch | None = None
        self._memo = BatchMemo(None)
        self._watching = contextlib.ExitStack()

    def begin_epoch(self) -> None:
        if self.origin is not None and not self.origin.certain:
            self.origin = None

    def before_step(self, module: nn.Module, batch: Any) -> None:
        self._memo = BatchMemo(batch)
        if self.origin is None and self._extract is None:
            self._outputs = OutputWatch(self._losses)
            self._watching.enter_context(self._outputs.attached(module))
        if self._outputs is not None or (self.origin is not None and self.origin.watches_loss):
            self._watching.enter_context(self._losses)

    def after_step(self, outputs: Any, batch: Any) -> tuple[Tensor, Tensor, Any]:
        """The logits, the labels, and the batch with anything that the step popped."""
        self._watching.close()
        module_outputs = [] if self._outputs is None else self._outputs.outputs()
        step = Step(self._step_name, outputs, self._memo.restored(batch), self._losses.take(), module_outputs)
        self.close()
        if self.origin is None:
            self.origin = choose_origin(step, self._contract, self._extract)
        logits, labels = self.origin.pair(step)
        # `squeeze()` leaves a batch of one binary score with no axis at all.
        logits, labels = torch.atleast_1d(to_tensor("The logits", logits), to_tensor("labels", labels))
        return logits, labels, step.batch

    def close(self) -> None:
        """Stop watching, and let go of the step's tensors."""
        self._watching.close()
        self._losses.seen.clear()
        self._outputs, self._memo = None, BatchMemo(None)
