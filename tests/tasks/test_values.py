"""What is sent for values as tables store them: maps, padded structs, NaN, conversations and tools."""

import datetime
import json
import math

import pyarrow as pa
import pytest

from beam_llm import ConfigurationError, RowError
from beam_llm.connectors.memory import MemorySource
from beam_llm.inference.workload import Workload
from beam_llm.tasks.spec import GenerateSpec
from tests.support.jobs import codes
from tests.support.stand_in import MODEL

TEXT_MAP = pa.map_(pa.string(), pa.string())
ASK = {"role": "user", "content": "Weather?"}
FORMATTER = {"output_formatter": lambda row, response: response.text}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


@pytest.fixture
def sent(server):
    """Each row's request, or its error's message, after the checks of a launch."""

    def encode(table, **options):
        spec = GenerateSpec(model_name=MODEL, endpoint=server.url, **options)
        source, workload = MemorySource(table), Workload.of(spec, bounded=True, typed=False)
        workload.check_columns(source.schema.names, "the table")
        requests = [each for block in source.blocks() for each in workload.encode(block).requests[0]]
        return [each.message if isinstance(each, RowError) else json.loads(each.body) for each in requests]

    return encode


@pytest.fixture
def printed(sent):
    def render(table, template):
        found = sent(table, prompt_template=template)
        return [each if isinstance(each, str) else each["messages"][0]["content"] for each in found]

    return render


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ attrs }}", ['{"colour": "red", "items": "2"}', "{}"]),
        ("{{ row | tojson }}", ['{"attrs": {"colour": "red", "items": "2"}}', '{"attrs": {}}']),
        ("{{ attrs.colour | d('-') }} {{ attrs['items'] | d('-') }}", ["red 2", "- -"]),
        ("{{ 'colour' in attrs }} {{ attrs.get('colour', 0) }}", ["True red", "False 0"]),
        (".{% for k, v in attrs.items() %}{{ k }}={{ v }} {% endfor %}", [".colour=red items=2 ", "."]),
        (".{% for k, v in attrs %}{{ k }}={{ v }} {% endfor %}", [".colour=red items=2 ", "."]),
        ("{{ attrs[0][1] if attrs else 0 }} {{ attrs[1:] }}", ['red [["items", "2"]]', "0 []"]),
        ("{{ dict(attrs) }}", ['{"colour": "red", "items": "2"}', "{}"]),
    ],
)
def test_a_map_is_an_object_and_still_a_list_of_pairs(printed, template, expected):
    attrs = pa.array([[("colour", "red"), ("items", "2")], []], TEXT_MAP)

    assert printed(pa.table({"attrs": attrs}), template) == expected


def test_maps_at_any_depth_and_with_any_keys(printed):
    table = {
        "deep": pa.array([[{"m": [("a", "b")]}]], pa.list_(pa.struct({"m": TEXT_MAP}))),
        "days": pa.array([[(datetime.date(2024, 3, 1), 1)]], pa.map_(pa.date32(), pa.int8())),
        "ranks": pa.array([[(1, "gold"), (0, "none")]], pa.map_(pa.int8(), pa.string())),
        "twice": pa.array([[("a", "1"), ("a", "2")]], TEXT_MAP),
    }

    assert printed(table, "{{ deep }} {{ days }} {{ ranks[0] }} {{ twice }}") == [
        '[{"m": {"a": "b"}}] {"2024-03-01": 1} none [["a", "1"], ["a", "2"]]'
    ]


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist])
def test_nan_is_null(printed, sent, kind):
    rows = kind([{"n": math.nan, "meta": {"n": math.nan}, "scores": [math.nan, 1.5]}])

    for expression in ("n", "row['n']", "meta.n"):
        assert '"n" is null' in printed(rows, "{{ " + expression + " }}")[0]
    assert printed(rows, "{{ n | default('-') }} {{ n is none }} {{ meta }} {{ scores }}") == [
        '- True {"n": null} [null, 1.5]'
    ]
    assert sent(rows, prompt_column="n") == ['"n" is null.']
    assert sent(rows, prompt_template="{{ scores }}", params_column="n")[0]["temperature"] == 0


def test_drop_nulls_prints_structs_without_their_padding(printed):
    tools = [[tool("weather", city={"type": "string"})], [tool("price", sku={"type": "string"})]]

    assert list(map(json.loads, printed(pa.table({"tools": tools}), "{{ tools | drop_nulls }}"))) == tools


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ('{{ order.items | default("none") }} {{ self }}', "none me"),
        ('{{ order["keys"] | default("none") }} {{ order.get is defined }} {{ row.self }}', "none False me"),
        ("{{ order.values }} {{ order.values() }} {{ row.items }} {{ items }}", "5 [2, 5] 3 3"),
        ("{{ [order] | map(attribute='items', default=0) }} {{ self.upper() }}", "[0] ME"),
        ("{% macro m() %}{{ self }}{% endmacro %}{{ m() }}{% for x in 'a' %}{{ self }}{% endfor %}", "meme"),
        ("{% block b %}{{ items }}{% endblock %}{{ self.b() }}", "33"),
        ("{{ order.items }}", 'prompt_template: there is no field "items"'),
        (
            "{{ self.title }}",
            'prompt_template: it prints the method "title" of a value that has no such field',
        ),
    ],
)
def test_a_name_is_a_field_whatever_python_or_jinja_mean_by_it(printed, template, expected):
    assert printed([{"order": {"id": 2, "values": 5}, "self": "me", "items": 3}], template) == [expected]


def test_pythons_own_attributes_are_still_refused(printed):
    with pytest.raises(ConfigurationError, match="is not allowed"):
        printed([{"order": {"id": 2}}], "{{ order.__class__ }}")


@pytest.mark.parametrize("template", ["{{ self }}", "{{ row.items }}"])
def test_such_a_name_is_checked_at_launch(printed, template):
    with pytest.raises(ConfigurationError, match="is not in the table"):
        printed([{"prompt": "a"}], template)


@pytest.mark.parametrize(
    "params",
    [{"n": 3}, {"logprobs": 0}, {"extra_body": {"prompt_logprobs": 1}}],
)
def test_a_row_that_asks_for_more_than_the_output_holds_needs_a_formatter(sent, params):
    rows = [{"prompt": "a", "params": {**params, "temperature": 1}}]

    assert "Give an output_formatter" in sent(rows, params_column="params")[0]
    assert sent(rows, params_column="params", **FORMATTER)[0]["temperature"] == 1


def test_a_row_that_asks_for_no_more_needs_none(sent):
    given = [
        {"n": 1, "tools": []},
        {"tools": [tool("a")]},
        {"logprobs": 2},
        {"tools": ""},
    ]
    requests = sent([{"prompt": "a", "p": each} for each in given], params_column="p", logprobs=1)

    assert [each["top_logprobs"] for each in requests] == [1, 1, 2, 1]


def params_sent(sent, column):
    table = [{"prompt": "a", "p": each} for each in column] if isinstance(column, list) else None
    return sent(table or {"prompt": ["a"] * len(column), "p": column}, params_column="p", **FORMATTER)


@pytest.mark.parametrize("store", [list, pa.array, lambda rows: list(map(json.dumps, rows))])
def test_only_the_nulls_of_padding_are_stripped(sent, store):
    tools = [
        [tool("weather", unit={"type": ["string", "null"], "default": None, "enum": ["C", None]})],
        [tool("price", default={"type": ["string"], "default": "x"}, size={"const": "L"})],
        [
            tool(
                "stock", unit={"type": ["string"]}, default={"type": ["string"]}, size={"description": "Any."}
            )
        ],
    ]

    requests = params_sent(sent, store([{"tools": each, "seed": None} for each in tools]))

    assert [each["tools"] for each in requests] == tools
    assert not any("seed" in each for each in requests)


def test_padding_that_was_exported_to_json_is_stripped_too(sent):
    padded = tool("weather", city={"type": "string", "enum": None}, default=None, sku=None)

    assert params_sent(sent, [{"tools": [padded]}])[0]["tools"] == [tool("weather", city={"type": "string"})]


def test_nested_parameters_may_be_json_text_or_maps(sent):
    weather, choice = tool("weather"), {"type": "function", "function": {"name": "weather"}}
    bare = weather["function"]
    forms = [
        json.dumps([weather]),
        [json.dumps(weather)],
        [bare],
        [{**bare, "parameters": json.dumps(bare["parameters"])}],
    ]
    kwargs = pa.array([{"chat_template_kwargs": [("a", "b")]}], pa.struct({"chat_template_kwargs": TEXT_MAP}))

    assert [each["tools"] for each in params_sent(sent, [{"tools": form} for form in forms])] == [
        [weather]
    ] * 4
    chosen = params_sent(
        sent, [{"tool_choice": json.dumps(choice)}, {"tool_choice": "auto"}, {"tools": "[{"}]
    )
    assert [each["tool_choice"] for each in chosen[:2]] == [choice, "auto"]
    assert chosen[2].startswith('"tools" is not JSON')
    assert params_sent(sent, kwargs)[0]["chat_template_kwargs"] == {"a": "b"}


def conversations(sent, *talks, kind=list):
    requests = sent(kind([{"talk": talk} for talk in talks]), messages_column="talk")
    return [each if isinstance(each, str) else each["messages"] for each in requests]


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist])
def test_a_tool_calls_arguments_are_sent_as_text(sent, kind):
    def history(arguments):
        asked = {"role": "assistant", "tool_calls": [call("c1", arguments)]}
        return [ASK, asked, {"role": "tool", "tool_call_id": "c1", "content": "4 C"}]

    found = conversations(sent, history({"city": "Tromsø"}), history({"zip": 7}), kind=kind)

    assert found == [history('{"city": "Tromsø"}'), history('{"zip": 7}')]
    assert conversations(sent, history({"unit": None})) == [history('{"unit": null}')]


def test_a_well_formed_history_keeps_its_text_and_so_its_fingerprint(sent):
    asked = {"function": {"arguments": '{ "a":1}', "name": "f"}, "type": "function", "id": "c"}
    talk = [
        ASK,
        {"role": "assistant", "tool_calls": [asked]},
        {"role": "tool", "content": [{"type": "text", "text": "4"}]},
    ]

    assert json.dumps(conversations(sent, talk)) == json.dumps([talk])


def test_histories_of_transformers_and_sharegpt_get_ids(sent):
    bare = {"name": "weather", "arguments": {"city": "Oslo"}}
    result = {"role": "tool", "content": {"degrees": 4}}
    talks = [
        [ASK, {"role": "assistant", "tool_calls": calls}, result]
        for calls in ([{"function": bare}], json.dumps([bare]))
    ]
    turns = {"human": "Weather?", "function_call": json.dumps(bare), "observation": '{"degrees": 4}'}
    expected = [
        ASK,
        {"role": "assistant", "tool_calls": [call("call00001", '{"city": "Oslo"}')]},
        {"role": "tool", "content": '{"degrees": 4}', "tool_call_id": "call00001"},
    ]

    assert conversations(sent, *talks, [{"from": k, "value": v} for k, v in turns.items()]) == [expected] * 3


@pytest.mark.parametrize(
    "kind",
    [
        *(list, pa.Table.from_pylist, lambda rows: [{"talk": json.dumps(row["talk"])} for row in rows]),
        lambda rows: pa.Table.from_pylist(rows, pa.schema({"talk": pa.list_(TEXT_MAP)})),
    ],
)
def test_sharegpt(sent, kind):
    speakers = {"system": "system", "Human": "user", "gpt": "assistant", "user": "user"}
    talk = [{"from": speaker, "value": speaker, "weight": "1"} for speaker in speakers]

    known, unknown, empty = conversations(
        sent, talk, [{"from": "Ann", "value": "Hi"}], [{"from": "human"}], kind=kind
    )

    assert known == [{"role": role, "content": speaker} for speaker, role in speakers.items()]
    assert 'from "Ann", which is not one of human' in unknown
    assert "is not a list of messages" in empty


def test_an_openai_batch_file_is_named_as_such(sent):
    row = {"custom_id": "r1", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [ASK]}}

    with pytest.raises(ConfigurationError, match=r'OpenAI batch file.*input_format="openai_batch"'):
        sent([row])


def test_a_call_of_a_rows_own_tool_is_never_an_empty_answer(generate, server):
    called = {"content": None, "tool_calls": [call("c1", "{}")], "finish_reason": "tool_calls"}
    server.intercept = lambda body, request: called if body["messages"][0]["content"] == "call" else None
    rows = [{"prompt": prompt, "params": {"tools": [tool("weather")]}} for prompt in ("call", "text")]

    assert codes(generate(rows, params_column="params")) == {"call": "invalid_input", "text": None}
    assert codes(generate(rows, params_column="params", **FORMATTER)) == {"call": None, "text": None}
