"""Lays a record's values out in a schema's columns, whether it was inferred or declared."""

import base64
import datetime
import decimal
import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from beam_llm.connectors.files.json_syntax import parse_json
from beam_llm.connectors.files.shapes import Leaf, Shape, arrow_type, covers, resolve_nulls
from beam_llm.core.arrow import dump_json, fit_arrow, is_text
from beam_llm.core.block import OVERFLOW, Overflow
from beam_llm.core.errors import ConfigurationError, did_you_mean
from beam_llm.core.walk import Convert, cache_by_identity, unchanged, walker

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


class InferredColumns:
    """Keeps values as they are. If only a sample was seen, what it did not foresee goes to `OVERFLOW`."""

    def __init__(self, shapes: dict[str, Shape], sampled: bool) -> None:
        shapes = {k: resolve_nulls(v, Leaf.ANY if sampled else Leaf.TEXT) for k, v in shapes.items()}
        self._shapes = shapes
        self._overflow = OVERFLOW
        # The input may be an earlier job's output.
        while self._overflow in shapes:
            self._overflow += "_"
        types = {name: arrow_type(shape) for name, shape in shapes.items()}
        self.schema = pa.schema(types | ({self._overflow: pa.json_()} if sampled else {}))
        self._empty = dict.fromkeys(self.schema.names)
        self._sampled = sampled

    def arrange(self, found: dict[str, Any]) -> dict[str, Any]:
        values, extra = self._empty.copy(), {}
        for name, value in found.items():
            if name in self._shapes and covers(self._shapes[name], value):
                values[name] = value
            else:
                extra[name] = value
        if extra and not self._sampled:
            raise ValueError("has changed since the job started")
        if extra:
            values[self._overflow] = Overflow(extra)
        return values

    def notes(self, rows: Sequence[dict[str, Any]]) -> list[str]:
        if not (self._sampled and any(row[self._overflow] for row in rows)):
            return []
        return [
            "some rows have keys or types that the launch's sample lacked. Requests used those values, but "
            f"the output has them only in {self._overflow}. Give input_schema to store them in columns"
        ]


class DeclaredColumns:
    """Converts values to the types of `input_schema`, and reads no other column."""

    def __init__(self, schema: pa.Schema, cells: bool) -> None:
        self.schema = pa.schema([field.with_nullable(True) for field in schema])
        self._cells = cells

    def arrange(self, found: dict[str, Any]) -> dict[str, Any]:
        values = {}
        for name, type_, convert in _converters(self.schema):
            value = found.get(name)
            try:
                values[name] = convert(_from_cell(value, type_) if self._cells else value)
            except (ValueError, TypeError, ArithmeticError, pa.ArrowException):
                raise ValueError(f'has a value in "{name}" that is not {type_}') from None
        # A lone surrogate is the sink's to judge.
        for name, reason in fit_arrow(dict(values), self.schema).items():
            if "surrogate" not in reason:
                raise ValueError(f'has a value in "{name}" that is not {self.schema.field(name).type}')
        return values

    def notes(self, rows: Sequence[dict[str, Any]]) -> list[str]:
        return []


def check_declared(declared: Sequence[str], header: Sequence[str], path: str) -> None:
    for name in declared:
        if name not in header:
            raise ConfigurationError(
                f'input_schema has a column "{name}" that is not in {path}.{did_you_mean(name, header)} '
                f"(columns: {', '.join(header)})"
            )


def _from_cell(cell: str | None, type_: pa.DataType) -> Any:
    """A CSV cell as JSON would have given it."""
    if cell is None or is_text(type_):
        return cell
    if not cell.strip():
        return None
    return parse_json(cell) if pa.types.is_nested(type_) or isinstance(type_, pa.JsonType) else cell.strip()


@cache_by_identity
def _converters(schema: pa.Schema) -> list[tuple[str, pa.DataType, Convert]]:
    return [(field.name, field.type, walker(field.type, _from_json)) for field in schema]


def _from_json(type_: pa.DataType, members: Convert) -> Convert:
    """Undoes the spellings of `json_ready`. What has the wrong kind is left for `fit_arrow` to find."""
    if is_text(type_):
        return lambda value: value if isinstance(value, str) else dump_json(value).decode()
    if pa.types.is_struct(type_):
        empty = dict.fromkeys(type_.names)
        return lambda value: empty | members(value)
    if isinstance(type_, pa.JsonType) or members is not unchanged:
        return members

    def convert(value: Any) -> Any:
        if isinstance(value, list | dict):
            raise TypeError
        return _from_text(value if isinstance(value, str) else dump_json(value).decode().strip('"'), type_)

    return convert


def _from_text(text: str, type_: pa.DataType) -> Any:
    if pa.types.is_boolean(type_):
        return _BOOLEANS.get(text.lower(), text)
    if pa.types.is_integer(type_):
        return int(text.removesuffix(".0"))
    if pa.types.is_floating(type_):
        return float(text)
    if pa.types.is_decimal(type_):
        return pa.scalar(decimal.Decimal(text), type_).as_py()
    if pa.types.is_time(type_):
        return datetime.time.fromisoformat(text)
    if pa.types.is_duration(type_):
        return datetime.timedelta(seconds=float(text))
    if isinstance(type_, pa.UuidType):
        return uuid.UUID(text)
    if "binary" in str(type_):
        return base64.b64decode(text.removeprefix("'"), validate=True)
    return pa.scalar(text).cast(type_).as_py()
