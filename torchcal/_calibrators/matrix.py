"""Matrix scaling."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcal._calibrators.affine import AffineScaler
from torchcal._calibrators.layer import Parameters
from torchcal._core.block import Block
from torchcal._core.issues import Issue, argument
from torchcal._core.memory import require_memory
from torchcal._core.pickles import public
from torchcal._core.precision import (
    HOST,
    cast_like,
    is_free_to_read,
    is_masked,
    rounds_products,
    to_float64,
    upcast,
    without_autocast,
)
from torchcal._core.ranks import Ranks
from torchcal._data.rows import Rows
from torchcal._data.spec import Layout
from torchcal._fitting.affine import BYTES_PER_MATRIX_ENTRY
from torchcal._fitting.solution import Solution
from torchcal._kernels.backends import Backend

_WORKSPACE = 64 * 2**20
_LEAST_PADDING = 3
_FEW_ROWS = 4
_PADDED = Issue(
    "padded_outputs",
    "The outputs of ignored labels look like padding, from which a matrix would compute the other labels of a row. So "
    "it was fitted without cross terms, as VectorScaler is. To have them, pass the model's real outputs there.",
)


@public("torchcal")
class MatrixScaler(AffineScaler):
    """weight @ u + bias, with a (K, K) weight and a (K,) bias. u is the logits less their row mean.

    The arguments are `VectorScaler`'s. With `center=False` on log-probabilities it is Dirichlet calibration
    ([Kull et al., 2019](https://arxiv.org/abs/1910.12656)).

    A fit needs about 384 K^2 bytes, on the GPU if one alone holds the logits, and is refused after the first batch if
    that exceeds `max_memory`. Where `torch.set_float32_matmul_precision` allows TF32 or bfloat16, a fit turns that off
    during each of its products, and `forward` rounds only the cross terms.

    In a multilabel task it computes a row's other labels from an ignored label's output too. If that looks like
    padding, it warns and fits no cross terms.

    Examples:
        >>> logits = 3 * torch.eye(3).repeat_interleave(100, 0)
        >>> labels = torch.tensor([0] * 50 + [1] * 45 + [2] * 5 + [1] * 90 + [0, 2] * 5 + [2] * 90 + [0, 1] * 5)
        >>> MatrixScaler(penalty=0).fit(logits, labels).predict_proba(logits[:1]).round(decimals=2)
        tensor([[0.5000, 0.4500, 0.0500]])
    """

    _kind = "matrix"
    _mixes_classes = True

    def _admit(self, layout: Layout | None, max_memory: int | None, ranks: Ranks, n_rows: int = 0) -> None:
        if layout is not None:
            size, allowed = layout.n_classes, max_memory and max(max_memory, _WORKSPACE)
            remedy = f"Raise {argument('max_memory')}, or use VectorScaler."
            require_memory(
                f"This fits a {size} x {size} matrix", size**2 * BYTES_PER_MATRIX_ENTRY, allowed, HOST, remedy
            )

    def _solve(self, rows: Rows) -> Solution:
        mixes_labels = rows.layout.sigmoid and rows.layout.n_classes > 1
        if not (mixes_labels and _is_padded(rows)):
            return super()._solve(rows)
        vector = self._fit_affine(rows, matrix=False)
        parameters = vector.parameters | {"weight": vector.parameters["weight"].diag()}
        return replace(vector, parameters=parameters, caveats=(*vector.caveats, _PADDED))

    def _prepare(self, values: Parameters, layout: Layout) -> Parameters:
        """A compiled or exported graph may run where products are rounded."""
        return _with_diagonal_apart(values) if torch.compiler.is_compiling() else values

    def _shortcut(self, backend: Backend, logits: Tensor, values: Parameters) -> Tensor | None:
        return backend.matrix_mapped(logits, values["weight"], values["bias"], self.center, self._mask_depth)

    def _affine(self, features: Tensor, parameters: Parameters) -> Tensor:
        if "diagonal" not in parameters and rounds_products():
            parameters = _with_diagonal_apart(parameters)
        weight, bias = parameters["weight"], parameters["bias"]
        with without_autocast(features.device):
            if is_free_to_read(features) and weight.is_cpu and features.numel() <= _FEW_ROWS * len(weight):
                mapped = F.linear(features.to(weight.dtype), weight, bias).to(features.dtype)  # Spares a K x K cast.
            else:
                mapped = F.linear(features, cast_like(weight, features), cast_like(bias, features))
        return (
            mapped.addcmul(features, cast_like(parameters["diagonal"], features))
            if "diagonal" in parameters
            else mapped
        )


def _with_diagonal_apart(values: Parameters) -> Parameters:
    """Where products may be rounded to TF32, the diagonal stays out of them: only small cross terms are."""
    weight = values["weight"]
    cross = weight * (1 - torch.eye(len(weight), dtype=weight.dtype, device=weight.device))
    return {"weight": cross, "diagonal": (weight - cross).sum(1), "bias": values["bias"]}


def _is_padded(rows: Rows) -> bool:
    """Whether some label's ignored entries, in rows that count, all have the same output."""

    def tile_sums(tile: Block) -> Tensor:
        ignored, scores = tile.all_weights() == 0, to_float64(upcast(tile.scores).nan_to_num(neginf=0))
        used = to_float64(ignored & ~ignored.all(1, keepdim=True) & ~is_masked(tile.scores))
        return torch.stack([used, used * scores, used * scores.square()]).sum(1)

    count, total, squares = rows.sum(tile_sums, tiled=True)
    return bool(((count >= _LEAST_PADDING) & (total.square() >= count * squares * (1 - 1e-9))).any())
