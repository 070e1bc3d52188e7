"""Opens saved calibrators."""

from pathlib import Path

from torch import nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.registry import METHODS, class_of
from torchcal._storage.arrays import naming_damage
from torchcal._storage.atomic import PathLike
from torchcal._storage.calibrator_file import read_calibrator


def load(path: PathLike, model: nn.Module | None = None) -> Calibrator:
    """The calibrator that `save` wrote, round `model` and on its device if one is given. Nothing is unpickled."""
    description, tensors = read_calibrator(path)
    if description.get("kind") not in METHODS:
        raise ValueError(f"{path} holds a calibrator of unknown kind {description.get('kind')!r}; upgrade torchcal.")
    calibrator = class_of(description["kind"])(model)
    with naming_damage(Path(path)):
        calibrator._restore(description)
        calibrator._adopt(tensors)
    return calibrator
