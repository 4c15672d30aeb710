"""Models on any other of Beam's file systems, such as `s3://`.

Beam gives no checksum that can be computed locally, so files are pinned by size and time of change.
"""

from dataclasses import dataclass

from apache_beam.io.filesystem import BeamIOError, CompressionTypes
from apache_beam.io.filesystems import FileSystems

from beam_llm.core.beam_internals import ensure_file_system_options
from beam_llm.core.errors import ConfigurationError
from beam_llm.models.base import BLOCK_BYTES, ModelFile, SlicedStore, Write, describe_error


@dataclass(frozen=True)
class BeamFolder(SlicedStore):
    url: str

    def listing(self) -> list[ModelFile]:
        try:
            return self._match("**")
        except (BeamIOError, ValueError) as error:
            raise ConfigurationError(
                f'model_name: cannot list "{self.url}" ({describe_error(error)}). '
                "A Hugging Face model is named as org/name."
            ) from None

    def read(self, file: ModelFile, start: int, end: int, write: Write) -> None:
        path = f"{self.url}/{file.location}"
        with FileSystems.open(path, compression_type=CompressionTypes.UNCOMPRESSED) as stream:
            stream.seek(start)
            while start < end and (block := stream.read(min(BLOCK_BYTES, end - start))):
                write(block)
                start += len(block)
        # Checked last, so that a change during the read is caught too.
        if file not in self._match(file.location):
            raise ConfigurationError(f"{path} was replaced after the job was launched.")

    def _match(self, pattern: str) -> list[ModelFile]:
        ensure_file_system_options()
        files = []
        for found in FileSystems.match([f"{self.url}/{pattern}"])[0].metadata_list:
            name = found.path.removeprefix(f"{self.url}/")
            files.append(ModelFile(name, found.size_in_bytes, name, None, str(found.last_updated_in_seconds)))
        return files
