"""How often `Monitor` raises a false alarm, how soon a true one, and what an update costs. Every run is seeded.

`MONITOR_FILES` lists .npz files of `logits` and `labels` to resample as further streams, separated as in PATH.
"""

import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

import torchcal
from benchmarks.harness import SHRINK, duration, in_turns, overconfident, peak_memory, print_header, print_row, rows
from torchcal import Monitor, metrics

FITTED_ON, QUIET, BATCH = 1000, 50_000, 50


def beliefs(rng, n):
    """Log-odds of Beta(0.45, 0.45), and outcomes drawn from them."""
    odds = np.log(rng.gamma(0.45, size=n)) - np.log(rng.gamma(0.45, size=n))
    return torch.from_numpy(odds), torch.from_numpy(rng.logistic(size=n) < odds).long()


def served(rng, n):
    odds, labels = beliefs(rng, FITTED_ON + n)
    return torchcal.PlattScaler().fit(odds[:FITTED_ON], labels[:FITTED_ON])(odds[FITTED_ON:]), labels[FITTED_ON:]


def resampled(logits, labels, rng, n):
    fit, rest = np.split(rng.permutation(len(labels)), [FITTED_ON])
    drawn = rng.choice(rest, n)
    return torchcal.TemperatureScaler().fit(logits[fit], labels[fit])(logits[drawn]), labels[drawn]


def plain(draw, rng, n):
    return *draw(rng, n), {}


def repeated(draw, rng, n):
    logits, labels = draw(rng, n // 5)
    cases = torch.arange(n // 5).repeat_interleave(5)
    return logits[cases], labels[cases], {"groups": cases}


def audited(draw, rng, n):
    """Rows of class 1 are labelled four times as often as the others."""
    logits, labels = draw(rng, 4 * n)
    inclusion = torch.where(labels == 1, 1.0, 0.25)
    kept = (torch.from_numpy(rng.random(len(labels))) < inclusion).nonzero()[:n, 0]
    return logits[kept], labels[kept], {"inclusion": inclusion[kept]}


FORMS = {"plain rows": plain, "each row five times, with `groups=`": repeated, "audited, with `inclusion=`": audited}


def first_alarm(monitor, logits, labels, columns, batch):
    for start in range(0, len(labels), batch):
        part = slice(start, start + batch)
        if monitor.update(logits[part], labels[part], **{name: values[part] for name, values in columns.items()}).alarm:
            return monitor.status
    return None


def false_alarms(draw, form, runs, n=100_000, declared=True):
    found = []
    for seed in range(runs):
        logits, labels, columns = form(draw, np.random.default_rng(seed), n)
        found.append(first_alarm(Monitor(), logits, labels, columns if declared else {}, 500) is not None)
    return np.mean(found)


def rescaled(temperature, rng, n):
    odds, labels = beliefs(rng, n)
    return odds / temperature, labels


def fewer_positives(rng, n):
    """From 50% to 30%."""
    odds, labels = beliefs(rng, n)
    kept = (labels == 0) | torch.from_numpy(rng.random(n) < 3 / 7)
    return odds[kept], labels[kept]


CHANGES = {
    "served at T = 0.5": (partial(rescaled, 0.5), "overconfident"),
    "served at T = 2": (partial(rescaled, 2), "underconfident"),
    "positives fall from 50% to 30%": (fewer_positives, "positives are less common"),
}


def detection(change, runs):
    """The median delay, how often the change is named rightly, and the median error in its start."""
    (draw, name), found = CHANGES[change], []
    for seed in range(runs):
        rng, monitor = np.random.default_rng(seed), Monitor()
        first_alarm(monitor, *beliefs(rng, QUIET - 2000), {}, 1000)
        first_alarm(monitor, *beliefs(rng, 2000), {}, BATCH)
        status = first_alarm(monitor, *draw(rng, 20_000), {}, BATCH)
        found.append((status.n_rows - QUIET, name in status.change, abs(status.since - QUIET)))
    delays, named, errors = np.array(found).T
    return np.median(delays), named.mean(), np.median(errors)


def main(device="cpu"):
    warnings.simplefilter("ignore", torchcal.CalibrationWarning)
    runs, streams = max(2, 200 // SHRINK), {"simulated, Platt": served}
    for path in filter(None, os.environ.get("MONITOR_FILES", "").split(os.pathsep)):
        with np.load(path) as file:
            streams[f"{Path(path).stem}, temperature"] = partial(
                resampled, torch.tensor(file["logits"]), torch.tensor(file["labels"]).long()
            )
    print_header("false alarms in 100,000 rows", *FORMS)
    for name, draw in streams.items():
        print_row(name, *(f"{false_alarms(draw, form, runs):.1%}" for form in FORMS.values()))
    print()
    print_header("after 50,000 quiet rows", "median delay", "named rightly", "median error in `since`")
    for change in CHANGES:
        delay, named, error = detection(change, runs)
        print_row(change, f"{delay:.0f}", f"{named:.1%}", f"{error:.0f}")

    batch, monitor, ece = (
        overconfident(1000, 10, device, temperature=1.0),
        Monitor(),
        metrics.CalibrationError().to(device),
    )
    ours, theirs = in_turns([lambda: monitor.update(*batch), lambda: ece.update(*batch)], device)
    peaks = []
    for count in (10**6, 10**7):
        with peak_memory(device) as peak:
            for _ in range(rows(count) // 1000):
                monitor.update(*batch)
        peaks.append(f"{peak[0]:.0f}")
    print()
    print_header("update of 1,000 x 10", "an ECE update", "peak MB over 10^6 rows", "over 10^7")
    print_row(duration(ours), duration(theirs), *peaks)
