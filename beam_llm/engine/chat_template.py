"""Renders a conversation with a model's chat template, as vLLM has transformers do."""

import datetime
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from beam_llm.core.errors import ConfigurationError, RowError

_TEMPLATE_FIELDS = ("tools", "documents", "reasoning_effort", "add_generation_prompt")


class ChatTemplate:
    """`variables` are those that every request gets, such as `bos_token`."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = datetime.datetime.now().strftime
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigurationError(
                f"the chat template is not valid Jinja2 (line {error.lineno}: {error.message}). "
                "Correct it, or give another as chat_template."
            ) from None
        loops = environment.parse(source).find_all(nodes.For)
        self._takes_parts = any(_is_content(loop.iter) for loop in loops)
        self._variables = {"tools": None, "documents": None, "add_generation_prompt": True, **variables}

    def render(self, messages: Sequence[Mapping[str, Any]], fields: Mapping[str, Any]) -> str:
        """`fields` are the request's. Raises `RowError`."""
        try:
            variables = {
                **self._variables,
                **{name: fields[name] for name in _TEMPLATE_FIELDS if name in fields},
                **(fields.get("chat_template_kwargs") or {}),
                "messages": [self._as_served(message) for message in messages],
            }
            text = self._template.render(variables)
            if fields.get("continue_final_message"):
                last = _text_of(messages[-1]["content"]).strip()
                return text[: text.rindex(last) + len(last)]
        except Exception as error:  # A template raises whatever a conversation makes it raise.
            raise RowError("rejected", f"chat template: {error}") from None
        return text

    def _as_served(self, message: Mapping[str, Any]) -> dict[str, Any]:
        content = message.get("content") or ""
        if not self._takes_parts:
            content = _text_of(content)
        elif isinstance(content, str):
            content = [{"type": "text", "text": content}] if content else []
        served = {**message, "content": content}
        if calls := message.get("tool_calls"):
            served["tool_calls"] = [{**call, "function": _with_arguments(call["function"])} for call in calls]
        return served


class _Generation(Extension):
    """`{% generation %}` marks an assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _is_content(node: nodes.Node | None) -> bool:
    """A template that loops over a message's content is given it as a list of parts."""
    match node:
        case nodes.Filter():
            return _is_content(node.node)
        case nodes.Getattr():
            return node.attr == "content"
        case nodes.Getitem():
            return isinstance(node.arg, nodes.Const) and node.arg.value == "content"
    return False


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    texts = (part if isinstance(part, str) else part.get("text") for part in content)
    return "\n".join(filter(None, texts))


def _with_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    return {**function, "arguments": arguments}


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
