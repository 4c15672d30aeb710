"""Converts between Arrow's schemas and BigQuery's."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
from google.cloud.bigquery import SchemaField

from beam_llm.core.arrow import is_bytes, is_list, is_text
from beam_llm.core.errors import ConfigurationError

INNER_LIST = "items"
"""An array cannot hold arrays, so each inner one is a record with this one field."""

_MAX_COLUMNS = 10_000
_MAX_DEPTH = 15
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,299}")
_RESERVED = (
    *("_TABLE_", "_FILE_", "_PARTITION", "_ROW_TIMESTAMP", "__ROOT__", "_COLIDENTIFIER"),
    *("_CHANGE_SEQUENCE_NUMBER", "_CHANGE_TYPE", "_CHANGE_TIMESTAMP"),
)
_LEGACY_NAMES = {"INT64": "INTEGER", "FLOAT64": "FLOAT", "BOOL": "BOOLEAN", "STRUCT": "RECORD"}
# Digits before and after the point.
_DIGITS = {"NUMERIC": (29, 9), "BIGNUMERIC": (38, 38)}
_SCALARS: dict[str, Callable[[Any], bool]] = {
    "STRING": lambda type_: is_text(type_) or pa.types.is_null(type_),
    "INTEGER": pa.types.is_integer,
    "FLOAT": pa.types.is_floating,
    "BOOLEAN": pa.types.is_boolean,
    "BYTES": is_bytes,
    "DATE": pa.types.is_date,
    "TIME": pa.types.is_time,
    "TIMESTAMP": lambda type_: pa.types.is_timestamp(type_) and type_.tz is not None,
    "DATETIME": pa.types.is_timestamp,
    "JSON": lambda type_: isinstance(type_, pa.JsonType),
}
_ARROW = {
    "STRING": pa.string(),
    "GEOGRAPHY": pa.string(),
    "INTEGER": pa.int64(),
    "FLOAT": pa.float64(),
    "BOOLEAN": pa.bool_(),
    "BYTES": pa.binary(),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "TIMESTAMP": pa.timestamp("us", "UTC"),
    "DATETIME": pa.timestamp("us"),
    "JSON": pa.json_(),
}


def to_bigquery_schema(schema: pa.Schema) -> list[SchemaField]:
    """BigQuery's fields for an Arrow schema, or a `ConfigurationError` that names what it cannot hold.

    No field is REQUIRED, since a value that BigQuery would reject becomes null.
    """
    fields = _fields(schema, ())
    if (count := _count(fields)) > _MAX_COLUMNS:
        raise ConfigurationError(
            f"BigQuery holds {_MAX_COLUMNS} columns, not {count}. Choose with keep_columns."
        )
    return fields


def _count(fields: Sequence[SchemaField]) -> int:
    return sum(1 + _count(field.fields) for field in fields)


def _refusal(path: tuple[str, ...], reason: str) -> ConfigurationError:
    return ConfigurationError(
        f'BigQuery cannot hold column "{".".join(path)}": {reason}. '
        "Change it, or leave it out of keep_columns."
    )


def _fields(fields: Iterable[pa.Field], parent: tuple[str, ...]) -> list[SchemaField]:
    if len(parent) > _MAX_DEPTH:
        raise _refusal(parent, f"records nest at most {_MAX_DEPTH} deep")
    seen: dict[str, SchemaField] = {}
    for field in fields:
        path, upper = (*parent, field.name), field.name.upper()
        if not _NAME.fullmatch(field.name):
            raise _refusal(path, "a name is 1 to 300 ASCII letters, digits and _, and starts with no digit")
        if upper.startswith(_RESERVED):
            raise _refusal(path, "its name starts with a reserved prefix")
        if upper in seen:
            raise _refusal(path, f'case is ignored, so it clashes with "{seen[upper].name}"')
        seen[upper] = _field(field.type, path)
    return list(seen.values())


def _field(type_: pa.DataType, path: tuple[str, ...], mode: str = "NULLABLE") -> SchemaField:
    if pa.types.is_dictionary(type_):
        return _field(type_.value_type, path, mode)
    if is_repeated(type_):
        if mode == "REPEATED":
            return _field(pa.struct({INNER_LIST: type_}), path, mode)
        return _field(element_type(type_), path, "REPEATED")
    if pa.types.is_struct(type_) and type_.num_fields:
        return SchemaField(path[-1], "RECORD", mode, fields=_fields(type_, path))
    if pa.types.is_uint64(type_):
        type_ = pa.decimal128(20, 0)
    if pa.types.is_decimal(type_):
        digits = (type_.precision - type_.scale, type_.scale)
        for name, (before, after) in _DIGITS.items():
            if digits == (before, after):
                return SchemaField(path[-1], name, mode)
            if 0 <= digits[0] <= before and 0 <= digits[1] <= after:
                return SchemaField(path[-1], name, mode, precision=type_.precision, scale=type_.scale)
    for name, matches in _SCALARS.items():
        if matches(type_):
            return SchemaField(path[-1], name, mode)
    raise _refusal(path, f"it has no type for {type_}")


def is_repeated(type_: pa.DataType) -> bool:
    return is_list(type_) or pa.types.is_map(type_)


def element_type(type_: pa.DataType) -> pa.DataType:
    """A list's element, or a map's entry."""
    if pa.types.is_map(type_):
        return pa.struct({"key": type_.key_type, "value": type_.item_type})
    return type_.value_type


def type_name(field: SchemaField) -> str:
    """The API answers with either of two names for some types."""
    return _LEGACY_NAMES.get(field.field_type, field.field_type)


def _digits(field: SchemaField) -> tuple[int, int]:
    if field.precision is None:
        return _DIGITS[type_name(field)]
    return field.precision - (field.scale or 0), field.scale or 0


def to_arrow_schema(fields: Sequence[SchemaField]) -> pa.Schema:
    return pa.schema({field.name: _arrow_type(field) for field in fields})


def _arrow_type(field: SchemaField) -> pa.DataType:
    name = type_name(field)
    if name == "RECORD":
        type_ = pa.struct(to_arrow_schema(field.fields))
    elif name in _DIGITS:
        before, after = _digits(field)
        type_ = (pa.decimal128 if before + after <= 38 else pa.decimal256)(before + after, after)
    elif name in _ARROW:
        type_ = _ARROW[name]
    else:
        raise ConfigurationError(
            f'column "{field.name}" is {name}, which cannot be read. Cast it to STRING in input_query.'
        )
    return pa.list_(type_) if field.mode == "REPEATED" else type_


def misfit(ours: Iterable[pa.Field], theirs: Sequence[SchemaField], parent: str = "") -> str | None:
    """Why a table with the fields `theirs` could reject our rows, if it could."""
    unmatched = {field.name.lower(): field for field in theirs}
    for field in ours:
        column, old = parent + field.name, unmatched.pop(field.name.lower(), None)
        if old is None:
            return f'it has no column "{column}"'
        if old.mode == "REQUIRED" and field.nullable:
            return f'its column "{column}" is REQUIRED and the rows\' column is nullable'
        if not pa.types.is_null(field.type) and (reason := _type_misfit(field.type, old, column)):
            return reason
    required = [field.name for field in unmatched.values() if field.mode == "REQUIRED"]
    return f'its column "{parent}{required[0]}" is REQUIRED and the rows lack it' if required else None


def _type_misfit(type_: pa.DataType, old: SchemaField, column: str) -> str | None:
    new = _field(type_, (old.name,))
    if _describe(new) != _describe(old):
        return f'its column "{column}" is {_describe(old)}, not {_describe(new)}'
    if old.max_length is not None:
        return f'its column "{column}" has a greatest length'
    if type_name(old) in _DIGITS and any(a > b for a, b in zip(_digits(new), _digits(old), strict=True)):
        return f'its column "{column}" has too few digits for {type_}'
    if new.fields:
        record = element_type(type_) if is_repeated(type_) else type_
        return misfit(
            [pa.field(INNER_LIST, record)] if is_repeated(record) else record, old.fields, f"{column}."
        )
    return None


def _describe(field: SchemaField) -> str:
    return f"REPEATED {type_name(field)}" if field.mode == "REPEATED" else type_name(field)
