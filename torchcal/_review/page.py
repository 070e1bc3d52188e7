"""`review`: checks its arguments, reads the rows once, and writes the page."""

from pathlib import Path
from typing import Any

import torch

from torchcal._calibrators.base import Calibrator
from torchcal._core.errors import RefusalError, check_share, naming_unknown_keywords
from torchcal._core.issues import argument, listening, warn_of, worded_by
from torchcal._core.pickles import public
from torchcal._core.ranks import Ranks
from torchcal._data.alignment import has_index, in_order_of
from torchcal._data.model import mode_issues
from torchcal._data.segments import named_columns
from torchcal._data.stored import with_segments
from torchcal._report.report import report
from torchcal._review.privacy import WithoutPaths
from torchcal._review.read import calibrated_stage, read_stage
from torchcal._review.render import render_page
from torchcal._review.replacing import check_replaceable
from torchcal._review.stage import Stage
from torchcal._storage.atomic import PathLike, atomic_path, check_writable
from torchcal.decisions._costs import cost_table, in_order_of_columns


@public("torchcal")
@naming_unknown_keywords(report)
def review(
    preds: Any,
    target: Any = None,
    path: PathLike = "review.html",
    calibrator: Calibrator | None = None,
    by: Any = None,
    *,
    costs: Any = None,
    threshold: float | None = None,
    title: str = "Calibration review",
    n_bins: int = 15,
    top_label: bool = False,
    seed: int = 0,
    **options: Any,
) -> Path:
    """Write one self-contained HTML page on a model's calibration, to mail or print. It needs matplotlib.

    Args:
        preds: The model's raw outputs, on rows that neither it nor the calibrator was fitted on. All are held.
        calibrator: A fitted one. Every figure is then shown before and after it, and it says how to read `preds`.
        by: The segments, as for `report`. A `SegmentScaler` finds its columns among them.
        costs: `costs[true, action]`, as for `decisions.decide`. The page shows the cheapest actions and their cost.
        threshold: For a binary task, call positive each probability above this, whatever the costs.

    The other arguments are those of `report`.

    Figures:
        Each comes from a public function: `report`, `plot.draw_reliability`, `functional.score_interval` and, for the
        decisions, `decisions.confusion_counts` and `expected_cost`. A binary model also gets `functional.roc_auc`, the
        slope and intercept of `PlattScaler(smooth_targets=False)`, and from `functional.reliability_curve` its deciles
        and observed over expected. The page lists the 10 most doubtful classes, and up to 1,000 segments.
        Segments of under 10 rows, or of one group, are pooled and not named. It holds no path.

    Returns:
        The path.

    Examples:
        >>> logits = torch.tensor([4.0, -4.0]).repeat_interleave(100)
        >>> labels = torch.tensor([1] * 75 + [0] * 100 + [1] * 25)
        >>> "overconfident" in review(logits, labels, "review.html", costs=[[0, 1], [4, 0]]).read_text("utf-8")
        True
    """
    # Without matplotlib this fails, which is better known before the rows are read.
    from torchcal import plot  # noqa: F401

    _check_arguments(Path(path), calibrator, threshold)
    ranks = Ranks(options.pop("process_group", None))
    if options.get("model") is None and isinstance(preds, torch.nn.Module):  # The call was review(model, loader).
        options["model"] = preds
        preds = target
        target = None

    if options.get("model") is None and options.get("step") is None:
        preds, by = with_segments(preds, by, ranks)

    # Segments and costs that have a pandas index are put in the order of the rows.
    indexed = preds if has_index(preds) else target
    columns = named_columns(in_order_of(indexed, by, "by"))
    report_options = {"n_bins": n_bins, "top_label": top_label, "seed": seed}
    before = read_stage(preds, target, calibrator, columns, ranks, report_options, options)
    if costs is not None:
        costs = cost_table(in_order_of_columns(before.columns, costs), None, indexed)

    stages, warnings = _reported_stages(before, calibrator, options.get("model"))
    if costs is not None or threshold is not None:
        _check_decidable(before, threshold)
    text = render_page(title, stages, calibrator, costs, threshold, warnings)
    if ranks.rank == 0:
        with atomic_path(path) as temporary:
            temporary.write_text(text, "utf-8", errors="backslashreplace")
    return Path(path)


def _check_arguments(path: Path, calibrator: Calibrator | None, threshold: float | None) -> None:
    check_writable(path)
    check_replaceable(path)
    if threshold is not None:
        check_share(argument("threshold"), threshold)
    if calibrator is not None and not isinstance(calibrator, Calibrator):
        raise TypeError(f"calibrator must be a fitted torchcal calibrator, but is a {type(calibrator).__name__}.")


def _reported_stages(
    before: Stage, calibrator: Calibrator | None, model: torch.nn.Module | None
) -> tuple[list[Stage], list[str]]:
    """The stages with their reports made, and the warnings that this gave, worded for a page that gets mailed."""
    with listening() as warnings, worded_by(WithoutPaths()):
        if model is not None:
            warn_of(*mode_issues(model))
        stages = [before]
        if calibrator is not None:
            stages.append(calibrated_stage(before, calibrator))
        for stage in stages:
            _ = stage.report  # It is made on first use, which must be here for its warnings to be collected.
    return stages, warnings


def _check_decidable(stage: Stage, threshold: float | None) -> None:
    has_a_label_for_each_score = stage.scores.shape == stage.labels.shape
    if threshold is not None and not (stage.is_binary or has_a_label_for_each_score):
        raise ValueError(f"{argument('threshold')} needs a binary or multilabel task. Pass {argument('costs')}.")
    if stage.labels.is_floating_point() and stage.labels.frac().any():
        text = "Decisions are counted by true class, so costs and threshold cannot take soft labels."
        raise RefusalError("uncountable_rows", text)
