"""What lets the same command pick up where it stopped: the checkpoint's place, and the run's token."""

import hashlib
import json
import uuid
from dataclasses import dataclass
from typing import Any, Self

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.paths import cache_home


def default_checkpoint(temp_location: str | None, *names: Any) -> str:
    """A folder for the input, model and output that `names` stand for.

    Other options are left out, so that a run whose options were fixed still finds its answers.
    """
    parent = f"{storage.absolute(temp_location)}/beam-llm-checkpoints" if temp_location else None
    return f"{parent or cache_home() / 'checkpoints'}/{_digest(names)}"


@dataclass(frozen=True)
class RunRecord:
    """A run that has not yet succeeded, kept in its checkpoint."""

    path: str
    token: str
    attempts: tuple[str, ...]
    """Every launch so far. One that was killed may have left staged files."""

    @classmethod
    def find(cls, root: str, attempt: str, *names: Any) -> Self:
        """The unfinished run that `names` stand for, or a new one, with `attempt` added."""
        path = f"{root}/v1/runs/{_digest(names)}.json"
        try:
            text = storage.read(path) if storage.exists(path) else b"{}"
        except Exception as error:  # Each file system has errors of its own.
            raise ConfigurationError(
                f"cannot read the checkpoint {root} ({error}). Check checkpoint_path or temp_location."
            ) from None
        try:
            earlier = json.loads(text)
        except ValueError:
            raise ConfigurationError(
                f"{path} is damaged, so it cannot tell whether the last run committed. "
                "Look at the output, then remove that file."
            ) from None
        return cls(path, earlier.get("token", uuid.uuid4().hex), (*earlier.get("attempts", ()), attempt))

    def save(self) -> None:
        try:
            storage.write(self.path, json.dumps({"token": self.token, "attempts": self.attempts}).encode())
        except Exception as error:  # Each file system has errors of its own.
            raise ConfigurationError(
                f"cannot write the checkpoint {self.path} ({error}). Choose another checkpoint_path."
            ) from None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]
