"""Servers that queue, lag or die."""

import asyncio
import threading

import pytest

from beam_llm import EngineError
from beam_llm.engine import pool
from tests.engine.sending import engine, numbered, outcomes
from tests.support.engines import wait_until
from tests.support.stand_in import Queueing, StandIn, error


def test_waiting_in_a_healthy_servers_queue_is_no_timeout():
    with Queueing() as server:
        assert outcomes(engine(endpoint=server.url, request_timeout_secs=1), numbered(300)) == ["ok"] * 300


def test_nor_is_it_for_a_request_that_later_ones_overtook():
    class Overtaken(Queueing):
        async def _fault(self, body, request):
            if body["prompt"] == "p0" and self.prompts.count("p0") == 1:
                await asyncio.sleep(0.3)
            await super()._fault(body, request)

    with Overtaken() as server:
        assert outcomes(engine(endpoint=server.url, request_timeout_secs=1), numbered(150)) == ["ok"] * 150


def test_nor_is_a_pause_in_which_the_server_answers_nobody():
    class Paused(StandIn):
        async def _fault(self, body, request):
            if self.prompts.count(body["prompt"]) == 1 and body["prompt"] in numbered(20):
                await asyncio.sleep(3600)

    with Paused() as server:
        assert outcomes(engine(endpoint=server.url, request_timeout_secs=1), numbered(20)) == ["ok"] * 20


def test_an_endpoint_that_dies_half_way_costs_no_row(server, caplog):
    with StandIn() as doomed:
        server.delay = doomed.delay = 0.01
        threading.Thread(
            target=lambda: wait_until(lambda: doomed.answered > 50) and doomed.__exit__()
        ).start()
        sender = engine(endpoint=[doomed.url, server.url], max_in_flight=4, max_request_retries=1)

        assert outcomes(sender, numbered(600)) == ["ok"] * 600
    assert f"{doomed.url} is not answering" in caplog.text


@pytest.mark.parametrize("fault", ["500", "503", "hang"])
def test_an_endpoint_that_fails_every_request_gets_work_again_once_it_recovers(server, monkeypatch, fault):
    monkeypatch.setattr(pool, "REST_SECS", 0.1)
    with StandIn() as broken:
        if fault == "hang":
            broken.delay = 3600
        else:
            broken.intercept = lambda body, request: error(int(fault), "broken")
        sender = engine(endpoint=[broken.url, server.url], max_in_flight=8, request_timeout_secs=5)
        assert outcomes(sender, numbered(100)) == ["ok"] * 100
        assert broken.answered == 0

        broken.delay, broken.intercept = 0, server.intercept
        assert wait_until(lambda: outcomes(sender, numbered(40)) == ["ok"] * 40 and broken.answered > 5)


def test_equal_endpoints_repeat_no_request(server):
    with StandIn() as second:
        server.delay = second.delay = 0.2
        assert (
            outcomes(engine(endpoint=[server.url, second.url], max_in_flight=32), numbered(150))
            == ["ok"] * 150
        )

    assert len(server.requests) + len(second.requests) == 150


def test_a_request_that_breaks_every_endpoint_is_rejected_alone(server):
    with StandIn() as second:
        sender = engine(endpoint=[server.url, second.url], max_request_retries=3)

        assert outcomes(sender, ["!BROKEN", "a", "b"]) == ["rejected", "ok", "ok"]


def test_endpoints_that_are_all_gone_fail_the_job():
    with StandIn() as one, StandIn() as other:
        pass

    with pytest.raises(EngineError, match="is not answering"):
        outcomes(engine(endpoint=[one.url, other.url], max_request_retries=2), numbered(20))


def test_a_long_prefill_is_no_hang(managed):
    options = managed.options({"fault": "long-prefill", "delay": 3}, request_timeout_secs=2)

    assert outcomes(engine(**options), ["a"], timeout=60) == ["ok"]
    assert len(managed.starts) == 1
