"""Matrix scaling."""

from torch import Tensor

from torchcal._calibrators.affine import AffineScaler
from torchcal._data.feed import Feed
from torchcal._data.layout import Layout
from torchcal._fitting.affine import BYTES_PER_MATRIX_ENTRY
from torchcal._kernels.precision import HOST, without_autocast
from torchcal._primitives.memory import format_bytes, free_memory
from torchcal._primitives.ranks import Ranks

_WORKSPACE = 64 * 2**20


class MatrixScaler(AffineScaler):
    """weight @ u + bias, with a K x K weight. u is the logits less their row mean.

    The arguments are `VectorScaler`'s. With `center=False` on log-probabilities it is Dirichlet calibration.
    """

    _kind = "matrix"
    _mixes_classes = True

    def _admit(self, layout: Layout, feed: Feed, ranks: Ranks) -> None:
        needed = layout.n_classes**2 * BYTES_PER_MATRIX_ENTRY
        allowed = free_memory(HOST) // 2 if feed.max_memory is None else max(feed.max_memory, _WORKSPACE)
        if needed > allowed:
            raise ValueError(
                f"Fitting a {layout.n_classes} x {layout.n_classes} matrix needs about {format_bytes(needed)} of "
                f"memory, but only {format_bytes(allowed)} may be used (max_memory). Use VectorScaler."
            )

    def _weigh(self, features: Tensor, weight: Tensor) -> Tensor:
        with without_autocast(features.device):
            return features @ weight.T
