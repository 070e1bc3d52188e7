"""Whether the repairs that `report` prints help: each is run as pasted, and scored on new rows. Runs are seeded."""

import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

import torchcal
from benchmarks.harness import print_header, print_row
from torchcal import functional as F

MODELS, NEW_ROWS = 400, 60_000
SHAPES = {"binary": 1, "rare positives": 1, "two columns": 2, "5 classes": 5, "30 classes": 30, "4 labels": 4}
FAULTS = ("temperature", "bias", "curve", "segment bias", "segment temperature")


class Outcome(NamedTuple):
    kind: str
    repair: str
    gain: float
    """The least on new rows, all or a segment's own, over the raw outputs and the earlier repairs of all rows."""


def faulty_model(seed):
    """A function that draws rows of one model, which has up to three faults of any size."""
    rng = np.random.default_rng(seed)
    shape = list(SHAPES)[seed % len(SHAPES)]
    width, is_sigmoid = SHAPES[shape], SHAPES[shape] == 1 or shape == "4 labels"
    faults = rng.choice(FAULTS, rng.integers(1, 4), replace=False)
    size = {fault: rng.choice([-1, 1]) * rng.uniform(0.1, 1) * (fault in faults) for fault in FAULTS}
    offsets = torch.from_numpy(rng.standard_normal((2, width)) * (rng.random((2, width)) < 0.5 + 0.5 * (width < 3)))
    shares, spread = rng.dirichlet(np.full(rng.choice([2, 5, 20]), 2.0)), rng.uniform(1, 2.5)
    options = {"task": "multilabel"} if shape == "4 labels" else {}
    options |= {"inputs": "probs"} if rng.random() < 0.25 else {}
    is_weighted = rng.random() < 0.25

    def draw(n):
        truth = spread * torch.from_numpy(rng.standard_normal((n, width))) - 3 * (shape == "rare positives")
        noise = torch.from_numpy((rng.logistic if is_sigmoid else rng.gumbel)(size=truth.shape))
        target = (truth + noise > 0).long() if is_sigmoid else (truth + noise).argmax(1)
        by = rng.choice(len(shares), n, p=shares)
        in_first, in_last = (torch.from_numpy(by == k)[:, None] for k in (0, len(shares) - 1))
        preds = truth if is_sigmoid else truth.log_softmax(1)
        preds = preds.sign() * preds.abs() ** np.exp(size["curve"] * 0.7)
        preds = preds * (size["temperature"] + size["segment temperature"] * in_last).exp()
        preds = preds + 1.5 * (size["bias"] * offsets[0] + size["segment bias"] * offsets[1] * in_first)
        if "inputs" in options:
            preds = preds.clamp(-25, 25).sigmoid() if is_sigmoid else preds.softmax(1)
        rows = {
            "preds": preds.squeeze(1),
            "target": target.squeeze(-1),
            "by": np.array([f"s{k}" for k in range(20)])[by],
        }
        return rows | ({"weights": rng.lognormal(0, 0.7, n)} if is_weighted else {})

    return draw, options, int(rng.choice([500, 2000, 10_000]))


def outcomes(seed):
    draw, options, n_rows = faulty_model(seed)
    rows, new = draw(n_rows), draw(NEW_ROWS)
    found, earlier = [], []

    def nll(calibrator, chosen):
        preds, target = new["preds"][chosen], new["target"][chosen]
        if calibrator is None:
            return float(F.nll(preds, target, **options))
        by = {"by": new["by"][chosen]} if isinstance(calibrator, torchcal.SegmentScaler) else {}
        return float(F.nll(calibrator(preds, **by), target, task=options.get("task")))

    with warnings.catch_warnings(action="ignore", category=torchcal.CalibrationWarning):
        for finding in torchcal.report(**rows, **options).findings:
            if not finding.repair:
                found.append(Outcome(finding.kind, "", 0.0))
                continue
            repair = eval(finding.repair, {"torchcal": torchcal, **rows})
            chosen = torch.from_numpy(new["by"] == finding.where[0]) if finding.kind == "segment" else slice(None)
            gain = min(
                nll(other, rows) - nll(repair, rows) for other in (None, *earlier) for rows in (chosen, slice(None))
            )
            found.append(Outcome(finding.kind, finding.repair, gain))
            earlier += [] if finding.kind == "segment" else [repair]
    return found


def main(device):
    found = [outcome for seed in range(MODELS) for outcome in outcomes(seed)]
    print_header(f"on {MODELS} faulty models", "findings", "with a repair", "that lowers held-out NLL")
    for kind, count in Counter(outcome.kind for outcome in found).most_common():
        given = [outcome.gain for outcome in found if outcome.kind == kind and outcome.repair]
        print_row(kind, count, len(given), sum(gain > 0 for gain in given))
