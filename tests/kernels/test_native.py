"""What is particular to the C back end: threads, forks, memory safety, and doing without it."""

import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import torchcal
from tests.support import ROOT, reference_temperature, simulated
from torchcal import TemperatureScaler, VectorScaler, functional


def run(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def results(logits, labels):
    vector = VectorScaler().fit(logits, labels)
    ece = functional.calibration_error(logits, labels)
    return TemperatureScaler().fit(logits, labels).temperature, vector.result.nll_before, float(ece)


def test_it_is_the_default_on_a_cpu(monkeypatch):
    assert torchcal.backend() == torchcal.backend(torch.device("cpu")) == "native"
    monkeypatch.setenv("TORCHCAL_BACKEND", "torch")
    assert torchcal.backend() == "torch"


def test_torch_serves_where_it_was_not_built():
    code = """
import sys
sys.modules["torchcal._kernels.native._compiled"] = None
import os, pytest, torchcal
from tests.support import simulated
print(torchcal.backend(), torchcal.TemperatureScaler().fit(*simulated()).temperature)
os.environ["TORCHCAL_BACKEND"] = "native"
pytest.raises(RuntimeError, torchcal.backend).match("not installed")
"""
    name, temperature = run(code).split()
    assert (name, float(temperature)) == ("torch", pytest.approx(reference_temperature(*simulated()), rel=1e-6))


@pytest.mark.parametrize("shape", [(40_000, 7), (3000, 300)])
def test_sums_do_not_depend_on_the_threads(shape, request):
    from torchcal._core.block import Block
    from torchcal._kernels.native import backend

    block = Block(*simulated(*shape), torch.rand(shape[0], dtype=torch.float64), False, False, False)
    ones = torch.ones(shape[1])

    def sums(threads):
        torch.set_num_threads(threads)
        return backend.softmax_sums(block, (0.5, 1.0, 2.0), 3, 15).tolist(), backend.vector_sums(
            block, ones, ones, True
        ).tolist()

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    assert sums(1) == sums(2) == sums(5)


def test_python_threads_can_fit_side_by_side():
    inputs = [simulated(5000, 20 + 20 * index, seed=index) for index in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda rows: results(*rows), inputs)) == [results(*rows) for rows in inputs]


@pytest.mark.slow
def test_a_fit_in_a_forked_loader_worker_does_not_hang():
    """The parent's OpenMP team is running by then, and a child has none of its threads."""
    code = """
import json, torch, torchcal
from tests.support import simulated
from torchcal._core.block import Block
from torchcal._kernels.native import backend

torch.set_num_threads(2)
rows = simulated(20_000, 50)
block = Block(*rows, None, False, False, False)

def work(_):
    temperature = torchcal.TemperatureScaler().fit(*rows).temperature
    torch.set_num_threads(2)  # A worker starts with one.
    nll = backend.softmax_sums(block, (1.0,), 0, 0).tolist()[0][0]
    return temperature, nll

here = work(None)
loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=work, multiprocessing_context="fork", timeout=60)
print(json.dumps([here, *loader]))
"""
    here, there = json.loads(run(code))
    assert here == there


def test_denormals_are_not_left_flushed():
    TemperatureScaler().fit(*simulated(20_000, 50))
    assert (torch.full((100_000,), 1e-37) / 1000 > 0).all()
    assert math.ldexp(1, -1020) / 1024 > 0


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs GCC's AddressSanitizer")
@pytest.mark.slow
def test_ragged_shapes_and_strides_stay_inside_their_memory(tmp_path):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    sources, library = sorted((ROOT / "torchcal/_kernels/native").glob("*.c")), tmp_path / "_compiled.so"
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover", "-fPIC", "-shared"]
    subprocess.run(["gcc", *flags, f"-I{sysconfig.get_path('include')}", *sources, "-o", library], check=True)
    code = f"from tests.kernels.ragged_inputs import main; main({str(library)!r})"
    assert int(run(code, LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")) > 1000
