"""Torch kernels for the affine maps `weight * u + mixing @ u + bias`, with softmax or sigmoid outputs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcal._kernels.block import Block
from torchcal._kernels.precision import is_masked, wide, without_autocast
from torchcal._kernels.workspace import LOG2_E, LOWEST_EXPONENT, Workspace

# Leaves room for the products that follow, which must not become denormal either.
_LOWEST_EXPONENT = LOWEST_EXPONENT * 0.6


def linear_sums(block: Block, weight: Tensor, bias: Tensor, mixing: Tensor | None, center: bool) -> Tensor:
    """The NLL, then its gradients in weight, in bias and (flattened) in mixing if that is given.

    The diagonal stays out of the product, so that TF32 can only round the small cross terms.
    """
    workspace = Workspace(block, 2)
    weight, bias = (_on(block, workspace, values) for values in (weight, bias))
    mixing = None if mixing is None else _on(block, workspace, mixing)
    vector_part, mixing_part = [], None
    for tile in block.tiles():
        features, logits = workspace.buffers(tile)
        features, mask = _features(workspace, tile, center, features)
        torch.addcmul(bias, features, weight, out=logits)
        if mixing is not None:
            logits.addmm_(features, mixing.T)
        if mask is not None:
            logits.masked_fill_(mask, -math.inf)
        nll, residuals = (_sigmoid_loss if tile.independent else _softmax_loss)(tile, logits)
        if mixing is not None:
            mixing_part = _add_product(mixing_part, residuals, features)
        bias_gradient = residuals.sum(0)
        weight_gradient = residuals.mul_(features).sum(0)
        vector_part.append(torch.cat([nll[None], wide(weight_gradient), wide(bias_gradient)]))
    sums = torch.stack(vector_part).sum(0)
    return sums if mixing_part is None else torch.cat([sums, mixing_part.flatten()])


def curvature_sums(block: Block, scale: float, center: bool, cross: bool) -> Tensor:
    """With v = scale * u and h = p (1 - p) at p = softmax(v): the column sums of h, h v and h v^2.

    With `cross` there follow the sums of h_k v_j and of h_k v_j^2, each K x K and flattened.
    """
    workspace = Workspace(block, 2)
    columns, first, second = [], None, None
    for tile in block.tiles():
        features, variances = workspace.buffers(tile)
        unscaled, mask = _features(workspace, tile, center, features)
        variances.copy_(torch.mul(unscaled, scale, out=features))
        if mask is not None:
            variances.masked_fill_(mask, -math.inf)
        if tile.independent:
            variances.sigmoid_()
        else:
            variances.div_(_exponentiate(variances.sub_(variances.amax(1, keepdim=True))))
        variances.addcmul_(variances, variances, value=-1)
        if tile.weights is not None:
            variances *= tile.weights.to(variances.dtype).view(len(tile), -1)
        if cross:
            first = _add_product(first, variances, features)
            second = _add_product(second, variances, features.square())
        moments = [variances.sum(0), variances.mul_(features).sum(0), variances.mul_(features).sum(0)]
        columns.append(wide(torch.cat(moments)))
    crossed = [part.flatten() for part in (first, second) if part is not None]
    return torch.cat([torch.stack(columns).sum(0), *crossed])


def _on(block: Block, workspace: Workspace, parameter: Tensor) -> Tensor:
    return parameter.to(workspace.dtype).to(block.scores.device)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    with without_autocast(left.device):
        product = wide(left.T @ right)
    return product if total is None else total.add_(product)


def _features(workspace: Workspace, tile: Block, center: bool, out: Tensor) -> tuple[Tensor, Tensor | None]:
    """u, with masked classes as 0, and the mask. Unless it is `out`, u is the caller's own tensor."""
    if not tile.masked:
        logits = workspace.readable(tile, out)
        return torch.sub(logits, logits.mean(1, keepdim=True), out=out) if center else logits, None
    mask = is_masked(tile.scores)
    out.copy_(tile.scores).masked_fill_(mask, 0)
    if center:
        out.sub_(out.sum(1, keepdim=True) / (~mask).sum(1, keepdim=True)).masked_fill_(mask, 0)
    return out, mask


def _exponentiate(gaps: Tensor) -> Tensor:
    """Exponentiate in place, and return the row sums."""
    return gaps.mul_(LOG2_E).clamp_(min=_LOWEST_EXPONENT).exp2_().sum(1, keepdim=True)


def _softmax_loss(tile: Block, logits: Tensor) -> tuple[Tensor, Tensor]:
    gaps = logits.sub_(logits.amax(1, keepdim=True))
    if tile.soft:
        true_gaps = (torch.where(tile.labels > 0, gaps, 0) * tile.labels).sum(1, keepdim=True)
    else:
        true_gaps = gaps.gather(1, tile.labels[:, None])
    total = _exponentiate(gaps)
    residuals = gaps.div_(total)
    if tile.soft:
        residuals -= tile.labels
    else:
        residuals.scatter_add_(1, tile.labels[:, None], torch.full_like(total, -1))
    if tile.weights is not None:
        residuals *= tile.weights.to(residuals.dtype)[:, None]
    return tile.weighted_sum((total.log() - true_gaps)[:, 0]), residuals


def _sigmoid_loss(tile: Block, logits: Tensor) -> tuple[Tensor, Tensor]:
    losses = binary_nll(logits, tile.labels)
    residuals = logits.sigmoid_().sub_(tile.labels)
    if tile.weights is not None:
        weights = tile.weights.to(residuals.dtype)
        losses *= weights
        residuals *= weights
    return wide(losses).sum(), residuals


def binary_nll(logits: Tensor, targets: Tensor) -> Tensor:
    """Element-wise; an infinite logit on the right side costs 0, not NaN."""
    yes = torch.where(targets > 0, targets * F.logsigmoid(logits), 0)
    return -yes - torch.where(targets < 1, (1 - targets) * F.logsigmoid(-logits), 0)
