import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_without_spills(capability):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_kernels", str(capability)]
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert [len(kernels) for kernels in report.values()] == [4] * 5
    assert [(case, name) for case, kernels in report.items() for name, use in kernels.items() if use["spilt"]] == []
    assert report["1,000 classes"]["temperature_kernel"]["v4"]
    assert report["256,000 classes"]["temperature_kernel"]["v4"]
