"""Measures how much the rows of a group depend on each other, for the fits that weigh their evidence."""

from dataclasses import replace

from torchcal._core.design_effect import FEW_GROUPS, effective_count, few_groups_note
from torchcal._data.source import Source
from torchcal._fitting.residuals import residuals_of
from torchcal._fitting.temperature import fit_temperature


def measure_dependence(source: Source) -> str | None:
    """Set the census's `dependence`, from the residuals of a temperature. Gives a caveat if groups are too few."""
    if not any(source.ranks.gather(source.evidence.is_grouped)):
        return None
    found = residuals_of(source, fit_temperature(source, baseline=False).scale, buckets=True)
    width, n_groups = source.layout.n_classes, effective_count(found.bucket_weights)
    effect = max(found.dependence(slice(width)), found.dependence(slice(width, None)))
    if effect == 1:
        return None
    # The variance of Student's t, since few groups give a rough estimate.
    effect *= (n_groups - 1) / (n_groups - 3) if n_groups > 4 else 3
    # A weight of 2 repeats a row within its group, so it adds no evidence.
    weighting = source.census.weighting and "sampling"
    source.census = replace(source.census, dependence=effect, weighting=weighting)
    return few_groups_note(n_groups) if n_groups < FEW_GROUPS else None
