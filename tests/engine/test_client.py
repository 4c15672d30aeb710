"""Requests to running servers: limits, retries, and who is blamed for what."""

import asyncio
import email.utils
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from beam_llm import ConfigurationError, EngineError
from beam_llm.engine import replica, wire
from tests.engine.sending import call, engine, numbered, outcomes
from tests.support.engines import wait_until
from tests.support.stand_in import StandIn, error


def test_threads_share_one_limit_on_requests_in_flight(server):
    server.delay = 0.01
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(
            lambda stem: outcomes(engine(endpoint=server.url, max_in_flight=5), numbered(20, stem)), "abcdef"
        )

    assert list(results) == [["ok"] * 20] * 6
    assert server.most_in_flight == 5


def test_an_endpoint_gets_enough_requests_at_once_to_fill_its_batches(server):
    server.delay = 3600
    sender = engine(endpoint=server.url)
    future = sender.submit([call(prompt) for prompt in numbered(300)], lambda *_: None)

    assert wait_until(lambda: server.most_in_flight >= 256)
    sender.cancel([future])
    assert server.most_in_flight == 256


def test_a_refusal_affects_its_own_request_and_is_not_retried(server):
    results = outcomes(engine(endpoint=server.url), ["a", "", "long " * 9000, "b"])

    assert results == ["ok", "rejected", "prompt_too_long", "ok"]
    assert len(server.requests) == 4


@pytest.mark.parametrize("fault", ["!429", "!500", "!DROP"])
def test_a_transient_fault_is_retried(server, fault):
    assert outcomes(engine(endpoint=server.url), ["a", fault]) == ["ok", "ok"]
    assert sorted(server.prompts) == [fault] * 3 + ["a"]


def test_waits_grow_and_follow_retry_after(server, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda secs: waits.append(secs) or sleep(0))
    replies = [error(503, "busy"), error(503, "busy"), error(429, "slow", headers={"Retry-After": "7"}), None]
    server.intercept = lambda body, request: replies.pop(0)

    assert outcomes(engine(endpoint=server.url), ["a"]) == ["ok"]
    assert 0 < waits[0] < waits[1] < waits[2] == 7


def test_retry_after_may_be_a_date(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000)

    assert wire._retry_after(email.utils.formatdate(1030, usegmt=True)) == 30
    assert wire._retry_after("soon") == 0


def test_a_request_that_always_breaks_a_working_server_is_rejected(server):
    assert outcomes(engine(endpoint=server.url, max_request_retries=2), ["a", "!BROKEN"]) == [
        "ok",
        "rejected",
    ]
    assert server.prompts.count("!BROKEN") == 3


def test_a_request_that_never_ends_times_out_alone(server):
    assert outcomes(engine(endpoint=server.url, request_timeout_secs=2), ["!SLOW", "a"]) == ["timeout", "ok"]


@pytest.mark.parametrize(
    "reply", [lambda: error(500, "broken"), lambda: error(503, "busy"), lambda: web.Response(text="<html>")]
)
def test_a_server_that_fails_every_request_is_not_the_rows_fault(server, reply):
    server.intercept = lambda body, request: reply()

    with pytest.raises(EngineError, match="is not answering"):
        outcomes(engine(endpoint=server.url, max_request_retries=2), numbered(3))


@pytest.mark.parametrize("status", [503, 504])
def test_one_request_that_a_gateway_always_fails_is_rejected_alone(server, status):
    server.intercept = lambda body, request: error(status, "gateway") if body["prompt"] == "long" else None

    assert outcomes(engine(endpoint=server.url, max_request_retries=2), ["a", "long"]) == ["ok", "rejected"]


def test_a_server_that_hangs_on_the_last_requests_is_not_the_rows_fault(server, monkeypatch):
    monkeypatch.setattr(replica, "_MIN_PROBE_SECS", 0)
    server.quota = 2

    with pytest.raises(EngineError, match="a request timed out"):
        outcomes(engine(endpoint=server.url, request_timeout_secs=1), numbered(5))


def test_a_server_that_stays_unreachable_is_not_the_rows_fault():
    with StandIn() as gone:
        pass

    with pytest.raises(EngineError, match=gone.url):
        outcomes(engine(endpoint=gone.url, max_request_retries=2), numbered(3))


@pytest.mark.parametrize(
    ("status", "cure"), [(401, "BEAM_LLM_API_KEY"), (403, "API_KEY"), (404, "model_name")]
)
def test_a_refused_key_or_an_unknown_model_stops_at_once(server, status, cure):
    server.intercept = lambda body, request: error(status, "no")

    with pytest.raises(ConfigurationError, match=cure):
        outcomes(engine(endpoint=server.url, max_in_flight=1), numbered(50))
    assert len(server.requests) == 1


def test_the_key_comes_from_the_environment_and_is_not_in_the_spec(server, monkeypatch):
    server.key = "very-secret"
    monkeypatch.setenv("BEAM_LLM_API_KEY", server.key)
    sender = engine(endpoint=server.url)

    assert outcomes(sender, ["a"]) == ["ok"]
    assert server.key not in repr(sender.spec)
    with pytest.raises(ConfigurationError, match="BEAM_LLM_API_KEY") as caught:
        engine(endpoint="http://user:very-secret@127.0.0.1/v1")
    assert server.key not in str(caught.value)


def test_each_prefix_stays_on_one_of_two_servers(server):
    prompts = [f"{tenant:02} " * 100 + str(index) for tenant in range(20) for index in range(10)]
    with StandIn() as second:
        assert outcomes(engine(endpoint=[server.url, second.url], max_in_flight=100), prompts) == ["ok"] * 200

    here, there = ({prompt[:2] for prompt in each.prompts} for each in (server, second))
    assert here and there
    assert len(here & there) <= 2
