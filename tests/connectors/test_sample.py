import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_llm.connectors import sample
from beam_llm.connectors.files import FileSource, chunks
from beam_llm.connectors.memory import MemorySource
from beam_llm.core.options import InputOptions
from tests.support.jobs import write_jsonl

ROWS = 60_000


def numbers(source, count, limit=None):
    blocks = sample.SampledSource(source, InputOptions.parse(sample=count)).blocks(limit)
    return [number for block in blocks for number in block.column("n")]


def table(rows=ROWS):
    return pa.table({"n": range(rows)})


@pytest.fixture(params=["memory", "one row group", "row groups", "a large text file"])
def source(request, tmp_path, monkeypatch):
    if request.param == "memory":
        return MemorySource(table())
    if "text" in request.param:
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
        path = write_jsonl(tmp_path / "in.jsonl", table().to_pylist())
        return FileSource(str(path), schema=table().schema)
    size = ROWS if request.param == "one row group" else 5000
    pq.write_table(table(), tmp_path / "in.parquet", row_group_size=size)
    return FileSource(str(tmp_path / "in.parquet"))


def test_a_sample_is_distinct_rows_in_order_from_across_the_input_and_the_same_each_time(source):
    few, more = numbers(source, 5), numbers(source, 100)

    assert len(few) == 5 and set(few) < set(more)
    assert more == sorted(set(more)) and len(more) == 100
    assert {4 * number // ROWS for number in more} == {0, 1, 2, 3}


def test_a_large_sample_gives_every_row_the_same_chance():
    tenths = [10 * number // ROWS for number in numbers(MemorySource(table()), 5000)]

    assert len(tenths) == 5000
    assert [tenths.count(tenth) for tenth in range(10)] == pytest.approx([500] * 10, rel=0.15)


@pytest.mark.parametrize(
    ("rows", "count", "limit", "wanted"), [(3, 5, None, 3), (0, 5, None, 0), (99, 5, 8, 5)]
)
def test_it_takes_no_more_than_there_is_or_the_limit_leaves(rows, count, limit, wanted):
    picked = numbers(MemorySource(table(rows)), count, limit)

    assert len(set(picked)) == wanted and set(picked) <= set(range(limit or rows))


def test_a_small_sample_reads_a_part_of_the_input_unless_that_is_too_little(tmp_path, monkeypatch):
    for number in range(400):
        write_jsonl(tmp_path / f"{number:03}.jsonl", [{"n": number}] * (number % 10 == 0))
    source, read = FileSource(str(tmp_path), schema=table().schema), []
    monkeypatch.setattr(sample, "_BLOCKS_A_SECTION", 1)
    monkeypatch.setattr(
        source, "blocks", lambda limit, whole=source.blocks: read.append(limit) or whole(limit)
    )

    assert len(numbers(source, 5)) == 5 and read == []
    assert numbers(source, 40) == list(range(0, 400, 10)) and read == [None]
