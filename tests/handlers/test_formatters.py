import dataclasses
import functools
import inspect
import math
import pickle

import pyarrow as pa
import pytest

from beam_llm.core.errors import ConfigurationError, EngineError, RowError
from beam_llm.core.response import Response
from beam_llm.core.stream import Chunk
from beam_llm.tasks.formatters import load_formatter, output_formatter

LOGPROBS = {"tokens": ["yes"], "token_logprobs": [math.log(0.5)]}
RESPONSE = Response({"choices": [{"text": "yes", "logprobs": LOGPROBS}]})
FILE = """
from beam_llm.tasks.formatters import output_formatter

@output_formatter(schema="bigint")
def length(row, response):
    return len(response.text)

def plain(row, response):
    return row["missing"]
"""


@output_formatter(schema="struct<label:string,confidence:double>")
def with_confidence(row, response):
    """Adds the first token's probability."""
    return {"label": response.text, "confidence": math.exp(response.logprobs[0].logprob)}


def failure(formatter, response=RESPONSE):
    with pytest.raises(RowError) as caught:
        load_formatter(formatter).apply({}, response)
    assert caught.value.code == "formatter_failed"
    return caught.value.message


def test_a_decorated_function_is_a_formatter_and_stays_a_function():
    formatter = pickle.loads(pickle.dumps(load_formatter(with_confidence)))
    assert not formatter.stream
    assert formatter.arrow_type == pa.struct([("label", pa.string()), ("confidence", pa.float64())])
    assert (
        formatter.apply({}, RESPONSE) == with_confidence({}, RESPONSE) == {"label": "yes", "confidence": 0.5}
    )
    assert with_confidence.__doc__ == "Adds the first token's probability."


@pytest.mark.parametrize("decorate", [lambda f: f, output_formatter, output_formatter()])
def test_without_a_schema_any_value_passes(decorate):
    formatter = load_formatter(decorate(lambda row, response: (row["id"], response)))
    assert formatter.arrow_type is None
    assert formatter.apply({"id": 7}, RESPONSE) == (7, RESPONSE)


def test_the_result_becomes_plain_values():
    @dataclasses.dataclass
    class Result:
        words: tuple

    formatter = load_formatter(output_formatter(schema=Result)(lambda row, response: Result(("a",))))
    assert formatter.apply({}, RESPONSE) == {"words": ["a"]}


def test_a_partial_keeps_the_schema():
    scaled = output_formatter(schema="double")(lambda row, response, by=1: by)
    assert load_formatter(functools.partial(scaled, by=3)).arrow_type == pa.float64()


def test_a_formatter_cannot_change_the_row():
    row = {"tags": ["a"]}
    load_formatter(lambda row, response: row.pop("tags").append("b")).apply(row, RESPONSE)
    assert row == {"tags": ["a"]}


@pytest.mark.parametrize("suffix", ["", ":length"])
def test_a_file_gives_its_formatter(tmp_path, suffix):
    (tmp_path / "format.py").write_text(FILE)
    assert load_formatter(f"{tmp_path}/format.py{suffix}").apply({}, RESPONSE) == 3


def test_a_module_gives_its_formatter():
    assert load_formatter(f"{__name__}:with_confidence").identity == load_formatter(with_confidence).identity


def test_an_exception_names_the_users_line(tmp_path):
    (tmp_path / "format.py").write_text(FILE)
    assert failure(f"{tmp_path}/format.py:plain") == f"KeyError: 'missing' ({tmp_path}/format.py, line 9)"


def test_an_exception_in_a_library_names_the_users_line_too():
    line = inspect.currentframe().f_lineno + 1
    assert failure(lambda row, response: inspect.signature(1)).endswith(f"({__file__}, line {line})")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"score": "high"}, "score: expected double, got str 'high'"),
        ({"score": -math.inf}, "score: -inf is not a valid double"),
        ({"scor": 1.0}, 'Did you mean "score"'),
    ],
)
def test_an_ill_typed_result_fails_the_row(value, message):
    assert message in failure(output_formatter(schema="score double")(lambda row, response: value))


def test_a_stream_formatter_reads_only_what_it_needs():
    @output_formatter(stream=True)
    def first_word(row, chunks):
        return next(chunk.text for chunk in chunks if chunk.text)

    chunks = iter([Chunk(""), Chunk("one"), Chunk("two")])
    formatter = load_formatter(first_word)
    assert (formatter.stream, formatter.apply({}, chunks), list(chunks)) == (True, "one", [Chunk("two")])


@pytest.mark.parametrize("swallowed", [(), Exception])
def test_a_broken_stream_is_not_the_formatters_fault(swallowed):
    @output_formatter(stream=True)
    def join(row, chunks):
        try:
            return "".join(chunk.text for chunk in chunks)
        except swallowed:
            return "partial"

    def broken():
        yield Chunk("a")
        raise EngineError("gone")

    with pytest.raises(EngineError, match="gone"):
        load_formatter(join).apply({}, broken())


def test_identity_follows_the_code_the_closure_and_the_declaration():
    def scaled(by):
        return lambda row, response: by

    def identity(function, **declared):
        return load_formatter(output_formatter(**declared)(function)).identity

    assert identity(scaled(1), schema="int") == identity(scaled(1), schema=pa.int32())
    variants = [
        identity(scaled(1)),
        identity(scaled(2)),
        identity(lambda row, response: row),
        identity(scaled(1), schema="int"),
        identity(scaled(1), stream=True),
    ]
    assert len(set(variants)) == len(variants)


async def awaited(row, response): ...


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, "takes a function"),
        (lambda response: 1, r"must take \(row, response\)"),
        (awaited, "Remove `async`"),
    ],
)
def test_what_is_no_formatter_is_refused(value, message):
    with pytest.raises(ConfigurationError, match=message):
        load_formatter(value)


def test_a_schema_without_its_keyword_is_refused():
    with pytest.raises(ConfigurationError, match="goes by keyword"):
        output_formatter("a int")


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no function decorated"), (FILE + "second = output_formatter(plain)", r"several.*length, second")],
)
def test_a_file_must_have_one_formatter(tmp_path, text, message):
    (tmp_path / "format.py").write_text(text)
    with pytest.raises(ConfigurationError, match=message):
        load_formatter(tmp_path / "format.py")
