"""Kills a job at random moments, starts it again each time, and holds what it left to the promises."""

import collections
import contextlib
import json
import math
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


def rows_seen(logs):
    files = [logs / f"rows-{rank}" for rank in range(N_RANKS)]
    return [set(file.read_text().split()) if file.exists() else set() for file in files]


def run(start, root, logs, s3, n_rows=math.inf, seconds=600):
    """Kill it once its models have seen so many rows, or else so long into applying. Gives how long it applied for.

    Moments by the clock alone would mostly fall among the imports.
    """
    logs.mkdir()
    processes = start(root, logs, s3)

    def wait_until(is_due):
        while not (is_due() or (logs / "result").exists()) and any(map(is_running, processes)):
            time.sleep(0.002)

    wait_until((logs / "started").exists)
    processes += [child for process in processes for child in process.children()]
    wait_until(lambda: sum(map(len, rows_seen(logs))) >= n_rows or (logs / "applying").exists())
    began = time.monotonic()
    wait_until(lambda: not (logs / "applying").exists() or time.monotonic() - began > seconds)
    applied_for = time.monotonic() - began
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    while any(map(is_running, processes)):
        time.sleep(0.002)
    return applied_for


def check_kills(start, root, scratch, n_kills, s3=None):
    """A job that ends before its kill is checked, and a new one begun, until there have been so many kills."""
    draws = random.Random(n_kills)
    applied_for = run(start, f"{root}", scratch / "whole", s3)
    check_result(root, scratch / "whole")

    ends = collections.Counter()
    n_jobs = most_repeated = 0
    while ends["writing"] + ends["applying"] < n_kills:
        n_jobs += 1
        folder = f"{root}/job-{n_jobs}"
        if "://" not in folder:
            os.mkdir(folder)
        seen = [set() for _ in range(N_RANKS)]
        while ends["done"] < n_jobs:
            logs = scratch / f"run-{ends.total()}"
            moment = (draws.uniform(100, N_ROWS / 2), draws.uniform(0, 1.2 * applied_for))
            is_killed = ends["writing"] + ends["applying"] < n_kills
            run(start, folder, logs, s3, *(moment if is_killed else ()))
            assert is_killed or (logs / "result").exists()
            ends[phase_of(logs)] += 1
            for before, own in zip(seen, rows_seen(logs), strict=True):
                most_repeated = max(most_repeated, len(before & own))
                before |= own
        check_result(folder, logs)
    assert ends["writing"] > 0
    assert most_repeated <= ROWS_IN_A_SHARD
    print(f"Runs ended {dict(ends)}; a rank repeated at most {most_repeated} rows")


def phase_of(logs):
    if (logs / "result").exists():
        return "done"
    return "applying" if (logs / "applying").exists() else "writing"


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
