"""Hive partition folders, such as `lang=en`, as columns of a job."""

import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_llm import ConfigurationError
from beam_llm.connectors.files import FileSource
from tests.connectors.files.helpers import rows_of, values
from tests.support.jobs import read_delta, read_jsonl, run_job, write_jsonl

WRITERS = {
    "parquet": lambda path: pq.write_table(pa.table({"prompt": ["Hi"]}), path),
    "jsonl": lambda path: write_jsonl(path, ["Hi"]),
    "csv": lambda path: path.write_text("prompt\nHi\n"),
    "txt": lambda path: path.write_text("Hi\n"),
}


def write(root, *folders, format_="parquet"):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        WRITERS[format_](root / folder / f"part=0.{format_}")
    return str(root)


@pytest.mark.parametrize("format_", WRITERS)
def test_folders_become_columns(tmp_path, format_):
    folders = ("lang=a%2Fb%20%C3%A9/year=2024/zip=007", "lang=__HIVE_DEFAULT_PARTITION__/old/year=-1/zip=12")
    source = FileSource(write(tmp_path / "run=1", *folders, format_=format_), wanted=["prompt", "lang"])

    assert source.schema.types == [pa.string(), pa.string(), pa.int64(), pa.string()]
    assert values(rows_of(source)) == [
        {"prompt": "Hi", "lang": None, "year": -1, "zip": "12"},
        {"prompt": "Hi", "lang": "a/b é", "year": 2024, "zip": "007"},
    ]


def test_what_pandas_partitions_reads_back(tmp_path):
    rows = [{"n": 1, "team": "a=b c", "year": 2023}, {"n": 2, "team": "é", "year": 2024}]
    pd.DataFrame(rows).to_parquet(tmp_path, partition_cols=["team", "year"])

    assert sorted(values(rows_of(FileSource(str(tmp_path)))), key=lambda row: row["n"]) == rows


def test_a_folder_that_the_input_names_is_a_column_only_if_the_job_uses_it(tmp_path):
    write(tmp_path, "day=1/lang=en")

    assert FileSource(f"{tmp_path}/day=1").schema.names == ["prompt", "lang"]
    assert FileSource(f"{tmp_path}/day=*/*/*.parquet").schema.names == ["prompt", "day", "lang"]
    assert FileSource(f"{tmp_path}/day=1/lang=en", wanted=["day"]).schema.names == ["prompt", "day"]


def test_the_files_own_column_wins(tmp_path):
    assert values(rows_of(FileSource(write(tmp_path, "Prompt=x")))) == [{"prompt": "Hi"}]


def test_row_ids_and_sampled_answers_are_those_of_plain_folders(server, tmp_path):
    options = {"endpoint": server.url, "temperature": 1, "checkpoint_path": tmp_path / "kept"}
    run_job(write(tmp_path / "plain", "de", "en"), tmp_path / "plain.jsonl", **options)
    report = run_job(write(tmp_path / "hive", "lang=de", "lang=en"), tmp_path / "hive.jsonl", **options)
    plain, hive = read_jsonl(tmp_path / "plain.jsonl"), read_jsonl(tmp_path / "hive.jsonl")

    assert (report["requests"], report["reused_rows"]) == (0, 2)
    assert sorted(row["lang"] for row in hive) == ["de", "en"]
    assert {row["model_output_row_id"] for row in hive} == {row["model_output_row_id"] for row in plain}


def test_a_template_reads_one_and_its_rows_keep_distinct_ids(server, tmp_path):
    source = write(tmp_path / "in", "lang=de", "lang=en")
    run_job(source, tmp_path / "out.jsonl", endpoint=server.url, prompt_template="{{ lang }} {{ prompt }}")

    assert sorted(server.prompts) == ["de Hi", "en Hi"]
    assert len({row["model_output_row_id"][:-2] for row in read_jsonl(tmp_path / "out.jsonl")}) == 2


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "delta", "bigquery"])
def test_an_output_that_lacks_the_column_still_takes_appends(server, tmp_path, request, output):
    options = {"endpoint": server.url, "table_operation": "append"}
    location = f"delta:{tmp_path}/out" if output == "delta" else f"{tmp_path}/{output}"
    if output == "bigquery":
        location = (bigquery := request.getfixturevalue("bigquery")).location("out")
        options["pipeline_options"] = {"temp_location": request.getfixturevalue("gcs")}
    run_job(write(tmp_path / "in", "en"), location, **options)
    shutil.move(tmp_path / "in/en", tmp_path / "in/lang=en")

    run_job(tmp_path / "in", location, **options)

    if output == "bigquery":
        rows = bigquery.rows("out")
    else:
        rows = read_delta(tmp_path / "out") if output == "delta" else values(rows_of(FileSource(location)))
    assert [("lang" in row, row["prompt"]) for row in rows] == [(False, "Hi")] * 2
    with pytest.raises(ConfigurationError, match="lang"):
        run_job(tmp_path / "in", location, keep_columns=["prompt", "lang"], **options)
