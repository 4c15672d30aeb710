"""Gets one request answered by one replica. This is the only layer that retries."""

import asyncio
import random
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp
import orjson

from beam_llm.core.errors import EngineError, RowError
from beam_llm.core.options import EngineOptions
from beam_llm.engine.servers import Address, Servers
from beam_llm.engine.wire import Call, Reply, RetryableError, exchange

FIRST_BACKOFF_SECS = 0.25
_MAX_BACKOFF_SECS = 30.0
_MAX_RETRY_AFTER_SECS = 300.0
_MAX_SILENCE_SECS = 300.0
_MIN_PROBE_SECS, _PROBE_SECS = 5.0, 120.0
# A request is in flight in one crash by chance; in two, it is a suspect.
_CRASHES_TO_SUSPECT = 2
_TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\S* (\S+)$", re.MULTILINE)


class Replica:
    def __init__(
        self, index: int, servers: Servers, session: aiohttp.ClientSession, options: EngineOptions
    ) -> None:
        self._index = index
        self._servers = servers
        self._session = session
        self._options = options
        self._answered = 0
        self._sending: dict[object, Address] = {}
        self._turn = asyncio.Lock()
        self._probing = asyncio.Lock()
        self._quiet = asyncio.Event()
        self._quiet.set()

    async def answer(self, call: Call) -> Reply:
        """The reply, or the request's own failure. Raises if the server is to blame."""
        crashes = faults = 0
        retries = self._options.max_request_retries
        while True:
            suspect, answered = crashes >= _CRASHES_TO_SUSPECT, self._answered
            async with self._exclusive() if suspect else self._shared() as address:
                try:
                    return await self._send(call, address)
                except TimeoutError:
                    if await self._is_serving(call, address):
                        return Reply(
                            error=RowError("timeout", "no answer in time. Raise request_timeout_secs.")
                        )
                    if not self._servers.managed:
                        raise self._gave_up(address, "a request timed out") from None
                    self._servers.restart(self._index, address)
                    fault, crashed = RetryableError("the engine hung"), True
                except RetryableError as caught:
                    fault, crashed = caught, await self._has_crashed(address)
            if crashed:
                if suspect and not fault.busy:
                    message = "the engine crashed or hung on this request, also when it was sent alone."
                    return Reply(error=RowError("engine_crashed", message))
                crashes += not fault.busy
            elif faults < retries:
                backoff = min(FIRST_BACKOFF_SECS * 2**faults, _MAX_BACKOFF_SECS) * random.uniform(1, 1.25)
                await asyncio.sleep(max(backoff, min(fault.retry_after, _MAX_RETRY_AFTER_SECS)))
                # A busy server that answers others is only slow, however long this one waits.
                faults += not (fault.busy and self._answered > answered and faults)
            elif not await self._is_serving(call, address):
                raise self._gave_up(address, str(fault))
            elif fault.busy and faults == retries:
                faults += 1  # The server may have come back only just now.
            else:
                return Reply(error=RowError("rejected", f"{fault} (tried {faults + 1} times)"))

    async def watch(self) -> None:
        """Restarts a managed server that has requests but makes no tokens. /health misses that."""
        silence = min(_MAX_SILENCE_SECS, self._options.request_timeout_secs / 2)
        last, since = None, time.monotonic()
        while True:
            await asyncio.sleep(silence / 8)
            address = next(iter(self._sending.values()), None)
            tokens = await self._tokens_made(address, silence / 8) if address else None
            if address is None or tokens == [] or (address, self._answered, tokens) != last:
                last, since = (address, self._answered, tokens), time.monotonic()
            elif time.monotonic() - since > silence:
                self._servers.restart(self._index, address)

    @asynccontextmanager
    async def _shared(self) -> AsyncIterator[Address]:
        async with self._turn:
            address = await self._servers.address(self._index)
        with self._counted(address):
            yield address

    @asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[Address]:
        async with self._turn:
            await self._quiet.wait()
            async with self._servers.isolation(self._index):
                address = await self._servers.address(self._index)
                with self._counted(address):
                    yield address

    @contextmanager
    def _counted(self, address: Address) -> Iterator[None]:
        self._sending[key := object()] = address
        self._quiet.clear()
        try:
            yield
        finally:
            del self._sending[key]
            if not self._sending:
                self._quiet.set()

    async def _send(self, call: Call, address: Address) -> Reply:
        async with asyncio.timeout(call.timeout or self._options.request_timeout_secs):
            reply = await exchange(self._session, address.base_url, self._options.model_name, call)
        self._answered += reply.body is not None
        return reply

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

    async def _tokens_made(self, address: Address, secs: float) -> list[str] | None:
        """vLLM's token counters: empty if it keeps none, and None if it does not answer."""
        try:
            return _TOKEN_COUNTERS.findall(await self._get(address, "/metrics", max(secs, 1)))
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def _get(self, address: Address, path: str, secs: float) -> str:
        url = address.base_url.removesuffix("/v1") + path
        async with asyncio.timeout(secs), self._session.get(url, raise_for_status=True) as response:
            return await response.text()

    def _gave_up(self, address: Address, what: str) -> EngineError:
        return EngineError(
            f"The server at {address.base_url} is not answering requests ({what}). "
            "Check it, or raise max_request_retries or request_timeout_secs."
        )
