"""A streamed reply: its chunks as they come, and the whole reply that they add up to."""

from dataclasses import dataclass, field
from typing import Any

from beam_llm.core.response import Choice, Token


@dataclass(frozen=True, slots=True)
class Chunk:
    """What is new since the last chunk. `index` tells the choices apart when `n > 1`."""

    text: str = ""
    reasoning: str | None = None
    logprobs: tuple[Token, ...] = ()
    finish_reason: str | None = None
    index: int = 0
    raw: dict[str, Any] = field(default_factory=dict, repr=False)


class Transcript:
    """Gathers a stream's events, so that a streamed answer is stored and read like any other."""

    def __init__(self) -> None:
        self._header: dict[str, Any] = {}
        self._pieces: dict[int, list[Choice]] = {}

    def add(self, event: dict[str, Any]) -> Chunk | None:
        """Records one parsed event. Gives its chunk, or None if it has no choice, as with usage."""
        self._header.update((key, value) for key, value in event.items() if value is not None)
        pieces = [Choice(choice) for choice in event.get("choices") or ()]
        for piece in pieces:
            self._pieces.setdefault(piece.index, []).append(piece)
        if not pieces:
            return None
        new = pieces[0]
        return Chunk(new.text, new.reasoning, new.logprobs, new.finish_reason, new.index, event)

    def reply(self) -> dict[str, Any]:
        """The events so far, in the shape of a reply that was not streamed."""
        reply = {**self._header, "choices": [_join(self._pieces[index]) for index in sorted(self._pieces)]}
        if reply.get("object") == "chat.completion.chunk":
            reply["object"] = "chat.completion"
        return reply


def _join(pieces: list[Choice]) -> dict[str, Any]:
    choice: dict[str, Any] = {"index": pieces[0].index, "finish_reason": None}
    logprobs: dict[str, list[Any]] = {}
    for piece in pieces:
        for key in ("finish_reason", "stop_reason"):
            if piece.raw.get(key) is not None:
                choice[key] = piece.raw[key]
        # Both APIs keep log-probabilities as lists with an entry for each token.
        for key, entries in (piece.raw.get("logprobs") or {}).items():
            if isinstance(entries, list):
                logprobs.setdefault(key, []).extend(entries)
    choice["logprobs"] = logprobs or None

    text = "".join(piece.text for piece in pieces) if any(piece.has_text for piece in pieces) else None
    if not any("delta" in piece.raw for piece in pieces):
        return {**choice, "text": text}
    reasoning = "".join(piece.reasoning or "" for piece in pieces)
    message: dict[str, Any] = {"role": "assistant", "content": text, "reasoning": reasoning or None}
    if refusal := "".join(piece.refusal or "" for piece in pieces):
        message["refusal"] = refusal
    if calls := _join_tool_calls(pieces):
        message["tool_calls"] = calls
    return {**choice, "message": message}


def _join_tool_calls(pieces: list[Choice]) -> list[dict[str, Any]]:
    calls: dict[int, dict[str, Any]] = {}
    for piece in pieces:
        for part in (piece.raw.get("delta") or {}).get("tool_calls") or ():
            empty = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
            call = calls.setdefault(part.get("index") or 0, empty)
            function = part.get("function") or {}
            call["id"] = part.get("id") or call["id"]
            call["function"]["name"] = function.get("name") or call["function"]["name"]
            call["function"]["arguments"] += function.get("arguments") or ""
    return [calls[index] for index in sorted(calls)]
