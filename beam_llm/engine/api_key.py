"""Which key an endpoint is sent, and how it is kept out of what the endpoint sends back."""

import functools
import os
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.models.secrets import read_secret

_OWN, _FALLBACK = "BEAM_LLM_API_KEY", "OPENAI_API_KEY"
_KEY_HEADERS = ("authorization", "api-key", "x-api-key")
_HIDDEN = "(hidden)"
_PLACEHOLDER = re.compile(r".{,7}|[A-Za-z]{,15}")
_STREAMED_TEXTS = ("text", "content", "reasoning", "reasoning_content")


class ApiKey:
    """One endpoint's key. A managed server, which has no `url`, gets none.

    It is the text of `secret` in Secret Manager, else `BEAM_LLM_API_KEY`. `OPENAI_API_KEY` is usually
    meant for another service, so it waits until the endpoint asks for a key.
    """

    def __init__(self, url: str | None = None, secret: str | None = None) -> None:
        self._url, self._secret = url, secret
        self.value = _fetch(secret) if secret else _read(_OWN) if url else ""
        self.note = ""
        """Says so once the fallback is in use."""

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.value}"} if self.value else {}

    def fall_back(self) -> bool:
        """Call it when a request with no key got a 401. True if there is now a key to send."""
        if self._url and not self.value and (fallback := _read(_FALLBACK)):
            self.value = fallback
            self.note = f"{self._url} asked for a key, so it is sent {_FALLBACK}. Set {_OWN} to send another."
            _warn_once(self.note)
        return bool(self.value)

    def refused(self, url: str, status: int) -> ConfigurationError:
        if self._secret:
            return ConfigurationError(
                f"{url} refused the key in {self._secret} (HTTP {status}). "
                "Add a valid one as a new version, or correct api_key_secret."
            )
        is_withheld = self._url and not self.value and status != 401 and os.environ.get(_FALLBACK)
        return ConfigurationError(
            f"{url} refused the key{f' in {_FALLBACK}' if self.note else ''} (HTTP {status}). "
            f"Set {_OWN} to a valid one." + (f" {_FALLBACK} is sent only after a 401." if is_withheld else "")
        )


class KeyMask:
    """Hides the keys in a request's headers wherever the server repeats them.

    A key that is short or a plain word, such as `EMPTY`, may be part of a real answer. So it is
    hidden only in error messages, and after `Bearer`.
    """

    def __init__(self, headers: Mapping[str, str]) -> None:
        values = (str(value).strip() for name, value in headers.items() if name.lower() in _KEY_HEADERS)
        keys = [key for value in values if (key := re.sub(r"(?i)^(bearer|basic) +", "", value))]
        self._words = [key for key in keys if _PLACEHOLDER.fullmatch(key)]
        self._secrets = [f"Bearer {key}" if key in self._words else key for key in keys]
        self._patterns = [
            (max(re.findall(rb"[A-Za-z0-9]*", secret.encode()), key=len), _however_escaped(secret))
            for secret in self._secrets
        ]

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def data(self, data: bytes) -> bytes:
        for plain_part, pattern in self._patterns:
            if plain_part in data:
                data = pattern.sub(_HIDDEN.encode(), data)
        return data

    def message(self, text: str) -> str:
        text = self.data(text.encode(errors="backslashreplace")).decode()
        for word in self._words:
            text = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", _HIDDEN, text)
        return text

    async def stream(self, events: AsyncIterator[dict[str, Any]]) -> AsyncIterator[dict[str, Any]]:
        """Hides a key that is spread over several events. They wait while one may be under way."""
        waiting: list[dict[str, Any]] = []
        runs: dict[int, tuple[str, list[dict[str, Any]]]] = {}
        async for event in events:
            waiting.append(event)
            for choice in event.get("choices") or ():
                index, piece = choice.get("index") or 0, choice.get("delta") or choice
                for field in _STREAMED_TEXTS:
                    if piece.get(field) and isinstance(piece[field], str):
                        last_field, earlier = runs.pop(index, (field, []))
                        pieces = [*earlier, piece] if last_field == field else [piece]
                        if self._hide_across(pieces, field):
                            runs[index] = field, pieces
                if choice.get("finish_reason"):
                    runs.pop(index, None)
            while waiting and not runs:
                yield waiting.pop(0)
        for event in waiting:
            yield event

    def _hide_across(self, pieces: list[dict[str, Any]], field: str) -> bool:
        """Changes `pieces` in place. True if their text ends with the start of a key."""
        text = "".join(piece[field] for piece in pieces)
        for secret in self._secrets:
            if secret in text:
                text = text.replace(secret, _HIDDEN)
                for piece in pieces:
                    piece[field] = text if piece is pieces[-1] else ""
        return any(
            secret.startswith(text[-length:])
            for secret in self._secrets
            for length in range(1, min(len(secret), len(text)) + 1)
        )


def has_key(headers: Mapping[str, str] | None) -> bool:
    return any(name.lower() in _KEY_HEADERS for name in headers or ())


def _fetch(secret: str) -> str:
    from google.api_core.exceptions import GoogleAPIError

    try:
        return read_secret(secret, "api_key_secret")
    except GoogleAPIError as error:  # The client has already retried.
        raise EngineError(f"api_key_secret: Secret Manager is not answering ({error}). Try again.") from None


def _read(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigurationError(
            f"{variable} holds a line break, or another character that a header cannot. "
            "Set it to the key alone."
        )
    return key


def _however_escaped(secret: str) -> re.Pattern[bytes]:
    """JSON and URL encoders differ in which punctuation they escape, and how."""

    def forms(char: str) -> str:
        if char.isalnum():
            return char
        return rf"(?:\\*{re.escape(char)}|(?i:\\+u{ord(char):04x}|%{ord(char):02x}))"

    return re.compile("".join(map(forms, secret)).encode())


@functools.cache
def _warn_once(message: str) -> None:
    progress.warn(message)
