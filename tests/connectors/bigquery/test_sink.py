import dataclasses
import datetime as dt
import json

import pyarrow as pa
import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from google.cloud.bigquery import Client, LoadJobConfig, SchemaField, Table, TimePartitioning

from beam_llm.connectors.base import Staged
from beam_llm.connectors.bigquery import BigQuerySink
from beam_llm.connectors.bigquery.values import encode_record
from beam_llm.connectors.merge import Answer, Merge
from beam_llm.core.errors import ConfigurationError, JobError
from tests.connectors.support import as_on_a_worker, by_id, new_write, stage

SCHEMA = pa.schema({"id": pa.int64(), "day": pa.date32()})
DAY = dt.date(2024, 2, 29)


def numbered(start, stop):
    return [{"id": number, "day": DAY} for number in range(start, stop)]


@pytest.fixture
def sink(bigquery, gcs):
    return as_on_a_worker(BigQuerySink(bigquery.location("out"), temp_location=gcs))


@pytest.fixture
def load(bigquery, gcs, sink):
    """Stages rows with Google's own client, which is quicker than a pipeline."""

    def run(write, rows):
        sink.check(write)
        staging = sink.create_staging(write)
        with FileSystems.create(uri := f"{gcs}/{write.attempt}.jsonl") as file:
            file.write("\n".join(json.dumps(encode_record(row, write.schema)) for row in rows).encode())
        config = LoadJobConfig(source_format="NEWLINE_DELIMITED_JSON")
        bigquery.client.load_table_from_uri(uri, staging, job_config=config).result()
        return [sink.count_staged(write)]

    return run


@pytest.fixture
def put(sink, load):
    def run(write, rows):
        sink.commit(load(write, rows), write)
        sink.clean_up(write)

    return run


def tables(bigquery):
    return [table.table_id for table in bigquery.client.list_tables(bigquery.dataset)]


def test_rows_appear_only_at_the_commit_and_nothing_is_left_behind(bigquery, gcs, sink):
    write = new_write(SCHEMA, partition_by=("day",))
    sink.check(write)
    assert tables(bigquery) == []

    staged = stage(sink, write, numbered(0, 40), workers=16)
    assert [part.rows for part in staged] == [40]
    assert not sink.has_rows()

    sink.commit(staged, write)
    sink.clean_up(write)
    assert sink.has_rows()
    assert by_id(bigquery.rows("out")) == numbered(0, 40)
    assert bigquery.client.get_table(bigquery.table_id("out")).time_partitioning.field == "day"
    assert tables(bigquery) == ["out"]
    assert FileSystems.match([f"{gcs}/**"])[0].metadata_list == []


def test_a_runner_that_runs_every_bundle_twice_stages_every_row_once(bigquery, sink):
    write = new_write(SCHEMA)
    # The repeat is collected too.
    [*_, staged] = stage(sink, write, numbered(0, 3), runner=FnApiRunner(bundle_repeat=1))
    sink.commit([staged], write)

    assert by_id(bigquery.rows("out")) == numbered(0, 3)


def test_an_overwrite_with_no_rows_empties_the_table(bigquery, sink, put):
    put(new_write(SCHEMA), numbered(0, 2))
    write = new_write(SCHEMA, "overwrite")
    sink.commit(stage(sink, write, []), write)

    assert bigquery.rows("out") == []
    assert not sink.has_rows()


def test_a_commit_of_nothing_creates_the_table(bigquery, sink):
    sink.commit([], new_write(SCHEMA))

    assert bigquery.rows("out") == []


def test_a_job_that_never_commits_leaves_the_table_as_it_was(bigquery, sink, load, put):
    put(new_write(SCHEMA), numbered(0, 2))
    write = new_write(SCHEMA, "overwrite")
    load(write, numbered(2, 5))
    sink.clean_up(write)
    sink.clean_up(write)

    assert (tables(bigquery), by_id(bigquery.rows("out"))) == (["out"], numbered(0, 2))


def test_an_append_may_leave_columns_out_and_an_overwrite_replaces_them(bigquery, put):
    put(new_write(SCHEMA), numbered(0, 1))
    put(new_write(pa.schema({"ID": pa.int32()})), [{"ID": 1}])
    assert by_id(bigquery.rows("out")) == [{"id": 0, "day": DAY}, {"id": 1, "day": None}]

    put(new_write(pa.schema({"text": pa.string()}), "overwrite"), [{"text": "new"}])
    assert bigquery.rows("out") == [{"text": "new"}]


def test_a_token_never_commits_twice(bigquery, sink, load, put):
    write = new_write(SCHEMA, token="nightly `run` 7/é\udc80")
    staged = load(write, numbered(0, 3))
    sink.commit(staged, write)
    sink.clean_up(write)
    sink.commit(staged, write)
    put(dataclasses.replace(write, attempt="abc123"), numbered(0, 3))
    assert by_id(bigquery.rows("out")) == numbered(0, 3)

    put(new_write(SCHEMA), numbered(3, 4))
    assert by_id(bigquery.rows("out")) == numbered(0, 4)


def test_a_twin_of_the_commit_step_wins_the_race(bigquery, sink, load, monkeypatch):
    write = new_write(SCHEMA)
    staged = load(write, numbered(0, 3))
    copy = Client.copy_table

    def copy_twice(*args, **kwargs):
        copy(*args, **kwargs).result()
        return copy(*args, **kwargs)

    monkeypatch.setattr(Client, "copy_table", copy_twice)
    sink.commit(staged, write)

    assert by_id(bigquery.rows("out")) == numbered(0, 3)


def test_a_failed_job_does_not_use_up_the_token(bigquery, sink, load, monkeypatch):
    write = new_write(SCHEMA)
    staged = load(write, numbered(0, 3))

    def fail_under_the_same_name(client, source, destination, job_id, **options):
        return client.query("SELECT ERROR('out of quota')", job_id=job_id, job_retry=None)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "copy_table", fail_under_the_same_name)
        with pytest.raises(JobError, match="out of quota"):
            sink.commit(staged, write)
    assert "out" not in tables(bigquery)
    assert not sink.is_committed(write)
    sink.commit(staged, write)

    assert sink.is_committed(write)
    assert not sink.is_committed(new_write(SCHEMA))
    assert by_id(bigquery.rows("out")) == numbered(0, 3)


def test_a_staging_table_that_has_gone_is_not_committed_as_empty(bigquery, sink, put):
    put(new_write(SCHEMA), numbered(0, 2))

    with pytest.raises(JobError, match="has 0 rows, not 3"):
        sink.commit([Staged(3, "")], new_write(SCHEMA, "overwrite"))
    assert by_id(bigquery.rows("out")) == numbered(0, 2)


def test_the_staging_table_expires_but_hands_no_expiry_to_the_destination(sink, monkeypatch):
    """The emulator forgets expiry, so this reads the requests."""
    call, requests = Client._call_api, []

    def record(client, *args, **kwargs):
        if kwargs.get("method") in ("POST", "PATCH"):
            body = kwargs["data"]
            requests.append("copy" if "jobReference" in body else body["expirationTime"] is not None)
        return call(client, *args, **kwargs)

    monkeypatch.setattr(Client, "_call_api", record)
    sink.commit([], new_write(SCHEMA))

    assert requests == [True, False, "copy", True]


@pytest.fixture
def partitioned(bigquery):
    table = Table(bigquery.table_id("out"), [SchemaField("id", "INTEGER"), SchemaField("day", "DATE")])
    table.time_partitioning, table.clustering_fields = TimePartitioning("MONTH", "day"), ["id"]
    bigquery.client.create_table(table)


@pytest.mark.parametrize("operation", ["append", "overwrite"])
def test_staging_is_laid_out_as_the_destination_is(sink, partitioned, operation):
    staging = sink.create_staging(new_write(SCHEMA, operation))

    assert (staging.time_partitioning.type_, staging.clustering_fields) == ("MONTH", ["id"])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (new_write(pa.schema({"id": pa.string()})), '"id" is INTEGER, not STRING'),
        (new_write(pa.schema({"id": pa.int64()}), "overwrite"), 'clustered by "day"'),
        (new_write(SCHEMA, partition_by=("id",)), "one date or timestamp column"),
        (new_write(SCHEMA, partition_by=("day", "id")), "one date or timestamp column"),
        (new_write(SCHEMA, partition_by=("dya",)), 'Did you mean "day"'),
        (
            new_write(pa.schema({"at": pa.timestamp("us")}), "overwrite", partition_by=("at",)),
            "not partitioned by",
        ),
    ],
)
def test_a_write_that_the_table_cannot_take_is_refused(sink, partitioned, write, message):
    with pytest.raises(ConfigurationError, match=message):
        sink.check(write)


def test_a_view_a_missing_dataset_and_a_missing_bucket_are_refused(bigquery, gcs, sink):
    bigquery.client.query(f"CREATE VIEW `{bigquery.table_id('out')}` AS SELECT 1 AS id").result()

    with pytest.raises(ConfigurationError, match="of type VIEW"):
        sink.check(new_write(SCHEMA))
    with pytest.raises(ConfigurationError, match="A dataset is never created"):
        BigQuerySink(f"{bigquery.project}:nope.out", temp_location=gcs).check(new_write(SCHEMA))
    with pytest.raises(ConfigurationError, match="--temp_location gs://no-such-bucket"):
        BigQuerySink(bigquery.location("new"), temp_location="gs://no-such-bucket").check(new_write(SCHEMA))


@pytest.mark.parametrize("temp_location", [None, "/tmp/local", "gs://"])
def test_temp_location_must_be_on_gcs(temp_location):
    with pytest.raises(ConfigurationError, match="--temp_location"):
        BigQuerySink("my-proj:ds.out", temp_location=temp_location)


def test_a_merge_and_a_retry_keep_good_answers_and_other_columns(bigquery, sink, put, checked_requests):
    """Row 1 is there twice, and the table lacks the fingerprints and spells its key in another case."""
    answer = Answer("out", ("out", "out_error", "out_fingerprint"))
    columns = {"out": pa.list_(pa.int64()), "out_error": pa.string()}
    schema = pa.schema({"id": pa.int64(), **columns, "out_fingerprint": pa.string()})

    def merge(rows, only_errors=False):
        write = dataclasses.replace(new_write(schema, "merge"), merge=Merge(("id",), (answer,), only_errors))
        put(write, rows)
        assert sink.is_committed(write)
        return sorted(
            (row["ID"], row["out"] or None, row["out_error"], row["note"]) for row in bigquery.rows("out")
        )

    stored = [(0, [0], None, "a"), (1, None, "old", "b"), (1, [1], None, "c"), (2, None, None, "d")]
    old = pa.schema({"ID": pa.int64(), **columns, "note": pa.string()})
    put(new_write(old), [dict(zip(old.names, row, strict=True)) for row in stored])
    failed = [{"id": key, "out_error": "new"} for key in (1, 2, 3)]

    assert merge([{"id": 0, "out": [7]}, *failed]) == [
        *((0, [7], None, "a"), (1, [1], None, "c")),
        *((2, None, "new", "d"), (3, None, "new", None)),
    ]
    assert merge([{"id": key, "out": [8]} for key in (0, 2, 4)], only_errors=True) == [
        *((0, [7], None, "a"), (1, [1], None, "c")),
        *((2, [8], None, "d"), (3, None, "new", None)),
    ]
    keys = [row for block in sink.stored(["id", "absent"]).source.blocks() for row in block.values()]
    assert by_id(keys) == [{"id": key} for key in range(4)]
    jobs = [call.body["configuration"] for call in checked_requests if call.method == "bigquery.jobs.insert"]
    merges = [job.get("dryRun", False) for job in jobs if "MERGE" in job.get("query", {}).get("query", "")]
    assert merges == [False, True, False]
