"""Finds the segments of a tensor of numbers with torch's operations alone, so that a graph can hold the search."""

import math

import numpy as np
import torch
from torch import Tensor

from torchcal._core.errors import RefusalError
from torchcal._data.segment_keys import number_in
from torchcal._data.segments import Segmentation

_LARGEST_WHOLE = 2**63 - 1


def codes_in_graph(rule: Segmentation, values: Tensor) -> Tensor:
    """As `Segmentation.codes_of`."""
    if not values.is_floating_point():
        values = values.long()
    elif values.dtype != torch.float64:
        values = values.float()
    marks, codes, of_missing = _table_for(rule, values.dtype)
    table = torch.tensor(marks, dtype=values.dtype, device=values.device)
    place = _count_below(table, values)
    found = torch.tensor(codes, device=values.device)[place]
    if rule.edges is None:
        found = torch.where(table[place] == values, found, -1)
    return torch.where(values != values, of_missing, found)


def _count_below(table: Tensor, values: Tensor) -> Tensor:
    """At most `len(table) - 1`. It is a bisection, since ONNX has no searchsorted."""
    count = torch.zeros_like(values, dtype=torch.int64)
    for power in reversed(range((len(table) - 1).bit_length())):
        further = (count + 2**power).clamp(max=len(table) - 1)
        count = torch.where(table[further - 1] < values, further, count)
    return count


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _table_for(rule: Segmentation, dtype: torch.dtype) -> tuple[list[float], list[int], int]:
    """Rising numbers that this dtype holds, with a code for each; and the code of NaN."""
    if rule.value_kinds not in ([], ["numbers"]):
        raise RefusalError(
            "unclear_segments",
            f"Column {rule.column!r} holds {rule.value_kinds[0]}, which a graph cannot take. Pass "
            "codes=scaler.encode(by) in place of by, as an input of the graph.",
        )
    kind = {torch.int64: np.int64, torch.float32: np.float32, torch.float64: np.float64}[dtype]
    of_missing = int(rule.codes_of(np.array([math.nan]))[0])
    if rule.edges is not None:
        marks = [_at_most(edge, kind) for edge in rule.edges]
        return [*marks, marks[-1]], list(range(len(marks) + 1)), of_missing

    numbers = [_number_of(key, kind) for key in rule.keys]
    known = np.unique(np.array([number for number in numbers if number is not None] or [0], dtype=kind))
    return known.tolist(), rule.codes_of(known).tolist(), of_missing


def _at_most(edge: float, kind: type) -> float:
    """The largest such number that is not above the edge, so that both compare alike with any other."""
    if kind is np.int64:
        return max(-_LARGEST_WHOLE, min(math.floor(edge), _LARGEST_WHOLE))
    rounded = kind(edge)
    return float(rounded if float(rounded) <= edge else np.nextafter(rounded, kind(-math.inf)))


def _number_of(key: str, kind: type) -> float | None:
    number = number_in(key.strip())
    if number is None or kind is not np.int64:
        return number
    if not number.is_integer() or abs(number) > _LARGEST_WHOLE:
        return None
    return int(key) if key.strip().lstrip("+-").isdecimal() else int(number)  # A float would round a long id.
