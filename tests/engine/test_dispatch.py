import random
from collections import Counter, defaultdict

from hypothesis import given
from hypothesis import strategies as st

from beam_llm.engine.dispatch import Dispatcher


def text(prefix, index):
    return b"%04d" % prefix * 64 + b"%d" % index


def simulate(batches, replicas, limit, seed=0):
    """What each replica was sent. Requests end in a random order."""
    dispatcher, source = Dispatcher(replicas, limit, text_of=bytes), random.Random(seed)
    for batch in batches:
        dispatcher.add(batch)
    sent, flying = defaultdict(list), []
    while True:
        for replica, item in dispatcher.take():
            sent[replica].append(item)
            flying.append(replica)
        assert max(dispatcher.in_flight) <= limit
        if not flying:
            return sent
        dispatcher.finish(flying.pop(source.randrange(len(flying))))


@given(st.lists(st.lists(st.integers(0, 5), max_size=40), max_size=6), st.integers(1, 4), st.integers(1, 9))
def test_everything_is_sent_once_within_the_limit(prefixes, replicas, limit):
    batches = [[text(prefix, index) for index, prefix in enumerate(sorted(batch))] for batch in prefixes]
    sent = simulate(batches, replicas, limit)

    assert Counter(item for items in sent.values() for item in items) == Counter(
        item for batch in batches for item in batch
    )


def test_batches_are_not_interleaved():
    batches = [[text(prefix, index) for index in range(30)] for prefix in range(3)]

    assert simulate(batches, replicas=1, limit=8)[0] == [item for batch in batches for item in batch]


def test_whole_prefixes_go_to_each_replica():
    batches = [[text(3 * b + p, i) for p in range(3) for i in range(10)] for b in range(16)]
    sent = simulate(batches, replicas=2, limit=16)

    assert sum(len({item[:4] for item in items}) for items in sent.values()) <= 48 + 2
    assert max(map(len, sent.values())) <= 0.6 * 480


def test_one_prefix_is_split_rather_than_leave_a_replica_idle():
    sent = simulate([[text(0, index) for index in range(200)]], replicas=2, limit=8)

    assert min(len(sent[0]), len(sent[1])) >= 60


def test_callers_fetch_one_at_a_time_and_only_when_little_waits():
    dispatcher = Dispatcher(1, 8, text_of=bytes)
    assert dispatcher.may_fetch("a", now=0) and dispatcher.may_fetch("b", now=0), "nothing waits"

    dispatcher.add([b"x"] * 1030)
    assert not dispatcher.may_fetch("a", now=0)
    list(dispatcher.take())
    assert [dispatcher.may_fetch(caller, now=0) for caller in "aba"] == [True, False, True]
    dispatcher.end_turn("a")
    assert dispatcher.may_fetch("b", now=0), "the first has no more work"

    dispatcher.add([b"x"])
    assert dispatcher.may_fetch("c", now=0), "the second has brought its work"
    assert not dispatcher.may_fetch("c", now=60), "at 8 requests a minute, what waits will last long"
