from unittest.mock import Mock

import pyarrow as pa
import pytest
from google.api_core.exceptions import PermissionDenied
from google.cloud.bigquery import Client, Table
from google.cloud.bigquery_storage_v1.client import BigQueryReadClient

from beam_llm.connectors.bigquery import BigQuerySink, BigQuerySource
from beam_llm.core.errors import ConfigurationError
from tests.connectors.support import new_write, read

ROWS = [{"id": number, "text": f"ticket {number}"} for number in range(20)]


def create(bigquery, table, rows):
    schema = [{"name": "id", "type": "INTEGER"}, {"name": "text", "type": "STRING"}]
    bigquery.client.create_table(Table(bigquery.table_id(table), schema))
    if rows:
        assert bigquery.client.insert_rows_json(bigquery.table_id(table), rows) == []


def test_a_table_is_read_whole(bigquery):
    create(bigquery, "tickets", ROWS)
    source = BigQuerySource(f"bq://{bigquery.table_id('tickets')}")

    assert source.schema == pa.schema({"id": pa.int64(), "text": pa.string()})
    assert source.places() == [bigquery.location("tickets")]
    assert read(source) == ROWS


def test_an_empty_table_gives_no_rows(bigquery):
    create(bigquery, "tickets", [])

    assert read(BigQuerySource(bigquery.location("tickets"))) == []


def test_limit_picks_the_same_rows_however_they_are_stored(bigquery):
    create(bigquery, "forward", ROWS)
    create(bigquery, "backward", ROWS[::-1])
    picked = read(BigQuerySource(bigquery.location("forward")), limit=5)

    assert len(picked) == 5
    assert read(BigQuerySource(bigquery.location("backward")), limit=5) == picked


def test_a_query_gives_its_schema_at_launch_and_names_its_tables(bigquery, gcs):
    create(bigquery, "tickets", ROWS)
    query = f"SELECT id, [text, ';'] AS texts FROM `{bigquery.table_id('tickets')}` WHERE id < 2; -- two"
    source = BigQuerySource(query=query)
    sink = BigQuerySink(bigquery.location("tickets"), temp_location=gcs)

    assert source.schema == pa.schema({"id": pa.int64(), "texts": pa.list_(pa.string())})
    assert any(map(sink.replaces, source.places()))
    assert read(source) == [{"id": 0, "texts": ["ticket 0", ";"]}, {"id": 1, "texts": ["ticket 1", ";"]}]
    assert len(read(source, limit=1)) == 1


def test_a_view_is_read_through_a_query(bigquery):
    create(bigquery, "tickets", ROWS)
    view, table = bigquery.table_id("few"), bigquery.table_id("tickets")
    bigquery.client.query(f"CREATE VIEW `{view}` AS SELECT * FROM `{table}` WHERE id < 3").result()

    assert read(BigQuerySource(bigquery.location("few"))) == ROWS[:3]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("DELETE FROM `{table}` WHERE true", "one SELECT statement, not DELETE"),
        ("SELECT 1; DROP TABLE `{table}`", "one SELECT statement"),
        (" ; ", "one SELECT statement"),
        ("SELECT nothing_like_it FROM `{table}`", "cannot run input_query: .*nothing_like_it"),
    ],
)
def test_a_query_that_is_wrong_or_would_change_data_is_refused(bigquery, query, message):
    create(bigquery, "tickets", ROWS)

    with pytest.raises(ConfigurationError, match=message):
        BigQuerySource(query=query.format(table=bigquery.table_id("tickets")))
    assert len(bigquery.rows("tickets")) == len(ROWS)


def test_a_missing_table_is_reported_at_launch(bigquery):
    with pytest.raises(ConfigurationError, match=f"cannot read {bigquery.location('nope')}: Not found"):
        BigQuerySource(bigquery.location("nope"))


@pytest.mark.parametrize("options", [{}, {"table": "my-proj:ds.t", "query": "SELECT 1"}])
def test_exactly_one_of_table_and_query_is_needed(options):
    with pytest.raises(ConfigurationError, match="either"):
        BigQuerySource(**options)


@pytest.fixture
def refuse_sessions(bigquery, monkeypatch):
    create(bigquery, "tickets", ROWS)

    def refuse(message):
        monkeypatch.setattr(
            BigQueryReadClient, "create_read_session", Mock(side_effect=PermissionDenied(message))
        )

    return refuse


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ("Table has row-level access policies", "row-level access policies. Give input_query, as in: SELECT"),
        ("Permission bigquery.tables.getData denied", "cannot read .*tickets: .*getData"),
    ],
)
def test_a_table_whose_rows_cannot_be_read_is_refused_at_launch(bigquery, refuse_sessions, refusal, message):
    refuse_sessions(refusal)

    with pytest.raises(ConfigurationError, match=message):
        BigQuerySource(bigquery.location("tickets"))


def test_a_trial_reads_through_a_query_and_needs_no_session_on_the_table(bigquery, refuse_sessions):
    refuse_sessions("Table has row-level access policies")

    assert BigQuerySource(bigquery.location("tickets"), limit=5).schema.names == ["id", "text"]


def test_a_launcher_that_may_open_no_session_only_warns(bigquery, refuse_sessions, caplog):
    refuse_sessions("the user does not have 'bigquery.readsessions.create' permission")

    assert BigQuerySource(bigquery.location("tickets")).schema.names == ["id", "text"]
    assert "Could not check that" in caplog.text


def test_a_table_that_requires_a_partition_filter_points_to_input_query(bigquery, monkeypatch):
    create(bigquery, "tickets", ROWS)
    monkeypatch.setattr(Table, "require_partition_filter", True)  # The emulator does not keep it.

    with pytest.raises(
        ConfigurationError, match=r"partition filter. Give input_query, as in: SELECT .* WHERE"
    ):
        BigQuerySource(bigquery.location("tickets"))


def test_a_commit_that_may_not_be_looked_up_names_the_role(bigquery, gcs, monkeypatch):
    refusal = PermissionDenied("Permission bigquery.jobs.get denied on job test-project:US.beam_llm_commit")
    monkeypatch.setattr(Client, "get_job", Mock(side_effect=refusal))
    sink = BigQuerySink(bigquery.location("out"), temp_location=gcs)

    with pytest.raises(ConfigurationError, match=r"Grant this account roles/bigquery\.resourceViewer"):
        sink.is_committed(new_write(pa.schema({"id": pa.int64()}), "append"))
