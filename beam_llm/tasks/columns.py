"""From a reply to the columns of the row contract."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from beam_llm.core.errors import RowError
from beam_llm.core.response import TOKEN_COUNTS, Choice, Response, first_choice, token_counts
from beam_llm.engine.wire import Reply
from beam_llm.schemas import LOGPROBS_TYPE, OutputSchema, coerce, logprobs_value
from beam_llm.tasks.formatters import Formatter


@dataclass(frozen=True)
class OutputColumns:
    name: str
    value_type: pa.DataType | None
    """None lets a formatter's value through as it is."""
    schema: OutputSchema | None
    formatter: Formatter | None
    has_reasoning: bool
    has_logprobs: bool

    def fields(self) -> list[pa.Field]:
        types = {
            "": self.value_type or pa.null(),
            "_finish_reason": pa.string(),
            **{f"_{count}": pa.int64() for count in TOKEN_COUNTS},
            "_raw": pa.string() if self.schema or self.formatter else None,
            "_reasoning": pa.string() if self.has_reasoning else None,
            "_logprobs": LOGPROBS_TYPE if self.has_logprobs else None,
        }
        return [pa.field(self.name + suffix, kind) for suffix, kind in types.items() if kind is not None]

    def fill(self, rows: Sequence[dict[str, Any]], replies: Sequence[Reply]) -> list[Any]:
        """A list for each of `fields`."""
        bodies = [reply.body or {} for reply in replies]
        if self.has_reasoning:
            bodies = list(map(_split_thinking, bodies))
        read = list(map(self._read, rows, bodies, replies))
        choices = [choice for choice, _ in read]
        columns = [
            [answer for _, answer in read],
            [choice.finish_reason for choice in choices],
            *map(list, zip(*map(token_counts, bodies), strict=True)),
        ]
        if self.schema or self.formatter:
            columns.append([choice.text if choice.raw else None for choice in choices])
        if self.has_reasoning:
            columns.append([choice.reasoning for choice in choices])
        if self.has_logprobs:
            columns.append(
                [logprobs_value(Response({"choices": [c.raw]})) if c.raw else None for c in choices]
            )
        return columns

    def has_answer(self, body: dict[str, Any]) -> bool:
        """Whether any choice has an answer, valid or not."""
        choices = Response(_split_thinking(body) if self.has_reasoning else body).choices
        return any(self._was_stopped(choice) or not missing_answer(choice) for choice in choices)

    def typed(self, value: Any) -> Any:
        """A formatter's result, held to the column's type."""
        if self.value_type is None:
            return value
        try:
            return coerce(value, self.value_type)
        except ValueError as error:
            message = (
                f"the result is not {self.value_type}: {error}. Declare it in output_formatter(schema=...)."
            )
            raise RowError("formatter_failed", message) from None

    def _read(self, row: dict[str, Any], body: dict[str, Any], reply: Reply) -> tuple[Choice, Any]:
        """The first valid choice, and the row's answer or `RowError`. If none is valid, the first choice."""
        first = first_choice(body)
        if reply.error:
            return first, None
        value = self._parse(first)
        if self.formatter is None and not isinstance(value, RowError):
            return first, value
        choices = (first, *Response(body).choices[1:])
        values = [value, *map(self._parse, choices[1:])]
        position = next((at for at, each in enumerate(values) if not isinstance(each, RowError)), 0)
        choice, value = choices[position], values.pop(position)
        if self.formatter is None or isinstance(value, RowError):
            return choice, value
        if self.formatter.stream:
            return choice, reply.value
        others = tuple(each if self.schema and not isinstance(each, RowError) else None for each in values)
        response = Response(body, value if self.schema else None, others, position)
        try:
            return choice, self.typed(self.formatter.apply(row, response))
        except RowError as error:
            return choice, error.with_traceback(None)

    def _parse(self, choice: Choice) -> Any:
        """The choice's text or typed value, or a `RowError`."""
        if self._was_stopped(choice):
            return None
        if error := missing_answer(choice):
            return error
        if self.schema is None:
            return choice.text
        if choice.finish_reason == "length":
            return RowError("truncated", "the answer was cut off. Raise max_new_tokens or max_model_len.")
        try:
            return self.schema.parse(choice.text)
        except RowError as error:
            return error.with_traceback(None)

    def _was_stopped(self, choice: Choice) -> bool:
        """Whether a stream formatter returned before the choice ended."""
        return self.formatter is not None and self.formatter.stream and not choice.finish_reason


def missing_answer(choice: Choice) -> RowError | None:
    """Why the choice has no answer. None if it has one, as an empty text or a tool call is."""
    if choice.text.strip() or choice.tool_calls:
        return None
    if choice.refusal:
        return RowError("rejected", f"the model refused: {str(choice.refusal)[:1000]}")
    if choice.finish_reason == "content_filter":
        return RowError("rejected", "the server's content filter withheld the answer.")
    is_cut_off = choice.finish_reason == "length"
    if choice.reasoning:
        cure = "Raise max_new_tokens." if is_cut_off else 'If it is the answer, set reasoning_parser="none".'
        return RowError("truncated", f"the answer is all thinking. {cure}")
    if choice.has_text:
        return None
    if is_cut_off:
        return RowError("truncated", "the reply was cut off before its answer. Raise max_new_tokens.")
    return RowError("invalid_output", "the reply has neither text nor a tool call.")


def _split_thinking(body: dict[str, Any]) -> dict[str, Any]:
    """Takes `<think>` text out of answers that the server left it in, as the completions API does."""
    choices = []
    for choice in Response(body).choices:
        thinking, end, answer = choice.text.partition("</think>")
        if choice.reasoning or not (end or thinking.lstrip().startswith("<think>")):
            choices.append(choice.raw)
            continue
        split = {"reasoning": thinking.strip().removeprefix("<think>").strip(), "content": answer.lstrip()}
        choices.append(
            {**choice.raw, "text": None, "message": {**(choice.raw.get("message") or {}), **split}}
        )
    return {**body, "choices": choices} if body else body
