"""What every input format provides."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa

from beam_llm.core.block import Block
from beam_llm.core.storage import File

T = TypeVar("T")

SAMPLE_FILES = 64
_THREADS = 16


class Reader(abc.ABC):
    """Reads in two steps, so that one file can spread over many workers: cut it, then read each piece."""

    schema: pa.Schema

    @abc.abstractmethod
    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, Any]]:
        """Pieces that hold the file's first `limit` rows, each after its count if there is a limit."""

    @abc.abstractmethod
    def blocks(self, piece: Any) -> Iterable[Block]:
        """Exactly as many rows as `cut` counted."""

    def is_loaded(self, piece: Any) -> bool:
        """Whether the piece carries its rows, so that `blocks` does not open the file."""
        return False


def sample_files(files: Sequence[File]) -> Sequence[File]:
    """The files that a launch looks at, spread evenly."""
    return files[:: -(-len(files) // SAMPLE_FILES)]


def map_sample(function: Callable[[File], T], files: Sequence[File]) -> Iterator[T]:
    """The results for `sample_files`, in order. Requests to remote storage overlap."""
    with ThreadPoolExecutor(_THREADS) as pool:
        yield from pool.map(function, sample_files(files))
