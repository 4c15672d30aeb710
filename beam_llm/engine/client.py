"""A process's one handle to each engine, on one event loop that all of its threads share."""

import asyncio
import atexit
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from beam_llm.core.errors import EngineError
from beam_llm.engine.dispatch import Dispatcher
from beam_llm.engine.managed import ManagedServers
from beam_llm.engine.replica import Replica
from beam_llm.engine.servers import Servers
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import Call, Reply

# uvicorn closes an idle connection after 5 s; reusing one at that moment would cost a retry.
_KEEPALIVE_SECS = 3


@dataclass(eq=False)
class _Batch:
    calls: Sequence[Call]
    on_reply: Callable[[int, Reply], None]
    left: int
    done: Future[None] = field(default_factory=Future)


class Engine:
    """Sends requests to one model's servers. Nothing starts until there is something to send."""

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self._lock = threading.Lock()
        self._link: _Link | None = None
        self._users: set[object] = set()
        self._users_lock = threading.Lock()

    @property
    def notes(self) -> tuple[str, ...]:
        return self._link.servers.notes if self._link else ()

    @property
    def backlog(self) -> int:
        """How many submitted calls, from all threads, wait for a place among those in flight."""
        return link.dispatcher.waiting if (link := self._link) else 0

    def submit(self, calls: Sequence[Call], on_reply: Callable[[int, Reply], None]) -> Future[None]:
        """Queues `calls`, to be sent in their order. The future is done when all have replies.

        `on_reply` gets each call's index and reply as it arrives. It runs on the shared loop, so
        it must not block.
        """
        batch = _Batch(calls, on_reply, left=len(calls))
        if calls:
            _run(self._open().submit(batch))
        else:
            batch.done.set_result(None)
        return batch.done

    def cancel(self, futures: Iterable[Future[None]]) -> None:
        """Withdraws submitted calls. Once it returns, no more of their replies are handed over."""
        if (unfinished := {future for future in futures if not future.done()}) and (link := self._link):
            _run(link.cancel(unfinished))

    def send_to_each(self, call: Call) -> list[Reply]:
        """Every replica's reply to one call."""
        return list(_run(self._open().ask_each(call)))

    def acquire(self) -> Callable[[], None]:
        """Counts the caller as a user until it calls the result. The last user to leave closes the engine."""
        with self._users_lock:
            self._users.add(user := object())

        def release() -> None:
            with self._users_lock:
                self._users.discard(user)
                if not self._users:
                    self.close()

        return release

    def close(self) -> None:
        """Lets go of the servers. A later `submit` starts them again."""
        link, self._link = self._link, None
        if link:
            _run(link.close())
            link.servers.close()

    def _open(self) -> "_Link":
        spec = self.spec
        with self._lock:
            if _shutting_down.is_set():
                raise EngineError("The engine was stopped.")
            if self._link is None:
                servers = (
                    ManagedServers(spec, spec.model) if spec.model else Servers(spec.options.endpoint or ())
                )
                self._link = _run(_Link.open(servers, spec))
            return self._link


class _Link:
    """The part of an `Engine` that lives on the event loop."""

    def __init__(self, servers: Servers, spec: EngineSpec) -> None:
        self.servers = servers
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECS),
            headers={"Content-Type": "application/json", **servers.headers},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._replicas = [Replica(i, servers, self._session, spec.options) for i in range(servers.count)]
        self.dispatcher: Dispatcher[tuple[_Batch, int]] = Dispatcher(
            servers.count,
            spec.options.max_in_flight or servers.max_in_flight,
            text_of=lambda item: item[0].calls[item[1]].body,
        )
        self._closed = False
        self._batches: set[_Batch] = set()
        self._tasks: dict[asyncio.Task[Reply], _Batch | None] = {}
        self._watchers = [asyncio.create_task(r.watch()) for r in self._replicas if servers.managed]

    @classmethod
    async def open(cls, servers: Servers, spec: EngineSpec) -> "_Link":
        return cls(servers, spec)

    async def submit(self, batch: _Batch) -> None:
        self._batches.add(batch)
        if self._closed:
            self._fail(EngineError("The engine was stopped."))
            return
        self.dispatcher.add((batch, index) for index in range(len(batch.calls)))
        self._fill()

    async def cancel(self, futures: set[Future[None]]) -> None:
        batches = {batch for batch in self._batches if batch.done in futures}
        self._batches -= batches
        self.dispatcher.drop_waiting(lambda item: item[0] in batches)
        for task, batch in self._tasks.items():
            if batch in batches:
                task.cancel()
        for batch in batches:
            batch.done.cancel()

    async def ask_each(self, call: Call) -> list[Reply]:
        tasks = [asyncio.create_task(replica.answer(call)) for replica in self._replicas]
        self._tasks.update(dict.fromkeys(tasks))
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                del self._tasks[task]
                task.cancel()

    async def close(self) -> None:
        self._closed = True
        self._fail(EngineError("The engine was stopped."))
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._tasks, *self._watchers, return_exceptions=True)
        await self._session.close()

    def _fill(self) -> None:
        for replica, (batch, index) in self.dispatcher.take():
            task = asyncio.create_task(self._replicas[replica].answer(batch.calls[index]))
            task.add_done_callback(functools.partial(self._finish, replica, batch, index))
            self._tasks[task] = batch

    def _finish(self, replica: int, batch: _Batch, index: int, task: asyncio.Task[Reply]) -> None:
        del self._tasks[task]
        self.dispatcher.finish(replica)
        try:
            if not task.cancelled() and batch in self._batches:
                batch.on_reply(index, task.result())
                batch.left -= 1
        except Exception as error:
            if batch in self._batches:
                self._fail(error)
        if not batch.left and batch in self._batches:
            self._batches.remove(batch)
            batch.done.set_result(None)
        self._fill()

    def _fail(self, error: Exception) -> None:
        """What stops one request here would stop them all, so every waiting thread hears of it now."""
        self.dispatcher.drop_waiting(lambda item: True)
        for task in self._tasks:
            task.cancel()
        while self._batches:
            self._batches.pop().done.set_exception(error)


_engines: dict[tuple[str, str], Engine] = {}
_lock = threading.Lock()
_event_loop: asyncio.AbstractEventLoop | None = None
_shutting_down = threading.Event()


def engine_for(spec: EngineSpec) -> Engine:
    """This process's handle to the engine. It outlives DoFns, which Beam drops when they are idle."""
    with _lock:
        return _engines.setdefault((spec.server_key, spec.options.model_dump_json()), Engine(spec))


@atexit.register
def shut_down() -> None:
    """Closes every engine for good, so that a thread that is still running starts none again."""
    _shutting_down.set()
    for engine in list(_engines.values()):
        engine.close()


def _loop() -> asyncio.AbstractEventLoop:
    global _event_loop
    with _lock:
        if _event_loop is None:
            _event_loop = asyncio.new_event_loop()
            threading.Thread(target=_event_loop.run_forever, name="beam-llm-client", daemon=True).start()
        return _event_loop


def _run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


def _forget_after_fork() -> None:
    """A forked child has none of its parent's threads, so it needs a loop and handles of its own."""
    global _event_loop, _lock
    _event_loop, _lock = None, threading.Lock()
    _engines.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
