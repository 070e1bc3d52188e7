"""Pairs each position of a model's logits with the label that its own loss gives it."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import DataLoader

from torchcal._data.model import preserving_state

IGNORED = -100
_PROBED_SAMPLES = 4


def aligned(labels: Tensor, logits: Tensor, shifts: bool) -> Tensor:
    """Labels for (B, S, V) logits. Positions that the labels lack come first, as a tuned prompt's do."""
    labels = pad(labels, (max(logits.shape[1] - labels.shape[1], 0), 0), value=IGNORED)
    return pad(labels[:, 1:], (0, 1), value=IGNORED) if shifts else labels


def loss_shifts(trainer: Any, read: Callable[[Any, Any], tuple[Tensor, Tensor]]) -> bool | None:
    """Whether the Trainer's loss pairs position t with label t + 1, from a few samples. None if it is neither way."""
    if (loader := trainer.callback_handler.eval_dataloader) is None:
        return None
    with preserving_state(trainer.model):
        # A loader of our own, since a second pass over the Trainer's would end the one that is running.
        batch = next(iter(DataLoader(loader.dataset, _PROBED_SAMPLES, collate_fn=loader.collate_fn)), None)
        loss, outputs, labels = (None,) * 3 if batch is None else trainer.prediction_step(trainer.model, batch, False)
    if loss is None or labels is None:
        return None
    if trainer.preprocess_logits_for_metrics is not None:
        outputs = trainer.preprocess_logits_for_metrics(outputs, labels)
    logits, labels = read(outputs, labels)
    errors = []
    for shifts in (False, True):
        targets = aligned(labels, logits, shifts).long().to(logits.device)
        if targets.shape != logits.shape[:2]:
            return None
        targets = targets.masked_fill((targets < 0) | (targets >= logits.shape[2]), IGNORED)
        nll = float(cross_entropy(logits.flatten(0, 1).float(), targets.flatten()))
        errors.append(math.inf if math.isnan(nll) else abs(nll - float(loss)))
    # An auxiliary term or smoothed labels leave the loss a little off the right NLL.
    if min(errors) < min(max(errors) / 10, 0.25 * float(loss)):
        return errors[1] < errors[0]
    return None


def usually_shifts(model: Any) -> bool:
    """Of a model with no loss to compare with. BART's kind of decoder is given its labels aligned."""
    if not getattr(model, "can_generate", bool)() or getattr(model.config, "is_encoder_decoder", False):
        return False
    return not any(type(part).__name__.endswith("DecoderWrapper") for part in model.modules())
