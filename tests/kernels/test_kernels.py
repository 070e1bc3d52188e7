"""Every back end against float64 autograd. Without a GPU, Triton runs in its interpreter."""

import functools
import math

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid

from tests.kernels.cases import CASES, DEVICE, block_of, confident, plain, row_losses
from tests.support import reference_temperature, simulated
from torchcal import CalibrationWarning, MatrixScaler, TemperatureScaler, VectorScaler, functional
from torchcal import backend as backend_name
from torchcal._core.block import Block
from torchcal._core.issues import quietly
from torchcal._core.precision import work_dtype
from torchcal._data.batch import Batch
from torchcal._data.reader import Reader
from torchcal._data.spec import Spec
from torchcal._fitting.grid import BIN_SCALES
from torchcal._kernels.torch_ops import backend as blocked

# NumPy computes for Triton's interpreter, and warns of the infinities that the kernels use on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_sums_close(actual, expected, block, per_row):
    slack = 1e-6 if block.scores.dtype == torch.float64 and not block.soft else 1
    torch.testing.assert_close(actual.cpu(), expected.detach(), rtol=2e-5 * slack, atol=per_row * len(block) * slack)


@pytest.mark.parametrize(
    ("width", "dtype", "is_class_major"),
    [(3, torch.float32, False), (19, torch.float16, True), (131, torch.float32, False), (67, torch.bfloat16, False)],
)
def test_positive_probabilities_are_read_where_they_lie(backend, width, dtype, is_class_major):
    logits, labels = simulated(21, width)
    probs = (logits / 2).softmax(1).clamp(min=1e-4).to(dtype)
    probs = probs.T.contiguous().T if is_class_major else probs
    weights = (torch.arange(21) % 3).double()
    block = Block(probs.to(DEVICE), labels.to(DEVICE), weights.to(DEVICE), False, True, False, has_zeros=False)
    assert backend is blocked or backend.reads_probabilities(block)

    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    nll, unscaled_nll = (
        weights @ cross_entropy(probs.double().log() * scale, labels, reduction="none")
        for scale in (0.6 * (1 + step), 1)
    )
    (slope,) = torch.autograd.grad(nll, step)
    sums = backend.softmax_sums(block, (0.6, 1.0), 1, 0)
    found = torch.stack([sums[0, 0], sums[0, 1], sums[1, 0]])
    assert_sums_close(found, torch.stack([nll, slope, unscaled_nll]), block, 1e-6)


@pytest.mark.parametrize("case", CASES, indirect=True)
@pytest.mark.sweep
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
    slopes = block.scores.new_full((1, 2, len(block)), math.nan, dtype=work_dtype(block.scores.dtype))
    sums = backend.softmax_sums(block, (scale, 1.0), 1, 0, slopes).flatten()
    stated = (logits * scale).masked_fill(mask, -math.inf).softmax(1)
    mean = scale * (stated * logits).sum(1)
    by_row = [mean - scale * (logits * targets).sum(1), (stated * (scale * logits - mean[:, None]) ** 2).sum(1)]
    counted = weights > 0
    assert slopes.isfinite().all()
    torch.testing.assert_close(slopes[0].cpu().double() * counted, torch.stack(by_row) * counted, rtol=1e-4, atol=1e-4)
    assert sums.dtype == torch.float64
    assert_sums_close(sums[[0, 1, 2, 5, 6, 7]], torch.stack(expected)[[0, 1, 2, 5, 6, 7]], block, 5e-6)
    assert_sums_close(sums[3:5], torch.stack(expected)[3:5], block, 2e-3)
    torch.testing.assert_close(block.scores, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("case", "center"),
    [*((name, True) for name in CASES), *((name, False) for name in ("131x3", "-inf", "soft"))],
    indirect=["case"],
)
@pytest.mark.sweep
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
@pytest.mark.sweep
def test_row_scores(backend, case):
    block, *rows, weights = case
    found = [part.cpu().double() for part in backend.row_scores(block, 0.6)]
    assert all(part.isfinite().all() for part in found)
    confidence, correct, nll, logits, mask, targets = (part[weights > 0] for part in (*found, *rows))
    possible = logits.masked_fill(mask, -math.inf)
    torch.testing.assert_close(confidence, (0.6 * possible).softmax(1).amax(1), rtol=1e-5, atol=0)
    torch.testing.assert_close(nll, row_losses(0.6 * logits, mask, targets), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(correct, targets.gather(1, possible.argmax(1)[:, None])[:, 0], rtol=1e-6, atol=0)


def yes_or_no(scores, soft=False, weighted=False):
    labels = torch.rand(scores.shape) if soft else (torch.rand(scores.shape) < (scores.float() / 4).sigmoid()).float()
    return scores, labels, torch.randint(3, scores.shape).double() * 1e-90 if weighted else None


SIGMOID_CASES = {
    **{f"{n}x{k}": lambda n=n, k=k: yes_or_no(4 * torch.randn(n, k)) for n, k in [(1, 1), (2100, 1), (37, 3)]},
    **{
        str(t): lambda t=t: yes_or_no((4 * torch.randn(45, 2)).to(t))
        for t in (torch.half, torch.bfloat16, torch.double)
    },
    **{
        f"masks in {t}": lambda t=t: yes_or_no(torch.tensor([[1.5, torch.finfo(t).min, -math.inf, -2]], dtype=t).T)
        for t in (torch.half, torch.bfloat16, torch.float32)
    },
    "ties": lambda: yes_or_no(torch.randint(-1, 2, (70, 2)).float()),
    "huge": lambda: yes_or_no(1e12 * torch.randn(40, 1)),
    "soft and weighted": lambda: yes_or_no(4 * torch.randn(50, 2), soft=True, weighted=True),
}


def test_sigmoid_slopes(backend):
    scores, labels, _ = yes_or_no(4 * torch.randn(2100, 1))
    block, slopes = Block(scores.to(DEVICE), labels.to(DEVICE), None, True, False, False), torch.empty(2, 2, 2100)
    parameters, slopes = torch.tensor([[gain, 0, 1, 0, 0, 0, 0, 0] for gain in (0.5, 1.5)]), slopes.to(DEVICE)
    backend.sigmoid_sums(block, parameters.to(DEVICE), False, slopes)
    u = parameters[:, :1].double() * scores.T
    expected = torch.stack([(u.sigmoid() - labels.T) * u, u.sigmoid() * (-u).sigmoid() * u**2], 1)
    torch.testing.assert_close(slopes.cpu().double(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", SIGMOID_CASES)
@pytest.mark.sweep
def test_sigmoid_sums(backend, name):
    scores, labels, weights = (part if part is None else part.T.contiguous().T for part in SIGMOID_CASES[name]())
    block = Block(*(part if part is None else part.to(DEVICE) for part in (scores, labels, weights)), True, False, True)
    s, y = scores.double().masked_fill(scores <= torch.finfo(scores.dtype).min, -1e30), labels.double()
    weights = torch.ones_like(s) if weights is None else weights

    def check(parameters, beta, places, terms):
        found = backend.sigmoid_sums(block, torch.tensor([parameters] * block.width, device=DEVICE), beta).cpu()
        terms = torch.stack(terms).detach() * weights
        assert ((found[:, places].T - terms.sum(1)).abs() <= 3e-6 * (terms.abs() + weights).sum(1)).all()
        return found

    def loss(odds, targets):
        return -targets * logsigmoid(odds) - (1 - targets) * logsigmoid(-odds)

    step = torch.zeros_like(s, requires_grad=True)
    terms = [loss((u := 0.75 * s).clamp(-300, 300) * (1 + step), y)]
    for _ in range(4):
        terms += torch.autograd.grad(terms[-1].sum(), step, create_graph=True)
    terms[:2] = loss(u, y), (u.sigmoid() - y) * u
    check(
        [0.75, 0, 1, 0, 0, 0, 0, 0], False, [0, 1, 3, 7, 8, 9, 10], [*terms, u.abs().sigmoid(), u * ((u > 0) * 1 - y)]
    )

    if "masks" not in name:  # A fit leaves those out.
        x, other, targets = logsigmoid(s) + 0.5, -logsigmoid(-s) - 0.25, y * (1 - 1 / 64) + (1 - y) / 32
        odds = 0.5 + 0.75 * x + 0.375 * other
        r, h = odds.sigmoid() - targets, odds.sigmoid() * (-odds).sigmoid()
        terms = [loss(odds, targets), r * x, r, h * x * x, h * x, h, r * other, h * other**2, h * x * other, h * other]
        found = check([1, 0.5, 0.75, 0.375, -0.5, 0.25, 1 / 32, 1 / 64], True, [*range(6), *range(7, 11)], terms)
        assert found[:, 6].tolist() == (((odds > 0) != (s > 0)) & (weights > 0)).sum(0).tolist()


def test_slope_of_confident_rows_keeps_its_digits(backend):
    logits, labels, _ = confident(20)
    (block,) = Reader(Spec()).read(Batch(logits.to(DEVICE), labels))
    gaps = logits.double() - logits.double().amax(1, keepdim=True)
    expected = float((gaps.softmax(1) * gaps).sum())
    assert float(backend.softmax_sums(block, (1.0,), 1, 0)[0, 1]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("case", [name for name in CASES if name not in ("256000 classes", "700x2")], indirect=True)
@pytest.mark.sweep
def test_a_grid_of_scales_with_bins(backend, case):
    block, logits, mask, targets, weights = case
    sums = backend.softmax_sums(block, BIN_SCALES, len(BIN_SCALES), 15).cpu()
    possible = logits.masked_fill(mask, -math.inf)
    outcome = targets.gather(1, possible.argmax(1)[:, None])[:, 0]
    gaps = (possible - possible.amax(1, keepdim=True)).masked_fill(mask, 0)
    for scale, found in zip(BIN_SCALES, sums, strict=True):
        y, q = scale * gaps, (scale * possible).softmax(1)
        mean, stated = (q * y).sum(1), q.amax(1)
        second, third, fourth = ((q * (y - mean[:, None]) ** order).sum(1) for order in (2, 3, 4))
        shortfall = -(y * targets).sum(1)
        rows = [shortfall - stated.log(), mean + shortfall, second, third, fourth - 3 * second**2, stated, shortfall]
        expected = torch.stack(rows) @ weights
        assert_sums_close(found[[0, 1, 2, 5, 6]], expected[[0, 1, 2, 5, 6]], block, 2e-5)
        assert_sums_close(found[3:5], expected[3:5], block, 5e-3)

        # Rounding may move a row that lies on an edge, so the totals up to each edge are held between bounds.
        terms = weights * torch.stack([stated**0, stated, outcome, stated**2, outcome**2, (stated - outcome) ** 2])
        edges, reached = torch.arange(1, 16, dtype=torch.float64) / 15, found[7:].view(6, 15).cumsum(1)
        least, most = (terms @ (stated[:, None] <= edges + slack).double() for slack in (-1e-5, 1e-5))
        assert (reached >= least - 1e-5 * len(block)).all()
        assert (reached <= most + 1e-5 * len(block)).all()


@pytest.mark.parametrize("classes", [3, 5, 15])
def test_a_confidence_on_an_edge_is_in_the_bin_below(backend, classes):
    block = block_of(torch.zeros(4, classes), torch.tensor([0, 0, 1, 2]))
    counts, _, correct, *_ = backend.softmax_sums(block, (1.0,), 0, 15)[0, 7:].view(6, 15).tolist()
    assert (counts[15 // classes - 1], correct[15 // classes - 1]) == (4, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("k", [5, 77])
@pytest.mark.sweep
def test_bad_logits_reach_the_nll(backend, k, dtype):
    """What lets a fit leave its checks to the first pass."""
    faults = [(math.nan, 0), (math.nan, 2), (math.nan, k - 1), (math.inf, 2), (math.inf, k // 2 + 1)]
    for value, column in [*faults, (-math.inf, 2), (torch.finfo(dtype).min, 2), (-math.inf, slice(None))]:
        logits = plain(19, k, dtype)[0]
        logits[17, column] = value
        block = block_of(logits, torch.full((19,), 2), defers_checks=True)
        assert not block.checked
        for scales, n_derived, n_bins in (((1e-3, 1.0), 1, 0), ((1.0,), 0, 4)):
            assert not backend.softmax_sums(block, scales, n_derived, n_bins)[:, 0].isfinite().any()


def test_a_loss_near_the_largest_float_does_not_overflow(backend):
    block = block_of(torch.tensor([[0, -3e38]]), torch.tensor([1]))
    assert float(backend.softmax_sums(block, (1.0,), 0, 0)[0, 0]) == pytest.approx(3e38, rel=1e-6)


def test_whole_fits_run_through_triton(monkeypatch):
    launches = pytest.importorskip("torchcal._kernels.triton.launches", exc_type=ImportError)
    logits, labels = (part.to(DEVICE) for part in simulated(200, 4, bias=1.0))
    monkeypatch.setenv("TORCHCAL_BACKEND", "torch")
    vector, ece = VectorScaler().fit(logits, labels), functional.calibration_error(logits, labels)
    monkeypatch.setenv("TORCHCAL_BACKEND", "triton")
    sizes, launch = [], launches.softmax_sums

    @functools.wraps(launch)
    def counted(block, scales, *args):
        sizes.append(len(block))
        return launch(block, scales, *args)

    monkeypatch.setattr(launches, "softmax_sums", counted)
    with quietly():  # No look for a bias, which has launches of its own.
        scaler = TemperatureScaler().fit(logits, labels)
    assert sizes.count(200) == scaler.result.passes
    assert scaler.temperature == pytest.approx(reference_temperature(logits.cpu(), labels.cpu()), rel=1e-5)
    assert VectorScaler().fit(logits, labels).result.nll_after == pytest.approx(vector.result.nll_after, abs=1e-6)
    assert float(functional.calibration_error(logits, labels)) == pytest.approx(float(ece), abs=1e-6)


def one_percent_off(launch):
    def faulty(kernel, n_programs, *arguments, **constants):
        launch(kernel, n_programs, *arguments, **constants)
        arguments[kernel.arg_names.index("partials")].mul_(1.01)

    return faulty


@pytest.mark.parametrize(("spoilt", "message"), [(lambda launch: None, "does not run"), (one_percent_off, "disagree")])
def test_the_result_beside_triton_is_torchs_and_it_warns_once(monkeypatch, spoilt, message):
    triton = pytest.importorskip("torchcal._kernels.triton.backend", exc_type=ImportError)
    block = block_of(*plain(30, 7))
    monkeypatch.setattr(triton.launches, "launch", spoilt(triton.launches.launch))
    monkeypatch.setattr(triton, "_passed", set())
    monkeypatch.setattr(triton, "failures", [])
    assert backend_name("cuda") == "triton"
    with pytest.warns(CalibrationWarning, match=message) as caught:
        results = [triton.softmax_sums(block, (0.5,), 1, 0) for _ in range(2)]
    assert all(torch.equal(result, blocked.softmax_sums(block, (0.5,), 1, 0)) for result in results)
    assert sum(warning.category is CalibrationWarning for warning in caught) == 1
    assert backend_name("cuda") == "torch"
    monkeypatch.setenv("TORCHCAL_BACKEND", "triton")
    with pytest.raises(RuntimeError, match=message):
        TemperatureScaler().fit(*simulated(), device=DEVICE)


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHCAL_BACKEND", "cuda")
    with pytest.raises(ValueError, match="TORCHCAL_BACKEND must be one of"):
        TemperatureScaler().fit(*simulated())


def test_autocast_does_not_reach_the_matrix_products():
    logits, labels = (part.to(DEVICE) for part in simulated(bias=1.0))
    expected = MatrixScaler(penalty=1).fit(logits, labels)(logits)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(MatrixScaler(penalty=1).fit(logits, labels)(logits), expected)
