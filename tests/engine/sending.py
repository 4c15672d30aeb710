import json

from beam_llm.core.options import EngineOptions
from beam_llm.core.response import Response
from beam_llm.engine.client import engine_for
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import ROUTES, Call
from tests.support.stand_in import MODEL, answer_to


def engine(model_name=MODEL, **options):
    return engine_for(
        EngineSpec.resolve(EngineOptions.parse(model_name=model_name, **options), "completions")
    )


def call(prompt, model=MODEL, timeout=None):
    body = json.dumps({"prompt": prompt, "model": model}).encode()
    return Call(ROUTES["completions"], body, timeout=timeout)


def outcomes(engine, prompts, timeout=None):
    """For each prompt, "ok" if it got its own answer, or else its error's code."""
    calls, replies = [call(text, engine.spec.options.model_name, timeout) for text in prompts], {}
    engine.submit(calls, replies.__setitem__).result()

    def outcome(prompt, reply):
        return reply.error.code if reply.error else Response(reply.body).text == answer_to(prompt) and "ok"

    return [outcome(prompt, replies[index]) for index, prompt in enumerate(prompts)]


def numbered(count, stem="p"):
    return [f"{stem}{index}" for index in range(count)]
