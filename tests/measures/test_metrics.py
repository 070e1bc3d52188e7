import csv
import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from sklearn.isotonic import IsotonicRegression
from torchmetrics.functional.classification import binary_calibration_error, multiclass_calibration_error

from tests.support import shared_file, simulated, simulated_binary
from torchcal import functional as F


def ece(probs, labels, dtype=torch.float32, **options):
    return float(F.calibration_error(torch.tensor(probs, dtype=dtype), torch.tensor(labels), inputs="probs", **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("probs", "labels", "options", "expected"),
    [
        ([0.92, 1.0], [1, 0], {"n_bins": 10}, 0.46),
        ([0, 0, 0.3], [1, 0, 0], {"n_bins": 10}, 0.433333),
        ([0.25, 0.5], [1, 0], {"n_bins": 2}, 0.125),
        ([0.25, 0.75], [1, 1], {"kind": "positive"}, 0.5),
        ([0.25, 0.75], [1, 1], {"kind": "top_label"}, 0.25),
        ([[0.75, 0.25], [0.25, 0.75]], [1, 1], {"kind": "positive"}, 0.5),
        ([[0.75, 0.25], [0.25, 0.75]], [1, 1], {"task": "binary"}, 0.5),
        ([[0.75, 0.25], [0.25, 0.75]], [1, 1], {"kind": "top_label"}, 0.25),
        ([0.75] * 4, [1, 1, 0, 0], {"binning": "mass"}, 0.25),
        ([0.1, 0.2, 0.3, 0.9], [0, 1, 0, 0], {"binning": "mass", "n_bins": 2}, 0.475),
    ],
)
def test_small_cases(probs, labels, options, expected, dtype):
    assert ece(probs, labels, dtype, **options) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n_bins", [5, 10, 15, 20, 100])
def test_a_stated_edge_lies_in_the_bin_below(dtype, n_bins):
    edges = torch.tensor([i / n_bins for i in range(n_bins + 1)], dtype=dtype)
    curve = F.reliability_curve(edges, torch.ones(n_bins + 1), inputs="probs", n_bins=n_bins)
    assert curve.count.tolist() == [2] + [1] * (n_bins - 1)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_logits_in_any_batching(size):
    batches = zip(torch.tensor([0.3, -2, 3]).split(size), torch.tensor([1, 0, 1]).split(size), strict=True)
    assert float(F.calibration_error(batches)) == pytest.approx(0.197395, abs=1e-6)


@pytest.mark.parametrize(
    ("n", "dtype", "binning"),
    [
        pytest.param(40_000_000, torch.float32, "width", marks=pytest.mark.slow),
        (100_000, torch.float16, "width"),
        pytest.param(2**24 + 1, torch.float32, "mass", marks=pytest.mark.slow),
    ],
)
def test_sums_do_not_saturate(n, dtype, binning):
    labels = torch.zeros(n, dtype=torch.bool)
    labels[::2] = True
    curve = F.reliability_curve(torch.tensor(0.75, dtype=dtype).expand(n), labels, inputs="probs", binning=binning)
    assert curve.count[curve.count > 0].tolist() == [n]
    assert float((curve.confidence - curve.frequency).nansum()) == pytest.approx(0.25, abs=1e-7)


@pytest.mark.parametrize("inputs", ["logits", "probs"])
def test_nan_is_an_error(inputs):
    with pytest.raises(ValueError, match="NaN"):
        F.calibration_error(torch.full((3,), math.nan), torch.ones(3), inputs=inputs)


@pytest.mark.parametrize(
    "options", [{"n_bins": 0}, {"norm": "l3"}, {"kind": "positive"}, {"binning": "quantile"}, {"debias": True}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        F.calibration_error(*simulated(), **options)


def test_brier_cases():
    probs, labels = torch.tensor([0.1, 0.3, 0.6, 0.9]), torch.tensor([0, 1, 0, 1])
    assert float(F.brier_score(probs, labels, inputs="probs")) == pytest.approx(0.2175)
    for n_bins, expected in ((2, [0.07625, 0, 0.25, -0.10875]), (None, [0.0925, 0.125, 0.25, 0])):
        parts = F.brier_decomposition(probs, labels, inputs="probs", n_bins=n_bins)
        assert list(map(float, parts)) == pytest.approx(expected, abs=1e-7)
    assert float(F.brier_score([0.9, 0.9], [1, 1], inputs="probs")) == pytest.approx(0.01)


def test_a_certain_mistake_has_infinite_nll_unless_it_is_ignored():
    assert F.nll([0.0, 0.5], [1, 1], inputs="probs") == math.inf
    assert float(F.nll([1.0, 0.0, 0.5], [-100, 0, 1], inputs="probs")) == pytest.approx(math.log(2) / 2)


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_agrees_with_torchmetrics(norm):
    logits, labels = simulated(3000, 7, 1.5)
    theirs = multiclass_calibration_error(logits, labels, 7, norm=norm)
    assert float(F.calibration_error(logits, labels, norm=norm)) == pytest.approx(float(theirs), abs=1e-5)
    per_class = torch.stack(
        [binary_calibration_error(logits.softmax(1)[:, k], labels == k, norm=norm) for k in range(7)]
    )
    theirs = float({"l1": per_class.mean(), "l2": per_class.square().mean().sqrt(), "max": per_class.max()}[norm])
    assert float(F.calibration_error(logits, labels, norm=norm, kind="classwise")) == pytest.approx(theirs, abs=1e-5)


def test_agrees_with_scikit_learn():
    logits, labels = simulated(1000, 4)
    probs, weights = logits.double().softmax(1), torch.rand(1000)
    for ours, theirs in ((F.nll, sk.log_loss), (F.brier_score, sk.brier_score_loss)):
        expected = theirs(labels, probs.numpy(), sample_weight=weights.numpy())
        assert float(ours(logits, labels, weights=weights)) == pytest.approx(expected, rel=1e-5)
        assert float(ours(probs, labels, weights=weights, inputs="probs")) == pytest.approx(expected, rel=1e-6)
        assert float(ours(probs[:, 0].logit(), labels == 0)) == pytest.approx(theirs(labels == 0, probs[:, 0].numpy()))
    for binning, strategy in (("width", "uniform"), ("mass", "quantile")):
        curve = F.reliability_curve(probs[:, 0], labels == 0, inputs="probs", n_bins=10, binning=binning)
        theirs = calibration_curve(labels == 0, probs[:, 0], n_bins=10, strategy=strategy)
        np.testing.assert_allclose([curve.frequency.numpy(), curve.confidence.numpy()], theirs)
    stated, happened = probs[:, 0].numpy().round(2), (labels == 0).numpy()
    recalibrated = IsotonicRegression().fit_transform(stated, happened)
    gain = sk.brier_score_loss(happened, stated) - sk.brier_score_loss(happened, recalibrated)
    assert float(F.brier_decomposition(stated, happened, inputs="probs").reliability) == pytest.approx(gain)


def test_debiasing_removes_the_noise_from_the_squared_error():
    def mean_square(debias):
        draws = (simulated_binary(400, temperature=2.5, seed=seed) for seed in range(150))
        return np.mean([float(F.calibration_error(*draw, norm="l2", debias=debias)) ** 2 for draw in draws])

    truth = float(F.calibration_error(*simulated_binary(10**6, temperature=2.5), norm="l2")) ** 2
    assert mean_square(True) == pytest.approx(truth, rel=0.1)
    assert mean_square(False) > 1.25 * truth


MEASURES = {
    "nll": F.nll,
    "brier": F.brier_score,
    "ece": F.calibration_error,
    "debiased": lambda *a, **k: F.calibration_error(*a, norm="l2", debias=True, n_bins=4, **k),
    "top-label mass": lambda *a, **k: F.calibration_error(*a, kind="top_label", binning="mass", n_bins=6, **k),
    "classwise mass": lambda *a, **k: F.calibration_error(*a, kind="classwise", binning="mass", norm="max", **k),
    "binned split": lambda *a, **k: torch.stack(F.brier_decomposition(*a, n_bins=7, **k)),
    "isotonic split": lambda *a, **k: torch.stack(F.brier_decomposition(*a, **k)),
}


def random_rows(seed):
    """A seeded draw of task, shape, precision, masks, ignored rows and form of input."""
    generator = np.random.default_rng(seed)
    task, n = ("multiclass", "binary", "multilabel")[seed % 3], int(generator.integers(20, 120))
    k = int(generator.choice([2, 3, 60]))
    shape = (n,) if task == "binary" else (n, k)
    logits, labels = simulated(n, k, seed=seed) if task == "multiclass" else simulated_binary(*shape, seed=seed)
    if generator.random() < 0.5 and task == "multiclass":
        logits[labels != 0, 0] = logits[labels != 0, 0].where(torch.rand(int((labels != 0).sum())) < 0.5, -math.inf)
    if generator.random() < 0.5:
        labels[torch.rand(labels.shape) < 0.2] = -100
    if generator.random() < 0.4:
        probs = logits.double().softmax(1) if task == "multiclass" else logits.double().sigmoid()
        return probs, labels, {"task": task, "inputs": "probs"}
    return logits.to([torch.bfloat16, torch.float16, torch.float64][generator.integers(3)]), labels, {"task": task}


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.sweep
def test_properties(seed):
    preds, labels, options = random_rows(seed)
    order, repeats = torch.randperm(len(preds)), torch.randint(4, (len(preds),))
    for name, measure in MEASURES.items():
        expected = measure(preds, labels, **options)
        batches = list(zip(preds[order].split(7), labels[order].split(7), strict=True))
        torch.testing.assert_close(measure(batches, **options), expected, atol=1e-6, rtol=1e-6, msg=name)
        repeated = measure(preds.repeat_interleave(repeats, 0), labels.repeat_interleave(repeats, 0), **options)
        weighted = measure(preds, labels, weights=repeats, **options)
        torch.testing.assert_close(weighted, repeated, atol=1e-6, rtol=1e-6, msg=name)
    brier = float(F.brier_score(preds, labels, **options))
    for n_bins in (None, 1, 9):
        reliability, resolution, uncertainty, rest = F.brier_decomposition(preds, labels, n_bins=n_bins, **options)
        assert float(reliability - resolution + uncertainty + rest) == pytest.approx(brier, rel=1e-6)
        assert min(reliability, resolution, uncertainty) >= 0


def columns(name, *wanted):
    with shared_file(name).open() as file:
        rows = [[row[key] for key in wanted] for row in csv.DictReader(file)]
    return np.array([row for row in rows if "NA" not in row], dtype=float).T


@pytest.mark.parametrize(
    ("name", "forecast", "outcome", "expected"),
    [
        ("precip_Niamey_2016.csv", "ENS", "obs", [0.066072, 0.044115, 0.244211]),
        ("precip_Niamey_2016.csv", "EPC", "obs", [0.022350, 0.032279, 0.244211]),
        ("precip_Niamey_2016.csv", "EMOS", "obs", [0.018283, 0.030469, 0.244211]),
        ("precip_Niamey_2016.csv", "Logistic", "obs", [0.017076, 0.055541, 0.244211]),
        ("SF.FC.M1.csv", "NOAA", "rlz.M1", [0.003000, 0.014414, 0.034303]),
    ],
)
def test_published_isotonic_splits(name, forecast, outcome, expected):
    parts = F.brier_decomposition(*columns(name, forecast, outcome), inputs="probs")
    assert [round(float(part), 6) for part in parts[:3]] == expected


def test_published_top_label_ece():
    true, predicted, confidence = columns("resnet110_cifar100_top_label.csv", "true_label", "pred_label", "confidence")
    assert round(float(F.calibration_error(confidence, true == predicted, inputs="probs")), 8) == 0.18480454


@pytest.mark.parametrize(
    ("temperature", "means", "deviations"),
    [
        (1, [0.0059, 0.00008, 0.1307], [0.0015, 0.00004, 0.0014]),
        (0.5, [0.0752, 0.00665, 0.1275], [0.0024, 0.00045, 0.0015]),
        (2.5, [0.1275, 0.01899, 0.1295], [0.0024, 0.00060, 0.0013]),
    ],
)
def test_the_simulated_forecaster(temperature, means, deviations):
    generator, runs = np.random.default_rng(0), []
    for _ in range(16):
        belief = generator.beta(0.45, 0.45, 20_000)
        rows = torch.tensor(belief).logit(1e-15) / temperature, generator.random(20_000) < belief
        runs.append([F.calibration_error(*rows, n_bins=10), *F.brier_decomposition(*rows, n_bins=10)[:2]])
    # Four standard errors of a mean of 16 runs.
    assert (np.abs(np.mean(runs, 0) - means) < deviations).all()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("inputs", ["logits", "probs"])
def test_classwise_bins_of_many_classes_equal_those_of_each_class_alone(weighted, inputs):
    logits, labels = simulated(900, 40)
    logits[:, 0] += 30  # This class leaves its first bin empty.
    probs, weights = logits.double().softmax(1), (torch.rand(900) - 0.2).clamp(min=0) if weighted else None
    scores = logits.double() if inputs == "logits" else probs
    curve = F.reliability_curve(scores, labels, kind="classwise", inputs=inputs, weights=weights)
    for k in range(40):
        alone = F.reliability_curve(probs[:, k], labels == k, inputs="probs", weights=weights)
        torch.testing.assert_close([part[k] for part in curve], list(alone), equal_nan=True, check_dtype=False)
