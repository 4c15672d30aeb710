"""Each kind of input gives the rows, the row ids and the request fingerprints that it gave in the release."""

import csv

import pytest

import beam_llm
from tests.release.input_cases import INPUT_CASES, json_lines, run_case
from tests.release.server import MODEL
from tests.release.support import ANSWER_COLUMNS, IN_PROCESS, comparable, read_jsonl, released_rows, restore


@pytest.mark.parametrize("case", INPUT_CASES)
def test_a_job_sends_nothing_and_writes_the_released_rows(case, server, tmp_path):
    restore(f"checkpoints/{case.__name__}", tmp_path / "checkpoint")

    report = run_case(case, tmp_path, server, **({} if case is json_lines else IN_PROCESS))

    assert server.row_prompts == []
    assert comparable(read_jsonl(tmp_path / "out.jsonl")) == released_rows(case.__name__, tmp_path)
    assert (report["requests"], report["reused_rows"]) == (0, report["rows"] - report["error_rows"])


def test_a_rows_own_values_keep_their_spelling_in_csv(server, tmp_path):
    (tmp_path / "in.jsonl").write_text(
        '{"prompt": "Q: 1", "score": 1, "meta": {"b": 1}, "id": 123456789012345678901234567890, '
        '"note": "007", "flag": true}\n'
        '{"prompt": "Q: 2", "score": 2.0, "meta": {"a": "é"}, "id": 1, "note": "a,\\"b\\"\\nc"}\n'
        '{"prompt": "Q: 3", "score": NaN, "note": "=1+1"}\n',
        encoding="utf-8",
    )

    beam_llm.run_inference(
        tmp_path / "in.jsonl", MODEL, tmp_path / "out.csv", endpoint=server.url, **IN_PROCESS
    )

    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["prompt", "score", "meta", "id", "note", "flag", *ANSWER_COLUMNS]
    assert sorted(row[:7] for row in rows) == [
        ["Q: 1", "1", '{"b":1}', "123456789012345678901234567890", "007", "true", "live Q: 1"],
        ["Q: 2", "2.0", '{"a":"é"}', "1", 'a,"b"\nc', "", "live Q: 2"],
        ["Q: 3", "NaN", "", "", "'=1+1", "", "live Q: 3"],
    ]
