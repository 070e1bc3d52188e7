"""Small modules and loaders for tests with a real Trainer, and float64 references for what the callback logs."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

from tests.support import reference_temperature
from torchcal import CalibrationCallback, metrics

KEYS = ("temperature", "drift", "drift_total", "ece_before", "ece_after", "nll_before", "nll_after", "converged")
KEYS += ("temperature_error", "drift_error", "drift_total_error")
WORST_NLL = torch.finfo(torch.float32).max
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "max_epochs": 1,
}

# Lightning's advice on workers, logging intervals and its own deprecations.
quiet_lightning = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore::lightning_fabric.utilities.warnings.PossibleUserWarning",
    "ignore:.*LeafSpec",
)


def trainer(*callbacks, namespace=pl, **options):
    saves = any(isinstance(callback, namespace.callbacks.Checkpoint) for callback in callbacks)
    return namespace.Trainer(callbacks=list(callbacks), **{**QUIET, "enable_checkpointing": saves, **options})


def loader(*tensors, batch_size=32, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def features(n=96, seed=0):
    """Inputs and labels that a linear layer can learn only in part."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 4, generator=generator)
    return x, torch.multinomial((2 * x[:, :3]).softmax(1), 1, generator=generator)[:, 0]


def train_and_val():
    """Four training batches and three validation batches."""
    return loader(*features(128, seed=1)), loader(*features())


def plain_loss(module, batch):
    F.cross_entropy(module(batch[0]), batch[1])


def named_logits(module, batch):
    return {"logits": module(batch[0])}


class Passing(pl.LightningModule):
    """Its inputs are its logits, and training changes nothing. `step(module, batch)` is its evaluation step."""

    def __init__(self, step=plain_loss, net=None):
        super().__init__()
        self.step, self.net = step, nn.Identity() if net is None else net
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self.unused * 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, batch)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Learning:
    """An ordinary classifier, whose validation step logs its loss and returns nothing. For either namespace."""

    def __init__(self, dropout: float = 0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 3))
        with torch.no_grad():
            self.net[1].weight.copy_(torch.eye(3, 4) / 2)
            self.net[1].bias.zero_()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


class Learner(Learning, pl.LightningModule):
    pass


class Measured(Passing):
    """Logs metric objects, alone and in a collection."""

    def __init__(self):
        super().__init__()
        self.ece, self.train_nll = metrics.CalibrationError(), metrics.NLL()
        others = {"nll": metrics.NLL(), "brier": metrics.BrierScore(), "t": metrics.OptimalTemperature()}
        self.others = MetricCollection({"coarse": metrics.CalibrationError(n_bins=2), **others})

    def training_step(self, batch, batch_idx):
        self.train_nll(*batch)
        self.log("train_nll", self.train_nll, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.ece(*batch)
        self.others.update(*batch)
        self.log("ece", self.ece)
        self.log_dict(self.others)


def validated(step, batches, net=None, options=None, **settings):
    """The callback after a stand-alone validation."""
    callback = CalibrationCallback(**settings)
    trainer(callback, **options or {}).validate(Passing(step, net), batches, verbose=False)
    return callback


def as_batches(*batches):
    return DataLoader(list(batches), batch_size=None, collate_fn=lambda batch: batch)


def best_temperature(module):
    """Of a Learner on the validation set."""
    x, y = features()
    with torch.no_grad():
        return reference_temperature(module.net[1](x), y)


def reference_scores(logits, labels, temperature=1.0, n_bins=15):
    """Top-label ECE and NLL."""
    scaled = logits.double() / temperature
    confidence, predictions = scaled.softmax(1).max(1)
    return reference_ece(confidence, predictions == labels, n_bins), float(F.cross_entropy(scaled, labels))


def reference_ece(stated, outcomes, n_bins=15):
    bins = ((stated * n_bins).ceil() - 1).clamp(min=0)
    gaps = outcomes.double() - stated
    return float(sum(gaps[bins == index].sum().abs() for index in range(n_bins)) / len(stated))


def expected_entry(logits, labels):
    temperature = reference_temperature(logits, labels)
    (ece_before, nll_before), (ece_after, nll_after) = (reference_scores(logits, labels, t) for t in (1, temperature))
    scores = {"ece_before": ece_before, "ece_after": ece_after, "nll_before": nll_before, "nll_after": nll_after}
    return {"temperature": temperature, **scores}


def assert_entry(entry, expected, tolerance=1e-5):
    assert {key: entry[key] for key in expected} == pytest.approx(expected, rel=tolerance, abs=tolerance)
