"""Decides which request goes next, and to which replica. It does no I/O."""

import bisect
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from beam_llm.engine.sharing import Claim

T = TypeVar("T")
_BLOCK_BYTES = 64
_MAX_OVERTAKES = 16
# How long more work may take to arrive. It is fetched when the waiting requests will last no longer.
_FETCH_SECS = 10.0
_MAX_BACKLOG = 1024
_RATE_SECS = 5.0


class Dispatcher(Generic[T]):
    """A sliding window on each replica, fed with whole batches.

    Interleaving batches would interleave their prefixes in the cache, so a replica sends one batch
    to its end before it starts the next, and prefers one that goes on with the same prefix. It
    takes over part of another replica's batch only when it would otherwise run dry, and then cuts
    between prefixes if it can. A list of texts counts as `size_of` requests.
    """

    def __init__(
        self,
        replicas: int,
        limit: int,
        text_of: Callable[[T], bytes],
        now: float = 0.0,
        size_of: Callable[[T], int] = lambda item: 1,
    ) -> None:
        self.limits = [limit] * replicas
        self.shares = [limit] * replicas
        """What other processes leave of each window."""
        self._fetcher: object = None
        self._fetch_deadline = 0.0
        self._sent, self._counted = 0, (now, 0)
        self._rate = math.inf
        """Requests sent in a second, lately. `_counted` has the time and the count when it was measured."""
        self._text_of, self._size_of = text_of, size_of
        self._batches: deque[deque[T]] = deque()
        self._lanes: list[deque[T]] = [deque() for _ in range(replicas)]
        self._last_sent = [b""] * replicas
        self._overtakes = 0
        self.in_flight = [0] * replicas
        self.waiting = 0

    def add(self, batch: Iterable[T], *, first: bool = False) -> None:
        if items := deque(batch):
            self._batches.insert(0 if first else len(self._batches), items)
            self.waiting += sum(map(self._size_of, items))
            self._fetch_deadline = 0.0

    def may_fetch(self, caller: object, now: float) -> bool:
        """Whether `caller` should go for more work. Callers take turns, unless the replicas are idle.

        Work that waits here is out of a runner's reach, and so cannot go to a machine that is idle.
        """
        since, sent = self._counted
        if now - since >= _RATE_SECS:
            self._rate, self._counted = (self._sent - sent) / (now - since), (now, self._sent)
        backlog = min(self._rate * _FETCH_SECS, max(_MAX_BACKLOG, sum(self.shares)))
        turn_left, unanswered = self._fetch_deadline - now, self.waiting + sum(self.in_flight)
        if unanswered <= sum(self.shares) / 2:  # The replicas run short, so turns are half as long.
            turn_left -= _FETCH_SECS / 2
        if self.waiting > backlog or (caller != self._fetcher and turn_left > 0 and unanswered):
            return False
        self._fetcher, self._fetch_deadline = caller, now + _FETCH_SECS
        return True

    def end_turn(self, caller: object) -> None:
        """For a caller that brings no more work after all."""
        if caller == self._fetcher:
            self._fetch_deadline = 0.0

    def has_room(self, replica: int) -> bool:
        return self.limits[replica] > self.in_flight[replica] < self.shares[replica]

    def set_shares(self, shares: list[int]) -> None:
        self.shares = shares
        for replica, share in enumerate(shares):
            if not share:
                self._give_back(replica)

    def claim(self, now: float) -> Claim:
        """What other processes must leave to this one."""
        held = map(max, self.in_flight, self.shares) if self.waiting else self.in_flight
        return Claim(self.waiting > 0, list(held), now < self._fetch_deadline)

    def suspend(self, replica: int) -> None:
        """Closes the replica's window, and leaves the rest of its batch to the others."""
        self.limits[replica] = 0
        self._give_back(replica)

    def finish(self, replica: int, size: int = 1) -> None:
        self.in_flight[replica] -= size

    def drop_waiting(self, is_dropped: Callable[[T], bool]) -> None:
        def kept(items: deque[T]) -> deque[T]:
            return deque(item for item in items if not is_dropped(item))

        self._batches = deque(filter(None, map(kept, self._batches)))
        self._lanes = list(map(kept, self._lanes))
        self.waiting = sum(self._size_of(item) for each in (*self._batches, *self._lanes) for item in each)

    def take(self) -> Iterator[tuple[int, T]]:
        """Everything that may be sent now, each with its replica."""
        while (replica := self._next_replica()) is not None:
            size = self._size_of(item := self._lanes[replica].popleft())
            self.in_flight[replica] += size
            self.waiting -= size
            self._sent += size
            self._last_sent[replica] = self._text_of(item)
            yield replica, item

    def _give_back(self, replica: int) -> None:
        if lane := self._lanes[replica]:
            self._batches.appendleft(lane)
            self._lanes[replica] = deque()

    def _next_replica(self) -> int | None:
        replicas = range(len(self._lanes))
        for replica in sorted(replicas, key=self.in_flight.__getitem__) if len(replicas) > 1 else replicas:
            if not self.has_room(replica):
                continue
            if not self._lanes[replica]:
                self._lanes[replica] = self._next_batch(replica) if self._batches else self._steal(replica)
            if self._lanes[replica]:
                return replica
        return None

    def _next_batch(self, replica: int) -> deque[T]:
        """The batch whose start is warmest here, unless the oldest has waited long enough."""
        warmth = [_shared_blocks(self._last_sent[replica], self._text_of(b[0])) for b in self._batches]
        index = warmth.index(max(warmth)) if self._overtakes < _MAX_OVERTAKES else 0
        self._overtakes = self._overtakes + 1 if index else 0
        batch = self._batches[index]
        del self._batches[index]
        return batch

    def _steal(self, thief: int) -> deque[T]:
        victim = max(range(len(self._lanes)), key=lambda replica: len(self._lanes[replica]))
        lane = self._lanes[victim]
        theirs, ours = self.in_flight[victim] + len(lane), self.in_flight[thief]
        if not lane or theirs <= 2 * ours + 1:
            return deque()
        items = list(lane)
        share = min(len(items), (theirs - ours) // 2)
        cut, shared = self._best_cut(items, len(items) - share, slack=share // 2)
        # Splitting one prefix has both replicas compute it, which only an idle replica is worth.
        if ours and shared >= min(self._shared(items, 1), self._shared(items, len(items) - 1)):
            return deque()
        self._lanes[victim] = deque(items[:cut])
        return deque(items[cut:])

    def _best_cut(self, items: Sequence[T], ideal: int, slack: int) -> tuple[int, int]:
        """The place near `ideal` where neighbours share least, and how much they share."""
        places = range(max(ideal - slack, 1), min(ideal + slack, len(items) - 1) + 1)
        cuts = ((self._shared(items, place), abs(place - ideal), place) for place in places)
        shared, _, place = min(cuts, default=(0, 0, ideal))
        return place, shared

    def _shared(self, items: Sequence[T], place: int) -> int:
        if not 0 < place < len(items):
            return 0
        return _shared_blocks(self._text_of(items[place - 1]), self._text_of(items[place]))


def _shared_blocks(left: bytes, right: bytes) -> int:
    """In blocks, so that a few bytes that match by chance decide nothing."""
    whole = min(len(left), len(right)) // _BLOCK_BYTES
    return bisect.bisect(
        range(1, whole + 1), False, key=lambda n: not left.startswith(right[: n * _BLOCK_BYTES])
    )
