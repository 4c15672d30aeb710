"""The released options, as keywords, as flags and as template parameters. A later version may have more."""

import json
import re

import pytest

import beam_llm
from tests.release.models import write_model
from tests.release.server import MODEL
from tests.release.support import ROOT, command, frozen, generate, write_prompts

OPTIONS = frozen("options.json")
NAMED_BY_POSITION = ("input_source", "model_name", "output_table")
DATAFLOW_DEFAULTS = {"gpu_type": "l4", "num_gpus": "1", "reservation": "false", "flex_start": "false"}
ON_DATAFLOW = {"runner": "DataflowRunner"}
VALUES = [
    {"input_format": "jsonl", "input_schema": "prompt string", "encoding": "utf-8", "limit": 1},
    *({"input_format": name} for name in ("json", "txt")),
    {"input_format": "documents", "prompt_column": "text"},
    {"prompt_column": "prompt", "auto_build_prompt": False, "api": "chat"},
    *({"prefix_batching": name} for name in ("auto", "ordered", "keyed", "off")),
    {"prefix_batching": "keyed", "prefix_char_len": 8, "prefix_delimiters": ["|"], "prefix_shards": {"a": 2}},
    {"prefix_column": "prompt", "batch_size": 4},
    {"key_fn": lambda row: row["prompt"][:2]},
    {"max_in_flight": 2, "max_request_retries": 0, "request_timeout_secs": 5},
    {"max_engine_restarts": 0, "startup_timeout_secs": 5, "reasoning_parser": "none"},
    {"table_operation": "append", "run_id": "a", "max_error_rate": 0.5, "wait": False},
    *(
        {**ON_DATAFLOW, "gpu_type": name}
        for name in ("l4", "a100", "a100-80gb", "h100", "h100-mega", "rtx-pro-6000", "t4")
    ),
    {**ON_DATAFLOW, "num_gpus": 4, "concurrency": 2, "tensor_parallel_size": 2, "flex_start": True},
]


def options_of(*groups, without=()):
    chosen = [names for group, names in OPTIONS["groups"].items() if group in groups or not groups]
    return [name for names in chosen for name in names if name not in without]


def unset(*groups):
    """None means "not given", but an unknown name is refused whatever its value."""
    return dict.fromkeys(options_of(*groups, without=NAMED_BY_POSITION))


@pytest.fixture
def job(tmp_path):
    return write_prompts(tmp_path / "in.jsonl", "Q: one"), str(write_model(tmp_path / "model"))


def test_a_job_takes_every_keyword_and_keeps_its_defaults(server, tmp_path):
    options = {**unset(), "endpoint": server.url}

    run = beam_llm.run_inference([{"prompt": "Q: one"}], MODEL, str(tmp_path / "out.jsonl"), **options)

    assert {name: run.config[name] for name in OPTIONS["defaults"]} == OPTIONS["defaults"]
    [body] = server.row_requests
    assert (body["max_tokens"], body["temperature"]) == (512, 0)
    assert body["messages"] == [{"role": "user", "content": "Q: one"}]


def test_a_plan_takes_every_keyword(job):
    assert beam_llm.plan(*job, **unset()).rows == 1


@pytest.mark.parametrize("options", VALUES, ids=" ".join)
def test_released_values_are_taken(options, job):
    assert beam_llm.plan(*job, **options).rows == 1


def test_generate_takes_its_keywords(server):
    groups = OPTIONS["groups"].keys() - {"Input", "Job", "Dataflow"}

    [row] = generate(["Q: one"], MODEL, **{**unset(*groups), "endpoint": server.url})

    assert row["model_output"] == "live Q: one"


@pytest.mark.parametrize("name", ["ChatModelHandler", "CompletionsModelHandler"])
def test_a_handler_takes_its_keywords_and_those_of_beams(name):
    sizes = {"min_batch_size": 1, "max_batch_size": 4, "max_batch_duration_secs": 2}

    handler = getattr(beam_llm, name)(MODEL, **unset("Model", "Engine", "Requests"), **sizes)

    assert handler.batch_elements_kwargs()["max_batch_size"] == 4


def test_an_unknown_keyword_is_refused(job):
    with pytest.raises(beam_llm.ConfigurationError):
        beam_llm.plan(*job, max_new_tokenz=None)


def test_options_in_files_reach_the_request(server, tmp_path):
    texts = {"prompt_template": "Q: {{ text }}", "system_prompt": "Be brief.", "output_choices": "yes\nno\n"}
    for name, text in {**texts, "output_schema": "team string, minutes int"}.items():
        (tmp_path / name).write_text(text)
    files = {f"{name}_file": tmp_path / name for name in texts}

    [chosen] = generate([{"text": "one"}], MODEL, endpoint=server.url, **files)
    [typed] = generate(["Q: two"], MODEL, endpoint=server.url, output_schema_file=tmp_path / "output_schema")

    assert [message["content"] for message in server.row_requests[0]["messages"]] == ["Be brief.", "Q: one"]
    assert (chosen["model_output"], typed["model_output"]) == ("yes", server.json_answer)


def test_sampling_options_reach_the_request(server):
    options = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "seed": 7, "stop": ["."]}
    options |= {"presence_penalty": 1, "repetition_penalty": 1.1, "chat_template_kwargs": {"a": 1}}
    renamed = {"max_new_tokens": 9, "logprobs": 2, "extra_body": {"min_tokens": 1}}

    generate(["Q: one"], MODEL, endpoint=server.url, **options, **renamed)

    expected = {**options, "max_tokens": 9, "logprobs": True, "top_logprobs": 2, "min_tokens": 1}
    [body] = server.row_requests
    assert {name: body.get(name) for name in expected} == expected


def test_engine_options_reach_vllm(job, engine, monkeypatch):
    monkeypatch.delenv("BEAM_LLM_VLLM")
    options = {"max_model_len": 999, "dtype": "float16", "quantization": "awq", "kv_cache_dtype": "fp8"}
    options |= {"max_num_seqs": 3, "max_num_batched_tokens": 1000, "reasoning_parser": "qwen3"}

    [row] = generate(
        ["Q: one"],
        job[1],
        vllm_executable=engine.program,
        vllm_server_kwargs={"generation_config": "vllm"},
        env_vars={"RELEASE_ENGINE_LABEL": "labelled"},
        **options,
    )

    [arguments] = engine.starts
    line = " ".join(arguments).replace("=", " ") + " "
    wanted = {**options, "generation_config": "vllm"}
    assert [
        name for name, value in wanted.items() if f"--{name.replace('_', '-')} {value} " not in line
    ] == []
    assert row["model_output"] == "labelled Q: one"


@pytest.mark.parametrize("name", ["run", "plan"])
def test_the_command_has_a_flag_for_every_option(name):
    text = command(name, "--help")

    flags = {flag.replace("-", "_") for flag in re.findall(r"--(\w[\w-]*)", text)}
    assert {*options_of(), "input", "model", "output"} - flags == set()
    for option, default in DATAFLOW_DEFAULTS.items():
        entry = re.search(rf"^\s*--{option.replace('_', '[_-]')}\b.*?(?=^\s*--|\Z)", text, re.M | re.S)
        assert re.search(rf"\b{default}\b", entry[0]), option


@pytest.mark.parametrize("kind", ["batch", "streaming"])
def test_a_flex_template_has_its_parameters(kind):
    listed = json.loads((ROOT / f"pipelines/{kind}_inference_metadata.json").read_text())["parameters"]

    assert set(OPTIONS["template_parameters"][kind]) - {each["name"] for each in listed} == set()
