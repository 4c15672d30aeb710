"""A process's one handle to each engine, on one event loop that all of its threads share."""

import asyncio
import atexit
import logging
import os
import resource
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import uvloop

from beam_llm.core.errors import EngineError
from beam_llm.engine.managed import ManagedServers
from beam_llm.engine.pool import Batch, Pool
from beam_llm.engine.servers import Servers
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import Call, Reply

_LOGGER = logging.getLogger("beam_llm")
_OPEN_FILES = 65536


class Engine:
    """Sends requests to one model's servers. Nothing starts before `start` or the first request."""

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._closed = threading.Event()
        """Set, and replaced, by each `close`. It ends an opening that is under way."""
        self._swap_lock = threading.Lock()
        self._is_started = False
        self._users: set[object] = set()
        self._users_lock = threading.Lock()

    @property
    def notes(self) -> tuple[str, ...]:
        return self._pool.servers.notes if self._pool else ()

    @property
    def servers(self) -> Servers:
        """Asking for them downloads a managed model."""
        return self._open().servers

    def wants_more(self) -> bool:
        """Whether few submitted calls still wait, and it is this thread's turn to bring more."""
        pool, caller = self._pool, threading.get_ident()
        with self._swap_lock:
            if pool and not pool.dispatcher.may_fetch(caller, time.monotonic()):
                return False
        return not (pool and pool.servers.seat) or _run(pool.confirm_fetch(caller))

    def end_turn(self) -> None:
        """Says that this thread has no more to bring."""
        if pool := self._pool:
            pool.dispatcher.end_turn(threading.get_ident())

    def start(self) -> None:
        """Downloads and starts a managed engine in the background. The first request meets any failure."""

        def run(closed: threading.Event) -> None:
            try:
                self._open(closed).servers.start()
            except Exception as error:
                _LOGGER.info("The engine did not start early: %s", error)

        if self.spec.model and not self._is_started:
            self._is_started = True
            threading.Thread(target=run, args=[self._closed], name="beam-llm-start", daemon=True).start()

    def submit(self, calls: Sequence[Call], on_reply: Callable[[int, Reply], None]) -> Future[None]:
        """Queues `calls`, to be sent in their order. The future is done when all have replies.

        `on_reply` gets each call's index and reply as it arrives. It runs on the shared loop, so
        it must not block.
        """
        batch = Batch(calls, on_reply, left=len(calls))
        if calls:
            _run(self._open().submit(batch))
        else:
            batch.done.set_result(None)
        return batch.done

    def cancel(self, futures: Iterable[Future[None]]) -> None:
        """Withdraws submitted calls. Once it returns, no more of their replies are handed over."""
        if (unfinished := {future for future in futures if not future.done()}) and (pool := self._pool):
            _run(pool.cancel(unfinished))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No further request is sent meanwhile. Those in flight still get their replies."""
        if pool := self._pool:
            _run(pool.pause(1))
        try:
            yield
        finally:
            if pool:
                _run(pool.pause(-1))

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
        with self._swap_lock:
            self._closed.set()
            self._closed, self._is_started = threading.Event(), False
            pool, self._pool = self._pool, None
        if pool:
            _run(pool.close())
            pool.servers.close()

    def _open(self, closed: threading.Event | None = None) -> Pool:
        spec, closed = self.spec, closed or self._closed
        with self._lock:
            if _shutting_down.is_set() or closed.is_set():
                raise EngineError("The engine was stopped.")
            if (pool := self._pool) is None:
                servers = (
                    ManagedServers(spec, spec.model, closed)
                    if spec.model
                    else Servers(spec.options.endpoint or (), spec.options.api_key_secret)
                )
                with self._swap_lock:
                    if closed.is_set():
                        servers.close()
                        raise EngineError("The engine was stopped.")
                    pool = self._pool = _run(Pool.open(servers, spec))
            return pool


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
            _allow_many_sockets()
            _event_loop = uvloop.new_event_loop()
            threading.Thread(target=_event_loop.run_forever, name="beam-llm-client", daemon=True).start()
        return _event_loop


def _allow_many_sockets() -> None:
    """Each request in flight holds one, and the usual soft limit of 1,024 is less than one GPU's window."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a cap below its hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


def _forget_after_fork() -> None:
    """A forked child has none of its parent's threads, so it needs a loop and handles of its own."""
    global _event_loop, _lock
    _event_loop, _lock = None, threading.Lock()
    _engines.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
