"""Checks, before any row is paid for, that the server enforces the schema."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.request import Api, encode
from beam_llm.core.response import Response
from beam_llm.engine.client import Engine
from beam_llm.engine.wire import ROUTES, Call, Reply
from beam_llm.schemas import OutputSchema

# Left to itself, no model answers this with the start of a valid value.
PROMPT = "Write one plain sentence about the sea."
_TOKENS = 24

_lock = threading.Lock()
_passed: weakref.WeakKeyDictionary[Engine, set[bytes]] = weakref.WeakKeyDictionary()


def require_constraint(engine: Engine, api: Api, schema: OutputSchema, fields: Mapping[str, Any]) -> None:
    """Sends the canary to each server, once in a process. `fields` are those of the job's requests."""
    thinks = engine.spec.reasoning_parser is not None
    body = {
        **({"messages": [{"role": "user", "content": PROMPT}]} if api == "chat" else {"prompt": PROMPT}),
        **{name: fields[name] for name in ("chat_template_kwargs",) if name in fields},
        **schema.constraint,
        "model": engine.spec.options.model_name,
        "temperature": 0,
        "max_tokens": fields["max_tokens"] if thinks else min(fields["max_tokens"], _TOKENS),
    }
    call = Call(ROUTES[api], encode(body))
    with _lock:
        if call.body not in _passed.setdefault(engine, set()):
            for reply in engine.send_to_each(call):
                _judge(reply, schema, thinks)
            _passed[engine].add(call.body)


def _judge(reply: Reply, schema: OutputSchema, thinks: bool) -> None:
    if reply.error:
        raise ConfigurationError(f"The server refused a trial request with output_schema: {reply.error}")
    text = Response(reply.body or {}).text
    # An answer that is all thinking shows nothing either way. Every row is validated all the same.
    if text and not schema.could_start(text):
        raise ConfigurationError(
            f"The server ignores output_schema: a trial request was answered with {text[:80]!r}. "
            "Use a server that supports response_format with json_schema"
            + (', or try reasoning_parser="none".' if thinks else ".")
        )
