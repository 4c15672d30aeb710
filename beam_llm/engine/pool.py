"""The replicas behind one engine, on the event loop: who sends what, and who takes over from whom."""

import asyncio
import bisect
import functools
import statistics
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, cast

import aiohttp

from beam_llm.core import progress
from beam_llm.core.errors import EngineError
from beam_llm.engine.dispatch import Dispatcher
from beam_llm.engine.lazy import LazyCall, Loader
from beam_llm.engine.lists import in_lists
from beam_llm.engine.replica import Failures, Replica
from beam_llm.engine.servers import Requeue, Servers
from beam_llm.engine.sharing import SYNC_SECS, is_crowded, share_windows
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import Call, Reply

REST_SECS = 5.0
"""How long a replica that failed or lagged gets no work, before it is probed."""
# uvicorn closes an idle connection after 5 s; reusing one at that moment would cost a retry.
_KEEPALIVE_SECS = 3
_LAG_CHECK_SECS = 0.05
_ANSWERS_REMEMBERED = 4096
# A replica lags if it holds several requests, and another answers this many times as much or as fast.
_LAG_FACTOR = 4
_LAG_MIN_ANSWERS = 8


@dataclass(eq=False)
class Batch:
    calls: Sequence[Call]
    on_reply: Callable[[int, Reply], None]
    left: int
    done: Future[None] = field(default_factory=Future)


@dataclass(eq=False, slots=True)
class _Request:
    batch: Batch
    indices: Sequence[int]
    """Those of the batch's calls that it answers: one, or the members of a list."""
    call: Call
    failures: Failures
    sent_at: float = 0.0


class Pool:
    """Each replica has a window of requests in flight. One that is down or lags has a window of none."""

    def __init__(self, servers: Servers, spec: EngineSpec) -> None:
        self.servers = servers
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECS),
        )
        indices = range(servers.count)
        self._replicas = [
            Replica(i, servers, self._session, spec.options, functools.partial(self._has_other, i))
            for i in indices
        ]
        self._loaders = list(map(Loader, self._replicas))
        self._widest = spec.options.max_in_flight or servers.max_in_flight
        self._timeout = spec.options.request_timeout_secs
        self.dispatcher: Dispatcher[_Request] = Dispatcher(
            servers.count, self._widest, _body_of, time.monotonic(), _size_of
        )
        self._in_flight: list[dict[asyncio.Task[None], _Request]] = [{} for _ in indices]
        self._answers: list[list[tuple[float, float]]] = [[] for _ in indices]
        """When each replica's last answers came, and how long they took."""
        self._closed = self._is_shared = False
        self._pauses = 0
        self._batches: set[Batch] = set()
        self._tasks: set[asyncio.Task[object]] = set()
        for replica in self._replicas if servers.managed else ():
            self._start(replica.watch())
        if servers.seat:
            self._start(self._keep_sharing())
        if servers.count > 1:
            self._start(self._watch_for_lag())

    @classmethod
    async def open(cls, servers: Servers, spec: EngineSpec) -> "Pool":
        return cls(servers, spec)

    async def submit(self, batch: Batch) -> None:
        self._batches.add(batch)
        if self._closed:
            self._fail(EngineError("The engine was stopped."))
            return
        self.dispatcher.add(
            _Request(batch, *each, Failures()) for each in in_lists(batch.calls, self._widest)
        )
        self._share_and_fill()

    async def cancel(self, futures: set[Future[None]]) -> None:
        for batch in self._drop({batch for batch in self._batches if batch.done in futures}):
            batch.done.cancel()
        self._fill()

    async def confirm_fetch(self, caller: object) -> bool:
        """Gives up the turn of `caller` if the machine's other processes have enough work."""
        if (seat := self.servers.seat) and not self._closed:
            if is_crowded(seat.others(), self.servers.count):
                self.dispatcher.end_turn(caller)
                return False
            seat.publish(self.dispatcher.claim(time.monotonic()))
        return True

    async def pause(self, change: int) -> None:
        """Counts those who want nothing sent."""
        self._pauses += change
        self._fill()

    async def ask_each(self, call: Call) -> list[Reply]:
        """The replies of all replicas that are up."""

        async def ask(index: int) -> Reply | None:
            failures = Failures()
            while self.dispatcher.limits[index]:
                try:
                    return await self._replicas[index].answer(call, failures)
                except Requeue as requeue:
                    self._narrow(index, requeue, call)
            return None

        tasks = [self._start(ask(index)) for index in range(len(self._replicas))]
        try:
            return [reply for reply in await asyncio.gather(*tasks) if reply]
        except asyncio.CancelledError:
            raise EngineError("The engine was stopped.") from None
        finally:
            for task in tasks:
                task.cancel()

    async def close(self) -> None:
        self._closed = True
        self._fail(EngineError("The engine was stopped."))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._session.close()

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _fill(self, free: asyncio.Task[None] | None = None) -> tuple[int, _Request] | None:
        """Sends all that the windows allow. A `free` task gets the first, which saves starting one."""
        own = None
        for index, request in () if self._pauses else self.dispatcher.take():
            request.sent_at = time.monotonic()
            if free and not own:
                own, self._in_flight[index][free] = (index, request), request
            else:
                self._in_flight[index][self._start(self._keep_sending(index, request))] = request
        return own

    def _share_and_fill(self) -> None:
        dispatcher, seat = self.dispatcher, self.servers.seat
        if seat:
            self._is_shared = bool(others := seat.others())
            dispatcher.set_shares(share_windows(seat.number, others, dispatcher.limits, self._widest))
        self._fill()
        if seat:
            seat.publish(dispatcher.claim(time.monotonic()))

    async def _keep_sharing(self) -> None:
        while True:
            await asyncio.sleep(SYNC_SECS)
            try:
                self._share_and_fill()
            except OSError as error:
                self._fail(error)

    async def _keep_sending(self, index: int, request: _Request) -> None:
        task = cast("asyncio.Task[None]", asyncio.current_task())
        work: tuple[int, _Request] | None = index, request
        while work:
            index, request = work
            try:
                if isinstance(request.call, LazyCall):
                    reply = await self._loaders[index].answer(request.call, request.failures)
                else:
                    reply = await self._replicas[index].answer(request.call, request.failures)
                self._deliver(request, reply)
            except Requeue as requeue:
                self._narrow(index, requeue, request.call)
                self.dispatcher.add([request], first=True)
            except Exception as error:
                self._fail(error)
                return
            else:
                self._note_answer(index, request)
            del self._in_flight[index][task]
            self.dispatcher.finish(index, _size_of(request))
            work = self._fill(task)

    def _deliver(self, request: _Request, reply: Reply) -> None:
        batch, indices = request.batch, request.indices
        if len(indices) > 1 and reply.error:
            # The server does not say which text is to blame, so each is sent again by itself.
            alone = (
                _Request(batch, (i,), batch.calls[i], Failures(request.failures.crashes)) for i in indices
            )
            self.dispatcher.add(alone, first=True)
            return
        for index, own in zip(indices, reply.value if len(indices) > 1 else (reply,), strict=True):
            batch.on_reply(index, own)
        batch.left -= len(indices)
        if not batch.left:
            self._batches.remove(batch)
            batch.done.set_result(None)

    def _note_answer(self, index: int, request: _Request) -> None:
        limits, now = self.dispatcher.limits, time.monotonic()
        took = now - request.sent_at
        if 0 < limits[index] < self._widest and took < (request.call.timeout or self._timeout) / 4:
            limits[index] += 1
        answers = self._answers[index]
        answers.append((now, took))
        if len(answers) > 2 * _ANSWERS_REMEMBERED:
            del answers[:_ANSWERS_REMEMBERED]

    def _has_other(self, index: int) -> bool:
        return any(limit for other, limit in enumerate(self.dispatcher.limits) if other != index)

    def _narrow(self, index: int, requeue: Requeue, call: Call) -> None:
        limits = self.dispatcher.limits
        if requeue.window:
            limits[index] = min(limits[index], requeue.window)
        elif limits[index]:
            progress.warn(f"{self.servers.name_of(index)} {requeue}, so the others take its work for now.")
            self.dispatcher.suspend(index)
            self._start(self._revive(index, call))

    async def _revive(self, index: int, call: Call) -> None:
        """Once it answers again, its window opens from one request, by one for each answer."""
        try:
            await asyncio.sleep(REST_SECS)
            while not await self._replicas[index].probe(call):
                await asyncio.sleep(REST_SECS)
        except Exception as error:
            self._fail(error)
        self.dispatcher.limits[index] = 1
        self._fill()

    async def _watch_for_lag(self) -> None:
        """A slow replica helps while work is plentiful. Once another has room, it only delays the end."""
        while True:
            await asyncio.sleep(_LAG_CHECK_SECS)
            idle = list(filter(self.dispatcher.has_room, range(len(self._replicas))))
            for index, flights in enumerate(self._in_flight):
                if any(other != index and self._lags(index, other) for other in idle):
                    requests = list(flights.values())
                    self._narrow(index, Requeue("is much slower than another"), requests[0].call)
                    self._withdraw(index, list(flights))
                    self.dispatcher.add(requests, first=True)
                    self._fill()
                    break

    def _lags(self, index: int, other: int) -> bool:
        """Judged by what each has answered since the oldest request at `index` was sent."""
        flights = self._in_flight[index]
        # Against a replica that is up, a few long answers prove nothing, and nor do unequal shares.
        if not flights or (self.dispatcher.limits[index] and (self._is_shared or len(flights) < _LAG_FACTOR)):
            return False
        since = next(iter(flights.values())).sent_at
        own, theirs = (
            each[bisect.bisect(each, (since,)) :] for each in (self._answers[index], self._answers[other])
        )
        if len(theirs) < _LAG_MIN_ANSWERS:
            return False
        their_secs = statistics.fmean(took for _, took in theirs)
        answers_fewer = len(theirs) >= _LAG_FACTOR * len(own) + _LAG_MIN_ANSWERS
        is_slower = answers_fewer or statistics.fmean(took for _, took in own) > _LAG_FACTOR * their_secs
        return is_slower and time.monotonic() - since > 2 * their_secs

    def _withdraw(self, index: int, tasks: Sequence[asyncio.Task[None]]) -> None:
        for task in tasks:
            self.dispatcher.finish(index, _size_of(self._in_flight[index].pop(task)))
            task.cancel()

    def _drop(self, batches: set[Batch]) -> set[Batch]:
        self._batches = self._batches - batches
        self.dispatcher.drop_waiting(lambda request: request.batch in batches)
        for index, flights in enumerate(self._in_flight):
            self._withdraw(index, [task for task, request in flights.items() if request.batch in batches])
        return batches

    def _fail(self, error: Exception) -> None:
        """What stops one request here would stop them all, so every waiting thread hears of it now."""
        for batch in self._drop(self._batches):
            batch.done.set_exception(error)


def _body_of(request: _Request) -> bytes:
    return request.call.body


def _size_of(request: _Request) -> int:
    return len(request.indices)
