"""The ordered strategy: a distributed sort, in which no worker holds more than a range."""

import bisect
from collections.abc import Iterable
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, WorkerOptions

from beam_llm.batching.batches import Item, to_batches
from beam_llm.batching.config import PrefixBatchingConfig
from beam_llm.batching.ranges import MIN_RANGE_ROWS, KeySample, plan_ranges

_LOCAL_RUNNERS = ("SwitchingDirectRunner", "BundleBasedDirectRunner", "FnApiRunner")
_THREADS_IF_UNKNOWN = 16
# The threads of one process share one window of requests, so more ranges keep no more engines busy.
_MIN_RANGE_ROWS_IN_ONE_PROCESS = 256


class OrderByPrefix(beam.PTransform):
    """Batches bounded items so that neighbours share the longest prefixes. Costs one shuffle."""

    def __init__(self, config: PrefixBatchingConfig) -> None:
        super().__init__()
        self._config = config

    def expand(self, items: beam.PCollection) -> beam.PCollection:
        config = self._config
        limits = (config.min_ranges, MIN_RANGE_ROWS) if config.min_ranges else range_limits(items.pipeline)
        plan = _PlanRanges(*limits)
        bounds = items | "PlanRanges" >> beam.CombineGlobally(plan).without_defaults()
        return (
            items
            | "KeyByRange" >> beam.Map(_key_by_range, beam.pvalue.AsSingleton(bounds, default_value=()))
            | "GroupRanges" >> beam.GroupByKey()
            | "SortAndCut" >> beam.FlatMapTuple(lambda _, members: to_batches(members, config))
        )


def range_limits(pipeline: beam.Pipeline) -> tuple[int, int]:
    """The fewest ranges that keep the pipeline's threads busy, and the fewest rows worth a range."""
    min_rows = _MIN_RANGE_ROWS_IN_ONE_PROCESS if _is_one_process(pipeline) else MIN_RANGE_ROWS
    return expected_threads(pipeline), min_rows


def expected_threads(pipeline: beam.Pipeline) -> int:
    """How many ranges can run at once. More ranges than that would only make batches smaller."""
    if _is_local(pipeline):
        return pipeline.options.view_as(DirectOptions).direct_num_workers or _THREADS_IF_UNKNOWN
    workers = pipeline.options.view_as(WorkerOptions)
    machines = workers.max_num_workers or workers.num_workers or 4
    threads = pipeline.options.get_all_options().get("number_of_worker_harness_threads")
    return machines * (threads or _THREADS_IF_UNKNOWN)


def _is_local(pipeline: beam.Pipeline) -> bool:
    return any(kind.__name__ in _LOCAL_RUNNERS for kind in type(pipeline.runner).__mro__)


def _is_one_process(pipeline: beam.Pipeline) -> bool:
    mode = pipeline.options.view_as(DirectOptions).direct_running_mode
    return _is_local(pipeline) and mode != "multi_processing"


def _key_by_range(item: Item, bounds: Any) -> tuple[int, Any]:
    return bisect.bisect_right(bounds, item[0]), item


class _PlanRanges(beam.CombineFn):
    def __init__(self, min_ranges: int, min_rows: int) -> None:
        self._min_ranges = min_ranges
        self._min_rows = min_rows

    def create_accumulator(self) -> KeySample:
        return KeySample()

    def add_input(self, sample: KeySample, item: Item) -> KeySample:
        sample.add(item[0], item[1])
        return sample

    def merge_accumulators(self, samples: Iterable[KeySample]) -> KeySample:
        merged = KeySample()
        for sample in samples:
            merged.merge(sample)
        return merged

    def extract_output(self, sample: KeySample) -> list[bytes]:
        return plan_ranges(sample, self._min_ranges, self._min_rows)
