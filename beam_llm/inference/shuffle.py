"""The one shuffle of rows: into ranges of the order, each with the replies that are stored for it."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsDict, AsIter, AsSingleton, TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from beam_llm.batching.ordered import is_local, range_limits
from beam_llm.batching.ranges import KeySample, plan_ranges
from beam_llm.core.block import block_rows
from beam_llm.core.errors import RowError
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.early_start import StartEngines, has_requests, start_engine
from beam_llm.inference.hash_join import HashJoin, Keyed
from beam_llm.inference.packing import Packer
from beam_llm.inference.workload import GROUP_BYTES, EncodedBlock, Workload

_MIN_SAMPLE_KEYS = 256
# Rows are dealt to ranges this many at a time, since one block would give each range a row or two.
_BUFFER_BYTES = 32 << 20
_FINGERPRINT_BYTES = 16


class ShuffleByRange(beam.PTransform):
    """From `EncodedBlock`s to (range number, parts), where a part is (is it stored replies, `Packed`).

    Equal requests meet in one range. Rows that repeat a key lose their requests on the way.
    Each worker starts its engine at the first step where it knows that a request will be sent.
    """

    def __init__(self, workload: Workload, checkpoint: Checkpoint | None, packer: Packer) -> None:
        super().__init__()
        self._workload, self._checkpoint, self._packer = workload, checkpoint, packer

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        workload, checkpoint, packer = self._workload, self._checkpoint, self._packer
        resumes = checkpoint is not None and checkpoint.has_answers()
        start = functools.partial(start_engine, workload.tasks[0].engine)
        has_keys = bool(workload.pk_columns)
        # A stored reply or a repeated key may yet leave nothing to send.
        starts_on_reading = bool(workload.tasks[0].engine.model) and not (resumes or has_keys)
        pack = _Pack(packer, has_keys, workload.has_groups, start if starts_on_reading else None)
        waiting = blocks | "Pack" >> beam.ParDo(pack).with_outputs(*pack.tags, main="blocks")
        if starts_on_reading and not is_local(blocks.pipeline):
            _ = waiting.has_requests | StartEngines(workload.tasks[0].engine)
        bounds = AsSingleton(
            blocks.pipeline
            | beam.Impulse()
            | "PlanRanges" >> beam.Map(_plan, AsIter(waiting.samples), *range_limits(blocks.pipeline))
        )
        join = HashJoin(packer, bounds)
        repeats = AsDict(join.repeated_keys(waiting.ids)) if workload.pk_columns else {}
        groups = AsDict(join.split_requests(waiting.groups)) if workload.has_groups else {}

        partition = _Partition(packer, workload.pk_columns, resumes, start)
        step = beam.ParDo(partition, bounds, repeats, groups).with_output_types(Keyed)
        if checkpoint and resumes:
            dealt = waiting.blocks | "Partition" >> step.with_outputs("wanted", main="parts")
            parts = (dealt.parts, join.stored_replies(dealt.wanted, checkpoint, start)) | beam.Flatten()
        else:
            parts = waiting.blocks | "Partition" >> step
        return parts | "GroupRanges" >> beam.GroupByKey()


class _Pack(beam.DoFn):
    """Packs blocks, which have to wait for the ranges' bounds, and samples their keys for those."""

    def __init__(
        self, packer: Packer, has_keys: bool, has_groups: bool, on_request: Callable[[], None] | None
    ) -> None:
        self._packer, self._on_request = packer, on_request
        self.tags = ["samples", *(["ids"] if has_keys else []), *(["groups"] if has_groups else [])]
        self.tags += ["has_requests"] if on_request else []

    def start_bundle(self) -> None:
        self._sample = KeySample(_MIN_SAMPLE_KEYS)
        self._has_requests = False

    def process(self, block: Any) -> Iterator[Any]:
        if self._on_request and not self._has_requests and has_requests(block):
            self._has_requests = True
            self._on_request()
            yield TaggedOutput("has_requests", True)
        packed = self._packer.pack(block, len(block.keys))
        mean = packed.length // len(block.keys)
        for key, first in zip(block.keys, block.requests[0], strict=True):
            self._sample.add(key, mean if isinstance(first, RowError) else max(mean, len(first.body)))
        yield packed
        if "ids" in self.tags:
            yield TaggedOutput("ids", [(bytes.fromhex(row_id),) for row_id in block.rows.ids])
        if "groups" in self.tags:
            yield TaggedOutput(
                "groups", [(key[-_FINGERPRINT_BYTES:], key[:GROUP_BYTES]) for key in block.keys]
            )

    def finish_bundle(self) -> Iterator[Any]:
        yield TaggedOutput("samples", GlobalWindows.windowed_value(self._sample))


def _plan(_: bytes, samples: Iterable[Any], *limits: int) -> Any:
    merged = KeySample()
    for sample in samples:
        merged.merge(sample)
    return plan_ranges(merged, *limits)


class _Partition(beam.DoFn):
    """Cuts blocks into a part for each range. If the job resumes, also says what each range wants."""

    def __init__(
        self, packer: Packer, pk_columns: Sequence[str], resumes: bool, on_request: Callable[[], None]
    ) -> None:
        self._packer, self._pk_columns, self._resumes = packer, pk_columns, resumes
        self._on_request = on_request

    def start_bundle(self) -> None:
        self._blocks: list[EncodedBlock] = []
        self._bytes = 0

    def process(self, packed: Any, bounds: Any, repeats: Any, groups: Any) -> Iterator[Any]:
        block = packed.unpack()
        if repeats:
            fail_repeated_keys(block, repeats, self._pk_columns)
        if groups:
            _regroup(block, groups)
        if not self._resumes and has_requests(block):
            self._on_request()
        self._bounds = bounds
        self._blocks.append(block)
        self._bytes += packed.memory
        if self._bytes >= _BUFFER_BYTES:
            yield from self.finish_bundle()

    def finish_bundle(self) -> Iterator[Any]:
        if not self._blocks:
            return
        block, memory = EncodedBlock.concat(self._blocks), self._bytes
        self.start_bundle()
        ranges = defaultdict(list)
        for index, key in enumerate(block.keys):
            ranges[bisect.bisect_right(self._bounds, key)].append(index)
        step = block_rows(len(block.keys), memory)
        for number, indices in sorted(ranges.items()):
            for start in range(0, len(indices), step):
                part = block.take(indices[start : start + step])
                yield GlobalWindows.windowed_value((number, (False, self._packer.pack(part, len(part.keys)))))
        if self._resumes:
            wanted = {
                (request.fingerprint, number)
                for number, indices in ranges.items()
                for own in block.requests
                for request in map(own.__getitem__, indices)
                if not isinstance(request, RowError)
            }
            yield TaggedOutput("wanted", GlobalWindows.windowed_value(list(wanted)))


def fail_repeated_keys(block: EncodedBlock, repeats: Mapping[str, int], columns: Sequence[str]) -> None:
    """The rows that share a key all fail: with no order promised, none of them is the first."""
    rows = block.rows
    for index, values in enumerate(rows.values(columns)):
        count, key = repeats.get(str(rows.ids[index])), {name: values.get(name) for name in columns}
        if count and not rows.errors[index] and None not in key.values():
            text = ", ".join(f"{name}={value!r}" for name, value in key.items())
            block.fail(index, RowError("duplicate_key", f"{count} rows have {text}."))


def _regroup(block: EncodedBlock, groups: Mapping[bytes, bytes]) -> None:
    """Moves equal requests into one group, so that they are still sent once."""
    for index, key in enumerate(block.keys):
        if group := groups.get(key[-_FINGERPRINT_BYTES:]):
            block.keys[index] = group + key[GROUP_BYTES:]
