"""Reads the formats that are text: JSON, CSV, TSV and plain lines."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from beam_llm.connectors.files import chunks
from beam_llm.connectors.files.columns import DeclaredColumns, InferredColumns, check_declared
from beam_llm.connectors.files.csv_layout import sniff_csv
from beam_llm.connectors.files.decoding import inspect_text
from beam_llm.connectors.files.json_layout import sniff_json
from beam_llm.connectors.files.layout import Layout, Span
from beam_llm.connectors.files.reader import Reader
from beam_llm.connectors.files.records import Lines, Record
from beam_llm.connectors.files.shapes import Leaf
from beam_llm.connectors.files.survey import add_late_columns, survey
from beam_llm.core.block import BLOCK_BYTES, BLOCK_ROWS, Block, ReadLog
from beam_llm.core.errors import RowError
from beam_llm.core.storage import File


@dataclass(frozen=True)
class _Batch:
    """The records of one block, and what was skipped among them."""

    layout: Layout
    records: list[Record]
    skipped: Counter[str]


class TextReader(Reader):
    def __init__(
        self,
        files: Sequence[File],
        format_: str,
        *,
        schema: pa.Schema | None,
        delimiter: str | None,
        encoding: str | None,
        wanted: Sequence[str],
        text_column: str,
    ) -> None:
        self._format, self._delimiter, self._encoding = format_, delimiter, encoding
        self._text_column = text_column
        self._wanted = tuple(dict.fromkeys(wanted if schema is None else schema.names))
        shapes, sampled = survey(files, self._inspect)
        is_csv = format_ in ("csv", "tsv")
        self._columns: InferredColumns | DeclaredColumns
        if schema is not None:
            self._columns = DeclaredColumns(schema, cells=is_csv)
            if shapes and is_csv and not sampled:
                check_declared(schema.names, list(shapes), files[0].path)
        else:
            shapes = shapes or dict.fromkeys(self._wanted, Leaf.TEXT)
            if sampled:
                add_late_columns(shapes, self._wanted, files, self._inspect, is_csv)
            self._columns = InferredColumns(shapes, sampled)
        self.schema = self._columns.schema

    def chunks(self, file: File) -> list[chunks.Chunk]:
        return chunks.plan_chunks(self._inspect(file), file.size) if file.size > chunks.CHUNK_BYTES else []

    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, Span | _Batch]]:
        whole = self._inspect(file).whole()
        if limit is None and file.size <= chunks.CHUNK_BYTES:
            yield 0, whole
        else:
            yield from ((len(batch.records), batch) for batch in _batches(whole, limit))

    def is_loaded(self, piece: Span | _Batch) -> bool:
        return isinstance(piece, _Batch)

    def blocks(self, piece: Span | _Batch) -> Iterator[Block]:
        return map(self._parse, _batches(piece, None) if isinstance(piece, Span) else [piece])

    def _parse(self, batch: _Batch) -> Block:
        parse, arrange = batch.layout.parse, self._columns.arrange
        log = ReadLog(batch.skipped, set(batch.layout.syntax.notes))
        rows: list[dict[str, Any]] = []
        errors: list[RowError | None] = [None] * len(batch.records)
        for record in batch.records:
            try:
                rows.append(arrange(parse(record[1], log.notes)))
            except ValueError as error:
                errors[len(rows)] = RowError("invalid_input", batch.layout.complaint(record, error))
                rows.append(dict.fromkeys(self.schema.names))
        log.notes.update(self._columns.notes(rows))
        return Block.from_values(rows, errors, self.schema, log)

    def _inspect(self, file: File) -> Layout:
        text, head = inspect_text(file.path, self._encoding)
        if self._format == "txt":
            return Layout(text, Lines(self._text_column))
        if self._format in ("csv", "tsv"):
            return Layout(text, sniff_csv(text, head, self._format, self._delimiter, self._wanted))
        return Layout(text, sniff_json(file.path, head, self._wanted))


def _batches(span: Span, limit: int | None) -> Iterator[_Batch]:
    """The span's first `limit` rows."""
    syntax = span.layout.syntax
    batch = _Batch(span.layout, [], syntax.skipped_above() if span.first == syntax.first_line else Counter())
    size = taken = 0
    with span.open() as found:
        for record in found:
            if reason := syntax.skip_reason(record[1]):
                batch.skipped[reason] += 1
                continue
            if len(batch.records) == BLOCK_ROWS or size >= BLOCK_BYTES:
                yield batch
                batch, size = _Batch(span.layout, [], Counter()), 0
            batch.records.append(record)
            size += len(record[1])
            if (taken := taken + 1) == limit:
                break
    if batch.records or batch.skipped:
        yield batch
