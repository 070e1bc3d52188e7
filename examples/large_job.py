"""The whole job on several ranks: run a model into shards, fit, report and apply.

    torchrun --standalone --nproc-per-node 3 examples/large_job.py [FOLDER_OR_URL]

Stop it at any moment and start it again, and it goes on. The model is simulated, and its true temperature is 2.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import torchcal


def model_and_samples():
    torch.manual_seed(0)
    model, inputs = nn.Linear(32, 20), 6 * torch.randn(20_000, 32)
    labels = torch.multinomial((model(inputs) / 2).softmax(1), 1)[:, 0]
    samples = [{"id": f"photo-{n}.jpg", "input": inputs[n], "labels": labels[n]} for n in range(len(inputs))]
    return model, samples


def join_the_other_ranks():
    """Gives this rank's device."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return "cpu"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    return "cuda"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", nargs="?", default="out")
    root = parser.parse_args().root
    if "://" not in root:
        os.makedirs(root, exist_ok=True)

    device = join_the_other_ranks()
    ranks = dist.group.WORLD
    model, samples = model_and_samples()
    loader = DataLoader(samples, batch_size=256, sampler=DistributedSampler(samples, shuffle=False))

    raw = torchcal.write_shards(model.to(device), loader, f"{root}/raw", ids="id", process_group=ranks)
    scaler = torchcal.TemperatureScaler().fit(raw, device=device, process_group=ranks)
    found = torchcal.report(raw, device=device, process_group=ranks)
    calibrated = torchcal.apply_to_shards(scaler, raw, f"{root}/calibrated", probabilities=True, process_group=ranks)
    error = torchcal.functional.calibration_error(calibrated, process_group=ranks)

    if dist.get_rank() == 0:
        scaler.save(f"{root}/temperature.safetensors")
        batch = next(calibrated.batches())
        print(found)
        print(f"T = {scaler.temperature:.4f} from {scaler.result.n_samples:,} rows; the ECE is now {error:.4f}")
        print(f"{batch['ids'][0]} is of class {batch['probs'][0].argmax()} with {batch['probs'][0].max():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
