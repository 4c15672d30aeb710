"""Replies that are durable while the job runs. docs/resume.md describes the format."""

import json
import os
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from beam_llm.core import progress, storage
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


@dataclass(frozen=True)
class Checkpoint:
    root: str
    attempt: str
    """Names this launch's folder, so that a retry finds what it stored without reading all."""

    @property
    def answers(self) -> str:
        return f"{self.root}/v1/answers"

    def earlier_files(self) -> list[str]:
        own = f"{self.answers}/{self.attempt}/"
        return [path for path in _parquet_files(self.answers) if not path.startswith(own)]

    def read_range(self, number: int) -> list[CheckpointEntry]:
        """What this launch has stored for one range."""
        return [entry for path in _parquet_files(self._folder(number)) for entry in read_file(path)]

    def write(self, number: int, entries: Sequence[CheckpointEntry], value_type: pa.DataType | None) -> None:
        types = _TYPES if value_type is None else {**_TYPES, "value": value_type}
        columns = map(to_array, zip(*entries, strict=True), types.values())
        data = pa.BufferOutputStream()
        table = pa.table(dict(zip(types, columns, strict=True)))
        pq.write_table(table, data, compression="zstd", write_statistics=False, write_page_checksum=True)
        if storage.is_local(self.root) and not storage.exists(self.root):
            storage.make_private_folder(self.root)
        storage.write(f"{self._folder(number)}/{uuid.uuid4().hex}.parquet", data.getvalue().to_pybytes())

    def remove(self, attempts: Iterable[str]) -> None:
        """Removes these launches' answers. Other jobs may share the folder."""
        for attempt in attempts:
            storage.remove_folder(f"{self.answers}/{attempt}")
        if storage.is_local(self.root):
            with suppress(OSError):
                os.rmdir(self.answers)  # Only if it is empty.

    def _folder(self, number: int) -> str:
        return f"{self.answers}/{self.attempt}/{number}"


def read_file(path: str) -> list[CheckpointEntry]:
    """A file's entries. A damaged file has none, so its requests are sent again."""
    try:
        data = storage.read(path)
    except Exception:  # Each file system has errors of its own.
        if storage.exists(path):
            raise
        return []  # The job that wrote it has succeeded since it was listed.
    try:
        table = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(use_threads=False)
        names = [*_TYPES, *({"value"} & set(table.column_names))]
        return list(map(CheckpointEntry, *(to_list(table[name]) for name in names)))
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        progress.warn(f"Skipped the damaged checkpoint file {path} ({str(error).strip()})")
        return []


def _parquet_files(folder: str) -> list[str]:
    return [file.path for file in storage.files_under(folder) if file.path.endswith(".parquet")]


def _to_json(body: dict[str, Any] | None) -> str:
    try:
        return orjson.dumps(body).decode()
    except orjson.JSONEncodeError:  # A lone surrogate, or a huge integer.
        return json.dumps(body)
