"""Which replies count as answers, and which of several samples a row gets."""

import pytest
from aiohttp import web

from beam_llm.engine.wire import Reply
from beam_llm.tasks.spec import GenerateSpec
from tests.support.jobs import codes
from tests.support.stand_in import MODEL, prompt_text

CALL = {"id": "1", "function": {"name": "look_up", "arguments": "{}"}}


def choice(finish_reason="stop", **message):
    return {"message": message, "finish_reason": finish_reason}


CHOICES = {
    "null": (choice(content=None), "invalid_output"),
    "bare": ({}, "invalid_output"),
    "null text": ({"text": None, "finish_reason": "stop"}, "invalid_output"),
    "refusal": (choice(content=None, refusal="No."), "rejected"),
    "refusal part": (choice(content=[{"type": "refusal", "refusal": "No."}]), "rejected"),
    "filtered": (choice("content_filter", content=""), "rejected"),
    "cut off": (choice("length", content=None), "truncated"),
    "all thinking": (choice(content=None, reasoning="Paris."), "truncated"),
    "empty": (choice(content=""), None),
    "empty text": ({"text": "", "finish_reason": "stop"}, None),
    "tool call": (choice("tool_calls", content=None, tool_calls=[CALL]), None),
}


def reply_with(server, choices, otherwise='{"n": 0}'):
    def intercept(body, request):
        own = choices.get(prompt_text(body), [choice(content=otherwise)])
        return web.json_response({"choices": [{**each, "index": at} for at, each in enumerate(own)]})

    server.intercept = intercept


@pytest.mark.parametrize("formatter", [None, lambda row, response: response.text])
def test_a_reply_with_no_answer_is_an_error_row(generate, server, formatter):
    reply_with(server, {prompt: [each] for prompt, (each, _) in CHOICES.items()})
    rows = generate(list(CHOICES), output_formatter=formatter)

    assert codes(rows) == {prompt: code for prompt, (_, code) in CHOICES.items()}
    assert all(row["model_output"] == (None if row["model_output_error"] else "") for row in rows)


def test_only_a_reply_with_an_answer_is_fit_for_a_checkpoint(server):
    spec = GenerateSpec.parse(model_name=MODEL, endpoint=server.url, reasoning_parser="qwen3")
    (task,) = spec.tasks(typed=False)

    for each, code in CHOICES.values():
        assert task.is_answer(Reply({"choices": [each]})) == (code is None), each
    assert task.is_answer(Reply({"choices": [choice(content=None), choice(content="yes")]}))
    assert not task.is_answer(Reply({"choices": [choice("length", content="<think>Well")]}))
    assert not task.is_answer(Reply({}))


def test_a_row_fails_only_if_none_of_its_samples_is_valid(generate, server):
    valid = choice(content='{"n": 1}')
    bad = [choice(content="{"), choice("length", content='{"n": 2}'), choice(content=None)]
    reply_with(server, {"first": [valid, *bad], "third": [*bad[:2], valid, bad[2]], "none": bad})

    def seen(row, response):
        return response.parsed, response.text, [each.parsed for each in response.choices]

    options = {"n": 4, "temperature": 1, "output_schema": "n int", "output_formatter": seen}
    rows = {row["prompt"]: row for row in generate(["first", "third", "none"], **options)}

    assert codes(rows.values()) == {"first": None, "third": None, "none": "invalid_output"}
    assert rows["first"]["model_output"] == ({"n": 1}, '{"n": 1}', [{"n": 1}, None, None, None])
    assert rows["third"]["model_output"] == ({"n": 1}, '{"n": 1}', [None, None, {"n": 1}, None])
    assert rows["third"]["model_output_raw"] == '{"n": 1}'
