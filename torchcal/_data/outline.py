"""What the ranks tell each other of the rows that they read, and what they then agree on."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from torchcal._core.errors import RefusalError
from torchcal._data.reader import Reader
from torchcal._data.rows import Mode
from torchcal._data.signs import ProbabilitySigns
from torchcal._data.spec import Layout, Spec

_MODES: tuple[Mode, ...] = ("resident", "streamed", "one_pass")
"""From the mode that keeps most to the one that keeps least."""


class Outline(NamedTuple):
    """Of one rank's rows, or of all ranks'."""

    layout: Layout | None
    """None if there were no rows."""
    mode: Mode
    stride: int
    """One in so many rows is held."""
    is_linear: bool
    is_grouped: bool
    is_ragged: bool
    """The batches differed in their number of classes."""
    n_samples: int
    spec: Spec
    """For what the outputs are, and the names of their columns and classes."""
    signs: ProbabilitySigns

    @staticmethod
    def of_sums(reader: Reader) -> "Outline":
        """Of a rank that has kept no rows."""
        return Outline(
            layout=reader.spec.layout,
            mode="one_pass",
            stride=1,
            is_linear=False,
            is_grouped=reader.grouping.is_grouped,
            is_ragged=False,
            n_samples=reader.grouping.n_samples,
            spec=reader.spec,
            signs=reader.signs,
        )

    def adopted_by(self, reader: Reader) -> Spec:
        """Tell a rank's grouping of the other ranks, and give its spec with what all have agreed on."""
        reader.grouping.is_grouped = self.is_grouped
        reader.grouping.n_elsewhere = self.n_samples - reader.grouping.n_samples
        return replace(reader.spec, inputs=self.spec.inputs, layout=self.layout, **self.spec.names())


def agreed_outline(outlines: list[Outline]) -> Outline:
    """The layout of all ranks, and the mode and stride of the one that could keep the least of its rows."""
    if len(outlines) == 1:
        return outlines[0]
    is_ragged = any(outline.is_ragged for outline in outlines)
    layout = _agreed_layout(outlines, is_ragged)
    spec = _agreed_spec(outlines)
    return Outline(
        layout=layout,
        mode=max((outline.mode for outline in outlines), key=_MODES.index),
        stride=max(outline.stride for outline in outlines),
        is_linear=any(outline.is_linear for outline in outlines),
        is_grouped=any(outline.is_grouped for outline in outlines),
        is_ragged=is_ragged,
        n_samples=sum(outline.n_samples for outline in outlines),
        spec=spec,
        signs=reduce(ProbabilitySigns.joined_with, (outline.signs for outline in outlines)),
    )


def _agreed_layout(outlines: list[Outline], is_ragged: bool) -> Layout | None:
    """The widest. Ranks may differ in their number of classes only if the batches of some rank do."""
    layouts = [outline.layout for outline in outlines if outline.layout is not None]
    tasks_differ = len({layout.task for layout in layouts}) > 1
    widths_differ = len({layout.n_classes for layout in layouts}) > 1
    if tasks_differ or (widths_differ and not is_ragged):
        raise RefusalError("shape", f"All ranks must have the same task and classes, but have {layouts}.")
    return max(layouts, key=lambda layout: layout.n_classes, default=None)


def _agreed_spec(outlines: list[Outline]) -> Spec:
    """A rank with no rows has seen no keys or column names, so it has no say."""
    specs = [outline.spec for outline in outlines if outline.layout is not None]
    if not specs:
        return outlines[0].spec
    readings = {(spec.inputs, spec.columns) for spec in specs}
    if len(readings) > 1:
        raise RefusalError("other_columns", f"All ranks must have the same inputs and columns, but have {readings}.")
    return specs[0]
