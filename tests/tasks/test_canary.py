"""The trial request: what it exposes, and the form of the constraint that it settles on."""

import json

import pytest

from beam_llm import ConfigurationError
from beam_llm.tasks import canary
from tests.support.jobs import codes, run_job, write_jsonl
from tests.support.stand_in import error, prompt_text

SHORT_TEXT = {"type": "string", "minLength": 2, "maxLength": 9}


def sent_schema(body):
    return body["response_format"]["json_schema"]["schema"]


@pytest.mark.parametrize(
    ("options", "message", "cause"),
    [
        ({"reasoning_parser": "qwen3"}, {"reasoning": "The sea is wide."}, 'reasoning_parser="none"'),
        ({"reasoning_parser": "qwen3", "output_schema": "n int"}, {"reasoning": "{}"}, "for thinking"),
        ({"output_schema": "n int"}, {}, "got no answer"),
        ({"output_schema": "n int"}, {"content": []}, "neither text nor a tool call"),
        ({"output_schema": "n int"}, {"content": ""}, "got an empty answer"),
    ],
)
def test_a_finished_trial_with_no_answer_stops_the_job(server, tmp_path, options, message, cause):
    server.intercept = lambda body, request: {"content": None, **message}
    source = write_jsonl(tmp_path / "in.jsonl", ["a", "b"])

    with pytest.raises(ConfigurationError, match=cause):
        run_job(source, tmp_path / "out.jsonl", endpoint=server.url, **options)
    assert server.prompts == [canary.PROMPT]


def test_a_trial_that_is_cut_off_while_it_thinks_passes(generate, server):
    thinking = {"content": None, "reasoning": "Well", "finish_reason": "length"}
    server.intercept = lambda body, request: thinking if canary.PROMPT in str(body) else None
    (row,) = generate(["a"], reasoning_parser="qwen3", system_prompt="/think")

    assert row["model_output_error"] is None
    assert server.prompts == [f"/think\n{canary.PROMPT}", "/think\na"]


@pytest.mark.parametrize("otherwise", [lambda: None, lambda: error(400, "unknown field")])
def test_choices_fall_back_to_a_json_enum(generate, server, tmp_path, otherwise):
    def intercept(body, request):
        if "structured_outputs" in body:
            return otherwise()
        return {"content": f" {json.dumps(sent_schema(body)['enum'][1])}\n"}

    server.intercept = intercept
    options = {"output_choices": ["yes", "très sûr"], "checkpoint_path": tmp_path}
    rows = generate(["a", "b"], **options) + generate(["a"], **options)

    assert [row["model_output"] for row in rows] == ["très sûr"] * 3
    assert sorted(server.prompts) == [canary.PROMPT, canary.PROMPT, "a", "b"]


def test_completions_fall_back_to_a_top_level_schema(generate, server):
    server.intercept = lambda body, request: {"content": '{"n": 1}'} if "json_schema" in body else None
    (row,) = generate(["a"], api="completions", output_schema="n int")

    assert row["model_output"] == {"n": 1}
    assert "response_format" not in server.requests[-1]


@pytest.mark.parametrize(("unknown", "pattern"), [(r"\d", "^[0-9]$"), ("^", None)])
def test_a_pattern_that_the_server_refuses_is_rewritten_or_only_validated(generate, server, unknown, pattern):
    def intercept(body, request):
        if unknown in sent_schema(body).get("pattern", ""):
            return error(400, "Failed to transform json schema into a grammar")
        return {"content": json.dumps(prompt_text(body))}

    server.intercept = intercept
    rows = generate(["1", "a"], output_schema={"type": "string", "pattern": r"^\d$"})

    assert codes(rows) == {"1": None, "a": "invalid_output"}
    assert sent_schema(server.requests[-1]).get("pattern") == pattern


def test_a_strings_length_is_validated_and_not_sent_since_that_would_forbid_quotes(generate, server):
    server.intercept = lambda body, request: {"content": json.dumps({"minLength": [prompt_text(body)]})}
    schema = {"type": "object", "properties": {"minLength": {"type": "array", "items": SHORT_TEXT}}}
    rows = generate(['"a"\nb', "a", "a" * 10], output_schema=schema)

    assert sent_schema(server.requests[-1])["properties"]["minLength"]["items"] == {"type": "string"}
    assert codes(rows) == {'"a"\nb': None, "a": "invalid_output", "a" * 10: "invalid_output"}
