"""One temperature from shards that are shared out among processes. Only sums travel between them.

    torchrun --standalone --nproc-per-node 2 examples/distributed_fit.py [SHARD_FOLDER]

Without a folder, it first writes simulated logits whose true temperature is 2.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

import torchcal


def simulated_batches():
    generator = torch.Generator().manual_seed(0)
    for _ in range(20):
        truth = 2 * torch.randn(2000, 100, generator=generator)
        yield 2 * truth, torch.multinomial(truth.softmax(1), 1, generator=generator)[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("out"))
    arguments = parser.parse_args()

    device = "cpu"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    rank, folder = dist.get_rank(), arguments.shards or arguments.out / "simulated-shards"
    if rank == 0:
        arguments.out.mkdir(parents=True, exist_ok=True)
        if arguments.shards is None and not folder.exists():
            torchcal.write_shards(None, simulated_batches(), folder, dtype=torch.float16, shard_size="1MB")
    dist.barrier()

    mine = torchcal.Shards(folder).split(rank, dist.get_world_size())
    scaler = torchcal.TemperatureScaler().fit(mine, device=device, process_group=dist.group.WORLD)
    print(f"rank {rank}: {len(mine.files)} shards; T = {scaler.temperature:.6f} from {scaler.result.n_samples:,} rows")
    if rank == 0:
        scaler.save(arguments.out / "temperature.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
