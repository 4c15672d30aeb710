import itertools
import json

import pyarrow.parquet as pq
import pytest
from openai.types import Completion, CreateEmbeddingResponse, ErrorObject
from openai.types.chat import ChatCompletion

import beam_llm
from beam_llm import ConfigurationError
from tests.models.folders import write_model
from tests.planning.support import cache_of, word_model, words
from tests.support.batch_files import BATCH, line, read_results, text_of
from tests.support.jobs import read_delta, run_job, write_jsonl
from tests.support.stand_in import MODEL, answer_to, error


@pytest.fixture
def run(server, tmp_path):
    def run(lines, output=None, **options):
        server.requests.clear()
        source = tmp_path / "batch.txt"
        source.write_text(
            "".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in lines)
        )
        options = {**BATCH, "endpoint": server.url, "max_error_rate": 1, **options}
        return run_job(source, output or tmp_path / "out.jsonl", **options)

    return run


def test_the_openai_package_parses_the_result_of_each_kind_of_line(run, server, tmp_path):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"default": None}}}]
    lines = [
        line("chat", "Hi", model="gpt-4o-mini", n=2, tools=tools, temperature=None),
        line("completion", "Once", "completions", max_tokens=2),
        line("embedding", ["one", "two"], "embeddings"),
        line("long", "word " * 2000),
    ]
    report = run(lines)

    results = read_results(tmp_path / "out.jsonl")
    bodies = {name: result["response"]["body"] for name, result in results.items()}
    assert [c.message.content for c in ChatCompletion.model_validate(bodies["chat"]).choices] == [
        answer_to("Hi")
    ] * 2
    assert Completion.model_validate(bodies["completion"]).choices[0].finish_reason == "length"
    assert [
        len(each.embedding) for each in CreateEmbeddingResponse.model_validate(bodies["embedding"]).data
    ] == [384] * 2
    assert ErrorObject.model_validate(bodies["long"]["error"]).code == "prompt_too_long"
    for name, result in results.items():
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert list(result["response"]) == ["status_code", "request_id", "body"]
        assert (result["response"]["status_code"], bool(result["error"])) == (
            (400, True) if name == "long" else (200, False)
        )
    assert len({result["id"] for result in results.values()}) == 4
    sent = [each["body"] | {"model": MODEL} for each in lines]
    assert sorted(server.requests, key=sent.index) == sent, "a body gets none of a job's defaults"
    assert (report["rows"], report["error_rows"], report["cut_off_rows"]) == (4, 1, 1)


def test_a_bad_line_fails_alone(run, server, tmp_path):
    server.intercept = lambda body, request: error(404, "Not Found") if "input" in body else None
    image = [{"type": "image_url", "image_url": {"url": f"{server.url}/image.png"}}]
    bad = [
        (line("url", "Q") | {"url": "/v1/responses"}, '"url" must be one of /v1/chat/completions'),
        (line("method", "Q") | {"method": "GET"}, "must be POST"),
        (line("body", "Q") | {"body": "text"}, 'must be an object with "messages"'),
        (line("roles", "Q", messages=["Q"]), "each have a role"),
        (line("stream", "Q", stream=True), "cannot stream"),
        (line("surrogate", "\ud800"), "lone surrogate"),
        (line("image", image), "image_hosts"),
        (line("absent", "Q", "embeddings"), "HTTP 404"),
        (line("", "Q"), 'no "custom_id"'),
    ]
    run([*(each for each, _ in bad), '{"custom_id": "cut', "", line(7, "Q") | {"url": "/chat/completions"}])

    results = read_results(tmp_path / "out.jsonl")
    assert text_of(results.pop("7")) == answer_to("Q")
    assert "batch.txt, line 10: the row is not JSON" in results.pop(None)["error"]["message"]
    for each, message in bad:
        assert message in results[each["custom_id"]]["error"]["message"]
    assert len(server.requests) == 2


def test_lines_are_ordered_deduplicated_and_resumed(run, server, tmp_path):
    server.adapters = {"legal-v1": "/adapters/legal"}
    grid = itertools.product(range(2), "xy", ["legal", MODEL])
    lines = [line(f"{n}{topic}{model}", f"{topic * 200} {n}", model=model) for n, topic, model in grid]
    lines += [lines[0] | {"custom_id": "again"}, line("typo", "Q", model="legl")]
    sampled = [line(f"sampled {n}", "Q", temperature=None) for n in range(2)]
    options = {"adapters": {"legal": "legal-v1"}, "checkpoint_path": tmp_path / "kept", "max_in_flight": 1}
    report = run([*lines, *sampled], **options)

    order = [(body["model"], text[0]) for body, text in zip(server.requests, server.prompts, strict=True)]
    assert (len(order), len(list(itertools.groupby(order))), report["duplicate_rows"]) == (10, 5, 1)
    first = read_results(tmp_path / "out.jsonl")
    assert first["again"]["response"]["body"]["model"] == "legal-v1"
    assert 'Did you mean "legal"' in first["typo"]["error"]["message"]

    run([*sampled, *lines, line("new", "New")], **options)
    second = read_results(tmp_path / "out.jsonl")
    assert server.prompts == ["New"]
    assert all(second[name]["response"]["body"] == first[name]["response"]["body"] for name in first)


@pytest.mark.parametrize("kind", ["parquet", "bigquery"])
def test_a_table_gets_each_line_with_its_text_and_its_whole_response(run, kind, tmp_path, request):
    lines = [line("chat", "Hi"), line("embedding", "Hi", "embeddings"), line("bad", "Hi") | {"url": None}]
    if kind == "bigquery":
        bigquery, temp = request.getfixturevalue("bigquery"), request.getfixturevalue("gcs")
        run(lines, bigquery.location("out"), pipeline_options={"temp_location": temp})
        rows = bigquery.rows("out")
    else:
        run(lines, tmp_path / "out.parquet")
        rows = pq.read_table(tmp_path / "out.parquet").to_pylist()

    def parsed(value):
        return json.loads(value) if isinstance(value, str) else value

    bad, chat, embedding = sorted(rows, key=lambda row: row["custom_id"])
    assert (chat["model_output"], chat["model_output_completion_tokens"]) == (answer_to("Hi"), 4)
    assert parsed(chat["body"]) == lines[0]["body"]
    assert len(parsed(embedding["model_output_response"])["data"][0]["embedding"]) == 384
    assert (embedding["model_output_error"], bad["model_output_error"][:13]) == (None, "invalid_input")


def test_a_merge_sends_the_lines_that_changed_or_whose_adapter_did(run, server, tmp_path):
    options = {"table_operation": "merge", "pk_column": "custom_id", "adapters": {"legal": "legal"}}
    for weights, last in (("/v1", "old"), ("/v2", "new")):
        server.adapters = {"legal": weights}
        run(
            [line("a", "same"), line("b", "legal", model="legal"), line("c", last)],
            f"delta:{tmp_path}/out",
            **options,
        )

    assert sorted(server.prompts) == ["legal", "new"]
    answers = {row["custom_id"]: row["model_output"] for row in read_delta(tmp_path / "out")}
    assert answers == {"a": answer_to("same"), "b": answer_to("legal"), "c": answer_to("new")}
    with pytest.raises(ConfigurationError, match="result lines can be neither merged nor retried"):
        run([line("a", "same")], **options)


def test_a_managed_embedding_model_is_sent_only_embedding_lines(managed, tmp_path):
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    model = write_model(tmp_path / "embedder", {"modules.json": modules, "1_Pooling/config.json": {}})
    source = write_jsonl(tmp_path / "in.jsonl", [line("chat", "Hi"), line("embedding", "Hi", "embeddings")])
    report = run_job(source, tmp_path / "out.jsonl", **BATCH, **managed.options(model_name=model))

    assert report["requests"] == 1 and "pooling" in managed.starts[0]["arguments"]
    assert "only embeds" in read_results(tmp_path / "out.jsonl")["chat"]["error"]["message"]


def test_a_plan_counts_chat_and_completion_lines(tmp_path):
    lines = [line(f"chat {n}", f"{words(38, 0)} w{n}", max_tokens=8) for n in range(3)]
    lines += [line("plain", words(9, 1), "completions"), line("stray", "w1", "embeddings")]
    source = write_jsonl(tmp_path / "in.jsonl", lines)
    plan = beam_llm.plan(source, word_model(tmp_path / "model"), **BATCH, **cache_of(100), max_model_len=64)
    assert (plan.requests, plan.invalid_rows, plan.prompt_tokens) == (4, 1, 3 * 42 + 10)
    assert plan.planned_tokens == 42 + 2 * 2 + 10


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"prompt_column": "body"},
        {"input_schema": "body string"},
        {"keep_columns": ["url"]},
        {"adapter_column": "url", "adapters": {"a": "a"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_would_do_nothing_is_refused(run, options):
    with pytest.raises(ConfigurationError, match=f"{next(iter(options))} would do nothing"):
        run([line("a", "Q")], **options)
