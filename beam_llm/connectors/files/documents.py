"""Reads each file whole, as one row."""

from collections.abc import Iterator

import pyarrow as pa

from beam_llm.connectors.files import records
from beam_llm.connectors.files.decoding import decode, open_text
from beam_llm.connectors.files.reader import Reader
from beam_llm.core.block import Block
from beam_llm.core.errors import RowError
from beam_llm.core.row import Row
from beam_llm.core.storage import File


class DocumentReader(Reader):
    def __init__(self, encoding: str | None) -> None:
        self.schema = pa.schema({"path": pa.string(), "text": pa.string()})
        self._encoding = encoding

    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, str]]:
        yield 1, file.path

    def blocks(self, piece: str) -> list[Block]:
        try:
            row = Row({"path": piece, "text": self._read(piece)})
        except ValueError as error:
            message = str(error) if piece in str(error) else f"{piece} {error}"
            row = Row({"path": piece, "text": None}, RowError("invalid_input", message))
        return [Block.from_rows([row], self.schema)]

    def _read(self, path: str) -> str:
        data = bytearray()
        with open_text(path, self._encoding) as text:
            for block in text.blocks:
                data += block
                if len(data) > records.MAX_ROW_BYTES:
                    raise ValueError(f"is over {records.MAX_ROW_BYTES >> 20} MiB, the limit for a row")
        if 0 in data:
            raise ValueError("is not text")
        return decode(bytes(data), text.western).removeprefix("\ufeff").replace("\r\n", "\n")
