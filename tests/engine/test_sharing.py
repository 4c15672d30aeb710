"""Several processes on one machine's engines."""

import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from beam_llm.engine import sharing
from beam_llm.engine.sharing import Claim, Seat, is_crowded, share_windows
from tests.engine.sending import engine, numbered, outcomes


@given(st.sets(st.integers(0, 40), min_size=1), st.lists(st.booleans(), min_size=1, max_size=8))
def test_shares_fill_every_window_that_is_up_and_never_overfill_one(seats, is_up):
    limits, claims = [100 * each for each in is_up], {}
    for seat in sorted(seats) * 3:
        claims.pop(seat, None)
        claims[seat] = Claim(True, share_windows(seat, claims, limits, 100))
        totals = [sum(held) for held in zip(*(claim.held for claim in claims.values()), strict=True)]
        assert max(totals) <= 100

    assert totals == limits


def test_with_more_processes_than_replicas_each_keeps_to_one():
    others = {seat: Claim(True, [0] * 4) for seat in range(12) if seat != 6}

    assert share_windows(6, others, [90] * 4, 90) == [0, 0, 30, 0]


def test_a_process_takes_no_more_work_while_five_for_each_replica_have_some():
    waits, fetches = Claim(True, [1, 1]), Claim(False, [0, 0], is_fetching=True)

    assert is_crowded(dict(enumerate([waits] * 9 + [fetches])), replicas=2)
    assert not is_crowded(dict(enumerate([waits] * 8 + [fetches])), replicas=2)
    assert not is_crowded(dict(enumerate([fetches] * 20)), replicas=2), "at the end, all may leave"


def test_a_killed_process_holds_its_places_only_for_a_while(tmp_path, monkeypatch):
    first, second = Seat(tmp_path, 2), Seat(tmp_path, 2)
    first.publish(Claim(True, [5, 0]))
    assert second.others() == {0: Claim(True, [5, 0])}

    monkeypatch.setattr(sharing.time, "time", lambda now=time.time(): now + 60)  # noqa: B008
    assert second.others() == {}
    first.close()
    second.close()


def test_clients_of_one_server_share_its_window(managed):
    # Handles with different request options share only what processes do: the supervisor's folder.
    options = managed.options({"delay": 0.02}, max_in_flight=6)
    senders = [engine(**options, max_request_retries=number) for number in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda sender: outcomes(sender, numbered(60)), senders))

    assert results == [["ok"] * 60] * 3
    with urllib.request.urlopen(senders[0].servers.current_url(0).replace("/v1", "/metrics")) as reply:
        assert re.search(r"most_in_flight (\d+)", reply.read().decode())[1] == "6"
    assert len(managed.starts) == 1
