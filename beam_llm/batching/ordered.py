"""The ordered strategy: a distributed sort, in which no worker holds more than a range."""

import bisect
import re
from collections.abc import Iterable
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions

from beam_llm.batching.batches import Item, to_batches
from beam_llm.batching.config import PrefixBatchingConfig
from beam_llm.batching.ranges import MIN_RANGE_ROWS, KeySample, RangeLimits, plan_ranges

_LOCAL_RUNNERS = ("SwitchingDirectRunner", "BundleBasedDirectRunner", "FnApiRunner")
_THREADS_IF_UNKNOWN = 16
_MACHINES_IF_UNKNOWN = 4
# The threads of one process share one window of requests, so more ranges keep no more engines busy.
_MIN_RANGE_ROWS_IN_ONE_PROCESS = 256


class OrderByPrefix(beam.PTransform):
    """Batches bounded items so that neighbours share the longest prefixes. Costs one shuffle."""

    def __init__(self, config: PrefixBatchingConfig) -> None:
        super().__init__()
        self._config = config

    def expand(self, items: beam.PCollection) -> beam.PCollection:
        config = self._config
        limits = RangeLimits(config.min_ranges) if config.min_ranges else range_limits(items.pipeline)
        plan = _PlanRanges(limits)
        bounds = items | "PlanRanges" >> beam.CombineGlobally(plan).without_defaults()
        return (
            items
            | "KeyByRange" >> beam.Map(_key_by_range, beam.pvalue.AsSingleton(bounds, default_value=()))
            | "GroupRanges" >> beam.GroupByKey()
            | "SortAndCut" >> beam.FlatMapTuple(lambda _, members: to_batches(members, config))
        )


def range_limits(pipeline: beam.Pipeline) -> RangeLimits:
    """A local runner deals ranges to its workers in turn. Any other gives them to whichever is free."""
    if not is_local(pipeline):
        return RangeLimits.for_fleet(expected_engines(pipeline))
    direct = pipeline.options.view_as(DirectOptions)
    is_one_process = direct.direct_running_mode != "multi_processing"
    min_rows = _MIN_RANGE_ROWS_IN_ONE_PROCESS if is_one_process else MIN_RANGE_ROWS
    return RangeLimits(direct.direct_num_workers or _THREADS_IF_UNKNOWN, min_rows)


def expected_engines(pipeline: beam.Pipeline) -> int:
    """One for each GPU that the options of a remote runner promise, and at least one for each machine."""
    options = pipeline.options.get_all_options()
    given = str([options.get("dataflow_service_options"), options.get("experiments")])
    gpus = re.search(r"worker_accelerator=[^']*\bcount:(\d+)", given)
    machines = options.get("max_num_workers") or options.get("num_workers") or _MACHINES_IF_UNKNOWN
    return machines * max(int(gpus[1]) if gpus else 1, 1)


def is_local(pipeline: beam.Pipeline) -> bool:
    return any(kind.__name__ in _LOCAL_RUNNERS for kind in type(pipeline.runner).__mro__)


def _key_by_range(item: Item, bounds: Any) -> tuple[int, Any]:
    return bisect.bisect_right(bounds, item[0]), item


class _PlanRanges(beam.CombineFn):
    def __init__(self, limits: RangeLimits) -> None:
        self._limits = limits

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
        return plan_ranges(sample, *self._limits)
