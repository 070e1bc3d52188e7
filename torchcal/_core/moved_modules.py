"""Pickles name the module of each class. This lets the names that releases wrote be imported."""

import importlib
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_NAMES = {
    "torchcal._compare": "torchcal._workflows.compare",
    "torchcal._errors": "torchcal._core.errors",
    "torchcal._fold": "torchcal._workflows.fold",
    "torchcal._lightning": "torchcal._training",
    "torchcal._lightning.callback": "torchcal._training.lightning.callback",
    "torchcal._lightning.checkpoints": "torchcal._training.lightning.checkpoints",
    "torchcal._lightning.ledger": "torchcal._training.history",
    "torchcal._metric_base": "torchcal._measures.metric_base",
    "torchcal._report": "torchcal._workflows.report",
    "torchcal._shard_jobs": "torchcal._workflows.shard_jobs",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in _NEW_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(getattr, importlib.import_module(_NEW_NAMES[module.__name__]))
