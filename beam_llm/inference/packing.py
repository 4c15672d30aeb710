"""Compresses what goes through a shuffle. A local job keeps it on disk, and shuffles only where it is."""

import os
import pickle
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from beam_llm.core.errors import JobError

_CODEC = "lz4"
# What Python's objects add to each row once it is unpacked.
_ROW_OVERHEAD_BYTES = 1024


class Packed(NamedTuple):
    memory: int
    """About how many bytes it takes when unpacked."""
    length: int
    data: bytes | tuple[str, int, int]
    """The compressed pickle, or its file, offset and size."""

    def unpack(self) -> Any:
        data = self.data
        if isinstance(data, tuple):
            with open(data[0], "rb", buffering=0) as file:
                data = os.pread(file.fileno(), data[2], data[1])
        return pickle.loads(pa.decompress(data, self.length, _CODEC))


@dataclass(frozen=True)
class Packer:
    spill_folder: str | None = None
    """Beam's local runner holds all that is shuffled in memory, several times over."""

    def pack(self, value: Any, rows: int) -> Packed:
        pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        data = pa.compress(pickled, _CODEC, asbytes=True)
        place = self._spill(data) if self.spill_folder else data
        return Packed(len(pickled) + rows * _ROW_OVERHEAD_BYTES, len(pickled), place)

    def _spill(self, data: bytes) -> tuple[str, int, int]:
        path = f"{self.spill_folder}/{os.getpid()}-{threading.get_ident()}"
        try:
            with open(path, "ab") as file:
                offset = file.tell()
                file.write(data)
        except OSError as error:
            raise JobError(
                f"cannot keep rows in {self.spill_folder} while they are sorted ({error.strerror}). "
                "Free some space, or set BEAM_LLM_HOME to a folder on another disk."
            ) from None
        return path, offset, len(data)
