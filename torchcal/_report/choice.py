"""Which method `compare` chooses, from the held-out losses of each.

Cross-validation on a few mistakes is itself noisy, and it flatters a bold map until that meets a confident mistake. So
the spline, which adapts without it, is the choice unless another method is shown to be safe beside it. The constants
were chosen on half of the data sets of `benchmarks/few_labels.py`.
"""

from collections.abc import Callable, Mapping

from torch import Tensor

MeanAndError = Callable[[Tensor], tuple[float, float]]

_DEFAULT = "spline"
_STANDARD_ERRORS, _MOST_EXCESS = 1.5, 0.02
_CLEAR_GAIN = 5
"""In nats over all independent rows."""
_LEAST_LOSS = 100
"""In nats likewise. With less, the rows hold too few mistakes to show that a simpler method is enough."""
_NEGLIGIBLE = 0.004
"""As a share of the NLL."""
_CLEARLY_BEHIND = 3
"""Standard errors. A method that is as good as the best on all folds is so far behind on one in 1% of cases."""
_BASELINES = ("none", "temperature")
"""Readers measure the others by these, and they cost next to nothing."""


def clear_losers(losses: Mapping[str, Tensor], mean_and_error: MeanAndError) -> dict[str, str]:
    """The methods that the folds so far rule out, each with the figures."""
    lowest = min(losses, key=lambda name: float(losses[name].sum()))
    preferred = [*list(losses)[: list(losses).index(lowest)], _DEFAULT]
    # Near twins differ by the luck of one fold's fits, which must not rule out the one that would win a tie.
    slack = _NEGLIGIBLE / 4 * mean_and_error(losses[lowest])[0]
    losers = {}
    for name in losses.keys() - {lowest, *_BASELINES}:
        excess, error = mean_and_error(losses[name] - losses[lowest])
        if excess > max(_CLEARLY_BEHIND * error, slack if name in preferred else slack / 100):
            n_rows = len(losses[name])
            losers[name] = f"on {n_rows:,} held-out rows its NLL was {excess:.4f} (s.e. {error:.4f}) above {lowest}'s"
    return losers


def choose(losses: Mapping[str, Tensor], mean_and_error: MeanAndError, n_rows: float) -> tuple[str, str]:
    """The method, and why. `losses` hold each row's weighted NLL, from the simplest method on."""
    lowest = min(losses, key=lambda name: float(losses[name].sum()))

    def is_as_good(name: str) -> bool:
        """A few confident mistakes make a poor method's standard error large, which must not excuse it."""
        nll, _ = mean_and_error(losses[name])
        excess, error = mean_and_error(losses[name] - losses[lowest])
        return excess <= min(_STANDARD_ERRORS * error, _MOST_EXCESS * nll) + 1e-7 * nll

    as_good = [name for name in losses if is_as_good(name)]
    simplest = "the simplest within 1.5 standard errors and 2% of the lowest NLL"
    if _DEFAULT not in losses:
        return as_good[0], simplest

    default_nll, _ = mean_and_error(losses[_DEFAULT])
    against_default = {name: mean_and_error(losses[name] - losses[_DEFAULT]) for name in as_good}
    simpler = list(losses)[: list(losses).index(_DEFAULT)]
    for name, (excess, error) in against_default.items():
        if -excess > max(error, _CLEAR_GAIN / n_rows):
            return name, "the simplest that is clearly better than the spline"
        if name in simpler and default_nll * n_rows >= _LEAST_LOSS and excess + error <= _NEGLIGIBLE * default_nll:
            return name, "the simplest that is shown to be as good as the spline"
    return _DEFAULT, "as no other method is shown to be better, or simpler and as good"
