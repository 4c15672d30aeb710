"""Merges into a single file by writing it anew. A text row that nothing replaces is copied as it is."""

import contextlib
import gzip
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, cast

import pyarrow as pa
import pyarrow.parquet as pq

from beam_llm.connectors.base import Source, StoredRows, Write
from beam_llm.connectors.files.csv_syntax import Csv
from beam_llm.connectors.files.decoding import inspect_text
from beam_llm.connectors.files.json_syntax import JsonLines, JsonValues
from beam_llm.connectors.files.layout import Layout
from beam_llm.connectors.files.parquet import inspect, read_batches
from beam_llm.connectors.files.writers import CsvWriter, JsonArrayWriter, ParquetWriter, Writer, csv_cell
from beam_llm.connectors.merge import ArrowMerger, Merge, Merger, as_block, conform
from beam_llm.core import storage
from beam_llm.core.arrow import dump_json, json_ready
from beam_llm.core.block import Block, to_blocks
from beam_llm.core.errors import ConfigurationError, JobError
from beam_llm.core.row import Row
from beam_llm.core.storage import File


def stored_rows(files: Sequence[File], kind: type[Writer], columns: Sequence[str]) -> StoredRows | None:
    if not (first := next(filter(kind.has_rows, files), None)):
        return None
    source = _StoredFiles(first, files, kind, columns)
    if issubclass(kind, CsvWriter):
        return StoredRows(source, _ExactCsv(kind).as_stored)
    return StoredRows(source) if issubclass(kind, ParquetWriter) else StoredRows(source, json_ready)


def check_merge(file: File, kind: type[Writer], schema: pa.Schema) -> None:
    """Only Parquet has types to differ in."""
    if issubclass(kind, ParquetWriter) and file.size:
        _merged_schema(file, schema)


def write_merged(
    stored: File | None, staged: File, path: str, kind: type[Writer], zipped: bool, write: Write
) -> File:
    """`stored` with the rows of `staged` merged into it, written to `path`. Both are whole files."""
    assert write.merge
    if stored is None or not stored.size:
        if write.merge.only_errors:
            raise JobError("The output was deleted during the job, so it has no error rows to replace.")
        return staged
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(storage.create(path))
        if zipped:
            stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile("", "wb", 6, stream, mtime=0)))
        if issubclass(kind, ParquetWriter):
            _merge_parquet(stream, stored, staged, write.merge, write.schema)
        else:
            _merge_text(stream, stored.path, staged.path, kind, write.merge, write.schema.names)
    return cast(File, storage.stat(path))


class _StoredFiles(Source):
    """Some columns of an output. Text has no types, so its values are those that JSON or a cell gives."""

    def __init__(
        self, first: File, files: Sequence[File], kind: type[Writer], columns: Sequence[str]
    ) -> None:
        self.name, self._paths = first.path, [file.path for file in files if file.size]
        self._kind, self._columns = kind, columns
        if issubclass(kind, ParquetWriter):
            names = inspect(first)[0].names
        else:
            names = next((list(row) for _, row in _text_rows(first.path, kind, columns)), [])
        self.schema = pa.schema((name, pa.null()) for name in columns if name in names)

    def places(self) -> Sequence[str]:
        return self._paths

    def splits(self, limit: int | None) -> Iterable[str]:
        return self._paths

    def read_split(self, split: str) -> Iterator[Block]:
        if not (file := storage.stat(split)):
            return
        if issubclass(self._kind, ParquetWriter):
            schema, footer = inspect(file)
            for batch in read_batches(split, footer, columns=[n for n in self._columns if n in schema.names]):
                yield from Block.from_arrow(batch, split)
        else:
            yield from to_blocks((Row(row) for _, row in _text_rows(split, self._kind, self._columns)), None)


def _merged_schema(file: File, schema: pa.Schema) -> pa.Schema:
    """The file's columns, then those that it lacks."""
    # Parquet lacks some of Arrow's types, so compare with ours as they would be read back.
    pq.write_table(schema.empty_table(), empty := io.BytesIO())
    types = {field.name: field.type for field in inspect(file)[0]}
    for field in pq.read_schema(empty):
        if types.setdefault(field.name, field.type) != field.type and not pa.types.is_null(field.type):
            raise ConfigurationError(
                f'cannot merge into {file.path}: column "{field.name}" is {types[field.name]} there and '
                f"{field.type} in this job. Choose a new file, or overwrite it."
            )
    return pa.schema(types)


def _merge_parquet(stream: BinaryIO, stored: File, staged: File, merge: Merge, ours: pa.Schema) -> None:
    schema = _merged_schema(stored, ours)

    def batches(file: File) -> Iterator[pa.RecordBatch]:
        for batch in read_batches(file.path, inspect(file)[1]):
            yield conform(dict(zip(batch.schema.names, batch.columns, strict=True)), len(batch), schema)

    merger = ArrowMerger(merge, ours.names, schema, batches(staged))
    with contextlib.closing(ParquetWriter(stream, schema)) as writer:
        for step, file in ((merger.remaining, stored), (merger.combined, staged)):
            for batch in map(step, batches(file)):
                writer.write(as_block(batch))


def _merge_text(
    stream: BinaryIO, stored: str, staged: str, kind: type[Writer], merge: Merge, names: list[str]
) -> None:
    merger = Merger(merge, names, (row for _, row in _text_rows(staged, kind, names)))
    csv = cast(_ExactCsv, _layout(stored, kind, names).syntax) if issubclass(kind, CsvWriter) else None
    added = [name for name in names if name not in csv.names] if csv else []
    header = [*csv.names, *added] if csv else []

    def remaining() -> Iterator[bytes]:
        for text, row in _text_rows(stored, kind, names):
            if merger.replaces(row):
                merger.hold(row, row)
            elif csv:
                yield (_without_line_end(text) + csv.delimiter * len(added)).encode()
            else:
                yield text.lstrip("\ufeff").rstrip(", \t\r\n").encode()

    def combined() -> Iterator[bytes]:
        for _, new in _text_rows(staged, kind, names):
            for position, replaced in merger.results(new):
                old = {} if position is None else merger.held[position]
                row = {name: (new if name in replaced else old).get(name) for name in {**old, **new}}
                yield csv.line(map(row.get, header)) if csv else dump_json(row)

    frame, before = kind.frame(pa.schema((name, pa.null()) for name in header)), b""
    stream.write(frame.head)
    for line in itertools.chain(remaining(), combined()):
        stream.write(before + line)
        before = frame.separator or b"\n"
    stream.write(frame.tail or before)


class _ExactCsv(Csv):
    """Cells as `CsvWriter` spells them, in which an empty cell is null and `""` is an empty text."""

    def __init__(self, kind: type[CsvWriter]) -> None:
        super().__init__(kind.delimiter)
        self._escapes = kind.escapes_formulas
        mark = re.escape(kind.delimiter)
        self._pattern = re.compile(rf'(?:"((?:[^"]++|"")*+)"|((?!")[^{mark}]*+)){mark}')

    def as_stored(self, value: Any) -> str | None:
        return self.values(csv_cell(value, self._escapes))[0]

    def line(self, values: Iterable[str | None]) -> bytes:
        return self.delimiter.join(csv_cell(value, False) for value in values).encode()

    def values(self, text: str) -> list[str | None]:
        text = _without_line_end(text)
        if '"' not in text:
            return [cell or None for cell in text.split(self.delimiter)]
        text, at, values = text + self.delimiter, 0, []
        while at < len(text):
            if not (cell := self._pattern.match(text, at)):
                raise ValueError('has a quoted cell that is not closed, or a quote in it not written as ""')
            values.append((cell[2] or None) if cell[1] is None else cell[1].replace('""', '"'))
            at = cell.end()
        return values

    def parse(self, text: str) -> dict[str, Any]:
        if len(values := self.values(text)) != len(self.names):
            raise ValueError(f"has {len(values)} cells, and the header {len(self.names)}")
        return dict(zip(self.names, values, strict=True))


def _without_line_end(text: str) -> str:
    return text.removesuffix("\n").removesuffix("\r")


def _layout(path: str, kind: type[Writer], names: Sequence[str]) -> Layout:
    """A CSV's header may have escaped some of the `names`."""
    file, head = inspect_text(path, "utf-8")
    if issubclass(kind, JsonArrayWriter):
        if not (start := re.match(r"\ufeff*\s*\[", head)):
            raise ConfigurationError(f"cannot merge into {path}: it is not a JSON array. Choose a new file.")
        return Layout(file, JsonValues((), path, start.end()))
    if not issubclass(kind, CsvWriter):
        return Layout(file, JsonLines(()))
    layout = Layout(file, syntax := _ExactCsv(kind))
    with layout.whole().open() as records:
        header = next(records, (1, ""))
    try:
        cells = syntax.values(file.check(header[1], set()))
        if len(set(cells)) < len(cells):
            raise ValueError("names a column twice")
    except ValueError as error:
        raise _unreadable(layout.complaint(header, error)) from None
    escaped = {syntax.as_stored(name): name for name in names}
    syntax.names = [escaped.get(cell, cell or "") for cell in cells]
    syntax.first_line += header[1].removesuffix("\n").count("\n") + 1
    return layout


def _text_rows(path: str, kind: type[Writer], names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's text and values."""
    layout = _layout(path, kind, names)
    with layout.whole().open() as records:
        for record in records:
            if not layout.syntax.skip_reason(record[1]):
                try:
                    yield record[1], layout.parse(record[1], set())
                except ValueError as error:
                    raise _unreadable(layout.complaint(record, error)) from None


def _unreadable(complaint: str) -> ConfigurationError:
    return ConfigurationError(
        f"the output is not as a job wrote it, in UTF-8. Fix it, or choose a new file. {complaint}"
    )
