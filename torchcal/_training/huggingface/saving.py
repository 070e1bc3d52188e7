"""Writes a Hugging Face model that is calibrated by itself."""

from typing import Any

from torch import nn

from torchcal import __version__
from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.temperature import TemperatureScaler
from torchcal._storage.atomic import PathLike
from torchcal._workflows.fold import fold_into_linear

_MULTILABEL = "multi_label_classification"


def save_pretrained(
    net: Calibrator, folder: PathLike, example: Any, *, model: nn.Module | None = None, tokenizer: Any = None
) -> None:
    """Fold a scaler into a copy of the model's last layer, and save that for `from_pretrained` and `pipeline`.

    The config gains `calibration`, a list with the description of each map that was folded in.

    Args:
        net: A fitted `TemperatureScaler`, `VectorScaler` or `MatrixScaler`.
        example: A batch of the model's inputs, such as a tokenizer's. It finds the layer and checks the result.
        model: The model, if `net` is a bare layer, as `CalibrationMetrics.calibrator` is.
        tokenizer: A tokenizer or processor to save beside it, which `pipeline` needs.

    Examples:
        >>> import torch, torchcal, transformers
        >>> config = transformers.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
        >>> net = torchcal.TemperatureScaler(transformers.BertForSequenceClassification(config), temperature=2.0)
        >>> save_pretrained(net, "calibrated", {"input_ids": torch.tensor([[1, 2, 3]])})
        >>> transformers.AutoConfig.from_pretrained("calibrated").calibration[0]["kind"]
        'temperature'
    """
    model = getattr(net, "model", None) if model is None else model
    if not hasattr(model, "save_pretrained") or model is None:
        raise TypeError("There is no Hugging Face model to save. Wrap it in the calibrator, or pass it as model=.")
    if hasattr(model, "peft_config"):
        raise ValueError("An adapter is saved without its base model's layers. Fit on model.merge_and_unload().")
    folded: Any = fold_into_linear(net, example, model=model)
    if added := folded.state_dict().keys() - model.state_dict().keys():
        raise ValueError(
            f"{type(net).__name__} needs a bias, {min(added)!r}, which {type(model).__name__} lacks and "
            "from_pretrained would drop. Use TemperatureScaler, or keep the wrapper and save it with net.save."
        )
    record = {"library": f"torchcal {__version__}", **net._description()}
    if isinstance(net, TemperatureScaler):
        record["temperature"] = net.temperature
    folded.config.calibration = [*getattr(folded.config, "calibration", ()), record]
    # Otherwise a pipeline would apply a softmax, or for one logit nothing.
    if net._spec.task == "multilabel" or (net._spec.layout is not None and net._spec.layout.sigmoid):
        folded.config.problem_type = _MULTILABEL
    folded.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
