"""What a remote store provides, and what the stores share."""

import abc
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, Self, TypeVar, cast

from apache_beam.io.filesystem import FileSystem

from beam_llm.core.beam_internals import file_system_options
from beam_llm.core.storage import WILDCARD, File

THREADS = 32
# As many as the Parquet footers that a launch reads at once.
CONNECTIONS = 256
_COPY_BYTES = 16 << 20
_Item = TypeVar("_Item")
_shared: dict[type, tuple[Any, Any]] = {}


class Store(abc.ABC):
    """Holds inputs, checkpoints and models."""

    @abc.abstractmethod
    def stat(self, path: str) -> File | None: ...

    @abc.abstractmethod
    def list_files(self, prefix: str, *, recursive: bool = True, named: str = "") -> list[File]:
        """In order. With `named`, those whose own name starts with it."""

    def glob(self, root: str, pattern: str) -> list[File]:
        # To Beam, `**/` is at least one folder.
        matches = re.compile(FileSystem.translate_pattern(pattern.replace("**/*", "**"))).match
        prefix = f"{root}/{WILDCARD.split(pattern)[0]}"
        found = self.list_files(prefix, recursive="/" in pattern or "**" in pattern)
        return [file for file in found if matches(file.path[len(root) + 1 :])]

    def has_files(self, prefix: str) -> bool:
        return bool(self.list_files(prefix))

    @abc.abstractmethod
    def open(self, path: str, read_ahead: int) -> BinaryIO: ...

    def read(self, path: str) -> bytes:
        with self.open(path, 0) as stream:
            return bytes(stream.read())

    def create(self, path: str) -> AbstractContextManager[BinaryIO]:
        raise PermissionError(f"{path} can only be read")

    def write(self, path: str, data: bytes) -> None:
        with self.create(path) as stream:
            stream.write(data)

    def remove(self, paths: Sequence[str]) -> None:
        raise PermissionError(f"{paths[0]} can only be read")


class Buckets(Store):
    """A store that can also hold outputs, because it has conditional writes.

    A tag names one version of an object. Where a method takes one, None stands for no object.
    """

    @classmethod
    def shared(cls) -> Self:
        """The process's client, which is replaced when a job brings other pipeline options."""
        # A forked child must not share its parent's connections.
        key = (os.getpid(), id(options := file_system_options()), options, cls.environment())
        if (known := _shared.get(cls)) is None or known[0] != key:
            known = _shared[cls] = key, cls()
        return cast(Self, known[1])

    @classmethod
    @abc.abstractmethod
    def environment(cls) -> Any:
        """The variables that a client reads when it is made."""

    @abc.abstractmethod
    def head(self, path: str) -> tuple[File, str] | tuple[None, None]:
        """The object and its tag."""

    @abc.abstractmethod
    def write_if(self, path: str, data: bytes, tag: str | None) -> str | None:
        """The new tag, or None if the object did not have `tag`."""

    @abc.abstractmethod
    def copy_if(self, source: File, target: str, tag: str | None) -> bool:
        """False if the target did not have `tag`."""

    @abc.abstractmethod
    def copy(self, sources: Mapping[str, str]) -> None:
        """Gives each key the contents of its value."""

    def delta_options(self, url: str) -> dict[str, str]:
        """What delta-rs, which has a client of its own, needs besides the environment."""
        return {}

    def check_writable(self, probe: str) -> None:
        self.write(probe, b"\n")
        self.remove([probe])

    def stat(self, path: str) -> File | None:
        return self.head(path)[0]

    def all_exist(self, paths: Sequence[str]) -> bool:
        if len(paths) <= THREADS:
            return all(in_parallel(self.stat, paths))
        return {file.path for file in self.list_files(os.path.commonprefix(paths))}.issuperset(paths)  # noqa: RUF071

    def concatenate(self, sources: Sequence[str], target: str) -> None:
        with self.create(target) as joined:
            for source in sources:
                with self.open(source, 0) as stream:
                    shutil.copyfileobj(stream, joined, _COPY_BYTES)


class _RangeReader(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[str], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, size: int) -> bytes:
        end = min(self._position + size, self._size)
        if end <= self._position:
            return b""
        data = self._fetch(f"bytes={self._position}-{end - 1}")
        if len(data) != end - self._position:
            raise ConnectionError(f"{end - self._position:,} bytes were asked for, and {len(data):,} came")
        self._position = end
        return data


def open_by_ranges(store: Store, path: str, read_ahead: int, fetch: Callable[[str], bytes]) -> BinaryIO:
    """A file whose reads call `fetch` with the value of an HTTP Range header."""
    if (file := store.stat(path)) is None:
        raise FileNotFoundError(f"{path} does not exist")
    return io.BufferedReader(_RangeReader(file.size, fetch), max(read_ahead, 1))


def having_name(files: Iterable[File], start: str) -> list[File]:
    return sorted(file for file in files if (name := file.path.rpartition("/")[2]) and name.startswith(start))


def in_parallel(call: Callable[[_Item], Any], items: Iterable[_Item]) -> list[Any]:
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(call, items))


def runs_of(items: Sequence[_Item], size: int) -> list[list[_Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
