"""The whole job on three ranks, for tests that kill it. `python -m tests.jobs.killed_job ROOT LOGS` is one rank."""

import datetime
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import torchcal
from tests.jobs.support import Net, samples

N_RANKS = 3
N_ROWS = 3001
BATCH_SIZE = 25
ROWS_IN_A_SHARD = 100


class LoggingNet(Net):
    def forward(self, x):
        with self.log.open("a") as log:  # One short write, which a kill cannot tear.
            log.write(" ".join(map(str, x[:, 0].long().tolist())) + "\n")
        time.sleep(0.01)
        return super().forward(x)


def job(root, logs):
    group, rank = dist.group.WORLD, dist.get_rank()
    net, data = LoggingNet(), samples(N_ROWS)
    net.log = logs / f"rows-{rank}"
    loader = DataLoader(data, BATCH_SIZE, sampler=DistributedSampler(data, shuffle=True))
    dist.barrier()
    (logs / "started").touch()

    raw = torchcal.write_shards(net, loader, f"{root}/raw", ids="id", shard_size=4600, process_group=group)
    scaler = torchcal.TemperatureScaler().fit(f"{root}/raw", process_group=group)
    (logs / "applying").touch()
    torchcal.apply_to_shards(scaler, raw, f"{root}/calibrated", process_group=group)
    if rank == 0:
        (logs / "half").write_text(json.dumps([scaler.temperature, scaler.result.n_samples]))
        (logs / "half").rename(logs / "result")
    dist.destroy_process_group()


def forked_rank(rank, root, logs, s3):
    import fsspec

    fsspec.config.conf["s3"] = s3
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{logs}/meeting", datetime.timedelta(seconds=120), N_RANKS, rank)
    job(root, logs)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    job(sys.argv[1], Path(sys.argv[2]))
