import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from beam_llm.connectors.memory import MemorySource
from beam_llm.core.arrow import to_batch
from beam_llm.core.errors import ConfigurationError
from tests.connectors.support import rows_in
from tests.core.test_arrow import ROWS, SCHEMA
from tests.support.pipelines import collect

PLAIN = [{"id": 1, "prompt": "a", "day": dt.date(2024, 1, 2)}, {"id": 2, "prompt": None, "day": None}]


class SparkLike:
    def toArrow(self):
        return pa.Table.from_pylist(PLAIN)


def read(source, limit=None):
    return [row.values for row in rows_in(collect(lambda p: p | source.read(limit), workers=2))]


@pytest.mark.parametrize(
    "table",
    [
        PLAIN,
        [row | {"id": np.int64(row["id"])} for row in PLAIN],
        pa.Table.from_pylist(PLAIN).to_reader(),
        pd.DataFrame(PLAIN, index=[7, 3]),
        pd.DataFrame(PLAIN).set_index("id"),
        pl.DataFrame(PLAIN).with_columns(pl.col("prompt").cast(pl.Categorical)),
        SparkLike(),
    ],
)
def test_every_kind_of_table_gives_the_same_rows(table):
    source = MemorySource(table)
    assert source.schema == pa.schema({"id": pa.int64(), "prompt": pa.string(), "day": pa.date32()})
    assert repr(sorted(read(source), key=lambda row: row["id"])) == repr(PLAIN)


def test_every_type_is_unchanged():
    assert read(MemorySource(to_batch(ROWS[:1], SCHEMA))) == ROWS[:1]


@pytest.mark.parametrize("kind", [list, pd.DataFrame])
def test_values_that_arrow_cannot_hold_reach_the_job(kind):
    rows = [{"prompt": 1}, {"prompt": "\ud800"}]
    source = MemorySource(kind(rows))
    assert source.schema == pa.schema({"prompt": pa.json_()})
    assert sorted(read(source), key=repr, reverse=True) == rows


def test_limit_takes_the_first_rows_and_an_empty_table_has_none():
    table = pa.table({"n": range(3000)})
    assert sorted(row["n"] for row in read(MemorySource(table), 1030)) == list(range(1030))
    assert read(MemorySource(table.slice(0, 0))) == []


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (42, "not a table"),
        (pl.DataFrame(PLAIN).lazy(), "Collect a lazy one"),
        (pd.Series(["a"]), "to_frame"),
        (pd.DataFrame({("a", "b"): [1]}), "several levels"),
        (["a prompt"], "row 1 .* is not a dict"),
        ([{"a": dt.date(2024, 1, 2)}, {"a": "x"}], '"a" .* has no single type'),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), 'several columns called "a"'),
    ],
)
def test_what_is_not_a_table_is_refused(table, message):
    with pytest.raises(ConfigurationError, match=message):
        MemorySource(table)
