"""Small batches are checked together, and ignored regions are left out, with the results of whole tensors."""

import math

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchcal
from tests.lightning_support import as_batches, quiet_lightning, validated
from tests.support import reference_temperature, simulated
from torchcal import functional


@quiet_lightning
def test_a_segmentation_loader_with_ignored_borders():
    """Leaving rows out adds an index to each of the others, so that a block can grow past its budget."""
    z = torch.randn(16, 2, 256, 256)
    y = (z + torch.randn_like(z)).argmax(1)
    y[:, :32] = y[:, -32:] = 255
    loader = DataLoader(TensorDataset(z, y), batch_size=2)
    callback = validated(lambda module, batch: {"logits": batch[0], "labels": batch[1]}, loader, ignore_index=255)
    found = [
        torchcal.TemperatureScaler(ignore_index=255).fit(loader),
        torchcal.report(loader, ignore_index=255),
        callback,
    ]
    assert [each.temperature for each in found] == pytest.approx([0.831547] * 3, abs=3e-6)


@pytest.mark.parametrize(("container", "count"), [(iter, "2 rows break"), (list, "3 rows break")])
def test_an_error_names_the_first_bad_batch_and_not_the_first_rule(container, count):
    logits, labels = simulated(400, 3)
    logits[[53, 57, 71]], labels[90] = math.nan, 3
    batches = container(list(zip(logits.split(10), labels.split(10), strict=True)))
    with pytest.raises(ValueError, match=f"{count} that. The first is row 3 of batch 5, with nan"):
        torchcal.VectorScaler().fit(batches)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_stated_probability_on_an_edge_is_in_the_bin_below(dtype):
    stated = torch.tensor([0.2, 0.4, 0.6, 0.8], dtype=dtype)
    curve = functional.reliability_curve(stated, torch.tensor([0, 1, 0, 1]), inputs="probs", n_bins=5)
    assert curve.count.tolist() == [1, 1, 1, 1, 0]


def test_equal_logits_stay_tied_wherever_they_lie_in_a_batch():
    labels = (torch.arange(79) >= 64).long()
    for logit in torch.linspace(-2, -0.1, 64):
        for order in (labels, 1 - labels):
            assert float(functional.brier_decomposition(logit.repeat(79), order).resolution) < 1e-12


@quiet_lightning
@pytest.mark.parametrize("max_memory", [None, 400])
@pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")
def test_the_callback_logs_the_nll_of_probabilities_as_stated_and_as_served(max_memory):
    stated = torch.tensor([0.0] * 100 + [0.25] * 100 + [0.75] * 100)
    labels = torch.tensor([0] * 175 + [1] * 100 + [0] * 25)
    batches = as_batches((stated, labels))
    callback = validated(
        lambda module, batch: {"logits": batch[0], "labels": batch[1]}, batches, inputs="probs", max_memory=max_memory
    )
    expected = [
        torch.nn.functional.binary_cross_entropy(probs, labels.double()).item()
        for probs in (stated.double(), callback.calibrator.predict_proba(stated.double()))
    ]
    assert [callback.history[0][name] for name in ("nll_before", "nll_after")] == pytest.approx(expected, abs=1e-5)


def reusing_memory(parts, size):
    """As a loader that fills one buffer again for each batch."""
    buffers = [torch.empty_like(part[:size]) for part in parts]
    for batch in zip(*(part.split(size) for part in parts), strict=True):
        yield tuple(buffer[: len(own)].copy_(own) for buffer, own in zip(buffers, batch, strict=True))


@pytest.mark.parametrize("size", [1, 7, 400])
@pytest.mark.parametrize("layout", ["by row", "by class"])
def test_a_run_of_batches_holds_each_as_it_came(size, layout):
    logits, labels = simulated(1203, 5)
    weights = torch.arange(1203) % 3
    stored = logits if layout == "by row" else logits.T.contiguous().T
    scaler = torchcal.TemperatureScaler(penalty=0).fit(
        reusing_memory((stored, labels, weights), size), weighting="frequency"
    )
    repeated = (part.repeat_interleave(weights, 0) for part in (logits, labels))
    assert scaler.temperature == pytest.approx(reference_temperature(*repeated), rel=1e-6)


@pytest.mark.parametrize("bad_batch", [1, 15, 16, 100, 299])
@pytest.mark.parametrize("form", [list, iter])
def test_a_bad_score_in_a_run_of_masks_is_named_by_its_own_batch(bad_batch, form):
    batches = [(3 * torch.randn(2 + number % 3, 4), torch.ones(2 + number % 3, 4)) for number in range(300)]
    batches[bad_batch][0][1, 2] = torch.nan
    with pytest.raises(ValueError, match=f"1 row breaks that. The first is row 6 of batch {bad_batch},"):
        torchcal.TemperatureScaler(task="binary").fit(form(batches))
