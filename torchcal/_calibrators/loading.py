"""Opens saved calibrators."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.fingerprint import Fingerprint, are_alike
from torchcal._calibrators.registry import KINDS, class_of
from torchcal._calibrators.wrapper import INNER
from torchcal._core.errors import RefusalError, check_flag
from torchcal._core.pickles import public
from torchcal._data.model import check_model, device_of
from torchcal._storage.array_files import naming_damage
from torchcal._storage.atomic import PathLike
from torchcal._storage.calibrator_file import read_calibrator
from torchcal._storage.locations import Location, located


@public("torchcal")
def load(path: PathLike, model: nn.Module | None = None, *, check_model: bool = True) -> Calibrator:
    """The calibrator that `save` wrote, with every calibrator that it wrapped. Nothing is unpickled.

    Args:
        path: A local path, or any URL that fsspec opens.
        model: The net to wrap. The calibrator goes to its device.
        check_model: Refuse a net with other weights than the fit had. The same net in another floating-point
            precision passes. Give False for one that was quantised, merged with its adapter or otherwise converted.

    Returns:
        A calibrator of the class that was saved.

    Examples:
        >>> import torchcal
        >>> torchcal.TemperatureScaler(temperature=2.0).save("calibrator.safetensors")
        >>> load("calibrator.safetensors").temperature
        2.0
    """
    check_flag("check_model", check_model)
    calibrator = _restored_chain(located(path), *read_calibrator(path))
    if check_model and model is not None and not _was_fitted_on(calibrator, model):
        raise RefusalError(
            "other_model",
            f"{path} was fitted on a model with other weights, so it does not calibrate this one. Fit it again; or if "
            "this is the same model in another form, pass check_model=False.",
        )
    if isinstance(model, Calibrator):  # It takes the place of any saved inner ones, which must not apply twice.
        return wrapping(calibrator, model)
    innermost = wrapping(calibrator._chain()[0], model)
    for link in calibrator._chain()[1:]:
        link._adopt(link._fitted_values(), innermost._home())
    return calibrator


def restored(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Calibrator:
    calibrator = class_of(description["kind"])()
    calibrator._restore(description)
    calibrator._adopt(tensors)
    return calibrator


def wrapping(calibrator: Calibrator, model: nn.Module | None) -> Calibrator:
    """Put a bare calibrator around a model, and on its device."""
    if model is not None:
        calibrator.model = check_model(model)
        calibrator._adopt(calibrator._fitted_values(), device_of(model))
    return calibrator


def _restored_chain(path: Location, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Calibrator:
    if description.get("kind") not in KINDS:
        raise ValueError(f"{path} holds a calibrator of unknown kind {description.get('kind')!r}; upgrade torchcal.")
    with naming_damage(path):
        calibrator = restored(description, tensors)
    if description.get("inner") is not None:
        inner_tensors = {name.removeprefix(INNER): part for name, part in tensors.items() if name.startswith(INNER)}
        calibrator.model = _restored_chain(path, description["inner"], inner_tensors)
    return calibrator


def _was_fitted_on(calibrator: Calibrator, model: nn.Module) -> bool:
    net = check_model(model)
    if isinstance(model, Calibrator):
        saved_inner = calibrator._chain()[:-1]
        if saved_inner and not _are_same_maps(saved_inner, model._chain()):
            return False
        net = model._chain()[0].model
    fitted_on = [marks for link in calibrator._chain() if (marks := link._model_marks()) is not None]
    if net is None or not fitted_on:
        return True
    given = Fingerprint(net).marks()
    return all(are_alike(marks, given) for marks in fitted_on)


def _are_same_maps(saved: list[Calibrator], given: list[Calibrator]) -> bool:
    if [link._kind for link in saved] != [link._kind for link in given]:
        return False
    for first, second in zip(saved, given, strict=True):
        for ours, theirs in zip(first._fitted_values().values(), second._fitted_values().values(), strict=True):
            if ours.shape != theirs.shape or not torch.allclose(ours.cpu().float(), theirs.cpu().float()):
                return False
    return True
