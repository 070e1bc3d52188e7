import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT

needs_cpu_build = pytest.mark.skipif(torch.version.cuda is not None, reason="the stand-in needs torch without CUDA")


@needs_cpu_build
def test_the_cuda_tests_pass_on_the_stand_in():
    pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "tests.stand_in_gpu",
        "tests/kernels/test_cuda.py",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed, 2 skipped" in done.stdout


@needs_cpu_build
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
    assert re.findall(r"^## (\w+)", done.stdout, re.MULTILINE) == ["bandwidth", "gpu", "layer", "callback"]
