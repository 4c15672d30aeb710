"""POSTs over aiohttp's connection pool and response parser.

`ClientSession.post` builds every header anew and starts a task for each body, which doubles what a
request costs. One process sends a whole machine's requests, and all have the same headers.
"""

import asyncio
from collections.abc import Mapping
from typing import Any, NamedTuple

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from beam_llm.core.errors import ConfigurationError
from beam_llm.engine.api_key import KeyMask

ERRORS = (aiohttp.ClientError, aiohttp.EofStream, HttpProcessingError)
"""What a broken exchange raises."""
_CONNECT_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


class Posted(NamedTuple):
    """A response whose body is still to come. The reader must release its connection."""

    status: int
    reason: str
    headers: Mapping[str, str]
    content: aiohttp.StreamReader
    connection: Connection


class Poster:
    """Sends JSON to one URL. It follows no redirect, which would take a key to another host."""

    def __init__(
        self, connector: aiohttp.BaseConnector, url: str, headers: Mapping[str, str], query: Mapping[str, Any]
    ) -> None:
        self.url = url
        self.mask = KeyMask(headers)
        self._connector = connector
        own = {"Content-Type": "application/json", "Accept-Encoding": "identity", **headers}
        self._request = aiohttp.ClientRequest(
            "POST", URL(url), params=query, headers=own, loop=asyncio.get_running_loop()
        )
        self._request.headers.popall("Content-Length", None)
        lines = [f"POST {self._request.url.raw_path_qs} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in self._request.headers.items()]
        if not all(map(str.isprintable, lines)):
            raise ConfigurationError("extra_headers holds a line break or another control character.")
        self._head = "\r\n".join([*lines, "Content-Length: "]).encode()

    async def post(self, body: bytes) -> Posted:
        connection = await self._connector.connect(self._request, [], _CONNECT_TIMEOUT)
        try:
            protocol, transport = connection.protocol, connection.transport
            if protocol is None or transport is None or transport.is_closing():
                raise aiohttp.ServerDisconnectedError
            protocol.set_response_params(read_until_eof=True)
            transport.write(b"%b%d\r\n\r\n%b" % (self._head, len(body), body))
            message, content = await protocol.read()
            while message.code < 200:  # Such as 100 Continue.
                message, content = await protocol.read()
        except BaseException:
            connection.close()
            raise
        if transport.get_write_buffer_size():  # It answered before it had read the whole request.
            protocol.force_close()
        return Posted(message.code, message.reason, message.headers, content, connection)
