"""What a job sends and reports for files that are not quite clean."""

import json

import openpyxl

from beam_llm.cli.main import main
from beam_llm.connectors.files import survey
from tests.support.jobs import flags, read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL


def summary(capsys, server, path, **options):
    output = str(path.with_name("out.jsonl"))
    words = flags(input=str(path), output=output, model=MODEL, endpoint=server.url, **options)
    assert main(["run", *words]) == 0
    return capsys.readouterr().out


def test_the_summary_and_the_report_count_skipped_rows(tmp_path, server, capsys):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("March\nid,prompt\n1,one\n,\n")
    (tmp_path / "in/b.csv").write_text("April\nid,prompt\n")
    printed = summary(capsys, server, tmp_path / "in", report=str(tmp_path / "report.json"))
    assert "  Skipped 1 empty row, 2 title rows\n" in printed
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["rows"], report["skipped_rows"]) == (1, {"empty": 1, "title": 2})


def test_the_summary_says_that_the_input_is_empty(tmp_path, server, capsys):
    (tmp_path / "in.csv").write_text("id,prompt\n")
    assert "the input is empty" in summary(capsys, server, tmp_path / "in.csv")


def test_a_sheet_is_read_by_name(tmp_path, server, capsys):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("April")):
        sheet.append(["id", "text"])
        sheet.append([7, sheet.title])
    book.save(tmp_path / "in.xlsx")
    summary(capsys, server, tmp_path / "in.xlsx", sheet="April", prompt_template="{{ id }}: {{ text }}")
    assert server.prompts[-1] == "7: April"


def test_shapes_beyond_the_sample_give_the_requests_of_a_small_file(tmp_path, server, monkeypatch):
    early = [{"prompt": f"q{n}", "meta": {"a": 1}, "params": {"max_tokens": 8}} for n in range(5)]
    late = {
        "prompt": "last",
        "meta": {"a": "x"},
        "hint": "Be brief",
        "params": {"max_tokens": 9, "top_p": 0.5},
    }
    path = write_jsonl(tmp_path / "in.jsonl", [*early, late])
    options = {
        "prompt_template": '{{ prompt }} {{ meta.a }} {{ hint | default("") }}',
        "endpoint": server.url,
    }
    sent = []
    for size in (survey.SAMPLE_BYTES, 200):
        monkeypatch.setattr(survey, "SAMPLE_BYTES", size)
        server.requests.clear()
        report = run_job(path, tmp_path / f"{size}.jsonl", params_column="params", **options)
        sent.append(sorted(map(json.dumps, server.requests)))
    assert sent[0] == sent[1]
    assert "last x Be brief" in server.prompts
    [row] = [row for row in read_jsonl(tmp_path / "200.jsonl") if row["prompt"] == "last"]
    assert (row["hint"], row["_overflow"]) == ("Be brief", {"meta": late["meta"], "params": late["params"]})
    assert "only in _overflow" in report["notes"][0]
