import dataclasses
import datetime
import decimal
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any, Literal

import pyarrow as pa
import pydantic
import pytest

from beam_llm.core.errors import ConfigurationError
from beam_llm.schemas import choices_schema, column_type, compile_schema, table_schema


class Item(pydantic.BaseModel):
    name: str
    price: float


class Order(pydantic.BaseModel):
    to: str
    count: int
    paid: bool
    due: datetime.date
    items: list[Item]
    notes: dict[str, str]


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def spark_struct(**fields):
    entries = [
        {"name": name, "type": kind, "nullable": True, "metadata": {}} for name, kind in fields.items()
    ]
    return {"type": "struct", "fields": entries}


TEXT = {"type": "string"}
ORDER_TYPE = pa.struct(
    {
        "to": pa.string(),
        "count": pa.int64(),
        "paid": pa.bool_(),
        "due": pa.date32(),
        "items": pa.list_(pa.struct({"name": pa.string(), "price": pa.float64()})),
        "notes": pa.map_(pa.string(), pa.string()),
    }
)
ORDER_SCHEMA = record(
    to=TEXT,
    count={"type": "integer"},
    paid={"type": "boolean"},
    due={"type": "string", "format": "date"},
    items={"type": "array", "items": record(name=TEXT, price={"type": "number"})},
    notes={"type": "object", "additionalProperties": TEXT},
)
ORDER_SPARK = spark_struct(
    to="string",
    count="long",
    paid="boolean",
    due="date",
    items={"type": "array", "elementType": spark_struct(name="string", price="double"), "containsNull": True},
    notes={"type": "map", "keyType": "string", "valueType": "string", "valueContainsNull": True},
)


class SparkType:
    def jsonValue(self):
        return ORDER_SPARK


FORMS = {
    "pydantic": Order,
    "pydantic's JSON Schema": Order.model_json_schema(),
    "JSON Schema": ORDER_SCHEMA,
    "JSON text": json.dumps(ORDER_SCHEMA),
    "DDL type": "struct<to:string,count:bigint,paid:boolean,due:date,"
    "items:array<struct<name:string,price:double>>,notes:map<string,string>>",
    "DDL columns": "to STRING NOT NULL, `count` LONG, paid BOOLEAN, due DATE,\n"
    "items ARRAY<STRUCT<name: VARCHAR(9), price: DOUBLE>>, notes MAP<STRING, STRING>",
    "Spark": SparkType(),
    "Spark's JSON": json.dumps(ORDER_SPARK),
    "Arrow type": ORDER_TYPE,
    "Arrow schema": pa.schema([pa.field("to", pa.large_string(), nullable=False), *list(ORDER_TYPE)[1:]]),
}


def constraint(spec):
    return compile_schema(spec).constraint["response_format"]["json_schema"]["schema"]


@pytest.mark.parametrize("spec", FORMS.values(), ids=FORMS)
def test_every_form_of_a_task_gives_one_type_and_one_constraint(spec):
    assert compile_schema(spec).arrow_type == column_type(spec) == ORDER_TYPE
    assert table_schema(spec).names == ORDER_TYPE.names
    assert json.dumps(constraint(spec)) == json.dumps(constraint(ORDER_SCHEMA))


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"type": ["string", "null"]}, pa.string()),
        ({"enum": ["a", None]}, pa.string()),
        ({"enum": [1, 2.5]}, pa.float64()),
        ({"const": True}, pa.bool_()),
        ({"oneOf": [TEXT, {"type": "integer"}]}, pa.json_()),
        ({}, pa.json_()),
        ({"type": "object"}, pa.json_()),
        ({"type": "array"}, pa.list_(pa.json_())),
        ({"allOf": [record(a=TEXT), record(b=TEXT)]}, pa.struct({"a": pa.string(), "b": pa.string()})),
        ({"properties": {"a": TEXT}, "anyOf": [{"required": ["a"]}, {}]}, pa.struct({"a": pa.string()})),
        ({"definitions": {"t": TEXT}, "items": {"$ref": "#/definitions/t"}}, pa.list_(pa.string())),
        ({"type": "object", "patternProperties": {"^a": TEXT}}, pa.map_(pa.string(), pa.string())),
        (list[Point], pa.list_(pa.struct({"x": pa.int64()}))),
        (Literal["a", "b"], pa.string()),
        (int | float | None, pa.float64()),
        (tuple[int, int], pa.list_(pa.int64())),
        (tuple[int, str], pa.list_(pa.json_())),
        (dict[str, Any], pa.json_()),
        (dict[int, bool], pa.map_(pa.int64(), pa.bool_())),
        (decimal.Decimal, pa.decimal128(38, 9)),
        (pydantic.condecimal(max_digits=6, decimal_places=2), pa.decimal128(6, 2)),
        (datetime.datetime, pa.timestamp("us", "UTC")),
        (pydantic.NaiveDatetime, pa.timestamp("us")),
        ("int", pa.int32()),
        ("`a ``b` variant, from string", pa.struct({"a `b": pa.json_(), "from": pa.string()})),
        (pa.timestamp("ns", "Europe/Oslo"), pa.timestamp("us", "UTC")),
        (pa.dictionary(pa.int8(), pa.string()), pa.string()),
    ],
    ids=str,
)
def test_arrow_types(spec, expected):
    assert compile_schema(spec).arrow_type == expected


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "number", "multipleOf": 0.5, "maximum": 1}, {"maximum": 1}),
        ({"type": "number", "minimum": 1e-9, "maximum": 1e-8}, {}),
        ({"type": "integer", "minimum": 0.5, "exclusiveMaximum": 10}, {"minimum": 1, "maximum": 9}),
        ({"type": "integer", "format": "int8"}, {"minimum": -128, "maximum": 127}),
        ({"type": "integer", "format": "uint64"}, {"minimum": 0}),
        ({"type": "array", "items": TEXT, "uniqueItems": True, "contains": TEXT}, {"items": TEXT}),
        ({"type": "string", "format": "phone", "maxLength": 9}, {"maxLength": 9}),
        ({"type": "string", "format": "email", "maxLength": 9}, {"format": "email"}),
        ({"type": "string", "pattern": "^[^$]+$", "minLength": 2}, {"pattern": "^[^$]+$"}),
        ({"type": "string", "pattern": "^ab"}, {"pattern": "^(ab).*$"}),
        ({"type": "string", "pattern": "^(?!x).+$"}, {}),
    ],
    ids=str,
)
def test_the_constraint_has_only_what_the_decoder_enforces(schema, expected):
    assert constraint(schema) == {"type": schema["type"], **expected}


def test_an_old_draft_is_read_by_its_own_rules():
    draft = {"$schema": "http://json-schema.org/draft-04/schema#"}
    assert constraint({**draft, "type": "integer", "minimum": 1, "exclusiveMinimum": True})["minimum"] == 2


def test_any_json_is_still_a_constraint():
    assert {"type": "string"} in constraint({})["anyOf"]


def test_the_prompt_keeps_descriptions_and_order():
    class Described(pydantic.BaseModel):
        why: str = pydantic.Field(description="Warum's so ist")
        answer: bool

    for spec in (Described, r"why string comment 'Warum\'s so ist', answer boolean"):
        fields = json.loads(compile_schema(spec).prompt_text)["properties"]
        assert list(fields) == ["why", "answer"]
        assert fields["why"]["description"] == "Warum's so ist"


def doubling(levels):
    definitions = {
        f"d{level}": record(a={"$ref": f"#/$defs/d{level + 1}"}, b={"$ref": f"#/$defs/d{level + 1}"})
        for level in range(levels)
    }
    return {"$defs": {**definitions, f"d{levels}": TEXT}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Tree, r'"children\[\]" is recursive.*Spell out'),
        (record(next={"$ref": "#"}), '"next" is recursive'),
        (record(a={"$ref": "http://127.0.0.1:9/schema.json"}), "Nothing is fetched"),
        ({**TEXT, "not": {"$ref": "#/$defs/gone"}}, '"#/\\$defs/gone", which is not in it'),
        (doubling(20), "Use a smaller schema"),
        (doubling(30), "nested too deeply"),
        (record(a={"type": "text"}), 'not valid JSON Schema: at "properties/a/type"'),
        (record(a={"type": "string", "pattern": "("}), "not valid JSON Schema"),
        (record(a={"type": "null"}), '"a" can only be null'),
        (record(a={"enum": []}), '"a" allows no value'),
        (record(a={"type": "integer", "minimum": 2, "maximum": 1}), '"a" allows no value'),
        (record(a={"type": "object", "additionalProperties": False}), '"a" is an object with no fields'),
        ({**record(a=TEXT), "required": ["b"]}, '"b" is required but has no type'),
        ({"name": "string"}, 'has no "type"'),
        ({"type": str}, "not JSON"),
        ({"$schema": 4, "type": "string"}, "not valid JSON Schema"),
        ('{"type": "string",}', "starts like JSON"),
        ("struct<a:struct<b:strng>>", '"a.b" has the unknown type "strng". Did you mean "string"'),
        ("struct<a:int", 'expected ">" at its end'),
        ("a int b int", 'expected a comma or the end at "b int"'),
        ("", "expected a type"),
        ("a int, a string", '"a" is declared twice'),
        ("a struct<>", '"a" is a struct with no fields'),
        ("a decimal(40,2)", "from 1 to 38"),
        ("a array<binary>", r'"a\[\]" has the type binary, which a model cannot write'),
        ("a map<double,int>", '"a" is a map with double keys'),
        pytest.param("array<" * 2000 + "int" + ">" * 2000, "nested too deeply", id="very deep"),
        pytest.param("array<" * 200 + "int" + ">" * 200, "nested too deeply", id="deep"),
        pytest.param("struct<a:" * 32 + "int" + ">" * 32, "vLLM takes 64 levels", id="too deep for vLLM"),
        ("schemas/order.json", "use output_schema_file"),
        ({"type": "struct"}, "not a whole Spark type"),
        (["yes", "no"], "output_choices"),
        (Item(name="a", price=1), "Give a pydantic class"),
        (Callable[[], int], "has no JSON form"),
        (pydantic.create_model("Blob", data=(bytes, ...)), '"data" .*a model cannot write'),
    ],
)
def test_a_schema_that_cannot_work_names_the_field_and_the_cure(spec, message):
    with pytest.raises(ConfigurationError, match=message):
        compile_schema(spec)


def test_a_table_may_have_every_spark_type():
    types = {
        "tinyint": pa.int8(),
        "short": pa.int16(),
        "real": pa.float32(),
        "decimal": pa.decimal128(10, 0),
        "numeric(7, 2)": pa.decimal128(7, 2),
        "char(3) collate utf8_lcase": pa.string(),
        "binary": pa.binary(),
        "void": pa.null(),
        "time(6)": pa.time64("us"),
        "timestamp": pa.timestamp("us", "UTC"),
        "timestamp_ntz": pa.timestamp("us"),
        "interval day to second": pa.duration("us"),
        "interval year to month": pa.month_day_nano_interval(),
        "map<double,int>": pa.map_(pa.float64(), pa.int32()),
    }
    schema = table_schema(", ".join(f"c{index} {name}" for index, name in enumerate(types)))
    assert schema.types == list(types.values())
    assert table_schema(schema) is schema
    with pytest.raises(ConfigurationError, match="must list columns"):
        table_schema("array<int>")


@pytest.mark.parametrize("choices", [[], "yes", ["a", ""], ["a", 1], ["a", "a"], ["\ud800"]], ids=ascii)
def test_wrong_choices_are_refused(choices):
    with pytest.raises(ConfigurationError, match="output_choices"):
        choices_schema(choices)


def test_a_job_without_a_schema_does_not_import_the_validator():
    script = "import sys, beam_llm.tasks.formatters; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "jsonschema" not in loaded.split()
