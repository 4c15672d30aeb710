"""The released names, with their parameters and attributes. A later version may have more."""

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.ml.inference.base import ModelHandler, RunInference

import beam_llm
from tests.release.signatures import parameters
from tests.release.support import frozen

SIGNATURES = frozen("signatures.json")
BASES = {
    "BeamLLMError": [Exception],
    "ConfigurationError": [beam_llm.BeamLLMError, ValueError],
    "EngineError": [beam_llm.BeamLLMError, RuntimeError],
    "JobError": [beam_llm.BeamLLMError, RuntimeError],
    "RowError": [beam_llm.BeamLLMError],
    "ChatModelHandler": [ModelHandler],
    "CompletionsModelHandler": [ModelHandler],
    "PrefixAwareRunInference": [RunInference],
    **{name: [beam.PTransform] for name in ("BatchByPrefix", "Generate", "ReadFromDelta", "WriteToDelta")},
}


def test_every_released_name_is_exported():
    assert set(beam_llm.__all__) >= set(SIGNATURES)
    assert [name for name in SIGNATURES if not callable(getattr(beam_llm, name))] == []


@pytest.mark.parametrize("name", [name for name, released in SIGNATURES.items() if released])
def test_a_released_call_means_the_same(name):
    released, now = SIGNATURES[name], parameters(getattr(beam_llm, name))

    for parameter, was in released.items():
        assert parameter in now
        # A required parameter may gain a default, and one that needed its keyword may gain a position.
        assert all(now[parameter][key] == value for key, value in was.items() if value is not None), parameter
    assert [added for added in now.keys() - released.keys() if now[added]["default"] is None] == []


@pytest.mark.parametrize("name", BASES)
def test_a_class_keeps_its_bases(name):
    assert [base for base in BASES[name] if not issubclass(getattr(beam_llm, name), base)] == []


@pytest.mark.parametrize("name", ["Chunk", "PrefixBatchingConfig", "PromptPrefixKeyFn", "ChatPrefixKeyFn"])
def test_a_parameter_can_be_read_back_as_an_attribute(name):
    made = getattr(beam_llm, name)()
    defaults = {key: each["default"].replace("<factory>", "{}") for key, each in SIGNATURES[name].items()}

    assert {key: repr(getattr(made, key)) for key in defaults} == defaults


def test_a_request_has_a_prompt_and_parameters():
    request = beam_llm.Request("text", {"max_tokens": 2})

    assert (request.prompt, request.params) == ("text", {"max_tokens": 2})
    assert beam_llm.Request("text").params == {}


def test_a_failure_is_false_and_raises_its_error_when_it_is_read():
    failure = beam_llm.Failure(beam_llm.RowError("rejected", "why"))

    assert not failure
    assert (failure.error.code, failure.error.message, failure.response) == ("rejected", "why", None)
    assert str(failure.error) == "rejected: why"
    for attribute in ("choices", "usage"):
        with pytest.raises(beam_llm.RowError):
            getattr(failure, attribute)


def test_a_response_has_the_documented_fields():
    token = {"token": "a", "logprob": -0.5}
    alternatives = [{"token": "b", "logprob": float("-inf")}, token]
    call = {"id": "call-1", "function": {"name": "look_up", "arguments": "{}"}}
    first = {
        "index": 0,
        "message": {"content": "a", "reasoning": "why", "tool_calls": [call]},
        "finish_reason": "stop",
        "logprobs": {"content": [{**token, "top_logprobs": alternatives}]},
    }
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
    raw = {"choices": [first, {"index": 1, "text": "b", "finish_reason": "length"}], "usage": usage}

    response = beam_llm.Response(raw, parsed=7)

    for view in (response, response.choices[0]):
        assert (view.text, view.parsed, view.reasoning, view.finish_reason) == ("a", 7, "why", "stop")
        assert [(c.id, c.name, c.arguments) for c in view.tool_calls] == [("call-1", "look_up", "{}")]
        assert [(t.token, t.logprob) for t in view.logprobs] == [("a", -0.5)]
        assert [(t.token, t.logprob) for t in view.logprobs[0].top] == [("a", -0.5), ("b", -9999.0)]
    assert [(choice.index, choice.text) for choice in response.choices] == [(0, "a"), (1, "b")]
    counts = response.usage
    assert (counts.prompt_tokens, counts.cached_tokens, counts.completion_tokens) == (9, 4, 2)
    assert response.raw == raw


def test_key_functions_give_the_start_of_a_prompt():
    assert beam_llm.PromptPrefixKeyFn()("manual\n\nquestion") == "manual"
    assert beam_llm.PromptPrefixKeyFn(3)(beam_llm.Request("manual")) == "man"
    assert beam_llm.ChatPrefixKeyFn(delimiters=["|"])([{"role": "system", "content": "a|b"}]) == (
        "system",
        "a",
    )


def test_the_documented_bigquery_function_maps_an_arrow_schema():
    from beam_llm.connectors.bigquery import to_bigquery_schema

    fields = to_bigquery_schema(pa.schema({"text": pa.string(), "days": pa.list_(pa.date32())}))

    assert [(field.name, field.field_type, field.mode) for field in fields] == [
        ("text", "STRING", "NULLABLE"),
        ("days", "DATE", "REPEATED"),
    ]
