"""Merge and `retry_errors` on every kind of output, at full size, and beside a second writer."""

import datetime as dt
import decimal

import numpy as np
import polars
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from beam_llm import ConfigurationError, run_inference
from beam_llm.connectors.bigquery import BigQuerySink
from beam_llm.connectors.files import FileSink
from beam_llm.job.run import launch
from tests.chaos import test_merge_crashes
from tests.chaos.test_tasks import CASES, TEXTS, rows_sent
from tests.connectors.delta.support import commit_actions, log_actions
from tests.job.test_tasks import AnsweringAndCounting
from tests.merge import test_merge, test_retry
from tests.merge.support import PROMPTS, Output, numbered
from tests.support.jobs import read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL, answer_to, prompt_text, vector_of


@pytest.fixture
def output(request):
    return Output(request.param, request)


def on(*kinds):
    return pytest.mark.parametrize("output", kinds, indirect=True)


@on("jsonl.gz", "json", "parquet", "delta", "bigquery")
def test_nights(output):
    test_merge.test_a_night_sends_and_replaces_only_what_changed(output)


@on("jsonl", "parquet", "delta")
def test_taking_over(output):
    test_merge.test_merge_takes_over_from_an_append_that_warned(output)


@on("tsv", "parquet", "bigquery")
def test_retries(output):
    test_retry.test_three_failed_rows_of_500_cost_three_requests(output)


@on("delta", "bigquery")
def test_100_new_and_10_edited_rows_among_10_000_cost_110_requests(output):
    output.merge(numbered(10_000))
    rows = numbered(10_100)
    for row in rows[:10_000:1000]:
        row["prompt"] += " edited"
    report = output.merge(rows)

    assert (len(output.server.requests), report["requests"], report["unchanged_rows"]) == (110, 110, 9990)
    expected = {row["id"]: answer_to(row["prompt"]) for row in rows}
    assert {key: row["model_output"] for key, row in output.by_id().items()} == expected
    if output.kind == "delta":
        assert polars.read_delta(output.path).sort("id")["model_output"].to_list() == [*expected.values()]


@on("jsonl", "delta", "bigquery")
def test_a_second_writer_loses_no_row_and_repeats_no_key(output):
    """Another merge commits after this one has read the output: on Delta, within its very commit."""
    output.merge(numbered(3))
    kind, method = {
        "jsonl": (FileSink, "commit"),
        "delta": (DeltaTable, "create_write_transaction"),
        "bigquery": (BigQuerySink, "commit"),
    }[output.kind]

    def after_a_rival(*arguments, **options):
        monkeypatch.undo()
        output.merge(pa.Table.from_pylist([{"id": key, "prompt": "theirs"} for key in (1, 3, 4, 5)]))
        getattr(kind, method)(*arguments, **options)

    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(kind, method, after_a_rival)
    output.merge([{"id": key, "prompt": "fails" if key == 4 else "ours"} for key in (0, 3, 4)], ["fails"])

    answers = [row["model_output"] for _, row in sorted(output.by_id().items())]
    assert answers == [*map(answer_to, ("ours", "theirs", "row 2", "ours", "theirs", "theirs"))]


@on("jsonl")
def test_all_that_shapes_an_answer_sends_its_row_again(output):
    def sent(rows=numbered(2, note="a"), **options):  # noqa: B008
        output.merge(rows, **{"max_new_tokens": 50, **options})
        return len(output.sent)

    assert [sent(), sent(max_new_tokens=60), sent(max_new_tokens=60, batch_size=1)] == [2, 2, 0]
    upper, lower = (lambda _, reply: reply.text.upper()), (lambda _, reply: reply.text.lower())
    assert [sent(output_formatter=each) for each in (upper, upper, lower)] == [2, 0, 2]
    assert sent(numbered(2, note="b"), output_formatter=lower) == 2, "a formatter sees the whole row"

    output.server.max_model_len = 20
    cut = [{"id": 0, "prompt": "!LONG"}, {"id": 1, "prompt": "short"}]
    assert [sent(cut), sent(cut)] == [2, 0]
    output.server.max_model_len = 2048
    assert sent(cut) == 1, "the context had cut it off"


@on("jsonl")
def test_another_order_of_fields_sends_no_row_again(output):
    options = {"field_columns": "a,b", "prompt_template": "{{ fields }}"}
    same_a = [{"id": key, "a": "same " * 50, "b": f"b{key} " * 50} for key in range(4)]
    same_b = [{"id": key, "a": f"a{key} " * 50, "b": "same " * 50} for key in range(4, 40)]
    orders = [output.merge(rows, **options)["field_order"] for rows in (same_a, same_a + same_b)]

    assert (orders[0] != orders[1], len(output.sent)) == (True, 36)


@on("csv", "parquet", "delta", "bigquery")
def test_keys_of_any_plain_type_match_as_they_are_stored(output):
    moment = dt.datetime(2024, 2, 29, 12, tzinfo=dt.timezone(dt.timedelta(hours=2)))
    keys = {
        "name": "-a, b",
        "at": moment,
        "day": moment.date(),
        "sum": decimal.Decimal("10.50"),
        "data": b"\xff",
    }
    for note in ("first", "second"):
        rows = pa.Table.from_pylist([{**keys, "prompt": "a", "note": note}])
        output.merge(rows, pk_column=list(keys))

    assert output.sent == []
    assert [(row["note"], row["model_output"]) for row in output.rows()] == [("second", answer_to("a"))]


@on("delta")
def test_a_new_prompt_is_sent_alone_and_a_retry_sends_only_what_failed(output):
    rows = [test_merge.ticket(key) for key in range(3)]
    output.merge(rows, prompts={"short": PROMPTS["short"]})
    output.merge(rows, ["L b1"], prompts=PROMPTS)
    assert output.sent == ["L b0", "L b1", "L b2"]
    assert output.by_id()[1]["long_error"].startswith("rejected")

    output.merge(None, prompts=PROMPTS, retry_errors=True)
    assert output.sent == ["L b1"]
    output.merge(rows, prompts=PROMPTS)
    assert output.sent == []
    assert {key: (row["title"], row["short"], row["long"]) for key, row in output.by_id().items()} == {
        key: (f"t{key}", answer_to(f"S t{key}"), answer_to(f"L b{key}")) for key in range(3)
    }


@on("jsonl")
def test_one_of_identical_sampled_rows_gets_a_new_sample_whatever_the_checkpoint_has(output):
    options = {"temperature": 1, "checkpoint_path": output.folder / "kept", "max_in_flight": 1}

    def format_(_, reply):
        return str(1 / int(reply.text))

    def run(texts, **more):
        output.server.intercept = lambda body, _: (
            {"content": texts.pop()} if prompt_text(body) == "a" else None
        )
        output.run(["a"] * 3, None, output_formatter=format_, **options, **more)
        return {row["model_output_row_id"][-1]: row["model_output"] for row in output.rows()}

    assert run(["1", "0", "1"]) == {"0": "1.0", "1": None, "2": "1.0"}
    assert run(["2"], retry_errors=True) == {"0": "1.0", "1": "0.5", "2": "1.0"}


@on("delta")
def test_a_task_of_ones_own_is_merged_too(output):
    for text in ("first", "second"):
        output.server.requests.clear()
        places = {"input_source": numbered(1, text=text), "output_table": output.location}
        options = {"endpoint": output.server.url, "table_operation": "merge", "pk_column": "id"}
        launch(
            AnsweringAndCounting.parse(model_name=MODEL, **places, **options), {}, detach=False
        ).get_result()

    (row,) = output.rows()
    assert (output.sent, row["model_output"], row["tokens"]) == (["second"], answer_to("row 0"), 2)


@on("delta")
def test_other_writers_values_and_files_survive_a_rewrite(output):
    far = pa.array([3_000_000] * 2, pa.date32())
    table = pa.table({"id": [0, 1], "team": ["São Paulo, 1+1"] * 2, "far": far, "tags": [["a"], None]})
    write_deltalake(output.path, table, partition_by="team")
    output.merge(numbered(1))

    merged = pa.table(DeltaTable(output.path).scan()).select(table.column_names).cast(table.schema)
    assert merged.sort_by("id") == table

    commit_actions(output.path, {"add": {**log_actions(output.path, "add")[0], "path": "team=São/a.parquet"}})
    with pytest.raises(ConfigurationError, match="not URL-encoded"):
        output.merge(numbered(1))


@pytest.mark.parametrize(("kind", "operation"), [("file", "retry"), ("bigquery", "merge")])
def test_crashes(kind, operation, server, tmp_path, home, gcs, request):
    test_merge_crashes.test_all_rows_change_or_none_after_a_crash(
        kind, operation, server, tmp_path, home, gcs, request
    )


@on("jsonl")
def test_a_frame_gets_its_unchanged_rows_back_too(output):
    output.merge(numbered(2))
    options = {"endpoint": output.server.url, "table_operation": "merge", "pk_column": "id"}
    result = run_inference(polars.DataFrame(numbered(2, 1)), MODEL, output.location, **options).to_polars()

    assert result.to_dicts() == [output.by_id()[key] for key in (1, 2)]


@on("parquet", "delta")
def test_embeddings_are_merged_and_no_error_replaces_one(output):
    output.run(numbered(2), task="embed", pk_column="id")
    rows = [{"id": 0, "prompt": "!NAN"}, *numbered(2, 1)]
    reports = [output.merge(rows, task="embed") for _ in range(2)]

    assert [(report["requests"], report["kept_answers"]) for report in reports] == [(3, 1), (1, 1)]
    vectors = {key: np.array(row["model_output"], "<f4").tobytes() for key, row in output.by_id().items()}
    assert vectors == {key: vector_of(f"row {key}") for key in range(3)}


@pytest.mark.parametrize("name", CASES)
def test_a_second_night_of_any_task_sends_only_the_new_row(name, server, tmp_path):
    case, output = CASES[name], tmp_path / "out.jsonl"
    for night in (TEXTS[:3], TEXTS[:4]):
        server.requests.clear()
        source = write_jsonl(tmp_path / "in.jsonl", [{"id": text, **case.row(text)} for text in night])
        run_job(source, output, endpoint=server.url, pk_column="id", table_operation="merge", **case.options)

    assert rows_sent(server) == {TEXTS[3]}
    assert {row["id"]: case.read(row) for row in read_jsonl(output)} == {
        text: case.answer(text) for text in night
    }
