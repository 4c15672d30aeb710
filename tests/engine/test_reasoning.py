"""Which reasoning parser a managed engine runs, and which models need no chat template."""

import itertools

import pytest

from beam_llm import ConfigurationError
from beam_llm.tasks.spec import GenerateSpec
from tests.models.folders import write_model
from tests.support.jobs import read_jsonl, run_job, write_jsonl

TURNS = "{{ bos_token + '' }}{% for message in messages %}{{ message.content }}{% endfor %}assistant\n"
OPENS = TURNS + "<think>\n"
ON_BY_DEFAULT = TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}"
OFF_BY_DEFAULT = TURNS + "<think>\n{% if not enable_thinking %}</think>\n\n{% endif %}"
BY_SYSTEM_PROMPT = TURNS + "<think>{% if '/no_think' in messages[0].content %}</think>{% endif %}"
IN_EARLIER_TURNS = TURNS + "{% if messages[-1].thinking %}<think>{% endif %}"
ON, OFF = ({"chat_template_kwargs": {"enable_thinking": value}} for value in (True, False))


def model(folder, family, template, **config):
    files = {"config.json": {"model_type": family, **config}}
    return write_model(folder, {**files, "tokenizer_config.json": {"chat_template": template}})


def task(folder, **options):
    return GenerateSpec.parse(model_name=folder, **options).tasks(typed=True)[0]


@pytest.mark.parametrize(
    ("family", "template", "options", "parser"),
    [
        ("llama", TURNS, {}, None),
        ("qwen3", TURNS, {}, None),
        ("llama", TURNS, {"reasoning_parser": "granite"}, "granite"),
        ("qwen3", OPENS, {"reasoning_parser": "none"}, None),
        ("qwen3", OFF_BY_DEFAULT, {"reasoning_parser": "qwen3"}, "qwen3"),
        ("qwen2", TURNS + "<｜Assistant｜><think>", {}, "deepseek_r1"),
        ("qwen3_moe", OPENS, {}, "qwen3"),
        ("qwen3", ON_BY_DEFAULT, {}, "qwen3"),
        ("qwen3", ON_BY_DEFAULT, OFF, "qwen3"),
        ("qwen3_5", OFF_BY_DEFAULT, {}, None),
        ("qwen3_5", OFF_BY_DEFAULT, ON, "qwen3"),
        ("qwen3_5", OFF_BY_DEFAULT, {"extra_body": {"reasoning_effort": "low"}}, "qwen3"),
        ("qwen3_moe", "{# optional reasoning #}" + TURNS, {}, None),
        ("lfm2", IN_EARLIER_TURNS, {}, None),
        ("kimi_k2", IN_EARLIER_TURNS, {}, "kimi_k2"),
        ("smollm3", ON_BY_DEFAULT, {}, "deepseek_r1"),
        ("smollm3", ON_BY_DEFAULT, OFF, None),
        (
            "smollm3",
            ON_BY_DEFAULT,
            {"vllm_server_kwargs": {"default_chat_template_kwargs": '{"enable_thinking": false}'}},
            None,
        ),
        ("nemotron_h", BY_SYSTEM_PROMPT, {}, "deepseek_r1"),
        ("nemotron_h", BY_SYSTEM_PROMPT, {"system_prompt": "/no_think"}, None),
        ("deepseek_v3", OFF_BY_DEFAULT, {}, "deepseek_v3"),
        ("qwen3", "<think>{{ raise_exception('needs tools') }}", {}, "qwen3"),
    ],
)
def test_the_parser_follows_the_rendered_prompt_unless_it_is_named(
    tmp_path, family, template, options, parser
):
    assert task(model(tmp_path, family, template), **options).engine.reasoning_parser == parser


def test_leaving_the_parser_out_keeps_the_checkpoint_but_needs_its_own_server(tmp_path):
    folder = model(tmp_path, "smollm3", ON_BY_DEFAULT)
    off, named = task(folder, **OFF), task(folder, reasoning_parser="deepseek_r1", **OFF)

    assert (off.engine.answer_key, off.fields()) == (named.engine.answer_key, named.fields())
    assert off.engine.server_key != task(folder).engine.server_key


@pytest.mark.parametrize(
    ("family", "template", "config", "parser"),
    [
        ("qwen3_5", OFF_BY_DEFAULT, {}, None),
        ("deepseek_v32", None, {"architectures": ["DeepseekV32ForCausalLM"]}, "deepseek_v3"),
        ("deepseek_v4", None, {"architectures": ["DeepseekV4ForCausalLM"]}, "deepseek_v4"),
    ],
)
def test_a_job_starts_vllm_with_that_parser(managed, tmp_path, family, template, config, parser):
    options = managed.options(model_name=str(model(tmp_path / "model", family, template, **config)))
    run_job(write_jsonl(tmp_path / "in.jsonl", ["a"]), tmp_path / "out.jsonl", **options)

    arguments = managed.starts[0]["arguments"]
    assert dict(itertools.pairwise(arguments)).get("--reasoning-parser") == parser
    (row,) = read_jsonl(tmp_path / "out.jsonl")
    assert (row["model_output_error"], row["model_output_reasoning"]) == (None, None)


def test_a_model_needs_a_chat_template_unless_vllm_encodes_its_conversations(tmp_path):
    folder = model(tmp_path, "deepseek_v4", None, architectures=["DeepseekV4ForCausalLM"])

    assert task(folder, api="completions").engine.reasoning_parser is None
    assert task(folder, vllm_server_kwargs={"tokenizer_mode": "mistral"}).engine.reasoning_parser is None
    with pytest.raises(ConfigurationError, match="has no chat template"):
        task(folder, vllm_server_kwargs={"tokenizer_mode": "hf"})
