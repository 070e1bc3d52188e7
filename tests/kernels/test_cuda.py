"""Work on CUDA. `make gpu-check` runs these on a real GPU, and test_stand_in_gpu.py on a pretend one."""

import contextlib
import math
import pickle
import warnings

import pytest
import torch
from torchmetrics import MetricCollection

import torchcal
from tests.lightning_support import quiet_lightning
from tests.support import (
    flattened,
    ignoring,
    reference_temperature,
    refused,
    simulated,
    simulated_binary,
    warned,
    with_biased_rows,
)
from torchcal import MatrixScaler, TemperatureScaler, VectorScaler, functional, metrics
from torchcal._calibrators.registry import FITTED_ON_LABELS, class_of
from torchcal._core.ranks import _pickled
from torchcal._data.rows import Rows

STAND_IN = getattr(torch.cuda, "stand_in", None)
pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"), with_biased_rows]
real_gpu = pytest.mark.skipif(STAND_IN is not None, reason="needs a real GPU")
stand_in = pytest.mark.skipif(STAND_IN is None, reason="only the stand-in counts this")

LOGITS, LABELS = simulated(12_000, 24, bias=1.0)
METRICS = {
    "ece": metrics.CalibrationError,
    "classwise": lambda **options: metrics.CalibrationError(kind="classwise", n_bins=100, **options),
    "mass": lambda **options: metrics.CalibrationError(binning="mass", **options),
    "nll": metrics.NLL,
    "brier": metrics.BrierScore,
    "decomposition": lambda **options: metrics.BrierDecomposition(part="resolution", **options),
    "temperature": metrics.OptimalTemperature,
}


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    monkeypatch.setenv("TORCHCAL_BACKEND", request.param)


def batches(logits, labels, size=1000):
    return zip(logits.split(size), labels.split(size), strict=True)


def waits_of(call):
    """Blocking copies either way, and other reads, once kernels have been compiled and checked."""
    for _ in range(2):  # A metric's first update settles its layout, and so uses another kernel than later ones.
        call()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@contextlib.contextmanager
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TORCHCAL_BACKEND", raising=False)
        yield


def test_triton_is_the_default():
    assert torchcal.backend("cuda") == "triton"


def test_waits_are_seen():
    values = LOGITS.cuda()
    reads = (
        values.cpu,
        LOGITS.cuda,
        values[0, 0].item,
        values.nonzero,
        lambda: values[values > 0],
        lambda: values.new_tensor([1]),
    )
    assert all(waits_of(read) >= 1 for read in reads)
    assert waits_of(lambda: values.exp().sum()) == 0


@pytest.mark.parametrize(("rows", "temperature"), [(2000, 0.3), (2000, 2.8), (14_000, 0.7), (14_000, 20)])
def test_a_temperature_fit_hardly_waits(backend, rows, temperature):
    logits, labels = (part.cuda() for part in simulated(rows, 24, temperature))
    labels[::7] = -100
    assert waits_of(lambda: TemperatureScaler().fit(logits, labels)) <= 6


@pytest.mark.parametrize(
    "door",
    [
        lambda *data: TemperatureScaler().fit(*data).temperature,
        lambda *data: float(functional.calibration_error(*data)),
        lambda *data: torchcal.report(*data).nll_after,
    ],
    ids=["fit", "ECE", "report"],
)
def test_linear_logits_give_the_cpus_value_with_no_wait_for_each_tile(backend, door, monkeypatch):
    hidden, weight = LOGITS[:600], torch.eye(24)
    labels = LABELS[:600].masked_fill(torch.arange(600) % 7 == 0, -100)
    with on_the_cpu():
        expected = door(hidden, labels)
    monkeypatch.setattr("torchcal._data.collector.CPU_PRODUCT", 0)
    data, waits = (torchcal.LinearLogits(hidden.cuda(), weight.cuda()), labels.cuda()), []
    for n_tiles in (2, 5):
        monkeypatch.setattr("torchcal._core.linear_logits._DEVICE_PRODUCT", hidden.numel() // n_tiles)
        waits.append(waits_of(lambda: door(*data)))
    assert (door(*data), waits[1]) == (pytest.approx(expected, rel=1e-4), waits[0])


@pytest.mark.parametrize("name", ["TemperatureScaler", "PlattScaler", "BetaCalibrator"])
def test_sigmoid_fits_equal_the_cpus(backend, name, monkeypatch):
    monkeypatch.setattr("torchcal._fitting.logistic._MANY_SCORES", 0)
    logits, labels = simulated_binary(3000)
    with on_the_cpu():
        expected = getattr(torchcal, name)().fit(logits, labels)
    found = getattr(torchcal, name)().fit(logits.cuda(), labels.cuda())
    torch.testing.assert_close(found(logits.cuda()).cpu(), expected(logits), atol=1e-4, rtol=1e-4)


def test_the_check_of_the_labels_takes_one_wait(monkeypatch):
    logits, labels = LOGITS.cuda(), LABELS.cuda()
    checked = waits_of(lambda: torchcal.VectorScaler().fit(logits, labels))
    monkeypatch.setattr("torchcal._fitting.screening.misaligned_labels", lambda *_: None)
    assert checked == 1 + waits_of(lambda: torchcal.VectorScaler().fit(logits, labels))


def test_naming_a_class_bias_takes_no_more_waits():
    logits, labels = LOGITS.cuda(), LABELS.cuda()
    assert waits_of(lambda: TemperatureScaler().fit(logits, labels)) <= 6


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_fit_on_300_batches_hardly_waits(home):
    logits, labels = LOGITS.to(home), LABELS.to(home)
    assert waits_of(lambda: TemperatureScaler().fit(batches(logits, labels, 40), device="cuda")) <= 25


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize(("validate_args", "waits"), [(True, 1), (False, 0)])
def test_a_metric_update_waits_at_most_once(backend, name, validate_args, waits):
    logits, labels = LOGITS[:2000], LABELS[:2000].masked_fill(torch.arange(2000) % 7 == 0, -100)
    metric, expected, batch = (
        METRICS[name](validate_args=validate_args).to("cuda"),
        METRICS[name](),
        (logits.cuda(), labels.cuda()),
    )
    assert waits_of(lambda: metric.update(*batch)) == waits
    with on_the_cpu():
        assert float(metric.compute()) == pytest.approx(float(expected(logits, labels)), abs=1e-5)


def test_a_batchs_own_value_needs_no_wait():
    scores, labels = (part.cuda() for part in simulated_binary(500))
    collection = MetricCollection(
        {name: METRICS[name](validate_args=False) for name in ("ece", "nll", "brier")}, compute_groups=False
    ).to("cuda")
    assert waits_of(lambda: collection(scores, labels)) == 0
    assert all(value.isnan() for value in collection(scores, labels + 1).values())


@stand_in
def test_streams_and_constants_are_reused_and_matrices_stay_on_the_device():
    TemperatureScaler().fit(batches(LOGITS, LABELS), device="cuda")
    before = STAND_IN.streams
    TemperatureScaler().fit(batches(LOGITS, LABELS), device="cuda")
    assert STAND_IN.streams == before

    logits, labels = (part.cuda() for part in simulated(1500, 100))
    metric = metrics.OptimalTemperature().to("cuda")
    for _ in range(2):  # The first settles the layout, and the second tries the kernel that all later ones use.
        metric.update(logits, labels)
    STAND_IN.uploaded = STAND_IN.downloaded = 0
    metric.update(logits, labels)
    assert STAND_IN.uploaded == 0
    with ignoring("are missing"):
        passes = MatrixScaler(penalty=1e3).fit(logits, labels).result.passes
    assert passes > 5
    # Each pass exchanges a number for each vector of the history. Only the final matrix travels.
    assert STAND_IN.uploaded + STAND_IN.downloaded < 3 * 8 * 100**2 + 2 * 8 * 100 * passes


def spoilt(fault):
    logits, labels, weights = LOGITS[:3000].clone(), LABELS[:3000].clone(), torch.ones(3000)
    rows, options = [1234, 1300, 2500], {}
    match fault:
        case "nan" | "inf":
            logits[rows, 3] = float(fault)
        case "masked":
            logits[rows, labels[rows]] = -math.inf
        case "label":
            labels[rows] = 24
        case "fraction":
            labels = labels.float().index_fill(0, torch.tensor(rows), 1.5)
        case "weight":
            weights[rows] = -2
        case "soft":
            labels = logits.softmax(1).index_fill(0, torch.tensor(rows), 0.5)
        case "probs":
            logits, options = logits.softmax(1).index_fill(0, torch.tensor(rows), 7), {"inputs": "probs"}
        case "binary":
            logits, labels = logits[:, 0], (labels % 2).index_fill(0, torch.tensor(rows), 2)
    return (logits, labels, weights), options


@pytest.mark.parametrize("fault", ["nan", "inf", "masked", "label", "fraction", "weight", "soft", "probs", "binary"])
def test_errors_are_word_for_word_the_cpus(fault):
    data, options = spoilt(fault)

    def deferred(*parts):
        metric = metrics.NLL(validate_args=False, **options).to(parts[0].device)
        for batch in zip(*(part.split(1000) for part in parts), strict=True):
            metric.update(*batch)
        metric.compute()

    for call in (
        lambda z, y, w: TemperatureScaler(**options).fit(z, y, weights=w),
        lambda z, y, w: VectorScaler(**options).fit(zip(z.split(1000), y.split(1000), w.split(1000), strict=True)),
        lambda z, y, w: functional.calibration_error(z, y, weights=w, **options),
        lambda z, y, w: metrics.BrierScore(**options).update(z, y, w),
        deferred,
    ):
        messages = []
        for device in ("cpu", "cuda"):
            with pytest.raises(ValueError, match=r"The first is row 1?234") as caught:
                call(*(part.to(device) for part in data))
            messages.append(str(caught.value))
        assert messages[0] == messages[1]


def test_a_long_stream_fails_early():
    def endless():
        while True:
            yield LOGITS[:8].cuda(), LABELS[:8].cuda() + 24

    with pytest.raises(ValueError, match="row 0 of batch 0"):
        TemperatureScaler().fit(endless())


def test_probabilities_are_noticed():
    with refused("probabilities"):
        functional.nll(LOGITS.softmax(1).cuda(), LABELS)
    scores, labels = simulated_binary(600)
    with refused("probabilities"):
        TemperatureScaler().fit(batches(scores.sigmoid().cuda(), labels, 8))


@pytest.mark.parametrize("name", FITTED_ON_LABELS)
def test_padding_and_masks_give_the_cpus_fit(name):
    logits, labels = simulated(3000, 4, bias=1.0)
    logits[(labels != 3) & (torch.arange(3000) % 5 == 0), 3] = -math.inf
    logits[::7], labels[::7] = math.nan, -100
    with ignoring("accuracy"):
        expected, fitted = (class_of(name)().fit(batches(logits.to(device), labels)) for device in ("cpu", "cuda"))
    assert fitted.result.n_samples == expected.result.n_samples
    assert fitted.result.nll_after == pytest.approx(expected.result.nll_after, abs=1e-5)
    on_gpu, on_cpu = (flattened(torchcal.report(rows, labels).to_dict()) for rows in (logits.cuda(), logits))
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4)


def test_ignored_rows_make_room_when_it_runs_short():
    labels = LABELS.masked_fill(torch.arange(len(LABELS)) % 4 > 0, -100)
    scaler = TemperatureScaler().fit(batches(LOGITS.cuda(), labels), max_memory=LOGITS.nbytes // 2)
    assert scaler.result.mode == "resident"
    assert scaler.temperature == pytest.approx(TemperatureScaler().fit(LOGITS, labels).temperature, rel=1e-5)


def test_sums_are_repeatable_and_run_in_deterministic_mode(backend):
    n = 1500 if STAND_IN else len(LABELS)  # Only a real card has an order to vary.
    logits, labels, weights = LOGITS[:n].cuda(), LABELS[:n].cuda(), torch.rand(n).cuda()

    def results():
        errors = [functional.calibration_error(logits, labels, weights=weights, n_bins=n) for n in (15, 300)]
        report = torchcal.report(logits, labels, weights=weights)
        scaler = VectorScaler().fit(logits, labels, weights=weights)
        return [*map(float, errors), report.temperature, report.per_class, report.resolution, scaler.bias.tolist()]

    first = results()
    assert results() == first
    torch.use_deterministic_algorithms(True)
    try:
        assert results() == first
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("cls", [TemperatureScaler, VectorScaler, MatrixScaler])
def test_fits_equal_the_cpus(cls, backend):
    with on_the_cpu():
        expected = cls().fit(LOGITS[:3000], LABELS[:3000])
    scaler = cls().fit(LOGITS[:3000].cuda(), LABELS[:3000])
    assert all(buffer.is_cuda for buffer in scaler.buffers())
    assert scaler.result.nll_after == pytest.approx(expected.result.nll_after, abs=1e-5)
    torch.testing.assert_close(
        scaler.predict_proba(LOGITS[:500].cuda()).cpu(), expected.predict_proba(LOGITS[:500]), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("max_memory", "mode"), [(None, "resident"), ("800kB", "streamed")])
def test_host_to_device(tmp_path, max_memory, mode):
    expected = TemperatureScaler().fit(LOGITS, LABELS).temperature
    shards = torchcal.write_shards(None, LOGITS, tmp_path / "set", labels=LABELS, shard_size="200kB")
    for data in ((LOGITS, LABELS), (shards,)):
        scaler = TemperatureScaler().fit(*data, device="cuda", max_memory=max_memory)
        assert (scaler.result.mode, scaler.divisor.is_cuda) == (mode, True)
        assert scaler.temperature == pytest.approx(expected, rel=1e-5)


def test_device_to_host_keeps_its_own_labels():
    def reusing():
        reused = torch.empty(1000, dtype=torch.int64)
        for logits, labels in batches(LOGITS, LABELS):
            yield logits.cuda(), reused.copy_(labels)

    assert torchcal.report(reusing(), device="cpu").brier == pytest.approx(torchcal.report(LOGITS, LABELS).brier)


def test_fitted_values_lie_beside_the_model():
    model, restored = torch.nn.Linear(24, 24).cuda(), VectorScaler(torch.nn.Linear(24, 24).cuda())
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
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_segment_scaler_and_the_errors_of_t_equal_the_cpus():
    by, groups = torch.arange(12_000) % 5, torch.arange(12_000) // 3
    logits = LOGITS + by[:, None] * torch.eye(24)[0]
    found = []
    for device in ("cuda", "cpu"):
        with on_the_cpu() if device == "cpu" else contextlib.nullcontext():
            scaler = torchcal.SegmentScaler(base=TemperatureScaler())
            scaler.fit(logits.to(device), LABELS.to(device), by=by, groups=groups)
            found.append(
                [
                    scaler.base.result.temperature_error,
                    *scaler.predict_proba(logits[:9].to(device), by=by[:9])[4].tolist(),
                ]
            )
    assert found[0] == pytest.approx(found[1], rel=2e-3)


def test_one_pass():
    scaler = TemperatureScaler().fit(batches(LOGITS, LABELS), device="cuda", max_memory="400kB")
    assert scaler.result.mode == "one_pass"
    assert scaler.temperature == pytest.approx(TemperatureScaler().fit(LOGITS, LABELS).temperature, rel=1e-5)


@real_gpu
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
    logits = LOGITS[:500].cuda()
    scalers = [cls().fit(LOGITS.cuda(), LABELS) for cls in (TemperatureScaler, VectorScaler, MatrixScaler)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(scaler.predict_proba(logits).shape == logits.shape for scaler in scalers)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@stand_in
def test_a_launch_goes_to_the_device_of_its_rows(monkeypatch):
    logits, entered = LOGITS[:500].cuda(), []
    scaler = TemperatureScaler(temperature=2).cuda()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", lambda device: entered.append(device) or contextlib.nullcontext())
    torch.testing.assert_close(scaler(logits).cpu(), LOGITS[:500] / 2)
    assert entered == [logits.device]


def test_torch_takes_over_on_the_gpu_where_triton_fails(monkeypatch):
    triton = pytest.importorskip("torchcal._kernels.triton.backend", exc_type=ImportError)
    monkeypatch.delenv("TORCHCAL_BACKEND", raising=False)
    monkeypatch.setattr(triton.launches, "launch", None)
    monkeypatch.setattr(triton, "failures", [])
    with warned("triton"):
        found = functional.nll(LOGITS.cuda(), LABELS)
    assert float(found) == pytest.approx(float(torch.nn.functional.cross_entropy(LOGITS.double(), LABELS)))


def test_a_tensor_goes_to_other_ranks_from_the_host():
    received = pickle.loads(_pickled(LOGITS.cuda()[:2]))
    assert received.is_cpu
    assert torch.equal(received, LOGITS[:2])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one():
    expected = TemperatureScaler().fit(LOGITS, LABELS).temperature
    assert TemperatureScaler().fit(LOGITS.to("cuda:1"), LABELS).temperature == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("k", [5, 300])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_monitor_takes_rows_on_the_gpu(k, grouped):
    (logits, labels), monitor = simulated(600, k), torchcal.Monitor()
    groups = torch.arange(600) // 2 if grouped else None
    found = monitor.update(logits.cuda(), labels.cuda(), groups=groups)
    with on_the_cpu():
        expected = torchcal.Monitor().update(logits, labels, groups=groups)
        assert monitor.repair().is_fitted
    assert math.log(found.evidence) == pytest.approx(math.log(expected.evidence), rel=1e-3)


@real_gpu
def test_forward_can_be_captured_in_a_cuda_graph():
    logits = LOGITS[:64].cuda()
    scalers = [cls().fit(LOGITS.cuda(), LABELS) for cls in (TemperatureScaler, VectorScaler, MatrixScaler)]
    expected = [scaler(LOGITS[64:128].cuda()) for scaler in scalers]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [scaler(logits) for scaler in scalers]
    logits.copy_(LOGITS[64:128])
    graph.replay()
    torch.testing.assert_close(outputs, expected)


def test_matrix_forward_rounds_only_its_cross_terms_under_tf32():
    scaler, logits = MatrixScaler().fit(LOGITS.cuda(), LABELS), LOGITS[:64].cuda()
    expected = scaler(logits)
    torch.set_float32_matmul_precision("high")
    try:
        torch.testing.assert_close(scaler(logits), expected, atol=1e-4, rtol=0)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_unvalidated_updates_name_the_first_bad_one():
    metric, logits, labels = metrics.NLL(validate_args=False).to("cuda"), LOGITS[:50].cuda(), LABELS[:50].cuda()
    for spoilt_labels in (labels, labels, labels.index_fill(0, labels.new_tensor([7, 9]), 24), labels + 99):
        metric.update(logits, spoilt_labels)
    with pytest.raises(ValueError, match=r"2 rows break that\. The first is row 7 of update 2, with 24"):
        metric.compute()


@pytest.mark.parametrize("max_memory", [None, "4kB"])
@pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")
def test_a_sample_finds_the_rows_that_count(max_memory, monkeypatch, without_prior):
    """Only row 1 of each 105 counts, which no stride from the first row meets if it shares a factor with that."""
    logits, labels = simulated(105 * 300, 2, bias=2.0)
    labels[torch.arange(len(labels)) % 105 != 1] = -100
    monkeypatch.setattr("torchcal._data.rows.Rows.sample", checking_samples(Rows.sample))
    found = torchcal.report(batches(logits.cuda(), labels, 3150), max_memory=max_memory)
    assert found.temperature == pytest.approx(reference_temperature(logits[1::105], labels[1::105]), rel=1e-5)


def checking_samples(sample):
    def checked(rows, n_rows):
        for size in (100, 60, 40):  # These make strides of 3, 5 and 7.
            assert sample(rows, size).counts.n_samples >= size / 4
        return sample(rows, n_rows)

    return checked


@pytest.mark.parametrize("measure", [functional.calibration_error, functional.brier_score, functional.roc_auc])
def test_swapped_probabilities_are_refused(measure):
    scores, labels = simulated_binary(500)
    with refused("swapped"):
        measure(labels.float().cuda(), scores.sigmoid().cuda(), inputs="probs")


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("is_stored", [True, False])
def test_probabilities_give_the_temperature_of_their_logarithms(is_stored):
    probs, labels = LOGITS.softmax(1).cuda(), LABELS.cuda()
    rows = (probs, labels) if is_stored else (batches(probs, labels),)
    found = TemperatureScaler(inputs="probs").fit(*rows).temperature
    assert found == pytest.approx(reference_temperature(LOGITS, LABELS), rel=1e-5)


@stand_in
@quiet_lightning
@pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")
def test_the_main_calls_stay_within_their_counts():
    """On few rows, where launches and waits are as many as on the benchmark's, but traffic is not."""
    from benchmarks import launches

    for name, (case, targets) in launches.cases(launches.Sizes(3000, 100, 32, 40)).items():
        count = targets and case()
        assert all(getattr(count, key) <= most for key, most in targets.items() if key != "traffic"), (name, count)
