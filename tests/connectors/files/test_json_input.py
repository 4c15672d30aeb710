import gzip
import json
import math

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_llm.connectors.files import FileSource, decoding, records, survey
from beam_llm.core.arrow import fit_arrow
from beam_llm.core.errors import ConfigurationError
from tests.connectors.files.helpers import (
    notes_in,
    outcomes,
    read,
    read_blocks,
    rows_of,
    save,
    skipped_in,
    values,
)
from tests.core.test_arrow import json_values

ROWS = [{"id": "007", "prompt": 'Café "]}'}, {"id": "008", "prompt": "two\nlines\u2028"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
@pytest.mark.parametrize(
    "contents",
    [
        LINES.rstrip("\n"),
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        "\n" + LINES.replace("\n", "\n \n"),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-be"),
        LINES.replace("\u2028", "\\u2028").encode("cp1252"),
        LINES.replace('"prompt"', '" Prompt"'),
        gzip.compress(LINES.encode()),
        f"// exported\n```jsonl\n{LINES}```\n",
        f"```json\n{json.dumps(ROWS)}\n```",
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps({"data": ROWS}),
        json.dumps({"id": 1, "tags": [{"name": "x"}], "result": {"items": ROWS}, "next": [2]}, indent=2),
        pd.DataFrame(ROWS).to_json(orient="table", index=False),
    ],
    ids=range(18),
)
def test_every_spelling_gives_the_same_rows(tmp_path, name, contents):
    assert values(read(tmp_path, name, contents, wanted=["prompt"])) == ROWS


@settings(max_examples=50)
@given(column=st.lists(json_values, min_size=1, max_size=4), name=st.sampled_from(["a.jsonl", "a.json"]))
def test_values_come_out_as_they_went_in(tmp_path_factory, column, name):
    path, rows = tmp_path_factory.mktemp("json") / name, [{"x": value} for value in column]
    path.write_text(json.dumps(rows) if name == "a.json" else "\n".join(map(json.dumps, rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "HEAD_SIZE", 7)
        source = FileSource(str(path))
        found = values(rows_of(source))
    save(path.with_name("out.jsonl"), source.schema, found)
    assert repr(list(map(json.loads, path.with_name("out.jsonl").read_bytes().splitlines()))) == repr(rows)
    assert all("surrogate" in why for row in found for why in fit_arrow(row, source.schema).values())


def test_the_schema_covers_every_row(tmp_path):
    rows = [
        {"n": 1, "mixed": 1, "meta": {"a": 1}, "huge": 2**64, "long": 2**60, "none": None},
        {"n": 1.5, "mixed": "1", "meta": {"b": [True]}, "long": 0.5, "late": {}},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = FileSource(str(tmp_path / "in.jsonl"))
    assert source.schema == pa.schema(
        {
            "n": pa.float64(),
            "mixed": pa.json_(),
            "meta": pa.struct({"a": pa.int64(), "b": pa.list_(pa.bool_())}),
            "huge": pa.json_(),
            "long": pa.json_(),
            "none": pa.string(),
            "late": pa.json_(),
        }
    )
    assert values(rows_of(source)) == [dict.fromkeys(source.schema.names) | row for row in rows]


def test_what_a_sample_did_not_foresee_goes_to_the_overflow_column(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 200)
    rows = values(read(tmp_path, "in.jsonl", '{"id": 1}\n' * 9 + '{"id": "x", "new": 2}'))
    assert rows[0] == {"id": 1, "_overflow": None}
    assert rows[-1] == {"id": None, "_overflow": {"id": "x", "new": 2}}


def test_a_malformed_row_has_its_line_and_its_text(tmp_path):
    contents = '{"a": "é"}\n\n{"a": oops\n[1]\n'.encode() + b'{"a": "\xff"}\n{"a": "\\ud800"}\n'
    rows = read(tmp_path, "in.jsonl", contents)
    assert rows[1].values == {"a": None}
    assert str(rows[1].error).startswith(f"invalid_input: {tmp_path}/in.jsonl, line 3: ")
    assert outcomes(rows) == [
        {"a": "é"},
        'line 3: the row is not JSON (Expecting value at character 7): {"a": oops',
        'line 4: the row is not a JSON object such as {"prompt": "..."}: [1]',
        "line 5: the row has bytes that are not valid in the file's encoding (see `encoding`): "
        '{"a": "\\xff"}',
        {"a": "\ud800"},
    ]


def test_a_malformed_member_of_an_array_harms_no_other(tmp_path):
    found = outcomes(read(tmp_path, "in.json", '[{"a": 1},\n{"a": oops},\n"x,y",\n{"a": 2}]'))
    assert [item if isinstance(item, dict) else item[:6] for item in found] == [
        *({"a": 1}, "line 2", "line 3", {"a": 2})
    ]


@pytest.mark.parametrize("contents", ['[{"a": 1},\n{"a": "cut', '[{"a": 1},\n{"a": 2,\n{"a": 3}]'])
def test_an_array_whose_rows_cannot_be_told_apart_is_refused(tmp_path, contents):
    with pytest.raises(ConfigurationError, match="line 2: the JSON value that starts here does not end"):
        read(tmp_path, "in.json", contents)


def test_a_file_with_no_json_in_it_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match=r"Check input_format.*line 1"):
        read(tmp_path, "in.jsonl", "id,prompt\n1,hi\n")


@pytest.mark.parametrize("depth", [101, 100_000])
def test_nesting_has_a_limit(tmp_path, depth):
    rows = read(tmp_path, "in.jsonl", '{"a": 1}\n{"a": ' + "[" * depth + "]" * depth + "}")
    assert "line 2: the row is nested more than 100 deep" in rows[1].error.message


def test_a_row_over_the_size_limit_is_skipped_with_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_BYTES", 100)
    long = json.dumps({"a": "x" * 1000})
    found = outcomes(read(tmp_path, "in.jsonl", f'{{"a": "1"}}\n{long}\n{{"a": "3"}}\n{long}'))
    assert found[::2] == [{"a": "1"}, {"a": "3"}]
    assert [item[:28] for item in found[1::2]] == [f"line {n}: the row does not end" for n in (2, 4)]


def test_nan_is_read_and_written_as_valid_json(tmp_path):
    [row] = values(read(tmp_path, "in.jsonl", '{"a": NaN, "b": [-Infinity]}'))
    assert math.isnan(row["a"])
    save(tmp_path / "out.jsonl", pa.schema({"a": pa.float64(), "b": pa.json_()}), [row])
    assert (tmp_path / "out.jsonl").read_text() == '{"a":"NaN","b":["-Infinity"]}\n'


def test_a_declared_schema_converts_and_selects(tmp_path):
    schema = pa.schema({"id": pa.string(), "n": pa.int8()})
    contents = '{"ID": 7, "n": "3", "other": 1}\n{"n": 300}\n{"n": 1.5}'
    assert outcomes(read(tmp_path, "in.jsonl", contents, schema=schema)) == [
        {"id": "7", "n": 3},
        'line 2: the row has a value in "n" that is not int8: {"n": 300}',
        'line 3: the row has a value in "n" that is not int8: {"n": 1.5}',
    ]


def test_comments_and_blank_lines_are_counted(tmp_path):
    assert skipped_in(read_blocks(tmp_path, "in.jsonl", f"// a\n\n{LINES}# b\n")) == {
        "comment": 2,
        "empty": 1,
    }


def test_a_wrapped_array_may_be_larger_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_BYTES", 100)
    monkeypatch.setattr(decoding, "HEAD_SIZE", 64)
    contents = json.dumps({"data": ROWS * 50, "total": 100})
    assert values(read(tmp_path, "in.json", contents, wanted=["prompt"])) == ROWS * 50


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([{"data": ROWS}], "data"),
        ([{"prompt": "a", "shots": ROWS}], "prompt"),
        ([{"shots": ROWS}, {"prompt": "a"}], "prompt"),
    ],
)
def test_a_rows_own_array_is_not_taken_for_the_table(tmp_path, rows, wanted):
    found = values(read(tmp_path, "in.json", "\n".join(map(json.dumps, rows)), wanted=[wanted]))
    assert [row[wanted] for row in found] == [row.get(wanted) for row in rows]


def test_rows_under_two_keys_are_refused(tmp_path):
    with pytest.raises(ConfigurationError, match='rows under "train", and more after them'):
        read(tmp_path, "in.json", json.dumps({"train": ROWS, "test": ROWS}), wanted=["prompt"])


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_pandas_other_layouts_name_the_one_to_write(tmp_path, orient, indent):
    with pytest.raises(ConfigurationError, match='orient="records"'):
        read(tmp_path, "in.json", pd.DataFrame(ROWS).to_json(orient=orient, indent=indent), wanted=["prompt"])


@pytest.mark.parametrize("column", [["a", "b"], {"x": "a", "y": "b"}])
def test_one_row_that_may_be_a_tables_columns_gets_a_note(tmp_path, column):
    [block] = read_blocks(tmp_path, "in.json", json.dumps({"prompt": column}), wanted=["prompt"])
    assert block.values() == [{"prompt": column}]
    assert 'orient="records"' in notes_in([block])


@pytest.mark.parametrize(
    ("wanted", "searched", "is_added", "warning"),
    [
        (["hint"], 10_000, True, ""),
        (["id", "nested"], 10_000, False, ""),
        (["id", "hint"], 400, True, "null wherever a row lacks it"),
        (["id", "idd"], 400, False, "name it in input_schema"),
        (["hint"], 400, False, "name it in input_schema"),
    ],
)
def test_a_wanted_key_beyond_the_sample(tmp_path, monkeypatch, caplog, wanted, searched, is_added, warning):
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 200)
    monkeypatch.setattr(survey, "SEARCH_BYTES", searched)
    contents = '{"id": 1}\n' * 9 + '{"id": 2, "hint": {"nested": 1}}'
    last = values(read(tmp_path, "in.jsonl", contents, wanted=wanted))[-1]
    assert last.get(wanted[-1]) == ({"nested": 1} if is_added else None)
    assert (wanted[-1] in last, bool(caplog.text)) == (is_added, bool(warning))
    assert warning in caplog.text
