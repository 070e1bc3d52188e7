"""Makes the Triton back end's launches on a stub driver, and prints what their binaries hold as JSON.

It needs a process of its own, since the interpreter replaces kernels when they are defined.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchcal._core.block import Block
from torchcal._data.batch import Batch
from torchcal._data.reader import Reader
from torchcal._data.spec import Spec
from torchcal._fitting.grid import BIN_SCALES
from torchcal._kernels.triton import launches, maps

CALLS = {
    "temperature": lambda block: launches.softmax_sums(block, (0.5,), 1, 0),
    "with the unscaled NLL": lambda block: launches.softmax_sums(block, (0.5, 1.0), 1, 0),
    "probabilities": lambda block: launches.softmax_sums(replace(block, probs=True), (0.5, 1.0), 1, 0),
    "bins": lambda block: launches.softmax_sums(block, (1.0,), 0, 15),
    "one pass": lambda block: launches.softmax_sums(block, BIN_SCALES, len(BIN_SCALES), 15),
    "vector": lambda block: launches.vector_sums(block, torch.ones(block.width), torch.ones(block.width), True),
    "sigmoid": lambda block: [launches.sigmoid_sums(as_sigmoid(block), torch.ones(2, 8), beta) for beta in (0, 1)],
    "NLL and Brier score": lambda block: launches.raw_sums(block, -100, (1.0,), 0, 0, None),
    "curvature": lambda block: launches.curvature_sums(block, 0.5, True),
    "residuals": lambda block: launches.residual_sums(block, 0.5),
    "classwise": lambda block: launches.classwise_sums(block, 15),
    "checks": lambda block: [launches.check_rows(block.scores, block.labels, -100, (32,), reads) for reads in (0, 1)],
    "class weights": launches.class_weights,
    "sums by bin": lambda block: launches.sum_by_bin(block.labels[:, None], torch.ones(6, 32, 1).double(), 15),
    "divided": lambda block: maps.divided(block.scores, torch.ones(()).double(), True),
    "vector map": lambda block: maps.vector_mapped(block.scores, *torch.ones(2, block.width).double(), True, 500.0),
    "matrix": lambda block: block.width <= 1000 and matrix_calls(block),
}
INPUTS = {
    "10, float32": lambda: torch.randn(32, 10),
    "19, float16, class-major": lambda: torch.randn(19, 32).half().T,
    "1,000, float32": lambda: torch.randn(32, 1000),
    "1,000, bfloat16": lambda: torch.randn(32, 1000).bfloat16(),
    "2,000, float32": lambda: torch.randn(32, 2000),
    "50,257, bfloat16": lambda: torch.randn(32, 50_257).bfloat16(),
}


def matrix_calls(block):
    bias, weight = torch.ones(block.width).double(), torch.eye(block.width).double()
    launches.matrix_sums(block, bias, bias, weight, True)
    maps.matrix_mapped(block.scores, weight, bias, True, 500.0)


def as_sigmoid(block):
    scores = block.scores[:, :2].T.contiguous().T
    return Block(scores, (scores > 0).float(), None, True, False, False)


def instruction_counts(sass, n_classes, constants):
    """For each logit: in the loop over classes, and in all that a thread runs for a row."""
    lines = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    jumps = [(int(found[1], 16), address) for address, text in lines if (found := re.search(r"BRA.*0x(\w+)", text))]
    bodies = [[text for address, text in lines if start <= address <= end] for start, end in jumps if start < end]
    inner, *_, outer = sorted((body for body in bodies if any("EX2" in text for text in body)), key=len)
    at_once = constants["VECTORS"] * constants["VECTOR"]
    rounds = math.ceil(n_classes / (at_once * constants["LANES"]))
    return {
        "loop": len(inner) / at_once,
        "row": (len(outer) + (rounds - 1) * len(inner)) * constants["LANES"] / n_classes,
        "loads": sorted({re.search(r"LDG\S*", text)[0] for text in inner if "LDG" in text}),
        "barriers": sum("BAR" in text or "SHFL" in text for text in inner),
    }


class StubDriver:
    """Triton binds, specialises and compiles as on a GPU. Each capability is a device, and a launch only looks."""

    def __init__(self):
        self.capability, self.results, self.utils = None, [], self

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": 48 * 1024}

    def load_binary(self, name, cubin, shared, device):
        return name, cubin, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, cubin, *arguments):
            assert 0 < x < 2**31
            assert y == z == 1  # Those axes end at 65,535.
            self.describe(cubin, dict(zip(source.fn.arg_names, arguments[-len(source.fn.arg_names) :], strict=True)))

        return launch

    def describe(self, cubin, arguments):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "kernel.cubin"
            path.write_bytes(cubin)
            tools = {"NVDISASM_PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", path]
            dump = subprocess.check_output(command, text=True, env=tools)
        registers, stack, local = map(int, re.search(r"REG:(\d+) STACK:(\d+).*LOCAL:(\d+)", dump).groups())
        counts = instruction_counts(dump, arguments["n_classes"], arguments) if "LANES" in arguments else {}
        self.results.append({"registers": registers, "spilt": stack + local, **counts})


def main(capability, *names):
    """A name such as "10, float32@80" is compiled for a capability of its own."""
    report, driver = {}, StubDriver()
    triton.runtime.driver.set_active(driver)
    for name, _, own in (name.partition("@") for name in names or INPUTS):
        driver.capability = int(own or capability)
        (block,) = Reader(Spec()).read(Batch(INPUTS[name](), torch.zeros(32, dtype=torch.int64)))
        for call, launch in CALLS.items():
            launch(block)
            report.setdefault(name, {})[call], driver.results = driver.results, []
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
