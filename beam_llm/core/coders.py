"""Beam's coder for blocks."""

import pickle
from typing import Any

import apache_beam as beam


class BlockCoder(beam.coders.Coder):
    """Pickles anything that has `nbytes`.

    Beam measures a sample of the elements between fused steps, by default by encoding them. For
    blocks, which are few and large, that would cost as much as the shuffle.
    """

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        return value.nbytes
