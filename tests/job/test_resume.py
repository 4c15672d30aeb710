"""Checkpoints: what is reused, what never is, and what a kill costs."""

import io
import json
import math
import os
import random
import shutil
import signal
from pathlib import Path

import apache_beam as beam
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from apache_beam.runners.portability.fn_api_runner.fn_runner import BundleManager

import beam_llm
from beam_llm.connectors.files import FileSink
from beam_llm.core import storage
from beam_llm.engine import hardware
from beam_llm.inference import checkpoint_writer
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.checkpoint_writer import FLUSH_SECS
from beam_llm.job.local import LocalRun
from tests.support.engines import close_engines, is_running, wait_until
from tests.support.jobs import codes, read_delta, read_jsonl, run_job, start_command, write_jsonl
from tests.support.pipelines import local_pipeline
from tests.support.stand_in import MODEL, answer_to, error, prompt_text

VERSION_1 = Path(__file__).with_name("checkpoint_v1")


@pytest.fixture
def sent_for(server, tmp_path):
    """Runs a job with one named checkpoint, and gives the prompts that it sent."""

    def run(rows, output="out.jsonl", **options):
        server.requests.clear()
        source = write_jsonl(tmp_path / "in.jsonl", rows)
        options = {"endpoint": server.url, "checkpoint_path": tmp_path / "kept", **options}
        run.report = run_job(source, tmp_path / output, **options)
        return sorted(server.prompts)

    return run


def test_only_new_and_edited_rows_of_ten_thousand_are_sent_in_any_order(sent_for, tmp_path):
    prompts = [f"row {index}" for index in range(10_000)]
    assert len(sent_for(prompts)) == 10_000

    for round_, shuffle in enumerate([False, True]):
        changed = [f"changed {round_} {index}" for index in range(15)]
        prompts = [*changed[:5], *prompts[15:], *changed[5:], *prompts[5:15]]
        if shuffle:
            random.Random(0).shuffle(prompts)

        assert sent_for(prompts) == sorted(changed)
        assert sent_for.report["reused_rows"] == len(prompts) - 15
        rows = read_jsonl(tmp_path / "out.jsonl")
        assert sorted(row["prompt"] for row in rows) == sorted(prompts)
        assert all(row["model_output"] == answer_to(row["prompt"]) for row in rows)
    assert len(list((tmp_path / "kept").rglob("*.parquet"))) < 100


@pytest.mark.parametrize(
    ("change", "resent"),
    [
        ({"system_prompt": "Be brief."}, 1),
        ({"api": "completions"}, 1),
        ({"temperature": 0.5}, 1),
        ({"stop": "."}, 1),
        ({"max_new_tokens": 2}, 1),
        ({"output_formatter": lambda row, response: response.text.upper()}, 0),
        ({"output": "other.csv", "output_column": "reply", "batch_size": 3, "max_in_flight": 2}, 0),
    ],
)
def test_only_what_shapes_an_answer_sends_it_again(sent_for, change, resent):
    sent_for(["a"])

    assert len(sent_for(["a"], **change)) == resent


def test_other_weights_under_the_same_name_get_no_old_answer(sent_for, server):
    sent_for(["a"])
    server.root = "/models/fine-tuned"

    assert sent_for(["a"]) == ["a"]


def test_a_higher_limit_resends_only_the_greedy_answers_that_were_cut_off(sent_for):
    sent_for(["short", "!LONG"], max_new_tokens=10)

    assert sent_for(["short", "!LONG"], max_new_tokens=10) == []
    assert sent_for(["short", "!LONG"], max_new_tokens=200) == ["!LONG"]


def test_an_answer_that_the_context_cut_off_is_resent_once_the_context_is_longer(sent_for, server):
    server.max_model_len = 50
    sent_for(["short", "!LONG"])
    assert sent_for(["short", "!LONG"]) == []
    server.max_model_len = 500

    assert sent_for(["short", "!LONG"]) == ["!LONG"]


def test_sampled_rows_each_keep_their_own_answer(sent_for, server, tmp_path):
    def answers():
        return {row["model_output_row_id"]: row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl")}

    server.intercept = lambda body, request: {"content": str(random.random())}
    sent_for(["same"] * 3, temperature=1)
    first = answers()

    assert sent_for(["same"] * 4, temperature=1) == ["same"]
    assert first.items() < answers().items()
    assert len(set(answers().values())) == 4


def test_a_changed_stream_formatter_sends_again(sent_for):
    first = beam_llm.output_formatter(stream=True)(lambda row, chunks: next(chunks).text)
    second = beam_llm.output_formatter(stream=True)(lambda row, chunks: next(chunks).text * 2)

    assert [sent_for(["a"], output_formatter=each) for each in (first, first, second)] == [["a"], [], ["a"]]


def test_a_row_that_failed_for_a_transient_reason_is_tried_again(sent_for, server, tmp_path):
    server.intercept = lambda body, request: error(500, "Oops") if prompt_text(body) == "b" else None
    sent_for(["a", "b"], max_request_retries=0)
    assert codes(read_jsonl(tmp_path / "out.jsonl")) == {"a": None, "b": "rejected"}
    server.intercept = lambda body, request: None

    assert sent_for(["a", "b"]) == ["b"]


def test_no_engine_starts_when_nothing_is_missing(managed, tmp_path, gcs):
    source = write_jsonl(tmp_path / "in.jsonl", ["a", "long " * 9000])
    for _ in range(2):
        report = run_job(source, tmp_path / "out.jsonl", checkpoint_path=gcs, **managed.options())
        close_engines()

    assert (report["reused_rows"], len(managed.starts)) == (2, 1)


@pytest.mark.parametrize(("quantization", "reused"), [(None, 1), ("auto", 0)])
def test_another_gpu_retries_refusals_and_what_it_may_quantize(
    managed, tmp_path, monkeypatch, quantization, reused
):
    source = write_jsonl(tmp_path / "in.jsonl", ["a", "long " * 9000])
    options = managed.options(quantization=quantization, checkpoint_path=tmp_path / "kept")
    for name in ("L4", "A100"):
        monkeypatch.setattr(hardware, "gpus", lambda *_, name=name: [hardware.Gpu("0", name)])
        report = run_job(source, tmp_path / "out.jsonl", **options)

    assert report["reused_rows"] == reused


def test_a_trial_leaves_an_unfinished_runs_answers_alone(sent_for):
    with pytest.raises(beam_llm.JobError):
        sent_for(["a", "b", ""], checkpoint_path=None, max_error_rate=0)
    sent_for(["a", "b", ""], checkpoint_path=None, limit=1)

    assert sent_for(["a", "b", ""], checkpoint_path=None) == []


def test_a_damaged_file_is_skipped_with_a_warning(sent_for, tmp_path, caplog):
    sent_for(["a"])
    (file,) = (tmp_path / "kept").rglob("*.parquet")
    sent_for(["a", "b"])
    file.write_bytes(file.read_bytes()[:-20])

    assert sent_for(["a", "b"]) == ["a"]
    assert f"Skipped the damaged checkpoint file {file}" in caplog.text


def test_version_1_is_read_by_us_and_by_pyarrow(sent_for, tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "kept")

    assert sent_for(["one", "two", "three"]) == ["three"]
    assert sent_for(["one", "one"], temperature=1) == []
    assert {row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl")} == {"stored one"}
    responses = ds.dataset(VERSION_1 / "v1/answers").to_table()["response"].to_pylist()
    assert "stored two" in [json.loads(each)["choices"][0]["message"]["content"] for each in responses]


@pytest.mark.parametrize("remote", [False, True])
def test_a_failed_sink_costs_nothing_and_success_removes_the_default_checkpoint(
    sent_for, monkeypatch, home, request, remote
):
    options = {"temp_location": request.getfixturevalue("gcs")} if remote else {}
    with monkeypatch.context() as patch, pytest.raises(beam_llm.JobError, match="ZeroDivisionError"):
        patch.setattr(FileSink, "commit", lambda *_: 1 / 0)
        sent_for(["a", "b"], checkpoint_path=None, pipeline_options=options)

    assert sent_for(["a", "b"], checkpoint_path=None, pipeline_options=options) == []
    assert sent_for.report["checkpoint_path"].startswith(options.get("temp_location", str(home)))
    assert sent_for(["a", "b"], checkpoint_path=None, pipeline_options=options) == ["a", "b"]


def test_a_retried_bundle_sends_nothing_again(server, tmp_path, monkeypatch):
    process, retried = BundleManager.process_bundle, []

    def twice(self, *arguments, **more):
        if "Send" in self.bundle_context_manager.stage.name:
            retried.append(process(self, *arguments, dry_run=True))
        return process(self, *arguments, **more)

    monkeypatch.setattr(BundleManager, "process_bundle", twice)
    answer = beam_llm.Generate(
        MODEL, endpoint=server.url, checkpoint_path=tmp_path, temperature=1, batch_size=4
    )
    with local_pipeline() as pipeline:
        _ = pipeline | beam.Create([f"p{index}" for index in range(20)]) | answer

    assert retried
    assert len(server.requests) == 20


@pytest.mark.parametrize("output", ["out.jsonl", "delta:out"])
def test_a_job_killed_three_times_ends_with_every_row_once(server, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    count, in_flight = 400, 8
    prompts = [f"row {index}" for index in range(count)]
    write_jsonl(tmp_path / "in.jsonl", prompts)
    options = {"input": "in.jsonl", "output": output, "model": MODEL, "endpoint": server.url}
    # One batch holds every row, so nothing but the timer can have saved an answer.
    options |= {"max_in_flight": in_flight, "direct_num_workers": 1, "table_operation": "append"}

    for share in (0.25, 0.5, 0.9):
        server.quota = math.ceil(count * share)
        with start_command("run", **options) as launcher:
            run = LocalRun.attach(launcher.stderr.readline().split()[1])
            checkpoint = launcher.stderr.readline().split()[1]
            wait_until(lambda: stored(checkpoint) == server.quota)  # noqa: B023
            os.kill(run._launch["pid"], signal.SIGKILL)
            launcher.kill()
        wait_until(lambda: not is_running(run._launch["pid"]))  # noqa: B023
        assert not list(tmp_path.glob("out*/_delta_log")) and not (tmp_path / "out.jsonl").exists()

    server.quota = math.inf
    with start_command("run", **options) as launcher:
        assert "360 reused from the checkpoint" in launcher.communicate()[0]

    rows = read_delta("out") if "delta" in output else read_jsonl(output)
    assert sorted(row["prompt"] for row in rows if row["model_output"]) == sorted(prompts)
    assert server.answered == count
    assert len(server.requests) <= count + 3 * in_flight
    assert FLUSH_SECS <= 5, "which leaves half of the promised 10 s for the write"


def stored(checkpoint):
    folder = Path(checkpoint, "v1/answers")
    return ds.dataset(folder).count_rows() if list(folder.rglob("*.parquet")) else 0


@pytest.mark.parametrize("message", [{"content": None}, {"content": None, "refusal": "No."}])
def test_a_reply_with_no_answer_is_not_kept(sent_for, server, message):
    server.intercept = lambda body, request: message if prompt_text(body) == "b" else None
    sent_for(["a", "b"])
    assert sent_for.report["error_rows"] == 1
    server.intercept = lambda body, request: None

    assert sent_for(["a", "b"]) == ["b"]


@pytest.mark.parametrize("spoil", [{"choices": [{}]}, {"usage": {"prompt_tokens": "many"}}])
def test_a_spoilt_reply_in_an_old_checkpoint_is_sent_again(sent_for, tmp_path, spoil):
    sent_for(["a"])
    (file,) = (tmp_path / "kept").rglob("*.parquet")
    (entry,) = (table := pq.read_table(file)).to_pylist()
    entry["response"] = json.dumps(json.loads(entry["response"]) | spoil)
    pq.write_table(table.from_pylist([entry], table.schema), file)

    assert (sent_for(["a"]), sent_for(["a"])) == (["a"], [])


def files_in(folder):
    return [file.path for file in storage.files_under(str(folder)) if file.path.endswith(".parquet")]


def test_a_long_job_merges_its_files_and_loses_no_answer(sent_for, server, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "FLUSH_SECS", 0.001)
    monkeypatch.setattr(checkpoint_writer, "FILES_A_MERGE", 4)
    server.delay, prompts = 0.005, [f"row {index}" for index in range(60)]
    sent_for(prompts, max_in_flight=1)

    assert len(files_in(tmp_path / "kept")) <= 4
    assert sent_for(prompts) == []


def spread(file, folder, copies):
    """Lays one file's entries out as the release did after a long job: a file each, some of them twice."""
    table = pq.read_table(file)
    file.unlink()
    for index in range(copies):
        pq.write_table(table.slice(index % len(table), 1), data := io.BytesIO())
        storage.write(f"{folder}/v1/answers/old{index % 3}/{index}/file.parquet", data.getvalue())


@pytest.mark.parametrize("remote", [False, True])
def test_a_rerun_compacts_many_small_files(sent_for, tmp_path, request, remote):
    kept = request.getfixturevalue("gcs") if remote else tmp_path / "kept"
    sent_for(prompts := [f"row {index}" for index in range(20)])
    spread(*(tmp_path / "kept").rglob("*.parquet"), kept, 25)

    assert sent_for(prompts[:1], checkpoint_path=kept) == []
    (file,) = files_in(kept)
    assert pq.read_table(io.BytesIO(storage.read(file))).num_rows == 20
    assert sent_for(prompts, checkpoint_path=kept) == []


def test_compaction_leaves_the_files_of_an_unfinished_run(sent_for, tmp_path):
    sent_for(prompts := [f"row {index}" for index in range(30)])
    spread(*(kept := tmp_path / "kept").rglob("*.parquet"), kept, 30)
    (kept / "v1/runs/other.json").write_text(json.dumps({"token": "t", "attempts": ["old0", "old1"]}))

    assert sent_for(prompts) == []
    assert sorted(Path(file).parents[1].name for file in files_in(kept)) == ["compacted", *["old1"] * 10]


def test_files_that_another_job_compacts_after_they_are_listed_are_still_found(
    sent_for, tmp_path, monkeypatch
):
    sent_for(prompts := [f"row {index}" for index in range(20)])
    spread(*(kept := tmp_path / "kept").rglob("*.parquet"), kept, 20)
    list_files = Checkpoint.earlier_files

    def list_then_compact(checkpoint):
        groups = list_files(checkpoint)
        for group in groups:
            checkpoint.read(group)
        return groups

    monkeypatch.setattr(Checkpoint, "earlier_files", list_then_compact)
    assert sent_for(prompts) == []
