"""Cloud Storage, in few requests."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

from apache_beam.io.gcp import gcsio
from google.api_core.exceptions import NotFound, PreconditionFailed, from_http_status
from google.cloud.storage import Blob

from beam_llm.core.beam_internals import file_system_options
from beam_llm.core.storage import File
from beam_llm.core.stores.base import CONNECTIONS, Buckets, in_parallel, runs_of

# Cloud Storage's limits.
_PAGE = 1000
_COMPOSE_SOURCES = 32
_BINARY = "application/octet-stream"
_Span = tuple[str | None, str | None]


class CloudStorage(Buckets):
    """Uses the client that Beam would, so that credentials and impersonation are the pipeline's.

    An object's tag is its generation.
    """

    def __init__(self) -> None:
        self._io = gcsio.GcsIO(pipeline_options=file_system_options())
        # Otherwise the client sends one more request for each bucket, to label its traces.
        self._io.client._bucket_metadata_cache = None
        for adapter in self._io.client._http.adapters.values():
            adapter.init_poolmanager(1, CONNECTIONS)

    @classmethod
    def environment(cls) -> str | None:
        return os.environ.get("STORAGE_EMULATOR_HOST")

    def head(self, path: str) -> tuple[File, str] | tuple[None, None]:
        try:
            (blob := self._blob(path)).reload()
        except NotFound:
            return None, None
        return _file(blob), str(blob.generation)

    def list_files(self, prefix: str, *, recursive: bool = True, named: str = "") -> list[File]:
        """A listing's pages come in series. So after a full page, the rest is split into spans of names."""
        bucket, start = gcsio.parse_gcs_path(prefix, object_optional=True)
        options = {"delimiter": None if recursive else "/", "match_glob": f"**{named}*" if named else None}

        def first_page(span: _Span) -> list[Blob]:
            blobs = self._io.client.list_blobs(
                bucket, prefix=start, start_offset=span[0], end_offset=span[1], **options
            )
            return list(itertools.islice(blobs, _PAGE))

        found: set[File] = set()
        spans: list[_Span] = [(None, None)]
        while spans:
            pages = list(zip(spans, in_parallel(first_page, spans), strict=True))
            found.update(_file(blob) for _, page in pages for blob in page)
            spans = [rest for span, page in pages if len(page) == _PAGE for rest in _split(page, span[1])]
        return sorted(file for file in found if not file.path.endswith("/"))

    def has_files(self, prefix: str) -> bool:
        bucket, start = gcsio.parse_gcs_path(prefix, object_optional=True)
        return any(self._io.client.list_blobs(bucket, prefix=start, max_results=1))

    def open(self, path: str, read_ahead: int) -> BinaryIO:
        return self._io.open(path, "rb", read_buffer_size=max(read_ahead, 1))

    def read(self, path: str) -> bytes:
        return self._blob(path).download_as_bytes(raw_download=True)

    def create(self, path: str) -> BinaryIO:
        return self._io.open(path, "wb")

    def write(self, path: str, data: bytes) -> None:
        self._blob(path).upload_from_string(data, _BINARY)

    def write_if(self, path: str, data: bytes, tag: str | None) -> str | None:
        try:
            (blob := self._blob(path)).upload_from_string(data, _BINARY, if_generation_match=int(tag or 0))
        except PreconditionFailed:
            return None
        return str(blob.generation)

    def concatenate(self, sources: Sequence[str], target: str) -> None:
        """A tree of compose requests, each level of it in parallel."""
        while len(sources) > _COMPOSE_SOURCES:
            runs = runs_of(sources, _COMPOSE_SOURCES)
            groups = {f"{target}-{number}-of-{len(runs)}": run for number, run in enumerate(runs)}
            in_parallel(self._compose, groups.items())
            sources = list(groups)
        self._compose((target, sources))

    def copy(self, sources: Mapping[str, str]) -> None:
        _in_batches(self._io.copy_batch, [(source, target) for target, source in sources.items()], "copy")

    def copy_if(self, source: File, target: str, tag: str | None) -> bool:
        old, new = self._blob(source.path), self._blob(target)
        try:
            old.bucket.copy_blob(old, new.bucket, new.name, if_generation_match=int(tag or 0))
        except PreconditionFailed:
            return False
        return True

    def remove(self, paths: Sequence[str]) -> None:
        _in_batches(self._io.delete_batch, paths, "delete")

    def _compose(self, group: tuple[str, Sequence[str]]) -> None:
        (target := self._blob(group[0])).content_type = _BINARY
        target.compose(list(map(self._blob, group[1])))

    def _blob(self, path: str) -> Blob:
        bucket, name = gcsio.parse_gcs_path(path)
        return self._io.client.bucket(bucket).blob(name)


def _split(page: Sequence[Blob], end: str | None) -> list[_Span]:
    """Spans that cover the names from a page's last to `end`. They are even if names count up or are hex."""
    last = page[-1].name
    shared = len(os.path.commonprefix([page[0].name, last]))  # noqa: RUF071
    cuts = {last[:at] + digit for at in range(max(shared - 2, 0), shared + 1) for digit in "123456789abcdef"}
    return list(
        itertools.pairwise([last, *sorted(c for c in cuts if last < c and (not end or c < end)), end])
    )


def _in_batches(call: Callable[[list[Any]], list[Any]], items: Sequence[Any], verb: str) -> None:
    """Beam's batch calls give each item's path first, and last its HTTP status if it failed."""
    batches = runs_of(items, gcsio.MAX_BATCH_OPERATION_SIZE)
    for path, *_, status in itertools.chain(*in_parallel(call, batches)):
        if status:
            raise from_http_status(status, f"cannot {verb} {path}")


def _file(blob: Blob) -> File:
    return File(f"gs://{blob.bucket.name}/{blob.name}", blob.size, blob.updated.timestamp())
