import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT

needs_cpu_build = pytest.mark.skipif(torch.version.cuda is not None, reason="the stand-in needs torch without CUDA")
A_FEW = "waits_are_seen or host_to_device or (fits_equal_the_cpus and Temperature) or (update_waits and ece)"


@needs_cpu_build
@pytest.mark.parametrize(
    ("selection", "outcome"),
    [
        pytest.param(A_FEW, r" passed, \d+ deselected", id="a few"),
        pytest.param(f"not ({A_FEW})", " passed, 2 skipped", id="the others", marks=pytest.mark.slow),
    ],
)
def test_the_cuda_tests_pass_on_the_stand_in(selection, outcome):
    pytest.importorskip("triton")
    options = ["-q", "--tb=short", "-p", "tests.stand_in_gpu", "-k", selection]
    command = [sys.executable, "-m", "pytest", *options, "tests/kernels/test_cuda.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(outcome, done.stdout)


@needs_cpu_build
@pytest.mark.slow
def test_the_benchmarks_of_the_gpu_check_run_on_the_stand_in():
    """Chances to run them on a real GPU are too rare to spend on a typing error."""
    pytest.importorskip("triton")
    code = """
import runpy, sys
from tests.stand_in_gpu import install
install()
from benchmarks.gpu_check import steps
for _, _, (module, *arguments) in steps("cuda"):
    if module == "benchmarks":
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__")
"""
    environment = os.environ | {"BENCH_SHRINK": "1000"}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^## (\w+)", done.stdout, re.MULTILINE) == [
        "bandwidth",
        "gpu",
        "layer",
        "callback",
        "hidden_states",
    ]
