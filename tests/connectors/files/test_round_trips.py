"""Tables that other libraries write come back the same, however the file is split."""

import csv
import io
import json
from unittest import mock

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_llm.connectors.files import FileSource, chunks, records
from tests.connectors.files.helpers import chunked_blocks, outcomes, skipped_in, values
from tests.connectors.support import rows_in

NAMES = ("id", "text", "note")
cells = st.text('ab é二",;|\t\n\\#{', max_size=8)
tables = st.lists(st.tuples(cells, cells), min_size=1, max_size=8).map(
    lambda rows: [dict(zip(NAMES, (str(number), *row), strict=True)) for number, row in enumerate(rows)]
)
sizes = st.sampled_from([4, 12, 40])
delimiters = st.sampled_from(",;\t|")
line_ends = st.sampled_from(["\n", "\r\n"])
quotings = st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])


def pandas_csv(rows, path, draw):
    pd.DataFrame(rows).to_csv(
        path,
        sep=draw(delimiters),
        index=draw(st.booleans()),
        quoting=draw(quotings),
        lineterminator=draw(line_ends),
        encoding=draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])),
        compression=draw(st.sampled_from([None, None, "gzip", "bz2"])),
    )


def polars_csv(rows, path, draw):
    pl.DataFrame(rows).write_csv(
        path,
        separator=draw(delimiters),
        quote_style=draw(st.sampled_from(["necessary", "always", "non_numeric"])),
        line_terminator=draw(line_ends),
        include_bom=draw(st.booleans()),
    )


def arrow_csv(rows, path, draw):
    style = draw(st.sampled_from(["needed", "all_valid"]))
    options = pyarrow.csv.WriteOptions(delimiter=draw(delimiters), quoting_style=style)
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), path, options)


def standard_csv(rows, path, draw):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, NAMES, delimiter=draw(delimiters), quoting=draw(quotings))
        writer.writeheader()
        writer.writerows(rows)


def pandas_json(rows, path, draw):
    layouts = [{"orient": "records", "lines": True}, {"orient": "records", "indent": 2}, {"orient": "table"}]
    pd.DataFrame(rows).to_json(path, force_ascii=draw(st.booleans()), **draw(st.sampled_from(layouts)))


def polars_json(rows, path, draw):
    getattr(pl.DataFrame(rows), draw(st.sampled_from(["write_json", "write_ndjson"])))(path)


@pytest.mark.parametrize("write", [pandas_csv, polars_csv, arrow_csv, standard_csv, pandas_json, polars_json])
@settings(max_examples=40)
@given(rows=tables, size=sizes, data=st.data())
def test_written_rows_are_read_back(tmp_path_factory, write, rows, size, data):
    path = tmp_path_factory.mktemp("table") / f"in.{write.__name__.partition('_')[2]}"
    write(rows, path, data.draw)
    source = FileSource(str(path), wanted=["text"])
    for blocks in (source.blocks(), chunked_blocks(source, size)):
        assert [{name: row[name] for name in NAMES} for row in values(rows_in(blocks))] == rows


@settings(max_examples=40)
@given(
    texts=st.lists(st.sampled_from(["", "Text", "text", "a, b", "Text, too", 'a "b"\nc', "1"]), min_size=1)
)
def test_one_column_from_pandas_keeps_every_row(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("table") / "in.csv"
    for index in (True, False):
        pd.DataFrame({"text": texts}).to_csv(path, index=index)
        assert [
            row["text"] for row in values(rows_in(FileSource(str(path), wanted=["text"]).blocks()))
        ] == texts


@settings(max_examples=150)
@given(
    body=st.lists(st.sampled_from([*'aソ",\t\n\n\r 1', '"\n', '{"a": 1}\n', "a,b\n"]), max_size=30),
    head=st.sampled_from([("csv", "a,b\n"), ("csv", "Title\n\na,b\n"), ("tsv", "a\tb\n"), ("txt", "a\n")]),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp932"]),
    size=sizes,
    row_limit=st.sampled_from([12, 1000]),
)
def test_any_text_gives_the_same_rows_and_errors_however_it_is_split(
    tmp_path_factory, body, head, encoding, size, row_limit
):
    path = tmp_path_factory.mktemp("text") / f"in.{head[0]}"
    path.write_bytes("".join([head[1], *body]).encode(encoding))
    with mock.patch.object(records, "MAX_ROW_BYTES", row_limit):
        source = FileSource(str(path), wanted=["a", "b"], encoding=encoding)
        whole, split = list(source.blocks()), list(chunked_blocks(source, size))
    assert (outcomes(rows_in(split)), skipped_in(split)) == (outcomes(rows_in(whole)), skipped_in(whole))


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_stitching_does_not_read_the_file(tmp_path, monkeypatch, name):
    """These cells start and end a line with their quotes, so a chunk's text alone cannot tell its rows."""
    rows = [{"id": str(number), "text": "\nDear all\n"} for number in range(200)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    (tmp_path / name).write_text(text.getvalue() if name == "in.csv" else "\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    source = FileSource(str(tmp_path / name))
    [file] = source._listing.files()
    counted = list(map(chunks.count, source._reader.chunks(file)))
    with mock.patch("beam_llm.core.storage.open", side_effect=AssertionError):
        spans = list(chunks.stitch(counted))
    assert len(spans) > 30
    assert values(rows_in(block for span in spans for block in source.read_split((file, span)))) == rows
