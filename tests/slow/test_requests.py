"""Whole jobs, with each request to Cloud Storage and BigQuery checked against the API's discovery document.

Every other test that uses the emulators has the same check, which covers Dataflow too. gRPC calls need
none, since only the client's own message types can be sent.
"""

import json

import pytest
from google.cloud.bigquery import Table

from beam_llm.core import storage
from tests.support.jobs import run_job
from tests.support.stand_in import StandIn

ROWS = "".join(json.dumps({"id": n, "prompt": f"q{n}"}) + "\n" for n in range(3)).encode()


@pytest.fixture
def job(gcs, checked_requests, tmp_path, monkeypatch):
    monkeypatch.setenv("BEAM_LLM_HOME", str(tmp_path))
    with StandIn() as server:
        beam = {"temp_location": f"{gcs}/temp"}
        yield lambda *ends, **more: run_job(*ends, endpoint=server.url, pipeline_options=beam, **more)["rows"]


def test_a_job_on_cloud_storage(job, gcs, checked_requests):
    storage.write(f"{gcs}/in/1.jsonl", ROWS)
    for _ in range(2):
        assert job(f"{gcs}/in/*.jsonl", f"{gcs}/out.jsonl", table_operation="append") == 3

    verbs = ("get", "list", "insert", "delete", "compose")
    assert {call.method for call in checked_requests} >= {f"storage.objects.{verb}" for verb in verbs}


def test_a_job_on_bigquery(job, bigquery, checked_requests):
    bigquery.client.create_table(Table(bigquery.table_id("out"), [{"name": "id", "type": "INTEGER"}]))
    checked_requests.clear()
    assert job(None, bigquery.location("out"), input_query="SELECT 'q' AS prompt") == 1

    methods = {call.method.removeprefix("bigquery.") for call in checked_requests}
    assert methods >= {"rowAccessPolicies.list", "jobs.get", "tables.insert", "tables.patch", "tables.delete"}
    jobs = [call.body["configuration"] for call in checked_requests if call.method == "bigquery.jobs.insert"]
    assert {kind for each in jobs for kind in each} >= {"query", "load", "copy", "dryRun"}
