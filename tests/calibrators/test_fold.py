"""A folded net gives the calibrator's logits, or folding is refused."""

import copy

import pytest
import torch
from torch import nn

import torchcal
from tests.support import ignoring
from torchcal import MatrixScaler, TemperatureScaler, VectorScaler, fold_into_linear


class Net(nn.Module):
    """The head is not the last layer to be defined, and `finish` acts on its output."""

    def __init__(self, finish=lambda net, hidden, logits: logits, width=4):
        super().__init__()
        self.head, self.body, self.dropout = nn.Linear(4, width), nn.Linear(4, 4), nn.Dropout()
        self.finish = finish

    def forward(self, x, scale=1.0):
        hidden = self.dropout(self.body(scale * x).tanh())
        return self.finish(self, hidden, self.head(hidden))


def fitted(kind, net, shape=(400, 4), **options):
    x = 3 * torch.randn(shape)
    with torch.no_grad():
        logits = TemperatureScaler(copy.deepcopy(net).eval(), temperature=0.3, class_dim=-1 if x.ndim > 2 else None)(x)
    logits = logits["logits"] if isinstance(logits, dict) else logits
    if logits.ndim == 1 or logits.shape[-1] == 1 or options.get("task") == "multilabel":
        labels = (logits + 1).sigmoid().bernoulli()
    else:
        labels = torch.distributions.Categorical(logits=logits + torch.arange(logits.shape[-1])).sample()
    with ignoring(""):
        return kind(net, **options).fit(x, labels), x


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("width", "task"), [(5, None), (2, "binary"), (1, None), (3, "multilabel")])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (TemperatureScaler, {}),
        *(
            (kind, {"center": center, "penalty": 1})
            for kind in (VectorScaler, MatrixScaler)
            for center in (True, False)
        ),
    ],
)
def test_the_folded_net_gives_the_calibrators_logits(kind, options, width, task, bias):
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Sequential(nn.Linear(8, width, bias=bias)))
    calibrator, x = fitted(kind, net, task=task, **options)
    before = copy.deepcopy(net.state_dict())
    for folded in (fold_into_linear(calibrator), fold_into_linear(calibrator, x[:2])):
        torch.testing.assert_close(folded(x), calibrator(x), rtol=1e-5, atol=5e-5)
        assert [type(module) for module in folded.modules()] == [type(module) for module in net.modules()]
        assert (folded[2][0].bias is None) == (not bias and kind is TemperatureScaler)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_by_hand():
    layer = nn.Linear(1, 2)
    layer.load_state_dict({"weight": torch.tensor([[4.0], [2.0]]), "bias": torch.tensor([1.0, 3.0])})
    scaler, _ = fitted(VectorScaler, layer, shape=(400, 1))
    scaler.weight.copy_(torch.tensor([2.0, 3.0]))
    scaler.bias.copy_(torch.tensor([0.5, 0.0]))
    folded = fold_into_linear(scaler)
    assert (folded.weight.tolist(), folded.bias.tolist()) == ([[2.0], [-3.0]], [-1.5, 3.0])


@pytest.mark.parametrize(
    ("net", "shape"),
    [
        (lambda: Net(), (400, 4)),
        (lambda: Net(), (50, 7, 4)),
        (lambda: Net(lambda net, hidden, z: {"logits": z.float(), "aside": net.body(hidden)}), (400, 4)),
        (lambda: Net(lambda net, hidden, z: z.squeeze(-1), width=1), (400, 4)),
        (lambda: Net(lambda net, hidden, z: net.dropout(z)), (400, 4)),
    ],
)
def test_an_example_finds_the_layer(net, shape):
    calibrator, x = fitted(MatrixScaler, net(), shape)
    with pytest.raises(ValueError, match="example="):
        fold_into_linear(calibrator)
    state = torch.get_rng_state()
    with torch.inference_mode():
        copies = [fold_into_linear(calibrator, example) for example in (x[:1], (x[:2], 2.0), {"x": x[:3]})]
    assert calibrator.model.training
    assert torch.equal(state, torch.get_rng_state())
    for folded in copies:
        output, expected = folded.eval()(x), calibrator.eval()(x)
        torch.testing.assert_close(output, expected, rtol=1e-5, atol=5e-5)
        assert not folded.head.weight.is_inference()
        assert not any(module._forward_hooks for module in (*folded.modules(), *calibrator.modules()))


def test_a_bare_scaler_takes_the_net_as_model():
    net, x = nn.Linear(4, 3).double().requires_grad_(False), torch.randn(5, 4).double()
    scaler = TemperatureScaler(temperature=3.0)
    folded = fold_into_linear(scaler, model=net)
    torch.testing.assert_close(folded(x), net(x) / 3)
    assert not folded.weight.requires_grad
    with pytest.raises(TypeError, match="model="):
        fold_into_linear(scaler)


def _changed(change):
    net = Net()
    change(net)
    return net


class _Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class _ByHand(Net):
    def forward(self, x):
        return self.head(x @ self.head.weight)


REFUSED = {
    "log_softmax": (lambda: Net(lambda net, hidden, z: z.log_softmax(1)), "not the untouched output"),
    "an idle clamp": (lambda: Net(lambda net, hidden, z: z.clamp(-1e4, 1e4)), "not the untouched output"),
    "an idle clamp in place": (lambda: Net(lambda net, hidden, z: z.clamp_(-1e4, 1e4)), "not the untouched output"),
    "a skip connection": (lambda: Net(lambda net, hidden, z: z + hidden), "not the untouched output"),
    "some columns": (lambda: Net(lambda net, hidden, z: z[:, :2]), "not the untouched output"),
    "a layer used twice": (lambda: Net(lambda net, hidden, z: net.head(z)), "more than once"),
    "tied weights": (
        lambda: _changed(lambda net: setattr(net.body, "weight", net.head.weight)),
        "tied to 'body.weight'",
    ),
    "shared storage": (
        lambda: _changed(lambda net: setattr(net.body, "weight", nn.Parameter(net.head.weight.detach().T))),
        "tied to",
    ),
    "weights used by hand": (_ByHand, "differs from the calibrator"),
    "weight norm": (lambda: _changed(lambda net: nn.utils.parametrizations.weight_norm(net.head)), "not a plain"),
    "a hook": (lambda: _changed(lambda net: net.head.register_forward_hook(lambda *args: args[2] + 1)), "not a plain"),
    "its own forward": (lambda: _changed(lambda net: setattr(net, "head", _Doubling(4, 4))), "not a plain"),
    "a mask in the bias": (lambda: _changed(lambda net: net.head.bias.data[:1].fill_(torch.finfo().min)), "masks a"),
    "no linear layer": (lambda: nn.Identity(), "runs no nn.Linear"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_exact_is_refused(name):
    make_net, cause = REFUSED[name]
    with pytest.raises(ValueError, match=cause):
        fold_into_linear(TemperatureScaler(make_net(), temperature=2.0), torch.randn(3, 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_refused(dtype):
    casting = Net(lambda net, hidden, z: z.float())
    for net, example in ((nn.Linear(4, 3), None), (casting, torch.randn(3, 4, dtype=dtype))):
        with pytest.raises(ValueError, match=r"Fold into model\.float\(\)"):
            fold_into_linear(TemperatureScaler(net.to(dtype), temperature=2.0), example)


def test_other_calibrators_and_axes_are_refused():
    net = nn.Linear(4, 4)
    with pytest.raises(TypeError, match="but is a Linear"):
        fold_into_linear(net)
    with pytest.raises(torchcal.NotFittedError):
        fold_into_linear(VectorScaler(net))
    with pytest.raises(ValueError, match='inputs="probs"'):
        fold_into_linear(TemperatureScaler(net, temperature=2.0, inputs="probs"))
    with pytest.raises(ValueError, match="4 classes, but the layer has 5"):
        fold_into_linear(fitted(VectorScaler, net)[0], model=nn.Linear(4, 5))
    across, x = fitted(VectorScaler, net, (100, 4, 4), class_dim=1)
    for example in (None, x):
        with pytest.raises(ValueError, match="along axis 1"):
            fold_into_linear(across, example)
    with pytest.raises(ValueError, match="more than once"):
        fold_into_linear(TemperatureScaler(nn.Sequential(net, nn.ReLU(), net), temperature=2.0), x)
    with pytest.raises(ValueError, match="tied to"):
        fold_into_linear(TemperatureScaler(nn.Sequential(net, nn.ReLU(), net), temperature=2.0))


AFFINE = {
    "platt, one score": (1, lambda net: torchcal.PlattScaler(net)),
    "platt, two columns": (2, lambda net: torchcal.PlattScaler(net)),
    "platt, multilabel": (3, lambda net: torchcal.PlattScaler(net, task="multilabel")),
    "prior, one score": (1, lambda net: torchcal.PriorShift(net, source_prior=0.5, target_prior=0.1)),
    "prior, classes": (3, lambda net: torchcal.PriorShift(net, source_prior=[0.2, 0.3, 0.5], target_prior=[1 / 3] * 3)),
}


@pytest.mark.parametrize("n_rows", [40, 2000])
@pytest.mark.parametrize("kind", AFFINE)
@pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")
def test_every_affine_map_folds_alone_and_in_a_chain(kind, n_rows):
    width, make = AFFINE[kind]
    net, x = nn.Sequential(nn.Linear(5, width, bias=False)), 4 * torch.randn(n_rows, 5)
    scaler = make(net)
    is_sigmoid = width == 1 or "multilabel" in kind
    if not scaler.is_fitted:
        truth = net(x).detach() / 2 + torch.linspace(-1, 0, width)
        scaler.fit(x, truth.sigmoid().bernoulli() if is_sigmoid else truth.softmax(1).multinomial(1)[:, 0])
    chain = torchcal.TemperatureScaler(scaler, temperature=1.7, task=scaler._spec.task)
    for calibrator, example in ((scaler, None), (scaler, x[:3]), (chain, x[:3])):
        logits = torchcal.fold_into_linear(calibrator, example)(x)
        torch.testing.assert_close(logits.sigmoid() if is_sigmoid else logits.softmax(1), calibrator.predict_proba(x))


@pytest.mark.filterwarnings("ignore::torchcal.CalibrationWarning")
def test_platt_against_the_rest_and_a_chain_with_a_curve_do_not_fold():
    net, x = nn.Sequential(nn.Linear(5, 3)), 4 * torch.randn(500, 5)
    labels = net(x).softmax(1).multinomial(1)[:, 0]
    curve = torchcal.SplineScaler(net).fit(x, labels)
    for calibrator in (torchcal.PlattScaler(net).fit(x, labels), torchcal.TemperatureScaler(curve, temperature=2)):
        with pytest.raises(TypeError, match="no affine map"):
            torchcal.fold_into_linear(calibrator, x)
