import itertools
import random
from collections import Counter

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.testing.test_stream import TestStream
from apache_beam.transforms.window import FixedWindows, Sessions, TimestampedValue

from beam_llm import BatchByPrefix, ConfigurationError, PrefixBatchingConfig
from beam_llm.batching.ordered import range_limits
from beam_llm.batching.ranges import RangeLimits
from tests.support.pipelines import collect, collect_stream, local_pipeline

STRATEGIES = ["ordered", "keyed", "off"]


def tenants(count=24, each=10):
    prompts = [f"{tenant:03} " * 40 + str(index) for tenant in range(count) for index in range(each)]
    random.Random(0).shuffle(prompts)
    return prompts


def batches_of(elements, workers=4, **settings):
    batch = BatchByPrefix(PrefixBatchingConfig(**settings))
    return collect(lambda p: p | beam.Create(elements) | batch | beam.Map(list), workers=workers)


def runs(batches, key):
    return sum(len(list(itertools.groupby(batch, key))) for batch in batches)


def placed(batch, timestamp=beam.DoFn.TimestampParam, window=beam.DoFn.WindowParam):
    return int(window.start), int(window.end), int(timestamp), sorted(batch)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("prompts", [[], ["a"], ["a", "b", "a"], [*["same"] * 90, "huge" * 10**5]], ids=len)
def test_every_element_comes_out_once_in_bounded_batches(strategy, prompts):
    batches = batches_of(prompts, strategy=strategy, batch_size=5, max_batch_bytes=1000)

    assert Counter(itertools.chain(*batches)) == Counter(prompts)
    assert all(len(batch) == 1 or (len(batch) <= 5 and len("".join(batch)) <= 1000) for batch in batches)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_elements_and_the_users_functions_never_meet_the_packed_form(strategy):
    elements = ["text", b"bytes", np.str_("numpy"), {"a": 1}, (1, "b"), [1, 2, 3]]
    weights = {repr(element): 1 for element in elements}
    batches = batches_of(
        elements,
        strategy=strategy,
        key_fn=None if strategy == "off" else lambda element: weights[repr(element)],
        element_size_fn=lambda element: weights[repr(element)],
        max_batch_weight=2,
        workers=1,
    )

    assert sorted(map(repr, itertools.chain(*batches))) == sorted(weights)
    assert max(map(len, batches)) == 2


@pytest.mark.parametrize("strategy", ["ordered", "keyed"])
def test_prompts_with_one_prefix_are_neighbours(strategy):
    batches = batches_of(tenants(), strategy=strategy)

    assert runs(batches, lambda prompt: prompt[:3]) == 24
    assert len(batches) <= 4, "small groups are packed together"


def test_there_is_a_range_for_each_thread_of_a_local_job():
    assert range_limits(local_pipeline(workers=5)).min_ranges == 5


@pytest.mark.parametrize(
    ("options", "engines"),
    [
        ({"num_workers": 3, "number_of_worker_harness_threads": 512}, 3),
        ({"max_num_workers": 2, "dataflow_service_options": ["worker_accelerator=type:t;count:8;a"]}, 16),
        ({"num_workers": 2, "experiments": ["count:9", "worker_accelerator=type:t;count:4"]}, 8),
    ],
)
def test_a_fleets_ranges_follow_its_gpus_and_not_its_threads(options, engines):
    pipeline = local_pipeline(runner=PortableRunner(), **options)

    assert range_limits(pipeline) == RangeLimits.for_fleet(engines)


def test_conversations_are_ordered_by_all_of_their_messages():
    system = {"role": "system", "content": "One text for all. " * 20}
    batches = batches_of([[system, {"role": "user", "content": prompt}] for prompt in tenants()])

    assert runs(batches, lambda messages: messages[1]["content"][:3]) == 24


@pytest.mark.parametrize("strategy", ["ordered", "keyed"])
def test_a_key_fn_groups_elements_that_are_not_prompts(strategy):
    keys = [np.int64(1), 1, None, ("a", 2)]
    batches = batches_of(
        [{"n": n} for n in range(40)], key_fn=lambda row: keys[row["n"] % 4], strategy=strategy, workers=1
    )

    assert runs(batches, lambda row: max(row["n"] % 4, 1)) == 3


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        (FixedWindows(10), [(0, 10, 1, ["p1", "p2"]), (10, 20, 15, ["p15"])]),
        (Sessions(3), [(1, 4, 1, ["p1"]), (2, 5, 2, ["p2"]), (15, 18, 15, ["p15"])]),
    ],
)
def test_batches_stay_in_their_elements_windows(strategy, windows, expected):
    def build(pipeline):
        return (
            pipeline
            | beam.Create([1, 2, 15])
            | beam.Map(lambda second: TimestampedValue(f"p{second}", second))
            | beam.WindowInto(windows)
            | BatchByPrefix(PrefixBatchingConfig(strategy=strategy))
            | beam.Map(placed)
        )

    assert sorted(collect(build)) == expected


def test_a_quiet_key_flushes_on_time():
    stream = TestStream().advance_watermark_to(0).add_elements(["quiet\n\n1"])
    for _ in range(3):
        stream.advance_processing_time(0.1)
    stream.add_elements(["quiet\n\n2"])
    for _ in range(9):
        stream.advance_processing_time(0.1)
    stream.add_elements(["quiet\n\n3"]).advance_watermark_to_infinity()

    batches = collect_stream(lambda p: p | stream | BatchByPrefix() | beam.Map(sorted))

    assert sorted(batches) == [["quiet\n\n1", "quiet\n\n2"], ["quiet\n\n3"]]


def test_a_hot_key_uses_its_shards():
    prompts = [f"hot\n\n{index}" for index in range(4 * 64)]

    def sizes(num_shards):
        stream = TestStream().add_elements(prompts).advance_watermark_to_infinity()
        batch = BatchByPrefix(PrefixBatchingConfig(num_shards=num_shards, batch_size=100))
        return sorted(collect_stream(lambda p: p | stream | batch | beam.Map(len)))

    assert sizes(4) == [64] * 4
    assert sizes(1) == [56, 100, 100]


def test_nothing_is_lost_at_a_windows_end():
    stream = TestStream()
    for second in (1, 9, 10, 19):
        stream.advance_watermark_to(second).add_elements([TimestampedValue(f"key\n\n{second}", second)])
    stream.advance_watermark_to(100).advance_watermark_to_infinity()

    batches = collect_stream(
        lambda p: p | stream | beam.WindowInto(FixedWindows(10)) | BatchByPrefix() | beam.Map(placed)
    )

    assert sorted(batches) == [(0, 10, 1, ["key\n\n1", "key\n\n9"]), (10, 20, 10, ["key\n\n10", "key\n\n19"])]


def test_the_ordered_strategy_refuses_a_stream():
    with pytest.raises(ConfigurationError, match='Use "keyed"'):
        collect_stream(lambda p: p | TestStream() | BatchByPrefix(PrefixBatchingConfig(strategy="ordered")))
