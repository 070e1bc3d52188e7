import pytest
import torch

from tests.kernels.cases import CASES, DEVICE, NATIVE, block_of
from torchcal._kernels.torch_ops import backend as blocked


@pytest.fixture(params=["torch", "triton", *NATIVE])
def backend(request, monkeypatch):
    if request.param == "torch":
        return blocked
    if request.param == "triton":
        monkeypatch.setenv("TORCHCAL_BACKEND", "triton")
        return pytest.importorskip("torchcal._kernels.triton.backend", exc_type=ImportError)
    native = pytest.importorskip("torchcal._kernels.native.backend")
    processor = pytest.importorskip("torchcal._kernels.native.processor")
    if request.param not in processor.INSTRUCTION_SETS:
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setattr(processor, "INSTRUCTION_SETS", NATIVE[: NATIVE.index(request.param) + 1])
    return native


@pytest.fixture
def case(request):
    """A block, and the same rows in float64 with their mask, targets and weights."""
    if request.param == "256000 classes" and request.node.callspec.params["backend"] == "triton" and DEVICE == "cpu":
        pytest.skip("too slow for Triton's interpreter")
    logits, labels, weights = CASES[request.param]()
    block = block_of(logits, labels, weights)
    logits = logits if weights is None else logits.masked_fill(weights[:, None] == 0, 0)
    mask = logits <= torch.finfo(logits.dtype).min
    targets = labels if labels.ndim == 2 else torch.zeros(logits.shape).scatter_(1, labels[:, None], 1)
    weights = torch.ones(len(logits)) if weights is None else weights
    return block, logits.double().masked_fill(mask, 0), mask, targets.double(), weights.double()
