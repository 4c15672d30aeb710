"""Those of tests/regressions that kill a command or must wait. They too import public names only."""

import time

import pytest

from beam_llm import run_inference
from tests.support.engines import wait_until
from tests.support.jobs import codes, read_jsonl, run_job, start_command, write_jsonl
from tests.support.stand_in import MODEL, Queueing

# A formatter runs in the job's own process, so it can set up a fault there.
KILLS = """
import os, signal, sys

def answer(row, response):
    reported = []

    def audit(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith("report.json"):
            reported.append(True)
        if reported and event == {event!r}:
            os.kill(os.getpid(), signal.SIGKILL)

    if row["prompt"] == "killed":
        sys.addaudithook(audit)
    return response.text
"""
FILLS_THE_DISK = """
import resource

def answer(row, response):
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    return response.text
"""


def numbered(count):
    return [{"prompt": f"row {index}"} for index in range(count)]


@pytest.fixture
def append(server, tmp_path):
    def run(prompts, formatter):
        """The command's exit status and error output."""
        (tmp_path / "faulty.py").write_text(formatter)
        options = {"model": MODEL, "endpoint": server.url, "table_operation": "append"}
        options |= {"input": write_jsonl(tmp_path / "in.jsonl", prompts), "output": tmp_path / "out.jsonl"}
        with start_command("run", output_formatter=f"{tmp_path}/faulty.py:answer", **options) as process:
            try:
                _, errors = process.communicate(timeout=90)
            finally:
                process.kill()
        return process.returncode, errors

    return run


@pytest.mark.parametrize("event", ["os.rename", "os.remove"], ids=["before its report", "in its clean-up"])
def test_an_append_that_is_killed_after_its_commit_does_not_swallow_the_next(append, tmp_path, home, event):
    append(["killed"], KILLS.format(event=event))
    assert list(home.glob("checkpoints/*/v1/runs/*.json"))

    assert append(["new"], KILLS.format(event=event))[0] == 0
    assert [row["prompt"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["killed", "new"]


def test_a_job_that_can_write_no_file_ends_and_names_its_home(append, home):
    status, errors = append(["a"], FILLS_THE_DISK)

    assert status == 1
    assert f"cannot write in {home}" in errors
    assert "Traceback" not in errors


def test_a_job_stops_sending_while_its_checkpoint_cannot_be_written(server, tmp_path):
    obstacle = tmp_path / "checkpoint/v1/answers"

    def block_the_checkpoint(body, request):
        if len(server.requests) == 1:
            obstacle.touch()

    server.delay, server.intercept = 0.05, block_the_checkpoint
    options = {"endpoint": server.url, "max_in_flight": 1, "checkpoint_path": tmp_path / "checkpoint"}
    run = run_inference(numbered(1000), MODEL, tmp_path / "out.jsonl", wait=False, **options)
    try:
        wait_until(lambda: run.progress().warnings)
        time.sleep(0.5)
        sent = len(server.requests)
        time.sleep(2)
        assert len(server.requests) <= sent + 1

        server.delay = 0
        obstacle.unlink()
        assert run.get_result()["rows"] == len(server.requests) == 1000
    finally:
        run.cancel()


def test_a_template_that_never_ends_fails_its_row(server, tmp_path):
    template = "{% set r = range(n) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}Hello"
    options = {"endpoint": server.url, "prompt_template": template, "wait": False}
    run = run_inference([{"n": 1}, {"n": 99_999}], MODEL, tmp_path / "out.jsonl", **options)
    try:
        wait_until(run.is_complete, secs=60)
    finally:
        run.cancel()

    assert codes(read_jsonl(tmp_path / "out.jsonl"), "n") == {1: None, 99_999: "invalid_input"}


def test_a_queue_that_is_longer_than_the_timeout_fails_no_row(tmp_path):
    with Queueing() as server:
        options = {"endpoint": server.url, "request_timeout_secs": 1, "max_error_rate": 1}
        assert run_job(numbered(500), tmp_path / "out.jsonl", **options)["error_rows"] == 0


def test_an_engine_is_not_restarted_during_a_long_prefill(managed, tmp_path):
    options = managed.options({"fault": "long-prefill", "delay": 8}, request_timeout_secs=10)
    run_job(numbered(1), tmp_path / "out.jsonl", **options)

    assert len(managed.starts) == 1


def test_a_long_time_of_serving_refills_the_restart_budget(managed, tmp_path, monkeypatch):
    monkeypatch.setattr("beam_llm.engine.managed._HEALTHY_SECS", 0, raising=False)
    # The engine crashes on every sixth request.
    options = managed.options({"fault": "crash-always"}, max_engine_restarts=1, max_in_flight=1)

    assert run_job(numbered(12), tmp_path / "out.jsonl", **options)["error_rows"] == 0
    assert len(managed.starts) == 3
