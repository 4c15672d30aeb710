"""Reads Parquet, a row group at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from beam_llm.connectors.files.reader import Reader
from beam_llm.core import storage
from beam_llm.core.arrow import row_schema
from beam_llm.core.block import BLOCK_ROWS, Block, block_rows
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.storage import File

# As nanoseconds, the default, an INT96 date such as 9999-12-31 would wrap round to a wrong one.
_SPARK_TIMES = {"coerce_int96_timestamp_unit": "us"}


class _Group(NamedTuple):
    path: str
    number: int
    first_row: int
    rows: int


class ParquetReader(Reader):
    def __init__(self, files: Sequence[File]) -> None:
        with ThreadPoolExecutor(16) as pool:
            schemas = list(pool.map(lambda file: row_schema(inspect(file)[0], file.path), files))
        self.schema = schemas[0]
        for file, schema in zip(files, schemas, strict=True):
            try:
                self.schema = pa.unify_schemas([self.schema, schema], promote_options="permissive")
            except pa.ArrowException as error:
                raise ConfigurationError(
                    f"{file.path} does not have the types of the files before it ({error}). "
                    "Read it in a job of its own."
                ) from None

    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, _Group]]:
        _, footer = inspect(file)
        first, stop = 0, footer.num_rows if limit is None else limit
        for number in range(footer.num_row_groups):
            if rows := min(footer.row_group(number).num_rows, stop - first):
                yield rows, _Group(file.path, number, first, rows)
                first += rows

    def blocks(self, piece: _Group) -> Iterator[Block]:
        done = 0
        with storage.open(piece.path) as stream:
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, **_SPARK_TIMES)
            for batch in parquet.iter_batches(batch_rows(parquet), [piece.number], use_threads=False):
                batch = self._widened(batch.slice(0, piece.rows - done))
                yield from Block.from_arrow(batch, piece.path, piece.first_row + done)
                done += batch.num_rows
                if done == piece.rows:
                    return
        raise ConfigurationError(f"{piece.path} changed while it was read. Run the job on a copy.")

    def _widened(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The batch with the columns and types of all files together."""
        present = set(batch.schema.names)
        columns = [
            batch[field.name] if field.name in present else pa.nulls(batch.num_rows, field.type)
            for field in self.schema
        ]
        return pa.RecordBatch.from_arrays(columns, names=self.schema.names).cast(self.schema)


def batch_rows(parquet: pq.ParquetFile) -> int:
    """How many rows to decode at once. Repeated values take far more than the footer says, hence the cap."""
    groups = map(parquet.metadata.row_group, range(min(parquet.num_row_groups, 8)))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    return min(BLOCK_ROWS // 4, block_rows(1, row_bytes))


def inspect(file: File) -> tuple[pa.Schema, pq.FileMetaData]:
    """What the file's footer says."""
    try:
        with storage.open(file.path) as stream:
            parquet = pq.ParquetFile(stream, **_SPARK_TIMES)
            return parquet.schema_arrow, parquet.metadata
    except pa.ArrowInvalid as error:
        raise ConfigurationError(f"{file.path} is not a whole Parquet file: {error}") from None
