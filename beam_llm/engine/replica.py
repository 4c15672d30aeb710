"""Gets one request answered by one replica. This is the only layer that retries."""

import asyncio
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import orjson

from beam_llm.core.errors import EngineError, RowError
from beam_llm.core.options import EngineOptions
from beam_llm.engine.api_key import has_key
from beam_llm.engine.servers import Address, Requeue, Servers
from beam_llm.engine.transport import Poster
from beam_llm.engine.wire import Call, KeyRefusedError, Reply, RetryableError, exchange

FIRST_BACKOFF_SECS = 0.25
_MAX_BACKOFF_SECS = 30.0
_MAX_RETRY_AFTER_SECS = 300.0
_MAX_SILENCE_SECS = 300.0
_MIN_PROBE_SECS, _PROBE_SECS = 5.0, 120.0
# A request is in flight in one crash by chance; in two, it is a suspect.
_CRASHES_TO_SUSPECT = 2
_MAX_RESENDS_AFTER_TIMEOUT = 3
# No token is counted until a prompt's prefill ends, but the cache fills with each chunk of it.
_SIGNS_OF_WORK = re.compile(
    r"^vllm:(?:(?:prompt|generation)_tokens_total|kv_cache_usage_perc)\S* (\S+)$", re.MULTILINE
)


@dataclass(slots=True)
class Failures:
    """What has happened to one request so far, on any replica."""

    crashes: int = 0
    errors: int = 0
    timeouts: int = 0


class Replica:
    """`has_other` tells whether another replica is up, and so could take a request over."""

    def __init__(
        self,
        index: int,
        servers: Servers,
        session: aiohttp.ClientSession,
        options: EngineOptions,
        has_other: Callable[[], bool],
    ) -> None:
        self._index = index
        self._servers = servers
        self._key = servers.key_of(index)
        self._session = session
        self._options = options
        self._has_other = has_other
        self._answered = self._sending = 0
        self._address: Address | None = None
        self._posters: dict[tuple[str, ...], Poster] = {}
        self._turn = asyncio.Lock()
        self._probing = asyncio.Lock()
        self._quiet = asyncio.Event()

    async def answer(self, call: Call, failures: Failures) -> Reply:
        """The reply, or the request's own failure. Raises if it must move, or the server is to blame."""
        answered_before = None
        while True:
            is_suspect, answered = failures.crashes >= _CRASHES_TO_SUSPECT, self._answered
            if is_suspect:
                outcome = await self._try_alone(call, failures)
            else:
                outcome = await self._try(
                    call, self._ready_address() or await self._wait_for_turn(), failures
                )
            if isinstance(outcome, Reply):
                return outcome
            error, address, has_crashed = outcome
            if has_crashed and is_suspect and not error.busy:
                message = "the engine crashed or hung on this request, also when it was sent alone."
                return Reply(error=RowError("engine_crashed", message))
            if has_crashed:
                failures.crashes += not error.busy
                if self._has_other():
                    raise Requeue("is restarting")
            elif failures.errors < self._options.max_request_retries:
                if self._answered == answered_before and self._has_other():
                    failures.errors += 1
                    raise Requeue(f"is not answering ({error})")
                answered_before = self._answered
                backoff = min(FIRST_BACKOFF_SECS * 2**failures.errors, _MAX_BACKOFF_SECS)
                await asyncio.sleep(
                    max(backoff * random.uniform(1, 1.25), min(error.retry_after, _MAX_RETRY_AFTER_SECS))
                )
                # A busy server that answers others is only slow, however long this one waits.
                failures.errors += not (error.busy and self._answered > answered and failures.errors)
            elif not await self._is_serving(call, address):
                raise self._gave_up(address, str(error))
            elif error.busy and failures.errors == self._options.max_request_retries:
                failures.errors += 1  # The server may have come back only just now.
            else:
                return Reply(error=RowError("rejected", f"{error} (tried {failures.errors + 1} times)"))

    async def probe(self, like: Call) -> bool:
        """Whether it answers a trivial request. Waits for a managed one to be ready."""
        try:
            address = await self._servers.address(self._index)
        except Requeue:
            return False
        if await self._is_serving(like, address):
            return True
        await self._has_crashed(address)  # Which restarts it.
        return False

    async def watch(self) -> None:
        """Restarts a managed server that has requests but does no work. /health misses that."""
        silence = min(_MAX_SILENCE_SECS, self._options.request_timeout_secs / 2)
        last, since = None, time.monotonic()
        while True:
            await asyncio.sleep(silence / 8)
            address = self._address if self._sending else None
            work = await self._signs_of_work(address, silence / 8) if address else None
            if address is None or work == [] or (address, self._answered, work) != last:
                last, since = (address, self._answered, work), time.monotonic()
            elif time.monotonic() - since > silence:
                self._servers.restart(self._index, address)

    def _ready_address(self) -> Address | None:
        return None if self._turn.locked() else self._servers.ready.get(self._index)

    async def _wait_for_turn(self) -> Address:
        async with self._turn:
            return await self._servers.address(self._index)

    async def _try_alone(
        self, call: Call, failures: Failures
    ) -> Reply | tuple[RetryableError, Address, bool]:
        async with self._turn:
            while self._sending:
                self._quiet.clear()
                await self._quiet.wait()
            async with self._servers.isolation(self._index):
                return await self._try(call, await self._servers.address(self._index), failures)

    async def _try(
        self, call: Call, address: Address, failures: Failures
    ) -> Reply | tuple[RetryableError, Address, bool]:
        """A reply, or else the error, where it happened, and whether that server has crashed."""
        ahead, answered = self._sending, self._answered
        self._sending += 1
        self._address = address
        try:
            return await self._send(call, address)
        except RetryableError as error:
            return error, address, await self._has_crashed(address)
        except TimeoutError:
            # Those sent after it may have overtaken it on the way.
            served, ahead = self._answered - answered, max(ahead, self._sending - 1)
            failures.timeouts += 1
            # The server hardly got through the requests ahead, so this one may have been in its queue.
            was_queued = served < 2 * ahead and failures.timeouts <= _MAX_RESENDS_AFTER_TIMEOUT
            if (was_queued and served) or await self._is_serving(call, address):
                if was_queued:
                    raise Requeue("has a queue", window=max((served or ahead) // 2, 1)) from None
                return Reply(error=RowError("timeout", "no answer in time. Raise request_timeout_secs."))
            if not self._servers.managed:
                raise self._gave_up(address, "a request timed out") from None
            self._servers.restart(self._index, address)
            return RetryableError("the engine hung"), address, True
        finally:
            self._sending -= 1
            if not self._sending:
                self._quiet.set()

    async def _send(self, call: Call, address: Address) -> Reply:
        poster, had_key = self._poster(call, address), bool(self._key.value)
        try:
            async with asyncio.timeout(call.timeout or self._options.request_timeout_secs):
                reply = await exchange(poster, self._options.model_name, call)
        except KeyRefusedError as error:
            if error.status != 401 or had_key or has_key(call.headers) or not self._key.fall_back():
                raise self._key.refused(poster.url, error.status) from None
            return await self._send(call, address)
        self._answered += reply.body is not None
        return reply

    def _poster(self, call: Call, address: Address) -> Poster:
        key = (address.base_url, call.route.path, repr(call.headers), repr(call.query), self._key.value)
        if key not in self._posters:
            assert self._session.connector
            headers = {**self._key.headers, **(call.headers or {})}
            url = call.route.url(address.base_url)
            self._posters[key] = Poster(self._session.connector, url, headers, call.query or {})
        return self._posters[key]

    async def _has_crashed(self, address: Address) -> bool:
        if not self._servers.managed:
            return False
        if not self._servers.is_replaced(self._index, address):
            try:
                await self._get(address, "/health", secs=10)
            except TimeoutError:
                pass  # Slow, or else hung, which `watch` tells apart.
            except aiohttp.ClientError:
                self._servers.restart(self._index, address)
        return self._servers.is_replaced(self._index, address)

    async def _is_serving(self, failed: Call, address: Address) -> bool:
        """Whether the server answers anything from now on, if only a trivial request."""
        body = orjson.dumps({**failed.route.probe, "model": self._options.model_name})
        secs = min(_PROBE_SECS, max(failed.timeout or self._options.request_timeout_secs, _MIN_PROBE_SECS))
        answered = self._answered
        async with self._probing:
            if self._answered == answered and not self._servers.is_replaced(self._index, address):
                with suppress(RetryableError, TimeoutError):
                    await self._send(
                        Call(failed.route, body, None, secs, failed.headers, failed.query), address
                    )
                    return True
        return self._answered > answered

    async def _signs_of_work(self, address: Address, secs: float) -> list[str] | None:
        """vLLM's metrics that change as it works: empty if it keeps none, and None if it does not answer."""
        try:
            return _SIGNS_OF_WORK.findall(await self._get(address, "/metrics", max(secs, 1)))
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def _get(self, address: Address, path: str, secs: float) -> str:
        url = address.base_url.removesuffix("/v1") + path
        async with asyncio.timeout(secs), self._session.get(url, raise_for_status=True) as response:
            return await response.text()

    def _gave_up(self, address: Address, what: str) -> Exception:
        if self._has_other():
            return Requeue(f"is not answering ({what})")
        return EngineError(
            f"The server at {address.base_url} is not answering requests ({what}). "
            "Check it, or raise max_request_retries or request_timeout_secs."
        )
