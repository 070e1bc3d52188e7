"""Makes the read that checks and counts the rows also the first pass of the search.

Rows that exceed the memory are read again for each pass. But those that came before the budget ran out already tell T
nearly, and one pass at a T that near usually finishes. Where it does not, as on sorted rows, the search goes on.
"""

import contextlib
from collections.abc import Sequence

from torch import Tensor

from torchcal._core.block import Block
from torchcal._core.errors import RefusalError
from torchcal._core.sums import Sums
from torchcal._data.reader import Reader
from torchcal._data.rows import Known, Rows, Summary
from torchcal._fitting.standard_error import sums_with_slopes
from torchcal._fitting.temperature.fit import ENOUGH_SAMPLE, fit_temperature
from torchcal._fitting.temperature.search import with_baseline
from torchcal._kernels.sigmoid import temperature_sums


def head_start(first: Sequence[Block], reader: Reader) -> Summary | None:
    """The kernel of that pass, whose sums lie under its scale. None if the first rows cannot tell a scale."""
    if any(block.probs or block.is_linear for block in first) or sum(map(len, first)) < ENOUGH_SAMPLE:
        return None
    rows = Rows(reader.spec, reader.grouping, reader.dtype, reader.signs, list(first), device=first[0].scores.device)
    fit = None
    with contextlib.suppress(RefusalError):  # The fit of all rows will name a bad one.
        if rows.counts.n_samples >= ENOUGH_SAMPLE:
            fit = fit_temperature(rows, penalty=0, baseline=False)
    if fit is None or fit.problem is not None:
        return None
    scale = fit.scale

    def kernel(block: Block, known: Known) -> Sums:
        def cards(tile: Block, slopes: Tensor | None) -> Tensor:
            return temperature_sums(tile, with_baseline(scale), 1, slopes)

        return {scale: sums_with_slopes(block, cards, 1, known.grouping)}

    return kernel
