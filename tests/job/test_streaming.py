"""Streams from `TestStream` and from a loopback Pub/Sub, through the stand-in server, into each sink."""

import json

import pyarrow as pa
import pytest
from deltalake import DeltaTable
from google.cloud.bigquery import SchemaField, Table

from beam_llm.connectors.delta import DeltaSink
from beam_llm.job.spec import JobSpec
from beam_llm.job.submit import Submission
from tests.support.stand_in import MODEL, StandIn, answer_to
from tests.support.streams import ANSWERS, PAUSE, SUBSCRIPTION, FakePubSub, run_stream


@pytest.fixture
def server():
    with StandIn() as running:
        yield running


@pytest.fixture
def model(server):
    return {"model_name": MODEL, "endpoint": server.url}


def by_id(rows):
    return sorted(rows, key=lambda row: int(row["model_output_row_id"]))


def delta_rows(path):
    return by_id(pa.table(DeltaTable(path).scan()).to_pylist())


def test_messages_are_answered_into_a_new_bigquery_table(bigquery, server, model):
    server.intercept = lambda body, request: {"content": '{"team": "billing", "tags": ["a", "b"]}'}
    messages = [
        {"body": "Charged twice", "at": "2026-01-02T03:04:05Z", "more": {"a": [1]}},
        {"body": "Zürich 東京", "at": None},
        {"body": "When?", "at": "soon"},
    ]

    counts = run_stream(
        messages,
        **model,
        output_table=bigquery.location("out"),
        input_schema="body string, at timestamp",
        prompt_template="Triage: {{ body }}",
        output_schema="struct<team:string,tags:array<string>>",
        partition_by="at",
    )

    first, second, bad = by_id(bigquery.rows("out"))
    assert first["model_output"] == second["model_output"] == {"team": "billing", "tags": ["a", "b"]}
    assert (first["at"].isoformat(), first["_overflow"]) == (
        "2026-01-02T03:04:05+00:00",
        {"more": {"a": [1]}},
    )
    assert (second["body"], second["_overflow"], second["model_output_error"]) == ("Zürich 東京", None, None)
    assert bad["model_output_error"].startswith('invalid_input: the message has a value in "at" that is not')
    assert json.loads(bad["_overflow"]["data"]) == messages[2]
    assert (counts["rows_read"], counts["rows"], counts["errors_invalid_input"]) == (3, 3, 1)
    assert bigquery.client.get_table(bigquery.table_id("out")).time_partitioning.field == "at"


def test_a_row_that_bigquery_refuses_is_kept_and_counted(bigquery, server, model):
    def narrow_a_column(body, request):
        if not server.answered:
            table = bigquery.client.get_table(bigquery.table_id("out"))
            bigquery.client.delete_table(table)
            fields = [SchemaField("n", "INTEGER") if field.name == "n" else field for field in table.schema]
            bigquery.client.create_table(Table(table.reference, fields))

    server.intercept = narrow_a_column
    messages = [{"n": "1"}, {"n": "two"}, {"n": "3"}]

    counts = run_stream(messages, **model, output_table=bigquery.location("out"), prompt_template="{{ n }}")

    [refused] = bigquery.rows("out_refused")
    assert [row["n"] for row in by_id(bigquery.rows("out"))] == [1, 3]
    assert json.loads(refused["row_json"])["model_output"] == answer_to("two")
    assert "Cannot convert" in refused["reason"]
    assert counts["rows_refused"] == 1


BAD = [
    (b"\xff\xfe{}", "invalid_input: the message is not UTF-8"),
    (b"", "invalid_input: the message is not JSON"),
    (b"[1, 2]", "invalid_input: the message is not a JSON object"),
    (b'{"prompt": ' + b"[" * 5000 + b"]" * 5000 + b"}", "invalid_input: the message is nested more than"),
    ({"promt": "a"}, 'invalid_input: "prompt" is null'),
    ({"prompt": {"a": 1}}, 'invalid_input: "prompt" holds dict, not text'),
    ({"prompt": "\ud800"}, "invalid_input: the request cannot be sent"),
    ({"prompt": "é" * 1_600_000}, "prompt_too_long: "),
    ({"prompt": "a", "params": {"temprature": 1}}, 'invalid_input: "temprature" is not a parameter'),
    ({"prompt": "raise"}, "invalid_input: key_fn raised ValueError: xxx"),
    ({"prompt": "object"}, "invalid_input: no request could be made: TypeError: key_fn returned a object"),
    ({"prompt": "no shards"}, "invalid_input: no request could be made: ConfigurationError: num_shards"),
]


def fussy_key(row):
    if row["prompt"] == "raise":
        raise ValueError("x" * 10_000_000)
    return object() if row["prompt"] == "object" else row["prompt"]


@pytest.mark.parametrize("sink", ["bigquery", "delta"])
def test_every_bad_message_is_an_error_row_and_its_neighbours_are_answered(sink, bigquery, tmp_path, model):

    run_stream(
        [{"prompt": "first"}, *(message for message, _ in BAD), {"prompt": "good"}],
        **model,
        output_table=bigquery.location("out") if sink == "bigquery" else f"delta:{tmp_path}",
        params_column="params",
        key_fn=fussy_key,
        prefix_shards=lambda key: 0 if key == "no shards" else 2,
    )

    first, *bad, last = by_id(bigquery.rows("out")) if sink == "bigquery" else delta_rows(tmp_path)
    assert [first["model_output"], last["model_output"]] == [answer_to("first"), answer_to("good")]
    for row, (_, error) in zip(bad, BAD, strict=True):
        assert (row["model_output"], row["model_output_error"][: len(error)]) == (None, error)


def test_a_template_reaches_into_undeclared_columns_and_one_message_cannot_stall_it(tmp_path, model):
    messages = [{"ticket": {"update": "shipped"}, "n": 3}, {"ticket": {}, "n": "4"}]

    run_stream(
        messages, **model, output_table=f"delta:{tmp_path}", prompt_template="{{ ticket.update }} {{ n }}"
    )

    good, bad = delta_rows(tmp_path)
    assert (good["ticket"], good["n"]) == ('{"update":"shipped"}', "3")
    assert good["model_output"] == answer_to("shipped 3")
    assert 'there is no field "update"' in bad["model_output_error"]


def test_messages_with_one_prefix_reach_the_server_together(tmp_path, server, model):
    prompts = [f"tenant {number % 3}\n\nquestion {number}" for number in range(12)]

    run_stream([{"prompt": p} for p in prompts], **model, output_table=f"delta:{tmp_path}", max_in_flight=1)

    tenants = [prompt.partition("\n")[0] for prompt in server.prompts]
    assert sorted(server.prompts) == sorted(prompts)
    assert tenants == sorted(tenants, key=tenants.index)


def test_delta_commits_once_a_window_even_if_each_commit_is_retried(tmp_path, model, monkeypatch):
    commit, tries = DeltaSink.commit, []

    def fail_after_each_first_try(self, staged, write):
        commit(self, staged, write)
        tries.append(write.token)
        if tries.count(write.token) == 1:
            raise ConnectionError("the reply was lost")

    monkeypatch.setattr(DeltaSink, "commit", fail_after_each_first_try)
    messages = [{"prompt": f"q{number}", "team": "ab"[number % 2]} for number in range(9)]

    run_stream(
        [*messages[:4], PAUSE, *messages[4:]],
        **model,
        output_table=f"delta:{tmp_path}",
        keep_columns="prompt,team",
        partition_by="team",
    )

    assert [{"prompt": row["prompt"], "team": row["team"]} for row in delta_rows(tmp_path)] == messages
    assert (DeltaTable(tmp_path).version(), DeltaTable(tmp_path, version=0).count(), len(tries)) == (1, 4, 4)


def test_a_submitted_job_answers_a_subscription_into_a_topic_while_it_runs(server, model):
    server.intercept = lambda body, _: {"content": "x" * 7_000_000} if "essay" in str(body) else None
    spec = JobSpec.parse(
        **model, input_source=SUBSCRIPTION, output_table=ANSWERS, max_batch_duration_secs=0.1
    )

    with FakePubSub() as pubsub:
        result = Submission.prepare(spec, {"runner": "DirectRunner"}, "").submit()
        try:
            ids = [pubsub.send(message) for message in ({"prompt": "hi", "n": 1}, b"{", {"prompt": "essay"})]
            published = [pubsub.published.get(timeout=120) for _ in ids]
        finally:
            result.cancel()

    good, broken, large = rows = by_id({**json.loads(m.data), **m.attributes} for m in published)
    assert [row["model_output_row_id"] for row in rows] == ids
    assert [row.get("error_code") for row in rows] == [None, "invalid_input", "invalid_output"]
    assert (good["model_output"], good["_overflow"]) == (answer_to("hi"), {"n": 1})
    assert broken["_overflow"] == {"data": "{"}
    assert (large["prompt"], large["model_output"]) == ("essay", None)
    assert "too large for Pub/Sub" in large["model_output_error"]
