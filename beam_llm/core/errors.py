"""The kinds of failure. Each has its own type, because each is handled in its own way."""

import difflib
from collections.abc import Iterable
from typing import Literal

ErrorCode = Literal[
    "invalid_input",
    "duplicate_key",
    "prompt_too_long",
    "rejected",
    "truncated",
    "invalid_output",
    "formatter_failed",
    "timeout",
    "engine_crashed",
]


class BeamLLMError(Exception):
    """The base of every error that this package raises on purpose."""


class ConfigurationError(BeamLLMError, ValueError):
    """An option, a location or a model is wrong. Trying again cannot help."""


class EngineError(BeamLLMError, RuntimeError):
    """The server failed, and retries or restarts did not fix it. No row is to blame."""


class JobError(BeamLLMError, RuntimeError):
    """A job ended without committing its output."""


class RowError(BeamLLMError):
    """One row or request failed. Its neighbours are untouched."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        # A message may quote the very text that could not be encoded.
        message = message.encode(errors="backslashreplace").decode()
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, led by a space, that suggests the nearest known name. Empty if none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f' Did you mean "{by_folded[nearest[0]]}"?' if nearest else ""
