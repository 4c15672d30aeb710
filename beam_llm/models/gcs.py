"""Models in Google Cloud Storage. Each file is pinned to its generation and checked by its CRC32C."""

import base64
import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from google.api_core import exceptions
from google.auth.exceptions import DefaultCredentialsError, RefreshError
from google.cloud.storage import Blob, Bucket, Client, transfer_manager
from google.cloud.storage.retry import DEFAULT_RETRY

from beam_llm.core.errors import BeamLLMError, ConfigurationError, EngineError
from beam_llm.models.base import BLOCK_BYTES, ModelFile, ModelStore, describe_error

# The size of a download's slices, and of the chunk that each upload holds in memory.
CHUNK_BYTES = 16 << 20
_RETRY = DEFAULT_RETRY.with_timeout(30)


@dataclass(frozen=True)
class BucketFolder(ModelStore):
    """Credentials are those of the machine that reads."""

    bucket: str
    prefix: str

    @classmethod
    def at(cls, url: str) -> "BucketFolder":
        if not (match := re.fullmatch(r"gs://([a-z0-9][a-z0-9_.-]+[a-z0-9])(?:/(.*))?", url.rstrip("/"))):
            raise ConfigurationError(f'"{url}" is not a folder such as gs://bucket/models/name.')
        return cls(match[1], f"{match[2]}/" if match[2] else "")

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.prefix}".rstrip("/")

    def listing(self) -> list[ModelFile]:
        with self._explained("list"):
            blobs = list(self._bucket().list_blobs(prefix=self.prefix, retry=_RETRY))
        files = []
        for blob in blobs:
            name = blob.name.removeprefix(self.prefix)
            if blob.content_encoding == "gzip":  # Its size and checksum are not those of its contents.
                raise ConfigurationError(f"{self}/{name} is stored gzipped. Upload it uncompressed.")
            checksum = f"crc32c:{base64.b64decode(blob.crc32c).hex()}" if blob.crc32c else None
            files.append(ModelFile(name, blob.size, name, checksum, str(blob.generation)))
        return files

    def save(self, file: ModelFile, path: Path, connections: int = 1) -> None:
        try:
            with self._refusals("read"):
                blob = Blob(self.prefix + file.location, self._bucket(), generation=int(file.version or 0))
                blob.reload(retry=_RETRY)
                transfer_manager.download_chunks_concurrently(
                    blob,
                    str(path),
                    CHUNK_BYTES,
                    download_kwargs={"retry": _RETRY},
                    worker_type=transfer_manager.THREAD,
                    max_workers=connections,
                    crc32c_checksum=False,  # The caller checks against the checksum listed at launch.
                )
        except exceptions.NotFound:
            raise ConfigurationError(
                f"{self}/{file.location} was replaced or deleted after the job was launched."
            ) from None

    def upload(self, path: Path, name: str, advance: Callable[[int], None]) -> None:
        """Sends a file in chunks. The service shows an object only once it is whole."""
        with self._explained("write to"), path.open("rb") as stream:
            blob = Blob(self.prefix + name, self._bucket())
            with blob.open("wb", CHUNK_BYTES, ignore_flush=True, checksum="crc32c") as writer:
                while block := stream.read(BLOCK_BYTES):
                    writer.write(block)
                    advance(len(block))

    def _bucket(self) -> Bucket:
        return _client(os.getpid()).bucket(self.bucket)

    @contextmanager
    def _refusals(self, action: str) -> Iterator[None]:
        try:
            yield
        except (DefaultCredentialsError, RefreshError) as error:
            if error.retryable:
                raise
            raise ConfigurationError(
                f"no valid credentials to {action} {self}. Run `gcloud auth application-default login`."
            ) from None
        except (exceptions.Forbidden, exceptions.Unauthorized) as error:
            raise ConfigurationError(f"not allowed to {action} {self} ({describe_error(error)})") from None

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        """Turns every error into one of ours, for calls that the client has already retried."""
        try:
            with self._refusals(action):
                yield
        except BeamLLMError:
            raise
        except exceptions.NotFound:
            raise ConfigurationError(f'{self}: the bucket "{self.bucket}" does not exist.') from None
        except Exception as error:  # The client also raises the errors of requests and google-auth.
            raise EngineError(f"could not {action} {self} ({describe_error(error)})") from None


@functools.cache
def _client(pid: int) -> Client:
    """One for each process, since a forked child must not share its parent's connections."""
    return Client(project=None)
