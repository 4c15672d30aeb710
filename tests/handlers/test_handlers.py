"""Our handlers where Beam's stood, under both transforms."""

import logging

import apache_beam as beam
import pytest
from apache_beam.ml.inference import vllm_inference as stock
from apache_beam.ml.inference.base import KeyedModelHandler, ModelHandler, PredictionResult, RunInference
from apache_beam.transforms.window import FixedWindows, TimestampedValue

import beam_llm
from beam_llm import (
    BatchByPrefix,
    ChatModelHandler,
    CompletionsModelHandler,
    ConfigurationError,
    PrefixAwareRunInference,
    PrefixBatchingConfig,
    Request,
)
from beam_llm.handlers.vllm import EngineHandler
from tests.support.pipelines import collect
from tests.support.stand_in import MODEL, answer_to, error

both_transforms = pytest.mark.parametrize("transform", [RunInference, PrefixAwareRunInference])
INTERLEAVED = [f"{tenant} " * 50 + str(index) for index in range(5) for tenant in "abcd"]


def completions(server, **arguments):
    return CompletionsModelHandler(MODEL, endpoint=server.url, **arguments)


def infer(elements, transform, **options):
    return collect(lambda p: p | beam.Create(elements) | transform, **options)


def with_dead_letters(elements, transform):
    def build(pipeline):
        results, dead = pipeline | beam.Create(elements) | transform.with_exception_handling()
        return results, dead.failed_inferences, *dead.failed_preprocessing, *dead.failed_postprocessing

    return collect(build)


def prefix_changes(server):
    return sum(one[0] != other[0] for one, other in zip(server.prompts, server.prompts[1:], strict=False))


def test_they_are_subclasses_of_beams_with_its_leading_arguments(managed):
    chat = ChatModelHandler(managed.model, None, {"block-size": "64"}, max_batch_size=4)
    text = CompletionsModelHandler(managed.model, {"block-size": "64"}, min_batch_size=2)

    assert isinstance(chat, stock.VLLMChatModelHandler)
    assert isinstance(text, stock.VLLMCompletionsModelHandler)
    assert (
        chat.spec.options.vllm_server_kwargs == text.spec.options.vllm_server_kwargs == {"block-size": "64"}
    )
    assert chat.batch_elements_kwargs() == {"max_batch_size": 4}
    assert not chat.share_model_across_processes()


@both_transforms
def test_completions_keep_the_stock_defaults_and_take_inference_args(server, transform):
    results = infer(["a", "b", "a"], transform(completions(server), inference_args={"max_tokens": 9}))

    assert sorted((r.example, r.inference.choices[0].text) for r in results) == [
        (p, answer_to(p)) for p in "aab"
    ]
    assert {"prompt": "b", "max_tokens": 9, "model": MODEL} in server.requests


@both_transforms
def test_keyed_chat_with_pre_and_postprocessing(server, transform):
    handler = KeyedModelHandler(ChatModelHandler(MODEL, endpoint=server.url))
    handler = handler.with_preprocess_fn(lambda n: (n, [stock.OpenAIChatMessage("user", f"q{n}")]))
    handler = handler.with_postprocess_fn(
        lambda pair: (pair[0], pair[1].inference.choices[0].message.content)
    )

    assert sorted(infer([1, 2, 3], transform(handler))) == [(n, answer_to(f"q{n}")) for n in (1, 2, 3)]


def test_elements_are_ordered_after_preprocessing(server):
    handler = completions(server, max_in_flight=1).with_preprocess_fn(INTERLEAVED.__getitem__)

    assert len(infer(range(20), PrefixAwareRunInference(handler))) == 20
    assert prefix_changes(server) == 3


def test_plain_run_inference_sorts_each_batch_and_says_once_how_to_do_better(server, caplog, monkeypatch):
    monkeypatch.setattr(EngineHandler, "_advised", False)
    handler = completions(server, max_in_flight=1, min_batch_size=20, max_batch_size=20)
    with caplog.at_level(logging.WARNING, "beam_llm"):
        infer(INTERLEAVED, RunInference(handler))
        assert prefix_changes(server) == 3
        infer(["again"], RunInference(handler))

    assert caplog.text.count("PrefixAwareRunInference") == 1


def test_batch_by_prefix_feeds_a_handler_with_no_batching(server):
    handler = completions(server, max_in_flight=1).with_no_batching()

    assert len(infer(INTERLEAVED, BatchByPrefix() | RunInference(handler))) == 20
    assert prefix_changes(server) == 3


class BatchSizes(ModelHandler):
    def load_model(self):
        return BatchSizes()

    def run_inference(self, batch, model, inference_args=None):
        return [PredictionResult(example, len(batch)) for example in batch]

    def batch_elements_kwargs(self):
        return {"max_batch_size": 4}


def test_any_handler_works_and_keeps_its_batch_size():
    assert [result.inference for result in infer(INTERLEAVED, PrefixAwareRunInference(BatchSizes()))] == [
        4
    ] * 20


def test_settings_come_from_the_handler(server):
    handler = completions(server, prefix_batching_config=PrefixBatchingConfig(batch_size=2))
    server.delay = 0.02
    infer(INTERLEAVED, PrefixAwareRunInference(handler))

    assert server.most_in_flight == 2


def test_results_keep_their_timestamps_and_windows(server):
    def place(result, timestamp=beam.DoFn.TimestampParam, window=beam.DoFn.WindowParam):
        return result.example, int(timestamp), int(window.start)

    stamp = beam.Map(lambda n: TimestampedValue(f"p{n}", n)) | beam.WindowInto(FixedWindows(10))
    results = infer([1, 7, 12], stamp | PrefixAwareRunInference(completions(server)) | beam.Map(place))

    assert sorted(results) == [("p1", 1, 0), ("p12", 12, 10), ("p7", 7, 0)]


def test_a_requests_own_parameters_win(server):
    requests = [Request("own", {"max_tokens": 2, "extra_body": {"new": 1}}), Request("shared")]
    infer(requests, PrefixAwareRunInference(completions(server), inference_args={"max_tokens": 9}))

    assert {body["prompt"]: (body["max_tokens"], body.get("new")) for body in server.requests} == {
        "own": (2, 1),
        "shared": (9, None),
    }


def test_each_refused_request_is_a_dead_letter_by_itself(server):
    bad = ["", None, "long " * 9000, Request("x", {"temprature": 1})]
    handler = completions(server).with_postprocess_fn(lambda result: result.inference.choices[0].text)

    results, dead, failed_postprocessing = with_dead_letters(
        ["a", *bad, "b"], PrefixAwareRunInference(handler)
    )

    assert sorted(results) == [answer_to("a"), answer_to("b")]
    assert failed_postprocessing == []
    assert sorted((batch for batch, _ in dead), key=repr) == sorted(([each] for each in bad), key=repr)
    assert 'Did you mean "temperature"' in str([why for _, why in dead])


def test_a_keyed_dead_letter_keeps_its_key(server):
    transform = PrefixAwareRunInference(KeyedModelHandler(completions(server)))
    results, dead = with_dead_letters([(1, "a"), (2, "")], transform)

    assert [key for key, _ in results] == [1]
    assert [batch for batch, _ in dead] == [[(2, "")]]


@both_transforms
def test_without_dead_letters_a_failure_cannot_pass_for_an_answer(server, transform):
    results = {
        result.example: result.inference for result in infer(["a", ""], transform(completions(server)))
    }

    assert results["a"].choices[0].text == answer_to("a")
    assert isinstance(results[""], beam_llm.Failure)
    with pytest.raises(beam_llm.RowError, match="rejected: The decoder prompt cannot be empty"):
        _ = results[""].choices


@pytest.mark.parametrize(("status", "message"), [(401, "refused the key"), (503, "is not answering")])
def test_engine_and_configuration_failures_are_never_dead_letters(server, status, message):
    server.intercept = lambda body, request: error(status, "no")

    with pytest.raises(Exception, match=message):
        with_dead_letters(["a"], PrefixAwareRunInference(completions(server, max_request_retries=1)))


def test_wrong_arguments_are_refused_by_name(server):
    with pytest.raises(ConfigurationError, match="use_dynamo"):
        completions(server, use_dynamo=True)
    with pytest.raises(ConfigurationError, match='Did you mean "max_in_flight"'):
        completions(server, max_inflight=3)
    with pytest.raises(ConfigurationError, match=r'"guided_json".*extra_body'):
        infer(["a"], RunInference(completions(server), inference_args={"guided_json": {}}))
    assert server.requests == []


@both_transforms
def test_a_formatter_makes_the_inference_and_fails_alone(server, transform):
    handler = completions(server, output_formatter=lambda example, response: response.text * int(example))
    results = {result.example: result.inference for result in infer(["2", "x"], transform(handler))}

    assert results["2"] == answer_to("2") * 2
    assert (results["x"].error.code, results["x"].response.text) == ("formatter_failed", answer_to("x"))


def test_two_steps_share_one_engine_which_ends_with_the_pipeline(managed):
    def step():
        handler = CompletionsModelHandler(**managed.options())
        return PrefixAwareRunInference(handler.with_postprocess_fn(lambda r: r.inference.choices[0].text))

    results = collect(lambda p: p | beam.Create(["a"]) | "One" >> step() | "Two" >> step())

    assert results == [answer_to(answer_to("a"))]
    assert len(managed.starts) == 1
    assert managed.survivors() == []


def test_a_model_without_a_chat_template_names_the_completions_api(managed, tmp_path):
    (tmp_path / "managed/model/tokenizer_config.json").write_text("{}")

    with pytest.raises(ConfigurationError, match='api="completions"'):
        infer([], RunInference(ChatModelHandler(**managed.options())))


def test_the_arguments_of_beam_2_79_are_taken(server, caplog):
    fields = {"key_fn": None, "prefix_char_len": 4, "num_shards": None}
    beams = type(
        "PrefixBatchingConfig", (), {"__module__": "apache_beam.ml.inference.prefix_batching", **fields}
    )
    handler = completions(
        server, prefix_batching_config=beams(), autoscaling_config=object(), max_in_flight=1
    )

    assert handler.prefix_batching_config == PrefixBatchingConfig(prefix_char_len=4, num_shards=1)
    assert "autoscaling_config has no effect" in caplog.text
    assert len(infer(INTERLEAVED, PrefixAwareRunInference(handler))) == 20
    assert prefix_changes(server) == 3
