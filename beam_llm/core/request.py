"""One request to a model, and the parameters that it may carry."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean

Api = Literal["chat", "completions"]
Prompt = str | Sequence[Any]

_COMMON = """
    allowed_token_ids bad_words cache_salt echo extra_body frequency_penalty ignore_eos
    include_stop_str_in_output length_penalty logit_bias logprobs max_tokens min_p min_tokens n
    presence_penalty priority prompt_logprobs repetition_penalty response_format seed
    skip_special_tokens spaces_between_special_tokens stop stop_token_ids structured_outputs
    temperature top_k top_p truncate_prompt_tokens use_beam_search user add_special_tokens
"""
_CHAT = """
    add_generation_prompt chat_template_kwargs continue_final_message documents include_reasoning
    max_completion_tokens parallel_tool_calls reasoning_effort tool_choice tools top_logprobs
"""
_EMBED = """
    add_special_tokens cache_salt dimensions extra_body priority truncate_prompt_tokens truncation_side
    use_activation user
"""
STREAM_FIELDS = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
PROMPT_FIELDS = {"chat": "messages", "completions": "prompt"}
_JSON_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
_PARAMETERS = {
    "chat": frozenset((_COMMON + _CHAT).split()),
    "completions": frozenset(_COMMON.split()),
    "embed": frozenset(_EMBED.split()),
}
_OURS = frozenset({"model", "prompt", "messages", "stream", "stream_options"})


@dataclass(frozen=True)
class Request:
    """A prompt with sampling parameters of its own, which win over `inference_args`.

    Attributes:
        prompt: Text for the completions handler, or a list of messages for the chat handler.
        params: Fields of the OpenAI API or vLLM's additions to it, such as `{"max_tokens": 8}`.
    """

    prompt: Prompt
    params: Mapping[str, Any] = field(default_factory=dict)


def flatten_params(params: Mapping[str, Any], api: str) -> dict[str, Any]:
    """The request fields that `params` stand for. Refuses unknown names, which vLLM would ignore."""
    known = _PARAMETERS[api]
    for name in params:
        if name not in known:
            raise ConfigurationError(
                f'"{name}" is not a parameter of the {api} API.{did_you_mean(str(name), known)} '
                "To send it all the same, put it in extra_body."
            )
    fields = dict(params)
    extra = fields.pop("extra_body", None) or {}
    if not isinstance(extra, Mapping):
        raise ConfigurationError("extra_body must be a mapping of request fields.")
    if taken := sorted(_OURS.intersection(extra)):
        raise ConfigurationError(f"extra_body cannot set {', '.join(taken)}. Leave it out.")
    return {**fields, **extra}


def row_params(params: Mapping[str, Any], api: str) -> dict[str, Any]:
    """One request's own parameters. A wrong name there is that request's fault, not the job's."""
    try:
        return flatten_params(params, api)
    except ConfigurationError as error:
        raise RowError("invalid_input", str(error)) from None


def encode(value: Any) -> bytes:
    """A request, or a part of one, as JSON. Raises `RowError`."""
    try:
        return orjson.dumps(value, _as_dict, _JSON_OPTIONS)
    except orjson.JSONEncodeError as error:
        reason = "it has a lone surrogate, which is not Unicode" if "surrogate" in str(error) else error
        raise RowError("invalid_input", f"the request cannot be sent: {reason}.") from None


def _as_dict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError


def as_message(message: Any) -> Mapping[str, Any] | None:
    """A chat message as a mapping, from a mapping or an object. None if it is neither."""
    if isinstance(message, Mapping):
        return message if "role" in message else None
    if not (hasattr(message, "role") and hasattr(message, "content")):
        return None
    if hasattr(message, "model_dump"):  # The OpenAI client's messages, which may hold tool calls.
        return dict(message.model_dump(exclude_none=True))
    return {"role": message.role, "content": message.content}


def as_messages(prompt: Any) -> list[Mapping[str, Any]] | None:
    """A conversation as mappings, or None if `prompt` is not one."""
    if isinstance(prompt, str | bytes | Mapping) or not isinstance(prompt, Iterable):
        return None
    messages = []
    for item in prompt:
        if (message := as_message(item)) is None:
            return None
        messages.append(message)
    return messages or None
