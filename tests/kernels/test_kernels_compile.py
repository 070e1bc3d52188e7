import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT


def compiled(capability, *inputs):
    pytest.importorskip("torchcal._kernels.triton", exc_type=ImportError)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_kernels", str(capability), *inputs]
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    for calls in report.values():
        assert [[kernel["spilt"] for kernel in kernels] for kernels in calls.values()] == [[0], [0], [0], [0], [0, 0]]
    return report


@pytest.mark.parametrize(("capability", "name"), [(80, "19, float16, class-major"), (90, "10, float32")])
def test_every_kernel_compiles_without_spills(capability, name):
    assert list(compiled(capability, name)) == [name]


@pytest.mark.parametrize("name", ["1,000, float32", "1,000, bfloat16", "50,257, bfloat16"])
def test_the_temperature_kernel_is_lean_enough_to_be_bound_by_bandwidth(name):
    calls = compiled(90, name)[name]
    for call in ("temperature", "with the unscaled NLL", "bins"):
        (kernel,) = calls[call]
        assert 10 < kernel["loop"] <= 22
        assert kernel["row"] <= 22 or "50,257" in name
        assert (kernel["loads"], kernel["barriers"]) == (["LDG.E.128"], 0)
