"""`Monitor`, in Python and on the command line."""

import itertools
import json
import math
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import torchcal
from benchmarks import monitoring
from examples.refund_queue import in_production
from tests.cli_support import refusal, result, run
from tests.support import ROOT, shared_outputs, simulated, simulated_binary
from torchcal import Monitor
from torchcal import functional as F


def reference_evidence(batches, tolerance=0.002):
    """The documented recipe, one bet at a time."""
    k = batches[0][0].shape[1]
    candidates = [(lambda z, t=t: z / t, 1 / 8) for t in (0.5, 0.7, 1.4, 2)]
    candidates += [(lambda z, b=b * row: z + b, 1 / (4 * k)) for row in torch.eye(k) for b in (1.5, -1.5)]
    total = 0.0
    for (repair, share), t, stake in itertools.product(candidates, (0.1, 0.3), (0.1, 0.3, 0.9)):
        wealth, n = 0.0, 0
        for logits, labels in batches:
            p, q = (z.double().softmax(1).gather(1, labels[:, None]) for z in (logits, repair(logits)))
            gain = (1 - t + t * (q / p).clamp(max=math.exp(5))).log()
            fresh = (n + len(p)) / (n + len(p) + 1e5) - n / (n + 1e5)
            wealth, n = (
                (wealth + fresh) * float((1 + stake * (gain - tolerance) / (tolerance - math.log(1 - t))).prod()),
                n + len(p),
            )
        total += share / 6 * wealth
    return total


def test_the_evidence_is_the_documented_one():
    batches, monitor = [simulated(n, 3, temperature=1.6, seed=n) for n in (50, 200, 7)], Monitor()
    assert [monitor.update(*batch) for batch in batches][-1].evidence == pytest.approx(
        reference_evidence(batches), rel=1e-3
    )


@pytest.mark.parametrize("form", monitoring.FORMS.values())
@pytest.mark.slow
def test_unchanged_streams_are_quiet_only_if_their_form_is_declared(form):
    assert monitoring.false_alarms(monitoring.served, form, 20, n=20_000) <= 0.1
    if form is not monitoring.plain:
        assert monitoring.false_alarms(monitoring.served, form, 5, n=100_000, declared=False) >= 0.8


@pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")
@pytest.mark.parametrize("form", monitoring.FORMS.values())
@pytest.mark.slow
def test_real_logits_are_quiet(form):
    assert (
        monitoring.false_alarms(partial(monitoring.resampled, *shared_outputs("cifar10_resnet20")), form, 8, n=20_000)
        == 0
    )


@pytest.mark.parametrize(("change", "most"), list(zip(monitoring.CHANGES, (600, 600, 1100), strict=True)))
@pytest.mark.slow
def test_changes_are_found_soon_named_and_dated(change, most):
    delay, named, error = monitoring.detection(change, 15)
    assert (delay <= most, named >= 0.85, error <= 200) == (True, True, True)


@pytest.mark.slow
def test_the_loop_recovers_the_refund_queues_cost():
    without, looped, ideal = np.mean([in_production(seed, 0.5)[0] for seed in range(3)], 0)
    assert (without - looped) / (without - ideal) > 0.88


def drifted(form):
    """Calibrated logits, labels, the same logits with a fault, what it is called, and the contract."""
    if form in ("label", "labels", "binary"):
        logits, labels = simulated_binary(*((8000,) if form == "binary" else (8000, 4)), temperature=1)
        if form == "label":
            return logits, labels, logits + 1.5 * torch.eye(4)[2], "label 2 is less", {"task": "multilabel"}
        return logits, labels, logits / 2, "underconfident", {"task": "multilabel" if form == "labels" else None}
    logits, labels = simulated(8000, {"two": 2, "vocabulary": 600}.get(form, 5), temperature=1)
    if form in ("class", "two"):
        return logits, labels, logits - 1.5 * torch.eye(logits.shape[1])[1], "class 1 is more", {}
    if form == "images":
        logits, labels = logits.view(2000, 2, 2, 5).movedim(-1, 1), labels.view(2000, 2, 2)
    return logits, labels, 2 * logits, "overconfident", {}


@pytest.mark.parametrize("form", ["binary", "label", "labels", "two", "class", "images", "vocabulary"])
@pytest.mark.parametrize("inputs", ["logits", "probs"])
def test_every_task_alarms_is_repaired_and_resumes(form, inputs, tmp_path):
    logits, labels, wrong, name, contract = drifted(form)
    stated = torchcal.TemperatureScaler(
        temperature=1, class_dim=1 if logits.ndim > 2 else None, **contract
    ).predict_proba
    good, bad = (stated(z) if inputs == "probs" else z for z in (logits, wrong))
    monitor, quarter = Monitor(inputs=inputs, **contract), len(labels) // 4
    assert not monitor.update(good[:quarter], labels[:quarter]).alarm
    before = monitor.status.n_rows
    monitor.save(tmp_path / "state")
    resumed = Monitor.load(tmp_path / "state")
    for batch in zip(bad[quarter:].split(quarter // 2), labels[quarter:].split(quarter // 2), strict=True):
        assert monitor.update(*batch) == resumed.update(*batch)
    assert (monitor.status.alarm, name in monitor.status.change, monitor.status.since) == (True, True, before)
    assert resumed.history == monitor.history

    resumed.repair().save(tmp_path / "repair")
    repaired = torchcal.load(tmp_path / "repair")(bad)
    assert torch.equal(repaired, monitor.repair()(bad))
    assert F.nll(repaired, labels, **contract) < F.nll(logits, labels, **contract) + 0.003
    monitor.reset()
    assert monitor.status == (False, 0, None, None, resumed.status.n_rows)


def test_a_refused_batch_changes_nothing(tmp_path):
    (logits, labels), monitor = simulated(temperature=1), Monitor()
    monitor.update(logits, labels)
    monitor.save(tmp_path / "before")
    for arguments, message in (
        (([(logits, labels), (logits * math.nan, labels)],), "NaN"),
        ((logits[:, :4], labels % 4), "5 classes"),
        ((logits, logits.softmax(1)), "needs outcomes"),
        (([(logits, labels, torch.rand(600))],), "no weights"),
        ((logits, labels, torch.full((600,), 10.0)), "chance of being audited"),
        ((logits, labels, None, torch.arange(599)), "an id for each"),
    ):
        with pytest.raises(ValueError, match=message):
            monitor.update(*arguments)
    monitor.update(logits, torch.full_like(labels, -100))
    monitor.update(logits[:0], labels[:0])
    monitor.save(tmp_path / "after")
    assert Monitor.load(tmp_path / "after").status == Monitor.load(tmp_path / "before").status == monitor.status
    assert torch.equal(Monitor.load(tmp_path / "before").repair()(logits), monitor.repair()(logits))
    with pytest.raises(ValueError, match=r"holds a monitor.*Monitor.load"):
        torchcal.load(tmp_path / "after")


def test_the_order_within_an_update_and_ignored_rows_do_not_matter():
    logits, labels = simulated(30_000, 3, temperature=1.1)
    order, padded = labels.argsort(), torch.cat([logits, logits[:9] * math.nan])
    expected = Monitor().update(logits, labels)
    for batch in ((logits[order], labels[order]), (padded, torch.cat([labels, torch.full((9,), -100)]))):
        assert Monitor().update(*batch).evidence == pytest.approx(expected.evidence, rel=1e-2)


@pytest.mark.parametrize("k", [3, 300])
@pytest.mark.slow
def test_the_state_stays_small(k, tmp_path):
    monitor, batch, sizes = Monitor(), simulated(8, k, temperature=1), []
    for _ in range(2):
        for _ in range(1100 if k == 3 else 520):
            monitor.update(*batch)
        monitor.save(tmp_path / "state")
        sizes.append((tmp_path / "state").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0] < 10**6


def test_stored_states_go_on_opening():
    monitor = Monitor.load(ROOT / "tests" / "fixtures" / "monitor_v1.safetensors")
    first, second = simulated(100, 3), simulated(200, 3, seed=1)
    assert monitor.update(*second).evidence == pytest.approx(reference_evidence([first, second]), rel=1e-3)
    sets = torchcal.decisions.PredictionSets.load(ROOT / "tests" / "fixtures" / "sets_v1.safetensors")
    assert torch.equal(sets(second[0]), torchcal.decisions.PredictionSets().fit(*first)(second[0]))


def day(folder, number, temperature=1.0, reverse=False):
    logits, labels = simulated(1000, 3, temperature, seed=number)
    rows = [
        ["a", "b", "c", "label"],
        *([*row, "abc"[label]] for row, label in zip(logits.tolist(), labels, strict=True)),
    ]
    (path := folder / f"{number}.csv").write_text(
        "\n".join(",".join(map(str, row[:: -1 if reverse else 1])) for row in rows)
    )
    return path


def test_a_scheduled_job(tmp_path):
    state = ("--state", tmp_path / "state")
    assert result("monitor", day(tmp_path, 0), "--scores", "a,b,c", *state)["n_rows"] == 1000
    retried = result("monitor", day(tmp_path, 0).rename(tmp_path / "again.csv"), *state)
    assert (retried["n_rows"], retried["added"]) == (1000, False)
    assert not result("monitor", day(tmp_path, 1, reverse=True), "--scores", "c,b,a", *state)["alarm"]
    assert "was started with 0.05" in refusal("monitor", day(tmp_path, 2), "--alpha", "0.1", *state)

    extras = ("--repair", tmp_path / "repair", "--plot", tmp_path / "evidence.png", "--json")
    for _ in range(2):
        code, out, _ = run("monitor", day(tmp_path, 2, temperature=2.5), *state, *extras)
        assert (code, json.loads(out)["change"], json.loads(out)["since"]) == (3, "overconfident", 2000)
    assert float(torchcal.load(tmp_path / "repair").weight.mean()) == pytest.approx(0.4, rel=0.1)
    assert (tmp_path / "evidence.png").read_bytes().startswith(b"\x89PNG")
    assert result("monitor", day(tmp_path, 3), *state, "--reset")["n_rows"] == 4000


@pytest.mark.slow
def test_jobs_at_once_lose_no_update(tmp_path):
    command = [sys.executable, "-m", "torchcal", "monitor", "--scores", "a,b,c", "--state", tmp_path / "state"]
    jobs = [subprocess.Popen([*command, day(tmp_path, number)], cwd=ROOT) for number in range(3)]
    assert [job.wait() for job in jobs] == [0] * 3
    assert Monitor.load(tmp_path / "state").status.n_rows == 3000


def test_groups_whose_size_depends_on_the_outcome_raise_no_alarm():
    monitor = Monitor()
    for seed in range(20):
        logits, labels = simulated_binary(1000, temperature=1, seed=seed)
        assert not monitor.update(
            logits, labels, groups=torch.arange(1000).where(labels == 0, -torch.randint(100, (1000,)))
        ).alarm


def test_a_job_remembers_its_columns_and_keeps_a_repair_that_is_in_use(tmp_path):
    state, flags = (
        ("--state", tmp_path / "state"),
        ("--scores", "z", "--label", "y2", "--positive", "yes", "--inclusion", "pi"),
    )
    for number in range(2):
        logits, labels, audit = monitoring.audited(monitoring.beliefs, np.random.default_rng(number), 3000)
        rows = zip(logits.tolist(), np.where(labels, "yes", "no"), audit["inclusion"].tolist(), strict=True)
        (path := tmp_path / "audit.csv").write_text(
            "z,y2,pi,label\n" + "".join(f"{z},{y},{pi},0\n" for z, y, pi in rows)
        )
        assert not result("monitor", path, *state, *flags[: 8 * (number == 0)])["alarm"]
    assert "was started with yes" in refusal("monitor", path, *state, "--positive", "no")

    job = ("--scores", "a,b,c", "--state", tmp_path / "other", "--repair", tmp_path / "repair")
    run("monitor", day(tmp_path, 0, temperature=2), *job)
    first = (tmp_path / "repair").read_bytes()
    assert "after both" in run("monitor", day(tmp_path, 1, temperature=3), *job, "--reset")[2]
    assert ((tmp_path / "repair").read_bytes(), torchcal.load(tmp_path / "repair.2").is_fitted) == (first, True)


def test_many_small_updates_keep_the_latest_rows_across_a_save(tmp_path):
    logits, labels = simulated(6000, 4, temperature=1)
    monitor = Monitor()
    for number, batch in enumerate(zip(logits.split(25), labels.split(25), strict=True)):
        monitor.update(*batch)
        if number == 190:
            monitor.save(tmp_path / "monitor")
            monitor = Monitor.load(tmp_path / "monitor")
    expected = torchcal.VectorScaler().fit(logits[-4000:].double(), labels[-4000:])
    assert monitor.repair().result.n_samples == 4000
    torch.testing.assert_close(monitor.repair()(logits), expected(logits), rtol=1e-4, atol=1e-4)
