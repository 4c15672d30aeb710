"""`run_inference` and `plan`: the output's columns, the report, and the handle of a run."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import beam_llm
from tests.release.models import write_model
from tests.release.server import MODEL
from tests.release.support import column, counters, error_code, read_jsonl, wait_until

ROWS = [{"prompt": prompt} for prompt in ("Q: one", "Q: one", "Q: long", "Q: refuse", "")]
TOKEN = [("token", pa.string()), ("logprob", pa.float64())]


def answer_fields(name):
    texts = [(f"{name}_{suffix}", pa.string()) for suffix in ("row_id", "error", "finish_reason")]
    return [*texts, *((f"{name}_{kind}_tokens", pa.int64()) for kind in ("prompt", "cached", "completion"))]


class RecordingRunner(FnApiRunner):
    """Stands for any other of Beam's runners, and keeps the result that has a job's metrics."""

    result = None

    def run_pipeline(self, pipeline, options):
        RecordingRunner.result = super().run_pipeline(pipeline, options)
        return RecordingRunner.result


def test_a_job_waits_and_gives_the_released_columns_and_report(server, tmp_path):
    output, file = str(tmp_path / "out.parquet"), tmp_path / "report.json"

    run = beam_llm.run_inference(ROWS, MODEL, output, endpoint=server.url, max_new_tokens=8, report=file)

    assert isinstance(run, beam_llm.InferenceRun)
    assert (run.status, run.is_complete(), run.model_name, run.output_table) == ("DONE", True, MODEL, output)
    table = pq.read_table(output)
    own = [("prompt", pa.string()), ("model_output", pa.string())]
    assert table.schema == pa.schema([*own, *answer_fields("model_output")])
    assert {row["prompt"]: (row["model_output"], error_code(row)) for row in table.to_pylist()} == {
        "Q: one": ("live Q: one", None),
        "Q: long": ("live Q: long", None),
        "Q: refuse": (None, "rejected"),
        "": (None, "invalid_input"),
    }
    expected = {
        "status": "DONE",
        "model_name": MODEL,
        "model_identity": f"endpoint:{MODEL}",
        "output_table": output,
        "table_operation": "overwrite",
        "rows": 5,
        "error_rows": 2,
        "requests": 3,
        "duplicate_rows": 1,
        "reused_rows": 0,
        "cut_off_rows": 1,
        "prompt_tokens": 20,
        "cached_tokens": 8,
        "completion_tokens": 10,
        "cached_share": 0.4,
    }
    for report in (run.get_result(), run.report(), json.loads(file.read_text())):
        assert {key: report[key] for key in expected} == expected
        assert report.keys() >= {"seconds", "input_source", "run_id", "checkpoint_path", "notes"}
        errors = {code: (each["count"], type(each["example"])) for code, each in report["errors"].items()}
        assert errors == {"rejected": (1, str), "invalid_input": (1, str)}
    assert run.get_result()["job_id"] == run.job_id


def test_a_job_that_is_not_waited_for_gives_typed_and_optional_columns(server, tmp_path):
    run = beam_llm.run_inference(
        [{"prompt": "Q: think"}],
        MODEL,
        str(tmp_path / "out.parquet"),
        wait=False,
        endpoint=server.url,
        output_column="triage",
        output_schema="team string, minutes int",
        logprobs=1,
        reasoning_parser="qwen3",
    )

    assert run.get_result(polling_interval=0.05)["rows"] == 1
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.schema == pa.schema(
        [
            ("prompt", pa.string()),
            ("triage", pa.struct({"team": pa.string(), "minutes": pa.int32()})),
            *answer_fields("triage"),
            ("triage_raw", pa.string()),
            ("triage_reasoning", pa.string()),
            ("triage_logprobs", pa.list_(pa.struct([*TOKEN, ("top", pa.list_(pa.struct(TOKEN)))]))),
        ]
    )
    [row] = table.to_pylist()
    assert (row["triage"], row["triage_reasoning"]) == (server.json_answer, "some thinking")


def test_a_running_job_can_be_followed_and_cancelled(server, tmp_path):
    server.holds, output = True, tmp_path / "out.jsonl"
    run = beam_llm.run_inference([{"prompt": "Q: wait"}], MODEL, output, endpoint=server.url, wait=False)
    try:
        wait_until(lambda: server.row_prompts and run.progress().counts["rows_read"])
        assert (run.status, run.is_complete()) == ("RUNNING", False)
        assert isinstance(run.progress().status, str)
        assert isinstance(run.progress().warnings, list)
        assert run.url.startswith("file://")
    finally:
        run.cancel()

    assert (run.status, run.is_complete(), run.report()["status"]) == ("CANCELLED", True, "CANCELLED")
    with pytest.raises(beam_llm.JobError):
        run.get_result()
    assert not output.exists()


def test_too_many_error_rows_raise_a_job_error(server, tmp_path):
    with pytest.raises(beam_llm.JobError):
        beam_llm.run_inference(ROWS, MODEL, tmp_path / "out.jsonl", endpoint=server.url, max_error_rate=0.3)

    assert not (tmp_path / "out.jsonl").exists()


def test_a_missing_input_raises_a_configuration_error(server, tmp_path):
    with pytest.raises(beam_llm.ConfigurationError):
        beam_llm.run_inference(tmp_path / "absent.jsonl", MODEL, tmp_path / "out.jsonl", endpoint=server.url)


def test_a_job_on_another_runner_has_the_documented_metrics(server, tmp_path):
    options = {"endpoint": server.url, "max_new_tokens": 8, "checkpoint_path": tmp_path / "checkpoint"}
    options |= {"runner": f"{__name__}.RecordingRunner", "wait": True}

    beam_llm.run_inference(ROWS, MODEL, tmp_path / "out.jsonl", **options)
    first = counters(RecordingRunner.result)
    beam_llm.run_inference(ROWS[:3], MODEL, tmp_path / "out.jsonl", **options)
    second = counters(RecordingRunner.result)

    expected = {
        "rows_read": 5,
        "rows": 5,
        "rows_duplicate": 1,
        "requests": 3,
        "errors_rejected": 1,
        "errors_invalid_input": 1,
        "prompt_tokens": 20,
        "cached_tokens": 8,
        "completion_tokens": 10,
    }
    assert {name: first[name] for name in expected} == expected
    assert (second["rows_reused"], second["requests"]) == (3, 0)
    assert column(read_jsonl(tmp_path / "out.jsonl"), "prompt") == ["Q: long", "Q: one", "Q: one"]


def test_a_plan_has_the_documented_attributes(tmp_path):
    plan = beam_llm.plan(ROWS, str(write_model(tmp_path / "model")), max_new_tokens=8)

    counts = plan.rows, plan.requests, plan.duplicate_rows, plan.reused_rows, plan.invalid_rows
    assert counts == (5, 3, 1, 0, 1)
    assert plan.example.split() == ["user", "Q:", "one", "assistant"]
    assert (plan.prompt_tokens, plan.input_order_tokens, plan.planned_tokens, plan.floor_tokens) == (12,) * 4
    assert (plan.too_long_rows, plan.cramped_rows, plan.fitting_model_len, plan.sampled) == (0, 0, 12, False)
    assert (plan.spread.shortest, plan.spread.median, plan.spread.p95, plan.spread.longest) == (4,) * 4
    assert (list(plan.prefixes), list(plan.advice)) == ([], [])
    assert plan.cache.blocks > 0 < plan.cache.block_size
    assert all(isinstance(note, str) for note in plan.notes)
