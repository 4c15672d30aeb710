"""A job's life on the service, through Google's own client."""

import json
import time

import apache_beam as beam
import google.auth
import pytest
from google.auth.exceptions import DefaultCredentialsError
from google.cloud import dataflow_v1beta3 as api

from beam_llm import ConfigurationError, JobError
from beam_llm.cli.main import main
from beam_llm.core import storage
from beam_llm.dataflow import service
from beam_llm.job import pipeline
from beam_llm.job.commit import write_report
from beam_llm.job.dataflow_run import FOLDER_OPTION
from beam_llm.job.run import attach
from beam_llm.job.submit import Submission
from beam_llm.job.tally import Tally
from tests.dataflow.server import JOB_ID, REGION
from tests.support.google import PROJECT

TRACEBACK = """Error message from worker: generic::unknown: Traceback (most recent call last):
  File "apache_beam/runners/common.py", line {line}, in process
beam_llm.core.errors.ConfigurationError: The model does not fit.
Lower max_model_len. [while running 'Answer/Infer-ptransform-{line}']
"""


@pytest.fixture
def where(dataflow):
    return {"project": PROJECT, "region": REGION, "dataflow_endpoint": dataflow.url}


@pytest.fixture
def run(dataflow, where):
    """A job that something else launched."""
    dataflow.job = api.Job(id=JOB_ID)
    return attach(JOB_ID, where)


@pytest.fixture
def commit(monkeypatch):
    """Writes the launched job's report where its last step would."""
    jobs, submit = [], Submission.submit
    monkeypatch.setattr(Submission, "submit", lambda self: jobs.append(self.job) or submit(self))
    return lambda: write_report(jobs[0].commit, "DONE", {**Tally().summary(), "rows": 3})


def test_a_job_is_launched_and_followed_to_its_report(cloud, dataflow, commit):
    dataflow.states = ["QUEUED", "PENDING", "RUNNING", "RESOURCE_CLEANING_UP", "DONE"]
    dataflow.faults["get"] = [404]  # A new job is not visible at once.
    run = cloud.launch(num_gpus=2)
    assert dataflow.calls == ["create"]
    assert dataflow.job.environment.worker_pools[0].num_workers == 2
    assert run.url == f"https://console.cloud.google.com/dataflow/jobs/{REGION}/{JOB_ID}?project={PROJECT}"
    assert (run.job_id, run.model_name, run.output_table) == (
        JOB_ID,
        *map(cloud.job.get, ["model_name", "output_table"]),
    )
    assert (run.config["concurrency"], run.config["pipeline_options"]["machine_type"]) == (2, "g2-standard-4")
    assert [run.status for _ in range(3)] == ["QUEUED", "QUEUED", "RUNNING"]
    commit()
    report = run.get_result(polling_interval=0.001)
    assert (report["status"], report["rows"], report["job_id"]) == ("DONE", 3, JOB_ID)
    assert run.is_complete()


def test_another_shell_and_another_machine_find_the_job(
    cloud, dataflow, where, commit, capsys, monkeypatch, tmp_path
):
    assert main(["run", *cloud.flags(wait="false")]) == 0
    assert capsys.readouterr().out == f"{JOB_ID}\n"
    for name, value in {"rows_read": 3, "rows": 2, "prompt_tokens": 100, "cached_tokens": 75}.items():
        dataflow.count(name, value)
    assert main(["status", JOB_ID]) == 0
    assert capsys.readouterr().out == f"{JOB_ID}: RUNNING\n2/3 rows, 75% cached\n"

    monkeypatch.setenv("BEAM_LLM_HOME", str(tmp_path / "elsewhere"))
    assert main(["status", JOB_ID]) == 2
    assert "Give --project and --region" in capsys.readouterr().err
    assert attach(JOB_ID, where).output_table == cloud.job["output_table"]
    commit()
    dataflow.states = ["CANCELLED"]  # Too late: it had committed.
    assert main(["status", JOB_ID, *(f"--{name}={value}" for name, value in where.items())]) == 0
    assert f"{JOB_ID}: DONE\nDone in" in capsys.readouterr().out


def test_the_command_waits_and_fails_with_the_jobs_own_report(
    cloud, dataflow, small_graph, capsys, monkeypatch
):
    def gate_fails(_):
        folder = dataflow.job.environment.sdk_pipeline_options["options"][FOLDER_OPTION]
        storage.write(
            f"{folder}/report.json", json.dumps({"status": "FAILED", "error": "3 rows failed"}).encode()
        )
        dataflow.states = ["FAILED"]

    dataflow.states = ["QUEUED"]
    monkeypatch.setattr(time, "sleep", gate_fails)
    assert main(["run", *cloud.flags()]) == 1
    shown = capsys.readouterr().err
    assert "Waiting for Dataflow" in shown and "error: 3 rows failed\nLog: https://console" in shown


@pytest.fixture
def small_graph(monkeypatch):
    """Beam's own submission, of a graph that is quicker to build than a job's, with no wait between tries."""
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(pipeline.BatchJob, "build", lambda job, root: root | beam.Impulse())


def test_a_submission_survives_a_transient_fault_but_not_a_taken_name(cloud, dataflow, small_graph):
    dataflow.faults["create"] = [503]
    assert cloud.launch({"job_name": "nightly"}).job_id == JOB_ID
    assert dataflow.calls == ["create", "create"]
    with pytest.raises(ConfigurationError, match="already active job named nightly"):
        cloud.launch({"job_name": "nightly"})


def test_a_refused_submission_names_the_role(cloud, dataflow, small_graph):
    dataflow.faults["create"] = [403] * 9
    with pytest.raises(ConfigurationError, match=r"cannot submit the job.*roles/dataflow.developer"):
        cloud.launch()


def test_no_credentials_is_told_before_anything_is_written(cloud, dataflow, monkeypatch):
    def none(*_):
        raise DefaultCredentialsError("None were found.")

    with monkeypatch.context() as patch:
        patch.setattr(google.auth, "default", none)
        with pytest.raises(ConfigurationError, match="gcloud auth application-default login"):
            cloud.launch()
    assert cloud.written() == {}


def test_a_failed_job_raises_with_its_own_messages_once_each(run, dataflow):
    dataflow.states = ["RUNNING", "FAILED"]
    dataflow.messages = [
        ("BASIC", "Workers have started"),
        *(("ERROR", TRACEBACK.format(line=n)) for n in range(4)),
    ]
    dataflow.messages.append(("ERROR", "Workflow failed. Causes: a work item failed 4 times."))
    with pytest.raises(ConfigurationError) as failure:
        run.get_result(0.001)
    assert str(failure.value) == (
        "The model does not fit.\nLower max_model_len.\nWorkflow failed. Causes: a work item failed 4 times."
    )


def test_a_stockout_shows_while_queued_and_when_it_ends_the_job(run, dataflow):
    dataflow.states = ["QUEUED", "FAILED"]
    dataflow.messages = [("ERROR", "ZONE_RESOURCE_POOL_EXHAUSTED")]
    progress = run.progress()
    assert ("Waiting for Dataflow" in progress.status, progress.warnings) == (
        True,
        ["ZONE_RESOURCE_POOL_EXHAUSTED"],
    )
    dataflow.faults["metrics"] = [404]
    assert run.progress().counts == {}
    with pytest.raises(JobError, match="ZONE_RESOURCE_POOL_EXHAUSTED"):
        run.get_result(0.001)


def test_cancelling_asks_once_and_the_result_says_so(run, dataflow, where, capsys):
    assert main(["cancel", JOB_ID, *(f"--{name}={value}" for name, value in where.items())]) == 0
    assert capsys.readouterr().out == f"{JOB_ID}: stopping\n"
    run.cancel()
    with pytest.raises(JobError, match="was cancelled"):
        run.get_result(0.001)
    run.cancel()
    assert (run.status, dataflow.calls.count("update")) == ("CANCELLED", 1)


def test_a_job_that_ends_during_its_cancellation_is_no_error(run, dataflow):
    dataflow.states, dataflow.faults["update"] = ["RUNNING", "DONE"], [400]
    run.cancel()
    assert run.status == "DONE"


@pytest.mark.parametrize(
    ("state", "status"), [("DRAINING", "RUNNING"), ("DRAINED", "DONE"), ("PAUSED", "RUNNING")]
)
def test_a_streams_states_have_a_status(state, status, run, dataflow):
    dataflow.states = [state]
    assert run.status == status


def test_passing_faults_are_retried_on_every_call(run, dataflow):
    dataflow.faults = {call: [500, 503, "drop", 429] for call in ("get", "metrics", "messages", "update")}
    dataflow.count("rows", 7)
    assert run.progress().counts["rows_answered"] == 7
    run.cancel()
    assert not any(dataflow.faults.values())
    assert dataflow.states[-1] == "CANCELLED"


def test_a_lasting_fault_does_not_call_the_job_failed(run, dataflow):
    service.RETRY_SECS["timeout"] = 0.01
    dataflow.faults["get"] = [503] * 1000
    with pytest.raises(JobError, match=r"keeps failing.*goes on"):
        run.get_result(0.001)
    dataflow.faults.clear()
    assert run.status == "RUNNING"


def test_progress_sums_steps_and_counts_tentative_work_once(run, dataflow):
    dataflow.count("rows", 10)
    dataflow.count("rows", 25, tentative="true")
    dataflow.count("rows", 5, step="FormatUnsent")
    dataflow.count("rows", 1000, namespace="someone_else")
    dataflow.count("rows", 1000, origin="dataflow/v1b3")
    dataflow.metrics.append(
        {"name": dataflow.metrics[0]["name"] | {"name": "sizes"}, "distribution": {"count": 1}}
    )
    assert run.progress().counts == {"rows_answered": 30}


def test_an_unknown_job_is_refused(dataflow, where):
    with pytest.raises(ConfigurationError, match="Check the name, the project and the region"):
        attach(JOB_ID, where)
    with pytest.raises(ConfigurationError, match="not the id of a local or a Dataflow job"):
        attach("../my-job", where)
