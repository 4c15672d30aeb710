"""Tells the ways of writing a schema apart, and sends each through the same steps.

jsonschema is slow to import, so `drafts` and `flatten` are imported only when a schema needs them.
"""

import json
import os
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from beam_llm.core.errors import ConfigurationError
from beam_llm.schemas import python_types
from beam_llm.schemas.arrow import Document, plain_type, stored_type, to_json_schema
from beam_llm.schemas.constraint import constraint
from beam_llm.schemas.output import JsonAnswers, Labels, OutputSchema
from beam_llm.schemas.paths import refusal
from beam_llm.schemas.spark import from_ddl, from_spark_json, is_spark_json

_SHAPING_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
# What APIs put around a schema: a response format, or the definition of a function or a tool.
_WRAPPER_TYPES = ("json_schema", "json_object", "function")
_WRAPPER_KEYS = (
    *("response_format", "json_schema", "schema"),
    *("function", "parameters", "input_schema", "inputSchema"),
)


def compile_schema(spec: Any) -> OutputSchema:
    """Compiles a pydantic model, a JSON Schema, Spark DDL, a Spark type, or an Arrow type or schema."""
    if isinstance(spec, OutputSchema):
        return spec
    read = _read(spec)
    if isinstance(read, pa.DataType):
        plain_type(read)  # Refuses empty structs and repeated names, which JSON Schema would hide.
    document = to_json_schema(read) if isinstance(read, pa.DataType) else read
    flat = _flatten(document)
    arrow_type = stored_type(flat)
    if _is_python_type(spec):
        python_types.check_defaults(spec, arrow_type)
    return JsonAnswers(
        arrow_type=arrow_type,
        constraint=constraint(flat),
        prompt_text=json.dumps(document, ensure_ascii=False),
        choices=None,
        document=document,
        make_instance=python_types.validator(spec) if _is_python_type(spec) else None,
    )


def choices_schema(choices: Iterable[str]) -> OutputSchema:
    """The schema whose answers are exactly one of `choices`."""
    labels = () if isinstance(choices, str) else tuple(choices)
    if not labels:
        raise ConfigurationError('output_choices needs a list of labels, such as ["yes", "no"].')
    for index, label in enumerate(labels):
        if not isinstance(label, str) or not label or re.search("[\ud800-\udfff]", label):
            raise ConfigurationError(
                f"output_choices has {label!r}. Every label must be text, and not empty."
            )
        if label in labels[:index]:
            raise ConfigurationError(f'output_choices has "{label}" twice. Remove one.')
    return Labels(pa.string(), {"structured_outputs": {"choice": list(labels)}}, ", ".join(labels), labels)


def column_type(spec: Any) -> pa.DataType:
    """Only the Arrow type of `spec`, which may then have types that no model can write, such as binary."""
    if isinstance(spec, OutputSchema):
        return spec.arrow_type
    read = _read(spec)
    return plain_type(read) if isinstance(read, pa.DataType) else stored_type(_flatten(read))


def table_schema(spec: Any) -> pa.Schema:
    """The columns that `spec` lists. An Arrow schema is taken as it is."""
    if isinstance(spec, pa.Schema):
        return spec
    arrow_type = column_type(spec)
    if not pa.types.is_struct(arrow_type):
        raise refusal("", f'must list columns, but is {arrow_type}. Write, say, "id bigint, text string".')
    return pa.schema(list(arrow_type))


def _flatten(document: Document) -> Document:
    from beam_llm.schemas.drafts import standardize
    from beam_llm.schemas.flatten import flatten

    try:
        return flatten(standardize(document))
    except RecursionError:
        raise refusal("", "is nested too deeply. Use a flatter one.") from None


def _is_python_type(spec: Any) -> bool:
    is_type = isinstance(spec, type) or typing.get_origin(spec) is not None
    return is_type and not hasattr(spec, "jsonValue")


def _read(spec: Any) -> pa.DataType | Document:
    """`spec` as an Arrow type or a JSON Schema, whichever it is nearer to."""
    try:
        if _is_python_type(spec):
            return python_types.describe(spec)
        if isinstance(spec, pa.DataType):
            return spec
        if isinstance(spec, pa.Schema):
            return pa.struct(list(spec))
        if isinstance(spec, str | os.PathLike):
            return _read_text(spec)
        if isinstance(spec, Mapping):
            return _read_mapping(spec)
        if isinstance(spec, bool):
            return {} if spec else {"enum": []}
        if isinstance(spec, list) and spec and all(isinstance(tool, Mapping) for tool in spec):
            if len(spec) > 1:
                raise refusal("", f"is a list of {len(spec)} definitions. Give one of them.")
            return _read_mapping(spec[0])
        if hasattr(spec, "jsonValue") and not isinstance(spec, type):
            return from_spark_json(spec.jsonValue())
    except RecursionError:
        raise refusal("", "is nested too deeply. Use a flatter one.") from None
    raise refusal(
        "",
        f"is of type {type(spec).__name__}. Give a pydantic class, a JSON Schema, DDL text, "
        "a Spark type or an Arrow type. A list of labels goes in output_choices.",
    )


def _read_text(text: str | os.PathLike[str]) -> pa.DataType | Document:
    if not isinstance(text, str) or re.fullmatch(r"[^\s<{]+\.(json|ddl|sql|txt)", text):
        raise refusal("", f'"{text}" is a path. Give its content, or use output_schema_file.')
    text = text.removeprefix("\ufeff").strip()
    if not text.startswith(("{", "[", '"')) and text not in ("true", "false"):
        return from_ddl(text)
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise refusal("", f"starts like JSON, but is not: {error}. Check its quotes and commas.") from None
    return from_ddl(parsed) if isinstance(parsed, str) else _read(parsed)


def _read_mapping(mapping: Mapping[str, Any]) -> pa.DataType | Document:
    if mapping.get("type") in _WRAPPER_TYPES or not _SHAPING_KEYWORDS & mapping.keys():
        inside = [mapping[key] for key in _WRAPPER_KEYS if isinstance(mapping.get(key), Mapping)]
        if len(inside) == 1:
            return _read_mapping(inside[0])
        if mapping.get("type") == "json_object":
            return {"type": "object"}
        if mapping.get("type") in _WRAPPER_TYPES:
            raise refusal(
                "", f'is a "{mapping["type"]}" definition with no single schema in it. Give the schema.'
            )
    if is_spark_json(mapping):
        return from_spark_json(mapping)
    if mapping and not _SHAPING_KEYWORDS & mapping.keys():
        example = '{"type": "object", "properties": {...}}'
        raise refusal("", f'has no "type", so it would allow anything. Write JSON Schema, such as {example}.')
    try:
        return json.loads(json.dumps(dict(mapping), allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise refusal("", f"holds something that is not JSON: {error}. Use only JSON's own values.") from None
