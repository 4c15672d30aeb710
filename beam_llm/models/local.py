"""Models in a folder on this machine."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from beam_llm.core.errors import ConfigurationError
from beam_llm.models.base import ModelFile, ModelStore

# Deep enough for a registry's `components/tokenizer/additional_chat_templates`, and shallow enough
# that naming a home folder by mistake fails quickly.
_MAX_DEPTH = 3


@dataclass(frozen=True)
class LocalFolder(ModelStore):
    """Files are pinned by size and time of change: hashing the weights would slow every launch."""

    path: str

    def listing(self) -> list[ModelFile]:
        try:
            return list(self._walk("", _MAX_DEPTH))
        except OSError as error:
            raise ConfigurationError(f'model_name: cannot read "{self.path}" ({error.strerror}).') from None

    def holds_in_place(self, files: Iterable[ModelFile]) -> bool:
        """Whether vLLM can be given this very folder. Raises if a file has changed since the launch."""
        return {self._unchanged(file) == Path(self.path, file.name) for file in files} == {True}

    def on_disk(self, file: ModelFile) -> Iterable[Path]:
        return [self._unchanged(file)]

    def _walk(self, prefix: str, depth: int) -> Iterator[ModelFile]:
        for entry in list(os.scandir(Path(self.path, prefix))):
            name = prefix + entry.name
            if entry.is_file():
                stat = entry.stat()
                yield ModelFile(name, stat.st_size, name, version=str(stat.st_mtime_ns))
            elif depth and entry.is_dir() and not entry.name.startswith(".") and os.access(entry, os.R_OK):
                yield from self._walk(f"{name}/", depth - 1)

    def _unchanged(self, file: ModelFile) -> Path:
        path = Path(self.path, file.location)
        if not os.access(path, os.R_OK):
            raise ConfigurationError(
                f"model_name: {path} is not on this machine, or cannot be read. "
                "For remote workers, copy the model to a bucket with `beam-llm stage`."
            )
        stat = path.stat()
        if (stat.st_size, str(stat.st_mtime_ns)) != (file.size, file.version):
            raise ConfigurationError(f"model_name: {path} has changed since the job was launched.")
        return path
