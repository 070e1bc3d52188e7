import pytest

from benchmarks import repairs

pytestmark = pytest.mark.study


@pytest.mark.parametrize("first", range(0, repairs.MODELS, 100))
def test_every_printed_repair_lowers_held_out_nll(first):
    given = [found for seed in range(first, first + 100) for found in repairs.outcomes(seed) if found.repair]
    assert len(given) >= 80
    assert [found for found in given if not found.gain > 0] == []
