"""Reads Spark's two notations for a type, DDL text and JSON, as Arrow types.

General SQL parsers refuse fields named `from` or `select`, which Spark allows, so DDL is read here.
"""

import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from beam_llm.core.errors import ConfigurationError, did_you_mean
from beam_llm.schemas.paths import child, refusal

DESCRIPTION = b"description"
"""The key of a field's comment in its Arrow metadata."""

_TYPES = {
    name: arrow_type
    for names, arrow_type in (
        ("string varchar char character", pa.string()),
        ("boolean bool", pa.bool_()),
        ("tinyint byte", pa.int8()),
        ("smallint short", pa.int16()),
        ("int integer", pa.int32()),
        ("bigint long", pa.int64()),
        ("float real", pa.float32()),
        ("double", pa.float64()),
        ("decimal dec numeric", pa.decimal128(10, 0)),
        ("date", pa.date32()),
        ("time", pa.time64("us")),
        ("timestamp timestamp_ltz", pa.timestamp("us", "UTC")),
        ("timestamp_ntz", pa.timestamp("us")),
        ("interval", pa.month_day_nano_interval()),
        ("binary", pa.binary()),
        ("variant json", pa.json_()),
        ("void", pa.null()),
    )
    for name in names.split()
}
_CLOCK_UNITS = ("day", "hour", "minute", "second")
_TOKEN = re.compile(r"""`(?:[^`]|``)*`|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\w+|\S""", re.DOTALL)


def from_ddl(text: str) -> pa.DataType:
    """The type that `text` spells. A list of columns, such as `a int, b string`, is a struct."""
    reader = _Reader(text)
    first, second = reader.peek(), reader.peek(1)
    is_type = second in ("", "<", "(") or (first == "interval" and second in ("year", "month", *_CLOCK_UNITS))
    try:
        arrow_type = reader.type("") if is_type or second == "collate" else reader.fields("")
    except RecursionError:
        raise refusal("", "is nested too deeply. Flatten it.") from None
    if reader.peek():
        raise reader.unexpected("a comma or the end")
    return arrow_type


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = list(_TOKEN.finditer(text))
        self._next = 0

    def peek(self, ahead: int = 0) -> str:
        index = self._next + ahead
        return self._tokens[index][0].lower() if index < len(self._tokens) else ""

    def take(self, what: str, pattern: str) -> str:
        if not re.fullmatch(pattern, self.peek(), re.DOTALL):
            raise self.unexpected(what)
        self._next += 1
        return self._tokens[self._next - 1][0]

    def skip(self, *options: str) -> str:
        """Takes the next token if it is one of `options`. Gives it, or else the empty text."""
        return self.take("", ".+").lower() if self.peek() in options else ""

    def expect(self, token: str) -> None:
        self.take(f'"{token}"', re.escape(token))

    def unexpected(self, what: str) -> ConfigurationError:
        place = f'at "{self._text[self._tokens[self._next].start() :][:30]}"' if self.peek() else "at its end"
        return refusal(
            "", f"is not valid DDL: expected {what} {place}. Write, say, struct<a:string,b:double>."
        )

    def fields(self, path: str) -> pa.DataType:
        fields = [self.field(path)]
        while self.skip(","):
            fields.append(self.field(path))
        return pa.struct(fields)

    def field(self, path: str) -> pa.Field:
        name = self.take("a field's name (in backticks, if it has spaces)", r"\w+|`.+`")
        if name.startswith("`"):
            name = name[1:-1].replace("``", "`")
        self.skip(":")
        field = pa.field(name, self.type(child(path, name)))
        while word := self.skip("not", "comment"):
            if word == "not":
                self.expect("null")
            else:
                comment = self.take("a quoted comment", "'.*'|\".*\"")[1:-1]
                field = field.with_metadata({DESCRIPTION: re.sub(r"\\(.)", r"\1", comment)})
        return field

    def type(self, path: str) -> pa.DataType:
        name = self.take("a type", r"\w+").lower()
        if name not in ("struct", "array", "map"):
            return self.scalar(name, path)
        self.expect("<")
        if name == "struct":
            arrow_type = pa.struct([]) if self.peek() == ">" else self.fields(path)
        elif name == "array":
            arrow_type = pa.list_(self.type(f"{path}[]"))
        else:
            key = self.type(path)
            self.expect(",")
            arrow_type = _map(key, self.type(f"{path}[]"), path)
        self.expect(">")
        return arrow_type

    def scalar(self, name: str, path: str) -> pa.DataType:
        if name not in _TYPES:
            known = [*_TYPES, "struct", "array", "map"]
            hint = did_you_mean(name, known) or " Use string, bigint, double, boolean or another Spark type."
            raise refusal(path, f'has the unknown type "{name}".{hint}')
        arrow_type = _TYPES[name]
        sizes: list[int] = []
        if self.skip("("):
            while not sizes or self.skip(","):
                sizes.append(int(self.take("a number", "[0-9]+")))
            self.expect(")")
        if self.skip("collate"):
            self.take("a collation", r"\w+")
        while name == "interval" and (unit := self.skip("year", "month", "to", *_CLOCK_UNITS)):
            arrow_type = pa.duration("us") if unit in _CLOCK_UNITS else arrow_type
        if pa.types.is_decimal(arrow_type) and sizes:
            precision, scale = [*sizes, 0][:2]
            if len(sizes) > 2 or not 0 < precision <= 38 or scale > precision:
                raise refusal(path, "must be decimal(p,s) with p from 1 to 38, and s no more than p.")
            return pa.decimal128(precision, scale)
        return arrow_type


def is_spark_json(document: Mapping[str, Any]) -> bool:
    """Whether a mapping is a Spark type rather than a JSON Schema. Both have `"type": "array"`."""
    return document.get("type") in ("struct", "map", "udt") or "elementType" in document


def from_spark_json(document: Any, path: str = "") -> pa.DataType:
    """The type whose `jsonValue()` is `document`."""
    match document:
        case str():
            return _Reader(document).type(path)
        case {"type": "struct", "fields": [*fields]}:
            return pa.struct([_json_field(field, path) for field in fields])
        case {"type": "array", "elementType": item}:
            return pa.list_(from_spark_json(item, f"{path}[]"))
        case {"type": "map", "keyType": key, "valueType": item}:
            return _map(from_spark_json(key, path), from_spark_json(item, f"{path}[]"), path)
        case {"type": "udt", "sqlType": stored}:
            return from_spark_json(stored, path)
    raise refusal(path, "is not a whole Spark type. Give what the type's json() method returns.")


def _json_field(field: Any, path: str) -> pa.Field:
    match field:
        case {"name": str(name), "type": inner}:
            comment = (field.get("metadata") or {}).get("comment")
            metadata = {DESCRIPTION: str(comment)} if comment else None
            return pa.field(name, from_spark_json(inner, child(path, name)), metadata=metadata)
    raise refusal(path, 'has a field without a "name" and a "type". Give each field both.')


def _map(key: pa.DataType, item: pa.DataType, path: str) -> pa.DataType:
    if pa.types.is_null(key):
        raise refusal(path, "is a map whose keys are void. Use string keys.")
    return pa.map_(key, item)
