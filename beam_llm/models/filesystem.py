"""Models on S3, or on any other of Beam's file systems.

These give no checksum that can be computed locally, so files are pinned by size and time of change.
"""

from dataclasses import dataclass
from pathlib import Path

from beam_llm.core import storage
from beam_llm.core.beam_internals import ensure_file_system_options
from beam_llm.core.errors import ConfigurationError
from beam_llm.models.base import BLOCK_BYTES, ModelFile, ModelStore, describe_error

_READ_AHEAD_BYTES = 16 << 20


@dataclass(frozen=True)
class BeamFolder(ModelStore):
    url: str

    def listing(self) -> list[ModelFile]:
        ensure_file_system_options()
        try:
            with storage.explained(f'list the model "{self.url}"'):
                return list(map(self._describe, storage.files_under(self.url)))
        except ConfigurationError:
            raise
        except ValueError as error:  # Beam knows no such scheme.
            raise ConfigurationError(
                f'model_name: cannot list "{self.url}" ({describe_error(error)}). '
                "A Hugging Face model is named as org/name."
            ) from None

    def save(self, file: ModelFile, path: Path, connections: int = 1) -> None:
        ensure_file_system_options()
        url = f"{self.url}/{file.location}"
        with storage.open(url, _READ_AHEAD_BYTES) as remote, path.open("wb") as local:
            while path.exists() and (block := remote.read(BLOCK_BYTES)):
                local.write(block)
        # Checked last, so that a change during the read is caught too.
        if file not in map(self._describe, storage.starting_with(url)):
            raise ConfigurationError(f"{url} was replaced after the job was launched.")

    def _describe(self, file: storage.File) -> ModelFile:
        name = file.path.removeprefix(f"{self.url}/")
        return ModelFile(name, file.size, name, version=str(file.modified))
