"""Converts between Arrow batches and the plain Python values of a `Row`.

A value is what pyarrow's `as_py` gives: a struct is a dict, and a map is a list of pairs. The one
exception is `pa.json_()`, at any depth, which is text in Arrow and the parsed value in a row.
"""

import base64
import datetime
import decimal
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson
import pyarrow as pa

from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.row import Row
from beam_llm.core.walk import (
    CONVERSION_ERRORS,
    Convert,
    cache_by_identity,
    cannot_store,
    is_list,
    unchanged,
    walker,
)


def to_list(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    values = array.to_pylist()
    return list(map(_on_json(array.type, load_json), values)) if _has_json(array.type) else values


def to_array(values: Sequence[Any], type_: pa.DataType) -> pa.Array:
    """The values must have passed `fit_arrow`."""
    if _has_json(type_):
        write = _on_json(type_, lambda value: dump_json(value).decode())
        return pa.array(list(map(write, values)), json_as_string(type_)).cast(type_)
    return pa.array(values, type_)


def to_values(batch: pa.RecordBatch | pa.Table) -> list[dict[str, Any]]:
    """One dict for each row."""
    rows: list[dict[str, Any]] = [{} for _ in range(batch.num_rows)]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        for row, value in zip(rows, to_list(column), strict=True):
            row[name] = value
    return rows


def to_rows(batch: pa.RecordBatch | pa.Table, source: str, first_row: int = 0) -> list[Row]:
    """`to_values` as rows. A value that Python cannot hold, such as the year 10000, fails its own row."""
    try:
        return [Row(values) for values in to_values(batch)]
    except CONVERSION_ERRORS:
        pass
    rows = [Row({}) for _ in range(batch.num_rows)]
    for index, row in enumerate(rows):
        for name in batch.schema.names:
            try:
                row.values |= to_values(batch.select([name]).slice(index, 1))[0]
            except CONVERSION_ERRORS as error:
                row.values[name] = None
                where = f"{source}, row {first_row + index + 1}"
                row.error = RowError("invalid_input", f'{where}: "{name}" cannot be read ({error})')
    return rows


def row_schema(schema: pa.Schema, source: str) -> pa.Schema:
    """A table's schema as its rows have it: nullable, since a row may fail, and without dictionaries."""
    for name in schema.names:
        if len(schema.get_all_field_indices(name)) > 1:
            raise ConfigurationError(f'{source} has several columns called "{name}". Rename all but one.')
    return pa.schema([(field.name, _plain(field.type)) for field in schema])


def to_batch(values: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    """The rows as one batch. They must have passed `fit_arrow`; a missing column is null."""
    columns = [to_array([row.get(field.name) for row in values], field.type) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def fit_arrow(values: dict[str, Any], schema: pa.Schema) -> dict[str, str]:
    """Sets to null, in place, each value that its Arrow type cannot hold. Gives the reason by column."""
    reasons = {}
    for name, check in _checks(schema):
        try:
            check(values.get(name))
        except CONVERSION_ERRORS as error:
            values[name] = None
            reasons[name] = str(error)
    return reasons


def json_as_string(type_: pa.DataType) -> pa.DataType:
    """The type with `pa.string()` in place of every `pa.json_()`. A cast converts between the two."""
    if isinstance(type_, pa.JsonType):
        return pa.string()
    if pa.types.is_struct(type_):
        return pa.struct([field.with_type(json_as_string(field.type)) for field in type_])
    if pa.types.is_map(type_):
        return pa.map_(type_.key_field, type_.item_field.with_type(json_as_string(type_.item_type)))
    if is_list(type_):
        item = type_.value_field.with_type(json_as_string(type_.value_type))
        return type_ if item.type == type_.value_type else pa.list_(item)
    return type_


def maps_as_objects(value: Any, type_: pa.DataType) -> Any:
    """The value with a dict for each of Arrow's lists of pairs, unless a repeated key would be lost."""
    if value is None:
        return None
    if pa.types.is_map(type_):
        items = value.items() if isinstance(value, dict) else value
        pairs = [(key, maps_as_objects(item, type_.item_type)) for key, item in items]
        return pairs if pa.types.is_nested(type_.key_type) or len(dict(pairs)) < len(pairs) else dict(pairs)
    if pa.types.is_struct(type_):
        return value | {f.name: maps_as_objects(value[f.name], f.type) for f in type_ if f.name in value}
    if is_list(type_):
        return [maps_as_objects(item, type_.value_type) for item in value]
    return value


def is_text(type_: pa.DataType) -> bool:
    """Whether the type is any of Arrow's layouts of a string."""
    return pa.types.is_string(type_) or pa.types.is_large_string(type_) or pa.types.is_string_view(type_)


def is_bytes(type_: pa.DataType) -> bool:
    """Whether the type is any of Arrow's layouts of bytes."""
    return type_ in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(type_)


def integer_range(type_: pa.DataType) -> range:
    lowest = -(2 ** (type_.bit_width - 1)) if pa.types.is_signed_integer(type_) else 0
    return range(lowest, lowest + 2**type_.bit_width)


def check_text(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise ValueError("a lone surrogate cannot be stored as UTF-8") from None
    return text


def load_json(text: str | bytes) -> Any:
    """Parses JSON, and keeps integers of any size, lone surrogates and Python's `NaN` and `Infinity`."""
    try:
        value = orjson.loads(text)
        # orjson turns an integer beyond 64 bits into a float without a word.
        if not _has_huge_float([value]):
            return value
    except orjson.JSONDecodeError:
        pass
    return json.loads(text if isinstance(text, str) else text.decode(errors="surrogatepass"))


def _has_huge_float(values: list[Any]) -> bool:
    for value in values:  # Grows, to take in what is nested.
        kind = type(value)
        if kind is dict:
            values += value.values()
        elif kind is list:
            values += value
        elif kind is float and not -(2.0**63) < value < 2.0**63:
            return True
    return False


def dump_json(value: Any) -> bytes:
    """Compact, valid JSON in UTF-8, with `json_ready`'s spellings. A lone surrogate becomes its escape."""
    return _dump_ready(json_ready(value))


def dump_objects(columns: Mapping[str, list[Any]], schema: pa.Schema) -> Iterator[bytes]:
    """`dump_json` of each row."""
    ready = (
        column if _is_json(schema.field(name).type) else map(json_ready, column)
        for name, column in columns.items()
    )
    return map(_dump_ready, map(dict, map(zip, itertools.repeat(list(columns)), zip(*ready, strict=True))))


def _is_json(type_: pa.DataType) -> bool:
    """Whether JSON has a form of its own for every value of the type."""
    if pa.types.is_struct(type_) or is_list(type_):
        return all(_is_json(type_.field(index).type) for index in range(type_.num_fields))
    return is_text(type_) or pa.types.is_integer(type_) or pa.types.is_boolean(type_)


def _dump_ready(ready: Any) -> bytes:
    try:
        return orjson.dumps(ready)
    except orjson.JSONEncodeError:
        return json.dumps(ready, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def json_ready(value: Any) -> Any:
    """The value with text in place of what JSON lacks, spelt as BigQuery and Spark read it.

    That is "NaN", "Infinity" and "-Infinity", ISO 8601 for dates and times, seconds for a duration,
    base64 for bytes, and every digit of a decimal.
    """
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if type(value) is dict or isinstance(value, Mapping):
        return {str(json_ready(key)): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return format(value, "f") if isinstance(value, decimal.Decimal) else str(value)


def _plain(type_: pa.DataType) -> pa.DataType:
    """The type without the layouts that only matter in memory, and that not every sink knows."""
    if pa.types.is_dictionary(type_):
        return _plain(type_.value_type)
    if is_text(type_):
        return pa.string()
    if pa.types.is_large_binary(type_) or pa.types.is_binary_view(type_):
        return pa.binary()
    if pa.types.is_struct(type_):
        return pa.struct([(field.name, _plain(field.type)) for field in type_])
    if pa.types.is_map(type_):
        return pa.map_(_plain(type_.key_type), _plain(type_.item_type))
    return pa.list_(_plain(type_.value_type)) if is_list(type_) else type_


def _has_json(type_: pa.DataType) -> bool:
    return json_as_string(type_) != type_


def _on_json(type_: pa.DataType, convert: Convert) -> Convert:
    """A function that applies `convert` to the JSON parts of a value."""

    def rule(part: pa.DataType, members: Convert) -> Convert:
        if isinstance(part, pa.JsonType):
            return convert
        if not _has_json(part):
            return unchanged
        return (lambda value: {**value, **members(value)}) if pa.types.is_struct(part) else members

    return walker(type_, rule)


@cache_by_identity
def _checks(schema: pa.Schema) -> list[tuple[str, Convert]]:
    return [(field.name, walker(field.type, _check)) for field in schema]


def _check(type_: pa.DataType, members: Convert) -> Convert:
    """The rule that raises unless Arrow would store a value as it is. Common values skip pyarrow."""

    def stored(value: Any, kinds: Any = object) -> Any:
        if not isinstance(value, kinds):
            raise cannot_store(value, type_)
        return pa.array([value], type_)

    if isinstance(type_, pa.JsonType) or members is not unchanged:
        return members
    if is_text(type_):
        return lambda value: (
            (value.isascii() or check_text(value)) if isinstance(value, str) else stored(value, str)
        )
    if pa.types.is_boolean(type_):
        return lambda value: type(value) is bool or stored(value, bool)
    if pa.types.is_integer(type_):
        room = integer_range(type_)
        return lambda value: (type(value) is int and value in room) or stored(value, int)
    if pa.types.is_floating(type_):
        return lambda value: type(value) is float or stored(value, (float, int))
    return stored
