"""The part of a schema that xgrammar, vLLM's decoder, can enforce.

vLLM refuses a whole request over one keyword that it lacks, so only those known to work are sent.
"""

import itertools
import math
import re

import pyarrow as pa

from beam_llm.core.arrow import integer_range
from beam_llm.core.errors import RowError
from beam_llm.core.request import encode
from beam_llm.schemas.arrow import INTEGERS, Document, decimal_schema, stored_type
from beam_llm.schemas.dialects import request_forms
from beam_llm.schemas.paths import child, refusal
from beam_llm.schemas.values import coerce

_FORMATS = {
    *("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
}
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
# xgrammar's own "time" demands an offset, which a column of times cannot hold.
_LOCAL_PATTERNS = {"time": _CLOCK, "time-local": _CLOCK, "date-time-local": f"{_DATE}T{_CLOCK}"}
# Lookarounds, flags, back-references, boundaries, Unicode classes and possessive repeats.
_UNSUPPORTED_REGEX = re.compile(r"\(\?(?!:|P<)|\\[1-9bBAZzpPNUk]|[*+?}]\+|\{,|\x00")
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]")
_INT64 = integer_range(pa.int64())
_RANGES = (
    *itertools.product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")),
    *((f"min{what}", f"max{what}") for what in ("Length", "Items", "Properties")),
)
_MOST_LEVELS = 64
_ANY_JSON = {
    "anyOf": [
        {"type": "object", "additionalProperties": True},
        {"type": "array", "items": {}},
        *({"type": kind} for kind in ("string", "number", "boolean", "null")),
    ]
}


def constraint(schema: Document) -> Document:
    """The request's fields for a flattened schema. Fingerprints hold them, so fixes go in `dialects`."""
    # vLLM would read an empty schema as no constraint at all.
    kept = _enforceable(schema, "") or _ANY_JSON
    if _depth(kept) > _MOST_LEVELS:
        raise refusal(
            "", f"is nested too deeply: vLLM takes {_MOST_LEVELS} levels of JSON. Use a flatter one."
        )
    return request_forms(kept)[0]


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _enforceable(schema: Document, path: str) -> Document:
    """An object takes only the fields that it declares, since no others have columns."""
    if "anyOf" in schema:
        return {"anyOf": [_enforceable(branch, path) for branch in schema["anyOf"]]}
    if "type" not in schema:
        return {}
    if "enum" in schema:
        _check_enum(schema, path)
        return _keep(schema, "type", "enum")
    rules = {"object": _object, "array": _array, "string": _string, "integer": _integer, "number": _number}
    rule = rules.get(schema["type"])
    kept = {"type": schema["type"], **(rule(schema, path) if rule else {})}
    for low, high in _RANGES:
        lowest, highest = kept.get(low, -math.inf), kept.get(high, math.inf)
        if lowest > highest or (lowest == highest and "exclusive" in low + high):
            raise refusal(path, f"allows no value between its {low} and its {high}. Correct one.")
    return kept


def _check_enum(schema: Document, path: str) -> None:
    if schema["type"] == "null":
        return
    arrow_type = stored_type(schema, path)
    try:
        encode(schema["enum"])
        for value in schema["enum"]:
            coerce(value, arrow_type)
    except (ValueError, RowError) as error:
        raise refusal(path, f"lists a value that its column cannot hold ({error}). Remove it.") from None


def _keep(schema: Document, *keys: str) -> Document:
    return {key: schema[key] for key in keys if key in schema}


def _counts(schema: Document, *keys: str) -> Document:
    """JSON Schema takes 2.0 for 2, but xgrammar does not. Nor does it take a count beyond 64 bits."""
    return {key: int(count) for key, count in _keep(schema, *keys).items() if count <= _INT64[-1]}


def _object(schema: Document, path: str) -> Document:
    if fields := schema["properties"]:
        return {
            "properties": {name: _enforceable(inner, child(path, name)) for name, inner in fields.items()},
            "required": [name for name in fields if name in schema.get("required", ())],
            "additionalProperties": False,
        }
    kept = _counts(schema, "minProperties", "maxProperties")
    patterns, others = schema["patternProperties"], schema.get("additionalProperties", False)
    values = [
        _enforceable(inner, f"{path}[]") for inner in (*patterns.values(), others) if inner is not False
    ]
    kept["additionalProperties"] = {"anyOf": values} if len(values) > 1 else (values or [{}])[0] or True
    names = schema.get("propertyNames")
    if not names and len(patterns) == 1 and others is False:
        names = {"type": "string", "pattern": next(iter(patterns))}
    if names and names.get("type") == "string":
        kept["propertyNames"] = _enforceable(names, path)
    return kept


def _array(schema: Document, path: str) -> Document:
    kept, items = _counts(schema, "minItems", "maxItems"), schema.get("items", {})
    if items is False and kept.get("minItems", 0) > len(schema["prefixItems"]):
        raise refusal(path, "allows no value, since it lists fewer items than its minItems. Correct one.")
    if schema["prefixItems"]:
        kept["prefixItems"] = [_enforceable(item, f"{path}[]") for item in schema["prefixItems"]]
    return {**kept, "items": False if items is False else _enforceable(items, f"{path}[]")}


def _string(schema: Document, path: str) -> Document:
    """xgrammar takes only one of a format, a pattern and a length."""
    name = schema.get("format")
    if name == "binary":
        raise refusal(path, "holds bytes, which a model cannot write. Use a string.")
    if name in _LOCAL_PATTERNS:
        return {"pattern": f"^{_LOCAL_PATTERNS[name]}$"}
    if name == "decimal":
        return _keep(decimal_schema(schema.get("precision", 38), schema.get("scale", 9)), "pattern")
    if name in _FORMATS:
        return {"format": name}
    if "pattern" in schema and (pattern := _whole_text_pattern(schema["pattern"])):
        return {"pattern": pattern}
    return _counts(schema, "minLength", "maxLength")


def _whole_text_pattern(pattern: str) -> str | None:
    """JSON Schema looks for a pattern anywhere in the text, but xgrammar matches all of it."""
    if _UNSUPPORTED_REGEX.search(pattern):
        return None
    outline = _ESCAPE_OR_CLASS.sub("x", pattern)
    starts, ends = outline.startswith("^"), outline.endswith("$")
    if re.search(r"[$^]", outline[starts : len(outline) - ends]):
        return None
    if starts and ends:
        return pattern
    return f"^{'' if starts else '.*'}({pattern[starts : len(pattern) - ends]}){'' if ends else '.*'}$"


def _integer(schema: Document, path: str) -> Document:
    """xgrammar's bounds must be whole, and fit 64 bits."""
    room = integer_range(INTEGERS.get(schema.get("format", ""), pa.int64()))
    low = max(math.ceil(schema.get("minimum", room[0])), room[0])
    high = min(math.floor(schema.get("maximum", room[-1])), room[-1])
    if "exclusiveMinimum" in schema:
        low = max(low, math.floor(schema["exclusiveMinimum"]) + 1)
    if "exclusiveMaximum" in schema:
        high = min(high, math.ceil(schema["exclusiveMaximum"]) - 1)
    if low > high:
        raise refusal(
            path, "allows no value, since no integer of its column is within its bounds. Widen them."
        )
    bounds = {"minimum": low, "maximum": high}
    return {key: bound for key, bound in bounds.items() if _INT64[0] < bound < _INT64[-1]}


def _number(schema: Document, path: str) -> Document:
    """A bounded number gets six decimals and no exponent, so finer or vaster bounds are left out."""
    bounds = _keep(schema, "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    return bounds if all(bound == 0 or 1e-6 <= abs(bound) <= 1e15 for bound in bounds.values()) else {}
