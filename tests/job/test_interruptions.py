"""Whatever happened to the last job, the next command does what it says."""

import errno
import os
import threading

import pytest

from beam_llm import JobError, run_inference
from beam_llm.core import storage
from beam_llm.inference import checkpoint_writer
from beam_llm.job import commit
from tests.support.jobs import read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL


@pytest.fixture
def job(server, tmp_path):
    def run(rows=None, name="in.jsonl", **options):
        """The prompts in the output afterwards."""
        if rows is not None:
            write_jsonl(tmp_path / name, rows)
        server.requests.clear()
        run.report = run_job(tmp_path / name, tmp_path / "out.jsonl", endpoint=server.url, **options)
        return sorted(row["prompt"] for row in read_jsonl(tmp_path / "out.jsonl"))

    return run


@pytest.fixture
def die_after_commit(job, monkeypatch):
    def run(rows, **options):
        with monkeypatch.context() as patch, pytest.raises(JobError, match="ZeroDivisionError"):
            patch.setattr(commit, "_conclude", lambda *_: 1 / 0)
            job(rows, **options)

    return run


def failing_writes(monkeypatch, is_full):
    write = storage.write

    def write_unless_full(path, *arguments, **more):
        if is_full(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, *arguments, **more)

    monkeypatch.setattr(storage, "write", write_unless_full)


@pytest.mark.parametrize("key", [None, "id"])
def test_a_token_belongs_to_the_inputs_content(job, die_after_commit, key):
    options = {"table_operation": "append", "pk_column": key}
    die_after_commit([{"id": 1, "prompt": "a"}], **options)
    assert job([{"id": 1, "prompt": "b"}], **options) == ["a", "b"], "new rows in the same file"

    die_after_commit([{"id": 1, "prompt": "c"}], **options)
    assert job([{"id": 1, "prompt": "c"}], **options) == ["a", "b", "c"], "the same rows, written again"


def test_an_unseen_overwrite_is_repeated_once_the_output_or_the_formatter_differs(job, tmp_path, monkeypatch):
    monkeypatch.setattr("beam_llm.job.handle.forget_run", lambda *_: None)
    job(["a"])
    write_jsonl(tmp_path / "out.jsonl", ["someone else's"])

    assert job() == ["a"]
    job(output_formatter=lambda row, response: "formatted")
    assert read_jsonl(tmp_path / "out.jsonl")[0]["model_output"] == "formatted"


def test_an_unseen_overwrite_is_repeated_with_other_escaping(server, tmp_path, monkeypatch):
    monkeypatch.setattr("beam_llm.job.handle.forget_run", lambda *_: None)
    for escapes in (True, False):
        run_job([{"prompt": "- milk"}], tmp_path / "out.csv", endpoint=server.url, escape_formulas=escapes)

        assert ("'- milk" in (tmp_path / "out.csv").read_text()) == escapes


def test_nothing_is_sent_while_answers_cannot_be_saved(job, server, monkeypatch, caplog):
    monkeypatch.setattr(checkpoint_writer, "FLUSH_SECS", 0.05)
    server.delay, sent_at_each_try = 0.01, []

    def is_full(path):
        if path.endswith(".parquet") and len(sent_at_each_try) < 40:
            sent_at_each_try.append(len(server.requests))
            return True
        return False

    failing_writes(monkeypatch, is_full)
    assert len(job([f"p{index}" for index in range(100)], max_in_flight=1)) == len(server.requests) == 100
    assert sent_at_each_try[-1] <= sent_at_each_try[1] + 1 < 100
    assert "No requests are sent for now" in caplog.text


def test_a_checkpoint_that_stays_full_fails_the_job_with_the_cause(job, server, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "FLUSH_SECS", 0.05)
    monkeypatch.setattr(checkpoint_writer, "PATIENCE_SECS", 0.2)
    failing_writes(monkeypatch, lambda path: path.endswith(".parquet"))
    server.delay = 0.01

    with pytest.raises(JobError, match=r"cannot save answers.*No space left.*checkpoint_path"):
        job([f"p{index}" for index in range(500)], max_in_flight=1)
    assert len(server.requests) < 500


def test_one_failed_write_of_the_last_answers_is_retried(job, monkeypatch):
    failures = [True]
    failing_writes(monkeypatch, lambda path: path.endswith(".parquet") and failures and failures.pop())

    assert (job(["a"]), failures) == (["a"], [])


def test_a_full_home_disk_ends_the_job_and_is_named(job, monkeypatch, home):
    failing_writes(monkeypatch, lambda path: path.endswith("report.json"))

    with pytest.raises(JobError, match=f"cannot write in {home}.*No space left.*BEAM_LLM_HOME"):
        job(["a"])


def test_two_jobs_in_one_process_keep_their_own_counts(server, tmp_path):
    server.delay, runs = 0.01, {}

    def run(count):
        rows = [{"prompt": f"p{index}"} for index in range(count)]
        runs[count] = run_inference(
            rows, MODEL, tmp_path / f"{count}.jsonl", endpoint=server.url, max_in_flight=2
        )

    threads = [threading.Thread(target=run, args=[count]) for count in (5, 80)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()

    assert {count: run.progress().counts["rows_answered"] for count, run in runs.items()} == {5: 5, 80: 80}


def test_new_rows_of_the_same_size_and_modification_time_are_new(job, die_after_commit, tmp_path):
    die_after_commit(["a"], table_operation="append")
    before = (source := tmp_path / "in.jsonl").stat()
    os.utime(write_jsonl(source, ["b"]), ns=(before.st_atime_ns, before.st_mtime_ns))

    assert job(table_operation="append") == ["a", "b"]


def test_a_full_disk_under_the_output_is_named(job, server, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(JobError, match=r"No space.*out.jsonl.*Free some"):
        patch.setattr(os, "fsync", full)
        job(["a"])
    assert (job(), server.requests) == (["a"], [])


def test_a_report_that_cannot_be_written_does_not_hide_the_commit(job, monkeypatch):
    failures = [True]
    failing_writes(monkeypatch, lambda path: path.endswith("report.json") and failures and failures.pop())

    with pytest.raises(JobError, match="The rows were committed"):
        job(["a"], table_operation="append")
    assert job(table_operation="append") == ["a"]
