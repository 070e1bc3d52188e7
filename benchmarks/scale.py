"""Jobs on more logits than are held, each beside the plain reading or copying of its bytes. It needs 20 GB of disk."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from benchmarks.harness import SHRINK, duration, overconfident, peak_memory, print_header, print_row, rows, seconds_of
from torchcal import CalibrationWarning, TemperatureScaler, apply_to_shards, write_shards

ROWS, CLASSES = rows(4000), 1000
N_BATCHES = max(10, 500 // SHRINK)
"""8 GB of float32."""
N_PARQUET_FILES = max(2, 64 // SHRINK)
"""Of 8 batches each, which is 8 GB too."""


def stream(pool, n_batches):
    """Cycles through a few batches, so that making random numbers is not what is timed."""
    return (pool[number % len(pool)] for number in range(n_batches))


def timed(call, before=lambda: None, repeats=3):
    """The least time, and the most memory."""
    runs = []
    for _ in range(repeats):
        before()
        with peak_memory() as peak:
            seconds = seconds_of(call)
        runs.append((seconds, peak[0]))
    return min(seconds for seconds, _ in runs), max(megabytes for _, megabytes in runs)


def compare(name, call, baseline_name, baseline, target, **options):
    ours, megabytes = timed(call, **options)
    theirs, _ = timed(baseline, **options)
    cells = duration(ours), f"{megabytes:.0f}", baseline_name, duration(theirs), f"{ours / theirs:.2f}", target
    print_row(name, *cells)


def read(folder):
    buffer = bytearray(2**20)
    for file in folder.iterdir():
        with file.open("rb", buffering=0) as content:
            while content.readinto(buffer):
                pass


def forget(folder):
    """Drop its files from the system's cache."""
    for file in folder.iterdir():
        with file.open("rb") as content:
            os.posix_fadvise(content.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def clear(*folders):
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def shard_jobs(pool, source, out, device):
    write_shards(None, stream(pool, N_BATCHES), source)
    scaler = TemperatureScaler()

    def fit():
        scaler.fit(source, device=device)

    def apply():
        apply_to_shards(scaler, source, out, device=device)

    def copy():
        shutil.copytree(source, out)

    compare("fit, from the cache", fit, "a plain read", lambda: read(source), 1.5)
    if hasattr(os, "posix_fadvise"):
        compare("fit, from the disk", fit, "a plain read", lambda: read(source), 1.5, before=lambda: forget(source))
    compare("apply", apply, "a plain copy, not synced", copy, 1.5, before=lambda: clear(out), repeats=2)


def as_table(logits, labels):
    lists = pa.FixedSizeListArray.from_arrays(logits.flatten().numpy(), CLASSES).cast(pa.list_(pa.float32()))
    return pa.table({"logits": lists, "labels": labels.numpy()})


def parquet_jobs(pool, source, out, device):
    source.mkdir()
    pa.parquet.write_table(pa.concat_tables(as_table(*batch) for batch in stream(pool, 8)), source / "0.parquet")
    for number in range(1, N_PARQUET_FILES):
        shutil.copy(source / "0.parquet", source / f"{number}.parquet")
    scaler = TemperatureScaler()

    def scan():
        for _ in pa.dataset.dataset(source).to_batches():
            pass

    def apply():
        apply_to_shards(scaler, source, out, device=device)

    def rewrite():
        options = pa.dataset.ParquetFileFormat().make_write_options(use_dictionary=False)
        pa.dataset.write_dataset(pa.dataset.dataset(source), out, format="parquet", file_options=options)

    compare("fit from Parquet", lambda: scaler.fit(source, device=device), "pyarrow's scan", scan, 1.5, repeats=2)
    compare("apply to Parquet", apply, "pyarrow's scan and write", rewrite, 1.5, before=lambda: clear(out), repeats=1)


def many_shards(pool, source, out, device):
    """Shards so small that only the cost of each file is left."""
    batch = overconfident(64, 10)

    def job(n_shards):
        shards = write_shards(None, stream([batch], n_shards), source, shard_size=1)
        apply_to_shards(TemperatureScaler(penalty=0).fit(shards, device=device), shards, out, device=device)

    few = max(2, 300 // SHRINK)
    name = f"write, fit and apply on {10 * few:,} shards"
    compare(name, lambda: job(10 * few), f"on {few}", lambda: job(few), 10, before=lambda: clear(source, out))


def one_pass(pool, source, out, device):
    def fit(batches):
        TemperatureScaler().fit(batches, device=device, max_memory="200MB")

    batches = list(stream(pool, N_BATCHES))
    compare("one pass over a generator", lambda: fit(iter(batches)), "a list of them", lambda: fit(batches), "")


def main(device="cpu", parts=(shard_jobs, parquet_jobs, many_shards, one_pass)):
    warnings.simplefilter("ignore", CalibrationWarning)
    pool = [overconfident(ROWS, CLASSES, seed=seed) for seed in range(10)]
    print_header("job", "time", "peak host MB", "baseline", "its time", "ratio", "target")
    for part in parts:
        with tempfile.TemporaryDirectory() as scratch:
            part(pool, Path(scratch, "source"), Path(scratch, "out"), device)
