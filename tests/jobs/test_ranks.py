"""Jobs on three gloo processes over loopback. Starting one is slow, so each runs many scenarios."""

import datetime
import io
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import torchcal
from tests.jobs.kills import check_kills, forked
from tests.jobs.support import Net, in_order_of_ids, name_of, rows, samples, stored, stray_files
from tests.support import flattened, reference_temperature, refused
from torchcal import Shards, TemperatureScaler, apply_to_shards, decisions, functional, write_shards

pytestmark = pytest.mark.slow

N = 1201
INPUTS, LOGITS, LABELS = rows(N)
CUTS = [0, 900, N, N]
"""The last rank has no rows."""
TOKENS = LOGITS[:1200].view(120, 10, 6), LABELS[:1200].view(120, 10)
BINARY = LOGITS[:, 0] - LOGITS[:, 1:].logsumexp(1), (LABELS == 0).long()
USERS = torch.arange(N) % 97

METRICS = {
    "ece": (functional.calibration_error, (LOGITS, LABELS), {}),
    "classwise": (functional.calibration_error, (LOGITS, LABELS), {"kind": "classwise"}),
    "mass": (functional.calibration_error, (LOGITS, LABELS), {"binning": "mass"}),
    "curve": (functional.reliability_curve, (LOGITS, LABELS), {"n_bins": 2, "binning": "mass"}),
    "nll": (functional.nll, (LOGITS, LABELS), {}),
    "brier": (functional.brier_score, (LOGITS, LABELS), {}),
    "parts": (functional.brier_decomposition, (LOGITS, LABELS), {}),
    "interval": (functional.calibration_interval, (LOGITS, LABELS), {}),
    "interval of users": (functional.calibration_interval, (LOGITS, LABELS, USERS), {"binning": "mass"}),
    "score of users": (functional.score_interval, (LOGITS, LABELS, USERS), {}),
    "score of texts": (functional.score_interval, TOKENS, {}),
    "auc": (functional.roc_auc, BINARY, {}),
    "cost": (decisions.cost_curve, BINARY, {"false_positive": 1, "false_negative": 3, "thresholds": [0.2, 0.6]}),
    "risk": (decisions.risk_coverage, (LOGITS, LABELS), {}),
}


def measured(name, rank=None):
    function, arrays, options = METRICS[name]
    if rank is not None:
        cuts = [cut * len(arrays[0]) // N for cut in CUTS]
        arrays = [array[cuts[rank] : cuts[rank + 1]] for array in arrays]
        options = options | {"process_group": dist.group.WORLD}
    result = function(*arrays[:2], **options | ({"groups": arrays[2]} if arrays[2:] else {}))
    return [torch.as_tensor(part) for part in (result if isinstance(result, tuple) else [result])]


def outcome(call):
    try:
        return call()
    except Exception as error:
        return getattr(error, "code", type(error).__name__), str(error)


def dealt(n, batch_size, **options):
    data = samples(n)
    return DataLoader(data, batch_size, sampler=DistributedSampler(data, **options))


class ByList:
    """A data set that gives a whole batch for a list of indices."""

    def __getitem__(self, indices):
        return {"id": list(map(name_of, indices)), "x": INPUTS[indices], "labels": LABELS[indices]}


def failing(batches, at):
    for number, batch in enumerate(batches):
        if number == at:
            raise OSError("unreadable")
        time.sleep(0.05)
        yield batch


def sharded_net():
    from torch.distributed.fsdp import fully_shard

    net = Net()
    fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (3,)))
    return net


def scenarios(rank, folder):
    group = dist.group.WORLD
    found = {name: measured(name, rank) for name in METRICS}

    def write(model, data, name, **options):
        return outcome(lambda: len(write_shards(model, data, folder / name, process_group=group, **options).files))

    own = samples(N)[CUTS[rank] : CUTS[rank + 1]]
    sys.stderr = io.StringIO()
    write(Net(), DataLoader(own, 100), "uneven", shard_size=9000, progress=True)
    found["bar"], sys.stderr = sys.stderr.getvalue(), sys.__stderr__
    for name, loader in {"padded": dealt(N, 64), "a batch of padding": dealt(N, 100), "two rows": dealt(2, 4)}.items():
        write(Net(), loader, name)

    in_batches = BatchSampler(DistributedSampler(range(N)), 7, False)
    write(Net(), DataLoader(ByList(), None, sampler=in_batches), "sampled in batches")

    scaler = TemperatureScaler().fit(folder / "uneven", process_group=group)
    found["fit"] = scaler.temperature, scaler.result.n_samples
    found["nll of a path"] = functional.nll(folder / "uneven", process_group=group)
    found["report"] = torchcal.report(folder / "table", by="site", groups="user", process_group=group).to_dict()
    apply_to_shards(scaler, folder / "uneven", folder / "calibrated", process_group=group)
    apply_to_shards(scaler, Shards(folder / "uneven").split(rank, 3), folder / "of splits", process_group=group)
    apply_to_shards(scaler, folder / "table", folder / "calibrated table", process_group=group)

    net = Net()
    found["stopped"] = write(net, failing(dealt(N, 10), 5 if rank == 1 else None), "stopped")
    found["rows before the stop"] = len(net.seen)
    write(net, dealt(N, 10), "stopped")
    found["rows in all"] = len(net.seen)

    # Under FSDP a rank that ran fewer batches than another would leave that one waiting.
    write(sharded_net(), dealt(N, 100), "sharded", shard_size=1)
    if rank == 0:
        for name in ("manifest.json", "torchcal-00001-of-00003-00002.safetensors"):
            (folder / "sharded" / name).unlink()
        (folder / "sharded" / "_torchcal-unfinished").touch()
    write(sharded_net(), dealt(N, 100), "sharded", shard_size=1)

    other = TemperatureScaler(temperature=1 + rank)
    found["refusals"] = [
        write(Net(rank), dealt(N, 100), "refused"),
        write(Net(), DataLoader(samples(N), 100), "refused"),
        write(Net(), dealt(N, 100, num_replicas=4, rank=rank), "refused"),
        write(Net(), dealt(N, 100, seed=rank), "refused"),
        write(Net(), [], "refused"),
        write(Net(), dealt(N, 100), f"refused {rank}"),
        write(Net(), dealt(N, 100), "refused", dtype=torch.int8 if rank == 2 else None),
        write(Net(), dealt(N, 100), "by one process"),
        outcome(lambda: apply_to_shards(other, folder / "uneven", folder / "refused", process_group=group)),
        outcome(lambda: functional.nll(folder / "uneven", LABELS, process_group=group)),
        outcome(lambda: functional.nll(LOGITS * (torch.nan if rank == 1 else 1), LABELS, process_group=group)),
    ]

    loader = dealt(N, 100)
    found["no group"] = outcome(lambda: write_shards(Net(), failing(loader, None), folder / "no group"))
    dist.barrier()
    for turn in range(2):
        if rank == turn:
            outcome(lambda: write_shards(Net(), loader, folder / "in turn"))
        dist.barrier()
    write_shards(Net(), loader, folder / f"part {rank}")
    return found


def worker(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", datetime.timedelta(seconds=120), 3, rank)
    torch.save(scenarios(rank, folder), folder / f"{rank}.out")
    dist.destroy_process_group()


def assert_all_rows(folder, expected=LOGITS):
    found = in_order_of_ids(stored(folder))
    assert found["ids"] == list(map(name_of, range(len(expected))))
    torch.testing.assert_close(found["logits"], expected)
    assert stray_files(folder) == set()


def test_three_ranks_give_the_rows_and_results_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    columns = {"logits": LOGITS.tolist(), "labels": LABELS.numpy(), "user": USERS.numpy(), "site": np.arange(N) % 2}
    pq.write_to_dataset(pa.table(columns), tmp_path / "table", ["site"])
    with pytest.raises(OSError, match="unreadable"):
        write_shards(Net(), failing(DataLoader(samples(N), 100), 1), tmp_path / "by one process")
    mp.spawn(worker, (tmp_path,), 3)
    of_ranks = [torch.load(tmp_path / f"{rank}.out", weights_only=False) for rank in range(3)]

    temperature = reference_temperature(LOGITS, LABELS)
    report = torchcal.report(tmp_path / "table", by="site", groups="user").to_dict()
    for found in of_ranks:
        for name in METRICS:
            torch.testing.assert_close(found[name], measured(name), msg=name)
        assert found["fit"] == (pytest.approx(temperature, rel=1e-6), N)
        torch.testing.assert_close(found["nll of a path"], functional.nll(LOGITS, LABELS))
        for key in ("n_samples", "ece", "temperature", "temperature_error", "segments"):
            assert flattened(found["report"][key]) == pytest.approx(flattened(report[key]), rel=1e-4)
        assert found["stopped"][0] == "OSError"
        assert found["rows before the stop"] < 400
        assert found["rows in all"] == 401
        assert [code for code, _ in found["refusals"]] == [
            *("other_model", "same_rows", "same_rows", "same_rows", "no_rows", "ValueError", "ValueError"),
            *("other_job", "other_job", "same_rows", "bad_rows"),
        ]
        assert found["no group"][0] == "second_writer"
    assert [bool(found["bar"]) for found in of_ranks] == [True, False, False]
    assert list(tmp_path.glob("refused*")) == []

    for name in ("uneven", "padded", "a batch of padding", "sampled in batches", "stopped", "sharded"):
        assert_all_rows(tmp_path / name)
    assert_all_rows(tmp_path / "two rows", rows(2)[1])
    for name in ("calibrated", "of splits"):
        assert_all_rows(tmp_path / name, LOGITS / temperature)
        assert stored(tmp_path / name)["ids"] == stored(tmp_path / "uneven")["ids"]
    assert pq.read_table(tmp_path / "calibrated table").num_rows == N

    assert not list(tmp_path.glob("no group/*"))
    with refused("damaged", "unfinished"):
        Shards(tmp_path / "in turn")
    assert TemperatureScaler().fit(tmp_path / "part *").result.n_samples == N


def test_a_job_that_is_killed_goes_on(tmp_path_factory):
    check_kills(forked, str(tmp_path_factory.mktemp("root")), tmp_path_factory.mktemp("logs"), 6)


def test_a_job_that_is_killed_goes_on_through_s3(bucket, s3, tmp_path):
    check_kills(forked, bucket, tmp_path, 2, s3)
