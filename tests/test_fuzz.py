import random

import pytest

from tests.fuzz import PARSERS, fuzz


@pytest.mark.parametrize("name", PARSERS)
def test_a_seeded_sample_of_the_fuzzers_inputs_breaks_no_parser(tmp_path, name):
    assert fuzz(name, tmp_path, random.Random(0), lambda tried: tried < 30) == 30
