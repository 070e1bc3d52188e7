"""Stored outputs, memory budgets and the one-pass fit."""

import io
import json
import math
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchcal
from tests.support import (
    d,
    reference_temperature,
    refused,
    shared_outputs,
    simulated,
    simulated_binary,
    with_biased_rows,
)
from torchcal import MatrixScaler, TemperatureScaler, VectorScaler, functional
from torchcal._core.memory import parse_bytes
from torchcal._data import progress

pytestmark = with_biased_rows
LOGITS, LABELS = simulated(2400, 6, bias=1.0)
LOGITS = LOGITS.half()


def parts(size=200, logits=LOGITS, labels=LABELS):
    return zip(logits.split(size), labels.split(size), strict=True)


def stored(form, folder):
    """The same rows in each form that `fit` takes."""
    if form == "memory map":
        np.save(folder / "all.npy", LOGITS.numpy())
        return np.load(folder / "all.npy", mmap_mode="r"), LABELS
    if form == "written":
        return (torchcal.write_shards(nn.Identity(), parts(), folder / "set", shard_size="10kB"),)
    if form in ("list", "loader"):
        return (list(parts()) if form == "list" else DataLoader(TensorDataset(LOGITS, LABELS), 800, shuffle=True),)
    for number, (logits, labels) in enumerate(parts()):
        if form == "safetensors":
            save_file({"logits": logits, "labels": labels}, folder / f"{number}.safetensors")
        elif form == "pt":
            torch.save({"logits": logits.clone(), "labels": labels.clone()}, folder / f"{number}.pt")
        else:
            np.save(folder / f"logits_{number}.npy", logits.numpy())
            if form == "npy":
                np.save(folder / f"labels_{number}.npy", labels.numpy())
    return (str(folder), LABELS) if form == "labels apart" else (folder,)


@pytest.mark.parametrize(
    "form", ["memory map", "written", "safetensors", "pt", "npy", "labels apart", "list", "loader"]
)
@pytest.mark.sweep
def test_stored_outputs_give_the_resident_answer(form, tmp_path):
    data = stored(form, tmp_path)
    for cls in (TemperatureScaler, VectorScaler, MatrixScaler):
        resident, streamed = cls().fit(LOGITS, LABELS), cls().fit(*data, max_memory="20kB")
        assert (resident.result.mode, streamed.result.mode) == ("resident", "streamed")
        assert streamed.result.n_samples == 2400
        assert streamed.result.nll_after == pytest.approx(resident.result.nll_after, abs=1e-6)
        if cls is TemperatureScaler:
            assert streamed.temperature == pytest.approx(resident.temperature, rel=1e-6)
    torch.testing.assert_close(functional.calibration_error(*data), functional.calibration_error(LOGITS, LABELS))


def test_a_long_sequence_is_read_in_pieces(tmp_path):
    save_file({"logits": LOGITS.view(2, 1200, 6), "labels": LABELS.view(2, 1200)}, tmp_path / "0.safetensors")
    scaler = TemperatureScaler().fit(tmp_path, max_memory=1000)
    assert scaler.temperature == pytest.approx(reference_temperature(LOGITS, LABELS), rel=1e-6)


def test_a_copy_on_write_map_keeps_its_changes(tmp_path):
    np.save(tmp_path / "all.npy", LOGITS.numpy())
    mapped = np.load(tmp_path / "all.npy", mmap_mode="c")
    mapped *= 2
    TemperatureScaler().fit(mapped, LABELS)
    assert (mapped == 2 * LOGITS.numpy()).all()


@pytest.mark.parametrize("count", [2399, 2401])
def test_labels_must_cover_the_shards_exactly(tmp_path, count):
    folder, _ = stored("labels apart", tmp_path)
    with pytest.raises(ValueError, match="labels must have"):
        TemperatureScaler().fit(folder, LABELS.repeat(2)[:count])


@pytest.mark.parametrize("temperature", [0.1, 0.37, 1, 1.19, 4.7, 20])
@pytest.mark.parametrize("k", [2, 300])
@pytest.mark.parametrize("order", ["label", "confidence"])
def test_one_pass(temperature, k, order):
    logits, labels = simulated(1500, k, temperature)
    rank = (labels if order == "label" else logits.softmax(1).amax(1)).argsort()
    scaler = TemperatureScaler().fit(parts(300, logits[rank], labels[rank]), max_memory=2000 * k)
    exact = TemperatureScaler().fit(logits, labels).result
    assert (scaler.result.mode, scaler.result.converged) == ("one_pass", True)
    assert scaler.temperature == pytest.approx(reference_temperature(logits, labels), rel=1e-5)
    assert (scaler.result.nll_before, scaler.result.nll_after) == pytest.approx((exact.nll_before, exact.nll_after))


@pytest.mark.parametrize("name", ["cifar100_resnet20", "pathmnist_resnet50", "agnews_gpt2", "fvcaus_plda"])
def test_one_pass_on_real_outputs(name):
    logits, labels = shared_outputs(name)
    scaler = TemperatureScaler().fit(parts(5000, logits, labels), max_memory=1)
    assert scaler.temperature == pytest.approx(reference_temperature(logits, labels), rel=1e-5)


def test_one_pass_runs_the_net_once_and_takes_multilabel_probabilities():
    logits, labels = simulated_binary(900, 3, temperature=1.5)
    net, calls = nn.Sigmoid(), []
    net.register_forward_hook(lambda *_: calls.append(1))
    scaler = TemperatureScaler(net, task="multilabel", inputs="probs")
    scaler.fit(DataLoader(TensorDataset(logits.double(), labels), 100), max_memory="10kB")
    expected = reference_temperature(torch.stack([0 * logits, logits], -1).view(-1, 2), labels.flatten())
    assert (len(calls), scaler.result.mode) == (9, "one_pass")
    assert scaler.temperature == pytest.approx(expected, rel=1e-5)


def test_one_pass_never_passes_off_an_end_of_the_grid():
    for rows, side in ((d(0.001), "below"), (d(500), "above")):
        with refused("off_grid", side):
            TemperatureScaler().fit(iter([rows]), max_memory=1)


class Again(IterableDataset):
    def __iter__(self):
        return parts()


class Once(IterableDataset):
    def __init__(self):
        self.batches = parts()

    def __iter__(self):
        return self.batches


def test_a_loader_over_an_iterable_dataset_is_read_again_if_it_can_be():
    streamed = VectorScaler().fit(DataLoader(Again(), batch_size=None), max_memory="10kB")
    assert streamed.result.mode == "streamed"
    assert streamed.result.nll_after == pytest.approx(VectorScaler().fit(LOGITS, LABELS).result.nll_after, abs=1e-6)
    with refused("max_memory", "gave 0 rows"):
        VectorScaler().fit(DataLoader(Once(), batch_size=None), max_memory="10kB")
    scaler = TemperatureScaler().fit(DataLoader(Once(), batch_size=None), max_memory="10kB")
    assert scaler.temperature == pytest.approx(reference_temperature(LOGITS, LABELS), rel=1e-5)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_streamed_temperature_needs_one_read_unless_the_first_rows_mislead(tmp_path, is_sorted, grouped):
    logits, labels = simulated(60_000, 10)
    if is_sorted:
        logits[:30_000] *= 3
    groups = torch.arange(60_000) // 7 if grouped else None
    shards = torchcal.write_shards(None, logits, tmp_path / "set", labels=labels, shard_size="200kB")
    streamed = TemperatureScaler().fit(shards, groups=groups, max_memory="1500kB")
    resident = TemperatureScaler().fit(logits, labels, groups=groups).result
    assert streamed.result.mode == "streamed"
    assert (streamed.result.passes > 1) == is_sorted
    assert streamed.temperature == pytest.approx(reference_temperature(logits, labels), rel=3e-6)
    assert streamed.result.nll_before == pytest.approx(resident.nll_before, rel=1e-6)
    assert streamed.result.temperature_error == pytest.approx(resident.temperature_error, rel=1e-2)


@pytest.mark.parametrize("row", [10, 50_000])
def test_a_bad_row_is_named_whether_or_not_the_first_pass_has_begun(tmp_path, row):
    logits, labels = simulated(60_000, 10)
    logits[row, 3] = math.nan
    np.save(tmp_path / "all.npy", logits)
    with pytest.raises(ValueError, match=f"NaN.*row {row}"):
        TemperatureScaler().fit(tmp_path / "all.npy", labels, max_memory="1500kB")


@pytest.mark.parametrize("cls", [VectorScaler, MatrixScaler])
def test_a_one_shot_stream_past_the_budget_stops_early(cls):
    stream = parts()
    with pytest.raises(ValueError, match="write_shards"):
        cls().fit(stream, max_memory="10kB")
    assert len(list(stream)) >= 9


def test_shards_to_shards(tmp_path):
    weights = torch.rand(2400)
    rows = zip(LOGITS.float().split(500), LABELS.split(500), weights.split(500), strict=True)
    source = torchcal.write_shards(None, rows, tmp_path / "raw", dtype=torch.float16, shard_size="20kB")
    scaler = VectorScaler().fit(source)
    torch.testing.assert_close(scaler.weight, VectorScaler().fit(LOGITS, LABELS, weights=weights).weight)
    for name, expected in (("logits", scaler(LOGITS)), ("probs", scaler.predict_proba(LOGITS))):
        written = torchcal.apply_to_shards(scaler, source, tmp_path / name, probabilities=name == "probs")
        torch.testing.assert_close(torch.cat([load_file(file)[name] for file in written.files]), expected)
    assert float(functional.nll(tmp_path / "logits")) == pytest.approx(scaler.result.nll_after)
    with pytest.raises(FileExistsError, match="never overwritten"):
        torchcal.apply_to_shards(scaler, source, tmp_path / "raw")


def test_storing_in_half_precision_keeps_masks_and_refuses_overflow(tmp_path):
    logits = torch.tensor([[1.0, torch.finfo(torch.float32).min]])
    (file,) = torchcal.write_shards(None, logits, tmp_path / "a", dtype=torch.float16).files
    assert load_file(file)["logits"].tolist() == [[1, -math.inf]]
    with pytest.raises(ValueError, match="cannot hold"):
        torchcal.write_shards(None, logits + 1e6, tmp_path / "b", dtype=torch.float16)


@pytest.mark.parametrize("damage", ["truncated", "is missing", "unfinished", "newer"])
def test_a_damaged_set_is_refused_by_name(tmp_path, damage):
    (shards,) = stored("written", tmp_path)
    manifest = shards.path / "manifest.json"
    if damage == "truncated":
        shards.files[1].write_bytes(shards.files[1].read_bytes()[:-10])
    elif damage == "newer":
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    else:
        (manifest if damage == "unfinished" else shards.files[1]).unlink()
    with pytest.raises(ValueError, match=rf"set[/ ].*{damage}"):
        TemperatureScaler().fit(shards.path)


@pytest.mark.parametrize(("form", "name"), [("npy", "logits_3.npy"), ("pt", "3.pt"), ("safetensors", "3.safetensors")])
def test_a_truncated_shard_of_the_users_own_is_refused_by_name(tmp_path, form, name):
    stored(form, tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name}.*truncated"):
        TemperatureScaler().fit(tmp_path)


def interrupted():
    yield from parts()
    raise KeyboardInterrupt


def test_ctrl_c_leaves_everything_as_it_was():
    net = nn.Dropout()
    scaler = TemperatureScaler(net).fit_logits(*d(4))
    before = scaler.temperature, scaler.result
    with pytest.raises(KeyboardInterrupt):
        scaler.fit(interrupted(), max_memory=1)
    assert (scaler.temperature, scaler.result) == before
    assert net.training


@pytest.mark.parametrize(
    ("terminal", "patience", "show", "shown"),
    [
        (True, 0, None, True),
        (True, 600, None, False),
        (False, 0, None, False),
        (True, 0, False, False),
        (False, 600, True, True),
    ],
)
def test_progress(monkeypatch, terminal, patience, show, shown):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", patience)
    TemperatureScaler().fit(parts(), progress=show)
    assert ("torchcal" in screen.getvalue()) == shown


def test_amounts_of_memory():
    amounts = ["2GB", "1.5 mb", "512MiB", "100", 7, 2e9]
    assert [parse_bytes("x", amount) for amount in amounts] == [2 * 10**9, 1_500_000, 2**29, 100, 7, 2 * 10**9]
    for bad in ("", "GB", "-1GB", "1e3", "2 XB", "9" * 400, 0, math.nan, True):
        with pytest.raises(ValueError, match="x must be a positive number of bytes"):
            parse_bytes("x", bad)


@pytest.mark.parametrize(
    ("shape", "label_shape"),
    [((1, 6, 40, 60), (1, 40, 60)), ((2, 6, 1, 1200), (2, 1, 1, 1200)), ((1, 6, 2400), (1, 2400))],
)
def test_a_large_image_is_read_in_pieces(shape, label_shape):
    logits = LOGITS.view(shape[0], *shape[2:], 6).movedim(-1, 1).contiguous()
    scaler = TemperatureScaler().fit(logits, LABELS.view(label_shape), weights=torch.ones(shape[0]), max_memory=1000)
    assert scaler.temperature == pytest.approx(reference_temperature(LOGITS, LABELS), rel=1e-6)


@pytest.mark.parametrize("label_shape", [(1, 90, 100), (1, 1, 90, 100)])
def test_a_large_binary_image_is_read_in_pieces(label_shape):
    logits, labels = simulated_binary(9000)
    scaler = TemperatureScaler().fit(logits.view(1, 1, 90, 100), labels.view(label_shape), max_memory=1000)
    assert scaler.temperature == pytest.approx(TemperatureScaler().fit(logits, labels).temperature, rel=1e-6)


def test_logarithms_of_probabilities_count_against_the_budget():
    logits, labels = simulated(2000, 100)
    assert TemperatureScaler().fit(logits, labels, max_memory="400kB").result.mode == "resident"
    scaler = TemperatureScaler(inputs="probs").fit(logits.softmax(1), labels, max_memory="400kB")
    assert scaler.result.mode == "streamed"
    assert scaler.temperature == pytest.approx(reference_temperature(logits, labels), rel=1e-5)


def test_a_sampling_loader_gives_the_same_rows_on_every_pass():
    def loader():
        generator = torch.Generator().manual_seed(0)
        return DataLoader(TensorDataset(LOGITS, LABELS), 700, shuffle=True, drop_last=True, generator=generator)

    streamed = TemperatureScaler().fit(loader(), max_memory=1000)
    assert streamed.temperature == pytest.approx(TemperatureScaler().fit(loader()).temperature, rel=1e-6)
