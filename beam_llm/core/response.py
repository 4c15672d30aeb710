"""One typed view of a reply, whether it came from the chat or the completions API.

Fields are read from the reply when they are asked for, so a row pays only for those that it uses.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot hold. vLLM and OpenAI use the same number."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. Each is None if the server did not report it."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Token:
    """A token and its natural log-probability. `top` has the likeliest tokens in its place, best first."""

    token: str
    logprob: float
    top: tuple["Token", ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A function that the model asks for. `arguments` is the JSON text that it wrote, unchecked."""

    id: str | None
    name: str
    arguments: str


@dataclass(frozen=True)
class Choice:
    """One of the answers in a reply. Under an output schema, `parsed` is its typed value."""

    raw: dict[str, Any]
    parsed: Any = None

    @property
    def _message(self) -> dict[str, Any]:
        return self.raw.get("message") or self.raw.get("delta") or {}

    @property
    def index(self) -> int:
        return self.raw.get("index") or 0

    @property
    def text(self) -> str:
        """The answer without the thinking. Empty if there is none."""
        content = self._message.get("content") or self.raw.get("text") or ""
        if isinstance(content, list):
            return "".join(part.get("text") or "" for part in content if part.get("type") == "text")
        return content

    @property
    def has_text(self) -> bool:
        """Tells an empty text from none."""
        return self._message.get("content") not in (None, []) or self.raw.get("text") is not None

    @property
    def refusal(self) -> str | None:
        """The model's reason, if it declined to answer."""
        content = self._message.get("content")
        parts = content if isinstance(content, list) else ()
        return next(filter(None, (part.get("refusal") for part in (self._message, *parts))), None)

    @property
    def reasoning(self) -> str | None:
        """The thinking. Older vLLM and other servers call it `reasoning_content`."""
        return self._message.get("reasoning") or self._message.get("reasoning_content") or None

    @property
    def finish_reason(self) -> str | None:
        return self.raw.get("finish_reason")

    @cached_property
    def logprobs(self) -> tuple[Token, ...]:
        """An entry for each token. Empty unless the request asked for `logprobs`."""
        logprobs = self.raw.get("logprobs") or {}
        return _completion_tokens(logprobs) if logprobs.get("tokens") else _chat_tokens(logprobs)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        calls = [(call, call.get("function") or {}) for call in self._message.get("tool_calls") or ()]
        return tuple(
            ToolCall(call.get("id"), function.get("name") or "", function.get("arguments") or "")
            for call, function in calls
        )


@dataclass(frozen=True)
class Response:
    """A server's reply. `text`, `parsed` and the like are those of its first valid choice.

    Args:
        raw: The whole reply, as the server sent it.
        parsed: That choice's typed value under an output schema.
        others_parsed: The same for each other choice.
        first_valid: That choice's position in `choices`.
    """

    raw: dict[str, Any]
    parsed: Any = None
    others_parsed: tuple[Any, ...] = ()
    first_valid: int = 0

    @cached_property
    def choices(self) -> tuple[Choice, ...]:
        """Every answer, in order of its index. There are several when `n > 1`."""
        ordered = sorted(self.raw.get("choices") or (), key=lambda choice: choice.get("index") or 0)
        others, position = self.others_parsed, self.first_valid
        values = iter((*others[:position], self.parsed, *others[position:]))
        return tuple(Choice(choice, next(values, None)) for choice in ordered)

    @property
    def _first(self) -> Choice:
        return self.choices[self.first_valid] if self.choices else Choice({})

    @property
    def text(self) -> str:
        return self._first.text

    @property
    def reasoning(self) -> str | None:
        return self._first.reasoning

    @property
    def finish_reason(self) -> str | None:
        return self._first.finish_reason

    @property
    def logprobs(self) -> tuple[Token, ...]:
        return self._first.logprobs

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self._first.tool_calls

    @property
    def usage(self) -> Usage:
        return Usage(*token_counts(self.raw))


def first_choice(reply: dict[str, Any]) -> Choice:
    """`Response.choices[0]`, at less cost."""
    choices: list[dict[str, Any]] = reply.get("choices") or [{}]
    return Choice(choices[0]) if len(choices) == 1 else Response(reply).choices[0]


def token_counts(reply: dict[str, Any]) -> tuple[int | None, int | None, int | None]:
    """The reply's `TOKEN_COUNTS`. Of texts that were sent as one list, the first has those of all."""
    usage = reply.get("usage") or reply.get("list_usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return usage.get("prompt_tokens"), cached, usage.get("completion_tokens")


def sum_tokens(replies: Iterable[dict[str, Any] | None]) -> dict[str, int]:
    columns = zip(*map(token_counts, filter(None, replies)), strict=True)
    return {name: sum(filter(None, column)) for name, column in zip(TOKEN_COUNTS, columns, strict=False)}


def _token(text: str | None, logprob: float | None, top: list[Token] | None = None) -> Token:
    # For a token that cannot occur, other servers write null or -Infinity.
    value = float(logprob) if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
    best_first = sorted(top or (), key=lambda token: -token.logprob)
    return Token(text or "", value, tuple(best_first))


def _chat_tokens(logprobs: dict[str, Any]) -> tuple[Token, ...]:
    def read(entry: dict[str, Any]) -> Token:
        top = [read(other) for other in entry.get("top_logprobs") or ()]
        return _token(entry.get("token"), entry.get("logprob"), top)

    return tuple(map(read, logprobs.get("content") or ()))


def _completion_tokens(logprobs: dict[str, Any]) -> tuple[Token, ...]:
    values, tops = iter(logprobs.get("token_logprobs") or ()), iter(logprobs.get("top_logprobs") or ())
    return tuple(
        _token(text, next(values, None), [_token(*other) for other in (next(tops, None) or {}).items()])
        for text in logprobs["tokens"]
    )
