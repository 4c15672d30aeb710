"""Servers that die, ask for keys or lack a feature, and how a managed one is started."""

import itertools

import pytest

from beam_llm import BeamLLMError, CompletionsModelHandler, ConfigurationError
from tests.models.folders import write_model
from tests.support.jobs import read_jsonl, run_job
from tests.support.stand_in import MODEL, error

KEY = "sk-a-very-secret-key"
TURNS = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture
def job(tmp_path):
    def run(*prompts, **options):
        run_job([{"prompt": prompt} for prompt in prompts], tmp_path / "out.jsonl", **options)
        return read_jsonl(tmp_path / "out.jsonl")

    return run


def test_a_key_with_a_line_break_is_not_printed(job, server, monkeypatch):
    monkeypatch.setenv("BEAM_LLM_API_KEY", f"{KEY}\n{KEY}")

    with pytest.raises(ConfigurationError) as caught:
        job("a", endpoint=server.url)
    assert KEY not in str(caught.value)


def test_an_echoed_key_reaches_no_row(job, server, monkeypatch):
    monkeypatch.setenv("BEAM_LLM_API_KEY", KEY)
    server.intercept = lambda body, request: error(400, f"bad: {request.headers['Authorization']}")
    (row,) = job("a", endpoint=server.url, max_error_rate=1)

    assert row["model_output_error"] == "rejected: bad: Bearer (hidden)"


def test_openais_key_is_not_sent_unasked(job, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    job("a", endpoint=server.url)

    assert server.authorizations == {None}


def test_choices_work_on_a_server_that_knows_only_json_schemas(job, server):
    server.intercept = lambda body, request: {"content": '"no"'} if "response_format" in body else None
    (row,) = job("a", endpoint=server.url, output_choices=["yes", "no"])

    assert row["model_output"] == "no"


def test_a_parser_that_takes_every_answer_for_thinking_is_found_before_any_row(job, server):
    server.intercept = lambda body, request: {"content": None, "reasoning": "Paris."}

    with pytest.raises(BeamLLMError):
        job("a", "b", "c", endpoint=server.url, reasoning_parser="qwen3")
    assert not {"a", "b", "c"} & set(server.prompts)


@pytest.mark.parametrize(
    ("config", "template", "parser"),
    [
        ({"model_type": "qwen3_5"}, TURNS + "<think>{% if not enable_thinking %}</think>{% endif %}", None),
        ({"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"]}, None, "deepseek_v4"),
    ],
    ids=["thinking off", "no chat template"],
)
def test_vllm_starts_with_the_parser_that_the_prompt_needs(job, managed, tmp_path, config, template, parser):
    files = {"config.json": config, "tokenizer_config.json": {"chat_template": template}}
    job("a", **managed.options(model_name=str(write_model(tmp_path / "model", files))))

    assert dict(itertools.pairwise(managed.starts[0]["arguments"])).get("--reasoning-parser") == parser


def test_a_handler_takes_beams_autoscaling_config(server, caplog):
    CompletionsModelHandler(MODEL, endpoint=server.url, autoscaling_config=object())

    assert "autoscaling_config has no effect" in caplog.text
