"""The output file of OpenAI's Batch API."""

import uuid
from collections.abc import Iterator
from typing import Any

from beam_llm.connectors.files.sink import FileSink
from beam_llm.connectors.files.writers import JsonLinesWriter
from beam_llm.core.arrow import dump_json
from beam_llm.core.block import Block
from beam_llm.core.errors import RowError

_SERVER_ERRORS = {"timeout": 504, "engine_crashed": 500}


class ResultLinesSink(FileSink):
    """Takes the rows of a `BatchTask`, and writes one result line for each."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._writer = _ResultLinesWriter


class _ResultLinesWriter(JsonLinesWriter):
    def _objects(self, block: Block) -> Iterator[bytes]:
        lines = map(_result, block.column("custom_id"), block.column("model_output_response"), block.errors)
        return map(dump_json, lines)


def _result(custom_id: str | None, body: dict[str, Any] | None, error: RowError | None) -> dict[str, Any]:
    """Readers look for a failure in `error` or in the status, so it is in both."""
    status, problem = 200, None
    if error:
        status, problem = _SERVER_ERRORS.get(error.code, 400), {"code": error.code, "message": error.message}
        kind = "server_error" if status >= 500 else "invalid_request_error"
        body = {"error": {**problem, "type": kind, "param": None}}
    line_id = uuid.uuid4().hex
    response = {"status_code": status, "request_id": line_id, "body": body}
    return {"id": f"batch_req_{line_id}", "custom_id": custom_id, "response": response, "error": problem}
