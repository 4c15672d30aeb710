"""Sends ranges of requests, checkpoints each reply as it arrives, and gives back the answered rows."""

import functools
import itertools
import operator
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import NamedTuple, cast

from beam_llm.batching.tail import likely_steps, longest_first
from beam_llm.core import progress
from beam_llm.core.block import Block
from beam_llm.core.progress import Monitor
from beam_llm.core.response import sum_tokens
from beam_llm.engine.client import engine_for
from beam_llm.engine.wire import Reply
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.checkpoint_entry import CheckpointEntry, from_table
from beam_llm.inference.checkpoint_writer import open_writer
from beam_llm.inference.deduplicate import Deduplicator, PendingBlock, PendingRequest, Slot
from beam_llm.inference.workload import EncodedBlock, Workload

_MAX_PENDING_BYTES = 128 << 20
_POLL_SECS = 0.05


class Chunk(NamedTuple):
    """Blocks that are sorted together. A range is one chunk unless it is too large to hold."""

    blocks: Sequence[EncodedBlock]
    memory: int


@dataclass(frozen=True)
class Answered:
    rows: Block
    counts: Counter[str]
    """Of the rows, this run's requests and their tokens. Beam's counters and the report both have these."""
    notes: tuple[str, ...]
    """The engine's choices that can change answers."""
    arrivals: Sequence[float] = ()
    """When replies arrived, for as many of the rows as were sent."""

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes


@dataclass(eq=False)
class _PendingChunk:
    blocks: list[PendingBlock]
    memory: int
    awaited: list[futures.Future[None]]
    rows_unsent: int


class Sender:
    """Keeps several ranges under way, so that one slow request does not hold up the engine.

    A job's tasks share one engine. `close` must be called, whether or not all went well.
    """

    def __init__(self, workload: Workload, checkpoint: Checkpoint | None, monitor: Monitor) -> None:
        self._workload, self._checkpoint, self._monitor = workload, checkpoint, monitor
        self._engine = engine_for(workload.tasks[0].engine)
        self._tried = checkpoint.own_files() if checkpoint else {}
        """What earlier tries at this bundle have stored."""
        self._writer = open_writer(checkpoint, self._engine) if checkpoint else None
        self._pending: list[_PendingChunk] = []
        self._arrived: deque[PendingRequest] = deque()
        self._arrivals: deque[float] = deque()
        self._is_checked = False

    def send(
        self, chunks: Iterable[Chunk], number: int = 0, stored: Iterable[CheckpointEntry] = ()
    ) -> Iterator[Answered]:
        """Submits a range. Returns once the engine needs more, having given all that is answered by then."""
        tables = (
            self._checkpoint.read(self._tried[number]) if self._checkpoint and number in self._tried else ()
        )
        retried = (CheckpointEntry(*entry) for table in tables for entry in from_table(table))
        deduplicator = Deduplicator(self._workload, stored, retried)
        submitted: list[futures.Future[None]] = []
        for chunk in chunks:
            blocks, requests = zip(*map(deduplicator.add, chunk.blocks), strict=True)
            unsent = self._in_order(itertools.chain(*requests))
            rows_unsent = sum(len(block.rows) for block in blocks) - sum(each.task == 0 for each in unsent)
            # A row may also wait for a request of an earlier chunk.
            self._pending.append(
                pending := _PendingChunk(list(blocks), chunk.memory, [*submitted], rows_unsent)
            )
            for future in self._submit(unsent, number):
                pending.awaited.append(future)
                submitted.append(future)
            del chunk, blocks, requests, unsent
            yield from self._collect(until=self._has_room)

    def drain(self) -> Iterator[Answered]:
        """Waits for every reply."""
        self._engine.end_turn()
        return self._collect(until=lambda: False)

    def close(self) -> None:
        """Withdraws what is unanswered, and makes the replies so far durable."""
        self._engine.cancel(future for chunk in self._pending for future in chunk.awaited)
        self._pending.clear()
        self._publish_progress()
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _in_order(self, requests: Iterable[PendingRequest]) -> list[PendingRequest]:
        unsent = sorted(requests, key=operator.attrgetter("key", "task"))
        if self._workload.batching.strategy == "off":
            return unsent
        steps = [likely_steps(len(each.request.body), each.request.limit) for each in unsent]
        return [unsent[index] for index in longest_first([each.key for each in unsent], steps)]

    def _submit(self, unsent: Sequence[PendingRequest], number: int) -> Iterator[futures.Future[None]]:
        tasks, size = self._workload.tasks, self._workload.batching.batch_size
        self._monitor.raise_if_cancelled()
        if unsent and not self._is_checked:
            for task in tasks:
                task.check_engine(self._engine)
            self._is_checked = True
        for batch in (unsent[start : start + size] for start in range(0, len(unsent), size)):
            calls = [tasks[each.task].call(each.request) for each in batch]
            yield self._engine.submit(calls, functools.partial(self._on_reply, number, batch))

    def _on_reply(self, number: int, batch: Sequence[PendingRequest], index: int, reply: Reply) -> None:
        request = batch[index]
        request.slot.reply = reply
        if writer := self._writer:
            writer.add(number, self._workload.tasks[request.task], request.id, reply)
        self._arrived.append(request)
        if request.task == 0:
            self._arrivals.append(time.time())

    def _publish_progress(self) -> None:
        arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
        tokens = _count_tokens(request.slot for request in arrived)
        self._monitor.add({"rows_answered": sum(request.task == 0 for request in arrived), **tokens})

    def _has_room(self) -> bool:
        held = sum(chunk.memory for chunk in self._pending)
        return held <= _MAX_PENDING_BYTES and self._engine.wants_more()

    def _collect(self, until: Callable[[], bool]) -> Iterator[Answered]:
        while True:
            self._publish_progress()
            self._monitor.raise_if_cancelled()
            if self._writer:
                self._writer.raise_if_failed()
            for chunk in [chunk for chunk in self._pending if all(map(_has_succeeded, chunk.awaited))]:
                self._pending.remove(chunk)
                self._monitor.add({"rows_settled": chunk.rows_unsent})
                while chunk.blocks:
                    yield self._answer(chunk.blocks.pop(0))
            if not self._pending or until():
                return
            unfinished = {future for chunk in self._pending for future in chunk.awaited if not future.done()}
            futures.wait(unfinished, _POLL_SECS, futures.FIRST_COMPLETED)

    def _answer(self, block: PendingBlock) -> Answered:
        replies = [[cast(Reply, slot.reply) for slot in slots] for slots in block.slots]
        rows = self._workload.add_answers(block.rows, block.occurrences, replies)
        counts = Counter({**block.counts, "rows": len(rows), "requests": len(block.paid)})
        counts.update(_count_tokens(block.paid))
        progress.count(counts + Counter(f"errors_{error.code}" for error in rows.errors if error))
        arrivals = [self._arrivals.popleft() for _ in range(min(len(rows), len(self._arrivals)))]
        return Answered(rows, counts, self._engine.notes, arrivals)


def _count_tokens(slots: Iterable[Slot]) -> dict[str, int]:
    return sum_tokens(slot.reply.body for slot in slots if slot.reply)


def _has_succeeded(future: futures.Future[None]) -> bool:
    """Raises the engine's error if it has failed."""
    return future.done() and future.result() is None
