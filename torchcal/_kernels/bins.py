"""Sums by bin, on the back end of the values' device."""

from torch import Tensor

from torchcal._core.bins import bin_indices, bin_terms, check_cells
from torchcal._kernels.backends import backend_on


def sum_by_bin(indices: Tensor, terms: Tensor, n_bins: int) -> Tensor:
    """As `Backend.sum_by_bin`, if so many bins are allowed."""
    check_cells(n_bins, terms.shape[2])
    return backend_on(terms.device).sum_by_bin(indices, terms, n_bins)


def binned_sums(probability: Tensor, outcome: Tensor, weight: Tensor, edges: Tensor) -> Tensor:
    """(N_BIN_SUMS, C, n_bins) totals of the `bin_terms` of (n, C) forecasts."""
    n_bins = edges.shape[1] - 1
    check_cells(n_bins, probability.shape[1])
    sums = backend_on(probability.device).forecast_sums(probability, outcome, weight, edges)
    if sums is not None:
        return sums
    return sum_by_bin(bin_indices(probability, edges), bin_terms(probability, outcome, weight), n_bins)
