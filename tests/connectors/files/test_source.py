import gzip
import os
import pickle
import uuid
from unittest import mock

import apache_beam as beam
import deltalake
import pyarrow as pa
import pytest

from beam_llm.connectors.files import FileSource, chunks, listing
from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from tests.connectors.files.helpers import chunked_blocks, outcomes, read, rows_of, values
from tests.connectors.support import rows_in
from tests.support.pipelines import collect


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_file_spreads_over_workers_and_keeps_its_line_numbers(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200)
    lines = [f'{n},"two\nlines"\n' if n % 50 else f"{n}\n" for n in range(1, 151)]
    (tmp_path / "in.csv").write_bytes(pack(("id,prompt\n" + "".join(lines)).encode()))
    source = FileSource(str(tmp_path / "in.csv"))
    blocks = collect(lambda p: p | source.read(), workers=4)
    assert len(blocks) == (12 if pack is bytes else 1)
    rows = rows_in(blocks)
    assert sorted(int(row.values["id"]) for row in rows if not row.error) == [n for n in range(151) if n % 50]
    errors = [item.partition(":")[0] for item in outcomes(rows) if isinstance(item, str)]
    assert sorted(errors) == ["line 100", "line 199", "line 298"]


def test_limit_takes_the_first_rows_of_the_files_in_order(tmp_path):
    for name in "cab":
        (tmp_path / f"{name}.txt").write_text(f"{name}1\n\n{name}2 \r\n")
    source = FileSource(str(tmp_path / "*.txt"), text_column="line")
    rows = values(rows_in(collect(lambda p: p | source.read(3), workers=2)))
    assert sorted(row["line"] for row in rows) == ["a1", "a2 ", "b1"]


def test_the_files_are_pinned_and_hidden_ones_left_out(tmp_path, monkeypatch):
    folder = tmp_path / "data [1]"
    (folder / "sub").mkdir(parents=True)
    for name in ["a.csv", "sub/b.csv", ".hidden.csv", "_SUCCESS"]:
        (folder / name).write_text(f"{name[-5]}\n1\n")
    monkeypatch.chdir(tmp_path)
    source = FileSource("data [1]")
    (folder / "late.csv").write_text("a\n2\n")
    assert source.places() == [str(folder / "a.csv"), str(folder / "sub/b.csv")]
    assert values(rows_of(source)) == [{"a": "1", "b": None}, {"a": None, "b": "1"}]


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.csv", "in.txt"])
def test_an_empty_file_has_the_wanted_columns_and_no_rows(tmp_path, name):
    (tmp_path / name).write_bytes(b"[]" if name == "in.json" else b"\xef\xbb\xbf")
    source = FileSource(str(tmp_path / name), wanted=["prompt"])
    assert (source.schema.names, rows_of(source)) == (["prompt"], [])


def test_documents_are_one_row_each(tmp_path):
    (tmp_path / "a.md").write_bytes("one\r\n\r\ntwö\r\n".encode("utf-16"))
    (tmp_path / "b.pdf").write_bytes(b"%PDF-1.7")
    (tmp_path / "c").write_bytes(b"")
    rows = rows_of(FileSource(str(tmp_path), input_format="documents"))
    assert [row.values["text"] for row in rows] == ["one\n\ntwö\n", None, ""]
    assert rows[1].values["path"] == str(tmp_path / "b.pdf")
    assert "a PDF" in rows[1].error.message


@pytest.mark.parametrize(
    ("name", "contents", "options", "message"),
    [
        ("in.dat", b"a", {}, "Give input_format"),
        ("in.jsonl", b"{}", {"csv_delimiter": ";"}, "csv_delimiter would do nothing for jsonl"),
        ("in.txt", b"a", {"schema": pa.schema([])}, "input_schema would do nothing"),
        ("in.parquet", b"", {"encoding": "utf-8"}, "encoding would do nothing"),
        ("in.parquet", b"id,prompt", {}, "not a whole Parquet file"),
        ("in.csv", b"a", {"encoding": "base64"}, "is unknown"),
        ("in.csv", b"a", {"csv_delimiter": "||"}, "one ASCII character"),
        ("in.csv", b"PK\x03\x04", {}, "Excel workbook"),
        ("in.csv", b"a", {"sheet": "x"}, "sheet would do nothing"),
        ("in.xlsx", b"id,prompt", {}, "cannot be read as an Excel workbook"),
        ("in.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], {}, "damaged gzip"),
    ],
)
def test_wrong_input_is_refused(tmp_path, name, contents, options, message):
    with pytest.raises(ConfigurationError, match=message):
        read(tmp_path, name, contents, **options)


def test_a_wrong_location_is_refused(tmp_path):
    (tmp_path / "tickets.csv").touch()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ConfigurationError, match=r'Did you mean "tickets\.csv"'):
        FileSource(str(tmp_path / "tikets.csv"))
    with pytest.raises(ConfigurationError, match="mixes formats"):
        FileSource(str(tmp_path / "*"))
    with pytest.raises(ConfigurationError, match="not a local path, gs://bucket/name or s3://"):
        FileSource("ftp://server/in.csv")
    with pytest.raises(ConfigurationError, match=r"^a table's URL must hold no credentials"):
        FileSource("s3://key:se/cret@bucket/in.csv")


def test_a_delta_table_is_not_read_as_its_files(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"n": [1]}))
    with pytest.raises(ConfigurationError, match="Read it as delta:"):
        FileSource(str(tmp_path))


def test_a_long_list_of_files_stays_out_of_the_graph_and_is_still_pinned(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_PICKLED_FILES", 2)
    for number in range(3):
        (tmp_path / f"part{number}.txt").write_text(f"{number}\n")
        os.utime(tmp_path / f"part{number}.txt", (1, 1))
    source = FileSource(str(tmp_path))
    (tmp_path / "late.txt").write_text("late\n")
    pickled = pickle.dumps(source)
    assert b"part2" not in pickled

    def graph_size(folder):
        pipeline = beam.Pipeline()
        _ = pipeline | FileSource(str(folder)).read()
        return pipeline.to_runner_api().ByteSize()

    rows = values(rows_in(collect(lambda p: p | source.read(), workers=2)))
    assert sorted(row["prompt"] for row in rows) == ["0", "1", "2"]
    small = graph_size(tmp_path)
    for _ in range(200):
        (tmp_path / f"{uuid.uuid4()}.txt").write_text("x")
    assert graph_size(tmp_path) < small + 500
    (tmp_path / "part1.txt").write_text("other\n")
    with pytest.raises(ConfigurationError, match="changed after the launch"):
        rows_of(pickle.loads(pickled))


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.txt"])
def test_a_file_of_no_bytes_is_warned_of(tmp_path, caplog, name):
    assert read(tmp_path, name, b"") == []
    assert f"{name} is empty (0 bytes)" in caplog.text


def test_cloud_storage_is_read_in_chunks_and_compressed(gcs):
    contents = b"id,prompt\n" + b'1,"two\nlines"\n' * 6
    storage.write(f"{gcs}/a.csv", contents)
    storage.write(f"{gcs}/b.csv.zst", pa.compress(contents, "zstd", asbytes=True))
    assert values(rows_in(chunked_blocks(FileSource(gcs), 40))) == [{"id": "1", "prompt": "two\nlines"}] * 12


def test_a_launch_opens_no_more_than_64_files(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.jsonl").write_text('{"prompt": "a"}')
    with mock.patch.object(storage, "open", wraps=storage.open) as opened:
        source = FileSource(str(tmp_path), wanted=["prompt"])
    assert len({call.args[0] for call in opened.call_args_list}) <= 64
    assert len(rows_of(source)) == 200
