import datetime as dt
import json
import math
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_llm.core.arrow import dump_json, fit_arrow, load_json, to_batch, to_values

EVERY_TYPE = {
    "text": (pa.string(), "naïve 🙂"),
    "big": (pa.int64(), 2**63 - 1),
    "float": (pa.float64(), -math.inf),
    "flag": (pa.bool_(), True),
    "bytes": (pa.binary(), b"\x00\xff"),
    "decimal": (pa.decimal128(38, 9), Decimal("12345678901234567890.000000001")),
    "moment": (pa.timestamp("us", "Asia/Tokyo"), dt.datetime(2024, 2, 29, 1, 2, 3, 4, dt.UTC)),
    "wall": (pa.timestamp("us"), dt.datetime(2024, 2, 29, 1, 2, 3)),
    "date": (pa.date32(), dt.date(1, 1, 1)),
    "time": (pa.time64("us"), dt.time(23, 59, 59, 999999)),
    "nothing": (pa.null(), None),
    "list": (pa.list_(pa.int64()), [1, None]),
    "map": (pa.map_(pa.string(), pa.int64()), [("a", 1)]),
    "struct": (pa.struct([("a", pa.list_(pa.date32()))]), {"a": [dt.date(2024, 1, 2)]}),
    "json": (pa.json_(), {"a": [1, "x", 10**30]}),
    "deep_json": (
        pa.struct([("l", pa.list_(pa.json_())), ("m", pa.map_(pa.string(), pa.json_()))]),
        {"l": ["1", 1, None], "m": [("k", [True])]},
    ),
}
SCHEMA = pa.schema({name: type_ for name, (type_, _) in EVERY_TYPE.items()})
ROWS = [{name: value for name, (_, value) in EVERY_TYPE.items()}, dict.fromkeys(EVERY_TYPE)]

texts = st.text(st.characters(exclude_categories=["Cs"]) | st.just("\ud800"))
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def test_every_type_fits_and_comes_back_unchanged():
    assert [fit_arrow(dict(row), SCHEMA) for row in ROWS] == [{}, {}]
    batch = to_batch(ROWS, SCHEMA)
    assert batch.schema == SCHEMA
    assert to_values(batch) == ROWS


def test_nan_is_not_null():
    [row] = to_values(to_batch([{"x": math.nan}], pa.schema({"x": pa.float64()})))
    assert math.isnan(row["x"])


@given(json_values)
def test_json_values_come_back_unchanged(value):
    assert repr(to_values(to_batch([{"x": value}], pa.schema({"x": pa.json_()})))) == repr([{"x": value}])


@pytest.mark.parametrize("number", [2**64, -(2**63) - 1, 98765432109876543210])
def test_long_integers_do_not_become_floats(number):
    assert repr(load_json(dump_json([number]))) == repr([number])


def test_json_has_text_for_what_it_lacks():
    value = [math.nan, -math.inf, b"\xff", Decimal("1E-8"), dt.date(2024, 1, 2)]
    assert json.loads(dump_json(value)) == ["NaN", "-Infinity", "/w==", "0.00000001", "2024-01-02"]


@pytest.mark.parametrize(
    ("type_", "value", "reason"),
    [
        (pa.string(), "a\ud800", "lone surrogate"),
        (pa.struct([("a", pa.list_(pa.string()))]), {"a": ["\ud800"]}, "lone surrogate"),
        (pa.map_(pa.string(), pa.int64()), {"\ud800": 1}, "lone surrogate"),
        (pa.int64(), 2**63, "too large"),
        (pa.int64(), 1.5, "float cannot be stored as int64"),
        (pa.struct({"a": pa.list_(pa.int8())}), {"a": [1, 1.5]}, "a[1]: a value of type float"),
        (pa.map_(pa.string(), pa.int8()), [(None, 1)], "key cannot be null"),
        (pa.list_(pa.int8(), 2), [1], "expected 2 items"),
        (pa.list_(pa.int8(), 2), [1, 1.5], "float cannot be stored"),
        (pa.list_(pa.string()), "ab", "str cannot be stored"),
        (pa.decimal128(5, 2), Decimal("1.234"), "data loss"),
    ],
)
def test_a_value_that_does_not_fit_becomes_null_alone(type_, value, reason):
    values = {"x": value, "y": "kept"}
    reasons = fit_arrow(values, pa.schema({"x": type_, "y": pa.string()}))
    assert values == {"x": None, "y": "kept"}
    assert list(reasons) == ["x"]
    assert reason.encode() in reasons["x"].encode()
