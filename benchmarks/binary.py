"""Platt and isotonic fits against scikit-learn's, on the same rows in the same run.

    python -m benchmarks.binary [--rows 1000000] [--repeats 7] [--quick]

Our time includes checking the input and the NLL before and after. scikit-learn's Platt fit is the routine that
CalibratedClassifierCV calls, without that class's own overhead.
"""

import argparse
import platform
import statistics
import time

import numpy as np
import sklearn
import torch
from scipy.special import expit, xlogy
from sklearn.calibration import _SigmoidCalibration
from sklearn.isotonic import IsotonicRegression

from torchcal import IsotonicCalibrator, PlattScaler

PAIRS = {
    "Platt": (PlattScaler, _SigmoidCalibration),
    "isotonic": (lambda: IsotonicCalibrator(smooth=False), lambda: IsotonicRegression(out_of_bounds="clip")),
}


def race(makers, scores, labels, repeats):
    """The fitted models and their median seconds. They take turns, so that a busy moment costs both alike."""
    models = [make().fit(scores, labels) for make in makers]
    seconds = [[] for _ in makers]
    for _ in range(repeats):
        for make, times in zip(makers, seconds, strict=True):
            start = time.perf_counter()
            make().fit(scores, labels)
            times.append(time.perf_counter() - start)
    return models, [statistics.median(times) for times in seconds]


def nll(probs, labels):
    probs = np.asarray(probs, dtype=np.float64)
    return -np.mean(xlogy(labels, probs) + xlogy(1 - labels, 1 - probs))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--quick", action="store_true", help="20,000 rows, once: shows only that it runs")
    args = parser.parse_args()
    rows, repeats = (20_000, 1) if args.quick else (args.rows, args.repeats)

    rng = np.random.default_rng(0)
    truth = 2 * rng.standard_normal(rows) - 1
    labels = (rng.random(rows) < expit(truth)).astype(np.int64)
    print(
        f"{rows:,} rows, median of {repeats}; {platform.machine()}, {torch.get_num_threads()} threads; "
        f"torch {torch.__version__}, scikit-learn {sklearn.__version__}"
    )
    print(
        f"{'fit':<10}{'dtype':<9}{'ours (s)':>9}{'theirs (s)':>12}{'ratio':>7}{'our NLL':>11}{'their NLL':>11}  passes"
    )
    for name, makers in PAIRS.items():
        for dtype in ("float32", "float64"):
            scores = (0.4 * truth + 0.5).astype(dtype)
            (ours, theirs), (our_time, their_time) = race(makers, scores, labels, repeats)
            our_nll, their_nll = nll(ours.predict_proba(scores).numpy(), labels), nll(theirs.predict(scores), labels)
            print(
                f"{name:<10}{dtype:<9}{our_time:9.3f}{their_time:12.3f}{our_time / their_time:7.2f}"
                f"{our_nll:11.6f}{their_nll:11.6f}{ours.result.passes:8.0f}"
            )


if __name__ == "__main__":
    main()
