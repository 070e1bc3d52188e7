"""Counts the collectives of each step of a large job, and the bytes that one rank puts into them.

    python -m benchmarks.collectives

One gloo rank makes the same calls as each of a thousand would. The job runs at two sizes, which tells the fixed bytes
from those of each shard.
"""

import contextlib
import pickle
import tempfile
import warnings
from unittest import mock

import torch.distributed as dist

import torchcal
from benchmarks.harness import overconfident, print_header, print_row

FEW, MANY = 50, 150
"""Shards of 1,000 x 1,000. Samples of rows have reached their full size at the first."""


@contextlib.contextmanager
def counting():
    """Gives a list that gets the kind and the bytes of each collective."""
    calls = []

    def counted(name, size_of):
        real = getattr(dist, name)

        def call(*args, **kwargs):
            calls.append((name, size_of(*args)))
            return real(*args, **kwargs)

        return mock.patch.object(dist, name, call)

    with (
        counted("all_gather_object", lambda _, own: len(pickle.dumps(own))),
        counted("broadcast_object_list", lambda message: len(pickle.dumps(message))),
        counted("all_reduce", lambda sums: sums.nbytes),
    ):
        yield calls


def counts_of_job(n_shards):
    ranks = {"process_group": dist.group.WORLD}
    batches = [overconfident(1000, 1000, seed=seed, class_bias=0.5) for seed in range(n_shards)]
    scaler = torchcal.TemperatureScaler()
    with tempfile.TemporaryDirectory() as root:
        steps = {
            "`write_shards`": lambda: torchcal.write_shards(None, batches, f"{root}/raw", shard_size=1, **ranks),
            "a temperature fit": lambda: scaler.fit(f"{root}/raw", max_memory="10MB", **ranks),
            "a vector fit": lambda: torchcal.VectorScaler().fit(f"{root}/raw", max_memory="10MB", **ranks),
            "`report`": lambda: torchcal.report(f"{root}/raw", max_memory="10MB", **ranks),
            "`calibration_error`": lambda: torchcal.functional.calibration_error(f"{root}/raw", **ranks),
            "`apply_to_shards`": lambda: torchcal.apply_to_shards(scaler, f"{root}/raw", f"{root}/out", **ranks),
        }
        counts = {}
        for name, step in steps.items():
            with counting() as counts[name]:
                step()
    return counts


def main():
    warnings.simplefilter("ignore", torchcal.CalibrationWarning)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    few, many = counts_of_job(FEW), counts_of_job(MANY)
    print_header("step", "collectives", "bytes reduced", "bytes gathered", "more gathered for each shard")
    for name, calls in many.items():
        gathered = [sum(size for kind, size in found if kind == "all_gather_object") for found in (few[name], calls)]
        reduced = sum(size for kind, size in calls if kind == "all_reduce")
        print_row(
            name, len(calls), f"{reduced:,}", f"{gathered[1]:,}", round((gathered[1] - gathered[0]) / (MANY - FEW))
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
