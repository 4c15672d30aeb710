"""Models on any other of Beam's file systems, such as `s3://`.

Beam gives no checksum that can be computed locally, so files are pinned by size and time of change.
"""

from dataclasses import dataclass
from pathlib import Path

from apache_beam.io.filesystem import BeamIOError
from apache_beam.io.filesystems import FileSystems

from beam_llm.core.beam_internals import ensure_file_system_options
from beam_llm.core.errors import ConfigurationError
from beam_llm.models.base import BLOCK_BYTES, ModelFile, ModelStore, describe_error


@dataclass(frozen=True)
class BeamFolder(ModelStore):
    url: str

    def listing(self) -> list[ModelFile]:
        try:
            return self._match("**")
        except (BeamIOError, ValueError) as error:
            raise ConfigurationError(
                f'model_name: cannot list "{self.url}" ({describe_error(error)}). '
                "A Hugging Face model is named as org/name."
            ) from None

    def save(self, file: ModelFile, path: Path, connections: int = 1) -> None:
        ensure_file_system_options()
        url = f"{self.url}/{file.location}"
        with FileSystems.open(url, compression_type="uncompressed") as remote, path.open("wb") as local:
            while path.exists() and (block := remote.read(BLOCK_BYTES)):
                local.write(block)
        # Checked last, so that a change during the read is caught too.
        if file not in self._match(file.location):
            raise ConfigurationError(f"{url} was replaced after the job was launched.")

    def _match(self, pattern: str) -> list[ModelFile]:
        ensure_file_system_options()
        files = []
        for found in FileSystems.match([f"{self.url}/{pattern}"])[0].metadata_list:
            name = found.path.removeprefix(f"{self.url}/")
            files.append(ModelFile(name, found.size_in_bytes, name, None, str(found.last_updated_in_seconds)))
        return files
