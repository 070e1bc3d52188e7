"""`forward` takes short cuts on plain host tensors. They must agree with the general way, which a GPU takes."""

import copy
import itertools
import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support import simulated
from torchcal import MatrixScaler, PriorShift, TemperatureScaler, VectorScaler

pytestmark = pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")


@pytest.fixture(params=[TemperatureScaler, VectorScaler, MatrixScaler])
def scaler(request):
    logits, labels = simulated(3000, 60, bias=1.0)
    options = {} if request.param is TemperatureScaler else {"penalty": 300}
    return request.param(**options).fit(logits, labels)


def in_float64(scaler, logits):
    mask = logits <= torch.finfo(logits.dtype).min
    z = logits.double().masked_fill(mask, 0)
    if isinstance(scaler, TemperatureScaler):
        return (z / scaler.temperature).masked_fill(mask, -math.inf)
    u = (z - z.sum(1, keepdim=True) / (~mask).sum(1, keepdim=True)).masked_fill(mask, 0)
    mapped = u * scaler.weight if isinstance(scaler, VectorScaler) else u @ scaler.weight.T
    return (mapped + scaler.bias).masked_fill(mask, -math.inf)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rows", [0, 1, 37])
@pytest.mark.sweep
def test_every_way_of_running_gives_the_formula(scaler, dtype, rows):
    plain = (5 * torch.randn(rows, 60) - 20).to(dtype)
    before, traced = plain.clone(), make_fx(lambda logits: scaler(logits))(plain)
    for mask in (None, -math.inf, torch.finfo(dtype).min):
        logits = plain if mask is None else plain.index_fill(1, torch.tensor([59]), mask)
        mapped = torch.vmap(scaler)(logits[None])[0]
        for found in (scaler(logits), scaler(logits.T.contiguous().T), traced(logits), mapped):
            torch.testing.assert_close(found.double(), in_float64(scaler, logits), atol=2e-5, rtol=0)
    assert torch.equal(plain, before)


def test_a_diverged_row_does_not_hide_the_mask_of_another(scaler):
    for value in (math.inf, math.nan):
        logits = torch.randn(2, 60)
        logits[0, 0], logits[1, 5] = value, torch.finfo().min
        torch.testing.assert_close(scaler(logits)[1:].double(), in_float64(scaler, logits[1:]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.sweep
def test_gradients_equal_the_formulas(scaler, dtype):
    logits, direction = torch.randn(9, 60, dtype=dtype, requires_grad=True), torch.randn(9, 60)
    found, expected = (
        torch.autograd.grad((f(logits) * direction).sum(), logits) for f in (scaler, lambda z: in_float64(scaler, z))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("k", [2, 60, 65])
@pytest.mark.parametrize("temperature", [1e-7, 0.37, 1.7, 3e5, 1e20])
@pytest.mark.sweep
def test_a_runner_up_one_step_below_never_wins(k, temperature):
    top = torch.randn(400) * torch.logspace(-25, 25, 400)
    logits = (top - top.abs())[:, None].repeat(1, k)
    logits[:, 0], logits[:, -1] = top.nextafter(torch.tensor(-math.inf)), top
    scaler = TemperatureScaler(temperature=temperature)
    for rows in (logits, logits.clone().requires_grad_()):
        assert all(int(scaler(row[None]).argmax()) == k - 1 for row in rows)


def test_the_input_may_change_before_the_backward_pass():
    leaf = torch.randn(3, 2, requires_grad=True)
    logits = leaf * 1
    shifted = PriorShift(source_prior=[0.5, 0.5], target_prior=[0.9, 0.1])(logits)
    logits.relu_()
    assert torch.equal(torch.autograd.grad(shifted.sum(), leaf)[0], torch.ones(3, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tangents_and_gradients_of_the_fitted_values_get_through(scaler):
    logits, direction = torch.randn(2, 9, 60)
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(scaler(forward_ad.make_dual(logits, direction))).tangent
    torch.testing.assert_close(tangent, scaler(logits + direction) - scaler(logits), atol=1e-5, rtol=0)
    values = next(scaler.buffers()).requires_grad_()
    assert torch.autograd.grad(scaler(logits).square().sum(), values)[0].any()


@pytest.mark.parametrize("change", ["in place", "assigned", "data", "swapped", "refitted", "loaded", "copied"])
def test_what_a_first_call_prepares_never_outlives_the_values(scaler, change):
    logits = 5 * torch.randn(3, 60)
    name = "divisor" if isinstance(scaler, TemperatureScaler) else "weight"
    other = copy.deepcopy(scaler)
    setattr(other, name, 2 * getattr(scaler, name))
    scaler(logits)
    call = scaler
    if change == "in place":
        getattr(scaler, name).mul_(2)
    elif change == "assigned":
        setattr(scaler, name, getattr(other, name))
    elif change == "data":
        getattr(scaler, name).data = getattr(other, name)
    elif change == "swapped":
        call = partial(torch.func.functional_call, scaler, {name: getattr(other, name)})
    elif change == "refitted":
        other = scaler.fit(*simulated(3000, 60, temperature=4, bias=1.0))
    elif change == "loaded":
        scaler.load_state_dict(other.state_dict())
    else:
        call = copy.deepcopy(scaler)
        getattr(call, name).mul_(2)
    torch.testing.assert_close(call(logits).double(), in_float64(other, logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize("k", [3, 16, 17, 49, 63, 64, 100])
def test_a_rows_result_does_not_depend_on_its_place_and_a_mask_is_found_anywhere(k):
    for layer in (TemperatureScaler(temperature=1.7), VectorScaler().fit(*simulated(2000, k, bias=1.0))):
        logits = 5 * torch.randn(5, k)
        assert torch.equal(layer(logits), torch.cat([layer(row[None]) for row in logits]))
        for column in range(k):
            masked = logits.clone()
            masked[3, column], masked[3, column - 1] = torch.finfo().min, -math.inf
            assert layer(masked).isneginf().nonzero().tolist() == sorted([[3, column], [3, (column - 1) % k]])


@pytest.mark.parametrize("k", [49, 64, 100])
def test_a_runner_up_is_found_wherever_it_lies(k):
    scaler, top = TemperatureScaler(temperature=1.7), torch.tensor(1.9)
    while top / 1.7 != top.nextafter(-top) / 1.7:
        top = top.nextafter(2 * top)
    for runner_up, winner in itertools.combinations(range(k), 2):
        row = torch.full((1, k), -3.0)
        row[0, runner_up], row[0, winner] = top.nextafter(-top), top
        assert scaler(row).argmax() == winner
