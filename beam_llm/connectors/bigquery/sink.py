"""Loads rows into a staging table, then commits them with one job: a copy, or a MERGE."""

import contextlib
import datetime
import hashlib
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import apache_beam as beam
from google.api_core.exceptions import Conflict, GoogleAPICallError, NotFound
from google.cloud import bigquery

from beam_llm.connectors.base import Sink, Staged, StoredRows, Write
from beam_llm.connectors.bigquery.errors import explained
from beam_llm.connectors.bigquery.merge import merge_statement
from beam_llm.connectors.bigquery.names import parse_table, table_id
from beam_llm.connectors.bigquery.policies import refuse_to_drop_policies
from beam_llm.connectors.bigquery.source import BigQueryColumns
from beam_llm.connectors.bigquery.staging import new_fields, plan_staging, staging_name
from beam_llm.connectors.bigquery.values import encode_record, fit_bigquery
from beam_llm.core import storage
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, JobError

# A day more than the longest batch job that Dataflow allows.
_STAGING_LIFE = datetime.timedelta(days=11)
# A merge copies only to create the table.
_DISPOSITIONS = {"append": "WRITE_APPEND", "overwrite": "WRITE_TRUNCATE", "merge": "WRITE_EMPTY"}


class BigQuerySink(Sink):
    """A table, which the commit creates if there is none. Its dataset must exist.

    `project` runs the jobs, and is the table's own unless given. Files wait in `temp_location`.
    """

    holds_any_arrow_value = False

    def __init__(self, table: str, *, project: str | None = None, temp_location: str | None = None) -> None:
        self._table = parse_table(table)
        self.name = table_id(self._table)
        self._project = project or self._table.project
        if not re.match(r"gs://[^/]", temp_location or ""):
            raise ConfigurationError(
                f"BigQuery loads {self.name} from files on GCS. Give --temp_location gs://BUCKET/FOLDER."
            )
        self._temp_location = str(temp_location).rstrip("/")

    def _client(self) -> bigquery.Client:
        return bigquery.Client(self._project)

    def _temp_folder(self, write: Write) -> str:
        return f"{self._temp_location}/beam-llm-load-{write.attempt}"

    def _region(self, client: bigquery.Client) -> str:
        return client.get_dataset(
            bigquery.DatasetReference(self._table.project, self._table.dataset_id)
        ).location

    def _existing(self, client: bigquery.Client) -> bigquery.Table | None:
        try:
            return client.get_table(self._table)
        except NotFound:
            return None

    def check(self, write: Write) -> None:
        """Makes and drops the staging table, so that BigQuery itself judges the schema and our rights."""
        with explained(f"write to {self.name}"), self._client() as client:
            region, staging, query = self._region(client), self.create_staging(write), "SELECT 1"
            try:
                if (
                    write.merge
                    and (table := self._existing(client))
                    and not new_fields(table, staging.schema)
                ):
                    query = merge_statement(table, staging, write)
                client.query(query, bigquery.QueryJobConfig(dry_run=True), location=region)
            finally:
                client.delete_table(staging)
            self._check_policies(client, write)
        with storage.explained(f"write to --temp_location {self._temp_location}"):
            storage.check_writable(f"{self._temp_folder(write)}/probe")

    def version(self) -> str:
        with explained(f"read {self.name}"), self._client() as client:
            table = self._existing(client)
        return "" if table is None else f"{table.created} {table.modified} {table.num_rows}"

    def _check_policies(self, client: bigquery.Client, write: Write) -> None:
        if write.operation == "overwrite" and self._existing(client):
            refuse_to_drop_policies(client, self._table)

    def has_rows(self) -> bool:
        with explained(f"read {self.name}"), self._client() as client:
            table = self._existing(client)
            if table is None or table.table_type != "TABLE":
                return False
            return bool(table.num_rows or table.streaming_buffer)

    def stored(self, columns: Sequence[str]) -> StoredRows | None:
        return StoredRows(BigQueryColumns(self.name, columns, self._project)) if self.has_rows() else None

    def replaces(self, place: str) -> bool:
        return place == self.name

    def fit(self, values: dict[str, Any], write: Write) -> dict[str, str]:
        return fit_bigquery(values, write.schema)

    def stage(self, write: Write) -> beam.PTransform:
        load = beam.io.WriteToBigQuery(
            table_id(staging_name(self._table, write)),
            method="FILE_LOADS",
            create_disposition="CREATE_NEVER",
            write_disposition="WRITE_APPEND",
            custom_gcs_temp_location=self._temp_folder(write),
            load_job_project_id=self._project,
        )
        return _Stage(self, write, load)

    def create_staging(self, write: Write) -> bigquery.Table:
        with self._client() as client:
            staging = plan_staging(self._table, self._existing(client), write)
            staging.expires = _expiry()
            return client.create_table(staging, exists_ok=True)

    def count_staged(self, write: Write) -> Staged:
        with self._client() as client:
            staging = client.get_table(staging_name(self._table, write))
        return Staged(staging.num_rows or 0, table_id(staging.reference))

    def is_committed(self, write: Write) -> bool:
        with explained(f"read {self.name}"), self._client() as client:
            return self._next_job_id(client, self._region(client), write) is None

    def commit(self, staged: Sequence[Staged], write: Write) -> None:
        """Runs a job named after the token. BigQuery never runs two jobs of one name."""
        with self._client() as client:
            if write.is_idle(staged) and self._existing(client):
                return
            location = self._region(client)
            if job_id := self._next_job_id(client, location, write):
                self._run_job(client, job_id, location, sum(part.rows for part in staged), write)
            else:
                self.warn_committed(write)

    def _next_job_id(self, client: bigquery.Client, location: str, write: Write) -> str | None:
        """None if the token has committed. A job that failed keeps its name too, so names are numbered."""
        digest = hashlib.sha256(f"{self.name}\n{write.token}".encode(errors="surrogatepass")).hexdigest()
        for number in itertools.count():
            job_id = f"beam_llm_commit_{digest[:40]}_{number}"
            try:
                earlier = client.get_job(job_id, location=location)
            except NotFound:
                return job_id
            if _failure(earlier) is None:
                break
        return None

    def _run_job(self, client: bigquery.Client, job_id: str, location: str, rows: int, write: Write) -> None:
        staging = self.create_staging(write)
        if (staging.num_rows or 0) != rows:
            raise JobError(
                f"the staging table {table_id(staging.reference)} has {staging.num_rows} rows, not {rows}. "
                "Run the job again."
            )
        if write.merge and (table := self._existing(client)):
            failure = _merge(client, job_id, location, table, staging, write)
        elif write.merge and write.merge.only_errors:
            raise JobError(f"{self.name} was deleted during the job, so it has no error rows to replace.")
        else:
            failure = self._copy(client, job_id, location, staging, write)
        if failure is not None:
            raise JobError(f"cannot commit to {self.name}: {failure} (BigQuery job {job_id})")

    def _copy(
        self, client: bigquery.Client, job_id: str, location: str, staging: bigquery.Table, write: Write
    ) -> str | None:
        self._check_policies(client, write)  # One may have been added during the job.
        config = bigquery.CopyJobConfig(write_disposition=_DISPOSITIONS[write.operation])
        if staging.encryption_configuration:
            config.destination_encryption_configuration = staging.encryption_configuration
        # A copy must have no expiry to hand on to the destination.
        _set_expiry(client, staging, None)
        try:
            job: Any = client.copy_table(staging, self._table, job_id, location=location, job_config=config)
        except Conflict:
            job = client.get_job(job_id, location=location)
        failure = _failure(job)
        with contextlib.suppress(GoogleAPICallError):
            _set_expiry(client, staging, _expiry())
        return failure

    def clean_up(self, write: Write) -> None:
        with self._client() as client:
            client.delete_table(staging_name(self._table, write), not_found_ok=True)
        storage.remove_folder(self._temp_folder(write))


class _Stage(beam.PTransform):
    """Gives one `Staged`, with the count that BigQuery reports once every load has ended."""

    def __init__(self, sink: BigQuerySink, write: Write, load: beam.PTransform) -> None:
        super().__init__("StageInBigQuery")
        self._sink, self._write, self._load = sink, write, load

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        created = rows.pipeline | "Start" >> beam.Impulse() | beam.Map(_create, self._sink, self._write)
        jobs = (
            rows | beam.FlatMap(_encode, self._write, beam.pvalue.AsSingleton(created)) | "Load" >> self._load
        )
        return created | beam.Map(
            _count,
            self._sink,
            self._write,
            beam.pvalue.AsList(jobs.destination_load_jobid_pairs),
            beam.pvalue.AsList(jobs.destination_copy_jobid_pairs),
        )


def _create(_: bytes, sink: BigQuerySink, write: Write) -> bool:
    sink.create_staging(write)
    return True


def _encode(block: Block, write: Write, _after_creation: bool) -> Iterable[dict[str, Any]]:
    return (encode_record(values, write.schema) for values in block.values())


def _count(_: bool, sink: BigQuerySink, write: Write, *_after_jobs: Iterable[Any]) -> Staged:
    return sink.count_staged(write)


def _merge(
    client: bigquery.Client,
    job_id: str,
    location: str,
    table: bigquery.Table,
    staging: bigquery.Table,
    write: Write,
) -> str | None:
    if added := new_fields(table, staging.schema):
        table.schema = [*table.schema, *added]
        table = client.update_table(table, ["schema"])
    statement = merge_statement(table, staging, write)
    try:
        return _failure(client.query(statement, job_id=job_id, location=location, job_retry=None))
    except Conflict:
        return _failure(client.get_job(job_id, location=location))


def _expiry() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC) + _STAGING_LIFE


def _set_expiry(client: bigquery.Client, table: bigquery.Table, when: datetime.datetime | None) -> None:
    change = bigquery.Table(table.reference)
    change.expires = when
    client.update_table(change, ["expires"])


def _failure(job: Any) -> str | None:
    """Waits for the job, and gives its error if it failed. An error in asking is raised."""
    try:
        job.result()
    except GoogleAPICallError:
        if not job.error_result:
            raise
    return job.error_result.get("message", "") if job.error_result else None
