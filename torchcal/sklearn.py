"""A scikit-learn estimator over torchcal's calibrators. It needs the "sklearn" extra."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from torchcal._calibrators.base import Calibrator
from torchcal._calibrators.platt import PlattScaler
from torchcal._calibrators.temperature import TemperatureScaler
from torchcal._core.issues import warn

try:
    from sklearn import config_context
    from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
    from sklearn.frozen import FrozenEstimator
    from sklearn.model_selection import StratifiedGroupKFold, check_cv, cross_val_predict
    from sklearn.pipeline import Pipeline
    from sklearn.utils import check_array, get_tags, indexable
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter
except ImportError as error:
    raise ImportError('This needs scikit-learn 1.6 or later, the "sklearn" extra: pip install scikit-learn.') from error

__all__ = ["CalibratedClassifier"]


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """A classifier whose probabilities are calibrated on out-of-fold scores. It is then refitted on all rows.

    Args:
        estimator: Any classifier or pipeline. One in a `FrozenEstimator` is not refitted, and all rows calibrate it.
        calibrator: An unfitted, bare calibrator. By default `PlattScaler` for two classes, else `TemperatureScaler`.
            It is given `decision_function`, or `predict_proba` if there is none or it has `inputs="probs"`.
        cv: As for `cross_val_predict`, so its test sets must hold each row once.
            "prefit" takes the estimator as frozen.
        n_jobs: How many folds are fitted at once.

    Attributes:
        estimator_, calibrator_, classes_: What was fitted, and the class of each column of probabilities.

    Examples:
        >>> from sklearn.datasets import load_breast_cancer
        >>> from sklearn.linear_model import RidgeClassifier
        >>> X, y = load_breast_cancer(return_X_y=True)
        >>> CalibratedClassifier(RidgeClassifier()).fit(X, np.where(y, "benign", "malignant")).predict(X[:1]).tolist()
        ['malignant']
    """

    def __init__(
        self, estimator: Any, calibrator: Calibrator | None = None, cv: Any = 5, n_jobs: int | None = None
    ) -> None:
        self.estimator, self.calibrator, self.cv, self.n_jobs = estimator, calibrator, cv, n_jobs

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """`sample_weight` goes to the estimator and the calibrator. Folds keep `groups` whole."""
        with config_context(enable_metadata_routing=False):  # The weights are handed on by name.
            return self._fit(X, y, sample_weight, groups)

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Self:
        if y is None:
            raise ValueError("CalibratedClassifier requires y to be passed, but the target y is None.")
        X, y = indexable(X, column_or_1d(y, warn=True))
        check_classification_targets(y)
        weights = None if sample_weight is None else check_array(sample_weight, ensure_2d=False, dtype=np.float64)
        if weights is not None and weights.shape != y.shape:
            raise ValueError(f"sample_weight must have the shape of y, {y.shape}, but has {weights.shape}.")
        is_frozen = isinstance(self.estimator, FrozenEstimator) or (isinstance(self.cv, str) and self.cv == "prefit")
        fitting = {} if is_frozen or weights is None else _weights_for(self.estimator, weights)
        estimator = self.estimator if is_frozen else clone(self.estimator).fit(X, y, **fitting)
        check_is_fitted(estimator)
        classes = np.asarray(estimator.classes_)
        if len(classes) < 2:
            raise ValueError("y must have two classes or more, but has one class.")
        calibrator, method = self._unfitted(estimator, len(classes))
        if is_frozen:
            scores = getattr(estimator, method)(X)
        else:
            splitter = check_cv(self.cv, y, classifier=True)
            if groups is not None and isinstance(self.cv, int):
                splitter = StratifiedGroupKFold(self.cv)
            options = {"groups": groups, "cv": splitter, "method": method, "params": fitting, "n_jobs": self.n_jobs}
            if method == "decision_function" and (counts := np.unique(y, return_counts=True))[1].min() < 2:
                raise ValueError(
                    f"The class {counts[0][counts[1].argmin()]} has one sample, so no fold can score it. "
                    "Drop or merge it."
                )
            scores = cross_val_predict(clone(self.estimator), X, y, **options)
        places = {name: place for place, name in enumerate(classes.tolist())}
        if unknown := set(y.tolist()) - places.keys():
            raise ValueError(f"y must hold only the estimator's classes, {list(places)}, but has {unknown.pop()!r}.")
        labels = torch.tensor([places[name] for name in y.tolist()])
        calibrator.fit(_as_scores(scores, len(classes), method), labels, weights=weights, groups=groups, progress=False)
        self.estimator_, self.calibrator_, self.classes_, self._method = estimator, calibrator, classes, method
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
            if hasattr(estimator, name):
                setattr(self, name, getattr(estimator, name))
        return self

    def predict_proba(self, X: Any) -> Any:
        """(n, classes) calibrated probabilities, in float64."""
        check_is_fitted(self)
        scores = _as_scores(getattr(self.estimator_, self._method)(X), len(self.classes_), self._method)
        logits = self.calibrator_.calibrate(scores)
        return (torch.stack([-logits, logits], 1).sigmoid() if logits.ndim == 1 else logits.softmax(1)).numpy()

    def predict(self, X: Any) -> Any:
        """The class with the highest calibrated probability."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def _unfitted(self, estimator: Any, n_classes: int) -> tuple[Calibrator, str]:
        """A calibrator, and the estimator's method that feeds it."""
        calibrator = copy.deepcopy(self.calibrator)
        if calibrator is None:
            calibrator = PlattScaler() if n_classes == 2 else TemperatureScaler()
        if not isinstance(calibrator, Calibrator) or calibrator.model is not None:
            raise TypeError(f"calibrator must be a bare one, such as torchcal.PlattScaler(), but is {calibrator!r}.")
        has_margins = hasattr(estimator, "decision_function") and calibrator._spec.inputs == "logits"
        if n_classes > 2 and "ovo" in _shapes_of(estimator):
            has_margins = False  # Those are the margins of pairs of classes.
        if not has_margins and not hasattr(estimator, "predict_proba"):
            raise ValueError(f"{type(estimator).__name__} gives no score for each class that this calibrator takes.")
        calibrator._spec = replace(calibrator._spec, inputs="logits" if has_margins else "probs", layout=None)
        return calibrator, "decision_function" if has_margins else "predict_proba"


def _as_scores(scores: Any, n_classes: int, method: str) -> torch.Tensor:
    values = torch.tensor(np.asarray(scores, dtype=np.float64))
    if values.ndim == 2 and values.shape[1] != n_classes:
        raise ValueError(
            f"The estimator must give a score for each of its {n_classes} classes, but gives {values.shape[1]}."
        )
    if values.ndim == 1 or n_classes > 2:
        return values
    return values[:, 1] if method == "predict_proba" else values.diff()[:, 0]


def _shapes_of(estimator: Any) -> list[Any]:
    inner = (
        estimator.estimator
        if isinstance(estimator, FrozenEstimator)
        else getattr(estimator, "best_estimator_", estimator)
    )
    return [value for name, value in inner.get_params().items() if name.endswith("decision_function_shape")]


def _weights_for(estimator: Any, weights: Any) -> dict[str, Any]:
    """The argument of `fit` that takes them. In a pipeline they go to the last step."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return {f"{name}__{key}": value for key, value in _weights_for(last, weights).items()}
    if hasattr(estimator, "refit"):  # A search hands them to its own estimator.
        return (
            _weights_for(estimator.estimator, weights)
            if hasattr(estimator, "estimator")
            else {"sample_weight": weights}
        )
    if has_fit_parameter(estimator, "sample_weight"):
        return {"sample_weight": weights}
    warn(
        "unused_weights", f"{type(estimator).__name__} takes no sample_weight, so only the calibrator uses the weights."
    )
    return {}
