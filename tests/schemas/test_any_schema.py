"""Any JSON Schema gives a working constraint or a refusal, and no valid answer is marked invalid."""

import datetime
import json
import math
import socket
from contextlib import suppress

import pydantic
import pytest
from jsonschema import Draft202012Validator
from pydantic.json_schema import SkipJsonSchema

from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.request import encode
from beam_llm.schemas import compile_schema
from tests.schemas import documents
from tests.schemas.documents import DRAFTS
from tests.schemas.test_compiler import TEXT, record

NUMBER, NULL = {"type": "number"}, {"type": "null"}


def sent(spec):
    return compile_schema(spec).constraint_forms()[0]["response_format"]["json_schema"]["schema"]


def is_valid(spec, answer):
    try:
        compile_schema(spec).parse(json.dumps(answer))
    except RowError:
        return False
    return True


@pytest.fixture(autouse=True)
def no_lookups(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_: pytest.fail(f"{host} was looked up"))


def test_a_valid_answer_passes():
    for seed in range(150):
        schema, answer = documents.valid(seed)
        assert is_valid(schema, answer), (schema, answer)


def test_a_damaged_schema_works_or_is_refused():
    compiled = []
    for seed in range(400):
        document, answer = documents.damaged(seed)
        with suppress(ConfigurationError):
            compiled.append((compile_schema(document), answer))
    assert 40 < len(compiled) < 360
    for schema, answer in compiled:
        assert encode(schema.constraint)
        for text in (json.dumps(answer), "null", '{"a":"b"}', "[1.5]"):
            with suppress(RowError):
                schema.parse(text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({**TEXT, "nullable": True}, None, 1),
        ({**TEXT, "x-nullable": True, "enum": ["a"]}, None, "b"),
        ({"$ref": "#/c/s", "nullable": True, "c": {"s": record(a=TEXT)}}, None, {}),
        ({**TEXT, "nullable": False}, "a", None),
        (
            {"allOf": [{**record(a=TEXT), "nullable": True}, {**record(b=TEXT), "nullable": True}]},
            {"a": "", "b": ""},
            {"b": ""},
        ),
        ({**NUMBER, "multipleOf": 0.01}, 19.99, 19.995),
        ({**NUMBER, "multipleOf": 1e-8}, 1e300, 1e-9),
        ({**NUMBER, "maximum": 1, "exclusiveMaximum": True}, 0.5, 1),
        (
            {"$schema": DRAFTS[7], **record(a={"$ref": "#/d", "maxLength": 1}), "d": TEXT},
            {"a": "ab"},
            {"a": 1},
        ),
        (
            {"$schema": DRAFTS[2019], **record(a={"$ref": "#/d", "maxLength": 1}), "d": TEXT},
            {"a": "a"},
            {"a": "ab"},
        ),
        (
            {
                "$schema": DRAFTS[7],
                "properties": {"a": {"$ref": "#text"}, "b": TEXT},
                "dependencies": {"b": {"required": ["a"]}, "a": ["b"]},
                "definitions": {"text": {"$id": "#text", **TEXT}},
            },
            {"a": "", "b": ""},
            {"a": ""},
        ),
        ({**record(a=TEXT), "dependentRequired": {"a": ["b"]}}, {"a": "", "b": 1}, {"a": ""}),
        (
            {**record(a=TEXT), "if": record(a={"const": "x"}), "then": record(b=NUMBER)},
            {"a": "x", "b": 1},
            {"a": "x"},
        ),
        ({"type": "array", "prefixItems": [TEXT, False]}, ["a"], ["a", "b"]),
        ({"$schema": DRAFTS[2019], "items": [TEXT], "unevaluatedItems": False}, ["a"], ["a", "b"]),
    ],
    ids=str,
)
def test_the_constraint_and_the_check_read_a_rule_as_it_is_meant(schema, good, bad):
    assert Draft202012Validator(sent(schema)).is_valid(good)
    assert is_valid(schema, good)
    assert not is_valid(schema, bad)


def test_nullable_changes_nothing_where_null_was_allowed():
    assert sent({"type": ["null", "string"], "nullable": True}) == {"anyOf": [NULL, TEXT]}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("^[^\n]+$", r"^[^\n]+$"),
        ("^[^\\\r\x01]\\.$", r"^[^\r\x01]\.$"),
        ('^[^"]{1,3}$', '^[^"]{1,3}$'),
        *((unsendable, None) for unsendable in ("^a\nb$", '^"a"$', r"^a\\b$", r"^a[\n]$", "^{a}$", "^[]a]$")),
    ],
)
def test_a_pattern_is_sent_only_as_the_decoder_can_take_it(pattern, expected):
    assert sent({**TEXT, "pattern": pattern}).get("pattern") == expected


ORDER = {**record(item={"$ref": "#/$defs/text"}), "$defs": {"text": TEXT}}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "strict": True, "schema": ORDER}}
TOOL = {"type": "function", "function": {"name": "order", "parameters": ORDER}}


@pytest.mark.parametrize(
    "wrapper",
    [
        RESPONSE_FORMAT,
        {"response_format": RESPONSE_FORMAT},
        RESPONSE_FORMAT["json_schema"],
        {"type": "json_schema", "name": "order", "schema": ORDER},
        TOOL,
        [TOOL],
        TOOL["function"],
        {"name": "order", "description": "An order", "input_schema": ORDER},
    ],
)
def test_a_wrapper_gives_the_schema_inside(wrapper):
    assert compile_schema(wrapper) == compile_schema(json.dumps(wrapper)) == compile_schema(ORDER)


def test_boolean_schemas_and_json_mode():
    assert compile_schema(True) == compile_schema("true") == compile_schema({})
    assert sent({"type": "json_object"}) == sent({"type": "object"})


class Stamped(pydantic.BaseModel):
    at: datetime.datetime = pydantic.Field(default_factory=datetime.datetime.now)


class Scored(pydantic.BaseModel):
    score: float = math.nan
    at: pydantic.NaiveDatetime = pydantic.Field(default_factory=lambda: datetime.datetime(2024, 1, 2))
    count: int = pydantic.Field("3", validate_default=True)
    hidden: SkipJsonSchema[str] = "not the model's to write"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (record(a={"$ref": "#/properties/b/minLength/x"}, b={"minLength": 1}), r'\$ref "#/properties/b/minL'),
        (record(a={"$ref": "#/required"}), r'\$ref "#/required", which leads to no schema'),
        ({"$ref": "#/c/s", "c": {"s": {"type": 1}}}, 'not valid JSON Schema: at "#/c/s/type"'),
        ({**TEXT, "not": {"$ref": "#"}}, "is recursive"),
        (record(a={**TEXT, "pattern": r"\p{L}"}), '"a" .* Rewrite the pattern'),
        ({**NUMBER, "exclusiveMinimum": 1, "maximum": 1}, "allows no value"),
        ({"type": "integer", "minimum": 1e30}, "allows no value"),
        ({"prefixItems": [TEXT], "items": False, "minItems": 2, "type": "array"}, "allows no value"),
        ({"enum": [10**30]}, "lists a value that its column cannot hold"),
        (False, "allows no value"),
        ([TOOL, TOOL], "Give one of them"),
        ({"type": "function", "function": {"name": "f"}}, 'has no "type"'),
        ({"type": "json_schema"}, "no single schema"),
        (Stamped, '"at" has a default .* no time zone.*NaiveDatetime'),
        (dict[str, list[Stamped | None]], r'"\[\]\[\].at" has a default'),
        (pydantic.create_model("Wrong", n=(int, "none")), '"n" has a default .* expected int64'),
    ],
)
def test_a_refusal_names_the_cause(spec, message):
    with pytest.raises(ConfigurationError, match=message):
        compile_schema(spec)


def test_defaults_are_stored():
    value = compile_schema(Scored).parse("{}")
    assert math.isnan(value.pop("score"))
    assert value == {"at": datetime.datetime(2024, 1, 2), "count": 3}
    assert isinstance(compile_schema(Stamped | str).parse("{}")["at"], str)
