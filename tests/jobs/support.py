"""A small model with its samples, ways to read a set that do not go through torchcal, and an S3 server."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import fsspec
import numpy as np
import safetensors.torch
import torch
from torch import nn

N_CLASSES = 6


class Net(nn.Module):
    """It notes the number of each sample that it is run on, which is the first feature."""

    def __init__(self, seed=0):
        super().__init__()
        self.layer = nn.Linear(4, N_CLASSES, bias=False)
        self.layer.weight.data = 2 * torch.randn(N_CLASSES, 4, generator=torch.Generator().manual_seed(seed))
        self.seen = []

    def forward(self, x):
        self.seen += x[:, 0].long().tolist()
        # Without a matrix product, a row's bits do not depend on the batch that it is in.
        return (x[:, None, 1:] * self.layer.weight).sum(2)


def rows(n):
    """Inputs, the logits of `Net()`, and labels at a temperature of 2."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.cat([torch.arange(n)[:, None].float(), torch.randn(n, 4, generator=generator)], 1)
    logits = Net()(inputs).detach()
    return inputs, logits, torch.multinomial((logits / 2).softmax(1), 1, generator=generator)[:, 0]


def name_of(number):
    return f"ré/{number}.jpg"


def samples(n):
    inputs, _, labels = rows(n)
    return [{"id": name_of(row), "x": inputs[row], "labels": labels[row]} for row in range(n)]


def files_under(folder):
    """The content of each file, hidden ones too, by its relative path."""
    system, root = fsspec.url_to_fs(str(folder))
    system.invalidate_cache()
    return {path[len(root) + 1 :]: system.cat_file(path) for path in sorted(system.find(root))}


def stored(folder):
    """All rows, as the safetensors library reads them. Ids of text are decoded as the manual says."""
    shards = [safetensors.torch.load(content) for name, content in files_under(folder).items() if "torchcal-0" in name]
    found = {key: [shard[key] for shard in shards] for key in shards[0]}
    if "ids" in found and found["ids"][0].dtype == torch.uint8:
        texts = [bytes(row).rstrip(b"\0").decode() for part in found.pop("ids") for row in part.numpy()]
        return {key: torch.cat(parts) for key, parts in found.items()} | {"ids": texts}
    return {key: torch.cat(parts) for key, parts in found.items()}


def in_order_of_ids(found):
    order = np.argsort([int(name[3:-4]) for name in found["ids"]])
    return {key: [values[row] for row in order] if key == "ids" else values[order] for key, values in found.items()}


def stray_files(folder):
    """Those that are neither the manifest nor listed in it."""
    files = files_under(folder)
    name = "manifest.json" if "manifest.json" in files else "_manifest.json"
    manifest = json.loads(files[name])
    return set(files) - {name, *(entry["file"] for entry in manifest["shards"] + manifest["heads"])}


@contextlib.contextmanager
def s3_server():
    """moto on loopback. It gives the options of s3fs, whose endpoint and dummy keys keep it from any other host."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_listening(port):
                assert server.poll() is None, "moto's server did not start"
                time.sleep(0.1)
            endpoint = {"endpoint_url": f"http://127.0.0.1:{port}", "client_kwargs": {"region_name": "eu-west-1"}}
            yield {"key": "dummy", "secret": "dummy", "config_kwargs": {"proxies": {}}} | endpoint
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
