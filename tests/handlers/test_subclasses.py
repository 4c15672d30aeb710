"""Subclasses that were written for Beam's handlers, and pipelines that share an engine."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import pytest
from apache_beam.ml.inference.base import KeyedModelHandler, PredictionResult, RunInference
from apache_beam.ml.inference.vllm_inference import getAsyncVLLMClient

from beam_llm import CompletionsModelHandler, ConfigurationError, PrefixAwareRunInference
from tests.handlers.test_handlers import both_transforms, infer, with_dead_letters
from tests.support.engines import wait_until
from tests.support.pipelines import collect
from tests.support.stand_in import MODEL, answer_to, error


class Picky(CompletionsModelHandler):
    def run_inference(self, batch, model, inference_args=None):
        if "bad" in batch:
            raise KeyError("a bug")
        return super().run_inference(batch, model, inference_args)


class OwnType(CompletionsModelHandler):
    def run_inference(self, batch, model, inference_args=None):
        for result in super().run_inference(batch, model, inference_args):
            yield self.convert(result.inference.choices[0].text)


class Shouting(CompletionsModelHandler):
    async def _async_run_inference(self, batch, model, inference_args=None):
        return await super()._async_run_inference([text.upper() for text in batch], model, inference_args)


class Impatient(CompletionsModelHandler):
    async def _async_run_inference(self, batch, model, inference_args=None):
        slow = asyncio.create_task(super()._async_run_inference(["!SLOW"], model))
        await asyncio.sleep(0)
        slow.cancel()
        return await super()._async_run_inference(batch, model)


class OwnClient(CompletionsModelHandler):
    async def _async_run_inference(self, batch, model, inference_args=None):
        model.check_connectivity()
        async with getAsyncVLLMClient(model.get_server_port()) as client:
            create = client.completions.create
            replies = [await create(model=self._model_name, prompt=f"own {text}") for text in batch]
        return list(map(PredictionResult, batch, replies))


def texts(results):
    return sorted(result.inference.choices[0].text for result in results)


def test_a_subclasss_error_makes_dead_letters_of_its_batch(server):
    handler = KeyedModelHandler(Picky(MODEL, endpoint=server.url, max_batch_size=2))
    elements = list(enumerate(["a", "b", "bad", "c"]))

    results, dead = with_dead_letters(elements, PrefixAwareRunInference(handler))

    failed = [element for [element], _ in dead]
    assert (2, "bad") in failed and len(failed) <= 2
    assert sorted([*failed, *((key, result.example) for key, result in results)]) == elements
    assert {why[:2] for _, why in dead} == {(KeyError, "KeyError('a bug')")}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"exc_class": ValueError}, "a bug"), ({"threshold": 0.1}, "exceeded threshold")],
)
def test_the_limits_on_dead_letters_cover_a_subclasss_errors(server, settings, message):
    step = PrefixAwareRunInference(Picky(MODEL, endpoint=server.url)).with_exception_handling(**settings)

    with pytest.raises(Exception, match=message):
        collect(lambda pipeline: (pipeline | beam.Create(["bad"]) | step)[0])


def test_a_dead_engine_still_fails_a_subclasss_pipeline(server):
    server.intercept = lambda body, request: error(503, "no")
    handler = Shouting(MODEL, endpoint=server.url, max_request_retries=1)

    with pytest.raises(Exception, match="is not answering"):
        with_dead_letters(["a"], PrefixAwareRunInference(handler))


@pytest.mark.parametrize("convert", [str, len, lambda text: {"text": text}, lambda text: (1, text)])
def test_results_may_be_of_the_subclasss_own_type(server, convert):
    handler = OwnType(MODEL, endpoint=server.url, max_batch_size=1)
    handler.convert = convert

    results, dead = with_dead_letters(["a", ""], PrefixAwareRunInference(handler))

    assert results == [convert(answer_to("a"))]
    assert [batch for batch, _ in dead] == [[""]]


@both_transforms
def test_an_overridden_coroutine_is_called(server, transform):
    assert texts(infer(["a"], transform(Shouting(MODEL, endpoint=server.url)))) == [answer_to("A")]


def test_a_coroutine_that_is_cancelled_gives_up_its_place(server):
    handler = Impatient(MODEL, endpoint=server.url, max_in_flight=1)

    assert texts(infer(["a"], RunInference(handler))) == [answer_to("a")]


@pytest.mark.parametrize("is_managed", [False, True])
def test_a_subclass_can_reach_the_server_by_its_port(server, managed, is_managed):
    handler = OwnClient(**managed.options()) if is_managed else OwnClient(MODEL, endpoint=server.url)

    assert texts(infer(["a"], PrefixAwareRunInference(handler))) == [answer_to("own a")]
    assert managed.survivors() == []


def test_a_port_cannot_stand_for_every_endpoint(server):
    model = CompletionsModelHandler(MODEL, endpoint=server.url.replace("/v1", "/team/v1")).load_model()

    with pytest.raises(ConfigurationError, match="Give your client that URL"):
        model.get_server_port()


def test_settings_that_would_be_ignored_are_refused(managed):
    class Tuned(CompletionsModelHandler):
        def load_model(self):
            self._vllm_server_kwargs["max-num-seqs"] = "8"
            return super().load_model()

    with pytest.raises(Exception, match=r"Pass vllm_server_kwargs to super\(\).__init__"):
        infer(["a"], RunInference(Tuned(**managed.options())))
    assert managed.starts == []


def test_ending_one_pipeline_leaves_the_engine_to_another(server):
    def run(prompt):
        handler = CompletionsModelHandler(MODEL, endpoint=server.url, max_request_retries=99)
        return texts(infer([prompt], PrefixAwareRunInference(handler)))

    # The slow one's request is turned away until the other pipeline has ended.
    server.intercept = lambda body, request: error(429, "wait") if body["prompt"] == "slow" else None
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(run, "slow")
        wait_until(lambda: server.requests or slow.done())
        assert run("quick") == [answer_to("quick")]
        server.intercept = lambda body, request: None

        assert slow.result() == [answer_to("slow")]
