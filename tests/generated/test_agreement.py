"""Generated inputs go through the scalers, the metrics, `report` and the callback, and are held to float64 references.

A failure prints its shrunk `Case`. `running.py` says how to run more examples, or other ones.
"""

import contextlib
import math
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st

import torchcal
from tests.generated import containers, reference
from tests.generated.draws import CONTAINERS, READ_ONCE, Case, cases
from tests.generated.running import generated
from tests.generated.thresholds import thresholds
from tests.generated.training import STREAMS, evaluate, run_of
from tests.generated.values import rows_of, values_of
from tests.lightning_support import quiet_lightning
from torchcal import functional, metrics

# Small random inputs earn many warnings: few groups, missing classes, no optimum.
pytestmark = [pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning"), quiet_lightning]

WITHOUT_MODEL = tuple(name for name in CONTAINERS if name != "model and loader")

MEAN_TOLERANCE = 3e-6
"""A few roundings of float32. A case has at most 4,000 rows, so the loss of one moves a mean by about 1e-4."""
T_TOLERANCE = 2e-5
"""Relative. The manual promises 1e-5 even in one pass, and float32 adds to that."""
MOST_EXCESS = 1e-6
"""In nats for each label: how far above its minimum a fit may stop."""


def close_to(expected, leeway=0.0):
    return pytest.approx(expected, rel=MEAN_TOLERANCE, abs=MEAN_TOLERANCE + leeway)


def prepared(case):
    values = values_of(case)
    assume(values.counted_weights.any())  # With no row that counts, there is nothing to compute.
    return values, rows_of(case, values)


@contextlib.contextmanager
def calls_with(case, values):
    with thresholds(case.small_thresholds), containers.delivered(case, values) as call:
        yield call


@contextlib.contextmanager
def unless_screened(rows, in_one_pass):
    """Drops an example that is refused, if the reference shows cause."""
    try:
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always", torchcal.CalibrationWarning)
            yield
    except torchcal.RefusalError as error:
        has_cause = {
            "one_outcome": reference.has_one_outcome(rows),
            "worse_than_chance": reference.temperature(rows) is None,
            "off_grid": in_one_pass and reference.temperature(rows) is None,
            "stand_ins_in_one_pass": in_one_pass,
        }
        assume(not has_cause.get(error.code, False))
        raise


def may_keep_only_sums(case):
    return case.container in READ_ONCE and case.max_memory is not None


def assert_temperature(found, rows):
    if reference.temperature(rows) is None:
        assert 0 < found < math.inf
        return
    optimum = reference.temperature(rows)
    if reference.information(rows, optimum) > 65:
        assert found == pytest.approx(optimum, rel=T_TOLERANCE)
    else:  # It is shrunk, as `tests/calibrators/test_few_labels.py` checks.
        assert min(optimum, 1) / 1.001 < found < max(optimum, 1) * 1.001


def assert_applies(scaler, case, mapped):
    """`forward` and `predict_proba` give the `mapped` rows, to within the rounding of the dtype that they return."""
    if case.inputs == "probs":  # With no labels, nothing says which rows to ignore, so junk would be refused.
        case = replace(case, ignored_outputs=None)
    outputs = containers.tensors_of(case, values_of(case))[0]
    for method, expected in ((scaler.eval(), mapped.logits), (scaler.predict_proba, mapped.probs)):
        result = method(outputs)
        assert result.shape == outputs.shape
        assert result.device == outputs.device
        found = containers.as_flat_rows(case, result)[mapped.is_counted]
        expected = expected[mapped.is_counted]
        size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(found, expected, rtol=2 * torch.finfo(result.dtype).eps, atol=2e-5 * size)


def fit_unless_refused(scaler, case, call, rows):
    """Only a temperature fits in one pass. The others may refuse rows that come once and exceed the budget."""
    arguments, keywords = call()
    try:
        with unless_screened(rows, in_one_pass=False):
            scaler.fit(*arguments, **keywords, **containers.fit_options(case))
    except ValueError as error:
        assume(not (may_keep_only_sums(case) and "write_shards" in str(error)))
        raise


@generated(40, case=cases())
def test_a_temperature_is_the_float64_optimum(case):
    values, rows = prepared(case)
    scaler = torchcal.TemperatureScaler(containers.model_of(case), **containers.settings(case))
    with calls_with(case, values) as call:
        arguments, keywords = call()
        with unless_screened(rows, may_keep_only_sums(case)):
            result = scaler.fit(*arguments, **keywords, **containers.fit_options(case)).result
        scaled = rows.at(scaler.temperature)
        if not rows.has_exact_zeros:  # `tests/calibrators/test_unstated.py` checks what those become.
            assert_applies(scaler, case, scaled)

    in_one_pass = result.mode == "one_pass"
    assert may_keep_only_sums(case) or not in_one_pass
    assert result.n_samples == rows.n_labels
    assert_temperature(scaler.temperature, rows)
    if not rows.has_exact_zeros:
        assert result.converged or reference.temperature(rows) is None
        assert result.nll_before == close_to(reference.nll(rows.at(1)))
        assert result.nll_after == close_to(reference.nll(scaled))


@generated(
    20,
    case=cases(widths=(2, 3, 5), most_scores=1500, most_batches=6),
    kind=st.sampled_from(["VectorScaler", "MatrixScaler"]),
    penalty=st.sampled_from([1.0, 30.0, "auto"]),
    center=st.booleans(),
)
def test_an_affine_fit_scores_its_own_map_and_is_optimal(case, kind, penalty, center):
    if kind == "MatrixScaler" and case.task == "multilabel":
        # A matrix computes a row's other labels from an ignored label's output. So that must be a real output.
        case = replace(case, ignored_outputs=None, inputs="logits")
    values, rows = prepared(case)
    assume(not rows.has_exact_zeros)
    scaler = getattr(torchcal, kind)(
        containers.model_of(case), penalty=penalty, center=center, **containers.settings(case)
    )
    with calls_with(case, values) as call:
        fit_unless_refused(scaler, case, call, rows)
        weight = scaler.weight.cpu().double().numpy()
        bias = scaler.bias.cpu().double().numpy()
        mapped = reference.affine(rows, weight, bias, center)
        assert_applies(scaler, case, mapped)

    assert scaler.result.n_samples == rows.n_labels
    assert scaler.result.nll_before == close_to(reference.nll(rows.at(1)))
    assert scaler.result.nll_after == close_to(reference.nll(mapped))

    # "auto" chooses its own penalty, a class with no rows is left out, and the penalty leaves T free to run away.
    if penalty != "auto" and reference.has_every_outcome(rows) and reference.temperature(rows) is not None:
        if containers.fit_options(case).get("weighting") == "sampling":
            rows = reference.with_mean_weight_of_one(rows)
        assert reference.affine_excess(rows, weight, bias, center, penalty) < MOST_EXCESS * rows.n_labels


@generated(20, case=cases(tasks=["binary"], most_scores=1000, most_batches=6), smooth_targets=st.booleans())
def test_platt_scaling_is_the_float64_optimum(case, smooth_targets):
    values, rows = prepared(case)
    assume(not rows.has_exact_zeros)
    is_sampled = containers.fit_options(case).get("weighting") == "sampling"
    has_masks = case.mask is not None and case.inputs == "logits"
    # Platt's targets are defined by counts of rows, and would give a masked row an infinite loss.
    smooth_targets = smooth_targets and not is_sampled and not has_masks
    scaler = torchcal.PlattScaler(containers.model_of(case), smooth_targets=smooth_targets, **containers.settings(case))
    with calls_with(case, values) as call:
        fit_unless_refused(scaler, case, call, rows)
        slope = scaler.slope.cpu().double().numpy().reshape(1)
        intercept = scaler.intercept.cpu().double().numpy().reshape(1)
        mapped = reference.affine(rows, slope, intercept, center=False)
        assert_applies(scaler, case, mapped)

    assert scaler.result.n_samples == rows.n_labels
    assert scaler.result.nll_after == close_to(reference.nll(mapped))
    assert smooth_targets or not scaler.result.shrunk
    # Unless the outcomes overlap, a threshold separates them, and there is no optimum.
    if reference.outcomes_overlap(rows) and not scaler.result.shrunk:
        if smooth_targets:
            rows = reference.with_platt_targets(rows)
        rows = reference.with_mean_weight_of_one(rows)
        assert reference.affine_excess(rows, slope, intercept, center=False, penalty=0) < MOST_EXCESS * rows.n_labels


@generated(30, case=cases(containers=WITHOUT_MODEL), n_bins=st.sampled_from([15, 1, 4, 100]), classwise=st.booleans())
def test_functional_metrics_have_their_float64_values(case, n_bins, classwise):
    values, rows = prepared(case)
    kind = "classwise" if classwise and case.task == "multiclass" else None
    with calls_with(case, values) as call:

        def measured(metric, **options):
            arguments, keywords = call()
            return metric(*arguments, **keywords, **options, **containers.settings(case))

        assert float(measured(functional.nll)) == close_to(reference.nll(rows))
        assert float(measured(functional.brier_score)) == close_to(reference.brier(rows))
        found = measured(functional.calibration_error, n_bins=n_bins, kind=kind)
        assert float(found) == close_to(*reference.ece(rows, n_bins, kind))
        parts = measured(functional.brier_decomposition)
        assert float(parts.reliability) == close_to(reference.isotonic_reliability(rows))


@generated(
    20,
    case=cases(containers=STREAMS, most_scores=1000, most_batches=6),
    validate_args=st.booleans(),
    by_forward=st.booleans(),
)
def test_metric_classes_have_their_float64_values(case, validate_args, by_forward):
    values, rows = prepared(case)
    device = "cpu" if case.device == "cpu" else "cuda"
    tensors = containers.tensors_of(case, values)

    def measured(metric_class):
        metric = metric_class(validate_args=validate_args, **containers.settings(case)).to(device)
        add = metric if by_forward else metric.update
        for batch in containers.producer(case, tensors):
            add(*batch)
        return float(metric.compute())

    with thresholds(case.small_thresholds):
        assert measured(metrics.NLL) == close_to(reference.nll(rows))
        assert measured(metrics.BrierScore) == close_to(reference.brier(rows))
        assert measured(metrics.CalibrationError) == close_to(*reference.ece(rows))
        with unless_screened(rows, in_one_pass=True):
            assert_temperature(measured(metrics.OptimalTemperature), rows)


@generated(20, case=cases(most_scores=1500, most_batches=6))
def test_a_report_has_the_float64_figures(case):
    values, rows = prepared(case)
    options = containers.settings(case) | containers.fit_options(case)
    with calls_with(case, values) as call:
        arguments, keywords = call()
        with unless_screened(rows, may_keep_only_sums(case)):
            report = torchcal.report(*arguments, model=containers.model_of(case), **keywords, **options)

    assert report.n_samples == rows.n_labels
    assert (report.accuracy, report.mean_confidence) == close_to(reference.accuracy_and_confidence(rows))
    assert report.nll == close_to(reference.nll(rows))
    assert report.brier == close_to(reference.brier(rows))
    assert report.ece == close_to(*reference.ece(rows))
    if report.decomposition == "isotonic":
        assert report.reliability == close_to(reference.isotonic_reliability(rows))

    in_one_pass = may_keep_only_sums(case)
    if math.isnan(report.temperature):
        assert in_one_pass
        assert reference.temperature(rows) is None
        return
    assert_temperature(report.temperature, rows)
    scaled = rows.at(report.temperature)
    if not rows.has_exact_zeros:
        assert report.nll_after == close_to(reference.nll(scaled))
    if not (in_one_pass or rows.has_exact_zeros):  # In one pass the ECE after scaling is interpolated.
        assert report.ece_after == close_to(*reference.ece(scaled))


def assert_logged_before(logged, rows):
    assert logged["ece_before"] == close_to(*reference.ece(rows))
    if reference.nll(rows) < math.inf:  # An infinite NLL is logged as a finite one, so that a monitor can rank it.
        assert logged["nll_before"] == close_to(reference.nll(rows))


@generated(
    15, case=cases(containers=STREAMS, most_scores=1000, most_batches=6, weighted=False), calls_loss=st.booleans()
)
def test_the_callback_logs_the_float64_figures(case, calls_loss):
    values, rows = prepared(case)
    run = run_of(case, calls_loss)
    batches = containers.batches_of(case, containers.tensors_of(case, values))
    in_one_pass = case.max_memory is not None

    with thresholds(case.small_thresholds), unless_screened(rows, in_one_pass):
        logged = evaluate(run, "validate", batches)
    if "temperature" not in logged or (logged["converged"], logged["temperature"]) == (0, 1):  # It has no fit.
        assert reference.temperature(rows) is None
        assert_logged_before(logged, rows)
        assert logged.get("nll_after", logged["nll_before"]) == logged["nll_before"]
        return
    temperature = run.callback.temperature
    assert logged["temperature"] == close_to(temperature)
    assert_temperature(temperature, rows)
    assert_logged_before(logged, rows)
    if not rows.has_exact_zeros:
        assert logged["nll_after"] == close_to(reference.nll(rows.at(temperature)))
    if not (in_one_pass or rows.has_exact_zeros):  # In one pass the ECE after scaling is interpolated.
        assert logged["ece_after"] == close_to(*reference.ece(rows.at(temperature)))

    # The test gets only the first half of the batches, so that a second fit or a stale figure would show.
    has_zeros = rows.has_exact_zeros
    n_batches = math.ceil(len(batches) / 2)
    rows = rows.first(sum(case.batch_sizes[:n_batches]) * math.prod(case.extent))
    if rows.n_labels and not has_zeros:
        with thresholds(case.small_thresholds):
            logged = evaluate(run, "test", batches[:n_batches])
        assert run.callback.temperature == temperature
        assert_logged_before(logged, rows)
        assert logged["nll_after"] == close_to(reference.nll(rows.at(temperature)))
        assert logged["ece_after"] == close_to(*reference.ece(rows.at(temperature)))


def test_rounded_probabilities_are_scored_as_served_after_a_temperature_of_exactly_one():
    case = Case(seed=6, batch_sizes=(64,), temperature=1.0, inputs="probs", dtype="float16", ignored="scattered")
    values, rows = prepared(case)
    batches = containers.batches_of(case, containers.tensors_of(case, values))
    logged = evaluate(run_of(replace(case, container="loader"), calls_loss=False), "validate", batches)
    assert logged["temperature"] == 1
    assert logged["ece_after"] == close_to(*reference.ece(rows.at(1.0)))
    assert logged["ece_after"] != close_to(logged["ece_before"])
