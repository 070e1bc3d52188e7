"""`output=`: models that return several things."""

from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import interpolate

import torchcal
from tests.support import simulated
from torchcal._calibrators.registry import FITTED_ON_LABELS, class_of

pytestmark = pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")

Z, Y = simulated(600, 3, bias=1.0)
Pair, Record = namedtuple("Pair", "a b"), make_dataclass("Record", ["a", "b"])
FORMS = [(dict, "b"), (Pair, "b"), (Pair, 1), (Record, "b"), (SimpleNamespace, "b"), (lambda a, b: (a, b), -1)]


class Heads(nn.Module):
    def __init__(self, form=dict):
        super().__init__()
        self.form = form

    def forward(self, x):
        return self.form(a=-x, b=x)


def parts(structure):
    return list(
        structure.values() if isinstance(structure, dict) else getattr(structure, "__dict__", {}).values() or structure
    )


@pytest.mark.parametrize(("form", "output"), FORMS)
def test_only_the_named_part_changes(form, output):
    net, expected = torchcal.VectorScaler(Heads(form), output=output).fit(Z, Y), torchcal.VectorScaler().fit(Z, Y)
    assert type(net(Z)) is type(Heads(form)(Z))
    torch.testing.assert_close(parts(net(Z)), [-Z, expected(Z)], atol=1e-4, rtol=0)
    torch.testing.assert_close(net.predict_proba(Z), expected.predict_proba(Z), atol=1e-4, rtol=0)
    bare = torchcal.VectorScaler(output=output).fit(Heads(form)(Z), Y)
    torch.testing.assert_close(parts(bare(Heads(form)(Z))), [-Z, expected(Z)])


@pytest.mark.parametrize("name", FITTED_ON_LABELS)
def test_output_is_saved_and_picks_its_labels(name, tmp_path):
    net = class_of(name)(Heads(), output="b").fit([(Z, {"a": Y.flip(0), "b": Y})])
    net.save(tmp_path / "map")
    restored = class_of(name)(Heads())
    restored.load_state_dict(net.state_dict())
    for other in (torchcal.load(tmp_path / "map", Heads()), restored):
        torch.testing.assert_close(other(Z)["b"], class_of(name)().fit(Z, Y)(Z))


def test_a_wrong_or_missing_output_is_named():
    for model, output, message in (
        (Heads(), None, "Pass output="),
        (Heads(), "c", "keys"),
        (nn.Identity(), 0, "Tensor"),
    ):
        with pytest.raises(TypeError, match=message):
            torchcal.TemperatureScaler(model, output=output).fit(Z, Y)


class Segmenter(nn.Module):
    def __init__(self, head, after):
        super().__init__()
        self.head, self.after = head, after

    def forward(self, x):
        return {"out": self.after(self.head(x))}


@pytest.mark.parametrize("cls", [torchcal.TemperatureScaler, torchcal.VectorScaler, torchcal.MatrixScaler])
@pytest.mark.parametrize("head", [nn.Conv2d(2, 3, 3, padding=1, bias=False), nn.ConvTranspose2d(2, 3, 2, 2)])
@pytest.mark.parametrize("resized", [False, True])
def test_a_final_convolution_folds(cls, head, resized):
    model = Segmenter(head, lambda x: interpolate(x, scale_factor=2, mode="bilinear") if resized else x)
    x = 4 * torch.randn(20, 2, 6, 6)
    labels = torch.distributions.Categorical(logits=model(x)["out"].movedim(1, -1) / 2 + torch.arange(3)).sample()
    net = cls(model, output="out").fit(x[:10], labels[:10])
    torch.testing.assert_close(torchcal.fold_into_linear(net, x[:2])(x), net(x), atol=1e-4, rtol=1e-4)
    model.after = torch.tanh
    with pytest.raises(ValueError, match="something follows"):
        torchcal.fold_into_linear(net, x[:2])
