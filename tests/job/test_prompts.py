"""Several prompts a row."""

import json
import re

import apache_beam as beam
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.util import assert_that, equal_to

import beam_llm
from beam_llm import ConfigurationError, JobError
from beam_llm.cli.main import main
from beam_llm.job import commit
from beam_llm.job.spec import JobSpec
from tests.models.folders import write_model
from tests.support.jobs import flags, read_delta, read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL, answer_to
from tests.support.streams import run_stream

ROWS = [{"text": f"document {index}", "note": f"note {index}"} for index in range(6)]
TOPIC = {"prompt_template": "{{ text }} Topic?"}
LABELS = {"output_choices": ["yes", "no"], "choice_probabilities": True}
TONE = {"prompt_template": "{{ text }} Tone?", "temperature": 0.5}
NOTE = {"prompt_column": "note"}


@pytest.fixture
def run(server, tmp_path):
    def run(rows=ROWS, **options):
        server.requests.clear()
        output = tmp_path / "out.jsonl"
        report = run_job(rows, output, endpoint=server.url, checkpoint_path=tmp_path / "kept", **options)
        return report, sorted(read_jsonl(output), key=lambda row: row["text"])

    return run


def specs(prompts, **options):
    job = {"input_source": "in.csv", "output_table": "out.csv", "model_name": MODEL}
    return JobSpec.parse(**job, prompts=prompts, **options).prompt_specs()


def test_a_rows_prompts_are_sent_together_and_each_gets_its_columns(run, server):
    report, rows = run(prompts={"topic": TOPIC, "tone": TONE}, max_new_tokens=9, max_in_flight=1)

    pairs = sorted(zip(server.prompts[::2], server.prompts[1::2], strict=True))
    assert pairs == [(f"{row['text']} Topic?", f"{row['text']} Tone?") for row in ROWS]
    assert [(body["temperature"], body["max_tokens"]) for body in server.requests] == [(0, 9), (0.5, 9)] * 6
    assert [(row["topic"], row["tone"]) for row in rows] == [tuple(map(answer_to, pair)) for pair in pairs]
    assert [name for name in rows[0] if name.endswith("_row_id")] == ["topic_row_id"]
    assert (report["rows"], report["requests"]) == (6, 12)


def test_a_prompt_reuses_the_answers_of_its_own_job_so_only_a_new_one_is_paid_for(run, server):
    run(**TONE)
    report, _ = run(prompts={"topic": TOPIC, "tone": TONE})
    assert sorted(server.prompts) == [f"{row['text']} Topic?" for row in ROWS]
    assert report["reused_rows"] == 6


def test_a_failed_prompt_leaves_the_others_and_each_meets_the_gate_alone(run):
    table = [{"text": "a", "note": None}, {"text": "b", "note": "fine", "other": None}, {"text": "c"}]
    table[0]["other"] = table[2]["other"] = "fine"
    prompts = {"topic": TOPIC, "first": NOTE, "second": {"prompt_column": "other"}}
    report, rows = run(table, prompts=prompts)

    assert [[bool(row[name]) for name in prompts] for row in rows] == [[1, 0, 1], [1, 1, 0], [1, 0, 1]]
    assert all(bool(row[name]) != bool(row[f"{name}_error"]) for row in rows for name in prompts)
    assert report["error_rows"] == 3
    assert [each["error_rows"] for each in report["prompts"].values()] == [0, 2, 1]
    with pytest.raises(JobError, match=r'2 of 3 rows failed in prompt "first".*"note" is null'):
        run(table, prompts=prompts, max_error_rate=0.5)


def test_an_answer_that_the_output_cannot_hold_fails_only_its_prompt(server, tmp_path):
    server.intercept = lambda body, _: {"content": "\ud800"} if "odd Tone" in str(body) else None
    prompts = {"first": NOTE, "tone": TONE, "topic": TOPIC}
    run_job([{"text": "odd"}, ROWS[0]], tmp_path / "out.parquet", endpoint=server.url, prompts=prompts)

    (row,) = pq.read_table(tmp_path / "out.parquet", filters=[("text", "=", "odd")]).to_pylist()
    assert [row[name] for name in prompts] == [None, None, answer_to("odd Topic?")]
    assert (row["first_error"], row["topic_error"]) == ('invalid_input: "note" is null.', None)
    assert row["tone_error"].startswith("invalid_output")


def test_a_prompts_own_options_replace_the_jobs_alternatives_and_null_clears_one():
    job = {"prompt_template_file": "a.jinja", "output_choices": "a,b", "choice_probabilities": True}
    typed = {**NOTE, "output_schema": "x int", "temperature": 0}
    found = specs(
        {"same": {}, "typed": typed, "plain": {"output_choices": None}}, **job, temperature=1, top_p=0.9
    )
    names = (*job, "prompt_column", "output_schema", "top_p")
    assert {name: spec.given(*names) for name, spec in found.items()} == {
        "same": [*job, "top_p"],
        "typed": ["prompt_column", "output_schema"],
        "plain": ["prompt_template_file", "top_p"],
    }


def test_a_default_is_judged_beside_each_prompts_options():
    prompts = {"a": {"temperature": 1, "output_choices": ["x", "y"], "max_new_tokens": 8}}
    (spec,) = specs(prompts, top_k=5, choice_probabilities=True, max_model_len=256).values()
    assert (spec.top_k, spec.choice_probabilities) == (5, True)
    (spec,) = specs({"a": {}}, runner="DataflowRunner", gpu_type="l4").values()
    assert spec.machine() == "l4"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": {"a": {"promt_template": "x"}}}, 'prompt "a": unknown option "promt_template". Did you'),
        ({"prompts": {"a": {"env_vars": {"K": "v"}}}}, 'prompt "a": env_vars is for the whole job'),
        ({"prompts": {"a": {"limit": 1}}}, 'prompt "a": limit is for the whole job'),
        ({"prompts": {"a": {"pk_column": "text"}}}, 'prompt "a": pk_column is for the whole job'),
        ({"prompts": {"a": {"output_column": "b"}}}, 'prompt "a": its name is its output_column'),
        ({"prompts": {"a": {"temperature": -1}}}, 'prompt "a": temperature: '),
        ({"prompts": {"a": {**TOPIC, **NOTE}}}, 'prompt "a": prompt_column and prompt_template exclude'),
        ({"prompts": {"a": TOPIC, "b": {"prompt_template": "{{"}}}, 'prompt "b": prompt_template, line 1'),
        ({"prompts": {"a": TOPIC, "b": {"prompt_column": "nite"}}}, 'named by prompt_column of prompt "b"'),
        ({"prompts": {"a": TOPIC, "A_error": TONE}}, 'prompts "a" and "A_error" both make a column'),
        ({"prompts": {"a": TOPIC, "note": TONE}}, 'has a column "note". Rename the prompt "note"'),
        ({"prompts": {"a": TOPIC}, "top_p": 0.5}, "top_p would do nothing at temperature 0"),
        ({"prompts": {"a": TOPIC}, "output_column": "b"}, "output_column would do nothing with prompts"),
        ({"prompts": '{"a": {}, "a": {}}'}, '"a" is given twice'),
        ({"prompts": {"a": "{{ text }}"}}, '"a" must be a column\'s name with a mapping'),
        (
            {"prompts": {"a": {**TOPIC, "logprobs": 2}, "b": {**TOPIC, **LABELS}}},
            'prompt "a" wrong logprobs beside the choice_probabilities of prompt "b"',
        ),
        ({"prompts": {}}, "prompts: expected each output column"),
    ],
)
def test_mistakes_are_refused_and_name_the_prompt(run, server, options, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        run(**options)
    assert not server.requests


def test_prompts_that_need_different_engines_are_refused(tmp_path):
    prompts = {"a": {**TOPIC, "chat_template": "one"}, "b": {**TONE, "chat_template": "two"}}
    with pytest.raises(ConfigurationError, match=r'prompt "b": it needs another engine than prompt "a"'):
        beam_llm.plan(ROWS, str(write_model(tmp_path / "model")), prompts=prompts)


def test_the_command_takes_json_and_sums_up_each_prompt(server, tmp_path, capsys):
    table = write_jsonl(tmp_path / "in.jsonl", [*ROWS, {"text": "x"}])
    options = {"input": table, "output": tmp_path / "out.jsonl", "model": MODEL, "endpoint": server.url}
    assert main(["run", *flags(**options, prompts={"topic": TOPIC, "other": NOTE})]) == 0
    printed = "".join(capsys.readouterr())
    assert "Prompts 2 a row: 13 requests sent" in printed
    assert '1 in other, such as: invalid_input: "note" is null.' in printed


def test_printed_options_show_a_function_by_its_name():
    job = {"input_source": "in.csv", "output_table": "out.csv", "model_name": MODEL}
    shown = JobSpec.parse(**job, prompts={"a": {"output_formatter": answer_to}}).printable()
    assert json.dumps(shown["prompts"]) == '{"a": {"output_formatter": "<answer_to>"}}'


def test_a_stream_answers_every_prompt_and_shows_fields_as_given(server, tmp_path):
    prompts = {"shown": {"prompt_template": "{{ fields }}"}, "chat": {"messages_column": "turns"}}
    messages = [{"a": 1, "b": "x", "turns": [{"role": "user", "content": "Hi"}]}, {"a": 2}]
    job = {"model_name": MODEL, "endpoint": server.url, "output_table": f"delta:{tmp_path}/out"}
    run_stream(messages, **job, prompts=prompts, field_columns="b,a")
    assert {row["shown"]: row["chat"] for row in read_delta(tmp_path / "out")} == {
        answer_to("b: x\na: 1"): answer_to("Hi"),
        answer_to("b:\na: 2"): None,
    }


def test_an_unseen_commit_is_repeated_if_a_prompts_formatter_has_changed(run, monkeypatch):
    def answers(formatter):
        return {row["a"] for row in run(prompts={"a": {**TOPIC, "output_formatter": formatter}})[1]}

    write_report = commit.write_report
    with monkeypatch.context() as patch, pytest.raises(JobError, match="were committed"):
        patch.setattr(
            commit, "write_report", lambda c, s, *d: 1 / 0 if s == "DONE" else write_report(c, s, *d)
        )
        answers(lambda row, response: "old")
    assert answers(lambda row, response: "new") == {"new"}


def test_generate_answers_every_prompt(server):
    prompts = {"topic": TOPIC, "size": {**NOTE, "output_formatter": lambda row, _: row["note"]}}
    generate = beam_llm.Generate(MODEL, endpoint=server.url, prompts=prompts)
    assert str(generate.output_schema("text string, note string").field("size").type) == "string"
    with beam.Pipeline("FnApiRunner") as pipeline:
        rows = pipeline | beam.Create([ROWS[0], {"text": "x", "note": float("nan")}])
        answers = rows | generate | beam.Map(lambda row: (row["topic"], row["size"]))
        expected = [(answer_to("document 0 Topic?"), "note 0"), (answer_to("x Topic?"), None)]
        assert_that(answers, equal_to(expected))
