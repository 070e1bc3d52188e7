"""Fits on more logits than are held: time and memory as the rows grow tenfold. It writes 9 GB of temporary files."""

import tempfile
import warnings
from pathlib import Path

from benchmarks.harness import duration, overconfident, peak_memory, print_header, print_row, seconds_of
from torchcal import CalibrationWarning, TemperatureScaler, write_shards

ROWS, CLASSES = 4000, 1000


def stream(pool, n_batches):
    """Cycles through a few batches, so that making random numbers is not what is timed."""
    return (pool[number % len(pool)] for number in range(n_batches))


def fit(name, n_batches, data, device, **options):
    scaler = TemperatureScaler()
    with peak_memory() as peak:
        seconds = seconds_of(lambda: scaler.fit(data, device=device, **options), device)
    details = f"{scaler.result.mode}, {scaler.result.passes:.2f} passes", f"{scaler.temperature:.6f}"
    print_row(name, f"{n_batches * ROWS * CLASSES:.0e}", duration(seconds), f"{peak[0]:.0f}", *details)


def main(device="cpu"):
    warnings.filterwarnings("ignore", ".*are missing", CalibrationWarning)
    pool = [(z.half(), y) for z, y in (overconfident(ROWS, CLASSES, seed=seed) for seed in range(10))]
    print_header("source", "logits", "time", "peak host MB", "how", "T")
    fit("resident: each batch once", len(pool), pool, device)
    for n_batches in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            shards = write_shards(None, stream(pool, n_batches), Path(folder) / "logits")
            fit(f"{n_batches * ROWS * CLASSES * 2 / 1e9:g} GB of float16 shards", n_batches, shards, device)
            # A small set is still in the system's cache after writing, and a large one may not be.
            fit("the same, read again", n_batches, shards, device)
    for n_batches in (50, 500):
        fit('generator, `max_memory="200MB"`', n_batches, stream(pool, n_batches), device, max_memory="200MB")
