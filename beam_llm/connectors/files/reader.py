"""What every input format provides."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from beam_llm.connectors.files.storage import File
from beam_llm.core.block import Block


class Reader(abc.ABC):
    """Reads in two steps, so that one file can spread over many workers: cut it, then read each piece."""

    schema: pa.Schema

    @abc.abstractmethod
    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, Any]]:
        """Pieces that hold the file's first `limit` rows, each after its number of rows."""

    @abc.abstractmethod
    def blocks(self, piece: Any) -> Iterable[Block]:
        """Exactly as many rows as `cut` counted."""

    def pieces(self, files: Sequence[File], limit: int | None) -> Iterator[Any]:
        """Pieces that hold the first `limit` rows of the files together."""
        for file in files:
            if limit == 0:
                return
            for rows, piece in self.cut(file, limit):
                limit = None if limit is None else limit - rows
                yield piece
