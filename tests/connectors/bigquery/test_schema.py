import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest
from google.cloud.bigquery import SchemaField

from beam_llm.connectors.bigquery import is_bigquery, to_bigquery_schema, values
from beam_llm.connectors.bigquery.names import parse_table, table_id
from beam_llm.connectors.bigquery.schema import misfit, to_arrow_schema
from beam_llm.core.errors import ConfigurationError


def ddl(field):
    text = (
        f"STRUCT<{', '.join(f'{f.name} {ddl(f)}' for f in field.fields)}>"
        if field.fields
        else field.field_type
    )
    text += f"({field.precision}, {field.scale})" if field.precision else ""
    return f"ARRAY<{text}>" if field.mode == "REPEATED" else text


def nested(depth):
    return pa.struct({"a": nested(depth - 1)}) if depth else pa.int64()


@pytest.mark.parametrize(
    ("type_", "expected", "value", "encoded"),
    [
        (pa.null(), "STRING", None, None),
        (pa.int8(), "INTEGER", -1, -1),
        (pa.int64(), "INTEGER", 2**63 - 1, "9223372036854775807"),
        (pa.uint64(), "NUMERIC(20, 0)", 2**64 - 1, "18446744073709551615"),
        (pa.float32(), "FLOAT", float("-inf"), "-Infinity"),
        (pa.decimal128(38, 9), "NUMERIC", Decimal("1E-9"), "0.000000001"),
        (pa.decimal128(38, 0), "BIGNUMERIC(38, 0)", Decimal(7), "7"),
        (pa.decimal256(76, 38), "BIGNUMERIC", Decimal("0.5"), "0.5"),
        (pa.dictionary(pa.int8(), pa.large_string()), "STRING", "é", "é"),
        (pa.large_binary(), "BYTES", b"\xff", "/w=="),
        (pa.time32("s"), "TIME", dt.time(1, 2, 3), "01:02:03"),
        (
            pa.timestamp("ns"),
            "DATETIME",
            pa.scalar(1_999, pa.timestamp("ns")).as_py(),
            "1970-01-01 00:00:00.000001",
        ),
        (
            pa.timestamp("s", "+01:00"),
            "TIMESTAMP",
            dt.datetime.fromisoformat("2024-01-01T01:00+01:00"),
            "2024-01-01 00:00:00.000000+00:00",
        ),
        (pa.json_(), "JSON", {"a": [None, 1]}, {"a": [None, 1]}),
        (
            pa.list_(pa.list_(pa.int32())),
            "ARRAY<STRUCT<items ARRAY<INTEGER>>>",
            [[1], []],
            [{"items": [1]}, {"items": []}],
        ),
        (
            pa.map_(pa.string(), pa.bool_()),
            "ARRAY<STRUCT<key STRING, value BOOLEAN>>",
            [("a", True), ("b", None)],
            [{"key": "a", "value": True}, {"key": "b"}],
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_each_arrow_type_has_one_rule(type_, expected, value, encoded):
    schema, row = pa.schema({"column": type_}), {"column": value}
    [field] = to_bigquery_schema(schema)

    assert ddl(field) == expected
    assert values.fit_bigquery(row, schema) == {}
    assert values.encode_record(row, schema).get("column") == encoded
    assert misfit(schema, [field]) is None
    assert to_bigquery_schema(to_arrow_schema([field])) == [field]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"first name": pa.string()}, '"first name": a name is'),
        ({"user": pa.struct({"1st": pa.string()})}, '"user.1st"'),
        ({"a" * 301: pa.string()}, "1 to 300"),
        ({"_partitiondate": pa.date32()}, "reserved"),
        ({"id": pa.int64(), "ID": pa.int64()}, 'clashes with "id"'),
        ({"wait": pa.duration("s")}, "no type for duration"),
        ({"empty": pa.struct([])}, "no type for struct"),
        ({"huge": pa.decimal256(76, 0)}, "no type for decimal"),
        ({"deep": nested(16)}, "at most 15 deep"),
        ({f"c{number}": pa.int8() for number in range(10_001)}, "not 10001"),
    ],
)
def test_what_bigquery_cannot_hold_is_refused_by_name(columns, message):
    with pytest.raises(ConfigurationError, match=message):
        to_bigquery_schema(pa.schema(columns))


def test_the_deepest_legal_record_is_accepted():
    assert ddl(to_bigquery_schema(pa.schema({"deep": nested(15)}))[0]).count("STRUCT") == 15


@pytest.mark.parametrize(
    ("type_", "value", "reason"),
    [
        (pa.list_(pa.int64()), [1, None], "cannot hold a null"),
        (pa.struct({"tags": pa.list_(pa.string())}), {"tags": [None]}, "cannot hold a null"),
        (pa.string(), "\ud800", "surrogate"),
        (pa.json_(), {"a": "\ud800"}, "surrogate"),
        (pa.json_(), [2**64], "beyond 64 bits"),
        (pa.timestamp("us", "+01:00"), dt.datetime.fromisoformat("0001-01-01T00:00+01:00"), "range"),
        (pa.string(), "é" * 600, "too large"),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_a_value_that_would_fail_the_load_becomes_null_with_a_reason(monkeypatch, type_, value, reason):
    monkeypatch.setattr(values, "MAX_ROW_BYTES", 1000)
    row = {"id": 1, "bad": value}
    reasons = values.fit_bigquery(row, pa.schema({"id": pa.int64(), "bad": type_}))

    assert row == {"id": 1, "bad": None}
    assert list(reasons) == ["bad"]
    assert reason in reasons["bad"]


@pytest.mark.parametrize(
    ("type_", "theirs", "reason"),
    [
        (pa.int64(), [SchemaField("A", "INT64"), SchemaField("b", "JSON")], None),
        (pa.null(), [SchemaField("a", "DATE")], None),
        (pa.int64(), [SchemaField("b", "INT64")], 'no column "a"'),
        (pa.int64(), [SchemaField("a", "INT64", "REPEATED")], "is REPEATED INTEGER, not INTEGER"),
        (pa.int64(), [SchemaField("a", "INT64", "REQUIRED")], "is REQUIRED"),
        (pa.int64(), [SchemaField("a", "INT64"), SchemaField("b", "DATE", "REQUIRED")], "the rows lack it"),
        (pa.string(), [SchemaField("a", "STRING", max_length=5)], "greatest length"),
        (pa.decimal128(10, 3), [SchemaField("a", "NUMERIC", precision=10, scale=2)], "too few digits"),
        (
            pa.list_(pa.struct({"x": pa.string()})),
            [SchemaField("a", "RECORD", "REPEATED", fields=[SchemaField("x", "DATE")])],
            '"a.x" is DATE',
        ),
    ],
)
def test_an_append_needs_columns_that_take_every_value(type_, theirs, reason):
    found = misfit(pa.schema({"a": type_}), theirs)

    assert found is None if reason is None else reason in found


def test_a_type_that_cannot_be_read_is_refused_with_a_cure():
    with pytest.raises(ConfigurationError, match="Cast it to STRING in input_query"):
        to_arrow_schema([SchemaField("wait", "INTERVAL")])


@pytest.mark.parametrize(
    ("location", "spelt"),
    [
        ("my-proj:ds.tickets", "my-proj:ds.tickets"),
        ("bq://my-proj.ds.tickets 2024-é", "my-proj:ds.tickets 2024-é"),
        ("bq://example.com:sales.ds.t", "example.com:sales:ds.t"),
        ("example.com:sales:ds.t", "example.com:sales:ds.t"),
    ],
)
def test_both_spellings_name_one_table(location, spelt):
    assert is_bigquery(location)
    assert table_id(parse_table(location)) == spelt


@pytest.mark.parametrize(
    "location", ["my-proj:tickets", "bq://ds.t", "my-proj:ds.t`; DROP TABLE x", "bq://p1.ds.t\n"]
)
def test_a_malformed_table_is_not_taken_for_a_file(location):
    assert is_bigquery(location)
    with pytest.raises(ConfigurationError, match=r"Write project:dataset\.table"):
        parse_table(location)


@pytest.mark.parametrize(
    "location", ["delta:out.v2", "gs://bucket/a.csv", "a.b.csv", "./at-12:30.csv", "C:data.csv"]
)
def test_other_locations_are_not_bigquery(location):
    assert not is_bigquery(location)
