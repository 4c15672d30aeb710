"""Each kind of destination changes all at once, once for each run, or not at all."""

import dataclasses

import pyarrow.parquet as pq
import pytest

from beam_llm import JobError
from beam_llm.connectors.delta import DeltaSink
from beam_llm.job import commit, pipeline
from tests.support.jobs import read_delta, read_jsonl, run_job, write_jsonl
from tests.support.stand_in import error


class Destination:
    def __init__(self, request, tmp_path, server):
        self._kind, self._folder, self._server, self._options = request.param, tmp_path, server, {}
        self._location = f"delta:{tmp_path}/out" if self._kind == "delta" else f"{tmp_path}/{self._kind}"
        if self._kind == "bigquery":
            self._bigquery = request.getfixturevalue("bigquery")
            self._location = self._bigquery.location("out")
            self._options = {"temp_location": request.getfixturevalue("gcs")}

    def write(self, prompts, **options):
        source = write_jsonl(self._folder / "in.jsonl", prompts)
        return run_job(
            source, self._location, endpoint=self._server.url, pipeline_options=self._options, **options
        )

    def prompts(self):
        if self._kind == "bigquery":
            rows = self._bigquery.rows("out")
        elif self._kind == "delta":
            rows = read_delta(self._folder / "out")
        elif self._kind.endswith(".parquet"):
            rows = [row for file in self._folder.glob(self._kind) for row in pq.read_table(file).to_pylist()]
        else:
            rows = read_jsonl(self._location)
        return sorted(row["prompt"] for row in rows)


@pytest.fixture(params=["out.jsonl", "out-*.parquet", "delta", "bigquery"])
def destination(request, tmp_path, server):
    return Destination(request, tmp_path, server)


def test_a_failed_job_leaves_the_destination_as_it_was(destination, server, tmp_path):
    destination.write(["old"])
    files = set(tmp_path.rglob("*"))

    with pytest.raises(JobError, match="1 of 2 rows failed"):
        destination.write(["new", ""], max_error_rate=0)
    server.intercept = lambda body, request: error(503, "down")
    with pytest.raises(JobError, match="is not answering"):
        destination.write(["new", "newer"], max_request_retries=0)

    assert destination.prompts() == ["old"]
    assert set(tmp_path.rglob("*")) == files


class Lossy(pipeline.Send):
    def _emit(self, blocks):
        return super()._emit(dataclasses.replace(each, rows=each.rows.take([0, 1])) for each in blocks)


def test_a_row_lost_inside_the_pipeline_fails_the_job(destination, monkeypatch):
    destination.write(["old"])
    monkeypatch.setattr(pipeline, "Send", Lossy)

    with pytest.raises(JobError, match="3 rows were read but 2 were staged"):
        destination.write(["a", "lost", "b"])
    assert destination.prompts() == ["old"]


def test_an_append_that_died_after_its_commit_adds_nothing_twice(destination, server, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(JobError, match="ZeroDivisionError"):
        patch.setattr(commit, "_conclude", lambda *_: 1 / 0)
        destination.write(["a"], table_operation="append")

    report = destination.write(["a"], table_operation="append")
    assert (destination.prompts(), len(server.requests)) == (["a"], 1)
    assert "had already committed" in report["notes"][0]

    destination.write(["a"], table_operation="append")
    assert destination.prompts() == ["a", "a"], "after a success, the same command is a new run"


@pytest.mark.parametrize("operation", ["append", "overwrite"])
def test_one_run_id_commits_and_pays_once(destination, server, operation):
    for prompt in ("first", "second"):
        assert destination.write([prompt], run_id="nightly", table_operation=operation)["status"] == "DONE"

    assert destination.prompts() == server.prompts == ["first"]


def test_appends_of_different_inputs_are_never_taken_for_one_run(server, tmp_path, monkeypatch):
    options = {"output_table": tmp_path / "out.jsonl", "endpoint": server.url, "table_operation": "append"}
    with monkeypatch.context() as patch, pytest.raises(JobError, match="ZeroDivisionError"):
        patch.setattr(commit, "_conclude", lambda *_: 1 / 0)
        run_job([{"prompt": "monday"}], **options)
    run_job([{"prompt": "tuesday"}], **options)

    assert [row["prompt"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["monday", "tuesday"]


def test_delta_never_commits_files_that_are_gone(server, tmp_path, monkeypatch):
    real = DeltaSink.commit
    monkeypatch.setattr(DeltaSink, "commit", lambda *args: (args[0].clean_up(args[2]), real(*args)))

    with pytest.raises(JobError, match="were removed before the commit"):
        run_job([{"prompt": "a"}], f"delta:{tmp_path}/out", endpoint=server.url)
    assert not (tmp_path / "out/_delta_log").exists()
