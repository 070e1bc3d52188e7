"""Opens saved calibrators."""

from pathlib import Path

from torch import nn

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.beta import BetaCalibrator
from torchcal._calibrators.histogram import HistogramCalibrator
from torchcal._calibrators.isotonic import IsotonicCalibrator
from torchcal._calibrators.matrix import MatrixScaler
from torchcal._calibrators.platt import PlattScaler
from torchcal._calibrators.prior_shift import PriorShift
from torchcal._calibrators.temperature import TemperatureScaler
from torchcal._calibrators.vector import VectorScaler
from torchcal._storage.arrays import naming_damage
from torchcal._storage.atomic import PathLike
from torchcal._storage.calibrator_file import read_calibrator

_CLASSES: tuple[type[Calibrator], ...] = (
    TemperatureScaler,
    PlattScaler,
    BetaCalibrator,
    VectorScaler,
    MatrixScaler,
    HistogramCalibrator,
    IsotonicCalibrator,
    PriorShift,
)
KINDS: dict[str, type[Calibrator]] = {cls._kind: cls for cls in _CLASSES}


def load(path: PathLike, model: nn.Module | None = None) -> Calibrator:
    """The calibrator that `save` wrote, round `model` and on its device if one is given. Nothing is unpickled."""
    description, tensors = read_calibrator(path)
    if description.get("kind") not in KINDS:
        raise ValueError(f"{path} holds a calibrator of unknown kind {description.get('kind')!r}; upgrade torchcal.")
    calibrator = KINDS[description["kind"]](model)
    with naming_damage(Path(path)):
        calibrator._restore(description)
        calibrator._adopt(tensors)
    return calibrator
