import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, Schema, write_deltalake
from deltalake.transaction import AddAction, create_table_with_add_actions

from beam_llm.connectors.delta import DeltaSource, ReadFromDelta
from beam_llm.core.errors import ConfigurationError
from tests.connectors.delta.support import (
    commit_actions,
    delete_by_vector,
    edit_fields,
    log_actions,
    numbered,
    table_rows,
)
from tests.connectors.support import by_id, read, rows_in
from tests.support.pipelines import collect


def put(path, rows, **options):
    write_deltalake(path, pa.Table.from_pylist(rows), mode="append", **options)


def test_commits_after_launch_are_not_read(tmp_path):
    put(tmp_path, numbered(0, 3))
    put(tmp_path, numbered(3, 5))
    source = DeltaSource(tmp_path)
    write_deltalake(tmp_path, pa.table({"other": [1]}), mode="overwrite", schema_mode="overwrite")

    assert read(source) == numbered(0, 5)


def test_a_version_and_columns_can_be_chosen(tmp_path):
    put(tmp_path, numbered(0, 2), partition_by=["team"])
    put(tmp_path, numbered(2, 4))

    ids, teams = collect(
        lambda p: (
            p | "Ids" >> ReadFromDelta(tmp_path, version=0, columns=["id"]),
            p | "Teams" >> ReadFromDelta(tmp_path, columns=["team"]),
        )
    )

    assert by_id(ids) == [{"id": 0}, {"id": 1}]
    assert teams == [{"team": "billing"}] * 4


def test_partition_values_keep_their_types_in_oddly_named_folders(tmp_path):
    noon = dt.datetime(2024, 2, 29, 12, 0, 0, 5)
    first = {"id": 1, "text": "a/b c=%41é", "day": noon.date(), "flag": True, "price": Decimal("1.50")}
    first |= {"local": noon, "instant": noon.replace(tzinfo=dt.UTC), "count": -7}
    rows = [first, dict.fromkeys(first) | {"id": 2}]
    put(tmp_path / "my tablé", rows, partition_by=list(first)[1:])

    assert read(DeltaSource(tmp_path / "my tablé")) == rows


def test_old_files_read_as_null_in_columns_added_later(tmp_path):
    put(tmp_path, [{"id": 1, "user": {"name": "Ada"}}])
    newer = {"id": 2, "user": {"name": "Bo", "age": 3}, "team": "x"}
    put(tmp_path, [newer], schema_mode="merge")

    assert read(DeltaSource(tmp_path)) == [
        {"id": 1, "user": {"name": "Ada", "age": None}, "team": None},
        newer,
    ]


def test_deletion_vectors_are_honoured(tmp_path):
    path = tmp_path / "a table"
    vectors = {"delta.enableDeletionVectors": "true"}
    put(path, numbered(0, 3000, "a b/%"), configuration=vectors, partition_by=["team"])
    put(path, numbered(3000, 3005))
    delete_by_vector(path, [0, 5, 1030])
    live = [row["id"] for row in table_rows(path)]

    assert sorted(set(range(3005)) - set(live)) == [0, 5, 1030]
    assert [row["id"] for row in read(DeltaSource(path))] == live
    assert [row["id"] for row in read(DeltaSource(path), limit=2999)] == live[:2999]


def test_renamed_columns_are_found_under_column_mapping(tmp_path):
    rows = [{"id": 1, "team": "a", "user": {"name": "Ada"}, "tags": [{"label": "x"}]}]
    put(tmp_path, rows, configuration={"delta.columnMapping.mode": "name"}, partition_by=["team"])

    def rename(fields):
        fields[2]["name"] = "author"
        fields[2]["type"]["fields"][0]["name"] = "first name"

    edit_fields(tmp_path, rename)
    source = DeltaSource(tmp_path)

    assert read(source) == [{"id": 1, "team": "a", "author": {"first name": "Ada"}, "tags": [{"label": "x"}]}]
    assert not source.schema.field("id").metadata


def test_limit_picks_the_same_rows_after_an_append(tmp_path):
    for start in (0, 4, 8):
        put(tmp_path, numbered(start, start + 4))
    before = read(DeltaSource(tmp_path), limit=6)
    put(tmp_path, numbered(12, 16))

    assert len(before) == 6
    assert read(DeltaSource(tmp_path), limit=6) == before


def test_a_file_as_spark_writes_it_with_no_statistics(tmp_path):
    moments = [dt.datetime(1, 1, 1, tzinfo=dt.UTC), dt.datetime(9999, 12, 31, tzinfo=dt.UTC)]
    days = pa.array([0, 3_000_000], pa.int32()).cast(pa.date32())
    table = pa.table({"id": [1, 2], "at": pa.array(moments, pa.timestamp("us", "UTC")), "day": days})
    file = tmp_path / "part-0.parquet"
    pq.write_table(
        table.rename_columns(["ID", "at", "day"]),
        file,
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    add = AddAction(file.name, file.stat().st_size, {}, 0, True, None)
    create_table_with_add_actions(str(tmp_path), Schema.from_arrow(table.schema), [add])

    rows = rows_in(collect(lambda p: p | DeltaSource(tmp_path).read(limit=5)))
    good, bad = sorted(rows, key=lambda row: row.values["id"])

    assert (good.values, good.error) == ({"id": 1, "at": moments[0], "day": dt.date(1970, 1, 1)}, None)
    assert bad.values == {"id": 2, "at": moments[1], "day": None}
    assert 'part-0.parquet, row 2: "day"' in bad.error.message


def test_an_empty_table_has_a_schema_and_no_rows(tmp_path):
    DeltaTable.create(tmp_path, pa.schema({"id": pa.int64()}))
    source = DeltaSource(tmp_path)

    assert (source.schema.names, read(source)) == (["id"], [])


def test_features_that_would_be_misread_are_refused_by_name(tmp_path):
    put(tmp_path / "mapped", numbered(0, 1), configuration={"delta.columnMapping.mode": "name"})
    metadata = log_actions(tmp_path / "mapped", "metaData")[0]
    metadata["configuration"]["delta.columnMapping.mode"] = "id"
    commit_actions(tmp_path / "mapped", {"metaData": metadata})
    put(tmp_path / "future", numbered(0, 1))
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    commit_actions(
        tmp_path / "future", {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    )

    with pytest.raises(ConfigurationError, match="column mapping by id"):
        DeltaSource(tmp_path / "mapped")
    with pytest.raises(ConfigurationError, match="futureFeature"):
        DeltaSource(tmp_path / "future")


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("missing", {}, "no Delta table at"),
        (".", {}, "no Delta table at"),
        ("table", {"version": 7}, "at version 7"),
        ("table", {"version": -1}, "negative"),
        ("table", {"columns": ["taem"]}, 'Did you mean "team"'),
        ("table", {"columns": "team"}, "list of names"),
        ("abfss://container/table", {}, "gs://BUCKET/FOLDER"),
        ("a%20b", {}, 'holds "%20"'),
    ],
)
def test_a_wrong_location_or_argument_is_explained(tmp_path, monkeypatch, path, options, message):
    monkeypatch.chdir(tmp_path)
    put("table", numbered(0, 1))

    with pytest.raises(ConfigurationError, match=message):
        ReadFromDelta(path, **options)
    assert [entry.name for entry in tmp_path.iterdir()] == ["table"]
