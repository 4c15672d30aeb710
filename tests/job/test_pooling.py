"""The tasks `embed`, `score` and `classify` on the stand-in server. tests/real and tests/slow have models."""

import itertools
import math
import random

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web

import beam_llm
from beam_llm import ConfigurationError, JobError
from tests.models.folders import write_model
from tests.planning.support import word_model, words
from tests.support.jobs import codes, read_delta, read_jsonl, run_job
from tests.support.pipelines import collect
from tests.support.stand_in import MODEL, score_of, texts_of, vector_of
from tests.support.streams import run_stream

POOLING = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
EMBEDDER = {"modules.json": [POOLING], "1_Pooling/config.json": {"pooling_mode_mean_tokens": True}}
GENERATOR = {"config.json": {"architectures": ["LlamaForCausalLM"]}}


def classifier(*labels, **more):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}
    return {"config.json": config | more}


def vector(text, *dimensions):
    return np.frombuffer(vector_of(text, *dimensions), "<f4").tolist()


def test_embeddings_go_in_lists_of_like_lengths_and_each_row_keeps_its_own_reply(server, tmp_path):
    chance = random.Random(0)
    texts = [chance.randbytes(chance.choice([5, 50, 500])).hex() for _ in range(120)]
    bad = {
        None: "invalid_input",
        " ": "invalid_input",
        "!NAN": "invalid_output",
        "x" * 9000: "prompt_too_long",
    }
    job = {"task": "embed", "endpoint": server.url, "checkpoint_path": tmp_path / "kept", "max_in_flight": 32}
    table = [{"prompt": text} for text in [*texts, *texts[:10], *bad]]

    report = run_job(table, tmp_path / "out.parquet", **job)

    output = pq.read_table(tmp_path / "out.parquet")
    assert output.column_names == ["prompt", "model_output", "model_output_row_id", "model_output_error"]
    assert output["model_output"].type == pa.list_(pa.float32())
    assert codes(rows := output.to_pylist()) == dict.fromkeys(texts) | bad
    assert all(
        row["model_output"] == (None if row["prompt"] in bad else vector(row["prompt"])) for row in rows
    )
    assert (report["rows"], report["requests"], report["duplicate_rows"]) == (134, 122, 10)
    assert report["prompt_tokens"] == sum(len(text) // 4 + 1 for text in [*texts, "!NAN"])
    lists = [body["input"] for body in server.requests if isinstance(body["input"], list)]
    assert max(map(len, lists)) == 8 and len(lists) == 16
    assert sum(len(set(map(len, each))) > 1 for each in lists) <= 4
    assert {body["encoding_format"] for body in server.requests} == {"base64"}

    server.requests.clear()
    report = run_job([*table[::-1][4:], {"prompt": "new"}], f"delta:{tmp_path}/out", **job)

    assert (server.prompts, report["reused_rows"]) == (["Hi", "new"], 130)
    assert all(row["model_output"] == vector(row["prompt"]) for row in read_delta(tmp_path / "out"))


def test_several_embeddings_of_a_row_from_a_server_that_sends_numbers(server, tmp_path):
    server.intercept = lambda body, request: body.update(encoding_format="float")
    prompts = {
        "short": {"prompt_column": "title", "dimensions": 8},
        "whole": {"prompt_template": "{{ fields }}", "field_columns": ["title", "body"]},
    }
    table = [{"title": f"title {index}", "body": "text"} for index in range(5)]

    run_job(table, tmp_path / "out.jsonl", task="embed", prompts=prompts, endpoint=server.url)

    for row in read_jsonl(tmp_path / "out.jsonl"):
        assert row["short"] == vector(row["title"], 8)
        assert row["whole"] == vector(f"title: {row['title']}\nbody: text")
    assert sorted(len(texts_of(body)) for body in server.requests) == [1, 1, 5, 5]


def test_a_querys_documents_are_scored_together(server, tmp_path):
    pairs = [{"q": query, "document": "d" * length} for length in range(1, 6) for query in ("one", "another")]
    long = {"q": "one", "document": words(900, 0)}
    table = [*pairs, long, {"q": None, "document": "null"}, {"q": "one", "document": ""}]
    server.root, server.max_model_len = str(word_model(tmp_path / "model")), 200
    server._refusal = lambda body, request: None  # It counts tokens in another way than this model.
    options = {"query_column": "q", "truncate_column": "document", "endpoint": server.url}

    run_job(table, tmp_path / "out.jsonl", task="score", **options)

    rows = read_jsonl(tmp_path / "out.jsonl")
    sent = max(server.prompts, key=len)
    assert len(sent.split()) == 198 and f"one\n{long['document']}".startswith(sent)
    assert [row["document"] for row in rows if row["model_output_truncated"]] == [long["document"]]
    assert {
        (row["q"], row["document"]): row["model_output_error"] or row["model_output"] for row in rows
    } == {
        **{(each["q"], each["document"]): score_of(f"{each['q']}\n{each['document']}") for each in pairs},
        ("one", long["document"]): score_of(sent),
        (None, "null"): 'invalid_input: "q" is null.',
        ("one", ""): 'invalid_input: "document" is empty.',
    }
    assert len(list(itertools.groupby(server.requests[-1]["queries"]))) == 2


def test_a_managed_classifier_gives_each_label_its_probability(managed, tmp_path):
    write_model(tmp_path / "classifier", classifier("short", "long"))
    options = managed.options(
        model_name=str(tmp_path / "classifier"), max_model_len=512, env_vars={"CUDA_VISIBLE_DEVICES": ""}
    )

    run_job([{"prompt": "a"}, {"prompt": "a" * 40}], f"delta:{tmp_path}/out", task="classify", **options)

    rows = sorted(read_delta(tmp_path / "out"), key=lambda row: row["prompt"])
    assert [row["model_output"] for row in rows] == ["short", "long"]
    assert rows[1]["model_output_probabilities"] == [
        {"choice": "short", "probability": pytest.approx(1 / (1 + math.exp(2)))},
        {"choice": "long", "probability": pytest.approx(1 / (1 + math.exp(-2)))},
    ]
    arguments = " ".join(managed.starts[0]["arguments"])
    assert "--runner pooling" in arguments and "enable-prefix-caching" not in arguments
    assert "--dtype float32" in arguments


def test_logits_become_probabilities_in_a_stream_too(server, tmp_path):
    server.intercept = lambda body, request: body.update(use_activation=False)
    output = f"delta:{tmp_path}/out"

    run_stream(
        [{"prompt": "a" * 40}], model_name=MODEL, endpoint=server.url, output_table=output, task="classify"
    )

    [row] = read_delta(tmp_path / "out")
    assert row["model_output"] == "long"
    assert row["model_output_probabilities"][1] == {
        "choice": "1",
        "probability": pytest.approx(1 / (1 + math.exp(-2))),
    }


def test_the_transform_and_the_handler_give_numpy_arrays(server, tmp_path):
    texts, options = ["one", "a longer one", ""], {"endpoint": server.url, "dimensions": 4}
    embed = beam_llm.Embed(MODEL, **options)
    handler = beam_llm.EmbeddingModelHandler(MODEL, **options)

    def build(pipeline):
        rows = (source := pipeline | beam.Create(texts)) | embed
        _ = rows | beam_llm.WriteToDelta(tmp_path / "out", embed.output_schema("prompt string"))
        results, dead = source | beam_llm.PrefixAwareRunInference(handler).with_exception_handling()
        return rows, results, dead.failed_inferences

    rows, results, dead = collect(build)

    vectors = [(row["prompt"], row["model_output"]) for row in rows if row["prompt"]]
    vectors += [(result.example, result.inference) for result in results]
    assert len(vectors) == 4
    assert all(each.dtype == np.float32 and each.tolist() == vector(text, 4) for text, each in vectors)
    assert [letter[0] for letter in dead] == [[""]]
    stored = {row["prompt"]: row["model_output"] for row in read_delta(tmp_path / "out")}
    assert stored == {text: vector(text, 4) if text else None for text in texts}


@pytest.mark.parametrize(
    ("intercept", "message"),
    [
        (lambda body, request: web.json_response({"detail": "Not Found"}, status=404), "for another task"),
        (lambda body, request: body.update(dimensions=16), "ignores dimensions"),
    ],
    ids=["no such API", "dimensions ignored"],
)
def test_a_server_that_cannot_do_the_task_gets_no_row(server, tmp_path, intercept, message):
    server.intercept = intercept

    with pytest.raises((ConfigurationError, JobError), match=message):
        run_job([{"prompt": "a"}], tmp_path / "out.jsonl", task="embed", dimensions=8, endpoint=server.url)

    assert server.prompts == ["Hi"]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (GENERATOR, {"task": "embed"}, 'a text generator, and cannot do task="embed"'),
        (EMBEDDER, {}, 'an embedding model, .* Set task="embed" or task="score"'),
        (EMBEDDER, {"task": "classify"}, "an embedding model"),
        (classifier("a", "b"), {"task": "score"}, "a classifier of 2 labels"),
        (classifier("a"), {"task": "embed"}, "a reranker"),
        (classifier("a", problem_type="regression"), {"task": "classify"}, "use_activation"),
        ({"modules.json": [POOLING]}, {"task": "embed"}, "lacks the folder 1_Pooling/"),
        (EMBEDDER, {"task": "embed", "dimensions": 8}, "does not allow shorter vectors"),
        ({"config.json": {"matryoshka_dimensions": [64]}}, {"task": "embed", "dimensions": 8}, "only 64"),
        (EMBEDDER, {"task": "embed", "temperature": 1}, 'temperature would do nothing with task="embed"'),
        (EMBEDDER, {"task": "score", "prompt_template": "{{ a }}"}, "prompt_template would do nothing"),
        (EMBEDDER, {"task": "embed", "extra_body": {"embed_dtype": "float16"}}, "cannot set embed_dtype"),
        (EMBEDDER, {"task": "score"}, 'column "query" is not in'),
        (GENERATOR, {"dimensions": 8}, 'dimensions would do nothing with task="generate"'),
    ],
)
def test_what_cannot_work_is_refused_at_launch(managed, tmp_path, files, options, message):
    model = str(write_model(tmp_path / "model", files))

    with pytest.raises(ConfigurationError, match=message):
        run_job([{"prompt": "a"}], tmp_path / "out.jsonl", **managed.options(model_name=model), **options)

    assert not managed.starts
