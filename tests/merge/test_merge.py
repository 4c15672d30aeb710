"""`table_operation="merge"`. tests/slow/test_merge.py runs the first two on every other kind of output."""

import polars
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from beam_llm import ConfigurationError
from tests.connectors.delta.support import delete_by_vector
from tests.merge.support import PROMPTS, Output, numbered
from tests.support.stand_in import answer_to


@pytest.fixture(params=["csv"])
def output(request):
    return Output(request.param, request)


def ticket(number, title=None, body=None, status="open"):
    return {"id": number, "title": title or f"t{number}", "body": body or f"b{number}", "status": status}


def test_a_night_sends_and_replaces_only_what_changed(output):
    awkward = '- a, "b"\r\nc'
    first = [*map(ticket, range(8)), ticket(8, status=awkward), ticket(None), ticket(9, body=awkward)]
    output.merge(first, ["L b5"], prompts=PROMPTS)
    before = output.by_id()
    second = [
        ticket(0),
        ticket(1, body="edited"),
        ticket(2, status="closed"),
        ticket(3, body="fails", status="closed"),
        ticket(4, "edited", "fails"),
        ticket(5),
        *(ticket(6, "one"), ticket(6, "other")),
        ticket(9, body=awkward, status="closed"),
        ticket(None),
        ticket(10),
        ticket(11, body="fails"),
        *(ticket(12, "one"), ticket(12, "other")),
    ]
    report = output.merge(second, ["L fails"], prompts=PROMPTS)
    after = output.by_id()

    assert output.sent == ["L b10", "L b5", "L edited", "L fails", "S edited", "S t10", "S t11"]
    assert (sorted(after), len(output.rows())) == ([*range(13)], 14), "the row with no key is there once"
    assert [key for key in before if after[key] != before[key]] == sorted(
        {1, 2, 4, 5, 9}, key=list(before).index
    )
    assert (after[1]["short"], after[1]["long"]) == (answer_to("S t1"), answer_to("L edited"))
    for key in (2, 9):
        changed = {name for name, value in after[key].items() if value != before[key][name]}
        assert changed == {"status", "short_fingerprint", "long_fingerprint"}
    assert (after[4]["short"], after[4]["long"]) == (answer_to("S edited"), answer_to("L b4"))
    failed = {key: row["long_error"].partition(":")[0] for key, row in after.items() if row["long_error"]}
    assert failed == {11: "rejected", 12: "duplicate_key"}
    assert [key for key, row in after.items() if row["short_error"]] == [12]
    counts = [report[name] for name in ("rows", "unchanged_rows", "error_rows", "kept_answers")]
    assert counts == [14, 1, 8, 4]
    assert "old answers that were kept, since their rows failed this time: 4" in report["notes"]

    output.merge(second, prompts=PROMPTS)
    assert output.sent == ["L fails"]
    assert {output.by_id()[key]["long"] for key in (3, 4, 11)} == {answer_to("L fails")}


def test_merge_takes_over_from_an_append_that_warned(output):
    output.run(numbered(4, note="old"), ["row 1"], pk_column="id", output_formatter=lambda _, r: r.text)
    options = {"pk_column": "id", "output_formatter": lambda _, r: r.text, "table_operation": "append"}
    (note,) = output.run(numbered(2, note="old"), **options)["notes"]
    assert "already has 2 of the input's keys" in note and 'table_operation="merge"' in note

    report = output.merge(numbered(3, team="a") + numbered(1, 4, team="a"), ["row 2"])
    rows = output.by_id()

    assert (len(output.sent), report["kept_answers"]) == (4, 1)
    columns = ("note", "team", "model_output_raw")
    assert {key: tuple(map(row.get, columns)) for key, row in rows.items()} == {
        **dict.fromkeys((0, 1), ("old", "a", None)),
        **{key: ("old", None, answer_to(f"row {key}")) for key in (2, 3)},
        4: (None, "a", None),
    }
    assert all(row["model_output"] == answer_to(row["prompt"]) for row in rows.values())


def test_delta_rewrites_only_the_changed_files_and_others_read_it(request):
    output, teams = Output("delta", request), ["São Paulo/a b:c+100%", "b", None]
    rows = [{**row, "team": teams[row["id"] % 3]} for row in numbered(9)]
    output.merge(rows, partition_by="team")
    files = set(DeltaTable(output.path).file_uris())
    rows[0] |= {"team": "moved"}
    rows[2] |= {"prompt": "edited"}
    output.merge(rows)

    assert output.sent == ["edited"]
    assert ["team=b" in uri for uri in files & set(DeltaTable(output.path).file_uris())] == [True]
    expected = [(row["id"], row["team"], answer_to(row["prompt"])) for row in rows]
    assert polars.read_delta(output.path).sort("id").select("id", "team", "model_output").rows() == expected
    assert [
        (key, row["team"], row["model_output"]) for key, row in sorted(output.by_id().items())
    ] == expected

    assert (output.merge(rows)["unchanged_rows"], output.sent) == (9, [])
    assert DeltaTable(output.path).version() == 1


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("out.jsonl", None, {"pk_column": None}, "Give pk_column"),
        ("out-*.jsonl", None, {}, "Write one file"),
        ("out.jsonl", None, {"pk_column": "score"}, 'cannot be matched by "score"'),
        ("out.jsonl", None, {"output_column": "own"}, 'already has a column "own_fingerprint"'),
        ("out.jsonl", '{"key": 1}\n', {}, 'has no column "id"'),
        ("out.csv", "id;prompt\n1;a\n", {}, 'has no column "id"'),
        ("out.csv", "id,prompt\n1,a,b\n", {}, "line 2: the row has 3 cells"),
        ("out.json", '{"id": 1}\n', {}, "not a JSON array"),
    ],
)
def test_what_cannot_be_merged_is_refused_unsent(request, name, content, options, message):
    output = Output("jsonl", request)
    output.location = output.folder / name
    if content:
        output.location.write_text(content)

    with pytest.raises(ConfigurationError, match=message):
        output.merge(numbered(1, score=0.5, own_fingerprint="a"), **options)
    assert output.sent == []


@pytest.mark.parametrize(
    ("setting", "row", "message"),
    [
        ("delta.appendOnly", {"id": 1}, "append-only"),
        ("delta.enableChangeDataFeed", {"id": 1}, "change data feed"),
        ("delta.enableDeletionVectors", {"id": 1}, "deletion vectors"),
        (None, {"id": "1"}, 'cannot merge into .*"id" is string, not int64'),
        (None, {"id": 1, "Prompt": "a"}, "ignores case"),
    ],
)
def test_a_delta_table_that_a_merge_would_harm_is_refused(request, setting, row, message):
    output = Output("delta", request)
    write_deltalake(
        output.path, pa.Table.from_pylist([row, row]), configuration=setting and {setting: "true"}
    )
    if message == "deletion vectors":
        delete_by_vector(output.path, [0])

    with pytest.raises(ConfigurationError, match=message):
        output.merge(numbered(1))
