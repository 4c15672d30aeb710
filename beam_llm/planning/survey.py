"""Reads the input once, and finds the requests that the job would send."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from beam_llm.batching.prompts import prompt_bytes, sort_key
from beam_llm.core.block import Block
from beam_llm.core.errors import RowError
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.checkpoint_entry import CheckpointEntry, RequestId, find_reply, from_table
from beam_llm.inference.workload import Workload
from beam_llm.tasks.base import EncodedRequest, Task

# Requests are held in memory, so reading stops at either of these.
MAX_ROWS = 1_000_000
MAX_HELD_CHARS = 2**29


@dataclass(slots=True, eq=False)
class Pending:
    """A request. It keeps the columns that make its prompt, since rows share those and not prompts."""

    values: dict[str, Any]
    size: int
    max_tokens: int
    sort_key: bytes
    order_key: bytes
    """Its place in the job's order, which a key of the user's may lead."""
    task: int
    adapter: bytes
    """Requests share a prefix only if this is equal."""
    rows: int = 0
    row_number: int = 0
    row_id: str | None = None
    """These two are of the last row that asks it."""


@dataclass
class Survey:
    """With several tasks, a row counts once in `rows`, and once for each task in the other counts."""

    rows: int = 0
    reused_rows: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    """Rows by error code."""
    error_examples: dict[str, str] = field(default_factory=dict)
    first: Pending | None = None
    pending: list[Pending] = field(default_factory=list)
    """In the input's order."""
    is_whole: bool = True


def take_survey(
    blocks: Iterable[Block], workload: Workload, columns: Sequence[str] | None, checkpoint: Checkpoint | None
) -> Survey:
    """`columns` are those that make a prompt, or None for all."""
    survey, requests, pk_columns = Survey(), _Requests(workload, columns), workload.pk_columns
    outcomes: list[tuple[str | None, Pending | RowError]] = []
    for values, row_id, order_key, *asked in _encoded_rows(blocks, workload):
        if len(outcomes) >= MAX_ROWS or requests.held_chars >= MAX_HELD_CHARS:
            survey.is_whole = False
            break
        has_key = pk_columns and all(values.get(name) is not None for name in pk_columns)
        for task, request in enumerate(asked):
            outcome = (
                request if isinstance(request, RowError) else requests.add(values, task, request, order_key)
            )
            if isinstance(outcome, Pending):
                outcome.row_number, outcome.row_id = len(outcomes) // len(asked), row_id
            outcomes.append((row_id if has_key else None, outcome))

    survey.rows = len(outcomes) // len(workload.tasks)
    keys = Counter(key for key, _ in outcomes[:: len(workload.tasks)] if key)
    shared_key = RowError("duplicate_key", f"several rows have one {', '.join(pk_columns)}.")
    for key, outcome in outcomes:
        outcome = shared_key if key and keys[key] > 1 else outcome
        if isinstance(outcome, RowError):
            survey.errors[outcome.code] += 1
            survey.error_examples.setdefault(outcome.code, outcome.message)
        else:
            outcome.rows += 1
            survey.first = survey.first or outcome
    if checkpoint:
        survey.reused_rows = _drop_answered(requests.by_id, checkpoint, workload.tasks)
    survey.pending = [pending for pending in requests.by_id.values() if pending.rows]
    return survey


def _encoded_rows(blocks: Iterable[Block], workload: Workload) -> Iterator[tuple[Any, ...]]:
    for block in blocks:
        encoded = workload.encode(block)
        values = workload.task_input(block).values()
        yield from zip(values, encoded.rows.ids, encoded.keys, *encoded.requests, strict=True)


def _drop_answered(requests: dict[RequestId, Pending], checkpoint: Checkpoint, tasks: Sequence[Task]) -> int:
    """Gives the number of rows that waited for what it dropped."""
    if not (groups := checkpoint.earlier_files()):
        return 0
    by_fingerprint = defaultdict(list)
    for wanted in requests:
        by_fingerprint[wanted[:2]].append(wanted)
    rows = 0
    tables = (table for group in groups for table in checkpoint.read(group))
    for stored in (CheckpointEntry._make(entry) for table in tables for entry in from_table(table)):
        for wanted in by_fingerprint.get((stored.fingerprint, stored.occurrence), ()):
            if wanted in requests and find_reply(tasks[requests[wanted].task], [stored], wanted[2]):
                rows += requests.pop(wanted).rows
    return rows


class _Requests:
    def __init__(self, workload: Workload, columns: Sequence[str] | None) -> None:
        self.by_id: dict[RequestId, Pending] = {}
        self.held_chars = 0
        self._workload, self._columns = workload, columns
        self._texts: dict[str, str] = {}
        self._occurrences: Counter[bytes] = Counter()

    def add(self, row: dict[str, Any], task: int, request: EncodedRequest, order_key: bytes) -> Pending:
        occurrence = self._occurrences[request.fingerprint]
        if not request.is_shared:  # Its fingerprint holds the row's identity.
            self._occurrences[request.fingerprint] += 1
        wanted = (request.fingerprint, occurrence, request.limit)
        if wanted not in self.by_id:
            values = {
                name: self._hold(row.get(name)) for name in (row if self._columns is None else self._columns)
            }
            text = prompt_bytes(self._workload.tasks[task].prompt(request)) or b""
            adapter = self._workload.adapter_key(request)
            self.by_id[wanted] = Pending(
                values, len(text), request.limit, sort_key(text), order_key, task, adapter
            )
        return self.by_id[wanted]

    def _hold(self, value: Any) -> Any:
        """Equal texts are held once."""
        if not isinstance(value, str):
            self.held_chars += len(str(value))
            return value
        if value not in self._texts:
            self.held_chars += len(value)
        return self._texts.setdefault(value, value)
