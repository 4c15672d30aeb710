"""`beam-llm`: its commands, the spellings of its flags, and its exit statuses."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release import formatters
from tests.release.models import write_model
from tests.release.server import MODEL
from tests.release.support import command, read_jsonl, start_command, wait_until, write_jsonl, write_prompts


@pytest.fixture
def run(server, tmp_path):
    """The words that run a job over some prompts."""

    def words(*prompts):
        places = "--input", write_prompts(tmp_path / "in.jsonl", *prompts), "--output", tmp_path / "out.jsonl"
        return "run", *places, "--model", MODEL, "--endpoint", server.url

    return words


def test_the_installed_program_lists_the_released_commands():
    text = subprocess.check_output([Path(sys.executable).with_name("beam-llm"), "--help"], text=True)

    released = {"run", "plan", "status", "cancel", "template", "stage", "doctor", "engine", "--version"}
    assert released - set(re.findall(r"[\w-]+", text)) == set()


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("status", "project region dataflow_endpoint impersonate_service_account"),
        ("cancel", "project region dataflow_endpoint impersonate_service_account"),
        ("stage", "revision model_version model_alias hf_token_secret model_cache_dir download_workers"),
        ("template build", "image"),
        ("engine install", "allow_community_build"),
    ],
)
def test_other_commands_keep_their_flags(words, flags):
    listed = re.findall(r"--(\w[\w-]*)", command(*words.split(), "--help"))

    assert set(flags.split()) - {flag.replace("-", "_") for flag in listed} == set()


def test_a_job_takes_each_spelling_of_a_flag_and_exits_with_0(server, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"a": 1, "b": 2, "text": "Q: one", "dropped": 0}])

    command(
        *("run", f"--input_source={source}", "--output_table", tmp_path / "out.jsonl", "--model_name", MODEL),
        *("--endpoint", server.url, "--prompt-column", "text", "--max-new-tokens=9"),
        *("--stop", "x", "--stop", "y", "--pk_column", "a,b", "--keep_columns", '["text"]'),
        *("--extra_body", '{"min_tokens": 1}', "--output_formatter", f"{formatters.__file__}:every_answer"),
        *("--wait", "--report", tmp_path / "report.json", "--direct_num_workers", 2),
    )

    [row], [body] = read_jsonl(tmp_path / "out.jsonl"), server.row_requests
    assert [name for name in row if not name.startswith("model_output")] == ["a", "b", "text"]
    assert row["model_output"] == {"answers": ["live Q: one"], "tool": None}
    assert (body["max_tokens"], body["stop"], body["min_tokens"]) == (9, ["x", "y"], 1)
    assert json.loads((tmp_path / "report.json").read_text())["status"] == "DONE"


def test_a_failed_job_exits_with_1_and_leaves_the_output(run, tmp_path):
    (tmp_path / "out.jsonl").write_text('{"old": 1}\n')

    command(*run("Q: refuse"), "--report", tmp_path / "report.json", status=1)

    report = json.loads((tmp_path / "report.json").read_text())
    assert report["status"] == "FAILED"
    assert report["error"]
    assert read_jsonl(tmp_path / "out.jsonl") == [{"old": 1}]


@pytest.mark.parametrize("wrong", ["--limit", "--temperature=-1", "--input=absent.jsonl"])
def test_wrong_usage_configuration_or_input_exits_with_2(wrong, run, server):
    command(*run("Q: one"), wrong, status=2)

    assert server.row_prompts == []


def test_an_interrupted_job_exits_with_130_and_writes_nothing(run, server, tmp_path):
    server.holds = True
    with start_command(*run("Q: wait")) as process:
        try:
            wait_until(lambda: server.row_prompts or process.poll() is not None)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        process.communicate()

    assert process.returncode == 130
    assert not (tmp_path / "out.jsonl").exists()


def test_a_detached_job_prints_its_id_for_status_and_cancel(run, server):
    server.holds = True
    job_id = command(*run("Q: wait"), "--wait=false").strip()
    try:
        wait_until(lambda: server.row_prompts)
        assert "RUNNING" in command("status", job_id)
    finally:
        command("cancel", job_id)

    assert "CANCELLED" in command("status", job_id)


def test_a_plan_shows_the_first_prompt(tmp_path):
    source = write_prompts(tmp_path / "in.jsonl", "Q: one")

    assert "user Q: one" in command("plan", "--input", source, "--model", write_model(tmp_path / "model"))
