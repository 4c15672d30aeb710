"""Packs what goes through a shuffle: compressed, or for a local job as its place in a file."""

import os
import pickle
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from beam_llm.core.errors import JobError

_CODEC = "zstd"
# What Python's objects add to each row once it is unpacked.
_ROW_OVERHEAD_BYTES = 1024


class Packed(NamedTuple):
    memory: int
    """About how many bytes it takes when unpacked."""
    length: int
    data: bytes | tuple[str, int]
    """The compressed pickle, or the file and offset of the plain one."""

    def unpack(self) -> Any:
        if isinstance(self.data, bytes):
            return pickle.loads(pa.decompress(self.data, self.length, _CODEC))
        with open(self.data[0], "rb") as file:
            file.seek(self.data[1])
            return pickle.load(file)


@dataclass(frozen=True)
class Packer:
    spill_folder: str | None = None
    """Beam's local runner holds all that is shuffled in memory, several times over."""

    def pack(self, value: Any, rows: int) -> Packed:
        if self.spill_folder:
            length, data = self._spill(value)
        else:
            pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            length, data = len(pickled), pa.compress(pickled, _CODEC, asbytes=True)
        return Packed(length + rows * _ROW_OVERHEAD_BYTES, length, data)

    def _spill(self, value: Any) -> tuple[int, tuple[str, int]]:
        path = f"{self.spill_folder}/{os.getpid()}-{threading.get_ident()}"
        try:
            with open(path, "ab") as file:
                offset = file.tell()
                pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
                return file.tell() - offset, (path, offset)
        except OSError as error:
            raise JobError(
                f"cannot keep rows in {self.spill_folder} while they are sorted ({error.strerror}). "
                "Free some space, or set BEAM_LLM_HOME to a folder on another disk."
            ) from None
