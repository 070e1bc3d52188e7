"""The NLL of vector and matrix scaling, in parameters that are 0 at temperature scaling and nearly uncoupled.

With v = u / T the logits are (1 + scale) v + diagonal * (v - m) + mixing @ (v - m) + bias, where the centres m
are p (1 - p)-weighted means, so that each slope turns about its class's decision boundary.
"""

import math

import torch
from torch import Tensor

from torchcal._data.source import Source
from torchcal._kernels.block import Block
from torchcal._kernels.blocked_linear import curvature_sums, linear_sums
from torchcal._kernels.choice import backend_for

Groups = dict[str, Tensor]


class AffineObjective:
    def __init__(self, source: Source, base_scale: float, center: bool, matrix: bool) -> None:
        self.source, self.base_scale, self.center = source, base_scale, center
        self.width = width = source.layout.n_classes
        census = source.census
        self.present = (census.positives > 0) & ((census.negatives > 0) | (not source.layout.independent))
        self._all_present = bool(self.present.all())

        sums = source.total(
            lambda block: curvature_sums(block, base_scale, center, matrix), 3 * width + 2 * width**2 * matrix
        )
        mass, first, second = sums[: 3 * width].view(3, width)
        safe_mass = mass.clamp(min=1e-30)
        self._centres = {"diagonal": first / safe_mass}
        self.curvature: Groups = {
            "scale": second.sum()[None],
            "bias": mass,
            "diagonal": (second - first * self._centres["diagonal"]).clamp(min=0),
        }
        if matrix:
            first, second = sums[3 * width :].view(2, width, width)
            self._centres["mixing"] = first / safe_mass[:, None]
            self.curvature["mixing"] = (second - first * self._centres["mixing"]).clamp(min=0)
        self.free = {name: self._free_entries(name) for name in self.curvature}

    def _free_entries(self, name: str) -> Tensor:
        """Nothing is learnt about a class with no rows: it would only be pushed towards probability 0."""
        if name == "scale":
            return torch.ones_like(self.curvature[name], dtype=torch.bool)
        if name == "mixing":
            return self.present[:, None].repeat(1, self.width).fill_diagonal_(False)
        return self.present

    def _fair(self, values: Tensor) -> Tensor:
        """A projection that stops the other classes from rising together against those with no rows."""
        if self._all_present or self.source.layout.independent:
            return values
        present = self.present.view(-1, *[1] * (values.ndim - 1))
        return (values - values[self.present].mean(0)) * present

    def coefficients(self, groups: Groups) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weight, bias and mixing matrix that act on u. Groups that are left out count as 0."""
        zeros = torch.zeros_like(self.curvature["bias"])
        diagonal = groups.get("diagonal", zeros)
        bias = groups.get("bias", zeros) - diagonal * self._centres["diagonal"]
        mixing = groups.get("mixing")
        if mixing is not None:
            bias -= (mixing * self._centres["mixing"]).sum(1)
            mixing = self.base_scale * self._fair(mixing)
        return self.base_scale * (1 + groups["scale"] + diagonal), self._fair(bias), mixing

    def __call__(self, groups: Groups, plain_ridge: float = 0.0) -> tuple[float, float, Groups]:
        """The summed NLL; that plus `plain_ridge` / 2 times the squared distance of the coefficients from
        temperature scaling; and the gradient of the latter in each group."""
        weight, bias, mixing = self.coefficients(groups)

        def kernel(block: Block) -> Tensor:
            if mixing is None and not block.independent:
                return backend_for(block).vector_sums(block, weight, bias, self.center)
            return linear_sums(block, weight, bias, mixing, self.center)

        width = self.width
        sums = self.source.total(kernel, 1 + 2 * width + (0 if mixing is None else width**2))
        nll, by_weight, by_bias = float(sums[0]), sums[1 : 1 + width], sums[1 + width : 1 + 2 * width]
        by_mixing = sums[1 + 2 * width :].view(-1, width)
        value = nll
        if plain_ridge:
            for gradient, offset in ((by_weight, weight - weight.mean()), (by_bias, bias), (by_mixing, mixing)):
                if offset is not None:
                    value += plain_ridge / 2 * float(offset.square().sum())
                    gradient += plain_ridge * offset

        by_bias = self._fair(by_bias)
        gradients = {
            "scale": self.base_scale * by_weight.sum()[None],
            "bias": by_bias,
            "diagonal": self.base_scale * by_weight - by_bias * self._centres["diagonal"],
        }
        if mixing is not None:
            gradients["mixing"] = self.base_scale * self._fair(by_mixing) - by_bias[:, None] * self._centres["mixing"]
        gradients = {name: gradient * self.free[name] for name, gradient in gradients.items()}
        return nll, value if math.isfinite(value) else math.inf, gradients
