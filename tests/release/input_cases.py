"""A job's inputs. The release stored a checkpoint and the output rows for each case.

Most cases sample, since a sampled request's fingerprint covers the whole row as well as its prompt.
Each function writes its input into a folder, and gives the job's options.
"""

import datetime
import decimal
import math

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import write_deltalake

import beam_llm
from tests.release.server import MODEL

DAY = datetime.date(2024, 2, 29)
MOMENT = datetime.datetime(2024, 2, 29, 1, 2, 3, 456789)
PRICE = decimal.Decimal("1.50")
JSON_LINES = r"""{"text": "int", "score": 1, "meta": {"a": 1}, "list": [1, 2.5]}
{"text": "float", "score": 2.0, "meta": {"b": "x"}, "list": []}
{"meta": {"b": null, "a": 2}, "score": 1e-7, "text": "key order"}
{"text": "exact", "score": 9007199254740993, "meta": {}, "id": 9223372036854775807}
{"text": "big", "score": -0.0, "big": 123456789012345678901234567890, "mixed": "1"}
{"text": "mixed", "score": 0.1, "big": 1, "mixed": {"k": [true, null]}}
{"text": "not a number", "score": 3, "ratio": NaN}
{"text": "infinite", "score": 3, "ratio": -Infinity}
{"text": "surrogate", "score": 4, "note": "a\ud800b"}
{"text": "sent \ud800", "score": 4}
{"text": "é 二 \ud83d\ude00 \u0000", "score": 5, "note": "2024-02-29T01:02:03Z"}
{"text": "twice", "score": 6}
{"text": "twice", "score": 6, "note": null}

{"text": null, "score": 7}
{"text": oops
[1, 2]
"""
CSV = (
    "\ufeffid,text, note \r\n"
    "007,plain,1.0\r\n"
    '2,"a, b and ""c""",\r\n'
    '3,"two\r\nlines", padded \r\n'
    "4,é 二,NULL\r\n"
    "5,twice,true\r\n"
    "5,twice,true\r\n"
    "6,too,many,cells\r\n"
)


def _file(path, text):
    path.write_bytes(text.encode())
    return str(path)


def json_lines(folder):
    return {
        "input_source": _file(folder / "in.jsonl", JSON_LINES),
        "prompt_template": 'Q: {{ text }} {{ score }} {{ meta | default("") }} {{ list | default("") }}',
    }


def csv(folder):
    return {"input_source": _file(folder / "in.csv", CSV), "prompt_template": "Q: {{ id }} {{ text }}"}


def csv_with_schema_and_key(folder):
    text = "id;day;price;text\n007;2024-02-29;1.5;one\n8;;;two\n9;;;same key\n9;;;same key too\n"
    return {
        "input_source": _file(folder / "in.csv", text),
        "input_schema": "id int, day date, price decimal(5,2), text string",
        "prompt_template": "Q: {{ id }} {{ text }}",
        "pk_column": "id",
    }


def text(folder):
    return {"input_source": _file(folder / "in.txt", "Q: one\n  Q: padded \r\n\nQ: é 二\nQ: one")}


def parquet(folder):
    columns = {
        "text": pa.array(["full", "nulls"]),
        "int8": pa.array([-1, None], pa.int8()),
        "uint64": pa.array([2**64 - 1, None], pa.uint64()),
        "float32": pa.array([0.1, None], pa.float32()),
        "float64": pa.array([1.0, math.nan]),
        "flag": pa.array([True, None]),
        "price": pa.array([PRICE, None], pa.decimal128(9, 2)),
        "day": pa.array([DAY, None]),
        "time": pa.array([MOMENT.time(), None]),
        "naive": pa.array([MOMENT, None]),
        "utc": pa.array([MOMENT, None], pa.timestamp("us", "UTC")),
        "zoned": pa.array([1_700_000_000_123, None], pa.timestamp("ms", "Europe/Paris")),
        "nanoseconds": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns")),
        "span": pa.array([datetime.timedelta(seconds=1.5), None]),
        "bytes": pa.array([b"\x00\xff", None]),
        "large": pa.array(["é", None], pa.large_string()),
        "category": pa.array(["red", None]).dictionary_encode(),
        "list": pa.array([[1, None], []]),
        "vector": pa.array([[0.5, 1.0], [0.0, 2.0]], pa.list_(pa.float32(), 2)),
        "struct": pa.array([{"z": 1, "a": ["x"]}, {"z": None, "a": None}]),
        "map": pa.array([[("b", 1), ("a", 2)], None], pa.map_(pa.string(), pa.int64())),
        "null": pa.nulls(2),
    }
    pq.write_table(pa.table(columns), folder / "in.parquet")
    printed = " ".join(
        f'{{{{ {name} | default("") }}}}' for name in ("float32", "flag", "price", "day", "utc", "list")
    )
    return {"input_source": str(folder / "in.parquet"), "prompt_template": f"Q: {{{{ text }}}} {printed}"}


def parquet_in_named_folders(folder):
    for language in ("en", "fr"):
        (folder / f"in/lang={language}").mkdir(parents=True)
        table = pa.table({"prompt": [f"Q: {language}"], "size": [1]})
        pq.write_table(table, folder / f"in/lang={language}/part.parquet")
    return {"input_source": f"{folder}/in/*/*.parquet", "keep_columns": ["prompt"]}


def partitioned_delta(folder):
    columns = {
        "team": ["a b", "a b", None],
        "prompt": ["Q: one", "Q: two", "Q: three"],
        "day": [DAY, DAY, DAY.replace(day=1)],
        "shard": pa.array([1, 2, None], pa.int32()),
        "moment": pa.array([MOMENT, None, None], pa.timestamp("us", "UTC")),
        "price": pa.array([PRICE, None, None], pa.decimal128(9, 2)),
        "struct": [{"z": 1.0, "a": ["x"]}, {"z": None, "a": []}, None],
    }
    write_deltalake(folder / "in", pa.table(columns), partition_by=["team", "day", "shard"])
    return {"input_source": f"delta:{folder}/in"}


def dicts(folder):
    rows = [
        {"prompt": "Q: one", "score": 1, "meta": {"a": 1}, "day": DAY, "price": PRICE, "pair": (1, 2)},
        {"prompt": "Q: two", "score": 2.5, "meta": {"b": "x"}, "price": decimal.Decimal("10.125")},
        {"prompt": "Q: three", "big": 2**70, "bytes": b"\xff", "ratio": math.nan},
    ]
    return {"input_source": rows}


def pandas(folder):
    columns = {
        "prompt": ["Q: one", "Q: two"],
        "score": [1.0, math.nan],
        "count": pd.array([1, None], dtype="Int64"),
        "category": pd.Categorical(["red", "blue"]),
        "moment": pd.Series([MOMENT, None], dtype="datetime64[ns]").array,
        "tags": [["a"], []],
    }
    return {"input_source": pd.DataFrame(columns, index=pd.Index([10, 20], name="ticket"))}


def greedy_arrow_table(folder):
    columns = {
        "prompt": ["Q: one", "Q: one", "Q: two", "Q: long"],
        "params": [None, None, {"max_new_tokens": 9, "temperature": None}, {"max_new_tokens": 8}],
        "size": pa.array([1, 2, 3, 4], pa.uint8()),
    }
    return {"input_source": pa.table(columns), "params_column": "params", "temperature": 0}


INPUT_CASES = [
    *(json_lines, csv, csv_with_schema_and_key, text, parquet, parquet_in_named_folders),
    *(partitioned_delta, dicts, pandas, greedy_arrow_table),
]


def run_case(case, folder, server, **more):
    """The report of the case's job, whose checkpoint is `folder/checkpoint`."""
    options = {"temperature": 0.7, "max_error_rate": 1, **case(folder), **more}
    return beam_llm.run_inference(
        model_name=MODEL,
        output_table=str(folder / "out.jsonl"),
        endpoint=server.url,
        checkpoint_path=str(folder / "checkpoint"),
        **options,
    ).get_result()
