"""Finds the prompt in an element, and gives it a sort key that keeps the prefix tree's shape."""

import bisect
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from beam_llm.core.request import Request, as_message, as_messages

HASH_BYTES = 4
_BLOCK_BYTES = 64


def prompt_of(element: Any) -> Any:
    """The prompt in a `Request`, or in a `KeyedModelHandler`'s (key, example) pair."""
    if isinstance(element, tuple) and len(element) == 2 and as_message(element[1]) is None:
        element = element[1]
    return element.prompt if isinstance(element, Request) else element


def content_text(content: Any) -> str:
    """A message's content as text. A part that is not text, such as an image, stands as its fields."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list | tuple) else [content]
    return "".join(str(p.get("text", p) if isinstance(p, Mapping) else getattr(p, "text", p)) for p in parts)


def prompt_bytes(prompt: Any) -> bytes | None:
    """Bytes that share a prefix as far as the prompts' tokens do. None if it is no prompt."""
    if not isinstance(prompt, str):
        if (messages := as_messages(prompt)) is None:
            return None
        prompt = "".join(f"{m['role']}\x1f{content_text(m.get('content'))}\x1e" for m in messages)
    return prompt.encode(errors="surrogatepass")


def sort_key(text: bytes) -> bytes:
    """A short hash of each block of `text`.

    Sorting by it walks the prefix tree depth first, as sorting the texts would, at a sixteenth of
    their size or less.
    """
    blocks = _BLOCKS[: bisect.bisect_left(_STARTS, len(text))]
    return struct.pack(f">{len(blocks)}I", *map(zlib.crc32, map(text.__getitem__, blocks)))


def _block_starts() -> Iterator[int]:
    start = 0
    while start < 2**40:
        yield start
        # Blocks grow along the text: a huge prompt has a small key, and loses 3% of a match at most.
        start += max(_BLOCK_BYTES, start // 32)


_STARTS = list(_block_starts())
_BLOCKS = list(map(slice, _STARTS, _STARTS[1:]))
