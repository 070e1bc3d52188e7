"""The errors of T and of its drift on real outputs. With 2,000 draws a coverage is known to half a point."""

import pytest

from benchmarks import error_bars
from tests.support import shared_outputs

pytestmark = pytest.mark.study


@pytest.mark.parametrize("form", error_bars.FORMS)
@pytest.mark.parametrize("name", error_bars.SETS)
def test_errors_match_the_true_spread(name, form):
    temperature, drift = error_bars.study(*shared_outputs(name), form, 2000)
    print(f"{name}, {form}: T {temperature}; drift {drift}")
    for check in filter(None, [temperature] if form == "shuffled" else [temperature, drift]):
        assert check.ratio == pytest.approx(1, abs=0.15)
        assert 0.93 <= check.coverage <= 0.97
    if form == "shuffled":
        assert drift.ratio > 1
        assert drift.coverage > 0.97
