"""The report, the review, `compare`, the monitor, folding, shards and scikit-learn, with rows or models on the GPU."""

import copy
import math

import pytest
import torch
from torch import nn

import torchcal
from benchmarks.unstated import FORMS
from tests.device.support import (
    CASES,
    DEVICE,
    SEARCH,
    assert_on,
    assert_same_as_cpu,
    figures,
    needs_gpu,
)
from tests.support import ignoring, simulated

pytestmark = needs_gpu


def test_the_back_end_follows_the_device():
    assert torchcal.backend(torch.device(DEVICE)) == {"cuda": "triton", "mps": "torch"}[DEVICE]


@pytest.mark.parametrize("form", CASES)
def test_report(form):
    assert_same_as_cpu(lambda device: figures(CASES[form].to(device).measure(torchcal.report)))


@pytest.mark.parametrize("form", ["multiclass", "binary", "images"])
def test_a_report_by_segment(form):
    def call(device):
        case = CASES[form].to(device)
        found = case.measure(torchcal.report, by=torch.arange(len(case.outputs), device=device) % 2)
        return figures(found), found.segments

    assert_same_as_cpu(call)


@pytest.mark.parametrize("form", ["two decimals", "top 5 and -9999"])
def test_outputs_that_leave_classes_unstated(form):
    logits, labels = simulated(1200, 10)
    outputs, inputs = FORMS[form](logits.softmax(1))

    def call(device):
        rows = outputs.to(device), labels.to(device)
        with ignoring("At 0 the NLL is infinite"):
            found = figures(torchcal.report(*rows, inputs=inputs))
        scalers = torchcal.TemperatureScaler(inputs=inputs), torchcal.VectorScaler(inputs=inputs)
        return found, [scaler.fit(*rows).predict_proba(rows[0]) for scaler in scalers]

    assert_same_as_cpu(call, SEARCH)


def test_responses_give_probabilities_on_the_host():
    response = {"logprobs": [{"token": "a", "logprob": 0.0, "top_logprobs": [{"token": "a", "logprob": 0.0}]}]}
    with torch.device(DEVICE):
        assert torchcal.from_logprobs([response], ["a", "b"]).is_cpu


def test_a_report_on_a_stream_of_texts():
    """No row is ignored, so each text has as many tokens as the next."""
    logits, labels = CASES["multiclass"].outputs.view(60, 10, 4), CASES["multiclass"].labels.view(60, 10)

    def call(device):
        batches = zip(logits.to(device).chunk(3), labels.to(device).chunk(3), strict=True)
        return figures(torchcal.report(batches, class_dim=-1))

    assert_same_as_cpu(call)


def test_a_report_names_a_class_bias_and_survives_a_single_pass():
    logits, labels = simulated(1200, 4, bias=1.5)

    def call(device):
        batches = zip(logits.to(device).split(400), labels.to(device).split(400), strict=True)
        found = torchcal.report(batches, max_memory="8kB")
        assert len(found.findings) > 1
        return figures(found), len(found.findings)

    assert_same_as_cpu(call)


@pytest.mark.parametrize("form", ["multiclass", "binary"])
def test_a_review_shows_the_cpus_figures(form, tmp_path):
    pytest.importorskip("torchcal.plot", exc_type=ImportError)
    case = CASES[form].to(DEVICE)
    scaler = case.fit(torchcal.TemperatureScaler)
    costs = {"costs": torch.tensor([[0.0, 5], [20, 0]], device=DEVICE)} if form == "binary" else {}
    by = torch.arange(600, device=DEVICE) % 2
    page = case.measure(torchcal.review, path=tmp_path / "review.html", calibrator=scaler, by=by, **costs).read_text()
    expected = CASES[form].measure(torchcal.report)
    assert f"{expected.nll:.3f}"[:-1] in page
    assert f"{expected.nll_after:.3f}"[:-1] in page


@pytest.mark.parametrize(
    ("form", "methods"),
    [("binary", None), ("multiclass", ["temperature", "vector"]), ("groups", ["temperature"]), ("images", ["platt"])],
)
def test_compare(form, methods):
    def call(device):
        case = CASES[form].to(device)
        found = case.measure(torchcal.compare, methods=methods, n_folds=2)
        scores = {name: (row.nll, row.nll_error, row.brier) for name, row in found.rows.items()}
        return found.method, scores, found.best.predict_proba(case.outputs)

    assert_same_as_cpu(call, SEARCH)


@pytest.mark.parametrize("form", ["multiclass", "binary", "multilabel", "probs"])
def test_a_monitor_is_saved_resumed_and_repairs(form, tmp_path):
    def call(device):
        case = CASES[form].to(device)
        monitor = torchcal.Monitor(least_inclusion=0.5, **case.reading)
        monitor.update(case.outputs, case.labels, inclusion=torch.full((len(case.outputs),), 0.5, device=device))
        monitor.save(tmp_path / f"{device}.safetensors")
        resumed = torchcal.Monitor.load(tmp_path / f"{device}.safetensors")
        status = resumed.update(case.outputs, case.labels)
        return status.alarm, status.n_rows, math.log(status.evidence), resumed.repair().predict_proba(case.outputs)

    assert_same_as_cpu(call, SEARCH)


@pytest.mark.parametrize("cls", [torchcal.TemperatureScaler, torchcal.VectorScaler, torchcal.MatrixScaler])
@pytest.mark.parametrize("form", ["multiclass", "images"])
def test_folding(cls, form):
    """Wide enough for a GPU to convolve in TF32, which must not make the fold look inexact."""
    case = CASES[form]
    scaler = case.fit(cls)
    head = nn.Conv2d(64, 4, 1) if form == "images" else nn.Linear(64, 4)
    example = torch.randn(8, 64, 16, 16) if form == "images" else torch.randn(8, 64)

    def call(device):
        model = nn.Sequential(nn.ReLU(), copy.deepcopy(head)).to(device)
        folded = torchcal.fold_into_linear(copy.deepcopy(scaler).to(device), example.to(device), model=model)
        assert_on(device, *folded.parameters())
        return folded.state_dict()

    assert_same_as_cpu(call)


def test_shards_are_written_fitted_and_calibrated(tmp_path, monkeypatch):
    monkeypatch.setattr("torchcal._data.collector.ALWAYS_FREE", 0)  # So that the device is asked for its free memory.

    def call(device):
        case = CASES["multiclass"].to(device)
        (tmp_path / device).mkdir()
        model = nn.BatchNorm1d(4).eval().to(device)
        torchcal.write_shards(model, case.outputs, tmp_path / device / "raw", labels=case.labels, shard_size="4kB")
        shards = torchcal.Shards(tmp_path / device / "raw")
        scaler = torchcal.TemperatureScaler().fit(shards, device=device)
        torchcal.apply_to_shards(scaler, shards, tmp_path / device / "calibrated", device=device)
        return scaler.temperature, figures(torchcal.report(torchcal.Shards(tmp_path / device / "calibrated")))

    assert_same_as_cpu(call)


def test_scikit_learn_takes_a_calibrator_that_lies_on_the_gpu():
    linear_model = pytest.importorskip("sklearn.linear_model")
    features, labels = CASES["multiclass"].outputs.double().numpy(), CASES["multiclass"].labels.numpy()

    def call(device):
        calibrator = torchcal.TemperatureScaler().to(device)
        classifier = torchcal.sklearn.CalibratedClassifier(linear_model.RidgeClassifier(), calibrator, cv=2)
        return classifier.fit(features, labels).predict_proba(features)

    assert_same_as_cpu(call)
