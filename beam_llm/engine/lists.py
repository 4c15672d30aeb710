"""Joins calls of one text each into requests for lists of texts, and takes the replies apart again.

A small model answers a text faster than a server handles a request. Only the pool sees the lists, so each
text keeps its own fingerprint, reply and error.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import orjson

from beam_llm.engine.wire import Call, Reply, RetryableError

# Text Embeddings Inference takes no more by default, and longer lists are hardly faster.
_MAX_TEXTS = 32
_LISTS_A_WINDOW = 4

_Member = tuple[int, dict[str, Any]]
"""A call's index, and its parsed body."""


def in_lists(calls: Sequence[Call], window: int) -> Iterator[tuple[Sequence[int], Call]]:
    """What to send, each with the indices of the calls that it answers.

    The reply to a list has its members' replies in `value`. `window` is how many texts may be in flight.
    """
    size = min(_MAX_TEXTS, window // _LISTS_A_WINDOW)
    filling: dict[str, list[_Member]] = {}
    for index, call in enumerate(calls):
        if not call.may_join:
            yield (index,), call
            continue
        body = orjson.loads(call.body)
        shared = {name: value for name, value in body.items() if name not in call.route.texts}
        key = repr((call.route.path, shared, call.timeout, call.headers, call.query))
        filling.setdefault(key, []).append((index, body))
        if len(filling[key]) >= size:
            yield _join(calls, filling.pop(key))
    yield from (_join(calls, members) for members in filling.values())


def _join(calls: Sequence[Call], members: list[_Member]) -> tuple[Sequence[int], Call]:
    indices, bodies = zip(*members, strict=True)
    first = calls[indices[0]]
    if len(members) == 1:
        return indices, first
    texts = {name: [body[name] for body in bodies] for name in first.route.texts}
    split = functools.partial(_split, [calls[index] for index in indices])
    return indices, replace(first, body=orjson.dumps(bodies[0] | texts), rewrite=split)


def _split(members: Sequence[Call], body: dict[str, Any]) -> Reply:
    """The server counts only the whole list's tokens, so the first member carries them as `list_usage`."""
    items = sorted(body["data"], key=lambda item: item["index"])
    if [item["index"] for item in items] != list(range(len(members))):
        raise RetryableError(f"the reply does not have one result for each of {len(members)} texts")
    shared = {name: value for name, value in body.items() if name != "usage"}
    bodies = [{**shared, "data": [{**item, "index": 0}]} for item in items]
    bodies[0]["list_usage"] = body.get("usage")
    pairs = zip(members, bodies, strict=True)
    return Reply(body, value=[call.rewrite(own) if call.rewrite else Reply(own) for call, own in pairs])
