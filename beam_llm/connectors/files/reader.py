"""What every input format provides."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from beam_llm.core.block import Block
from beam_llm.core.storage import File


class Reader(abc.ABC):
    """Reads in two steps, so that one file can spread over many workers: cut it, then read each piece."""

    schema: pa.Schema

    @abc.abstractmethod
    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, Any]]:
        """Pieces that hold the file's first `limit` rows, each after its number of rows."""

    @abc.abstractmethod
    def blocks(self, piece: Any) -> Iterable[Block]:
        """Exactly as many rows as `cut` counted."""
