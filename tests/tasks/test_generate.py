"""`Generate` in a user's pipeline: prompts in, typed answers out."""

import dataclasses
import json
import math

import apache_beam as beam
import pytest
from apache_beam.transforms.window import FixedWindows, TimestampedValue

import beam_llm
from beam_llm import ConfigurationError
from beam_llm.tasks import canary
from beam_llm.tasks.spec import GenerateSpec
from tests.models.folders import write_model
from tests.support.jobs import codes, read_jsonl, run_job, write_jsonl
from tests.support.pipelines import collect
from tests.support.stand_in import MODEL, answer_to, prompt_text

SCHEMA = "struct<team:string,score:double>"
VALID = '{"team": "ops", "score": 0.5}'


def reply_with(server, replies, otherwise=VALID):
    """`replies` has, by prompt, the answer's text or its message's fields."""

    def intercept(body, request):
        reply = replies.get(prompt_text(body), otherwise)
        return reply if isinstance(reply, dict) else {"content": reply}

    server.intercept = intercept


@dataclasses.dataclass
class Ticket:
    prompt: str


def test_a_row_may_be_a_dict_a_beam_row_a_dataclass_or_text(generate):
    rows = generate([{"prompt": "a"}, beam.Row(prompt="b"), Ticket("c"), "d"])

    assert {row["prompt"]: row["model_output"] for row in rows} == {p: answer_to(p) for p in "abcd"}


def test_rows_keep_their_windows_even_when_one_request_answers_them_all(server):
    def build(pipeline):
        return (
            pipeline
            | beam.Create([1, 12])
            | beam.Map(lambda second: TimestampedValue({"prompt": "same", "second": second}, second))
            | beam.WindowInto(FixedWindows(10))
            | beam_llm.Generate(MODEL, endpoint=server.url)
            | beam.Map(lambda row, window=beam.DoFn.WindowParam: (row["second"], int(window.start)))
        )

    assert sorted(collect(build)) == [(1, 0), (12, 10)]
    assert len(server.requests) == 1


def test_steps_chain_under_different_output_columns(server):
    first = beam_llm.Generate(MODEL, endpoint=server.url)
    second = beam_llm.Generate(
        MODEL, endpoint=server.url, prompt_column="model_output", output_column="again"
    )
    (row,) = collect(lambda p: p | beam.Create(["a"]) | "First" >> first | "Second" >> second)

    assert row["again"] == answer_to(answer_to("a"))


def test_a_rows_text_is_never_a_template(generate, server):
    row = {"text": "{{ 7 * 7 }} {% if %}", "full name": "Café", "tags": ["a"], "note": None}
    template = '{{ text }}|{{ row["full name"] }}|{{ tags }}|{{ note | default("-") }}'
    generate([row], prompt_template=template, system_prompt="Be brief.")

    assert server.requests[0]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": '{{ 7 * 7 }} {% if %}|Café|["a"]|-'},
    ]


def test_a_missing_or_null_column_is_an_error_and_not_the_word_none(generate, server):
    rows = generate([{"id": 1, "text": None}, {"id": 2}], prompt_template="Say {{ text }}")

    assert codes(rows, "id") == {1: "invalid_input", 2: "invalid_input"}
    assert server.requests == []


def test_templates_are_sandboxed(generate):
    with pytest.raises(Exception, match="prompt_template is not allowed"):
        generate([{"text": "a"}], prompt_template="{{ text.__class__.__mro__ }}")


def test_conversations_come_as_lists_or_json_and_parts_pass_through(generate, server):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    talks = [
        [{"role": "user", "content": parts}],
        json.dumps([{"role": "user", "content": "Hi"}]),
        "Hi",
        "[1]",
    ]
    rows = generate(
        [{"id": index, "talk": talk} for index, talk in enumerate(talks)],
        messages_column="talk",
        chat_template_kwargs='{"enable_thinking": false}',
    )

    assert codes(rows, "id") == {0: None, 1: None, 2: "invalid_input", 3: "invalid_input"}
    assert sorted((body["messages"][0]["content"] for body in server.requests), key=str) == ["Hi", parts]
    assert server.requests[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_each_row_may_have_its_own_parameters(generate, server):
    params = {"a": {"max_new_tokens": 3}, "b": '{"temperature": 1}', "c": None, "d": {"temprature": 1}}
    rows = generate([{"prompt": p, "params": given} for p, given in params.items()], params_column="params")

    assert codes(rows) == {"a": None, "b": None, "c": None, "d": "invalid_input"}
    sent = {prompt_text(body): (body["max_tokens"], body["temperature"]) for body in server.requests}
    assert sent == {"a": (3, 0), "b": (512, 1), "c": (512, 0)}


def test_a_chat_template_from_a_bucket_reaches_the_engine(managed, gcs, tmp_path):
    beam_llm.core.storage.write(f"{gcs}/chat.jinja", b"{{ messages[0].content }}!")
    source = write_jsonl(tmp_path / "in.jsonl", ["a"])
    run_job(source, tmp_path / "out.jsonl", chat_template_file=f"{gcs}/chat.jinja", **managed.options())

    arguments = managed.starts[0]["arguments"]
    with open(arguments[arguments.index("--chat-template") + 1]) as template:
        assert template.read() == "{{ messages[0].content }}!"


def test_every_answer_is_validated_and_none_is_repaired(generate, server):
    replies = {
        "fenced": f"```json\n{VALID}\n```",
        "wrong type": '{"team": 3, "score": 1}',
        "infinite": '{"team": "ops", "score": 1e999}',
        "cut off": {"content": VALID, "finish_reason": "length"},
    }
    reply_with(server, replies)
    rows = generate(["good", *replies], output_schema=SCHEMA)

    assert codes(rows) == {"good": None, **dict.fromkeys(replies, "invalid_output"), "cut off": "truncated"}
    for row in rows:
        assert row["model_output"] == (None if row["model_output_error"] else {"team": "ops", "score": 0.5})
        assert row["model_output_raw"]
    assert server.prompts[0] == canary.PROMPT
    assert len({json.dumps(body["response_format"]) for body in server.requests}) == 1


def test_a_server_that_ignores_the_constraint_stops_the_job_at_the_canary(server, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["a", "b"])
    for schema in ({"output_schema": SCHEMA}, {"output_choices": "yes,no"}):
        with pytest.raises(ConfigurationError, match="The server ignores output_schema"):
            run_job(source, tmp_path / "out.jsonl", endpoint=server.url, **schema)

    assert server.prompts == [canary.PROMPT] * 3
    assert not (tmp_path / "out.jsonl").exists()


def test_templates_can_show_the_schema(generate, server):
    reply_with(server, {})
    generate([{"text": "a"}], output_schema=SCHEMA, prompt_template="{{ text }}: {{ output_schema }}")

    assert json.loads(server.prompts[-1].removeprefix("a: "))["required"] == ["team", "score"]


def test_thinking_never_reaches_the_answer(generate, server):
    replies = {
        "new": {"content": "yes", "reasoning": "hm"},
        "old": {"content": "yes", "reasoning_content": "hm"},
        "inline": "<think>hm</think>\n\nyes",
        "endless": {"content": None, "reasoning": "hm", "finish_reason": "length"},
    }
    reply_with(server, replies)
    rows = generate(list(replies), reasoning_parser="qwen3")

    assert codes(rows) == {**dict.fromkeys(replies), "endless": "truncated"}
    assert {(row["model_output"], row["model_output_reasoning"]) for row in rows} == {
        ("yes", "hm"),
        (None, "hm"),
    }


@pytest.mark.parametrize(("api", "has_parser"), [("chat", True), ("completions", False)])
def test_a_raw_prompt_is_constrained_from_its_first_token(tmp_path, api, has_parser):
    thinks = {"config.json": {"model_type": "qwen3"}, "tokenizer_config.json": {"chat_template": "<think>"}}
    spec = GenerateSpec.parse(model_name=write_model(tmp_path, thinks), api=api, output_schema=SCHEMA)

    assert bool(spec.tasks(typed=True)[0].engine.reasoning_parser) == has_parser


def test_a_formatter_that_fails_keeps_the_raw_text(generate):
    @beam_llm.output_formatter(schema="struct<n:int>")
    def number(row, response):
        return {"n": json.loads(row["prompt"])}

    rows = generate(["1", "not json", '"text"'], output_formatter=number)

    assert codes(rows) == {"1": None, "not json": "formatter_failed", '"text"': "formatter_failed"}
    assert all(row["model_output_raw"] == answer_to(row["prompt"]) for row in rows)


def test_a_formatter_sees_every_choice(generate):
    (row,) = generate(["a"], n=3, temperature=1, output_formatter=lambda row, response: len(response.choices))

    assert row["model_output"] == 3


def test_a_stream_formatter_that_returns_early_cancels_its_request(generate, server):
    first_two = beam_llm.output_formatter(stream=True)(
        lambda row, chunks: next(chunks).text + next(chunks).text
    )
    (row,) = generate(["a"], output_formatter=first_two, max_new_tokens=2000)

    assert (row["model_output"], row["model_output_error"]) == ("t1 t2 ", None)
    assert server.tokens_streamed < 1000


def test_a_stream_that_the_server_gives_up_on_is_sent_again(generate, server):
    whole = beam_llm.output_formatter(stream=True)(lambda row, chunks: "".join(each.text for each in chunks))
    (row,) = generate(["!ABORT"], output_formatter=whole, max_new_tokens=2)

    assert (row["model_output_finish_reason"], len(server.requests)) == ("length", 2)


def test_minus_infinity_never_gives_invalid_json(server, tmp_path):
    token = {"token": "a", "logprob": -math.inf, "top_logprobs": [{"token": "b", "logprob": -math.inf}]}
    server.intercept = lambda body, request: {"logprobs": {"content": [token]}}
    run_job(
        write_jsonl(tmp_path / "in.jsonl", ["a"]), tmp_path / "out.jsonl", endpoint=server.url, logprobs=1
    )

    assert "Infinity" not in (tmp_path / "out.jsonl").read_text()
    assert read_jsonl(tmp_path / "out.jsonl")[0]["model_output_logprobs"][0]["logprob"] == -9999
