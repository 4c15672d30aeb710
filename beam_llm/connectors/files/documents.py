"""Reads each file whole, as one row."""

from collections.abc import Iterator

import pyarrow as pa

from beam_llm.connectors.files import records
from beam_llm.connectors.files.decoding import inspect_text, to_bytes
from beam_llm.connectors.files.reader import Reader
from beam_llm.core.block import Block, ReadLog
from beam_llm.core.errors import RowError
from beam_llm.core.storage import File


class DocumentReader(Reader):
    def __init__(self, encoding: str | None) -> None:
        self.schema = pa.schema({"path": pa.string(), "text": pa.string()})
        self._encoding = encoding

    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, str]]:
        yield 1, file.path

    def blocks(self, piece: str) -> list[Block]:
        text, failure, log = None, None, ReadLog()
        try:
            text = self._read(piece, log.notes)
        except ValueError as error:
            failure = RowError("invalid_input", str(error) if piece in str(error) else f"{piece} {error}")
        return [Block.from_values([{"path": piece, "text": text}], [failure], self.schema, log)]

    def _read(self, path: str, notes: set[str]) -> str:
        file, _ = inspect_text(path, self._encoding)
        with file.open() as stream:
            text = stream.read(records.MAX_ROW_BYTES + 1)
        if len(to_bytes(text)) > records.MAX_ROW_BYTES:
            raise ValueError(f"is over {records.MAX_ROW_BYTES >> 20} MiB, the limit for a row")
        if "\0" in text:
            raise ValueError("is not text")
        return file.check(text, notes).removeprefix("\ufeff").replace("\r\n", "\n")
