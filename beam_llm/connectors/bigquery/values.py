"""Spells rows as the JSON that a load job takes. One value that it rejects would fail the whole load."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from beam_llm.connectors.bigquery.schema import INNER_LIST, is_repeated
from beam_llm.connectors.streams import too_large
from beam_llm.core.arrow import check_text, dump_json, fit_arrow, json_ready
from beam_llm.core.walk import Convert, cache_by_identity, walker

MAX_ROW_BYTES = 100_000_000
_MAX_JSON_DEPTH = 500


def fit_bigquery(values: dict[str, Any], schema: pa.Schema) -> dict[str, str]:
    """Sets to null, in place, each value that BigQuery would reject. Gives the reason by column."""
    reasons = fit_arrow(values, schema)
    sizes = {}
    for name, encode in _encoders(schema)[False]:
        try:
            text = json.dumps({name: encode(values.get(name))}, ensure_ascii=False)
            sizes[name] = len(check_text(text).encode())
        except (ValueError, OverflowError, RecursionError) as error:
            reasons[name] = str(error)
    reasons |= too_large(sizes, MAX_ROW_BYTES, "BigQuery")
    values.update(dict.fromkeys(reasons))
    return reasons


def encode_record(values: Mapping[str, Any], schema: pa.Schema, json_as_text: bool = False) -> dict[str, Any]:
    """Nulls are left out: an array may not be null, and in a JSON column null would be a value.

    An insert takes a JSON column as text, where a load takes the value.
    """
    encoders = _encoders(schema)[json_as_text]
    return {name: encode(value) for name, encode in encoders if (value := values.get(name)) is not None}


@cache_by_identity
def _encoders(schema: pa.Schema) -> dict[bool, list[tuple[str, Convert]]]:
    """Each column's encoder, by `json_as_text`."""
    return {
        as_text: [(field.name, walker(field.type, functools.partial(_rule, as_text))) for field in schema]
        for as_text in (False, True)
    }


def _rule(json_as_text: bool, type_: pa.DataType, members: Convert) -> Convert:
    if isinstance(type_, pa.JsonType):
        return functools.partial(_encode_json, json_as_text)
    if pa.types.is_struct(type_):
        return members
    if pa.types.is_map(type_):
        return lambda value: [
            {"key": key} if item is None else {"key": key, "value": item} for key, item in members(value)
        ]
    if not is_repeated(type_):
        return _encode_scalar
    holds_arrays = is_repeated(type_.value_type)

    def encode_array(value: Any) -> list[Any]:
        if None in (items := members(value)):
            raise ValueError("a BigQuery array cannot hold a null")
        return [{INNER_LIST: item} for item in items] if holds_arrays else items

    return encode_array


def _encode_scalar(value: Any) -> Any:
    if isinstance(value, datetime.datetime):
        instant = value.astimezone(datetime.UTC) if value.tzinfo else value
        return instant.isoformat(" ", "microseconds")
    # BigQuery reads a JSON number as a double unless it is small.
    if isinstance(value, int) and abs(value) >= 2**53:
        return str(value)
    return json_ready(value)


def _encode_json(as_text: bool, value: Any) -> Any:
    _check_json(value, 1)
    return dump_json(value).decode() if as_text else json_ready(value)


def _check_json(value: Any, depth: int) -> None:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError("BigQuery's JSON cannot hold an integer beyond 64 bits")
    if isinstance(value, Mapping | list | tuple):
        if depth > _MAX_JSON_DEPTH:
            raise ValueError(f"BigQuery's JSON nests at most {_MAX_JSON_DEPTH} deep")
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_json(item, depth + 1)
