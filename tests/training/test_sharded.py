"""DTensors, FSDP2 and tensor parallelism on two gloo ranks, which run every scenario in one spawn."""

import datetime
import os
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional as F

import torchcal
from tests.lightning_support import Learner, features, loader, quiet_lightning, trainer
from tests.support import flattened, reference_temperature, simulated
from torchcal import CalibrationCallback, LinearLogits, TemperatureScaler, load_calibrated

Z, Y = simulated(150, 7)
TOKENS = tuple(part.unflatten(0, (300, 10)) for part in simulated(3000, 4, bias=1.0))
BY = np.array(["a", "b", "c"])[np.arange(300) // 100]
X, LABELS = features(150)


class Sharded(Learner):
    def __init__(self, how: str = "whole"):
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self):
        if self.device_mesh is None or hasattr(self.net[1].weight, "placements"):
            return
        if self.hparams.how == "FSDP2":
            fully_shard(self.net[1], mesh=self.device_mesh["data_parallel"])
        else:
            plan = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
            parallelize_module(self.net[1], self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return F.cross_entropy(logits.full_tensor() if self.hparams.how != "FSDP2" else logits, batch[1])

    def validation_step(self, batch, batch_idx):
        if self.hparams.how == "returned":
            return {"logits": self(batch[0])}
        with loss_parallel() if self.hparams.how == "loss" else torch.no_grad():
            F.cross_entropy(self(batch[0]), batch[1])


def trained(how, folder):
    sizes = (
        {"data_parallel_size": 2, "tensor_parallel_size": 1}
        if how == "FSDP2"
        else {"data_parallel_size": 1, "tensor_parallel_size": 2}
    )
    callback, saver = CalibrationCallback(), ModelCheckpoint(folder / how, monitor="cal_nll_after")
    strategy = ModelParallelStrategy(**sizes, process_group_backend="gloo")
    run = trainer(callback, saver, strategy=strategy, devices=2, max_epochs=3, plugins=[Launched()])
    run.fit(Sharded(how), loader(*features(128, seed=1)), loader(X, LABELS))
    return saver.best_model_path, callback.history, callback.calibrator.result.n_samples


class Launched(LightningEnvironment):
    creates_processes_externally = True


def run_rank(rank, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", torchcal.CalibrationWarning)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank)
    mesh, world = init_device_mesh("cpu", (2,)), {"process_group": dist.group.WORLD}
    by_class, eye = distribute_tensor(Z, mesh, [Shard(1)]), distribute_tensor(torch.eye(7), mesh, [Shard(0)])
    own = slice(100) if rank == 0 else slice(100, None)
    inputs = {
        "by class": (by_class, Y),
        "by row": (distribute_tensor(Z, mesh, [Shard(0)]), Y),
        "replicated": (distribute_tensor(Z, mesh, [Replicate()]), distribute_tensor(Y, mesh, [Replicate()])),
        "the same plain rows": (Z, Y),
        "a head sharded by class": (LinearLogits(Z, eye), Y),
        "FSDP2's head": (LinearLogits(Z[own], eye), Y[own]),
    }
    fits = {name: TemperatureScaler().fit(*data, **world) for name, data in inputs.items()}
    fits["with no group"] = TemperatureScaler().fit(by_class, Y)
    found = {"fits": {name: (fit.temperature, fit.result.n_samples) for name, fit in fits.items()}}
    found["nll"] = float(torchcal.functional.nll(by_class, Y))
    found["report"] = torchcal.report(*(part[own] for part in TOKENS), by=BY[own], **world).to_dict()
    found["report by class"] = torchcal.report(by_class, Y, **world).n_samples
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A temperature cannot fix")
        found["runs"] = {how: trained(how, folder) for how in ("FSDP2", "returned", "loss")}
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@quiet_lightning
@pytest.mark.slow
def test_two_ranks_give_one_processs_results(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
    found, other = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2))
    assert found == other
    for name, (temperature, n_samples) in found["fits"].items():
        assert (temperature, n_samples) == (pytest.approx(reference_temperature(Z, Y), rel=1e-5), 150), name
    assert (found["nll"], found["report by class"]) == (pytest.approx(float(F.cross_entropy(Z, Y))), 150)

    alone = torchcal.report(*TOKENS, by=BY, max_memory="400kB").to_dict()  # With the same, binned split.
    for finding in alone["findings"]:
        finding["repair"] = finding["repair"].replace("target)", "target, process_group=process_group)")
    close = {key: pytest.approx(x, 1e-3, 1e-6) if isinstance(x, float) else x for key, x in flattened(alone).items()}
    assert flattened(found["report"]) == close

    for how, (path, history, n_samples) in found["runs"].items():
        chosen = min(history, key=lambda entry: entry["nll_after"])
        assert (os.path.isdir(path), n_samples, chosen != history[-1]) == (True, 150, True), how
        for target in (Sharded, Sharded()):
            net = load_calibrated(target, path)
            assert net.temperature == chosen["temperature"], how
            assert net.temperature == pytest.approx(reference_temperature(net.model(X).detach(), LABELS), rel=1e-4), how
