"""One text file, as its beginning showed it to be written. It gives records, and parses them."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from beam_llm.connectors.files import records
from beam_llm.connectors.files.decoding import TextFile, to_bytes
from beam_llm.connectors.files.records import Record, Syntax

_EXCERPT_BYTES = 500


@dataclass(frozen=True)
class Layout:
    file: TextFile
    syntax: Syntax

    def whole(self) -> "Span":
        return Span(self, 0, 1, self.syntax.first_line, None)

    def parse(self, text: str, notes: set[str]) -> dict[str, Any]:
        """Raises `ValueError`, which `complaint` turns into a message."""
        if len(text) > records.MAX_ROW_BYTES:
            raise records.too_long()
        if not text.isascii():
            if len(text) > records.MAX_ROW_BYTES // 4 and len(to_bytes(text)) > records.MAX_ROW_BYTES:
                raise records.too_long()
            text = self.file.check(text, notes)
        return self.syntax.parse(text)

    def complaint(self, record: Record, error: ValueError) -> str:
        line, text = record
        data = to_bytes(text[: _EXCERPT_BYTES + 1])
        excerpt = data[:_EXCERPT_BYTES].decode(errors="backslashreplace").strip()
        more = "..." if len(data) > _EXCERPT_BYTES else ""
        return f"{self.file.path}, line {line}: the row {error}: {excerpt}{more}"


@dataclass(frozen=True)
class Span:
    """The records that start on lines `first` to `last`. Their reader fetches them for itself."""

    layout: Layout
    offset: int
    """Where to start reading, in bytes."""
    line: int
    """The line that has the byte at `offset`."""
    first: int
    last: int | None

    @contextlib.contextmanager
    def open(self) -> Iterator[Iterator[Record]]:
        with self.layout.file.open(self.offset) as stream:
            found, last = self.layout.syntax.records(stream, self.line, self.first), self.last
            yield found if last is None else itertools.takewhile(lambda record: record[0] <= last, found)
