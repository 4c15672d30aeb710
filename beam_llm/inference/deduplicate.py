"""Within one range: numbers identical rows, merges identical requests, and reuses stored replies."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from beam_llm.core.block import Block
from beam_llm.core.errors import RowError
from beam_llm.engine.wire import Reply
from beam_llm.inference.checkpoint_entry import CheckpointEntry, RequestId, find_reply
from beam_llm.inference.workload import EncodedBlock, Workload
from beam_llm.tasks.base import EncodedRequest


@dataclass(slots=True)
class Slot:
    """Where a reply goes. Rows with the same request share one."""

    reply: Reply | None = None
    is_reused: bool = False


class PendingRequest(NamedTuple):
    """A request that has to be sent. They sort in the order of sending."""

    key: bytes
    task: int
    id: RequestId
    request: EncodedRequest
    slot: Slot


@dataclass
class PendingBlock:
    """Rows that wait for their replies."""

    rows: Block
    occurrences: list[int]
    """How many identical rows came before each."""
    slots: list[list[Slot]] = field(default_factory=list)
    """For each task, each row's."""
    paid: list[Slot] = field(default_factory=list)
    """Those whose requests this run sends for these rows."""
    counts: Counter[str] = field(default_factory=Counter)


class Deduplicator:
    """Holds only a range's distinct requests and row ids, since one prompt may fill millions of rows.

    `stored` are entries of earlier runs, and `retried` those of an earlier try at this very range.
    """

    def __init__(
        self, workload: Workload, stored: Iterable[CheckpointEntry], retried: Iterable[CheckpointEntry]
    ) -> None:
        self._workload = workload
        self._stored, self._retried = _by_request(stored), _by_request(retried)
        self._occurrences: dict[str | None, int] = {}
        self._shared: dict[RequestId, Slot] = {}

    def add(self, block: EncodedBlock) -> tuple[PendingBlock, list[PendingRequest]]:
        """The block's rows, and those of its requests that have no reply and are not already awaited."""
        occurrences = list(map(self._count, block.rows.ids))
        pending, unsent = PendingBlock(block.rows, occurrences), []
        for index, task in enumerate(self._workload.tasks):
            pending.slots.append(slots := [])
            for key, request, occurrence in zip(block.keys, block.requests[index], occurrences, strict=True):
                if isinstance(request, RowError):
                    slots.append(Slot(Reply(error=request)))
                    continue
                wanted = (request.fingerprint, 0 if request.is_shared else occurrence, request.limit)
                if slot := self._shared.get(wanted):
                    pending.counts["rows_reused" if slot.is_reused else "rows_duplicate"] += 1
                elif (entries := self._stored.get(wanted[:2])) and (
                    reply := find_reply(task, entries, request.limit)
                ):
                    slot = Slot(reply, is_reused=True)
                    pending.counts["rows_reused"] += 1
                else:
                    entries = self._retried.get(wanted[:2])
                    slot = Slot(find_reply(task, entries, request.limit) if entries else None)
                    pending.paid.append(slot)
                    if slot.reply is None:
                        unsent.append(PendingRequest(key, index, wanted, request, slot))
                if request.is_shared:
                    self._shared[wanted] = slot
                slots.append(slot)
        return pending, unsent

    def _count(self, row_id: str | None) -> int:
        number = self._occurrences[row_id] = self._occurrences.get(row_id, -1) + 1
        return number


def _by_request(entries: Iterable[CheckpointEntry]) -> dict[tuple[bytes, int], list[CheckpointEntry]]:
    found = defaultdict(list)
    for entry in entries:
        found[entry.fingerprint, entry.occurrence].append(entry)
    return found
