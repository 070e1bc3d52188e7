"""The C kernels on float64 and on probabilities, and those that only C has, against SciPy and NumPy."""

import math

import numpy as np
import pytest
import torch
from scipy import special

from tests.kernels.cases import NATIVE
from tests.support import reference_temperature, simulated, simulated_binary
from torchcal import IsotonicCalibrator, PlattScaler, SplineScaler, TemperatureScaler
from torchcal._core.block import Block

on_each_set = pytest.mark.parametrize("backend", NATIVE, indirect=True)
WIDTHS = (3, 17, 48, 49, 130)
TOLERANCES = {torch.float32: 2e-6, torch.float64: 1e-13}


@on_each_set
@pytest.mark.parametrize("width", WIDTHS)
def test_float64_keeps_its_digits_beside_a_large_offset(backend, width):
    logits, labels = simulated(67, width)
    logits = logits.double() / 3 + 2.0**30
    centred = (logits - 2.0**30).numpy() * 0.7
    stated, true = special.softmax(centred, 1), centred[np.arange(67), labels]
    mean = (stated * centred).sum(1)
    expected = [special.logsumexp(centred, 1) - true, mean - true, (stated * centred**2).sum(1) - mean**2]
    found = backend.softmax_sums(Block(logits, labels, None, False, False, False), (0.7,), 1, 0)
    np.testing.assert_allclose(found[0, :3], np.sum(expected, 1), rtol=1e-12, atol=1e-12)


@on_each_set
def test_the_sigmoid_kernel_keeps_the_digits_of_float64(backend):
    scores = torch.linspace(-600, 600, 1001, dtype=torch.float64).sinh().asinh()[:, None] / torch.tensor([1, 200])
    block = Block(scores.T.contiguous().T, torch.ones_like(scores), None, True, False, False)
    sums = backend.sigmoid_sums(block, torch.tensor([[1.0, 0, 1, 0, 0, 0, 0, 0]] * 2), beta=False)
    np.testing.assert_allclose(sums[:, 0], -special.log_expit(scores.numpy()).sum(0), rtol=1e-13)
    np.testing.assert_allclose(sums[:, 2], -special.expit(-scores.numpy()).sum(0), rtol=1e-13)


@on_each_set
@pytest.mark.parametrize("dtype", [*TOLERANCES, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_probabilities_are_read_as_their_logarithms(backend, width, dtype):
    logits, labels = simulated(67, width)
    probs = logits.double().softmax(1).to(dtype)
    probs[::5, 1] = 0
    stated = probs.double().numpy()
    floors = np.where(stated > 0, stated, 1).min(1, keepdims=True).clip(max=1e-12)
    expected = -special.log_softmax(np.log(np.maximum(stated, floors)) / 2, 1)[np.arange(67), labels].sum()
    found = backend.softmax_sums(Block(probs, labels, None, False, True, False), (0.5,), 1, 0)
    assert float(found[0, 0]) == pytest.approx(expected, rel=TOLERANCES.get(dtype, 2e-6))


@on_each_set
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_one_bad_probability_is_found_wherever_it_lies(backend, width, dtype):
    sound = torch.full((19, width), 1 / width, dtype=dtype)
    assert backend.probability_doubts(sound, 0.02) == (False, False)
    for row, column in ((0, 0), (18, width - 1), (7, width // 2)):
        for value in (math.nan, -1e-3, 1.5, math.inf, 1 / width + 0.03):
            probs = sound.clone()
            probs[row, column] = value
            assert backend.probability_doubts(probs, 0.02).are_unsound
        probs = sound.clone()
        probs[row, column], probs[row, column - 1] = 0, 2 / width
        assert backend.probability_doubts(probs, 0.02) == (False, True)


@on_each_set
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_each_class_against_the_rest(backend, width, dtype):
    logits = simulated(37, width)[0].to(dtype)
    logits[0, 1] = 300  # The others are lost against it in any sum.
    logits[1, :2] = 50
    logits[2, 0] = -math.inf
    logits[3, -1] = math.nan
    scaled = (logits.double() * 0.5).clamp(min=-1e30).numpy()
    expected = np.stack([scaled[:, k] - special.logsumexp(np.delete(scaled, k, 1), 1) for k in range(width)], 1)
    found = backend.against_rest(logits, torch.tensor(0.5))
    np.testing.assert_allclose(found, expected, rtol=TOLERANCES[dtype], atol=10 * TOLERANCES[dtype])


@on_each_set
@pytest.mark.parametrize("n_knots", [2, 3, 8, 101])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_table_is_interpolated(backend, n_knots, dtype):
    knots, frequencies = torch.rand(2, 3, n_knots, dtype=dtype).sort().values.double()
    frequencies = 0.1 + 0.8 * frequencies
    scores = torch.cat([torch.rand(40, 3, dtype=dtype) * 1.4 - 0.2, knots.T.to(dtype)])
    expected = [np.interp(*column) for column in zip(scores.T.double(), knots, frequencies, strict=True)]
    found = backend.interpolated_odds(scores, torch.stack([knots, frequencies, 1 - frequencies], 1), 750.0)
    np.testing.assert_allclose(found.T, special.logit(expected), atol=10 * TOLERANCES[dtype])


@on_each_set
@pytest.mark.parametrize("n_bins", [1, 2, 10, 15])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_forecasts_are_added_into_their_bins(backend, n_bins, is_weighted):
    edges = torch.arange(n_bins + 1).double() / n_bins
    stated = torch.cat([torch.rand(50, 2), edges.float()[:, None].expand(-1, 2)])
    outcomes = torch.rand_like(stated)
    weights = torch.rand(stated.shape).double() if is_weighted else torch.tensor(2.0).double().expand(stated.shape)
    found = backend.forecast_sums(stated, outcomes, weights, edges[None])
    for column, (p, y, w) in enumerate(zip(stated.T.double(), outcomes.T.double(), weights.T, strict=True)):
        bins = (p[:, None] > edges[1:-1].float()).sum(1)
        expected = [np.bincount(bins, w * term, n_bins) for term in (1, p, y, p * p, y * y, (p - y) ** 2)]
        np.testing.assert_allclose(found[:, column], expected, rtol=1e-12)


@pytest.mark.parametrize(("n_rows", "tolerance"), [(2000, 1e-9), (20_000, 3e-6)])
@pytest.mark.parametrize("inputs", ["logits", "probs"])
def test_float64_gives_the_temperature_of_a_float64_solver(n_rows, tolerance, inputs):
    logits, labels = simulated(n_rows, 60)
    scores = logits.double().softmax(1) if inputs == "probs" else logits.double() + 1e6
    found = TemperatureScaler(inputs=inputs).fit(scores.numpy(), labels.numpy()).temperature
    assert found == pytest.approx(reference_temperature(logits, labels), rel=tolerance)


@pytest.mark.parametrize("cls", [PlattScaler, IsotonicCalibrator, SplineScaler])
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_kernels_and_tiles_give_what_autograd_is_given(cls, task):
    scores, labels = simulated(3000, 5) if task == "multiclass" else simulated_binary(3000, 5)
    calibrator = cls(task=task).fit(scores, labels)
    for rows in (scores[:7], scores.repeat(20, 1)):
        found = calibrator(rows)
        assert found.is_contiguous()
        torch.testing.assert_close(found, calibrator(rows.clone().requires_grad_()).detach(), rtol=1e-3, atol=1e-3)


@on_each_set
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_order_of_the_classes_splits_no_tie(backend, dtype):
    logits, order = simulated(500, 9)[0].round().to(dtype), torch.randperm(9)
    assert torch.equal(backend.against_rest(logits, None)[:, order], backend.against_rest(logits[:, order], None))


@pytest.fixture(scope="module", params=[33, 48, 130])
def wide_spline(request):
    logits, labels = simulated(3000, request.param)
    return SplineScaler().fit(logits + torch.randn(request.param), labels), logits[:38].clone()


def by_torch(scaler, logits):
    """A gradient keeps the kernel out."""
    return scaler(logits.clone().requires_grad_()).detach()


@on_each_set
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_spline_maps_many_classes_as_torch_does(backend, wide_spline, dtype):
    scaler, logits = wide_spline
    logits = logits.to(dtype, copy=True)
    logits[0, 1], logits[1], logits[2, :2] = 300, 0, -1e4
    expected = by_torch(scaler, logits.double())
    for given in (logits, logits.T.contiguous().T):
        np.testing.assert_allclose(scaler(given), expected, atol=30 * TOLERANCES[dtype])


@pytest.mark.parametrize("value", [-math.inf, torch.finfo(torch.float32).min, math.inf, math.nan])
def test_a_spline_keeps_a_mask_or_a_nan(wide_spline, value):
    scaler, logits = wide_spline
    logits = logits.clone()
    logits[5, 7] = value
    found = scaler(logits)
    assert not found[5, 7].isfinite()
    torch.testing.assert_close(found, by_torch(scaler, logits), equal_nan=True)
