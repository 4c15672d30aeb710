"""A job commits the rows of its own input, once, and leaves other jobs alone."""

import os

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from google.cloud.bigquery import SchemaField, Table

from beam_llm import ConfigurationError, InferenceRun, JobError, run_inference
from tests.support.engines import wait_until
from tests.support.jobs import read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL, error, prompt_text


class RepeatingRunner(FnApiRunner):
    """Loses the second element that is read, and repeats the first in its place."""

    def apply(self, transform, elements, options):
        if transform.label in ("Answer", "Shuffle"):  # The step after the read, in each version.
            elements = elements | beam.combiners.ToList() | beam.FlatMap(lambda both: [both[0], both[0]])
        return super().apply(transform, elements, options)


@pytest.fixture
def job(server, tmp_path):
    def run(rows=None, **options):
        """The prompts in the output afterwards."""
        if rows is not None:
            write_jsonl(tmp_path / "in.jsonl", rows)
        server.requests.clear()
        run_job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", endpoint=server.url, **options)
        return sorted(row["prompt"] for row in read_jsonl(tmp_path / "out.jsonl"))

    return run


@pytest.mark.parametrize("change", [lambda path: write_jsonl(path, ["a"]), os.remove], ids=["cut", "removed"])
def test_an_input_that_changes_after_the_launch_fails_the_job(job, tmp_path, monkeypatch, change):
    job(["old"])
    replace = os.replace

    def change_at_launch(source, target):
        replace(source, target)
        if "/v1/runs/" in str(target):  # Saving the run's record is the launch's last step.
            monkeypatch.setattr(os, "replace", replace)
            change(tmp_path / "in.jsonl")

    monkeypatch.setattr(os, "replace", change_at_launch)
    with pytest.raises(ConfigurationError, match="changed while it was read"):
        job(["a", "b"])
    assert [row["prompt"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["old"]


def test_one_jobs_success_leaves_anothers_answers(job, server, home):
    server.intercept = lambda body, request: error(500, "no") if prompt_text(body).endswith("b") else None
    with pytest.raises(JobError, match="1 of 2 rows failed"):
        job(["a", "b"], system_prompt="One", max_error_rate=0, max_request_retries=1)
    server.intercept = lambda body, request: None

    job(system_prompt="Two")
    job(system_prompt="One")

    assert (server.prompts, list(home.glob("checkpoints/*"))) == (["One\nb"], [])


def test_one_row_lost_and_another_repeated_fails_the_job(server, tmp_path):
    for prompt in "ab":
        write_jsonl(tmp_path / f"in-{prompt}.jsonl", [prompt])
    options = {"endpoint": server.url, "runner": f"{__name__}.RepeatingRunner"}

    with pytest.raises(Exception, match="not the ones that were read"):
        run_job(tmp_path / "in-*.jsonl", tmp_path / "out.jsonl", **options)
    assert not (tmp_path / "out.jsonl").exists()


def test_an_overwrite_leaves_bigquerys_row_access_policies(bigquery, gcs, server):
    table = bigquery.client.create_table(Table(bigquery.table_id("out"), [SchemaField("id", "INT64")]))
    policy = {"rowAccessPolicyReference": {"policyId": "own_rows"}, "filterPredicate": "id > 1"}
    bigquery.client._connection.api_request("POST", f"{table.path}/rowAccessPolicies", data=policy)
    options = {"endpoint": server.url, "pipeline_options": {"temp_location": gcs}}

    with pytest.raises(ConfigurationError, match="has row access policies"):
        run_job([{"id": 1, "prompt": "a"}], bigquery.location("out"), **options)


@pytest.mark.parametrize("operation", ["append", "overwrite"])
def test_a_caller_who_never_saw_the_success_adds_and_pays_nothing(job, server, monkeypatch, operation):
    def interrupted(run):
        wait_until(run.is_complete)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(InferenceRun, "get_result", interrupted)
        job(["a"], table_operation=operation)

    assert (job(table_operation=operation), server.requests) == (["a"], [])
    assert job(table_operation="append") == ["a", "a"]


def test_a_trial_replaces_a_trials_output_and_no_other(job):
    job(["a", "b", "c"], limit=1)
    assert job(limit=2, system_prompt="Again") == ["a", "b"]

    job()
    with pytest.raises(ConfigurationError, match="table_operation"):
        job(limit=1)


def test_a_running_job_reports_that_it_is_running(server, tmp_path):
    server.quota = 0
    run = run_inference([{"prompt": "a"}], MODEL, tmp_path / "out.jsonl", endpoint=server.url, wait=False)
    wait_until(lambda: server.requests)

    assert run.report()["status"] == "RUNNING"
    run.cancel()
    assert run.report()["status"] == "CANCELLED"
