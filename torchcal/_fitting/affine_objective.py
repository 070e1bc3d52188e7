"""The NLL of vector and matrix scaling, in parameters that are 0 at temperature scaling and nearly uncoupled.

With v = u / T the logits are (1 + scale) v + diagonal * (v - m) + mixing @ (v - m) + bias, where the centres m
are p (1 - p)-weighted means, so that each slope turns about its class's decision boundary.
"""

import math
from functools import partial

import torch
from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.precision import HOST, moved
from torchcal._data.rows import Rows
from torchcal._fitting.score_tests import lone_biases
from torchcal._kernels.backends import backend_for
from torchcal._kernels.torch_ops.linear import curvature_sums, linear_sums

Groups = dict[str, Tensor]
Moments = tuple[Tensor, Tensor, Tensor]

_HIDDEN = -1e6
_FAR = 2.0
"""In standard deviations of the logits."""


def _moments(sums: Tensor, width: int) -> dict[str, Moments]:
    """Of order 0, 1 and 2, for each group of slopes."""
    mass, first, second = sums[: 3 * width].view(3, width)
    moments = {"diagonal": (mass, first, second)}
    if len(sums) > 3 * width:
        first, second = sums[3 * width :].view(2, width, width)
        moments["mixing"] = (mass[:, None], first, second)
    return moments


class AffineObjective:
    def __init__(self, rows: Rows, base_scale: float, center: bool, matrix: bool, penalised: bool) -> None:
        self.rows, self.base_scale, self.center = rows, base_scale, center
        self._last: tuple[list[Tensor], Tensor] = [], torch.empty(0)
        self.width = width = rows.layout.n_classes
        # A K x K gradient is too large to send to the host at every step.
        self.device = rows.solver_device if matrix else HOST
        size = 3 * width + 2 * width**2 * matrix
        counts, sampling = rows.counts, penalised and rows.counts.weighting == "sampling"
        kernel = partial(curvature_sums, scale=base_scale, center=center, cross=matrix, sampling=sampling)
        sums = rows.sum(kernel, device=self.device)
        expected, *observed = (_moments(part, width) for part in sums.view(-1, size))
        self._centres = {name: first / mass.clamp(min=1e-30) for name, (mass, first, _) in expected.items()}
        mass, _, second = expected["diagonal"]
        self.curvature = {"scale": second.sum()[None]} | self._about_centres(expected)
        self.scatter = self._about_centres(observed[-1])
        """The sum over rows of each squared gradient. For a model that is right, it matches the curvature."""
        self.design_effect = dict.fromkeys(self.scatter, 1.0)
        """How many times the curvature the variance of each group's gradient is."""
        for name, seen in self._about_centres(observed[0]).items() if sampling else ():
            self.design_effect[name] = float((self.scatter[name].sum() / seen.sum()).nan_to_num(counts.row_weight))

        # Unchecked, a class with no rows is pushed towards probability 0, so it is left out. Where chance
        # explains its absence it stays in: leaving only the classes that did occur would bias them upwards.
        absent = moved(rows.counts.absent(rows.layout.sigmoid), self.device)
        self.present = ~(
            absent & (mass > math.log(20 * width) * counts.row_weight * counts.dependence if penalised else True)
        )
        self.hides_classes = not (rows.layout.sigmoid or bool(self.present.all()))
        self.free = {name: self._free_entries(name) for name in self.curvature}

    def offsets(self) -> Tensor | None:
        """The centres of u, if some lie so far out that no temperature can come near the right map."""
        centres, variance = self._centres["diagonal"], self.curvature["diagonal"].sum() / self.curvature["bias"].sum()
        centres = centres if self.rows.layout.sigmoid else centres - centres.median()
        return centres / self.base_scale if (centres * self.present).square().max() > _FAR**2 * variance else None

    def add_lone_biases(self, gradient: Tensor) -> bool:
        """Give a few classes a second bias, if they need it: the ridge of the many others would hold them at 0."""
        effect = self.design_effect["bias"] * self.rows.counts.dependence
        if self.width < 100 or not (chosen := lone_biases(gradient, self.curvature["bias"], effect)).any():
            return False
        self.curvature["lone bias"], self.free["lone bias"] = self.curvature["bias"], chosen
        return True

    def _about_centres(self, moments: dict[str, Moments]) -> Groups:
        squares = {"bias": moments["diagonal"][0]}
        for name, (mass, first, second) in moments.items():
            centre = self._centres[name]
            squares[name] = (second - centre * (2 * first - centre * mass)).clamp(min=0)
        return squares

    def _free_entries(self, name: str) -> Tensor:
        if name == "scale":
            return torch.ones_like(self.curvature[name], dtype=torch.bool)
        if name == "mixing":
            return self.present[:, None].repeat(1, self.width).fill_diagonal_(False)
        return self.present

    def _fair(self, values: Tensor) -> Tensor:
        """Centre on the classes that take part, so that those left out come back as average ones."""
        if not self.hides_classes:
            return values
        present = self.present.view(-1, *[1] * (values.ndim - 1))
        return (values - (values * present).sum(0) / present.sum()) * present

    def coefficients(self, groups: Groups) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weight, bias and mixing matrix that act on u. Groups that are left out count as 0."""
        zeros = torch.zeros_like(self.curvature["bias"])
        diagonal = groups.get("diagonal", zeros)
        bias = groups.get("bias", zeros) + groups.get("lone bias", zeros) - diagonal * self._centres["diagonal"]
        mixing = groups.get("mixing")
        if mixing is not None:
            bias -= (mixing * self._centres["mixing"]).sum(1)
            mixing = self.base_scale * self._fair(mixing)
        weight = self.base_scale * (1 + groups["scale"] + diagonal)
        if self.hides_classes:
            weight = torch.where(self.present, weight, (weight * self.present).sum() / self.present.sum())
        return weight, self._fair(bias), mixing

    def sums(self, weight: Tensor, bias: Tensor, mixing: Tensor | None) -> Tensor:
        """The summed NLL of these coefficients, then its gradient in each."""
        # A round of the fit starts where the last one ended, and mixing at 0. A GPU is not waited for to see that.
        given, mixes = [part for part in (weight, bias, mixing) if part is not None], True
        if weight.is_cpu:
            if len(given) == len(self._last[0]) and all(map(torch.equal, given, self._last[0])):
                return self._last[1]
            mixes = mixing is not None and bool(mixing.any())
        self._last = [], torch.empty(0)
        if self.rows.device is not None:  # Once, and not for each block.
            weight, bias = moved(weight, self.rows.device), moved(bias, self.rows.device)
            mixing = None if mixing is None else moved(mixing, self.rows.device)

        def kernel(block: Block) -> Tensor:
            if mixing is None and not block.sigmoid:
                return backend_for(block).vector_sums(block, weight, bias, self.center)
            return linear_sums(block, weight, bias, mixing, self.center, mixes)

        self._last = given, self.rows.sum(kernel, device=self.device)
        return self._last[1]

    def __call__(self, groups: Groups, plain_ridge: float = 0.0) -> tuple[float, float, Groups]:
        """The summed NLL; that plus `plain_ridge` / 2 times the squared distance of the coefficients from
        temperature scaling; and the gradient of the latter in each group."""
        width = self.width
        weight, bias, mixing = self.coefficients(groups)
        sums = self.sums(weight, bias.masked_fill(~self.present, _HIDDEN) if self.hides_classes else bias, mixing)
        sums = sums.clone() if plain_ridge else sums  # It is added to, and `_last` holds it.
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
        if "lone bias" in self.free:
            gradients["lone bias"] = by_bias
        if mixing is not None:
            gradients["mixing"] = self.base_scale * self._fair(by_mixing) - by_bias[:, None] * self._centres["mixing"]
        gradients = {name: gradient * self.free[name] for name, gradient in gradients.items()}
        return nll, value if math.isfinite(value) else math.inf, gradients
