import itertools
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_llm.planning.cache import Blocks, computed_tokens, floor_tokens


def computed(prompts, block_size, cache_blocks):
    return computed_tokens([Blocks.of(prompt, block_size) for prompt in prompts], block_size, cache_blocks)


@pytest.mark.parametrize(
    ("prompts", "floor"),
    [
        ([], 0),
        (["abc", "abd"], 4),
        (["abcx", "abcy"], 6),  # Half a block is not shared.
        (["abcd", "abcd"], 6),  # The last token is computed, and its block with it.
        (["abcde", "abcd"], 5),  # The shorter one goes first.
        (["abcde", "xycde"], 10),  # A block counts only after the same start.
    ],
)
def test_the_floor_counts_whole_blocks_before_the_last_token(prompts, floor):
    assert floor_tokens((prompt.encode() for prompt in prompts), 2) == floor


@given(st.lists(st.lists(st.integers(0, 1), max_size=7), max_size=5), st.integers(1, 3))
def test_the_floor_is_what_the_best_order_computes(prompts, block_size):
    best = min(computed(order, block_size, 100) for order in itertools.permutations(prompts))
    assert floor_tokens(prompts, block_size) == best


def test_the_least_recently_used_block_is_evicted():
    a, b, c = ([token, token, 0] for token in (1, 2, 3))
    assert computed([a, b, a, c, a], 2, cache_blocks=2) == 3 + 3 + 1 + 3 + 1
    assert computed([a, b, a, c, b], 2, cache_blocks=2) == 3 + 3 + 1 + 3 + 3


def test_a_prompts_end_is_evicted_before_its_start():
    long = [1, 2, 3, 4, 5]
    assert computed([long, [7, 8, 9], long], 2, cache_blocks=2) == 5 + 3 + 3


def test_a_block_needs_a_size():
    with pytest.raises(ValueError, match="block_size must be at least 1"):
        floor_tokens([[1]], 0)


def test_it_imports_no_beam():
    code = "import sys, beam_llm.planning.cache; print('apache_beam' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
