"""Reads the formats that are text: JSON, CSV, TSV and plain lines."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from beam_llm.connectors.files import records
from beam_llm.connectors.files.columns import DeclaredColumns, InferredColumns
from beam_llm.connectors.files.csv_header import sniff_csv
from beam_llm.connectors.files.csv_syntax import Csv
from beam_llm.connectors.files.decoding import decode, open_text
from beam_llm.connectors.files.json_syntax import sniff_json
from beam_llm.connectors.files.reader import Reader
from beam_llm.connectors.files.records import MAX_COLUMNS, Lines, Record, Syntax, UnterminatedRecordError
from beam_llm.connectors.files.shapes import Leaf, Shape, resolve_nulls, widen
from beam_llm.core import storage
from beam_llm.core.block import Block, block_rows
from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean
from beam_llm.core.row import Row
from beam_llm.core.storage import File

SAMPLE_BYTES = 32 << 20
SAMPLE_FILES = 64
# A short row takes longer to look at than its size suggests.
_BYTES_PER_ROW = 128
_PIECES_PER_FILE = 64
_PIECE_BYTES = (256 << 10, 8 << 20)


@dataclass(frozen=True)
class _Layout:
    """What the beginning of a file told, which the reader of a later piece needs to know."""

    path: str
    syntax: Syntax
    verbatim: bool
    western: bool

    def parse(self, record: Record) -> dict[str, Any]:
        if record.too_long:
            raise ValueError(f"does not end within {records.MAX_ROW_BYTES >> 20} MiB, the limit for a row")
        return self.syntax.parse(decode(record.data, self.western))

    def complaint(self, record: Record, error: ValueError) -> str:
        excerpt = record.data[: records.EXCERPT_BYTES].decode(errors="backslashreplace").strip()
        more = "..." if record.too_long or len(record.data) > records.EXCERPT_BYTES else ""
        return f"{self.path}, line {record.line}: the row {error}: {excerpt}{more}"


@dataclass(frozen=True)
class _Span:
    """Records that their reader fetches for itself, so that they need not pass through a shuffle."""

    offset: int
    size: int
    line: int
    rows: int
    found: list[Record] | None = None
    """The records themselves, until it is pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Span, (self.offset, self.size, self.line, self.rows)

    def fetch(self, layout: _Layout) -> list[Record]:
        if self.found is not None:
            return self.found
        with storage.open(layout.path) as stream:
            stream.seek(self.offset)
            data = stream.read(self.size)
        found = list(records.scan(iter([data]), layout.syntax, line=self.line))
        if (len(data), len(found)) != (self.size, self.rows):
            raise ConfigurationError(f"{layout.path} changed while it was read. Run the job on a copy.")
        return found


class TextReader(Reader):
    """One quick pass over a file finds where rows start, and on which line. Parsing is then parallel.

    Seeking to arbitrary offsets would save that pass, but could know neither the line nor whether it
    has landed inside a quoted cell.
    """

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
        shapes, sampled = self._survey(files, SAMPLE_BYTES)
        self._columns: InferredColumns | DeclaredColumns
        if schema is not None:
            self._columns = DeclaredColumns(schema, cells=format_ in ("csv", "tsv"))
            if shapes and format_ in ("csv", "tsv") and not sampled:
                _check_declared(schema.names, list(shapes), files[0].path)
        else:
            shapes = shapes or dict.fromkeys(self._wanted, Leaf.TEXT)
            unseen = Leaf.ANY if sampled else Leaf.TEXT
            self._columns = InferredColumns({k: resolve_nulls(v, unseen) for k, v in shapes.items()}, sampled)
        self.schema = self._columns.schema

    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, Any]]:
        size = min(max(file.size // _PIECES_PER_FILE, _PIECE_BYTES[0]), _PIECE_BYTES[1])
        with self._open(file) as (layout, found):
            runs = itertools.groupby(itertools.islice(found, limit), lambda r: (r.offset // size, r.too_long))
            for (_, too_long), group in runs:
                run = list(group)
                first, end = run[0], run[-1].offset + len(run[-1].data)
                span = _Span(first.offset, end - first.offset, first.line, len(run), run)
                yield len(run), (layout, span if layout.verbatim and not too_long else run)

    def blocks(self, piece: tuple[_Layout, _Span | list[Record]]) -> Iterator[Block]:
        layout, run = piece
        found = run.fetch(layout) if isinstance(run, _Span) else run
        step = block_rows(len(found), sum(len(record.data) for record in found))
        for start in range(0, len(found), step):
            yield Block.from_rows(list(self._rows(layout, found[start : start + step])), self.schema)

    def _rows(self, layout: _Layout, found: list[Record]) -> Iterator[Row]:
        for record in found:
            try:
                row = Row(self._columns.arrange(layout.parse(record)))
            except ValueError as error:
                row = Row(
                    dict.fromkeys(self.schema.names),
                    RowError("invalid_input", layout.complaint(record, error)),
                )
            yield row

    @contextlib.contextmanager
    def _open(self, file: File) -> Iterator[tuple[_Layout, Iterator[Record]]]:
        with open_text(file.path, self._encoding) as text:
            syntax: Syntax
            if self._format == "txt":
                syntax = Lines(records.after_mark(text.head), self._text_column)
            elif self._format in ("csv", "tsv"):
                syntax = sniff_csv(file.path, text, self._format, self._delimiter, self._wanted)
            else:
                syntax = sniff_json(text.head, self._wanted)
            layout = _Layout(file.path, syntax, text.verbatim, text.western)
            try:
                yield layout, records.scan(text.blocks, syntax, skip=syntax.start)
            except UnterminatedRecordError as error:
                raise ConfigurationError(
                    f"{file.path}, line {error.line}: the JSON value that starts here does not end, or not "
                    f"within {records.MAX_ROW_BYTES >> 20} MiB, so the rows after it cannot be told apart. "
                    "Fix its quotes and brackets, or use JSON Lines, where a bad line harms no other."
                ) from None

    def _survey(self, files: Sequence[File], budget: int) -> tuple[dict[str, Shape], bool]:
        """The shape of each column, and whether that comes from only a sample."""
        step = -(-len(files) // SAMPLE_FILES)
        chosen = files[::step]
        total = sum(file.size for file in chosen) or 1
        shapes: dict[str, Shape] = {self._text_column: Leaf.TEXT} if self._format == "txt" else {}
        sampled = step > 1 and self._format != "txt"
        for file in chosen:
            with self._open(file) as (layout, found):
                if isinstance(layout.syntax, Csv):
                    shapes |= dict.fromkeys(filter(None, layout.syntax.names), Leaf.TEXT)
                elif self._format != "txt":
                    share = max(budget * file.size // total, budget // SAMPLE_FILES)
                    sampled |= not _learn(shapes, layout, found, share)
        return shapes, sampled


def _learn(shapes: dict[str, Shape], layout: _Layout, found: Iterator[Record], budget: int) -> bool:
    """Widens `shapes` by a file's rows until the budget is spent. Gives whether that was all of them."""
    complaint = ""
    for record in found:
        if budget < 0:
            break
        budget -= len(record.data) + _BYTES_PER_ROW
        try:
            values = layout.parse(record)
        except ValueError as error:
            complaint = complaint or layout.complaint(record, error)
            continue
        for name, value in values.items():
            shapes[name] = widen(shapes.get(name), value)
        if len(shapes) > MAX_COLUMNS:
            raise ConfigurationError(
                f"{layout.path} has more than {MAX_COLUMNS:,} different keys. Give one object for each "
                "row, with the columns as its keys."
            )
    else:
        budget = 0
    if complaint and not shapes:
        raise ConfigurationError(f"no row can be read as JSON. Check input_format. {complaint}")
    return budget >= 0


def _check_declared(declared: Sequence[str], header: Sequence[str], path: str) -> None:
    for name in declared:
        if name not in header:
            raise ConfigurationError(
                f'input_schema has a column "{name}" that is not in {path}.{did_you_mean(name, header)} '
                f"(columns: {', '.join(header)})"
            )
