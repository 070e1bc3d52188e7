"""Parquet in and out, as DuckDB, pandas and pyarrow write and read it."""

import datetime

import duckdb
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import torchcal
from tests.cli_support import refusal, refused_as, result
from tests.jobs.support import files_under, name_of, rows, stray_files
from tests.support import flattened, reference_temperature, refused, simulated_binary
from torchcal import PlattScaler, SegmentScaler, Shards, TemperatureScaler, apply_to_shards
from torchcal._storage import parquet

N = 3000
_, LOGITS, LABELS = rows(N)
T = reference_temperature(LOGITS, LABELS)
ZIPS = ["02134", "a b/c", None] * (N // 3)
TABLE = pa.table(
    {
        "id": list(map(name_of, range(N))),
        "logits": pa.array(LOGITS.tolist(), pa.list_(pa.float32())),
        "labels": LABELS.numpy(),
        "zip": ZIPS,
        "seen": pd.date_range("2020-01-01", periods=N, freq="h"),
        "more": [{"n": row, "tags": ["x"] * (row % 3)} for row in range(N)],
    }
)


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 10_000)


def sql(query):
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as database:
        database.register("source", TABLE)
        return database.execute(query).to_arrow_table()


def by_duckdb(folder):
    sql(f"COPY source TO '{folder}' (FORMAT parquet, PARTITION_BY (zip), COMPRESSION zstd)")
    return folder


def read_by_duckdb(folder):
    return sql(f"FROM read_parquet('{folder}/**/*.parquet', hive_types={{'zip': VARCHAR}}) ORDER BY seen")


def saved(tmp_path, **columns):
    pq.write_table(pa.table(columns), tmp_path / "val.parquet")
    return tmp_path / "val.parquet"


@pytest.mark.parametrize("max_memory", [None, "20kB"])
def test_the_whole_job_on_what_duckdb_wrote(root, tmp_path_factory, max_memory):
    local = tmp_path_factory.mktemp("duckdb")
    system, there = fsspec.url_to_fs(root)
    system.put(str(by_duckdb(local / "source")), f"{there}/source", recursive=True)
    scaler = TemperatureScaler().fit(f"{root}/source", max_memory=max_memory)
    assert scaler.temperature == pytest.approx(T, rel=1e-6)

    written = apply_to_shards(scaler, f"{root}/source", f"{root}/out", probabilities=True)
    assert set(files_under(f"{root}/out")) == {"_manifest.json", *files_under(f"{root}/source")}
    assert float(torchcal.functional.nll(written)) == pytest.approx(scaler.result.nll_after, rel=1e-5)
    system.get(f"{there}/out", str(local / "out"), recursive=True)
    found, source = read_by_duckdb(local / "out"), read_by_duckdb(local / "source")
    assert found.drop_columns("probs") == source.drop_columns("logits")
    torch.testing.assert_close(torch.tensor(found["probs"].to_pylist()), (LOGITS / scaler.temperature).softmax(1))


def test_segments_come_from_columns_and_partitions(tmp_path):
    source = by_duckdb(tmp_path / "source")
    order = np.argsort([0, 2, 1] * (N // 3), kind="stable")
    by = {"zip": np.array(ZIPS, dtype=object)[order]}
    found, expected = torchcal.report(source, by="zip"), torchcal.report(LOGITS[order], LABELS[order], by=by)
    assert len(found.segments) == 3
    assert flattened(found.to_dict()["segments"]) == pytest.approx(flattened(expected.to_dict()["segments"]))

    logits = LOGITS * torch.tensor([1.0, 3.0, 1.0] * (N // 3))[:, None]
    table = TABLE.set_column(1, "logits", pa.array(logits.tolist(), pa.list_(pa.float32())))
    pq.write_to_dataset(table, tmp_path / "shifted", ["zip"])
    scaler = SegmentScaler(base=TemperatureScaler()).fit(tmp_path / "shifted", by=["zip"], groups="id")
    assert {effect.segment for effect in scaler.effects} == {"02134", "a b/c", ""}
    apply_to_shards(scaler, tmp_path / "shifted", tmp_path / "out")
    found = torch.tensor(read_by_duckdb(tmp_path / "out")["logits"].to_pylist())
    torch.testing.assert_close(found, scaler(logits, by=ZIPS))
    with pytest.raises(ValueError, match="no column or array named 'city'"):
        torchcal.report(source, by="city")


COLUMNS = {
    "doubles": pa.array(LOGITS.tolist()),
    "fixed": pa.FixedSizeListArray.from_arrays(LOGITS.flatten().numpy(), 6),
    "large": pa.array(LOGITS.tolist(), pa.large_list(pa.float32())),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(LOGITS.numpy()),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_each_kind_of_list(tmp_path, kind):
    file = saved(tmp_path, LOGITS=COLUMNS[kind], Label=LABELS.int().numpy())
    assert TemperatureScaler().fit(file).temperature == pytest.approx(T, rel=1e-6)
    apply_to_shards(TemperatureScaler(temperature=2), file, tmp_path / "out")
    found = pq.read_table(tmp_path / "out")
    assert found.column_names == ["logits", "Label"]
    assert torch.equal(torch.tensor(found["logits"].to_pylist()), LOGITS / 2)


def test_tokens_class_names_weights_and_labels_apart(tmp_path):
    tokens = saved(tmp_path, logits=LOGITS.view(-1, 10, 6).tolist(), labels=LABELS.view(-1, 10).tolist())
    assert TemperatureScaler().fit(tokens).temperature == pytest.approx(T, rel=1e-6)
    assert TemperatureScaler().fit(saved(tmp_path, logits=COLUMNS["fixed"]), LABELS).temperature == pytest.approx(T)

    classes, weights = list("fedcba"), torch.rand(N)
    names = pd.Categorical([classes[label] for label in LABELS])
    file = saved(tmp_path, logits=COLUMNS["fixed"], labels=names, weights=weights.numpy())
    expected = TemperatureScaler().fit(LOGITS, LABELS, weights=weights).temperature
    assert TemperatureScaler().fit(file, classes=classes).temperature == pytest.approx(expected, rel=1e-6)
    with pytest.raises(TypeError, match="classes="):
        TemperatureScaler().fit(file)


def test_one_score_in_columns_of_your_own_keeps_the_index_of_pandas(tmp_path):
    margins, labels = simulated_binary(N)
    frame = pd.DataFrame({"ctr": margins.sigmoid().numpy(), "clicked": labels.bool().numpy()}, index=range(7, N + 7))
    frame.to_parquet(tmp_path / "val.parquet")
    with pytest.raises(ValueError, match="scores="):
        PlattScaler().fit(tmp_path / "val.parquet")
    shards = Shards(tmp_path / "val.parquet", scores="ctr", labels="clicked")
    scaler = PlattScaler(inputs="probs").fit(shards)
    written = apply_to_shards(scaler, shards, tmp_path / "out", probabilities=True)
    found = pd.read_parquet(tmp_path / "out")
    pd.testing.assert_frame_equal(found[["ctr", "clicked"]], frame)
    expected = PlattScaler(inputs="probs").fit(margins.sigmoid(), labels).predict_proba(margins.sigmoid())
    torch.testing.assert_close(torch.tensor(found["probs"].to_numpy()), expected)
    assert float(torchcal.functional.nll(written)) == pytest.approx(scaler.result.nll_after, rel=1e-4)


@pytest.mark.parametrize(
    ("row", "words"),
    [(None, "no value in row 2500"), ([1.0, None] * 3, "no value in row 2500"), ([1.0], "another length in row 2500")],
)
def test_a_bad_row_is_named(tmp_path, row, words):
    lists = LOGITS.tolist()
    lists[2500] = row
    file = saved(tmp_path, logits=lists, labels=LABELS.numpy())
    with refused("bad_rows", words):
        TemperatureScaler().fit(file)
    with refused("bad_rows", words):
        apply_to_shards(TemperatureScaler(temperature=2), file, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_is_unclear_or_damaged_is_refused(tmp_path):
    file = saved(tmp_path, logits=COLUMNS["fixed"], probs=LOGITS.softmax(1).tolist(), labels=LABELS.numpy())
    with refused("unclear_key", "scores="):
        TemperatureScaler().fit(file)
    scaler = TemperatureScaler().fit(Shards(file, scores="probs"))
    assert scaler.temperature == pytest.approx(T, rel=1e-5)
    with refused("would_overwrite", "'logits'"):
        apply_to_shards(scaler, Shards(file, scores="probs"), tmp_path / "out")

    source = by_duckdb(tmp_path / "source")
    (source / "_delta_log").mkdir()
    with refused("stray_file", "Delta"):
        Shards(source)
    file.write_bytes(file.read_bytes()[:-20])
    with refused("damaged", "val.parquet"):
        TemperatureScaler().fit(file)


def test_a_folder_as_spark_leaves_it(tmp_path):
    source = tmp_path / "source"
    (source / "_temporary").mkdir(parents=True)
    table = TABLE.replace_schema_metadata({"org.apache.spark.sql.parquet.row.metadata": "the old columns"})
    for name, part in {
        "part-0": table[:0],
        "part-1": table[:900],
        "part-2": table[900:],
        "_temporary/a": table,
    }.items():
        pq.write_table(part, source / f"{name}.snappy.parquet", use_deprecated_int96_timestamps=True)
    (source / "_SUCCESS").touch()
    (source / ".part-1.snappy.parquet.crc").write_bytes(b"crc")
    scaler = TemperatureScaler().fit(source)
    assert (scaler.result.n_samples, scaler.temperature) == (N, pytest.approx(T, rel=1e-6))
    file = pq.ParquetFile(apply_to_shards(scaler, source, tmp_path / "out", probabilities=True).files[0])
    assert not any(b"spark" in key for key in file.metadata.metadata)
    assert "INT96" in [column.physical_type for column in file.schema]


def test_links_hidden_folders_and_the_year_9999(tmp_path):
    last_day = datetime.datetime(9999, 12, 31)
    table = TABLE.select(["logits", "labels"]).append_column("until", pa.array([last_day] * N))
    for folder in ("source/_day=1", "elsewhere", "source/_temporary"):
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(table, tmp_path / folder / "a.parquet", use_deprecated_int96_timestamps=True)
    (tmp_path / "source" / "_day=2").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "source" / "again").symlink_to(tmp_path / "source")
    assert len(apply_to_shards(TemperatureScaler(temperature=2), tmp_path / "source", tmp_path / "out").files) == 2
    assert sql(f"SELECT DISTINCT until FROM '{tmp_path}/out/*/*.parquet'")["until"].to_pylist() == [last_day]
    (tmp_path / "source" / "again").unlink()
    assert len(Shards(tmp_path / "source" / "**" / "*.parquet").files) == 2


def test_the_command_line_streams_the_usual_columns_and_writes_parquet_again(tmp_path):
    source, saved = by_duckdb(tmp_path / "source"), tmp_path / "scaler.safetensors"
    assert result("report", source, "--by", "zip")["temperature"] == pytest.approx(T, rel=1e-6)
    result("fit", source, "-o", saved)
    assert result("apply", saved, source, "-o", tmp_path / "out")["n_rows"] == N
    found = read_by_duckdb(tmp_path / "out")
    torch.testing.assert_close(torch.tensor(found["probs"].to_pylist()), (LOGITS / T).softmax(1))
    assert found["id"] == TABLE["id"].cast(found["id"].type)
    assert "from Python" in refusal("report", "memory://set")


def test_a_stopped_job_goes_on_and_no_reader_of_ours_takes_its_half(tmp_path):
    source, out = by_duckdb(tmp_path / "source"), tmp_path / "all" / "out"
    out.parent.mkdir()
    last = Shards(source).files[-1]
    whole = last.read_bytes()
    last.write_bytes(whole[:-20])
    scaler = TemperatureScaler(temperature=2)
    with refused("damaged"):
        apply_to_shards(scaler, source, out)
    for path in (out, out.parent):
        with refused("damaged", "unfinished"):
            Shards(path)
    assert "unfinished" in refused_as("damaged", "report", out, "--scores", "logits")

    finished = {file: file.stat().st_mtime_ns for file in out.rglob("*.parquet")}
    last.write_bytes(whole)
    apply_to_shards(scaler, source, out)
    assert (len(finished), stray_files(out)) == (2, set())
    assert all(file.stat().st_mtime_ns == time for file, time in finished.items())
    assert torch.equal(torch.tensor(read_by_duckdb(out)["logits"].to_pylist()), LOGITS / 2)
