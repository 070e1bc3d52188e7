"""Compiles the launches that the Triton back end would make, with no GPU, and prints their resource use as JSON.

It needs a process of its own, since the interpreter replaces kernels when they are defined.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchcal._data.layout import Contract
from torchcal._data.reader import Batch, Reader
from torchcal._kernels.triton import backend as triton_backend
from torchcal._kernels.triton import kernels as triton_kernels

TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int64: "*i64",
}


def inputs():
    """One input for each kind of tiling and each compile-time flag."""
    labels = torch.zeros(32, dtype=torch.int64)
    yield "2 classes, soft", torch.randn(32, 2), torch.full((32, 2), 0.5), torch.ones(32)
    yield "1,000 classes", torch.randn(32, 1000), labels, None
    yield "256,000 classes", torch.randn(32, 256_000).bfloat16(), labels, None
    yield "19 classes, class-major", torch.randn(19, 32).half().T, labels, torch.ones(32)
    yield "50,257 classes, float64", torch.randn(32, 50_257).double(), labels, None


class Compiler:
    def __init__(self, kernel, capability, results):
        self.kernel, self.capability, self.results = kernel, capability, results

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, num_warps, enable_fp_fusion, **constants):
        # Specialised as a launch would be: on a 1, and on multiples of 16.
        signature, attributes = {}, {}
        for position, (name, value) in enumerate(zip(self.kernel.arg_names, args, strict=False)):
            is_pointer = isinstance(value, torch.Tensor)
            if not is_pointer and value == 1:
                constants[name] = 1
                continue
            signature[name] = TYPES[value.dtype] if is_pointer else "i32"
            if is_pointer or value % 16 == 0:
                attributes[position,] = [["tt.divisibility", 16]]
        signature = {name: signature.get(name, "constexpr") for name in self.kernel.arg_names}
        source = ASTSource(self.kernel, signature, constants, attributes)
        options = {"num_warps": num_warps, "enable_fp_fusion": enable_fp_fusion}
        built = triton.compile(source, GPUTarget("cuda", self.capability, 32), options)
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder) / "kernel.cubin"
            cubin.write_bytes(built.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        registers, stack, local = map(int, re.search(r"REG:(\d+) STACK:(\d+).*LOCAL:(\d+)", usage).groups())
        vector_loads = bool(re.search(r"ld\.global[.\w:]*\.v4", built.asm["ptx"]))
        self.results[self.kernel.__name__] = {"registers": registers, "spilt": stack + local, "v4": vector_loads}


def main(capability):
    report = {}
    for name, logits, labels, weights in inputs():
        report[name] = {}
        kernels = {key: value for key, value in vars(triton_kernels).items() if key.endswith("_kernel")}
        compilers = {key: Compiler(kernel, capability, report[name]) for key, kernel in kernels.items()}
        triton_backend.kernels = SimpleNamespace(**compilers)
        triton_backend.correctness = lambda *_: None  # Nothing ran, so there are no predictions to look up.
        (block,) = Reader(Contract()).read(Batch(logits, labels, weights))
        triton_backend.temperature_sums(block, [0.5], True)
        triton_backend.vector_sums(block, torch.ones(block.width), torch.ones(block.width), True)
        triton_backend.row_scores(block, 0.5)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
