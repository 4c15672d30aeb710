"""`choice_probabilities`. The stand-in finds a token as likely as it is frequent in the prompt."""

import csv
import itertools
import json
import string

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web

import beam_llm
from beam_llm import ConfigurationError
from beam_llm.tasks import canary
from tests.support.jobs import codes, read_delta, read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL, StandIn, answer_to, error
from tests.support.streams import run_stream

LABELS = {"output_choices": ["billing", "bug", "other"], "choice_probabilities": True}
MOSTLY_BUG = "bug,bug,bug,billing"
COLUMN = "model_output_probabilities"


def probabilities(**expected):
    return [{"choice": name, "probability": pytest.approx(value)} for name, value in expected.items()]


BUG_PROBABILITIES = probabilities(billing=0.25, bug=0.75, other=0)


def words(count):
    return ["".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2)][:count]


@pytest.fixture
def run(server, tmp_path):
    def rows(prompts=(MOSTLY_BUG,), **options):
        source, output = write_jsonl(tmp_path / "in.jsonl", prompts), tmp_path / "out.jsonl"
        run_job(source, output, **{"endpoint": server.url, **LABELS, **options})
        return read_jsonl(output)

    return rows


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_each_row_gets_every_choices_probability_from_one_token(generate, server, api):
    expected = {
        MOSTLY_BUG: ("bug", BUG_PROBABILITIES),
        "bug other other other": ("other", probabilities(billing=0, bug=0.25, other=0.75)),
        # Only a choice's likeliest token counts. "b" starts two choices, so it counts for neither.
        "bug,ot,ot,ot,o,b,b,b,b": ("other", probabilities(billing=0, bug=0.25, other=0.75)),
        "other,bug": ("bug", probabilities(billing=0, bug=0.5, other=0.5)),
    }
    rows = generate(list(expected), api=api, **LABELS)

    assert {row["prompt"]: (row["model_output"], row[COLUMN]) for row in rows} == expected
    for row in rows:
        assert row["model_output_raw"] == row["model_output"]
        assert (row["model_output_finish_reason"], row["model_output_completion_tokens"]) == ("stop", 1)
    assert [body["max_tokens"] for body in server.requests[1:]] == [1] * 4


def test_a_choice_that_starts_another_keeps_its_own_token(generate):
    (row,) = generate(["no,no,no,none"], output_choices=["none", "no"], choice_probabilities=True)

    assert row[COLUMN] == probabilities(none=0.25, no=0.75)


@pytest.mark.parametrize("count", [1, 64, 65, 128])
def test_choices_up_to_the_limit(generate, count):
    choices = words(count)
    (row,) = generate([choices[-1]], output_choices=choices, choice_probabilities=True)

    assert row[COLUMN] == probabilities(**dict.fromkeys(choices, 0) | {choices[-1]: 1})


def test_tokens_after_a_space_count_for_no_choice_if_two_share_one(generate):
    (row,) = generate(["1,none none 2"], output_choices=["1", "2", "none"], choice_probabilities=True)

    assert [each["probability"] for each in row[COLUMN]] == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output_choices": ["very good", "very bad"]}, '"very good" and "very bad" start with the same'),
        ({"output_choices": ["spam", "spam bot"]}, "start with the same one. Rename one"),
        ({"output_choices": ["billing", "bills"]}, '"billing" and "bills" start with the same'),
        ({"output_choices": ["1", "10"]}, "use letters"),
        ({"output_choices": words(129)}, "at most 128 choices"),
        ({"temperature": 0.7}, "temperature would do nothing"),
        ({"logprobs": 0}, "logprobs would do nothing"),
        ({"stop": "."}, "stop would do nothing"),
        ({"extra_body": {"logit_bias": {"1": 5}}}, "logit_bias would do nothing"),
        ({"output_formatter": beam_llm.output_formatter(stream=True)(lambda row, chunks: "")}, "to stream"),
    ],
)
def test_what_one_token_cannot_do_is_refused_before_any_request(run, server, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        run(**options)
    assert server.requests == []


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"logprobs": None}, "ignores logprob_token_ids"),
        ({"logprobs": {"content": [{"token": "The", "logprob": -1}]}}, "ignores logprob_token_ids"),
        (error(400, "unknown field"), "refused a trial request .*unknown field"),
        ({"content": None, "reasoning": "Okay,"}, "thinks before it answers"),
        ({"content": "<think>\nOkay,"}, "thinks before it answers"),
        ({"content": "<|channel|>analysis"}, "thinks before it answers"),
        (
            web.json_response({"choices": [{"message": {"content": "Okay"}}], "prompt_text": "A<think>\n"}),
            "thinks before it answers",
        ),
    ],
)
def test_a_server_that_cannot_give_labels_is_sent_no_row(run, server, reply, cause):
    server.intercept = lambda body, request: reply

    with pytest.raises(ConfigurationError, match=cause):
        run()
    assert server.prompts == [canary.PROMPT]


@pytest.mark.parametrize("reply", [error(404, "Not Found"), web.json_response({"tokens": []})])
def test_a_server_that_cannot_tokenize_is_sent_no_row(run, reply):
    class Other(StandIn):
        async def _tokenize(self, request):
            return web.Response(body=reply.body, status=reply.status)

    with Other() as other, pytest.raises(ConfigurationError, match=r"cannot tokenize .* leave out"):
        run(endpoint=other.url)
    assert other.requests == []


def test_thinking_that_is_switched_off_is_no_obstacle(run, server):
    server.intercept = lambda body, request: None if "chat_template_kwargs" in body else {"reasoning": "Hm"}
    (row,) = run(reasoning_parser="qwen3", chat_template_kwargs={"enable_thinking": False})

    assert row["model_output"] == "bug"


def test_a_row_that_fails_has_no_probabilities(run, server):
    params = {
        "bug": {"max_tokens": 9, "temperature": 0, "priority": 1},
        "bug 1": {"temperature": 1},
        "bug 2": {"structured_outputs": {"choice": ["a"]}},
        "bug 3": {"chat_template_kwargs": {"enable_thinking": True}},
        "bug 4": {},
        "bug " * 3000: {},
    }
    server.intercept = lambda body, request: {"logprobs": None} if "bug 4" in str(body) else None
    given = [{"prompt": prompt, "params": json.dumps(own)} for prompt, own in params.items()]
    rows = run(given, params_column="params", max_error_rate=1)

    failures = [None, *["invalid_input"] * 3, "invalid_output", "prompt_too_long"]
    assert codes(rows) == dict(zip(params, failures, strict=True))
    assert [(row["prompt"], row["model_output_completion_tokens"]) for row in rows if row[COLUMN]] == [
        ("bug", 1)
    ]


def test_a_reply_in_which_no_choice_has_a_chance_is_an_error_not_a_tie(generate, server):
    def impossible(body, request):
        top = [{"token": f"token_id:{each}", "logprob": -9999} for each in body["logprob_token_ids"]]
        return {"logprobs": {"content": [{"top_logprobs": top}]}} if MOSTLY_BUG in str(body) else None

    server.intercept = impossible
    assert codes(generate([MOSTLY_BUG], **LABELS)) == {MOSTLY_BUG: "invalid_output"}


def test_a_formatter_sees_the_label_and_every_choice(generate):
    def describe(row, response):
        (token,) = response.logprobs
        return [response.parsed, response.text, token.token, [other.token for other in token.top]]

    (row,) = generate([MOSTLY_BUG], output_formatter=describe, **LABELS)

    assert row["model_output"] == ["bug", "bug", "bug", ["bug", "billing", "other"]]
    assert row[COLUMN] == BUG_PROBABILITIES


def test_stored_answers_need_no_engine_and_serve_only_the_same_choices(managed, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [MOSTLY_BUG])

    def run(name, **options):
        options = {**managed.options(), **LABELS, "checkpoint_path": tmp_path / "kept", **options}
        report = run_job(source, tmp_path / name, **options)
        return report["requests"], read_jsonl(tmp_path / name)[0][COLUMN]

    assert run("first.jsonl") == (1, BUG_PROBABILITIES)
    assert run("again.jsonl", max_new_tokens=7) == (0, BUG_PROBABILITIES)
    assert len(managed.starts) == 1
    assert run("other.jsonl", output_choices=["bug", "other"]) == (1, probabilities(bug=1, other=0))


def read_csv(path):
    with open(path) as file:
        return [{COLUMN: json.loads(row[COLUMN])} for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("{}/out.parquet", lambda path: pq.read_table(path).to_pylist()),
        ("{}/out.csv", read_csv),
        ("delta:{}/out", read_delta),
    ],
)
def test_the_column_in_each_kind_of_table(server, tmp_path, name, read):
    output = name.format(tmp_path)
    run_job(write_jsonl(tmp_path / "in.jsonl", [MOSTLY_BUG]), output, endpoint=server.url, **LABELS)

    assert [row[COLUMN] for row in read(output.removeprefix("delta:"))] == [BUG_PROBABILITIES]


def test_a_stream_into_bigquery(server, bigquery):
    table = bigquery.location("out")
    run_stream([{"prompt": MOSTLY_BUG}], model_name=MODEL, endpoint=server.url, output_table=table, **LABELS)

    assert [row[COLUMN] for row in bigquery.rows("out")] == [BUG_PROBABILITIES]


def test_generate_declares_the_column(server):
    schema = beam_llm.Generate(MODEL, endpoint=server.url, **LABELS).output_schema("prompt string")

    assert schema.field(COLUMN).type == pa.list_(
        pa.struct({"choice": pa.string(), "probability": pa.float64()})
    )


def test_one_of_several_prompts(generate):
    prompts = {"team": LABELS, "reply": {"max_new_tokens": 9}}
    (row,) = generate([MOSTLY_BUG], prompts=prompts)

    assert (row["team"], row["team_probabilities"]) == ("bug", BUG_PROBABILITIES)
    assert row["reply"] == answer_to(MOSTLY_BUG)
    assert "reply_probabilities" not in row
