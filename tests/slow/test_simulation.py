"""A million rows on 64 modelled engines, one machine of which is lost."""

import pytest

from benchmarks.simulation import Setup, simulate


@pytest.mark.parametrize("changes", [{}, {"bundles_per_thread": 1}, {"engines_per_machine": 4}])
def test_a_fleet_stays_busy_and_computes_prefixes_once(changes):
    result = simulate(Setup(**changes))

    assert result.answered == 1_000_000
    assert 1 <= result.computed_to_floor <= 1.02
    assert 0.90 <= result.busy <= 1
