"""What a user would run without torchcal. Each takes NumPy scores and labels; a fit gives the function that applies it.

scikit-learn's calibrators are the routines that CalibratedClassifierCV calls, without that class's own overhead.
"""

import numpy as np
import torch
from scipy.special import expit, log_expit, softmax
from sklearn import metrics
from sklearn.calibration import _SigmoidCalibration, _TemperatureScaling, calibration_curve
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, SplineTransformer
from threadpoolctl import threadpool_limits
from torch.nn.functional import cross_entropy
from torchmetrics.functional.classification import binary_calibration_error, multiclass_calibration_error


def keep_to_one_blas_thread():
    """NumPy's idle threads and torch's would spin against each other, which slows both sides several times."""
    threadpool_limits(1, "blas")


def probabilities(scores):
    return expit(scores) if scores.ndim == 1 else softmax(scores, 1)


def temperature(scores, labels):
    return _TemperatureScaling().fit(scores, labels).predict


def against_the_rest(fit_one):
    def fit(scores, labels):
        if scores.ndim == 1:
            return fit_one(scores, labels)
        maps = [fit_one(column, labels == k) for k, column in enumerate(scores.T)]

        def apply(new):
            odds = np.stack([own(column) for own, column in zip(maps, new.T, strict=True)], 1)
            return odds / odds.sum(1, keepdims=True).clip(min=1e-300)

        return apply

    return fit


@against_the_rest
def platt(scores, labels):
    return _SigmoidCalibration().fit(scores, labels).predict


@against_the_rest
def isotonic(scores, labels):
    return IsotonicRegression(out_of_bounds="clip").fit(scores, labels).predict


@against_the_rest
def histogram(scores, labels):
    def bins_of(values):
        return np.searchsorted(np.linspace(0, 1, 16)[1:-1], expit(values))

    bins = bins_of(scores)
    rates = np.bincount(bins, labels, 15) / np.bincount(bins, minlength=15).clip(min=1)
    return lambda new: rates[bins_of(new)]


def regression_on(features, scores, labels):
    model = make_pipeline(features, LogisticRegression()).fit(scores.reshape(len(scores), -1), labels)
    return lambda new: model.predict_proba(new.reshape(len(new), -1))


def beta(scores, labels):
    return regression_on(FunctionTransformer(lambda z: np.hstack([log_expit(z), -log_expit(-z)])), scores, labels)


def spline(scores, labels):
    """On several scores, where a spline also learns confusions, this is the matrix."""
    return regression_on(SplineTransformer(n_knots=9), scores, labels) if scores.ndim == 1 else matrix(scores, labels)


def matrix(scores, labels):
    return regression_on(FunctionTransformer(), scores, labels)


def vector(scores, labels):
    """By autograd and L-BFGS."""
    logits, labels = torch.from_numpy(scores), torch.from_numpy(labels)
    weight, bias = (logits.new_full(logits.shape[1:], start, requires_grad=True) for start in (1, 0))
    solver = torch.optim.LBFGS([weight, bias], max_iter=50, line_search_fn="strong_wolfe")

    def closure():
        solver.zero_grad()
        loss = cross_entropy(logits * weight + bias, labels)
        loss.backward()
        return loss

    solver.step(closure)
    return lambda new: (torch.from_numpy(new) * weight.detach() + bias.detach()).softmax(1)


def prior_shift(scores, labels):
    """Ten steps of expectation and maximisation (Saerens et al., 2002)."""
    stated, ratios = probabilities(scores), 1.0
    for _ in range(10):
        adjusted = stated * ratios
        ratios = (adjusted / adjusted.sum(1, keepdims=True)).mean(0) * scores.shape[1]
    return lambda new: softmax(new + np.log(ratios), 1)


def calibration_error(scores, labels):
    scores, labels = torch.from_numpy(scores), torch.from_numpy(labels)
    if scores.ndim == 1:
        return binary_calibration_error(scores, labels)
    return multiclass_calibration_error(scores, labels, scores.shape[1])


def nll(scores, labels):
    """torch's own losses, which are far quicker than scikit-learn's."""
    scores, labels = torch.from_numpy(scores), torch.from_numpy(labels)
    if scores.ndim == 1:
        return torch.nn.functional.binary_cross_entropy_with_logits(scores, labels.to(scores.dtype))
    return cross_entropy(scores, labels)


def brier_score(scores, labels):
    classes = None if scores.ndim == 1 else range(scores.shape[1])
    return metrics.brier_score_loss(labels, probabilities(scores), labels=classes)


def roc_auc(scores, labels):
    return metrics.roc_auc_score(labels, scores)


def reliability_curve(scores, labels):
    stated = probabilities(scores)
    if scores.ndim == 1:
        return calibration_curve(labels, stated, n_bins=15)
    return calibration_curve(stated.argmax(1) == labels, stated.max(1), n_bins=15)


def report(scores, labels):
    """Its main figures, with no test or interval."""
    return [part(scores, labels) for part in (nll, brier_score, calibration_error, reliability_curve, temperature)]


def compare(scores, labels):
    """Five folds of scikit-learn's three methods, where ours tries up to eight."""
    folds = KFold(5).split(scores)
    fits = (temperature, platt, isotonic)
    return [fit(scores[seen], labels[seen])(scores[held_out]) for seen, held_out in folds for fit in fits]


def prediction_sets(scores, labels):
    least = np.quantile(probabilities(scores)[np.arange(len(labels)), labels], 0.1)
    return lambda new: probabilities(new) >= least


def risk_coverage(scores, labels):
    stated = probabilities(scores)
    mistakes = (stated.argmax(1) != labels)[np.argsort(-stated.max(1))]
    return mistakes.cumsum() / np.arange(1, len(labels) + 1)


def decide(scores, labels):
    return (probabilities(scores) @ (1 - np.eye(scores.shape[1], dtype=scores.dtype))).argmin(1)
