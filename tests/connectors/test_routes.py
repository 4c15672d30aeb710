"""A table of every type passes unchanged through each pair of source and sink that can hold it.

Inputs are made, and outputs read back, with each format's own library.
"""

import datetime as dt
import math
from decimal import Decimal

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.io.filesystems import FileSystems
from deltalake import DeltaTable, write_deltalake
from google.cloud.bigquery import LoadJobConfig, Table

from beam_llm.connectors.bigquery import BigQuerySink, BigQuerySource, to_bigquery_schema
from beam_llm.connectors.delta import DeltaSink, DeltaSource
from beam_llm.connectors.files import FileSink, FileSource
from beam_llm.connectors.memory import MemorySource
from tests.connectors.support import as_on_a_worker, by_id, new_write, read
from tests.support.pipelines import collect

FIRST = dt.datetime(1, 1, 1)
LAST = dt.datetime(9999, 12, 31, 23, 59, 59, 999999)
LEAP = dt.datetime(2024, 2, 29, 12, 30, 0, 1)
DIGITS = Decimal("99999999999999999999999999999.999999999")
USER = pa.struct({"name": pa.string(), "photo": pa.binary(), "scores": pa.list_(pa.float64())})

PORTABLE = pa.table(
    {
        "id": [1, 2, 3, 4],
        "count": [-(2**63), 2**63 - 1, 2**53 + 1, None],
        "score": [math.nan, -math.inf, 0.1 + 0.2, None],
        "urgent": [True, False, True, None],
        "text": ["", "007", 'é "😀"\\\r\n\u2028=1', None],
        "blob": [b"", b"\x00\xff", b"text", None],
        "price": pa.array([DIGITS, DIGITS.copy_negate(), Decimal("1E-9"), None], pa.decimal128(38, 9)),
        "day": [FIRST.date(), LAST.date(), LEAP.date(), None],
        "local": [FIRST, LAST, LEAP, None],
        "instant": pa.array([FIRST, LAST, LEAP, None], pa.timestamp("us", "UTC")),
        "nothing": pa.array([None] * 4, pa.string()),
        "tags": [["a", ""], [], ["b"], []],
        "user": pa.array(
            [{"name": "Ada", "photo": b"\x89", "scores": [math.nan]}, {"scores": []}, None, None], USER
        ),
        "visits": [[{"day": LEAP.date(), "pages": [1, 2]}, {"day": None, "pages": []}], [], [], []],
    }
)
# BigQuery holds these only by a rule that changes them.
RICH = pa.table(
    {
        "id": [1, 2, 3],
        "small": pa.array([-128, 127, None], pa.int8()),
        "single": pa.array([0.1, math.inf, None], pa.float32()),
        "cents": pa.array([Decimal("-0.01"), Decimal("12.50"), None], pa.decimal128(4, 2)),
        "gaps": [[1, None], [], None],
        "grid": [[[1], [], None], [], None],
        "labels": pa.array([[("a", 1), ("b", None)], [], None], pa.map_(pa.string(), pa.int64())),
    }
)


def comparable(value):
    """NaN equals nothing, and True equals 1."""
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    return type(value), "NaN" if value != value else value


@pytest.fixture
def sources(request, tmp_path):
    """Makes a source of each kind that holds a given table."""

    def parquet(table):
        pq.write_table(table, tmp_path / "in.parquet")
        return FileSource(str(tmp_path / "in.parquet"))

    def delta(table):
        write_deltalake(tmp_path / "in", table)
        return DeltaSource(tmp_path / "in")

    def bigquery(table):
        emulator, uri = request.getfixturevalue("bigquery"), f"{request.getfixturevalue('gcs')}/in.parquet"
        with FileSystems.create(uri) as file:
            pq.write_table(table, file)
        made = emulator.client.create_table(Table(emulator.table_id("in"), to_bigquery_schema(table.schema)))
        emulator.client.load_table_from_uri(
            uri, made, job_config=LoadJobConfig(source_format="PARQUET")
        ).result()
        return BigQuerySource(emulator.location("in"))

    return {"memory": MemorySource, "parquet": parquet, "delta": delta, "bigquery": bigquery}


def fitted(block, sink, write):
    for row in block.rows():
        assert row.error is None
        assert sink.fit(dict(row.values), write) == {}
    return block


def copy(source, *sinks):
    write = new_write(source.schema, "overwrite")
    for sink in sinks:
        sink.check(write)

    def build(pipeline):
        rows = pipeline | source.read()
        return tuple(
            rows | f"Fit{number}" >> beam.Map(fitted, sink, write) | f"Stage{number}" >> sink.stage(write)
            for number, sink in enumerate(sinks)
        )

    for sink, staged in zip(map(as_on_a_worker, sinks), collect(build), strict=True):
        sink.commit(staged, write)
        sink.clean_up(write)


def assert_same(rows, schema, table):
    assert comparable(by_id(rows)) == comparable(table.to_pylist())
    assert schema == table.schema


def assert_in_parquet_and_delta(folder, table):
    parquet, delta = pq.read_table(folder / "out.parquet"), DeltaTable(folder / "out")
    assert_same(parquet.to_pylist(), parquet.schema, table)
    assert_same(pa.table(delta.scan()).to_pylist(), pa.schema(delta.schema().to_arrow()), table)


@pytest.mark.parametrize("kind", ["memory", "parquet", "delta", "bigquery"])
def test_every_portable_type_reaches_every_sink(sources, kind, tmp_path, gcs, bigquery):
    lines = str(tmp_path / "out.jsonl")
    copy(
        sources[kind](PORTABLE),
        FileSink(str(tmp_path / "out.parquet")),
        FileSink(lines),
        DeltaSink(tmp_path / "out"),
        BigQuerySink(bigquery.location("out"), temp_location=gcs),
    )

    assert_in_parquet_and_delta(tmp_path, PORTABLE)
    in_bigquery = bigquery.client.list_rows(bigquery.table_id("out")).to_arrow()
    assert_same(in_bigquery.to_pylist(), BigQuerySource(bigquery.location("out")).schema, PORTABLE)
    # JSON has no types of its own, so it is read back with the schema.
    from_lines = FileSource(lines, schema=PORTABLE.schema)
    assert_same(read(from_lines), from_lines.schema, PORTABLE)


@pytest.mark.parametrize("kind", ["memory", "parquet", "delta"])
def test_richer_types_reach_parquet_and_delta(sources, kind, tmp_path):
    copy(sources[kind](RICH), FileSink(str(tmp_path / "out.parquet")), DeltaSink(tmp_path / "out"))

    assert_in_parquet_and_delta(tmp_path, RICH)


def test_json_and_time_columns_and_the_rules_for_nesting_in_bigquery(gcs, bigquery):
    documents = ['{"a":[1,null,"é"]}', '"text"', None]
    table = RICH.select(["id", "labels"]).append_column("document", pa.array(documents, pa.json_()))
    table = table.append_column("at", [[LEAP.time(), dt.time(), None]])
    table = table.append_column("grid", [[[[1], []], [], None]])
    copy(MemorySource(table), BigQuerySink(bigquery.location("out"), temp_location=gcs))
    source = BigQuerySource(bigquery.location("out"))

    assert source.schema.field("document").type == pa.json_()
    rows = read(source)
    assert {name: [row[name] for row in rows] for name in table.column_names} == {
        "id": [1, 2, 3],
        "labels": [[{"key": "a", "value": 1}, {"key": "b", "value": None}], [], []],
        "document": [{"a": [1, None, "é"]}, "text", None],
        "at": [LEAP.time(), dt.time(), None],
        "grid": [[{"items": [1]}, {"items": []}], [], []],
    }
