"""A few far scores do not decide a fit, and a fit that cannot be finished is refused."""

import pytest
import torch
from sklearn.calibration import _sigmoid_calibration
from torch.testing import assert_close

from tests.support import (
    BIAS_LEFT,
    ignoring,
    reference_temperature,
    refused,
    shared_outputs,
    simulated,
    simulated_binary,
    warned,
)
from torchcal import BetaCalibrator, IsotonicCalibrator, PlattScaler, SplineScaler, TemperatureScaler, VectorScaler

SMOOTH_MAPS = [TemperatureScaler, PlattScaler, BetaCalibrator, VectorScaler, SplineScaler]


def with_rows(scores, labels, score, label, count=1):
    return torch.cat([scores, torch.full((count,), score)]), torch.cat([labels, torch.full((count,), label)])


def test_one_score_of_1e5_among_svm_margins_leaves_platts_slope():
    scores, labels = (values[:1000] for values in shared_outputs("hiv_svm"))
    slope, _ = _sigmoid_calibration(scores.numpy(), labels.numpy())
    assert -slope == pytest.approx(3.21, abs=0.005)
    assert float(PlattScaler().fit(*with_rows(scores, labels, 1e5, 1)).slope) == pytest.approx(-slope, rel=1e-3)


@pytest.mark.parametrize("cls", SMOOTH_MAPS)
@pytest.mark.parametrize(("score", "label", "count"), [(300.0, 1, 1), (-400.0, 0, 1), (-1e5, 0, 1), (1e12, 1, 50)])
def test_far_scores_on_the_right_side_change_nothing(cls, score, label, count):
    scores, labels = simulated_binary(1000, temperature=0.5)
    found = cls().fit(*with_rows(scores, labels, score, label, count))
    assert_close(found.predict_proba(scores), cls().fit(scores, labels).predict_proba(scores), atol=5e-3, rtol=0)


@pytest.mark.parametrize("n", [1000, 2**15], ids=["float64", "float32"])
def test_a_far_logit_among_several_classes_or_labels_changes_nothing(n):
    for (scores, labels), task in ((simulated(n, 3), None), (simulated_binary(n, 3), "multilabel")):
        far = scores.clone()
        is_first_class = labels == 0 if task is None else labels[:, 0] == 1
        far[scores[:, 0].masked_fill(~is_first_class, 0).argmax(), 0] = 400
        with ignoring("accuracy"):
            found, expected = (PlattScaler(task=task).fit(given, labels) for given in (far, scores))
        assert_close(found.slope, expected.slope, rtol=0.01, atol=0)


def test_a_far_score_does_not_flatten_the_map_of_separable_rows():
    scores = torch.linspace(-3, 3, 60)
    with warned("separable"):
        found = BetaCalibrator(smooth=False).fit(*with_rows(scores, (scores > 0).long(), 1e5, 1))
        expected = BetaCalibrator(smooth=False).fit(scores, scores > 0)
    assert_close(found.predict_proba(scores), expected.predict_proba(scores), atol=0.01, rtol=0)


@pytest.mark.parametrize("cls", SMOOTH_MAPS)
@pytest.mark.parametrize(("score", "label", "count"), [(1e5, 0, 1), (-100.0, 1, 3)])
def test_the_result_beside_far_mistakes_is_the_fit_without_them(cls, score, label, count):
    scores, labels = simulated_binary(1000, temperature=0.5)
    found = cls().fit(*with_rows(scores, labels, score, label, count))
    assert_close(found.predict_proba(scores), cls().fit(scores, labels).predict_proba(scores), atol=1e-3, rtol=0)


@pytest.mark.parametrize("max_memory", [None, "20kB"], ids=["resident", "streamed"])
def test_the_result_beside_far_mistakes_of_several_classes_is_the_temperature_without_them(max_memory):
    logits, labels = simulated(3000, 4)
    logits[:4] = 400 * torch.eye(4)[(labels[:4] + 1) % 4]
    batches = list(zip(logits.split(500), labels.split(500), strict=True))
    with ignoring(BIAS_LEFT):
        found = TemperatureScaler().fit(batches, max_memory=max_memory)
    assert found.temperature == pytest.approx(reference_temperature(logits[4:], labels[4:]), rel=1e-5)


@pytest.mark.parametrize(
    ("cls", "limit", "value"),
    [
        (TemperatureScaler, "temperature.search._MOST_ITERATIONS", 1),
        (PlattScaler, "newton._MOST_PASSES", {torch.float64: 1}),
        (VectorScaler, "affine_solver._MOST_ITERATIONS", 1),
        (SplineScaler, "lbfgs._MOST_ITERATIONS", 1),
    ],
)
def test_a_solver_that_stops_early_gives_no_result(cls, limit, value, monkeypatch):
    monkeypatch.setattr(f"torchcal._fitting.{limit}", value)
    calibrator = cls()
    with refused("unfinished"):
        calibrator.fit(*simulated(1000, 3, temperature=3, bias=1))
    assert not calibrator.is_fitted


@pytest.mark.parametrize("n_rows", [600, 40_000])
@pytest.mark.parametrize("cls", [PlattScaler, BetaCalibrator])
def test_a_score_near_the_end_of_float32_leaves_the_reported_nll_right(cls, n_rows):
    scores, labels = simulated_binary(n_rows)
    scores[labels.argmin()] = -1e30
    scaler = cls().fit(scores, labels)
    served = torch.nn.functional.binary_cross_entropy_with_logits(scaler(scores.double()), labels.double())
    assert scaler.result.nll_after == pytest.approx(float(served), rel=1e-4)


@pytest.mark.parametrize("cls", [PlattScaler, IsotonicCalibrator, SplineScaler])
def test_scores_that_are_all_vast_are_refused(cls):
    scores, labels = simulated_binary(600)
    with refused("overflow", "Scale them down"):
        cls().fit(scores.double() * 1e40, labels)
