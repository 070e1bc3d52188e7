"""Five scikit-learn models, how each is miscalibrated, and Platt against isotonic as the calibration set grows.

After Niculescu-Mizil and Caruana, "Predicting good probabilities with supervised learning", 2005, who found
Platt scaling ahead below 200 to 1,000 cases. The data here are synthetic.

    python examples/classic_models.py [--quick] [--out DIR]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import make_classification
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from torchcal import CalibrationWarning, IsotonicCalibrator, PlattScaler
from torchcal import functional as F

SIZES = [2**power for power in range(5, 14)]


def models(n_trees):
    return {
        "boosted trees": AdaBoostClassifier(DecisionTreeClassifier(max_depth=4), n_estimators=n_trees, random_state=0),
        "SVM": SVC(),
        "naive Bayes": GaussianNB(),
        "random forest": RandomForestClassifier(n_trees, random_state=0),
        "logistic regression": LogisticRegression(),
    }


def outputs(model, features):
    """What the calibrators take, how it is declared, and the model's own idea of a probability."""
    if isinstance(model, SVC):  # It has only margins, which the paper stretches over [0, 1].
        margins = torch.tensor(model.decision_function(features))
        return margins, "logits", (margins - margins.min()) / (margins.max() - margins.min())
    probs = torch.tensor(model.predict_proba(features)[:, 1])
    return probs, "probs", probs


def learning_curves(scores, inputs, labels, pool, test, sizes, repeats):
    """The mean held-out Brier score of each method at each size."""
    methods = {"Platt": PlattScaler(inputs=inputs), "isotonic": IsotonicCalibrator(smooth=False, inputs=inputs)}
    briers = {name: np.zeros(len(sizes)) for name in methods}
    for seed in range(repeats):
        rows = np.random.default_rng(seed).permutation(pool)
        for position, size in enumerate(sizes):
            for name, method in methods.items():
                method.fit(scores[rows[:size]], labels[rows[:size]])
                briers[name][position] += float(F.brier_score(method(scores[test]), labels[test])) / repeats
    return briers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="small models, three sizes and one repeat")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the figure")
    args = parser.parse_args()
    n_train, n_trees, sizes, repeats = (400, 10, SIZES[:6:2], 1) if args.quick else (4000, 200, SIZES, 20)
    # Calibration sets that are too small are the subject here.
    warnings.simplefilter("ignore", CalibrationWarning)

    # Redundant features break naive Bayes's assumption, as real ones do. The classes overlap: where they barely do,
    # Platt's smoothed targets are too modest, and isotonic can lead on the smallest sets too.
    features, labels = make_classification(
        n_train + 4 * sizes[-1], n_features=30, n_informative=8, n_redundant=16, class_sep=0.4, random_state=0
    )
    held_out = torch.tensor(labels[n_train:])
    pool, test = np.split(np.arange(len(held_out)), 2)

    figure = Figure(figsize=(16, 6.5), layout="constrained")
    print(f"Held-out Brier score by the size of the calibration set, mean of {repeats} draws\n")
    print(f"{'':<12}" + "".join(f"{size:>8}" for size in sizes))
    for (name, model), (top, bottom) in zip(models(n_trees).items(), figure.subplots(2, 5).T, strict=True):
        scores, inputs, probs = outputs(model.fit(features[:n_train], labels[:n_train]), features[n_train:])
        own = probs[test], held_out[test]
        raw, ece = float(F.brier_score(*own, inputs="probs")), float(F.calibration_error(*own, inputs="probs"))
        briers = learning_curves(scores, inputs, held_out, pool, test, sizes, repeats)

        ahead = [str(size) for size, gap in zip(sizes, briers["isotonic"] - briers["Platt"], strict=True) if gap > 0]
        verdict = f"Platt is ahead at {', '.join(ahead) or 'no size'}"
        print(f"{name}: uncalibrated Brier {raw:.4f} and ECE {ece:.3f}; {verdict}")
        for method, values in briers.items():
            print(f"  {method:<10}" + "".join(f"{value:8.4f}" for value in values))
            bottom.semilogx(sizes, values, marker=".", label=method)

        curve = F.reliability_curve(*own, inputs="probs")
        occupied = curve.count > 0
        top.plot(curve.confidence[occupied], curve.frequency[occupied], marker=".", color="black")
        top.plot([0, 1], [0, 1], color="0.5", linestyle="--")
        top.set(title=name, xlabel="stated probability", ylabel="observed frequency")
        bottom.set(title=f"uncalibrated: {raw:.4f}", xlabel="calibration rows", ylabel="held-out Brier score")
    bottom.legend(frameon=False)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "classic_models.png", dpi=50 if args.quick else 100)
    print(f"\nWrote {args.out / 'classic_models.png'}")


if __name__ == "__main__":
    main()
