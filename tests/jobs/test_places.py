"""Paths, URLs, lists and globs; and `apply_to_shards` on files of arrays."""

import io
import pickle
import shutil
from functools import partial

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch

import torchcal
from tests.jobs.support import files_under, name_of, rows, stored, stray_files
from tests.support import reference_temperature, refused
from torchcal import SegmentScaler, Shards, TemperatureScaler, VectorScaler, apply_to_shards, write_shards

N = 1200
_, LOGITS, LABELS = rows(N)
IDS = list(map(name_of, range(N)))
T = reference_temperature(LOGITS, LABELS)


def put(path, save, *args, **kwargs):
    content = io.BytesIO()
    save(content, *args, **kwargs)
    with fsspec.open(path, "wb") as stream:
        stream.write(content.getvalue())


def own_folder(folder, form, first=0, stop=N):
    for number, start in enumerate(range(first, stop, 200)):
        own = slice(start, start + 200)
        arrays = {"logits": LOGITS[own].clone(), "labels": LABELS[own].clone()}
        if form == "npz":
            put(f"{folder}/{number}.npz", np.savez_compressed, **arrays, id=IDS[own])
        elif form == "pt":
            put(f"{folder}/{number}.pt", partial(torch.save, arrays | {"ids": IDS[own]}))
        else:
            order = "F" if form == "fortran" else "C"
            for name, values in (arrays | {"ids": IDS[own]}).items():
                put(f"{folder}/{name}_{number}.npy", np.save, np.asarray(values, order=order))
    return folder


def temperature_of(data):
    scaler = TemperatureScaler().fit(data)
    assert scaler.result.n_samples == N
    return scaler.temperature


@pytest.mark.parametrize("form", ["npy", "fortran", "npz", "pt"])
def test_a_folder_of_your_own_is_read_on_any_store_with_its_ids(root, form):
    source = own_folder(f"{root}/source", form)
    assert temperature_of(source) == pytest.approx(T, rel=1e-6)
    apply_to_shards(TemperatureScaler(temperature=2), source, f"{root}/out", shard_size=2000)
    found = stored(f"{root}/out")
    assert found["ids"] == IDS
    assert torch.equal(found["logits"], LOGITS / 2)
    assert torch.equal(found["labels"], LABELS)


def test_lists_and_globs(root):
    own_folder(f"{root}/day-10", "npy", 600, N)
    own_folder(f"{root}/day-9", "npy", 0, 600)
    for data in (
        [f"{root}/day-9", f"{root}/day-10"],
        f"{root}/day-*",
        f"{root}/day-*/*.npy",
        f"{root}/**/logits_*.npy",
        [f"{root}/day-9/", *(f"{root}/day-10/logits_{number}.npy" for number in range(3))],
    ):
        assert [name for batch in Shards(data).batches() for name in batch["ids"]] == IDS
        assert temperature_of(data) == pytest.approx(T, rel=1e-6)
    with refused("same_rows"):
        Shards([f"{root}/day-9", f"{root}/day-9/logits_1.npy"])
    with pytest.raises(FileNotFoundError):
        Shards([f"{root}/day-9", f"{root}/night-*"])
    with refused("would_overwrite"):
        apply_to_shards(TemperatureScaler(temperature=2), f"{root}/day-*", f"{root}/day-11")


def test_a_glob_sees_that_a_set_is_unfinished_and_passes_over_its_head(tmp_path):
    logits = torchcal.LinearLogits(LOGITS, torch.eye(6))
    shards = write_shards(None, logits, tmp_path / "set", labels=LABELS, shard_size=9000)
    assert Shards(tmp_path / "set" / "*").files == shards.files
    (tmp_path / "set" / "manifest.json").unlink()
    with refused("damaged", "unfinished"):
        Shards(tmp_path / "set" / "*.safetensors")


def test_a_folder_whose_name_looks_like_a_glob_or_is_a_file_url(tmp_path):
    write_shards(None, LOGITS, f"file://{tmp_path}/run[1]", labels=LABELS)
    assert temperature_of(tmp_path / "run[1]") == temperature_of(f"file://{tmp_path}/run[1]")


def test_a_chained_url(tmp_path):
    write_shards(None, LOGITS, tmp_path / "set", labels=LABELS, shard_size=9000)
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "set")
    assert temperature_of(f"zip://set::file://{archive}") == pytest.approx(T, rel=1e-6)


def test_saved_things_open_from_a_url(root):
    scaler = VectorScaler().fit(LOGITS, LABELS)
    for _ in range(2):
        scaler.save(f"{root}/vector.safetensors")
    assert torch.equal(torchcal.load(f"{root}/vector.safetensors")(LOGITS), scaler(LOGITS))
    assert list(files_under(root)) == ["vector.safetensors"]

    sets = torchcal.decisions.PredictionSets().fit(LOGITS, LABELS)
    with refused("would_overwrite"):
        sets.save(f"{root}/vector.safetensors")
    sets.save(f"{root}/sets")
    assert torch.equal(torchcal.decisions.PredictionSets.load(f"{root}/sets")(LOGITS), sets(LOGITS))
    with pytest.raises(FileNotFoundError):
        torchcal.load(f"{root}/absent")


def test_shards_pickle_under_public_names(root):
    shards = write_shards(None, LOGITS, f"{root}/set", labels=LABELS, shard_size=9000).split(1, 2)
    content = pickle.dumps(shards)
    assert b"torchcal._" not in content
    assert torch.equal(torchcal.functional.nll(pickle.loads(content)), torchcal.functional.nll(shards))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_library_and_our_reader_agree_on_each_others_files(tmp_path, dtype):
    tensors = {"logits": torch.randn(90_001, 7).to(dtype), "labels": torch.randint(7, (90_001,), dtype=torch.int16)}
    tensors["weights"] = torch.rand(90_001) < 0.9
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors")
    write_shards(None, tmp_path / "theirs.safetensors", tmp_path / "ours")
    found = safetensors.torch.load_file(tmp_path / "ours" / "torchcal-00000.safetensors")
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_applying_goes_on_after_a_bad_file_is_mended(root):
    source, out = own_folder(f"{root}/source", "npy"), f"{root}/out"
    scaler = TemperatureScaler(temperature=2)
    put(f"{source}/logits_4.npy", np.save, LOGITS[800:1000].index_fill(0, torch.tensor(150), torch.nan))
    put(f"{source}/logits_1.npy", np.save, LOGITS[200:400].double() + 1)
    with pytest.raises(ValueError, match=r"row 150 of .*logits_4\.npy"):
        apply_to_shards(scaler, source, out, shard_size=2500)
    with refused("damaged", "unfinished"):
        Shards(out)
    before = files_under(out)
    for other, options in ((TemperatureScaler(temperature=3), {}), (scaler, {"probabilities": True})):
        with refused("other_job"):
            apply_to_shards(other, source, out, shard_size=2500, **options)
    assert files_under(out) == before

    put(f"{source}/logits_4.npy", np.save, LOGITS[800:1000])
    put(f"{source}/logits_1.npy", np.save, LOGITS[200:400])
    apply_to_shards(scaler, source, out, shard_size=2500)
    assert torch.equal(stored(out)["logits"], LOGITS / 2)
    assert stray_files(out) == set()


def test_applying_again_writes_nothing_and_never_changes_a_finished_set(tmp_path):
    source = own_folder(f"{tmp_path}/source", "npz")
    scaler = TemperatureScaler().fit(source)
    written = apply_to_shards(scaler, source, tmp_path / "out")
    times = [file.stat().st_mtime_ns for file in written.files]
    apply_to_shards(TemperatureScaler().fit(source), source, tmp_path / "out")
    with refused("would_overwrite"):
        apply_to_shards(scaler, Shards(source).split(0, 2), tmp_path / "out")
    assert [file.stat().st_mtime_ns for file in written.files] == times


def test_segments_and_groups_come_from_arrays_beside_the_logits(tmp_path):
    site = np.array(["north", "south"] * (N // 2))
    logits = LOGITS * torch.tensor([1.0, 3.0] * (N // 2))[:, None]
    groups = np.arange(N) // 10
    np.savez(tmp_path / "val.npz", logits=logits, labels=LABELS, site=site, user=groups)
    scaler = SegmentScaler(base=TemperatureScaler()).fit(tmp_path / "val.npz", by="site", groups="user")
    expected = SegmentScaler(base=TemperatureScaler()).fit(logits, LABELS, by={"site": site}, groups=groups)
    apply_to_shards(scaler, tmp_path / "val.npz", tmp_path / "out")
    (batch,) = Shards(tmp_path / "out").batches()
    torch.testing.assert_close(batch["logits"], expected(logits, by=site))
    assert batch["site"] == site.tolist()
