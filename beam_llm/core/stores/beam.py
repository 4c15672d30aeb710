"""Any other file system that Beam knows."""

import glob
from collections.abc import Sequence
from typing import Any, BinaryIO

from apache_beam.io.filesystems import FileSystems

from beam_llm.core.storage import File
from beam_llm.core.stores.base import Store, having_name


class BeamStore(Store):
    def stat(self, path: str) -> File | None:
        return _file(FileSystems.get_filesystem(path).metadata(path)) if FileSystems.exists(path) else None

    def list_files(self, prefix: str, *, recursive: bool = True, named: str = "") -> list[File]:
        folder, _, start = prefix.rpartition("/")
        pattern = f"{folder}/{glob.escape(start)}{'**' if recursive else '*'}"
        return having_name(map(_file, FileSystems.match([pattern])[0].metadata_list), named)

    def has_files(self, prefix: str) -> bool:
        return bool(FileSystems.match([f"{prefix}**"], limits=[1])[0].metadata_list)

    def open(self, path: str, read_ahead: int) -> BinaryIO:
        return FileSystems.open(path, compression_type="uncompressed")

    def create(self, path: str) -> BinaryIO:
        return FileSystems.create(path, compression_type="uncompressed")

    def remove(self, paths: Sequence[str]) -> None:
        FileSystems.delete([path for path in paths if FileSystems.exists(path)])


def _file(metadata: Any) -> File:
    return File(metadata.path, metadata.size_in_bytes, metadata.last_updated_in_seconds)
