"""`torchcal.sklearn.CalibratedClassifier`."""

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchcal
from torchcal._calibrators.registry import FITTED_ON_LABELS, class_of
from torchcal.sklearn import CalibratedClassifier

with_small_sets = pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")


def data(n_classes=2):
    X, y = make_classification(1500, n_informative=6, n_redundant=10, n_classes=n_classes, flip_y=0.1, random_state=0)
    return X, np.array(["owl", "cat", "ant"])[y]


@with_small_sets
@parametrize_with_checks([CalibratedClassifier(LogisticRegression(tol=1e-12, max_iter=1000), cv=3)])
@pytest.mark.sweep
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_it_equals_scikit_learns_sigmoid_calibration(weighted, frozen):
    X, y = data()
    weights = np.random.default_rng(0).integers(1, 4, len(y)) if weighted else None
    svm = FrozenEstimator(LinearSVC().fit(X[:300], y[:300])) if frozen else LinearSVC()
    with (
        pytest.warns() if weighted and frozen else np.errstate()
    ):  # scikit-learn's own, on a frozen estimator's weights.
        theirs = CalibratedClassifierCV(svm, ensemble=False).fit(X, y, sample_weight=weights)
    ours = CalibratedClassifier(svm).fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)
    assert (ours.predict(X) == theirs.predict(X)).mean() > 0.999


@with_small_sets
@pytest.mark.parametrize("name", FITTED_ON_LABELS)
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.sweep
def test_any_calibrator_improves_naive_bayes(name, n_classes):
    X, y = data(n_classes)
    pipeline = make_pipeline(StandardScaler(), GaussianNB())
    ours = CalibratedClassifier(pipeline, class_of(name)()).fit(X[:1000], y[:1000], sample_weight=np.ones(1000))
    plain = pipeline.fit(X[:1000], y[:1000])
    assert log_loss(y[1000:], ours.predict_proba(X[1000:])) < log_loss(y[1000:], plain.predict_proba(X[1000:]))
    assert list(ours.classes_) == sorted(set(y))


@with_small_sets
def test_a_grid_search_tunes_the_estimator_and_the_calibrator():
    grid = {"estimator__C": [1e-7, 1.0], "calibrator": [torchcal.PlattScaler(), torchcal.HistogramCalibrator(n_bins=1)]}
    search = GridSearchCV(CalibratedClassifier(LinearSVC()), grid, scoring="neg_log_loss", cv=2, error_score="raise")
    best = search.fit(*data()).best_estimator_
    assert (best.estimator_.C, type(best.calibrator_)) == (1.0, torchcal.PlattScaler)
    assert not any(calibrator.is_fitted for calibrator in grid["calibrator"])


@with_small_sets
def test_folds_keep_groups_whole():
    X, y = data()
    rows = np.arange(200).repeat(5)
    forest = RandomForestClassifier(20, bootstrap=False, random_state=0)
    fits = [
        CalibratedClassifier(forest).fit(X[rows[order]], y[rows[order]], groups=groups)
        for order in [np.random.default_rng(0).permutation(1000)]
        for groups in (rows[order], None)
    ]
    grouped, leaky = (fit.calibrator_.result.nll_after for fit in fits)
    assert leaky < 0.1 < 0.4 < grouped


def test_weights_that_an_estimator_cannot_take_and_unknown_labels_are_named():
    X, y = data()
    with pytest.warns(torchcal.CalibrationWarning) as heard:
        CalibratedClassifier(KNeighborsClassifier(50)).fit(X, y, sample_weight=np.ones(len(y)))
    assert "takes no sample_weight" in str(heard[0].message)
    with pytest.raises(ValueError, match="no score for each class"):
        CalibratedClassifier(SVC(decision_function_shape="ovo")).fit(*data(3))
    with pytest.raises(ValueError, match="but has 'ant'"):
        CalibratedClassifier(FrozenEstimator(GaussianNB().fit(X, y))).fit(*data(3))
