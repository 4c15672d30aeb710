"""One HTTP exchange with an OpenAI-compatible server, and what its outcome means."""

import asyncio
import email.utils
import json
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson

from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.stream import Chunk, Transcript
from beam_llm.engine import transport
from beam_llm.engine.servers import refused_key
from beam_llm.engine.spec import no_chat_template
from beam_llm.engine.transport import Posted, Poster

_BUSY = (429, 502, 503)


@dataclass(frozen=True)
class Route:
    """One of a server's APIs."""

    path: str
    probe: Mapping[str, Any]
    """The smallest request, without its model. It tells whether a server answers at all."""
    validate: Callable[[dict[str, Any]], None] = lambda body: None
    """Raises `RetryableError` unless a reply is well formed."""


@dataclass(slots=True)
class Call:
    route: Route
    body: bytes
    """JSON that starts with the prompt, so that bodies share a prefix as far as prompts do."""
    listener: Callable[[Iterator[Chunk]], Any] | None = None
    """Reads a streamed answer, on a thread of its own. When it returns, the request is cancelled."""
    timeout: float | None = None
    headers: Mapping[str, str] | None = None
    query: Mapping[str, str] | None = None


@dataclass(slots=True)
class Reply:
    body: dict[str, Any] | None = None
    error: RowError | None = None
    """Without a body, why the request failed. With one, why the listener did."""
    value: Any = None
    """What the listener returned."""
    refused: bool = False
    """Whether the same server would fail the same request again."""
    text: bytes | None = None
    """The body as the server sent it, if that was strict JSON."""


class RetryableError(Exception):
    """A transient failure, after which the request is worth sending again."""

    def __init__(self, what: str, *, busy: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(what)
        self.busy = busy
        """True if the server is overloaded or unreachable."""
        self.retry_after = retry_after


async def exchange(poster: Poster, model_name: str, call: Call) -> Reply:
    """Sends `call` once. Raises `RetryableError`, or `ConfigurationError` if no request could succeed."""
    try:
        response = await poster.post(call.body)
        try:
            if response.status == 200 and call.listener:
                return await _listen(response, call.listener)
            data = await response.content.read()
        finally:
            response.connection.release()  # Which closes it, unless the body was read to its end.
    except transport.ERRORS as error:
        unreachable = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        raise RetryableError(f"{type(error).__name__}: {error}", busy=unreachable) from None
    if response.status != 200:
        return _refusal(response, data, poster.url, model_name)
    try:
        reply = Reply(orjson.loads(data), text=data)
    except orjson.JSONDecodeError:
        reply = Reply(parse_body(data))
    if not isinstance(reply.body, dict):
        raise RetryableError(f"the reply is not a JSON object: {str(reply.body)[:200]}")
    call.route.validate(reply.body)
    return reply


def _validate_choices(body: dict[str, Any]) -> None:
    if not body.get("choices"):
        raise RetryableError(f"the reply has no choices: {str(body)[:200]}")
    for choice in body["choices"]:
        _check_finish(choice.get("finish_reason"))


ROUTES = {
    "chat": Route(
        "/chat/completions",
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
        _validate_choices,
    ),
    "completions": Route("/completions", {"prompt": "Hi", "max_tokens": 1}, _validate_choices),
}


def _check_finish(reason: str | None) -> None:
    if reason in ("abort", "error"):
        raise RetryableError("the server gave up on the request")


def parse_body(data: bytes | str) -> dict[str, Any]:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            body = json.loads(data)  # Some servers write -Infinity.
        except ValueError:
            body = None
    if isinstance(body, dict):
        return body
    return {"message": data[:500] if isinstance(data, str) else data[:500].decode(errors="replace")}


def _refusal(response: Posted, data: bytes, url: str, model_name: str) -> Reply:
    status, body = response.status, parse_body(data)
    error = body["error"] if isinstance(body.get("error"), dict) else body
    message = str(error.get("message") or error.get("error") or error.get("detail") or response.reason)[:1000]
    if status >= 500 or status in (408, 429):
        wait = _retry_after(response.headers.get("Retry-After", ""))
        raise RetryableError(f"HTTP {status}: {message}", busy=status in _BUSY, retry_after=wait)
    if status in (401, 403):
        raise refused_key(url, status)
    if status in (404, 405) or status < 400:
        raise ConfigurationError(f"{url} answered HTTP {status}: {message} Check model_name and endpoint.")
    # vLLM has no code for these two; only its wording tells them from other refusals.
    if message.startswith("As of transformers") and "must provide a chat template" in message:
        raise no_chat_template(model_name)
    too_long = (
        error.get("param") in ("input_tokens", "input_text")
        or error.get("code") == "context_length_exceeded"
        or "maximum context length" in message
    )
    return Reply(error=RowError("prompt_too_long" if too_long else "rejected", message), refused=True)


def _retry_after(header: str) -> float:
    """Seconds to wait, from a number or a date."""
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError):
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


async def _listen(response: Posted, listener: Callable[[Iterator[Chunk]], Any]) -> Reply:
    chunks: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()
    outcome: Future[Reply] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(Reply(value=listener(iter(chunks.get, None))))
        except RowError as error:
            outcome.set_result(Reply(error=error))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    transcript, finished = Transcript(), False
    try:
        async for event in _events(response):
            if chunk := transcript.add(event):
                _check_finish(chunk.finish_reason)
                finished = finished or chunk.finish_reason is not None
                chunks.put(chunk)
            if outcome.done() and not finished:
                response.connection.close()  # vLLM stops generating when the connection goes.
                break
        else:
            if not finished:
                raise RetryableError("the stream ended before the answer did")
    finally:
        chunks.put(None)
    reply = await asyncio.wrap_future(outcome)
    reply.body = transcript.reply()
    return reply


async def _events(response: Posted) -> AsyncIterator[dict[str, Any]]:
    pending = b""
    async for data in response.content.iter_any():
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            payload = line.removeprefix(b"data:").strip()
            if line.startswith(b"data:") and payload != b"[DONE]":
                event = parse_body(payload)
                if "error" in event:
                    raise RetryableError(f"the stream broke off: {str(event['error'])[:500]}")
                yield event
