"""Runs the CUDA tests and the GPU benchmarks from a checkout, installing nothing, and writes one report.

The report goes to gpu-report.md in the folder $OUT, by default out/. The time limits add up to under 8 minutes.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.harness import describe_machine, installed

ROOT = Path(__file__).resolve().parents[1]


def steps(device):
    workers = ["-n", "8"] if installed("xdist") else []
    tests = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *workers]
    benchmarks = ["benchmarks", "--device", device]
    return [
        ("CUDA tests", 90, [*tests, "tests/kernels/test_cuda.py"]),
        ("Kernel tests", 170, [*tests, "tests/kernels/test_kernels.py"]),
        ("Kernel bandwidth", 50, [*benchmarks, "bandwidth"]),
        ("Fits and metrics", 150, [*benchmarks, "temperature", "metrics"]),
    ]


def run(limit, arguments):
    try:
        done = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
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
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main() if torch.cuda.is_available() else "The GPU check needs a CUDA device, and torch sees none.")
