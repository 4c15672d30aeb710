"""The task that scores how well each row's document answers its query."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from beam_llm.core.block import Block
from beam_llm.core.errors import RowError
from beam_llm.engine.client import Engine
from beam_llm.engine.wire import Reply
from beam_llm.tasks.pooling import PoolingTask, result, send_trial
from beam_llm.tasks.prompts import Prompter
from beam_llm.tasks.spec import GenerateSpec
from beam_llm.tasks.truncate import Truncator
from beam_llm.tasks.values import is_null


@dataclass(frozen=True, kw_only=True)
class PairPrompter(Prompter):
    """`prompt_column` is the document's. The server joins the pair, so `prompt` serves only a plan."""

    query_column: str

    def columns(self) -> dict[str, str]:
        return {self.query_column: "query_column", self.prompt_column: "document_column"}

    def pair(self, values: Mapping[str, Any]) -> tuple[str, str]:
        """Raises `RowError`."""
        return _text(values, self.query_column), _text(values, self.prompt_column)

    def fit(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.truncator.fit(values, self.pair) if self.truncator else values

    def prompt(self, values: Mapping[str, Any]) -> str:
        return "\n".join(self.pair(values))


class ScoreTask(PoolingTask):
    prompter: PairPrompter

    def fields(self) -> list[pa.Field]:
        return [pa.field(self.name, pa.float64())]

    def columns(self, rows: Block, replies: Sequence[Reply]) -> list[Any]:
        return [[None if reply.error else float(result(reply)["score"]) for reply in replies]]

    def _prompter(self, spec: GenerateSpec, fields: dict[str, Any]) -> PairPrompter:
        column = spec.truncate_column or ""
        is_read = column in (spec.query_column, spec.document_column)
        return PairPrompter(
            "completions",
            fields,
            spec.document_column,
            None,
            None,
            None,
            None,
            truncator=Truncator.of(column, self.engine) if is_read else None,
            query_column=spec.query_column,
        )

    def _texts(self, row: Mapping[str, Any]) -> Sequence[str]:
        return self.prompter.pair(row)

    def _try(self, engine: Engine) -> None:
        send_trial(engine, "score", self.prompter.fields)


def _text(values: Mapping[str, Any], column: str) -> str:
    if isinstance(value := values.get(column), str):
        if value and not value.isspace():
            return value
        raise RowError("invalid_input", f'"{column}" is empty.')
    state = "is null" if is_null(value) else f"holds {type(value).__name__}, not text"
    raise RowError("invalid_input", f'"{column}" {state}.')
