"""The one shuffle of rows: into ranges of the order, each with the replies that are stored for it."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsDict, AsIter, AsSingleton, TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from beam_llm.batching.ordered import range_limits
from beam_llm.batching.ranges import KeySample, plan_ranges
from beam_llm.core.block import block_rows
from beam_llm.core.errors import RowError
from beam_llm.inference.checkpoint import Checkpoint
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
    """

    def __init__(self, workload: Workload, checkpoint: Checkpoint | None, packer: Packer) -> None:
        super().__init__()
        self._workload, self._checkpoint, self._packer = workload, checkpoint, packer

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        workload, checkpoint, packer = self._workload, self._checkpoint, self._packer
        pack = _Pack(packer, bool(workload.pk_columns), workload.has_groups)
        waiting = blocks | "Pack" >> beam.ParDo(pack).with_outputs(*pack.tags, main="blocks")
        bounds = AsSingleton(
            blocks.pipeline
            | beam.Impulse()
            | "PlanRanges" >> beam.Map(_plan, AsIter(waiting.samples), *range_limits(blocks.pipeline))
        )
        join = HashJoin(packer, bounds)
        repeats = AsDict(join.repeated_keys(waiting.ids)) if workload.pk_columns else {}
        groups = AsDict(join.split_requests(waiting.groups)) if workload.has_groups else {}

        resumes = checkpoint is not None and checkpoint.has_answers()
        partition = _Partition(packer, workload.pk_columns, resumes)
        step = beam.ParDo(partition, bounds, repeats, groups).with_output_types(Keyed)
        if checkpoint and resumes:
            dealt = waiting.blocks | "Partition" >> step.with_outputs("wanted", main="parts")
            parts = (dealt.parts, join.stored_replies(dealt.wanted, checkpoint)) | beam.Flatten()
        else:
            parts = waiting.blocks | "Partition" >> step
        return parts | "GroupRanges" >> beam.GroupByKey()


class _Pack(beam.DoFn):
    """Packs blocks, which have to wait for the ranges' bounds, and samples their keys for those."""

    def __init__(self, packer: Packer, has_keys: bool, has_groups: bool) -> None:
        self._packer = packer
        self.tags = ["samples", *(["ids"] if has_keys else []), *(["groups"] if has_groups else [])]

    def start_bundle(self) -> None:
        self._sample = KeySample(_MIN_SAMPLE_KEYS)

    def process(self, block: Any) -> Iterator[Any]:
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


def _plan(_: bytes, samples: Iterable[Any], min_ranges: int, min_rows: int) -> Any:
    merged = KeySample()
    for sample in samples:
        merged.merge(sample)
    return plan_ranges(merged, min_ranges, min_rows)


class _Partition(beam.DoFn):
    """Cuts blocks into a part for each range. If the job resumes, also says what each range wants."""

    def __init__(self, packer: Packer, pk_columns: Sequence[str], resumes: bool) -> None:
        self._packer, self._pk_columns, self._resumes = packer, pk_columns, resumes

    def start_bundle(self) -> None:
        self._blocks: list[EncodedBlock] = []
        self._bytes = 0

    def process(self, packed: Any, bounds: Any, repeats: Any, groups: Any) -> Iterator[Any]:
        block = packed.unpack()
        if repeats:
            _fail_repeated_keys(block, repeats, self._pk_columns)
        if groups:
            _regroup(block, groups)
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


def _fail_repeated_keys(block: EncodedBlock, repeats: Mapping[str, int], columns: Sequence[str]) -> None:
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
