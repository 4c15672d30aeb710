"""Reads Parquet by row groups, and fetches each of them once."""

import decimal
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from beam_llm.connectors.files.reader import Reader
from beam_llm.connectors.pandas_types import pandas_as_text
from beam_llm.core import storage
from beam_llm.core.arrow import row_schema
from beam_llm.core.block import BLOCK_ROWS, Block, batched, block_rows
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.storage import File

# As nanoseconds, the default, an INT96 date such as 9999-12-31 would wrap round to a wrong one.
_SPARK_TIMES = {"coerce_int96_timestamp_unit": "us"}
_TRAILER_BYTES = 8
_FOOTERS_AT_ONCE = 256
_FETCH_BYTES = 8 << 20
_MIN_COLUMN_FETCH_BYTES = 256 << 10
# Each piece carries its file's footer. This keeps the copies to a small share of the data.
_PIECE_TO_FOOTER = 16


class _Piece(NamedTuple):
    path: str
    footer: pq.FileMetaData
    groups: list[int]
    first_row: int
    rows: int


class ParquetReader(Reader):
    def __init__(self, files: Sequence[File]) -> None:
        with ThreadPoolExecutor(1 if storage.is_local(files[0].path) else _FOOTERS_AT_ONCE) as pool:
            surveys = list(pool.map(_survey, files))
        self.schema = surveys[0][0]
        for file, (schema, _) in zip(files, surveys, strict=True):
            try:
                self.schema = pa.unify_schemas([self.schema, schema], promote_options="permissive")
            except pa.ArrowException as error:
                raise ConfigurationError(
                    f"{file.path} does not have the types of the files before it ({error}). "
                    "Read it in a job of its own."
                ) from None
        for file, (_, bounds) in zip(files, surveys, strict=True):
            for name, column in bounds.items():
                _cast(column, self.schema.field(name), file.path)

    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, _Piece]]:
        _, footer = inspect(file)
        first, stop = 0, count_rows(footer) if limit is None else limit
        for groups in _runs(footer, range(footer.num_row_groups), _PIECE_TO_FOOTER * footer.serialized_size):
            if rows := min(sum(footer.row_group(number).num_rows for number in groups), stop - first):
                yield rows, _Piece(file.path, footer, groups, first, rows)
                first += rows

    def blocks(self, piece: _Piece) -> Iterator[Block]:
        done = 0
        for batch in read_batches(piece.path, piece.footer, piece.groups):
            batch = self._widened(pandas_as_text(batch.slice(0, piece.rows - done)), piece.path)
            yield from Block.from_arrow(batch, piece.path, piece.first_row + done)
            done += batch.num_rows
            if done == piece.rows:
                return
        raise ConfigurationError(f"{piece.path} changed while it was read. Run the job on a copy.")

    def _widened(self, batch: pa.RecordBatch, path: str) -> pa.RecordBatch:
        """The batch with the columns and types of all files together."""
        present = set(batch.schema.names)
        columns = [
            _cast(batch[field.name], field, path)
            if field.name in present
            else pa.nulls(len(batch), field.type)
            for field in self.schema
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


def inspect(file: File) -> tuple[pa.Schema, pq.FileMetaData]:
    """The file's schema and footer. pyarrow alone would fetch 64 KiB, however small the footer is."""
    with storage.open(file.path) as stream:
        tail = _read_before(stream, file.size, _TRAILER_BYTES)
        if tail.endswith(b"PAR1"):
            tail = _read_before(stream, file.size - len(tail), int.from_bytes(tail[:4], "little")) + tail
    try:
        parquet = pq.ParquetFile(pa.BufferReader(tail), **_SPARK_TIMES)
    except (pa.ArrowInvalid, OSError) as error:
        raise ConfigurationError(f"{file.path} is not a whole Parquet file: {error}") from None
    return parquet.schema_arrow, parquet.metadata


def count_rows(footer: pq.FileMetaData) -> int:
    """Some writers leave the footer's own total at 0."""
    return sum(footer.row_group(number).num_rows for number in range(footer.num_row_groups))


def read_batches(
    path: str,
    footer: pq.FileMetaData,
    groups: Sequence[int] | None = None,
    columns: Sequence[str] | None = None,
) -> Iterator[pa.RecordBatch]:
    """Small row groups are fetched together, and a large one a part of each column at a time."""
    part = max(_FETCH_BYTES // max(footer.num_columns, 1), _MIN_COLUMN_FETCH_BYTES)
    with storage.open(path) as stream:
        for run in _runs(footer, range(footer.num_row_groups) if groups is None else groups, _FETCH_BYTES):
            is_small = sum(_stored_bytes(footer.row_group(number)) for number in run) <= 2 * _FETCH_BYTES
            parquet = pq.ParquetFile(
                stream,
                metadata=footer,
                pre_buffer=is_small,
                buffer_size=0 if is_small else part,
                **_SPARK_TIMES,
            )
            yield from parquet.iter_batches(_batch_rows(footer, run), run, columns, use_threads=False)


def _batch_rows(footer: pq.FileMetaData, run: Sequence[int]) -> int:
    """How many rows to decode at once. Repeated values take far more than the footer says, hence the cap."""
    row_bytes = max(group.total_byte_size // max(group.num_rows, 1) for group in map(footer.row_group, run))
    return min(BLOCK_ROWS // 4, block_rows(1, row_bytes))


def _read_before(stream: BinaryIO, end: int, size: int) -> bytes:
    if not 0 < size <= end:
        return b""
    stream.seek(end - size)
    return stream.read(size)


def _runs(footer: pq.FileMetaData, groups: Sequence[int], size: int) -> Iterator[list[int]]:
    """Consecutive row groups that together take at least `size` bytes."""
    return batched(groups, lambda number: _stored_bytes(footer.row_group(number)), size)


def _stored_bytes(group: pq.RowGroupMetaData) -> int:
    return sum(group.column(index).total_compressed_size for index in range(group.num_columns))


def _survey(file: File) -> tuple[pa.Schema, dict[str, pa.Array]]:
    """The file's columns, and the least and greatest value of each 64-bit integer one, if it records them."""
    stored, footer = inspect(file)
    schema = row_schema(pandas_as_text(pa.Table.from_batches([], stored)).schema, file.path)
    integers = {field.name: field.type for field in schema if field.type in (pa.int64(), pa.uint64())}
    bounds = {}
    for index, column in enumerate(footer.schema):
        if column.name == column.path and column.name in integers:
            found = (footer.row_group(n).column(index).statistics for n in range(footer.num_row_groups))
            if ends := [end for each in found if each and each.has_min_max for end in (each.min, each.max)]:
                bounds[column.name] = pa.array([min(ends), max(ends)], integers[column.name])
    return schema, bounds


def _cast(column: pa.Array, field: pa.Field, path: str) -> pa.Array:
    """The column in the type that all files share. Refuses to change a value."""
    try:
        cast = column.cast(field.type)
        if pa.types.is_decimal(column.type) and pa.types.is_floating(field.type):  # Arrow rounds these.
            for exact, rounded in zip(column.to_pylist(), cast.to_pylist(), strict=True):
                if exact is not None and exact != decimal.Decimal(repr(rounded)):
                    raise pa.ArrowInvalid(f"{exact} would become {rounded}")
    except pa.ArrowException as error:
        raise ConfigurationError(
            f'column "{field.name}" is {column.type} in {path}, but other files make it {field.type}, which '
            f"cannot hold its values ({error}). Give it one type in all files, or read them in separate jobs."
        ) from None
    return cast
