import gc
import math
import os
import random
from collections import Counter, defaultdict

import pytest

from tests.interpreter import use_interpreter
from tests.old_versions import skip_what_needs_newer_packages


def pytest_configure(config):
    if config.getoption("dist", "no") != "no":  # This process only hands tests out, and the workers wait for it.
        return
    if hasattr(config, "workerinput"):
        # The workers fill the cores. torch and NumPy read these on import, here and in the processes of a test.
        os.environ.update(MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import torch

    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
    if not torch.cuda.is_available():
        use_interpreter()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that live to the end, and each full garbage collection would visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    mark_most_of_each_sweep_slow(items)
    skip_what_needs_newer_packages(items)
    yield  # Here pytest selects by marker.
    if hasattr(config, "workerinput"):
        start_slow_tests_first(items, config.workerinput["workercount"])


def mark_most_of_each_sweep_slow(items):
    """Of n cases, the square root of n stay. They are drawn, since a stride could skip a back end, and never vary."""
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            sweeps[item.originalname, item.path].append(item)
    for (name, _), cases in sweeps.items():
        random.Random(name).shuffle(cases)
        for case in cases[math.isqrt(len(cases)) :]:
            case.add_marker("slow")


def start_slow_tests_first(items, n_workers):
    """Each worker begins with an equal run of the list. Slow tests head each run, so that none is left for the end."""
    slow, others, ordered = [], [], []
    for item in items:
        (slow if item.get_closest_marker("slow") and not item.get_closest_marker("sweep") else others).append(item)
    for worker in range(n_workers):
        ordered += slow[worker::n_workers]
        room = max(0, len(items) * (worker + 1) // n_workers - len(ordered))
        ordered, others = ordered + others[:room], others[room:]
    items[:] = ordered + others


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip. `-rs` names the tests."""
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.getreports("skipped"))
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason}", yellow=True)


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def without_prior(monkeypatch):
    """For figures that a release recorded from a few rows, when every T was the plain optimum."""
    monkeypatch.setattr("torchcal._fitting.shrinkage.SURE", 0)
