"""A stream's rows cannot be sorted, so they are batched by key. They are then sent as a table's are."""

import contextlib
import dataclasses
import operator
import uuid
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindow
from apache_beam.utils.timestamp import Timestamp

from beam_llm.batching.batches import put_back
from beam_llm.batching.config import PrefixBatchingConfig
from beam_llm.batching.keys import default_key_fn, stable_digest
from beam_llm.batching.transform import BatchByPrefix
from beam_llm.core.block import Block, Place
from beam_llm.core.errors import RowError
from beam_llm.core.progress import Monitor
from beam_llm.core.row import Row
from beam_llm.inference.sender import Chunk, Sender
from beam_llm.inference.workload import EncodedBlock, Workload


@dataclasses.dataclass
class _Message:
    block: EncodedBlock
    """Of one row."""
    key: bytes
    shards: int

    def encoded(self, workload: Workload) -> EncodedBlock:
        return self.block


class AnswerStream(beam.PTransform):
    """Gives one output `Row` for each `Row`, in that row's window and at its timestamp."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._workload = workload

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        given = self._workload.batching
        config = given
        if given.strategy != "off":
            config = PrefixBatchingConfig(
                operator.attrgetter("key", "shards"),
                num_shards=operator.itemgetter(1),
                strategy=given.strategy,
                batch_size=given.batch_size,
                max_batch_duration_secs=given.max_batch_duration_secs,
            )
        return (
            rows
            | "Prepare" >> beam.Map(_prepare, self._workload)
            # Updating a running job needs the steps that hold state to keep their labels.
            | "PrefixAwareRunInference/BatchByPrefix" >> BatchByPrefix(config)
            | "Send" >> beam.FlatMap(_send, self._workload)
        )


def place_of(timestamp: Timestamp, window: Any) -> Place:
    return timestamp.micros, None if isinstance(window, GlobalWindow) else window


def in_their_places(answered: Any) -> Iterator[Any]:
    """The block's rows, each at its timestamp and in its window."""
    for row, place in zip(answered.rows.rows(), answered.rows.places, strict=True):
        yield put_back(row, *place)


def _prepare(
    row: Any,
    workload: Workload,
    timestamp: Any = beam.DoFn.TimestampParam,
    window: Any = beam.DoFn.WindowParam,
) -> Any:
    row, place = Row(row.values, row.error, row.id or uuid.uuid4().hex), place_of(timestamp, window)
    try:
        return _encode(row, place, workload)
    except Exception as error:  # A runner would retry this row forever, and hold up its neighbours.
        reason = RowError("invalid_input", f"no request could be made: {type(error).__name__}: {error}")
        return _encode(dataclasses.replace(row, error=reason), place, workload)


def _encode(row: Row, place: Place, workload: Workload) -> _Message:
    block = workload.encode(dataclasses.replace(Block.from_rows([row]), places=[place]))
    for task, (request,) in zip(workload.tasks, block.requests, strict=True):
        if not isinstance(request, RowError):
            has_key = workload.key_fn or workload.prefix_column
            key = (
                workload.prefix_key(row.values)
                if has_key
                else default_key_fn(workload.batching)(task.prompt(request))
            )
            return _Message(block, stable_digest(key), workload.batching.shards_of(key))
    return _Message(block, b"", 1)


def _send(batch: Any, workload: Workload) -> Iterator[Any]:
    blocks = [message.encoded(workload) for message in batch]
    with contextlib.closing(Sender(workload, None, Monitor())) as sender:
        answers = [*sender.send([Chunk([EncodedBlock.concat(blocks)], 0)]), *sender.drain()]
    for answered in answers:
        yield from in_their_places(answered)
