"""Which of the builds of the C kernels this processor runs."""

from torchcal._kernels.native import _compiled

INSTRUCTION_SETS = _compiled.instruction_sets()
"""Those that it has, with the fastest last."""


def fastest_set() -> int:
    return len(INSTRUCTION_SETS) - 1
