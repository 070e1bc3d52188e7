"""python -m benchmarks [--device cuda] [--against COMMIT] [SUITE ...]"""

import argparse
import importlib

from benchmarks.harness import describe_machine

SUITES = (
    "targets",
    "breadth",
    "temperature",
    "affine",
    "spline",
    "segments",
    "layer",
    "metrics",
    "binary",
    "callback",
    "scale",
    "tables",
    "hidden_states",
    "verdicts",
    "repairs",
    "error_bars",
    "quality",
    "few_labels",
    "intervals",
    "monitoring",
)
GPU_SUITES = ("bandwidth", "gpu")


def main():
    parser = argparse.ArgumentParser(description="Time torchcal beside its peers, and print Markdown tables.")
    every_suite = (*SUITES, *GPU_SUITES, "commit")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(every_suite)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--against", metavar="COMMIT", help="add the suite that has this commit of torchcal as its peer"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(every_suite):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    if "commit" in arguments.suites and arguments.against is None:
        parser.error("the suite commit needs --against")

    suites = arguments.suites or [*SUITES, *(GPU_SUITES if arguments.device.startswith("cuda") else ())]
    print(describe_machine(arguments.device))
    for suite in dict.fromkeys([*suites, *(["commit"] if arguments.against else [])]):
        print(f"\n## {suite}\n", flush=True)
        peer = [arguments.against] if suite == "commit" else []
        importlib.import_module(f"benchmarks.{suite}").main(arguments.device, *peer)


if __name__ == "__main__":
    main()
