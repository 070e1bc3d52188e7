"""Costs that vary by row, the risk bound, and prediction sets."""

import math

import numpy as np
import pytest
import torch

from tests.support import shared_outputs, simulated, simulated_binary
from torchcal import CalibrationWarning, NotFittedError, decisions, plot
from torchcal.decisions import PredictionSets


def test_costs_may_vary_by_row_wherever_they_are_taken():
    (logits, labels), amount = simulated_binary(500, temperature=1), 50 * np.random.default_rng(0).lognormal(size=500)
    amount[0], probs, y = 0, logits.double().sigmoid().numpy(), labels.numpy()
    threshold = decisions.optimal_threshold(5, amount)
    np.testing.assert_allclose(threshold, 5 / (5 + amount))
    stacked = torch.tensor([[[0, 5], [value, 0]] for value in amount])
    for costs in ([[0, 5], [amount, 0]], stacked):
        actions = decisions.decide(logits, costs)
        assert np.array_equal(actions, probs > threshold.numpy())
        assert decisions.expected_cost(actions, labels, costs) == pytest.approx(
            np.where(actions, 5 * (1 - y), amount * y).mean()
        )
    options = np.stack([amount * probs, 5 * (1 - probs), amount / 20], 1)
    assert np.array_equal(decisions.decide(logits, stacked, abstain=amount / 20), options.argmin(1))

    weights = np.arange(500) % 3
    curve = decisions.cost_curve(
        logits, labels, false_positive=5, false_negative=amount, thresholds=[0.2], weights=weights
    )
    assert float(curve.cost) == pytest.approx(
        np.average(np.where(probs > 0.2, 5 * (1 - y), amount * y), weights=weights)
    )
    assert len(plot.cost_curve(logits, labels, false_positive=5, false_negative=amount).lines) == 1
    with pytest.raises(ValueError, match="for each sample"):
        decisions.decide(logits, [[0, 5], [amount[:-1], 0]])


def test_a_samples_cost_serves_all_its_labels():
    logits, amount = simulated_binary(40, 3)[0], torch.rand(40) * 20
    found = decisions.decide(logits, [[0, 5], [amount, 0]], task="multilabel")
    assert torch.equal(found.bool(), logits.sigmoid() > decisions.optimal_threshold(5, amount)[:, None])


def test_the_risk_bound_holds_and_is_not_idle():
    population, _ = simulated(100_000, 3, temperature=3, seed=10**6)
    confidence, broken, coverage = (2 * population).softmax(1).amax(1), [], []
    errors = 1 - population.softmax(1).amax(1)
    for seed in range(200):
        generator = torch.Generator().manual_seed(seed)
        logits = population[torch.randint(100_000, (2000,), generator=generator)]
        labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
        accepted = confidence > decisions.threshold_for_risk(2 * logits, labels, risk=0.03)
        broken.append(bool(errors[accepted].mean() > 0.03))
        coverage.append(float(accepted.float().mean()))
    best = (errors.sort().values.cumsum(0) / torch.arange(1, 100_001) <= 0.03).float().mean()
    assert np.mean(broken) <= 0.05
    assert np.mean(coverage) > 0.9 * best


def test_a_risk_out_of_reach_or_dependent_rows_are_said():
    logits, labels = simulated()
    with pytest.warns(CalibrationWarning, match="No threshold"):
        assert decisions.threshold_for_risk(logits, labels, risk=0.001) == math.inf
    with pytest.warns(CalibrationWarning, match="independent rows"):
        decisions.threshold_for_risk(logits.view(30, 20, 5), labels.view(30, 20), risk=0.4)
    curve = decisions.risk_coverage(logits, labels)
    accepted = logits.softmax(1).amax(1) > curve.threshold[300]
    assert torch.stack([curve.coverage[300], curve.risk[300]]).tolist() == pytest.approx(
        [float(accepted.double().mean()), float((logits.argmax(1) != labels)[accepted].double().mean())]
    )
    assert len(plot.risk_coverage(logits, labels, risk=0.3).lines) == 3


@pytest.mark.parametrize("per_class", [False, True])
def test_sets_equal_a_quantile_and_are_saved(per_class, tmp_path):
    logits, labels = simulated(900, 4, bias=1.0)
    scores = 1 - logits.double().softmax(1).numpy()

    def quantile(rows):
        true = scores[np.arange(900), labels][rows]
        return np.quantile(true, math.ceil((len(true) + 1) * 0.9) / len(true), method="inverted_cdf")

    limits = [quantile(labels.numpy() == k if per_class else slice(None)) for k in range(4)]
    PredictionSets(per_class=per_class).fit(logits, labels).save(tmp_path / "sets")
    sets = PredictionSets.load(tmp_path / "sets")
    assert np.array_equal(sets(logits), scores <= limits)
    assert torch.equal(sets(logits.view(9, 100, 4).mT), sets(logits).view(9, 100, 4).mT)


@pytest.mark.parametrize("per_class", [False, True])
def test_sets_cover_real_held_out_rows(per_class):
    (logits, labels), rates = shared_outputs("cifar10_resnet20"), []
    for _ in range(30):
        fit, test = torch.randperm(len(labels)).tensor_split(2)
        hit = (
            PredictionSets(per_class=per_class)
            .fit(logits[fit], labels[fit])(logits[test])
            .gather(1, labels[test, None])[:, 0]
            .double()
        )
        rates.append(labels[test].bincount(hit) / labels[test].bincount() if per_class else hit.mean()[None])
    assert torch.stack(rates).mean(0).sub(0.9).abs().max() < 0.01


def test_sets_of_single_scores_masks_and_few_rows():
    logits, labels = simulated_binary(500)
    pairs = torch.stack([0 * logits, logits], 1)
    assert torch.equal(PredictionSets().fit(logits, labels)(logits), PredictionSets().fit(pairs, labels)(pairs))
    with pytest.warns(CalibrationWarning, match="needs 9 rows"):
        sets = PredictionSets().fit(pairs[:8], labels[:8])
    assert sets(torch.tensor([[0, -50.0], [0, -math.inf]])).tolist() == [[True, True], [True, False]]
    with pytest.raises(ValueError, match="no weights"):
        PredictionSets().fit(pairs, labels, weights=torch.rand(500))
    with pytest.raises(NotFittedError):
        PredictionSets()(pairs)


def test_each_labels_positives_are_covered():
    logits = 2 * torch.randn(200_000, 3) + torch.tensor([-5.0, 0, 3])
    labels = torch.bernoulli(logits.sigmoid())
    sets = PredictionSets(per_class=True, task="multilabel").fit(logits[::2], labels[::2])(logits[1::2])
    assert ((sets[..., 1] * labels[1::2]).sum(0) / labels[1::2].sum(0)).tolist() == pytest.approx([0.9] * 3, abs=0.025)


def test_costs_by_row_serve_batches_of_one_row_or_none():
    assert decisions.optimal_threshold(5, np.array([0.0])).tolist() == [1]
    assert decisions.decide(torch.zeros(1), [[0, 5], [np.array([6.0]), 0]]).tolist() == [1]
    assert decisions.decide(torch.zeros(0), [[0, 5], [np.zeros(0), 0]]).tolist() == []
