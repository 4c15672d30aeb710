"""The plain functions behind batching, on inputs that Hypothesis makes."""

import bisect
import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_llm import PrefixBatchingConfig
from beam_llm.batching.batches import ToItem, to_batches
from beam_llm.batching.prompts import sort_key
from beam_llm.batching.ranges import RANGE_BYTES, RANGE_ROWS, KeySample, RangeLimits, plan_ranges
from tests.support.pipelines import EPOCH, WHOLE

_BLOCKS = st.sampled_from(["a" * 64, "b" * 64, "c" * 100, "é", "\ud800", ""])
_PROMPT = st.lists(_BLOCKS, max_size=5).map("".join)
PROMPTS = st.one_of(
    st.lists(_PROMPT, max_size=200),
    st.builds(lambda prompt, count: [prompt] * count, _PROMPT, st.integers(1, 300)),
    st.lists(_PROMPT, max_size=50).map(lambda prompts: [*prompts, "huge " * 20_000]),
    st.lists(_PROMPT, max_size=200).map(lambda prompts: ["shared " * 100 + prompt for prompt in prompts]),
)


def items_of(prompts):
    wrap = ToItem(lambda _: b"")
    wrap._random = random.Random(0)
    return [next(wrap.process(prompt, EPOCH, WHOLE)) for prompt in prompts]


def ranges_of(items, min_ranges, workers=3):
    samples = [KeySample() for _ in range(workers)]
    for sample, item in zip(itertools.cycle(samples), items):
        sample.add(item[0], item[1])
    for other in samples[1:]:
        samples[0].merge(other)
    bounds = plan_ranges(samples[0], min_ranges)
    ranges = [[] for _ in range(len(bounds) + 1)]
    for item in items:
        ranges[bisect.bisect_right(bounds, item[0])].append(item)
    return [each for each in ranges if each]


@given(PROMPTS, st.integers(1, 20), st.integers(1, 2000), st.integers(1, 16))
def test_batches_lose_and_repeat_nothing_and_keep_their_bounds(prompts, rows, size, min_ranges):
    config = PrefixBatchingConfig(batch_size=rows, max_batch_bytes=size)
    ranges = ranges_of(items_of(prompts), min_ranges)
    batches = [batch.value for each in ranges for batch in to_batches(each, config)]

    assert Counter(itertools.chain(*batches)) == Counter(prompts)
    for batch in batches:
        assert 1 <= len(batch) <= rows
        assert len(batch) == 1 or sum(len(prompt.encode(errors="replace")) for prompt in batch) <= size


@given(st.lists(st.lists(st.sampled_from([b"a" * 64, b"b" * 64, b"c" * 64]), max_size=4), max_size=60))
def test_sorted_keys_visit_each_branch_of_the_prefix_tree_once(paths):
    ordered = sorted(paths, key=lambda path: sort_key(b"".join(path)))
    for depth in range(1, 5):
        branches = [key for key, _ in itertools.groupby(tuple(path[:depth]) for path in ordered)]
        assert len(branches) == len(set(branches))


@given(st.integers(500, 3000), st.booleans())
def test_one_prefix_shared_by_all_rows_still_spreads(count, identical):
    prompts = ["shared " * 50 + ("" if identical else str(index)) for index in range(count)]
    ranges = ranges_of(items_of(prompts), min_ranges=16)

    assert len(ranges) >= 12
    assert max(map(len, ranges)) <= count / 16 * 2.2


def test_cuts_fall_between_prefixes():
    prompts = [f"{tenant:03} " * 100 + str(index) for tenant in range(48) for index in range(10)]
    ranges = ranges_of(items_of(prompts), min_ranges=16)

    assert len(ranges) == 16
    assert sum(len({item[4][:3] for item in each}) for each in ranges) == 48


def test_ranges_of_a_sampled_input_stay_bounded_in_rows_and_bytes():
    source = random.Random(0)
    sizes = [100] * 60_000 + [2**20] * 200
    ranges = ranges_of([(source.randbytes(12), size) for size in sizes], min_ranges=4)

    assert max(map(len, ranges)) <= 2.5 * RANGE_ROWS
    assert max(sum(size for _, size in each) for each in ranges) <= 2.5 * RANGE_BYTES


@pytest.mark.parametrize(
    ("rows", "engines", "ranges"),
    [(10, 64, 1), (1000, 1, 1), (1000, 8, 8), (4000, 2, 15), (40_000, 2, 128), (20_000, 1, 10)],
)
def test_a_small_job_gets_a_range_an_engine_and_more_only_if_they_are_large(rows, engines, ranges):
    sample, source = KeySample(_random=random.Random(0)), random.Random(1)
    for _ in range(rows):
        sample.add(source.randbytes(12), 100)

    assert len(plan_ranges(sample, *RangeLimits.for_fleet(engines))) + 1 == ranges


def test_a_huge_prompt_has_a_small_key():
    assert len(sort_key(b"x" * 50_000_000)) < 2000
