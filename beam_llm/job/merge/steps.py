"""The steps that look at the output before anything is sent. Their joins carry hashes."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, TaggedOutput

from beam_llm.connectors.base import Sink, StoredRows, Write
from beam_llm.connectors.merge import Merge
from beam_llm.core import progress
from beam_llm.core.block import Block
from beam_llm.core.errors import JobError
from beam_llm.core.walk import unchanged
from beam_llm.inference.hash_join import Keyed, by_hash, unpacked
from beam_llm.inference.packing import Packer
from beam_llm.inference.shuffle import fail_repeated_keys
from beam_llm.inference.workload import EncodedBlock
from beam_llm.job.commit import CommitContext
from beam_llm.job.merge.launch import warn_unchecked
from beam_llm.job.merge.matching import key_hash, match, stored_entries
from beam_llm.job.merge.workload import NOT_SENT, MergeWorkload, matches, with_matches
from beam_llm.job.tally import RowSum, Tally


class DropUnchanged(beam.PTransform):
    """From `EncodedBlock`s to those of the rows that the output lacks, and `Tally`s of the others.

    A row that goes on loses the requests whose answers the output has.
    """

    def __init__(
        self, workload: MergeWorkload, stored: StoredRows | None, context: CommitContext, packer: Packer
    ) -> None:
        super().__init__()
        self._workload, self._stored, self._context, self._packer = workload, stored, context, packer

    def expand(self, blocks: beam.PCollection) -> Any:
        workload, stored, context, packer = self._workload, self._stored, self._context, self._packer
        as_stored = stored.as_stored if stored else unchanged
        number = beam.FlatMap(_number, workload, context.sink, context.write, as_stored, packer)
        numbered = blocks | "Number" >> number.with_output_types(Keyed).with_outputs("entries", main="blocks")
        theirs = None
        if stored:
            rows = blocks.pipeline | "ReadOutput" >> stored.source.read()
            theirs = rows | "Describe" >> beam.Map(lambda block: list(stored_entries(block, workload)))
        compare = beam.FlatMap(_compare, workload).with_output_types(Keyed)
        compared = by_hash(numbered.entries, theirs, packer) | "Compare" >> compare.with_outputs(
            "tallies", main="verdicts"
        )
        select = beam.FlatMap(_select, workload, context.monitor).with_output_types(EncodedBlock)
        selected = (
            (numbered.blocks, compared.verdicts)
            | "BlocksAndVerdicts" >> beam.Flatten()
            | "GroupBlocks" >> beam.GroupByKey()
            | "Select" >> select.with_outputs("tallies", main="blocks")
        )
        return selected.blocks, (compared.tallies, selected.tallies) | "Tallies" >> beam.Flatten()


def _number(
    block: Any, workload: MergeWorkload, sink: Sink, write: Write, as_stored: Any, packer: Packer
) -> Iterator[Any]:
    rows, number = block.rows, secrets.randbits(63)
    keys = _keys(rows, workload.merge, sink, write, as_stored) if workload.pk_columns else zip(rows.ids)
    yield number, (False, packer.pack(block, len(rows)))
    entries = [
        (key_hash(key or own.fingerprints[0]), own.fingerprints, number, index)
        for index, (key, own) in enumerate(zip(keys, matches(rows), strict=True))
    ]
    yield TaggedOutput("entries", entries)


def _keys(rows: Block, merge: Merge, sink: Sink, write: Write, as_stored: Any) -> Iterator[Any]:
    """None for a key that is null, or will be, because the output cannot hold it."""
    for row, error in zip(rows.values(merge.keys), rows.errors, strict=True):
        values = {name: row[name] for name in merge.keys if row.get(name) is not None}
        is_misfit = error and sink.fit(dict(values), write)
        yield None if is_misfit else merge.key({name: as_stored(value) for name, value in values.items()})


def _compare(bucket: Any, workload: MergeWorkload) -> Iterator[Any]:
    tally, verdicts = Tally(), defaultdict(list)
    for number, verdict in match(
        unpacked(bucket[1]), unpacked(bucket[1], stored=True), workload, tally.counts
    ):
        verdicts[number].append(verdict)
    yield from ((number, (True, own)) for number, own in verdicts.items())
    if tally.counts.total():
        yield TaggedOutput("tallies", tally)


def _select(group: Any, workload: MergeWorkload, monitor: progress.Monitor) -> Iterator[Any]:
    verdicts = sorted(verdict for is_verdict, own in group[1] if is_verdict for verdict in own)
    packed = [own for is_verdict, own in group[1] if not is_verdict]
    if len(packed) != 1:
        raise JobError("The runner lost or repeated rows, so nothing was committed. Run the job again.")
    block, positions = packed[0].unpack(), [verdict.position for verdict in verdicts]

    ids = [block.rows.ids[index] for index in set(range(len(block.rows))).difference(positions)]
    tally = Tally(ids_answered=RowSum.of(ids))
    tally.counts.update(dict.fromkeys(("rows", "rows_unchanged", "rows_unwritten"), len(ids)))
    progress.count({"rows": len(ids), "rows_unchanged": len(ids)})
    monitor.add({"rows_settled": len(ids)})
    yield TaggedOutput("tallies", tally)
    if not verdicts:
        return

    block = block.take(positions)
    repeats = {each: v.rows_with_key for each, v in zip(block.rows.ids, verdicts, strict=True)}
    if repeats := {each: count for each, count in repeats.items() if count > 1}:
        fail_repeated_keys(block, repeats, workload.pk_columns)
    found = []
    for index, (own, verdict) in enumerate(zip(matches(block.rows), verdicts, strict=True)):
        found.append(
            own._replace(
                stored=verdict.stored, occurrence=verdict.occurrence, is_writable=verdict.is_writable
            )
        )
        for requests, stored in zip(block.requests, verdict.stored, strict=True):
            if stored.is_current:
                requests[index] = NOT_SENT
    block.rows = with_matches(block.rows, found)
    yield block


class WarnOfRepeatedKeys(beam.PTransform):
    """For an append: from `EncodedBlock`s to a `Tally` with a note, if the output has some of their keys."""

    def __init__(
        self, keys: tuple[str, ...], stored: StoredRows, context: CommitContext, packer: Packer
    ) -> None:
        super().__init__()
        self._merge, self._stored, self._context, self._packer = Merge(keys, ()), stored, context, packer

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        merge, (source, as_stored), sink, write = (
            self._merge,
            self._stored,
            self._context.sink,
            self._context.write,
        )
        start = blocks.pipeline | beam.Impulse()
        theirs = (
            start
            | "ListOutput" >> beam.FlatMap(lambda _: _or_warn(source.splits, None))
            | beam.Reshuffle()
            | "ReadOutput" >> beam.FlatMap(lambda split: _or_warn(source.read_split, split))
            | "StoredKeys" >> beam.Map(lambda rows: _hashes(map(merge.key, rows.values(merge.keys))))
        )
        ours = blocks | "Keys" >> beam.Map(
            lambda each: _hashes(_keys(each.rows, merge, sink, write, as_stored))
        )
        counts = by_hash(ours, theirs, self._packer) | "Count" >> beam.Map(_count_common)
        return start | "Warn" >> beam.FlatMap(_warn, AsIter(counts), sink.name)


def _or_warn(read: Callable[[Any], Iterable[Any]], argument: Any) -> Iterator[Any]:
    """An append needs nothing of the output's rows, so it does not fail for them."""
    try:
        yield from read(argument)
    except Exception as error:  # Each kind of table has errors of its own.
        warn_unchecked(error)


def _hashes(keys: Iterable[Any]) -> list[Any]:
    return [(key_hash(key),) for key in keys if key]


def _count_common(bucket: Any) -> int:
    return len(set(unpacked(bucket[1])).intersection(unpacked(bucket[1], stored=True)))


def _warn(_: bytes, counts: Iterable[int], table: str) -> Iterator[Any]:
    if count := sum(counts):
        note = (
            f"{table} already has {count:,} of the input's keys, which an append repeats. "
            'To replace their rows, use table_operation="merge"'
        )
        progress.warn(f"{note}.")
        yield Tally(notes={note})
