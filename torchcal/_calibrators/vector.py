"""Vector scaling."""

from torch import Tensor

from torchcal._calibrators.affine import AffineScaler
from torchcal._calibrators.layer import Parameters
from torchcal._core.pickles import public
from torchcal._core.precision import cast_like
from torchcal._kernels.backends import Backend, MapForm


@public("torchcal")
class VectorScaler(AffineScaler):
    """weight * u + bias, with a weight and a bias for each class. u is the logits less their row mean.

    `.weight` and `.bias` are (K,), and minimise the penalised NLL. See [Guo et al., 2017](https://arxiv.org/abs/1706.04599).

    Args:
        penalty: "auto" shrinks towards temperature scaling as far as the data ask. A number l adds l / 2
            times the squared distance of (weight, bias) from the nearest temperature scaling to the summed NLL,
            in which sampling weights have a mean of 1.
        center: False takes u as the logits themselves; with `penalty=0` that is the form of Guo et al., 2017.

    The other arguments are `Calibrator`'s.

    Penalty:
        "auto" starts from the fitted temperature, and adds biases, slopes and, for a matrix, cross terms. Each group
        gets the ridge under which the data are likeliest, by Laplace's approximation, counted in independent rows.

        - Only agreement between rows counts, so one confident mistake cannot pass for a class bias.
        - A group is left out unless twice its gain in log marginal likelihood exceeds 1 + 6 s, where s is how far it
          would move a typical logit. For cross terms the bar is 1, and the ridge at least K (K - 1) / 4.
        - Among 100 classes or more, up to one in a hundred gets a nearly free bias of its own, if that is beyond
          chance. One wrong token of a vocabulary would otherwise be held at 0 by the ridge that suits the rest.
        - Where a class's offset is so large that no temperature comes near, the fit is repeated without it.
        - A class with no rows, where chance does not explain that, gets the average class's slope and bias.

    Masks:
        Masked classes are left out of the mean, enter as 0 and leave as -inf. Binary and multilabel outputs are not
        centred. A direction in which the logits vary only by rounding is not fitted.

    Examples:
        >>> import torch
        >>> logits, labels = torch.tensor([[1.0, 0.0]] * 400), torch.tensor([0, 1, 1, 1] * 100)  # It favours class 0.
        >>> VectorScaler(penalty=0).fit(logits, labels).predict_proba(logits[:1]).round(decimals=2)
        tensor([[0.2500, 0.7500]])
    """

    _kind = "vector"
    _mixes_classes = False

    def _map_form(self) -> MapForm | None:
        if not self._spec.has_plain_softmax:
            return None
        values = self._fitted_values()
        return MapForm(values, len(values["weight"]), self.center, self._mask_depth, self._spec.doubts_logits)

    def _shortcut(self, backend: Backend, logits: Tensor, values: Parameters) -> Tensor | None:
        return backend.vector_mapped(logits, values["weight"], values["bias"], self.center, self._mask_depth)

    def _affine(self, features: Tensor, parameters: Parameters) -> Tensor:
        return cast_like(parameters["bias"], features).addcmul(features, cast_like(parameters["weight"], features))
