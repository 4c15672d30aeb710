"""The classes that a stream of release 0.1 keeps in its state. Pickles name them by this module."""

from typing import Any, NamedTuple, cast

from beam_llm.core.block import Block
from beam_llm.core.request import Request
from beam_llm.core.row import Row
from beam_llm.inference.workload import EncodedBlock, Workload
from beam_llm.tasks.generate import GenerateTask


class RequestId(NamedTuple):
    fingerprint: bytes
    occurrence: int
    max_tokens: int


class Waiting:
    values: dict[str, Any]
    identity: str
    micros: int
    window: Any


class Result(Row):
    """An output row that waits for a Delta commit."""


class Work(Request):
    """A request that waits for its batch."""

    rows: list[Waiting]
    key, shards = b"", 1

    def encoded(self, workload: Workload) -> EncodedBlock:
        (row,) = self.rows
        task = cast(GenerateTask, workload.tasks[0])
        request = task.encode(self.prompt, task.encode_fields(self.params), row.values, row.identity)
        rows = Block({}, [row.values], [None], [row.identity], [(row.micros, row.window)])
        return EncodedBlock(rows, [[request]], [request.sort_key])
