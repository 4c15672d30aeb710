"""A small fleet on a virtual clock. tests/slow has the full one."""

from benchmarks.simulation import Setup, simulate


def test_a_fleet_stays_busy_and_computes_prefixes_once_though_it_loses_an_engine():
    result = simulate(Setup(rows=40_000, documents=4000, engines=4, max_num_seqs=64))

    assert result.answered == 40_000
    assert 1 <= result.computed_to_floor <= 1.02
    assert 0.90 <= result.busy <= 1


def test_the_modelled_cache_forgets_so_that_table_order_costs_more():
    def in_table_order(rows, *_):
        return [rows[start : start + 500] for start in range(0, len(rows), 500)]

    assert simulate(Setup(rows=8000, documents=800, engines=4), in_table_order).computed_to_floor > 1.5
