"""The files of an input, as they were at launch."""

import hashlib
from collections.abc import Sequence
from typing import Any

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.storage import File

MAX_PICKLED_FILES = 1000


class Listing:
    """A long list would not fit in a job's graph. So a worker lists it again, and checks it by its digest."""

    def __init__(self, pattern: str, files: Sequence[File]) -> None:
        self.digest = _digest(files)
        self._pattern = pattern
        self._newest = max(file.modified for file in files)
        self._files: Sequence[File] | None = files

    def __getstate__(self) -> dict[str, Any]:
        is_long = len(self._files or ()) > MAX_PICKLED_FILES
        return vars(self) | {"_files": None} if is_long else vars(self)

    def files(self) -> Sequence[File]:
        if self._files is None:
            files = [file for file in storage.match(self._pattern) if file.modified <= self._newest]
            if _digest(files) != self.digest:
                raise ConfigurationError(
                    f"the files of {self._pattern} changed after the launch, so nothing was committed. "
                    "Run the job again once they are complete, or on a copy."
                )
            self._files = files
        return self._files


def _digest(files: Sequence[File]) -> str:
    return hashlib.sha256(ascii(files).encode()).hexdigest()
