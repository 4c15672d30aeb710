"""Key functions, and a digest of their keys that is the same in every process."""

import dataclasses
import datetime
import enum
import hashlib
import uuid
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from beam_llm.batching.config import PrefixBatchingConfig, check_count, check_delimiters
from beam_llm.batching.prompts import content_text, prompt_of
from beam_llm.core.request import Request, as_messages


@dataclass(frozen=True)
class _PrefixKeyFn:
    prefix_char_len: int = 128
    delimiters: Sequence[str] = ("\n\n",)

    def __post_init__(self) -> None:
        check_count("prefix_char_len", self.prefix_char_len)
        object.__setattr__(self, "delimiters", check_delimiters(self.delimiters))

    def _lead(self, text: str) -> str:
        window = text[: self.prefix_char_len]
        # A delimiter at the very start would give every such prompt the same empty key.
        found = (window.find(delimiter, 1) for delimiter in self.delimiters)
        return window[: min((index for index in found if index > 0), default=len(window))]

    def _wrong_type(self, element: Any, expected: str) -> TypeError:
        return TypeError(
            f"{type(self).__name__} takes {expected}, not {type(element).__name__}. "
            "Give PrefixBatchingConfig a key_fn that finds the prefix in your elements."
        )


class PromptPrefixKeyFn(_PrefixKeyFn):
    """Keys text on its first `prefix_char_len` characters, or on those before a delimiter among them."""

    def __call__(self, element: Any) -> str:
        prompt = element.prompt if isinstance(element, Request) else element
        if not isinstance(prompt, str):
            raise self._wrong_type(prompt, "text")
        return self._lead(prompt)


class ChatPrefixKeyFn(_PrefixKeyFn):
    """Keys a conversation on its first message: the role, and the content as `PromptPrefixKeyFn` would."""

    def __call__(self, element: Any) -> tuple[str, str]:
        prompt = element.prompt if isinstance(element, Request) else element
        if (messages := as_messages(prompt)) is None:
            raise self._wrong_type(prompt, "a list of messages with a role and content")
        return str(messages[0]["role"]), self._lead(content_text(messages[0].get("content")))


def default_key_fn(config: PrefixBatchingConfig) -> Callable[[Any], Any]:
    """Keys text and conversations alike. Anything else gets None, and is for the handler to refuse."""
    of_text = PromptPrefixKeyFn(config.prefix_char_len, config.delimiters)
    of_chat = ChatPrefixKeyFn(config.prefix_char_len, config.delimiters)

    def key_of(element: Any) -> Any:
        prompt = prompt_of(element)
        if isinstance(prompt, str):
            return of_text(prompt)
        return of_chat(prompt) if as_messages(prompt) else None

    return key_of


def user_key_fn(key_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A user's function sees the whole element. Ours see through a (key, example) pair."""
    return (lambda element: key_fn(prompt_of(element))) if isinstance(key_fn, _PrefixKeyFn) else key_fn


def stable_digest(key: Any) -> bytes:
    """Eight bytes that are equal for equal keys. `hash` and pickles differ from process to process."""
    return hashlib.blake2b(_serialize(key).encode(errors="surrogatepass"), digest_size=8).digest()


def _serialize(key: Any) -> str:
    if hasattr(key, "tolist"):  # NumPy's scalars and arrays.
        key = key.tolist()
    match key:
        case enum.Enum():
            return _serialize(key.value)
        case str():
            return f"s{len(key)}:{key}"
        case int() | float() | Decimal():
            number = Decimal(key)
            return f"n{number.as_integer_ratio() if number.is_finite() else number}"
        case bytes() | bytearray():
            return f"b{key.hex()}"
        case datetime.datetime() if key.tzinfo:
            return f"t{key.astimezone(datetime.UTC)}"
        case None | datetime.date() | datetime.time() | datetime.timedelta() | uuid.UUID() | PurePath():
            return f"o{key}"
        case Mapping():
            return "{" + ",".join(sorted(map(_serialize, key.items()))) + "}"
        case Set():
            return "<" + ",".join(sorted(map(_serialize, key))) + ">"
        case Sequence():
            return "(" + ",".join(map(_serialize, key)) + ")"
    if dataclasses.is_dataclass(key) and not isinstance(key, type):
        return _serialize([getattr(key, field.name) for field in dataclasses.fields(key)])
    raise TypeError(
        f"key_fn returned a {type(key).__name__}, which may differ from process to process. "
        "Return text, a number, None, or a tuple of such values."
    )
