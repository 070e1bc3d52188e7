"""Writes a Hugging Face model that is calibrated by itself."""

import json
import tempfile
from typing import Any

import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.fold import comparable, fold, links_and_net, logits_on, plain_copy, require_own_weights
from torchcal._calibrators.temperature import TemperatureScaler
from torchcal._core.pickles import public
from torchcal._core.sampled_digest import sampled_digest
from torchcal._core.version import __version__
from torchcal._data.heads import SOFTCAP_NAMES
from torchcal._storage.atomic import PathLike

_MULTILABEL = "multi_label_classification"


@public("torchcal.hf")
def save_pretrained(
    net: Calibrator, folder: PathLike, example: Any, *, model: nn.Module | None = None, tokenizer: Any = None
) -> None:
    """Fold a calibrator into a copy of the model's last layer, and save that for `from_pretrained` and `pipeline`.

    The copy is in float32, with any LoRA adapter merged, and a tied head untied. Its config gains `calibration`, a list
    with the description of each map that was folded in. One that is listed there already is not folded again.

    Args:
        net: A calibrator or a chain that `fold_into_linear` takes.
        example: A batch of the model's inputs, such as a tokenizer's. It finds the layer and checks the result.
        model: The model, if `net` is a bare layer, as `CalibrationMetrics.calibrator` is.
        tokenizer: A tokenizer or processor to save beside it, which `pipeline` needs.

    A language model's head, and any soft cap, are divided by T. Untying a head makes the saved model larger by that
    table. A temperature in `generation_config` stays there, and `generate` applies it on top.

    The saved model is loaded again and checked. If its architecture ties the head again, that raises: set
    `model.generation_config.temperature` instead. It also refuses a bias for a head that has none, and an adapter that
    cannot be merged, such as a tuned prompt.

    Examples:
        >>> import torch, torchcal, transformers
        >>> config = transformers.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
        >>> net = torchcal.TemperatureScaler(transformers.BertForSequenceClassification(config), temperature=2.0)
        >>> save_pretrained(net, "calibrated", {"input_ids": torch.tensor([[1, 2, 3]])})
        >>> transformers.AutoConfig.from_pretrained("calibrated").calibration[0]["kind"]
        'temperature'
    """
    links, model = links_and_net(net, model)
    if model is None or not hasattr(model, "save_pretrained"):
        raise TypeError("There is no Hugging Face model to save. Wrap it in the calibrator, or pass it as model=.")
    folded = plain_copy(model).float()
    expected, was_tied = logits_on(folded, example, net.output), _untie(folded)
    folded = _merged(folded)
    for link in links:
        record = _record_of(link)
        earlier = getattr(folded.config, "calibration", [])
        if any(_is_same_map(record, other) for other in earlier):
            continue
        require_own_weights(link, model)
        if link.output == net.output:
            expected = link.calibrate(expected)
        _fold_in(link, folded, example)
        folded.config.calibration = [*earlier, {"library": f"torchcal {__version__}", **record}]

    if was_tied or hasattr(model, "peft_config") or folded.get_output_embeddings() is not None:
        _check_reloading(folded, example, net, expected)
    # Otherwise a pipeline would apply a softmax, or for one logit nothing.
    if any(map(_is_for_a_sigmoid, links)):
        folded.config.problem_type = _MULTILABEL
    folded.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _record_of(link: Calibrator) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(json.dumps(link._description()))
    record["values"] = sampled_digest(link._fitted_values().values())
    del record["model"]  # The fingerprint is of the weights before folding.
    if isinstance(link, TemperatureScaler):
        record["temperature"] = link.temperature
    return record


def _fold_in(link: Calibrator, model: Any, example: Any) -> None:
    keys = set(model.state_dict())
    if isinstance(link, TemperatureScaler) and type(model.get_output_embeddings()) is nn.Linear:
        _divide_head(model, link.temperature)
    else:
        fold(link, model, example)
    if added := model.state_dict().keys() - keys:
        raise ValueError(
            f"{type(link).__name__} needs a bias, {min(added)!r}, which {type(model).__name__} lacks and "
            "from_pretrained would drop. Use TemperatureScaler, or keep the wrapper and save it with net.save."
        )


def _is_for_a_sigmoid(link: Calibrator) -> bool:
    layout = link._spec.layout
    return link._spec.task == "multilabel" or (layout is not None and layout.sigmoid)


def _merged(model: Any) -> Any:
    if not hasattr(model, "peft_config"):
        return model
    if not hasattr(model, "merge_and_unload"):
        raise ValueError(
            "This adapter cannot be merged into the model's layers, so no map can be folded in. Save it as it is, with "
            "net.save beside it, and serve torchcal.load(path, model); or pass generate(temperature=T)."
        )
    return model.merge_and_unload()


def _is_same_map(record: dict[str, Any], other: dict[str, Any]) -> bool:
    """Older records lack the fingerprint of the values."""
    return all(
        other.get(key, record.get(key)) == record.get(key) for key in ("kind", "values", "temperature", "result")
    )


def _untie(model: Any) -> bool:
    """If the head shares the embedding's weights, give every layer its own, and say so."""
    head = model.get_output_embeddings()
    if head is None or head.weight is not model.get_input_embeddings().weight:
        return False
    seen = set()
    for module in model.modules():
        for name, values in list(module.named_parameters(recurse=False)):
            if values in seen:
                setattr(module, name, nn.Parameter(values.detach().clone(), values.requires_grad))
            seen.add(values)
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    return True


def _divide_head(model: Any, temperature: float) -> None:
    """A scale after the head commutes with this, and c tanh(z / c) / T is (c / T) tanh((z / T) / (c / T))."""
    for values in model.get_output_embeddings().parameters():
        values.data /= temperature
    config = model.config.get_text_config()
    for name in SOFTCAP_NAMES:
        if getattr(config, name, None):
            setattr(config, name, getattr(config, name) / temperature)


def _check_reloading(model: Any, example: Any, net: Calibrator, expected: Tensor) -> None:
    """Some architectures compute otherwise once they are told that they are untied, or tie again regardless."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded, saved = type(model).from_pretrained(folder), model.state_dict()
        for name, values in model.named_buffers():  # A cast rounds those that are not saved, such as rotary angles.
            if name not in saved and name in dict(loaded.named_buffers()):
                loaded.get_buffer(name).data = values.cpu()
        found = logits_on(loaded, example, net.output)
    found, expected = comparable(net, found.cpu()), comparable(net, expected.cpu())
    if not torch.allclose(found, expected, rtol=1e-3, atol=1e-3 * float(expected.nan_to_num(neginf=0).std())):
        raise ValueError(
            f"{type(model).__name__} does not give the calibrated logits once it is merged or untied, saved and "
            "loaded again. Set model.generation_config.temperature to T and save it as it is; or save the calibrator "
            "beside it, and serve torchcal.load(path, model)."
        )
