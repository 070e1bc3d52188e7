"""Runs the CUDA tests and the GPU benchmarks from a checkout, installing nothing, and writes one report.

The report goes to gpu-report.md in the folder $OUT, by default out/. The time limits add up to under 9 minutes.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.harness import describe_machine, installed

ROOT = Path(__file__).resolve().parents[1]


def steps(device):
    """Each one's title, limit in seconds and arguments of `python -m`. The most telling come first."""
    workers = ["-n", "8"] if installed("xdist") else []
    tests = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *workers]
    benchmarks = ["benchmarks", "--device", device]
    return [
        ("Kernel bandwidth", 90, [*benchmarks, "bandwidth"]),
        ("CUDA tests", 90, [*tests, "tests/kernels/test_cuda.py"]),
        ("Fits, metrics and the layer", 80, [*benchmarks, "gpu", "layer"]),
        ("The callback, with deterministic=True", 50, [*benchmarks, "callback"]),
        ("Hidden states", 40, [*benchmarks, "hidden_states"]),
        ("Kernel tests", 160, [*tests, "tests/kernels/test_kernels.py"]),
    ]


def run(limit, arguments):
    try:
        done = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=limit,
        )
    except subprocess.TimeoutExpired as expired:
        return f"FAILED: stopped after {limit} s", expired.stdout or b""
    return "passed" if done.returncode == 0 else "FAILED", done.stdout


def main(device="cuda"):
    report = Path(os.environ.get("OUT", ROOT / "out")) / "gpu-report.md"
    report.parent.mkdir(parents=True, exist_ok=True)
    text, outcomes = f"# GPU check\n\n{describe_machine(device)}\n", []
    for title, limit, arguments in steps(device):
        outcome, output = run(limit, arguments)
        outcomes.append(outcome)
        text += f"\n## {title}: {outcome}\n\n```\n{output.decode(errors='replace')}```\n"
        report.write_text(text)
    print(f"{text}\nWritten to {report}")
    return int(any(outcome.startswith("FAILED") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main() if torch.cuda.is_available() else "The GPU check needs a CUDA device, and torch sees none.")
