"""Sums by bin of every class against the rest, without binning each of the n x K probabilities.

A row's probabilities sum to 1, so all but a few lie in the first bin, with an outcome of 0. That bin is a column sum.
"""

from typing import cast

import torch
from torch import Tensor

from torchcal._core.bins import N_BIN_SUMS, bin_indices, bin_terms, check_cells, width_edges
from torchcal._core.block import Block
from torchcal._kernels.backends import native_by_class
from torchcal._measures.forecasts import probabilities


def is_sparse(block: Block, n_bins: int) -> bool:
    """Whether this way is the faster. Finding the few entries would make a GPU wait."""
    return block.scores.is_cpu and not block.soft and block.width >= 2 * n_bins


def classwise_sums(block: Block, n_bins: int) -> Tensor:
    """(N_BIN_SUMS, K, n_bins), for class indices as labels."""
    check_cells(n_bins, block.width)
    if native := native_by_class(block):
        return cast(Tensor, native.classwise_sums(block, n_bins))
    edges = width_edges(n_bins)
    sums = edges.new_zeros(N_BIN_SUMS, block.width, n_bins)
    first = edges.new_zeros(3, block.width)
    for tile in block.small_tiles():
        stated, weights = probabilities(tile), tile.all_weights().contiguous()
        apart = (stated > edges[0, 1].to(stated.dtype)).scatter_(1, tile.labels[:, None], True)
        rows, classes = apart.nonzero(as_tuple=True)
        few = stated[rows, classes]
        terms = bin_terms(few, classes == tile.labels[rows], weights[rows])
        sums.view(N_BIN_SUMS, -1).index_add_(1, classes * n_bins + bin_indices(few[:, None], edges)[:, 0], terms)

        rest = stated.to(torch.float64, copy=True).index_put_((rows, classes), edges.new_zeros(()))
        if tile.weights is None:
            first[0] += len(tile) - classes.bincount(minlength=block.width)
        else:  # Not by subtraction, which would leave rounding in an empty bin.
            first[0] += weights @ (~apart).double()
        first[1] += weights @ rest
        first[2] += weights @ rest.square_()
    sums[[0, 1, 3, 5], :, 0] += first[[0, 1, 2, 2]]
    return sums
