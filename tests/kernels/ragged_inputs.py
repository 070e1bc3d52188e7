"""Runs a given build of the C kernels on every awkward shape and layout, against the torch back end.

Each input ends where its allocation does, so a sanitizer sees any read past it.
"""

import importlib.util
import itertools
import sys
from dataclasses import replace

import torch

from torchcal._core.block import Block
from torchcal._core.precision import work_dtype
from torchcal._fitting.spline_objective import SplineForm, _Tile
from torchcal._kernels.torch_ops import backend as reference

ROWS, CLASSES = (1, 7, 17), (2, 3, 15, 17, 48, 49, 67, 1031)
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def layouts(n, k):
    """Row-major, class-major, with gaps between rows or classes, and one row repeated."""
    return (k, 1), (1, n), (k + 3, 1), (2 * k, 2), (2, 2 * n + 1), (0, 1)


def results(backend, block):
    wave = torch.arange(block.width).cos()
    four, one = (torch.empty(count, 2, len(block), dtype=work_dtype(block.scores.dtype)) for count in (4, 1))
    return [
        backend.softmax_sums(block, (0.25, 0.5, 0.7, 1.0), 4, 3, four)[:, :10],
        backend.softmax_sums(block, (0.5, 1.0), 1, 0, one).flatten()[:8],
        block.weighted_sum(torch.cat([four, one])),
        backend.vector_sums(block, 1 + wave / 9, wave, True),
        block.weighted_sum(torch.stack(backend.row_scores(block, 0.5))),
    ]


def maps(backend, z):
    wave, divisor = torch.arange(z.shape[1]).double().cos(), torch.tensor(1.7, dtype=torch.float64)
    divided, mapped = backend.divided(z, divisor, True), backend.vector_mapped(z, wave, wave, True, float("inf"))
    if z.dtype == torch.float32:
        assert torch.equal(divided, z / 1.7)
    if z.dtype == torch.float32 and z.is_contiguous():
        torch.testing.assert_close(mapped, ((z - z.mean(1, keepdim=True)) * wave + wave).float())


def spline(backend, block):
    if block.width >= 48:
        real = work_dtype(block.scores.dtype)
        wave, shape = torch.arange(block.width).cos(), SplineForm(False, False, block.width)
        curve, weight = 1 - torch.arange(11) / 7, torch.stack([wave, wave / 9], 1)
        expected = _Tile(block, shape, 3.0, wave, None).gradient_sums(curve.to(real), weight.to(real), 0.01)
        parameters = torch.cat([torch.tensor([3.0, 0.01]), curve, wave, *weight.T])
        torch.testing.assert_close(backend.spline_sums(block, parameters), expected, rtol=1e-4, atol=5e-3)
        mapped = backend.spline_mapped(block.scores, parameters).double()
        nll = block.weighted_sum(-mapped.gather(1, block.labels[:, None])[:, 0])
        torch.testing.assert_close(nll, expected[1], rtol=1e-4, atol=5e-3)


def by_class(backend, block):
    if backend._takes_classes(block):
        stated, weights = block.scores.double().softmax(1), block.all_weights()
        assert torch.allclose(
            backend.classwise_sums(block, min(4, block.width // 2))[1].sum(1), weights @ stated, atol=1e-5
        )
        assert torch.allclose(
            backend.residual_sums(block, 1.0)[0, :-1], weights @ (block.targets() - stated), atol=1e-5
        )
        assert torch.allclose(backend.true_probabilities(block)[1], weights @ stated.square().sum(1), atol=1e-5)
        masses = backend.knot_masses(block, torch.arange(block.width + 1), torch.zeros(block.width))
        assert (masses == weights.sum()).all()


def sigmoid(backend, block):
    scores = block.scores[:, :3].T.contiguous().T
    weights = None if block.weights is None else block.weights.repeat(scores.shape[1], 1).T
    rows, parameters = Block(scores, (scores.cos() > 0).float(), weights, True, False, False), torch.rand(3, 8)
    for beta in (False, True):
        found, expected = (each.sigmoid_sums(rows, parameters[: rows.width], beta) for each in (backend, reference))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=5e-3)
    column, slopes = Block(scores[:, :1], rows.labels[:, :1], None, True, False, False), torch.empty(3, 2, len(rows))
    slopes = slopes.to(work_dtype(scores.dtype))
    found = backend.sigmoid_sums(column, parameters, False, slopes)
    torch.testing.assert_close(slopes.double().sum(2), found[:, [1, 3]], rtol=1e-4, atol=5e-3)


def by_column(backend, block):
    """Their values are tested elsewhere, on plain layouts. Here the layout must make no difference."""
    tables = torch.rand(block.width, 3, 5).sort().values
    edges = torch.linspace(0, 1, 4).double()[None]

    def found(scores):
        stated = replace(block, scores=scores, probs=True)
        return [
            backend.against_rest(scores, None),
            backend.interpolated_odds(scores, tables, 750.0),
            backend.forecast_sums(scores, scores, torch.ones(1), edges),
            backend.probability_doubts(scores, 0.02),
            backend.softmax_sums(stated, (0.5,), 0, 0)[0, 0],
        ]

    torch.testing.assert_close(found(block.scores), found(block.scores.contiguous()), rtol=1e-4, atol=1e-4)


def main(library):
    spec = importlib.util.spec_from_file_location("torchcal._kernels.native._compiled", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from torchcal._kernels.native import backend, processor

    torch.manual_seed(0)
    available, count = processor.INSTRUCTION_SETS, 0
    for n, k, dtype in itertools.product(ROWS, CLASSES, DTYPES):
        for strides in layouts(n, k):
            memory = torch.randn((n - 1) * strides[0] + (k - 1) * strides[1] + 1).to(dtype)
            weights = (torch.arange(1, n + 1) % 3).double() if k % 2 else None
            block = Block(memory.as_strided((n, k), strides), torch.randint(k, (n,)), weights, False, False, False)
            expected = results(reference, block)
            for last in range(len(available)):
                processor.INSTRUCTION_SETS = available[: last + 1]
                torch.testing.assert_close(results(backend, block), expected, rtol=1e-4, atol=5e-3)
                maps(backend, block.scores)
                for check in (spline, by_class, sigmoid, by_column):
                    check(backend, block)
                count += len(expected)
    print(count)
