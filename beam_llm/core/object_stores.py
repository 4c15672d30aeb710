"""The remote half of `storage`: any file system that Beam knows, and fewer requests for Cloud Storage."""

import glob
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from apache_beam.io.filesystem import BeamIOError, FileSystem
from apache_beam.io.filesystems import FileSystems
from apache_beam.io.gcp import gcsio
from google.api_core.exceptions import GoogleAPIError, NotFound, from_http_status
from google.auth.exceptions import GoogleAuthError
from google.cloud.storage import Blob
from google.cloud.storage.exceptions import InvalidResponse

from beam_llm.core.beam_internals import file_system_options
from beam_llm.core.storage import WILDCARD, File

_THREADS = 32
# Cloud Storage's limits.
_PAGE = 1000
_COMPOSE_SOURCES = 32
_Span = tuple[str | None, str | None]
_Item = TypeVar("_Item")


class ObjectStore:
    def stat(self, path: str) -> File | None:
        return _file(FileSystems.get_filesystem(path).metadata(path)) if FileSystems.exists(path) else None

    def all_exist(self, paths: Sequence[str]) -> bool:
        return all(map(FileSystems.exists, paths))

    def glob(self, root: str, pattern: str) -> list[File]:
        found = FileSystems.match([f"{root}/{_for_beam(pattern)}"])[0].metadata_list
        return sorted(_file(each) for each in found if not each.path.endswith("/"))

    def list_files(self, prefix: str, *, recursive: bool = True, named: str = "") -> list[File]:
        folder, _, start = prefix.rpartition("/")
        found = self.glob(folder, glob.escape(start) + ("**" if recursive else "*"))
        return [file for file in found if file.path.rpartition("/")[2].startswith(named)]

    def has_files(self, prefix: str) -> bool:
        return bool(FileSystems.match([f"{prefix}**"], limits=[1])[0].metadata_list)

    def open(self, path: str, read_ahead: int) -> BinaryIO:
        return FileSystems.open(path, compression_type="uncompressed")

    def read(self, path: str) -> bytes:
        with self.open(path, 0) as stream:
            return bytes(stream.read())

    def create(self, path: str) -> BinaryIO:
        return FileSystems.create(path, compression_type="uncompressed")

    def write(self, path: str, data: bytes) -> None:
        with self.create(path) as stream:
            stream.write(data)

    def concatenate(self, sources: Sequence[str], target: str) -> None:
        with self.create(target) as joined:
            for source in sources:
                with self.open(source, 0) as stream:
                    shutil.copyfileobj(stream, joined)

    def copy(self, sources: Mapping[str, str]) -> None:
        FileSystems.copy(list(sources.values()), list(sources))

    def remove(self, paths: Sequence[str]) -> None:
        FileSystems.delete([path for path in paths if FileSystems.exists(path)])


class CloudStorage(ObjectStore):
    """Uses the client that Beam would, so that credentials and impersonation are the pipeline's."""

    def __init__(self) -> None:
        self._io = gcsio.GcsIO(pipeline_options=file_system_options())
        # Otherwise each new client sends one more request, for the bucket's details, to label its traces.
        self._io.client._bucket_metadata_cache = None

    def stat(self, path: str) -> File | None:
        try:
            (blob := self._blob(path)).reload()
        except NotFound:
            return None
        return _blob_file(blob)

    def all_exist(self, paths: Sequence[str]) -> bool:
        if len(paths) <= _THREADS:
            return all(_in_parallel(lambda path: CloudStorage().stat(path), paths))
        return {file.path for file in self.list_files(os.path.commonprefix(paths))}.issuperset(paths)  # noqa: RUF071

    def glob(self, root: str, pattern: str) -> list[File]:
        matches = re.compile(FileSystem.translate_pattern(_for_beam(pattern))).match
        prefix = f"{root}/{WILDCARD.split(pattern)[0]}"
        found = self.list_files(prefix, recursive="/" in pattern or "**" in pattern)
        return [file for file in found if matches(file.path[len(root) + 1 :])]

    def list_files(self, prefix: str, *, recursive: bool = True, named: str = "") -> list[File]:
        """A listing's pages come in series. So after a full page, the rest is split into spans of names."""
        bucket, start = gcsio.parse_gcs_path(prefix, object_optional=True)
        options = {"delimiter": None if recursive else "/", "match_glob": f"**{named}*" if named else None}

        def first_page(span: _Span) -> list[Blob]:
            blobs = CloudStorage()._io.client.list_blobs(
                bucket, prefix=start, start_offset=span[0], end_offset=span[1], **options
            )
            return list(itertools.islice(blobs, _PAGE))

        found: set[File] = set()
        spans: list[_Span] = [(None, None)]
        while spans:
            pages = list(zip(spans, _in_parallel(first_page, spans), strict=True))
            found.update(_blob_file(blob) for _, page in pages for blob in page)
            spans = [rest for span, page in pages if len(page) == _PAGE for rest in _split(page, span[1])]
        return sorted(file for file in found if not file.path.endswith("/"))

    def has_files(self, prefix: str) -> bool:
        bucket, start = gcsio.parse_gcs_path(prefix, object_optional=True)
        return any(self._io.client.list_blobs(bucket, prefix=start, max_results=1))

    def open(self, path: str, read_ahead: int) -> BinaryIO:
        return self._io.open(path, "rb", read_buffer_size=max(read_ahead, 1))

    def read(self, path: str) -> bytes:
        return self._blob(path).download_as_bytes(raw_download=True)

    def write(self, path: str, data: bytes) -> None:
        self._blob(path).upload_from_string(data, "application/octet-stream")

    def concatenate(self, sources: Sequence[str], target: str) -> None:
        """A tree of compose requests, each level of it in parallel."""
        while len(sources) > _COMPOSE_SOURCES:
            runs = _runs(sources, _COMPOSE_SOURCES)
            groups = {f"{target}-{number}-of-{len(runs)}": run for number, run in enumerate(runs)}
            _in_parallel(_compose, groups.items())
            sources = list(groups)
        _compose((target, sources))

    def copy(self, sources: Mapping[str, str]) -> None:
        pairs = [(source, target) for target, source in sources.items()]
        _in_batches(gcsio.GcsIO.copy_batch, pairs, "copy")

    def remove(self, paths: Sequence[str]) -> None:
        _in_batches(gcsio.GcsIO.delete_batch, paths, "delete")

    def _blob(self, path: str) -> Blob:
        bucket, name = gcsio.parse_gcs_path(path)
        return self._io.client.bucket(bucket).blob(name)


def describe_refusal(error: Exception) -> str | None:
    """What a file system said, or None for an error that is not a file system's."""
    if isinstance(error, BeamIOError) and error.exception_details:
        return str(next(iter(error.exception_details.values())))
    if isinstance(error, InvalidResponse):
        return f"HTTP {error.response.status_code} {error.response.reason}"
    return str(error) if isinstance(error, OSError | GoogleAPIError | GoogleAuthError) else None


def _for_beam(pattern: str) -> str:
    """To Beam, `**/` is at least one folder."""
    return pattern.replace("**/*", "**")


def _split(page: Sequence[Blob], end: str | None) -> list[_Span]:
    """Spans that cover the names from a page's last to `end`. They are even if names count up or are hex."""
    last = page[-1].name
    shared = len(os.path.commonprefix([page[0].name, last]))  # noqa: RUF071
    cuts = {last[:at] + digit for at in range(max(shared - 2, 0), shared + 1) for digit in "123456789abcdef"}
    return list(
        itertools.pairwise([last, *sorted(c for c in cuts if last < c and (not end or c < end)), end])
    )


def _compose(group: tuple[str, Sequence[str]]) -> None:
    store = CloudStorage()
    (target := store._blob(group[0])).content_type = "application/octet-stream"
    target.compose(list(map(store._blob, group[1])))


def _in_batches(call: Callable[..., list[Any]], items: Sequence[Any], verb: str) -> None:
    """Beam's batch calls give each item's path first, and last its HTTP status if it failed."""
    batches = _runs(items, gcsio.MAX_BATCH_OPERATION_SIZE)
    for path, *_, status in itertools.chain(
        *_in_parallel(lambda run: call(CloudStorage()._io, run), batches)
    ):
        if status:
            raise from_http_status(status, f"cannot {verb} {path}")


def _in_parallel(call: Callable[[_Item], Any], items: Iterable[_Item]) -> list[Any]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(call, items))


def _runs(items: Sequence[_Item], size: int) -> list[list[_Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def _file(metadata: Any) -> File:
    return File(metadata.path, metadata.size_in_bytes, metadata.last_updated_in_seconds)


def _blob_file(blob: Blob) -> File:
    return File(f"gs://{blob.bucket.name}/{blob.name}", blob.size, blob.updated.timestamp())
