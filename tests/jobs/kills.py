"""Kills a job at random moments, starts it again each time, and holds what it left to the promises."""

import contextlib
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tests.jobs import killed_job
from tests.jobs.killed_job import N_RANKS, N_ROWS, ROWS_IN_A_SHARD
from tests.jobs.support import in_order_of_ids, name_of, rows, stored, stray_files
from tests.support import ROOT, reference_temperature


def forked(root, logs, s3):
    """Ranks that start in a moment, since one server process has imported torch for all of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.jobs.killed_job", "torchcal._jobs.apply", "torchcal._jobs.write", "s3fs"])
    ranks = [context.Process(target=killed_job.forked_rank, args=(rank, root, logs, s3)) for rank in range(N_RANKS)]
    for rank in ranks:
        rank.start()
    return [psutil.Process(rank.pid) for rank in ranks]


def under_torchrun(root, logs, s3):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={N_RANKS}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "FSSPEC_S3": json.dumps(s3), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, "-m", "tests.jobs.killed_job", root, str(logs)]
    return [psutil.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL)]


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def run(start, root, logs, s3, seconds=600):
    """Gives the seconds that it worked for, and the rows that each rank's model saw."""
    logs.mkdir()
    processes = start(root, logs, s3)
    while not (logs / "started").exists():
        assert all(map(is_running, processes))
        time.sleep(0.002)
    processes += [child for process in processes for child in process.children()]
    began = time.monotonic()
    while time.monotonic() - began < seconds and not (logs / "result").exists() and any(map(is_running, processes)):
        time.sleep(0.002)
    worked = time.monotonic() - began
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    while any(map(is_running, processes)):
        time.sleep(0.002)
    files = [logs / f"rows-{rank}" for rank in range(N_RANKS)]
    return worked, [set(file.read_text().split()) if file.exists() else set() for file in files]


def check_kills(start, root, scratch, n_kills, s3=None):
    """A job that ends before its kill is checked, and a new one begun, until there have been so many kills."""
    draws = random.Random(n_kills)
    whole, _ = run(start, f"{root}", scratch / "whole", s3)
    check_result(root, scratch / "whole")

    n_runs = n_jobs = most_repeated = 0
    while n_kills:
        n_jobs += 1
        folder = f"{root}/job-{n_jobs}"
        if "://" not in folder:
            os.mkdir(folder)
        seen = [set() for _ in range(N_RANKS)]
        is_done = False
        while not is_done:
            n_runs += 1
            logs = scratch / f"run-{n_runs}"
            _, now = run(start, folder, logs, s3, draws.uniform(0, 0.7 * whole) if n_kills else 600)
            is_done = (logs / "result").exists()
            assert is_done or n_kills
            n_kills -= not is_done
            for before, own in zip(seen, now, strict=True):
                most_repeated = max(most_repeated, len(before & own))
                before |= own
        check_result(folder, logs)
    assert most_repeated <= ROWS_IN_A_SHARD
    print(f"{n_runs} runs of {n_jobs} jobs; a rank repeated at most {most_repeated} rows")


def check_result(root, logs):
    _, logits, labels = rows(N_ROWS)
    temperature, n_rows = json.loads((logs / "result").read_text())
    assert (temperature, n_rows) == (pytest.approx(reference_temperature(logits, labels), rel=1e-6), N_ROWS)
    for name, expected in (("raw", logits), ("calibrated", logits / temperature)):
        found = in_order_of_ids(stored(f"{root}/{name}"))
        assert found["ids"] == list(map(name_of, range(N_ROWS)))
        assert torch.equal(found["labels"], labels)
        torch.testing.assert_close(found["logits"], expected)
        assert stray_files(f"{root}/{name}") == set()
