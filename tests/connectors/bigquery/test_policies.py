"""An overwrite never removes a table's row access policies."""

from types import SimpleNamespace

import pytest
from google.api_core.exceptions import Forbidden
from google.cloud.bigquery import Client, SchemaField, Table

from beam_llm import ConfigurationError
from beam_llm.connectors.bigquery import BigQuerySink
from tests.connectors.bigquery.test_sink import SCHEMA
from tests.connectors.support import new_write
from tests.support.jobs import run_job


@pytest.fixture
def table(bigquery):
    fields = [SchemaField("id", "INT64"), SchemaField("day", "DATE")]
    return bigquery.client.create_table(Table(bigquery.table_id("out"), fields))


@pytest.fixture
def sink(bigquery, gcs, table):
    return BigQuerySink(bigquery.location("out"), temp_location=gcs)


@pytest.fixture
def policies(bigquery, table):
    """Adds a policy if it is given a name, and gives the names of all."""

    def request(method, **more):
        return bigquery.client._connection.api_request(method, f"{table.path}/rowAccessPolicies", **more)

    def run(name=None):
        if name:
            request(
                "POST", data={"rowAccessPolicyReference": {"policyId": name}, "filterPredicate": "id > 1"}
            )
        return [each["rowAccessPolicyReference"]["policyId"] for each in request("GET")["rowAccessPolicies"]]

    return run


def test_an_overwrite_is_refused_before_any_request(bigquery, gcs, server, policies):
    policies("own_rows")
    options = {"endpoint": server.url, "pipeline_options": {"temp_location": gcs}}

    with pytest.raises(ConfigurationError, match=r"has row access policies.*append"):
        run_job([{"prompt": "a"}], bigquery.location("out"), table_operation="overwrite", **options)
    assert server.requests == []


def test_a_policy_that_is_added_during_the_job_stops_the_commit(sink, policies):
    sink.check(write := new_write(SCHEMA, "overwrite"))
    policies("own_rows")

    with pytest.raises(ConfigurationError, match="has row access policies"):
        sink.commit([], write)
    assert policies() == ["own_rows"]


def test_an_append_keeps_them(sink, policies):
    policies("own_rows")
    sink.check(write := new_write(SCHEMA, "append"))
    sink.commit([], write)

    assert sink.is_committed(write)
    assert policies() == ["own_rows"]


def test_an_account_that_may_not_list_them_asks_a_dry_run_or_else_warns(sink, monkeypatch, caplog):
    call_api = Client._call_api

    def denying(client, *arguments, path="", **more):
        if path.endswith("/rowAccessPolicies"):
            raise Forbidden("Permission bigquery.rowAccessPolicies.list denied")
        return call_api(client, *arguments, path=path, **more)

    monkeypatch.setattr(Client, "_call_api", denying)
    sink.check(new_write(SCHEMA, "overwrite"))
    assert "Could not list the row access policies" in caplog.text

    statistics = {"rowLevelSecurityStatistics": {"rowLevelSecurityApplied": True}}
    dry_run = SimpleNamespace(_properties={"statistics": statistics})
    monkeypatch.setattr(Client, "query", lambda *_, **__: dry_run)
    with pytest.raises(ConfigurationError, match="has row access policies"):
        sink.check(new_write(SCHEMA, "overwrite"))
