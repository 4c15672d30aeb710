"""The row contract: every row comes out once, answered or with the reason why not."""

import datetime
import itertools
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_llm import JobError
from tests.support.jobs import codes, read_jsonl, run_job, write_jsonl
from tests.support.stand_in import answer_to


@pytest.fixture
def answer(server, tmp_path):
    def run(rows, **options):
        source = write_jsonl(tmp_path / "in.jsonl", rows)
        run.report = run_job(source, tmp_path / "out.jsonl", endpoint=server.url, **options)
        return read_jsonl(tmp_path / "out.jsonl")

    return run


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("prefix_batching", ["auto", "keyed", "off"])
def test_small_inputs_work(answer, count, prefix_batching):
    prompts = [f"p{index}" for index in range(count)]
    rows = answer(prompts, prefix_batching=prefix_batching)

    assert sorted((row["prompt"], row["model_output"]) for row in rows) == [
        (p, answer_to(p)) for p in prompts
    ]


def test_a_row_keeps_its_columns_and_gains_the_contracts(answer, server):
    (row,) = answer([{"prompt": "hello", "n": 2**62 + 1, "tags": ["a"]}], output_column="reply")

    assert row.pop("reply_row_id")
    assert row == {
        "prompt": "hello",
        "n": 2**62 + 1,
        "tags": ["a"],
        "reply": answer_to("hello"),
        "reply_error": None,
        "reply_finish_reason": "stop",
        "reply_prompt_tokens": 2,
        "reply_cached_tokens": 1,
        "reply_completion_tokens": 4,
    }
    assert (server.requests[0]["max_tokens"], server.requests[0]["temperature"]) == (512, 0)


def test_bad_rows_become_error_rows_among_good_ones(server, tmp_path):
    prompts = ["good", "long " * 9000, "", None, "lone \ud800", "fine"]
    source = write_jsonl(tmp_path / "in.jsonl", [{"id": i, "prompt": p} for i, p in enumerate(prompts)])
    source.write_text(source.read_text() + "not json\n")

    report = run_job(source, tmp_path / "out.jsonl", endpoint=server.url, report=tmp_path / "report.json")

    rows = read_jsonl(tmp_path / "out.jsonl")
    bad = dict.fromkeys([2, 3, 4, None], "invalid_input")
    assert codes(rows, "id") == {0: None, 1: "prompt_too_long", 5: None, **bad}
    assert all((row["model_output"] is None) == bool(row["model_output_error"]) for row in rows)
    assert f"{source}, line 7" in next(row["model_output_error"] for row in rows if row["id"] is None)
    assert {code: error["count"] for code, error in report["errors"].items()} == {
        "invalid_input": 4,
        "prompt_too_long": 1,
    }
    assert json.loads((tmp_path / "report.json").read_text()).items() < report.items()


def test_row_ids_are_unique_and_the_same_in_any_order(answer):
    prompts = ["a", "b", "a", "c", "a"]
    first, second = (
        {(r["prompt"], r["model_output_row_id"]) for r in answer(p)} for p in (prompts, sorted(prompts))
    )

    assert first == second
    assert len({row_id for _, row_id in first}) == 5


def test_identical_greedy_requests_are_sent_once_however_many(answer, server):
    count = 3000
    rows = answer([{"id": index, "prompt": "same"} for index in range(count)])

    assert sorted(row["id"] for row in rows if row["model_output"]) == list(range(count))
    assert len(server.requests) == 1
    assert (answer.report["requests"], answer.report["duplicate_rows"]) == (1, count - 1)


def test_sampled_requests_are_not_merged(answer, server):
    assert len(answer(["same"] * 4, temperature=0.8)) == len(server.requests) == 4


def test_null_and_repeated_keys_are_errors(answer):
    keys = [1, 2, 2, None]
    rows = answer([{"id": key, "prompt": f"p{index}"} for index, key in enumerate(keys)], pk_column="id")

    assert codes(rows) == {"p0": None, "p1": "duplicate_key", "p2": "duplicate_key", "p3": "invalid_input"}
    assert "model_output_row_id" not in rows[0]


def test_keep_columns_and_limit(answer):
    table = [{"id": index, "prompt": f"p{index}", "big": "x"} for index in range(20)]
    first, second = (
        answer(table, keep_columns=["id"], limit=5, table_operation="overwrite") for _ in range(2)
    )

    assert len(first) == 5
    assert {row["id"] for row in first} == {row["id"] for row in second}
    assert [name for name in first[0] if not name.startswith("model_output")] == ["id"]


@pytest.mark.parametrize("key", [{"prefix_column": "tenant"}, {"key_fn": lambda row: row["tenant"]}])
@pytest.mark.parametrize("prefix_batching", ["ordered", "keyed"])
def test_a_key_of_the_users_groups_requests(answer, server, key, prefix_batching):
    table = [{"tenant": index % 3, "prompt": f"{index} of {index % 3}"} for index in range(30)]
    answer(table, max_in_flight=1, prefix_batching=prefix_batching, **key)

    tenants = [prompt[-1] for prompt in server.prompts]
    assert sum(a != b for a, b in itertools.pairwise(tenants)) == 2


def test_a_key_fn_that_raises_fails_its_own_row(answer):
    rows = answer([{"prompt": "a", "team": "X"}, {"prompt": "b"}], key_fn=lambda row: row["team"].lower())

    assert codes(rows) == {"a": None, "b": "invalid_input"}


def test_a_row_that_the_output_cannot_hold_is_not_paid_for(server, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a", "note": "lone \ud800"}, {"prompt": "b"}])
    run_job(source, tmp_path / "out.parquet", endpoint=server.url)

    assert codes(pq.read_table(tmp_path / "out.parquet").to_pylist()) == {"a": "invalid_input", "b": None}
    assert server.prompts == ["b"]


def test_sparks_timestamps_keep_their_value(server, tmp_path):
    table = pa.table({"prompt": ["a"], "until": [datetime.datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    run_job(tmp_path / "in.parquet", tmp_path / "out.parquet", endpoint=server.url)

    assert pq.read_table(tmp_path / "out.parquet")["until"] == table["until"]


@pytest.mark.parametrize(
    ("good", "bad", "max_error_rate", "passes"),
    [(0, 2, None, False), (1, 10, None, True), (100, 11, None, False), (250, 11, None, True),
     (3, 1, 0.25, True), (3, 1, 0.2, False), (0, 2, 1, True)],
)  # fmt: skip
def test_the_error_gate(answer, tmp_path, good, bad, max_error_rate, passes):
    prompts = ["good"] * good + [""] * bad
    if passes:
        assert len(answer(prompts, max_error_rate=max_error_rate)) == good + bad
    else:
        with pytest.raises(JobError, match=r"(?s)the prompt is empty.*max_error_rate"):
            answer(prompts, max_error_rate=max_error_rate)
        assert not (tmp_path / "out.jsonl").exists()


def test_a_table_in_memory_and_a_text_file_are_inputs_too(server, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n")
    for source in (pd.DataFrame({"prompt": ["a", "b"]}), tmp_path / "in.txt"):
        run_job(source, tmp_path / "out.jsonl", endpoint=server.url)

        assert codes(read_jsonl(tmp_path / "out.jsonl")) == {"a": None, "b": None}
