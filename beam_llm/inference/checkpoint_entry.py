"""What a checkpoint stores for a reply, and when that may stand in for a request."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import orjson
import pyarrow as pa

from beam_llm.core.arrow import to_array, to_list
from beam_llm.core.errors import RowError
from beam_llm.engine.wire import Reply, RetryableError, parse_body
from beam_llm.tasks.base import Task

RequestId = tuple[bytes, int, int]
"""A fingerprint, the occurrence that tells identical sampled rows apart, and a limit."""

_TYPES = {
    "fingerprint": pa.binary(),
    "occurrence": pa.int64(),
    "max_tokens": pa.int64(),
    "response": pa.string(),
    "error_code": pa.string(),
    "error_message": pa.string(),
    "server": pa.string(),
}


class CheckpointEntry(NamedTuple):
    """One row of a checkpoint file."""

    fingerprint: bytes
    occurrence: int
    max_tokens: int
    response: str | bytes | None
    error_code: Any = None
    error_message: str | None = None
    server: str | None = None
    """For a refusal, or an answer that the context cut off, the server: another might not do that."""
    value: Any = None


def to_entry(task: Task, request: RequestId, reply: Reply) -> CheckpointEntry | None:
    """What to store for a reply. None for a transient failure."""
    server = task.engine.context_key
    if reply.error is None and task.is_answer(reply):
        bound_to = server if task.depends_on_server(reply, request[2]) else None
        return CheckpointEntry(
            *request, reply.text or _to_json(reply.body), None, None, bound_to, reply.value
        )
    # Someone else's server may be reconfigured at any time, so its refusals are not kept.
    if reply.error and reply.refused and task.engine.model:
        return CheckpointEntry(*request, None, reply.error.code, reply.error.message, server)
    return None


def find_reply(task: Task, entries: Iterable[CheckpointEntry], limit: int) -> Reply | None:
    """The reply among one request's entries that sending it under `limit` would give again."""
    for entry in entries:
        if entry.server not in (None, task.engine.context_key):
            continue
        if entry.response is None:
            reply = Reply(error=RowError(entry.error_code, entry.error_message or ""), refused=True)
        else:
            reply = Reply(parse_body(entry.response), value=entry.value)
            if not _is_answer(task, reply):
                continue
        if entry.max_tokens == limit or (reply.body and task.holds_under(reply, entry.max_tokens, limit)):
            return reply
    return None


def _is_answer(task: Task, reply: Reply) -> bool:
    """Checkpoints of release 0.1 may hold replies that are malformed or have no answer."""
    try:
        task.route.validate(reply.body or {})
    except RetryableError:
        return False
    return task.is_answer(reply)


def to_table(entries: Sequence[CheckpointEntry], value_type: pa.DataType | None) -> pa.Table:
    types = _TYPES if value_type is None else {**_TYPES, "value": value_type}
    columns = map(to_array, zip(*entries, strict=True), types.values())
    return pa.table(dict(zip(types, columns, strict=True)))


def entry_columns(table: pa.Table) -> pa.Table:
    """Raises `KeyError` for a table that lacks one."""
    return table.select([*_TYPES, *({"value"} & set(table.column_names))])


def from_table(table: pa.Table) -> list[tuple[Any, ...]]:
    """Entries as plain tuples, which pickle several times faster than named ones."""
    values = [] if "value" in table.column_names else [[None] * len(table)]
    return list(zip(*map(to_list, table.columns), *values, strict=True))


def _to_json(body: dict[str, Any] | None) -> str:
    try:
        return orjson.dumps(body).decode()
    except orjson.JSONEncodeError:  # A lone surrogate, or a huge integer.
        return json.dumps(body)
