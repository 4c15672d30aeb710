"""Calls whose bodies are too large to keep, and so are made just before they are sent."""

import asyncio
import dataclasses
from collections.abc import Callable

from beam_llm.core.errors import RowError
from beam_llm.engine.replica import Failures, Replica
from beam_llm.engine.wire import Call, Reply

MAX_HELD_BYTES = 256 << 20
"""No further body is loaded while a replica's requests in flight have this much."""
_LOADS_AT_ONCE = 16


@dataclasses.dataclass(slots=True, kw_only=True)
class LazyCall(Call):
    load: Callable[[bytes], bytes]
    """Makes what is sent from `body`. It may block, and a `RowError` fails this call alone."""


class Loader:
    """Loads and sends one replica's lazy calls."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._turns = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._held = 0
        self._freed = asyncio.Event()

    async def answer(self, call: LazyCall, failures: Failures) -> Reply:
        async with self._turns:
            while self._held >= MAX_HELD_BYTES:
                self._freed.clear()
                await self._freed.wait()
            try:
                body = await asyncio.to_thread(call.load, call.body)
            except RowError as error:
                return Reply(error=error.with_traceback(None))
        self._held += len(body)
        try:
            return await self._replica.answer(dataclasses.replace(call, body=body), failures)
        finally:
            self._held -= len(body)
            self._freed.set()
