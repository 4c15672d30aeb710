"""A model is a pinned list of files, and a store to read them from."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OnProgress = Callable[[int, int], None]

BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class ModelFile:
    """One file, as it was when the model was resolved.

    Attributes:
        name: Its path in the folder that vLLM is given.
        size: Its length in bytes.
        location: Its path in the store. A registry keeps the tokenizer apart from the weights.
        checksum: `algorithm:hex`, where the store has one.
        version: Its generation or time of change, where the store has one.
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

    def save(self, file: ModelFile, path: Path, connections: int = 1) -> None:
        """Downloads `file` to `path`, which may hold a failed attempt. The caller verifies it.

        The folder around `path` is for this file alone. The caller deletes it to cancel the download.
        """
        raise NotImplementedError

    def on_disk(self, file: ModelFile) -> Iterable[Path]:
        """Places on this machine that may hold `file` already. The caller verifies them."""
        return ()

    def needs_local_login(self) -> bool:
        """Whether reading needs credentials that this machine has and workers lack."""
        return False


@dataclass(frozen=True)
class ResolvedModel:
    """A model pinned to files that cannot change, so that all workers serve the same weights.

    Attributes:
        name: The name that the user gave.
        identity: Readable text that is the same on every run, and changes when the model does.
        config: The model's `config.json`, or an adapter's `adapter_config.json`.
        chat_template: The model's own, if it has one.
        is_local: Whether its files are on the launching machine only.
        prompt_template: A registry model's stored template, as Jinja2.
        output_schema: The JSON Schema of a registry model's answer, unless that is plain text.
        is_adapter: Whether it is a LoRA adapter, which needs a base model to run.
        pooling: The config of a Sentence Transformers model's pooling module. Empty if its folder is missing.
        missing_modules: The folders that such a model lists and lacks. Release 0.1 left them out.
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
    # Names under which the cache finds this model again when its store cannot be reached.
    offline_names: tuple[str, ...] = field(default=(), repr=False, compare=False)
    is_adapter: bool = False
    pooling: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    missing_modules: tuple[str, ...] = field(default=(), repr=False)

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
