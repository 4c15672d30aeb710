"""A 200 that is malformed is sent again, and never stored."""

import pytest
from aiohttp import web

import beam_llm
from beam_llm.engine.wire import ROUTES, RetryableError
from tests.support.jobs import codes, read_jsonl, run_job
from tests.support.stand_in import answer_to, event_stream, prompt_text

GOOD = {"message": {"content": "spoilt"}, "finish_reason": "stop"}


def with_message(**fields):
    return {"choices": [{**GOOD, "message": fields}]}


MALFORMED = [
    {"choices": [GOOD], "usage": {"prompt_tokens": "many"}},
    {"choices": [GOOD], "usage": {"completion_tokens": 2**63}},
    {"choices": [GOOD], "usage": {"prompt_tokens_details": {"cached_tokens": True}}},
    {"choices": [GOOD], "usage": {"prompt_tokens_details": 3}},
    {"choices": [GOOD], "usage": [1]},
    {"choices": "text"},
    {"choices": GOOD},
    {"choices": [GOOD, None]},
    {"choices": [{**GOOD, "index": "0"}]},
    {"choices": [{**GOOD, "finish_reason": 1}]},
    {"choices": [{"text": ["a"]}]},
    {"choices": [{"message": "a"}]},
    {"choices": [{"delta": {"content": 1}}]},
    {"choices": [{**GOOD, "logprobs": [1]}]},
    {"choices": [{**GOOD, "logprobs": {"content": [{"top_logprobs": [{"logprob": "low"}]}]}}]},
    {"choices": [{**GOOD, "logprobs": {"tokens": ["a"], "top_logprobs": [{"a": "low"}]}}]},
    with_message(content=["a", "b"]),
    with_message(content=[{"type": "text", "text": 1}]),
    with_message(content="a", reasoning={}),
    with_message(tool_calls=["f"]),
    with_message(tool_calls=[{"function": {"name": 1}}]),
]


@pytest.mark.parametrize("body", MALFORMED, ids=str)
def test_a_field_of_the_wrong_type_is_a_transient_error(body):
    with pytest.raises(RetryableError, match="malformed"):
        ROUTES["chat"].validate(body)


@pytest.mark.parametrize(
    "body",
    [
        {"choices": [{}]},
        {"choices": [{"text": "", "logprobs": {"tokens": ["a"], "top_logprobs": [None]}}], "usage": None},
        with_message(content=None, refusal="No."),
        with_message(content=[{"type": "text", "text": "a"}, {"type": "thinking", "thinking": []}]),
        with_message(content=None, tool_calls=[{"id": "1", "function": {"name": "f", "arguments": "{}"}}]),
    ],
    ids=str,
)
def test_a_well_formed_reply_passes_even_with_no_answer(body):
    assert ROUTES["chat"].validate(body) is None


def test_a_malformed_reply_is_retried(server, tmp_path):
    spoilt = {str(number): web.json_response(body) for number, body in enumerate([*MALFORMED, [GOOD]])}
    spoilt["deep"] = web.Response(text="[" * 100_000)
    rows = [{"prompt": prompt} for prompt in spoilt]
    server.intercept = lambda body, request: spoilt.pop(prompt_text(body), None)

    run_job(rows, tmp_path / "out.jsonl", endpoint=server.url)

    answers = {row["prompt"]: row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl")}
    assert answers == {row["prompt"]: answer_to(row["prompt"]) for row in rows}


def test_a_reply_that_stays_malformed_is_an_error_row_until_the_server_is_repaired(server, tmp_path):
    def run():
        rows, options = [{"prompt": "a"}, {"prompt": "b"}], {"checkpoint_path": tmp_path / "checkpoint"}
        run_job(rows, tmp_path / "out.jsonl", endpoint=server.url, max_request_retries=1, **options)
        return codes(read_jsonl(tmp_path / "out.jsonl"))

    server.intercept = lambda body, request: {"content": ["x", "y"]} if prompt_text(body) == "b" else None
    assert run() == {"a": None, "b": "rejected"}

    server.intercept = lambda body, request: None
    assert run() == {"a": None, "b": None}
    assert server.prompts.count("a") == 1


def test_a_malformed_stream_is_retried(server, tmp_path):
    @beam_llm.output_formatter(stream=True)
    def joined(row, chunks):
        return "".join(chunk.text for chunk in chunks)

    start, end = ({"choices": [{"delta": {"content": "spoilt"}, "finish_reason": r}]} for r in (None, "stop"))
    events = [*MALFORMED, "<html>", {"choices": [{"index": 1, "delta": {"content": "never finished"}}]}]
    spoilt = {str(number): event_stream(start, event, end) for number, event in enumerate(events)}
    rows = [{"prompt": prompt} for prompt in spoilt]
    server.intercept = lambda body, request: spoilt.pop(prompt_text(body), None)

    run_job(rows, tmp_path / "out.jsonl", endpoint=server.url, output_formatter=joined, max_new_tokens=2)

    assert [row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["t1 t2 "] * len(rows)
