"""Logits below the resolution of their masks are read as a loss reads them: in a fit, and in both trainers."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import torchcal
from tests.lightning_support import Passing, loader, quiet_lightning, trainer
from tests.support import reference_temperature, refused
from torchcal import CalibrationCallback, TemperatureScaler, VectorScaler, functional
from torchcal._data import collector, upsampling

pytestmark = [quiet_lightning, pytest.mark.usefixtures("without_prior"), pytest.mark.filterwarnings("ignore:.*pin_mem")]


def upsampled(logits, size, **way):
    return F.interpolate(logits, size, **way or {"mode": "bilinear" if len(size) == 2 else "trilinear"})


def masks_for(logits, void=None):
    masks = torch.distributions.Categorical(logits=logits.detach().movedim(1, -1) / 2).sample()
    return masks if void is None else masks.masked_fill(torch.rand(masks.shape) < 0.1, void)


def true_temperature(logits, masks):
    counted = (masks >= 0) & (masks < logits.shape[1])
    return reference_temperature(logits.detach().movedim(1, -1)[counted], masks[counted])


@pytest.mark.parametrize("tile", [2**22, 700, 1])
@pytest.mark.parametrize(
    ("low", "size"), [((8, 6), (32, 24)), ((9, 5), (33, 17)), ((4, 7), (9, 15)), ((3, 4, 2), (6, 8, 4))], ids=str
)
@pytest.mark.sweep
def test_every_tiling_gives_the_figures_of_interpolate(low, size, tile, monkeypatch, tmp_path):
    monkeypatch.setattr(upsampling, "_HOST_TILE", tile)
    logits = 6 * torch.randn(9, 5, *low)
    full, weights = upsampled(logits, size), torch.rand(9, *size)
    masks = masks_for(full, void=-100)
    for options in ({}, {"weights": weights}, {"weights": torch.rand(9)}):
        found, expected = (TemperatureScaler().fit(outputs, masks, **options) for outputs in (logits, full))
        assert found.temperature == pytest.approx(expected.temperature, rel=1e-5)
        assert found.result.temperature_error == pytest.approx(expected.result.temperature_error, rel=1e-2)
    assert float(functional.nll(logits, masks)) == pytest.approx(float(F.cross_entropy(full, masks)), rel=1e-6)

    shards = torchcal.write_shards(None, logits, tmp_path / "raw", labels=masks)
    scaler = VectorScaler().fit(shards, max_memory="20kB")
    after = float(F.cross_entropy(upsampled(scaler(logits), size), masks))
    assert scaler.result.nll_after == pytest.approx(after, rel=1e-5)
    assert float(functional.nll(torchcal.apply_to_shards(scaler, shards, tmp_path / "out"))) == pytest.approx(after)


@pytest.mark.parametrize("shape", [(4, 16, 16), (4, 1, 16, 16), (4, 3, 16, 16)], ids=str)
def test_binary_and_multilabel_masks(shape):
    n_labels = 3 if shape[1] == 3 else 1
    logits, masks = 3 * torch.randn(4, n_labels, 4, 4), torch.randint(2, shape).float()
    expected = F.binary_cross_entropy_with_logits(upsampled(logits, (16, 16)).view(shape), masks)
    assert float(functional.nll(logits, masks, task="multilabel" if n_labels > 1 else None)) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(4, 20, 20), (4, 32, 64), (4, 8, 8), (3, 32, 32)], ids=str)
def test_a_crop_or_other_samples_are_still_refused(shape):
    with refused("shape", "same samples"):
        TemperatureScaler().fit(torch.randn(4, 5, 16, 16), torch.zeros(shape, dtype=torch.long))


def test_upsampled_rows_are_not_kept_where_the_fit_can_do_without(monkeypatch):
    monkeypatch.setattr(collector, "_UPSAMPLED_MEMORY", 2**20)
    logits = 6 * torch.randn(8, 10, 32, 32)
    full = upsampled(logits, (128, 128))
    masks = masks_for(full)
    stored, run = TemperatureScaler().fit(logits, masks), TemperatureScaler(nn.Identity()).fit(logits, masks)
    assert (stored.result.mode, run.result.mode) == ("streamed", "one_pass")
    assert [stored.temperature, run.temperature] == pytest.approx([true_temperature(full, masks)] * 2, rel=2e-5)


def segformer():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 8], "num_attention_heads": [1, 1]}
    sizes |= {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [1, 1]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=8, num_labels=4, **sizes)
    model, images = transformers.SegformerForSemanticSegmentation(config).eval(), torch.randn(12, 3, 32, 32)
    model.decode_head.classifier.weight.data *= 3 / model(images).logits.std().item()
    full = upsampled(model(images).logits, (32, 32))
    masks = masks_for(full, void=255)
    return model, images, masks, true_temperature(full, masks)


def test_segformer_is_fitted_as_its_loss_sees_it():
    model, images, masks, temperature = segformer()
    net = TemperatureScaler(model).fit([{"pixel_values": images, "labels": masks.to(torch.uint8)}])
    assert net.temperature == pytest.approx(temperature, rel=1e-5)
    assert net.result.nll_before == pytest.approx(model(images, labels=masks).loss.item(), rel=1e-5)
    folded = torchcal.fold_into_linear(net, images[:1])
    assert folded(images, labels=masks).loss.item() == pytest.approx(net.result.nll_after, rel=1e-5)


def test_segformer_in_its_trainer(tmp_path):
    model, images, masks, temperature = segformer()
    samples = [{"pixel_values": image, "labels": mask} for image, mask in zip(images, masks, strict=True)]
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True, disable_tqdm=True)
    run = transformers.Trainer(model, arguments, eval_dataset=samples)
    torchcal.hf.CalibrationMetrics().attach(run)
    assert run.evaluate()["eval_cal_temperature"] == pytest.approx(temperature, rel=1e-5)


STEPS = {
    "returns nothing": lambda module, batch: module.net(batch[0], labels=batch[1]) and None,
    "returns the output": lambda module, batch: dict(module.net(batch[0], labels=batch[1])),
    "has no loss": lambda module, batch: {"logits": module.net(batch[0]).logits},
}


@pytest.mark.parametrize("step", STEPS)
def test_segformer_under_the_callback(step, tmp_path):
    model, images, masks, temperature = segformer()
    module = Passing(STEPS[step], model)
    run = trainer(CalibrationCallback(**{"ignore_index": 255} if step == "has no loss" else {}))
    (logged,) = run.validate(module, loader(images, masks, batch_size=5), verbose=False)
    assert logged["cal_temperature"] == pytest.approx(temperature, rel=1e-5)
    run.save_checkpoint(tmp_path / "net.ckpt")
    served = torchcal.load_calibrated(module, tmp_path / "net.ckpt")
    torch.testing.assert_close(served(images).logits, model(images).logits / temperature, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("returns_logits", [False, True])
@pytest.mark.parametrize("way", [{"mode": "nearest"}, {"mode": "bilinear", "align_corners": True}], ids=str)
def test_the_callback_follows_a_loss_that_upsamples_otherwise(way, returns_logits):
    net, images = nn.Conv2d(3, 4, 4, stride=4), 8 * torch.randn(10, 3, 16, 16)
    full = upsampled(net(images), (16, 16), **way)
    masks = masks_for(full)

    def step(module, batch):
        logits = module(batch[0])
        F.cross_entropy(upsampled(logits, (16, 16), **way), batch[1])
        return {"logits": logits} if returns_logits else None

    (logged,) = trainer(CalibrationCallback()).validate(Passing(step, net), loader(images, masks), verbose=False)
    assert logged["cal_temperature"] == pytest.approx(true_temperature(full, masks), rel=1e-5)


LOSSES = {
    "flat": lambda full, masks: F.cross_entropy(full.movedim(1, -1).flatten(0, 2), masks.flatten()),
    "log_softmax": lambda full, masks: F.nll_loss(full.log_softmax(1), masks),
}


@pytest.mark.parametrize("logits_from", [None, "net"])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_callback_follows_a_loss_that_changes_the_upsampled_logits(loss, logits_from):
    net, images, way = nn.Conv2d(3, 4, 4, stride=4), 8 * torch.randn(10, 3, 16, 24), {"align_corners": True}
    full = F.interpolate(net(images), (16, 24), mode="bilinear", **way).detach()
    masks = masks_for(full)

    def step(module, batch):
        LOSSES[loss](F.interpolate(module(batch[0]), (16, 24), mode="bilinear", **way), batch[1])

    run = trainer(CalibrationCallback(logits_from=logits_from))
    (logged,) = run.validate(Passing(step, net), loader(images, masks), verbose=False)
    assert logged["cal_temperature"] == pytest.approx(true_temperature(full, masks), rel=1e-5)


def test_a_masked_class_stays_masked_when_it_is_upsampled():
    logits = 6 * torch.randn(12, 3, 4, 4)
    full = F.interpolate(logits[:, :2], (16, 16), mode="bilinear")
    masks = masks_for(full)
    logits[:, 2] = -torch.inf
    scaler = torchcal.TemperatureScaler(penalty=0).fit(logits, masks)
    assert scaler.temperature == pytest.approx(true_temperature(full, masks), rel=1e-5)
