"""Vector scaling."""

from torch import Tensor

from torchcal._calibrators.affine import AffineScaler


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

    def _weigh(self, features: Tensor, weight: Tensor) -> Tensor:
        return features * weight
