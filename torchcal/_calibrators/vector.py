"""Vector scaling."""

from torch import Tensor

from torchcal._calibrators.affine import AffineScaler
from torchcal._calibrators.base import Parameters, like


class VectorScaler(AffineScaler):
    """weight * u + bias, with a weight and a bias for each class. u is the logits less their row mean.

    Args:
        penalty: "auto" shrinks towards temperature scaling as far as the data ask. A number l adds l / 2
            times the squared distance of (weight, bias) from the nearest temperature scaling to the summed NLL.
        center: False takes u as the logits themselves; with `penalty=0` that is the form of Guo et al., 2017.

    The other arguments are `Calibrator`'s.
    """

    _kind = "vector"
    _mixes_classes = False

    def _affine(self, features: Tensor, parameters: Parameters) -> Tensor:
        return like(parameters["bias"], features).addcmul(features, like(parameters["weight"], features))

    def _centered(self, logits: Tensor, totals: Tensor, parameters: Parameters) -> Tensor:
        # w (z - m) + b = (w z + b) - w m, which needs no second tensor.
        weight, bias = like(parameters["weight"], logits), like(parameters["bias"], logits)
        return bias.addcmul(logits, weight).addcmul_(totals, weight, value=-1 / logits.shape[-1])
