"""One HTTP exchange with an OpenAI-compatible server, and what its outcome means."""

import asyncio
import email.utils
import functools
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
from beam_llm.engine.api_key import KeyMask
from beam_llm.engine.replies import malformed_field, malformed_result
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
    texts: tuple[str, ...] = ()
    """The request's fields that take one text or a list of them."""
    is_versioned: bool = True
    """False for vLLM's own APIs, which lie beside `/v1`."""
    is_optional: bool = False
    """If so, a server that lacks this API fails only the request."""

    def url(self, base_url: str) -> str:
        return (base_url if self.is_versioned else base_url.removesuffix("/v1")) + self.path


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
    rewrite: "Callable[[dict[str, Any]], Reply] | None" = None
    """Makes the reply from a well-formed body. It runs on the shared loop, so it must not block."""
    may_join: bool = False
    """Whether it may go in a list with others, and so get no token counts. It must hold one text or pair."""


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
    """The body as strict JSON, if that is at hand."""


class RetryableError(Exception):
    """A transient failure, after which the request is worth sending again."""

    def __init__(self, what: str, *, busy: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(what)
        self.busy = busy
        """True if the server is overloaded or unreachable."""
        self.retry_after = retry_after


class KeyRefusedError(Exception):
    """The server wants a key, or another one."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class NotFoundError(ConfigurationError):
    """The server has no such model or API."""


async def exchange(poster: Poster, model_name: str, call: Call) -> Reply:
    """Sends `call` once. Neither the reply nor an error holds the request's key.

    Raises `RetryableError`, `KeyRefusedError`, or `ConfigurationError` if no request could succeed.
    """
    try:
        return await _exchange(poster, model_name, call)
    except RetryableError as error:
        error.args = (poster.mask.message(str(error)),)
        raise


async def _exchange(poster: Poster, model_name: str, call: Call) -> Reply:
    try:
        response = await poster.post(call.body)
        try:
            if response.status == 200 and call.listener:
                return await _listen(response, call.listener, poster.mask)
            data = poster.mask.data(await response.content.read())
        finally:
            response.connection.release()  # Which closes it, unless the body was read to its end.
    except transport.ERRORS as error:
        unreachable = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        raise RetryableError(f"{type(error).__name__}: {error}", busy=unreachable) from None
    if response.status != 200:
        try:
            return _refusal(response, data, poster, model_name)
        except ConfigurationError as error:
            if not call.route.is_optional:
                raise
            return Reply(error=RowError("rejected", str(error)), refused=True)
    try:
        reply = Reply(orjson.loads(data), text=data)
    except orjson.JSONDecodeError:
        reply = Reply(_loads(data))
    if not isinstance(reply.body, dict):
        raise RetryableError(f"the reply is not a JSON object: {_excerpt(data)}")
    call.route.validate(reply.body)
    return call.rewrite(reply.body) if call.rewrite else reply


def _validate_choices(body: dict[str, Any]) -> None:
    if not body.get("choices"):
        raise RetryableError(f"the reply has no choices: {str(body)[:200]}")
    _validate_fields(body)


def _validate_fields(body: dict[str, Any]) -> None:
    """For a whole reply, or one event of a stream."""
    if field := malformed_field(body):
        raise RetryableError(f"the reply has a malformed {field}: {str(body)[:500]}")
    for choice in body.get("choices") or ():
        if choice.get("finish_reason") in ("abort", "error"):
            raise RetryableError("the server gave up on the request")


def _validate_results(name: str, body: dict[str, Any]) -> None:
    if field := malformed_result(body, name):
        raise RetryableError(f"the reply has a malformed {field}: {str(body)[:500]}")


def _pooling_route(path: str, result: str, *texts: str, is_versioned: bool = False) -> Route:
    validate = functools.partial(_validate_results, result)
    return Route(path, dict.fromkeys(texts, "Hi"), validate, texts, is_versioned)


ROUTES = {
    "chat": Route(
        "/chat/completions",
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
        _validate_choices,
    ),
    "completions": Route("/completions", {"prompt": "Hi", "max_tokens": 1}, _validate_choices),
    "embed": _pooling_route("/embeddings", "embedding", "input", is_versioned=True),
    "score": _pooling_route("/score", "score", "queries", "documents"),
    "classify": _pooling_route("/classify", "probs", "input"),
}


def parse_body(data: bytes | str) -> dict[str, Any]:
    """The JSON object in `data`, or else its start as a message."""
    body = _loads(data)
    return body if isinstance(body, dict) else {"message": _excerpt(data)}


def _loads(data: bytes | str) -> Any:
    """None if it is not JSON."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        with suppress(ValueError, RecursionError):
            return json.loads(data)  # Some servers write -Infinity.
    return None


def _excerpt(data: bytes | str) -> str:
    return data[:500] if isinstance(data, str) else data[:500].decode(errors="replace")


def _refusal(response: Posted, data: bytes, poster: Poster, model_name: str) -> Reply:
    status, body = response.status, parse_body(data)
    error = body["error"] if isinstance(body.get("error"), dict) else body
    said = str(error.get("message") or error.get("error") or error.get("detail") or response.reason)
    message = poster.mask.message(said)[:1000]
    if status >= 500 or status in (408, 429):
        wait = _retry_after(response.headers.get("Retry-After", ""))
        raise RetryableError(f"HTTP {status}: {message}", busy=status in _BUSY, retry_after=wait)
    if status in (401, 403):
        raise KeyRefusedError(status)
    if status in (404, 405) or status < 400:
        raise NotFoundError(f"{poster.url} answered HTTP {status}: {message} Check model_name and endpoint.")
    # vLLM has no code for these two; only its wording tells them from other refusals.
    if said.startswith("As of transformers") and "must provide a chat template" in said:
        raise no_chat_template(model_name)
    too_long = (
        error.get("param") in ("input_tokens", "input_text")
        or error.get("code") == "context_length_exceeded"
        or error.get("type") == "exceed_context_size_error"  # llama.cpp
        or "maximum context length" in said
    )
    return Reply(error=RowError("prompt_too_long" if too_long else "rejected", message), refused=True)


def _retry_after(header: str) -> float:
    """Seconds to wait, from a number or a date."""
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError):
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


async def _listen(response: Posted, listener: Callable[[Iterator[Chunk]], Any], mask: KeyMask) -> Reply:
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
    transcript = Transcript()
    finished: dict[int, bool] = {}
    events = _events(response, mask)
    try:
        async for event in mask.stream(events) if mask else events:
            if chunk := transcript.add(event):
                for choice in event["choices"]:
                    index = choice.get("index") or 0
                    finished[index] = finished.get(index) or choice.get("finish_reason") is not None
                chunks.put(chunk)
            if outcome.done() and finished and not any(finished.values()):
                response.connection.close()  # vLLM stops generating when the connection goes.
                break
        else:
            if not (finished and all(finished.values())):
                raise RetryableError("the stream ended before the answer did")
    finally:
        chunks.put(None)
    reply = await asyncio.wrap_future(outcome)
    reply.body = transcript.reply()
    if mask:  # A tool call's arguments are whole only now.
        reply.body = parse_body(mask.data(json.dumps(reply.body).encode()))
    return reply


async def _events(response: Posted, mask: KeyMask) -> AsyncIterator[dict[str, Any]]:
    pending = b""
    async for data in response.content.iter_any():
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            payload = line.removeprefix(b"data:").strip()
            if line.startswith(b"data:") and payload not in (b"", b"[DONE]"):
                event = _loads(payload := mask.data(payload))
                if not isinstance(event, dict):
                    raise RetryableError(f"the stream's event is not a JSON object: {_excerpt(payload)}")
                if event.get("error") is not None:
                    raise RetryableError(f"the stream broke off: {str(event['error'])[:500]}")
                _validate_fields(event)
                yield event
