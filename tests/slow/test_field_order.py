"""The order of fields against brute force, on more tables than the quick suite has time for."""

import pytest

from tests.job.test_field_order import check_against_all_orders


@pytest.mark.parametrize("seed", range(2, 24))
def test_a_sample_finds_an_order_within_5_percent_of_the_best(server, monkeypatch, tmp_path, seed):
    check_against_all_orders(server, monkeypatch, tmp_path, seed)
