"""python -m benchmarks [--device cuda] [SUITE ...]"""

import argparse
import importlib

from benchmarks.harness import describe_machine

SUITES = ("temperature", "affine", "metrics", "binary", "callback", "scale", "bandwidth")

parser = argparse.ArgumentParser(description="Time torchcal beside its peers, and print Markdown tables.")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"unknown suites: {', '.join(sorted(unknown))}")

print(describe_machine(arguments.device))
for suite in arguments.suites or SUITES:
    print(f"\n## {suite}\n", flush=True)
    importlib.import_module(f"benchmarks.{suite}").main(arguments.device)
