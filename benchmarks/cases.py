"""The main uses of torchcal as calls to time. They keep to the first release's API, so any commit can run them."""

import warnings
from functools import partial

import torch

import torchcal
from benchmarks.harness import SHRINK, overconfident, rows


def data(n, k, device, dtype=torch.float32, **faults):
    warnings.filterwarnings("ignore", ".*are missing", torchcal.CalibrationWarning)
    logits, labels = overconfident(rows(n), k if SHRINK == 1 else min(k, 50), device, **faults)
    return logits.to(dtype), labels


def fit(name, n, k, device, **options):
    logits, labels = data(n, k, device, **options)
    return lambda: getattr(torchcal, name)().fit(logits, labels).result.nll_after


def binary_fit(name, shape, device, **settings):
    """Independent yes-or-no outputs that are too bold, and for a map with an intercept also biased."""
    torch.manual_seed(0)
    truth = (
        2 * torch.randn(rows(shape[0]), *(size if SHRINK == 1 else min(size, 4) for size in shape[1:]), device=device)
        - 1
    )
    logits, labels = 2 * truth + 0.5 * (name != "TemperatureScaler"), torch.bernoulli(truth.sigmoid())
    return lambda: getattr(torchcal, name)(**settings).fit(logits, labels).result.nll_after


def confused_matrix_fit(n, k, device):
    logits, labels = data(n, k, device, class_bias=0.5)
    logits += 0.6 * logits.roll(1, 1)
    return lambda: torchcal.MatrixScaler().fit(logits, labels).result.nll_after


def stream(n, k, size, max_memory, device, home=None):
    logits, labels = data(n, k, home or device)
    batches = list(zip(logits.split(size), labels.split(size), strict=True))
    return lambda: torchcal.TemperatureScaler().fit(iter(batches), device=device, max_memory=max_memory).temperature


def measure(name, n, k, device, **options):
    logits, labels = data(n, k, device)
    return lambda: float(getattr(torchcal.functional, name)(logits, labels, **options))


def report(n, k, device):
    logits, labels = data(n, k, device)
    return lambda: torchcal.report(logits, labels).reliability


def comparison(n, k, device):
    logits, labels = data(n, k, device, class_bias=0.5)
    scores = logits.diff()[:, 0] if k == 2 else logits

    def chosen_nll():
        found = torchcal.compare(scores, labels)
        return found.rows[found.method].nll

    return chosen_nll


def fitted_layer(name, k, device):
    if name == "TemperatureScaler":
        return torchcal.TemperatureScaler(temperature=2.1).to(device)
    return getattr(torchcal, name)().fit(*data(5000, k, device, class_bias=0.5))


def forward(name, n, k, device):
    layer, logits = fitted_layer(name, k, device), data(n, k, device)[0]
    return lambda: layer(logits)[0, 0]


def metric_epoch(metric, device):
    """100 updates of 64 x 10, and the value."""
    logits, labels = overconfident(rows(6400), 10, device)
    metric, batches = metric.to(device), list(zip(logits.split(64), labels.split(64), strict=True))

    def epoch():
        metric.reset()
        for batch in batches:
            metric.update(*batch)
        return float(metric.compute())

    return epoch


def temperature(n, k, device, **options):
    logits, labels = data(n, k, device, **options)
    return lambda: torchcal.TemperatureScaler().fit(logits, labels).temperature


CASES = {
    "temperature, 10,000 x 100": partial(temperature, 10_000, 100),
    "temperature, 50,000 x 1,000": partial(temperature, 50_000, 1000),
    "temperature, 1,000,000 x 10": partial(temperature, 10**6, 10),
    "temperature, 2,048 x 50,257": partial(temperature, 2048, 50_257),
    "temperature, 50,000 x 1,000 bfloat16": partial(temperature, 50_000, 1000, dtype=torch.bfloat16),
    "temperature, 200 batches of 250 x 1,000": partial(stream, 50_000, 1000, 250, None),
    "one pass, 50,000 x 1,000": partial(stream, 50_000, 1000, 2000, "1MB"),
    "temperature, 64 x 4 x 128 x 128 multilabel": partial(
        binary_fit, "TemperatureScaler", (64, 4, 128, 128), task="multilabel", class_dim=1
    ),
    "Platt, 1,000,000": partial(binary_fit, "PlattScaler", (10**6,)),
    "beta, 1,000,000": partial(binary_fit, "BetaCalibrator", (10**6,)),
    "spline, 1,000,000": partial(binary_fit, "SplineScaler", (10**6,)),
    "Platt, 25,000 x 1,000": partial(fit, "PlattScaler", 25_000, 1000, class_bias=0.5),
    "compare, 1,000,000": partial(comparison, 10**6, 2),
    "compare, 10,000 x 100": partial(comparison, 10_000, 100),
    "compare, 2,000 x 1,000": partial(comparison, 2000, 1000),
    "vector, 25,000 x 1,000": partial(fit, "VectorScaler", 25_000, 1000, class_bias=0.5),
    "matrix, 5,000 x 100": partial(fit, "MatrixScaler", 5000, 100, class_bias=0.5),
    "matrix, 25,000 x 1,000": partial(fit, "MatrixScaler", 25_000, 1000, class_bias=0.5),
    "matrix, 25,000 x 1,000 with confusions": partial(confused_matrix_fit, 25_000, 1000),
    "report, 10,000 x 1,000": partial(report, 10_000, 1000),
    "ECE, 50,000 x 1,000": partial(measure, "calibration_error", 50_000, 1000),
    "classwise ECE, 20,000 x 1,000": partial(measure, "calibration_error", 20_000, 1000, kind="classwise"),
    "Brier score, 20,000 x 1,000": partial(measure, "brier_score", 20_000, 1000),
    "temperature layer, 256 x 1,000": partial(forward, "TemperatureScaler", 256, 1000),
    "vector layer, 256 x 1,000": partial(forward, "VectorScaler", 256, 1000),
    "100 metric updates of 64 x 10": lambda device: metric_epoch(torchcal.metrics.CalibrationError(), device),
}
"""Each takes a device, and gives a call that returns one number of its result."""
