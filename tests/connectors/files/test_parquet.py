import decimal
import random
import subprocess
import sys
import threading

import deltalake
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests

from beam_llm.connectors.delta import DeltaSource
from beam_llm.connectors.files import FileSource, parquet
from beam_llm.connectors.memory import MemorySource
from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from tests.connectors.files.helpers import rows_of, values
from tests.connectors.support import as_on_a_worker


def shards(folder, *columns, **options):
    for number, column in enumerate(columns):
        pq.write_table(pa.table({"ref": column}), folder / f"{number}.parquet", **options)
    return str(folder)


def random_table(rows):
    chance = random.Random(0)
    texts = {name: [chance.randbytes(100).hex() for _ in range(rows)] for name in ("prompt", "note")}
    return pa.table({"id": range(rows), **texts})


def upload(path, table, **options):
    with storage.create(path) as stream:
        pq.write_table(table, stream, **options)
    return storage.stat(path).size


@pytest.fixture
def downloads(monkeypatch):
    """The size of each object's part that the emulator has sent to Google's client."""
    sizes, send = [], requests.Session.send

    def counted(session, request, **options):
        response = send(session, request, **options)
        if "alt=media" in request.url:
            sizes.append(int(response.headers["Content-Length"]))
        return response

    monkeypatch.setattr(requests.Session, "send", counted)
    return sizes


def read_on_workers(source):
    splits = map(as_on_a_worker, source.splits(None))
    return [n for split in splits for block in source.read_split(split) for n in block.column("id")]


def test_files_share_their_columns(tmp_path):
    pq.write_table(pa.table({"n": pa.array(range(5), pa.int32())}), tmp_path / "a.parquet", row_group_size=2)
    second = pa.table({"tag": pa.array(["x", "y"]).dictionary_encode(), "n": [5, 6]})
    pq.write_table(second, tmp_path / "b.parquet")
    source = FileSource(str(tmp_path / "*.parquet"))

    assert source.schema == pa.schema({"n": pa.int64(), "tag": pa.string()})
    assert values(rows_of(source, 6)) == [{"n": n, "tag": "x" if n == 5 else None} for n in range(6)]


def test_a_file_spreads_over_workers_by_row_group(tmp_path):
    pq.write_table(random_table(4000), tmp_path / "in.parquet", row_group_size=1000)
    source = FileSource(str(tmp_path))

    assert [len(list(source.splits(limit))) for limit in (None, 1001)] == [4, 2]
    assert [row["id"] for row in values(rows_of(source, 1001))] == list(range(1001))


def test_a_value_beyond_python_fails_only_its_row(tmp_path):
    table = pa.table({"n": [1, 2], "at": pa.array([None, 2**62], pa.timestamp("us"))})
    pq.write_table(table, tmp_path / "in.parquet")
    good, bad = rows_of(FileSource(str(tmp_path / "in.parquet")))

    assert (good.error, bad.values) == (None, {"n": 2, "at": None})
    assert 'row 2: "at" cannot be read' in bad.error.message


def test_spark_timestamps_keep_their_year(tmp_path):
    end = pa.array([253_402_214_400_000_000], pa.timestamp("us"))
    source = FileSource(shards(tmp_path, end, use_deprecated_int96_timestamps=True, store_schema=False))

    assert values(rows_of(as_on_a_worker(source)))[0]["ref"].year == 9999


@pytest.mark.parametrize("total", [0, 2, 9])
def test_rows_are_counted_by_row_group_whatever_the_footers_total(tmp_path, total):
    shards(tmp_path, list("abc"))
    path = tmp_path / "0.parquet"
    # Thrift: a zigzag integer field, then the start of a list of one row group.
    path.write_bytes(path.read_bytes().replace(b"\x16\x06\x19\x1c\x19", b"\x16%c\x19\x1c\x19" % (2 * total)))
    assert pq.read_metadata(path).num_rows == total

    assert [row["ref"] for row in values(rows_of(FileSource(str(path))))] == list("abc")


@pytest.mark.parametrize("data", [b"", b"PAR1", b"PAR1abcd\xff\xff\xff\x7fPAR1", b"PAR1abcd\x04\0\0\0PAR1"])
def test_a_damaged_footer_is_refused(tmp_path, data):
    (tmp_path / "in.parquet").write_bytes(data)

    with pytest.raises(ConfigurationError, match="not a whole Parquet file"):
        FileSource(str(tmp_path / "in.parquet"))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (([2**53], [0.5, None]), [2**53, 0.5, None]),
        (([decimal.Decimal("1.50")], [0.25]), [1.5, 0.25]),
        ((pa.nulls(1), ["a"]), [None, "a"]),
        (([{"a": 1}], [{"b": "x"}]), [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
    ],
)
def test_shards_whose_types_differ_keep_their_values(tmp_path, columns, expected):
    assert [row["ref"] for row in values(rows_of(FileSource(shards(tmp_path, *columns))))] == expected


@pytest.mark.parametrize(
    "columns",
    [([1, 2**53 + 1], [7.0]), ([7.0], [-(2**60) - 1]), (pa.array([2**63], pa.uint64()), [-1]), ([1], ["a"])],
)
def test_shards_that_no_one_type_holds_are_refused_at_launch(tmp_path, columns):
    with pytest.raises(ConfigurationError, match=r"\bref\b"):
        FileSource(shards(tmp_path, *columns))


@pytest.mark.parametrize(
    "columns",
    [
        ([2**53 + 1], [7.0]),
        ([[2**53 + 1]], [[7.0]]),
        ([decimal.Decimal("12345678901234567.89")], [7.0]),
        (pa.array([253_402_214_400_000_000], pa.timestamp("us")), pa.array([1], pa.timestamp("ns"))),
    ],
)
def test_without_statistics_they_are_refused_as_they_are_read(tmp_path, columns):
    source = FileSource(shards(tmp_path, *columns, write_statistics=False))

    with pytest.raises(ConfigurationError, match=r'column "ref" is .* in .*0\.parquet'):
        rows_of(source)


def test_periods_and_intervals_are_text_as_pandas_prints_them(tmp_path):
    frame = pd.DataFrame({"span": pd.arrays.IntervalArray.from_tuples([(0.5, 5), None], "left")})
    frame["month"] = pd.array(["2024-03", None], "period[M]")
    frame["quarter"] = pd.array(["2024Q1", "1969Q4"], "period[Q-JUN]")
    frame.to_parquet(tmp_path / "in.parquet")
    expected = [
        {"span": "[0.5, 5.0)", "month": "2024-03", "quarter": "2024Q1"},
        {"span": None, "month": None, "quarter": "1969Q4"},
    ]
    # In a process of its own, since writing the file has registered pandas' types in this one.
    code = "import sys; from beam_llm.connectors.files import FileSource as S\n"
    code += "print(next(S(sys.argv[1]).blocks()).values())"

    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == f"{expected}\n"
    assert values(rows_of(FileSource(str(tmp_path)))) == values(rows_of(MemorySource(frame))) == expected
    binned = MemorySource(pd.DataFrame({"age": pd.cut([30], [0, 18, 65])}))
    assert values(rows_of(binned)) == [{"age": "(18, 65]"}]


@pytest.mark.parametrize(("files", "rows", "group_rows"), [(6, 100, 100), (1, 4000, 50), (1, 4000, 1000)])
def test_cloud_storage_sends_each_byte_about_once(gcs, downloads, files, rows, group_rows):
    table = random_table(rows)
    size = sum(upload(f"{gcs}/{n}.parquet", table, row_group_size=group_rows) for n in range(files))

    assert read_on_workers(FileSource(gcs)) == list(range(rows)) * files
    assert 0.9 * size < sum(downloads) < 1.2 * size
    assert len(downloads) <= 8 * files


def test_a_huge_row_group_is_fetched_in_parts(gcs, downloads, monkeypatch):
    monkeypatch.setattr(parquet, "_FETCH_BYTES", 256 << 10)
    size = upload(f"{gcs}/in.parquet", random_table(10_000), data_page_size=64 << 10, use_dictionary=False)

    assert read_on_workers(FileSource(gcs)) == list(range(10_000))
    assert 0.9 * size < sum(downloads) < 1.2 * size
    assert max(downloads) < size / 8


def test_a_delta_tables_files_are_fetched_once_too(gcs, downloads):
    deltalake.write_deltalake(
        gcs, random_table(400), writer_properties=deltalake.WriterProperties(max_row_group_size=100)
    )
    size = sum(file.size for file in storage.match(f"{gcs}/*.parquet"))

    assert read_on_workers(DeltaSource(gcs)) == list(range(400))
    assert 0.9 * size < sum(downloads) < 1.2 * size


def test_a_launch_fetches_the_footers_of_many_files_at_once(gcs, monkeypatch):
    for number in range(40):
        upload(f"{gcs}/{number}.parquet", pa.table({f"column_{number}": [1]}))
    all_started, inspect = threading.Barrier(40, timeout=120), parquet.inspect
    monkeypatch.setattr(parquet, "inspect", lambda file: (all_started.wait(), inspect(file))[1])

    assert len(FileSource(gcs).schema) == 40
