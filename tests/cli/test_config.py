"""`--config`, with YAML as people type it."""

import json
import re

import pytest

from beam_llm.cli import main as cli
from beam_llm.core.errors import JobError
from tests.support.jobs import read_jsonl, write_jsonl
from tests.support.stand_in import MODEL

BASE = "input: in.jsonl\nmodel: m\noutput: out.jsonl\n"
ALIASES = "".join(f"  b{n}: &{n + 1} [{f'*{n}, ' * 20}]\n" for n in range(8))


@pytest.fixture
def launched(tmp_path, monkeypatch, capsys):
    """The options that the command would launch with, ours and Beam's, or else its message."""
    monkeypatch.chdir(tmp_path)

    def run(text, *flags, encoding="utf-8"):
        seen = {}

        def launch(spec, beam_options, detach):
            seen.update(spec.model_dump(exclude_unset=True), **beam_options)
            raise JobError("stopped")

        monkeypatch.setattr(cli, "launch", launch)
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        status = cli.main(["run", "--config", "job.yaml", *flags])
        return capsys.readouterr().err if status == 2 else seen

    return run


def test_a_job_runs_from_its_file_and_flags_win(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in.jsonl", [{"text": "hello"}])
    server.intercept = lambda body, request: {"content": "no"}
    (tmp_path / "job.yaml").write_text(
        f"input: in.jsonl\nmodel: {MODEL}\noutput: unused.jsonl\nendpoint: {server.url}\n"
        "max_new_tokens: 99\noutput_choices: [yes, no]\nprompt_template: |\n  Ticket: {{ text }}\n  Urgent?\n"
    )

    assert cli.main(["run", "--max-new-tokens=7", "--config=job.yaml", "--output", "out.jsonl"]) == 0

    assert [row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["no"]
    assert (server.prompts[-1], server.requests[-1]["max_tokens"]) == ("Ticket: hello\nUrgent?", 7)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("output_choices: [yes, no, null, 007, 1.10]", ["--output_choices=yes,no,null,007,1.10"]),
        ("output_choices:\n- a, b", ['--output_choices=["a, b"]']),
        (
            "pk_column: a, b\nrevision: 12e34\nrun_id: 2024-01-02",
            ["--pk_column=a,b", "--revision=12e34", "--run_id=2024-01-02"],
        ),
        (
            "max-new-tokens: 1_000  # short\n--temperature: .5\nlimit:",
            ["--max_new_tokens=1000", "--temperature=0.5"],
        ),
        (
            "trust_remote_code: Yes\nauto_build_prompt: False",
            ["--trust_remote_code", "--auto_build_prompt=false"],
        ),
        ('stop: ["\\n", 10:30]', ["--stop=\n", "--stop=10:30"]),
        ("system_prompt: Be brief.  # tone", ["--system_prompt=Be brief."]),
        ("system_prompt: >\n  Be\n  brief.\nseed: 1", ["--system_prompt=Be brief.", "--seed=1"]),
        ("env_vars: {A: 1, B: off}", ['--env_vars={"A": "1", "B": "off"}']),
        (
            "extra_body: {a: False, b: 1e-3, c: '1', d: [no, 007]}",
            ['--extra_body={"a": false, "b": 0.001, "c": "1", "d": ["no", "007"]}'],
        ),
        (
            "direct_num_workers: 2\npipeline_options:\n  experiments: [a, b]\n  use_public_ips: false",
            ["--direct_num_workers=2", "--experiments=a", "--experiments=b", "--no_use_public_ips"],
        ),
        (
            "prompts:\n  a: &both\n    output-choices: [on, off]\n    temperature: 0\n"
            "  b:\n    <<: *both\n    temperature: 1",
            [
                "--prompts",
                json.dumps(
                    {name: {"output_choices": ["on", "off"], "temperature": t} for t, name in enumerate("ab")}
                ),
            ],
        ),
    ],
)
def test_a_file_means_what_its_flags_would(launched, text, flags):
    expected = launched(BASE, *flags)

    assert isinstance(expected, dict)
    assert launched(BASE + text) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same(launched, encoding):
    text = f"---\n{BASE}system_prompt: |\n  Olá\n  amigo\n"

    assert launched(text.replace("\n", "\r\n"), encoding=encoding)["system_prompt"] == "Olá\namigo"


def test_a_flag_replaces_a_list_and_the_options_that_exclude_it(launched):
    text = f"{BASE}prompt_template: x\nstop: [a, b]\nexperiments: [a]\nproject: p"
    options = launched(text, "--prompt_column=text", "--stop=c", "--experiments=b", "--input_query=SELECT 1")

    assert not {"prompt_template", "input_source"} & options.keys()
    assert (options["stop"], options["experiments"], options["project"]) == (("c",), ["b"], "p")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature: 1", 'line 4: unknown option "temprature". Did you mean "temperature"?'),
        (
            "pipeline_options:\n  temp_locaton: x",
            'line 5: unknown option "temp_locaton". Did you mean "temp_l',
        ),
        (
            "prompts:\n  a:\n    sytem_prompt: x",
            'line 6: unknown option "sytem_prompt". Did you mean "system',
        ),
        ("input_source: b.csv", "line 4: input_source is already on line 1"),
        ("prompt_template: {{ text }}", "line 4: .*Put the text in single quotes"),
        ("prompt_template: {{ text }} Summarize.", "line 4: .*Put the text in single quotes"),
        ("prompt_template: Ticket: {{ text }}", "line 4: .*Put the text in single quotes"),
        ("prompt_template: Order #{{ id }}", 'line 4: "#" starts a comment'),
        ("report: *.html", "line 4: .*Put the text in single quotes"),
        ("system_prompt: !include a.txt", 'line 4: "!" starts a tag'),
        ("system_prompt: 'Don't guess'", "line 4: .*written twice"),
        ('system_prompt: "Be brief\nseed: 1', "line 4: .*Quotes must enclose"),
        ("system_prompt: “Be brief”", "line 4: curly quotes"),
        ('report: "C:\\Users\\a.html"', "line 4: .*Use single quotes"),
        ("env_vars:\n\tA: b", "line 5: .*not tabs"),
        ("env_vars:\n\xa0\xa0A: b", "line 5: .*non-breaking"),
        ("seed:1\nlimit: 2", "line 4: .*a space after the colon"),
        ("seed = 1", "line 4: .*a space after the colon"),
        ("  seed: 1", "line 4: .*Check the indentation"),
        ("chat_template_kwargs:\n  enable_thinking: no", "line 5: no may be a boolean or text"),
        ("---\nseed: 1", "line 4: a second document"),
        ("limit: few", "limit: Input should be a valid integer"),
        ("extra_body: &a {b: *a}", "contains itself"),
        (f"extra_body:\n  a: &0 [1]\n{ALIASES}", "over 100,000 values"),
        ("seed: \0", "is not text"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_its_cure(launched, text, message):
    assert re.search(message, launched(BASE + text))


def test_a_file_that_holds_no_options_is_refused(launched):
    assert "job.yaml is empty" in launched("# nothing yet")
    assert 'line 1: expected lines of "name: value"' in launched("- input: a.csv")
    assert "config: cannot read absent.yaml" in launched(BASE, "--config=absent.yaml")
