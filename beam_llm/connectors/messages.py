"""Turns a JSON message into a row. Whatever the message holds, that never raises."""

import base64
from collections.abc import Collection, Mapping
from typing import Any, Self

import pyarrow as pa

from beam_llm.connectors.files.columns import DeclaredColumns
from beam_llm.connectors.files.json_syntax import JsonLines
from beam_llm.core.arrow import dump_json, fit_arrow, to_batch
from beam_llm.core.block import OVERFLOW
from beam_llm.core.errors import RowError
from beam_llm.core.row import Row

_EXCERPT_CHARS = 200


class MessageColumns:
    """A stream's columns, and one more for every other key: a message cannot be read a second time."""

    def __init__(self, schema: pa.Schema, *, converts: bool = True) -> None:
        self._declared = DeclaredColumns(schema, cells=False)
        self._converts = converts
        self._syntax = JsonLines(schema.names)
        self._overflow = OVERFLOW
        while self._overflow in schema.names:
            self._overflow += "_"
        self.schema = self._declared.schema.append(pa.field(self._overflow, pa.json_()))

    @classmethod
    def named(cls, names: Collection[str], structured: Collection[str | None]) -> Self:
        """Columns without declared types. They are text, but for the `structured` ones, which are JSON.

        A row holds their values as the message has them, so that a template can reach into an object.
        """
        types = {name: pa.json_() if name in structured else pa.string() for name in names}
        types.pop(OVERFLOW, None)
        return cls(pa.schema(types), converts=False)

    def row(self, data: bytes, message_id: str | None) -> Row:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return self._bad({"data_base64": base64.b64encode(data).decode()}, "is not UTF-8", message_id)
        try:
            return Row(self._arrange(self._syntax.parse(text)), id=message_id)
        except ValueError as error:
            return self._bad({"data": text}, f"{error}: {text[:_EXCERPT_CHARS]!r}", message_id)

    def as_stored(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values with JSON text in place of whatever else a column of undeclared text holds."""
        stored = dict(values)
        for field in () if self._converts else self.schema:
            if field.type == pa.string() and not isinstance(stored.get(field.name), str | None):
                stored[field.name] = dump_json(stored[field.name]).decode()
        return stored

    def _arrange(self, found: dict[str, Any]) -> dict[str, Any]:
        schema = self._declared.schema
        values = self._convert(found) if self._converts else {name: found.get(name) for name in schema.names}
        extra = {name: value for name, value in found.items() if name not in values}
        return {**values, self._overflow: extra or None}

    def _convert(self, found: dict[str, Any]) -> dict[str, Any]:
        values = self._declared.arrange(found)
        # Arrow has the last word, as on a map with a null key. At the sink it would fail a whole file.
        fit_arrow(trial := dict(values), self._declared.schema)
        try:
            to_batch([trial], self._declared.schema)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise ValueError(f"does not fit input_schema ({error})") from None
        return values

    def _bad(self, kept: dict[str, str], problem: str, message_id: str | None) -> Row:
        values = {**dict.fromkeys(self.schema.names), self._overflow: kept}
        return Row(values, RowError("invalid_input", f"the message {problem}"), message_id)
