"""Which names are files, and the switch for the guard against formulas."""

import pytest

from beam_llm import ConfigurationError
from beam_llm.connectors.bigquery import is_bigquery
from tests.support.jobs import read_jsonl, run_job, write_jsonl
from tests.support.stand_in import answer_to


def test_a_name_with_a_colon_and_a_files_ending_is_a_file(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in-10:30.jsonl", ["a"])
    run_job("in-10:30.jsonl", "run-10:30.jsonl", endpoint=server.url)

    assert [row["model_output"] for row in read_jsonl("run-10:30.jsonl")] == [answer_to("a")]
    assert not any(map(is_bigquery, ["run-10:30.CSV.gz", "out:*.parquet", "notes:today.txt"]))
    assert is_bigquery("bq://my-proj.exports.csv")


def test_an_output_that_could_be_a_table_gets_a_warning(server, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    run_job([{"prompt": "a"}], "my-proj:exports.csv", endpoint=server.url)

    assert (tmp_path / "my-proj:exports.csv").exists()
    assert "Write bq://my-proj:exports.csv for BigQuery" in caplog.text


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
@pytest.mark.parametrize(("escape", "mark"), [(None, "'"), (False, "")])
def test_formulas_are_escaped_unless_that_is_turned_off(server, tmp_path, name, delimiter, escape, mark):
    server.intercept = lambda body, request: {"content": "- milk"}
    for prompt in ("=a", "=b"):
        options = {"endpoint": server.url, "escape_formulas": escape, "table_operation": "append"}
        run_job([{"@ask": prompt}], tmp_path / name, prompt_column="@ask", **options)

    assert [line.split(delimiter)[:2] for line in (tmp_path / name).read_text().splitlines()] == [
        [f"{mark}@ask", "model_output"],
        [f"{mark}=a", f"{mark}- milk"],
        [f"{mark}=b", f"{mark}- milk"],
    ]


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ([{"prompt": "a"}], "out.jsonl"),
        ([{"prompt": "a"}], "delta:out.csv"),
        ([{"prompt": "a"}], "bq://my-proj.exports.csv"),
        ("projects/my-proj/subscriptions/questions", "delta:out"),
    ],
)
def test_escape_formulas_is_refused_where_it_would_do_nothing(server, tmp_path, monkeypatch, source, output):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(ConfigurationError, match="escape_formulas would do nothing"):
        run_job(source, output, endpoint=server.url, escape_formulas=False)
