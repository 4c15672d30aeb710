"""Rows and options for `Generate`. The release stored a checkpoint and the output rows for each case."""

import dataclasses
import datetime
import decimal
import typing
import uuid
from pathlib import Path

import apache_beam as beam
import pydantic

from tests.release import formatters
from tests.release.models import PLAIN, THINKER


class Case(typing.NamedTuple):
    rows: list
    options: dict
    json_answer: typing.Any = None
    """What the server answers under this case's schema."""


class Triage(pydantic.BaseModel):
    team: typing.Literal["billing", "shipping"]
    minutes: int = pydantic.Field(ge=0, description="Time to solve it.")
    note: str | None = None


class Pair(typing.NamedTuple):
    prompt: str
    rank: int


@dataclasses.dataclass
class Ticket:
    prompt: str
    tags: list


TWO = ["Q: one", "Q: twö 二 😀"]
KEYED = [{"id": 1, "part": "a", "prompt": "Q: same"}, {"id": 2, "part": "a", "prompt": "Q: same"}]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
SAMPLED = {"temperature": 0.7}
CONVERSATION = [
    {"role": "user", "content": "Q: hello"},
    {"content": "Hello.", "role": "assistant", "name": None},
    {"role": "user", "content": "Q: and then?"},
]
PYTHON_VALUES = {
    "prompt": "Q: values",
    "whole": 2**70,
    "fraction": 1e-7,
    "flag": True,
    "nothing": None,
    "bytes": b"\x00\xff",
    "price": decimal.Decimal("1.50"),
    "day": datetime.date(2024, 2, 29),
    "moment": datetime.datetime(2024, 2, 29, 1, 2, 3, tzinfo=datetime.UTC),
    "span": datetime.timedelta(seconds=90),
    "uuid": uuid.UUID(int=7),
    "pair": (1, "a"),
    "nested": {"b": [1, None, 2.0], "a": {"c": None}},
}

ENDPOINT_CASES = {
    "greedy": Case([*TWO, "Q: one", "", None], {}),
    "cut_off": Case(["Q: short", "Q: long"], {"max_new_tokens": 8}),
    "sampled": Case(["Q: same", "Q: same", "Q: same", "Q: other"], SAMPLED),
    "sampled_with_key": Case(KEYED, {**SAMPLED, "pk_column": "id"}),
    "sampled_with_two_keys": Case(KEYED, {**SAMPLED, "pk_column": ["part", "id"], "keep_columns": ["id"]}),
    "every_sampling_option": Case(
        TWO,
        {
            "temperature": 1,
            "max_new_tokens": 30,
            "top_p": 0.9,
            "top_k": 40,
            "min_p": 0.05,
            "presence_penalty": 1,
            "repetition_penalty": 1.1,
            "seed": 7,
            "stop": ["END", "\n"],
            "logprobs": 1,
            "chat_template_kwargs": {"style": "brief", "enable_thinking": False},
            "extra_body": {"min_tokens": 1, "logit_bias": {"5": -1}},
        },
    ),
    "row_params": Case(
        [
            {"prompt": "Q: none", "params": None},
            {"prompt": "Q: limit", "params": {"max_new_tokens": 9, "seed": None}},
            {"prompt": "Q: zero", "params": {"temperature": 0}},
            {"prompt": "Q: sampled", "params": {"top_p": 0.5, "temperature": 1}},
            {"prompt": "Q: text", "params": '{"stop": ["."], "max_tokens": 7}'},
            {"prompt": "Q: misspelt", "params": {"temprature": 1}},
        ],
        {"params_column": "params"},
    ),
    "messages": Case(
        [
            {"chat": CONVERSATION},
            {"chat": '[{"role": "system", "content": "Own."}, {"role": "user", "content": "Q: as text"}]'},
            {"chat": [{"role": "user", "content": [{"type": "text", "text": "Q: in parts"}]}]},
        ],
        {"messages_column": "chat", "system_prompt": "Be brief."},
    ),
    "templates": Case(
        [
            {"Full text": "a <b> & 'c'", "tone": "kind", "tags": ["é", 1], "meta": {"z": 1.0, "a": None}},
            {"Full text": "{{ tone }}", "tone": "dry", "tags": [], "meta": None},
        ],
        {
            "system_prompt": "Be {{ tone }}.",
            "prompt_template": 'Q: {{ row["Full text"] }} {{ tags }} {{ meta | default("none") }}\n',
        },
    ),
    "completions": Case(TWO, {"api": "completions", "stop": "."}),
    "ddl_schema": Case(
        [{"text": "one"}],
        {"output_schema": "team string, minutes int", "prompt_template": "Q: {{ output_schema }} {{ text }}"},
    ),
    "json_schema": Case(
        TWO,
        {
            "output_schema": {
                "type": "object",
                "required": ["team", "minutes"],
                "properties": {"team": {"enum": ["billing", "bug"]}, "minutes": {"type": "integer"}},
            }
        },
    ),
    "pydantic_schema": Case(TWO, {"output_schema": Triage}),
    "nested_schema": Case(
        TWO,
        {"output_schema": "struct<day:date,price:decimal(5,2),items:array<struct<ok:boolean,size:double>>>"},
        {"day": "2024-02-29", "price": "1.50", "items": [{"ok": True, "size": 2.5}]},
    ),
    "schema_with_completions": Case(TWO, {"api": "completions", "output_schema": "team string, minutes int"}),
    "choices": Case(
        [{"text": "one"}],
        {"output_choices": ["billing", "bug"], "prompt_template": "Q: {{ output_choices }}? {{ text }}"},
    ),
    "reasoning": Case(["Q: think"], {"reasoning_parser": "qwen3"}),
    "several_answers_and_tools": Case(
        TWO, {**SAMPLED, "n": 2, "tools": TOOLS, "output_formatter": formatters.every_answer}
    ),
    "kinds_of_row": Case(
        [PYTHON_VALUES, Pair("Q: tuple", 1), Ticket("Q: class", ["a"]), beam.Row(prompt="Q: row", rank=2.0)],
        SAMPLED,
    ),
    "stream_formatter": Case(TWO, {"output_formatter": formatters.first_words}),
    "stream_formatter_in_file": Case(TWO, {"output_formatter": f"{Path(formatters.__file__)}:first_words"}),
}

# These run on a managed engine, with a model from the stored cache.
MANAGED_CASES = {
    "hub_model": Case([*TWO, "Q: refuse"], {"model_name": PLAIN}),
    "engine_settings": Case(
        TWO,
        {
            "model_name": PLAIN,
            "dtype": "bfloat16",
            "quantization": "fp8",
            "kv_cache_dtype": "fp8",
            "trust_remote_code": True,
            "max_model_len": 1024,
            "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
            "vllm_server_kwargs": {"generation_config": "vllm", "enforce-eager": None},
            "env_vars": {"VLLM_BATCH_INVARIANT": "1", "OMP_NUM_THREADS": "1"},
        },
    ),
    "automatic_quantization": Case(TWO, {"model_name": PLAIN, "quantization": "auto"}),
    "thinking_model": Case(["Q: think"], {"model_name": THINKER}),
}
