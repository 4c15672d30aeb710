"""`make cloud-check`, against the loopback servers and a gcloud that only notes its arguments."""

import io
import json
import os

import pytest
from google.cloud.storage import Client

from beam_llm.core import storage
from scripts import cloud_check
from tests.dataflow.support import cloud, dataflow, project, shared_inputs
from tests.models.folders import write_model
from tests.support.google import PROJECT

__all__ = ["cloud", "dataflow", "project", "shared_inputs"]

GCLOUD = """#!/bin/sh
echo "$*" >> "$0.log"
case "$*" in "$GCLOUD_FAILS"*) exit 1 ;; esac
"""
DELETIONS = [
    *["projects remove-iam-policy-binding"] * 2,
    *("artifacts repositories delete", "storage rm --recursive", "iam service-accounts delete"),
]


@pytest.fixture
def check(cloud, dataflow, tmp_path, monkeypatch):
    """Gives the exit status and gcloud's commands."""
    (tmp_path / "gcloud").write_text(GCLOUD)
    (tmp_path / "gcloud").chmod(0o755)
    (tmp_path / "gcloud.log").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("GCLOUD_FAILS", "nothing")
    monkeypatch.setattr(cloud_check, "POLL_SECS", 0.001)
    monkeypatch.setattr(cloud_check, "_version_problem", lambda: None)  # The suite runs on any Python.
    set_up = cloud_check.Check.set_up
    monkeypatch.setattr(
        cloud_check.Check, "set_up", lambda c: (Client(PROJECT).create_bucket(c.name), set_up(c))
    )

    def run(answer="y\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        words = [f"--project={PROJECT}", f"--dataflow_endpoint={dataflow.url}"]
        status = cloud_check.main([*words, f"--model={write_model(tmp_path / 'model')}"])
        return status, (tmp_path / "gcloud.log").read_text().splitlines()

    return run


def is_cleaned_up(commands):
    last = commands[-len(DELETIONS) :]
    return all(map(str.startswith, last, DELETIONS)) and all("beam-llm-check-" in each for each in last)


@pytest.mark.parametrize(("answer", "status"), [("Yes.", 0), (None, 1)])
def test_it_runs_a_job_and_a_template_and_reads_their_answers(answer, status, check, dataflow, monkeypatch):
    start, started = dataflow._start, []

    def run_at_once(call, body):
        dataflow.job, dataflow.states = None, ["RUNNING", "DONE"]
        reply = start(call, body)
        bucket, _, kind = dataflow.job.name.rpartition("-")
        rows = map(json.loads, storage.read(f"gs://{bucket}/questions.jsonl").splitlines())
        lines = [json.dumps(row | {"model_output": answer}) for row in rows]
        storage.write(f"gs://{bucket}/{kind}.jsonl", "\n".join(lines).encode())
        started.append((call, b"max_workflow_runtime_walltime_seconds=2700" in body))
        return reply

    monkeypatch.setattr(dataflow, "_start", run_at_once)
    found, commands = check()
    assert (found, is_cleaned_up(commands)) == (status, True)
    assert started == [("create", True), ("launch", True)][: 2 - status]


def test_it_says_the_cost_and_does_nothing_without_a_yes(check, capsys):
    assert check(answer="") == (1, [])
    assert "The estimated cost is $" in capsys.readouterr().out


def test_a_missing_quota_stops_it_before_the_build(check, project):
    project.quotas["NVIDIA_L4_GPUS"] = (0, 0)
    status, commands = check()
    assert (status, is_cleaned_up(commands), "builds submit" in str(commands)) == (1, True, False)


def test_an_interrupt_cancels_the_job_and_what_cannot_be_deleted_is_named(
    check, dataflow, monkeypatch, capsys
):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cloud_check.InferenceRun, "get_result", interrupt)
    monkeypatch.setenv("GCLOUD_FAILS", "storage rm")
    status, commands = check()
    assert (status, is_cleaned_up(commands), dataflow.states) == (1, True, ["CANCELLED"])
    assert (
        "run them yourself:\n  gcloud storage rm --recursive gs://beam-llm-check-" in capsys.readouterr().err
    )
