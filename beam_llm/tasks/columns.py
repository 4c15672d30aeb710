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
        choices = list(map(first_choice, bodies))
        columns = [
            list(map(self._answer, rows, bodies, choices, replies)),
            [choice.finish_reason for choice in choices],
            *map(list, zip(*map(token_counts, bodies), strict=True)),
        ]
        if self.schema or self.formatter:
            columns.append([choice.text if choice.raw else None for choice in choices])
        if self.has_reasoning:
            columns.append([choice.reasoning for choice in choices])
        if self.has_logprobs:
            columns.append([logprobs_value(Response(body)) if body else None for body in bodies])
        return columns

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

    def _answer(self, row: dict[str, Any], body: dict[str, Any], choice: Choice, reply: Reply) -> Any:
        try:
            return None if reply.error else self._value(row, body, choice, reply)
        except RowError as error:
            return error.with_traceback(None)

    def _value(self, row: dict[str, Any], body: dict[str, Any], choice: Choice, reply: Reply) -> Any:
        formatter, schema, text = self.formatter, self.schema, choice.text
        ended_by_formatter = formatter is not None and formatter.stream and not choice.finish_reason
        if not text.strip() and choice.reasoning and not (choice.tool_calls or ended_by_formatter):
            raise RowError("truncated", "the answer is all thinking. Raise max_new_tokens.")
        if schema and choice.finish_reason == "length":
            raise RowError("truncated", "the answer was cut off. Raise max_new_tokens or max_model_len.")
        if formatter is None:
            return schema.parse(text) if schema else text
        if formatter.stream:
            if schema and not ended_by_formatter:
                schema.parse(text)
            return reply.value
        response = Response(body)
        if schema:
            others = tuple(_parse_if_valid(schema, each) for each in response.choices[1:])
            response = Response(body, schema.parse(text), others)
        return self.typed(formatter.apply(row, response))


def _parse_if_valid(schema: OutputSchema, choice: Choice) -> Any:
    try:
        return None if choice.finish_reason == "length" else schema.parse(choice.text)
    except RowError:
        return None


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
