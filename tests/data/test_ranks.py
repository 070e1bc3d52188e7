"""Fits and metrics on gloo processes over loopback. Starting one is slow, so each runs many scenarios."""

import datetime
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import torchcal
from tests.support import D4_TEMPERATURE, d, simulated
from torchcal import MatrixScaler, TemperatureScaler, VectorScaler, functional, metrics

SCALERS = (
    TemperatureScaler,
    VectorScaler,
    MatrixScaler,
    torchcal.PlattScaler,
    torchcal.HistogramCalibrator,
    torchcal.SplineScaler,
)
METRIC_OPTIONS = ({}, {"kind": "classwise"}, {"binning": "mass"})


def rows():
    return simulated(40_000, 8, bias=1.0)


def share(tensors, cuts, rank):
    return [tensor[cuts[rank] : cuts[rank + 1]] for tensor in tensors]


def failure(call):
    try:
        call()
    except ValueError as error:
        return str(error)


def scenarios(rank, world_size, folder):
    def fit(cls, *data, **options):
        return cls().fit(*data, process_group=dist.group.WORLD, **options)

    # The last rank has no rows.
    logits, labels = share(rows(), [0, 31_000, 40_000, 40_000], rank)
    batches = list(zip(logits.split(4000), labels.split(4000), strict=True)) if len(logits) else []
    found = {cls.__name__: fit(cls, logits, labels) for cls in SCALERS}
    found["3/1"] = fit(TemperatureScaler, *share(d(4), [0, 3, 4, 4], rank))
    found["4/0"] = fit(TemperatureScaler, [d(4)] if rank == 0 else [])
    found["one rank spills"] = fit(TemperatureScaler, iter(batches), max_memory="600kB")
    found["shards"] = fit(
        TemperatureScaler, torchcal.Shards(folder / "set").split(rank, world_size), max_memory="200kB"
    )
    repeated = torch.arange(4500) % 150  # Each case has rows on two ranks.
    own = share([repeated], [0, 3000, 4500, 4500], rank)[0]
    found["groups"] = fit(MatrixScaler, rows()[0][own], rows()[1][own], groups=own)
    if rank == 0:
        found["alone"] = TemperatureScaler().fit(*d(4))

    bad = rank == 1
    found["errors"] = [
        failure(lambda: fit(VectorScaler, logits * (math.nan if bad else 1), labels)),
        failure(lambda: fit(VectorScaler, logits[:, : 8 - bad], labels % 7)),
        failure(lambda: fit(VectorScaler, logits, labels, max_memory="some" if bad else None)),
        failure(lambda: fit(VectorScaler, [])),
    ]
    found["metrics"] = [metrics.CalibrationError(**options) for options in METRIC_OPTIONS]
    for position, metric in enumerate(found["metrics"]):
        metric.update(logits, labels)
        found["metrics"][position] = metric.compute()
    return found


def worker(rank, world_size, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", torchcal.CalibrationWarning)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/meeting", timeout, world_size, rank)
    torch.save(scenarios(rank, world_size, folder), folder / f"{rank}.out")
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")
@pytest.mark.slow
def test_ranks_agree_with_one_process(tmp_path, monkeypatch):
    world_size = 3
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    logits, labels = rows()
    torchcal.write_shards(None, logits, tmp_path / "set", labels=labels, shard_size="300kB")
    mp.spawn(worker, (world_size, tmp_path), world_size)
    first, *others = (torch.load(tmp_path / f"{rank}.out", weights_only=False) for rank in range(world_size))

    for cls in SCALERS:
        shared, alone = first[cls.__name__], cls().fit(logits, labels)
        assert shared.result.n_samples == 40_000
        assert shared.result.nll_after == pytest.approx(alone.result.nll_after, abs=1e-6)
        assert all(torch.equal(other[cls.__name__](logits), shared(logits)) for other in others)
    cases = torch.arange(4500) % 150
    grouped = MatrixScaler().fit(logits[cases], labels[cases], groups=cases)
    assert first["groups"].result.nll_after == pytest.approx(grouped.result.nll_after, abs=1e-4)
    expected = TemperatureScaler().fit(logits, labels).temperature
    for found in (first, *others):
        for name in ("TemperatureScaler", "one rank spills", "shards"):
            assert found[name].temperature == pytest.approx(expected, rel=1e-5)
        assert found["one rank spills"].result.mode == "one_pass"
        assert [found[name].temperature for name in ("3/1", "4/0")] == pytest.approx([D4_TEMPERATURE] * 2)
        for error, cause in zip(
            found["errors"], ("NaN", "same task and classes", "max_memory", "no rows"), strict=True
        ):
            assert cause in error
        for value, options in zip(found["metrics"], METRIC_OPTIONS, strict=True):
            torch.testing.assert_close(value, functional.calibration_error(logits, labels, **options))
    assert first["alone"].temperature == pytest.approx(D4_TEMPERATURE)
