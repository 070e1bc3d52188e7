"""This checkout beside any commit of torchcal. Each runs in a process of its own, and they take turns."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torchcal
from benchmarks.cases import CASES
from benchmarks.harness import duration, median_seconds, peak_memory, print_header, print_row

ROOT = Path(__file__).resolve().parents[1]
ROUNDS, MOST_SECONDS = 9, 15


def serve(name, device, home):
    """Print the result and the peak memory of a first call, then a time for each line that comes in."""
    assert Path(torchcal.__file__).is_relative_to(home), f"imported {torchcal.__file__}"
    call = CASES[name](device)
    with peak_memory(device) as peak:
        value = float(call())
    print(json.dumps([value, peak[0]]), flush=True)
    for _ in sys.stdin:
        print(median_seconds(call, device, budget=0.2), flush=True)


def start(name, device, home):
    # Without -P the working directory, and so this checkout's torchcal, would come first.
    command = [sys.executable, "-P", "-m", "benchmarks.commit", name, device, home]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(home), str(ROOT)])}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def compare_on(name, device, theirs):
    with contextlib.ExitStack() as stack:
        workers, firsts, times = [], [], ([], [])
        for home in (ROOT, theirs):
            workers.append(stack.enter_context(start(name, device, home)))
            firsts.append(json.loads(workers[-1].stdout.readline()))
        while len(times[0]) < ROUNDS and sum(map(sum, times)) < MOST_SECONDS:
            for worker, found in zip(workers, times, strict=True):
                print(file=worker.stdin, flush=True)
                found.append(float(worker.stdout.readline()))
    ratio = statistics.median(then / now for now, then in zip(*times, strict=True))
    (value, peak), (their_value, their_peak) = firsts
    shown = (duration(statistics.median(found)) for found in times)
    print_row(name, *shown, f"{ratio:.3g}", f"{peak:.0f}, {their_peak:.0f}", f"{abs(value / their_value - 1):.0e}")


def main(device, commit):
    with tempfile.TemporaryDirectory() as folder:
        source, theirs = Path(folder, "source.tar"), Path(folder, "installed")
        subprocess.run(["git", "archive", "--prefix=source/", "--output", source, commit], cwd=ROOT, check=True)
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", theirs, source], check=True
        )
        print_header("case", "now", commit, "over now", "the two peaks, MB", "results differ by")
        for name in CASES:
            compare_on(name, device, theirs)


if __name__ == "__main__":
    serve(*sys.argv[1:])
