"""Both back ends against float64 autograd. Without a GPU, Triton runs in its interpreter."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import reference_temperature, simulated
from torchcal import CalibrationWarning, MatrixScaler, TemperatureScaler, VectorScaler, functional
from torchcal._core.ranks import Ranks
from torchcal._data.collector import collect
from torchcal._data.feed import Feed
from torchcal._data.layout import Contract
from torchcal._data.progress import Progress
from torchcal._data.reader import Batch, Reader
from torchcal._fitting.affine import fit_affine
from torchcal._fitting.grid import SCALES
from torchcal._fitting.temperature import fit_temperature
from torchcal._kernels import backends as choice
from torchcal._kernels.torch_ops import backend as blocked

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "torch":
        return blocked
    return pytest.importorskip("torchcal._kernels.triton.backend")


def plain(n, k, dtype=torch.float32):
    return (3 * torch.randn(n, k)).to(dtype), torch.randint(k, (n,)), None


def masked(n, k, value, dtype=torch.float32):
    """The first three quarters of the classes are masked, which covers whole tiles of columns."""
    logits, _, _ = plain(n, k, dtype)
    logits[::2, : 3 * k // 4] = value
    return logits, torch.randint(3 * k // 4, k, (n,)), None


def confident(margin):
    logits, labels, _ = plain(50, 10)
    return logits / 10 + margin * torch.eye(10)[labels], labels, None


def rising(n, k):
    """Each tile of columns holds a new maximum."""
    return torch.randn(n, k) + torch.linspace(0, 12, k), torch.randint(k, (n,)), None


CASES = {
    **{f"{n}x{k}": lambda n=n, k=k: plain(n, k) for n, k in [(1, 2), (700, 2), (131, 3), (37, 100), (9, 1001)]},
    "256000 classes": lambda: plain(1, 256_000, torch.bfloat16),
    "rising maximum": lambda: rising(3, 5000),
    **{str(t): lambda t=t: plain(33, 17, t) for t in (torch.float16, torch.bfloat16, torch.float64)},
    "-inf": lambda: masked(4, 4500, -math.inf),
    **{
        f"minimum of {t}": lambda t=t: masked(9, 20, torch.finfo(t).min, t)
        for t in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    },
    "p = 0.999": lambda: confident(9.1),
    "p = 0.999999": lambda: confident(16),
    "offset": lambda: (plain(30, 7)[0] - 1000, torch.randint(7, (30,)), None),
    "ties": lambda: (torch.randint(3, (200, 6)).float(), torch.randint(6, (200,)), None),
    "class-major": lambda: (3 * torch.randn(19, 300).T, torch.randint(19, (300,)), None),
    "strided": lambda: (torch.randn(60, 140)[::2, ::2], torch.randint(70, (60,))[::2], torch.rand(60)[::2]),
    "weights": lambda: (*plain(90, 5)[:2], torch.randint(3, (90,))),
    "soft": lambda: (plain(40, 6)[0], torch.randn(40, 6).softmax(1), torch.rand(40)),
}


@pytest.fixture
def case(request):
    """A block, and the same rows in float64 with their mask, targets and weights."""
    logits, labels, weights = CASES[request.param]()
    (block,) = Reader(Contract()).read(Batch(logits.to(DEVICE), labels, weights))
    mask = logits <= torch.finfo(logits.dtype).min
    targets = labels if labels.ndim == 2 else torch.zeros(logits.shape).scatter_(1, labels[:, None], 1)
    weights = torch.ones(len(logits)) if weights is None else weights
    return block, logits.double().masked_fill(mask, 0), mask, targets.double(), weights.double()


def row_losses(logits, mask, targets):
    return -(logits.masked_fill(mask, -1e300).log_softmax(1).masked_fill(mask, 0) * targets).sum(1)


def assert_sums_close(actual, expected, block, per_row):
    slack = 1e-6 if block.scores.dtype == torch.float64 and not block.soft else 1
    torch.testing.assert_close(actual.cpu(), expected.detach(), rtol=2e-5 * slack, atol=per_row * len(block) * slack)


@pytest.mark.parametrize("case", CASES, indirect=True)
def test_temperature_sums(backend, case):
    block, logits, mask, targets, weights = case
    logits = logits - logits.masked_fill(mask, -math.inf).amax(1, keepdim=True)
    scale, step = 0.8, torch.zeros((), dtype=torch.float64, requires_grad=True)
    expected = [weights @ row_losses(logits * scale * (1 + step), mask, targets)]
    for _ in range(4):
        expected += torch.autograd.grad(expected[-1], step, create_graph=True)
    expected.append(weights @ (logits * scale).masked_fill(mask, -math.inf).softmax(1).amax(1))
    expected.append(-weights @ (logits * scale * targets).sum(1))
    expected.append(weights @ row_losses(logits, mask, targets))

    before = block.scores.clone()
    sums = backend.temperature_sums(block, [scale], True)
    assert sums.dtype == torch.float64
    assert_sums_close(sums[[0, 1, 2, 5, 6, 7]], torch.stack(expected)[[0, 1, 2, 5, 6, 7]], block, 5e-6)
    assert_sums_close(sums[3:5], torch.stack(expected)[3:5], block, 2e-3)
    assert torch.equal(block.scores, before)


@pytest.mark.parametrize(
    ("case", "center"),
    [*((name, True) for name in CASES), *((name, False) for name in ("131x3", "-inf", "soft"))],
    indirect=["case"],
)
def test_vector_sums(backend, case, center):
    block, logits, mask, targets, weights = case
    weight = (1 + torch.randn(block.width, dtype=torch.float64) / 20).requires_grad_()
    bias = (torch.randn(block.width, dtype=torch.float64) / 3).requires_grad_()
    means = logits.sum(1, keepdim=True) / (~mask).sum(1, keepdim=True)
    features = (logits - center * means).masked_fill(mask, 0)
    nll = weights @ row_losses(features * weight + bias, mask, targets)
    expected = torch.cat([nll[None], *torch.autograd.grad(nll, (weight, bias))])
    sums = backend.vector_sums(block, weight.detach(), bias.detach(), center)
    assert_sums_close(sums, expected, block, 2e-5 if logits.mean() < -100 else 2e-6)


@pytest.mark.parametrize("case", CASES, indirect=True)
def test_row_scores(backend, case):
    block, logits, mask, targets, _ = case
    confidence, correct, nll = (part.cpu().double() for part in backend.row_scores(block, 0.6))
    possible = logits.masked_fill(mask, -math.inf)
    torch.testing.assert_close(confidence, (0.6 * possible).softmax(1).amax(1), rtol=1e-5, atol=0)
    torch.testing.assert_close(nll, row_losses(0.6 * logits, mask, targets), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(correct, targets.gather(1, possible.argmax(1)[:, None])[:, 0], rtol=1e-6, atol=0)


def test_slope_of_confident_rows_keeps_its_digits(backend):
    logits, labels, _ = confident(20)
    (block,) = Reader(Contract()).read(Batch(logits.to(DEVICE), labels))
    gaps = logits.double() - logits.double().amax(1, keepdim=True)
    expected = float((gaps.softmax(1) * gaps).sum())
    assert float(backend.temperature_sums(block, [1.0], False)[1]) == pytest.approx(expected, rel=1e-5)


def test_a_grid_of_scales_equals_each_alone(backend):
    logits, labels, _ = masked(20, 30, -math.inf)
    (block,) = Reader(Contract()).read(Batch(logits.to(DEVICE), labels))
    alone = torch.cat([blocked.temperature_sums(block, [scale], False) for scale in SCALES])
    torch.testing.assert_close(backend.temperature_sums(block, SCALES, False), alone, rtol=1e-4, atol=1e-3)


def test_whole_fits_run_through_triton(monkeypatch):
    pytest.importorskip("triton")
    logits, labels = (part.to(DEVICE) for part in simulated(200, 4, bias=1.0))
    monkeypatch.setenv("TORCHCAL_BACKEND", "torch")
    vector, ece = VectorScaler().fit(logits, labels), functional.calibration_error(logits, labels)
    monkeypatch.setenv("TORCHCAL_BACKEND", "triton")
    choice._checked_triton(logits.device)
    for name in ("temperature_sums", "vector_sums", "row_scores"):
        monkeypatch.delattr(blocked, name)
    expected = reference_temperature(logits, labels)
    assert TemperatureScaler().fit(logits, labels).temperature == pytest.approx(expected, rel=1e-5)
    assert VectorScaler().fit(logits, labels).result.nll_after == pytest.approx(vector.result.nll_after, abs=1e-6)
    assert float(functional.calibration_error(logits, labels)) == pytest.approx(float(ece), abs=1e-6)


@pytest.mark.parametrize(("fault", "message"), [(lambda *_: 1 / 0, "does not run"), (None, "disagree")])
def test_a_faulty_triton_is_replaced_with_one_warning(monkeypatch, request, fault, message):
    triton_backend = pytest.importorskip("torchcal._kernels.triton.backend")
    monkeypatch.setattr(triton_backend, "vector_sums", fault or (lambda *args: 1.01 * blocked.vector_sums(*args)))
    for cached in (choice._checked_triton, choice._triton_or_torch):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    with pytest.warns(CalibrationWarning, match=message) as caught:
        chosen = [choice._triton_or_torch(torch.device(DEVICE)) for _ in range(2)]
    assert chosen == [blocked, blocked]
    assert sum(warning.category is CalibrationWarning for warning in caught) == 1
    monkeypatch.setenv("TORCHCAL_BACKEND", "triton")
    with pytest.raises(RuntimeError, match=message):
        TemperatureScaler().fit(*simulated())


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHCAL_BACKEND", "cuda")
    with pytest.raises(ValueError, match="TORCHCAL_BACKEND must be one of"):
        TemperatureScaler().fit(*simulated())


class HostReads(TorchDispatchMode):
    """Lets meta tensors stand for a GPU's: a read of one raises, except a copy to the host, which is counted."""

    def __init__(self, answers):
        super().__init__()
        self.answers, self.count = iter(answers), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.count += 1
            return next(self.answers)
        return func(*args, **kwargs)


@pytest.mark.parametrize(
    "fit",
    [fit_temperature, lambda s: fit_affine(s, None, True, False), lambda s: fit_affine(s, None, True, True)],
    ids=["temperature", "vector", "matrix"],
)
def test_each_evaluation_reads_from_the_device_once(monkeypatch, fit):
    monkeypatch.setenv("TORCHCAL_BACKEND", "torch")
    logits, labels = simulated(90, 4, bias=1.0)
    logits[labels != 3, 3] -= 1
    logits[0, (labels[0] + 1) % 4] = -math.inf
    source = collect(Feed(Reader(Contract()), logits, labels, weights=1 + torch.rand(90)), Ranks(), Progress())
    (block,) = source.kept
    source.kept = [block[:30], block[30:]]

    answers, total = [], source.total
    source.total = lambda *args: answers.append(total(*args)) or answers[-1].clone()
    fit(source)
    del source.total

    fields = ("scores", "labels", "weights", "true_scores")
    source.kept = [type(b)(**vars(b) | {f: getattr(b, f).to("meta") for f in fields}) for b in source.kept]
    with HostReads(answers) as reads:
        fit(source)
    assert reads.count == len(answers) >= 2


def test_autocast_does_not_reach_the_matrix_products():
    logits, labels = (part.to(DEVICE) for part in simulated(bias=1.0))
    expected = MatrixScaler(penalty=1).fit(logits, labels)(logits)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(MatrixScaler(penalty=1).fit(logits, labels)(logits), expected)
