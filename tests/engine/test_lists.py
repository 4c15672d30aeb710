"""Calls that the engine joins into lists of texts."""

import json
from collections import Counter

from aiohttp import web

from beam_llm.engine.wire import ROUTES, Call, Reply
from tests.engine.sending import engine, numbered
from tests.support.stand_in import score_of, texts_of


def scores(sender, documents, fields=lambda document: {}, **more):
    """For each document, "ok" if it got its own score, or else its error's code or its reply's value."""
    shared, replies = {"queries": "q", "model": sender.spec.options.model_name}, {}
    bodies = [json.dumps({**shared, "documents": each, **fields(each)}).encode() for each in documents]
    sender.submit(
        [Call(ROUTES["score"], b, may_join=True, **more) for b in bodies], replies.__setitem__
    ).result()

    def outcome(document, reply):
        if reply.error:
            return reply.error.code
        return reply.value or (reply.body["data"][0]["score"] == score_of(f"q\n{document}") and "ok")

    return [outcome(document, replies[index]) for index, document in enumerate(documents)]


def test_lists_hold_only_calls_with_equal_fields_and_the_window_counts_texts(server):
    server.delay = 0.02
    documents = ["x" * length for length in range(1, 41)]

    outcomes = scores(engine(endpoint=server.url, max_in_flight=16), documents, lambda x: {"odd": len(x) % 2})

    assert outcomes == ["ok"] * 40
    assert Counter(len(body["documents"]) for body in server.requests) == {4: 10}
    assert all(len(each) % 2 == body["odd"] for body in server.requests for each in body["documents"])
    assert server.most_in_flight <= 4


def test_each_member_of_a_list_is_rewritten_by_its_own_call(server):
    def rewrite(body):
        [item] = body["data"]
        return Reply(body, value=(item["index"], item["score"], "usage" in body))

    outcomes = scores(engine(endpoint=server.url), ["a", "bb", "ccc"], rewrite=rewrite)

    assert outcomes == [(0, score_of(f"q\n{each}"), False) for each in ("a", "bb", "ccc")]
    assert len(server.requests) == 1


def test_a_text_that_is_refused_or_breaks_the_server_fails_alone(server):
    sender = engine(endpoint=server.url, max_request_retries=1)

    assert scores(sender, ["a", "b" * 10_000, "cc"]) == ["ok", "prompt_too_long", "ok"]
    assert scores(sender, ["a", "!BROKEN", "cc"]) == ["ok", "rejected", "ok"]


def test_results_are_matched_by_index_and_a_short_list_is_asked_for_again(server):
    def intercept(body, request):
        data = [{"index": at, "score": score_of(text)} for at, text in enumerate(texts_of(body))]
        return web.json_response({"data": data[:-1] if len(server.requests) == 1 else data[::-1]})

    server.intercept = intercept

    assert scores(engine(endpoint=server.url), ["a", "bb", "ccc"]) == ["ok"] * 3
    assert len(server.requests) == 2


def test_a_text_that_kills_the_engine_is_found_in_its_list(managed):
    outcomes = scores(engine(**managed.options()), [*numbered(3), "!CRASH", "last"])

    assert outcomes == ["ok", "ok", "ok", "engine_crashed", "ok"]
    assert len(managed.starts) == 5
