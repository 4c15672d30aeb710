"""A job's rows as a DataFrame, with and without an output."""

import datetime as dt
import os
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from beam_llm import ConfigurationError, JobError, run_inference
from tests.support.jobs import write_jsonl
from tests.support.stand_in import MODEL, answer_to
from tests.support.streams import SUBSCRIPTION

TYPED = {"output_schema": "team string, minutes int", "output_column": "triage"}
TRIAGE = {"team": "=billing", "minutes": 5}


@pytest.fixture
def answer(server):
    return lambda table, output=None, **more: run_inference(table, MODEL, output, endpoint=server.url, **more)


def answer_in_json(server):
    server.intercept = lambda body, request: {"content": '{"team": "=billing", "minutes": 5}'}


def test_a_frame_comes_back_in_its_order_with_its_index_and_dtypes(answer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prompts = ["z", "a", None, "z", "m"] + [f"row {number * 7919 % 1500}" for number in range(1500)]
    given = pd.DataFrame({"prompt": prompts, 7: pd.Categorical(["x"] * 1505), "n": 1})
    given["month"] = pd.Period("2024-03")
    given.index = [9, 9, 2, "k", 0, *range(1500, 0, -1)]
    frame = given.copy()

    run = answer(frame)
    frame.loc[2, "n"] = 100
    result = run.to_pandas()

    pd.testing.assert_frame_equal(result[list(given)], given, check_column_type=False)
    assert result["model_output"].fillna("").tolist() == [answer_to(p) if p else "" for p in prompts]
    assert result["model_output_error"].notna().tolist() == [prompt is None for prompt in prompts]
    assert result["model_output_row_id"].is_unique
    assert result["model_output_prompt_tokens"].dtype == "Int64"
    assert run.to_arrow()["prompt"].to_pylist() == run.to_polars()["prompt"].to_list() == prompts
    assert (run.output_table, os.listdir(tmp_path)) == (None, [])
    assert "answer to z" in run._repr_html_()


def test_keys_in_a_named_index_pair_rows_that_keep_few_columns(answer, server):
    answer_in_json(server)
    days = [dt.date(2024, 1, day) for day in (3, 1, 1, 2, 9)]
    frame = pd.DataFrame({"day": days, "shop": "a", "prompt": list("vwxyz"), "n": range(5)})
    frame = frame.set_index(["shop", "day"])

    result = answer(frame, pk_column=["shop", "day"], keep_columns=["n"], limit=4, **TYPED).to_pandas()

    pd.testing.assert_index_equal(result.index, frame.index[:4])
    assert list(result)[:3] == ["n", "triage", "triage_error"]
    assert result["triage"].tolist() == [TRIAGE, None, None, TRIAGE]
    assert type(result["triage"].iloc[0]["minutes"]) is int
    assert result["triage_error"].iloc[1].startswith("duplicate_key")


def test_a_sample_keeps_the_index_of_its_rows(answer):
    frame = pd.DataFrame({"prompt": [f"row {n}" for n in range(3000)]}, index=range(0, 6000, 2))

    result = answer(frame, sample=5).to_pandas()

    assert len(result) == 5 and result.index[-1] > 100
    assert result["model_output"].tolist() == [
        answer_to(f"row {label // 2}") for label in sorted(result.index)
    ]


@pytest.mark.parametrize("output", ["out.csv", "out-*.jsonl.gz", "delta:out"])
def test_after_an_append_a_frame_gets_its_own_rows_with_their_types(
    answer, server, tmp_path, monkeypatch, output
):
    answer_in_json(server)
    monkeypatch.chdir(tmp_path)
    frame = pl.DataFrame({"user": ["@bo", "007", "@al"], "prompt": ["b", "", "a"]})
    frame = frame.with_columns(pl.col("user").cast(pl.Categorical))
    options = {"pk_column": "user", "table_operation": "append", **TYPED}
    answer([{"user": "other", "prompt": "c"}], output, **options)

    run = answer(frame, output, **options)
    monkeypatch.chdir("/")
    result = run.to_polars()

    assert result[:, :2].equals(frame) and result["user"].dtype == pl.Categorical
    assert result["triage"].to_list() == [TRIAGE, None, TRIAGE]
    assert result["triage_error"].is_null().to_list() == [True, False, True]
    assert result["triage_completion_tokens"].to_list() == [4, None, 4]


def test_an_output_that_was_written_since_is_not_taken_for_the_jobs(answer, tmp_path, caplog):
    output, rows = tmp_path / "out.jsonl", [{"prompt": "a"}, {"prompt": "\ud800"}]
    run = answer(rows, output)
    output.write_text(output.read_text() + output.read_text().replace("answer to", "later"))

    assert run.to_arrow()["model_output"].to_pylist() == ["later a", None]
    assert "more than once" in caplog.text
    output.write_text("")
    with pytest.raises(JobError, match="lacks 2 of the job's rows"):
        run.to_pandas()


def test_a_failed_job_with_no_output_resumes_and_each_run_keeps_its_own_rows(answer, server, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["a", ""])
    with pytest.raises(JobError):
        answer(source, max_error_rate=0)

    first = answer(source)
    assert (first.get_result()["reused_rows"], server.prompts) == (1, ["a"])
    second = answer(source, output_column="again", limit=1)

    assert sorted(first.to_arrow()["prompt"].to_pylist()) == ["", "a"]
    assert second.to_pandas()["again"].tolist() == [answer_to("a")]
    assert Path(first.get_result()["output_table"]).is_file()


def test_an_empty_table_comes_back_with_the_jobs_columns(answer):
    run = answer(pa.table({"prompt": pa.array([], pa.string())}))

    assert run.to_pandas().shape == run.to_polars().shape == (0, 8)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("gs://b/in.jsonl", {"runner": "DataflowRunner"}, "output_table: is required, except for a local"),
        (SUBSCRIPTION, {}, "output_table: is required, except for a local"),
        ([], {"table_operation": "append"}, "table_operation would do nothing without output_table"),
        ([], {"escape_formulas": False}, "escape_formulas would do nothing"),
    ],
)
def test_what_needs_an_output_is_refused_without_one(answer, table, options, message):
    with pytest.raises(ConfigurationError, match=message):
        answer(table, **options)
