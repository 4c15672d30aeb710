"""Checks the type of every field that is read from a reply. Those of `Response` may be null or missing.

This runs for every reply, so it is written out: a schema validator would take several times as long.
"""

from typing import Any

_NONE = type(None)
_TEXT, _INTEGER, _NUMBER = {str, _NONE}, {int, _NONE}, {float, int, _NONE}
_OBJECT, _LIST = {dict, _NONE}, {list, _NONE}
# Counts are summed in 64 bits.
_MAX_COUNT = 2**32


def malformed_field(body: dict[str, Any]) -> str | None:
    """The name of a field of the wrong type, in a reply or in one event of a stream."""
    if not _is_usage(body.get("usage")):
        return "usage"
    choices = body.get("choices")
    if type(choices) not in _LIST:
        return "list of choices"
    for choice in choices or ():
        if (
            type(choice) is not dict
            or type(choice.get("index")) not in _INTEGER
            or type(choice.get("finish_reason")) not in _TEXT
            or type(choice.get("text")) not in _TEXT
        ):
            return "choice"
        for name in ("message", "delta"):
            if (message := choice.get(name)) is not None and not _is_message(message):
                return name
        if (logprobs := choice.get("logprobs")) and not _is_logprobs(logprobs):
            return "logprobs field"
    return None


def malformed_result(body: dict[str, Any], name: str) -> str | None:
    """The same for a reply whose `data` has an `embedding`, a `score` or `probs` for each text."""
    if not _is_usage(body.get("usage")):
        return "usage"
    if type(items := body.get("data")) is not list or not items:
        return "list of results"
    for item in items:
        if (
            type(item) is not dict
            or type(item.get("index")) is not int
            or type(item.get("label")) not in _TEXT
        ):
            return "result"
        value = [item.get(name)] if name == "score" else item.get(name)
        is_base64 = name == "embedding" and type(value) is str
        if not value or not (is_base64 or _is_list_of(value, {float, int})):
            return name
    return None


def _is_usage(usage: Any) -> bool:
    if type(usage) is not dict:
        return usage is None
    details = usage.get("prompt_tokens_details")
    if type(details) not in _OBJECT:
        return False
    cached = details.get("cached_tokens") if details else None
    for count in (usage.get("prompt_tokens"), usage.get("completion_tokens"), cached):
        if count is not None and not (type(count) is int and -_MAX_COUNT < count < _MAX_COUNT):
            return False
    return True


def _is_message(message: Any) -> bool:
    if type(message) is not dict:
        return False
    content, calls = message.get("content"), message.get("tool_calls")
    return (
        (type(content) in _TEXT or (type(content) is list and all(map(_is_part, content))))
        and type(message.get("reasoning")) in _TEXT
        and type(message.get("reasoning_content")) in _TEXT
        and type(message.get("refusal")) in _TEXT
        and (not calls or (type(calls) is list and all(map(_is_tool_call, calls))))
    )


def _is_part(part: Any) -> bool:
    return type(part) is dict and (part.get("type") != "text" or type(part.get("text")) in _TEXT)


def _is_tool_call(call: Any) -> bool:
    if type(call) is not dict or type(call.get("function")) not in _OBJECT:
        return False
    function = call.get("function") or {}
    texts = call.get("id"), function.get("name"), function.get("arguments")
    return type(call.get("index")) in _INTEGER and _TEXT.issuperset(map(type, texts))


def _is_logprobs(logprobs: Any) -> bool:
    """The chat API has `content`, and the completions API three lists side by side."""
    return (
        type(logprobs) is dict
        and _are_chat_tokens(logprobs.get("content"))
        and _is_list_of(logprobs.get("tokens"), _TEXT)
        and _is_list_of(logprobs.get("token_logprobs"), _NUMBER)
        and _is_list_of(tops := logprobs.get("top_logprobs"), _OBJECT)
        and all(_NUMBER.issuperset(map(type, top.values())) for top in tops or () if top)
    )


def _are_chat_tokens(entries: Any) -> bool:
    if type(entries) is not list:
        return entries is None
    for entry in entries:
        if (
            type(entry) is not dict
            or type(entry.get("token")) not in _TEXT
            or type(entry.get("logprob")) not in _NUMBER
            or ((top := entry.get("top_logprobs")) and not _are_chat_tokens(top))
        ):
            return False
    return True


def _is_list_of(values: Any, types: set[Any]) -> bool:
    return values is None or (type(values) is list and types.issuperset(map(type, values)))
