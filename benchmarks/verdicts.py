"""How often `report` is right, on simulated data. Every run is seeded.

A setting draws labels from true logits. The model states those logits as they are, or with a fault.
"""

import warnings
from functools import cache

import numpy as np
import torch

import torchcal
from benchmarks.harness import print_header, print_row
from torchcal import functional as F

ROWS, RUNS = 2000, 400
CLEARED = "no evidence of miscalibration"


def _normal(rng, *shape):
    return torch.from_numpy(rng.standard_normal(shape))


def _drawn(rng, logits):
    return (logits + torch.from_numpy(rng.gumbel(size=logits.shape))).argmax(-1)


def _flipped(rng, logits):
    return (torch.from_numpy(rng.logistic(size=logits.shape)) < logits).long()


def plain(rng, n, k=10):
    logits = 2 * _normal(rng, n, k)
    return logits, _drawn(rng, logits), {}


def heavy_weights(rng, n):
    return *plain(rng, n)[:2], {"weights": rng.lognormal(-1.125, 1.5, n)}


def few_negatives(rng, n):
    """A twentieth of the negatives are kept, at weight 20."""
    logits = 1.5 * _normal(rng, 10 * n) - 4
    labels = _flipped(rng, logits)
    kept = (labels == 1) | torch.from_numpy(rng.random(10 * n) < 0.05)
    return logits[kept], labels[kept], {"weights": (20 - 19 * labels)[kept], "weighting": "sampling"}


def repeated_rows(rng, n):
    logits, labels, _ = plain(rng, n * 3 // 40)
    cases = torch.from_numpy(rng.permutation(np.arange(len(labels)).repeat(30)))
    return logits[cases], labels[cases], {"groups": cases}


def images(rng, n):
    """16 x 16 pixels of 4 classes. An image's pixels share their random draw, so they err together."""
    logits = 2 * _normal(rng, n // 50, 16, 16, 4)
    shared = torch.from_numpy(rng.gumbel(size=(len(logits), 1, 1, 4)))
    return logits.movedim(-1, 1), (logits + shared).argmax(-1), {}


def many_classes(rng, n):
    return plain(rng, n, 100)


def labels(rng, n):
    logits = 2 * _normal(rng, n, 20) - torch.linspace(0, 6, 20)
    return logits, _flipped(rng, logits), {"task": "multilabel"}


def linked_labels(rng, n):
    """The labels of a row share their random draw."""
    logits = 2 * _normal(rng, n, 20) - 1
    return logits, (torch.from_numpy(rng.logistic(size=(n, 1))) < logits).long(), {"task": "multilabel"}


def segments(rng, n):
    logits = 2 * _normal(rng, n) - 2
    return logits, _flipped(rng, logits), {"by": rng.choice(20, n, p=np.arange(1, 21) / 210)}


SETTINGS = {
    "plain rows, 10 classes": plain,
    "lognormal sampling weights, sigma 1.5": heavy_weights,
    "a twentieth of the negatives": few_negatives,
    "150 cases of 30 rows, with `groups=`": repeated_rows,
    "40 images that err together": images,
    "100 classes": many_classes,
    "20 labels": labels,
    "20 labels that err together": linked_labels,
    "20 segments": segments,
}


def class_bias(rng, k):
    logits, labels, _ = plain(rng, ROWS, k)
    return logits + 0.75 * torch.eye(k)[0], labels, {}


def cancelling_labels(rng):
    logits = 2 * _normal(rng, ROWS, 2)
    return logits + torch.tensor([0.25, -0.25]), _flipped(rng, logits), {"task": "multilabel"}


def cooled(rng, k):
    logits, labels, _ = plain(rng, ROWS, k)
    return 1.3 * logits, labels, {}


FAULTS = {
    "T = 1.3, 2 classes": (lambda rng: cooled(rng, 2), "temperature"),
    "T = 1.3, 10 classes": (lambda rng: cooled(rng, 10), "temperature"),
    "one of 2 classes raised by 0.75": (lambda rng: class_bias(rng, 2), "class_bias"),
    "one of 10 classes raised by 0.75": (lambda rng: class_bias(rng, 10), "class_bias"),
    "two labels, off by +0.25 and -0.25": (cancelling_labels, "label"),
}


def _without(options, *names):
    return {name: value for name, value in options.items() if name not in names}


@cache
def _true_error(setting, temperature):
    logits, labels, options = SETTINGS[setting](np.random.default_rng(10**6), 100 * ROWS)
    if logits.ndim > 1 and "task" not in options:  # The true probabilities as soft labels leave no noise.
        truth, options = logits.softmax(1), options | {"class_dim": 1}
    else:
        truth = labels if "weights" in options else logits.sigmoid()
    return float(F.calibration_error(temperature * logits, truth, **_without(options, "by", "groups", "weighting")))


def rates(setting, runs):
    """Of false alarms, of intervals that cover 0, and of those that cover the true ECE at T = 1.3."""
    found, truth = [], _true_error(setting, 1.3)
    for seed in range(runs):
        logits, labels, options = SETTINGS[setting](np.random.default_rng(seed), ROWS)
        report = torchcal.report(logits, labels, seed=seed, **options)
        interval = F.calibration_interval(1.3 * logits, labels, seed=seed, **_without(options, "by"))
        found.append((report.verdict != CLEARED, report.ece_low == 0, interval.low <= truth <= interval.high))
    return np.mean(found, 0)


def power(fault, runs):
    """How often it is found, and how often the first finding is of its kind."""
    draw, kind = FAULTS[fault]
    found = []
    for seed in range(runs):
        logits, labels, options = draw(np.random.default_rng(seed))
        findings = torchcal.report(logits, labels, seed=seed, **options).findings
        found.append((bool(findings), bool(findings) and findings[0].kind == kind))
    return np.mean(found, 0)


def main(device):
    warnings.simplefilter("error", torchcal.CalibrationWarning)
    print_header("calibrated, with", "false alarms", "interval covers 0", "covers the true ECE at T = 1.3")
    for setting in SETTINGS:
        print_row(setting, *(f"{rate:.1%}" for rate in rates(setting, RUNS)))
    print()
    print_header("fault", "found", "named first")
    for fault in FAULTS:
        print_row(fault, *(f"{rate:.1%}" for rate in power(fault, RUNS)))
