"""Reads a table or a query's result through the Storage Read API, a stream at a time."""

import datetime
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
from google.api_core.exceptions import ClientError, TooManyRequests
from google.cloud import bigquery
from google.cloud.bigquery_storage_v1.client import BigQueryReadClient
from google.cloud.bigquery_storage_v1.types.stream import DataFormat, ReadSession

from beam_llm.connectors.base import Source
from beam_llm.connectors.bigquery.errors import explained
from beam_llm.connectors.bigquery.names import parse_table, table_id
from beam_llm.connectors.bigquery.schema import to_arrow_schema
from beam_llm.core import progress
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError

# The Storage Read API reads nothing else. A view or an external table goes through a query.
_STORED_TYPES = ("TABLE", "SNAPSHOT")


class BigQuerySource(Source):
    """A table as it is at launch, or a query, which is only dry-run at launch and runs in the pipeline.

    `project` pays for the reading. `temp_location` is taken as `BigQuerySink` takes it, but reading
    writes no files. With a `limit`, the table will be read through a query.
    """

    def __init__(
        self,
        table: str | None = None,
        *,
        query: str | None = None,
        project: str | None = None,
        temp_location: str | None = None,
        limit: int | None = None,
    ) -> None:
        self._snapshot: tuple[bigquery.TableReference, datetime.datetime] | None = None
        self._rows: int | None = None
        if table is not None and query is None:
            self._open_table(parse_table(table), project, limit)
        elif query is not None and table is None:
            self._open_query(query, project)
        else:
            raise ConfigurationError("give either a BigQuery table or input_query.")

    def _open_table(self, reference: bigquery.TableReference, project: str | None, limit: int | None) -> None:
        self.name = table_id(reference)
        self._project = project or reference.project
        self._query = f"SELECT * FROM `{reference}`"
        with explained(f"read {self.name}"), bigquery.Client(self._project) as client:
            table = client.get_table(reference)
            if table.require_partition_filter:
                raise self._needs_query("it requires a partition filter", " WHERE ...")
            if limit or table.table_type not in _STORED_TYPES:
                self._dry_run(client)
            if table.table_type not in _STORED_TYPES:
                self._places.append(self.name)
                return
        self.schema = self._table_schema(table)
        self._places: list[str] = [self.name]
        self._rows = table.num_rows
        # This machine's clock may be behind BigQuery's.
        now = datetime.datetime.now(datetime.UTC)
        self._snapshot = reference, max(now, table.modified or now)
        if not limit:
            self._try_session(reference)

    def _table_schema(self, table: bigquery.Table) -> pa.Schema:
        return to_arrow_schema(table.schema)

    def _try_session(self, table: bigquery.TableReference) -> None:
        """A table's metadata does not tell whether its rows can be read. An unread session is free."""
        options = ReadSession(table=table.to_bqstorage(), data_format=DataFormat.ARROW)
        with explained(f"read {self.name}"):
            try:
                self._session(options, max_stream_count=1)
            except ClientError as error:
                if re.search(r"(?i)row.(level|access)", error.message):
                    raise self._needs_query(error.message.rstrip(".")) from error
                # Workers may have the permission that this account lacks.
                if not isinstance(error, TooManyRequests) and "readsessions.create" not in error.message:
                    raise
                progress.warn(f"Could not check that {self.name} can be read: {error.message}")

    def _needs_query(self, cause: str, condition: str = "") -> ConfigurationError:
        return ConfigurationError(
            f"cannot read {self.name} as a table: {cause}. Give input_query, as in: {self._query}{condition}"
        )

    def _session(self, options: ReadSession, max_stream_count: int = 0) -> ReadSession:
        with BigQueryReadClient() as reader:
            return reader.create_read_session(
                parent=f"projects/{self._project}", read_session=options, max_stream_count=max_stream_count
            )

    def _open_query(self, query: str, project: str | None) -> None:
        self.name = "input_query"
        self._query = _one_statement(query)
        with explained("run input_query"), bigquery.Client(project) as client:
            self._project = client.project
            self._dry_run(client)

    def _dry_run(self, client: bigquery.Client) -> None:
        job = client.query(self._query, bigquery.QueryJobConfig(dry_run=True, use_query_cache=False))
        if job.statement_type != "SELECT":
            raise ConfigurationError(f"input_query must be one SELECT statement, not {job.statement_type}.")
        self.schema = to_arrow_schema(job.schema or ())
        self._places = [table_id(table) for table in job.referenced_tables]

    def identity(self) -> str:
        return self._query

    def places(self) -> Sequence[str]:
        return self._places

    def estimate_rows(self, row_bytes: float) -> int | None:
        return self._rows

    def splits(self, limit: int | None) -> Iterator[tuple[str, bytes]]:
        """Each stream's name, and the Arrow schema in which it is sent. A session lasts only six hours."""
        options = ReadSession(data_format=DataFormat.ARROW)
        if self._snapshot is not None and limit is None:
            table, time = self._snapshot
            options.table_modifiers = ReadSession.TableModifiers(snapshot_time=time)
        else:
            table = self._run_query(limit)
        options.table = table.to_bqstorage()
        session = self._session(options)
        for stream in session.streams:
            yield stream.name, session.arrow_schema.serialized_schema

    def _run_query(self, limit: int | None) -> bigquery.TableReference:
        """The table in which BigQuery keeps the result for a day."""
        query = self._query
        if limit is not None:
            # A bare LIMIT may pick other rows every time.
            query = (
                f"SELECT * FROM (\n{query}\n) AS beam_llm_row "
                f"ORDER BY FARM_FINGERPRINT(TO_JSON_STRING(beam_llm_row)) LIMIT {limit:d}"
            )
        with bigquery.Client(self._project) as client:
            job = client.query(query)
            job.result(max_results=0)
        return job.destination

    def read_split(self, split: tuple[str, bytes]) -> Iterator[Block]:
        stream, wire_schema = split
        schema = pa.ipc.read_schema(pa.py_buffer(wire_schema))
        with BigQueryReadClient() as reader:
            # This client takes a name and reconnects. mypy sees the generated one's signature.
            for response in reader.read_rows(stream):  # type: ignore[arg-type]
                if not response.row_count:
                    continue
                batch = pa.ipc.read_record_batch(response.arrow_record_batch.serialized_record_batch, schema)
                yield from Block.from_arrow(batch.select(self.schema.names).cast(self.schema), self.name)


class BigQueryColumns(BigQuerySource):
    """Those of `columns` that an output has, under these names whatever their case there."""

    def __init__(self, table: str, columns: Sequence[str], project: str) -> None:
        self._names = {name.lower(): name for name in columns}
        super().__init__(table, project=project)

    def _table_schema(self, table: bigquery.Table) -> pa.Schema:
        return to_arrow_schema([field for field in table.schema if field.name.lower() in self._names])

    def _session(self, options: ReadSession, max_stream_count: int = 0) -> ReadSession:
        options.read_options = ReadSession.TableReadOptions(selected_fields=self.schema.names)
        return super()._session(options, max_stream_count)

    def _needs_query(self, cause: str, condition: str = "") -> ConfigurationError:
        return ConfigurationError(f"cannot read the keys that {self.name} already has: {cause}.")

    def read_split(self, split: tuple[str, bytes]) -> Iterator[Block]:
        for block in super().read_split(split):
            yield replace(block, arrays={self._names[n.lower()]: array for n, array in block.arrays.items()})


def _one_statement(query: str) -> str:
    """The query without a final semicolon, so that it can stand inside another."""
    from sqlglot import TokenType, tokenize
    from sqlglot.errors import TokenError

    try:
        tokens = tokenize(query, "bigquery")
    except TokenError:
        return query  # The dry run explains it better.
    while tokens and tokens[-1].token_type == TokenType.SEMICOLON:
        query = query[: tokens.pop().start]
    if not tokens or any(token.token_type == TokenType.SEMICOLON for token in tokens):
        raise ConfigurationError("input_query must be one SELECT statement.")
    return query
