"""Checks a file on disk against the size and checksum that its store listed."""

import hashlib
from pathlib import Path
from typing import Any

from beam_llm.models.base import BLOCK_BYTES, ModelFile


def checksum_of(path: Path, algorithm: str) -> str:
    """`algorithm:hex` of a file. `git` is the id that Git gives a blob."""
    hasher: Any
    if algorithm == "crc32c":
        import google_crc32c

        hasher = google_crc32c.Checksum()
    elif algorithm == "git":
        hasher = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    else:
        hasher = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            hasher.update(block)
    return f"{algorithm}:{hasher.digest().hex()}"


def has_size(path: Path, file: ModelFile) -> bool:
    try:
        return path.is_file() and path.stat().st_size == file.size
    except OSError:
        return False


def is_intact(path: Path, file: ModelFile) -> bool:
    """Whether `path` has the size of `file`, and its checksum where the store has one."""
    if not has_size(path, file):
        return False
    return file.checksum is None or checksum_of(path, file.checksum.partition(":")[0]) == file.checksum
