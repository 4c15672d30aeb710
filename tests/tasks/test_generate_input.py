"""What `Generate` checks in its input, how it names rows, and the schema of its output."""

import collections
import dataclasses
import datetime
import fractions
import hashlib
import math
import os
import pathlib
import subprocess
import sys
import typing

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import beam_llm
from beam_llm import ConfigurationError
from beam_llm.core.hashing import content_hash
from tests.support.jobs import codes, read_delta
from tests.support.pipelines import collect, local_pipeline
from tests.support.stand_in import MODEL, answer_to


class Ticket(typing.NamedTuple):
    text: str


@dataclasses.dataclass
class Box:
    content: typing.Any


class Opaque:
    def __init__(self, content):
        self.content, self.itself = content, self


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_column": "txet"},
        {"prompt_template": "{{ txet }}"},
        {"prompt_template": "Say {{ txet | default('') }}"},
        {"prompt_template": "{{ other }}", "keep_columns": "txet"},
    ],
)
def test_a_misspelt_column_fails_the_pipeline_before_any_request(generate, server, options):
    with pytest.raises(Exception, match=r'column "txet" is not in .* Did you mean "text"\?'):
        generate([{"text": "a", "other": "b"}], **options)
    assert server.requests == []


@pytest.mark.parametrize(
    "to_rows", [beam.Select(text=str), beam.Map(Ticket).with_output_types(Ticket)], ids=["row", "tuple"]
)
def test_a_typed_collection_is_checked_as_the_pipeline_is_built(server, to_rows):
    rows = local_pipeline() | beam.Create(["a"]) | to_rows

    with pytest.raises(ConfigurationError, match='Did you mean "text"'):
        _ = rows | beam_llm.Generate(MODEL, endpoint=server.url, prompt_column="txet")


def test_a_column_may_be_absent_from_some_rows_or_have_a_default(generate):
    rows = generate([{"id": 1, "text": "a"}, {"id": 2, "txet": "b"}], prompt_template="{{ text }}{{ x | d }}")

    assert codes(rows, "id") == {1: None, 2: "invalid_input"}
    assert any('Did you mean "txet"?' in str(row["model_output_error"]) for row in rows)
    assert generate([], prompt_column="text") == []


def test_nan_is_null_where_it_is_read_and_is_otherwise_carried(generate, server):
    missing = [math.nan, np.float32("nan"), pd.NA, pd.NaT]
    rows = [{"id": at, "text": text, "score": math.nan} for at, text in enumerate([1.5, *missing])]
    answered = generate(rows, prompt_template="Say {{ text }}")

    assert codes(answered, "id") == {0: None, **dict.fromkeys(range(1, 5), "invalid_input")}
    assert server.prompts == ["Say 1.5"]
    assert all(math.isnan(row["score"]) for row in answered)


@pytest.mark.parametrize("formatter", [None, lambda row, response: response.text])
def test_its_output_schema_suits_write_to_delta(server, tmp_path, formatter):
    step = beam_llm.Generate(MODEL, endpoint=server.url, output_formatter=formatter)
    write = beam_llm.WriteToDelta(tmp_path, step.output_schema("id bigint, prompt string"))
    collect(lambda p: p | beam.Create([{"id": 1, "prompt": "a"}, {"id": 2, "prompt": None}]) | step | write)

    assert {row["id"]: row["model_output"] for row in read_delta(tmp_path)} == {1: answer_to("a"), 2: None}
    with pytest.raises(ConfigurationError, match='Did you mean "promt"'):
        step.output_schema(pa.schema({"promt": pa.string()}))


def test_objects_and_arrays_get_their_row_ids_from_their_content(generate):
    def ids():
        arrays = [np.zeros(5000), np.zeros(5000)]
        arrays[1][2500] = 1
        wrappers = (lambda each: each, lambda each: {"in": [each]}, Box, Opaque, pd.Series)
        values = [*(wrap(array) for wrap in wrappers for array in arrays), np.array([1 + 1e-12]), np.ones(1)]
        rows = generate([{"prompt": "a", "value": value} for value in values])
        return sorted(row["model_output_row_id"] for row in rows)

    first = ids()
    assert first == ids()
    assert {row_id[-2:] for row_id in first} == {"-0"}


def test_a_set_of_texts_has_one_hash_in_every_process():
    code = "from beam_llm.core.hashing import content_hash; print(content_hash({'tags': set('abcdefgh')}))"
    environments = [{**os.environ, "PYTHONHASHSEED": seed} for seed in "12"]

    assert len({subprocess.check_output([sys.executable, "-c", code], env=env) for env in environments}) == 1


@pytest.mark.parametrize(
    "value",
    [
        *([1, (2.5, None), {"a": b"b"}], {3, 1}, {"a"}, range(3), bytearray(b"a"), fractions.Fraction(1, 3)),
        *(Ticket("a"), Box([1]), pathlib.PurePosixPath("a"), collections.defaultdict(list, a=[1])),
        *(np.float32(1.5), [datetime.time(1)], pa.scalar((1, 2, 3), pa.month_day_nano_interval()).as_py()),
        *(pa.scalar(1, kind).as_py() for kind in (pa.timestamp("ns", "Europe/Oslo"), pa.duration("ns"))),
    ],
    ids=repr,
)
def test_the_values_of_python_and_pyarrow_keep_their_ids(value):
    released = hashlib.blake2b(ascii([[("value", value)]]).encode(), digest_size=16).hexdigest()

    assert content_hash({"value": value}) == released
