"""A row succeeds only with a real prompt and a real answer."""

import contextlib
import json

import numpy as np
import pytest
from aiohttp import web

import beam_llm
from tests.support.jobs import codes, read_jsonl, run_job
from tests.support.stand_in import MODEL, answer_to, prompt_text


class Opaque:
    def __init__(self, content):
        self.content = content


def reply_with(server, choices):
    server.intercept = lambda body, request: web.json_response({"choices": choices(prompt_text(body))})


def choice(index=0, **message):
    return {"index": index, "message": message, "finish_reason": "stop"}


def test_a_reply_with_no_answer_is_no_success(generate, server):
    replies = {
        "null": choice(content=None),
        "bare": {},
        "no": choice(refusal="No."),
        "ok": choice(content=""),
    }
    reply_with(server, lambda prompt: [replies[prompt]])

    expected = {"null": "invalid_output", "bare": "invalid_output", "no": "rejected", "ok": None}
    assert codes(generate(list(replies))) == expected


def test_a_malformed_reply_does_not_outlast_the_servers_repair(server, tmp_path):
    def run():
        rows, options = [{"prompt": "a"}, {"prompt": "b"}], {"checkpoint_path": tmp_path / "checkpoint"}
        run_job(rows, tmp_path / "out.jsonl", endpoint=server.url, max_request_retries=1, **options)
        return {row["prompt"]: row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl")}

    server.intercept = lambda body, request: {"content": ["x", "y"]} if prompt_text(body) == "b" else None
    with contextlib.suppress(beam_llm.JobError):  # Only the rerun is judged.
        run()
    server.intercept = lambda body, request: None

    assert run() == {"a": answer_to("a"), "b": answer_to("b")}


def test_an_invalid_first_sample_does_not_fail_the_row(generate, server):
    reply_with(
        server,
        lambda prompt: [choice(content="{" if prompt == "a" else '{"n":0}'), choice(1, content='{"n":1}')],
    )
    options = {"n": 2, "temperature": 1, "output_schema": "n int"}
    (row,) = generate(["a"], output_formatter=lambda row, response: response.parsed, **options)

    assert (row["model_output_error"], row["model_output"]) == (None, {"n": 1})


@pytest.mark.parametrize(
    ("template", "good", "bad"),
    [
        ("{{ cell }}", "a", b"\x89PNG"),
        ("{{ cell | join }}", ["a"], [b"\x89PNG"]),
        ("{{ ('x' * cell) | length }}", 1, 150_000_000),
        ("Say {{ cell }}", 1.5, float("nan")),
    ],
    ids=["bytes", "joined bytes", "memory", "nan"],
)
def test_a_cell_that_makes_no_prompt_fails_its_row_unsent(generate, server, template, good, bad):
    rows = generate([{"id": 1, "cell": good}, {"id": 2, "cell": bad}], prompt_template=template)

    assert (codes(rows, "id"), len(server.requests)) == ({1: None, 2: "invalid_input"}, 1)


def test_a_misspelt_column_fails_generate(generate):
    with pytest.raises(Exception, match='Did you mean "text"'):
        generate([{"text": "a"}], prompt_column="txet")


def test_generate_gives_its_output_schema(server):
    schema = beam_llm.Generate(MODEL, endpoint=server.url).output_schema("prompt string")

    assert schema.names[:2] == ["prompt", "model_output"]


def test_row_ids_come_from_values_and_not_from_their_repr(generate):
    marked = np.zeros(5000)
    marked[2500] = 1
    values = {"zeros": np.zeros(5000), "marked": marked, "one": Opaque(1), "same": Opaque(1)}
    rows = generate([{"prompt": "a", "value": value} for value in values.values()])

    occurrences = [(type(row["value"]).__name__, row["model_output_row_id"][-1]) for row in rows]
    assert sorted(occurrences) == [("Opaque", "0"), ("Opaque", "1"), ("ndarray", "0"), ("ndarray", "0")]


def test_a_strings_length_is_not_sent_since_that_would_forbid_quotes(generate, server):
    server.intercept = lambda body, request: {"content": json.dumps({"name": '"a"'})}
    generate(
        ["a"], output_schema={"type": "object", "properties": {"name": {"type": "string", "maxLength": 9}}}
    )

    schema = server.requests[-1]["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["name"] == {"type": "string"}
