"""A server that answers at once, in vLLM's shapes, and fails on request. For faults and speed only.

A word in a prompt picks a fault: see `_fault`. As a program it takes `vllm serve`'s arguments,
and `--fault` picks a way to fail at start-up.
"""

import argparse
import asyncio
import base64
import hashlib
import json
import math
import os
import re
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from aiohttp import web

MODEL = "stand-in"
MAX_MODEL_LEN = 2048
DIMENSIONS = 384
# As the last byte of a float32, each of these makes a small number.
_EXPONENTS = bytes([0x3C, 0x3D, 0xBC, 0xBD] * 64)
STARTUP_LOGS = {
    "memory": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
    "context": "ValueError: To serve at least one request with the model's max seq len (131072), "
    "16.00 GiB KV cache is needed. Based on the available memory, "
    "the estimated maximum model length is 9000.",
    "driver": "RuntimeError: The NVIDIA driver on your system is too old (found version 12020).",
    "shm": "RuntimeError: Insufficient space in /dev/shm for shared-memory allocation: 160 MiB required",
    "strange": "RuntimeError: something that nobody has seen before",
}


def prompt_text(body):
    if "messages" in body:
        return "\n".join(str(message.get("content")) for message in body["messages"])
    return body["prompt"] if "prompt" in body else "\n".join(texts_of(body))


def texts_of(body):
    """A request's prompt, or each text of its list. A query and its document are one text."""
    lists = [body[name] for name in ("input", "queries", "documents") if name in body]
    if not lists:
        return [prompt_text(body)]
    return list(map("\n".join, zip(*([x] if isinstance(x, str) else x for x in lists), strict=True)))


def vector_of(text, dimensions=DIMENSIONS):
    """As little-endian float32. A text with "!NAN" gets NaN."""
    data = bytearray(hashlib.shake_128(text.encode()).digest(4 * dimensions))
    data[3::4] = data[3::4].translate(_EXPONENTS)
    return b"\xff" * len(data) if "!NAN" in text else bytes(data)


def score_of(text):
    return len(text) / 10 - 2


def answer_to(text):
    return f"answer to {text[-40:]}"


def tokenize(text):
    """A token is up to four letters, perhaps after a space, or else one character. Its id is its bytes."""
    return [int.from_bytes(token.encode()) for token in re.findall(r"(?s) ?[A-Za-z]{1,4}|.", text)]


def token_logprobs(body):
    """For `logprob_token_ids`. A token is likely in proportion to how often the prompt has it."""
    counts = Counter(tokenize(prompt_text(body)))
    top = {
        f"token_id:{token}": math.log(counts[token] / counts.total()) if counts[token] else -50.0
        for token in body["logprob_token_ids"]
    }
    best = max(top, key=top.get)
    if "messages" not in body:
        return {"tokens": [best], "token_logprobs": [top[best]], "top_logprobs": [top], "text_offset": [0]}
    entries = {token: {"token": token, "logprob": top[token], "bytes": list(token.encode())} for token in top}
    return {"content": [{**entries[best], "top_logprobs": list(entries.values())}]}


def error(status, message, kind="BadRequestError", param=None, headers=None):
    body = {"error": {"message": message, "type": kind, "param": param, "code": status}}
    return web.json_response(body, status=status, headers=headers)


def event_stream(*events):
    """A whole streamed reply. An event that is text is sent as it is."""
    lines = [event if isinstance(event, str) else json.dumps(event) for event in (*events, "[DONE]")]
    return web.Response(text="".join(f"data: {line}\n\n" for line in lines), content_type="text/event-stream")


class StandIn:
    def __init__(self, model=MODEL, record=True):
        self.model = self.root = model
        self.adapters = {}
        """The folder of each, by the name that it is served under."""
        self.max_model_len = MAX_MODEL_LEN
        self.key = None
        self.is_loading = False
        self.delay = 0
        self.quota = math.inf
        """Once it has answered this many requests, the others wait until their client goes."""
        self.intercept = lambda body, request: None
        """May return a web.Response, or a dict of fields for the reply's message."""
        self.requests = []
        self.authorizations = set()
        """Every Authorization header that any route was sent, and None if a request had none."""
        self.most_in_flight = self.tokens_streamed = self.answered = 0
        self.on_crash = None
        self._record = record
        self._in_flight = 0
        self._tries = Counter()
        self._hung = self.is_prefilling = False
        self._cache_usage = 0.0

    @property
    def prompts(self):
        return [text for body in self.requests for text in texts_of(body)]

    def app(self):
        app = web.Application(client_max_size=2**28)
        for path in ("/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/score", "/classify"):
            app.router.add_post(path, self._generate)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        return app

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._runner = web.AppRunner(
            self.app(), access_log=None, shutdown_timeout=0.01, handler_cancellation=True
        )
        self._call(self._runner.setup())
        self._call(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    def __exit__(self, *_):
        if self._thread.is_alive():
            self._call(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _unauthorized(self, request):
        self.authorizations.add(request.headers.get("Authorization"))
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return None

    async def _health(self, request):
        return web.Response()

    async def _metrics(self, request):
        self.authorizations.add(request.headers.get("Authorization"))
        tokens = f'vllm:generation_tokens_total{{engine="0"}} {self.answered}.0\n'
        if self.is_prefilling:
            self._cache_usage += 0.001
            tokens += f'vllm:kv_cache_usage_perc{{engine="0"}} {self._cache_usage}\n'
        most = f"stand_in:most_in_flight {self.most_in_flight}\n"
        return web.Response(text=most + tokens)

    async def _models(self, request):
        model = {"id": self.model, "object": "model", "root": self.root, "max_model_len": self.max_model_len}
        adapters = [{"id": name, "root": root, "parent": self.model} for name, root in self.adapters.items()]
        refusal = error(503, "Loading") if self.is_loading else self._unauthorized(request)
        return (
            web.json_response({"object": "list", "data": [model, *adapters]}) if refusal is None else refusal
        )

    async def _tokenize(self, request):
        tokens = tokenize((await request.json())["prompt"])
        return web.json_response(
            {"count": len(tokens), "max_model_len": self.max_model_len, "tokens": tokens}
        )

    async def _generate(self, request):
        body = await request.json()
        if self._record:
            self.requests.append(body)
        self._in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self._in_flight)
        try:
            outcome = self._unauthorized(request)
            for step in (self._refusal, self.intercept):
                outcome = step(body, request) if outcome is None else outcome
            outcome = await self._fault(body, request) if outcome is None else outcome
            if isinstance(outcome, web.Response):
                return outcome
            if self.delay:
                await asyncio.sleep(self.delay)
            if self.answered >= self.quota:
                await asyncio.sleep(3600)
            self.answered += 1
            if "completions" not in request.path:
                return web.json_response(self._pooled(body, request.path))
            if body.get("stream"):
                return await self._stream(body, request)
            return web.json_response(self._reply(body, outcome or {}))
        finally:
            self._in_flight -= 1

    def _refusal(self, body, request):
        texts = texts_of(body)
        if body["model"] not in (self.model, *self.adapters):
            return error(404, f"The model `{body['model']}` does not exist.", "NotFoundError", "model")
        if not all(texts):
            return error(400, "The decoder prompt cannot be empty")
        if len(body.get("logprob_token_ids", ())) > 128:
            return error(400, "Requested logprob_token_ids is over the maximum of 128")
        if max(map(len, texts)) // 4 >= self.max_model_len:
            message = f"This model's maximum context length is {self.max_model_len} tokens."
            return error(400, message, param="input_tokens")
        return None

    async def _fault(self, body, request):
        text = prompt_text(body)
        if self._hung or "!HANG" in text:
            self._hung = True
            await asyncio.sleep(3600)
        if "!" not in text:
            return None
        self._tries[text] += 1
        first_tries = self._tries[text] <= 2
        if "!CRASH" in text:
            await asyncio.sleep(0.05)
            self.on_crash()
        if "!SLOW" in text:
            await asyncio.sleep(3600)
        if "!BROKEN" in text or ("!500" in text and first_tries):
            return error(500, "Internal Server Error", "InternalServerError")
        if "!429" in text and first_tries:
            return error(429, "Too many requests", "RateLimitError", headers={"Retry-After": "0"})
        if "!DROP" in text and first_tries:
            request.transport.abort()
            return web.Response()
        return None

    def _reply(self, body, given):
        text = prompt_text(body)
        # An answer is four tokens long, or as many as a prompt's "!LONG" makes it.
        length = 100 if "!LONG" in text else 4
        limit = min(body.get("max_tokens", 16), self.max_model_len - len(text) // 4)
        message = {"role": "assistant", "content": answer_to(text), **given}
        reason = message.pop("finish_reason", "length" if length > limit else "stop")
        logprobs = message.pop("logprobs", token_logprobs(body) if "logprob_token_ids" in body else None)
        answer = {"message": message} if "messages" in body else {"text": message["content"]}
        choices = [
            {"index": i, **answer, "logprobs": logprobs, "finish_reason": reason}
            for i in range(body.get("n", 1))
        ]
        return {**self._header(body, ""), "choices": choices, "usage": self._usage(text, min(length, limit))}

    def _pooled(self, body, path):
        def result(text):
            if path == "/score":
                return {"object": "score", "score": score_of(text)}
            if path == "/classify":
                logits = [0, score_of(text)]
                probs = [math.exp(each) / sum(map(math.exp, logits)) for each in logits]
                label = "long" if probs[1] > probs[0] else "short"
                return {"label": label, "probs": probs if body.get("use_activation", True) else logits}
            vector = vector_of(text, size := body.get("dimensions", DIMENSIONS))
            if body.get("encoding_format") == "base64":
                return {"object": "embedding", "embedding": base64.b64encode(vector).decode()}
            return {"object": "embedding", "embedding": struct.unpack(f"<{size}f", vector)}

        texts = texts_of(body)
        tokens = sum(len(text) // 4 + 1 for text in texts)
        return {
            **self._header(body, ""),
            "object": "list",
            "data": [{"index": index, **result(text)} for index, text in enumerate(texts)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }

    async def _stream(self, body, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        limit = body.get("max_tokens", 16)
        ending = (
            "abort" if "!ABORT" in prompt_text(body) and self._tries[prompt_text(body)] == 1 else "length"
        )
        for count in range(1, limit + 1):
            piece = {"delta": {"content": f"t{count} "}} if "messages" in body else {"text": f"t{count} "}
            choice = {"index": 0, **piece, "finish_reason": ending if count == limit else None}
            event = {
                **self._header(body, ".chunk"),
                "choices": [choice],
                "usage": self._usage(prompt_text(body), count),
            }
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
            self.tokens_streamed += 1
            await asyncio.sleep(0.005)
        await response.write(b"data: [DONE]\n\n")
        return response

    def _header(self, body, suffix):
        kind = f"chat.completion{suffix}" if "messages" in body else "text_completion"
        return {
            "id": f"cmpl-{self.answered}",
            "object": kind,
            "created": int(time.time()),
            "model": body["model"],
        }

    def _usage(self, text, generated):
        prompt = len(text) // 4 + 1
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": prompt // 2},
        }


class Queueing(StandIn):
    """Works on two requests at a time, in the order that they came."""

    def __init__(self):
        super().__init__()
        self._places = asyncio.Semaphore(2)

    async def _fault(self, body, request):
        async with self._places:
            await asyncio.sleep(0.02)


def main():
    parser = argparse.ArgumentParser(prog="vllm")
    parser.add_argument("--port", type=int)
    parser.add_argument("--served-model-name", default=MODEL)
    parser.add_argument("--lora-modules", nargs="+", type=json.loads, default=[])
    parser.add_argument("--fault")
    parser.add_argument("--bad-gpu", help="The only device that has the fault.")
    parser.add_argument("--delay", type=float, default=0)
    arguments, others = parser.parse_known_args()
    starts = 1
    if journal := os.environ.get("STAND_IN_JOURNAL"):
        # As vLLM does, it has a child that outlives it.
        child = subprocess.Popen(["sleep", "600"])
        entry = {"pids": [os.getpid(), child.pid], "arguments": sys.argv[1:], "environment": dict(os.environ)}
        with open(journal, "a") as file:
            file.write(json.dumps(entry) + "\n")
        starts = len(Path(journal).read_text().splitlines())
    if "--no-such-flag" in others:
        parser.error("unrecognized arguments: --no-such-flag")
    if arguments.bad_gpu not in (None, os.environ.get("CUDA_VISIBLE_DEVICES")):
        arguments.fault = None
    if arguments.fault == "bad-at-first" and starts <= 2:
        arguments.fault = "strange"
    if arguments.fault in STARTUP_LOGS:
        sys.exit("\n".join([STARTUP_LOGS[arguments.fault], *(f"  frame {line}" for line in range(40))]))
    if arguments.fault == "never-ready":
        time.sleep(600)
    server = StandIn(arguments.served_model_name, record=False)
    server.adapters = {module["name"]: module["path"] for module in arguments.lora_modules}
    server.delay = arguments.delay
    server.on_crash = lambda: os._exit(1)
    server.is_prefilling = arguments.fault == "long-prefill"

    def midway(body, request):
        if server.answered >= 5 and (starts == 1 or arguments.fault == "crash-always"):
            server._hung = True
            if arguments.fault != "hang-once":
                server.on_crash()

    if arguments.fault in ("crash-once", "crash-always", "hang-once"):
        server.intercept = midway
    web.run_app(
        server.app(),
        host="127.0.0.1",
        port=arguments.port,
        access_log=None,
        shutdown_timeout=0.01,
        backlog=2048,
    )


if __name__ == "__main__":
    main()
