"""Translates between Arrow types and JSON Schema.

What JSON Schema has no word for goes in `format`, spelt as in OpenAPI, so types survive a round trip.
"""

from typing import Any

import pyarrow as pa

from beam_llm.core.arrow import is_bytes, is_list, is_text
from beam_llm.schemas.paths import child, refusal
from beam_llm.schemas.spark import DESCRIPTION

Document = dict[str, Any]

INTEGERS = {
    f"{sign}int{bits}": pa.type_for_alias(f"{sign}int{bits}")
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}
INTEGER_PATTERN = "^(0|-?[1-9][0-9]*)$"
_MOMENTS = {
    "date": pa.date32(),
    "time": pa.time64("us"),
    "time-local": pa.time64("us"),
    "date-time": pa.timestamp("us", "UTC"),
    "date-time-local": pa.timestamp("us"),
}


def plain_type(arrow_type: pa.DataType, path: str = "") -> pa.DataType:
    """One spelling for each kind of value: default layouts, microseconds, no metadata, all nullable.

    A failed row's answer is null, and Delta and BigQuery differ on required fields under a null.
    """
    if pa.types.is_struct(arrow_type):
        names = [field.name for field in arrow_type]
        if not names:
            raise refusal(path, "is a struct with no fields, which no table can hold. Give it a field.")
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise refusal(child(path, twice), "is declared twice. Rename or remove one.")
        return pa.struct(
            [(field.name, plain_type(field.type, child(path, field.name))) for field in arrow_type]
        )
    if pa.types.is_map(arrow_type):
        return pa.map_(plain_type(arrow_type.key_type, path), plain_type(arrow_type.item_type, f"{path}[]"))
    if is_list(arrow_type):
        return pa.list_(plain_type(arrow_type.value_type, f"{path}[]"))
    if pa.types.is_dictionary(arrow_type):
        return plain_type(arrow_type.value_type, path)
    if pa.types.is_timestamp(arrow_type):
        return pa.timestamp("us", "UTC" if arrow_type.tz else None)
    if pa.types.is_decimal(arrow_type):
        if not 0 <= arrow_type.scale <= arrow_type.precision:
            raise refusal(path, f"is {arrow_type}. Use a scale between 0 and the precision.")
        return _decimal(arrow_type.precision, arrow_type.scale)
    if isinstance(arrow_type, pa.JsonType):
        return pa.json_()
    for is_kind, plain in (
        (is_text, pa.string()),
        (is_bytes, pa.binary()),
        (pa.types.is_float16, pa.float32()),
        (pa.types.is_date, pa.date32()),
        (pa.types.is_time, pa.time64("us")),
    ):
        if is_kind(arrow_type):
            return plain
    return arrow_type


def _decimal(precision: int, scale: int) -> pa.DataType:
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def decimal_schema(precision: int, scale: int) -> Document:
    """A decimal is written as text, because a decoder can hold text to a count of digits, but no number."""
    whole = f"(0|[1-9][0-9]{{0,{precision - scale - 1}}})" if precision > scale else "0"
    fraction = rf"(\.[0-9]{{1,{scale}}})?" if scale else ""
    digits = {"precision": precision, "scale": scale, "pattern": f"^-?{whole}{fraction}$"}
    return {"type": "string", "format": "decimal", **digits}


def to_json_schema(arrow_type: pa.DataType, path: str = "") -> Document:
    """The JSON that a model must write for `arrow_type`: every field, and no nulls.

    Arrow and Spark make fields nullable by default, so that flag does not say that null is an answer.
    """
    if pa.types.is_struct(arrow_type):
        properties = {field.name: _field_schema(field, path) for field in arrow_type}
        required = list(properties)
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }
    if pa.types.is_map(arrow_type):
        items = to_json_schema(arrow_type.item_type, f"{path}[]")
        return {"type": "object", "additionalProperties": items, **_keys_schema(arrow_type.key_type, path)}
    if is_list(arrow_type):
        size = getattr(arrow_type, "list_size", None)
        bounds = {} if size is None else {"minItems": size, "maxItems": size}
        return {"type": "array", "items": to_json_schema(arrow_type.value_type, f"{path}[]"), **bounds}
    return _scalar_schema(plain_type(arrow_type, path), path)


def _field_schema(field: pa.Field, path: str) -> Document:
    schema = to_json_schema(field.type, child(path, field.name))
    comment = (field.metadata or {}).get(DESCRIPTION)
    return {**schema, "description": comment.decode(errors="replace")} if comment else schema


def _keys_schema(key_type: pa.DataType, path: str) -> Document:
    if is_text(key_type):
        return {}
    if pa.types.is_integer(key_type):
        return {"propertyNames": {"type": "string", "format": str(key_type), "pattern": INTEGER_PATTERN}}
    if pa.types.is_date(key_type):
        return {"propertyNames": {"type": "string", "format": "date"}}
    raise refusal(
        path, f"is a map with {key_type} keys, which JSON lacks. Use array<struct<key:..,value:..>>."
    )


def _scalar_schema(arrow_type: pa.DataType, path: str) -> Document:
    if pa.types.is_decimal(arrow_type):
        return decimal_schema(arrow_type.precision, arrow_type.scale)
    if isinstance(arrow_type, pa.JsonType):
        return {}
    schemas = {
        **{known: {"type": "string", "format": name} for name, known in _MOMENTS.items()},
        **{known: {"type": "integer", "format": name} for name, known in INTEGERS.items()},
        pa.int64(): {"type": "integer"},
        pa.float32(): {"type": "number", "format": "float"},
        pa.float64(): {"type": "number"},
        pa.string(): {"type": "string"},
        pa.bool_(): {"type": "boolean"},
    }
    for known, schema in schemas.items():
        if known == arrow_type:
            return schema
    raise refusal(path, f"has the type {arrow_type}, which a model cannot write. Use a string or a number.")


def _to_arrow(schema: Document, path: str) -> pa.DataType:
    """Values that have no single type are `pa.json_()`."""
    if "anyOf" in schema:
        return _common([_to_arrow(branch, path) for branch in schema["anyOf"]])
    match schema.get("type"):
        case "object" if schema.get("properties"):
            fields = schema["properties"].items()
            return pa.struct([(name, stored_type(inner, child(path, name))) for name, inner in fields])
        case "object" if schema.get("additionalProperties") is False and not schema.get("patternProperties"):
            raise refusal(path, 'is an object with no fields, which no table can hold. Give it "properties".')
        case "object":
            return _map_type(schema, path)
        case "array":
            items = [*schema.get("prefixItems", ()), schema.get("items", {})]
            item = _common([_to_arrow(inner, f"{path}[]") for inner in items if inner is not False])
            return pa.list_(_not_void(item, f"{path}[]"))
        case "string" if schema.get("format") == "decimal":
            return _decimal_type(schema, path)
        case "string" if schema.get("format") == "binary":
            return pa.binary()
        case "string":
            return _MOMENTS.get(schema.get("format", ""), pa.string())
        case "integer":
            return INTEGERS.get(schema.get("format", ""), pa.int64())
        case "number":
            return pa.float32() if schema.get("format") == "float" else pa.float64()
        case "boolean":
            return pa.bool_()
        case "null":
            return pa.null()
    return pa.json_()


def stored_type(schema: Document, path: str = "") -> pa.DataType:
    """The type of the column or field that holds a flattened schema's values."""
    return _not_void(_to_arrow(schema, path), path)


def _not_void(arrow_type: pa.DataType, path: str) -> pa.DataType:
    if pa.types.is_null(arrow_type):
        raise refusal(path, "can only be null, so it has no type. Give it one, or remove it.")
    return arrow_type


def _decimal_type(schema: Document, path: str) -> pa.DataType:
    precision, scale = schema.get("precision", 38), schema.get("scale", 9)
    if not (type(precision) is type(scale) is int and 0 <= scale <= precision and 0 < precision <= 76):
        raise refusal(path, "is a decimal that no column can hold. Give it a precision of 1 to 76 digits.")
    return _decimal(precision, scale)


def _map_type(schema: Document, path: str) -> pa.DataType:
    values = [*schema.get("patternProperties", {}).values(), schema.get("additionalProperties", False)]
    item = _common([_to_arrow(inner, f"{path}[]") for inner in values if inner is not False])
    if pa.types.is_null(item):
        return pa.json_()
    key_format = schema.get("propertyNames", {}).get("format", "")
    return pa.map_({**INTEGERS, "date": pa.date32()}.get(key_format, pa.string()), item)


def _common(types: list[pa.DataType]) -> pa.DataType:
    """The type that holds the values of all of `types`."""
    first, *rest = [known for known in types if not pa.types.is_null(known)] or [pa.null()]
    if all(other == first for other in rest):
        return first
    if all(known in (pa.int64(), pa.float64()) for known in (first, *rest)):
        return pa.float64()
    return pa.json_()
