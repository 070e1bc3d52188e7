"""compare: what it picks, and that its table is what cross-validation by hand gives."""

import json
import math

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from tests.support import ignoring, reference_temperature, refused, shared_outputs, simulated, simulated_binary
from torchcal import TemperatureScaler, compare
from torchcal._core.block import Block
from torchcal._fitting.folds import assign_folds
from torchcal._report import compare as workflow

CHEAP = ["none", "temperature"]


@pytest.mark.parametrize(("temperature", "expected"), [(1, "none"), (2, "temperature")])
@pytest.mark.slow
def test_the_simplest_sufficient_method_is_picked(temperature, expected):
    picks = [compare(*simulated(1000, 3, temperature, seed), seed=seed).method for seed in range(10)]
    assert picks.count(expected) >= 8


@pytest.mark.slow
def test_cifar100_gets_a_good_method():
    found = compare(*shared_outputs("cifar100_resnet20"))
    assert all("above" in reason for reason in found.skipped.values())
    assert found.rows[found.method].nll <= 1.125


@pytest.mark.slow
def test_agnews_gets_a_bias():
    found = compare(*shared_outputs("agnews_gpt2"))
    assert found.method in ("vector", "matrix", "spline")
    assert found.rows[found.method].accuracy_change > 0.25


def test_the_table_equals_leaving_one_out_by_hand():
    logits, labels = simulated(40, 3, temperature=3)
    logits = logits.double()
    others = ~torch.eye(40, dtype=torch.bool)
    held_out = torch.stack([TemperatureScaler().fit(logits[r], labels[r])(logits)[i] for i, r in enumerate(others)])
    raw, scaled = (cross_entropy(z, labels, reduction="none").numpy() for z in (logits, held_out))
    found = compare(logits, labels, methods=CHEAP, n_folds=40)
    none, temperature = found.rows.values()
    assert temperature[:4] == pytest.approx((scaled.mean(), scaled.std(ddof=1) / 40**0.5, 0, 0))
    assert none[2:4] == pytest.approx(((raw - scaled).mean(), (raw - scaled).std(ddof=1) / 40**0.5))
    assert temperature.brier == pytest.approx(float((held_out.softmax(1) - torch.eye(3)[labels]).square().sum() / 40))
    assert temperature.accuracy_change == 0
    assert found.best.temperature == pytest.approx(TemperatureScaler().fit(logits, labels).temperature)


def test_folds_are_stratified_and_seeded():
    labels = torch.tensor([0] * 95 + [1] * 5)
    for block in (
        Block(torch.zeros(100, 2), labels, None, False, False, False),
        Block(torch.zeros(100, 1), labels[:, None].float(), None, True, False, False),
    ):
        folds = assign_folds(block, 5, seed=0)
        assert folds.bincount().tolist() == [20] * 5
        assert sorted(folds[95:].tolist()) == [0, 1, 2, 3, 4]
        assert torch.equal(folds, assign_folds(block, 5, seed=0))
        assert not torch.equal(folds, assign_folds(block, 5, seed=1))


def test_best_takes_outputs_as_they_came_and_ignored_rows_count_for_nothing():
    logits, labels = simulated(400, 4)
    labels[::7] = -1
    images = logits.view(25, 4, 4, 4).movedim(-1, 1)
    state = torch.get_rng_state()
    batches = ((x, y) for x, y in zip(images.split(5), labels.view(25, 4, 4).split(5), strict=True))
    found = compare(batches, class_dim=1, ignore_index=-1, methods=["vector"], groups=False)
    flat = compare(logits[labels >= 0], labels[labels >= 0], methods=["vector"])
    assert torch.equal(state, torch.get_rng_state())
    assert found.rows["vector"].nll == pytest.approx(flat.rows["vector"].nll)
    assert_close(found.best(images).movedim(1, -1).reshape(400, 4), flat.best(logits))


def test_weighted_multilabel():
    scores, labels = simulated_binary(300, 3)
    weights = torch.rand(300) + 0.5
    found = compare(scores, labels, task="multilabel", weights=weights)
    losses = torch.nn.functional.binary_cross_entropy_with_logits(scores, labels.float(), reduction="none")
    assert found.rows["none"].nll == pytest.approx(np.average(losses.mean(1), weights=weights))
    assert list(found.rows) == list(workflow.METHODS)


@pytest.mark.parametrize("smooth", [True, False])
def test_exact_zeros_and_ones_give_a_finite_table(smooth):
    scores, labels = simulated_binary(600)
    with ignoring("probability of 0"):
        found = compare(scores.sigmoid().round(decimals=1), labels, inputs="probs", smooth=smooth)
    assert all(math.isfinite(value) for row in found.rows.values() for value in row)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["method"] == found.method != "none"
    assert f"* {found.method}" in str(found)
    assert "matrix      skipped: on a binary task" in str(found)


def test_no_calibration_is_a_temperature_of_one():
    found = compare(*simulated_binary(300, temperature=1), methods=CHEAP)
    assert (found.method, type(found.best), found.best.temperature) == ("none", TemperatureScaler, 1)


def test_costly_and_failing_methods_are_skipped_with_a_reason(monkeypatch):
    logits, labels = simulated(200, 3)
    monkeypatch.setattr(workflow, "_MOST_MATRIX_WORK", 1000)
    assert "matrix" in compare(logits, labels, methods=["matrix"]).rows

    def fail(self, source):
        raise ValueError("It failed.")

    monkeypatch.setattr("torchcal.PlattScaler._fit_columns", fail)
    skipped = compare(logits, labels).skipped
    assert "too costly for 200 rows of 3 scores" in skipped["matrix"]
    assert skipped["platt"] == "It failed."


def test_a_few_labels_get_the_spline_unless_another_method_is_clearly_better():
    assert compare(*simulated_binary(60)).method == "spline"
    scores = torch.linspace(-3, 3, 600)  # A sharp step, between rates that no temperature gives.
    labels = torch.where(scores > 1.3, torch.arange(600) % 10 > 0, torch.arange(600) % 10 == 0)
    found = compare(scores, labels)
    assert (found.method, found.reason) == ("isotonic", "the simplest that is clearly better than the spline")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["magic"]}, "methods must be one of"),
        ({"methods": "platt"}, "methods must be a list"),
        ({"n_folds": 1}, "n_folds must be at least 2"),
        ({"n_folds": 601}, "at most the 600 rows"),
        ({"max_memory": "10kB"}, "compare holds all rows"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        compare(*simulated(), **options)


def test_declared_repeats_give_the_table_of_repeated_rows():
    logits, labels = simulated(400)
    counts, methods = torch.arange(400) % 4 + 2, ["none", "temperature"]
    weighted = compare(logits, labels, weights=counts, weighting="frequency", methods=methods)
    repeated = compare(logits.repeat_interleave(counts, 0), labels.repeat_interleave(counts), methods=methods)
    assert weighted.n_units == repeated.n_units == int(counts.sum())
    assert weighted.rows["none"][:2] == pytest.approx(repeated.rows["none"][:2], rel=1e-5)
    assert weighted.rows["temperature"].nll == pytest.approx(repeated.rows["temperature"].nll, rel=5e-3)


def test_a_label_on_a_stand_in_does_not_move_the_choice():
    logits, labels = simulated(600)
    logits[7, labels[7]] = -5000
    found = compare(logits, labels, methods=["none", "temperature"])
    others = torch.arange(600) != 7
    assert found.best.temperature == pytest.approx(reference_temperature(logits[others], labels[others]), rel=1e-4)


def test_a_method_that_refuses_some_fold_is_skipped_even_if_it_was_named():
    scores, labels = torch.linspace(-8, -2, 300), torch.arange(300) == 280
    found = compare(scores, labels, methods=["none", "isotonic"], smooth=False)
    assert found.method == "none"
    assert "same outcome" in found.skipped["isotonic"]
    with refused("one_outcome"):
        compare(scores, labels, methods=["isotonic"], smooth=False)


def test_whole_weights_need_a_weighting_unless_they_only_pick_rows():
    logits, labels = simulated(400)
    with refused("unclear_weighting"):
        compare(logits, labels, weights=1 + 19 * (labels == 0), methods=CHEAP)
    picked = torch.arange(400) % 2
    found = compare(logits, labels, weights=picked, methods=CHEAP)
    assert found.best.temperature == pytest.approx(reference_temperature(logits[1::2], labels[1::2]), rel=1e-5)


def test_one_group_is_refused_unless_its_rows_are_independent():
    logits, labels = simulated(400, 3)
    image, mask = logits.T.reshape(1, 3, 20, 20), labels.view(1, 20, 20)
    for rows, groups in (((image, mask), None), ((logits, labels), torch.zeros(400).long())):
        with refused("one_group", "groups=False"):
            compare(*rows, groups=groups, methods=CHEAP)
    assert compare(image, mask, groups=False, methods=CHEAP).method == "temperature"


def test_probabilities_are_refused_unless_they_are_declared_or_stored_as_such():
    logits, labels = simulated(400, 3)
    with refused("probabilities"):
        compare(logits.softmax(1), labels, methods=CHEAP)
    best = compare([{"probs": logits.softmax(1), "labels": labels}], methods=CHEAP).best
    expected = (logits / reference_temperature(logits, labels)).softmax(1)
    assert_close(best.predict_proba(logits.softmax(1)), expected, atol=1e-4, rtol=0)


def test_similarities_get_a_map_with_an_intercept():
    margins, labels = simulated_binary(1000, temperature=1)
    similarities = 0.6 + margins / 25
    best = compare(similarities, labels, methods=[*CHEAP, "platt"]).best
    assert_close(best.predict_proba(similarities), margins.sigmoid(), atol=0.06, rtol=0)


def test_best_keeps_the_names_of_the_columns():
    pandas = pytest.importorskip("pandas")
    (logits, labels), names = simulated(400, 3), ["owl", "cat", "ant"]
    table = pandas.DataFrame(logits.numpy(), columns=names)
    best = compare(table, np.array(names)[labels], classes=names, methods=CHEAP).best
    assert best.classes == names
    assert_close(best.predict_proba(table[names[::-1]]), best.predict_proba(logits))


def test_a_large_comparison_drops_clear_losers_and_chooses_as_the_whole_table_does():
    scores, labels = simulated_binary(2**18)
    raced = compare(scores + 1, labels, n_folds=3)
    whole = compare(scores + 1, labels, n_folds=3, methods=["none", "temperature", "platt", "spline", "histogram"])
    assert raced.method == whole.method == "platt"
    assert "above" in raced.skipped["histogram"]
    assert whole.rows["histogram"].excess > 10 * whole.rows["histogram"].excess_error
    assert all(raced.rows[name].nll == whole.rows[name].nll for name in ("none", "temperature", "platt", "spline"))
