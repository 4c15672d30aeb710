"""How each output format writes its rows."""

import abc
import codecs
import collections
import gzip
import itertools
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from beam_llm.connectors.files.formats import is_gzip
from beam_llm.connectors.files.parquet import count_rows, inspect, read_batches
from beam_llm.core import storage
from beam_llm.core.arrow import dump_json, dump_objects, fit_arrow, json_ready, maps_as_objects
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.storage import File

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+([.,]\d*)*|\.\d+)([eE][+-]?\d+)?%?\s*")
# A spreadsheet may split at another delimiter than ours, which would set a formula free.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^ | $')


_HEAD_BYTES = 1 << 20


class Frame(NamedTuple):
    """What a text file has besides its rows. With it, workers' parts become one file by concatenation."""

    head: bytes = b""
    separator: bytes = b""
    tail: bytes = b""


class Writer(abc.ABC):
    """Writes a file's rows. The class itself answers what is asked before there is a file."""

    def __init__(self, stream: BinaryIO, schema: pa.Schema) -> None:
        self._stream, self._schema = stream, schema

    @abc.abstractmethod
    def write(self, block: Block) -> None: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Leaves the stream open."""

    @classmethod
    def frame(cls, schema: pa.Schema) -> Frame:
        return Frame()

    @classmethod
    def fit(cls, values: dict[str, Any], schema: pa.Schema) -> dict[str, str]:
        return {}

    @classmethod
    @abc.abstractmethod
    def has_rows(cls, file: File) -> bool: ...

    @classmethod
    @abc.abstractmethod
    def check_append(cls, file: File, schema: pa.Schema) -> None:
        """Raises `ConfigurationError` unless rows of `schema` can follow those of a file with contents."""


class _TextWriter(Writer):
    def __init__(self, stream: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(stream, schema)
        self._names = schema.names
        self._maps = [(field.name, field.type) for field in schema if "map<" in str(field.type)]

    def _columns(self, block: Block) -> dict[str, list[Any]]:
        columns = {name: block.column(name) for name in self._names}
        for name, type_ in self._maps:
            columns[name] = [maps_as_objects(value, type_) for value in columns[name]]
        return columns

    def close(self) -> None:
        pass


class JsonLinesWriter(_TextWriter):
    def write(self, block: Block) -> None:
        self._stream.write(b"\n".join([*self._objects(block), b""]))

    def _objects(self, block: Block) -> Iterator[bytes]:
        return dump_objects(self._columns(block), self._schema)

    @classmethod
    def has_rows(cls, file: File) -> bool:
        return _head(file).translate(None, b" \t\r\n") not in (b"", b"[]")

    @classmethod
    def check_append(cls, file: File, schema: pa.Schema) -> None:
        if _head(file).lstrip()[:1] not in (b"", b"{"):
            raise ConfigurationError(
                f"cannot append to {file.path}: it is not JSON Lines. Choose a new file."
            )


class JsonArrayWriter(JsonLinesWriter):
    """An array with one row on each line."""

    _before = b""

    def write(self, block: Block) -> None:
        self._stream.write(self._before + b",\n".join(self._objects(block)))
        self._before = b",\n"

    @classmethod
    def frame(cls, schema: pa.Schema) -> Frame:
        return Frame(b"[\n", b",\n", b"\n]\n")

    @classmethod
    def check_append(cls, file: File, schema: pa.Schema) -> None:
        """Nothing to check: each shard is an array of its own, and the sink refuses a single file."""


class CsvWriter(_TextWriter):
    delimiter = ","
    escapes_formulas = True

    def __init__(self, stream: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(stream, schema)
        self._json = {field.name for field in schema if isinstance(field.type, pa.JsonType)}

    def write(self, block: Block) -> None:
        columns = self._columns(block)
        for name in self._json:
            columns[name] = [None if value is None else dump_json(value).decode() for value in columns[name]]
        self._stream.write(b"\n".join([*map(self._line, zip(*columns.values(), strict=True)), b""]))

    @classmethod
    def frame(cls, schema: pa.Schema) -> Frame:
        return Frame(head=cls._line(schema.names) + b"\n")

    @classmethod
    def fit(cls, values: dict[str, Any], schema: pa.Schema) -> dict[str, str]:
        # Inside a list or a struct, which is written as JSON, a lone surrogate has its escape.
        texts = {name: value for name, value in values.items() if type(value) is str and not value.isascii()}
        reasons = {}
        for name, text in texts.items():
            try:
                text.encode()
            except UnicodeEncodeError:
                values[name], reasons[name] = None, "a lone surrogate cannot be stored as UTF-8"
        return reasons

    @classmethod
    def has_rows(cls, file: File) -> bool:
        return b"\n" in _head(file).strip()

    @classmethod
    def check_append(cls, file: File, schema: pa.Schema) -> None:
        head, header = _head(file), cls._line(schema.names)
        try:
            codecs.getincrementaldecoder("utf-8")().decode(head)
        except UnicodeDecodeError:
            raise ConfigurationError(
                f"cannot append to {file.path}: it is not UTF-8. Choose a new file."
            ) from None
        if head and head != header and not head.startswith((header + b"\n", header + b"\r\n")):
            theirs = head.partition(b"\n")[0][:500].decode(errors="replace").strip()
            raise ConfigurationError(
                f"cannot append to {file.path}: its header is {theirs}, and this job's is "
                f"{header.decode()}. Choose a new file, or match it with keep_columns."
            )

    @classmethod
    def _line(cls, values: Sequence[Any]) -> bytes:
        return cls.delimiter.join(map(csv_cell, values, itertools.repeat(cls.escapes_formulas))).encode()


class TsvWriter(CsvWriter):
    delimiter = "\t"


class _UnescapedCsvWriter(CsvWriter):
    escapes_formulas = False


class _UnescapedTsvWriter(TsvWriter):
    escapes_formulas = False


class ParquetWriter(Writer):
    _GROUP_BYTES = 32 << 20

    def __init__(self, stream: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(stream, schema)
        self._writer = pq.ParquetWriter(stream, schema, compression="zstd")
        self._batches: list[pa.RecordBatch] = []
        self._bytes = 0

    def write(self, block: Block) -> None:
        self._add(block.to_arrow(self._schema))

    def copy(self, file: File) -> None:
        """Adds the rows of a file that this class wrote, or that passed `check_append`."""
        for batch in read_batches(file.path, inspect(file)[1]):
            self._add(batch.select(self._schema.names).cast(self._schema))

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _add(self, batch: pa.RecordBatch) -> None:
        self._batches.append(batch)
        self._bytes += batch.nbytes
        if self._bytes >= self._GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._batches:
            self._writer.write_table(pa.Table.from_batches(self._batches))
        self._batches, self._bytes = [], 0

    @classmethod
    def fit(cls, values: dict[str, Any], schema: pa.Schema) -> dict[str, str]:
        return fit_arrow(values, schema)

    @classmethod
    def has_rows(cls, file: File) -> bool:
        return file.size > 0 and count_rows(inspect(file)[1]) > 0

    @classmethod
    def check_append(cls, file: File, schema: pa.Schema) -> None:
        # Parquet lacks some of Arrow's types, so compare with ours as they would be read back.
        empty = pa.BufferOutputStream()
        pq.write_table(schema.empty_table(), empty)
        ours = {field.name: field.type for field in pq.read_schema(pa.BufferReader(empty.getvalue()))}
        theirs = {field.name: field.type for field in inspect(file)[0]}
        for name in ours | theirs:
            if name not in ours or name not in theirs or ours[name] != theirs[name]:
                raise ConfigurationError(
                    f'cannot append to {file.path}: column "{name}" is {theirs.get(name, "missing")} there '
                    f"and {ours.get(name, 'missing')} in this job. Choose a new file."
                )


WRITERS: Mapping[str, type[Writer]] = {
    "jsonl": JsonLinesWriter,
    "json": JsonArrayWriter,
    "csv": CsvWriter,
    "tsv": TsvWriter,
    "parquet": ParquetWriter,
}
UNESCAPED_WRITERS: Mapping[str, type[Writer]] = {"csv": _UnescapedCsvWriter, "tsv": _UnescapedTsvWriter}


def last_byte(file: File) -> bytes:
    """Of a text file, or none if it has no text. A gzipped one has to be read through."""
    if not _head(file):
        return b""
    if not is_gzip(file.path):
        with storage.open(file.path) as stream:
            stream.seek(file.size - 1)
            return stream.read(1)
    with storage.open(file.path, _HEAD_BYTES) as stream, gzip.open(stream) as text:
        return collections.deque(iter(lambda: text.read(_HEAD_BYTES), b""), maxlen=1)[0][-1:]


def _head(file: File) -> bytes:
    with storage.open(file.path, _HEAD_BYTES) as stream:
        try:
            head = (gzip.open(stream) if is_gzip(file.path) else stream).read(_HEAD_BYTES)  # noqa: SIM115
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ConfigurationError(
                f"{file.path} is not a whole gzip file ({error}). Choose a new file."
            ) from None
    return head.removeprefix(codecs.BOM_UTF8)


def csv_cell(value: Any, escape: bool) -> str:
    if value is None:
        return ""
    text = json_ready(value)
    if not isinstance(text, str):
        text = dump_json(text).decode()
    elif escape and not isinstance(value, float) and FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if not text or _NEEDS_QUOTES.search(text) else text
