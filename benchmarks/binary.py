"""Platt and isotonic fits against scikit-learn's, on the same rows in the same run.

Our time includes checking the input and the NLL before and after. scikit-learn's Platt fit is the routine that
CalibratedClassifierCV calls, without that class's own overhead.
"""

import numpy as np

from benchmarks.harness import duration, installed, measure, print_header, print_row
from torchcal import BetaCalibrator, IsotonicCalibrator, PlattScaler, functional

ROWS = 10**6


def compare_on(name, ours, theirs, scores, labels, device):
    our_fit = measure(lambda: ours.fit(scores, labels, device=device), device)
    their_fit = measure(lambda: theirs.fit(scores, labels))
    predictions = ours.predict_proba(scores), theirs.predict(scores)
    nlls = ", ".join(f"{functional.nll(probs, labels, inputs='probs'):.6f}" for probs in predictions)
    times = duration(our_fit.seconds), duration(their_fit.seconds), f"{their_fit.seconds / our_fit.seconds:.3g}"
    print_row(f"{name}, {scores.dtype}", *times, nlls)


def main(device="cpu"):
    if not installed("sklearn"):
        print("scikit-learn is not installed, so this is skipped.")
        return
    from sklearn.calibration import _SigmoidCalibration
    from sklearn.isotonic import IsotonicRegression

    generator = np.random.default_rng(0)
    truth = 2 * generator.standard_normal(ROWS) - 1
    labels = (generator.logistic(size=ROWS) < truth).astype(np.int64)
    print_header(f"fit on {ROWS:,} rows", "torchcal", "scikit-learn", "over ours", "the two NLLs")
    for dtype in ("float32", "float64"):
        rows = (0.4 * truth + 0.5).astype(dtype), labels
        compare_on("Platt", PlattScaler(), _SigmoidCalibration(), *rows, device)
        compare_on("beta, beside their Platt", BetaCalibrator(), _SigmoidCalibration(), *rows, device)
        compare_on(
            "isotonic", IsotonicCalibrator(smooth=False), IsotonicRegression(out_of_bounds="clip"), *rows, device
        )
