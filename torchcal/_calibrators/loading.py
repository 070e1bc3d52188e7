"""Opens saved calibrators."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.registry import KINDS, class_of
from torchcal._data.model import check_model, device_of
from torchcal._storage.arrays import naming_damage
from torchcal._storage.atomic import PathLike
from torchcal._storage.calibrator_file import read_calibrator


def load(path: PathLike, model: nn.Module | None = None) -> Calibrator:
    """The calibrator that `save` wrote, around `model` and on its device if one is given. Nothing is unpickled.

    Returns:
        A calibrator of the class that was saved.

    Examples:
        >>> import torchcal
        >>> torchcal.TemperatureScaler(temperature=2.0).save("calibrator.safetensors")
        >>> load("calibrator.safetensors").temperature
        2.0
    """
    description, tensors = read_calibrator(path)
    if description.get("kind") not in KINDS:
        raise ValueError(f"{path} holds a calibrator of unknown kind {description.get('kind')!r}; upgrade torchcal.")
    with naming_damage(Path(path)):
        calibrator = restored(description, tensors)
    return wrapping(calibrator, model)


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
