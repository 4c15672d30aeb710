import gzip

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_llm.connectors.files import FileSource, text
from beam_llm.core.errors import ConfigurationError
from tests.connectors.files.helpers import outcomes, read, rows_of, values
from tests.connectors.support import rows_in
from tests.support.pipelines import collect


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_file_spreads_over_workers_and_keeps_its_line_numbers(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(text, "_PIECE_BYTES", (200, 200))
    lines = [f'{n},"two\nlines"\n' if n % 50 else f"{n}\n" for n in range(1, 151)]
    (tmp_path / "in.csv").write_bytes(pack(("id,prompt\n" + "".join(lines)).encode()))
    source = FileSource(str(tmp_path / "in.csv"))
    assert len(list(source.splits(None))) > 8
    rows = rows_in(collect(lambda p: p | source.read(), workers=4))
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


def test_parquet_files_share_their_columns_and_split_by_row_group(tmp_path):
    pq.write_table(pa.table({"n": pa.array(range(5), pa.int32())}), tmp_path / "a.parquet", row_group_size=2)
    second = pa.table({"tag": pa.array(["x", "y"]).dictionary_encode(), "n": [5, 6]})
    pq.write_table(second, tmp_path / "b.parquet")
    source = FileSource(str(tmp_path / "*.parquet"))
    assert source.schema == pa.schema({"n": pa.int64(), "tag": pa.string()})
    assert len(list(source.splits(None))) == 4
    assert values(rows_of(source, 6)) == [{"n": n, "tag": "x" if n == 5 else None} for n in range(6)]


def test_a_value_beyond_python_fails_only_its_row(tmp_path):
    table = pa.table({"n": [1, 2], "at": pa.array([None, 2**62], pa.timestamp("us"))})
    pq.write_table(table, tmp_path / "in.parquet")
    good, bad = rows_of(FileSource(str(tmp_path / "in.parquet")))
    assert (good.error, bad.values) == (None, {"n": 2, "at": None})
    assert 'row 2: "at" cannot be read' in bad.error.message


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
    with pytest.raises(ConfigurationError, match="neither a local path nor gs://"):
        FileSource("s3://bucket/in.csv")


def test_a_delta_table_is_not_read_as_its_files(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"n": [1]}))
    with pytest.raises(ConfigurationError, match="Read it as delta:"):
        FileSource(str(tmp_path))
