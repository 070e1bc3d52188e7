"""`SplineScaler`."""

import json
import math

import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from torch.nn.functional import cross_entropy

import torchcal
from tests.support import ROOT, ignoring, shared_file, simulated, simulated_binary
from torchcal import PlattScaler, SplineScaler, TemperatureScaler
from torchcal import functional as F
from torchcal._core.block import Block
from torchcal._fitting.spline_objective import SplineForm, _Tile


def documented_map(logits, tensors):
    """Softmax rows, from the formula in docs/api/files.md."""
    logs = (logits * tensors["scale"] + tensors["offset"]).log_softmax(1)
    p, u, curve, weight = logs.exp(), logs - logs.mean(1, keepdim=True), tensors["curve"], tensors["weight"]
    t = (p.logit().clamp(-24.5, 24.5) / 2).asinh()
    bumps = 0.753 * (-((t[..., None] - torch.linspace(-3.2, 3.2, 10, dtype=torch.float64)) ** 2)).exp()
    mapped = curve[0] * logs + bumps @ curve[1:] + weight[:, 0] + weight[:, 1] * u
    mapped = mapped + (torch.cat([u, p], 1) @ weight[:, 2:].T if weight.shape[1] > 2 else 0)
    return (1 - tensors["smoothing"]) * mapped.softmax(1) + tensors["smoothing"] / logits.shape[1]


def bent(n, k, seed=0):
    logits, labels = simulated(n, k, temperature=1, seed=seed)
    return -(-logits.log_softmax(1)).pow(0.6) * 3, labels, logits


@pytest.mark.parametrize("k", [4, 40, 70])
@pytest.mark.sweep
def test_the_map_is_the_documented_one_and_straightens_a_bent_model(k):
    logits, labels, truth = bent(12_000, k)
    spline = SplineScaler().fit(logits[:9000], labels[:9000])
    torch.testing.assert_close(
        spline.predict_proba(logits.double()),
        documented_map(logits.double(), spline.state_dict()),
        atol=1e-7,
        rtol=1e-5,
    )
    assert spline.result.nll_after == pytest.approx(float(F.nll(spline(logits[:9000]), labels[:9000])), rel=1e-5)
    best, plain = truth[9000:].softmax(1), TemperatureScaler().fit(logits, labels)
    ordered = SplineScaler(keep_order=True).fit(logits[:9000], labels[:9000])
    excess = [float(F.nll(fit(logits[9000:]), best) - F.nll(truth[9000:], best)) for fit in (spline, ordered, plain)]
    assert max(excess[:2]) < excess[2] / 2


@pytest.mark.parametrize("k", [3, 60])
@pytest.mark.parametrize("soft", [False, True])
def test_the_gradient_is_autograds(k, soft):
    logits, labels = simulated(50, k, temperature=1)
    logits, weights, shape = logits.double(), torch.rand(50, dtype=torch.float64), SplineForm(False, False, k)
    labels = logits.flip(0).softmax(1) if soft else labels
    curve, weight = (
        torch.randn(size, dtype=torch.float64).div(5).requires_grad_() for size in ((11,), (k, shape.n_own))
    )
    offset = torch.randn(k, dtype=torch.float64)
    probs = documented_map(logits, {"scale": 0.7, "offset": offset, "smoothing": 0, "curve": curve, "weight": weight})
    loss = cross_entropy(probs.log(), labels, reduction="none") @ weights
    expected = torch.cat(
        [loss[None], loss[None], *(part.flatten() for part in torch.autograd.grad(loss, (curve, weight)))]
    )
    tile = _Tile(Block(logits, labels, weights, False, False, False), shape, 0.7, offset, None)
    torch.testing.assert_close(tile.gradient_sums(curve.detach(), weight.detach(), 0.0), expected.detach())


@pytest.mark.slow
def test_streams_masks_and_back_ends_agree_on_many_classes(monkeypatch, tmp_path):
    logits, labels, _ = bent(9000, 70)
    logits = logits.masked_fill((torch.rand(logits.shape) < 0.1) & (torch.arange(70) != labels[:, None]), -math.inf)
    expected = SplineScaler().fit(logits, labels).predict_proba(logits)
    streamed = SplineScaler().fit(
        torchcal.write_shards(None, logits, tmp_path / "set", labels=labels), max_memory="500kB"
    )
    assert streamed.result.mode == "streamed"
    monkeypatch.setenv("TORCHCAL_BACKEND", "torch")
    for other in (streamed, SplineScaler().fit(logits, labels)):
        torch.testing.assert_close(other.predict_proba(logits), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("k", [1, 2, 10, 30])
def test_a_calibrated_model_loses_little(k):
    logits, labels = simulated(25_000, k, temperature=1) if k > 1 else simulated_binary(25_000, temperature=1)
    best = logits[5000:].softmax(1) if k > 1 else logits[5000:].sigmoid()
    assert F.nll(SplineScaler().fit(logits[:5000], labels[:5000])(logits[5000:]), best) < 1.005 * F.nll(
        logits[5000:], best
    )


@pytest.mark.parametrize(
    "change", [lambda z: z * 3000, lambda z: z / 1000, lambda z: z + 20, lambda z: z - 100, lambda z: z / 100 - 3]
)
def test_the_scale_and_offset_of_scores_do_not_matter(change):
    logits, labels = simulated_binary(6000)
    found = F.nll(SplineScaler().fit(change(logits[:1000]), labels[:1000])(change(logits[1000:])), labels[1000:])
    assert found < 1.01 * F.nll(logits[1000:] / 2, labels[1000:])


def test_no_mistakes_give_a_temperature():
    logits, _ = simulated_binary(1000)
    spline = SplineScaler().fit(logits, logits > 0)
    assert spline.result.shrunk
    expected = TemperatureScaler().fit(logits, logits > 0).predict_proba(logits)
    torch.testing.assert_close(spline.predict_proba(logits), expected)
    assert spline.result.nll_after == pytest.approx(float(F.nll(spline(logits), logits > 0)), rel=1e-3)


@pytest.mark.parametrize("seed", range(24))
def test_keep_order_changes_no_prediction_or_ranking(seed):
    k, dtype = (1, 2, 3, 50)[seed % 4], (torch.float32, torch.bfloat16, torch.float64)[seed % 3]
    logits, labels = simulated(600, k, seed=seed, bias=1.0) if k > 1 else simulated_binary(600, seed=seed)
    inputs = "probs" if seed % 5 == 0 else "logits"

    def stated(z):
        return (z if inputs == "logits" else z.softmax(1) if k > 1 else z.sigmoid()).to(dtype)

    with ignoring("."):
        spline = SplineScaler(keep_order=True, inputs=inputs).fit(stated(logits.sign() * logits.abs() ** 1.5), labels)
    new = torch.randn(4000, *logits.shape[1:], dtype=torch.float64) * torch.logspace(-7, 2.5, 4000).view(
        -1, *[1] * (logits.ndim - 1)
    )
    if k == 1:
        new = stated(new).sort().values
        assert (spline(new).diff() >= 0).all()
        assert torch.equal(spline(new) > 0, new > (0.5 if inputs == "probs" else 0))
    else:
        new = stated(new + 5)
        assert torch.equal(spline(new).argmax(1), new.argmax(1))


@pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")
@pytest.mark.slow
def test_the_real_tasks():
    peers, found = json.loads(shared_file("arena_peers.json").read_text()), {"binary": [], "multiclass": []}
    with np.load(shared_file("arena.npz")) as data:
        for task, inputs in (key.split("/") for key in data.files if not key.endswith("labels")):
            x, y = torch.tensor(data[f"{task}/{inputs}"]), torch.tensor(data[f"{task}/labels"]).long()
            halves = [torch.tensor(half) for half in np.array_split(np.random.default_rng(0).permutation(len(y)), 2)]

            def nll(calibrator, x=x, y=y, halves=halves):
                pairs = (halves, halves[::-1])
                return np.mean([F.nll(calibrator.fit(x[a[:300]], y[a[:300]])(x[b].double()), y[b]) for a, b in pairs])

            best = min(scores[0] for scores in peers[task]["300"].values())
            found[peers[task]["kind"]].append(math.log(nll(SplineScaler(inputs=inputs)) / best))
            if task.endswith(".net"):
                assert nll(SplineScaler(keep_order=True, inputs=inputs)) < 1.005 * nll(TemperatureScaler(inputs=inputs))
    assert math.exp(np.mean(found["binary"])) <= 1.015
    assert math.exp(np.mean(found["multiclass"])) <= 0.965


def votes(k):
    logits, labels = simulated(3000, k, temperature=1) if k > 1 else simulated_binary(3000, temperature=1)
    probs = logits.softmax(1) if k > 1 else logits.sigmoid()
    return torch.distributions.Multinomial(10, probs).sample() / 10 if k > 1 else (probs * 10).round() / 10, labels


def test_one_pass_learns_zeros_and_new_scores_keep_their_order():
    probs, labels = votes(1)
    once = TemperatureScaler(inputs="probs").fit(
        zip(probs.split(100), labels.split(100), strict=True), max_memory="5kB"
    )
    assert once.result.mode == "one_pass"
    assert once.temperature == pytest.approx(TemperatureScaler(inputs="probs").fit(probs, labels).temperature, rel=1e-4)
    assert (once(torch.tensor([0, 0.001, 0.05, 0.1, 0.95, 0.999, 1])).diff() > 0).all()


def test_an_older_file_keeps_its_fixed_floor():
    matrix = torchcal.load(ROOT / "tests" / "fixtures" / "calibrators_v1" / "MatrixScaler.safetensors")
    zero, tiny = (torch.tensor([[least, 0.5, 0.5]], dtype=torch.float64) for least in (0, 1e-12))
    assert torch.equal(matrix(zero), matrix(tiny))


def test_platt_does_not_harm_a_small_forest():
    changes = []
    for seed in range(20):
        X, y = make_classification(2700, n_informative=5, random_state=seed)
        probs = RandomForestClassifier(10, random_state=seed).fit(X[:500], y[:500]).predict_proba(X[500:])[:, 1]
        calibrated = PlattScaler(inputs="probs").fit(probs[:200], y[500:700]).predict_proba(probs[200:])
        changes.append(
            F.brier_score(calibrated, y[700:], inputs="probs") - F.brier_score(probs[200:], y[700:], inputs="probs")
        )
    assert np.mean(changes) <= 0


@pytest.mark.parametrize("form", ["binary", "two columns", "weighted multilabel", "far scores", "keep_order"])
def test_many_yes_or_no_rows_are_fitted_in_bins_as_they_would_be_one_by_one(form, monkeypatch):
    odds, labels = simulated_binary(*((20_000, 2) if form == "weighted multilabel" else (20_000,)))
    scores = odds + odds.sin() + 1
    settings, options = {"keep_order": form == "keep_order"}, {}
    if form == "two columns":
        scores = torch.stack([torch.ones_like(scores), scores], 1)
    if form == "weighted multilabel":
        settings, options = {"task": "multilabel"}, {"weights": torch.rand(scores.shape)}
    if form == "far scores":
        scores = scores * (1 + scores.square() / 50)

    binned = SplineScaler(**settings).fit(scores, labels, **options)
    monkeypatch.setattr("torchcal._fitting.spline_bins._MANY_ROWS", math.inf)
    plain = SplineScaler(**settings).fit(scores, labels, **options)
    assert binned.result.passes < plain.result.passes
    torch.testing.assert_close(binned.predict_proba(scores), plain.predict_proba(scores), rtol=0, atol=1e-3)
    served = F.nll(binned(scores), labels, task=settings.get("task"), **options)
    assert binned.result.nll_after == pytest.approx(float(served), abs=2e-6)
