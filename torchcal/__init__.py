"""Fast, checked probability calibration for PyTorch and Lightning.

Names are imported on first use, so that nobody pays for Lightning, torchmetrics or matplotlib unasked.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from torchcal._core.moved_modules import MovedModules as _MovedModules

__version__ = "0.1.0"

sys.meta_path.append(_MovedModules())

_MODULES = ("decisions", "functional", "hf", "metrics", "plot", "sklearn")
_HOMES = {
    "BetaCalibrator": "_calibrators.beta",
    "CalibrationCallback": "_training.lightning.callback",
    "CalibrationWarning": "_core.errors",
    "Calibrator": "_calibrators.base",
    "Comparison": "_workflows.compare",
    "FitResult": "_fitting.solution",
    "HistogramCalibrator": "_calibrators.histogram",
    "IsotonicCalibrator": "_calibrators.isotonic",
    "MatrixScaler": "_calibrators.matrix",
    "Monitor": "_workflows.monitor",
    "NotFittedError": "_core.errors",
    "PlattScaler": "_calibrators.platt",
    "PriorShift": "_calibrators.prior_shift",
    "Report": "_workflows.report",
    "Shards": "_storage.shards",
    "SplineScaler": "_calibrators.spline",
    "TemperatureScaler": "_calibrators.temperature",
    "VectorScaler": "_calibrators.vector",
    "apply_to_shards": "_workflows.shard_jobs",
    "backend": "_kernels.backends",
    "causal_lm_step": "_data.batches",
    "compare": "_workflows.compare",
    "fold_into_linear": "_workflows.fold",
    "load": "_calibrators.loading",
    "load_calibrated": "_training.lightning.checkpoints",
    "report": "_workflows.report",
    "write_shards": "_workflows.shard_jobs",
}

__all__ = [
    "BetaCalibrator",
    "CalibrationCallback",
    "CalibrationWarning",
    "Calibrator",
    "Comparison",
    "FitResult",
    "HistogramCalibrator",
    "IsotonicCalibrator",
    "MatrixScaler",
    "Monitor",
    "NotFittedError",
    "PlattScaler",
    "PriorShift",
    "Report",
    "Shards",
    "SplineScaler",
    "TemperatureScaler",
    "VectorScaler",
    "apply_to_shards",
    "backend",
    "causal_lm_step",
    "compare",
    "decisions",
    "fold_into_linear",
    "functional",
    "hf",
    "load",
    "load_calibrated",
    "metrics",
    "plot",
    "report",
    "write_shards",
]

if TYPE_CHECKING:
    from torchcal import decisions, functional, hf, metrics, plot
    from torchcal import sklearn as sklearn
    from torchcal._calibrators.base import Calibrator
    from torchcal._calibrators.beta import BetaCalibrator
    from torchcal._calibrators.histogram import HistogramCalibrator
    from torchcal._calibrators.isotonic import IsotonicCalibrator
    from torchcal._calibrators.loading import load
    from torchcal._calibrators.matrix import MatrixScaler
    from torchcal._calibrators.platt import PlattScaler
    from torchcal._calibrators.prior_shift import PriorShift
    from torchcal._calibrators.spline import SplineScaler
    from torchcal._calibrators.temperature import TemperatureScaler
    from torchcal._calibrators.vector import VectorScaler
    from torchcal._core.errors import CalibrationWarning, NotFittedError
    from torchcal._data.batches import causal_lm_step
    from torchcal._fitting.solution import FitResult
    from torchcal._kernels.backends import backend
    from torchcal._storage.shards import Shards
    from torchcal._training.lightning.callback import CalibrationCallback
    from torchcal._training.lightning.checkpoints import load_calibrated
    from torchcal._workflows.compare import Comparison, compare
    from torchcal._workflows.fold import fold_into_linear
    from torchcal._workflows.monitor import Monitor
    from torchcal._workflows.report import Report, report
    from torchcal._workflows.shard_jobs import apply_to_shards, write_shards
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"torchcal.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'torchcal' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"torchcal.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
