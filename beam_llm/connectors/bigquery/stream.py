"""Appends a stream by inserts, and keeps the rows that BigQuery refuses in a table beside the output.

Beam's own inserts treat a spent quota or a lost permission as the rows' fault, and measure a request
in Python's memory and not on the wire, so this calls Google's client itself.
"""

import datetime
import json
import uuid
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows
from google.api_core.exceptions import BadRequest, NotFound, ServiceUnavailable
from google.api_core.retry import Retry, if_exception_type
from google.cloud import bigquery

from beam_llm.connectors.base import Write
from beam_llm.connectors.bigquery.errors import explained
from beam_llm.connectors.bigquery.names import parse_table, table_id
from beam_llm.connectors.bigquery.staging import plan_staging
from beam_llm.connectors.bigquery.values import encode_record, fit_bigquery
from beam_llm.connectors.streams import StreamSink, too_large
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.row import Row

# A request holds 10 MB. The rest is for an error that is added after the fit, and for insert ids.
MAX_ROW_BYTES = 9_000_000
_REQUEST_ROWS = 500
_REQUEST_TIMEOUT_SECS = 120
_REASON_CHARS = 2000
# A row that is kept as text is escaped again, which at worst doubles it.
_KEPT_CHARS = MAX_ROW_BYTES // 2
_REFUSED_SCHEMA = pa.schema(
    {"refused_at": pa.timestamp("us", "UTC"), "reason": pa.string(), "row_json": pa.string()}
)
# For a few minutes, a new table may be unknown to the servers that take inserts.
_RETRY = Retry(if_exception_type(NotFound, ServiceUnavailable), initial=0.2, timeout=600)

Inserts = dict[str, dict[str, Any]]
"""Records by insert id."""


class BigQueryStream(StreamSink):
    """A table and its `_refused` twin, which are created at launch if need be. Their dataset must exist."""

    def __init__(self, table: str, project: str | None = None) -> None:
        self._table = parse_table(table)
        self.name = table_id(self._table)
        self._refused = parse_table(f"{self.name}_refused")
        self._project = project or self._table.project

    def client(self) -> bigquery.Client:
        return bigquery.Client(self._project)

    def prepare(self, write: Write) -> None:
        writes = {self._table: write, self._refused: Write(_REFUSED_SCHEMA, "append", "", write.attempt)}
        with explained(f"write to {self.name}"), self.client() as client:
            client.get_dataset(bigquery.DatasetReference(self._table.project, self._table.dataset_id))
            missing = []
            for reference, each in writes.items():
                try:
                    plan_staging(reference, client.get_table(reference), each)
                except NotFound:
                    plan = plan_staging(reference, None, each).to_api_repr()
                    missing.append(plan | {"tableReference": reference.to_api_repr()})
            for plan in missing:
                client.create_table(bigquery.Table.from_api_repr(plan), exists_ok=True)

    def fit(self, values: dict[str, Any], write: Write) -> dict[str, str]:
        reasons = fit_bigquery(values, write.schema)
        record = encode_record(values, write.schema, json_as_text=True)
        sizes = {name: _wire_bytes({name: cell}) for name, cell in record.items()}
        reasons |= too_large(sizes, MAX_ROW_BYTES, "a BigQuery insert")
        values.update(dict.fromkeys(reasons))
        return reasons

    def append(self, write: Write) -> beam.PTransform:
        # A retried insert has the same ids, by which BigQuery drops repeats, and asks the model nothing.
        return (
            "Encode" >> beam.Map(_with_insert_id, write)
            | "FixIds" >> beam.Reshuffle()
            | "Insert" >> beam.ParDo(_Insert(self))
        )

    def insert(self, client: bigquery.Client, inserts: Inserts) -> list[str]:
        """Inserts the rows, and keeps those that are refused. Gives the reason for each of those."""
        reasons = _insert(client, self._table, inserts)
        now = datetime.datetime.now(datetime.UTC).isoformat(" ")
        kept = {
            key: {"refused_at": now, "reason": reason, "row_json": json.dumps(inserts[key])[:_KEPT_CHARS]}
            for key, reason in reasons.items()
        }
        for reason in _insert(client, self._refused, kept).values():
            raise ConfigurationError(
                f"{table_id(self._refused)} cannot keep a refused row: {reason}. "
                f"Give it back its columns ({', '.join(_REFUSED_SCHEMA.names)})."
            )
        return list(reasons.values())


class _Insert(beam.DoFn):
    def __init__(self, sink: BigQueryStream) -> None:
        self._sink = sink

    def setup(self) -> None:
        self._client = self._sink.client()

    def start_bundle(self) -> None:
        self._waiting: Inserts = {}
        self._bytes = 0

    def process(self, insert: tuple[str, bytes]) -> Iterator[Any]:
        self._waiting[insert[0]] = json.loads(insert[1])
        self._bytes += len(insert[1])
        if len(self._waiting) == _REQUEST_ROWS or self._bytes >= MAX_ROW_BYTES:
            yield from self.finish_bundle()

    def finish_bundle(self) -> Iterator[Any]:
        inserts = self._waiting
        self.start_bundle()
        yield from map(
            GlobalWindows.windowed_value_at_end_of_window, self._sink.insert(self._client, inserts)
        )

    def teardown(self) -> None:
        self._client.close()


def _with_insert_id(row: Row, write: Write) -> tuple[str, bytes]:
    return uuid.uuid4().hex, json.dumps(encode_record(row.values, write.schema, json_as_text=True)).encode()


def _wire_bytes(value: Any) -> int:
    """Google's client escapes all that is not ASCII."""
    return len(json.dumps(value))


def _insert(client: bigquery.Client, table: bigquery.TableReference, inserts: Inserts) -> dict[str, str]:
    """The reason for each row that is refused, by id. A failure that is no row's fault is raised."""
    if not inserts:
        return {}
    if len(inserts) == 1 or _wire_bytes(inserts) < MAX_ROW_BYTES:
        try:
            return _request(client, table, inserts)
        except BadRequest as error:  # It does not say which row is at fault.
            if len(inserts) == 1:
                return dict.fromkeys(inserts, error.message[:_REASON_CHARS])
    pairs, middle = list(inserts.items()), len(inserts) // 2
    return _insert(client, table, dict(pairs[:middle])) | _insert(client, table, dict(pairs[middle:]))


def _request(client: bigquery.Client, table: bigquery.TableReference, inserts: Inserts) -> dict[str, str]:
    refused: dict[str, str] = {}
    ids = list(inserts)

    @_RETRY
    def send() -> None:
        sent = list(ids)
        failures = client.insert_rows_json(
            table, [inserts[key] for key in sent], sent, skip_invalid_rows=True, timeout=_REQUEST_TIMEOUT_SECS
        )
        ids.clear()
        for failure in failures:
            key = sent[failure["index"]]
            if invalid := [error for error in failure["errors"] if error.get("reason") == "invalid"]:
                words = (": ".join(filter(None, map(e.get, ("location", "message")))) for e in invalid)
                refused[key] = "; ".join(words)[:_REASON_CHARS]
            else:
                ids.append(key)
        if ids:
            raise ServiceUnavailable(f"{len(ids)} rows were not inserted: {str(failures)[:_REASON_CHARS]}")

    send()
    return refused
