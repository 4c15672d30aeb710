"""Conversations and tools, from the shapes that data sets have to those of the chat API."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from beam_llm.core.arrow import json_ready
from beam_llm.core.errors import RowError
from beam_llm.core.request import as_message, as_messages
from beam_llm.tasks.values import without_padding

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool"), "tool"),
    "system": "system",
}


def parsed(value: Any, name: str) -> Any:
    """The value itself, or what it holds if it is JSON text. Raises `RowError`."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RowError("invalid_input", f'"{name}" is not JSON: {error}') from None


def to_messages(value: Any, column: str) -> list[dict[str, Any]]:
    """Raises `RowError`."""
    value = parsed(value, column)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        value = [_from_sharegpt(without_padding(as_message(turn) or turn), column) for turn in value]
    if (messages := as_messages(value)) is None:
        raise RowError(
            "invalid_input",
            f'"{column}" is not a list of messages that each have a role, or a "from" and a "value".',
        )
    return _with_tool_calls([{"role": message["role"], **message} for message in messages])


def to_tools(tools: Any) -> Any:
    """Each tool or its parameters may be JSON text, and a tool may be a bare function."""
    if not isinstance(tools, list | tuple):
        raise RowError("invalid_input", '"tools" is not a list of tools.')
    return [_as_function(without_padding(parsed(tool, "tools")), "parameters") for tool in tools]


def _from_sharegpt(turn: Any, column: str) -> Any:
    if not isinstance(turn, Mapping) or "role" in turn or not {"from", "value"} <= turn.keys():
        return turn
    speaker = str(turn["from"]).lower()
    if speaker not in _SHAREGPT_ROLES:
        known = ", ".join(_SHAREGPT_ROLES)
        raise RowError(
            "invalid_input",
            f'"{column}" has a message from "{turn["from"]}", which is not one of {known}.',
        )
    return {
        "role": _SHAREGPT_ROLES[speaker],
        "tool_calls" if speaker == "function_call" else "content": turn["value"],
    }


def _with_tool_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The API wants text for a call's arguments and for its result, and an id that ties the two."""
    count = 0
    unanswered: list[str] = []
    for message in messages:
        if message.get("tool_calls") == "":
            del message["tool_calls"]
        elif "tool_calls" in message:
            given = parsed(message["tool_calls"], "tool_calls")
            message["tool_calls"], unanswered = [], []
            for each in given if isinstance(given, list | tuple) else [given]:
                call = _as_function(parsed(each, "tool_calls"), "arguments")
                if isinstance(call, dict) and "id" not in call:
                    count += 1
                    call["id"] = f"call{count:05}"  # Mistral's templates want nine letters and digits.
                    unanswered.append(call["id"])
                message["tool_calls"].append(call)
        elif message["role"] == "tool":
            if unanswered:
                message.setdefault("tool_call_id", unanswered.pop(0))
            if not _is_content(message.get("content", "")):
                message["content"] = _json_text(message["content"])
    return messages


def _as_function(given: Any, key: str) -> Any:
    """A tool, whose `key` is "parameters", or a call, whose `key` is "arguments". Others pass unchanged."""
    if not isinstance(given, dict) or given.get("type", "function") != "function":
        return given
    if "function" not in given and "name" in given:
        own = {name: value for name, value in given.items() if name not in ("id", "type")}
        given = {
            **{name: given[name] for name in given if name not in own},
            "type": "function",
            "function": own,
        }
    if not isinstance(function := given.get("function"), dict):
        return given
    if key == "arguments":
        return {**given, "type": "function", "function": {**function, key: _json_text(function.get(key, {}))}}
    return {**given, "function": {**function, key: parsed(function[key], key)}} if key in function else given


def _is_content(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(part, str) or (isinstance(part, Mapping) and "type" in part) for part in value)
    return isinstance(value, str)


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(json_ready(value), ensure_ascii=False)
