"""Partitioned Parquet, read back by DuckDB."""

import datetime
import os

import duckdb
import pyarrow as pa
import pytest
from apache_beam.transforms.window import GlobalWindow

from beam_llm import run_inference
from beam_llm.connectors.base import Write
from beam_llm.connectors.files import FileSource
from beam_llm.connectors.locations import Cloud, open_sink
from beam_llm.core import storage
from beam_llm.core.block import to_blocks
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.row import Row
from tests.connectors.files.helpers import rows_of, values
from tests.support.stand_in import MODEL, answer_to

SCHEMA = pa.schema({"id": pa.int64(), "team": pa.string(), "score": pa.float64(), "_batch": pa.int64()})
TEAMS = [
    "billing",
    "a/b=c",
    "../up",
    "100% [x]?*",
    "é 日本+",
    "NULL",
    "__HIVE_DEFAULT_PARTITION__",
    "a\nb",
    None,
]


def in_duckdb(folder, columns):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        query = f"SELECT {columns} FROM read_parquet(?, hive_partitioning = true) ORDER BY 1"
        return database.execute(query, [f"{folder}/**/*.parquet"]).fetchall()


def save(path, teams, operation="overwrite", partition_by=("team",), token=None):
    attempt = os.urandom(8).hex()
    write = Write(SCHEMA, operation, token or attempt, attempt, partition_by)
    sink = open_sink(str(path), Cloud(), partition_by=partition_by)
    sink.check(write)
    (step := sink.stage(write).fn).start_bundle()
    for block in to_blocks([Row({"id": n, "team": team}) for n, team in enumerate(teams)], SCHEMA):
        assert list(step.process(block, attempt, GlobalWindow())) == []
    sink.commit([staged.value for staged in step.finish_bundle()], write)
    sink.clean_up(write)


def test_duckdb_reads_a_jobs_rows_with_their_partition_values(server, tmp_path):
    day = datetime.date(2026, 1, 31)
    rows = [
        {"id": n, "prompt": f"q{n}", "team": team, "day": day, "year": -n}
        for n, team in enumerate([*TEAMS, "", "x" * 300])
    ]
    run = run_inference(rows, MODEL, tmp_path / "out", endpoint=server.url, partition_by="team,day,year")

    assert in_duckdb(tmp_path / "out", "id, team, day, year, model_output") == [
        *((n, team, day, -n, answer_to(f"q{n}")) for n, team in enumerate([*TEAMS, None])),
        (10, None, day, -10, None),
    ]
    assert "over 255 bytes" in in_duckdb(tmp_path / "out", "id, model_output_error")[-1][1]
    assert (run.to_arrow().num_rows, len(server.requests)) == (11, 10)
    assert {"team=a%2Fb%3Dc", "team=é 日本+"} < set(os.listdir(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["out"]
    ours = sorted(values(rows_of(FileSource(str(tmp_path / "out")))), key=lambda row: row["id"])
    assert [row["team"] for row in ours] == [*TEAMS, None, None]


@pytest.mark.parametrize("name", ["out/", "out.parquet", "out/night-*.parquet"])
def test_an_append_adds_once_and_an_overwrite_replaces_every_partition(tmp_path, name):
    path, folder = f"{tmp_path}/{name}", tmp_path / name.partition("/")[0]
    save(path, [])
    assert in_duckdb(folder, "id, team") == []
    for _ in range(2):
        save(path, ["a", "b"], "append", token="monday")
    assert in_duckdb(folder, "id, team") == [(0, "a"), (1, "b")]
    save(path, ["c"])
    assert in_duckdb(folder, "id, team") == [(0, "c")]
    assert [entry for entry in os.listdir(folder) if not entry.startswith(".")] == ["team=c"]


def test_partitions_in_a_bucket(gcs):
    save(f"{gcs}/out", ["old"])
    save(f"{gcs}/out", ["a b", "c"])
    save(f"{gcs}/out", ["c"], "append")
    assert sorted(row["team"] for row in values(rows_of(FileSource(f"{gcs}/out")))) == ["a b", "c", "c"]
    assert len(storage.match(f"{gcs}/out/team=c/*.parquet")) == 2


@pytest.mark.parametrize(
    ("name", "operation", "partition_by", "message"),
    [
        ("new", "overwrite", ("tem",), 'Did you mean "team"'),
        ("new", "overwrite", ("score",), "takes string, integer"),
        ("new", "overwrite", ("_batch",), "would skip or misread"),
        ("new", "overwrite", ("team", "team"), "twice"),
        ("new", "merge", ("team",), "cannot merge"),
        ("new.csv", "overwrite", ("team",), "Write Parquet to a folder"),
        ("old", "append", ("id",), "it is partitioned by team"),
        ("", "overwrite", ("team",), "Choose an empty folder"),
        ("file.parquet", "overwrite", ("team",), "Choose an empty folder"),
    ],
)
def test_what_readers_would_misread_is_refused_at_launch(tmp_path, name, operation, partition_by, message):
    save(tmp_path / "old", ["a"])
    (tmp_path / "file.parquet").touch()
    with pytest.raises(ConfigurationError, match=message):
        save(tmp_path / name, ["a"], operation, partition_by)
