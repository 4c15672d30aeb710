"""The handlers, under Beam's `RunInference` and under `PrefixAwareRunInference`."""

import apache_beam as beam
import pytest
from apache_beam.ml.inference.base import KeyedModelHandler, RunInference
from openai.types import Completion
from openai.types.chat import ChatCompletion

import beam_llm
from tests.release.server import MODEL
from tests.release.support import apply, run_pipeline

either_transform = pytest.mark.parametrize("transform", [RunInference, beam_llm.PrefixAwareRunInference])


@pytest.fixture
def completions(server):
    return beam_llm.CompletionsModelHandler(MODEL, endpoint=server.url)


@either_transform
def test_completions_are_the_openai_clients_objects_or_failures(transform, completions, server):
    elements = ["Q: one", beam_llm.Request("Q: own", {"max_tokens": 2}), "Q: refuse"]

    results = apply(transform(completions, inference_args={"max_tokens": 4}), elements)

    by_prompt = {getattr(result.example, "prompt", result.example): result.inference for result in results}
    assert isinstance(by_prompt["Q: one"], Completion)
    assert by_prompt["Q: one"].choices[0].text == "live Q: one"
    assert by_prompt["Q: own"].choices[0].text == "live Q: own"
    assert isinstance(by_prompt["Q: refuse"], beam_llm.Failure)
    assert by_prompt["Q: refuse"].error.code == "rejected"
    limits = {body["prompt"]: body["max_tokens"] for body in server.row_requests}
    assert limits == {"Q: one": 4, "Q: own": 2, "Q: refuse": 4}


@either_transform
def test_a_keyed_chat_handler_keeps_keys_and_leaves_sampling_to_the_server(transform, server):
    handler = KeyedModelHandler(beam_llm.ChatModelHandler(MODEL, endpoint=server.url))
    conversation = [{"role": "user", "content": "Q: one"}]

    [(key, result)] = apply(transform(handler), [("a", conversation)])

    assert (key, result.example) == ("a", conversation)
    assert isinstance(result.inference, ChatCompletion)
    assert result.inference.choices[0].message.content == "live Q: one"
    assert server.row_requests[0].keys().isdisjoint({"temperature", "max_tokens"})


@either_transform
def test_a_formatter_runs_between_preprocessing_and_postprocessing(transform, server):
    handler = beam_llm.CompletionsModelHandler(
        MODEL,
        endpoint=server.url,
        prefix_batching_config=beam_llm.PrefixBatchingConfig(strategy="keyed"),
        output_formatter=lambda example, response: [example, response.text],
    )
    handler = handler.with_preprocess_fn(lambda n: f"Q: {n}").with_postprocess_fn(lambda r: r.inference)

    assert apply(transform(handler), [1]) == [["Q: 1", "live Q: 1"]]


def test_a_refused_request_is_a_dead_letter_by_itself(completions):
    def build(pipeline):
        infer = beam_llm.PrefixAwareRunInference(completions).with_exception_handling()
        results, dead = pipeline | beam.Create(["Q: one", "Q: refuse"]) | infer
        answered = results | "Answered" >> beam.Map(lambda result: ("answered", result.example))
        failed = dead.failed_inferences | "Failed" >> beam.Map(lambda letter: ("failed", list(letter[0])))
        return (answered, failed) | beam.Flatten()

    assert sorted(run_pipeline(build)[0]) == [("answered", "Q: one"), ("failed", ["Q: refuse"])]


def test_batch_by_prefix_feeds_a_handler_that_does_no_batching(completions):
    infer = beam_llm.BatchByPrefix() | RunInference(completions.with_no_batching())

    results = apply(infer, ["Q: one", "Q: two"])

    assert sorted(result.inference.choices[0].text for result in results) == ["live Q: one", "live Q: two"]
