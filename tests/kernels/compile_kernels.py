"""Compiles the launches that the Triton back end would make, with no GPU, and prints what their binaries hold as JSON.

It needs a process of its own, since the interpreter replaces kernels when they are defined.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchcal._data.reader import Batch, Reader
from torchcal._data.spec import Spec
from torchcal._kernels.triton import launches
from torchcal._measures.scorecard import BIN_SCALES

TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int64: "*i64",
}
CALLS = {
    "temperature": lambda block: launches.softmax_sums(block, (0.5,), 1, 0),
    "with the unscaled NLL": lambda block: launches.softmax_sums(block, (0.5, 1.0), 1, 0),
    "bins": lambda block: launches.softmax_sums(block, (1.0,), 0, 15),
    "one pass": lambda block: launches.softmax_sums(block, BIN_SCALES, len(BIN_SCALES), 15),
    "vector": lambda block: launches.vector_sums(block, torch.ones(block.width), torch.ones(block.width), True),
}
INPUTS = {
    "10, float32": lambda: torch.randn(32, 10),
    "19, float16, class-major": lambda: torch.randn(19, 32).half().T,
    "1,000, float32": lambda: torch.randn(32, 1000),
    "1,000, bfloat16": lambda: torch.randn(32, 1000).bfloat16(),
    "50,257, bfloat16": lambda: torch.randn(32, 50_257).bfloat16(),
}


def specialised(kernel, args, constants):
    """As a launch would be: on a 1 and on multiples of 16, unless the kernel declines."""
    signature, attributes = {}, {}
    for position, (parameter, value) in enumerate(zip(kernel.params, args, strict=False)):
        is_pointer, name = isinstance(value, torch.Tensor), parameter.name
        if not is_pointer and value == 1 and not parameter.do_not_specialize:
            constants[name] = 1
            continue
        signature[name] = TYPES[value.dtype] if is_pointer else "i32"
        declines = parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
        if (value.data_ptr() if is_pointer else value) % 16 == 0 and not declines:
            attributes[position,] = [["tt.divisibility", 16]]
    return ASTSource(
        kernel, {name: signature.get(name, "constexpr") for name in kernel.arg_names}, constants, attributes
    )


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


class Compiler:
    def __init__(self, kernel, capability, results):
        self.kernel, self.capability, self.results = kernel, capability, results

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, num_warps, enable_fp_fusion, **constants):
        options = {"num_warps": num_warps, "enable_fp_fusion": enable_fp_fusion}
        source = specialised(self.kernel, args, constants)
        built = triton.compile(source, GPUTarget("cuda", self.capability, 32), options)
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder) / "kernel.cubin"
            cubin.write_bytes(built.asm["cubin"])
            tools = {"NVDISASM_PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin]
            dump = subprocess.check_output(command, text=True, env=tools)
        registers, stack, local = map(int, re.search(r"REG:(\d+) STACK:(\d+).*LOCAL:(\d+)", dump).groups())
        counts = instruction_counts(dump, args[2], constants) if "LANES" in constants else {}
        self.results.append({"registers": registers, "spilt": stack + local, **counts})


def main(capability, *names):
    """A name such as "10, float32@80" is compiled for a capability of its own."""
    report, results, compilers = {}, [], []
    for name in ("softmax_kernel", "vector_rows_kernel", "vector_columns_kernel"):
        setattr(launches, name, Compiler(getattr(launches, name), int(capability), results))
        compilers.append(getattr(launches, name))
    for name, _, own in (name.partition("@") for name in names or INPUTS):
        for compiler in compilers:
            compiler.capability = int(own or capability)
        (block,) = Reader(Spec()).read(Batch(INPUTS[name](), torch.zeros(32, dtype=torch.int64)))
        for call, launch in CALLS.items():
            launch(block)
            report.setdefault(name, {})[call], results[:] = list(results), []
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
