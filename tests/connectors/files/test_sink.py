import csv
import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_llm.connectors.base import Write
from beam_llm.connectors.files import FileSink, FileSource
from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError, JobError
from beam_llm.core.stores import lease
from tests.connectors.files.helpers import copy, new_write, rows_of, save, stage, values
from tests.core.test_arrow import ROWS, SCHEMA

IDS = pa.schema({"id": pa.string()})
FORMATS = ["jsonl", "json", "csv", "tsv", "parquet", "csv.gz"]


def ids(*names):
    return [{"id": name} for name in names]


def saved(path):
    return sorted(row["id"] for row in values(rows_of(FileSource(str(path)))))


@pytest.fixture(params=["local", "gcs"])
def folder(request, tmp_path):
    return request.getfixturevalue("gcs") if request.param == "gcs" else str(tmp_path / "new folder")


@pytest.mark.parametrize("format_", FORMATS)
def test_every_type_survives_every_format(tmp_path, format_):
    path, rows = tmp_path / f"out.{format_}", [ROWS[0], ROWS[1] | {"text": "nulls"}]
    save(path, SCHEMA, rows[:1], rows[1:])
    assert os.listdir(tmp_path) == [path.name]
    source = FileSource(str(path), schema=None if format_ == "parquet" else SCHEMA)
    assert sorted(values(rows_of(source)), key=lambda row: row["text"]) == rows


def test_other_programs_can_read_the_output(tmp_path):
    for name in ["out.json", "out.jsonl.gz", "out.parquet"]:
        save(tmp_path / name, IDS, ids("a"), ids("a", "a"))
    assert json.loads((tmp_path / "out.json").read_text()) == ids(*"aaa")
    assert gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()) == b'{"id":"a"}\n' * 3
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == ids(*"aaa")


@pytest.mark.parametrize(("first", "second"), [("in.csv", "out.parquet"), ("in-*.parquet", "out-*.jsonl.gz")])
def test_a_pipeline_copies_every_row(folder, first, second):
    save(f"{folder}/{first}", IDS, ids("a", "b"), ids("c"))
    staged = copy(FileSource(f"{folder}/{first}"), f"{folder}/{second}")
    assert sum(item.rows for item in staged) == 3
    assert saved(f"{folder}/{second}") == ["a", "b", "c"]


@pytest.mark.parametrize("name", [f"out{star}.{format_}" for format_ in FORMATS[:5] for star in ("", "-*")])
def test_an_overwrite_with_no_rows_leaves_a_readable_file(tmp_path, name):
    sink = FileSink(str(tmp_path / name))
    assert not sink.has_rows()
    save(tmp_path / name, IDS, ids("a"))
    assert sink.has_rows()
    save(tmp_path / name, IDS)
    assert not sink.has_rows()
    assert saved(tmp_path / name) == []


def test_an_overwrite_removes_only_its_own_shards(folder):
    save(f"{folder}/out-mine.jsonl", IDS, ids("mine"))
    save(f"{folder}/out-*.jsonl", IDS, ids("a"), ids("b"))
    sink = FileSink(f"{folder}/out-*.jsonl")
    assert [sink.replaces(place) for place in FileSource(f"{folder}/out-*.jsonl").places()] == [
        True,
        True,
        False,
    ]
    save(f"{folder}/out-*.jsonl", IDS, ids("c"))
    assert saved(f"{folder}/out-*.jsonl") == ["c", "mine"]


@pytest.mark.parametrize("name", ["out.jsonl", "out-*.csv"])
@pytest.mark.parametrize("operation", ["overwrite", "append"])
def test_rows_appear_at_the_commit_which_can_be_repeated(folder, name, operation):
    path = f"{folder}/{name}"
    save(path, IDS, ids("old"))
    sink, write = FileSink(path), new_write(IDS, operation)
    stage(sink, write, ids("of a failed bundle"))
    staged = stage(sink, write, ids("a"), ids("b"))
    assert saved(folder) == ["old"]
    sink.commit(staged, write)
    sink.commit(staged, write)
    sink.clean_up(write)
    assert not storage.match(f"{sink._staging(write)}/*")
    sink.commit(staged, write)
    assert saved(path) == ["a", "b", "old"][: 2 + (operation == "append")]


@pytest.mark.parametrize("name", ["out.jsonl.gz", "out.csv", "out.parquet", "out-*.json"])
def test_a_token_appends_once_whatever_runs_in_between(tmp_path, name):
    for token in ["a/../ b", "c", "a/../ b"]:
        save(tmp_path / name, IDS, ids(token), operation="append", token=token)
    assert saved(tmp_path / name) == ["a/../ b", "c"]


def test_deleting_the_output_frees_its_tokens(tmp_path):
    save(tmp_path / "out.csv", IDS, ids("a"), operation="append", token="run")
    (tmp_path / "out.csv").unlink()
    save(tmp_path / "out.csv", IDS, ids("b"), operation="append", token="run")
    assert saved(tmp_path / "out.csv") == ["b"]


@pytest.mark.parametrize("name", ["out.jsonl", "out-*.jsonl"])
@pytest.mark.parametrize("survived", range(4))
def test_an_append_killed_at_any_step_lands_once_when_run_again(tmp_path, monkeypatch, name, survived):
    path, publish, steps = tmp_path / name, storage.publish, []

    def dying(sources):
        for target, source in sources.items():
            publish({target: source})
            steps.append(target)
            if len(steps) > survived or (len(steps) == 3 and "*" not in name):
                raise KeyboardInterrupt

    save(path, IDS, ids("old"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "publish", dying)
        save(path, IDS, ids("a"), ids("b"), operation="append", token="run")
    save(path, IDS, ids("other"), operation="append")
    save(path, IDS, ids("a"), ids("b"), operation="append", token="run")
    assert saved(path) == ["a", "b", "old", "other"]


@pytest.mark.parametrize("name", ["out.jsonl", "out-*.jsonl"])
@pytest.mark.parametrize("operation", ["overwrite", "append"])
def test_a_failed_commit_leaves_the_output_as_it_was(tmp_path, name, operation):
    save(tmp_path / name, IDS, ids("old"))
    before = os.listdir(tmp_path)
    sink, write = FileSink(str(tmp_path / name)), new_write(IDS, operation)
    staged = stage(sink, write, ids("a"), ids("b"))
    os.remove(max(item.receipt.path for item in staged))
    with pytest.raises(JobError, match="removed before the commit"):
        sink.commit(staged, write)
    sink.clean_up(write)
    assert (os.listdir(tmp_path), saved(tmp_path / name)) == (before, ["old"])


@pytest.mark.parametrize("name", ["out.csv", "out-*.csv"])
def test_concurrent_commits_take_turns(folder, name):
    def commit(operation, token):
        save(f"{folder}/{name}", IDS, ids(token), ids(token), operation=operation, token=token)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(commit, ["append"] * 4, "abca"))
        assert saved(f"{folder}/{name}") == list("aabbcc")
        list(pool.map(commit, ["overwrite"] * 3, "xyz"))
        assert saved(f"{folder}/{name}") in (["x", "x"], ["y", "y"], ["z", "z"])


def before_first(monkeypatch, call, action):
    real = getattr(storage, call)

    def interrupted(*arguments):
        monkeypatch.setattr(storage, call, real)
        action()
        return real(*arguments)

    monkeypatch.setattr(storage, call, interrupted)


def test_an_append_never_replaces_what_another_program_has_just_written(folder, monkeypatch):
    save(path := f"{folder}/out.csv", IDS, ids("old"))
    before_first(monkeypatch, "replace", lambda: storage.write(path, b"id\ntheirs\nonly\n"))
    with pytest.raises(JobError, match="another job wrote"):
        save(path, IDS, ids("a"), operation="append", token="run")
    save(path, IDS, ids("a"), operation="append", token="run")
    assert saved(path) == ["a", "only", "theirs"]


@pytest.mark.parametrize(
    ("name", "operation", "stalls_at"),
    [
        ("out.csv", "append", "replace"),
        ("out-*.csv", "append", "all_exist"),
        ("out-*.csv", "overwrite", "publish"),
    ],
)
def test_a_stalled_commit_that_lost_its_lock_changes_nothing(gcs, monkeypatch, name, operation, stalls_at):
    path = f"{gcs}/{name}"
    save(path, IDS, ids("old"))
    monkeypatch.setattr(lease, "EXPIRY_SECS", 0)
    before_first(monkeypatch, stalls_at, lambda: save(path, IDS, ids("b"), operation="append", token="b"))
    with pytest.raises(JobError, match="another job took over"):
        save(path, IDS, ids("a"), operation=operation, token="a")
    assert saved(path) == ["b", "old"]
    for token in "ab":
        save(path, IDS, ids(token), operation="append", token=token)
    assert saved(path) == ["a", "b", "old"]


def test_appending_to_a_file_without_a_last_line_end(tmp_path):
    (tmp_path / "out.jsonl").write_text('{"id": "a"}')
    save(tmp_path / "out.jsonl", IDS, ids("b"), operation="append")
    assert saved(tmp_path / "out.jsonl") == ["a", "b"]


def test_writing_through_a_link_replaces_its_target(tmp_path):
    save(tmp_path / "real.csv", IDS, ids("a"))
    (tmp_path / "link.csv").symlink_to("real.csv")
    assert FileSink(str(tmp_path / "link.csv")).replaces(*FileSource(str(tmp_path / "real.csv")).places())
    save(tmp_path / "link.csv", IDS, ids("b"))
    assert saved(tmp_path / "real.csv") == ["b"]


def test_csv_keeps_formulas_as_text_and_numbers_as_they_are(tmp_path):
    formulas, plain = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", " =1", "\tx"], ["-5", "+1.5e3", "a=b", "a;=1"]
    save(tmp_path / "out.csv", pa.schema({"=h": pa.string()}), [{"=h": text} for text in formulas + plain])
    with open(tmp_path / "out.csv", newline="") as file:
        assert [cell for [cell] in csv.reader(file)] == ["'" + text for text in ["=h", *formulas]] + plain


@pytest.mark.parametrize(("name", "kept"), [("a.jsonl", "\ud800"), ("a.csv", None), ("a.parquet", None)])
def test_only_json_holds_a_lone_surrogate(tmp_path, name, kept):
    row = {"id": "\ud800"}
    reasons = FileSink(str(tmp_path / name)).fit(row, new_write(IDS))
    assert (row["id"], list(reasons)) == (kept, [] if kept else ["id"])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("out.txt", new_write(IDS), "plain text cannot hold"),
        ("out.xlsx", new_write(IDS), "does not tell a format"),
        ("*/out.csv", new_write(IDS), r"takes one \*"),
        ("old.csv/out.csv", new_write(IDS), "cannot write"),
        ("folder.csv", new_write(IDS), "is a folder"),
        ("out.csv", Write(IDS, "overwrite", "t", "0", ("id",)), "partition_by"),
        ("out.json", new_write(IDS, "append"), "cannot append to the JSON array"),
        ("out.parquet", new_write(pa.schema({"a": pa.struct([])})), "cannot hold every column"),
        ("old.csv", new_write(SCHEMA, "append"), "its header is id"),
        ("old.parquet", new_write(pa.schema({"id": pa.int64()}), "append"), '"id" is string there and int64'),
    ],
)
def test_a_wrong_destination_is_refused_at_launch(tmp_path, name, write, message):
    save(tmp_path / "old.csv", IDS, ids("a"))
    save(tmp_path / "old.parquet", IDS, ids("a"))
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(ConfigurationError, match=message):
        FileSink(str(tmp_path / name)).check(write)


def test_a_missing_bucket_is_refused_at_launch(gcs):
    with pytest.raises(ConfigurationError, match="cannot write gs://no-such-bucket"):
        FileSink("gs://no-such-bucket/out.csv").check(new_write(IDS))
    with pytest.raises(ConfigurationError, match="no-such-bucket"):
        FileSource("gs://no-such-bucket/in.csv")


@pytest.mark.parametrize("name", ["out.json", "out.csv.gz", "out.jsonl"])
def test_more_parts_than_one_request_can_compose_become_one_file(gcs, name):
    names = [f"{number:02}" for number in range(35)]
    save(f"{gcs}/{name}", IDS, *map(ids, names))
    assert saved(f"{gcs}/{name}") == names
    assert [file.path for file in storage.files_under(gcs)] == [f"{gcs}/{name}"]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("old", "new"), [(b"\xef\xbb\xbfid\r\na", b"\nb\n"), (b"id\n", b"b\n"), (b"", b"id\nb\n")]
)
def test_an_append_keeps_the_bytes_that_are_there(folder, zipped, old, new):
    path = f"{folder}/out.csv" + ".gz" * zipped
    storage.write(path, gzip.compress(old) if zipped else old)
    save(path, IDS, ids("b"), operation="append")
    assert (gzip.decompress if zipped else bytes)(storage.read(path)) == old + new
