"""The option `prompts`: what a prompt may set, and what it takes from the job."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike, fspath
from typing import Any

from beam_llm.core.errors import ConfigurationError, did_you_mean
from beam_llm.core.options import OutputOptions, PromptOptions, SamplingOptions
from beam_llm.tasks.task_options import TaskOptions

PROMPT_OPTIONS = frozenset(
    {
        *PromptOptions.model_fields,
        *SamplingOptions.model_fields,
        *OutputOptions.model_fields,
        "field_columns",
    }.union(TaskOptions.model_fields)
    - {"output_column", "pk_column", "keep_columns", "task", "image_root", "image_hosts"}
)
_SYSTEM = {"system_prompt", "system_prompt_file"}
_CHAT_TEMPLATE = {"chat_template", "chat_template_file"}
_CHOICES = {"output_choices", "output_choices_file"}
# A prompt that sets one option of a set takes none of that set from the job.
_ALTERNATIVES = (
    {"prompt_column", "messages_column", "prompt_template", "prompt_template_file"},
    {"output_schema", "output_schema_file", *_CHOICES},
    _SYSTEM,
    _CHAT_TEMPLATE,
)


def read_prompts(value: Any) -> dict[str, dict[str, Any]]:
    """From a mapping or its JSON text. Raises `ValueError`."""
    try:
        value = json.loads(value, object_pairs_hook=_without_repeats) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"expected JSON ({error})") from None
    example = 'as in {"summary": {"prompt_template": "{{ text }} Summarize that."}}'
    if not isinstance(value, Mapping) or not value:
        raise ValueError(f"expected each output column's name with its options, {example}")
    for name, own in value.items():
        if not (isinstance(name, str) and name.strip() and isinstance(own, Mapping)):
            raise ValueError(f'"{name}" must be a column\'s name with a mapping of options, {example}')
    return {
        name: {str(key): fspath(each) if isinstance(each, PathLike) else each for key, each in own.items()}
        for name, own in value.items()
    }


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f'"{name}" is given twice. Give each a name of its own')
    return dict(pairs)


@contextmanager
def naming_prompt(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f'prompt "{name}": {error}') from None


def check_names(own: Collection[str], job_options: Collection[str]) -> None:
    for name in own:
        if name == "output_column":
            raise ConfigurationError("its name is its output_column. Leave that option out.")
        if name in job_options and name not in PROMPT_OPTIONS:
            raise ConfigurationError(f"{name} is for the whole job. Give it beside prompts.")
        if name not in PROMPT_OPTIONS:
            raise ConfigurationError(f'unknown option "{name}".{did_you_mean(name, PROMPT_OPTIONS)}')


def with_defaults(prompts: Mapping[str, dict[str, Any]], job: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each prompt's options over the job's. None clears one of the job's."""
    merged = {}
    for name, own in prompts.items():
        given = {key for key, value in own.items() if value is not None}
        replaced = set().union(*(names for names in _ALTERNATIVES if names & given))
        options = {key: value for key, value in job.items() if key not in replaced} | own
        merged[name] = {key: value for key, value in options.items() if value is not None}
    # A default reaches only the prompts that can use it. If none can, it stays, and is refused.
    unusable = {name: _unusable(options) for name, options in merged.items()}
    useless = set.intersection(*unusable.values())
    for name, options in merged.items():
        for key in unusable[name] - useless - prompts[name].keys():
            options.pop(key, None)
    return merged


def _unusable(options: Mapping[str, Any]) -> set[str]:
    names = set() if _CHOICES & options.keys() else {"choice_probabilities"}
    if options.get("temperature", 0) == 0 and "params_column" not in options:
        names |= {"top_p", "top_k", "min_p", "n"}
    if "output_formatter" not in options:
        names |= {"tools", "n"}
    if options.get("api") == "completions":
        names |= {*_SYSTEM, "chat_template_kwargs", "tools", "image_columns"}
    has_images = "image_columns" in options.keys() - names
    if not (has_images or {"messages_column", "image_hosts"} <= options.keys()):
        names |= {"image_root", "image_hosts"}
    return names
