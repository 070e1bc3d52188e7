"""Figures, drawn with matplotlib from what the public functions compute.

Each function draws on `ax` and returns it. Without one it makes a figure of its own, not through pyplot, so no
global state is touched: save it with `ax.figure.savefig(path)`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

import numpy as np

from torchcal import decisions, functional
from torchcal._core.bins import Binning
from torchcal._core.errors import naming_unknown_keywords
from torchcal._measures.forecasts import Kind

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter
except ImportError as error:
    raise ImportError(
        'Plots need matplotlib, the "plot" extra: pip install matplotlib, or pip install ".[plot]" in a clone.'
    ) from error

__all__ = [
    "cost_curve",
    "draw_reliability",
    "evidence_history",
    "reliability_diagram",
    "risk_coverage",
    "temperature_history",
]

_Curve = TypeVar("_Curve")

_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00")
_GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 1, "linestyle": "--"}


@naming_unknown_keywords(functional.Options)
def reliability_diagram(
    preds: Any,
    target: Any = None,
    *,
    after: Any = None,
    ax: Axes | None = None,
    n_bins: int = 15,
    kind: Kind | None = None,
    binning: Binning = "width",
    **options: Unpack[functional.Options],
) -> Axes:
    """Observed frequency against stated probability, with counts and 95% consistency bands.

    Args:
        after: The same rows once calibrated, in the same form as `preds`, to draw beside them.

    The other arguments are those of `functional.reliability_curve`.
    """
    if kind == "classwise":
        raise ValueError('kind must be "top_label" or "positive". Draw one class by passing its column as binary.')

    def curve_of(values: Any) -> functional.ReliabilityCurve:
        return functional.reliability_curve(values, target, n_bins=n_bins, kind=kind, binning=binning, **options)

    return draw_reliability(_before_and_after(curve_of, preds, after), ax=ax)


def draw_reliability(curves: Mapping[str, functional.ReliabilityCurve], *, ax: Axes | None = None) -> Axes:
    """The reliability diagram of named curves. A calibrated model's points lie inside their bands."""
    from scipy.stats import binom

    ax, counts_ax = _stack(ax, [5, 1])
    for position, (name, curve) in enumerate(curves.items()):
        confidence, frequency, count, edges = (part.cpu().numpy() for part in curve)
        colour, full = _COLOURS[position % len(_COLOURS)], count > 0
        ece = np.average(np.abs(frequency - confidence)[full], weights=count[full])
        # At the bin's mean, since most of a confident net's rows lie at the very end of the last bin.
        # Empty bins are NaN, which breaks the line.
        ax.plot(confidence, frequency, ".-", color=colour, label=f"{name}: ECE {ece:.1%}".removeprefix(": "))
        confidence, frequency, count = confidence[full], frequency[full], count[full]
        ax.scatter(confidence, frequency, s=150 * count / count.sum(), color=colour, clip_on=False, zorder=3)
        starts, widths = edges[:-1][full], np.diff(edges)[full]
        ax.bar(starts, frequency, widths, align="edge", color=colour, alpha=0.12)
        share = widths / len(curves)
        counts_ax.bar(starts + share * (position + 0.5), count, share * 0.9, log=True, color=colour)
        trials = np.ceil(count)
        low, high = binom.interval(0.95, trials, confidence.clip(1e-12, 1 - 1e-12))
        label = "95% range if calibrated" if position == len(curves) - 1 else ""
        ax.vlines(confidence, low / trials, high / trials, color=colour, alpha=0.6, linewidth=0.7, label=label)
    ax.plot([0, 1], [0, 1], **_GUIDE)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), ylabel="observed frequency")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize="small", columnspacing=1)
    counts_ax.set(xlabel="stated probability", ylabel="count", ylim=(0.5, None))
    counts_ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    counts_ax.yaxis.set_minor_formatter(NullFormatter())
    return ax


def temperature_history(history: Any, *, ax: Axes | None = None) -> Axes:
    """T over training on `ax`, with panels beneath it for NLL and ECE before and after scaling.

    Args:
        history: A `CalibrationCallback`, or its `.history`.
    """
    entries: Sequence[Mapping[str, float]] = getattr(history, "history", history)
    if len(entries) == 0:
        raise ValueError("history is empty: the callback has not seen a validation yet.")
    ax, nll_ax, ece_ax = _stack(ax, [1, 1, 1])
    clock = "epoch" if len({entry["epoch"] for entry in entries}) == len(entries) else "step"
    # An epoch that could not be scored logs the largest float32, which would flatten the curves.
    scored = np.array([entry["nll_before"] < 1e38 for entry in entries])

    def draw(panel: Axes, key: str, unit: float = 1, **style: Any) -> None:
        values = np.where(scored, [entry[key] for entry in entries], np.nan)
        panel.plot([entry[clock] for entry in entries], values / unit, marker=".", **style)

    draw(ax, "temperature", color="black")
    ax.axhline(1, **_GUIDE)
    ax.set_ylabel("optimal T")
    for stage, colour in zip(("before", "after"), _COLOURS, strict=False):
        draw(nll_ax, f"nll_{stage}", color=colour, label=f"{stage} scaling")
        draw(ece_ax, f"ece_{stage}", unit=0.01, color=colour)
    nll_ax.set_ylabel("NLL")
    nll_ax.legend(frameon=False)
    ece_ax.set(xlabel=clock, ylabel="ECE (%)", ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


@naming_unknown_keywords(functional.Options)
def cost_curve(
    preds: Any,
    target: Any = None,
    *,
    false_positive: Any,
    false_negative: Any,
    after: Any = None,
    ax: Axes | None = None,
    **options: Unpack[functional.Options],
) -> Axes:
    """The realised cost at each threshold. If the model is calibrated, it is least at the dashed line.

    Args:
        after: The same rows once calibrated, in the same form as `preds`, to draw beside them.

    The other arguments are those of `decisions.cost_curve`.
    """
    threshold = decisions.optimal_threshold(false_positive=false_positive, false_negative=false_negative)
    ax = ax or _new_axes(5.5, 4)
    costs: dict[str, Any] = {"false_positive": false_positive, "false_negative": false_negative}
    curves = _before_and_after(lambda values: decisions.cost_curve(values, target, **costs, **options), preds, after)
    for (name, curve), colour in zip(curves.items(), _COLOURS, strict=False):
        # Where costs vary, no one threshold follows from them.
        at = int((curve.threshold - threshold).abs().argmin() if isinstance(threshold, float) else curve.cost.argmin())
        label = f"{name}: {curve.cost[at]:.4g} at {curve.threshold[at]:.3g}".removeprefix(": ")
        ax.plot(curve.threshold.numpy(), curve.cost.numpy(), color=colour, label=label)
    if isinstance(threshold, float):
        ax.axvline(threshold, label="threshold from the costs", **_GUIDE)
    ax.set(xlim=(0, 1), xlabel="threshold on the stated probability", ylabel="mean cost")
    ax.legend(frameon=False)
    return ax


@naming_unknown_keywords(functional.Options)
def risk_coverage(
    preds: Any,
    target: Any = None,
    *,
    risk: float | None = None,
    confidence: float = 0.95,
    ax: Axes | None = None,
    **options: Unpack[functional.Options],
) -> Axes:
    """The error rate of the most confident predictions against their share.

    Args:
        risk: Also mark this target, and the point that `decisions.threshold_for_risk` chooses for it.
    """
    curve, ax = decisions.risk_coverage(preds, target, **options), ax or _new_axes(5.5, 4)
    ax.plot(100 * curve.coverage.numpy(), 100 * curve.risk.numpy(), color=_COLOURS[1])
    if risk is not None:
        ax.axhline(100 * risk, label="target", **_GUIDE)
        threshold = decisions.threshold_for_risk(preds, target, risk=risk, confidence=confidence, **options)
        for at in (curve.threshold == threshold).nonzero()[:, 0]:
            label = f"above {threshold:.3g}: {curve.coverage[at]:.0%} accepted"
            ax.plot(100 * curve.coverage[at], 100 * curve.risk[at], "o", color=_COLOURS[0], label=label)
        ax.legend(frameon=False)
    ax.set(xlim=(0, 100), ylim=(0, None), xlabel="predictions accepted (%)", ylabel="error rate among them (%)")
    return ax


def evidence_history(monitor: Any, *, ax: Axes | None = None) -> Axes:
    """A `Monitor`'s evidence against the labelled rows that it has seen, with the level that raises the alarm."""
    if not monitor.history:
        raise ValueError("The monitor has seen no rows yet.")
    (rows, evidence), ax, status = np.array(monitor.history).T, ax or _new_axes(6.5, 3.5), monitor.status
    ax.plot(rows, evidence.clip(1e-6, 1e6 / monitor.alpha), color=_COLOURS[1], marker="." if len(rows) < 60 else "")
    ax.axhline(1 / monitor.alpha, label="alarm level", **_GUIDE)
    if status.alarm:
        ax.axvspan(status.since, status.n_rows, color=_COLOURS[0], alpha=0.15, linewidth=0, label=status.change)
    ax.set(yscale="log", xlim=(0, None), xlabel="labelled rows", ylabel="evidence of miscalibration")
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.legend(frameon=False, loc="upper left")
    return ax


def _before_and_after(curve_of: Callable[[Any], _Curve], preds: Any, after: Any) -> dict[str, _Curve]:
    before = curve_of(preds)
    if after is None:
        return {"": before}
    try:
        return {"before": before, "after": curve_of(after)}
    except ValueError as error:
        error.add_note('The fault is in after=, which needs the form of preds: with inputs="probs", use predict_proba.')
        raise


def _new_axes(width: float, height: float) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").add_subplot()


def _stack(ax: Axes | None, heights: list[int]) -> list[Axes]:
    """Split the space of `ax` among it and panels beneath it, all on one x axis."""
    ax = ax or _new_axes(5.5, 6)
    if (space := ax.get_subplotspec()) is None:
        raise ValueError("ax must be a subplot, as from Figure.subplots(), since its space is split into panels.")
    grid = space.subgridspec(len(heights), 1, height_ratios=heights, hspace=0.05)
    ax.set_subplotspec(grid[0])
    panels = [ax, *(ax.figure.add_subplot(grid[row], sharex=ax) for row in range(1, len(heights)))]
    for panel in panels[:-1]:
        panel.tick_params(labelbottom=False)
    return panels
