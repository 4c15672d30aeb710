"""The hashes that name rows and requests. Checkpoints and tables hold them, so they must not change."""

import hashlib
from collections.abc import Mapping
from typing import Any


def content_hash(values: Mapping[str, Any], *more: Any) -> str:
    """Equal for equal rows. Nulls are left out, so a new column changes only the rows that have it."""
    present = sorted([(str(name), value) for name, value in values.items() if value is not None])
    return digest(ascii([present, *more]).encode()).hex()


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
