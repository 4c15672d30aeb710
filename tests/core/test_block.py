import pickle

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from beam_llm.core.block import Block
from beam_llm.core.row import Row

SCHEMA = pa.schema(
    {"text": pa.string(), "number": pa.float64(), "nested": pa.struct({"a": pa.int64(), "b": pa.int64()})}
)
VALUES = st.fixed_dictionaries(
    {
        "text": st.none() | st.sampled_from(["", "é", "\ud800"]),
        "number": st.none() | st.integers(0, 3) | st.floats(),
        "nested": st.none() | st.dictionaries(st.sampled_from("ab"), st.none() | st.integers()),
    }
)
TABLES = st.lists(VALUES.map(lambda row: {name: row[name] for name in SCHEMA.names}), min_size=1, max_size=5)


def shipped(block):
    return pickle.loads(pickle.dumps(block))


@given(TABLES, TABLES, st.sampled_from([SCHEMA, None]))
def test_values_come_out_of_a_shuffle_exactly_as_they_went_in(first, second, schema):
    blocks = [shipped(Block.from_rows(list(map(Row, table)), schema)) for table in (first, second)]
    backwards = range(len(first + second))[::-1]

    assert repr(shipped(Block.concat(blocks).take(backwards)).values()) == repr((first + second)[::-1])


def test_a_slice_is_pickled_without_the_rest_of_its_batch():
    blocks = list(Block.from_arrow(pa.record_batch({"big": [b"x" * 100_000] * 200}), "table"))

    assert sum(map(len, blocks)) == 200
    assert max(len(pickle.dumps(block)) for block in blocks) < 5 << 20


def test_arrow_columns_reach_a_writer_untouched():
    batch = pa.record_batch({"vector": pa.array([[1.5], None], pa.list_(pa.float32())), "id": [1, 2]})
    (block,) = Block.from_arrow(batch, "table")
    written = block.append_columns([pa.field("answer", pa.string())], [["a", None]]).to_arrow(batch.schema)

    assert written["vector"].values.buffers()[1].address == batch["vector"].values.buffers()[1].address
