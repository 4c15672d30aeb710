"""Simulates a fleet on a virtual clock: `python -m benchmarks.simulation`. docs/batching.md has the method.

The range planner, the dispatcher and the sharing of windows are the product's own. The table, the
engines and the runner are models, and `Thread.run` repeats the loop of the step `Send`.
"""

import argparse
import bisect
import heapq
import itertools
import math
import random
from collections import Counter, deque
from dataclasses import dataclass, fields
from typing import NamedTuple

from beam_llm import PrefixBatchingConfig
from beam_llm.batching.prompts import sort_key
from beam_llm.batching.ranges import KeySample, RangeLimits, plan_ranges
from beam_llm.engine.dispatch import Dispatcher
from beam_llm.engine.sharing import is_crowded, share_windows

SYSTEM_TOKENS, DOCUMENT_TOKENS, QUESTION_TOKENS = 128, 512, 24
BLOCK_TOKENS, TOKEN_BYTES = 16, 4
MEDIAN_ANSWER_TOKENS = 64
CACHE_TOKENS = 200_000
STEP_SECS, SECS_A_REQUEST, SECS_A_PROMPT_TOKEN, STEP_TOKENS = 0.02, 1e-4, 1e-4, 2048
TICK_SECS, SHARE_TICKS = 0.1, 5
BUNDLE_SECS, SPLIT_SECS, NOTICE_LOSS_SECS, CHECKPOINT_SECS = 2, 10, 60, 5


@dataclass(frozen=True)
class Setup:
    rows: int = 1_000_000
    documents: int = 100_000
    max_new_tokens: int = 1024
    engines: int = 64
    max_num_seqs: int = 256
    engines_per_machine: int = 1
    """With several, a machine has 12 processes of one thread for each, and else one process of 16."""
    bundles_per_thread: int = 0
    """How many bundles the runner first makes. With 0, each range is a bundle."""
    lose_at_percent: int = 40
    seed: int = 0


class Result(NamedTuple):
    computed_to_floor: float
    busy: float
    secs: float
    ranges: int
    answered: int


class Document(NamedTuple):
    text: bytes
    """With the system prompt."""
    key: bytes
    tokens: int
    answer_scale: float


@dataclass(slots=True, eq=False)
class Row:
    document: Document
    question: bytes
    """Stands for the rest of its sort key."""
    answer_tokens: int
    answered_at: float = math.inf

    @property
    def key(self):
        return self.document.key + self.question


def make_table(setup, source):
    """Documents are chosen by Zipf's law. Their lengths, and their answers', are log-normal."""
    system = source.randbytes(SYSTEM_TOKENS * TOKEN_BYTES)

    def document():
        tokens = BLOCK_TOKENS * math.ceil(DOCUMENT_TOKENS * source.lognormvariate(0, 0.5) / BLOCK_TOKENS)
        text = system + source.randbytes(tokens * TOKEN_BYTES)
        return Document(text, sort_key(text), tokens, source.lognormvariate(0, 0.3))

    def row(own):
        tokens = MEDIAN_ANSWER_TOKENS * own.answer_scale * source.lognormvariate(0, 1)
        return Row(own, source.randbytes(8), min(math.ceil(tokens), setup.max_new_tokens))

    weights = [1 / rank for rank in range(1, setup.documents + 1)]
    chosen = source.choices(range(setup.documents), weights, k=setup.rows)
    documents = {index: document() for index in sorted(set(chosen))}
    return [row(documents[index]) for index in chosen]


def cut_ranges(rows, setup, source):
    sample = KeySample(_random=source)
    for row in rows:
        sample.add(row.key, len(row.document.text) + QUESTION_TOKENS * TOKEN_BYTES)
    bounds = plan_ranges(sample, *RangeLimits.for_fleet(setup.engines))
    ranges = [[] for _ in range(len(bounds) + 1)]
    for row in rows:
        ranges[bisect.bisect_right(bounds, row.key)].append(row)
    return [sorted(each, key=lambda row: row.key) for each in ranges if each]


class Engine:
    """Continuous batching. A prefix stays cached until a cache's worth is written after its last use."""

    def __init__(self, slots):
        self.slots, self.queue = slots, deque()
        self.computed = SYSTEM_TOKENS
        self.slot_secs, self.lost_at = 0.0, math.inf
        self._running, self._order = [], itertools.count()
        self._users, self._last_used = Counter(), {}
        self._clock, self._steps, self._written = 0.0, 0, 0

    def run_until(self, now):
        """Yields the requests that end by then."""
        while self._clock < now and (self.queue or self._running):
            prompt_tokens = 0
            while self.queue and len(self._running) < self.slots and prompt_tokens < STEP_TOKENS:
                prompt_tokens += self._admit(self.queue.popleft())
            secs = STEP_SECS + SECS_A_REQUEST * len(self._running) + SECS_A_PROMPT_TOKEN * prompt_tokens
            self._clock += secs
            self._steps += 1
            self._written += len(self._running) + prompt_tokens
            self.computed += prompt_tokens
            self.slot_secs += secs * len(self._running)
            while self._running and self._running[0][0] <= self._steps:
                request = heapq.heappop(self._running)[2]
                self._users[key := request[0].document.key] -= 1
                self._last_used[key] = self._written
                yield request
        self._clock = max(self._clock, now)

    def _admit(self, request):
        row, key = request[0], request[0].document.key
        is_cached = self._users[key] or self._written - self._last_used.get(key, -math.inf) < CACHE_TOKENS
        self._users[key] += 1
        heapq.heappush(self._running, (self._steps + row.answer_tokens, next(self._order), request))
        return QUESTION_TOKENS + (0 if is_cached else row.document.tokens)


class Runner:
    """Gives any free thread a bundle, in no useful order. With none left, it splits the longest."""

    def __init__(self, ranges, bundles, source):
        source.shuffle(ranges)
        self.queue = deque((0.0, ranges[index::bundles]) for index in range(min(bundles, len(ranges))))
        self.threads = []
        self._checked_at = -1.0

    def take(self, now):
        """The time that the handover takes and the ranges, or None."""
        if self.queue and self.queue[0][0] <= now:
            return BUNDLE_SECS, self.queue.popleft()[1]
        if self._checked_at < now:
            unstarted = max(
                (thread.unstarted for thread in self.threads if thread.started), key=len, default=()
            )
            if unstarted:
                return SPLIT_SECS, [unstarted.pop() for _ in range(math.ceil(len(unstarted) / 2))]
            self._checked_at = now
        return None


class Thread:
    def __init__(self, machine, seat, dispatcher):
        self._machine, self.seat, self.dispatcher, self.unanswered = machine, seat, dispatcher, 0
        self.started, self.unstarted = [], deque()

    def run(self, runner, clock):
        """Yields whenever it waits for the next tick."""
        size = PrefixBatchingConfig().batch_size
        while True:
            while not (bundle := runner.take(clock.now)):
                yield
            ready, self.unstarted = clock.now + bundle[0], deque(bundle[1])
            while clock.now < ready:
                yield
            while self.unstarted:
                self.started.append(rows := self.unstarted.popleft())
                requests = [(row, self) for row in rows if row.answered_at == math.inf]
                self.unanswered += len(requests)
                for start in range(0, len(requests), size):
                    self.dispatcher.add(requests[start : start + size])
                yield
                while not self._machine.may_fetch(self, clock.now):
                    yield
            self.dispatcher.end_turn(self)
            while self.unanswered or not self._machine.may_fetch(self, clock.now):
                yield
            self.started = []


class Machine:
    def __init__(self, setup):
        count = setup.engines_per_machine
        processes, threads = (1, 16) if count == 1 else (12 * count, 1)
        self.engines = [Engine(setup.max_num_seqs) for _ in range(count)]
        self._window = 2 * setup.max_num_seqs
        self._dispatchers = [
            Dispatcher(count, self._window, lambda request: request[0].document.text)
            for _ in range(processes)
        ]
        self.threads = [Thread(self, *each) for each in enumerate(self._dispatchers) for _ in range(threads)]
        self._claims = {}

    def tick(self, now, shares):
        """Gives how many rows were answered. With `shares`, its processes divide the windows anew."""
        answered, changed = 0, set()
        for replica, engine in enumerate(self.engines):
            for row, thread in engine.run_until(now):
                row.answered_at = now
                thread.unanswered -= 1
                thread.dispatcher.finish(replica)
                changed.add(thread.dispatcher)
                answered += 1
        for seat, dispatcher in enumerate(self._dispatchers):
            was_waiting = seat in self._claims and self._claims[seat].is_waiting
            syncs = shares if was_waiting or not dispatcher.waiting else True
            if syncs:
                self._claims.pop(seat, None)
                if dispatcher.waiting:
                    dispatcher.set_shares(share_windows(seat, self._claims, dispatcher.limits, self._window))
            if dispatcher.waiting and (syncs or dispatcher in changed):
                for replica, request in dispatcher.take():
                    self.engines[replica].queue.append(request)
            if syncs:
                self._claims[seat] = dispatcher.claim(now)
        return answered

    def may_fetch(self, thread, now):
        is_polling = len(self._dispatchers) == 1 or round(now / TICK_SECS + thread.seat) % SHARE_TICKS == 0
        if not (is_polling and thread.dispatcher.may_fetch(thread, now)):
            return False
        self._claims.pop(thread.seat, None)
        if is_refused := is_crowded(self._claims, len(self.engines)):
            thread.dispatcher.end_turn(thread)
        self._claims[thread.seat] = thread.dispatcher.claim(now)
        return not is_refused

    def lose(self, now, runner):
        """Its bundles start again, less the replies in the checkpoint. Gives how many replies are lost."""
        lost = 0
        for engine in self.engines:
            engine.lost_at = now
        for thread in self.threads:
            runner.threads.remove(thread)
            for row in itertools.chain(*thread.started):
                if now - CHECKPOINT_SECS < row.answered_at <= now:
                    row.answered_at, lost = math.inf, lost + 1
            if ranges := [*thread.started, *thread.unstarted]:
                runner.queue.append((now + NOTICE_LOSS_SECS, ranges))
        return lost


class Clock:
    now = 0.0


def simulate(setup, plan=cut_ranges):
    source, clock = random.Random(setup.seed), Clock()
    rows = make_table(setup, source)
    ranges = plan(rows, setup, source)
    machines = [Machine(setup) for _ in range(setup.engines // setup.engines_per_machine)]
    engines = [engine for machine in machines for engine in machine.engines]
    threads = [thread for machine in machines for thread in machine.threads]
    runner = Runner(ranges, setup.bundles_per_thread * len(threads) or len(ranges), source)
    runner.threads = source.sample(threads, len(threads))
    loops = {thread: thread.run(runner, clock) for thread in threads}

    answered, has_lost = 0, False
    for tick in itertools.count():
        clock.now = tick * TICK_SECS
        answered += sum(each.tick(clock.now, tick % SHARE_TICKS == 0) for each in machines)
        if answered == len(rows):
            break
        if not has_lost and answered >= len(rows) * setup.lose_at_percent / 100:
            answered, has_lost = answered - machines.pop().lose(clock.now, runner), True
        for thread in runner.threads:
            next(loops[thread])

    documents = {row.document.key: row.document.tokens for row in rows}
    floor = SYSTEM_TOKENS + sum(documents.values()) + QUESTION_TOKENS * len(rows)
    offered = sum(engine.slots * (min(engine.lost_at, clock.now) - BUNDLE_SECS) for engine in engines)
    return Result(
        sum(engine.computed for engine in engines) / floor,
        sum(engine.slot_secs for engine in engines) / offered,
        clock.now - BUNDLE_SECS,
        len(ranges),
        sum(row.answered_at < math.inf for row in rows),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Setup):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    result = simulate(Setup(**vars(parser.parse_args())))
    print(f"Simulated {result.answered:,} rows in {result.ranges:,} ranges, over {result.secs:.0f} s")
    print(f"computed / floor  {result.computed_to_floor:.3f}\nbusy              {result.busy:.3f}")


if __name__ == "__main__":
    main()
