"""A batch job as a Beam graph. `build` is a row's whole way, from the input to the commit."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from beam_llm.connectors.base import Source, StoredRows
from beam_llm.core import progress
from beam_llm.core.block import Block
from beam_llm.inference.packing import Packer
from beam_llm.inference.send import Send
from beam_llm.inference.shuffle import ShuffleByRange
from beam_llm.inference.workload import EncodedBlock, Workload
from beam_llm.job.commit import CommitContext, finish, finish_committed
from beam_llm.job.merge.steps import DropUnchanged, WarnOfRepeatedKeys
from beam_llm.job.merge.workload import MergeWorkload
from beam_llm.job.tally import Tally
from beam_llm.job.validate import SinkValidator
from beam_llm.job.worker_version import CheckWorkerVersion


@dataclass(frozen=True)
class BatchJob:
    source: Source
    limit: int | None
    workload: Workload
    commit: CommitContext
    packer: Packer
    threads: int | None
    """Those of a local run."""
    stored: StoredRows | None = None
    """The output's keys and fingerprints, for a job that compares its rows with them."""

    def build(self, pipeline: beam.Pipeline) -> None:
        workload, context = self.workload, self.commit
        once = pipeline | "Once" >> beam.Impulse()
        if context.is_committed:
            _ = once | "Commit" >> beam.Map(lambda _: finish_committed(context))
            return
        validator = SinkValidator(context.sink, context.write, workload)

        # The source gives Arrow blocks. Each row gets an id, and a request from each task.
        blocks = pipeline | "Read" >> self.source.read(self.limit, parallel=self.threads != 1)
        if self.threads is None:
            blocks |= CheckWorkerVersion()
        encode = beam.ParDo(_Encode(validator, context.monitor)).with_outputs("tallies", main="blocks")
        encoded = blocks | "Encode" >> encode
        blocks, tallies = encoded.blocks, [encoded.tallies]
        # A merge or a retry goes on with only the rows that the output lacks.
        if isinstance(workload, MergeWorkload):
            blocks, unchanged = blocks | DropUnchanged(workload, self.stored, context, self.packer)
            tallies.append(unchanged)
        elif self.stored:
            tallies.append(
                blocks | WarnOfRepeatedKeys(workload.pk_columns, self.stored, context, self.packer)
            )
        answered = (
            blocks
            # Rows move once, to a range of the prefix order. Replies from the checkpoint join them there.
            | "Shuffle" >> ShuffleByRange(workload, context.checkpoint, self.packer)
            # Each range is deduplicated, sorted and sent. Replies are checkpointed, then become columns.
            | "Send" >> beam.ParDo(Send(workload, context.checkpoint, context.monitor))
            | "Validate" >> beam.ParDo(_Validate(validator)).with_outputs("tallies", main="blocks")
        )
        # Staged rows are durable but invisible. One step checks that all are there, and commits them.
        staged = answered.blocks | "Stage" >> context.sink.stage(context.write)
        _ = once | "Commit" >> beam.Map(_commit, context, *map(AsIter, (staged, *tallies, answered.tallies)))


# These two count by bundle. A runner keeps a bundle's outputs together or not at all, so the sums are exact.
@beam.typehints.with_output_types(EncodedBlock)
class _Encode(beam.DoFn):
    def __init__(self, validator: SinkValidator, monitor: progress.Monitor) -> None:
        self._validator, self._monitor = validator, monitor

    def start_bundle(self) -> None:
        self._tally = Tally()

    def process(self, block: Any) -> Iterator[Any]:
        self._monitor.raise_if_cancelled()
        progress.count({"rows_read": len(block)}, self._monitor)
        block, workload = self._validator.validate_input(block), self._validator.workload
        self._tally.add_input(block, workload)
        if block:  # One with no rows only tells what its reader skipped.
            yield workload.encode(block)

    def finish_bundle(self) -> Iterator[Any]:
        yield TaggedOutput("tallies", GlobalWindows.windowed_value(self._tally))


@beam.typehints.with_output_types(Block)
class _Validate(beam.DoFn):
    def __init__(self, validator: SinkValidator) -> None:
        self._validator = validator

    def start_bundle(self) -> None:
        self._tally = Tally()

    def process(self, answered: Any) -> Iterator[Any]:
        block = self._validator.validate_output(answered.rows)
        self._tally.add_output(replace(answered, rows=block), self._validator.answer_columns)
        if isinstance(workload := self._validator.workload, MergeWorkload):
            block = workload.to_write(block, self._tally.counts)
        if block:
            yield block

    def finish_bundle(self) -> Iterator[Any]:
        yield TaggedOutput("tallies", GlobalWindows.windowed_value(self._tally))


def _commit(_: bytes, context: CommitContext, staged: Iterable[Any], *tallies: Any) -> None:
    total = Tally()
    for tally in itertools.chain(*tallies):
        total.merge(tally)
    finish(context, total, list(staged))
