"""What every kind of model comes down to: a pinned list of files, and a source to read them from."""

import abc
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Write = Callable[[bytes], object]
OnProgress = Callable[[int, int], None]

BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class ModelFile:
    """One file, as it was when the model was resolved.

    Attributes:
        name: Its path in the folder that vLLM is given.
        size: Its length in bytes.
        location: Its path in the source. A registry keeps the tokenizer apart from the weights.
        checksum: `algorithm:hex`, where the source has one.
        version: Its generation or time of change, where the source has one.
    """

    name: str
    size: int
    location: str
    checksum: str | None = None
    version: str | None = None


class ModelStore:
    """Where files are read from. It travels in the job graph, so it holds no client and no secret.

    Methods raise `ConfigurationError` for what trying again cannot fix. Anything else is retried.
    """

    def on_disk(self, file: ModelFile) -> Iterable[Path]:
        """Places on this machine that may hold `file` already. The caller verifies them."""
        return ()

    def needs_local_login(self) -> bool:
        """Whether it opens only to credentials that this machine has, and that workers will lack."""
        return False


class SlicedStore(ModelStore, abc.ABC):
    """A source that can start a read anywhere in a file."""

    @abc.abstractmethod
    def read(self, file: ModelFile, start: int, end: int, write: Write) -> None:
        """Hands the bytes from `start` up to `end` to `write`, a block at a time."""


class WholeFileSource(ModelStore, abc.ABC):
    """A source whose client only saves whole files."""

    @abc.abstractmethod
    def save(self, file: ModelFile, path: Path) -> None:
        """Writes `file` to `path`, and may use the folder around it meanwhile."""


@dataclass(frozen=True)
class ResolvedModel:
    """A model pinned to files that cannot change, so that all workers serve the same weights.

    Attributes:
        name: The name that the user gave.
        identity: Readable text that is the same on every run, and changes when the model does.
        config: The model's `config.json`.
        chat_template: The model's own, if it has one.
        is_local: Whether its files are on the launching machine only.
        prompt_template: A registry model's stored template, as Jinja2.
        output_schema: The JSON Schema of a registry model's answer, unless that is plain text.
    """

    name: str
    identity: str
    config: dict[str, Any] = field(repr=False, hash=False)
    chat_template: str | None = field(repr=False)
    source: ModelStore = field(repr=False)
    files: tuple[ModelFile, ...] = field(repr=False)
    is_local: bool = False
    prompt_template: str | None = None
    output_schema: dict[str, Any] | None = field(default=None, hash=False)
    # Names under which the cache finds this model again when its source cannot be reached.
    offline_names: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    @property
    def size_bytes(self) -> int:
        """The size of the files that a worker needs."""
        return sum(file.size for file in self.files)


def digest(value: Any) -> str:
    """A short digest of JSON data. Identities and folder names hold it, so it must never change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def without_secrets(text: str) -> str:
    """The URLs in `text` lose their credentials and their query, which may be a signature."""
    return re.sub(r"(/[^\s?]*)\?\S+", r"\1", re.sub(r"(://)[^/\s]*@", r"\1", text))


def describe_error(error: BaseException) -> str:
    """Another library's error, on one line that is safe to show."""
    return f"{type(error).__name__}: {without_secrets(' '.join(str(error).split()))[:500]}"
