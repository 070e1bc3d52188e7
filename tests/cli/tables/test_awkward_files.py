"""Files as people really save them: each gives the clean file's result, or a message that names the cause."""

import json
import math
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import torchcal
from tests.cli_support import refusal, result, run
from tests.support import simulated, simulated_binary
from torchcal import functional as F

Z, Y = simulated(200, 3)
S, B = simulated_binary(200)
NLL, BINARY_NLL = pytest.approx(float(F.nll(Z, Y))), pytest.approx(float(F.nll(S, B)))


@pytest.fixture
def halving(tmp_path):
    torchcal.TemperatureScaler(temperature=2).save(tmp_path / "halving")
    return tmp_path / "halving"


@pytest.mark.parametrize("names", [("≤50K", ">50K"), ("北京", "上海"), ("½", "Ø")])
@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_valid_utf_8_is_utf_8(names, suffix, tmp_path):
    frame, path = pd.DataFrame({"z": S, "label": np.array(names)[B], "city": names * 100}), tmp_path / f"rows{suffix}"
    if suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_json(path, orient="records", lines=True, force_ascii=False)
    fields = result("report", path, "--scores", "z", "--positive", names[1], "--by", "city")
    assert (fields["nll"], set(fields["segments"])) == (BINARY_NLL, set(names))


def peak_of(*command):
    """The result, and the megabytes that Python, NumPy and Arrow took."""
    before, pool = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        return result(*command), (tracemalloc.get_traced_memory()[1] + pool.max_memory()) / 1e6
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(before)


POOLS = []  # A pool must outlive its buffers.


@pytest.mark.parametrize("nested", [True, False])
def test_unused_keys_that_vary_cost_no_more_than_their_text(nested, halving, tmp_path):
    extras = [{f"key{row}.{k}": k for k in range(3)} for row in range(4000)]
    rows = [
        {"z": float(S[k % 200]), "y": int(B[k % 200]), **({"more": x} if nested else x)} for k, x in enumerate(extras)
    ]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result("report", path, "--scores", "z")
    fields, megabytes = peak_of("report", path, "--scores", "z")
    assert (fields["nll"], megabytes < 30) == (BINARY_NLL, True)
    assert (
        peak_of("apply", halving, path, "--scores", "z", "-o", tmp_path / f"out.{'csv' if nested else 'jsonl'}")[1] < 30
    )


def test_an_unused_parquet_column_is_not_read(tmp_path):
    huge = pa.DictionaryArray.from_arrays(np.zeros(200, np.int32), ["x" * 10**6])
    pq.write_table(
        pa.table({"notes": huge, "z": S.numpy(), "y": B.numpy()}), tmp_path / "t.parquet", store_schema=False
    )
    result("report", tmp_path / "t.parquet", "--scores", "z")
    fields, megabytes = peak_of("report", tmp_path / "t.parquet", "--scores", "z")
    assert (fields["nll"], megabytes < 30) == (BINARY_NLL, True)


@pytest.mark.parametrize("flag", ["--by", "--groups"])
def test_one_long_cell_costs_its_own_length(flag, tmp_path):
    frame = pd.DataFrame({"z": S, "y": B, "city": ["x" * 200_000, *(f"c{k % 12}" for k in range(199))]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    result("report", tmp_path / "t.csv", "--scores", "z")
    assert peak_of("report", tmp_path / "t.csv", "--scores", "z", flag, "city")[1] < 30
    assert len(run("report", tmp_path / "t.csv", "--scores", "z", flag, "city")[1]) < 5000


@pytest.mark.parametrize(("true", "guess"), [("012", "12"), ("1.10", "1.1"), ("1e3", "1000")])
def test_codes_among_words_stay_text(true, guess, tmp_path):
    rows = [(true, guess), ("other", "other"), ("7", "7"), ("other", "7")]
    frame = pd.DataFrame(rows, columns=["true_label", "pred_label"]).assign(confidence=0.6)
    frame.to_csv(tmp_path / "top.csv", index=False)
    assert result("report", tmp_path / "top.csv")["accuracy"] == pytest.approx(0.5)
    pd.DataFrame({"p": 0.4, "y": [true, guess, guess, "other"]}).to_csv(tmp_path / "one.csv", index=False)
    flags = ("--scores", "p", "--inputs", "probs", "--positive", true, "--negative", "*")
    fields = result("report", tmp_path / "one.csv", *flags)
    assert fields["positive_rate"] == pytest.approx(0.25)


def test_a_tensor_column(halving, tmp_path):
    pq.write_table(
        pa.table({"z": pa.FixedShapeTensorArray.from_numpy_ndarray(Z.numpy()), "y": Y.numpy()}),
        path := tmp_path / "t.parquet",
    )
    assert result("report", path, "--scores", "z")["nll"] == NLL
    result("apply", halving, path, "--scores", "z", "-o", tmp_path / "out.csv")
    assert result("report", tmp_path / "out.csv", "--scores", "z")["nll"] == NLL


@pytest.mark.parametrize("name", ["folder", "rows.parquet"])
def test_a_parquet_folder(name, halving, tmp_path):
    frame = pd.DataFrame({"z": S, "y": B, "day": np.arange(200) // 16})
    frame.to_parquet(folder := tmp_path / name, partition_cols=["day"], index=False)
    (folder / "README.md").touch()
    assert result("report", next(folder.glob("day=0/*")), "--scores", "z")["n_samples"] == 16
    fields = result("report", folder, "--scores", "z", "--by", "day")
    assert (fields["nll"], len(fields["segments"])) == (BINARY_NLL, 13)
    result("apply", halving, folder, "--scores", "z", "--write", "logits", "-o", tmp_path / "out.parquet")
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "out.parquet").calibrated_z, S / 2)


def test_lists_in_a_pt_file(tmp_path):
    torch.save({"logits": Z, "labels": Y.tolist(), "classes": ["a", "b", "c"]}, tmp_path / "both.pt")
    torch.save(Z.tolist(), tmp_path / "z.pt")
    torch.save(list(Y), tmp_path / "y.pt")
    assert result("report", tmp_path / "both.pt")["nll"] == NLL
    assert result("report", tmp_path / "z.pt", tmp_path / "y.pt")["nll"] == NLL


@pytest.mark.parametrize("source", ["in.parquet", "in.jsonl"])
def test_json_lines_are_written_as_valid_json(source, halving, tmp_path):
    row = {"z": [1.0, -math.inf, 3.0], "age": math.nan, "note": 'a "NaN'}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "in.parquet")
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    result("apply", halving, tmp_path / source, "--scores", "z", "--write", "logits", "-o", tmp_path / "out.jsonl")
    written = json.loads((tmp_path / "out.jsonl").read_text(), parse_constant=pytest.fail)
    assert (written["age"], written["note"], written["calibrated_z"]) == (
        None,
        'a "NaN',
        [0.5, -sys.float_info.max, 1.5],
    )


@pytest.mark.parametrize("name", ["o.npy.gz", "o.parquet.bz2"])
def test_only_text_is_compressed(name, halving, tmp_path):
    np.save(tmp_path / "z.npy", Z)
    assert "Only text can be compressed" in refusal("apply", halving, tmp_path / "z.npy", "-o", tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
@pytest.mark.parametrize("suffix", [".bz2", ".gz", ".zst"])
def test_a_full_disk_under_compression_is_a_message(suffix, halving, tmp_path):
    import resource

    pd.DataFrame({"z": torch.randn(3000)}).to_csv(tmp_path / "in.csv", index=False)
    command = ("apply", halving, tmp_path / "in.csv", "--scores", "z", "-o", out := tmp_path / f"out.csv{suffix}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = refusal(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (f"{out}: File too large" in message, out.exists()) == (True, False)
    result(*command)
    assert pa.input_stream(str(out)).read().count(b"\n") == 3001


def test_the_advice_on_labels_from_1_works(tmp_path):
    np.savez(tmp_path / "binary.npz", logits=S, labels=B + 1)
    assert "--positive 2" in refusal("report", tmp_path / "binary.npz")
    assert result("report", tmp_path / "binary.npz", "--positive", "2")["nll"] == BINARY_NLL
    np.save(tmp_path / "z.npy", Z)
    np.savetxt(tmp_path / "z.txt", Z)
    np.save(tmp_path / "y.npy", Y + 1)
    for scores in ("z.npy", "z.txt"):
        assert (
            result("fit", tmp_path / scores, tmp_path / "y.npy", "--classes", "1,2,3", "-o", tmp_path / "map")[
                "nll_before"
            ]
            == NLL
        )
