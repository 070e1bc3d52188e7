"""`write_shards` in one process: what it stores, and how it goes on after a stop."""

import errno
import os
import resource
import signal
import threading
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchcal
from tests.jobs.support import Net, files_under, in_order_of_ids, name_of, rows, samples, stored, stray_files
from tests.support import reference_temperature, refused
from torchcal import LinearLogits, TemperatureScaler, VectorScaler, apply_to_shards, functional, write_shards
from torchcal._jobs import lease, shard_buffer

N = 1000
INPUTS, LOGITS, LABELS = rows(N)
SMALL = {"shard_size": 9000}
"""Four batches of 50."""


def batches(stop_at=None, inputs=INPUTS, error=KeyboardInterrupt):
    for number, start in enumerate(range(0, len(inputs), 50)):
        if number == stop_at:
            raise error
        own = slice(start, start + 50)
        yield {"id": list(map(name_of, range(N)[own])), "x": inputs[own], "labels": LABELS[own]}


def stopped(path, stop_at=10, model=None, **options):
    with pytest.raises(KeyboardInterrupt):
        write_shards(model or Net(), batches(stop_at), path, **SMALL | options)


def assert_whole(path):
    found = stored(path)
    assert found["ids"] == list(map(name_of, range(N)))
    assert torch.equal(found["logits"], LOGITS)
    assert torch.equal(found["labels"], LABELS)
    assert stray_files(path) == set()
    assert TemperatureScaler().fit(path).temperature == pytest.approx(reference_temperature(LOGITS, LABELS), rel=1e-6)


def test_a_stopped_job_goes_on_and_a_finished_one_does_nothing(root):
    path = f"{root}/set"
    stopped(path, stop_at=18)
    with refused("damaged", "unfinished"):
        TemperatureScaler().fit(path)
    net = Net()
    write_shards(net, batches(), path, **SMALL)
    assert net.seen == list(range(900, N))
    assert net.training
    assert_whole(path)

    before = files_under(path)
    assert len(write_shards(net, batches(), path).files) == 6
    assert len(net.seen) == 100
    assert files_under(path) == before


def one_changed(tensor):
    changed = tensor.clone()
    changed.view(-1)[7] = changed.view(-1)[7].nextafter(torch.tensor(9.0))
    return changed


def with_other_weight():
    net = Net()
    net.layer.weight.data = one_changed(net.layer.weight.data)
    return net


OTHER_JOBS = {
    "one weight": lambda: (with_other_weight(), batches(), {}),
    "one input": lambda: (Net(), batches(inputs=one_changed(INPUTS)), {}),
    "fewer rows": lambda: (Net(), batches(inputs=INPUTS[:100]), {}),
    "order": lambda: (Net(), list(batches())[::-1], {}),
    "dtype": lambda: (Net(), batches(), {"dtype": torch.float16}),
    "ids": lambda: (Net(), batches(), {"ids": False}),
    "step": lambda: (Net(), batches(), {"step": lambda net, batch: (-net(batch["x"]), batch["labels"]), "ids": "id"}),
}


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("change", OTHER_JOBS)
def test_the_work_of_another_job_is_never_mixed_in(tmp_path, change, is_finished):
    if is_finished:
        write_shards(Net(), batches(), tmp_path, **SMALL)
    else:
        stopped(tmp_path)
    before = files_under(tmp_path)
    net, data, options = OTHER_JOBS[change]()
    with refused("would_overwrite" if is_finished else "other_job") as caught:
        write_shards(net, data, tmp_path, **SMALL | options)
    assert isinstance(caught.value, FileExistsError)
    assert (files_under(tmp_path), net.seen) == (before, [])


def test_more_rows_do_not_extend_a_finished_set(tmp_path):
    write_shards(Net(), list(batches())[:8], tmp_path, **SMALL)
    with refused("would_overwrite"):
        write_shards(Net(), batches(), tmp_path, **SMALL)
    assert len(stored(tmp_path)["ids"]) == 400


def test_what_a_step_holds_is_a_setting_and_so_is_a_layer(tmp_path):
    def scaled_by(factor):
        return lambda net, batch: (factor * net(batch["x"]), batch["labels"])

    stopped(tmp_path / "a", step=scaled_by(1))
    with refused("other_job", "settings"):
        write_shards(Net(), batches(), tmp_path / "a", step=scaled_by(2))
    write_shards(Net(), batches(), tmp_path / "a", step=scaled_by(1))

    def picking(columns):
        calls, n_calls = [], 0

        def step(net, batch):
            nonlocal n_calls
            n_calls += 1
            calls.append(n_calls)
            return net(batch["x"])[:, columns], batch["labels"]

        return step

    step = picking([0, 1, 2])
    stopped(tmp_path / "c", step=step)
    with refused("other_job", "value of columns"):
        write_shards(Net(), batches(), tmp_path / "c", step=picking([2, 1, 0]))
    write_shards(Net(), batches(), tmp_path / "c", step=step)

    write_shards(nn.Sequential(Net(), nn.ReLU()), INPUTS, tmp_path / "b")
    with refused("would_overwrite", "weights"):
        write_shards(nn.Sequential(Net(), nn.Tanh()), INPUTS, tmp_path / "b")


def test_a_large_batch_is_known_by_every_byte(tmp_path):
    inputs = torch.randn(64, 3001)
    write_shards(nn.Identity(), [inputs], tmp_path)
    for other in (one_changed(inputs), inputs.flip(0), inputs.flip(0).flip(0).index_fill(1, torch.tensor(3000), 0)):
        with refused("would_overwrite"):
            write_shards(nn.Identity(), [other], tmp_path)
    write_shards(nn.Identity(), [inputs.T.contiguous().T], tmp_path)


class Failing(list):
    """A data set that fails once, on its 600th sample."""

    n_read = 0

    def __getitem__(self, index):
        self.n_read += 1
        if self.n_read == 600:
            raise OSError("unreadable")
        return super().__getitem__(index)


@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["global", "own"])
def test_a_shuffling_loader_goes_on_in_its_old_order(tmp_path, generator):
    loader = DataLoader(Failing(samples(N)), 50, shuffle=True, generator=generator)
    net = Net()
    with pytest.raises(OSError, match="unreadable"):
        write_shards(net, loader, tmp_path, **SMALL)
    torch.manual_seed(5)
    state = torch.get_rng_state()
    write_shards(net, loader, tmp_path, **SMALL)
    assert sorted(net.seen) == list(range(N))
    assert torch.equal(in_order_of_ids(stored(tmp_path))["logits"], LOGITS)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_slow_job_closes_its_shards_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_buffer, "_LONGEST_SECONDS", 0)
    assert len(write_shards(Net(), batches(), tmp_path).files) == 20


@pytest.mark.parametrize("damage", ["half a shard", "half a manifest"])
def test_what_a_kill_left_half_written_is_written_again(root, damage):
    path = f"{root}/set"
    stopped(path)
    system, folder = fsspec.url_to_fs(path)
    name = "torchcal-00001.safetensors" if damage == "half a shard" else "manifest.json"
    system.pipe_file(f"{folder}/{name}", files_under(path).get(name, b'{"format": "torchcal-shards", ')[:-9])
    system.pipe_file(f"{folder}/.torchcal-00003.safetensors.0a1b2c3d.partial", b"half")
    write_shards(Net(), batches(), path, shard_size="1MB")
    assert_whole(path)


def test_a_full_disk_loses_no_finished_shard(tmp_path):
    """A limit on the size of files makes the system itself refuse the write."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def filling_up():
        for number, batch in enumerate(batches()):
            if number == 9:
                resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
            yield batch

    try:
        with pytest.raises(OSError, match=r"torchcal-00002\.safetensors") as caught:
            write_shards(Net(), filling_up(), tmp_path, **SMALL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG
    net = Net()
    write_shards(net, batches(), tmp_path, **SMALL)
    assert net.seen == list(range(400, N))
    assert_whole(tmp_path)


def test_a_shard_that_the_disk_refuses_late_is_not_committed(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="quota"):
            write_shards(Net(), batches(), tmp_path)
    assert files_under(tmp_path) == {}


def test_a_second_writer_is_refused_and_the_first_goes_on(root):
    path = f"{root}/set"

    def with_an_intruder():
        for number, batch in enumerate(batches()):
            if number == 9:
                with refused("second_writer"):
                    write_shards(Net(), batches(), path, **SMALL)
            yield batch

    write_shards(Net(), with_an_intruder(), path, **SMALL)
    assert_whole(path)


def test_of_writers_that_start_together_one_gets_the_folder(tmp_path):
    start, others_are_out, outcomes = threading.Barrier(4), threading.Event(), []

    def slow_batches():
        others_are_out.wait(20)
        yield from batches()

    def write():
        start.wait()
        try:
            outcomes.append(len(write_shards(Net(), slow_batches(), tmp_path, **SMALL).files))
        except torchcal.RefusalError as error:
            outcomes.append(error.code)
        if len(outcomes) == 3:
            others_are_out.set()

    threads = [threading.Thread(target=write) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert outcomes == ["second_writer"] * 3 + [5]
    assert_whole(tmp_path)


def test_a_writer_on_another_machine_is_known_by_its_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.02)
    elsewhere = lease.Writer("elsewhere", 1, 0, uuid.uuid4().hex)
    with lease.leased(tmp_path, elsewhere), refused("second_writer"):
        write_shards(Net(), batches(), tmp_path)

    monkeypatch.setattr(lease, "_SILENT_SECONDS", 0.1)
    (tmp_path / elsewhere.name).write_text("7")
    write_shards(Net(), batches(), tmp_path)
    assert_whole(tmp_path)


def test_a_writer_that_was_taken_for_dead_commits_nothing(tmp_path):
    def losing_the_lease():
        yield from batches()
        next(tmp_path.glob(f"{lease.PREFIX}*")).unlink()

    with refused("second_writer", "taken over"):
        write_shards(Net(), losing_the_lease(), tmp_path, **SMALL)
    assert not (tmp_path / "manifest.json").exists()


def test_a_folder_of_other_things_is_left_alone_and_bad_input_leaves_no_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with refused("would_overwrite"):
            write_shards(Net(), batches(), path)
    for data in ([], [(INPUTS, LABELS[:-1])], [{"x": INPUTS, "id": [1, 2]}]):
        with pytest.raises(torchcal.RefusalError):
            write_shards(Net(), data, tmp_path / "set")
    with pytest.raises(FileNotFoundError):
        write_shards(Net(), batches(), tmp_path / "s3:" / "bucket")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


NUMBERS = list(range(2**60, 2**60 + 4))
IDS = {
    "tensor": (torch.tensor(NUMBERS), NUMBERS),
    "list": (NUMBERS, NUMBERS),
    "hashes": ([2**64 - 1, 3, 2, 1], [2**64 - 1, 3, 2, 1]),
    "huge": ([2**80, 3, 2, 1], [str(2**80), "3", "2", "1"]),
    "numpy text": (np.array(["007", "", "日本", "=1+1"]), ["007", "", "日本", "=1+1"]),
    "series": (pd.Series(list("abcd")), list("abcd")),
    "paths": ([Path(name) for name in "abcd"], list("abcd")),
}


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize("where", ["key", "named key", "index", "array", "beside logits"])
def test_ids_come_along_to_the_calibrated_output(tmp_path, kind, where):
    ids, expected = IDS[kind]
    inputs, labels = INPUTS[:4], LABELS[:4]
    model, data, options = {
        "key": (Net(), [{"x": inputs, "labels": labels, "id": ids}], {}),
        "named key": (Net(), [{"x": inputs, "labels": labels, "file": ids}], {"ids": "file"}),
        "index": (Net(), [(inputs, labels, ids)], {"ids": 2}),
        "array": (Net(), inputs, {"labels": labels, "ids": ids, "batch_size": 4}),
        "beside logits": (None, [{"logits": LOGITS[:4], "labels": labels, "ids": ids}], {}),
    }[where]
    raw = write_shards(model, data, tmp_path / "raw", **options)
    (batch,) = apply_to_shards(TemperatureScaler(temperature=2), raw, tmp_path / "calibrated").batches()
    for found in (batch, stored(tmp_path / "calibrated")):
        assert (found["ids"] if isinstance(found["ids"], list) else found["ids"].tolist()) == expected
        assert torch.equal(found["logits"], LOGITS[:4] / 2)


def test_ids_that_cannot_be_matched_are_refused(tmp_path):
    with refused("unclear_key", "'file'"):
        write_shards(Net(), batches(), tmp_path, ids="file")
    with refused("shape", "ids"):
        write_shards(Net(), INPUTS, tmp_path, ids=list(range(N + 1)))
    with refused("shape", "ids"):
        write_shards(Net(), batches(), tmp_path, ids="id", step=lambda net, batch: (net(batch["x"])[1:], None))


def test_half_precision_must_not_turn_a_probability_into_zero(tmp_path):
    with refused("overflow", "probabilities"):
        write_shards(None, (3 * LOGITS).softmax(1), tmp_path, dtype=torch.float16)


def test_the_loader_of_a_job_serves_a_fit_too():
    assert TemperatureScaler(Net()).fit(batches()).temperature == pytest.approx(reference_temperature(LOGITS, LABELS))


def test_output_names_the_logits(tmp_path):
    class TwoHeads(Net):
        def forward(self, x):
            return {"features": x, "head": super().forward(x)}

    write_shards(TwoHeads(), batches(), tmp_path, output="head")
    assert_whole(tmp_path)


def hidden_batches(hidden, weight, bias, labels, stop_at=None):
    for number, (states, own) in enumerate(zip(hidden.split(10), labels.split(10), strict=True)):
        if number == stop_at:
            raise KeyboardInterrupt
        yield LinearLogits(states, weight, bias, scale=1.5, softcap=20.0), own


def test_hidden_states_are_stored_with_one_head(root):
    hidden, weight, bias = torch.randn(60, 9, 8), torch.randn(300, 8), torch.randn(300)
    logits = 20 * torch.tanh(1.5 * (hidden @ weight.T + bias) / 20)
    labels = torch.distributions.Categorical(logits=logits / 2).sample()
    path = f"{root}/raw"
    with pytest.raises(KeyboardInterrupt):
        write_shards(None, hidden_batches(hidden, weight, bias, labels, stop_at=3), path, shard_size=8000)
    with refused("other_job"):
        write_shards(None, hidden_batches(hidden, one_changed(weight), bias, labels), path)
    raw = write_shards(None, hidden_batches(hidden, weight, bias, labels), path, shard_size=8000)
    assert sum(name.startswith("head") for name in files_under(path)) == 1
    assert sum(map(len, files_under(path).values())) < logits.nbytes / 10

    expected = reference_temperature(logits.flatten(0, 1), labels.flatten())
    for max_memory in (None, 5000):
        scaler = TemperatureScaler(penalty=0).fit(raw, max_memory=max_memory)
        assert scaler.temperature == pytest.approx(expected, rel=2e-5)
    calibrated = apply_to_shards(scaler, raw, f"{root}/calibrated")
    assert torch.equal(stored(f"{root}/calibrated")["hidden"], hidden)
    found = torch.cat([batch["logits"].materialize() for batch in calibrated.batches()])
    torch.testing.assert_close(found, logits / scaler.temperature)
    assert float(functional.nll(calibrated)) == pytest.approx(scaler.result.nll_after, rel=1e-5)

    vector = VectorScaler().fit(logits, labels)
    apply_to_shards(vector, raw, f"{root}/probs", probabilities=True)
    torch.testing.assert_close(stored(f"{root}/probs")["probs"], vector.predict_proba(logits))


def test_a_language_model_stores_hidden_states_and_the_text_of_each_token(tmp_path):
    class Tiny(nn.Sequential):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)

    model, tokens = Tiny(nn.Embedding(50, 8), nn.Linear(8, 50)), torch.randint(50, (2, 6))
    mask = torch.tensor([[1] * 6, [1] * 3 + [0] * 3])
    batch = {"input_ids": tokens, "attention_mask": mask, "id": ["long", "short"]}
    (found,) = write_shards(model, [batch], tmp_path, step=torchcal.causal_lm_step).batches()
    assert found["ids"] == ["long"] * 5 + ["short"] * 2
    logits = model(tokens, mask)
    torch.testing.assert_close(found["logits"].materialize(), torch.cat([logits[0, :5], logits[1, :2]]))
