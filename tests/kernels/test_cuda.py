"""What only a real GPU can show. `make gpu-check` runs these, and test_kernels.py on the GPU."""

import warnings

import pytest
import torch

import torchcal
from tests.support import simulated
from torchcal import MatrixScaler, TemperatureScaler, VectorScaler, functional
from torchcal._kernels import backends as choice

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

LOGITS, LABELS = simulated(60_000, 50, bias=1.0)


def test_triton_is_the_default():
    assert choice._triton_or_torch(torch.device("cuda", 0)).__name__.endswith("triton.backend")


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("cls", [TemperatureScaler, VectorScaler, MatrixScaler])
def test_fits_equal_the_cpus(cls, backend, monkeypatch):
    expected = cls().fit(LOGITS, LABELS)
    monkeypatch.setenv("TORCHCAL_BACKEND", backend)
    scaler = cls().fit(LOGITS.cuda(), LABELS)
    assert all(buffer.is_cuda for buffer in scaler.buffers())
    assert scaler.result.nll_after == pytest.approx(expected.result.nll_after, abs=1e-5)
    torch.testing.assert_close(
        scaler.predict_proba(LOGITS.cuda()).cpu(), expected.predict_proba(LOGITS), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("max_memory", "mode"), [(None, "resident"), ("4MB", "streamed")])
def test_host_to_device(tmp_path, max_memory, mode):
    expected = TemperatureScaler().fit(LOGITS, LABELS).temperature
    shards = torchcal.write_shards(None, LOGITS, tmp_path / "set", labels=LABELS, shard_size="1MB")
    for data in ((LOGITS, LABELS), (shards,)):
        scaler = TemperatureScaler().fit(*data, device="cuda", max_memory=max_memory)
        assert (scaler.result.mode, scaler.divisor.is_cuda) == (mode, True)
        assert scaler.temperature == pytest.approx(expected, rel=1e-5)


def test_device_to_host_keeps_its_own_labels():
    def batches():
        reused = torch.empty(5000, dtype=torch.int64)
        for logits, labels in zip(LOGITS.split(5000), LABELS.split(5000), strict=True):
            yield logits.cuda(), reused.copy_(labels)

    assert torchcal.report(batches(), device="cpu").brier == pytest.approx(torchcal.report(LOGITS, LABELS).brier)


def test_fitted_values_lie_beside_the_model():
    model, restored = torch.nn.Linear(50, 50).cuda(), VectorScaler(torch.nn.Linear(50, 50).cuda())
    stored = VectorScaler(model).fit_logits(LOGITS, LABELS)
    restored.load_state_dict(stored.state_dict())
    for scaler in (TemperatureScaler(model, temperature=2), stored, restored):
        assert all(buffer.is_cuda for buffer in scaler.buffers())


def test_a_matrix_fit_converges_under_tf32():
    confused = LOGITS + 0.6 * LOGITS.roll(1, 1)
    expected = MatrixScaler().fit(confused, LABELS).result.nll_after
    torch.set_float32_matmul_precision("high")
    try:
        assert MatrixScaler().fit(confused.cuda(), LABELS).result.nll_after == pytest.approx(expected, abs=1e-5)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_one_pass():
    batches = zip(LOGITS.split(5000), LABELS.split(5000), strict=True)
    scaler = TemperatureScaler().fit(batches, device="cuda", max_memory="2MB")
    assert scaler.result.mode == "one_pass"
    assert scaler.temperature == pytest.approx(TemperatureScaler().fit(LOGITS, LABELS).temperature, rel=1e-5)


def test_more_than_2_to_the_31_elements(monkeypatch):
    logits, labels = (part.cuda() for part in simulated(1000, 1000, bias=1.0))
    logits = logits.bfloat16()
    large = logits.repeat(2200, 1), labels.repeat(2200)
    # One page, so that offsets within a single launch pass 2^31.
    monkeypatch.setattr("torchcal._data.pages._DEVICE_PAGE", 2**32)
    weights = torch.full((1000,), 2200.0)
    for build in (TemperatureScaler, lambda: VectorScaler(penalty=1e4)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*are missing")
            expected, actual = build().fit(logits, labels, weights=weights), build().fit(*large)
        assert actual.result.nll_after == pytest.approx(expected.result.nll_after, abs=1e-5)
    torch.testing.assert_close(functional.calibration_error(*large), functional.calibration_error(logits, labels))


def test_forward_does_not_synchronise():
    logits = LOGITS.cuda()
    scalers = [cls().fit(logits, LABELS) for cls in (TemperatureScaler, VectorScaler, MatrixScaler)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(scaler.predict_proba(logits).shape == logits.shape for scaler in scalers)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one():
    expected = TemperatureScaler().fit(LOGITS, LABELS).temperature
    assert TemperatureScaler().fit(LOGITS.to("cuda:1"), LABELS).temperature == pytest.approx(expected, rel=1e-5)
